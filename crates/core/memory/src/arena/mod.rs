//! The memory that we allocate for programs. It all lies in one sparse file, the *arena*, which a
//! trusted peer maps so as to write and read it without a system call.
//!
//! The arena exists while any of it is allocated, and is mapped in chunks as it is needed.

mod chunks;
mod fork;
mod gaps;
mod peer;

use std::ops::Range;

use softverbs_os::mapping;

use self::chunks::Arena;
pub use self::chunks::{ArenaName, ArenaPlace};
pub use self::fork::{copy_before_fork, install_in_child};
pub use self::peer::PeerArena;

/// Returns the address of `len` zeroed bytes, in whole pages, unless the limits allow no arena.
pub fn allocate(len: usize) -> Option<usize> {
    // Under `ulimit -v` there may be no room for the copy that a fork needs.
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
pub unsafe fn free(range: Range<usize>) {
    let mut arena = fork::lock_arena();
    // SAFETY: the caller vouches that `range` is an allocation with no further use.
    arena.iter_mut().for_each(|arena| unsafe { arena.free(range.clone()) });
    arena.take_if(|arena| arena.is_unused());
}

/// Where `range` lies in the arena, if it does.
pub fn place_of(range: &Range<usize>) -> Option<ArenaPlace> {
    fork::lock_arena().as_ref()?.place_of(range)
}
