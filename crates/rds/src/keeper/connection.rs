//! The connection between two addresses: a flow, and one link after another.

use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use softverbs::{Completion, ConnectRequest, Event};

use super::flow::Flow;
use super::home::{Adapter, Home, rdma_service};
use super::letter::Claim;
use super::rdma_link::{RdmaLink, terms};
use super::tcp_link::TcpLink;
use super::{Poller, Source};
use crate::shared::{CongestionMap, Shared};
use crate::wire::{Frame, Greeting, PORT};
use crate::{ConnectionReport, LinkState, Transport};

/// The pause before an attempt is random, below a ceiling that doubles between these.
const PAUSES: (Duration, Duration) = (Duration::from_millis(1), Duration::from_secs(1));
/// How long an attempt may take, besides twice that ceiling.
const ATTEMPT: Duration = Duration::from_secs(2);
/// An attempt this young is taken to have crossed the peer's, and an older one to be lost.
const CROSSING: Duration = Duration::from_millis(200);
/// A link without room is woken by a completion. This is for when that has been missed.
const STALL: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Ends {
    pub local: IpAddr,
    pub remote: IpAddr,
    pub transport: Transport,
    pub service_type: u8,
}

/// Another host's congestion map, which all connections to it and all senders share.
pub type PeerMap = (Shared<CongestionMap>, OwnedFd);

enum Link {
    Down,
    Rdma(RdmaLink),
    Tcp(TcpLink),
}

pub struct Connection {
    pub ends: Ends,
    pub home: Rc<Home>,
    pub peer_map: Rc<PeerMap>,
    pub flow: Flow,
    /// What has arrived, for the keeper to take.
    pub frames: Vec<Frame>,
    /// How often a link has come up, and how often one that was up has ended.
    pub connects: u64,
    pub resets: u64,
    /// Its state and `resets` when the keeper last looked.
    pub noted: (LinkState, u64),
    index: usize,
    link: Link,
    /// When the attempt began, or while there is none, when the next may.
    since: Instant,
    ceiling: Duration,
    /// How far the flow had come when the last link ended.
    progress: (u64, u64, u64),
    /// A peer that may not own a TCP connection has asked for one.
    is_invited: bool,
}

impl Connection {
    pub fn new(index: usize, ends: Ends, home: Rc<Home>, peer_map: Rc<PeerMap>) -> Self {
        Self {
            ends,
            home,
            peer_map,
            flow: Flow::new(),
            frames: Vec::new(),
            connects: 0,
            resets: 0,
            noted: (LinkState::Down, 0),
            index,
            link: Link::Down,
            since: Instant::now(),
            ceiling: PAUSES.0,
            progress: (0, 0, 0),
            is_invited: false,
        }
    }

    pub fn state(&self) -> LinkState {
        match self.link {
            Link::Down => LinkState::Down,
            Link::Rdma(RdmaLink { is_up: true, .. }) | Link::Tcp(TcpLink { is_up: true, .. }) => {
                LinkState::Up
            }
            _ => LinkState::Connecting,
        }
    }

    pub fn report(&self) -> ConnectionReport {
        let Ends { local, remote, transport, service_type } = self.ends;
        ConnectionReport {
            local,
            remote,
            transport,
            service_type,
            state: self.state(),
            connects: self.connects,
            next_sent: self.flow.next_sequence,
            next_received: self.flow.received.wrapping_add(1),
        }
    }

    /// The lower address owns a TCP connection, and wins when two RDMA requests cross.
    fn is_lower(&self) -> bool {
        self.ends.local < self.ends.remote
    }

    fn adapter(&self) -> Option<&Rc<Adapter>> {
        self.home.rdma.get().map(|(adapter, _)| adapter)
    }

    /// Does what is due, and returns when more will be if nothing happens.
    pub fn advance(&mut self, poller: &Poller) -> Option<Instant> {
        let outcome = match &mut self.link {
            Link::Down if self.flow.len() == 0 && !self.is_invited => return None,
            Link::Down if Instant::now() < self.since => return Some(self.since),
            Link::Down => self.dial(poller).ok_or(Errno::NOTCONN).map(|()| Some(self.since)),
            Link::Rdma(link) => {
                let is_stalled =
                    link.is_up && !link.is_broken && link.pump(&mut self.flow, &self.home);
                let due =
                    if is_stalled { Some(Instant::now() + STALL) } else { self.flow.next_ack() };
                if link.is_broken { Err(Errno::CONNRESET) } else { Ok(due.filter(|_| link.is_up)) }
            }
            Link::Tcp(link) if link.is_up => {
                link.read(&mut self.frames).and_then(|()| link.pump(&mut self.flow, &self.home))
            }
            Link::Tcp(_) => self.await_answer(),
        };
        outcome.unwrap_or_else(|error| {
            self.end_link(error != Errno::PROTO);
            Some(self.since)
        })
    }

    fn patience(&self) -> Duration {
        ATTEMPT + 2 * self.ceiling
    }

