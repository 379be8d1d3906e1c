//! Loom's checks that a dead key is dead, for our own threads and for peers on the direct route.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use softverbs_proto::verbs::{Access as Rights, PdId, Place, Region};

use super::Keys;
use crate::atomic::AtomicBool;
use crate::shm::models::{ANNOUNCE, stopped_access_is_emptied};
use softverbs_model::{Function, check, spawn};

const KEYS: &str = "memory/keys.rs";
const CLEAR: Function = ("memory/entry.rs", "clear");

struct Owner {
    keys: Keys,
    place: Place,
    /// Stands for the region's bytes.
    touched: AtomicBool,
}

impl Owner {
    fn new() -> Arc<Self> {
        let (keys, pd, needs) = (Keys::new(), PdId(1), Rights::REMOTE_WRITE);
        let key = keys.insert(&Region { pd, access: needs, iova: 0, len: 8 });
        let place = Place { pd, key, addr: 0, needs };
        Arc::new(Self { keys, place, touched: AtomicBool::default() })
    }
}

#[test]
fn an_access_is_over_when_its_key_has_been_withdrawn() {
    check(&[(KEYS, "drop"), (KEYS, "await_users"), CLEAR], || {
        let owner = Owner::new();
        let user = spawn(&owner, |owner| {
            owner.keys.hold(&owner.place, 8).map(|_held| owner.touched.store(true, Relaxed)).is_ok()
        });
        owner.keys.withdraw(owner.place.key);
        let is_over = owner.touched.load(Relaxed);
        user.join().unwrap() == is_over
    });
}

#[test]
fn a_plain_access_is_over_when_its_key_has_been_diverted() {
    check(&[(KEYS, "hold"), (KEYS, "drop"), (KEYS, "await_users"), (KEYS, "divert")], || {
        let owner = Owner::new();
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
        let owner = Owner::new();
        let target = owner.keys.published().locate(&owner.place, 8).unwrap();
        stopped_access_is_emptied(
            &owner,
            || target.is_current(Relaxed),
            |owner| owner.keys.withdraw(owner.place.key),
        )
    });
}
