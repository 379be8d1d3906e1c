//! Management datagrams between connection managers.
//!
//! A MAD shares its link with data, so it never overtakes an ACK. It is handed to the CM on the
//! progress thread, with no lock held, because the CM modifies QPs.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock};

use softverbs_proto::verbs::Discard;
use softverbs_wire::cm::{CommId, GSI_QKEY, Mad};
use softverbs_wire::roce::{Body, DEFAULT_PKEY, Deth, Envelope, Header, Service};
use softverbs_wire::{Gid, Mtu, Psn, Qpn};

use crate::node::Node;
use crate::os::lock;
use crate::shm::Slot;
use crate::udp::DEFAULT_HOP_LIMIT;

pub(crate) const MAD_LEN: usize = Mad::LEN;
/// More than any backlog; beyond it MADs are dropped, and their senders try again.
const MAX_WAITING: usize = 1 << 16;

/// The addresses of a MAD, as seen from this end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct MadPath {
    pub local: Gid,
    pub remote: Gid,
}

/// The transport headers of every MAD.
pub(crate) fn header() -> Header {
    let body = Body::Datagram { deth: Deth { qkey: GSI_QKEY, src_qp: Qpn::GSI }, immediate: None };
    Header::new(Service::Ud, Qpn::GSI, Psn::new(0), body)
}

/// The MAD in a packet from the wire.
pub(crate) fn parse(packet: &[u8]) -> Result<&[u8; MAD_LEN], Discard> {
    let (header, payload) = Header::parse(packet).map_err(|_| Discard::Malformed)?;
    match header.body {
        _ if header.dest_qp != Qpn::GSI => Err(Discard::NoSuchQp),
        _ if header.pkey | 0x8000 != DEFAULT_PKEY => Err(Discard::BadPkey),
        Body::Datagram { deth, .. } if deth.qkey != GSI_QKEY => Err(Discard::BadQkey),
        Body::Datagram { .. } => payload.try_into().map_err(|_| Discard::BadLength),
        _ => Err(Discard::BadOpcode),
    }
}

/// Captures a MAD that we have not seen as a packet. `sender` is as for [`Node::capture_from`].
pub(crate) fn capture(
    node: &Node,
    sender: Option<Slot>,
    (source, destination): (Gid, Gid),
    mad: &[u8; MAD_LEN],
) {
    if let Some(capture) = node.capture_from(sender) {
        let envelope =
            Envelope { source, destination, hop_limit: DEFAULT_HOP_LIMIT, ..Envelope::default() };
        capture.write_burst(&envelope, &header(), Mtu::B256, mad[..].into());
    }
}

/// The connection manager, as the links see it.
pub(crate) trait Agent: Send + Sync {
    /// `from` is the sender's slot if the MAD came through shared memory.
    fn on_mad(&self, from: Option<Slot>, path: MadPath, mad: &[u8; MAD_LEN]);

    /// The process that held `slot` is gone, and all that it sent has been delivered.
    fn on_peer_exit(&self, slot: Slot);

    /// The QP has migrated, or doubts its path.
    fn on_path_news(&self, qpn: Qpn);

    fn on_port_change(&self);

    /// A fault in a local peer has lost or delayed a message of `connection`.
    fn on_struck(&self, connection: CommId);
}

pub(crate) enum Notice {
    Mad { from: Option<Slot>, path: MadPath, mad: Box<[u8; MAD_LEN]> },
    PeerExit(Slot),
    Path(Qpn),
    Ports,
    Struck(CommId),
}

#[derive(Default)]
pub(crate) struct Mailbox {
    /// Until there is one, notices are dropped.
    pub agent: OnceLock<Arc<dyn Agent>>,
    waiting: Mutex<VecDeque<Notice>>,
    has_mail: AtomicBool,
}

impl Mailbox {
    /// Returns whether the progress thread must be told.
    pub fn push(&self, notice: Notice) -> bool {
        let mut waiting = lock(&self.waiting);
        if waiting.len() < MAX_WAITING || matches!(notice, Notice::PeerExit(_)) {
            waiting.push_back(notice);
        }
        !self.has_mail.swap(true, SeqCst)
    }

    /// Runs `prepare` first, if there is anything to deliver.
    pub fn deliver(&self, prepare: impl FnOnce()) {
        if !self.has_mail.swap(false, SeqCst) {
            return;
        }
        let notices = std::mem::take(&mut *lock(&self.waiting));
        let Some(agent) = self.agent.get() else { return };
        prepare();
        for notice in notices {
            match notice {
                Notice::Mad { from, path, mad } => agent.on_mad(from, path, &mad),
                Notice::Struck(connection) => agent.on_struck(connection),
                Notice::PeerExit(slot) => agent.on_peer_exit(slot),
                Notice::Path(qpn) => agent.on_path_news(qpn),
                Notice::Ports => agent.on_port_change(),
            }
        }
    }
}
