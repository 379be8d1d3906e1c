//! The connection between two addresses: a flow, and one link after another.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use softverbs::{Completion, ConnectRequest, Event};
use softverbs_os::Fd;
use softverbs_os::mapping::Mapping;

use super::flow::Flow;
use super::journal::entries::StreamEntry;
use super::local_address::{Adapter, LocalAddress, at_port, rdma_service};
use super::message::Message;
use super::rdma_link::{RdmaLink, connect_options};
use super::store::FdStore;
use super::task::Claim;
use super::tcp_input::{Generation, Input, Stream};
use super::tcp_link::{TcpLink, socket_at};
use super::{Source, Sources};
use crate::shared::CongestionMap;
use crate::wire::{CONGESTION_MAP, Frame, Header, PORT, PROBE_PORT, PrivateData};
use crate::{ConnectionReport, LinkState, Result, Transport};

/// The delay before a reconnect is random, below a ceiling that doubles from the first to the
/// second.
const BACKOFF: (Duration, Duration) = (Duration::from_millis(1), Duration::from_secs(1));
/// How long connecting may take, besides twice that ceiling.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// When the peer's request meets our own, ours has crossed it if it is younger than this, and is
/// otherwise taken to be lost.
const CROSSING_WINDOW: Duration = Duration::from_millis(200);
/// A link whose send queue is full is woken by a completion. It is polled this often in case that
/// was missed.
const STALL_POLL_INTERVAL: Duration = Duration::from_millis(50);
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

enum TransportLink {
    Down,
    Rdma(Box<RdmaLink>),
    Tcp(TcpLink),
}

pub struct Connection {
    pub ends: Ends,
    pub laddr: Rc<LocalAddress>,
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
    store: Rc<FdStore>,
    link: TransportLink,
    /// When the attempt began, or while there is none, when the next may.
    since: Instant,
    ceiling: Duration,
    /// How far the flow had come when the last link ended.
    progress: (u64, u64, u64),
    /// A link is to be made although nothing is queued, as when the higher address asks for one
    /// over TCP.
    is_link_wanted: bool,
}

impl Connection {
    pub fn new(
        ends: Ends,
        flow: Flow,
        (laddr, peer_map): (Rc<LocalAddress>, Rc<PeerMap>),
        store: Rc<FdStore>,
    ) -> Self {
        Self {
            ends,
            laddr,
            peer_map,
            flow,
            inputs: VecDeque::new(),
            frames: Vec::new(),
            connects: 0,
            resets: 0,
            noted: (LinkState::Down, 0),
            index: 0,
            store,
            link: TransportLink::Down,
            since: Instant::now(),
            ceiling: BACKOFF.0,
            progress: (0, 0, 0),
            is_link_wanted: false,
        }
    }

    pub fn state(&self) -> LinkState {
        match &self.link {
            TransportLink::Down => LinkState::Down,
            TransportLink::Rdma(link) if link.is_up => LinkState::Up,
            TransportLink::Tcp(link) if link.is_up => LinkState::Up,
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
        self.laddr.rdma.get().map(|(adapter, _)| adapter)
    }

    /// Does what is due, and returns when more will be if nothing happens.
    pub fn advance(&mut self, poller: &Sources) -> Option<Instant> {
        let outcome = match &mut self.link {
            TransportLink::Down if self.flow.len() == 0 && !self.is_link_wanted => return None,
            TransportLink::Down if Instant::now() < self.since => return Some(self.since),
            TransportLink::Down => {
                self.connect(poller).ok_or(Errno::NOTCONN).map(|()| Some(self.since))
            }
            TransportLink::Rdma(link) => {
                let is_stalled =
                    link.is_up && !link.is_broken && link.transmit(&mut self.flow, &self.laddr);
                let due = if is_stalled {
                    Some(Instant::now() + STALL_POLL_INTERVAL)
                } else {
                    self.flow.next_ack()
                };
                if link.is_broken { Err(Errno::CONNRESET) } else { Ok(due.filter(|_| link.is_up)) }
            }
            TransportLink::Tcp(link) if link.is_up => link.transmit(&mut self.flow, &self.laddr),
            TransportLink::Tcp(_) => self.await_answer(),
        };
        outcome.unwrap_or_else(|_| {
            self.end_link();
            Some(if self.inputs.is_empty() { self.since } else { Instant::now() })
        })
    }

    fn timeout(&self) -> Duration {
        CONNECT_TIMEOUT + 2 * self.ceiling
    }

    fn connect(&mut self, poller: &Sources) -> Option<()> {
        let Ends { local, remote, transport, service_type } = self.ends;
        let peer = self.laddr.peer(remote, PORT);
        (self.since, self.is_link_wanted) = (Instant::now(), false);
        self.link = match transport {
            Transport::Rdma => {
                let link = RdmaLink::new(self.adapter()?, self.index as u64).ok()?;
                let private =
                    PrivateData::new(service_type, self.flow.received()).to_bytes(local, remote);
                let options = connect_options(&private, self.timeout());
                let options = options.source(self.laddr.address).traffic_class(service_type);
                link.queue_pair.start_connect(rdma_service(peer), &options).ok()?;
                TransportLink::Rdma(Box::new(link))
            }
            Transport::Tcp => {
                let socket = socket_at(self.laddr.address).ok()?;
                let link = self.tcp_link(socket, self.is_lower(), poller).ok()?;
                if link.connect(peer).is_err() {
                    link.stream.shut_down();
                    return None;
                }
                TransportLink::Tcp(link)
            }
        };
        Some(())
    }

    /// `carries_messages` is false for a link that only asks the peer to connect.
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
        let link = TcpLink::new(input.open(self.store.park(socket)?), Some(order))?;
        self.inputs.push_back(input);
        Ok(link)
    }

