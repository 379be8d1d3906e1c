//! Loading the library into a program that has called `mlockall(MCL_FUTURE)`. It is longer than an
//! ordinary user may lock.

use core::ffi::{c_int, c_void};
use core::ptr::null_mut;

const PROT_READ: c_int = 1;
const MAP_PRIVATE_ANONYMOUS: c_int = 0x22;
const MS_INVALIDATE: c_int = 2;
const MCL_CURRENT: c_int = 1;
const MCL_FUTURE: c_int = 2;
const MCL_ONFAULT: c_int = 4;

unsafe extern "C" {
    fn mmap(
        at: *mut c_void,
        len: usize,
        rights: c_int,
        flags: c_int,
        fd: c_int,
        offset: i64,
    ) -> *mut c_void;
    fn munmap(at: *mut c_void, len: usize) -> c_int;
    fn msync(at: *mut c_void, len: usize, flags: c_int) -> c_int;
    fn mincore(at: *mut c_void, len: usize, resident: *mut u8) -> c_int;
    safe fn mlockall(flags: c_int) -> c_int;
}

/// The flags under which new mappings are locked, if they are. Linux has no call that tells.
fn future_locking() -> Option<c_int> {
    let mut resident = 0;
    // SAFETY: the calls concern only a new page, and `mincore` writes one byte for it.
    unsafe {
        let page = mmap(null_mut(), 1, PROT_READ, MAP_PRIVATE_ANONYMOUS, -1, 0);
        // `msync` refuses to invalidate a page that is locked.
        let is_locked =
            mincore(page, 1, &raw mut resident) == 0 && msync(page, 1, MS_INVALIDATE) != 0;
        munmap(page, 1);
        is_locked.then_some(if resident & 1 == 0 { MCL_FUTURE | MCL_ONFAULT } else { MCL_FUTURE })
    }
}

/// Runs `load` with new mappings unlocked, if they were locked. What is locked already stays so.
pub fn retry_unlocked(load: impl FnOnce() -> *mut c_void) -> *mut c_void {
    // Only a call that leaves out `MCL_FUTURE` ends it.
    let Some(flags) = future_locking().filter(|_| mlockall(MCL_CURRENT | MCL_ONFAULT) == 0) else {
        return null_mut();
    };
    let handle = load();
    mlockall(flags);
    handle
}
