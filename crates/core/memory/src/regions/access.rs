//! Reading and writing through a key: of a region for any caller, and also of a window for a QP.

use softverbs_proto::explain::KeyFault;
use softverbs_proto::verbs::{Access, KeyChange, KeyError, Memory, PdId, Place};
use softverbs_volatile::{VolatileSlice, VolatileSliceMut};
use softverbs_wire::{Key, Qpn, roce::AtomicOp};

use super::MemoryTable;
use crate::guard::{handler, transfer::Transfer};
use crate::keys::{BusyKeyGuard, CallingThread, KeyGuard, Keys, RegionFlags};
use crate::pinning;

impl Keys {
    #[inline(never)]
    fn transfer(&self, place: &Place, mut transfer: Transfer<'_>) -> Result<(), KeyError> {
        loop {
            let held = self.hold(place, transfer.len() as u64)?;
            if !transfer.is_aligned_at(held.start) {
                return Err(KeyError::Misaligned);
            }
            if held.is_plain() {
                let _ready = held.may_fault().then(handler::prepare_thread);
                held.count_use();
                // SAFETY: the range lies in a region with the rights, which stays registered while held.
                if unsafe { transfer.carry_out(held.start) } {
                    return Ok(());
                }
            }
            if let Some(done) = self.transfer_indirectly(place, held, &mut transfer) {
                return done.then_some(()).ok_or(KeyError::Unmapped);
            }
        }
    }

    /// The slow path: for a proxy, for pages that have moved, and after a fault, which may be due to
    /// an `mprotect` that did not wait for us. `None` if the key must be looked up again.
    #[cold]
    fn transfer_indirectly(
        &self,
        place: &Place,
        held: KeyGuard<'_>,
        transfer: &mut Transfer<'_>,
    ) -> Option<bool> {
        if held.flags.contains(RegionFlags::PROXY) {
            return Some(self.proxies.carry_out(place, transfer));
        } else if !held.was_changed() {
            return Some(false);
        }
        // A thread that is changing the extents may be waiting for the key's users.
        drop(held);
        pinning::transfer(self, place, transfer)
    }

    /// Whether the program has ever moved, unmapped or protected a page of the key's region.
    pub fn was_changed(&self, key: Key) -> bool {
        self.flags(key).contains(RegionFlags::WAS_CHANGED)
    }

    /// Whether the program has unmapped or freed any of the `len` bytes at `place`.
    pub fn was_unmapped(&self, place: &Place, len: u64) -> bool {
        self.was_changed(place.key) && pinning::is_detached(self, place, len as usize)
    }
}

impl Memory for Keys {
    #[inline]
    fn check(&self, place: &Place, len: u64) -> Result<(), KeyError> {
        self.locate(place, len).map(drop)
    }

    #[inline]
    fn is_private(&self, place: &Place, len: u64) -> bool {
        self.flags_for(place, len).is_ok_and(|flags| flags.contains(RegionFlags::PRIVATE))
    }

    #[inline]
    fn read(&self, place: &Place, into: VolatileSliceMut<'_>) -> Result<(), KeyError> {
        self.transfer(place, Transfer::Read(into))
    }

    #[inline]
    fn write(&self, place: &Place, data: VolatileSlice<'_>) -> Result<(), KeyError> {
        self.transfer(&for_writing(place), Transfer::Write(data))
    }

    #[inline]
    fn atomic(&self, place: &Place, op: AtomicOp) -> Result<u64, KeyError> {
        let mut old = 0;
        self.transfer(&for_writing(place), Transfer::Atomic(op, &mut old))?;
        Ok(old)
    }
}

#[inline]
fn for_writing(place: &Place) -> Place {
    Place { needs: place.needs | Access::LOCAL_WRITE, ..*place }
}

/// Memory through only the keys that are used often, which takes no locked instruction. At anything
/// unusual it fails with [`KeyError::Unknown`], and the caller should try [`QpMemory`].
#[derive(Clone, Copy)]
pub struct BusyKeys<'a> {
    keys: &'a Keys,
    thread: CallingThread,
}

