//! Regions whose bytes lie elsewhere, and are reached through calls.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use softverbs_os::lock;
use softverbs_proto::verbs::Place;
use softverbs_wire::Key;
use softverbs_wire::roce::AtomicOp;

use crate::guard::transfer::Transfer;

/// Stands in for the memory of a region.
///
/// The device has checked the key, the rights and the bounds, and passes the address by which the
/// peer names the bytes. A long request comes in several calls, in ascending order. `false` or
/// `None` fails the request as if the memory had been unmapped.
///
/// The calls hold up the device, and must not use it. They may use another.
pub trait Proxy: Send + Sync {
    /// Fills `into` from `address`.
    fn read(&self, address: u64, into: &mut [u8]) -> bool;
    /// Stores `data` at `address`.
    fn write(&self, address: u64, data: &[u8]) -> bool;
    /// Adds to the aligned word at `address`, and returns what it held.
    fn fetch_add(&self, address: u64, add: u64) -> Option<u64>;
    /// Sets the aligned word at `address` to `new` if it holds `expected`, and returns what it held.
    fn compare_swap(&self, address: u64, expected: u64, new: u64) -> Option<u64>;
}

#[derive(Default)]
pub struct Proxies(Mutex<HashMap<Key, Arc<dyn Proxy>>>);

impl Proxies {
    pub fn insert(&self, key: Key, proxy: Arc<dyn Proxy>) {
        lock(&self.0).insert(key, proxy);
    }

    /// The proxy gets a copy of the bytes, since they may lie in a ring that a peer can write to.
    pub fn carry_out(&self, place: &Place, transfer: &mut Transfer<'_>) -> bool {
        let Some(proxy) = lock(&self.0).get(&place.key).cloned() else { return false };
        match transfer {
            Transfer::Read(into) => {
                let mut copy = vec![0; into.len()];
                proxy.read(place.addr, &mut copy).then(|| into.copy_from(&copy)).is_some()
            }
            Transfer::Write(data) => proxy.write(place.addr, &data.to_vec()),
            Transfer::Atomic(op, old) => match *op {
                AtomicOp::FetchAdd { add } => proxy.fetch_add(place.addr, add),
                AtomicOp::CompareSwap { compare, swap } => {
                    proxy.compare_swap(place.addr, compare, swap)
                }
            }
            .map(|value| **old = value)
            .is_some(),
        }
    }

    pub fn remove(&self, key: Key) {
        // Dropping it runs foreign code, so that waits until the lock is free.
        let _proxy = lock(&self.0).remove(&key);
    }
}
