//! Registered memory. Nothing is pinned: a region follows its virtual addresses.

mod arena;
mod buffer;
mod device;
mod guard;
mod keys;
mod lease;
mod mapped;
#[cfg(test)]
mod models;
mod paging;
mod proxy;
mod windows;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use softverbs_proto::verbs::{Access, Region};
use softverbs_wire::Key;

pub use arena::Pages;
pub(crate) use arena::{Space, part_from_parent};
pub use buffer::Buffer;
pub use device::DeviceMemory;
pub(crate) use keys::{Keys, Located, Pinned, PublishedKeys};
pub(crate) use lease::Lease;
pub use paging::Advice;
pub use proxy::Proxy;
pub(crate) use windows::Windows;
pub use windows::{Mw, NullMr};

use crate::context::Share;
use crate::fault::Call;
use crate::node::Node;
use crate::{Error, Pd, Result};

/// A memory region. Dropping it waits until nobody is using its key.
#[derive(Debug)]
pub struct Mr {
    pd: Arc<Pd>,
    key: Key,
    /// What it counts against the memlock limit.
    locked: u64,
    _share: Share,
    /// Keeps device memory alive.
    _backing: Option<Arc<DeviceMemory>>,
}

impl Pd {
    /// Registers `len` bytes at `addr`, which requests will name from `iova` on. With
    /// [`Access::ON_DEMAND`] they need not be mapped, and may be the whole address space.
    ///
    /// # Safety
    /// Until the region is dropped, the device may read these addresses at any time, and write
    /// them if `access` has local write. They must not be lent out in a way that forbids this.
    pub unsafe fn register(
        self: &Arc<Self>,
        addr: *mut u8,
        len: usize,
        iova: u64,
        access: Access,
    ) -> Result<Mr> {
        // SAFETY: the caller's promise.
        unsafe { self.register_backed((addr, len), iova, access, None) }
    }

    /// # Safety
    /// As for [`Self::register`].
    unsafe fn register_backed(
        self: &Arc<Self>,
        (addr, len): (*mut u8, usize),
        iova: u64,
        access: Access,
        backing: Option<Arc<DeviceMemory>>,
    ) -> Result<Mr> {
        let node = self.node()?;
        node.check_call(Call::RegMr)?;
        let base = addr.expose_provenance();
        let region = self.check_region(base, len, iova, access)?;
        let _share = node.quotas.mrs.take()?;
        let locked = if backing.is_some() { 0 } else { pinned_size(&region, base) };
        relock(node, 0, locked)?;
        let key = node.keys.insert(&region, base).inspect_err(|_| _ = relock(node, locked, 0))?;
        Ok(Mr { key, locked, _share, pd: Arc::clone(self), _backing: backing })
    }

    fn check_region(&self, base: usize, len: usize, iova: u64, access: Access) -> Result<Region> {
        let writes = access.contains(Access::LOCAL_WRITE);
        if access.intersects(Access::CHANGING) && !writes {
            return Err(Error::Invalid(
                "IBV_ACCESS_REMOTE_WRITE and IBV_ACCESS_REMOTE_ATOMIC need IBV_ACCESS_LOCAL_WRITE too",
            ));
        }
        if access.contains(Access::FLUSH_PERSISTENT) {
            return Err(Error::Unsupported("the device cannot make memory persistent"));
        }
        if base.checked_add(len).is_none() || iova.checked_add(len as u64).is_none() {
            return Err(Error::Invalid("the region wraps around the address space"));
        }
        let mut access = access - keys::PRIVATE;
        if !access.contains(Access::ON_DEMAND) {
            let sharing = mapped::inspect(base..base + len, writes)
                .ok_or(Error::NotMapped { addr: base, len })?;
            access.set(keys::PRIVATE, sharing == mapped::Sharing::Private);
        }
        let limits = self.context().device().limits();
        if len as u64 > limits.max_mr_size && !access.contains(Access::ON_DEMAND) {
            let (what, max) = ("the region's size", limits.max_mr_size);
            return Err(Error::Range { what, value: len as u64, min: 0, max });
        }
        // Adapters without atomics take the flag, and refuse the requests.
        let access = if limits.atomics { access } else { access - Access::REMOTE_ATOMIC };
        guard::install();
        Ok(Region { pd: self.id(), access, iova, len: len as u64 })
    }
}

/// The whole pages that an adapter would pin, even those that another region has too.
fn pinned_size(region: &Region, base: usize) -> u64 {
    if region.len == 0 || region.access.contains(Access::ON_DEMAND) {
        return 0;
    }
    let page = rustix::param::page_size() as u64;
    (base as u64 % page + region.len).next_multiple_of(page)
}

/// Counts `new` bytes against the memlock limit in place of `old`, or changes nothing.
fn relock(node: &Node, old: u64, new: u64) -> Result<()> {
    let max = node.settings.limits.memlock;
    let sum = |locked: u64| (locked - old).checked_add(new).filter(|&sum| sum <= max);
    let counted = node.quotas.locked.fetch_update(Relaxed, Relaxed, sum);
    counted.map(drop).or(Err(Error::Memlock { asked: new.saturating_sub(old), max }))
}

impl Mr {
    /// Both the L_Key and the R_Key.
    pub fn key(&self) -> Key {
        self.key
    }

    pub fn pd(&self) -> &Arc<Pd> {
        &self.pd
    }

    /// Fails while a window is bound to the region. Dropping it anyway makes the window useless.
    pub fn check_unbound(&self) -> Result<()> {
        if self.pd.node()?.windows.are_bound_to(self.key) {
            return Err(Error::Busy("a window is bound to the region"));
        }
        Ok(())
    }

    /// Under `--strict`, reports a request that still uses the region, which is about to be dropped.
    pub fn audit_unused(&self) {
        if let Some(buffers) = self.pd.node().ok().and_then(|node| node.buffers.as_ref()) {
            buffers.on_deregister(self.key);
        }
    }

    /// Registers anew under the same key, or changes nothing. On return nobody is using the key in
    /// its old meaning, and requests that met the change have failed.
    ///
    /// # Safety
    /// As for [`Pd::register`].
    pub unsafe fn reregister(
        &mut self,
        pd: &Arc<Pd>,
        (addr, len): (*mut u8, usize),
        iova: u64,
        access: Access,
    ) -> Result<()> {
        let (node, base) = (pd.node()?, addr.expose_provenance());
        if !Arc::ptr_eq(pd.context(), self.pd.context()) {
            return Err(Error::Invalid("a region cannot move to another context"));
        }
        self.check_unbound()?;
        let region = pd.check_region(base, len, iova, access)?;
        let locked = pinned_size(&region, base);
        relock(node, self.locked, locked)?;
        self.locked = locked;
        node.keys.withdraw(self.key, || node.shut_out_key(self.key));
        node.keys.publish(self.key, &region, base);
        self.pd = Arc::clone(pd);
        Ok(())
    }
}

impl Drop for Mr {
    fn drop(&mut self) {
        if let Ok(node) = self.pd.node() {
            node.keys.remove(self.key, || node.shut_out_key(self.key));
            node.quotas.locked.fetch_sub(self.locked, Relaxed);
        }
    }
}
