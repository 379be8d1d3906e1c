//! The errors by which the link tells this host that a packet cannot go.

use std::net::IpAddr;

use etherparse::icmpv4::{self, DestUnreachableHeader};
use etherparse::icmpv6::DestUnreachableCode;
use etherparse::{Icmpv4Header, Icmpv4Type, Icmpv6Type, IpNumber, Ipv4Header};

use super::ip::{self, Packet};

/// What an ICMPv4 error has room to quote within 576 bytes (RFC 1812, section 4.3.2.3).
const IPV4_MAX_QUOTE: usize = 576 - Ipv4Header::MIN_LEN - Icmpv4Header::MIN_LEN;
const IPV4_ERRORS: [u8; 5] = [
    icmpv4::TYPE_DEST_UNREACH,
    icmpv4::TYPE_SOURCE_QUENCH,
    icmpv4::TYPE_REDIRECT,
    icmpv4::TYPE_TIME_EXCEEDED,
    icmpv4::TYPE_PARAMETER_PROBLEM,
];
const FIRST_IPV6_INFORMATIONAL: u8 = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IcmpError {
    /// Nobody answers for the next hop.
    Unresolved,
    /// There is no room for a connection. It is reported as a prohibition, because Linux hides a
    /// plain "host unreachable" from UDP sockets.
    Refused,
    /// The packet is longer than its path allows.
    TooBig { mtu: u16 },
}

impl IcmpError {
    fn for_ipv4(self) -> Icmpv4Type {
        Icmpv4Type::DestinationUnreachable(match self {
            Self::Unresolved => DestUnreachableHeader::Host,
            Self::Refused => DestUnreachableHeader::HostProhibited,
            Self::TooBig { mtu } => {
                DestUnreachableHeader::FragmentationNeeded { next_hop_mtu: mtu }
            }
        })
    }

    fn for_ipv6(self) -> Icmpv6Type {
        match self {
            Self::Unresolved => Icmpv6Type::DestinationUnreachable(DestUnreachableCode::Address),
            Self::Refused => Icmpv6Type::DestinationUnreachable(DestUnreachableCode::Prohibited),
            Self::TooBig { mtu } => Icmpv6Type::PacketTooBig { mtu: mtu.into() },
        }
    }
}

/// Errors, later fragments and packets that are not between two hosts draw no error (RFC 1122,
/// section 3.2.2; RFC 4443, section 2.4).
fn deserves_report(packet: &Packet<'_>) -> bool {
    let Some(last) = packet.chain().last() else { return false };
    let is_exempt = match (last.protocol, packet.bytes.get(last.at), packet.source.is_ipv4()) {
        (IpNumber::ICMP, Some(kind), true) => IPV4_ERRORS.contains(kind),
        (IpNumber::IPV6_ICMP, Some(&kind), false) => kind < FIRST_IPV6_INFORMATIONAL,
        (IpNumber::IPV6_FRAGMENTATION_HEADER, _, false) => true,
        _ => false,
    };
    !is_exempt && ip::is_unicast(packet.source) && ip::is_unicast(packet.destination)
}

/// The error comes from the packet's destination: a host drops what claims to be from itself.
pub fn report(packet: &Packet<'_>, problem: IcmpError) -> Option<Vec<u8>> {
    match (packet.destination, packet.source) {
        _ if !deserves_report(packet) => None,
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            let quote = &packet.bytes[..packet.bytes.len().min(IPV4_MAX_QUOTE)];
            let icmp = Icmpv4Header::with_checksum(problem.for_ipv4(), quote).to_bytes();
            let mut header =
                Ipv4Header::new(0, 64, IpNumber::ICMP, from.octets(), to.octets()).ok()?;
            header.dont_fragment = false;
            let header = ip::finish_ipv4(&mut header, icmp.len() + quote.len());
            Some([header.as_ref(), &icmp, quote].concat())
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            Some(ip::icmpv6(from, to, problem.for_ipv6(), packet.bytes))
        }
        _ => None,
    }
}
