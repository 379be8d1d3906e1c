//! Access to a region whose pages have been moved, split or protected.

use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};
use std::time::Duration;

use softverbs_os as os;
use softverbs_proto::verbs::Place;
use zerocopy::IntoBytes;

use super::extents::{ExtentTable, State};
use super::pages;
use crate::guard::{self, handler, transfer::Transfer};
use crate::keys::{Keys, RegionFlags};

/// How long to wait before looking again whether the program's call has returned.
const RETRY_INTERVAL: Duration = Duration::from_micros(20);

/// Returns whether the transfer succeeded, or `None` if the caller is to look at the key again.
pub fn transfer(keys: &Keys, place: &Place, transfer: &mut Transfer<'_>) -> Option<bool> {
    let extents = ExtentTable::get()?.lock();
    let held = keys.hold(place, transfer.len() as u64).ok()?;
    let (first, span) = (held.first_extent(), (held.offset, transfer.len()));
    if !held.flags.contains(RegionFlags::WAS_CHANGED) {
        return None;
    } else if extents.parts(first, span).any(|(extent, ..)| extent.change.is_some()) {
        drop((held, extents));
        os::sleep(RETRY_INTERVAL);
        return None;
    }
    handler::install();
    Some(extents.parts(first, span).all(|(extent, address, range)| {
        let part = &mut transfer.part(range);
        // SAFETY: the key allows the access, and the extent says where its bytes now are.
        unsafe {
            match extent.state {
                // An `mprotect` that has failed may have changed some of its pages all the same.
                State::Attached | State::Kept => {
                    part.carry_out(with_exposed_provenance_mut(address))
                        || pages::transfer_through_proc(address, part)
                }
                State::Protected(rights) => pages::transfer_protected(address, rights, part),
                State::Lost => false,
            }
        }
    }))
}

/// Whether any of the `len` bytes at `place` are no longer in the program's own mapping.
pub fn is_detached(keys: &Keys, place: &Place, len: usize) -> bool {
    let Some(extents) = ExtentTable::get().map(ExtentTable::lock) else { return false };
    keys.hold(place, len as u64).is_ok_and(|held| {
        held.flags.contains(RegionFlags::WAS_CHANGED)
            && (extents.parts(held.first_extent(), (held.offset, len)))
                .any(|(extent, ..)| matches!(extent.state, State::Kept | State::Lost))
    })
}

/// Reads words that may not be mapped, such as an allocator's own.
pub fn peek<const N: usize>(address: usize) -> Option<[usize; N]> {
    let (_ready, mut words) = (handler::prepare_thread_uncached(), [0; N]);
    // SAFETY: the memory is only read, and a fault is caught.
    unsafe { guard::read(with_exposed_provenance(address), words.as_mut_bytes().into()) }
        .then_some(words)
}
