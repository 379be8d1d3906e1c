//! The IP and UDP headers around a packet. A UDP socket hides them, yet the ICRC covers them and a
//! datagram's receiver is given them, so they are rebuilt here.

use std::net::{IpAddr, Ipv4Addr};

use crate::Gid;
use crate::infiniband::Routing;

/// The bytes that precede the payload in every UD receive.
pub const GRH_LEN: usize = 40;

const IPV4_LEN: usize = 20;
const IPV6_LEN: usize = 40;
const UDP_LEN: usize = 8;
const PROTOCOL_UDP: u8 = 17;
const DONT_FRAGMENT: u16 = 0x4000;

/// The two lowest bits of the traffic class (RFC 3168 section 5).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ecn {
    NotCapable = 0,
    Capable1 = 1,
    Capable0 = 2,
    CongestionExperienced = 3,
}

/// The addresses and IP fields of one packet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Envelope {
    pub source: Gid,
    pub destination: Gid,
    pub source_port: u16,
    pub destination_port: u16,
    pub traffic_class: u8,
    pub hop_limit: u8,
    /// IPv6 only.
    pub flow_label: u32,
    /// IPv4 only.
    pub identification: u16,
    /// The headers of an InfiniBand packet, which the IP packet only carries.
    pub infiniband: Option<Routing>,
}

impl Envelope {
    /// The room that [`Self::encode`] needs.
    pub const MAX_LEN: usize = IPV6_LEN + UDP_LEN;

    #[inline]
    pub fn is_ipv4(&self) -> bool {
        self.destination.0[..12] == [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff]
    }

    /// The GID that it is sent to, which for a multicast packet names the group.
    #[inline]
    pub fn destination_gid(&self) -> Gid {
        self.infiniband.and_then(|it| it.grh).map_or(self.destination, |grh| grh.destination)
    }

    /// That of a packet which goes the other way.
    #[must_use]
    pub fn reversed(&self) -> Self {
        let infiniband = self.infiniband.map(Routing::reversed);
        Self { source: self.destination, destination: self.source, infiniband, ..*self }
    }

    #[inline]
    pub fn ecn(&self) -> Ecn {
        use Ecn::*;
        [NotCapable, Capable1, Capable0, CongestionExperienced][usize::from(self.traffic_class & 3)]
    }

    pub fn set_ecn(&mut self, ecn: Ecn) {
        self.traffic_class = self.traffic_class & !3 | ecn as u8;
    }

    /// Writes the IP and UDP headers of a datagram of `len` bytes, and returns their length.
    /// The UDP checksum is 0, as on RoCE adapters.
    #[inline(always)]
    pub fn encode(&self, len: usize, out: &mut [u8; Self::MAX_LEN]) -> usize {
        let (ip_len, udp_len) =
            (self.encode_ip(PROTOCOL_UDP, len + UDP_LEN, out), (len + UDP_LEN) as u16);
        let udp = [self.source_port, self.destination_port, udp_len, 0].map(u16::to_be_bytes);
        out[ip_len..ip_len + UDP_LEN].copy_from_slice(udp.as_flattened());
        ip_len + UDP_LEN
    }

    /// Writes the IP header alone, for `len` bytes of `protocol`, and returns its length.
    #[inline(always)]
    pub fn encode_ip(&self, protocol: u8, len: usize, out: &mut [u8; Self::MAX_LEN]) -> usize {
        let len = len as u16;
        if self.is_ipv4() {
            out[..2].copy_from_slice(&[0x45, self.traffic_class]);
            out[2..4].copy_from_slice(&len.wrapping_add(IPV4_LEN as u16).to_be_bytes());
            out[4..6].copy_from_slice(&self.identification.to_be_bytes());
            out[6..8].copy_from_slice(&DONT_FRAGMENT.to_be_bytes());
            out[8..12].copy_from_slice(&[self.hop_limit, protocol, 0, 0]);
            out[12..16].copy_from_slice(&self.source.0[12..]);
            out[16..20].copy_from_slice(&self.destination.0[12..]);
            let checksum = internet_checksum(&out[..IPV4_LEN]);
            out[10..12].copy_from_slice(&checksum.to_be_bytes());
            IPV4_LEN
        } else {
            let first = 6 << 28 | u32::from(self.traffic_class) << 20 | self.flow_label & 0xf_ffff;
            out[..4].copy_from_slice(&first.to_be_bytes());
            out[4..6].copy_from_slice(&len.to_be_bytes());
            out[6..8].copy_from_slice(&[protocol, self.hop_limit]);
            out[8..24].copy_from_slice(&self.source.0);
            out[24..40].copy_from_slice(&self.destination.0);
            IPV6_LEN
        }
    }

