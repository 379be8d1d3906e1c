//! Loom's checks of taking back an access that is under way.

use std::sync::Arc;

use softverbs_proto::verbs::{Access as Rights, PdId};
use softverbs_wire::{Key, Mtu, Psn, Qpn};

use super::Access;
use super::gates::{Gates, Terms};
use crate::os::mapping::Mapping;
use crate::shm::ring::Ring;
use softverbs_model::{Function, check, spawn};

pub const ANNOUNCE: Function = ("shm/direct/access.rs", "announce");
const REVOKE: Function = ("shm/direct/access.rs", "revoke");
const GATES: &str = "shm/direct/gates.rs";
const QPN: Qpn = Qpn::new(0x1_0002);

/// A peer announces an access and checks again that it `is_allowed`, while the owner withdraws its
/// leave and revokes. Returns whether a call that the peer made afterwards would touch nothing.
pub fn stopped_access_is_emptied<T: Send + Sync + 'static>(
    owner: &Arc<T>,
    is_allowed: impl FnOnce() -> bool,
    withdraw: fn(&T),
) -> bool {
    let (ring, owner) = (Arc::new(Mapping::<Ring>::private().unwrap()), Arc::clone(owner));
    let revoker = spawn(&ring, move |ring| {
        withdraw(&owner);
        ring.accesses.revoke(std::process::id().cast_signed(), |_| true);
    });
    // No thread has id 0, so this one counts as stopped.
    let announced = ring.accesses.announce(Access { key: Key(1), qpn: QPN }, 0, [(0, 8); _]);
    let announced = announced.filter(|_| is_allowed());
    revoker.join().unwrap();
    // SAFETY: the ranges lie in the ring, and nobody is changing them.
    announced.is_none_or(|announced| unsafe { announced.iovecs().read() }.iov_len == 0)
}

#[test]
fn a_peer_that_stops_after_passing_a_gate_cannot_use_it_once_it_is_closed() {
    check(&[(GATES, "close"), ANNOUNCE, REVOKE], || {
        let (mtu, rights) = (Mtu::B1024, Rights::REMOTE_WRITE);
        let gates = Arc::new(Mapping::<Gates>::private().unwrap());
        gates.of(QPN).open(Terms::new(QPN, mtu, rights, PdId(1)), Psn::new(0));
        stopped_access_is_emptied(
            &gates,
            || gates.of(QPN).admits(QPN, mtu, rights).is_some(),
            |gates| assert!(gates.of(QPN).close()),
        )
    });
}
