//! The other interfaces on the link, and the connections with them.
//!
//! As on Linux, a connection carries packets only from the side that opened it, so a pair of peers
//! has two. The limit on connections counts peers, whether they have one or both.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use softverbs::{
    Buffer, CompletionQueue, ConnectOptions, ConnectRequest, Destination, ProtectionDomain, Qpn,
    QueuePair, QueuePairOptions, RejectReason, Target, Work,
};

use crate::Result;
use crate::backlog::{Backlog, BacklogBytes};
use crate::datagrams::Datagrams;
use crate::memory::{self, Budget, ReceiveQueues, SharedReceives};
use crate::wire::icmp::IcmpError;
use crate::wire::link::{CONNECTED_FRAME, PrivateData, UdQp};

/// The ids of a connection's work.
pub const RECEIVE: u64 = 1;
pub const SEND: u64 = 2;

const SENDS: u32 = 32;
/// The connection manager would send again only after 4 s, and go on for a minute.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const RNR_WAIT: Duration = Duration::from_micros(160);
const FIRST_BACK_OFF: Duration = Duration::from_secs(1);
const MAX_DOUBLINGS: u32 = 4;

/// The connection that we have opened.
pub struct Outbound {
    qp: QueuePair,
    /// Known once it is established.
    pub mtu: Option<usize>,
    /// Frames that have yet to be posted, which count as in flight.
    ready: Vec<Work<'static>>,
    pub in_flight: usize,
    /// When it last completed a send, or began one after a pause.
    pub progress: Instant,
}

/// Why there is no connection to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConnectFailure {
    /// It has sent a REJ.
    Rejected,
    /// This side has reached its limit on connections.
    NoRoom,
    /// It has not answered, or not in a way that we understand.
    Failed,
}

/// A failed attempt to connect, and when to try again.
#[derive(Clone, Copy)]
pub struct Backoff {
    pub failure: ConnectFailure,
    pub retry: Instant,
    in_a_row: u32,
    /// Whether the previous attempt failed in the same way.
    is_repeated: bool,
}

impl Backoff {
    /// The wait doubles, with jitter so that rejected peers do not retry together. Retrying after
    /// `NoRoom` sends nothing to the peer, so that wait stays short.
    fn after(last: Option<Self>, failure: ConnectFailure, now: Instant) -> Self {
        let last = last.filter(|_| failure != ConnectFailure::NoRoom);
        let in_a_row = last.map_or(0, |last| MAX_DOUBLINGS.min(last.in_a_row + 1));
        let wait = (FIRST_BACK_OFF * (1 << in_a_row)).mul_f32(1.0 - fastrand::f32() / 4.0);
        let is_repeated = last.is_some_and(|last| last.failure == failure);
        Self { failure, retry: now + wait, in_a_row, is_repeated }
    }

