//! Memory regions: what may be registered, and for how long its key lives.

use std::ops::Range;
use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustix::mm::{Advice, madvise};
use softverbs_proto::verbs::{Access, PdId, Region};
use softverbs_report::{Error, Result};
use softverbs_wire::Key;

use super::windows::other_key;
use super::{MemoryTable, device_memory::DeviceMemory};
use crate::arena;
use crate::guard::{self, handler};
use crate::keys::{Backing, RegionFlags, proxy::Proxy};
use crate::pinning::{PinnedRegion, whole_pages};
use crate::preload::Preload;
use crate::vma::{self, Sharing, Vma};

/// A proxy's addresses stand for those of another process.
const PROXY_ADDRESSES: u64 = 1 << 47;

/// A registered region. Dropping it waits until nobody is using its key.
#[derive(Debug)]
pub struct Registration {
    table: Arc<MemoryTable>,
    key: Key,
    /// `None` for memory that is on demand, or that the program cannot take away.
    pin: Option<PinnedRegion>,
    /// Whether it was pinned for writing.
    is_writable: bool,
    /// Its R_Key is not its L_Key.
    has_two_keys: bool,
    /// What it counts against the memlock limit.
    locked: u64,
    origin: Origin,
}

/// Who owns a region's memory.
#[derive(Debug)]
pub enum Origin {
    /// The program's, which it may unmap at any time.
    Program,
    /// `Pages` or heap memory of ours, which outlives the region.
    Library,
    /// Device memory, which the region keeps allocated.
    Device(Arc<DeviceMemory>),
    Proxy,
}

/// A registration that has been checked.
struct CheckedRegion {
    region: Region,
    backing: Backing,
    /// The mappings to pin.
    vmas: Vec<Vma>,
    /// The whole pages that an adapter would pin, even those that another region has too.
    locked: u64,
}

impl MemoryTable {
    /// Registers `len` bytes at `addr`, which requests will name from `iova` on. With
    /// [`Access::ON_DEMAND`] the region follows its addresses, which need not be mapped, and may be
    /// the whole address space. Otherwise it keeps its pages, if a [`Preload`] is attached.
    ///
    /// # Safety
    /// Until the region is dropped, the device may read these addresses at any time, and write
    /// them if `access` has local write. They must not be lent out in a way that forbids this. The
    /// memory must be what `origin` says.
    pub unsafe fn register(
        self: &Arc<Self>,
        (pd, origin): (PdId, Origin),
        (addr, len): (*mut u8, usize),
        iova: u64,
        access: Access,
    ) -> Result<Registration> {
        let checked =
            self.check_region((pd, &origin), (addr.expose_provenance(), len), iova, access)?;
        let mut registration = self.reserve_region(origin)?;
        registration.charge_memlock(checked.locked)?;
        registration.publish(&checked);
        Ok(registration)
    }

    /// Registers `len` bytes from `iova` on that `proxy` stands in for.
    pub fn register_proxy(
        self: &Arc<Self>,
        pd: PdId,
        (iova, len): (u64, u64),
        access: Access,
        proxy: Arc<dyn Proxy>,
    ) -> Result<Registration> {
        if iova.checked_add(len).is_none_or(|end| end > PROXY_ADDRESSES) {
            return Err(Error::Invalid("a proxy's addresses must lie below 2^47"));
        }
        let (keys, mr) = (&self.keys, self.reserve_region(Origin::Proxy)?);
        keys.proxies.insert(mr.key, proxy);
        let backing =
            Backing { base: iova as usize, flags: RegionFlags::PROXY, ..Backing::default() };
        keys.publish(mr.key, &Region { pd, access, iova, len }, &backing);
        Ok(mr)
    }

    /// A region whose key is reserved but not yet valid.
    fn reserve_region(self: &Arc<Self>, origin: Origin) -> Result<Registration> {
        let (table, key) = (Arc::clone(self), self.keys.reserve(0)?);
        let (is_writable, has_two_keys) = (false, false);
        Ok(Registration { table, key, pin: None, is_writable, has_two_keys, locked: 0, origin })
    }

