//! The requests that an interface makes of the kernel's routing, by rtnetlink(7).

use std::net::IpAddr;
use std::os::fd::OwnedFd;

use rustix::io::{Errno, Result};
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, RecvFlags};
use softverbs_config::address::IpNet;
use softverbs_rtnetlink::packet::{Emitable, NLM_F_DUMP, NlasIterator, Parseable, parse_u32};
use softverbs_rtnetlink::route::RouteNetlinkMessage;
use softverbs_rtnetlink::route::address::{AddressAttribute, AddressMessage};
use softverbs_rtnetlink::route::link::{LinkAttribute, LinkFlags, LinkHeader, LinkMessage};
use softverbs_rtnetlink::route::route::{
    RouteAddress, RouteAttribute, RouteMessage, RouteType, RouteVia,
};
use softverbs_rtnetlink::{Socket, family, messages, open};

/// Where on the link a packet goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hop {
    Neighbour(IpAddr),
    Broadcast,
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

/// Makes requests about one interface, in the network namespace in which it was opened.
pub struct Netlink {
    socket: Socket,
    index: u32,
}

impl Netlink {
    pub fn new(name: &str) -> Result<Self> {
        let socket = Socket::open()?;
        Ok(Self { index: socket.index_of(name)?, socket })
    }

    pub fn bring_up(&mut self, mtu: u32) -> Result<()> {
        let mut link = LinkMessage::default();
        link.header.index = self.index;
        (link.header.flags, link.header.change_mask) = (LinkFlags::Up, LinkFlags::Up);
        link.attributes.push(LinkAttribute::Mtu(mtu));
        self.socket.change(RouteNetlinkMessage::SetLink(link), 0)
    }

    /// Fails with `ENODEV` once the interface has left the namespace.
    pub fn mtu(&mut self) -> Result<u32> {
        let mut link = LinkMessage::default();
        link.header.index = self.index;
        self.socket
            .request(RouteNetlinkMessage::GetLink(link), 0, parse_mtu)?
            .pop()
            .ok_or(Errno::NODEV)
    }

    pub fn add_address(&mut self, address: IpNet) -> Result<()> {
        self.socket.add_address(self.index, address.addr(), address.prefix_len())
    }

    pub fn addresses(&mut self) -> Result<Vec<IpAddr>> {
        let (message, index) = (RouteNetlinkMessage::GetAddress(Default::default()), self.index);
        self.socket.request(message, NLM_F_DUMP, |payload| parse_address(payload, index))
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
        let hop = self.socket.request(RouteNetlinkMessage::GetRoute(route), 0, parse_route)?.pop();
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
