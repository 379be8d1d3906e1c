//! As much of IPv4 and IPv6 as a link needs to know.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use etherparse::{
    Icmpv6Header, Icmpv6Type, IpNumber, Ipv4Header, Ipv4HeaderSlice, Ipv6FragmentHeader,
    Ipv6Header, Ipv6HeaderSlice, Ipv6RawExtHeaderSlice,
};

pub const IPV4_MIN_MTU: usize = 68;
pub const IPV6_MIN_MTU: usize = 1280;
pub const TCP_CHECKSUM_AT: usize = 16;

/// The byte of a TCP header that has its flags.
pub mod tcp_flags {
    pub const AT: usize = 13;
    pub const FIN: u8 = 1;
    pub const PSH: u8 = 1 << 3;
    pub const ACK: u8 = 1 << 4;
    pub const CWR: u8 = 1 << 7;
}

/// Bytes that break the rules of their format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Malformed;

/// Only a counter records a malformed frame, so the parser's reason is dropped.
impl<E: std::error::Error> From<E> for Malformed {
    fn from(_: E) -> Self {
        Self
    }
}

pub fn is_unicast(address: IpAddr) -> bool {
    !address.is_unspecified() && !address.is_multicast() && address != Ipv4Addr::BROADCAST
}

/// The Internet checksum (RFC 1071) of `parts` together. Only the last may have an odd length.
/// It is 0 over data that holds its own checksum.
#[inline]
pub fn checksum(parts: &[&[u8]]) -> u16 {
    let sum: u64 = parts.iter().map(|part| sum_of_halves(part)).sum();
    let folded = (0..4).fold(sum, |sum, _| (sum & 0xffff) + (sum >> 16));
    !(folded as u16).swap_bytes()
}

/// The sum of its little-endian 32-bit words, in a form that the compiler vectorises.
#[inline]
fn sum_of_halves(bytes: &[u8]) -> u64 {
    let (words, rest) = bytes.as_chunks();
    let last = rest.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte));
    let add = |(all, high): (u64, u64), word: u64| (all.wrapping_add(word), high + (word >> 32));
    let (all, high) =
        words.iter().map(|word| u64::from_le_bytes(*word)).fold(add((0, 0), last), add);
    all.wrapping_sub(high << 32) + high
}

/// The checksum of a transport message in two parts, given its [pseudo-header](Packet::pseudo_header).
pub fn transport_checksum(pseudo_header: u16, head: &[u8], rest: &[u8]) -> u16 {
    let pseudo = [pseudo_header, (head.len() + rest.len()) as u16].map(u16::to_be_bytes);
    checksum(&[pseudo.as_flattened(), head, rest])
}

pub fn word(bytes: &[u8], at: usize) -> u16 {
    u16::from_be_bytes([bytes[at], bytes[at + 1]])
}

pub fn set_word(bytes: &mut [u8], at: usize, value: u16) {
    bytes[at..at + 2].copy_from_slice(&value.to_be_bytes());
}

/// Gives the first header the length of its packet, and on IPv4 its checksum.
pub fn set_length(header: &mut [u8], packet_len: usize) {
    if header[0] >> 4 == 6 {
        return set_word(header, 4, (packet_len - Ipv6Header::LEN) as u16);
    }
    set_word(header, 2, packet_len as u16);
    set_word(header, 10, 0);
    set_word(header, 10, checksum(&[header]));
}

/// Sets the length and the checksum of an IPv4 header, and returns its bytes.
pub fn finish_ipv4(header: &mut Ipv4Header, payload_len: usize) -> impl AsRef<[u8]> + use<> {
    header.total_len = (header.header_len() + payload_len) as u16;
    header.header_checksum = header.calc_header_checksum();
    header.to_bytes()
}

/// Builds an ICMPv6 packet that fits IPv6's minimum MTU.
pub fn icmpv6(source: Ipv6Addr, destination: Ipv6Addr, kind: Icmpv6Type, body: &[u8]) -> Vec<u8> {
    let (source, destination) = (source.octets(), destination.octets());
    let body = &body[..body.len().min(IPV6_MIN_MTU - Ipv6Header::LEN - kind.header_len())];
    let icmp = Icmpv6Header::with_checksum(kind, source, destination, body);
    let icmp = icmp.expect("the body is short").to_bytes();
    let header = Ipv6Header {
        payload_length: (icmp.len() + body.len()) as u16,
        next_header: IpNumber::IPV6_ICMP,
        // Neighbour discovery demands this hop limit.
        hop_limit: u8::MAX,
        source,
        destination,
        ..Ipv6Header::default()
    };
    [&header.to_bytes(), &icmp[..], body].concat()
}

