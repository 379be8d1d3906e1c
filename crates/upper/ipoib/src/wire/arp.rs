//! ARP with InfiniBand's addresses (RFC 4391, section 9.2).

use std::net::{IpAddr, Ipv4Addr};

use zerocopy::network_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{EtherType, LinkAddress, Malformed, Resolution, ip};

/// Hardware type 32 and IPv4, and the lengths of their addresses.
const FORMAT: [u8; 6] = [0, 32, 0x08, 0x00, LinkAddress::LEN as u8, 4];
const REQUEST: u16 = 1;
const REPLY: u16 = 2;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Arp {
    format: [u8; 6],
    operation: U16,
    sender_link: [u8; LinkAddress::LEN],
    sender: [u8; 4],
    target_link: [u8; LinkAddress::LEN],
    target: [u8; 4],
}

pub fn parse(bytes: &[u8]) -> Result<Resolution, Malformed> {
    let (arp, _) = Arp::read_from_prefix(bytes).map_err(|_| Malformed)?;
    let (sender, target) = (IpAddr::from(arp.sender), IpAddr::from(arp.target));
    let link = Some(LinkAddress::parse(arp.sender_link)?);
    match (arp.format, arp.operation.get()) {
        (FORMAT, REQUEST) if ip::is_unicast(sender) || sender.is_unspecified() => {
            Ok(Resolution::Request { target, sender, link })
        }
        (FORMAT, REPLY) if ip::is_unicast(sender) => {
            Ok(Resolution::Reply { owner: sender, link, to: Some(target), overrides: true })
        }
        _ => Err(Malformed),
    }
}

/// A reply if the target's link address is known, and otherwise a request.
pub fn frame(
    (sender_link, sender): (LinkAddress, Ipv4Addr),
    (target_link, target): (Option<LinkAddress>, Ipv4Addr),
) -> Vec<u8> {
    let arp = Arp {
        format: FORMAT,
        operation: if target_link.is_some() { REPLY } else { REQUEST }.into(),
        sender_link: sender_link.to_bytes(),
        sender: sender.octets(),
        target_link: target_link.map_or([0; _], LinkAddress::to_bytes),
        target: target.octets(),
    };
    [&EtherType::ARP.header(), arp.as_bytes()].concat()
}
