//! Calling functions outside this library: the one that the preload has intercepted, and others.

use std::ffi::{CStr, c_void};

use super::hooks::Call;

/// An intercepted call, with its result and `errno` once it has been made.
pub(super) struct Pending<'a> {
    pub call: &'a Call,
    pub result: usize,
    pub errno: libc::c_int,
}

impl Pending<'_> {
    /// Makes the call, and returns its result.
    pub fn make(&mut self) -> usize {
        type Function =
            unsafe extern "C" fn(usize, usize, usize, usize, usize, usize, usize) -> usize;
        let Call { arguments: [a, b, c, d, e, f], number, next, .. } = *self.call;
        // SAFETY: the program has asked for this call, and a function ignores arguments beyond its
        // own.
        unsafe {
            let next = std::mem::transmute::<*mut c_void, Function>(next);
            *libc::__errno_location() = self.errno;
            self.result = match number {
                Call::BY_NAME => next(a, b, c, d, e, f, 0),
                _ => next(number, a, b, c, d, e, f),
            };
            self.errno = *libc::__errno_location();
        }
        self.result
    }

    /// Makes a call that returns -1 for failure, whether as an `int` or as an address.
    pub fn succeeds(&mut self) -> bool {
        self.make() as i32 != -1
    }
}

/// Looks a function up in the process's global scope.
///
/// # Safety
///
/// `F` must be the type of a pointer to it.
pub(super) unsafe fn function<F>(name: &CStr) -> Option<F> {
    // SAFETY: the name is a C string, and the rest is the caller's promise.
    unsafe {
        let address = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        (!address.is_null()).then(|| std::mem::transmute_copy(&address))
    }
}
