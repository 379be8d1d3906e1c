//! Telling what a shared socket is from its descriptor alone, as after `exec` or `SCM_RIGHTS`.
//!
//! The end that we keep is given an abstract name, which any holder of the other end can read.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::os::fd::BorrowedFd;

use rustix::net::{self, SocketAddrUnix};
use softverbs_os::random;
use zerocopy::big_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// The loader looks for the same.
const PREFIX: &[u8] = b"softverbs/sdp/";

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct RawAddress {
    /// 4 or 6, or 0 for none.
    version: u8,
    ip: [u8; 16],
    port: U16,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct RawName {
    /// Makes the name unique.
    random: U64,
    label: U16,
    local: RawAddress,
    peer: RawAddress,
}

impl RawAddress {
    fn new(address: Option<SocketAddr>) -> Self {
        let (version, ip) = match address.map(|it| it.ip()) {
            Some(IpAddr::V4(ip)) => (4, ip.to_ipv6_mapped()),
            Some(IpAddr::V6(ip)) => (6, ip),
            None => (0, Ipv6Addr::UNSPECIFIED),
        };
        Self { version, ip: ip.octets(), port: address.map_or(0, |it| it.port()).into() }
    }

    fn get(self) -> Option<SocketAddr> {
        let ip = Ipv6Addr::from(self.ip);
        let ip = if self.version == 4 { ip.to_canonical() } else { ip.into() };
        (self.version != 0).then(|| SocketAddr::new(ip, self.port.get()))
    }
}

/// A shared stream or listener.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Description {
    /// What its [options](crate::Options::label) said.
    pub label: u16,
    /// This side's address.
    pub local: SocketAddr,
    /// A listener has none.
    pub peer: Option<SocketAddr>,
}

impl Description {
    pub(crate) fn put_on(self, far: BorrowedFd<'_>) {
        let (local, peer) = (RawAddress::new(Some(self.local)), RawAddress::new(self.peer));
        let raw = RawName { random: random().into(), label: self.label.into(), local, peer };
        // Without a name, the socket still carries its data.
        let name = SocketAddrUnix::new_abstract_name(&[PREFIX, raw.as_bytes()].concat());
        let _ = name.and_then(|name| net::bind(far, &name));
    }
}

/// What a descriptor stands for, if it is that of a shared stream or listener.
pub fn describe(descriptor: BorrowedFd<'_>) -> Option<Description> {
    let name = SocketAddrUnix::try_from(net::getpeername(descriptor).ok()??).ok()?;
    let raw = RawName::ref_from_bytes(name.abstract_name()?.strip_prefix(PREFIX)?).ok()?;
    Some(Description { label: raw.label.get(), local: raw.local.get()?, peer: raw.peer.get() })
}

/// A stream's two addresses as its socket reports them: an IPv6 one sees IPv4 at mapped addresses.
pub fn in_family(ends: (SocketAddr, SocketAddr), is_v6: bool) -> (SocketAddr, SocketAddr) {
    let shown = |address: SocketAddr| match address.ip() {
        IpAddr::V4(ip) if is_v6 => (ip.to_ipv6_mapped(), address.port()).into(),
        _ => address,
    };
    (shown(ends.0), shown(ends.1))
}
