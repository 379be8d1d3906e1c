//! What travels on the link, with no I/O.

mod arp;
pub mod coalesce;
pub mod icmp;
pub mod ip;
pub mod link;
mod nd;
pub mod offload;
pub mod split;
#[cfg(test)]
mod tests;

use std::net::IpAddr;

use etherparse::EtherType;
use zerocopy::FromBytes;

use self::ip::{Malformed, Packet};
use self::link::{HEADER_LEN, LinkAddress, PrivateData, Resolution, ether_type};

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
                if ether_type(packet.source) != kind {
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
    if let Ok((offload, rest)) = offload::Offload::read_from_prefix(bytes)
        && let Ok(packet) = offload.complete(&mut rest.to_vec())
    {
        exercise_packet(&packet);
    }
    if let Ok(Frame::Ip(packet)) = Frame::parse(bytes) {
        exercise_packet(&packet);
    }
}

fn exercise_packet(packet: &Packet<'_>) {
    if let Some(error) = icmp::report(packet, icmp::IcmpError::Refused) {
        assert!(Packet::parse(&error).is_ok());
    }
    for mtu in [ip::IPV4_MIN_MTU, 252] {
        let mut coalescer = coalesce::Coalescer::default();
        let check = |_, joined: &[u8], _| assert!(Packet::parse(joined).is_ok());
        let _ = split::split(packet, mtu, 1, |parts| {
            let piece = parts.concat();
            assert!(piece.len() <= mtu);
            coalescer.push(&Packet::parse(&piece).expect("a piece is well-formed"), check);
        });
        coalescer.flush(check);
    }
}
