//! What travels on the link, with no I/O.

pub mod arp;
pub mod icmp;
pub mod ip;
pub mod nd;
pub mod split;
#[cfg(test)]
mod tests;

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

use softverbs::Qpn;

use self::ip::Packet;

/// The encapsulation header: an EtherType and two reserved bytes (RFC 4391, section 6).
pub const HEADER_LEN: usize = 4;
pub const CONNECTED_MTU: usize = 65_520;
/// The size of a connection's receive buffers.
pub const CONNECTED_FRAME: usize = HEADER_LEN + CONNECTED_MTU;

/// Bytes that break the rules of their format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Malformed;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EtherType(u16);

impl EtherType {
    const IPV4: Self = Self(0x0800);
    const ARP: Self = Self(0x0806);
    const IPV6: Self = Self(0x86dd);

    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::IPV4 } else { Self::IPV6 }
    }

    pub fn header(self) -> [u8; HEADER_LEN] {
        (u32::from(self.0) << 16).to_be_bytes()
    }
}

/// An interface on the link: its datagram QP and its GID.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Station {
    pub qpn: Qpn,
    pub gid: IpAddr,
}

impl Station {
    /// Linux's service id. RFC 4755, section 3.5, has another first byte.
    pub fn service_id(&self) -> u64 {
        0x10 << 56 | u64::from(self.qpn.0)
    }
}

/// The low 24 bits of `word`, if they can name an interface's QP.
fn station_qpn(word: [u8; 4]) -> Result<Qpn, Malformed> {
    let number = u32::from_be_bytes(word) & Qpn::MULTICAST.0;
    // QPs 0 and 1 are for management.
    (2..Qpn::MULTICAST.0).contains(&number).then_some(Qpn(number)).ok_or(Malformed)
}

/// The 20-byte address of an interface: flags, QP number and GID. It prints as `ip link` has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkAddress {
    pub(crate) station: Station,
    pub(crate) takes_connections: bool,
}

impl LinkAddress {
    const LEN: usize = 20;
    /// RFC 4755, section 3.1.
    const RC_FLAG: u8 = 0x80;

    pub(crate) fn parse(bytes: [u8; Self::LEN]) -> Result<Self, Malformed> {
        let [flags, a, b, c, gid @ ..] = bytes;
        let gid = Ipv6Addr::from(gid).to_canonical();
        let station = Station { qpn: station_qpn([0, a, b, c])?, gid };
        let takes_connections = flags & Self::RC_FLAG != 0;
        ip::is_unicast(gid).then_some(Self { station, takes_connections }).ok_or(Malformed)
    }

    /// As it is on the wire.
    pub fn to_bytes(self) -> [u8; Self::LEN] {
        let gid = match self.station.gid {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        let mut bytes = [0; Self::LEN];
        bytes[..4].copy_from_slice(&self.station.qpn.0.to_be_bytes());
        bytes[0] = if self.takes_connections { Self::RC_FLAG } else { 0 };
        bytes[4..].copy_from_slice(&gid.octets());
        bytes
    }

    /// The address of its port on the fabric.
    pub fn gid(&self) -> IpAddr {
        self.station.gid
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
        let this = Self { qpn: station_qpn(qpn)?, receive_size: u32::from_be_bytes(size) };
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

/// What ARP and neighbour discovery both say.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resolution {
    /// Who has `target`? A node that has no address yet asks from the unspecified one.
    Request { target: IpAddr, sender: IpAddr, link: Option<LinkAddress> },
    /// `owner` is at `link`. With `to` absent, nobody has asked.
    Reply { owner: IpAddr, link: Option<LinkAddress>, to: Option<IpAddr>, overrides: bool },
}

/// A message of the link.
#[derive(Debug)]
pub enum Frame<'a> {
    Ip(Packet<'a>),
    Resolution(Resolution),
    /// Of a protocol that is not carried.
    Unsupported,
}

impl<'a> Frame<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Malformed> {
        let (&[high, low, ..], body) = bytes.split_first_chunk::<HEADER_LEN>().ok_or(Malformed)?;
        match EtherType(u16::from_be_bytes([high, low])) {
            EtherType::ARP => arp::parse(body).map(Self::Resolution),
            kind @ (EtherType::IPV4 | EtherType::IPV6) => {
                let packet = Packet::parse(body)?;
                if EtherType::of(packet.source) != kind {
                    return Err(Malformed);
                }
                Ok(nd::parse(&packet)?.map_or(Self::Ip(packet), Self::Resolution))
            }
            _ => Ok(Self::Unsupported),
        }
    }
}

/// The frame by which the interface at `own` asks who has `target`. Both addresses are of one family.
pub fn request(own: LinkAddress, sender: IpAddr, target: IpAddr, is_unicast: bool) -> Vec<u8> {
    match (sender, target) {
        (IpAddr::V4(sender), IpAddr::V4(target)) => arp::frame((own, sender), (None, target)),
        (IpAddr::V6(sender), IpAddr::V6(target)) => nd::solicit((own, sender), target, is_unicast),
        _ => unreachable!("{sender} cannot ask for {target}"),
    }
}

/// The frame by which the interface at `own` tells one neighbour, or all, that it has `owner`.
pub fn reply(own: LinkAddress, owner: IpAddr, to: Option<(LinkAddress, IpAddr)>) -> Vec<u8> {
    match (owner, to) {
        (IpAddr::V4(owner), Some((link, IpAddr::V4(to)))) => {
            arp::frame((own, owner), (Some(link), to))
        }
        // An announcement is a request for one's own address (RFC 5227, section 2.3).
        (IpAddr::V4(owner), _) => arp::frame((own, owner), (None, owner)),
        (IpAddr::V6(owner), Some((_, IpAddr::V6(to)))) => nd::advertise((own, owner), Some(to)),
        (IpAddr::V6(owner), _) => nd::advertise((own, owner), None),
    }
}

/// For [`crate::fuzz`]. It also checks that what is made of a packet is well-formed.
pub fn exercise(bytes: &[u8]) {
    let _ = PrivateData::parse(bytes).map(PrivateData::mtu);
    let Ok(Frame::Ip(packet)) = Frame::parse(bytes) else { return };
    if let Some(error) = icmp::report(&packet, icmp::Problem::Refused) {
        assert!(Packet::parse(&error).is_ok());
    }
    for mtu in [ip::IPV4_MIN_MTU, 252] {
        let _ = split::split(&packet, mtu, 1, |parts| {
            let piece = parts.concat();
            assert!(piece.len() <= mtu && Packet::parse(&piece).is_ok());
        });
    }
}
