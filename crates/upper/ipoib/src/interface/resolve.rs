//! Asking for addresses and answering for them, which the kernel does not do on a TUN device.

use std::net::IpAddr;

use softverbs::Destination;

use super::{Interface, TURN};
use crate::members::Introduction;
use crate::wire;
use crate::wire::ip::{Malformed, Packet};
use crate::wire::link::{LinkAddress, Resolution, Station};

impl Interface {
    /// The link address of a packet's next hop. If it is not known, the packet waits for it.
    pub(super) fn resolve(&mut self, address: IpAddr, packet: &Packet<'_>) -> Option<LinkAddress> {
        let neighbour = self.neighbours.entry(address, self.now);
        let link = neighbour.link;
        let peer = link.and_then(|link| self.peers.get(link.station));
        let asks = neighbour.note_use(packet.source, peer.and_then(|peer| peer.heard), self.now);
        if link.is_none() && !neighbour.backlog.push(packet.bytes) {
            self.counters.dropped_unresolved += 1;
        }
        if asks {
            // Only the first try spares the others.
            let to = peer.map(|peer| peer.destination.clone());
            let sender = self.host.source_for(address, packet.source);
            self.send_to(to.as_ref(), &wire::request(self.own, sender, address, to.is_some()));
        }
        link
    }

    /// Sends a whole frame to one interface, or to all.
    fn send_to(&mut self, to: Option<&Destination>, frame: &[u8]) {
        match to {
            Some(to) => self.datagrams.send(to, frame, &[]),
            None => self.broadcast(frame, &[]),
        }
    }

    /// Repeats a question that is meant for all, to one of them or to all.
    pub(super) fn ask(&mut self, to: Option<&Destination>, target: IpAddr, source: IpAddr) {
        let sender = self.host.source_for(target, source);
        self.send_to(to, &wire::request(self.own, sender, target, false));
    }

    pub(super) fn announce(&mut self, to: Option<&Destination>, addresses: Vec<IpAddr>) {
        for address in addresses {
            self.send_to(to, &wire::reply(self.own, address, None));
        }
    }

    pub(super) fn on_resolution(
        &mut self,
        message: Resolution,
        from: Station,
    ) -> Result<(), Malformed> {
        let (Resolution::Request { sender: owner, link, .. }
        | Resolution::Reply { owner, link, .. }) = message;
        // Nobody may have our packets sent to another port than its own.
        if link.is_some_and(|link| link.gid() != from.gid) {
            return Err(Malformed);
        }
        if self.host.has(owner) {
            self.counters.address_conflicts += 1;
            return Ok(());
        }
        let known = self.neighbours.get(owner).map(|neighbour| neighbour.link);
        match message {
            Resolution::Request { target, .. } => {
                let is_ours = self.host.has(target);
                // RFC 826: a question updates what is known, and adds the asker only at its target.
                if let Some(link) = link.filter(|_| !owner.is_unspecified())
                    && (is_ours || known.is_some())
                {
                    self.learn(owner, link);
                }
                if is_ours {
                    self.answer(target, link.or(known.flatten()).map(|link| (link, owner)));
                }
            }
            // RFC 4861, section 7.2.5.
            Resolution::Reply { to, overrides, .. } => match (known, link) {
                (Some(old), Some(new)) if overrides || old.is_none_or(|old| old == new) => {
                    self.learn(owner, new);
                }
                (Some(Some(old)), None) if to.is_some() => self.learn(owner, old),
                _ => {}
            },
        }
        Ok(())
    }

    fn answer(&mut self, target: IpAddr, asker: Option<(LinkAddress, IpAddr)>) {
        let to = asker.and_then(|(link, _)| self.datagrams.destination(link.station).ok());
        self.send_to(to.as_ref(), &wire::reply(self.own, target, asker));
    }

    fn learn(&mut self, address: IpAddr, link: LinkAddress) {
        let old = self.neighbours.get(address).and_then(|neighbour| neighbour.link);
        if let Some(old) = old.filter(|old| old.station != link.station && old.gid() == link.gid())
        {
            self.bury(old.station);
        }
        // The first packet from it must find an entry to leave its mark on.
        let _ = self.peers.entry(link.station, &self.datagrams, self.now);
        for packet in self.neighbours.confirm(address, link, self.now).backlog.take() {
            self.route_again(&packet);
        }
    }

    /// Forgets an interface that has restarted. What waited for it goes to its successor.
    fn bury(&mut self, station: Station) {
        let waiting = self.peers.get_mut(station).map(|peer| peer.backlog.take());
        self.peers.remove(|other, _| other == station);
        self.neighbours.forget(station);
        waiting.into_iter().flatten().for_each(|packet| self.route_again(&packet));
    }

    pub(super) fn take_introductions(&mut self) {
        for _ in 0..TURN {
            let Some(request) = self.members.listener.as_ref().and_then(|it| it.poll()) else {
                break;
            };
            match self.members.answer(request) {
                Some(introduction) => self.on_introduction(introduction),
                None => self.counters.dropped_malformed += 1,
            }
        }
    }

    /// A newcomer gets the broadcasts that it has missed.
    pub(super) fn on_introduction(&mut self, who: Introduction) {
        let Some(arrival) = self.members.admit(who, &self.datagrams, self.now) else { return };
        if let Some(station) = arrival.replaces {
            self.bury(station);
        }
        self.announce(Some(&arrival.destination), self.host.addresses.clone());
        for (target, source) in self.neighbours.enquiries() {
            self.ask(Some(&arrival.destination), target, source);
        }
    }
}
