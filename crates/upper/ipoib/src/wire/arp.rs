//! ARP with InfiniBand's addresses (RFC 4391, section 9.2).

use std::net::{IpAddr, Ipv4Addr};

use etherparse::{ArpHardwareId, ArpOperation, ArpPacket, ArpPacketSlice, EtherType};

use super::ip::{self, Malformed};
use super::link::{LinkAddress, Resolution, encapsulation};

pub fn parse(bytes: &[u8]) -> Result<Resolution, Malformed> {
    let arp = ArpPacketSlice::from_slice(bytes)?;
    if arp.hw_addr_type() != ArpHardwareId::INFINIBAND || arp.proto_addr_type() != EtherType::IPV4 {
        return Err(Malformed);
    }
    let link = Some(LinkAddress::parse(arp.sender_hw_addr())?);
    let sender = IpAddr::from(<[u8; 4]>::try_from(arp.sender_protocol_addr())?);
    let target = IpAddr::from(<[u8; 4]>::try_from(arp.target_protocol_addr())?);
    match arp.operation() {
        ArpOperation::REQUEST if ip::is_unicast(sender) || sender.is_unspecified() => {
            Ok(Resolution::Request { target, sender, link })
        }
        ArpOperation::REPLY if ip::is_unicast(sender) => {
            Ok(Resolution::Reply { owner: sender, link, to: Some(target), overrides: true })
        }
        _ => Err(Malformed),
    }
}

/// Builds a reply if the target's link address is known, and otherwise a request.
pub fn frame(
    (sender_link, sender): (LinkAddress, Ipv4Addr),
    (target_link, target): (Option<LinkAddress>, Ipv4Addr),
) -> Vec<u8> {
    let arp = ArpPacket::new(
        ArpHardwareId::INFINIBAND,
        EtherType::IPV4,
        if target_link.is_some() { ArpOperation::REPLY } else { ArpOperation::REQUEST },
        &sender_link.to_bytes(),
        &sender.octets(),
        &target_link.map_or([0; _], LinkAddress::to_bytes),
        &target.octets(),
    );
    [&encapsulation(EtherType::ARP)[..], &arp.expect("the lengths match").to_bytes()].concat()
}