    fn check_region(
        &self,
        (pd, origin): (PdId, &Origin),
        (base, len): (usize, usize),
        iova: u64,
        access: Access,
    ) -> Result<CheckedRegion> {
        let (writes, on_demand) =
            (access.contains(Access::LOCAL_WRITE), access.contains(Access::ON_DEMAND));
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
        let (range, mut vmas) = (base..base + len, Vec::new());
        let (arena, flags) = match origin {
            Origin::Program if on_demand => (None, RegionFlags::MAY_FAULT),
            Origin::Program => {
                let refusal = Error::NotMapped { addr: base, len };
                vmas = pinnable(&range, needs_writable(access)).ok_or(refusal)?;
                let arena = arena::place_of(&range);
                (arena, if arena.is_some() { RegionFlags::PRIVATE } else { flags_of(&vmas) })
            }
            _ => (arena::place_of(&range), RegionFlags::PRIVATE),
        };
        let limits = &self.limits;
        if len as u64 > limits.max_mr_size && !on_demand {
            let (what, max) = ("the region's size", limits.max_mr_size);
            return Err(Error::Range { what, value: len as u64, min: 0, max });
        }
        // Adapters without atomics take the flag, and refuse the requests.
        let access = if limits.atomics { access } else { access - Access::REMOTE_ATOMIC };
        let page = rustix::param::page_size();
        let is_locked = len > 0 && !on_demand && !matches!(origin, Origin::Device(_));
        Ok(CheckedRegion {
            region: Region { pd, access, iova, len: len as u64 },
            backing: Backing { base, arena, flags, first_extent: None },
            vmas,
            locked: if is_locked { (base % page + len).next_multiple_of(page) as u64 } else { 0 },
        })
    }
}

/// Linux pins pages for writing also if a window may be bound to them.
fn needs_writable(access: Access) -> bool {
    access.intersects(Access::LOCAL_WRITE | Access::MW_BIND)
}

/// The mappings of `range`, if Linux could pin all its pages.
fn pinnable(range: &Range<usize>, writable: bool) -> Option<Vec<Vma>> {
    if range.is_empty() {
        return Some(Vec::new());
    }
    handler::install();
    // Where a file ends within its mapping, the pages from there on have nothing behind them.
    let is_backed = |vma: &Vma| {
        let (_ready, last) =
            (handler::prepare_thread(), with_exposed_provenance(vma.range.end - 1));
        // SAFETY: the byte is about to be registered, and a fault is caught.
        unsafe { guard::read(last, [0].as_mut_slice().into()) }
    };
    vma::covering(range.clone(), writable)
        .filter(|vmas| vmas.iter().filter(|vma| vma.has_file).all(is_backed))
        .inspect(|_| populate_for_userfaultfd(whole_pages(range.clone())))
}

/// libfabric watches its regions with a `userfaultfd`, but does not serve their faults, since a pinned
/// page has none. The first access to a page that was never touched would wait for ever.
fn populate_for_userfaultfd(pages: Range<usize>) {
    if Preload::get().is_some_and(|preload| preload.uses_userfaultfd.load(Relaxed)) {
        let start = with_exposed_provenance_mut(pages.start);
        // SAFETY: the advice changes no byte.
        let _ = unsafe { madvise(start, pages.len(), Advice::LinuxPopulateRead) };
    }
}

fn flags_of(vmas: &[Vma]) -> RegionFlags {
    let mut flags = RegionFlags::empty();
    // Anybody can truncate a file. Other pages go missing only if the program unmaps them, which
    // is worth guarding against where a preload makes that cheap.
    let may_fault = Preload::get().is_some() || vmas.iter().any(|vma| vma.has_file);
    flags.set(RegionFlags::MAY_FAULT, may_fault);
    flags.set(RegionFlags::PRIVATE, vmas.iter().all(|vma| vma.sharing == Some(Sharing::Private)));
    flags
}

