//! Management datagrams between connection managers.
//!
//! A MAD shares its link with data, so it never overtakes an ACK. It is handed to the CM on the
//! progress thread, with no lock held, because the CM modifies QPs.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock};

use softverbs_wire::Gid;

use crate::os::lock;
use crate::shm::Slot;

pub(crate) const MAD_LEN: usize = 256;
/// More than any backlog; beyond it MADs are dropped, and their senders try again.
const MAX_WAITING: usize = 1 << 16;

/// The addresses of a MAD, as seen from this end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct MadPath {
    pub local: Gid,
    pub remote: Gid,
}

/// The connection manager, as the links see it.
pub(crate) trait Agent: Send + Sync {
    /// `from` is the sender's slot if the MAD came through shared memory.
    fn on_mad(&self, from: Option<Slot>, path: MadPath, mad: &[u8; MAD_LEN]);

    /// The process that held `slot` is gone, and all that it sent has been delivered.
    fn on_peer_exit(&self, slot: Slot);
}

pub(crate) enum Notice {
    Mad { from: Option<Slot>, path: MadPath, mad: Box<[u8; MAD_LEN]> },
    PeerExit(Slot),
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

    pub fn deliver(&self) {
        if !self.has_mail.swap(false, SeqCst) {
            return;
        }
        let notices = std::mem::take(&mut *lock(&self.waiting));
        let Some(agent) = self.agent.get() else { return };
        for notice in notices {
            match notice {
                Notice::Mad { from, path, mad } => agent.on_mad(from, path, &mad),
                Notice::PeerExit(slot) => agent.on_peer_exit(slot),
            }
        }
    }
}
