//! The errors by which the link tells this host that a packet cannot go.

use std::net::IpAddr;

use super::ip::{self, IPV4_HEADER_LEN, IPV6_HEADER_LEN, Packet, protocol};

const HEADER_LEN: usize = 8;
/// The longest error of IPv4 (RFC 1812, section 4.3.2.3).
const IPV4_MAX_LEN: usize = 576;
const IPV4_ERRORS: [u8; 5] = [3, 4, 5, 11, 12];
const FIRST_IPV6_INFORMATIONAL: u8 = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Problem {
    /// Nobody answers for the next hop.
    Unresolved,
    /// There is no room for a connection. It is reported as a prohibition, because Linux hides a
    /// plain "host unreachable" from UDP sockets.
    Refused,
    TooBig {
        mtu: u16,
    },
}

impl Problem {
    fn header(self, is_ipv4: bool) -> [u8; HEADER_LEN] {
        let (kind, code, mtu) = match (self, is_ipv4) {
            (Self::Unresolved, true) => (3, 1, 0),
            (Self::Refused, true) => (3, 10, 0),
            (Self::TooBig { mtu }, true) => (3, 4, mtu),
            (Self::Unresolved, false) => (1, 3, 0),
            (Self::Refused, false) => (1, 1, 0),
            (Self::TooBig { mtu }, false) => (2, 0, mtu),
        };
        let [high, low] = mtu.to_be_bytes();
        [kind, code, 0, 0, 0, 0, high, low]
    }
}

/// Errors, later fragments and packets that are not between two hosts draw no error (RFC 1122,
/// section 3.2.2; RFC 4443, section 2.4).
fn deserves_report(packet: &Packet<'_>) -> bool {
    let Some(last) = packet.chain().last() else { return false };
    let is_exempt = match (last.protocol, packet.bytes.get(last.at), packet.source.is_ipv4()) {
        (protocol::ICMP, Some(kind), true) => IPV4_ERRORS.contains(kind),
        (protocol::ICMPV6, Some(&kind), false) => kind < FIRST_IPV6_INFORMATIONAL,
        (protocol::FRAGMENT, _, false) => true,
        _ => false,
    };
    !is_exempt && ip::is_unicast(packet.source) && ip::is_unicast(packet.destination)
}

/// The error comes from the packet's destination: a host drops what claims to be from itself.
pub fn report(packet: &Packet<'_>, problem: Problem) -> Option<Vec<u8>> {
    let message = |room: usize| {
        let quoted = &packet.bytes[..packet.bytes.len().min(room - HEADER_LEN)];
        [&problem.header(packet.source.is_ipv4()), quoted].concat()
    };
    match (packet.destination, packet.source) {
        _ if !deserves_report(packet) => None,
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            let mut message = message(IPV4_MAX_LEN - IPV4_HEADER_LEN);
            let sum = ip::checksum(&[&message]);
            ip::set_word(&mut message, 2, sum);
            let start = [0x45, 0, 0, 0, 0, 0, 0, 0, 64, protocol::ICMP, 0, 0];
            let mut header = [&start[..], &from.octets(), &to.octets()].concat();
            ip::seal(&mut header, IPV4_HEADER_LEN + message.len());
            Some([header, message].concat())
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            Some(ip::icmpv6(from, to, &message(ip::IPV6_MIN_MTU - IPV6_HEADER_LEN)))
        }
        _ => None,
    }
}
