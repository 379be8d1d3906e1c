//! Loom's checks that accesses to a region are seen in order, and that neither our threads nor a direct
//! peer can use a withdrawn key or QP.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use softverbs_model::{Function, check, spawn};
use softverbs_os::mapping::Mapping;
use softverbs_proto::verbs::{Access, PdId, Place, Region};
use softverbs_wire::{Key, Mtu, Psn, Qpn};

use crate::atomic::AtomicBool;
use crate::direct::access::UNMAPPABLE;
use crate::direct::qps::{PublishedQps, QpAccess};
use crate::direct::{DirectAccess, DirectAccesses};
use crate::guard::{WORD, load_in_order, store_in_order};
use crate::keys::{CallingThread, Keys};

const GUARD: &str = "guard/mod.rs";
const QPS: &str = "direct/qps.rs";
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
fn a_write_is_whole_when_its_last_word_has_been_read() {
    check(&[(GUARD, "store_in_order"), (GUARD, "load_in_order")], || {
        let words = Arc::<[AtomicBool; 2]>::default();
        let reader = spawn(&words, |[first, last]| {
            !load_in_order(|| last.load(Relaxed)) || load_in_order(|| first.load(Relaxed))
        });
        store_in_order(0, 2 * WORD, |part| {
            part.step_by(WORD).for_each(|at| words[at / WORD].store(true, Relaxed));
            true
        });
        reader.join().unwrap()
    });
}

const MTU: Mtu = Mtu::B1024;

fn publish(qps: &PublishedQps, expected: u32) {
    let access = QpAccess::new(QPN, MTU, Access::REMOTE_WRITE, PdId(1));
    qps.of(QPN).publish(access, Psn::new(expected));
}

fn admits(qps: &PublishedQps) -> bool {
    qps.of(QPN).admits(QPN, MTU, Access::REMOTE_WRITE).is_some()
}

#[test]
fn a_direct_access_follows_the_requests_that_its_responder_has_executed() {
    check(&[(QPS, "publish"), (QPS, "expects")], || {
        let owner = Arc::new((Mapping::<PublishedQps>::private().unwrap(), AtomicBool::default()));
        let peer = spawn(&owner, |(qps, placed)| {
            !qps.of(QPN).expects(Psn::new(1)) || placed.load(Relaxed)
        });
        owner.1.store(true, Relaxed);
        publish(&owner.0, 1);
        peer.join().unwrap()
    });
}

#[test]
fn a_qp_that_admits_a_peer_shows_no_earlier_psn() {
    check(&[(QPS, "publish"), (QPS, "admits")], || {
        let qps = Arc::new(Mapping::<PublishedQps>::private().unwrap());
        let peer = spawn(&qps, |qps| !admits(qps) || qps.of(QPN).expects(Psn::new(1)));
        publish(&qps, 1);
        peer.join().unwrap()
    });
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
        stopped_access_is_spoiled(
            &owner,
            || target.is_current(),
            |owner| owner.keys.withdraw(owner.place.key),
        )
    });
}

/// A peer announces an access and checks again that it `is_allowed`, while the owner withdraws a
/// key or QP and revokes. Returns whether a call that the peer made afterwards would touch nothing.
fn stopped_access_is_spoiled<T: Send + Sync + 'static>(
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
    announced
        .is_none_or(|announced| unsafe { announced.iovecs().read() }.iov_base.addr() == UNMAPPABLE)
}

#[test]
fn a_peer_that_stops_after_checking_a_qp_cannot_use_it_once_it_is_withdrawn() {
    check(&[(QPS, "withdraw"), ANNOUNCE, REVOKE], || {
        let qps = Arc::new(Mapping::<PublishedQps>::private().unwrap());
        publish(&qps, 0);
        stopped_access_is_spoiled(&qps, || admits(&qps), |qps| assert!(qps.of(QPN).withdraw()))
    });
}
