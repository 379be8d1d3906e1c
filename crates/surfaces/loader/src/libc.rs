//! What several modules use of the C library. This crate can depend on no other.

use core::ffi::{c_char, c_int, c_void};

pub const RTLD_NOW: c_int = 2;

#[repr(C)]
pub struct DlInfo {
    pub file_name: *const c_char,
    rest: [*const c_void; 3],
}

unsafe extern "C" {
    pub fn dladdr(address: *const c_void, info: *mut DlInfo) -> c_int;
    pub fn dlopen(path: *const c_char, flags: c_int) -> *mut c_void;
    pub fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void;
    pub fn strrchr(text: *const c_char, byte: c_int) -> *const c_char;
    pub fn snprintf(buffer: *mut c_char, size: usize, format: *const c_char, ...) -> c_int;
    pub fn dprintf(fd: c_int, format: *const c_char, ...) -> c_int;
    #[cfg(feature = "interpose")]
    pub fn getenv(name: *const c_char) -> *const c_char;
    #[cfg(feature = "interpose")]
    pub fn strlen(text: *const c_char) -> usize;
    #[cfg(feature = "interpose")]
    pub fn syscall(number: isize, ...) -> isize;
    pub safe fn dlerror() -> *const c_char;
    pub safe fn __errno_location() -> *mut c_int;
    pub safe fn _exit(status: c_int) -> !;
}

pub fn errno() -> c_int {
    // SAFETY: the C library gives each thread an `errno` that lives as long as the thread.
    unsafe { __errno_location().read() }
}

pub fn set_errno(value: c_int) {
    // SAFETY: as above.
    unsafe { __errno_location().write(value) }
}
