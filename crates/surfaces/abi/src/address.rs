//! Socket addresses, between their C form and Rust's.

use std::net::{SocketAddr, SocketAddrV6};

use libc::{sockaddr, sockaddr_in, sockaddr_in6, sockaddr_storage, socklen_t};
use softverbs_sys::AF_IB;

use crate::errno::{Errno, FAULT, Result, invalid, null, require};
use crate::export::{bytes, bytes_mut};

const MAX_LEN: usize = size_of::<sockaddr_storage>();
/// A `sockaddr_in6` of RFC 2133, which has no scope.
const SHORT_V6_LEN: usize = 24;

/// The bytes of a `sockaddr`.
#[derive(Clone, Copy)]
pub(crate) struct SockAddr {
    storage: sockaddr_storage,
    len: usize,
}

impl SockAddr {
    /// Bytes beyond the longest address are dropped.
    pub fn from_bytes(bytes: &[u8]) -> Self {
        // SAFETY: all zeros is a valid address.
        let storage = unsafe { std::mem::zeroed() };
        let mut this = Self { storage, len: bytes.len().min(MAX_LEN) };
        // SAFETY: both have at least `len` bytes.
        unsafe { (&raw mut this.storage).cast::<u8>().copy_from(bytes.as_ptr(), this.len) };
        this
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
            let into = bytes_mut(to.cast(), room.min(self.len))?;
            into.as_mut_ptr().copy_from((&raw const self.storage).cast(), into.len());
            *len = self.len as socklen_t;
        }
        Ok(())
    }
}

impl From<SocketAddr> for SockAddr {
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
    require(bytes.len() >= needed, "addrlen is too short for the family")?;
    let padded = SockAddr::from_bytes(bytes);
    // SAFETY: the storage is as long as any address.
    unsafe { from_c((&raw const padded.storage).cast()) }
}

/// Borrows an address that a program has passed.
///
/// # Safety
///
/// `address` must be null or have `len` bytes.
pub(crate) unsafe fn given<'a>(address: *const sockaddr, len: socklen_t) -> Result<&'a [u8]> {
    require(len as usize <= MAX_LEN, "addrlen is longer than any address")?;
    // SAFETY: the caller's promise.
    unsafe { bytes(address.cast(), len as usize) }
}

/// # Safety
///
/// `address` must be null, or as long as its family says.
pub(crate) unsafe fn from_c(address: *const sockaddr) -> Result<SocketAddr> {
    if address.is_null() {
        return Err(null());
    }
    // SAFETY: the caller's promise. A `sockaddr` is aligned less strictly than the other two.
    unsafe {
        match (*address).sa_family.into() {
            libc::AF_INET => {
                let v4 = address.cast::<sockaddr_in>().read_unaligned();
                Ok((v4.sin_addr.s_addr.to_ne_bytes(), u16::from_be(v4.sin_port)).into())
            }
            libc::AF_INET6 => {
                let v6 = address.cast::<sockaddr_in6>().read_unaligned();
                let (ip, port) = (v6.sin6_addr.s6_addr.into(), u16::from_be(v6.sin6_port));
                Ok(SocketAddrV6::new(ip, port, v6.sin6_flowinfo, v6.sin6_scope_id).into())
            }
            AF_IB => Err(Errno(libc::EAFNOSUPPORT).because("the device has no AF_IB addresses")),
            _ => Err(invalid("sa_family is neither AF_INET nor AF_INET6")),
        }
    }
}

pub(crate) fn store(address: SocketAddr, storage: &mut sockaddr_storage) {
    let storage = std::ptr::from_mut(storage);
    match address {
        SocketAddr::V4(address) => {
            let v4 = sockaddr_in {
                sin_family: libc::AF_INET as _,
                sin_port: address.port().to_be(),
                sin_addr: libc::in_addr { s_addr: u32::from_ne_bytes(address.ip().octets()) },
                sin_zero: [0; 8],
            };
            // SAFETY: the storage has the size and alignment for any address.
            unsafe { storage.cast::<sockaddr_in>().write(v4) }
        }
        SocketAddr::V6(address) => {
            let v6 = sockaddr_in6 {
                sin6_family: libc::AF_INET6 as _,
                sin6_port: address.port().to_be(),
                sin6_flowinfo: address.flowinfo(),
                sin6_addr: libc::in6_addr { s6_addr: address.ip().octets() },
                sin6_scope_id: address.scope_id(),
            };
            // SAFETY: as above.
            unsafe { storage.cast::<sockaddr_in6>().write(v6) }
        }
    }
}
