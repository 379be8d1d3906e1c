//! The other interfaces on the link, and the connections with them.
//!
//! As on Linux, a connection carries packets only from the side that opened it, so a pair of peers
//! has two. A peer with either of them holds one *place*, and the places are what is limited.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use softverbs::{
    Buffer, CompletionQueue, ConnectOptions, ConnectRequest, Destination, ProtectionDomain, Qpn,
    QueuePair, QueuePairOptions, RejectReason, Target, Work,
};

use crate::Result;
use crate::backlog::{Backlog, Waiting};
use crate::datagrams::Datagrams;
use crate::memory::{self, Budget, SharedReceives, Supply};
use crate::wire::icmp::Problem;
use crate::wire::link::{CONNECTED_FRAME, PrivateData, Station};

/// The ids of a connection's work.
pub const RECEIVE: u64 = 1;
pub const SEND: u64 = 2;

const SENDS: u32 = 32;
/// The connection manager would send again only after 4 s, and go on for a minute.
const HANDSHAKE: Duration = Duration::from_secs(2);
const RNR_WAIT: Duration = Duration::from_micros(160);
const FIRST_BACK_OFF: Duration = Duration::from_secs(1);
const MAX_DOUBLINGS: u32 = 4;

/// The connection that we have opened.
pub struct Outbound {
    qp: QueuePair,
    /// Known once it is established.
    pub mtu: Option<usize>,
    pub in_flight: usize,
    /// When it last completed a send, or began one after a pause.
    pub progress: Instant,
}

impl Outbound {
    /// Returns whether the frame was posted.
    pub fn send(&mut self, frame: Buffer, now: Instant) -> bool {
        if self.in_flight == 0 {
            self.progress = now;
        }
        let is_posted = self.qp.post(Work::send(frame).with_id(SEND)).is_ok();
        self.in_flight += usize::from(is_posted);
        is_posted
    }
}

/// Why there is no connection to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    /// It has sent a REJ.
    Rejected,
    /// This side has no place for it.
    NoRoom,
    /// It has not answered, or not in a way that we understand.
    Failed,
}

#[derive(Clone, Copy)]
pub struct Setback {
    pub obstacle: Obstacle,
    pub retry: Instant,
    in_a_row: u32,
    /// The one before had the same obstacle.
    is_repeated: bool,
}

impl Setback {
    /// The wait doubles, and has some chance in it so that rejected peers do not return together.
    /// Looking for room here troubles no peer, so the wait for that stays short.
    fn after(last: Option<Self>, obstacle: Obstacle, now: Instant) -> Self {
        let last = last.filter(|_| obstacle != Obstacle::NoRoom);
        let in_a_row = last.map_or(0, |last| MAX_DOUBLINGS.min(last.in_a_row + 1));
        let wait = (FIRST_BACK_OFF * (1 << in_a_row)).mul_f32(1.0 - fastrand::f32() / 4.0);
        let is_repeated = last.is_some_and(|last| last.obstacle == obstacle);
        Self { obstacle, retry: now + wait, in_a_row, is_repeated }
    }

    /// What programs are told, if they are to get errors. One silence may be one lost packet, and
    /// then TCP's next try gets through.
    pub fn problem(&self) -> Option<Problem> {
        match self.obstacle {
            Obstacle::Rejected | Obstacle::NoRoom => Some(Problem::Refused),
            Obstacle::Failed => self.is_repeated.then_some(Problem::Unresolved),
        }
    }
}

pub struct Peer {
    pub destination: Destination,
    pub outbound: Option<Outbound>,
    pub inbound: Option<QueuePair>,
    /// What waits for the outbound connection.
    pub backlog: Backlog,
    /// It stays until a connection is established.
    pub setback: Option<Setback>,
    /// When it last gave a sign of life.
    pub heard: Option<Instant>,
    /// When a connection was last made or used.
    pub active: Instant,
    /// Whether it has sent us packets as datagrams, and not connected since.
    pub has_fallen_back: bool,
}

impl Peer {
    pub fn holds_place(&self) -> bool {
        self.outbound.is_some() || self.inbound.is_some()
    }

    pub fn set_back(&mut self, obstacle: Obstacle, now: Instant) {
        self.setback = Some(Setback::after(self.setback, obstacle, now));
    }
}

