//! As much of IPv4 and IPv6 as a link needs to know.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::Malformed;

pub const IPV4_HEADER_LEN: usize = 20;
pub const IPV6_HEADER_LEN: usize = 40;
pub const IPV4_MIN_MTU: usize = 68;
pub const IPV6_MIN_MTU: usize = 1280;

/// The bits of IPv4's word of flags and offset.
pub const DONT_FRAGMENT: u16 = 0x4000;
pub const MORE_FRAGMENTS: u16 = 0x2000;
pub const OFFSET: u16 = 0x1fff;

/// Protocol numbers, and those of IPv6's extension headers.
pub mod protocol {
    pub const HOP_BY_HOP: u8 = 0;
    pub const ICMP: u8 = 1;
    pub const TCP: u8 = 6;
    pub const UDP: u8 = 17;
    pub const ROUTING: u8 = 43;
    pub const FRAGMENT: u8 = 44;
    pub const ICMPV6: u8 = 58;
    pub const DESTINATION_OPTIONS: u8 = 60;
}

pub fn is_unicast(address: IpAddr) -> bool {
    !address.is_unspecified() && !address.is_multicast() && address != Ipv4Addr::BROADCAST
}

/// The big-endian word at `at`, which must lie within `bytes`.
pub fn word(bytes: &[u8], at: usize) -> u16 {
    u16::from_be_bytes([bytes[at], bytes[at + 1]])
}

pub fn set_word(bytes: &mut [u8], at: usize, value: u16) {
    bytes[at..at + 2].copy_from_slice(&value.to_be_bytes());
}

/// The `N` bytes from `at` on.
pub fn field<const N: usize>(bytes: &[u8], at: usize) -> Result<[u8; N], Malformed> {
    bytes.get(at..).and_then(<[u8]>::first_chunk).copied().ok_or(Malformed)
}

/// The Internet checksum (RFC 1071) of `parts` together. Only the last may have an odd length.
/// It is 0 over data that holds its own checksum.
pub fn checksum(parts: &[&[u8]]) -> u16 {
    let mut sum = 0_u64;
    for part in parts {
        let (words, odd) = part.as_chunks();
        sum += words.iter().map(|&word| u64::from(u16::from_be_bytes(word))).sum::<u64>();
        sum += odd.first().map_or(0, |&byte| u64::from(byte) << 8);
    }
    while sum > 0xffff {
        sum = (sum >> 16) + (sum & 0xffff);
    }
    !(sum as u16)
}

/// Gives an IP header the length of its packet, and for IPv4 its checksum.
pub fn seal(header: &mut [u8], packet_len: usize) {
    if header[0] >> 4 == 6 {
        return set_word(header, 4, (packet_len - IPV6_HEADER_LEN) as u16);
    }
    set_word(header, 2, packet_len as u16);
    set_word(header, 10, 0);
    set_word(header, 10, checksum(&[header]));
}

/// A packet with an ICMPv6 message, whose checksum is filled in.
pub fn icmpv6(source: Ipv6Addr, destination: Ipv6Addr, message: &[u8]) -> Vec<u8> {
    let (source, destination) = (source.octets(), destination.octets());
    // Neighbour discovery demands this hop limit.
    let start = [0x60, 0, 0, 0, 0, 0, protocol::ICMPV6, u8::MAX];
    let mut packet = [&start[..], &source, &destination, message].concat();
    seal(&mut packet, IPV6_HEADER_LEN + message.len());
    let rest = [[0, protocol::ICMPV6], (message.len() as u16).to_be_bytes()];
    let sum = checksum(&[&source, &destination, rest.as_flattened(), message]);
    set_word(&mut packet, IPV6_HEADER_LEN + 2, sum);
    packet
}

/// A packet whose fixed header and length have been checked.
#[derive(Clone, Copy, Debug)]
pub struct Packet<'a> {
    /// All of it, without whatever followed it in the frame.
    pub bytes: &'a [u8],
    pub source: IpAddr,
    pub destination: IpAddr,
    /// With IPv4's options, but without IPv6's extension headers.
    pub header_len: usize,
    /// What follows that header.
    pub protocol: u8,
}

impl<'a> Packet<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Malformed> {
        let first = *bytes.first().ok_or(Malformed)?;
        match first >> 4 {
            4 => {
                let (source, destination) = (field::<4>(bytes, 12)?, field::<4>(bytes, 16)?);
                let header_len = usize::from(first & 0xf) * 4;
                let bytes = bytes.get(..word(bytes, 2).into()).ok_or(Malformed)?;
                let header = bytes.get(..header_len).ok_or(Malformed)?;
                if header_len < IPV4_HEADER_LEN || checksum(&[header]) != 0 {
                    return Err(Malformed);
                }
                let (source, destination) = (source.into(), destination.into());
                Ok(Self { bytes, source, destination, header_len, protocol: header[9] })
            }
            6 => {
                let (source, destination) = (field::<16>(bytes, 8)?, field::<16>(bytes, 24)?);
                let header_len = IPV6_HEADER_LEN;
                let bytes =
                    bytes.get(..header_len + usize::from(word(bytes, 4))).ok_or(Malformed)?;
                let (source, destination) = (source.into(), destination.into());
                Ok(Self { bytes, source, destination, header_len, protocol: bytes[6] })
            }
            _ => Err(Malformed),
        }
    }

    pub fn payload(&self) -> &'a [u8] {
        &self.bytes[self.header_len..]
    }

    /// IPv4's flags and offset. An IPv6 packet counts as one that routers may not fragment.
    pub fn fragmentation(&self) -> u16 {
        if self.source.is_ipv4() { word(self.bytes, 6) } else { DONT_FRAGMENT }
    }

    /// Whether a whole TCP segment follows the header.
    pub fn is_tcp(&self) -> bool {
        self.protocol == protocol::TCP && self.fragmentation() & (MORE_FRAGMENTS | OFFSET) == 0
    }

    /// The checksum of a transport message, in two parts, between this packet's addresses.
    pub fn transport_checksum(&self, head: &[u8], rest: &[u8]) -> u16 {
        let addresses = &self.bytes[if self.source.is_ipv4() { 12..20 } else { 8..40 }];
        let pseudo = [[0, self.protocol], ((head.len() + rest.len()) as u16).to_be_bytes()];
        checksum(&[addresses, pseudo.as_flattened(), head, rest])
    }

    /// Each header after the fixed one, up to the transport's or as far as this fragment has them.
    pub fn chain(&self) -> impl Iterator<Item = Link> + '_ {
        let named_at = if self.source.is_ipv4() { 9 } else { 6 };
        let first = Link { protocol: self.protocol, at: self.header_len, named_at };
        let is_start = self.fragmentation() & OFFSET == 0;
        std::iter::successors(is_start.then_some(first), |&Link { protocol, at, .. }| {
            let header = field::<8>(self.bytes, at).ok().filter(|_| self.source.is_ipv6())?;
            let len = match protocol {
                protocol::HOP_BY_HOP | protocol::ROUTING | protocol::DESTINATION_OPTIONS => {
                    (usize::from(header[1]) + 1) * 8
                }
                protocol::FRAGMENT if word(&header, 2) >> 3 == 0 => 8,
                _ => return None,
            };
            let next = Link { protocol: header[0], at: at + len, named_at: at };
            (next.at <= self.bytes.len()).then_some(next)
        })
    }
}

/// One header in a packet's chain.
#[derive(Clone, Copy, Debug)]
pub struct Link {
    pub protocol: u8,
    pub at: usize,
    /// Where the header before it gives its number.
    pub named_at: usize,
}
