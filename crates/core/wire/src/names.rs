//! The specification's identifiers, each as its own type.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::ops::{Add, AddAssign, Sub};

const MASK_24: u32 = 0xff_ffff;

macro_rules! impl_24_bits {
    ($($name:ty),*) => {$(
        impl $name {
            /// Keeps the low 24 bits, as adapters do.
            pub const fn new(value: u32) -> Self {
                Self(value & MASK_24)
            }

            pub const fn get(self) -> u32 {
                self.0
            }
        }
    )*};
}

impl_24_bits!(Psn, Qpn, Srqn);

/// A packet sequence number: 24 bits that wrap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Psn(u32);

impl Psn {
    pub const fn previous(self) -> Self {
        Self::new(self.0.wrapping_sub(1))
    }

    /// How far this lies ahead of `earlier`, going forwards only.
    pub const fn since(self, earlier: Self) -> u32 {
        self.0.wrapping_sub(earlier.0) & MASK_24
    }
}

impl Add<u32> for Psn {
    type Output = Self;

    fn add(self, count: u32) -> Self {
        Self::new(self.0.wrapping_add(count))
    }
}

impl AddAssign<u32> for Psn {
    fn add_assign(&mut self, count: u32) {
        *self = *self + count;
    }
}

impl Sub for Psn {
    type Output = i32;

    /// The signed distance: negative when `self` comes before `other`.
    fn sub(self, other: Self) -> i32 {
        (self.0.wrapping_sub(other.0) << 8).cast_signed() >> 8
    }
}

impl fmt::Display for Psn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A queue pair number: 24 bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Qpn(u32);

impl Qpn {
    /// The general services QP, which carries the CM's messages.
    pub const GSI: Self = Self(1);
    /// The destination of multicast datagrams.
    pub const MULTICAST: Self = Self(MASK_24);
}

impl fmt::Display for Qpn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

/// The number by which an XRC request names a shared receive queue: 24 bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Srqn(u32);

/// A memory key: an L_Key, an R_Key or an iWARP STag.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Key(pub u32);

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

/// A local identifier: the address of a port, or of a multicast group, in an InfiniBand subnet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Lid(pub u16);

impl Lid {
    /// Those from here up to the multicast ones are kept for switches.
    pub const FIRST_RESERVED: Self = Self(0xbf00);
    /// That of the subnet manager, in every subnet.
    pub const SM: Self = Self(0xbfff);
    pub const PERMISSIVE: Self = Self(0xffff);
    const FIRST_MULTICAST: u16 = 0xc000;

    pub const fn is_unicast(self) -> bool {
        self.0 != 0 && self.0 < Self::FIRST_MULTICAST
    }

    pub const fn is_multicast(self) -> bool {
        self.0 >= Self::FIRST_MULTICAST && self.0 != Self::PERMISSIVE.0
    }

    /// The LID of a group. Groups may share one, since the MGID tells them apart.
    pub fn of_group(mgid: Gid) -> Self {
        let count = u32::from(Self::PERMISSIVE.0 - Self::FIRST_MULTICAST);
        Self(Self::FIRST_MULTICAST + (crate::crc32(0, &mgid.0) % count) as u16)
    }
}

impl fmt::Display for Lid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A global identifier. On RoCEv2 it is an IP address, with IPv4 written as `::ffff:a.b.c.d`. On
/// InfiniBand it is a subnet prefix and a GUID.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Gid(pub [u8; 16]);

impl Gid {
    pub const ZERO: Self = Self([0; 16]);

    pub const fn new(prefix: u64, guid: u64) -> Self {
        Self(((prefix as u128) << 64 | guid as u128).to_be_bytes())
    }

    pub const fn guid(self) -> u64 {
        u128::from_be_bytes(self.0) as u64
    }

    pub fn ip(self) -> IpAddr {
        Ipv6Addr::from(self.0).to_canonical()
    }
}

impl From<IpAddr> for Gid {
    fn from(ip: IpAddr) -> Self {
        Self(match ip {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
            IpAddr::V6(ip) => ip.octets(),
        })
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.ip().fmt(f)
    }
}

impl fmt::Debug for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Gid({self})")
    }
}

/// A path MTU: the most payload in one packet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[repr(u8)]
pub enum Mtu {
    #[default]
    B256 = 1,
    B512 = 2,
    B1024 = 3,
    B2048 = 4,
    B4096 = 5,
}

impl Mtu {
    const ALL: [Self; 5] = [Self::B256, Self::B512, Self::B1024, Self::B2048, Self::B4096];
    /// Room for the IP, UDP and transport headers and the ICRC, as Linux reckons it.
    const ROCE_OVERHEAD: u32 = 96;

    /// From the code that verbs and the CM share.
    pub fn from_code(code: u32) -> Option<Self> {
        Self::ALL.get(code.checked_sub(1)? as usize).copied()
    }

    /// The largest that fits an interface's MTU, or the smallest if none does.
    pub fn fitting(interface_mtu: u32) -> Self {
        let fits = |mtu: &Self| mtu.bytes() + Self::ROCE_OVERHEAD <= interface_mtu;
        Self::ALL.into_iter().rfind(fits).unwrap_or(Self::B256)
    }

    pub const fn code(self) -> u8 {
        self as u8
    }

    pub const fn bytes(self) -> u32 {
        128 << self.code()
    }

    /// The packets, and so the PSNs, that `len` bytes take. An empty message takes one.
    pub const fn packets(self, len: u32) -> u32 {
        (len.saturating_sub(1) >> (7 + self.code())) + 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn psn_distance_is_signed_across_the_wrap() {
        let last = Psn::new(MASK_24);
        assert_eq!(last + 1, Psn::new(0));
        assert_eq!(last - Psn::new(4), -5);
        assert_eq!(Psn::new(4) - last, 5);
        assert_eq!(last.since(Psn::new(0)), MASK_24);
        assert_eq!(Psn::new(0).previous(), last);
    }

    #[test]
    fn mtu_follows_the_interface() {
        assert_eq!(Mtu::fitting(1500), Mtu::B1024);
        assert_eq!(Mtu::fitting(4191), Mtu::B2048);
        assert_eq!(Mtu::fitting(4192), Mtu::B4096);
        assert_eq!(Mtu::fitting(68), Mtu::B256);
    }

    #[test]
    fn packets_round_up() {
        let counts = [0, 1, 1024, 1025, 1 << 31].map(|len| Mtu::B1024.packets(len));
        assert_eq!(counts, [1, 1, 1, 2, 1 << 21]);
    }
}
