//! What every exported function shares: the panic barrier, the ways in which C reports failure,
//! and blocking that survives `pthread_cancel`.
//!
//! Cancellation unwinds a thread's stack, and aborts the process if it meets a panic barrier. So
//! it is turned off inside a barrier, and a call that waits for an event does so outside one.

use std::any::type_name;
use std::ffi::{c_int, c_void};
use std::os::fd::RawFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::slice;

use crate::errno::{Errno, FAULT, Result, invalid, null};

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

/// The barrier for work that cannot fail. It leaves `errno` as it was.
pub(crate) fn keeping_errno(body: impl FnOnce()) {
    let errno = Errno::last();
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

/// Borrows a caller's array, whose pointer may be anything if it is empty.
///
/// # Safety
///
/// A pointer that is not null must be valid for `count` elements.
#[inline]
pub(crate) unsafe fn array<'a, T>(start: *const T, count: usize) -> Result<&'a [T]> {
    match count {
        0 => Ok(&[]),
        _ if start.is_null() || count > isize::MAX as usize / size_of::<T>() => {
            Err(invalid("a list or a buffer is null but not empty"))
        }
        // SAFETY: the caller passes that many.
        _ => Ok(unsafe { slice::from_raw_parts(start, count) }),
    }
}

/// Takes the result of a libibverbs function that returns null and sets `errno`.
pub(crate) fn created<T>(object: *mut T) -> Result<*mut T> {
    if object.is_null() {
        Err(Errno::last().because("a verb that it calls has failed"))
    } else {
        Ok(object)
    }
}

/// Borrows a buffer of a socket call. Like the kernel, it fails with `EFAULT`.
///
/// # Safety
///
/// `start` must be null or have `len` bytes.
pub(crate) unsafe fn bytes<'a>(start: *const c_void, len: usize) -> Result<&'a [u8]> {
    match len {
        0 => Ok(&[]),
        _ if start.is_null() || len.cast_signed() < 0 => Err(FAULT),
        // SAFETY: the caller's promise.
        _ => Ok(unsafe { slice::from_raw_parts(start.cast(), len) }),
    }
}

/// # Safety
///
/// As for [`bytes`], and they must be writable.
pub(crate) unsafe fn bytes_mut<'a>(start: *mut c_void, len: usize) -> Result<&'a mut [u8]> {
    match len {
        0 => Ok(&mut []),
        _ if start.is_null() || len.cast_signed() < 0 => Err(FAULT),
        // SAFETY: the caller's promise.
        _ => Ok(unsafe { slice::from_raw_parts_mut(start.cast(), len) }),
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::fd::AsRawFd;
    use std::os::unix::net::UnixStream;

    use super::*;
    use crate::errno::{INVALID, UNSUPPORTED};

    fn errno() -> c_int {
        Errno::last().0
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
