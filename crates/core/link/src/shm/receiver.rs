//! Where shared memory delivers.

use softverbs_proto::cm::Slot;
use softverbs_proto::explain::Note;
use softverbs_proto::ib::Packet;
use softverbs_proto::verbs::Discard;
use softverbs_wire::Qpn;
use softverbs_wire::roce::Header;

use super::inbound::Run;

/// A device's QPs, as shared memory sees them. No QP is locked when these are called.
pub trait Receiver: Send + Sync {
    /// Takes packets for a connected QP. Returns `false`, having taken none, if there is no such QP.
    fn receive_run(&self, qpn: Qpn, run: &mut Run<'_, '_>) -> bool;

    fn receive_datagram(&self, packet: &Packet<'_>) -> Result<(), Discard>;

    /// The process in slot `from` has a message for a QP, which may be connected to another process.
    fn receive_message(&self, from: Slot, qpn: Qpn, message: Message);

    /// The QP had found a ring full, and may now go on sending.
    fn resume(&self, qpn: Qpn);
}

/// What a local peer tells a QP outside its packets.
pub enum Message {
    /// A request of the QP was dropped, and no answer will come.
    Refused,
    /// An injected fault has lost or delayed a request of the QP, or its answer.
    InjectedLoss,
    Note {
        from: Qpn,
        note: Note,
    },
    /// A response that the peer had recorded, and had not sent when it ended.
    LastResponse {
        from: Qpn,
        header: Header,
    },
}
