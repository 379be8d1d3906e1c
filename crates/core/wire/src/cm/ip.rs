//! How IP addresses and ports ride on the CM (IBTA annex A11).

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use zerocopy::big_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::Error;
use super::field::field_via;

/// A family of 65,536 service ids, whose low 16 bits are a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum PortSpace {
    Ipoib,
    Tcp,
    Udp,
    Ib,
    /// Any other top 48 bits. Its requests carry no [`IpHeader`], and port 0 is like any other.
    Raw(u64),
}

impl PortSpace {
    /// The value of `enum rdma_port_space`.
    pub const fn code(self) -> u64 {
        match self {
            Self::Ipoib => 0x0002,
            Self::Tcp => 0x0106,
            Self::Udp => 0x0111,
            Self::Ib => 0x013f,
            Self::Raw(code) => code,
        }
    }

    pub const fn is_raw(self) -> bool {
        matches!(self, Self::Raw(_))
    }

    /// Only for the spaces of rdma_cm.
    pub fn from_code(code: u64) -> Option<Self> {
        [Self::Ipoib, Self::Tcp, Self::Udp, Self::Ib].into_iter().find(|&s| s.code() == code)
    }
}

/// What a REQ or a SIDR_REQ is addressed to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct ServiceId(pub u64);

field_via!(ServiceId as u64, ServiceId, |id: ServiceId| id.0);

impl ServiceId {
    pub const fn new(space: PortSpace, port: u16) -> Self {
        Self(space.code() << 16 | port as u64)
    }

    pub fn split(self) -> (PortSpace, u16) {
        self.port().unwrap_or((PortSpace::Raw(self.0 >> 16), self.0 as u16))
    }

    /// `None` for a service that is not addressed by IP.
    pub fn port(self) -> Option<(PortSpace, u16)> {
        Some((PortSpace::from_code(self.0 >> 16)?, self.0 as u16))
    }
}

impl fmt::Display for ServiceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#018x}", self.0)
    }
}

/// The start of the private data of a REQ or SIDR_REQ. The destination port is in the service id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IpHeader {
    pub source: SocketAddr,
    /// Of the same family as `source`.
    pub destination: IpAddr,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct RawIpHeader {
    version: u8,
    ip_version: u8,
    source_port: U16,
    source: [u8; 16],
    destination: [u8; 16],
}

impl IpHeader {
    pub const LEN: usize = size_of::<RawIpHeader>();

    /// Splits private data into the header and the program's own bytes.
    pub fn parse(private_data: &[u8]) -> Result<(Self, &[u8]), Error> {
        let (raw, rest) = RawIpHeader::ref_from_prefix(private_data).or(Err(Error::IpHeader))?;
        let address: fn([u8; 16]) -> IpAddr = match (raw.version, raw.ip_version >> 4) {
            (0, 4) => |[.., a, b, c, d]| Ipv4Addr::new(a, b, c, d).into(),
            (0, 6) => |bytes| Ipv6Addr::from(bytes).into(),
            _ => return Err(Error::IpHeader),
        };
        let source = SocketAddr::new(address(raw.source), raw.source_port.get());
        Ok((Self { source, destination: address(raw.destination) }, rest))
    }

    pub fn encode(&self) -> [u8; Self::LEN] {
        // Unlike a GID, an IPv4 address here has no ffff before it.
        let bytes = |ip| match ip {
            IpAddr::V4(ip) => u128::from(ip.to_bits()).to_be_bytes(),
            IpAddr::V6(ip) => ip.octets(),
        };
        zerocopy::transmute!(RawIpHeader {
            version: 0,
            ip_version: if self.source.is_ipv4() { 4 << 4 } else { 6 << 4 },
            source_port: self.source.port().into(),
            source: bytes(self.source.ip()),
            destination: bytes(self.destination),
        })
    }
}
