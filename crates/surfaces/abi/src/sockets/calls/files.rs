//! What a socket has in common with any file: duplicating, closing, flags, `ioctl` and epoll.

use std::ffi::{c_int, c_ulong, c_void};
use std::sync::atomic::Ordering::Relaxed;

use libc::epoll_event;
use softverbs_os::Fd;

use crate::errno::{Errno, FAULT, Result, checked};
use crate::sockets::common::{DECLINED, NATIVE, offered, uninterrupted};
use crate::sockets::family::{epoll, hidden, table};
use crate::sockets::sdp::{exit, stacks};

fn duplicate(fd: c_int, command: c_int, lowest: c_int) -> Result<isize> {
    let open = table::find(fd)?;
    let new = table::fcntl(fd, command, lowest)?;
    if new <= libc::STDERR_FILENO {
        open.share(new);
    }
    // SAFETY: the descriptor is new, and nobody else has its number.
    table::assign(new, Some(open)).inspect_err(|_| _ = unsafe { libc::close(new) })?;
    Ok(new as isize)
}

pub(crate) extern "C" fn dup(fd: c_int) -> isize {
    offered(|| duplicate(fd, libc::F_DUPFD, 0))
}

pub(crate) extern "C" fn dup2(old: c_int, new: c_int) -> isize {
    if old == new { DECLINED } else { dup3(old, new, 0) }
}

pub(crate) extern "C" fn dup3(old: c_int, new: c_int, flags: c_int) -> isize {
    offered(|| {
        vacate(new);
        let open = table::find(old).ok();
        if open.is_none() && !table::is_marked(new) {
            return Err(NATIVE);
        }
        // SAFETY: the program has asked for this.
        checked(unsafe { libc::syscall(libc::SYS_dup3, old, new, flags) })?;
        // The standard streams read and write from inside the C library.
        if let Some(open) = open.as_ref().filter(|_| new <= libc::STDERR_FILENO) {
            open.share(new);
        }
        table::assign(new, open).map(|()| new as isize)
    })
}

pub(crate) extern "C" fn close(fd: c_int) -> isize {
    offered(|| {
        // The program does not know this descriptor, and with TCP the number would be free.
        if is_hidden(fd) {
            return Err(Errno(libc::EBADF));
        }
        table::close(fd).map(|()| 0)
    })
}

pub(crate) extern "C" fn fcntl(fd: c_int, command: c_int, argument: c_int) -> isize {
    offered(|| match command {
        libc::F_DUPFD | libc::F_DUPFD_CLOEXEC => duplicate(fd, command, argument),
        // The child of a `vfork` is keeping it for the program that it will run.
        libc::F_SETFD if argument & libc::FD_CLOEXEC == 0 && table::is_vfork_child() => {
            table::find(fd)?.pass(fd);
            Err(NATIVE)
        }
        libc::F_SETFL => {
            let open = table::find(fd)?;
            table::fcntl(fd, command, argument)?;
            open.is_nonblocking.store(argument & libc::O_NONBLOCK != 0, Relaxed);
            Ok(0)
        }
        _ => Err(NATIVE),
    })
}

pub(crate) unsafe extern "C" fn ioctl(fd: c_int, request: u32, argument: *mut c_void) -> isize {
    uninterrupted(|| {
        let open = table::find(fd)?;
        match c_ulong::from(request) {
            libc::FIONBIO => {
                // SAFETY: the C caller passes null or an `int`.
                let is_on = *unsafe { argument.cast::<c_int>().as_ref() }.ok_or(FAULT)? != 0;
                open.is_nonblocking.store(is_on, Relaxed);
                Err(NATIVE)
            }
            libc::FIOCLEX | libc::FIONCLEX | libc::FIOASYNC => Err(NATIVE),
            request => table::with_socket(fd, |socket| {
                // SAFETY: the C caller passes what the request calls for.
                Ok(unsafe { socket.ioctl(request, argument) }? as isize)
            }),
        }
    })
}

/// Prepares for a call, which the loader then makes.
pub(super) fn before(prepare: impl FnOnce()) -> isize {
    offered(|| {
        prepare();
        Err(NATIVE)
    })
}

/// Prepares for a call after which the C library or the kernel uses the descriptors directly.
fn share(descriptors: &[c_int]) -> isize {
    before(|| descriptors.iter().for_each(|&fd| _ = table::find(fd).map(|open| open.share(fd))))
}

/// Stands for each such call whose first argument is the descriptor.
pub(crate) extern "C" fn fdopen(fd: c_int) -> isize {
    share(&[fd])
}

pub(crate) extern "C" fn splice(from: c_int, _: *mut c_void, to: c_int) -> isize {
    share(&[from, to])
}

pub(crate) extern "C" fn posix_spawn_file_actions_adddup2(_: *mut c_void, fd: c_int) -> isize {
    offered(|| {
        let open = table::find(fd)?;
        if !open.can_be_passed() {
            return Ok(libc::EOPNOTSUPP as isize);
        }
        open.pass(fd);
        Err(NATIVE)
    })
}

pub(crate) unsafe extern "C" fn epoll_ctl(
    set: c_int,
    operation: c_int,
    fd: c_int,
    event: *const epoll_event,
) -> isize {
    offered(|| {
        if operation == libc::EPOLL_CTL_DEL {
            return Err(NATIVE);
        }
        // SAFETY: the C caller passes null or an event.
        let event = *unsafe { event.as_ref() }.ok_or(NATIVE)?;
        epoll::remember(set, fd, event).or(Err(NATIVE))?;
        table::find(fd)?;
        epoll::change(set, operation, fd, epoll::without_exclusive(event)).map(|_| 0)
    })
}

/// Whether the descriptor is one that the program does not know of, but that its sockets need.
pub(crate) fn is_hidden(fd: c_int) -> bool {
    hidden::contains(fd) || (Fd::is_ours(fd) && stacks::is_any_running())
}

/// The program is about to put a file at this number. If a hidden descriptor is there, the sockets
/// are handed over so that they no longer need it.
fn vacate(fd: c_int) {
    if hidden::contains(fd) {
        table::open_files().for_each(|(fd, open)| open.pass(fd));
    }
    if is_hidden(fd) {
        exit::hand_over_all(true);
    }
}
