//! The connection between two addresses: a flow, and one link after another.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use softverbs::{Completion, ConnectRequest, Event};
use softverbs_os::Fd;
use softverbs_os::mapping::Mapping;

use super::anchor::Anchor;
use super::flow::Flow;
use super::home::{Adapter, Home, at_port, rdma_service};
use super::journal::entries::StreamEntry;
use super::message::Message;
use super::rdma_link::{RdmaLink, terms};
use super::task::Claim;
use super::tcp_input::{Generation, Input, Stream};
use super::tcp_link::{TcpLink, socket_at};
use super::{Source, Sources};
use crate::shared::CongestionMap;
use crate::wire::{CONGESTION_MAP, Frame, Greeting, Header, PORT, PROBE_PORT};
use crate::{ConnectionReport, LinkState, Result, Transport};

/// The pause before an attempt is random, below a ceiling that doubles between these.
const PAUSES: (Duration, Duration) = (Duration::from_millis(1), Duration::from_secs(1));
/// How long an attempt may take, besides twice that ceiling.
const ATTEMPT: Duration = Duration::from_secs(2);
/// An attempt this young is taken to have crossed the peer's, and an older one to be lost.
const CROSSING: Duration = Duration::from_millis(200);
/// A link without room is woken by a completion. This is for when that has been missed.
const STALL: Duration = Duration::from_millis(50);
/// How long messages wait for the answer to a probe.
const PROBE_TIMEOUT: Duration = Duration::from_secs(1);
/// No TCP link is made while the input of this many is still to be taken.
const MAX_INPUTS: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Ends {
    pub local: IpAddr,
    pub remote: IpAddr,
    pub transport: Transport,
    pub service_type: u8,
}

/// Another host's congestion map, which all connections to it and all senders share.
pub type PeerMap = (Mapping<CongestionMap>, Fd);

enum Link {
    Down,
    Rdma(Box<RdmaLink>),
    Tcp(TcpLink),
}

pub struct Connection {
    pub ends: Ends,
    pub home: Rc<Home>,
    pub peer_map: Rc<PeerMap>,
    pub flow: Flow,
    /// What has arrived by RDMA, and by each TCP link, for the keeper to take.
    pub frames: Vec<Frame>,
    pub inputs: VecDeque<Input>,
    /// How often a link has come up, and how often one that was up has ended.
    pub connects: u64,
    pub resets: u64,
    /// Its state and `resets` when the keeper last looked.
    pub noted: (LinkState, u64),
    pub index: usize,
    anchor: Rc<Anchor>,
    link: Link,
    /// When the attempt began, or while there is none, when the next may.
    since: Instant,
    ceiling: Duration,
    /// How far the flow had come when the last link ended.
    progress: (u64, u64, u64),
    /// A link is wanted though there is nothing to send, as by a peer that may not own one over TCP.
    is_invited: bool,
}

impl Connection {
    pub fn new(
        ends: Ends,
        flow: Flow,
        (home, peer_map): (Rc<Home>, Rc<PeerMap>),
        anchor: Rc<Anchor>,
    ) -> Self {
        Self {
            ends,
            home,
            peer_map,
            flow,
            inputs: VecDeque::new(),
            frames: Vec::new(),
            connects: 0,
            resets: 0,
            noted: (LinkState::Down, 0),
            index: 0,
            anchor,
            link: Link::Down,
            since: Instant::now(),
            ceiling: PAUSES.0,
            progress: (0, 0, 0),
            is_invited: false,
        }
    }

