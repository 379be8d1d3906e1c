//! The interface's timers, and the snapshot of its status.

use std::collections::HashSet;
use std::net::IpAddr;
use std::time::Instant;

use super::Interface;
use super::transmit::TxPath;
use crate::memory::ReceiveQueues;
use crate::neighbours::{Neighbour, NeighbourAction, SILENCE_TIMEOUT};
use crate::peers::ConnectFailure;
use crate::status::{NeighbourRow, Snapshot, Summary};
use crate::wire::icmp::IcmpError;
use crate::wire::ip::Packet;

impl Interface {
    /// Does what is due, and returns when to call again if nothing happens meanwhile.
    pub(super) fn run_timers(&mut self) -> Option<Instant> {
        let backlogged = self.peers.iter().filter(|(_, peer)| !peer.backlog.is_empty());
        for ud_qp in backlogged.map(|(ud_qp, _)| ud_qp).collect::<Vec<_>>() {
            self.drain(ud_qp);
        }
        let addresses = self.announcements.advance(&self.host.addresses, self.now);
        self.announce(None, addresses);
        let due = [
            self.announcements.due(),
            self.run_neighbour_timers(),
            self.members.advance(self.now),
            self.run_peer_timers(),
        ];
        self.publish();
        due.into_iter().flatten().min()
    }

    fn run_neighbour_timers(&mut self) -> Option<Instant> {
        let (actions, due) = self.neighbours.advance(self.now);
        for action in actions {
            match action {
                NeighbourAction::Ask { target, source } => {
                    if let Some(link) = self.neighbours.get(target).and_then(|it| it.link) {
                        self.members.suspect_restart(link.gid(), self.now);
                    }
                    self.ask(None, target, source);
                }
                NeighbourAction::GiveUp(neighbour) => self.give_up(neighbour),
            }
        }
        due
    }

    fn give_up(&mut self, mut neighbour: Neighbour) {
        for packet in neighbour.backlog.take() {
            self.counters.dropped_unresolved += 1;
            let _ = Packet::parse(&packet).map(|it| self.report(&it, IcmpError::Unresolved));
        }
        // The peer and its connections go too, unless it is alive and has only lost this address.
        let (ud_qp, now) = (neighbour.link.map(|link| link.ud_qp), self.now);
        self.counters.dropped_unsent += self.peers.remove(|other, peer| {
            Some(other) == ud_qp
                && peer.last_heard.is_none_or(|last_heard| now > last_heard + SILENCE_TIMEOUT)
        });
    }

    /// Closes idle connections, and forgets the peers that have neither a connection nor an address.
    fn run_peer_timers(&mut self) -> Option<Instant> {
        let (now, timeout) = (self.now, self.config.idle_timeout);
        let links = self.neighbours.iter().filter_map(|(_, neighbour)| neighbour.link);
        let named: HashSet<_> = links.map(|link| link.ud_qp).collect();
        self.counters.dropped_unsent += self.peers.remove(|ud_qp, peer| {
            let is_idle = peer.has_connection() && peer.active + timeout <= now;
            self.counters.connections_reclaimed += u64::from(is_idle);
            is_idle || !(peer.has_connection() || named.contains(&ud_qp))
        });
        let connected = self.peers.iter().filter(|(_, peer)| peer.has_connection());
        connected.map(|(_, peer)| peer.active + timeout).min()
    }

    fn row(&self, address: IpAddr, neighbour: &Neighbour) -> NeighbourRow {
        let (link, state) = (neighbour.link, neighbour.state());
        let peer = link.and_then(|link| self.peers.get(link.ud_qp));
        let may_connect = link.map(|link| link.takes_connections && self.own.takes_connections);
        let (mode, mtu) = match link.zip(peer).map(|(link, peer)| self.tx_path(link, peer)) {
            _ if link.is_none() => (None, None),
            _ if may_connect == Some(false) => (Some("datagram"), Some(self.datagrams.mtu)),
            Some(TxPath::Connection { mtu }) => (Some("connected"), Some(mtu)),
            Some(TxPath::Datagram) => (Some("datagram"), Some(self.datagrams.mtu)),
            Some(TxPath::Error) => (Some("error"), None),
            _ if peer.is_some_and(|peer| peer.outbound.is_some()) => (Some("connecting"), None),
            _ => (Some("idle"), None),
        };
        let reason = peer.and_then(|peer| peer.backoff).map(|backoff| match backoff.failure {
            ConnectFailure::Rejected => "rejected",
            ConnectFailure::NoRoom => "no room here",
            ConnectFailure::Failed => "no answer",
        });
        let has_ring = peer.is_some_and(|peer| peer.inbound.is_some());
        let receive_bytes = if has_ring { self.peers.budget.ring_bytes() } else { 0 };
        let (gid, qp) = link.map(|link| (link.gid(), link.ud_qp.qpn)).unzip();
        NeighbourRow { address, gid, qp, state, mode, reason, mtu, receive_bytes }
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
            connections: self.peers.connected_count(),
            connections_limit: budget.connections,
            neighbours: neighbours.len(),
            neighbours_limit: config.max_neighbours,
            receive_queues: match budget.receive_queues {
                ReceiveQueues::None => "none",
                ReceiveQueues::Shared(_) => "shared",
                ReceiveQueues::Rings(_) => "per peer",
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
        self.status.publish(Snapshot { summary, counters, neighbours });
    }
}
