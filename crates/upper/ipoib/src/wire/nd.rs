//! Neighbour solicitations and advertisements (RFC 4861), with the option of RFC 4391, section 9.3.

use std::net::{IpAddr, Ipv6Addr};

use super::ip::{self, Packet, field, protocol};
use super::{EtherType, LinkAddress, Malformed, Resolution};

const SOLICITATION: u8 = 135;
const ADVERTISEMENT: u8 = 136;
const SOLICITED: u8 = 0x40;
const OVERRIDE: u8 = 0x20;
/// Both messages have this much before their options.
const FIXED_LEN: usize = 24;

const SOURCE_OPTION: u8 = 1;
const TARGET_OPTION: u8 = 2;
/// The type, the length in units of 8 bytes, two bytes of padding, and the address.
const OPTION_LEN: usize = 4 + LinkAddress::LEN;

const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
const SOLICITED_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00, 0);

fn link_option(mut options: &[u8], wanted: u8) -> Result<Option<LinkAddress>, Malformed> {
    let mut found = None;
    while !options.is_empty() {
        let [kind, units] = field(options, 0)?;
        let option;
        (option, options) = options.split_at_checked(usize::from(units) * 8).ok_or(Malformed)?;
        if option.is_empty() || (kind == wanted && option.len() != OPTION_LEN) {
            return Err(Malformed);
        } else if kind == wanted {
            found = Some(LinkAddress::parse(field(option, 4)?)?);
        }
    }
    Ok(found)
}

/// `None` for any other packet. The checks are those of RFC 4861, section 7.1.
pub fn parse(packet: &Packet<'_>) -> Result<Option<Resolution>, Malformed> {
    let (message, sender) = (packet.payload(), packet.source);
    let is_icmp = sender.is_ipv6() && packet.protocol == protocol::ICMPV6;
    if !is_icmp || !matches!(message.first(), Some(&(SOLICITATION | ADVERTISEMENT))) {
        return Ok(None);
    }
    let [kind, code, _, _, flags, _, _, _, target @ ..] = field::<FIXED_LEN>(message, 0)?;
    let (target, hop_limit) = (IpAddr::from(target), packet.bytes[7]);
    let is_intact = code == 0 && packet.transport_checksum(&[], message) == 0;
    if !is_intact || hop_limit != u8::MAX || !ip::is_unicast(target) || sender.is_multicast() {
        return Err(Malformed);
    }
    let (options, is_to_group) = (&message[FIXED_LEN..], packet.destination.is_multicast());
    let (is_consistent, resolution) = if kind == SOLICITATION {
        let link = link_option(options, SOURCE_OPTION)?;
        let is_consistent = !sender.is_unspecified() || (link.is_none() && is_to_group);
        (is_consistent, Resolution::Request { target, sender, link })
    } else {
        let link = link_option(options, TARGET_OPTION)?;
        let to = (flags & SOLICITED != 0).then_some(packet.destination);
        let overrides = flags & OVERRIDE != 0;
        (to.is_none() || !is_to_group, Resolution::Reply { owner: target, link, to, overrides })
    };
    is_consistent.then_some(Some(resolution)).ok_or(Malformed)
}

fn frame(
    (source, destination): (Ipv6Addr, Ipv6Addr),
    (kind, flags, target): (u8, u8, Ipv6Addr),
    option: Option<(u8, LinkAddress)>,
) -> Vec<u8> {
    let mut message = [&[kind, 0, 0, 0, flags, 0, 0, 0][..], &target.octets()].concat();
    if let Some((kind, link)) = option {
        message.extend([kind, (OPTION_LEN / 8) as u8, 0, 0]);
        message.extend(link.to_bytes());
    }
    [&EtherType::IPV6.header()[..], &ip::icmpv6(source, destination, &message)].concat()
}

pub fn solicit(
    (link, sender): (LinkAddress, Ipv6Addr),
    target: Ipv6Addr,
    is_unicast: bool,
) -> Vec<u8> {
    let group = Ipv6Addr::from_bits(SOLICITED_NODES.to_bits() | target.to_bits() & 0xff_ffff);
    let has_address = !sender.is_unspecified();
    let destination = if is_unicast && has_address { target } else { group };
    let option = has_address.then_some((SOURCE_OPTION, link));
    frame((sender, destination), (SOLICITATION, 0, target), option)
}

pub fn advertise((link, owner): (LinkAddress, Ipv6Addr), to: Option<Ipv6Addr>) -> Vec<u8> {
    let flags = if to.is_some() { SOLICITED | OVERRIDE } else { OVERRIDE };
    let ends = (owner, to.unwrap_or(ALL_NODES));
    frame(ends, (ADVERTISEMENT, flags, owner), Some((TARGET_OPTION, link)))
}