impl Registration {
    /// The L_Key, which is the R_Key too unless [`Self::separate_keys`] has been called.
    #[inline]
    pub fn key(&self) -> Key {
        self.key
    }

    /// Moves the region's remote rights to an R_Key of its own, and returns that.
    pub fn separate_keys(&mut self) -> Key {
        let MemoryTable { keys, windows, .. } = &*self.table;
        if let Some(region) = keys.region(self.key) {
            windows.write().remote_rights.insert(self.key, region.access & Access::REMOTE);
            let local = Region { access: region.access - Access::REMOTE, ..region };
            match &self.pin {
                Some(pin) => pin.change_rights(&local),
                None => keys.change_rights(self.key, &local),
            }
        }
        self.has_two_keys = true;
        other_key(self.key)
    }

    /// Fails while a window is bound to the region. Dropping it anyway makes the window useless.
    pub fn check_unbound(&self) -> Result<()> {
        if self.table.windows.are_bound_to(self.key) {
            return Err(Error::Busy("a window is bound to the region"));
        }
        Ok(())
    }

    /// Registers anew under the same key, or changes nothing. Unless it `moves`, or needs to write
    /// where it could not, the region keeps the pages that it has. On return nobody is using the key
    /// as it was, and requests that raced with the change have failed.
    ///
    /// # Safety
    /// As for [`MemoryTable::register`].
    pub unsafe fn reregister(
        &mut self,
        pd: PdId,
        (addr, len, moves): (*mut u8, usize, bool),
        iova: u64,
        access: Access,
    ) -> Result<()> {
        self.check_unbound()?;
        let keeps_pages = !moves
            && !access.contains(Access::ON_DEMAND)
            && (self.is_writable || !needs_writable(access));
        let range = (addr.expose_provenance(), len);
        if let Some(pin) = self.pin.as_ref().filter(|_| keeps_pages) {
            pin.change_rights(
                &self.table.check_region((pd, &Origin::Library), range, iova, access)?.region,
            );
        } else {
            let checked = self.table.check_region((pd, &self.origin), range, iova, access)?;
            self.charge_memlock(checked.locked)?;
            self.withdraw();
            self.publish(&checked);
        }
        if self.has_two_keys {
            self.separate_keys();
        }
        Ok(())
    }

    /// Counts `new` bytes against the memlock limit in place of the old, or changes nothing.
    fn charge_memlock(&mut self, new: u64) -> Result<()> {
        let (old, max) = (self.locked, self.table.limits.memlock);
        let sum = |locked: u64| (locked - old).checked_add(new).filter(|&sum| sum <= max);
        let counted = self.table.locked.fetch_update(Relaxed, Relaxed, sum);
        counted
            .map(|_| self.locked = new)
            .or(Err(Error::Memlock { asked: new.saturating_sub(old), max }))
    }

    fn publish(&mut self, CheckedRegion { region, backing, vmas, .. }: &CheckedRegion) {
        let keys = &self.table.keys;
        self.is_writable = needs_writable(region.access);
        if vmas.is_empty() {
            keys.publish(self.key, region, backing);
        } else {
            // SAFETY: the keys lie in the table, which this keeps until the pin has been dropped.
            self.pin = Some(unsafe { PinnedRegion::new((keys, self.key), region, *backing, vmas) });
        }
    }

    fn withdraw(&mut self) {
        match self.pin.take() {
            Some(pin) => drop(pin),
            None => self.table.keys.withdraw(self.key),
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if self.table.epoch.is_inherited() {
            return;
        }
        self.withdraw();
        if self.has_two_keys {
            self.table.windows.write().remote_rights.remove(&self.key);
        }
        if matches!(self.origin, Origin::Proxy) {
            self.table.keys.proxies.remove(self.key);
        }
        self.table.keys.release(self.key);
        self.table.locked.fetch_sub(self.locked, Relaxed);
    }
}
