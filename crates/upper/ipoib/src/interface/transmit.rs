//! From the host to the link.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use etherparse::{EtherType, IpNumber};
use softverbs::{Buffer, Destination};

use super::{Interface, POLL_BUDGET};
use crate::host::Hop;
use crate::memory::fill_frame;
use crate::peers::{ConnectFailure, Peer};
use crate::wire::icmp::{self, IcmpError};
use crate::wire::ip::{self, Packet};
use crate::wire::link::{HEADER_LEN, LinkAddress, UdQp, encapsulation, ether_type};
use crate::wire::offload::Offload;
use crate::wire::{self, split};
use crate::{OnReject, Result};

/// One pass of the loop reads about this much at most, so that it is still in the cache when it is sent.
const BYTE_BUDGET: usize = 240 << 10;
/// How long a full send queue that completes nothing may hold back the packets for other peers.
const CONGESTION_TIMEOUT: Duration = Duration::from_millis(10);
/// Linux heeds no report of an IPv4 path that is much narrower than this.
const LEAST_REPORTED_IPV4_MTU: usize = 576;

/// How a packet for a peer is sent at present.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TxPath {
    /// It goes over the connection that we have opened.
    Connection { mtu: usize },
    /// It goes to the peer's datagram QP.
    Datagram,
    /// It waits for a connection.
    Backlog,
    /// It is dropped, and may be answered with an ICMP error.
    Error,
}

impl Interface {
    pub(super) fn take_packets(&mut self) -> Result<()> {
        let mut bytes = 0;
        for _ in 0..POLL_BUDGET {
            let reads = bytes < BYTE_BUDGET && self.pause().is_none();
            let Some(mut frame) = self.send_buffers.take().filter(|_| reads) else { break };
            let read = self.host.tun.read(&mut frame[HEADER_LEN..]);
            let Some((offload, len)) = read.map_err(|error| self.host.failure(error))? else {
                break;
            };
            bytes += len;
            frame.set_len(HEADER_LEN + len);
            let Ok(packet) = offload.complete(&mut frame[HEADER_LEN..]) else {
                self.counters.dropped_malformed += 1;
                continue;
            };
            if let Some(ud_qp) = self.route(&packet) {
                let header = encapsulation(ether_type(packet.source));
                frame[..HEADER_LEN].copy_from_slice(&header);
                self.post(ud_qp, frame);
            }
        }
        Ok(())
    }

    /// Posts what has been readied. Frames that are posted together leave together.
    pub(super) fn flush(&mut self) {
        self.counters.dropped_unsent += self.peers.flush();
        self.datagrams.flush(self.now);
    }

    /// Sends, queues or drops a packet. If its peer's connection can take it now, returns the peer
    /// instead: the caller posts it, and may have it in a send buffer already.
    fn route(&mut self, packet: &Packet<'_>) -> Option<UdQp> {
        match self.host.next_hop(packet) {
            Hop::Neighbour(address) => {
                let link = self.resolve(address, packet)?;
                self.unicast(link, packet)
            }
            Hop::Broadcast => {
                self.fit(packet, self.datagrams.mtu, Self::broadcast);
                self.counters.packets_sent += 1;
                None
            }
        }
    }

    /// Routes packets that have been waiting in a backlog.
    pub(super) fn route_again(&mut self, packets: impl IntoIterator<Item = Box<[u8]>>) {
        for packet in packets {
            if let Some(ud_qp) = Packet::parse(&packet).ok().and_then(|it| self.route(&it)) {
                self.post_copy(ud_qp, &[&packet]);
            }
        }
    }

    /// The link address of a packet's next hop. If it is not known, the packet waits for it.
    fn resolve(&mut self, address: IpAddr, packet: &Packet<'_>) -> Option<LinkAddress> {
        let neighbour = self.neighbours.entry(address, self.now);
        let link = neighbour.link;
        let peer = link.and_then(|link| self.peers.get(link.ud_qp));
        let asks =
            neighbour.note_use(packet.source, peer.and_then(|peer| peer.last_heard), self.now);
        if link.is_none() {
            self.counters.dropped_unresolved += neighbour.backlog.push(packet);
        }
        if asks {
            // The first request goes only to the last known address. Retries are broadcast.
            let to = peer.map(|peer| peer.destination.clone());
            let sender = self.host.source_for(address, packet.source);
            self.send_to(to.as_ref(), &wire::request(self.own, sender, address, to.is_some()));
        }
        link
    }

