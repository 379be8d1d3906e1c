//! Datagram sockets: a UDP socket, which holds the port and finds each peer's QP, and a UD QP.
//!
//! The first datagrams for a peer go by UDP, behind a header with our QP's number. The peer answers
//! with its own, and the rest go from QP to QP. What a QP cannot carry still goes by UDP.

use std::collections::{HashMap, VecDeque};
use std::io::IoSlice;
use std::net::{IpAddr, Shutdown, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use softverbs_engine::Buffer;
use softverbs_engine::cm::DATAGRAM_QKEY;
use softverbs_engine::verbs::{
    Access, Address, Data, Destination, Operation, QpAttr, QpMask, QpState, QpType, Status,
};
use softverbs_engine::wire::Qpn;
use softverbs_engine::wire::roce::GRH_LEN;
use softverbs_os::{Fd, lock, source_towards};

use crate::error::{Error, Result};
use crate::queues::{Queues, Sizes};
use crate::socket::{Family, Options, Socket};
use crate::stack::{Handler, Stack};
use crate::waiting::Waiters;
use crate::wire::{self, UdpHeader};

/// librdmacm receives no more than this, header included.
const SLOT_LEN: usize = 2048;
/// After this long without a datagram from a peer, we send by UDP again: it may have a new QP.
const PEER_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_PEERS: usize = 1 << 16;
/// What a waiting datagram is charged besides its data.
const OVERHEAD: usize = 64;
/// The most UDP datagrams that are read before other sockets are served.
const BATCH: usize = 64;

struct Peer {
    /// As the UDP socket names it.
    address: SocketAddr,
    /// Our own address, as the peer sees it.
    source: SocketAddr,
    /// The address vector and the MTU, if the source is an address of the QP's port.
    path: Option<(Address, usize)>,
    /// Its QP number, and when a datagram last gave or confirmed that.
    last_seen: Option<(Qpn, Instant)>,
}

/// The UD QP, with a ring of slots for outgoing datagrams.
struct UdQp {
    queues: Queues,
    port: u8,
    outgoing: Buffer,
    slots: u32,
    next_slot: u32,
    times_full: u64,
}

#[derive(Default)]
struct State {
    options: Options,
    /// Made on first use, where the device has UD.
    ud: Option<UdQp>,
    peers: HashMap<(IpAddr, u16), Peer>,
    connected: Option<SocketAddr>,
    received: VecDeque<(SocketAddr, Vec<u8>)>,
    received_bytes: usize,
    changes: u64,
    stopped_reading: bool,
    stopped_writing: bool,
}

pub struct Datagram {
    family: Family,
    udp: Fd,
    waiters: Arc<Waiters>,
    state: Mutex<State>,
    stack: Arc<Stack>,
}

fn key(address: SocketAddr) -> (IpAddr, u16) {
    (address.ip().to_canonical(), address.port())
}

impl UdQp {
    fn new(stack: &Stack, options: &Options, port: u8) -> Result<Self> {
        let options = options.within(stack.device().limits(), 0);
        let sends = options.send_queue.min(options.send_buffer / SLOT_LEN as u32);
        let receives = options.receive_queue.min(options.receive_buffer / SLOT_LEN as u32);
        let sizes = Sizes { sends, inline: 0, receives, slot_len: GRH_LEN + SLOT_LEN };
        let queues = Queues::new(&stack.pd, QpType::Ud, sizes)?;
        for (state, mask) in [
            (QpState::Init, QpMask::PKEY_INDEX | QpMask::PORT | QpMask::QKEY),
            (QpState::Rtr, QpMask::empty()),
            (QpState::Rts, QpMask::SQ_PSN),
        ] {
            let attr = QpAttr { state, port, qkey: DATAGRAM_QKEY, ..QpAttr::default() };
            queues.qp.modify(&attr, mask | QpMask::STATE)?;
        }
        queues.fill()?;
        let outgoing = stack.pd.alloc_buffer(sends as usize * SLOT_LEN, Access::empty())?;
        Ok(Self { queues, port, outgoing, slots: sends, next_slot: 0, times_full: 0 })
    }

    fn has_room(&self) -> bool {
        self.queues.in_flight < self.slots
    }

    fn send(&mut self, to: Destination, header: &[u8], data: &[u8]) -> Result<()> {
        if !self.has_room() {
            return Err(Error::WouldBlock);
        }
        let at = self.next_slot as usize * SLOT_LEN;
        self.outgoing.write(at, header)?;
        self.outgoing.write(at + header.len(), data)?;
        self.times_full += u64::from(self.queues.in_flight + 1 == self.slots);
        self.next_slot = (self.next_slot + 1) % self.slots;
        let sges = [self.outgoing.sge(at, header.len() + data.len())];
        let operation = Operation::Datagram { to, immediate: None };
        self.queues.post(&[(0, operation, Data::Registered(&sges))])
    }
}

impl State {
    /// Keeps a datagram for the program, unless the buffer is full or the socket is connected to
    /// another peer.
    fn deliver(&mut self, from: SocketAddr, data: &[u8]) {
        if self.received_bytes < self.options.receive_buffer as usize
            && self.connected.is_none_or(|peer| key(peer) == key(from))
        {
            self.received_bytes += OVERHEAD + data.len();
            self.received.push_back((from, data.to_vec()));
            self.changes += 1;
        }
    }

    fn progress(&mut self, family: Family) -> Result<()> {
        let Some(UdQp { queues, .. }) = &mut self.ud else { return Ok(()) };
        let (mut completions, mut arrivals) = (Vec::new(), Vec::new());
        queues.poll(&mut completions)?;
        for (slot, completion) in completions {
            if let (Some(slot), Status::Success) = (slot, completion.status) {
                let mut bytes = vec![0; completion.byte_len as usize];
                queues.read_slot(slot, &mut bytes)?;
                queues.post_receive(slot)?;
                arrivals.push((completion.src_qp, bytes));
            }
        }
        for (qpn, bytes) in arrivals {
            let Some((mut from, data)) = bytes.get(GRH_LEN..).and_then(wire::parse_sender) else {
                continue;
            };
            if let Some(peer) = self.peers.get_mut(&key(from)) {
                (from, peer.last_seen) = (peer.address, Some((qpn, Instant::now())));
            }
            self.deliver(family.present(from), data);
        }
        Ok(())
    }
}

impl Datagram {
    pub fn new(stack: &Arc<Stack>, family: Family) -> Result<Arc<Self>> {
        let domain = if family == Family::V4 { AddressFamily::INET } else { AddressFamily::INET6 };
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let udp = Fd::open(|| net::socket_with(domain, SocketType::DGRAM, flags, None))?;
        let (waiters, state) = Default::default();
        let socket = Arc::new(Self { family, udp, waiters, state, stack: Arc::clone(stack) });
        stack.add_datagram(&socket.udp, Arc::<Self>::downgrade(&socket))?;
        Ok(socket)
    }

    /// The UDP socket, for its options.
    pub fn udp(&self) -> BorrowedFd<'_> {
        self.udp.as_fd()
    }

    /// Works out how to reach a new peer.
    fn resolve_peer(&self, state: &mut State, address: SocketAddr) -> Result<Peer> {
        if self.local_address()?.port() == 0 {
            self.bind(self.family.wildcard())?;
        }
        let (mut source, device) = (self.local_address()?, self.stack.device());
        if source.ip().is_unspecified() {
            source.set_ip(source_towards(address)?);
        }
        let source = SocketAddr::from(key(source));
        let mut path = None;
        for port in (1..=device.port_count()).rev().filter(|_| !self.stack.is_iwarp()) {
            let attr = device.port(port)?;
            let mut gids = attr.gids.iter().map(|entry| Some(entry.as_ref()?.gid));
            if let Some(index) = gids.position(|gid| gid == Some(source.ip().into())) {
                let vector = Address {
                    dgid: address.ip().into(),
                    sgid_index: index as u8,
                    traffic_class: state.options.traffic_class,
                    is_global: true,
                    port,
                    ..Address::default()
                };
                path = Some((vector, SLOT_LEN.min(attr.mtu.bytes() as usize)));
            }
        }
        if let (Some((vector, _)), None) = (&path, &state.ud) {
            state.ud = Some(UdQp::new(&self.stack, &state.options, vector.port)?);
            // Threads that are waiting must now watch the new CQ.
            self.waiters.wake_all();
        }
        // A QP has one port, so the peers of the others stay on UDP.
        let path =
            path.filter(|(vector, _)| state.ud.as_ref().is_some_and(|it| it.port == vector.port));
        Ok(Peer { address, source, path, last_seen: None })
    }

    /// The peer at `address`, and our QP if that can reach it.
    fn peer<'a>(
        &self,
        state: &'a mut State,
        address: SocketAddr,
    ) -> Result<(&'a mut Peer, Option<&'a mut UdQp>)> {
        if !state.peers.contains_key(&key(address)) {
            let peer = self.resolve_peer(state, address)?;
            if state.peers.len() >= MAX_PEERS {
                state.peers.clear();
            }
            state.peers.insert(key(address), peer);
        }
        let peer = state.peers.get_mut(&key(address)).ok_or(Errno::NOBUFS)?;
        let ud = state.ud.as_mut().filter(|_| peer.path.is_some());
        Ok((peer, ud))
    }

    /// Sends our QP number by UDP: with `data`, or without any as a reply.
    fn send_by_udp(&self, peer: &Peer, ours: Option<&UdQp>, data: Option<&[u8]>) -> Result<()> {
        let qpn = ours.map(|ud| ud.queues.qp.qpn());
        let header = UdpHeader { qpn, is_reply: data.is_none() }.encode(peer.source.ip());
        let parts = [IoSlice::new(&header), IoSlice::new(data.unwrap_or_default())];
        let flags = SendFlags::NOSIGNAL;
        match net::sendmsg_addr(&self.udp, &peer.address, &parts, &mut Default::default(), flags) {
            // A full buffer loses the datagram, as a full link would.
            Ok(_) | Err(Errno::AGAIN) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Sends one datagram, to the connected peer if `to` is `None`.
    pub fn send(&self, data: &[u8], to: Option<SocketAddr>) -> Result<()> {
        let state = &mut *lock(&self.state);
        let to = self.family.check(to.or(state.connected).ok_or(Errno::DESTADDRREQ)?)?;
        if state.stopped_writing {
            return Err(Errno::PIPE.into());
        }
        state.progress(self.family)?;
        let (peer, ud) = self.peer(state, to)?;
        let header = wire::encode_sender(peer.source);
        match (peer.path, peer.last_seen, ud) {
            (Some((address, mtu)), Some((qpn, last_seen)), Some(ud))
                if header.len() + data.len() <= mtu && last_seen.elapsed() < PEER_TIMEOUT =>
            {
                ud.send(Destination { address, qpn, qkey: DATAGRAM_QKEY }, &header, data)
            }
            (.., ud) => self.send_by_udp(peer, ud.as_deref(), Some(data)),
        }
    }

    /// The oldest datagram and its sender, or `None` once reading has been shut down.
    pub fn receive(&self, peek: bool) -> Result<Option<(SocketAddr, Vec<u8>)>> {
        let state = &mut *lock(&self.state);
        if state.received.is_empty() {
            state.progress(self.family)?;
        }
        match state.received.front() {
            None if state.stopped_reading => Ok(None),
            None => Err(Error::WouldBlock),
            Some(oldest) if peek => Ok(Some(oldest.clone())),
            Some((_, data)) => {
                state.received_bytes -= OVERHEAD + data.len();
                Ok(state.received.pop_front())
            }
        }
    }
}

impl Handler for Datagram {
    fn on_readable(&self) {
        let (state, mut bytes) = (&mut *lock(&self.state), vec![0; 1 << 16]);
        // What has come by the QP was probably sent earlier.
        let _ = state.progress(self.family);
        let next = |bytes: &mut [u8]| net::recvfrom(&self.udp, bytes, RecvFlags::empty());
        for _ in 0..BATCH {
            let Ok((len, _, Some(from))) = next(&mut bytes) else { break };
            let Ok(from) = SocketAddr::try_from(from) else { continue };
            let Some((header, data)) = UdpHeader::parse(&bytes[..len]) else { continue };
            if let Ok((peer, ud)) = self.peer(state, from) {
                peer.last_seen = header.qpn.map(|qpn| (qpn, Instant::now()));
                if !header.is_reply {
                    let _ = self.send_by_udp(peer, ud.as_deref(), None);
                }
            }
            if !header.is_reply {
                state.deliver(from, data);
            }
        }
        self.waiters.wake_all();
    }
}

impl Socket for Datagram {
    fn options(&self) -> Options {
        lock(&self.state).options
    }

    fn set_options(&self, options: Options) -> Result<()> {
        lock(&self.state).options = options.granted();
        Ok(())
    }

    fn bind(&self, address: SocketAddr) -> Result<()> {
        Ok(net::bind(&self.udp, &address)?)
    }

    fn connect(&self, address: SocketAddr) -> Result<()> {
        let mut state = lock(&self.state);
        net::connect(&self.udp, &self.family.check(address)?)?;
        state.connected = Some(self.peer_address()?);
        Ok(())
    }

    fn local_address(&self) -> Result<SocketAddr> {
        Ok(net::getsockname(&self.udp)?.try_into()?)
    }

    fn peer_address(&self) -> Result<SocketAddr> {
        Ok(net::getpeername(&self.udp)?.ok_or(Errno::NOTCONN)?.try_into()?)
    }

    fn shutdown(&self, how: Shutdown) -> Result<()> {
        let mut state = lock(&self.state);
        state.stopped_reading |= how != Shutdown::Write;
        state.stopped_writing |= how != Shutdown::Read;
        self.waiters.wake_all();
        Ok(())
    }

    fn readiness(&self) -> PollFlags {
        let (mut state, mut flags) = (lock(&self.state), PollFlags::empty());
        flags.set(PollFlags::ERR, state.progress(self.family).is_err());
        flags.set(PollFlags::IN, state.stopped_reading || !state.received.is_empty());
        flags.set(PollFlags::OUT, state.ud.as_ref().is_none_or(UdQp::has_room));
        flags
    }

    fn changes(&self) -> u64 {
        let state = lock(&self.state);
        state.changes + state.ud.as_ref().map_or(0, |ud| ud.times_full)
    }

    fn watch(&self, waker: &Waker) {
        let state = lock(&self.state);
        self.waiters.add(waker, state.ud.as_ref().map(|ud| &*ud.queues.cq));
    }

    fn flush(&self) -> Result<()> {
        let mut state = lock(&self.state);
        state.progress(self.family)?;
        let flushed = state.ud.as_ref().is_none_or(|ud| ud.queues.in_flight == 0);
        if flushed { Ok(()) } else { Err(Error::WouldBlock) }
    }

    fn close(&self) {
        let stopped = State { stopped_reading: true, stopped_writing: true, ..State::default() };
        *lock(&self.state) = stopped;
        self.waiters.wake_all();
    }
}
