//! Loom's checks that a dead key is dead, for our own threads and for peers on the direct route.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use softverbs_proto::verbs::{Access as Rights, PdId, Place, Region};

use super::Keys;
use crate::os::atomic::AtomicBool;
use crate::os::model::{check, spawn};
use crate::shm::models::{ANNOUNCE, stopped_access_is_emptied};

const KEYS: &str = "memory/keys.rs";

struct Owner {
    keys: Keys,
    place: Place,
    /// Stands for the region's bytes.
    touched: AtomicBool,
}

impl Owner {
    fn new() -> Arc<Self> {
        let (keys, pd, needs) = (Keys::new().unwrap(), PdId(1), Rights::REMOTE_WRITE);
        let key = keys.insert(&Region { pd, access: needs, iova: 0, len: 8 }, 0).unwrap();
        let place = Place { pd, key, addr: 0, needs };
        Arc::new(Self { keys, place, touched: AtomicBool::default() })
    }
}

#[test]
fn a_pinned_access_is_over_when_its_key_has_been_removed() {
    check(&[(KEYS, "pin"), (KEYS, "is_current"), (KEYS, "drop"), (KEYS, "withdraw")], || {
        let owner = Owner::new();
        let user = spawn(&owner, |owner| {
            owner.keys.pin(&owner.place, 8).map(|_pin| owner.touched.store(true, Relaxed)).is_ok()
        });
        owner.keys.remove(owner.place.key, || ());
        let is_over = owner.touched.load(Relaxed);
        user.join().unwrap() == is_over
    });
}

#[test]
fn a_peer_that_stops_after_checking_a_key_cannot_use_it_once_it_is_dead() {
    check(&[(KEYS, "is_current"), (KEYS, "withdraw"), ANNOUNCE], || {
        let owner = Owner::new();
        let target = owner.keys.table.locate(&owner.place, 8).unwrap();
        stopped_access_is_emptied(
            &owner,
            || target.is_current(),
            |owner| owner.keys.remove(owner.place.key, || ()),
        )
    });
}