    /// Sends a whole frame to one interface, or to all.
    pub(super) fn send_to(&mut self, to: Option<&Destination>, frame: &[u8]) {
        match to {
            Some(to) => self.datagrams.send(to, frame, &[]),
            None => self.broadcast(frame, &[]),
        }
    }

    pub(super) fn tx_path(&self, link: LinkAddress, peer: &Peer) -> TxPath {
        if let Some(mtu) = peer.outbound.as_ref().and_then(|outbound| outbound.mtu) {
            return TxPath::Connection { mtu };
        }
        match peer.backoff.map(|backoff| backoff.failure) {
            _ if !(self.own.takes_connections && link.takes_connections) => TxPath::Datagram,
            None => TxPath::Backlog,
            Some(_) if self.config.on_reject == OnReject::Datagram => TxPath::Datagram,
            // We rejected the peer, and it has fallen back to datagrams.
            Some(ConnectFailure::NoRoom) if peer.has_fallen_back => TxPath::Datagram,
            Some(_) if peer.outbound.is_some() => TxPath::Backlog,
            Some(_) => TxPath::Error,
        }
    }

    /// Whether this is one of our own RoCE packets for `ud_qp`, which a route has led back into
    /// the interface. It would be encapsulated again and again.
    fn is_looping(&self, packet: &Packet<'_>, ud_qp: UdQp) -> bool {
        (packet.source, packet.destination) == (self.own.gid(), ud_qp.gid)
            && packet.protocol == IpNumber::UDP
            && self.config.namespace.is_none()
    }

    /// The part of [`Self::route`] after resolution.
    fn unicast(&mut self, link: LinkAddress, packet: &Packet<'_>) -> Option<UdQp> {
        let (ud_qp, now) = (link.ud_qp, self.now);
        if self.is_looping(packet, ud_qp) {
            self.counters.dropped_looping += 1;
            return None;
        }
        let Ok(peer) = self.peers.entry(ud_qp, &self.datagrams, now) else {
            self.counters.dropped_unsent += 1;
            return None;
        };
        let is_due = peer.outbound.is_none() && peer.backoff.is_none_or(|it| it.retry <= now);
        if is_due
            && self.own.takes_connections
            && link.takes_connections
            && let Err(failure) = self.peers.open(ud_qp, now)
        {
            self.peers.get_mut(ud_qp)?.back_off(failure, now);
        }
        let peer = self.peers.get(ud_qp)?;
        match self.tx_path(link, peer) {
            TxPath::Connection { mtu } if packet.bytes.len() > mtu || packet.segments.is_some() => {
                self.fit(packet, mtu, |this, _, parts| this.send_on_connection(ud_qp, parts));
            }
            TxPath::Connection { .. } if self.takes_frame(peer) => return Some(ud_qp),
            TxPath::Connection { .. } | TxPath::Backlog => {
                self.counters.dropped_unsent += self.peers.get_mut(ud_qp)?.backlog.push(packet);
            }
            TxPath::Datagram => {
                let to = peer.destination.clone();
                let send = |this: &mut Self, head: &[u8], parts: &[&[u8]]| {
                    this.datagrams.send(&to, head, parts);
                };
                if self.fit(packet, self.datagrams.mtu, send) {
                    self.counters.packets_sent += packet.count();
                }
            }
            TxPath::Error => {
                if let Some(problem) = peer.backoff.and_then(|it| it.problem()) {
                    self.report(packet, problem);
                }
                self.counters.dropped_refused += 1;
            }
        }
        None
    }

    /// Posts a copy of a packet that fits the peer's connection, or queues it.
    fn send_on_connection(&mut self, ud_qp: UdQp, parts: &[&[u8]]) {
        if self.peers.get(ud_qp).is_some_and(|peer| self.takes_frame(peer)) {
            self.post_copy(ud_qp, parts);
        } else if let Some(peer) = self.peers.get_mut(ud_qp) {
            self.counters.dropped_unsent += peer.backlog.push_parts(parts);
        }
    }

    /// The narrowest MTU to tell the sender of a packet that is too long, if it is to be told.
    ///
    /// An error costs the packet. TCP sends it again at once, and shorter from then on, but other
    /// programs of this host would lose it, and for them we may fragment as their own stack does.
    fn reportable_mtu(&self, packet: &Packet<'_>, mtu: usize) -> Option<u16> {
        let least =
            if packet.source.is_ipv4() { LEAST_REPORTED_IPV4_MTU } else { ip::IPV6_MIN_MTU };
        let reports = packet.link_len() > mtu.max(least)
            && !packet.may_fragment()
            && ip::is_unicast(packet.destination)
            && (packet.is_tcp() || packet.segments.is_some() || !self.host.has(packet.source));
        reports.then_some(mtu.max(least) as u16)
    }

