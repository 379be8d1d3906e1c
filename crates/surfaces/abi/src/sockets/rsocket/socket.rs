//! Making, connecting and closing sockets.

use std::cell::Cell;
use std::ffi::{c_int, c_long};
use std::net::{Shutdown, SocketAddr};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use libc::{sockaddr, sockaddr_in, socklen_t};
use softverbs_rsocket::{Datagram, Family, Socket, Stream, wait};

use super::epoll::as_set;
use super::table::{self, FileKind};
use super::wait::block;
use crate::address::{self, SockAddr};
use crate::errno::{Errno, Result, WOULD_BLOCK, invalid, unsupported};
use crate::export::{guarded, or_minus_one};
use crate::sockets::common::shutdown_direction;

/// How long closing waits, unless `SO_LINGER` says otherwise, for the peer to have all data.
const LINGER: Duration = Duration::from_secs(60);

/// # Safety
///
/// `pointer` must be null or `len` bytes long.
pub(super) unsafe fn read_address(pointer: *const sockaddr, len: socklen_t) -> Result<SocketAddr> {
    if pointer.is_null() || (len as usize) < size_of::<sockaddr_in>() {
        return Err(invalid("the address is null or too short"));
    }
    // SAFETY: the caller's promise.
    address::parse(unsafe { std::slice::from_raw_parts(pointer.cast(), len as usize) })
}

/// Stores as much of `address` as fits, and its whole length.
///
/// # Safety
///
/// `len` must be null or valid, and `pointer` null or as long as it says.
pub(super) unsafe fn write_address(
    address: SocketAddr,
    pointer: *mut sockaddr,
    len: *mut socklen_t,
) {
    // SAFETY: the caller's promise.
    unsafe {
        if let (true, Some(len)) = (pointer.is_null(), len.as_mut()) {
            *len = 0;
        }
        // Like librdmacm, these calls have no error for a bad length.
        let _ = SockAddr::from(address).report(pointer, len);
    }
}

fn with_socket(fd: c_int, call: impl FnOnce(&dyn Socket) -> Result<()>) -> c_int {
    or_minus_one(|| call(table::get(fd)?.socket()?))
}

pub(crate) extern "C" fn rsocket(domain: c_int, kind: c_int, protocol: c_int) -> c_int {
    let flags = kind & (libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC);
    let made = guarded(|| {
        let family = match domain {
            libc::AF_INET => Family::V4,
            libc::AF_INET6 => Family::V6,
            _ => return Err(unsupported("rsockets have only AF_INET and AF_INET6")),
        };
        table::insert(flags, |shared| match (kind & !flags, protocol) {
            (libc::SOCK_STREAM, 0 | libc::IPPROTO_TCP) => {
                Ok(FileKind::Stream(Stream::new(&shared.stack()?, family)?))
            }
            (libc::SOCK_DGRAM, 0 | libc::IPPROTO_UDP) => {
                Ok(FileKind::Datagram(Datagram::new(&shared.stack()?, family)?))
            }
            _ => Err(unsupported("rsockets have only TCP streams and UDP datagrams")),
        })
    });
    made.unwrap_or(-1)
}

pub(crate) unsafe extern "C" fn rbind(
    fd: c_int,
    address: *const sockaddr,
    len: socklen_t,
) -> c_int {
    // SAFETY: the C caller passes an address of `len` bytes.
    with_socket(fd, |socket| Ok(socket.bind(unsafe { read_address(address, len) }?)?))
}

pub(crate) extern "C" fn rlisten(fd: c_int, backlog: c_int) -> c_int {
    or_minus_one(|| {
        Ok(table::get(fd)?.stream()?.listen(backlog.try_into().unwrap_or(usize::MAX))?)
    })
}

pub(crate) unsafe extern "C-unwind" fn raccept(
    fd: c_int,
    address: *mut sockaddr,
    len: *mut socklen_t,
) -> c_int {
    let accepted = block(fd, libc::POLLIN, 0, |entry, _| {
        let listener = entry.stream()?;
        // The descriptor is made first, so that a lack of them loses no connection.
        if listener.is_listening() && listener.readiness().is_empty() {
            return Err(WOULD_BLOCK);
        }
        let make = |_: &_| {
            let stream = listener.accept()?;
            // SAFETY: the C caller passes null or room for an address.
            unsafe { write_address(stream.peer_address()?, address, len) };
            Ok(FileKind::Stream(stream))
        };
        table::insert(0, make).map(|fd| fd as usize)
    });
    accepted as c_int
}

pub(crate) unsafe extern "C-unwind" fn rconnect(
    fd: c_int,
    address: *const sockaddr,
    len: socklen_t,
) -> c_int {
    let started = Cell::new(false);
    let result = block(fd, libc::POLLOUT, 0, |entry, _| {
        let socket = entry.socket()?;
        if !started.replace(true) {
            // SAFETY: the C caller passes an address of `len` bytes.
            socket.connect(unsafe { read_address(address, len) }?)?;
        }
        Ok(socket.connected().map(|()| 0)?)
    });
    if result < 0 && Errno::last() == WOULD_BLOCK {
        Errno(libc::EINPROGRESS).set();
    }
    result as c_int
}

pub(crate) extern "C" fn rshutdown(fd: c_int, how: c_int) -> c_int {
    with_socket(fd, |socket| Ok(socket.shutdown(shutdown_direction(how)?)?))
}

pub(crate) extern "C" fn rclose(fd: c_int) -> c_int {
    or_minus_one(|| {
        let Some(entry) = table::remove(fd)? else { return Ok(()) };
        if let Some(set) = as_set(&entry) {
            set.wake_all();
            return Ok(());
        }
        let socket = entry.socket()?;
        // A socket that is not connected refuses, and has nothing to wait for.
        let _ = socket.shutdown(Shutdown::Both);
        let _ = wait(socket, socket.options().linger.unwrap_or(LINGER), || socket.flush());
        socket.close();
        Ok(())
    })
}

pub(crate) unsafe extern "C" fn rgetpeername(
    fd: c_int,
    address: *mut sockaddr,
    len: *mut socklen_t,
) -> c_int {
    with_socket(fd, |socket| {
        // SAFETY: the C caller passes room for an address.
        unsafe { write_address(socket.peer_address()?, address, len) };
        Ok(())
    })
}

pub(crate) unsafe extern "C" fn rgetsockname(
    fd: c_int,
    address: *mut sockaddr,
    len: *mut socklen_t,
) -> c_int {
    with_socket(fd, |socket| {
        // SAFETY: the C caller passes room for an address.
        unsafe { write_address(socket.local_address()?, address, len) };
        Ok(())
    })
}

/// Variadic in C. Linux's calling conventions pass an integer argument alike either way.
pub(crate) extern "C" fn rfcntl(fd: c_int, command: c_int, argument: c_long) -> c_int {
    let result = guarded(|| {
        let (entry, argument) = (table::get(fd)?, argument as c_int);
        match command {
            libc::F_GETFL => return Ok(entry.status_flags.load(Relaxed)),
            libc::F_GETFD => return Ok(entry.descriptor_flags.load(Relaxed)),
            libc::F_SETFL => {
                entry.status_flags.store(argument & !libc::O_ACCMODE | libc::O_RDWR, Relaxed);
            }
            libc::F_SETFD => entry.descriptor_flags.store(argument & libc::FD_CLOEXEC, Relaxed),
            _ => return Err(unsupported("rsockets have no such command")),
        }
        Ok(0)
    });
    result.unwrap_or(-1)
}
