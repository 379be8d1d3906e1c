//! One QP, with the machine that it runs on and the link that it sends to.

use std::time::Duration;

use softverbs_proto::ib::{Context, Link, Packet, SendError, Shape, Silence, Transport};
use softverbs_proto::verbs::{
    Access, Address, AlternatePath, Core, Discard, KeyError, MigState, ModifyError, PostError,
    QpAttr, QpCaps, QpMask, QpSpec, QpState, QpType, SendRequest, Sge,
};
use softverbs_volatile::VolatileSliceMut;
use softverbs_wire::roce::{Body, Header, ParseError, icrc};
use softverbs_wire::{Mtu, Psn, Qpn};

use crate::packet::envelope;
use crate::{CreditUse, Frame, Machine, PD};

pub const LOSSY: Shape = Shape::Lossy { window: 128 << 10 };
/// How long a node on a lossy link waits for a silent peer, unless a test says otherwise.
pub const SILENCE_TIMEOUT: Duration = Duration::from_secs(60);
pub const QKEY: u32 = 0x1111_1111;
pub const MAX_SGES: u32 = 4;
pub const MAX_INLINE: u32 = 600;

const CAPS: QpCaps = QpCaps {
    max_send_wr: 12,
    max_recv_wr: 64,
    max_send_sge: MAX_SGES,
    max_recv_sge: MAX_SGES,
    max_inline_data: MAX_INLINE,
};

/// Ordinary attributes: PSNs from 0, an MTU of 256 and a time-out of 67 ms.
pub fn attributes() -> QpAttr {
    QpAttr {
        qkey: QKEY,
        access: Access::REMOTE_WRITE | Access::REMOTE_READ | Access::REMOTE_ATOMIC,
        max_rd_atomic: 4,
        max_dest_rd_atomic: 4,
        min_rnr_timer: 12,
        timeout: 14,
        retry_cnt: 7,
        rnr_retry: 7,
        ..QpAttr::default()
    }
}

/// A link that keeps what is sent until somebody carries it.
#[derive(Debug)]
pub struct Wire {
    pub shape: Shape,
    pub silence: Silence,
    pub repairs_selectively: bool,
    /// Present if requests are under flow control.
    pub credit: Option<CreditUse>,
    /// How many more packets it takes, ACKs and NAKs aside.
    pub room: usize,
    /// It has refused a packet, and owes the transport a call.
    pub refused: bool,
    pub sent: Vec<Frame>,
    /// The responses that would outlive the node.
    pub recorded: Vec<Frame>,
    /// The number of the current path, and of the alternate one.
    pub path: u8,
    pub alternate: Option<u8>,
    /// The QP has migrated or stalled, and the CM has yet to hear of it.
    pub has_news: bool,
}

impl Link for Wire {
    fn shape(&self) -> Shape {
        self.shape
    }

