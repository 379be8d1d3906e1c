//! Our own calls of the dynamic loader must neither clear the error that the program has yet to get
//! from `dlerror`, nor free the text that it has got.

use core::ffi::c_void;
use core::ptr::null_mut;
use core::sync::atomic::{AtomicIsize, Ordering::Relaxed};

use crate::elf;
use crate::libc::{__errno_location, dlerror, errno, set_errno};

const UNKNOWN: isize = isize::MIN;
const ABSENT: isize = 0;

/// The thread's pointer to that error, which glibc has kept beside `errno` since version 2.34.
fn pending_error() -> Option<*mut *mut c_void> {
    static FROM_ERRNO: AtomicIsize = AtomicIsize::new(UNKNOWN);
    if FROM_ERRNO.load(Relaxed) == UNKNOWN {
        // SAFETY: the names are C strings.
        let distance = elf::objects().find_map(|object| unsafe {
            let errno = object.symbol(c"errno".as_ptr())?;
            let error = object.symbol(c"__libc_dlerror_result".as_ptr());
            Some(error.map_or(ABSENT, |error| error.value.wrapping_sub(errno.value) as isize))
        });
        FROM_ERRNO.store(distance.unwrap_or(ABSENT), Relaxed);
    }
    let distance = FROM_ERRNO.load(Relaxed);
    (distance != ABSENT).then(|| __errno_location().wrapping_byte_offset(distance).cast())
}

/// Runs `body` as if no error were pending, and then puts back the one that was.
#[inline(always)]
pub fn preserved<T>(body: impl FnOnce() -> T) -> T {
    let Some(pending) = pending_error() else { return body() };
    // SAFETY: the variable is this thread's, and null is its value when there is no error.
    unsafe {
        let saved = pending.replace(null_mut());
        let result = body();
        if !pending.read().is_null() {
            // The first call reports an error of ours, and the second frees it.
            let saved = errno();
            dlerror();
            dlerror();
            set_errno(saved);
        }
        pending.write(saved);
        result
    }
}