    pub fn is_link_of(&self, input: &Input) -> bool {
        matches!(&self.link, TransportLink::Tcp(link) if link.input == Some(input.entry().order))
    }

    /// Queues a message of the keeper's own between two ports.
    pub fn send_empty(&mut self, source: u16, destination: u16) -> Result<()> {
        let (journal, from) = (self.flow.journal().clone(), at_port(self.laddr.address, source));
        let to = self.laddr.peer(self.ends.remote, destination);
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

    /// Reconnects to a peer that had a link to the last keeper, since it may take seconds to notice
    /// the loss.
    pub fn resume(&mut self) {
        self.is_link_wanted |= self.flow.was_up() && self.state() == LinkState::Down;
    }

    /// Follows a TCP connect. The higher address only connects in order to make the peer connect
    /// back.
    fn await_answer(&mut self) -> Result<Option<Instant>> {
        let (is_lower, limit) = (self.is_lower(), self.since + self.timeout());
        let TransportLink::Tcp(link) = &mut self.link else { return Ok(None) };
        match link.is_answered()? {
            false if Instant::now() < limit => Ok(Some(limit)),
            true if is_lower => {
                (link.is_up, self.is_link_wanted) = (true, false);
                self.connects += 1;
                Ok(Some(self.since))
            }
            // Linux takes no notice of a connection that ends before it has been accepted.
            true if link.is_open() && Instant::now() < limit => Ok(Some(limit)),
            _ => Err(Errno::TIMEDOUT),
        }
    }

    pub fn end_link(&mut self) {
        if let TransportLink::Tcp(link) = &mut self.link {
            // A peer that has ended might not know these for repeats.
            link.retire(&mut self.flow);
        }
        self.resets += u64::from(self.state() == LinkState::Up);
        // A link that has delivered something resets the backoff.
        let progress = (self.flow.acknowledged, self.flow.received(), self.flow.settled);
        if std::mem::replace(&mut self.progress, progress) != progress {
            self.ceiling = BACKOFF.0;
        }
        match std::mem::replace(&mut self.link, TransportLink::Down) {
            TransportLink::Down => {}
            TransportLink::Rdma(link) => link.close(&mut self.flow),
            TransportLink::Tcp(link) => link.stream.shut_down(),
        }
        self.on_stream_event();
        self.flow.rewind();
        self.since = Instant::now() + self.ceiling.mul_f64(fastrand::f64());
        self.ceiling = (2 * self.ceiling).min(BACKOFF.1);
    }

    /// Has an RDMA link flush its work, and so end once what has arrived has been taken.
    pub fn interrupt(&mut self) {
        match &self.link {
            TransportLink::Rdma(link) => _ = link.queue_pair.disconnect(),
            TransportLink::Tcp(_) => self.end_link(),
            TransportLink::Down => {}
        }
    }

    pub fn withdraw(&mut self, picks: impl Fn(u16, &Claim) -> bool) {
        self.flow.withdraw(&picks);
        if let TransportLink::Rdma(link) = &mut self.link {
            link.withdraw(picks);
        }
    }

    pub fn on_completion(&mut self, completion: Completion) {
        if let TransportLink::Rdma(link) = &mut self.link {
            self.frames.extend(link.on_completion(completion, &mut self.flow));
        }
    }

    /// Returns whether the event is about its link.
    pub fn on_event(&mut self, adapter: &Rc<Adapter>, event: &Event) -> bool {
        let is_on_adapter = self.adapter().is_some_and(|ours| Rc::ptr_eq(ours, adapter));
        let TransportLink::Rdma(link) = &mut self.link else { return false };
        if !is_on_adapter || event.queue_pair() != Some(link.queue_pair.number()) {
            return false;
        }
        match event {
            Event::Connected(_) => {
                let peer = link.queue_pair.peer();
                let private = peer
                    .and_then(|it| PrivateData::parse(&it.private_data, self.ends.local.is_ipv6()));
                self.flow.acknowledge(private.map_or(0, |private| private.ack));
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
        self.state() == LinkState::Connecting
            && self.is_lower()
            && self.since.elapsed() < CROSSING_WINDOW
    }

    /// A request shows that the peer has given up any earlier link.
    pub fn accept(&mut self, request: ConnectRequest, private: PrivateData) -> Option<()> {
        self.end_link();
        let link = RdmaLink::new(self.adapter()?, self.index as u64).ok()?;
        let ours = PrivateData::new(self.ends.service_type, self.flow.received());
        let ours = PrivateData { version: private.common_version()?, ..ours };
        let connect_options =
            connect_options(&ours.to_bytes(self.ends.local, self.ends.remote), self.timeout());
        link.queue_pair.start_accept(request, &connect_options).ok()?;
        self.link = TransportLink::Rdma(Box::new(link));
        Some(())
    }

    pub fn on_accepted(&mut self, socket: Fd, poller: &Sources) -> Option<()> {
        if self.is_lower() {
            // If the peer has restarted, sending on the old link shows that.
            (self.is_link_wanted, self.flow.is_map_due) = (true, true);
            if self.state() == LinkState::Down {
                self.since = Instant::now();
            }
            return None;
        }
        self.end_link();
        let mut link = self.tcp_link(socket, true, poller).ok()?;
        link.is_up = true;
        self.link = TransportLink::Tcp(link);
        self.connects += 1;
        Some(())
    }

    pub fn on_stream_event(&mut self) {
        self.inputs.iter_mut().for_each(|input| input.may_have_more = true);
    }
}
