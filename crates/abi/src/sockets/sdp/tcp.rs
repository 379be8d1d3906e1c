//! Real descriptors that a socket of ours keeps out of sight.
//!
//! One is a TCP socket, which stores the options that mean nothing to SDP. So the kernel checks
//! their values, and they read back as programs expect.

use std::ffi::c_int;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use crate::export::{Errno, Result};
use crate::sockets::table::inode;
use crate::sockets::{address, checked};

/// The first byte of `TCP_INFO`.
pub(super) const ESTABLISHED: u8 = 1;
pub(super) const CLOSED: u8 = 7;

/// Takes charge of what a call that makes a descriptor has returned.
///
/// # Safety
///
/// Nothing else may own it.
pub(super) unsafe fn owned(result: c_int) -> Result<OwnedFd> {
    // SAFETY: the caller's promise.
    checked(result).map(|fd| unsafe { OwnedFd::from_raw_fd(fd) })
}

/// One of IPv6 has the options of both families.
pub(super) fn new() -> Result<OwnedFd> {
    // SAFETY: the descriptor is new.
    let open =
        |family| unsafe { owned(libc::socket(family, libc::SOCK_STREAM | libc::SOCK_CLOEXEC, 0)) };
    open(libc::AF_INET6).or_else(|_| open(libc::AF_INET))
}

/// Returns the option's length.
pub(super) fn option(
    socket: BorrowedFd<'_>,
    level: c_int,
    name: c_int,
    value: &mut [u8],
) -> Result<usize> {
    let (fd, mut len) = (socket.as_raw_fd(), value.len() as libc::socklen_t);
    // SAFETY: `value` has that length.
    checked(unsafe { libc::getsockopt(fd, level, name, value.as_mut_ptr().cast(), &mut len) })?;
    Ok(len as usize)
}

pub(super) fn int_option(socket: BorrowedFd<'_>, level: c_int, name: c_int) -> Result<c_int> {
    let mut value = [0; size_of::<c_int>()];
    option(socket, level, name, &mut value).map(|_| c_int::from_ne_bytes(value))
}

pub(super) fn set_option(
    socket: BorrowedFd<'_>,
    level: c_int,
    name: c_int,
    value: &[u8],
) -> Result<()> {
    let (fd, len) = (socket.as_raw_fd(), value.len() as libc::socklen_t);
    // SAFETY: `value` has that length.
    checked(unsafe { libc::setsockopt(fd, level, name, value.as_ptr().cast(), len) }).map(drop)
}

pub(super) fn is_v6_only(socket: BorrowedFd<'_>) -> bool {
    int_option(socket, libc::IPPROTO_IPV6, libc::IPV6_V6ONLY) == Ok(1)
}

pub(super) fn local_address(socket: BorrowedFd<'_>) -> Result<SocketAddr> {
    let mut bytes = [0_u8; size_of::<libc::sockaddr_in6>()];
    let mut len = bytes.len() as libc::socklen_t;
    // SAFETY: `bytes` has that length.
    checked(unsafe { libc::getsockname(socket.as_raw_fd(), bytes.as_mut_ptr().cast(), &mut len) })?;
    address::parse(&bytes)
}

/// A descriptor that a forked child needs too. The child may have closed it among all that it did
/// not know, and used the number again.
pub(super) struct Kept {
    descriptor: OwnedFd,
    inode: (u64, u64),
}

impl Kept {
    pub fn new(descriptor: OwnedFd) -> Result<Self> {
        Ok(Self { inode: inode(descriptor.as_raw_fd())?, descriptor })
    }

    fn is_intact(&self) -> bool {
        inode(self.descriptor.as_raw_fd()) == Ok(self.inode)
    }

    pub fn duplicate(&self) -> Result<Self> {
        if !self.is_intact() {
            return Err(
                Errno(libc::EBADF).because("a descriptor behind the listener has been closed")
            );
        }
        Self::new(self.descriptor.try_clone()?)
    }

    /// # Safety
    ///
    /// It must not be used or dropped afterwards.
    pub unsafe fn close(&self) {
        if self.is_intact() {
            // SAFETY: the caller's promise.
            unsafe { libc::close(self.descriptor.as_raw_fd()) };
        }
    }
}

impl AsFd for Kept {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}
