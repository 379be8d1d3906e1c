//! Finding the C library's function that one of ours stands in front of.

use core::ffi::{CStr, c_char, c_void};
use core::ptr::{null_mut, without_provenance_mut};
use core::sync::atomic::{AtomicPtr, Ordering};

use crate::{__errno_location, dlsym};

pub const RTLD_NEXT: *mut c_void = without_provenance_mut(usize::MAX);
const ENOSYS: i32 = 38;

/// The versions of the functions that old programs import and that `dlsym` no longer finds.
const OLD_VERSIONS: [&CStr; 3] = [c"GLIBC_2.2.5", c"GLIBC_2.4", c"GLIBC_2.17"];

/// Every such function takes at most six integers or pointers, which both architectures pass in the
/// same registers whether or not the function is variadic. So one type serves for all.
pub type Function = unsafe extern "C" fn(usize, usize, usize, usize, usize, usize) -> usize;

unsafe extern "C" {
    fn dlvsym(handle: *mut c_void, name: *const c_char, version: *const c_char) -> *mut c_void;
}

/// Reads no further than the first difference, and so not past the end of `path`.
///
/// # Safety
///
/// `path` must be a C string.
pub unsafe fn starts_with(path: *const c_char, prefix: &[u8]) -> bool {
    // SAFETY: the bytes before this one were not null.
    prefix.iter().enumerate().all(|(i, &byte)| unsafe { path.cast::<u8>().add(i).read() } == byte)
}

extern "C" fn missing() -> isize {
    // SAFETY: the C library gives each thread an `errno` that lives as long as the thread.
    unsafe { __errno_location().write(ENOSYS) };
    -1
}

/// Fills `slot` with the function that ours hides.
///
/// # Safety
///
/// `name` must be a C string.
#[cold]
pub unsafe fn find_next(slot: &AtomicPtr<c_void>, name: *const c_char) -> *mut c_void {
    // SAFETY: `name` and the versions are C strings.
    let next = unsafe {
        // Before glibc 2.36 `dlsym` gives the oldest version, and the oldest `realpath` needs a buffer.
        let mut next = null_mut();
        if cfg!(target_arch = "x86_64") && starts_with(name, b"realpath") {
            next = dlvsym(RTLD_NEXT, name, c"GLIBC_2.3".as_ptr());
        }
        if next.is_null() {
            next = dlsym(RTLD_NEXT, name);
        }
        for version in &OLD_VERSIONS {
            if next.is_null() {
                next = dlvsym(RTLD_NEXT, name, version.as_ptr());
            }
        }
        if next.is_null() { missing as *mut c_void } else { next }
    };
    slot.store(next, Ordering::Release);
    next
}
