//! From the host to the link.

use std::time::{Duration, Instant};

use etherparse::IpNumber;
use softverbs::Buffer;

use super::{Interface, TURN};
use crate::host::Hop;
use crate::peers::{Obstacle, Outbound, Peer};
use crate::wire::icmp::{self, Problem};
use crate::wire::ip::{self, Packet};
use crate::wire::link::{HEADER_LEN, LinkAddress, Station, encapsulation, ether_type};
use crate::wire::split;
use crate::{OnReject, Result};

/// How long a full connection that completes nothing may hold back the packets for other peers.
const PATIENCE: Duration = Duration::from_millis(10);
/// Linux heeds no report of an IPv4 path that is much narrower than this.
const LEAST_REPORTED_IPV4_MTU: usize = 576;

/// What becomes of a packet for a peer, as things stand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    Connection {
        mtu: usize,
    },
    Datagram,
    /// It waits for a connection.
    Backlog,
    Error,
}

impl Interface {
    pub(super) fn take_packets(&mut self) -> Result<()> {
        for _ in 0..TURN {
            let buffer = self.send_buffers.take().filter(|_| self.congested.is_none());
            let Some(mut frame) = buffer else { break };
            let read = self.host.tun.read(&mut frame[HEADER_LEN..]);
            let Some(len) = read.map_err(|error| self.host.failure(error))? else { break };
            frame.set_len(HEADER_LEN + len);
            let Ok(packet) = Packet::parse(&frame[HEADER_LEN..]) else {
                self.counters.dropped_malformed += 1;
                continue;
            };
            if let Some(station) = self.route(&packet) {
                let header = encapsulation(ether_type(packet.source));
                frame[..HEADER_LEN].copy_from_slice(&header);
                self.post(station, frame);
            }
        }
        Ok(())
    }

    /// Sends a packet on its way. If its peer's connection can take it now, that is left to the
    /// caller, who may have it in a send buffer already.
    pub(super) fn route(&mut self, packet: &Packet<'_>) -> Option<Station> {
        match self.host.next_hop(packet) {
            Hop::Neighbour(address) => {
                let link = self.resolve(address, packet)?;
                self.direct(link, packet)
            }
            Hop::Everyone => {
                self.fit(packet, self.datagrams.mtu, |this, head, parts| {
                    this.broadcast(head, parts)
                });
                self.counters.packets_sent += 1;
                None
            }
        }
    }

    /// Routes a packet that has been waiting.
    pub(super) fn route_again(&mut self, packet: &[u8]) {
        if let Ok(packet) = Packet::parse(packet)
            && let Some(station) = self.route(&packet)
        {
            self.post_copy(station, packet.bytes);
        }
    }

    pub(super) fn way(&self, link: LinkAddress, peer: &Peer) -> Way {
        if let Some(mtu) = peer.outbound.as_ref().and_then(|outbound| outbound.mtu) {
            return Way::Connection { mtu };
        }
        match peer.setback.map(|setback| setback.obstacle) {
            _ if !(self.own.takes_connections && link.takes_connections) => Way::Datagram,
            None => Way::Backlog,
            Some(_) if self.config.on_reject == OnReject::Datagram => Way::Datagram,
            // It is the peer that was rejected, and it has chosen to go on.
            Some(Obstacle::NoRoom) if peer.has_fallen_back => Way::Datagram,
            Some(_) if peer.outbound.is_some() => Way::Backlog,
            Some(_) => Way::Error,
        }
    }

    /// Whether a route has led the fabric's own packet for `station` here, to be wrapped for ever.
    fn is_looping(&self, packet: &Packet<'_>, station: Station) -> bool {
        (packet.source, packet.destination) == (self.own.gid(), station.gid)
            && packet.protocol == IpNumber::UDP
            && self.config.namespace.is_none()
    }

    /// The part of [`Self::route`] after resolution.
    fn direct(&mut self, link: LinkAddress, packet: &Packet<'_>) -> Option<Station> {
        let (station, now) = (link.station, self.now);
        if self.is_looping(packet, station) {
            self.counters.dropped_looping += 1;
            return None;
        }
        let Ok(peer) = self.peers.entry(station, &self.datagrams, now) else {
            self.counters.dropped_unsent += 1;
            return None;
        };
        let is_due = peer.outbound.is_none() && peer.setback.is_none_or(|it| it.retry <= now);
        if is_due
            && self.own.takes_connections
            && link.takes_connections
            && let Err(obstacle) = self.peers.open(station, now)
        {
            self.peers.get_mut(station)?.set_back(obstacle, now);
        }
        let peer = self.peers.get(station)?;
        match self.way(link, peer) {
            Way::Connection { mtu } if packet.bytes.len() > mtu => {
                self.send_in_pieces(station, packet, mtu)
            }
            Way::Connection { .. } if peer.backlog.is_empty() && self.has_room(peer) => {
                return Some(station);
            }
            Way::Connection { .. } | Way::Backlog => self.defer(station, packet.bytes),
            Way::Datagram => {
                let to = peer.destination.clone();
                let send = |this: &mut Self, head: &[u8], parts: &[&[u8]]| {
                    this.datagrams.send(&to, head, parts);
                };
                self.counters.packets_sent += u64::from(self.fit(packet, self.datagrams.mtu, send));
            }
            Way::Error => {
                if let Some(problem) = peer.setback.and_then(|it| it.problem()) {
                    self.report(packet, problem);
                }
                self.counters.dropped_refused += 1;
            }
        }
        None
    }

