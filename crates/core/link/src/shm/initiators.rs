//! The peers that have been granted the direct route into our memory.

use std::sync::{Arc, Mutex};

use arrayvec::ArrayVec;
use softverbs_memory::DirectPeers;
use softverbs_memory::direct::DirectAccess;
use softverbs_os::lock;
use softverbs_wire::Key;

use super::inbound::Inbound;

/// There is at most one for each slot. Nothing allocates or frees under the lock, since a key may be
/// revoked from inside `malloc`.
#[derive(Default)]
pub(super) struct Initiators(Mutex<ArrayVec<Arc<Inbound>, 256>>);

impl Initiators {
    /// Returns whether there was room.
    pub fn add(&self, inbound: &Arc<Inbound>) -> bool {
        lock(&self.0).try_push(Arc::clone(inbound)).is_ok()
    }

    pub fn remove(&self, inbound: &Arc<Inbound>) {
        lock(&self.0).retain(|other| !Arc::ptr_eq(other, inbound));
    }

    /// Ends the direct accesses that `concerns` picks. Their key or QP must be withdrawn already.
    pub fn revoke(&self, concerns: impl Fn(DirectAccess) -> bool) {
        for inbound in lock(&self.0).iter() {
            inbound.ring.accesses.revoke(inbound.peer.pid, &concerns);
        }
    }
}

impl DirectPeers for Initiators {
    fn revoke_key(&self, key: Key) {
        self.revoke(|access| access.key == key);
    }
}
