//! What the passing of time calls for, and the status.

use std::collections::HashSet;
use std::net::IpAddr;
use std::time::Instant;

use super::Interface;
use super::transmit::Way;
use crate::memory::Supply;
use crate::neighbours::{Chore, Neighbour, SILENCE};
use crate::peers::Obstacle;
use crate::status::{Row, Snapshot, Summary};
use crate::wire::icmp::Problem;
use crate::wire::ip::Packet;

impl Interface {
    /// Returns when to call again, if nothing happens meanwhile.
    pub(super) fn keep_up(&mut self) -> Option<Instant> {
        let backlogged = self.peers.iter().filter(|(_, peer)| !peer.backlog.is_empty());
        for station in backlogged.map(|(station, _)| station).collect::<Vec<_>>() {
            self.drain(station);
        }
        let addresses = self.announcements.advance(&self.host.addresses, self.now);
        self.announce(None, addresses);
        let due = [
            self.announcements.due(),
            self.keep_up_neighbours(),
            self.members.advance(self.now),
            self.keep_up_peers(),
        ];
        self.publish();
        due.into_iter().flatten().min()
    }

    fn keep_up_neighbours(&mut self) -> Option<Instant> {
        let (chores, due) = self.neighbours.advance(self.now);
        for chore in chores {
            match chore {
                Chore::Ask { target, source } => {
                    if let Some(link) = self.neighbours.get(target).and_then(|it| it.link) {
                        self.members.doubt(link.gid(), self.now);
                    }
                    self.ask(None, target, source);
                }
                Chore::GiveUp(neighbour) => self.give_up(neighbour),
            }
        }
        due
    }

    fn give_up(&mut self, mut neighbour: Neighbour) {
        for packet in neighbour.backlog.take() {
            self.counters.dropped_unresolved += 1;
            let _ = Packet::parse(&packet).map(|it| self.report(&it, Problem::Unresolved));
        }
        // Its place is freed at once, unless only this address has left it.
        let (station, now) = (neighbour.link.map(|link| link.station), self.now);
        self.counters.dropped_unsent += self.peers.remove(|other, peer| {
            Some(other) == station && peer.heard.is_none_or(|heard| now > heard + SILENCE)
        });
    }

    /// Closes idle connections, and forgets the peers that have neither a connection nor an address.
    fn keep_up_peers(&mut self) -> Option<Instant> {
        let (now, timeout) = (self.now, self.config.idle_timeout);
        let links = self.neighbours.iter().filter_map(|(_, neighbour)| neighbour.link);
        let named: HashSet<_> = links.map(|link| link.station).collect();
        self.counters.dropped_unsent += self.peers.remove(|station, peer| {
            let is_idle = peer.holds_place() && peer.active + timeout <= now;
            self.counters.connections_reclaimed += u64::from(is_idle);
            is_idle || !(peer.holds_place() || named.contains(&station))
        });
        let connected = self.peers.iter().filter(|(_, peer)| peer.holds_place());
        connected.map(|(_, peer)| peer.active + timeout).min()
    }

    fn row(&self, address: IpAddr, neighbour: &Neighbour) -> Row {
        let (link, state) = (neighbour.link, neighbour.state());
        let peer = link.and_then(|link| self.peers.get(link.station));
        let may_connect = link.map(|link| link.takes_connections && self.own.takes_connections);
        let (mode, mtu) = match link.zip(peer).map(|(link, peer)| self.way(link, peer)) {
            _ if link.is_none() => (None, None),
            _ if may_connect == Some(false) => (Some("datagram"), Some(self.datagrams.mtu)),
            Some(Way::Connection { mtu }) => (Some("connected"), Some(mtu)),
            Some(Way::Datagram) => (Some("datagram"), Some(self.datagrams.mtu)),
            Some(Way::Error) => (Some("error"), None),
            _ if peer.is_some_and(|peer| peer.outbound.is_some()) => (Some("connecting"), None),
            _ => (Some("idle"), None),
        };
        let reason = peer.and_then(|peer| peer.setback).map(|setback| match setback.obstacle {
            Obstacle::Rejected => "rejected",
            Obstacle::NoRoom => "no room here",
            Obstacle::Failed => "no answer",
        });
        let has_ring = peer.is_some_and(|peer| peer.inbound.is_some());
        let receive_bytes = if has_ring { self.peers.budget.ring_bytes() } else { 0 };
        Row { address, link, state, mode, reason, mtu, receive_bytes }
    }

    pub(super) fn publish(&self) {
        let (config, budget) = (&self.config, &self.peers.budget);
        let neighbours: Vec<_> = self.neighbours.iter().map(|(ip, it)| self.row(ip, it)).collect();
        let accepted = self.peers.iter().filter(|(_, peer)| peer.inbound.is_some()).count();
        let summary = Summary {
            name: config.name.clone(),
            link_address: self.own.to_string(),
            mode: config.mode.to_string(),
            on_reject: config.on_reject.to_string(),
            mtu: self.host.mtu,
            datagram_mtu: self.datagrams.mtu,
            group: self.members.group.as_ref().map(|group| group.address()),
            missing_peers: self.members.missing().collect(),
            connections: self.peers.places_taken(),
            connections_limit: budget.connections,
            neighbours: neighbours.len(),
            neighbours_limit: config.max_neighbours,
            receive_queues: match budget.supply {
                Supply::None => "none",
                Supply::Shared(_) => "shared",
                Supply::Rings(_) => "per peer",
            },
            receive_bytes: budget.bytes(accepted),
            receive_bytes_limit: config.memory,
            waiting_bytes: self.waiting.bytes(),
        };
        let mut counters = self.counters;
        counters.dropped_unsent += self.datagrams.unsent;
        counters.dropped_unresolved += self.neighbours.evicted_packets;
        counters.neighbours_evicted = self.neighbours.evicted;
        counters.srq_limit_events = self.peers.shared.as_ref().map_or(0, |it| it.limit_events);
        self.board.publish(Snapshot { summary, counters, neighbours });
    }
}
