//! What the links have to tell the connection manager.
//!
//! A MAD shares its link with data, so it never overtakes an ACK. It is handed to the CM on the
//! progress thread, with no lock held, because the CM modifies QPs.

use std::any::Any;
use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use softverbs_os::lock;
use softverbs_port::mad::{MAD_LEN, MadPath};
use softverbs_proto::cm::Slot;
use softverbs_report::resources::CmId;
use softverbs_wire::Qpn;
use softverbs_wire::cm::CommId;

/// More than any backlog; beyond it MADs are dropped, and their senders try again.
const MAX_WAITING: usize = 1 << 16;

/// The connection manager, as the layers below it see it.
pub trait Agent: Any + Send + Sync {
    fn on_notice(&self, notice: Notice);

    /// The addresses at which its ids listen.
    fn listeners(&self) -> Vec<SocketAddr>;

    /// Its ids that have an address, each with a number of its own.
    fn ids(&self) -> Vec<(u32, CmId)>;
}

pub enum Notice {
    /// `from` is the sender's slot if the MAD came through shared memory.
    Mad { from: Option<Slot>, path: MadPath, mad: Box<[u8; MAD_LEN]> },
    /// The process that held the slot is gone, and all that it sent has been delivered.
    PeerExit(Slot),
    /// The QP has migrated, or gets no answer by its path.
    Path(Qpn),
    /// A port or an address has changed.
    Ports,
    /// A fault in a local peer has lost or delayed a message of this connection.
    InjectedLoss(CommId),
}

#[derive(Default)]
pub(crate) struct AgentQueue {
    /// Until there is one, notices are dropped.
    pub agent: OnceLock<Weak<dyn Agent>>,
    waiting: Mutex<VecDeque<Notice>>,
    has_notices: AtomicBool,
}

impl AgentQueue {
    pub fn agent(&self) -> Option<Arc<dyn Agent>> {
        self.agent.get()?.upgrade()
    }

    /// Returns whether the progress thread must be woken.
    pub fn push(&self, notice: Notice) -> bool {
        let mut waiting = lock(&self.waiting);
        if waiting.len() < MAX_WAITING || matches!(notice, Notice::PeerExit(_)) {
            waiting.push_back(notice);
        }
        !self.has_notices.swap(true, SeqCst)
    }

    /// Runs `prepare` first, if there is anything to deliver.
    pub fn deliver(&self, prepare: impl FnOnce()) {
        if !self.has_notices.swap(false, SeqCst) {
            return;
        }
        let notices = std::mem::take(&mut *lock(&self.waiting));
        let Some(agent) = self.agent() else { return };
        prepare();
        notices.into_iter().for_each(|notice| agent.on_notice(notice));
    }
}