pub struct Peers {
    peers: HashMap<Station, Peer>,
    /// The peer of each connection.
    owners: HashMap<Qpn, Station>,
    pub shared: Option<SharedReceives>,
    pub budget: Budget,
    /// The most sends in flight on a connection.
    pub send_depth: usize,
    own: Station,
    domain: ProtectionDomain,
    options: QueuePairOptions,
    waiting: Waiting,
}

impl Peers {
    pub fn new(
        own: Station,
        budget: Budget,
        (domain, completions): (&ProtectionDomain, &CompletionQueue),
        waiting: Waiting,
    ) -> Result<Self> {
        let shared = match budget.supply {
            Supply::Shared(n) => Some(SharedReceives::new(domain, n, CONNECTED_FRAME, RECEIVE)?),
            _ => None,
        };
        Ok(Self {
            peers: HashMap::new(),
            owners: HashMap::new(),
            send_depth: SENDS.min(domain.device().capabilities().max_work) as usize,
            domain: domain.clone(),
            options: QueuePairOptions::reliable(completions).source(own.gid).sends(1).receives(1),
            shared,
            budget,
            own,
            waiting,
        })
    }

    pub fn iter(&self) -> impl Iterator<Item = (Station, &Peer)> {
        self.peers.iter().map(|(&station, peer)| (station, peer))
    }

    pub fn get(&self, station: Station) -> Option<&Peer> {
        self.peers.get(&station)
    }

    pub fn get_mut(&mut self, station: Station) -> Option<&mut Peer> {
        self.peers.get_mut(&station)
    }

    pub fn by_connection(&mut self, qp: Qpn) -> Option<(Station, &mut Peer)> {
        let station = *self.owners.get(&qp)?;
        Some((station, self.peers.get_mut(&station)?))
    }

