//! Regions whose bytes lie elsewhere, and are reached through calls.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use softverbs_proto::verbs::{Access, KeyError, Region};
use softverbs_wire::Key;

use super::Mr;
use crate::os::lock;
use crate::{Error, Pd, Result};

/// Such a region seems to lie this far above its addresses. No process has pages there, so a peer's
/// direct route fails and falls back on the ring.
const ORIGIN: usize = 0xffff_0000_0000_0000;
const ADDRESSES: u64 = 1 << 47;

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
pub(super) struct Proxies(Mutex<HashMap<Key, Arc<dyn Proxy>>>);

/// The address to tell a proxy, if `start` is not one of real memory.
#[inline]
pub(super) fn address(start: *mut u8) -> Option<u64> {
    start.addr().checked_sub(ORIGIN).map(|address| address as u64)
}

impl Proxies {
    #[cold]
    pub fn ask<T>(
        &self,
        key: Key,
        call: impl FnOnce(&dyn Proxy) -> Option<T>,
    ) -> Result<T, KeyError> {
        let proxy = lock(&self.0).get(&key).cloned();
        proxy.and_then(|proxy| call(&*proxy)).ok_or(KeyError::Unmapped)
    }

    pub fn remove(&self, key: Key) {
        // Dropping it runs foreign code, so that waits until the lock is free.
        let _proxy = lock(&self.0).remove(&key);
    }
}

impl Pd {
    /// Registers `len` bytes from `iova` on that `proxy` stands in for.
    pub fn register_proxy(
        self: &Arc<Self>,
        (iova, len): (u64, u64),
        access: Access,
        proxy: Arc<dyn Proxy>,
    ) -> Result<Mr> {
        if iova.checked_add(len).is_none_or(|end| end > ADDRESSES) {
            return Err(Error::Invalid("a proxy's addresses must lie below 2^47"));
        }
        let node = self.node()?;
        let (_share, key) = (node.quotas.mrs.take()?, node.keys.reserve(0)?);
        lock(&node.keys.proxies.0).insert(key, proxy);
        let region = Region { pd: self.id(), access, iova, len };
        node.keys.publish(key, &region, ORIGIN + iova as usize);
        Ok(Mr { key, locked: 0, _share, pd: Arc::clone(self), _backing: None })
    }
}
