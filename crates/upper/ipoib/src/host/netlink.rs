//! The requests that an interface makes of the kernel's routing, by rtnetlink(7).

use std::net::IpAddr;
use std::os::fd::OwnedFd;

use netlink_packet_core::{
    Emitable, NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_REPLACE, NLM_F_REQUEST, NLMSG_DONE,
    NLMSG_ERROR, NetlinkBuffer, NetlinkMessage, NlasIterator, Parseable, parse_u32,
};
use netlink_packet_route::address::{AddressAttribute, AddressHeaderFlags, AddressMessage};
use netlink_packet_route::link::{LinkAttribute, LinkFlags, LinkHeader, LinkMessage};
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteMessage, RouteType, RouteVia,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};
use rustix::io::{Errno, Result};
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, RecvFlags, SendFlags, SocketFlags, SocketType};
use softverbs_config::address::IpNet;

/// The kernel sends no longer a datagram to a reader whose buffer has this length.
const REPLY_LEN: usize = 32 << 10;

/// Where on the link a packet goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hop {
    Neighbour(IpAddr),
    Broadcast,
}

fn family(address: IpAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}

fn messages(mut bytes: &[u8]) -> impl Iterator<Item = NetlinkBuffer<&[u8]>> {
    std::iter::from_fn(move || {
        let message = NetlinkBuffer::new_checked(bytes).ok()?;
        bytes = bytes.get((message.length() as usize).next_multiple_of(4)..).unwrap_or_default();
        Some(message)
    })
}

/// Reads only that attribute. A link has dozens, and newer kernels change the size of some.
fn parse_mtu(payload: &[u8]) -> Option<u32> {
    let attributes = NlasIterator::new(payload.get(LinkHeader::default().buffer_len()..)?);
    parse_u32(attributes.map_while(|it| it.ok()).find(|it| it.kind() == libc::IFLA_MTU)?.value())
        .ok()
}

fn parse_address(payload: &[u8], index: u32) -> Option<IpAddr> {
    let message = AddressMessage::parse(payload).ok().filter(|it| it.header.index == index)?;
    // Where there are both, `Address` is that of the far end of a point-to-point link.
    message.attributes.iter().fold(None, |found, attribute| match *attribute {
        AddressAttribute::Local(ip) => Some(ip),
        AddressAttribute::Address(ip) => found.or(Some(ip)),
        _ => found,
    })
}

/// Returns `None` if the destination is itself on the link.
fn parse_route(payload: &[u8]) -> Option<Hop> {
    use RouteAttribute::{Gateway, Via};
    let route = RouteMessage::parse(payload).ok()?;
    if route.header.kind == RouteType::Broadcast {
        return Some(Hop::Broadcast);
    }
    let gateway = route.attributes.iter().find_map(|attribute| match *attribute {
        Gateway(RouteAddress::Inet(ip)) | Via(RouteVia::Inet(ip)) => Some(ip.into()),
        Gateway(RouteAddress::Inet6(ip)) | Via(RouteVia::Inet6(ip)) => Some(ip.into()),
        _ => None,
    });
    gateway.map(Hop::Neighbour)
}

/// For [`crate::fuzz`].
pub fn exercise(bytes: &[u8]) {
    for payload in messages(bytes).map(|message| message.payload()).chain([bytes]) {
        let _ = (parse_mtu(payload), parse_address(payload, 1), parse_route(payload));
    }
}

fn open() -> Result<OwnedFd> {
    net::socket_with(net::AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)
}

/// Makes requests about one interface, in the network namespace in which it was opened.
pub struct Netlink {
    socket: OwnedFd,
    index: u32,
    sequence: u32,
    reply: Box<[u8]>,
}

impl Netlink {
    pub fn new(name: &str) -> Result<Self> {
        let socket = open()?;
        let index = net::netdevice::name_to_index(&socket, name)?;
        Ok(Self { socket, index, sequence: 0, reply: vec![0; REPLY_LEN].into() })
    }