    /// Finds the peer, or adds it.
    pub fn entry(&mut self, station: Station, via: &Datagrams, now: Instant) -> Result<&mut Peer> {
        use std::collections::hash_map::Entry;
        Ok(match self.peers.entry(station) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(Peer {
                destination: via.destination(station)?,
                outbound: None,
                inbound: None,
                backlog: self.waiting.backlog(),
                setback: None,
                heard: None,
                active: now,
                has_fallen_back: false,
            }),
        })
    }

    pub fn places_taken(&self) -> usize {
        self.peers.values().filter(|peer| peer.holds_place()).count()
    }

    fn has_place_for(&self, station: Station) -> bool {
        self.get(station).is_some_and(Peer::holds_place)
            || self.places_taken() < self.budget.connections
    }

    fn private_data(&self) -> [u8; 8] {
        PrivateData { qpn: self.own.qpn, receive_size: CONNECTED_FRAME as u32 }.to_bytes()
    }

    /// Linux asks for no retries. Here the wire loses packets and the rings are short.
    fn terms(&self) -> ConnectOptions {
        let terms = ConnectOptions::new().private_data(&self.private_data());
        let terms = terms.outgoing_reads(0).incoming_reads(0).receiver_not_ready_wait(RNR_WAIT);
        terms.source((self.own.gid, 0).into())
    }

    /// Begins to connect to a known peer.
    pub fn open(&mut self, station: Station, now: Instant) -> Result<(), Obstacle> {
        if !self.has_place_for(station) {
            return Err(Obstacle::NoRoom);
        }
        let options = self.options.clone().sends(self.send_depth as u32);
        let qp = self.domain.create_queue_pair(&options).map_err(|_| Obstacle::NoRoom)?;
        let service = Target::Service { address: station.gid, id: station.service_id() };
        qp.start_connect(service, &self.terms().timeout(HANDSHAKE))
            .map_err(|_| Obstacle::Failed)?;
        let peer = self.peers.get_mut(&station).ok_or(Obstacle::Failed)?;
        self.owners.insert(qp.number(), station);
        peer.outbound = Some(Outbound { qp, mtu: None, in_flight: 0, progress: now });
        peer.active = now;
        Ok(())
    }

    /// What the peer said in accepting, if `qp` is a connection that we opened.
    pub fn reply_to(&mut self, qp: Qpn) -> Option<(Station, Vec<u8>)> {
        let (station, peer) = self.by_connection(qp)?;
        let outbound = peer.outbound.as_ref().filter(|it| it.qp.number() == qp)?;
        Some((station, outbound.qp.peer()?.private_data))
    }

    fn receiver(&self) -> Result<QueuePair> {
        let options = self.options.clone();
        if let Some(shared) = &self.shared {
            return Ok(self.domain.create_queue_pair(&shared.attach(options))?);
        }
        let depth = if let Supply::Rings(depth) = self.budget.supply { depth } else { 1 };
        let qp = self.domain.create_queue_pair(&options.receives(depth))?;
        memory::post_ring(&qp, depth, CONNECTED_FRAME, RECEIVE).map(|()| qp)
    }

    /// Accepts the request of `station`, or rejects it and returns `false`.
    pub fn answer(
        &mut self,
        (request, station): (ConnectRequest, Station),
        via: &Datagrams,
        now: Instant,
    ) -> bool {
        // A peer opens one connection at a time, so it has given up any earlier one.
        if let Some(stale) = self.get(station).and_then(|peer| peer.inbound.as_ref()) {
            self.close(stale.number());
        }
        let Some(qp) = self.has_place_for(station).then(|| self.receiver().ok()).flatten() else {
            // This fails only if the peer has given up.
            let _ = request.reject_because(RejectReason::NO_QUEUE_PAIR, &self.private_data());
            return false;
        };
        let (number, terms) = (qp.number(), self.terms().timeout(HANDSHAKE * 5));
        let Ok(peer) = self.entry(station, via, now) else { return false };
        if qp.start_accept(request, &terms).is_err() {
            return false;
        }
        (peer.inbound, peer.active, peer.has_fallen_back) = (Some(qp), now, false);
        // It holds a place now on both sides, so nothing stands in the way of our own connection.
        peer.setback = None;
        self.owners.insert(number, station);
        true
    }

    /// Ends a connection. If we had opened it, returns its peer and whether it was established.
    pub fn close(&mut self, qp: Qpn) -> Option<(Station, bool)> {
        let station = self.owners.remove(&qp)?;
        let peer = self.peers.get_mut(&station)?;
        peer.inbound.take_if(|inbound| inbound.number() == qp);
        let outbound = peer.outbound.take_if(|outbound| outbound.qp.number() == qp)?;
        Some((station, outbound.mtu.is_some()))
    }

    /// Removes the peers that `picks` selects, with their connections. Returns the packets lost.
    pub fn remove(&mut self, mut picks: impl FnMut(Station, &Peer) -> bool) -> u64 {
        let removed = self.peers.extract_if(|&station, peer| picks(station, peer));
        let lost = removed.map(|(_, peer)| peer.backlog.len() as u64).sum();
        self.owners.retain(|_, station| self.peers.contains_key(station));
        lost
    }

    /// Has a buffer that `qp` received into take another message.
    pub fn receive_into(&mut self, qp: Qpn, buffer: Buffer) -> Result<()> {
        if let Some(shared) = &mut self.shared {
            return shared.give_back(buffer);
        }
        let inbound = self.by_connection(qp).and_then(|(_, peer)| peer.inbound.as_ref());
        if inbound.is_some_and(|it| it.post(Work::receive(buffer).with_id(RECEIVE)).is_err()) {
            self.close(qp);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The setbacks from meeting one obstacle again and again.
    fn run_of(obstacle: Obstacle, now: Instant) -> impl Iterator<Item = Setback> {
        let first = Setback::after(None, obstacle, now);
        std::iter::successors(Some(first), move |&it| Some(Setback::after(Some(it), obstacle, now)))
    }

    #[test]
    fn it_takes_two_silences_to_be_unreachable() {
        let now = Instant::now();
        let first = Setback::after(run_of(Obstacle::Rejected, now).next(), Obstacle::Failed, now);
        assert!(first.problem().is_none());
        assert!(Setback::after(Some(first), Obstacle::Failed, now).problem().is_some());
    }

    #[test]
    fn only_tries_that_trouble_the_peer_back_off() {
        let now = Instant::now();
        let waits = |obstacle| run_of(obstacle, now).map(|it| (it.retry - now).as_secs_f32());
        for (wait, most) in waits(Obstacle::Rejected).zip([1.0, 2.0, 4.0, 8.0, 16.0, 16.0]) {
            assert!((most * 0.7..=most).contains(&wait), "{wait} s for {most} s");
        }
        assert!(waits(Obstacle::NoRoom).take(6).all(|wait| wait <= 1.0));
    }

    #[test]
    fn silence_is_reported_from_the_second_time_on() {
        let told = |obstacle| -> Vec<_> {
            run_of(obstacle, Instant::now()).take(2).map(|it| it.problem()).collect()
        };
        assert_eq!(told(Obstacle::Failed), [None, Some(Problem::Unresolved)]);
        assert_eq!(told(Obstacle::Rejected), [Some(Problem::Refused); 2]);
    }
}