    fn send(
        &mut self,
        header: &Header,
        len: u32,
        fill: impl FnOnce(VolatileSliceMut<'_>) -> Result<(), KeyError>,
    ) -> Result<(), SendError> {
        if !matches!(header.body, Body::Acknowledge(_)) {
            self.refused |= self.room == 0;
            self.room = self.room.checked_sub(1).ok_or(SendError::Full)?;
        }
        let mut header = *header;
        if let Some(credit) = self.credit.as_mut().filter(|_| !header.body.is_response()) {
            header.ack_req |= credit.spend(&header, len)? && header.service.is_reliable();
        }
        let mut payload = vec![0; len as usize];
        fill(payload.as_mut_slice().into()).map_err(SendError::Key)?;
        self.sent.push(Frame::new(&header, &payload).by(self.path));
        Ok(())
    }

    /// Takes up to seven packets, so that a burst is now taken whole and now in part.
    fn send_burst(
        &mut self,
        header: &Header,
        (len, mtu): (u32, Mtu),
        mut fill: impl FnMut(u32, VolatileSliceMut<'_>) -> Result<(), KeyError>,
    ) -> Result<u32, SendError> {
        let (count, mut sent) = (mtu.packets(len), self.send_front(header, (len, mtu), &mut fill)?);
        for done in mtu.packets(sent)..count.min(7) {
            let rest = header.of_packets(done..count, count);
            match self.send_front(&rest, (len - sent, mtu), |_, into| fill(sent, into)) {
                Ok(more) => sent += more,
                Err(_) => break,
            }
        }
        Ok(sent)
    }

    fn send_to(
        &mut self,
        _address: &Address,
        header: &Header,
        len: u32,
        fill: impl FnOnce(VolatileSliceMut<'_>) -> Result<(), KeyError>,
    ) -> Result<(), SendError> {
        self.send(header, len, fill)
    }

    fn record_response(&mut self, response: &Header) {
        self.recorded.push(Frame::new(response, &[]));
    }

    fn withdraw_response(&mut self, psn: Psn) {
        self.recorded.pop_if(|frame| frame.parse().0.psn == psn);
    }

    fn datagram_mtu(&self, _port: u8) -> Mtu {
        Mtu::B4096
    }

    fn silence(&mut self) -> Silence {
        let is_unread = self.credit.as_mut().is_some_and(CreditUse::is_unread);
        if is_unread { Silence::Unread } else { self.silence }
    }

    fn may_be_unread(&mut self) -> bool {
        self.credit.as_ref().is_some_and(CreditUse::may_be_unread)
    }

    fn is_in_doubt(&self) -> bool {
        self.credit.as_ref().is_some_and(CreditUse::is_in_doubt)
    }

    fn read_limit(&self) -> u32 {
        self.credit.as_ref().map_or(u32::MAX, CreditUse::read_limit)
    }

    fn repairs_selectively(&self) -> bool {
        self.repairs_selectively
    }

    fn migrate(&mut self) {
        self.path = self.alternate.take().expect("an armed QP has an alternate path");
        self.has_news = true;
    }

    fn note_stall(&mut self) {
        self.has_news = true;
    }
}

#[derive(Debug)]
pub struct Node {
    pub machine: Machine,
    pub wire: Wire,
    pub core: Core,
    transport: Transport,
    /// What has arrived for QP 1.
    pub mads: Vec<Frame>,
}

impl Node {
    /// A QP in the Reset state. Its peer is the node whose index differs in the lowest bit.
    pub fn new(index: usize, kind: QpType, shape: Shape) -> Self {
        let spec = QpSpec {
            qpn: Qpn::new(0x100 + index as u32),
            kind,
            pd: PD,
            caps: CAPS,
            signal_all: false,
            uses_srq: false,
            max_read_depth: 16,
        };
        let silence = match shape {
            Shape::Lossless { .. } => Silence::Alive,
            Shape::Lossy { .. } => Silence::Unexplained { floor: SILENCE_TIMEOUT },
        };
        Self {
            machine: Machine::default(),
            wire: Wire {
                shape,
                silence,
                repairs_selectively: matches!(shape, Shape::Lossy { .. }),
                credit: None,
                room: usize::MAX,
                refused: false,
                sent: Vec::new(),
                recorded: Vec::new(),
                path: 0,
                alternate: None,
                has_news: false,
            },
            core: Core::new(spec).expect("memory for the queues"),
            transport: Transport::new(kind),
            mads: Vec::new(),
        }
    }

    pub fn qpn(&self) -> Qpn {
        self.core.spec().qpn
    }

    pub fn peer_qpn(&self) -> Qpn {
        Qpn::new(self.qpn().get() ^ 1)
    }

    /// Calls the transport.
    pub fn enter<R>(
        &mut self,
        call: impl FnOnce(&mut Transport, &mut Context<'_, Machine, Wire>) -> R,
    ) -> R {
        let mut cx = Context { core: &mut self.core, host: &self.machine, link: &mut self.wire };
        call(&mut self.transport, &mut cx)
    }

    /// Makes the one transition to `state`, with the attributes that it requires.
    pub fn move_to(&mut self, state: QpState, attr: &QpAttr) {
        use QpMask as M;
        let kind = self.core.spec().kind;
        let connected = |mask| if kind == QpType::Ud { M::empty() } else { mask };
        let reliable = |mask| if kind == QpType::Rc { mask } else { M::empty() };
        let mask = match (self.core.state(), state) {
            (_, QpState::Init) if kind == QpType::Ud => M::PKEY_INDEX | M::PORT | M::QKEY,
            (_, QpState::Init) => M::PKEY_INDEX | M::PORT | M::ACCESS_FLAGS,
            (_, QpState::Rtr) => {
                connected(M::AV | M::PATH_MTU | M::DEST_QPN | M::RQ_PSN)
                    | reliable(M::MAX_DEST_RD_ATOMIC | M::MIN_RNR_TIMER)
            }
            (QpState::Rtr, QpState::Rts) => {
                M::SQ_PSN | reliable(M::TIMEOUT | M::RETRY_CNT | M::RNR_RETRY | M::MAX_QP_RD_ATOMIC)
            }
            (QpState::Rts, QpState::Rts) => connected(M::ACCESS_FLAGS),
            (_, QpState::Sqd) => M::EN_SQD_ASYNC_NOTIFY,
            _ => M::empty(),
        };
        let attr = QpAttr { state, dest_qp: self.peer_qpn(), ..*attr };
        self.enter(|transport, cx| transport.modify(cx, &attr, mask | M::STATE))
            .expect("the transition exists");
    }

    /// Goes from Reset to RTS.
    pub fn connect(&mut self, attr: &QpAttr) {
        for state in [QpState::Init, QpState::Rtr, QpState::Rts] {
            self.move_to(state, attr);
        }
    }

    /// Gives the link `path` as its alternate, and returns the attributes that stand for it.
    pub fn offer_path(&mut self, path: u8) -> AlternatePath {
        self.wire.alternate = Some(path);
        let address = Address { port: path + 1, ..Address::default() };
        AlternatePath { address, port: path + 1, pkey_index: 0, timeout: self.core.attr().timeout }
    }

    /// Sets the migration state as a program does, and with it the alternate path if one is given.
    ///
    /// # Errors
    /// If the QP refuses.
    pub fn set_migration(&mut self, state: MigState, path: Option<u8>) -> Result<(), ModifyError> {
        let alternate = path.map(|path| self.offer_path(path)).unwrap_or_default();
        let attr = QpAttr { path_mig_state: state, alternate, ..QpAttr::default() };
        let mask = path.map_or(QpMask::empty(), |_| QpMask::ALT_PATH) | QpMask::PATH_MIG_STATE;
        self.enter(|transport, cx| transport.modify(cx, &attr, mask))
    }

    /// # Errors
    /// If the QP refuses the request.
    pub fn post_send(&mut self, request: &SendRequest<'_>) -> Result<(), PostError> {
        self.core.post_send(&self.machine, request)?;
        self.transmit();
        Ok(())
    }

    pub fn post_recv(&mut self, wr_id: u64, sges: &[Sge]) {
        self.core.post_recv(&self.machine, wr_id, sges).expect("the queue has room");
    }

    pub fn transmit(&mut self) {
        self.enter(|transport, cx| transport.transmit(cx));
    }

    /// Ends a batch of arriving packets.
    pub fn acknowledge(&mut self) {
        self.enter(|transport, cx| transport.acknowledge(cx));
    }

    pub fn on_timer(&mut self) {
        self.enter(|transport, cx| transport.on_timer(cx));
    }

    /// Joins to `first` the packets that continue it, as the wire does, and receives them together.
    /// `next` shows the next packet to its argument, and takes it away if that returns `true`.
    ///
    /// # Errors
    /// If the last packet is dropped.
    pub fn receive_joined(
        &mut self,
        first: &Frame,
        mut next: impl FnMut(&mut dyn FnMut(&Frame) -> bool) -> bool,
    ) -> Result<(), Discard> {
        let ((mut header, payload), mtu) = (first.parse(), self.core.attr().path_mtu);
        let (mut payload, path) = (payload.to_vec(), self.wire.path);
        let is_lossy = matches!(self.wire.shape, Shape::Lossy { .. });
        if !is_lossy || first.path != path || payload.len() != mtu.bytes() as usize {
            return self.receive(first);
        }
        let mut join = |frame: &Frame| {
            let (later, more) = frame.parse();
            let joins = frame.path == path && header.join(payload.len(), (&later, more.len()), mtu);
            payload.extend_from_slice(if joins { more } else { &[] });
            joins
        };
        if std::iter::repeat_with(|| next(&mut join)).take_while(|&joined| joined).count() == 0 {
            return self.receive(first);
        }
        let burst =
            Packet { header, payload: payload[..].into(), burst_mtu: Some(mtu), envelope: None };
        self.enter(|transport, cx| {
            if transport.takes_whole(&burst) {
                return transport.receive(cx, &burst);
            }
            let mut outcome = Ok(());
            burst.packets(0..burst.count()).for_each(|it| outcome = transport.receive(cx, &it));
            outcome
        })
    }

    /// # Errors
    /// If the packet is dropped.
    pub fn receive(&mut self, frame: &Frame) -> Result<(), Discard> {
        let mut envelope = envelope();
        let packet = icrc::verify(&mut envelope, &frame.bytes).ok_or(Discard::BadIcrc)?;
        let (header, payload) = match Header::parse(packet) {
            Ok(parsed) => parsed,
            Err(ParseError::Opcode { opcode, psn, .. }) => {
                self.enter(|transport, cx| transport.receive_unknown(cx, opcode, psn));
                return Err(Discard::BadOpcode);
            }
            Err(_) => return Err(Discard::Malformed),
        };
        if header.dest_qp == Qpn::GSI {
            self.mads.push(frame.clone());
            return Ok(());
        }
        if header.dest_qp != self.qpn() {
            return Err(Discard::NoSuchQp);
        }
        let joins = matches!(self.wire.shape, Shape::Lossless { .. });
        let burst_mtu = joins.then_some(self.core.attr().path_mtu);
        let packet =
            Packet { header, payload: payload.into(), burst_mtu, envelope: Some(&envelope) };
        self.enter(|transport, cx| match frame.path {
            path if path == cx.link.path => transport.receive(cx, &packet),
            path => transport.receive_off_path(cx, &packet, Some(path) == cx.link.alternate),
        })
    }
}
