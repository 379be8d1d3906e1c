//! Loom's checks that neither our threads nor a direct peer can use a withdrawn key or QP.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use softverbs_model::{Function, check, spawn};
use softverbs_os::mapping::Mapping;
use softverbs_proto::verbs::{Access, PdId, Place, Region};
use softverbs_wire::{Key, Mtu, Psn, Qpn};

use crate::atomic::AtomicBool;
use crate::direct::qps::{PublishedQps, QpAccess};
use crate::direct::{DirectAccess, DirectAccesses};
use crate::keys::{CallingThread, Keys};

const KEYS: &str = "keys/mod.rs";
const CLEAR: Function = ("keys/entry.rs", "clear");
const ANNOUNCE: Function = ("direct/access.rs", "arm");
const REVOKE: Function = ("direct/access.rs", "revoke");
const QPN: Qpn = Qpn::new(0x1_0002);

struct Responder {
    keys: Keys,
    place: Place,
    /// Stands for the region's bytes.
    touched: AtomicBool,
}

impl Responder {
    fn new() -> Arc<Self> {
        let (keys, pd, needs) = (Keys::new(), PdId(1), Access::REMOTE_WRITE);
        let key = keys.insert(&Region { pd, access: needs, iova: 0, len: 8 });
        let place = Place { pd, key, addr: 0, needs };
        Arc::new(Self { keys, place, touched: AtomicBool::default() })
    }
}

#[test]
fn an_access_is_over_when_its_key_has_been_withdrawn() {
    check(&[(KEYS, "drop"), (KEYS, "await_users"), CLEAR], || {
        let owner = Responder::new();
        let user = spawn(&owner, |owner| {
            owner.keys.hold(&owner.place, 8).map(|_held| owner.touched.store(true, Relaxed)).is_ok()
        });
        owner.keys.withdraw(owner.place.key);
        let is_over = owner.touched.load(Relaxed);
        user.join().unwrap() == is_over
    });
}

#[test]
fn an_uncounted_access_is_over_when_its_busy_key_has_been_withdrawn() {
    const THREADS: &str = "keys/threads.rs";
    check(&[(THREADS, "name"), (THREADS, "drop"), (THREADS, "await_uses")], || {
        let owner = Responder::new();
        owner.keys.hold(&owner.place, 8).unwrap().make_busy();
        let user = spawn(&owner, |owner| {
            let held = owner.keys.hold_busy(CallingThread::get(), &owner.place, 8);
            held.map(|_held| owner.touched.store(true, Relaxed)).is_some()
        });
        owner.keys.withdraw(owner.place.key);
        let is_over = owner.touched.load(Relaxed);
        user.join().unwrap() == is_over
    });
}

#[test]
fn a_plain_access_is_over_when_its_key_has_been_diverted() {
    check(&[(KEYS, "hold"), (KEYS, "drop"), (KEYS, "await_users"), (KEYS, "divert")], || {
        let owner = Responder::new();
        let user = spawn(&owner, |owner| {
            let held = owner.keys.hold(&owner.place, 8).unwrap();
            held.is_plain().then(|| owner.touched.store(true, Relaxed)).is_some()
        });
        owner.keys.divert(owner.place.key);
        owner.keys.await_accesses(owner.place.key);
        let is_over = owner.touched.load(Relaxed);
        user.join().unwrap() == is_over
    });
}

#[test]
fn a_peer_that_stops_after_checking_a_key_cannot_use_it_once_it_is_dead() {
    check(&[CLEAR, ANNOUNCE], || {
        let owner = Responder::new();
        let target = owner.keys.published().locate(&owner.place, 8).unwrap();
        stopped_access_is_emptied(
            &owner,
            || target.is_current(),
            |owner| owner.keys.withdraw(owner.place.key),
        )
    });
}

/// A peer announces an access and checks again that it `is_allowed`, while the owner withdraws a
/// key or QP and revokes. Returns whether a call that the peer made afterwards would touch nothing.
fn stopped_access_is_emptied<T: Send + Sync + 'static>(
    owner: &Arc<T>,
    is_allowed: impl FnOnce() -> bool,
    withdraw: fn(&T),
) -> bool {
    let (accesses, owner) =
        (Arc::new(Mapping::<DirectAccesses>::private().unwrap()), Arc::clone(owner));
    let revoker = spawn(&accesses, move |accesses| {
        withdraw(&owner);
        accesses.revoke(std::process::id().cast_signed(), |_| true);
    });
    // No thread has id 0, so this one counts as stopped.
    let announced = accesses.announce(DirectAccess { key: Key(1), qpn: QPN }, 0, [(0, 8); _]);
    let announced = announced.filter(|_| is_allowed());
    revoker.join().unwrap();
    // SAFETY: the ranges lie in the accesses, and nobody is changing them.
    announced.is_none_or(|announced| unsafe { announced.iovecs().read() }.iov_len == 0)
}

#[test]
fn a_peer_that_stops_after_checking_a_qp_cannot_use_it_once_it_is_withdrawn() {
    check(&[("direct/qps.rs", "withdraw"), ANNOUNCE, REVOKE], || {
        let (mtu, rights) = (Mtu::B1024, Access::REMOTE_WRITE);
        let qps = Arc::new(Mapping::<PublishedQps>::private().unwrap());
        qps.of(QPN).publish(QpAccess::new(QPN, mtu, rights, PdId(1)), Psn::new(0));
        stopped_access_is_emptied(
            &qps,
            || qps.of(QPN).admits(QPN, mtu, rights).is_some(),
            |qps| assert!(qps.of(QPN).withdraw()),
        )
    });
}
