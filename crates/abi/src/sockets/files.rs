//! What a socket has in common with any file: duplicating, closing, flags and `ioctl`.

use std::ffi::{c_int, c_ulong, c_void};
use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::Relaxed;

use super::table::{self, offered};
use super::{FAULT, NATIVE, checked};
use crate::export::Result;

fn duplicate(fd: c_int, command: c_int, lowest: c_int) -> Result<isize> {
    let open = table::find(fd)?;
    let new = table::control(fd, command, lowest)?;
    if new <= libc::STDERR_FILENO {
        open.share();
    }
    // SAFETY: the descriptor is new, and nobody else has its number.
    table::assign(new, Some(open)).inspect_err(|_| _ = unsafe { libc::close(new) })?;
    Ok(new as isize)
}

pub(super) extern "C" fn dup(fd: c_int) -> isize {
    offered(|| duplicate(fd, libc::F_DUPFD, 0))
}

pub(super) extern "C" fn dup2(old: c_int, new: c_int) -> isize {
    if old == new { super::DECLINED } else { dup3(old, new, 0) }
}

pub(super) extern "C" fn dup3(old: c_int, new: c_int, flags: c_int) -> isize {
    offered(|| {
        let open = table::find(old).ok();
        // SAFETY: the program has asked for this.
        checked(unsafe { libc::syscall(libc::SYS_dup3, old, new, flags) })?;
        // The standard streams read and write from inside the C library.
        if let Some(open) = open.as_ref().filter(|_| new <= libc::STDERR_FILENO) {
            open.share();
        }
        table::assign(new, open).map(|()| new as isize)
    })
}

pub(super) extern "C" fn close(fd: c_int) -> isize {
    offered(|| {
        // The socket is told last, so that it sees whether any descriptor is left anywhere.
        let last = table::find(fd).and_then(|_| table::replace(fd, None))?;
        // SAFETY: the descriptor stays open until the next statement.
        last.as_ref().inspect(|socket| socket.before_close(unsafe { BorrowedFd::borrow_raw(fd) }));
        // SAFETY: the program has asked for this.
        let closed = checked(unsafe { libc::syscall(libc::SYS_close, fd) });
        last.inspect(|socket| socket.close());
        closed.map(|_| 0)
    })
}

pub(super) extern "C" fn fcntl(fd: c_int, command: c_int, argument: c_int) -> isize {
    offered(|| match command {
        libc::F_DUPFD | libc::F_DUPFD_CLOEXEC => duplicate(fd, command, argument),
        // The child of a `vfork` is keeping it for the program that it will run.
        libc::F_SETFD if argument & libc::FD_CLOEXEC == 0 && table::is_borrowed() => {
            table::find(fd)?.share();
            Err(NATIVE)
        }
        libc::F_SETFL => {
            let open = table::find(fd)?;
            table::control(fd, command, argument)?;
            open.is_nonblocking.store(argument & libc::O_NONBLOCK != 0, Relaxed);
            Ok(0)
        }
        _ => Err(NATIVE),
    })
}

pub(super) unsafe extern "C" fn ioctl(fd: c_int, request: u32, argument: *mut c_void) -> isize {
    offered(|| {
        let open = table::find(fd)?;
        match c_ulong::from(request) {
            libc::FIONBIO => {
                // SAFETY: the C caller passes null or an `int`.
                let is_on = *unsafe { argument.cast::<c_int>().as_ref() }.ok_or(FAULT)? != 0;
                open.is_nonblocking.store(is_on, Relaxed);
                Err(NATIVE)
            }
            libc::FIOCLEX | libc::FIONCLEX | libc::FIOASYNC => Err(NATIVE),
            // SAFETY: the C caller passes what the request calls for.
            request => Ok(unsafe { open.socket(fd)?.ioctl(request, argument) }? as isize),
        }
    })
}

/// For a call after which the descriptor is used where the loader cannot see.
fn share(descriptors: &[c_int]) -> isize {
    offered(|| {
        descriptors.iter().filter_map(|&fd| table::find(fd).ok()).for_each(|open| open.share());
        Err(NATIVE)
    })
}

pub(super) extern "C" fn fdopen(fd: c_int) -> isize {
    share(&[fd])
}

pub(super) extern "C" fn splice(from: c_int, _: *mut c_void, to: c_int) -> isize {
    share(&[from, to])
}

pub(super) extern "C" fn posix_spawn_file_actions_adddup2(_: *mut c_void, fd: c_int) -> isize {
    share(&[fd])
}