impl<'a> BusyKeys<'a> {
    /// This calls the C library, so it is cheapest before the caller has values in registers.
    #[inline(always)]
    pub fn new(keys: &'a Keys) -> Self {
        Self { keys, thread: CallingThread::get() }
    }

    #[inline(always)]
    pub(crate) fn hold(self, place: &Place, len: u64) -> Option<BusyKeyGuard> {
        self.keys.hold_busy(self.thread, place, len)
    }

    /// Like [`Memory::write`]. If the memory [is private](Memory::is_private), `announce` is called first.
    #[inline(always)]
    pub fn write_announced(
        self,
        place: &Place,
        data: VolatileSlice<'_>,
        announce: impl FnOnce(),
    ) -> Result<(), KeyError> {
        self.transfer(&for_writing(place), Transfer::Write(data), announce)
    }

    #[inline(always)]
    fn transfer(
        self,
        place: &Place,
        mut transfer: Transfer<'_>,
        announce: impl FnOnce(),
    ) -> Result<(), KeyError> {
        let held = self.hold(place, transfer.len() as u64).ok_or(KeyError::Unknown)?;
        if held.flags.contains(RegionFlags::PRIVATE) {
            announce();
        }
        // SAFETY: the range lies in a region with the rights, which stays registered while held.
        let is_done =
            transfer.is_aligned_at(held.start) && unsafe { transfer.carry_out(held.start) };
        if is_done { Ok(()) } else { Err(KeyError::Unknown) }
    }
}

impl Memory for BusyKeys<'_> {
    #[inline(always)]
    fn check(&self, place: &Place, len: u64) -> Result<(), KeyError> {
        self.keys.check(place, len)
    }

    #[inline(always)]
    fn is_private(&self, place: &Place, len: u64) -> bool {
        self.hold(place, len).is_some_and(|held| held.flags.contains(RegionFlags::PRIVATE))
    }

    #[inline(always)]
    fn read(&self, place: &Place, into: VolatileSliceMut<'_>) -> Result<(), KeyError> {
        self.transfer(place, Transfer::Read(into), || ())
    }

    #[inline(always)]
    fn write(&self, place: &Place, data: VolatileSlice<'_>) -> Result<(), KeyError> {
        self.write_announced(place, data, || ())
    }

    #[inline(always)]
    fn atomic(&self, place: &Place, op: AtomicOp) -> Result<u64, KeyError> {
        let mut old = 0;
        self.transfer(&for_writing(place), Transfer::Atomic(op, &mut old), || ()).map(|()| old)
    }
}

impl MemoryTable {
    /// The place in a region that an access through the QP `qpn` would reach, if it is allowed.
    pub fn translate(&self, place: &Place, len: u64, qpn: Qpn) -> Option<Place> {
        let check = |place: &Place| self.keys.check(place, len).map(|()| *place);
        check(place).ok().or_else(|| self.windows.follow((place, len), qpn, check).ok()?)
    }
}

/// Memory as one QP reaches it. A key that names no region may still name a window.
pub struct QpMemory<'a, F, G> {
    pub table: &'a MemoryTable,
    pub qpn: Qpn,
    /// It is called for each access that is refused.
    pub on_fault: F,
    /// It is called for each access by a window, or by an R_Key of its own, with the place in the region.
    pub on_translated: G,
}