    /// Returns what `parse` makes of each reply. The kernel replies within `send`, so nothing waits.
    fn request<T>(
        &mut self,
        message: RouteNetlinkMessage,
        flags: u16,
        parse: impl Fn(&[u8]) -> Option<T>,
    ) -> Result<Vec<T>> {
        self.sequence = self.sequence.wrapping_add(1);
        let mut message = NetlinkMessage::from(message);
        message.header.flags = flags | NLM_F_REQUEST | NLM_F_ACK;
        message.header.sequence_number = self.sequence;
        message.finalize();
        let (mut bytes, mut parsed) = (vec![0; message.buffer_len()], Vec::new());
        message.serialize(&mut bytes);
        net::send(&self.socket, &bytes, SendFlags::empty())?;
        loop {
            let (len, _) = net::recv(&self.socket, &mut *self.reply, RecvFlags::DONTWAIT)?;
            let replies = messages(&self.reply[..len]);
            for reply in replies.filter(|reply| reply.sequence_number() == self.sequence) {
                if let NLMSG_ERROR | NLMSG_DONE = reply.message_type() {
                    return match reply.payload().first_chunk().copied().map(i32::from_ne_bytes) {
                        Some(error @ -4095..0) => Err(Errno::from_raw_os_error(-error)),
                        _ => Ok(parsed),
                    };
                }
                parsed.extend(parse(reply.payload()));
            }
        }
    }

    pub fn bring_up(&mut self, mtu: u32) -> Result<()> {
        let mut link = LinkMessage::default();
        link.header.index = self.index;
        (link.header.flags, link.header.change_mask) = (LinkFlags::Up, LinkFlags::Up);
        link.attributes.push(LinkAttribute::Mtu(mtu));
        self.request(RouteNetlinkMessage::SetLink(link), 0, |_| Some(())).map(drop)
    }

    /// Fails with `ENODEV` once the interface has left the namespace.
    pub fn mtu(&mut self) -> Result<u32> {
        let mut link = LinkMessage::default();
        link.header.index = self.index;
        self.request(RouteNetlinkMessage::GetLink(link), 0, parse_mtu)?.pop().ok_or(Errno::NODEV)
    }

    pub fn add_address(&mut self, address: IpNet) -> Result<()> {
        let (mut message, ip) = (AddressMessage::default(), address.addr());
        (message.header.family, message.header.prefix_len) = (family(ip), address.prefix_len());
        (message.header.index, message.header.flags) = (self.index, AddressHeaderFlags::Nodad);
        message.attributes = vec![AddressAttribute::Local(ip), AddressAttribute::Address(ip)];
        let message = RouteNetlinkMessage::NewAddress(message);
        self.request(message, NLM_F_CREATE | NLM_F_REPLACE, |_| Some(())).map(drop)
    }

    pub fn addresses(&mut self) -> Result<Vec<IpAddr>> {
        let (message, index) = (RouteNetlinkMessage::GetAddress(Default::default()), self.index);
        self.request(message, NLM_F_DUMP, |payload| parse_address(payload, index))
    }

    /// The next hop of a packet that leaves by the interface. `source` must be this host's.
    pub fn route(&mut self, source: Option<IpAddr>, destination: IpAddr) -> Result<Hop> {
        let (mut route, bits) = (RouteMessage::default(), IpNet::from(destination).prefix_len());
        route.header.address_family = family(destination);
        route.header.destination_prefix_length = bits;
        route.attributes =
            vec![RouteAttribute::Destination(destination.into()), RouteAttribute::Oif(self.index)];
        if let Some(source) = source {
            route.header.source_prefix_length = bits;
            route.attributes.push(RouteAttribute::Source(source.into()));
        }
        let hop = self.request(RouteNetlinkMessage::GetRoute(route), 0, parse_route)?.pop();
        Ok(hop.unwrap_or(Hop::Neighbour(destination)))
    }
}

/// A socket that becomes readable when a link, an address, a route or a rule changes.
pub fn subscribe() -> Result<OwnedFd> {
    let groups = [
        libc::RTNLGRP_LINK,
        libc::RTNLGRP_IPV4_IFADDR,
        libc::RTNLGRP_IPV4_ROUTE,
        libc::RTNLGRP_IPV4_RULE,
        libc::RTNLGRP_IPV6_IFADDR,
        libc::RTNLGRP_IPV6_ROUTE,
        libc::RTNLGRP_IPV6_RULE,
    ];
    let (socket, mask) = (open()?, groups.iter().map(|group| 1 << (group - 1)).sum());
    net::bind(&socket, &SocketAddrNetlink::new(0, mask))?;
    Ok(socket)
}

/// Discards the notifications. The caller reads all state anew, so an overflow loses nothing.
pub fn clear(subscription: &OwnedFd) {
    while let Ok(_) | Err(Errno::NOBUFS) = net::recv(subscription, &mut [0], RecvFlags::DONTWAIT) {}
}