    /// The ICMP error for programs under `--on-reject error`. A first time-out gives none, since it
    /// may be one lost packet, and then TCP's next try gets through.
    pub fn problem(&self) -> Option<IcmpError> {
        match self.failure {
            ConnectFailure::Rejected | ConnectFailure::NoRoom => Some(IcmpError::Refused),
            ConnectFailure::Failed => self.is_repeated.then_some(IcmpError::Unresolved),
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
    pub backoff: Option<Backoff>,
    /// When a packet or an acknowledgement last came from it.
    pub last_heard: Option<Instant>,
    /// When a connection was last made or used.
    pub active: Instant,
    /// Whether it has sent us packets as datagrams, and not connected since.
    pub has_fallen_back: bool,
}

impl Peer {
    pub fn has_connection(&self) -> bool {
        self.outbound.is_some() || self.inbound.is_some()
    }

    pub fn back_off(&mut self, failure: ConnectFailure, now: Instant) {
        self.backoff = Some(Backoff::after(self.backoff, failure, now));
    }
}

pub struct Peers {
    peers: HashMap<UdQp, Peer>,
    /// The peer of each connection.
    owners: HashMap<Qpn, UdQp>,
    /// The peers whose connections have frames ready.
    to_flush: Vec<UdQp>,
    pub shared: Option<SharedReceives>,
    pub budget: Budget,
    /// The most sends in flight on a connection.
    pub send_depth: usize,
    own: UdQp,
    domain: ProtectionDomain,
    options: QueuePairOptions,
    waiting: BacklogBytes,
}

impl Peers {
    pub fn new(
        own: UdQp,
        budget: Budget,
        (domain, completions): (&ProtectionDomain, &CompletionQueue),
        waiting: BacklogBytes,
    ) -> Result<Self> {
        let shared = match budget.receive_queues {
            ReceiveQueues::Shared(n) => {
                Some(SharedReceives::new(domain, n, CONNECTED_FRAME, RECEIVE)?)
            }
            _ => None,
        };
        Ok(Self {
            peers: HashMap::new(),
            owners: HashMap::new(),
            to_flush: Vec::new(),
            send_depth: SENDS.min(domain.device().capabilities().max_work) as usize,
            domain: domain.clone(),
            options: QueuePairOptions::reliable(completions).source(own.gid).sends(1).receives(1),
            shared,
            budget,
            own,
            waiting,
        })
    }

    pub fn iter(&self) -> impl Iterator<Item = (UdQp, &Peer)> {
        self.peers.iter().map(|(&ud_qp, peer)| (ud_qp, peer))
    }

    pub fn get(&self, ud_qp: UdQp) -> Option<&Peer> {
        self.peers.get(&ud_qp)
    }

    pub fn get_mut(&mut self, ud_qp: UdQp) -> Option<&mut Peer> {
        self.peers.get_mut(&ud_qp)
    }

    pub fn by_connection(&mut self, qp: Qpn) -> Option<(UdQp, &mut Peer)> {
        let ud_qp = *self.owners.get(&qp)?;
        Some((ud_qp, self.peers.get_mut(&ud_qp)?))
    }

    /// Finds the peer, or adds it.
    pub fn entry(&mut self, ud_qp: UdQp, via: &Datagrams, now: Instant) -> Result<&mut Peer> {
        use std::collections::hash_map::Entry;
        Ok(match self.peers.entry(ud_qp) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(Peer {
                destination: via.destination(ud_qp)?,
                outbound: None,
                inbound: None,
                backlog: self.waiting.backlog(),
                backoff: None,
                last_heard: None,
                active: now,
                has_fallen_back: false,
            }),
        })
    }

    pub fn connected_count(&self) -> usize {
        self.peers.values().filter(|peer| peer.has_connection()).count()
    }

    /// Whether the limit on connections allows one with this peer.
    fn may_connect_to(&self, ud_qp: UdQp) -> bool {
        self.get(ud_qp).is_some_and(Peer::has_connection)
            || self.connected_count() < self.budget.connections
    }

    fn private_data(&self) -> [u8; 8] {
        PrivateData { qpn: self.own.qpn, receive_size: CONNECTED_FRAME as u32 }.to_bytes()
    }

    /// Linux asks for no retries. Here the wire loses packets and the rings are short.
    fn connect_options(&self) -> ConnectOptions {
        let options = ConnectOptions::new().private_data(&self.private_data());
        let options = options.outgoing_reads(0).incoming_reads(0).receiver_not_ready_wait(RNR_WAIT);
        options.source((self.own.gid, 0).into())
    }

    /// Begins to connect to a known peer.
    pub fn open(&mut self, ud_qp: UdQp, now: Instant) -> Result<(), ConnectFailure> {
        if !self.may_connect_to(ud_qp) {
            return Err(ConnectFailure::NoRoom);
        }
        let options = self.options.clone().sends(self.send_depth as u32);
        let qp = self.domain.create_queue_pair(&options).map_err(|_| ConnectFailure::NoRoom)?;
        let service = Target::Service { address: ud_qp.gid, id: ud_qp.service_id() };
        qp.start_connect(service, &self.connect_options().timeout(CONNECT_TIMEOUT))
            .map_err(|_| ConnectFailure::Failed)?;
        let peer = self.peers.get_mut(&ud_qp).ok_or(ConnectFailure::Failed)?;
        self.owners.insert(qp.number(), ud_qp);
        peer.outbound =
            Some(Outbound { qp, mtu: None, ready: Vec::new(), in_flight: 0, progress: now });
        peer.active = now;
        Ok(())
    }

    /// Readies a frame for the peer's connection, if it has one. The frame leaves by [`Self::flush`].
    pub fn send(&mut self, ud_qp: UdQp, frame: Buffer, now: Instant) -> bool {
        let Some(Peer { outbound: Some(outbound), active, .. }) = self.peers.get_mut(&ud_qp) else {
            return false;
        };
        if outbound.in_flight == 0 {
            outbound.progress = now;
        }
        self.to_flush.extend(outbound.ready.is_empty().then_some(ud_qp));
        outbound.ready.push(Work::send(frame).with_id(SEND));
        (outbound.in_flight, *active) = (outbound.in_flight + 1, now);
        true
    }

    /// Returns how many frames were refused.
    pub fn flush(&mut self) -> u64 {
        let mut refused = 0;
        for ud_qp in self.to_flush.drain(..) {
            if let Some(outbound) = self.peers.get_mut(&ud_qp).and_then(|it| it.outbound.as_mut())
                && outbound.qp.post_all(&mut outbound.ready).is_err()
            {
                let count = outbound.ready.drain(..).count();
                (outbound.in_flight, refused) =
                    (outbound.in_flight - count, refused + count as u64);
            }
        }
        refused
    }

    /// The private data of the peer's REP, if `qp` is a connection that we opened.
    pub fn reply_to(&mut self, qp: Qpn) -> Option<(UdQp, Vec<u8>)> {
        let (ud_qp, peer) = self.by_connection(qp)?;
        let outbound = peer.outbound.as_ref().filter(|it| it.qp.number() == qp)?;
        Some((ud_qp, outbound.qp.peer()?.private_data))
    }

    fn receiver(&self) -> Result<QueuePair> {
        let options = self.options.clone();
        if let Some(shared) = &self.shared {
            return Ok(self.domain.create_queue_pair(&shared.attach(options))?);
        }
        let depth =
            if let ReceiveQueues::Rings(depth) = self.budget.receive_queues { depth } else { 1 };
        let qp = self.domain.create_queue_pair(&options.receives(depth))?;
        memory::post_ring(&qp, depth, CONNECTED_FRAME, RECEIVE).map(|()| qp)
    }

    /// Accepts the request of `ud_qp`, or rejects it and returns `false`.
    pub fn answer(
        &mut self,
        (request, ud_qp): (ConnectRequest, UdQp),
        via: &Datagrams,
        now: Instant,
    ) -> bool {
        // A peer opens one connection at a time, so it has given up any earlier one.
        if let Some(stale) = self.get(ud_qp).and_then(|peer| peer.inbound.as_ref()) {
            self.close(stale.number());
        }
        let Some(qp) = self.may_connect_to(ud_qp).then(|| self.receiver().ok()).flatten() else {
            // This fails only if the peer has given up.
            let _ = request.reject_because(RejectReason::NO_QUEUE_PAIR, &self.private_data());
            return false;
        };
        let (number, options) = (qp.number(), self.connect_options().timeout(CONNECT_TIMEOUT * 5));
        let Ok(peer) = self.entry(ud_qp, via, now) else { return false };
        if qp.start_accept(request, &options).is_err() {
            return false;
        }
        (peer.inbound, peer.active, peer.has_fallen_back) = (Some(qp), now, false);
        // Each side now counts the other as connected, so neither limit can refuse our own REQ.
        peer.backoff = None;
        self.owners.insert(number, ud_qp);
        true
    }

    /// Ends a connection. If we had opened it, returns its peer and whether it was established.
    pub fn close(&mut self, qp: Qpn) -> Option<(UdQp, bool)> {
        let ud_qp = self.owners.remove(&qp)?;
        let peer = self.peers.get_mut(&ud_qp)?;
        peer.inbound.take_if(|inbound| inbound.number() == qp);
        let outbound = peer.outbound.take_if(|outbound| outbound.qp.number() == qp)?;
        Some((ud_qp, outbound.mtu.is_some()))
    }

    /// Removes the peers that `picks` selects, with their connections. Returns the packets lost.
    pub fn remove(&mut self, mut picks: impl FnMut(UdQp, &Peer) -> bool) -> u64 {
        let removed = self.peers.extract_if(|&ud_qp, peer| picks(ud_qp, peer));
        let lost = removed.map(|(_, peer)| peer.backlog.len() as u64).sum();
        self.owners.retain(|_, ud_qp| self.peers.contains_key(ud_qp));
        lost
    }

    /// Posts a buffer that `qp` has received into again.
    pub fn receive_into(&mut self, qp: Qpn, buffer: Buffer) -> Result<()> {
        if let Some(shared) = &mut self.shared {
            return shared.recycle(buffer);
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

    /// The back-offs after the same failure, again and again.
    fn run_of(failure: ConnectFailure, now: Instant) -> impl Iterator<Item = Backoff> {
        let first = Backoff::after(None, failure, now);
        std::iter::successors(Some(first), move |&it| Some(Backoff::after(Some(it), failure, now)))
    }

    #[test]
    fn it_takes_two_silences_to_be_unreachable() {
        let now = Instant::now();
        let first = Backoff::after(
            run_of(ConnectFailure::Rejected, now).next(),
            ConnectFailure::Failed,
            now,
        );
        assert!(first.problem().is_none());
        assert!(Backoff::after(Some(first), ConnectFailure::Failed, now).problem().is_some());
    }

    #[test]
    fn only_tries_that_trouble_the_peer_back_off() {
        let now = Instant::now();
        let waits = |failure| run_of(failure, now).map(|it| (it.retry - now).as_secs_f32());
        for (wait, most) in waits(ConnectFailure::Rejected).zip([1.0, 2.0, 4.0, 8.0, 16.0, 16.0]) {
            assert!((most * 0.7..=most).contains(&wait), "{wait} s for {most} s");
        }
        assert!(waits(ConnectFailure::NoRoom).take(6).all(|wait| wait <= 1.0));
    }

    #[test]
    fn silence_is_reported_from_the_second_time_on() {
        let told = |failure| -> Vec<_> {
            run_of(failure, Instant::now()).take(2).map(|it| it.problem()).collect()
        };
        assert_eq!(told(ConnectFailure::Failed), [None, Some(IcmpError::Unresolved)]);
        assert_eq!(told(ConnectFailure::Rejected), [Some(IcmpError::Refused); 2]);
    }
}
