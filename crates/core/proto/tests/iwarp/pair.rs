//! A device with one region, a QP on it, and two of those joined.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;

use softverbs_proto::iwarp::{
    Closed, Depths, Initiator, Negotiated, Options, Pipe, Request, Stream,
};
use softverbs_proto::time::Time;
use softverbs_proto::verbs::{
    Access, Completion, Core, Data, Host, KeyError, Memory, Operation, PdId, Place, QpAttr, QpCaps,
    QpEvent, QpMask, QpSpec, QpState, QpType, Queue, Receive, Region, Remote, SendFlags,
    SendRequest, Sge, Status,
};
use softverbs_volatile::{VolatileSlice, VolatileSliceMut};
use softverbs_wire::iwarp::{Frame, Framing, Header, Kind};
use softverbs_wire::roce::AtomicOp;
use softverbs_wire::{Key, Qpn};

pub const SIZE: usize = 1 << 20;
/// Three keys to the same memory.
pub const KEY: Key = Key(0x100);
pub const LOCAL_KEY: Key = Key(0x200);
pub const FOREIGN_KEY: Key = Key(0x300);
pub const SEND: Operation = Operation::Send { immediate: None };

pub const fn at(addr: u64) -> Remote {
    Remote { addr, rkey: KEY }
}

#[derive(Debug, Default, PartialEq)]
pub struct Device {
    pub memory: RefCell<Vec<u8>>,
    pub sends: RefCell<Vec<Completion>>,
    pub receives: RefCell<Vec<Completion>>,
    pub events: RefCell<Vec<QpEvent>>,
    invalidated: Cell<bool>,
}

impl Device {
    fn locate(&self, place: &Place, len: usize) -> Result<std::ops::Range<usize>, KeyError> {
        let (pd, access) = match place.key {
            KEY if !self.invalidated.get() => (PdId(0), Access::all()),
            LOCAL_KEY => (PdId(0), Access::LOCAL_WRITE),
            FOREIGN_KEY => (PdId(1), Access::all()),
            _ => return Err(KeyError::Unknown),
        };
        let region = Region { pd, access, iova: 0, len: SIZE as u64 };
        let start = region.locate(place, len as u64)? as usize;
        Ok(start..start + len)
    }
}

impl Memory for Device {
    fn check(&self, place: &Place, len: u64) -> Result<(), KeyError> {
        self.locate(place, len as usize).map(drop)
    }

    fn read(&self, place: &Place, mut into: VolatileSliceMut<'_>) -> Result<(), KeyError> {
        into.copy_from(&self.memory.borrow()[self.locate(place, into.len())?]);
        Ok(())
    }

    fn write(&self, place: &Place, data: VolatileSlice<'_>) -> Result<(), KeyError> {
        data.copy_to(&mut self.memory.borrow_mut()[self.locate(place, data.len())?]);
        Ok(())
    }

    fn atomic(&self, place: &Place, op: AtomicOp) -> Result<u64, KeyError> {
        let mut word = [0; 8];
        self.read(place, word.as_mut_slice().into())?;
        let old = u64::from_ne_bytes(word);
        let new = match op {
            AtomicOp::FetchAdd { add } => old.wrapping_add(add),
            AtomicOp::CompareSwap { compare, swap } if compare == old => swap,
            AtomicOp::CompareSwap { .. } => old,
        };
        self.write(place, new.to_ne_bytes()[..].into()).map(|()| old)
    }

    fn invalidate(&self, _: PdId, key: Key) -> Result<(), KeyError> {
        (key == KEY).then(|| self.invalidated.set(true)).ok_or(KeyError::Rights)
    }
}

impl Host for Device {
    fn complete(&self, queue: Queue, completion: &Completion) -> u64 {
        if queue == Queue::Send { &self.sends } else { &self.receives }
            .borrow_mut()
            .push(*completion);
        0
    }

    fn polled(&self) -> u64 {
        1
    }

    fn take_shared_receive(&self, _: &mut Receive) -> bool {
        false
    }

    fn raise(&self, event: QpEvent) {
        self.events.borrow_mut().push(event);
    }

    fn now(&self) -> Time {
        Time::default()
    }

    fn wake_at(&self, _: Time) {}
}

#[derive(Debug, Default)]
pub struct Socket {
    pub incoming: VecDeque<u8>,
    pub outgoing: Vec<u8>,
    /// The most bytes that successive calls move. With none given, there is no limit.
    pub limits: VecDeque<usize>,
    pub closed: Option<Closed>,
}

impl Socket {
    fn limit(&mut self, wanted: usize) -> usize {
        self.limits.rotate_left(self.limits.len().min(1));
        self.limits.back().map_or(wanted, |&limit| limit.min(wanted))
    }
}

impl Pipe for Socket {
    fn send(&mut self, bytes: &[u8]) -> Result<usize, Closed> {
        let len = self.limit(bytes.len());
        self.outgoing.extend(&bytes[..len]);
        self.closed.map_or(Ok(len), Err)
    }

    fn receive(&mut self, into: &mut [u8]) -> Result<usize, Closed> {
        assert!(!into.is_empty(), "an empty read looks like the end of the stream");
        let len = self.limit(into.len());
        match (self.closed, self.incoming.is_empty()) {
            (Some(closed), true) => Err(closed),
            _ => Ok(std::io::Read::read(&mut self.incoming, &mut into[..len]).unwrap()),
        }
    }
}

pub struct Side {
    pub device: Device,
    pub core: Core,
    pub stream: Stream,
    pub socket: Socket,
    /// Everything that the peer has been given.
    pub sent: Vec<u8>,
}

