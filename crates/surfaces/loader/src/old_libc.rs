//! Stand-ins for the functions that we interpose and that an older glibc lacks.
//!
//! A program that asks for such a function by `dlsym` or by a weak symbol finds ours, as Java does
//! for `fstatat64`. It then expects the function to work.

use core::ffi::{c_int, c_void};

use crate::libc::errno;
use crate::next::next;
use crate::paths::{AT_FDCWD, AT_SYMLINK_NOFOLLOW, FSTATAT};

const EXECVEAT: usize = if cfg!(target_arch = "x86_64") { 322 } else { 281 };
const CLOSE_RANGE: usize = 436;

unsafe extern "C" {
    safe fn getdtablesize() -> c_int;
}

/// The stand-in for the function `name`, which ends with a null byte.
pub fn stand_in(name: &str) -> Option<*mut c_void> {
    Some(match name {
        "stat\0" | "stat64\0" => stat::<0> as _,
        "lstat\0" | "lstat64\0" => stat::<AT_SYMLINK_NOFOLLOW> as _,
        "fstatat\0" | "fstatat64\0" => system_call::<{ FSTATAT as usize }> as _,
        "execveat\0" => system_call::<EXECVEAT> as _,
        "close_range\0" => system_call::<CLOSE_RANGE> as _,
        "closefrom\0" => closefrom as _,
        // Before glibc 2.32 it is in libpthread, which need not be loaded.
        "pthread_sigmask\0" => pthread_sigmask as _,
        _ => return None,
    })
}

/// # Safety
///
/// The arguments must suit the call, here and in the functions below.
unsafe extern "C" fn system_call<const NUMBER: usize>(
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
) -> usize {
    // SAFETY: the caller's promise.
    unsafe { next!(syscall).get()(NUMBER, a, b, c, d, e) }
}

unsafe extern "C" fn stat<const FLAGS: usize>(path: usize, status: usize) -> usize {
    // SAFETY: the caller's promise. The kernel's structure is the C library's.
    unsafe { system_call::<{ FSTATAT as usize }>(AT_FDCWD as usize, path, status, FLAGS, 0) }
}

unsafe extern "C" fn closefrom(first: c_int) {
    let first = first.max(0);
    // SAFETY: the caller gives up these descriptors.
    unsafe {
        if system_call::<CLOSE_RANGE>(first as usize, u32::MAX as usize, 0, 0, 0) != 0 {
            let close = next!(close).get();
            (first..getdtablesize()).for_each(|fd| _ = close(fd as usize, 0, 0, 0, 0, 0));
        }
    }
}

unsafe extern "C" fn pthread_sigmask(how: usize, set: usize, old: usize) -> c_int {
    // SAFETY: the caller's promise. On Linux `sigprocmask` concerns only the calling thread.
    let status = unsafe { next!(sigprocmask).get()(how, set, old, 0, 0, 0) } as c_int;
    if status == 0 { 0 } else { errno() }
}