/// The first header: with IPv4's options, but without IPv6's extension headers.
#[derive(Debug)]
pub enum IpHeader<'a> {
    V4(Ipv4HeaderSlice<'a>),
    V6(Ipv6HeaderSlice<'a>),
}

/// How one long TCP packet stands for several, which repeat all that lies before `data_at`.
#[derive(Clone, Copy, Debug)]
pub struct Segments {
    pub tcp_at: usize,
    pub data_at: usize,
    /// That of each but the last.
    pub data_len: usize,
}

/// A packet whose first header and length have been checked.
#[derive(Debug)]
pub struct Packet<'a> {
    /// All of it, without whatever followed it in the frame.
    pub bytes: &'a [u8],
    pub header: IpHeader<'a>,
    pub source: IpAddr,
    pub destination: IpAddr,
    /// What follows the first header.
    pub protocol: IpNumber,
    /// Present if the host has left the cutting to us. The packet then lacks its TCP checksum.
    pub segments: Option<Segments>,
}

impl<'a> Packet<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Malformed> {
        if let Ok(header) = Ipv4HeaderSlice::from_slice(bytes) {
            if header.payload_len().is_err() || checksum(&[header.slice()]) != 0 {
                return Err(Malformed);
            }
            return Ok(Self {
                bytes: bytes.get(..header.total_len().into()).ok_or(Malformed)?,
                source: header.source().into(),
                destination: header.destination().into(),
                protocol: header.protocol(),
                header: IpHeader::V4(header),
                segments: None,
            });
        }
        let header = Ipv6HeaderSlice::from_slice(bytes)?;
        let len = Ipv6Header::LEN + usize::from(header.payload_length());
        Ok(Self {
            bytes: bytes.get(..len).ok_or(Malformed)?,
            source: header.source().into(),
            destination: header.destination().into(),
            protocol: header.next_header(),
            header: IpHeader::V6(header),
            segments: None,
        })
    }

    pub fn header_len(&self) -> usize {
        if let IpHeader::V4(header) = &self.header { header.slice().len() } else { Ipv6Header::LEN }
    }

    pub fn payload(&self) -> &'a [u8] {
        &self.bytes[self.header_len()..]
    }

    /// Whether a router may fragment it. None may fragment IPv6.
    pub fn may_fragment(&self) -> bool {
        matches!(&self.header, IpHeader::V4(header) if !header.dont_fragment())
    }

    /// Whether a whole TCP segment follows the first header.
    pub fn is_tcp(&self) -> bool {
        self.protocol == IpNumber::TCP
            && !matches!(&self.header, IpHeader::V4(header) if header.is_fragmenting_payload())
    }

    /// The sum of the transport's pseudo-header, but for the length.
    pub fn pseudo_header(&self) -> u16 {
        if let Some(Segments { tcp_at, .. }) = self.segments {
            // The host's sum also allows for IPv6's routing headers.
            let (tcp, less) = (&self.bytes[tcp_at..], !((self.bytes.len() - tcp_at) as u16));
            return !checksum(&[&tcp[TCP_CHECKSUM_AT..][..2], &less.to_be_bytes()]);
        }
        let addresses = &self.bytes[if self.source.is_ipv4() { 12..20 } else { 8..40 }];
        !checksum(&[addresses, &[0, self.protocol.0]])
    }

    /// The checksum of a transport message, in two parts, between this packet's addresses.
    pub fn transport_checksum(&self, head: &[u8], rest: &[u8]) -> u16 {
        transport_checksum(self.pseudo_header(), head, rest)
    }

    /// Its length on the link: that of its longest segment, if it has yet to be cut.
    pub fn link_len(&self) -> usize {
        self.segments.map_or(self.bytes.len(), |it| it.data_at + it.data_len)
    }

    /// How many packets of that length it stands for.
    pub fn count(&self) -> u64 {
        self.segments.map_or(1, |it| (self.bytes.len() - it.data_at).div_ceil(it.data_len) as u64)
    }

    /// Each header after the first, up to the transport's or as far as this fragment has them.
    pub fn chain(&self) -> impl Iterator<Item = NextHeader> + '_ {
        let (named_at, is_start) = match &self.header {
            IpHeader::V4(header) => (9, header.fragments_offset().value() == 0),
            IpHeader::V6(_) => (6, true),
        };
        let first = NextHeader { protocol: self.protocol, at: self.header_len(), named_at };
        std::iter::successors(is_start.then_some(first), |&NextHeader { protocol, at, .. }| {
            let rest = self.source.is_ipv6().then(|| &self.bytes[at..])?;
            let (protocol, len) = match protocol {
                IpNumber::IPV6_HEADER_HOP_BY_HOP
                | IpNumber::IPV6_ROUTE_HEADER
                | IpNumber::IPV6_DESTINATION_OPTIONS => {
                    let header = Ipv6RawExtHeaderSlice::from_slice(rest).ok()?;
                    (header.next_header(), header.slice().len())
                }
                IpNumber::IPV6_FRAGMENTATION_HEADER => {
                    let (header, _) = Ipv6FragmentHeader::from_slice(rest).ok()?;
                    let is_first = header.fragment_offset.value() == 0;
                    is_first.then_some((header.next_header, Ipv6FragmentHeader::LEN))?
                }
                _ => return None,
            };
            Some(NextHeader { protocol, at: at + len, named_at: at })
        })
    }
}

/// One header in a packet's chain.
#[derive(Clone, Copy, Debug)]
pub struct NextHeader {
    pub protocol: IpNumber,
    pub at: usize,
    /// The offset of the byte, in the header before it, that holds `protocol`.
    pub named_at: usize,
}
