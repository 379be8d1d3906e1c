//! Neighbour solicitations and advertisements (RFC 4861), with the option of RFC 4391, section 9.3.

use std::net::{IpAddr, Ipv6Addr};

use etherparse::icmpv6::{
    NdpOptionType, NdpOptionsIterator, NeighborAdvertisementHeader, TYPE_NEIGHBOR_ADVERTISEMENT,
    TYPE_NEIGHBOR_SOLICITATION,
};
use etherparse::{EtherType, Icmpv6Slice, Icmpv6Type, IpNumber};

use super::ip::{self, IpHeader, Malformed, Packet};
use super::link::{LinkAddress, Resolution, encapsulation};

/// The option's type, its length in units of 8 bytes, and two bytes of padding before the address.
const OPTION_HEAD_LEN: usize = 4;

const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
const SOLICITED_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00, 0);

fn link_option(options: &[u8], wanted: NdpOptionType) -> Result<Option<LinkAddress>, Malformed> {
    let mut found = None;
    for option in NdpOptionsIterator::from_slice(options) {
        let option = option?;
        if option.option_type() == wanted {
            found = Some(LinkAddress::parse(&option.as_bytes()[OPTION_HEAD_LEN..])?);
        }
    }
    Ok(found)
}

/// Returns `None` for any other packet. The checks are those of RFC 4861, section 7.1.
pub fn parse(packet: &Packet<'_>) -> Result<Option<Resolution>, Malformed> {
    let (
        IpHeader::V6(header),
        IpNumber::IPV6_ICMP,
        [TYPE_NEIGHBOR_SOLICITATION | TYPE_NEIGHBOR_ADVERTISEMENT, ..],
    ) = (&packet.header, packet.protocol, packet.payload())
    else {
        return Ok(None);
    };
    let icmp = Icmpv6Slice::from_slice(packet.payload())?;
    let (&target, options) = icmp.payload().split_first_chunk::<16>().ok_or(Malformed)?;
    let (target, sender) = (IpAddr::from(target), packet.source);
    let is_valid = icmp.is_checksum_valid(header.source(), header.destination())
        && header.hop_limit() == u8::MAX
        && ip::is_unicast(target)
        && !sender.is_multicast();
    let is_to_group = packet.destination.is_multicast();
    let (is_consistent, resolution) = match icmp.icmp_type() {
        Icmpv6Type::NeighborSolicitation => {
            let link = link_option(options, NdpOptionType::SOURCE_LINK_LAYER_ADDRESS)?;
            let is_consistent = !sender.is_unspecified() || (link.is_none() && is_to_group);
            (is_consistent, Resolution::Request { target, sender, link })
        }
        Icmpv6Type::NeighborAdvertisement(flags) => {
            let link = link_option(options, NdpOptionType::TARGET_LINK_LAYER_ADDRESS)?;
            let (to, overrides) = (flags.solicited.then_some(packet.destination), flags.r#override);
            (to.is_none() || !is_to_group, Resolution::Reply { owner: target, link, to, overrides })
        }
        // The code is not 0.
        _ => return Err(Malformed),
    };
    (is_valid && is_consistent).then_some(Some(resolution)).ok_or(Malformed)
}

fn frame(
    (source, destination): (Ipv6Addr, Ipv6Addr),
    (kind, target): (Icmpv6Type, Ipv6Addr),
    option: Option<(NdpOptionType, LinkAddress)>,
) -> Vec<u8> {
    let mut body = target.octets().to_vec();
    if let Some((option, link)) = option {
        body.extend([option.0, ((OPTION_HEAD_LEN + LinkAddress::LEN) / 8) as u8, 0, 0]);
        body.extend(link.to_bytes());
    }
    [&encapsulation(EtherType::IPV6)[..], &ip::icmpv6(source, destination, kind, &body)].concat()
}

pub fn solicit(
    (link, sender): (LinkAddress, Ipv6Addr),
    target: Ipv6Addr,
    is_unicast: bool,
) -> Vec<u8> {
    let group = Ipv6Addr::from_bits(SOLICITED_NODES.to_bits() | target.to_bits() & 0xff_ffff);
    let has_address = !sender.is_unspecified();
    let destination = if is_unicast && has_address { target } else { group };
    let option = has_address.then_some((NdpOptionType::SOURCE_LINK_LAYER_ADDRESS, link));
    frame((sender, destination), (Icmpv6Type::NeighborSolicitation, target), option)
}

pub fn advertise((link, owner): (LinkAddress, Ipv6Addr), to: Option<Ipv6Addr>) -> Vec<u8> {
    let solicited = to.is_some();
    let flags = NeighborAdvertisementHeader { router: false, solicited, r#override: true };
    let option = Some((NdpOptionType::TARGET_LINK_LAYER_ADDRESS, link));
    let ends = (owner, to.unwrap_or(ALL_NODES));
    frame(ends, (Icmpv6Type::NeighborAdvertisement(flags), owner), option)
}
