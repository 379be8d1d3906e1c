//! ARP and neighbour discovery, which the kernel does not do on a TUN device.

use std::net::IpAddr;

use softverbs::Destination;

use super::{Interface, POLL_BUDGET};
use crate::members::Introduction;
use crate::wire;
use crate::wire::ip::Malformed;
use crate::wire::link::{LinkAddress, Resolution, UdQp};

impl Interface {
    /// Repeats the broadcast request for `target`, to the whole link or only to `to`.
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
        from: UdQp,
    ) -> Result<(), Malformed> {
        let (Resolution::Request { sender: owner, link, .. }
        | Resolution::Reply { owner, link, .. }) = message;
        // A sender may only name its own GID, or it could redirect our packets to a third host.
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
                // RFC 826: a request updates an existing entry, and only its target adds a new one.
                if let Some(link) = link.filter(|_| !owner.is_unspecified())
                    && (is_ours || known.is_some())
                {
                    self.learn(owner, link);
                }
                if is_ours {
                    let asker = link.or(known.flatten()).map(|link| (link, owner));
                    let to = asker.and_then(|(it, _)| self.datagrams.destination(it.ud_qp).ok());
                    self.send_to(to.as_ref(), &wire::reply(self.own, target, asker));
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

    fn learn(&mut self, address: IpAddr, link: LinkAddress) {
        let old = self.neighbours.get(address).and_then(|neighbour| neighbour.link);
        if let Some(old) = old.filter(|old| old.ud_qp != link.ud_qp && old.gid() == link.gid()) {
            self.forget_peer(old.ud_qp);
        }
        // The peer's entry must exist for its first packet to be recorded in `last_heard`.
        let _ = self.peers.entry(link.ud_qp, &self.datagrams, self.now);
        let waiting = self.neighbours.confirm(address, link, self.now).backlog.take();
        self.route_again(waiting);
    }

    /// Forgets an interface that has restarted. Its queued packets are resolved again.
    fn forget_peer(&mut self, ud_qp: UdQp) {
        let waiting = self.peers.get_mut(ud_qp).map(|peer| peer.backlog.take());
        self.peers.remove(|other, _| other == ud_qp);
        self.neighbours.forget(ud_qp);
        self.route_again(waiting.unwrap_or_default());
    }

    pub(super) fn take_introductions(&mut self) {
        for _ in 0..POLL_BUDGET {
            let Some(request) = self.members.listener.as_ref().and_then(|it| it.poll()) else {
                break;
            };
            match self.members.answer(request) {
                Some(introduction) => self.on_introduction(introduction),
                None => self.counters.dropped_malformed += 1,
            }
        }
    }

    /// Sends a new member the announcements and the open requests that it has missed.
    pub(super) fn on_introduction(&mut self, who: Introduction) {
        let Some(member) = self.members.admit(who, &self.datagrams, self.now) else { return };
        if let Some(ud_qp) = member.replaces {
            self.forget_peer(ud_qp);
        }
        self.announce(Some(&member.destination), self.host.addresses.clone());
        for (target, source) in self.neighbours.open_probes() {
            self.ask(Some(&member.destination), target, source);
        }
    }
}
