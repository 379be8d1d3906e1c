//! The softverbs processes that our QPs are connected to on the wire, and news of their exit.
//!
//! A silent peer may only be slow, so it is tried for `--patience`. One that has died is not waited
//! for: each process leaves a notice of its exit with its keeper for every such peer.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use softverbs_os::{self as os, lock};
use softverbs_port::mad::MadPath;
use softverbs_proto::cm::Slot;
use softverbs_wire::Qpn;
use softverbs_wire::cm::{CommId, Mad, VendorContent, VendorMessage};

use super::keeper::KeeperClient;

/// A notice is sent several times, and its repeats must not be taken for the slot's next holder's.
const REMEMBERED_NOTICES: usize = 1024;

type Name = (MadPath, Slot);

#[derive(Default)]
pub(super) struct WirePeers {
    known: Mutex<HashMap<Name, Known>>,
    heard: Mutex<VecDeque<u64>>,
    made: AtomicU32,
}

struct Known {
    peer: Weak<WirePeer>,
    /// Shared with the peer. A notice comes while the keeper's client is locked, and must not upgrade
    /// `peer`, whose drop would take that lock.
    has_exited: Arc<AtomicBool>,
}

/// Shared by the routes to one process.
pub(super) struct WirePeer {
    keeper: Weak<KeeperClient>,
    name: Name,
    /// What the keeper files our notice under. A connection's id has a slot in its top byte, and this has 0.
    id: CommId,
    has_exited: Arc<AtomicBool>,
}

impl WirePeers {
    /// `None` if the QP's number is not one that softverbs gives.
    pub fn of(keeper: &Arc<KeeperClient>, path: MadPath, qp: Qpn) -> Option<Arc<WirePeer>> {
        let (peers, own, name) = (&keeper.peers, keeper.slot, (path, Slot::of_qp(qp)?));
        let mut known = lock(&peers.known);
        if let Some(peer) = known.get(&name).and_then(|known| known.peer.upgrade()) {
            return Some(peer);
        }
        let id = CommId(peers.made.fetch_add(1, Relaxed) & 0xff_ffff);
        let has_exited = Arc::default();
        let peer = Arc::new(WirePeer { keeper: Arc::downgrade(keeper), name, id, has_exited });
        let has_exited = Arc::clone(&peer.has_exited);
        known.insert(name, Known { peer: Arc::downgrade(&peer), has_exited });
        drop(known);
        let notice = VendorMessage {
            sender: own.get(),
            addressee: name.1.get(),
            content: VendorContent::Exit,
        };
        let mad = Mad::of_vendor(os::random(), &notice);
        keeper.set_exit_mads(id, [(path, mad.bytes())].into_iter());
        Some(peer)
    }

    pub fn take_notice(&self, path: MadPath, transaction: u64, exited: u8) {
        let mut heard = lock(&self.heard);
        if heard.contains(&transaction) {
            return;
        }
        heard.truncate(REMEMBERED_NOTICES);
        heard.push_front(transaction);
        if let Some(known) =
            Slot::new(exited).and_then(|slot| lock(&self.known).remove(&(path, slot)))
        {
            known.has_exited.store(true, Relaxed);
        }
    }
}

impl WirePeer {
    pub fn has_exited(&self) -> bool {
        self.has_exited.load(Relaxed)
    }
}

impl Drop for WirePeer {
    fn drop(&mut self) {
        let Some(keeper) = self.keeper.upgrade().filter(|it| !it.env.epoch.is_inherited()) else {
            return;
        };
        let mut known = lock(&keeper.peers.known);
        if known.get(&self.name).is_some_and(|known| known.peer.strong_count() == 0) {
            known.remove(&self.name);
        }
        drop(known);
        keeper.set_exit_mads(self.id, std::iter::empty());
    }
}
