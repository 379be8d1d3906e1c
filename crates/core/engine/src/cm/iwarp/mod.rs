//! Ids over MPA: a port is a TCP port, and a connection a TCP connection.
//!
//! The start-up runs here, under the CM's lock. Once it has succeeded the socket goes to the QP.

mod active;
mod faults;
mod passive;

use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::{Arc, Weak};

use rustix::io::Errno;
use rustix::net::sockopt;
use softverbs_proto::iwarp::{self as proto, Depths, Pipe};
use softverbs_proto::time::Time;
use softverbs_proto::verbs::{Access, QpAttr, QpMask, QpState, QpType};
use softverbs_wire::cm::{self as wire, PortSpace};
use softverbs_wire::iwarp::{Frame, FrameError, Kind, MAX_PRIVATE_DATA};

use self::faults::{LateReply, Verdict};
use super::host::Watched;
use super::ports::Binding;
use super::record::{Phase, Record};
use super::{Error, EventKind, IdKey, Params, ReadDepths, Result, Service, State, Terms};
use crate::iwarp::tcp::{self, Tap, Tcp};
use crate::iwarp::{Connection, StreamState};
use crate::os::{self, fork::Fd};
use crate::progress::{Contention, Wake};
use crate::qp::QpShared;

/// What is left beside the words of RFC 6581.
const PRIVATE_DATA: usize = MAX_PRIVATE_DATA - 4;

/// An id's socket. Dropping it frees the port, rejects the request or closes the connection.
#[derive(Default)]
pub(super) enum Socket {
    #[default]
    None,
    Bound(Fd),
    Listening(passive::Listener),
    Connecting(Box<active::Attempt>),
    Requested(Box<passive::Request>),
    Attached(Attached),
}

pub(super) struct Attached {
    connection: Arc<Connection>,
    /// Until when the ready-to-receive message may come. `None` once established.
    rtr_deadline: Option<Time>,
    _alarm: Arc<Alarm>,
    _late_reply: Option<Arc<LateReply>>,
}

impl Drop for Attached {
    fn drop(&mut self) {
        self.connection.close();
    }
}

/// Has the progress thread look at an id, at a deadline or when its stream has news.
struct Alarm {
    service: Weak<Service>,
    id: IdKey,
}

impl Wake for Alarm {
    fn on_timer(self: Arc<Self>) {
        if let Some(service) = self.service.upgrade() {
            service.update(|state| state.iwarp_advance(self.id));
        }
    }
}

/// A connection during the start-up.
struct Opening {
    socket: Watched,
    tap: Tap,
    /// The peer's frame, as far as it has come.
    frame: Vec<u8>,
    /// Of that frame, once it is whole.
    verdict: Verdict,
}

enum Reading<'a> {
    Waiting,
    Whole(Frame<'a>),
    Closed,
    NotMpa,
}

impl Opening {
    fn new(socket: Watched, tap: Tap) -> Self {
        Self { socket, tap, frame: Vec::new(), verdict: Verdict::default() }
    }

    fn tcp(&mut self) -> Tcp<'_> {
        Tcp { socket: self.socket.as_fd(), tap: &mut self.tap }
    }

    /// Reads no further than the frame's end: what follows is the stream's.
    fn read(&mut self, kind: Kind) -> Reading<'_> {
        let mut bytes = [0; MAX_PRIVATE_DATA];
        while let Err(FrameError::Incomplete(missing)) = Frame::parse(kind, &self.frame) {
            match self.tcp().receive(&mut bytes[..missing]) {
                Ok(0) => return Reading::Waiting,
                Ok(len) => self.frame.extend(&bytes[..len]),
                Err(_) => return Reading::Closed,
            }
        }
        Frame::parse(kind, &self.frame).map_or(Reading::NotMpa, Reading::Whole)
    }
}

/// The depths that `params` give, with `wanted` for those that they leave open.
fn depths(record: &Record, params: &Params, wanted: Depths) -> Result<Depths> {
    let max = record.endpoint("connect")?.read_depths;
    let depth = |given: Option<u8>, wanted: u8, max| match given {
        Some(given) if given > max => Err(Error::ReadDepth { given, max }),
        given => Ok(given.unwrap_or(wanted.min(max))),
    };
    Ok(Depths {
        ird: depth(params.incoming_reads, wanted.ird, max.incoming)?,
        ord: depth(params.outgoing_reads, wanted.ord, max.outgoing)?,
    })
}

fn check_private_data(data: &[u8]) -> Result<()> {
    let (len, room) = (data.len(), PRIVATE_DATA);
    if len <= room { Ok(()) } else { Err(wire::Error::PrivateData { len, room }.into()) }
}

fn terms_of(Depths { ird, ord }: Depths) -> Terms {
    Terms { depths: ReadDepths { incoming: ird, outgoing: ord }, ..Terms::default() }
}

