//! Shows the device under `/sys/class/infiniband` and `/dev/infiniband`, where clients look for it.
//!
//! Each function here stands in front of the C library's function of the same name. It passes any
//! other path on after comparing a few bytes. For one of ours it asks `libsoftverbs.so`, which
//! keeps real files in a private folder, for the path to use instead.

use core::ffi::{c_char, c_void};
use core::ptr::null_mut;
use core::sync::atomic::{AtomicPtr, Ordering};

use crate::dlerror;
use crate::library::bind;
use crate::next::next;

type Redirect = unsafe extern "C" fn(path: *const c_char) -> *const c_char;

/// Reads no further than the first difference, and so not past the end of `path`.
///
/// # Safety
///
/// `path` must be a C string.
unsafe fn starts_with(path: *const c_char, prefix: &[u8]) -> bool {
    // SAFETY: the bytes before this one were not null.
    prefix.iter().enumerate().all(|(i, &byte)| unsafe { path.cast::<u8>().add(i).read() } == byte)
}

/// Where the library keeps the file at `path`, or else `path` itself.
///
/// # Safety
///
/// `path` must be null or a C string.
unsafe fn redirected(path: *const c_char) -> *const c_char {
    static REDIRECT: AtomicPtr<c_void> = AtomicPtr::new(null_mut());
    // SAFETY: `path` is null or a C string, and the library's function has this signature.
    unsafe {
        if path.is_null()
            || !(starts_with(path, b"/sys/class/infiniband")
                || starts_with(path, b"/dev/infiniband"))
        {
            return path;
        }
        let mut redirect = REDIRECT.load(Ordering::Acquire);
        if redirect.is_null() {
            redirect = bind(&REDIRECT, c"redirect_path".as_ptr());
        }
        dlerror::preserved(|| core::mem::transmute::<*mut c_void, Redirect>(redirect)(path))
    }
}

/// Defines functions whose argument at the given position is a path.
macro_rules! interpose {
    ($($position:literal: $($name:ident)*;)*) => {$($(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> usize {
            let mut words = [a, b, c];
            // SAFETY: the caller keeps the contract of the C library's function.
            unsafe {
                words[$position] = redirected(words[$position] as *const c_char) as usize;
                next!($name).get()(words[0], words[1], words[2], d, e, f)
            }
        }
    )*)*};
}

interpose! {
    0: open open64 __open_2 __open64_2 fopen fopen64 opendir scandir scandir64 chdir
       stat stat64 lstat lstat64 statfs statfs64 access eaccess euidaccess
       readlink __readlink_chk realpath __realpath_chk canonicalize_file_name
       getxattr lgetxattr listxattr llistxattr;
    1: openat openat64 __openat_2 __openat64_2 fstatat fstatat64 statx faccessat
       readlinkat __readlinkat_chk __xstat __xstat64 __lxstat __lxstat64;
    2: __fxstatat __fxstatat64;
}
