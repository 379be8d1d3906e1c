//! What every exported function shares: the panic barrier, the ways in which C reports failure,
//! and blocking that survives `pthread_cancel`.
//!
//! Cancellation unwinds a thread's stack, and aborts the process if it meets a panic barrier. So
//! it is turned off inside a barrier, and a call that waits for an event does so outside one.

use std::any::type_name;
use std::ffi::{c_int, c_void};
use std::os::fd::RawFd;
use std::panic::{AssertUnwindSafe, catch_unwind};

use softverbs_engine as engine;
use softverbs_engine::verbs::PostError;

use crate::reason::null;

/// A value for `errno`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Errno(pub c_int);

pub(crate) type Result<T> = std::result::Result<T, Errno>;

pub(crate) const INVALID: Errno = Errno(libc::EINVAL);
pub(crate) const UNSUPPORTED: Errno = Errno(libc::EOPNOTSUPP);

impl Errno {
    pub(crate) fn set(self) {
        // SAFETY: the C library gives each thread an `errno` that lives as long as the thread.
        unsafe { *libc::__errno_location() = self.0 };
    }
}

impl From<std::io::Error> for Errno {
    fn from(error: std::io::Error) -> Self {
        Self(error.raw_os_error().unwrap_or(libc::EIO))
    }
}

impl From<engine::Error> for Errno {
    #[cold]
    fn from(error: engine::Error) -> Self {
        if let engine::Error::Settings(_) = error {
            engine::explain::enable_from_env();
        }
        Self(error.errno()).advised(&error, error.fix())
    }
}

impl From<PostError> for Errno {
    fn from(error: PostError) -> Self {
        engine::Error::from(error).into()
    }
}

const PTHREAD_CANCEL_DISABLE: c_int = 1;

unsafe extern "C" {
    safe fn pthread_setcancelstate(state: c_int, old: &mut c_int) -> c_int;
}

unsafe extern "C-unwind" {
    fn recv(fd: c_int, buffer: *mut c_void, length: usize, flags: c_int) -> isize;
}

/// The barrier for posting and polling, which leaves cancellation on to save two atomic
/// operations a call. A panic becomes `EIO`.
#[inline]
pub(crate) fn fast<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or(Err(Errno(libc::EIO)))
}

/// [`fast`], returning 0 or a positive error number.
#[inline]
pub(crate) fn fast_errno<F: FnOnce() -> Result<()>>(body: F) -> c_int {
    let Err(errno) = fast(body) else { return 0 };
    // That is how extended polling says "empty".
    if errno.0 != libc::ENOENT {
        errno.report(type_name::<F>());
    }
    errno.0
}

/// The barrier for every other call. It sets `errno` on failure.
pub(crate) fn guarded<T, F: FnOnce() -> Result<T>>(body: F) -> Result<T> {
    let mut state = 0;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut state);
    let result = fast(body).inspect_err(|errno| errno.report(type_name::<F>()));
    pthread_setcancelstate(state, &mut 0);
    result.inspect_err(|errno| errno.set())
}

/// Returns a pointer, or null with `errno` set.
pub(crate) fn or_null<T>(body: impl FnOnce() -> Result<*mut T>) -> *mut T {
    guarded(body).unwrap_or(std::ptr::null_mut())
}

/// Returns 0, or a positive error number.
pub(crate) fn or_errno(body: impl FnOnce() -> Result<()>) -> c_int {
    guarded(body).err().map_or(0, |errno| errno.0)
}

/// Returns 0, or -1 with `errno` set.
pub(crate) fn or_minus_one(body: impl FnOnce() -> Result<()>) -> c_int {
    guarded(body).map_or(-1, |()| 0)
}

/// For a function that has no way to report failure.
pub(crate) fn quietly(body: impl FnOnce() -> Result<()>) {
    let _ = guarded(body);
}

/// For cleaning up after a call whose `errno` is set already.
pub(crate) fn tidily(body: impl FnOnce()) {
    let errno = Errno::from(std::io::Error::last_os_error());
    quietly(|| {
        body();
        Ok(())
    });
    errno.set();
}

/// What one attempt of a blocking call found.
#[derive(Clone, Copy)]
pub(crate) enum Attempt {
    Done,
    /// Try again once this socket is readable.
    Wait(RawFd),
}

/// Repeats `attempt` inside a barrier until it is done. Returns 0, or -1 with `errno` set.
///
/// The wait behaves as a `read` of the descriptor: it honours `O_NONBLOCK` and `SA_RESTART`, and is
/// a cancellation point. The caller must be `extern "C-unwind"` and hold nothing that needs
/// dropping, which is why `attempt` is `Copy`.
pub(crate) fn blocking(attempt: impl Fn() -> Result<Attempt> + Copy) -> c_int {
    loop {
        let fd = match guarded(attempt) {
            Ok(Attempt::Done) => return 0,
            Ok(Attempt::Wait(fd)) => fd,
            Err(_) => return -1,
        };
        let mut byte = 0u8;
        // SAFETY: the buffer is one byte long.
        match unsafe { recv(fd, (&raw mut byte).cast(), 1, libc::MSG_PEEK) } {
            1.. => {}
            0 => {
                Errno(libc::EIO).set();
                return -1;
            }
            _ => return -1,
        }
    }
}

/// Borrows a caller's argument, refusing null.
///
/// # Safety
///
/// A pointer that is not null must be valid for as long as the borrow is used.
#[inline]
pub(crate) unsafe fn input<'a, T>(pointer: *const T) -> Result<&'a T> {
    // SAFETY: the caller's promise.
    unsafe { pointer.as_ref() }.ok_or_else(null)
}

/// Stores a result where the caller asked, refusing null.
///
/// # Safety
///
/// A pointer that is not null must be valid for writing.
#[inline]
pub(crate) unsafe fn output<T>(pointer: *mut T, value: T) -> Result<()> {
    if pointer.is_null() {
        return Err(null());
    }
    // SAFETY: the caller's promise.
    unsafe { pointer.write(value) };
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::fd::AsRawFd;
    use std::os::unix::net::UnixStream;

    use super::*;

    fn errno() -> c_int {
        Errno::from(std::io::Error::last_os_error()).0
    }

    #[test]
    fn each_convention_reports_the_error_and_sets_errno() {
        assert!(or_null::<u8>(|| Err(Errno(libc::ENOMEM))).is_null());
        assert_eq!(errno(), libc::ENOMEM);
        assert_eq!((or_errno(|| Err(INVALID)), errno()), (libc::EINVAL, libc::EINVAL));
        assert_eq!((or_minus_one(|| Err(UNSUPPORTED)), errno()), (-1, libc::EOPNOTSUPP));
    }

    #[test]
    fn a_panic_stops_at_the_barrier() {
        assert_eq!(or_errno(|| panic!("a bug")), libc::EIO);
    }

    #[test]
    fn blocking_honours_the_descriptors_mode() {
        let (reader, writer) = UnixStream::pair().unwrap();
        reader.set_nonblocking(true).unwrap();
        let wait = Attempt::Wait(reader.as_raw_fd());
        assert_eq!((blocking(|| Ok(wait)), errno()), (-1, libc::EAGAIN));

        let attempts = std::cell::Cell::new(0);
        let second_time = || {
            (&writer).write_all(b"!")?;
            Ok(if attempts.replace(1) == 0 { wait } else { Attempt::Done })
        };
        assert_eq!(blocking(second_time), 0);
    }
}