    pub fn state(&self) -> LinkState {
        match &self.link {
            Link::Down => LinkState::Down,
            Link::Rdma(link) if link.is_up => LinkState::Up,
            Link::Tcp(link) if link.is_up => LinkState::Up,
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
            next_sent: self.flow.next_sequence(),
            next_received: self.flow.received().wrapping_add(1),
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
    pub fn advance(&mut self, poller: &Sources) -> Option<Instant> {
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
            Link::Tcp(link) if link.is_up => link.pump(&mut self.flow, &self.home),
            Link::Tcp(_) => self.await_answer(),
        };
        outcome.unwrap_or_else(|_| {
            self.end_link();
            Some(if self.inputs.is_empty() { self.since } else { Instant::now() })
        })
    }

    fn patience(&self) -> Duration {
        ATTEMPT + 2 * self.ceiling
    }

    fn dial(&mut self, poller: &Sources) -> Option<()> {
        let Ends { local, remote, transport, service_type } = self.ends;
        let peer = self.home.peer(remote, PORT);
        (self.since, self.is_invited) = (Instant::now(), false);
        self.link = match transport {
            Transport::Rdma => {
                let link = RdmaLink::new(self.adapter()?, self.index as u64).ok()?;
                let greeting =
                    Greeting::new(service_type, self.flow.received()).to_bytes(local, remote);
                let terms = terms(&greeting, self.patience()).source(self.home.address);
                link.queue_pair
                    .start_connect(rdma_service(peer), &terms.traffic_class(service_type))
                    .ok()?;
                Link::Rdma(Box::new(link))
            }
            Transport::Tcp => {
                let link = self
                    .tcp_link(socket_at(self.home.address).ok()?, self.is_lower(), poller)
                    .ok()?;
                if link.dial(peer).is_err() {
                    link.stream.shut_down();
                    return None;
                }
                Link::Tcp(link)
            }
        };
        Some(())
    }

    /// `carries_messages` is false for a link that only asks the peer to dial.
    fn tcp_link(
        &mut self,
        socket: Fd,
        carries_messages: bool,
        poller: &Sources,
    ) -> Result<TcpLink> {
        poller.add(&socket, Source::Stream, self.index)?;
        if !carries_messages {
            return TcpLink::new(Stream::new(Rc::new(socket)), None);
        }
        if self.inputs.len() >= MAX_INPUTS {
            return Err(Errno::NOBUFS);
        }
        let order = self.inputs.back().map_or(0, |last| last.entry().order + 1);
        let (connection, inode) = (self.flow.serial(), rustix::fs::fstat(&socket)?.st_ino);
        let entry = StreamEntry { connection, order, inode, ..Default::default() };
        let mut input = Input::create(self.flow.journal(), entry)?;
        let link = TcpLink::new(input.open(self.anchor.park(socket)?), Some(order))?;
        self.inputs.push_back(input);
        Ok(link)
    }

    pub fn is_link_of(&self, input: &Input) -> bool {
        matches!(&self.link, Link::Tcp(link) if link.input == Some(input.entry().order))
    }

    /// Queues a message of the keeper's own between two ports.
    pub fn send_empty(&mut self, source: u16, destination: u16) -> Result<()> {
        let (journal, from) = (self.flow.journal().clone(), at_port(self.home.address, source));
        let to = self.home.peer(self.ends.remote, destination);
        journal.atomically(|| Message::empty(&journal, from, to).map(|it| self.flow.push(it)))
    }

    /// Learns the peer's generation from the input, whose first frame has `header`, or asks for it.
    /// Returns until when that frame is to wait for the answer.
    ///
    /// A restarted peer marks its messages as retransmitted if its first link has broken, and they
    /// then look like repeats. Linux may put its probe behind them, or send none unasked.
    pub fn await_generation(&mut self, input: &Input, header: &Header) -> Option<Instant> {
        let is_settled = input.generation.get() == Generation::Settled;
        let is_suspect = !is_settled && self.flow.is_repeat(header) && self.flow.knows_generation();
        let ahead = input.headers().flatten().take_while(|_| is_suspect);
        let mut probes = ahead.filter_map(|(header, _)| header.generation());
        if let Some(generation) = header.generation().or_else(|| probes.next()) {
            self.flow.note_generation(generation);
            input.generation.set(Generation::Settled);
        }
        let deadline = match input.generation.get() {
            Generation::Unknown if header.flags != CONGESTION_MAP => {
                if self.is_link_of(input) {
                    let _ = self.send_empty(PROBE_PORT, 0);
                }
                let deadline = Instant::now() + PROBE_TIMEOUT;
                input.generation.set(Generation::AwaitedUntil(deadline));
                deadline
            }
            Generation::AwaitedUntil(deadline) => deadline,
            _ => return None,
        };
        let waits = is_suspect && !input.is_exhausted() && Instant::now() < deadline;
        if is_suspect && !waits {
            input.generation.set(Generation::Settled);
        }
        waits.then_some(deadline)
    }

    /// Tells a peer that had a link to the last keeper, which it may not miss for seconds.
    pub fn resume(&mut self) {
        self.is_invited |= self.flow.was_up() && self.state() == LinkState::Down;
    }

    /// For the higher address an answer is all that was wanted: the peer will now dial.
    fn await_answer(&mut self) -> Result<Option<Instant>> {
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
            true if link.is_open() && Instant::now() < limit => Ok(Some(limit)),
            _ => Err(Errno::TIMEDOUT),
        }
    }

    pub fn end_link(&mut self) {
        if let Link::Tcp(link) = &mut self.link {
            // A peer that has ended might not know these for repeats.
            link.retire(&mut self.flow);
        }
        self.resets += u64::from(self.state() == LinkState::Up);
        // A link that has got something across ends a series of failures.
        let progress = (self.flow.acknowledged, self.flow.received(), self.flow.settled);
        if std::mem::replace(&mut self.progress, progress) != progress {
            self.ceiling = PAUSES.0;
        }
        match std::mem::replace(&mut self.link, Link::Down) {
            Link::Down => {}
            Link::Rdma(link) => link.close(&mut self.flow),
            Link::Tcp(link) => link.stream.shut_down(),
        }
        self.on_stream_event();
        self.flow.rewind();
        self.since = Instant::now() + self.ceiling.mul_f64(fastrand::f64());
        self.ceiling = (2 * self.ceiling).min(PAUSES.1);
    }

    /// Has an RDMA link flush its work, and so end once what has arrived has been taken.
    pub fn interrupt(&mut self) {
        match &self.link {
            Link::Rdma(link) => _ = link.queue_pair.disconnect(),
            Link::Tcp(_) => self.end_link(),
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
        self.end_link();
        let link = RdmaLink::new(self.adapter()?, self.index as u64).ok()?;
        let ours = Greeting::new(self.ends.service_type, self.flow.received());
        let ours = Greeting { version: greeting.common_version()?, ..ours };
        let terms = terms(&ours.to_bytes(self.ends.local, self.ends.remote), self.patience());
        link.queue_pair.start_accept(request, &terms).ok()?;
        self.link = Link::Rdma(Box::new(link));
        Some(())
    }

    pub fn on_call(&mut self, socket: Fd, poller: &Sources) -> Option<()> {
        if self.is_lower() {
            // If the peer has restarted, sending on the old link shows that.
            (self.is_invited, self.flow.is_map_due) = (true, true);
            if self.state() == LinkState::Down {
                self.since = Instant::now();
            }
            return None;
        }
        self.end_link();
        let mut link = self.tcp_link(socket, true, poller).ok()?;
        link.is_up = true;
        self.link = Link::Tcp(link);
        self.connects += 1;
        Some(())
    }

    pub fn on_stream_event(&mut self) {
        self.inputs.iter_mut().for_each(|input| input.may_have_more = true);
    }
}