    fn send_in_pieces(&mut self, station: Station, packet: &Packet<'_>, mtu: usize) {
        self.fit(packet, mtu, |this, _, parts| {
            this.defer(station, &parts.concat());
            this.drain(station);
        });
    }

    fn defer(&mut self, station: Station, packet: &[u8]) {
        let is_kept = self.peers.get_mut(station).is_some_and(|peer| peer.backlog.push(packet));
        self.counters.dropped_unsent += u64::from(!is_kept);
    }

    /// The narrowest MTU to tell the sender of a packet that is too long, if it is to be told.
    ///
    /// An error costs the packet. TCP sends it again at once, and shorter from then on, but other
    /// programs of this host would lose it, and for them we may fragment as their own stack does.
    fn reportable_mtu(&self, packet: &Packet<'_>, mtu: usize) -> Option<u16> {
        let least =
            if packet.source.is_ipv4() { LEAST_REPORTED_IPV4_MTU } else { ip::IPV6_MIN_MTU };
        let reports = packet.bytes.len() > mtu.max(least)
            && !packet.may_fragment()
            && ip::is_unicast(packet.destination)
            && (packet.is_tcp() || !self.host.has(packet.source));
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
        if packet.bytes.len() <= mtu {
            send(self, &head, &[packet.bytes]);
            return true;
        }
        if let Some(mtu) = self.reportable_mtu(packet, mtu)
            && self.report(packet, Problem::TooBig { mtu })
        {
            self.counters.too_big_reported += 1;
            return false;
        }
        self.fragment_id = self.fragment_id.wrapping_add(1);
        let outcome = split::split(packet, mtu, self.fragment_id, |parts| send(self, &head, parts));
        self.counters.packets_split += u64::from(outcome.is_ok());
        self.counters.dropped_malformed += u64::from(outcome.is_err());
        outcome.is_ok()
    }

    pub(super) fn broadcast(&mut self, head: &[u8], parts: &[&[u8]]) {
        self.members.destinations().for_each(|to| self.datagrams.send(to, head, parts));
    }

    /// Answers a packet with an ICMP error, unless it is of a kind that gets none.
    pub(super) fn report(&self, packet: &Packet<'_>, problem: Problem) -> bool {
        icmp::report(packet, problem).is_some_and(|error| self.host.tun.write(&error))
    }

    /// A connection gets only a share of the free buffers, so that dead peers cannot hold them all.
    fn has_room(&self, peer: &Peer) -> bool {
        let limit = self.peers.send_depth.min(self.send_buffers.available() / 4);
        peer.outbound.as_ref().is_some_and(|it| it.mtu.is_some() && it.in_flight < limit)
    }

    fn post(&mut self, station: Station, frame: Buffer) {
        let Some(peer) = self.peers.get_mut(station) else { return };
        peer.active = self.now;
        if peer.outbound.as_mut().is_some_and(|outbound| outbound.send(frame, self.now)) {
            self.counters.packets_sent += 1;
        } else {
            self.counters.dropped_unsent += 1;
        }
        if self.peers.get(station).is_some_and(|peer| !self.has_room(peer)) {
            self.congested = Some(station);
        }
    }

    fn post_copy(&mut self, station: Station, bytes: &[u8]) {
        let (Ok(packet), Some(mut frame)) = (Packet::parse(bytes), self.send_buffers.take()) else {
            return self.counters.dropped_unsent += 1;
        };
        frame.set_len(HEADER_LEN + bytes.len());
        frame[..HEADER_LEN].copy_from_slice(&encapsulation(ether_type(packet.source)));
        frame[HEADER_LEN..].copy_from_slice(bytes);
        self.post(station, frame);
    }

    /// Sends as much of a peer's backlog as its connection takes.
    pub(super) fn drain(&mut self, station: Station) {
        while self.peers.get(station).is_some_and(|it| !it.backlog.is_empty() && self.has_room(it))
            && let Some(packet) = self.peers.get_mut(station).and_then(|peer| peer.backlog.pop())
        {
            self.post_copy(station, &packet);
        }
    }

    /// Until when the host's packets are left in its queue, which is better than dropping them.
    pub(super) fn pause(&mut self) -> Option<Instant> {
        let peer = self.congested.and_then(|station| self.peers.get(station));
        let full = peer.filter(|peer| !self.has_room(peer)).and_then(|it| it.outbound.as_ref());
        let until = full.map(|Outbound { progress, .. }| *progress + PATIENCE);
        let until = until.filter(|&until| self.now < until);
        self.congested = until.and(self.congested);
        until
    }
}