    /// Splits an IP packet that holds a UDP datagram into its envelope and that datagram.
    pub fn parse(packet: &[u8]) -> Option<(Self, &[u8])> {
        let (mut envelope, protocol, rest) = match packet.first()? {
            0x45 => {
                let (header, rest) = packet.split_first_chunk()?;
                (Self::from_ipv4(header), header[9], rest)
            }
            0x60..=0x6f => {
                let (header, rest) = packet.split_first_chunk()?;
                (Self::from_ipv6(header), header[6], rest)
            }
            _ => return None,
        };
        let udp = rest.first_chunk::<UDP_LEN>().filter(|_| protocol == PROTOCOL_UDP)?;
        envelope.source_port = be16(udp, 0);
        envelope.destination_port = be16(udp, 2);
        Some((envelope, rest.get(UDP_LEN..usize::from(be16(udp, 4)))?))
    }

    /// What a UD receive holds before the payload of a datagram of `len` bytes: the IPv6 header,
    /// or the IPv4 header in the second half. An InfiniBand packet has its own GRH, or none.
    pub fn grh(&self, len: usize) -> Option<[u8; GRH_LEN]> {
        if let Some(routing) = &self.infiniband {
            return routing.grh.map(|grh| grh.encode(len));
        }
        let mut headers = [0; Self::MAX_LEN];
        let ip_len = self.encode(len, &mut headers) - UDP_LEN;
        let mut grh = [0; GRH_LEN];
        grh[GRH_LEN - ip_len..].copy_from_slice(&headers[..ip_len]);
        Some(grh)
    }

    fn from_ipv4(header: &[u8; IPV4_LEN]) -> Self {
        let gid = |at: usize| {
            let octets: [u8; 4] = std::array::from_fn(|i| header[at + i]);
            Gid::from(IpAddr::V4(Ipv4Addr::from(octets)))
        };
        Self {
            source: gid(12),
            destination: gid(16),
            traffic_class: header[1],
            hop_limit: header[8],
            identification: be16(header, 4),
            ..Self::default()
        }
    }

    pub(crate) fn from_ipv6(header: &[u8; IPV6_LEN]) -> Self {
        let gid = |at: usize| Gid(std::array::from_fn(|i| header[at + i]));
        let first = u32::from_be_bytes([header[0], header[1], header[2], header[3]]);
        Self {
            source: gid(8),
            destination: gid(24),
            traffic_class: (first >> 20) as u8,
            hop_limit: header[7],
            flow_label: first & 0xf_ffff,
            ..Self::default()
        }
    }
}

/// Reads back what [`Envelope::grh`] wrote. The UDP ports are not part of it.
pub fn parse_grh(grh: &[u8; GRH_LEN]) -> Option<Envelope> {
    let ipv4 = grh.last_chunk::<IPV4_LEN>()?;
    // An IPv6 address may happen to hold 0x45 there; the checksum tells them apart.
    if ipv4[0] == 0x45 && internet_checksum(ipv4) == 0 {
        Some(Envelope::from_ipv4(ipv4))
    } else {
        (grh[0] >> 4 == 6).then(|| Envelope::from_ipv6(grh))
    }
}

#[inline(always)]
fn be16(bytes: &[u8], at: usize) -> u16 {
    u16::from_be_bytes([bytes[at], bytes[at + 1]])
}

/// RFC 1071, for an even number of bytes.
#[inline(always)]
pub fn internet_checksum(bytes: &[u8]) -> u16 {
    let sum: u32 = bytes.chunks_exact(2).map(|pair| u32::from(be16(pair, 0))).sum();
    let folded = (sum & 0xffff) + (sum >> 16);
    !((folded + (folded >> 16)) as u16)
}
