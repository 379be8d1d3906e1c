//! IPoIB's own formats: the encapsulation header, the link address and the CM's private data.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

use etherparse::EtherType;
use softverbs::Qpn;

use super::ip::{self, Malformed};

/// The encapsulation header: an EtherType and two reserved bytes (RFC 4391, section 6).
pub const HEADER_LEN: usize = 4;
pub const CONNECTED_MTU: usize = 65_520;
/// The size of a connection's receive buffers.
pub const CONNECTED_FRAME: usize = HEADER_LEN + CONNECTED_MTU;

pub fn ether_type(address: IpAddr) -> EtherType {
    if address.is_ipv4() { EtherType::IPV4 } else { EtherType::IPV6 }
}

pub fn encapsulation(kind: EtherType) -> [u8; HEADER_LEN] {
    (u32::from(kind.0) << 16).to_be_bytes()
}

/// An interface on the link: its datagram QP and its GID.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct UdQp {
    pub qpn: Qpn,
    pub gid: IpAddr,
}

impl UdQp {
    /// Linux's service id. RFC 4755, section 3.5, has another first byte.
    pub fn service_id(&self) -> u64 {
        0x10 << 56 | u64::from(self.qpn.0)
    }
}

/// The low 24 bits of `word`, if they can name an interface's QP.
fn parse_qpn(word: [u8; 4]) -> Result<Qpn, Malformed> {
    let number = u32::from_be_bytes(word) & Qpn::MULTICAST.0;
    // QPs 0 and 1 are for management.
    (2..Qpn::MULTICAST.0).contains(&number).then_some(Qpn(number)).ok_or(Malformed)
}

/// The 20-byte address of an interface: flags, QP number and GID. It prints as `ip link` has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkAddress {
    pub(crate) ud_qp: UdQp,
    pub(crate) takes_connections: bool,
}

impl LinkAddress {
    pub(crate) const LEN: usize = 20;
    /// RFC 4755, section 3.1.
    const RC_FLAG: u8 = 0x80;

    pub(crate) fn parse(bytes: &[u8]) -> Result<Self, Malformed> {
        let [flags, a, b, c, gid @ ..] = <[u8; Self::LEN]>::try_from(bytes)?;
        let gid = Ipv6Addr::from(gid).to_canonical();
        let ud_qp = UdQp { qpn: parse_qpn([0, a, b, c])?, gid };
        let takes_connections = flags & Self::RC_FLAG != 0;
        ip::is_unicast(gid).then_some(Self { ud_qp, takes_connections }).ok_or(Malformed)
    }

    /// As it is on the wire.
    pub fn to_bytes(self) -> [u8; Self::LEN] {
        let gid = match self.ud_qp.gid {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        let mut bytes = [0; Self::LEN];
        bytes[..4].copy_from_slice(&self.ud_qp.qpn.0.to_be_bytes());
        bytes[0] = if self.takes_connections { Self::RC_FLAG } else { 0 };
        bytes[4..].copy_from_slice(&gid.octets());
        bytes
    }

    /// The address of its port on the fabric.
    pub fn gid(&self) -> IpAddr {
        self.ud_qp.gid
    }
}

impl fmt::Display for LinkAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.to_bytes().map(|byte| format!("{byte:02x}")).join(":"))
    }
}

/// The private data of a REQ, a REP or a REJ (RFC 4755, section 6).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PrivateData {
    /// The sender's datagram QP.
    pub qpn: Qpn,
    /// The longest frame that it takes.
    pub receive_size: u32,
}

impl PrivateData {
    pub fn parse(bytes: &[u8]) -> Result<Self, Malformed> {
        let &[qpn, size, ..] = bytes.as_chunks().0 else { return Err(Malformed) };
        let this = Self { qpn: parse_qpn(qpn)?, receive_size: u32::from_be_bytes(size) };
        let is_usable = this.receive_size as usize >= HEADER_LEN + ip::IPV4_MIN_MTU;
        is_usable.then_some(this).ok_or(Malformed)
    }

    pub fn to_bytes(self) -> [u8; 8] {
        (u64::from(self.qpn.0) << 32 | u64::from(self.receive_size)).to_be_bytes()
    }

    /// The longest packet that may be sent to it.
    pub fn mtu(self) -> usize {
        (self.receive_size as usize - HEADER_LEN).min(CONNECTED_MTU)
    }
}

/// A message of ARP or of neighbour discovery.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resolution {
    /// Who has `target`? A node that has no address yet asks from the unspecified one.
    Request { target: IpAddr, sender: IpAddr, link: Option<LinkAddress> },
    /// `owner` is at `link`. Without `to`, the reply is unsolicited.
    Reply { owner: IpAddr, link: Option<LinkAddress>, to: Option<IpAddr>, overrides: bool },
}
