//! The memory that we allocate for programs. It all lies in one sparse file, the *arena*, which a
//! trusted peer maps so as to write and read it without a system call.
//!
//! The arena exists while any of it is allocated, and is mapped in chunks as it is needed.

mod chunks;
mod fork;
mod gaps;
mod peer;

use std::ops::Range;

pub use chunks::{ArenaName, ArenaPlace};
pub use fork::{copy_before_fork, install_in_child};
pub use peer::PeerArena;

use self::chunks::Arena;
use crate::os::mapping;

/// Returns the address of `len` zeroed bytes, in whole pages, unless the limits allow no arena.
pub(super) fn allocate(len: usize) -> Option<usize> {
    // The copy that a fork makes could not be had either.
    if mapping::is_address_space_limited() {
        return None;
    }
    let mut arena = fork::lock_arena();
    if arena.is_none() {
        *arena = Arena::new().ok();
    }
    let address = arena.as_mut()?.allocate(len);
    arena.take_if(|arena| arena.is_unused());
    address
}

/// # Safety
/// `range` must have come from [`allocate`] in this process, and not be used again.
pub(super) unsafe fn free(range: Range<usize>) {
    let mut arena = fork::lock_arena();
    // SAFETY: the caller's promise.
    arena.iter_mut().for_each(|arena| unsafe { arena.free(range.clone()) });
    arena.take_if(|arena| arena.is_unused());
}

/// Where `range` lies in the arena, if it does.
pub(super) fn place_of(range: &Range<usize>) -> Option<ArenaPlace> {
    fork::lock_arena().as_ref()?.place_of(range)
}
