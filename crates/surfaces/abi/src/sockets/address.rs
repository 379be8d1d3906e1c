//! Socket addresses as programs pass them, with their lengths.

use std::net::SocketAddr;

use libc::{sockaddr, sockaddr_in, sockaddr_in6, sockaddr_storage, socklen_t};

use super::FAULT;
use crate::export::{Errno, Result};
use crate::rdmacm::address::{from_c, store};
use crate::reason::invalid;

const MAX_LEN: usize = size_of::<sockaddr_storage>();
/// A `sockaddr_in6` of RFC 2133, which has no scope.
const SHORT_V6_LEN: usize = 24;

/// The bytes of a `sockaddr`.
#[derive(Clone, Copy)]
pub(crate) struct Address {
    storage: sockaddr_storage,
    len: usize,
}

impl Address {
    /// Bytes beyond the longest address are dropped.
    pub fn from_bytes(bytes: &[u8]) -> Self {
        // SAFETY: all zeros is a valid address.
        let storage = unsafe { std::mem::zeroed() };
        let mut this = Self { storage, len: bytes.len().min(MAX_LEN) };
        // SAFETY: both have at least `len` bytes.
        unsafe { (&raw mut this.storage).cast::<u8>().copy_from(bytes.as_ptr(), this.len) };
        this
    }

    pub fn as_bytes(&self) -> &[u8] {
        // SAFETY: the storage has at least `len` bytes, and all were initialised.
        unsafe { std::slice::from_raw_parts((&raw const self.storage).cast(), self.len) }
    }

    /// Stores as much as fits, and the whole length.
    ///
    /// # Safety
    ///
    /// Each pointer must be null or valid, and `to` have room for what `len` says.
    pub(crate) unsafe fn report(&self, to: *mut sockaddr, len: *mut socklen_t) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            let len = len.as_mut().ok_or(FAULT)?;
            let room =
                usize::try_from(len.cast_signed()).map_err(|_| invalid("addrlen is negative"))?;
            let into = super::message::bytes_mut(to.cast(), room.min(self.len))?;
            into.as_mut_ptr().copy_from((&raw const self.storage).cast(), into.len());
            *len = self.len as socklen_t;
        }
        Ok(())
    }
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        let mut this = Self::from_bytes(&[]);
        store(address, &mut this.storage);
        this.len =
            if address.is_ipv4() { size_of::<sockaddr_in>() } else { size_of::<sockaddr_in6>() };
        this
    }
}

/// The family in an address, if it is long enough to have one.
pub(crate) fn family(bytes: &[u8]) -> Option<i32> {
    bytes.first_chunk().map(|&family| u16::from_ne_bytes(family).into())
}

/// Reads an IPv4 or IPv6 address.
pub(crate) fn parse(bytes: &[u8]) -> Result<SocketAddr> {
    let needed = match family(bytes) {
        None | Some(libc::AF_INET) => size_of::<sockaddr_in>(),
        Some(libc::AF_INET6) => SHORT_V6_LEN,
        Some(_) => return Err(Errno(libc::EAFNOSUPPORT)),
    };
    if bytes.len() < needed {
        return Err(invalid("addrlen is too short for the family"));
    }
    let padded = Address::from_bytes(bytes);
    // SAFETY: the storage is as long as any address.
    unsafe { from_c((&raw const padded.storage).cast()) }
}

/// Borrows an address that a program has passed.
///
/// # Safety
///
/// `address` must be null or have `len` bytes.
pub(super) unsafe fn given<'a>(address: *const sockaddr, len: socklen_t) -> Result<&'a [u8]> {
    if len as usize > MAX_LEN {
        return Err(invalid("addrlen is longer than any address"));
    }
    // SAFETY: the caller's promise.
    unsafe { super::message::bytes(address.cast(), len as usize) }
}
