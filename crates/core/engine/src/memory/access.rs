//! Reading and writing through a key.

use softverbs_proto::verbs::{Access, KeyError, Memory, Place};
use softverbs_volatile::{VolatileSlice, VolatileSliceMut};
use softverbs_wire::roce::AtomicOp;

use super::keys::{KeyGuard, Keys, RegionFlags};
use super::transfer::Transfer;
use super::{handler, pinning};

impl Keys {
    #[inline(always)]
    fn transfer(&self, place: &Place, mut transfer: Transfer<'_>) -> Result<(), KeyError> {
        loop {
            let held = self.hold(place, transfer.len() as u64)?;
            if matches!(transfer, Transfer::Atomic(..)) && !held.start.cast::<u64>().is_aligned() {
                return Err(KeyError::Misaligned);
            }
            if held.is_plain() {
                let _ready = held.may_fault().then(handler::prepare_thread);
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

    /// For a region that is not plain, or after a fault, which may be due to an `mprotect` that did not
    /// wait for us. `None` if the key has changed its meaning meanwhile.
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

    /// Whether the program has unmapped or freed any of the `len` bytes at `place`.
    pub fn was_unmapped(&self, place: &Place, len: u64) -> bool {
        self.flags(place.key).contains(RegionFlags::WAS_CHANGED)
            && pinning::is_detached(self, place, len as usize)
    }
}

impl Memory for Keys {
    #[inline]
    fn check(&self, place: &Place, len: u64) -> Result<(), KeyError> {
        self.locate(place, len).map(drop)
    }

    #[inline]
    fn is_private(&self, place: &Place, len: u64) -> bool {
        self.flags(place.key).contains(RegionFlags::PRIVATE) && self.check(place, len).is_ok()
    }

    #[inline]
    fn read(&self, place: &Place, into: VolatileSliceMut<'_>) -> Result<(), KeyError> {
        self.transfer(place, Transfer::Read(into))
    }

    #[inline]
    fn write(&self, place: &Place, data: VolatileSlice<'_>) -> Result<(), KeyError> {
        self.transfer(&for_writing(place), Transfer::Write(data))
    }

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