impl Side {
    fn new(terms: Negotiated, seed: usize) -> Self {
        let memory = (0..SIZE).map(|at| (at * seed % 251) as u8).collect();
        let device = Device { memory: RefCell::new(memory), ..Device::default() };
        let caps = QpCaps {
            max_send_wr: 64,
            max_recv_wr: 64,
            max_send_sge: 2,
            max_recv_sge: 2,
            max_inline_data: 0,
        };
        let mut core = Core::new(QpSpec {
            qpn: Qpn::new(2),
            kind: QpType::Rc,
            pd: PdId(0),
            caps,
            signal_all: true,
            uses_srq: false,
            max_read_depth: 128,
        })
        .unwrap();
        let mask = QpMask::STATE | QpMask::PKEY_INDEX | QpMask::PORT | QpMask::ACCESS_FLAGS;
        core.modify(&device, &QpAttr { state: QpState::Init, ..QpAttr::default() }, mask).unwrap();
        let stream = Stream::new(terms, &mut core, &device);
        Self { device, core, stream, socket: Socket::default(), sent: Vec::new() }
    }

    /// Posts a request whose buffer is cut in two entries.
    pub fn post(&mut self, operation: Operation, addr: u64, len: u32) {
        self.post_with(operation, &halves(addr, len), SendFlags::empty());
    }

    pub fn post_with(&mut self, operation: Operation, sges: &[Sge], flags: SendFlags) {
        let wr_id = self.core.sq.posted();
        let request = SendRequest { wr_id, operation, flags, data: Data::Registered(sges) };
        self.core.post_send(&self.device, &request).unwrap();
        self.transmit();
    }

    pub fn post_recv(&mut self, addr: u64, len: u32) {
        self.core.post_recv(&self.device, addr, &halves(addr, len)).unwrap();
    }

    pub fn transmit(&mut self) {
        self.stream.transmit(&mut self.core, &self.device, &mut self.socket);
    }

    pub fn receive(&mut self) -> bool {
        self.stream.receive(&mut self.core, &self.device, &mut self.socket)
    }

    /// Hands this side a segment as if its peer, which uses no markers, had sent it.
    pub fn inject(&mut self, header: Header, payload: &[u8]) {
        let (mut framing, len) = (Framing::new(true, false), header.size() + payload.len());
        let mut fpdu = vec![0; framing.wire_len(len)];
        header.write(Framing::ulpdu(&mut fpdu, len)).copy_from_slice(payload);
        framing.seal(&mut fpdu, len);
        self.socket.incoming.extend(fpdu);
    }

    /// What this side has sent, decoded by the rules that `terms` give its peer.
    pub fn segments(&self) -> Vec<(Header, Vec<u8>)> {
        let terms = self.stream.terms();
        let mut framing = Framing::new(terms.crc, terms.sends_markers);
        let mut bytes = [&self.sent[..], &self.socket.outgoing].concat();
        let (mut segments, mut done) = (Vec::new(), 0);
        while let Some((ulpdu, len)) = framing.open(&mut bytes[done..]).unwrap() {
            let (header, payload) = Header::parse(ulpdu).unwrap();
            segments.push((header, payload.to_vec()));
            done += len;
        }
        segments
    }

    pub fn bytes(&self, addr: u64, len: u32) -> Vec<u8> {
        self.device.memory.borrow()[addr as usize..][..len as usize].to_vec()
    }

    pub fn word(&self, addr: u64) -> u64 {
        u64::from_ne_bytes(self.bytes(addr, 8).try_into().unwrap())
    }

    pub fn set_word(&self, addr: usize, value: u64) {
        self.device.memory.borrow_mut()[addr..][..8].copy_from_slice(&value.to_ne_bytes());
    }

    pub fn statuses(&self) -> Vec<Status> {
        self.device.sends.borrow().iter().map(|completion| completion.status).collect()
    }

    pub fn receives(&self) -> Vec<Completion> {
        self.device.receives.borrow().clone()
    }

    fn step(&mut self, peer: &mut Self) -> bool {
        self.receive();
        self.transmit();
        let busy = self.stream.is_blocked() || !self.socket.outgoing.is_empty();
        self.sent.extend(&self.socket.outgoing);
        peer.socket.incoming.extend(&std::mem::take(&mut self.socket.outgoing));
        busy || (self.stream.ending().is_none() && !self.socket.incoming.is_empty())
    }
}

fn halves(addr: u64, len: u32) -> [Sge; 2] {
    let second = Sge { addr: addr + u64::from(len / 2), len: len - len / 2, lkey: KEY };
    [Sge { addr, len: len / 2, lkey: KEY }, second]
}

/// The terms of the initiator and of the responder.
pub fn negotiate(client: (Options, Depths), server: (Options, Depths)) -> (Negotiated, Negotiated) {
    let mut initiator = Initiator::new(client.0, client.1, b"");
    let request = loop {
        match Request::new(server.0, &Frame::parse(Kind::Request, &initiator.request()).unwrap()) {
            Ok(request) => break request,
            Err(_) => assert!(initiator.fall_back()),
        }
    };
    let (reply, terms) = request.accept(server.1, b"");
    (initiator.conclude(&Frame::parse(Kind::Reply, &reply).unwrap()), terms)
}

pub struct Pair {
    pub client: Side,
    pub server: Side,
}

impl Pair {
    /// Nothing has been sent yet.
    pub fn start(client: Options, server: Options, depth: u8) -> Self {
        let depths = Depths { ird: depth, ord: depth };
        let (client, server) = negotiate((client, depths), (server, depths));
        Self { client: Side::new(client, 3), server: Side::new(server, 7) }
    }

    pub fn connected() -> Self {
        let mut pair = Self::start(Options::default(), Options::default(), 4);
        pair.settle();
        pair
    }

    pub fn settle(&mut self) {
        while self.client.step(&mut self.server) | self.server.step(&mut self.client) {}
    }
}
