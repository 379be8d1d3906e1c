//! Finding the next hop towards a peer.
//!
//! An adapter needs its Ethernet address, so Linux refuses a peer to which there is no route, or
//! whose next hop does not answer ARP. We need no such address, and ask only to fail alike. Where a
//! sandbox keeps the tables from us, every peer passes.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SendFlags, SocketFlags, SocketType, sockopt};
use softverbs_os::{self as os, Fd};
use softverbs_proto::explain::Cause;
use softverbs_report::{Error, Result};
use softverbs_rtnetlink::packet::Parseable;
use softverbs_rtnetlink::route::RouteNetlinkMessage::{GetLink, GetNeighbour, GetRoute};
use softverbs_rtnetlink::route::link::{LinkFlags, LinkHeader, LinkMessage};
use softverbs_rtnetlink::route::neighbour::{
    NeighbourAttribute, NeighbourHeader, NeighbourMessage, NeighbourState,
};
use softverbs_rtnetlink::route::route::{RouteAddress, RouteAttribute, RouteMessage, RouteVia};
use softverbs_rtnetlink::{Socket, family};
use softverbs_wire::{Gid, Mtu};

use crate::topology::Topology;

/// The kernel gives up after three requests, a second apart.
const TIMEOUT: Duration = Duration::from_secs(3);
const DISCARD_PORT: u16 = 9;
/// The UDP header, the BTH and the ICRC, which every packet has besides its IP header.
const LEAST_HEADERS: u32 = 8 + 12 + 4;
const RETH_LEN: u32 = 16;

/// A next hop that has been asked for its address, and has yet to answer.
pub struct Neighbour {
    ip: IpAddr,
    ifindex: u32,
    source: SocketAddr,
    destination: SocketAddr,
}

impl Neighbour {
    /// `None` if no route or neighbour of the kernel's concerns the two addresses.
    fn between(topology: &Topology, source: Gid, destination: Gid) -> Option<Self> {
        let (from, to) = (source.ip(), destination.ip());
        let is_elsewhere = !to.is_multicast() && !topology.is_local(destination);
        // A QP may be connected while its port is down, and then fails as it would afterwards.
        let applies =
            is_elsewhere && from.is_ipv4() == to.is_ipv4() && topology.has_carrier(source);
        let entry = topology.entry(source).filter(|_| applies)?;
        let address = |ip, port| match ip {
            IpAddr::V6(ip) if ip.is_unicast_link_local() => {
                SocketAddrV6::new(ip, port, 0, entry.ifindex).into()
            }
            _ => SocketAddr::new(ip, port),
        };
        let (source, destination) = (address(from, 0), address(to, DISCARD_PORT));
        Some(Self { ip: to, ifindex: entry.ifindex, source, destination })
    }

    /// What this host knows to keep packets from `destination`. Where they have a payload, `cut` is
    /// its length in one packet, and the path MTU. Nothing is sent.
    pub fn obstacle(
        topology: &Topology,
        (source, address): (Gid, Gid),
        cut: Option<(u32, Mtu)>,
    ) -> Option<Cause> {
        let mut neighbour = Self::between(topology, source, address)?;
        let Ok(socket) = neighbour.connect()? else { return Some(Cause::NoRoute { address }) };
        let (link, ip_header) = match neighbour.source {
            SocketAddr::V4(_) => (sockopt::ip_mtu(&socket), 20),
            SocketAddr::V6(_) => (sockopt::ipv6_mtu(&socket), 40),
        };
        if let Some((link, (payload, path))) = link.ok().zip(cut)
            && payload + ip_header + LEAST_HEADERS + RETH_LEN > link
        {
            return Some(Cause::MtuAboveLink { path, link });
        }
        neighbour.follow_route()?;
        matches!(neighbour.state()?, NeighbourState::Failed | NeighbourState::Incomplete)
            .then_some(Cause::NoNeighbour { address })
    }

    /// Asks the next hop from `source` towards `destination`. Returns `None` if there is nothing to
    /// wait for, and fails if there is no route.
    pub fn solicit(topology: &Topology, source: Gid, destination: Gid) -> Result<Option<Self>> {
        let Some(mut neighbour) = Self::between(topology, source, destination) else {
            return Ok(None);
        };
        if neighbour.follow_route().is_none() {
            return match neighbour.connect() {
                Some(Err(errno)) => {
                    Err(Error::Unreachable { peer: destination.ip(), errno: errno.raw_os_error() })
                }
                _ => Ok(None),
            };
        }
        match neighbour.state() {
            None if neighbour.link_has_addresses() => neighbour.prompt(),
            Some(NeighbourState::None | NeighbourState::Failed | NeighbourState::Incomplete) => {}
            _ => return Ok(None),
        }
        Ok(Some(neighbour).filter(Self::is_silent))
    }