impl<F: Fn(KeyFault), G: Fn(&Place, u64)> QpMemory<'_, F, G> {
    /// Runs `access` on the region that `place` names, directly or through a window. Returns `None`
    /// for a null region.
    #[inline(never)]
    fn resolve<T>(
        &self,
        (place, len): (&Place, u64),
        mut access: impl FnMut(&Keys, &Place) -> Result<T, KeyError>,
    ) -> Result<Option<T>, KeyError> {
        let MemoryTable { keys, windows, .. } = self.table;
        match access(keys, place) {
            Err(KeyError::Unknown) => windows.follow((place, len), self.qpn, |it| {
                (self.on_translated)(it, len);
                access(keys, it)
            }),
            outcome => outcome.map(Some),
        }
        .map_err(|error| self.refuse(error, place, len))
    }

    /// Reports a refused access, with what is known of its key.
    #[cold]
    fn refuse(&self, error: KeyError, place: &Place, len: u64) -> KeyError {
        (self.on_fault)(self.table.describe_fault(error, place, len));
        error
    }
}

impl<F: Fn(KeyFault), G: Fn(&Place, u64)> Memory for QpMemory<'_, F, G> {
    #[inline]
    fn check(&self, place: &Place, len: u64) -> Result<(), KeyError> {
        let check = |keys: &Keys, place: &Place| keys.check(place, len);
        check(&self.table.keys, place).or_else(|_| self.resolve((place, len), check).map(drop))
    }

    #[inline]
    fn read(&self, place: &Place, mut into: VolatileSliceMut<'_>) -> Result<(), KeyError> {
        BusyKeys::new(&self.table.keys).read(place, into.reborrow()).or_else(|_| {
            let len = into.len() as u64;
            let read = self.resolve((place, len), |keys, place| keys.read(place, into.reborrow()));
            read.map(|read| read.unwrap_or_else(|| into.fill(0)))
        })
    }

    #[inline]
    fn write(&self, place: &Place, data: VolatileSlice<'_>) -> Result<(), KeyError> {
        BusyKeys::new(&self.table.keys).write(place, data).or_else(|_| {
            self.resolve((place, data.len() as u64), |keys, place| keys.write(place, data))
                .map(drop)
        })
    }

    #[inline]
    fn atomic(&self, place: &Place, op: AtomicOp) -> Result<u64, KeyError> {
        BusyKeys::new(&self.table.keys).atomic(place, op).or_else(|_| {
            let old = self.resolve((place, 8), |keys, place| keys.atomic(place, op))?;
            old.ok_or_else(|| self.refuse(KeyError::Unknown, place, 8))
        })
    }

    #[inline]
    fn is_private(&self, place: &Place, len: u64) -> bool {
        let MemoryTable { keys, windows, .. } = self.table;
        match keys.flags_for(place, len) {
            Err(KeyError::Unknown) => {
                let is_private = |place: &Place| Ok(keys.is_private(place, len));
                windows.follow((place, len), self.qpn, is_private) == Ok(Some(true))
            }
            flags => flags.is_ok_and(|flags| flags.contains(RegionFlags::PRIVATE)),
        }
    }

    fn invalidate(&self, pd: PdId, key: Key) -> Result<(), KeyError> {
        let place = Place { pd, key, addr: 0, needs: Access::REMOTE_WRITE };
        let outcome = self.table.windows.edit(key, |it| it.invalidate(pd, key, Some(self.qpn)));
        outcome.map_err(|error| self.refuse(error, &place, 0))
    }

    fn change_key(&self, pd: PdId, change: &KeyChange) -> Result<(), KeyError> {
        let MemoryTable { keys, windows, .. } = self.table;
        let (key, outcome) = match *change {
            KeyChange::Bind(bind) => {
                (bind.rkey, windows.edit(bind.rkey, |it| it.bind(keys, (pd, self.qpn), &bind)))
            }
            KeyChange::Invalidate(key) => {
                (key, windows.edit(key, |it| it.invalidate(pd, key, None)))
            }
        };
        outcome.map_err(|error| match *change {
            KeyChange::Bind(bind) if error != KeyError::WindowState => {
                let place = Place { pd, key: bind.region, addr: bind.addr, needs: bind.needs() };
                self.refuse(error, &place, bind.len)
            }
            _ => self.refuse(error, &Place { pd, key, addr: 0, needs: Access::empty() }, 0),
        })
    }
}