    fn dial(&mut self, poller: &Poller) -> Option<()> {
        let Ends { local, remote, transport, service_type } = self.ends;
        let peer = self.home.peer(remote, PORT);
        (self.since, self.is_invited) = (Instant::now(), false);
        self.link = match transport {
            Transport::Rdma => {
                let link = RdmaLink::new(self.adapter()?, self.index as u64).ok()?;
                let greeting =
                    Greeting::new(service_type, self.flow.received).to_bytes(local, remote);
                let terms = terms(&greeting, self.patience()).source(self.home.address);
                link.queue_pair
                    .start_connect(rdma_service(peer), &terms.traffic_class(service_type))
                    .ok()?;
                Link::Rdma(link)
            }
            Transport::Tcp => {
                let link = TcpLink::dial(self.home.address, peer).ok()?;
                poller.add(&link, Source::Stream, self.index).ok()?;
                Link::Tcp(link)
            }
        };
        Some(())
    }

    /// For the higher address an answer is all that was wanted: the peer will now dial.
    fn await_answer(&mut self) -> crate::Result<Option<Instant>> {
        let (is_lower, limit) = (self.is_lower(), self.since + self.patience());
        let Link::Tcp(link) = &mut self.link else { return Ok(None) };
        match link.is_answered()? {
            false if Instant::now() < limit => Ok(Some(limit)),
            true if is_lower => {
                (link.is_up, self.is_invited) = (true, false);
                self.connects += 1;
                Ok(Some(self.since))
            }
            // Linux takes no notice of a connection that ends before it has been accepted.
            true if link.read(&mut Vec::new()).is_ok() && Instant::now() < limit => Ok(Some(limit)),
            _ => Err(Errno::TIMEDOUT),
        }
    }

    /// `is_sound` is false if what the link still holds makes no sense.
    pub fn end_link(&mut self, is_sound: bool) {
        self.resets += u64::from(self.state() == LinkState::Up);
        // A link that has got something across ends a series of failures.
        let progress = (self.flow.acknowledged, self.flow.received, self.flow.settled);
        if std::mem::replace(&mut self.progress, progress) != progress {
            self.ceiling = PAUSES.0;
        }
        match std::mem::replace(&mut self.link, Link::Down) {
            Link::Down => {}
            Link::Rdma(link) => link.close(&mut self.flow),
            Link::Tcp(link) => link.close(is_sound, &mut self.frames),
        }
        self.flow.rewind();
        self.since = Instant::now() + self.ceiling.mul_f64(fastrand::f64());
        self.ceiling = (2 * self.ceiling).min(PAUSES.1);
    }

    /// Has an RDMA link flush its work, and so end once what has arrived has been taken.
    pub fn interrupt(&mut self) {
        match &self.link {
            Link::Rdma(link) => _ = link.queue_pair.disconnect(),
            Link::Tcp(_) => self.end_link(true),
            Link::Down => {}
        }
    }

    pub fn withdraw(&mut self, picks: impl Fn(u16, &Claim) -> bool) {
        self.flow.withdraw(&picks);
        if let Link::Rdma(link) = &mut self.link {
            link.withdraw(picks);
        }
    }

    pub fn on_completion(&mut self, completion: Completion) {
        if let Link::Rdma(link) = &mut self.link {
            self.frames.extend(link.on_completion(completion, &mut self.flow));
        }
    }

    /// Returns whether the event is about its link.
    pub fn on_event(&mut self, adapter: &Rc<Adapter>, event: &Event) -> bool {
        let is_on_adapter = self.adapter().is_some_and(|ours| Rc::ptr_eq(ours, adapter));
        let Link::Rdma(link) = &mut self.link else { return false };
        if !is_on_adapter || event.queue_pair() != Some(link.queue_pair.number()) {
            return false;
        }
        match event {
            Event::Connected(_) => {
                let peer = link.queue_pair.peer();
                let greeting = peer
                    .and_then(|it| Greeting::parse(&it.private_data, self.ends.local.is_ipv6()));
                self.flow.acknowledge(greeting.map_or(0, |greeting| greeting.ack));
                link.is_up = true;
                self.connects += 1;
            }
            Event::ConnectFailed(..) => link.is_broken = true,
            Event::QueuePairFailed(..) => _ = link.queue_pair.disconnect(),
            _ => {}
        }
        true
    }

    /// Whether a request of the peer's loses to our own.
    pub fn outranks_request(&self) -> bool {
        self.state() == LinkState::Connecting && self.is_lower() && self.since.elapsed() < CROSSING
    }

    /// A request shows that the peer has given up any earlier link.
    pub fn accept(&mut self, request: ConnectRequest, greeting: Greeting) -> Option<()> {
        self.end_link(true);
        let link = RdmaLink::new(self.adapter()?, self.index as u64).ok()?;
        let ours = Greeting::new(self.ends.service_type, self.flow.received);
        let ours = Greeting { version: greeting.common_version()?, ..ours };
        let terms = terms(&ours.to_bytes(self.ends.local, self.ends.remote), self.patience());
        link.queue_pair.start_accept(request, &terms).ok()?;
        self.link = Link::Rdma(link);
        Some(())
    }

    pub fn on_call(&mut self, stream: OwnedFd, poller: &Poller) -> Option<()> {
        if self.is_lower() {
            // If the peer has restarted, sending on the old link shows that.
            (self.is_invited, self.flow.is_map_due) = (true, true);
            if self.state() == LinkState::Down {
                self.since = Instant::now();
            }
            return None;
        }
        self.end_link(true);
        let link = TcpLink::new(stream, true).ok()?;
        poller.add(&link, Source::Stream, self.index).ok()?;
        self.link = Link::Tcp(link);
        self.connects += 1;
        Some(())
    }

    pub fn on_stream_event(&mut self) {
        if let Link::Tcp(link) = &mut self.link {
            link.may_have_input = true;
        }
    }
}