    /// Like [`Self::solicit`], and waits for the answer.
    pub fn resolve(topology: &Topology, source: Gid, destination: Gid) -> Result<()> {
        let Some(neighbour) = Self::solicit(topology, source, destination)? else { return Ok(()) };
        let start = os::now();
        while neighbour.is_silent() {
            let waited = os::now() - start;
            if waited >= TIMEOUT {
                return Err(Error::Unreachable { peer: destination.ip(), errno: libc::ETIMEDOUT });
            }
            os::sleep(Self::pause_after(waited));
        }
        Ok(())
    }

    /// How long to wait for the next look, after having `waited` so long.
    pub fn pause_after(waited: Duration) -> Duration {
        (waited / 4).clamp(Duration::from_micros(200), Duration::from_millis(50))
    }

    /// If the kernel has stopped asking, this has it begin again.
    pub fn is_silent(&self) -> bool {
        match self.state() {
            Some(NeighbourState::None | NeighbourState::Failed) => self.prompt(),
            state => return state == Some(NeighbourState::Incomplete),
        }
        self.state() == Some(NeighbourState::Incomplete)
    }

    /// Takes the interface from the routing table, and the gateway if there is one.
    fn follow_route(&mut self) -> Option<()> {
        use RouteAttribute::{Destination, Gateway, Oif, Source, Via};
        let (mut route, bits) = (RouteMessage::default(), if self.ip.is_ipv4() { 32 } else { 128 });
        route.header.address_family = family(self.ip);
        (route.header.destination_prefix_length, route.header.source_prefix_length) = (bits, bits);
        route.attributes = vec![Destination(self.ip.into()), Source(self.source.ip().into())];
        if matches!(self.destination, SocketAddr::V6(to) if to.scope_id() != 0) {
            route.attributes.push(Oif(self.ifindex));
        }
        for attribute in ask(GetRoute(route), |reply| RouteMessage::parse(reply).ok())?.attributes {
            match attribute {
                Gateway(RouteAddress::Inet(ip)) | Via(RouteVia::Inet(ip)) => self.ip = ip.into(),
                Gateway(RouteAddress::Inet6(ip)) | Via(RouteVia::Inet6(ip)) => self.ip = ip.into(),
                Oif(ifindex) => self.ifindex = ifindex,
                _ => {}
            }
        }
        Some(())
    }

    fn state(&self) -> Option<NeighbourState> {
        let mut request = NeighbourMessage::default();
        (request.header.family, request.header.ifindex) = (family(self.ip), self.ifindex);
        request.attributes.push(NeighbourAttribute::Destination(self.ip.into()));
        ask(GetNeighbour(request), |reply| Some(NeighbourHeader::parse(reply).ok()?.state))
    }

    /// A tunnel has none.
    fn link_has_addresses(&self) -> bool {
        let mut request = LinkMessage::default();
        request.header.index = self.ifindex;
        let flags = ask(GetLink(request), |reply| Some(LinkHeader::parse(reply).ok()?.flags));
        flags.is_some_and(|flags| !flags.intersects(LinkFlags::Noarp | LinkFlags::Pointopoint))
    }

    /// `None` if there is no socket to try with.
    fn connect(&self) -> Option<Result<Fd, Errno>> {
        let family = if self.source.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let open = || net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None);
        let socket = Fd::open(open).ok()?;
        net::bind(&socket, &self.source).ok()?;
        Some(net::connect(&socket, &self.destination).map(|()| socket))
    }

    /// Without privilege, only a packet makes the kernel ask. This one is empty and goes no further.
    fn prompt(&self) {
        if let Some(Ok(socket)) = self.connect() {
            let _ = match self.source {
                SocketAddr::V4(_) => sockopt::set_ip_ttl(&socket, 1),
                SocketAddr::V6(_) => sockopt::set_ipv6_unicast_hops(&socket, Some(1)),
            };
            let _ = net::send(&socket, &[], SendFlags::DONTWAIT);
        }
    }
}

fn ask<T>(
    request: softverbs_rtnetlink::route::RouteNetlinkMessage,
    parse: impl Fn(&[u8]) -> Option<T>,
) -> Option<T> {
    Socket::open().and_then(|mut socket| socket.request(request, 0, parse)).ok()?.pop()
}