    /// Hands `send` the frame header and the parts of the packet, or of each piece of it, within
    /// `mtu`. Returns `false` if it is dropped instead.
    fn fit(
        &mut self,
        packet: &Packet<'_>,
        mtu: usize,
        mut send: impl FnMut(&mut Self, &[u8], &[&[u8]]),
    ) -> bool {
        let head = encapsulation(ether_type(packet.source));
        if packet.bytes.len() <= mtu && packet.segments.is_none() {
            send(self, &head, &[packet.bytes]);
            return true;
        }
        if let Some(mtu) = self.reportable_mtu(packet, mtu)
            && self.report(packet, IcmpError::TooBig { mtu })
        {
            self.counters.too_big_reported += 1;
            return false;
        }
        self.fragment_id = self.fragment_id.wrapping_add(1);
        let outcome = split::split(packet, mtu, self.fragment_id, |parts| send(self, &head, parts));
        self.counters.packets_split += u64::from(outcome.is_ok() && packet.link_len() > mtu);
        self.counters.dropped_malformed += u64::from(outcome.is_err());
        outcome.is_ok()
    }

    fn broadcast(&mut self, head: &[u8], parts: &[&[u8]]) {
        self.members.destinations().for_each(|to| self.datagrams.send(to, head, parts));
    }

    /// Answers a packet with an ICMP error, unless it is of a kind that gets none.
    pub(super) fn report(&self, packet: &Packet<'_>, problem: IcmpError) -> bool {
        icmp::report(packet, problem)
            .is_some_and(|error| self.host.tun.write(Offload::default(), &error))
    }

    /// A connection gets only a share of the free buffers, so that dead peers cannot hold them all.
    fn has_room(&self, peer: &Peer) -> bool {
        let limit = self.peers.send_depth.min(self.send_buffers.available() / 4);
        peer.outbound.as_ref().is_some_and(|it| it.mtu.is_some() && it.in_flight < limit)
    }

    fn takes_frame(&self, peer: &Peer) -> bool {
        peer.backlog.is_empty() && self.has_room(peer)
    }

    fn post(&mut self, ud_qp: UdQp, frame: Buffer) {
        if self.peers.send(ud_qp, frame, self.now) {
            self.counters.packets_sent += 1;
        } else {
            self.counters.dropped_unsent += 1;
        }
        if self.peers.get(ud_qp).is_some_and(|peer| !self.has_room(peer)) {
            self.congested = Some(ud_qp);
        }
    }

    fn post_copy(&mut self, ud_qp: UdQp, parts: &[&[u8]]) {
        let Some(mut frame) = self.send_buffers.take() else {
            return self.counters.dropped_unsent += 1;
        };
        let kind = if parts[0][0] >> 4 == 4 { EtherType::IPV4 } else { EtherType::IPV6 };
        fill_frame(&mut frame, &encapsulation(kind), parts);
        self.post(ud_qp, frame);
    }

    /// Sends as much of a peer's backlog as its connection takes.
    pub(super) fn drain(&mut self, ud_qp: UdQp) {
        while self.peers.get(ud_qp).is_some_and(|it| !it.backlog.is_empty() && self.has_room(it))
            && let Some(packet) = self.peers.get_mut(ud_qp).and_then(|peer| peer.backlog.pop())
        {
            self.post_copy(ud_qp, &[&packet]);
        }
    }

    /// The time until which the TUN device is not read, because a send queue is full. Packets that
    /// wait in the kernel's queue are not lost.
    pub(super) fn pause(&mut self) -> Option<Instant> {
        let until =
            |progress: Instant| Some(progress + CONGESTION_TIMEOUT).filter(|&it| self.now < it);
        let peer = self.congested.and_then(|ud_qp| self.peers.get(ud_qp));
        let full = peer.filter(|peer| !self.has_room(peer)).and_then(|it| it.outbound.as_ref());
        let for_connection = full.and_then(|outbound| until(outbound.progress));
        let for_datagrams = self.datagrams.congested_since().and_then(until);
        self.congested = for_connection.and(self.congested);
        for_connection.max(for_datagrams)
    }
}
