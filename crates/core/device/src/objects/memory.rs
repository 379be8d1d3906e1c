//! Memory regions and windows.

use std::ops::Deref;
use std::sync::Arc;

use softverbs_config::Call;
use softverbs_diagnostics::regions::{RegionEntry, Registered};
use softverbs_memory::{Advice, DeviceMemory, NullKey, Origin, Proxy, Registration, WindowKey};
use softverbs_proto::verbs::{Access, Sge, WindowType};
use softverbs_report::resources::{Listing, Resource};
use softverbs_report::{Error, Result};
use softverbs_wire::Key;

use super::context::Pd;
use crate::quota::Share;

/// A memory region. Dropping it waits until nobody is using its key.
#[derive(Debug)]
pub struct Mr {
    registration: Registration,
    /// Present once [`Mr::watch`] has had an effect.
    watched: Option<(Key, Option<RegionEntry>)>,
    listing: Listing,
    pd: Arc<Pd>,
    _share: Share,
}

/// A memory window. Dropping it unbinds it, and waits until nobody is using its key.
#[derive(Debug)]
pub struct Mw {
    key: WindowKey,
    _pd: Arc<Pd>,
    _share: Share,
}

/// An L_Key under which every address reads as zeros and takes any write.
#[derive(Debug)]
pub struct NullMr {
    key: NullKey,
    _pd: Arc<Pd>,
}

impl Pd {
    /// Registers `len` bytes at `addr`, which requests will name from `iova` on.
    ///
    /// # Safety
    /// Until the region is dropped, the device may read these addresses at any time, and write
    /// them if `access` has local write. They must not be lent out in a way that forbids this.
    /// The memory must be what `origin` says.
    pub unsafe fn register(
        self: &Arc<Self>,
        origin: Origin,
        (addr, len): (*mut u8, usize),
        iova: u64,
        access: Access,
    ) -> Result<Mr> {
        self.device().check_call(Call::RegMr)?;
        let memory = &self.device().memory;
        // SAFETY: the caller's promise.
        let registration =
            unsafe { memory.register((self.id(), origin), (addr, len), iova, access) }?;
        self.new_mr(registration, len as u64)
    }

    /// Registers `len` bytes of device memory at `offset`, which requests will name from 0 on.
    pub fn register_device_memory(
        self: &Arc<Self>,
        memory: &Arc<DeviceMemory>,
        (offset, len): (u64, usize),
        access: Access,
    ) -> Result<Mr> {
        let range = (memory.at(offset, len)?, len);
        // SAFETY: the range is ours and never lent out, and the region keeps it allocated.
        unsafe { self.register(Origin::Device(Arc::clone(memory)), range, 0, access) }
    }

    /// Registers `len` bytes from `iova` on that `proxy` stands in for.
    pub fn register_proxy(
        self: &Arc<Self>,
        range: (u64, u64),
        access: Access,
        proxy: Arc<dyn Proxy>,
    ) -> Result<Mr> {
        let memory = &self.device().live()?.memory;
        self.new_mr(memory.register_proxy(self.id(), range, access, proxy)?, range.1)
    }

    fn new_mr(self: &Arc<Self>, registration: Registration, len: u64) -> Result<Mr> {
        let _share = self.device().quotas.mrs.take()?;
        let listing = self.device().list(self.describe_mr(registration.key(), len));
        Ok(Mr { registration, watched: None, listing, pd: Arc::clone(self), _share })
    }

    fn describe_mr(&self, key: Key, len: u64) -> Resource {
        Resource::Mr { pd: self.listing.number(), key: key.0, len }
    }

    /// Acts on `advice` for a range of a region with [`Access::ON_DEMAND`].
    pub fn advise(&self, advice: Advice, range: &Sge) -> Result<()> {
        self.device().live()?.memory.advise(self.id(), advice, range)
    }

    pub fn alloc_mw(self: &Arc<Self>, kind: WindowType) -> Result<Mw> {
        self.device().check_call(Call::AllocMw)?;
        let _share = self.device().quotas.mws.take()?;
        let key = self.device().memory.alloc_window(self.id(), kind)?;
        Ok(Mw { key, _pd: Arc::clone(self), _share })
    }

    pub fn alloc_null_mr(self: &Arc<Self>) -> Result<NullMr> {
        let key = self.device().live()?.memory.alloc_null_key(self.id())?;
        Ok(NullMr { key, _pd: Arc::clone(self) })
    }
}

impl Mr {
    /// The L_Key, which is the R_Key too unless [`Self::watch`] gives another.
    #[inline]
    pub fn key(&self) -> Key {
        self.registration.key()
    }

    pub fn pd(&self) -> &Arc<Pd> {
        &self.pd
    }

    /// For a region of a C program, when it is registered and each time that changes. Returns its R_Key,
    /// which differs from the L_Key under `--strict` and `--shake`.
    pub fn watch(&mut self, registered: Registered) -> Key {
        let (device, lkey) = (self.pd.device(), self.key());
        if !device.settings().watches_program() {
            return lkey;
        }
        let (rkey, entry) =
            self.watched.get_or_insert_with(|| (self.registration.separate_keys(), None));
        *entry = None;
        *entry = Some(RegionEntry::new(&device.memory.keys, lkey, registered));
        *rkey
    }

    /// Fails while a window is bound to the region. Dropping it anyway makes the window useless.
    pub fn check_unbound(&self) -> Result<()> {
        self.pd.device().live().and_then(|_| self.registration.check_unbound())
    }

    /// Under `--strict`, reports a request that still uses the region, which is about to be dropped.
    pub fn audit_unused(&self) {
        if let Some(buffers) = self.pd.device().live().ok().and_then(|it| it.buffers.as_ref()) {
            buffers.on_deregister(self.key());
        }
    }

    /// See [`Registration::reregister`].
    ///
    /// # Safety
    /// As for [`Pd::register`].
    pub unsafe fn reregister(
        &mut self,
        pd: &Arc<Pd>,
        range: (*mut u8, usize, bool),
        iova: u64,
        access: Access,
    ) -> Result<()> {
        pd.device().live()?;
        if !Arc::ptr_eq(pd.context(), self.pd.context()) {
            return Err(Error::Invalid("a region cannot move to another context"));
        }
        // SAFETY: the caller's promise.
        unsafe { self.registration.reregister(pd.id(), range, iova, access) }?;
        self.listing.update(pd.describe_mr(self.key(), range.1 as u64));
        self.pd = Arc::clone(pd);
        Ok(())
    }
}

impl Deref for Mw {
    type Target = WindowKey;

    fn deref(&self) -> &WindowKey {
        &self.key
    }
}

impl NullMr {
    pub fn key(&self) -> Key {
        self.key.key()
    }
}
