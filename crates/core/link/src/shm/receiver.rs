//! Where shared memory delivers.

use softverbs_proto::cm::Slot;
use softverbs_proto::explain::Note;
use softverbs_proto::ib::Packet;
use softverbs_proto::verbs::Discard;
use softverbs_ring::{Offer, Reader, RingIndex, Side};
use softverbs_wire::Qpn;
use softverbs_wire::roce::{Envelope, Header};

use super::inbound::Run;

/// A device's QPs, as shared memory sees them. No QP is locked when these are called.
pub trait Receiver: Send + Sync {
    /// Takes packets for a connected QP. Returns `false`, having taken none, if there is no such QP.
    fn receive_run(&self, qpn: Qpn, run: &mut Run<'_, '_>) -> bool;

    fn receive_datagram(&self, packet: &Packet<'_>) -> Result<(), Discard>;

    /// The process in slot `from` has a message for a QP, which may be connected to another process.
    fn receive_message(&self, from: Slot, qpn: Qpn, message: Message);

    /// The process in slot `from` offers a ring to a QP, and gives the headers if it is for datagrams.
    /// If the QP refuses, the reader must be stopped.
    fn receive_offer(
        &self,
        from: Slot,
        qpn: Qpn,
        offer: (&Offer, Option<(Envelope, Header)>),
        reader: Reader,
    );

    /// The process in slot `from` writes no more to a ring that it has offered to the QP.
    fn close_ring(&self, from: Slot, qpn: Qpn, ring: RingIndex);

    /// One side of the QP has news in its ring, and is to be watched.
    fn receive_doorbell(&self, qpn: Qpn, side: Side);

    /// The QP had found a ring full and may now go on sending, or its peer has ended.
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