impl State {
    /// Returns the port. The kernel settles who may have it.
    pub(super) fn iwarp_bind(&mut self, binding: Binding, address: SocketAddr) -> Result<u16> {
        let record = self.record_mut(binding.id)?;
        if record.qp_type != QpType::Rc || record.space != PortSpace::Tcp {
            return Err(Error::PortSpace(record.space));
        }
        let socket = tcp::bind(address, binding.family_only).map_err(|errno| match errno {
            Errno::ADDRINUSE => Error::AddressInUse(address),
            errno => errno.into(),
        })?;
        sockopt::set_socket_reuseaddr(&socket, binding.shared)?;
        let port = tcp::local_address(&socket)?.port();
        record.socket = Socket::Bound(socket);
        Ok(port)
    }

    /// Only the connection makes the QP ready to send, so RTS takes nothing.
    pub(super) fn iwarp_qp_attributes(
        &self,
        id: IdKey,
        state: QpState,
    ) -> Result<(QpAttr, QpMask)> {
        let record = self.record(id)?;
        let port = record.endpoint("set up a QP for")?.port;
        let access = Access::REMOTE_WRITE | Access::REMOTE_READ;
        let mask = match state {
            QpState::Init | QpState::Rtr => QpMask::STATE | QpMask::ACCESS_FLAGS | QpMask::PORT,
            QpState::Rts => QpMask::PORT,
            _ => return Err(record.wrong_phase("give those QP attributes for")),
        };
        Ok((QpAttr { state, port, access, ..QpAttr::default() }, mask))
    }

    pub(super) fn iwarp_disconnect(&mut self, id: IdKey) -> Result<()> {
        let record = self.record(id)?;
        record.require(Phase::Connecting, "disconnect")?;
        if let Socket::Attached(attached) = &record.socket {
            attached.connection.close();
            self.iwarp_advance(id);
        }
        Ok(())
    }

    /// For the calls that the IB CM needs and MPA does not.
    pub(super) fn iwarp_ignore(&mut self, id: IdKey) -> Result<()> {
        self.record(id)?.require(Phase::Connecting, "establish")
    }

    fn idle_qp(&self, params: &Params) -> Result<Weak<QpShared>> {
        let node = self.host.node()?;
        let qp = node.qps.get(params.qpn).filter(|qp| qp.enter_iwarp(|it, core| it.is_idle(core)));
        let invalid = crate::Error::Invalid("the QP does not exist, or has been connected before");
        Ok(qp.ok_or(invalid)?.me.clone())
    }

    fn alarm(&self, id: IdKey) -> Arc<Alarm> {
        Arc::new(Alarm { service: self.host.service.clone(), id })
    }

    fn ring_at(&self, deadline: Time, alarm: &Arc<Alarm>) {
        self.host.reactor.wake_at(deadline, Arc::<Alarm>::downgrade(alarm));
    }

    /// Hands a connection whose start-up is over to its QP.
    fn attach(
        &self,
        id: IdKey,
        opening: &mut Opening,
        qp: &Weak<QpShared>,
        terms: proto::Terms,
    ) -> Result<Attached> {
        let qp = qp.upgrade().ok_or(Errno::INVAL)?;
        let (socket, alarm) = (tcp::duplicate(&opening.socket)?, self.alarm(id));
        let (tap, observer) = (std::mem::take(&mut opening.tap), Arc::<Alarm>::downgrade(&alarm));
        let connection = Connection::open(&qp, terms, (socket, tap), observer)?;
        let awaits_rtr = terms.role == proto::Role::Responder && !terms.rtr.is_empty();
        let rtr_deadline = awaits_rtr.then(|| os::now() + qp.node.settings.iwarp.timeout);
        rtr_deadline.inspect(|&deadline| self.ring_at(deadline, &alarm));
        Ok(Attached { connection, rtr_deadline, _alarm: alarm, _late_reply: None })
    }

    /// Does whatever is due for an id. It is safe to call this at any time.
    fn iwarp_advance(&mut self, id: IdKey) {
        let Some(record) = self.ids.get_mut(&id) else { return };
        let next = match std::mem::take(&mut record.socket) {
            Socket::Listening(listener) => Socket::Listening(self.sweep(id, listener)),
            Socket::Connecting(attempt) => self.advance_attempt(id, attempt),
            Socket::Attached(attached) => self.advance_attached(id, attached),
            other => other,
        };
        self.put_socket(id, next);
    }

    fn put_socket(&mut self, id: IdKey, socket: Socket) {
        if let Some(record) = self.ids.get_mut(&id) {
            record.socket = socket;
        }
    }

    fn advance_attached(&mut self, id: IdKey, mut attached: Attached) -> Socket {
        let is_late = attached.rtr_deadline.is_some_and(|deadline| deadline <= os::now());
        if is_late {
            // It may be this process that has been slow.
            attached.connection.receive(Contention::Wait);
        }
        let state = attached.connection.state();
        let timed_out = is_late && state == StreamState::AwaitingFirstFpdu;
        // Even if it has ended: servers take the other events as errors of their own, and exit.
        if (timed_out || state != StreamState::AwaitingFirstFpdu)
            && attached.rtr_deadline.take().is_some()
        {
            self.report(id, EventKind::Established, &[]);
        }
        if timed_out || matches!(state, StreamState::Ended(_)) {
            drop(attached);
            self.report(id, EventKind::Disconnected { timed_out }, &[]);
            return Socket::None;
        }
        Socket::Attached(attached)
    }
}
