//! The responder: listening, reading requests, and answering them.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Weak};

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use softverbs_link::progress::Wake;
use softverbs_link::tcp;
use softverbs_os::{self as os, Fd, unix};
use softverbs_proto::explain::Cause;
use softverbs_proto::iwarp as proto;
use softverbs_proto::time::Time;
use softverbs_wire::iwarp::Kind;

use super::handshake::{
    DelayedReply, FrameStatus, FrameVerdict, Handshake, PRIVATE_DATA, conn_param_of, depths,
    extend_after_pause,
};
use super::state::{IdSocket, IdTimer, IwarpCm};
use crate::common::{EventKind, IdKey, Locked, Params, Record, Route, Transport, WatchedFd, watch};
use crate::error::{Error, Phase, Result};

/// A listener keeps this many connections whose request is incomplete, and closes older ones.
const MAX_HALF_OPEN: usize = 64;
/// With this many requests waiting in the channel, further ones stay in the kernel's queue.
const MAX_UNFETCHED: usize = 128;

pub(super) struct Listener {
    /// `None` if another device accepts for this one.
    _socket: Option<WatchedFd>,
    /// The devices that this one accepts for.
    others: Vec<Weak<Locked<IwarpCm>>>,
    /// Oldest first, each with its deadline.
    half_open: VecDeque<(Handshake, Time)>,
    /// Batches of whole requests. Each is reported when `admission_timer` fires for it.
    whole: VecDeque<Vec<Handshake>>,
    admission_timer: Arc<AdmissionTimer>,
    /// When the timer fires next.
    timer_at: Option<Time>,
    timer: Arc<IdTimer>,
}

struct AdmissionTimer(Weak<Locked<IwarpCm>>, IdKey);

impl Wake for AdmissionTimer {
    fn on_timer(self: Arc<Self>) {
        self.0.upgrade().inspect(|cm| cm.update(|cm| cm.admit_requests(self.1)));
    }
}

/// A request that awaits the program's answer.
pub(super) struct PendingRequest {
    handshake: Handshake,
    request: proto::Request,
    answered: bool,
}

impl PendingRequest {
    fn reply(&mut self, frame: &[u8]) -> bool {
        self.answered = true;
        self.handshake.tcp().send_whole(frame)
    }
}

/// An unanswered request is rejected. After a mere close, the initiator would retry in revision 1.
impl Drop for PendingRequest {
    fn drop(&mut self) {
        if !self.answered {
            self.reply(&self.request.reject(&[]));
        }
    }
}

impl IwarpCm {
    pub(super) fn listen_on_socket(&mut self, id: IdKey) -> Result<()> {
        // Starts the thread that accepts.
        self.ids.host.join()?;
        let record = self.ids.record(id)?;
        let (Some(IdSocket::Bound(socket)), Some(source)) =
            (self.sockets.get(&id), record.route.source)
        else {
            return Err(record.wrong_phase("listen on"));
        };
        tcp::set_traffic_class(socket, record.options.traffic_class);
        tcp::listen(socket).map_err(|errno| match errno {
            Errno::ADDRINUSE => Error::AddressInUse(source),
            errno => errno.into(),
        })?;
        let accept = move |cm: &mut Self, socket: BorrowedFd| cm.accept_connection(id, socket);
        let socket = watch(&self.ids.host, &self.this, tcp::duplicate(socket)?, accept)?;
        self.add_listener(id, Some(socket));
        Ok(())
    }

    /// Has a wildcard listener pass on the connections to the addresses of a later device.
    pub fn accept_for(&mut self, id: IdKey, other: Weak<Locked<IwarpCm>>) -> Result<()> {
        self.ids.record(id)?;
        if let Some(IdSocket::Listening(listener)) = self.sockets.get_mut(&id) {
            listener.others.push(other);
        }
        Ok(())
    }

    pub(super) fn add_listener(&mut self, id: IdKey, socket: Option<WatchedFd>) {
        let listener = Listener {
            _socket: socket,
            others: Vec::new(),
            half_open: VecDeque::new(),
            whole: VecDeque::new(),
            admission_timer: Arc::new(AdmissionTimer(self.this.clone(), id)),
            timer_at: None,
            timer: self.timer(id),
        };
        self.sockets.insert(id, IdSocket::Listening(listener));
    }

    /// Accepts one connection. Returns false if none can be taken for now.
    fn accept_connection(&mut self, id: IdKey, listening: BorrowedFd) -> bool {
        let Ok(record) = self.ids.record(id) else { return false };
        if record.queued.len() >= MAX_UNFETCHED {
            return false;
        }
        let socket = match unix::accept(listening) {
            Ok(socket) => socket,
            Err(errno) => return matches!(errno, Errno::AGAIN | Errno::INTR | Errno::CONNABORTED),
        };
        let others = match self.sockets.get(&id) {
            Some(IdSocket::Listening(listener)) => &listener.others[..],
            _ => &[],
        };
        let foreign = |ip: &_| !others.is_empty() && !self.ids.host.has_address(*ip);
        // The CMs are locked in the order of their devices.
        let ip = tcp::local_address(&socket).ok().map(|own| own.ip()).filter(foreign);
        let mut others = others.iter().filter_map(Weak::upgrade);
        let owner = ip.and_then(|ip| others.find(|it| it.update(|cm| cm.ids.host.has_address(ip))));
        match owner {
            Some(owner) => owner.update(|cm| cm.await_request(id, socket)),
            None => self.await_request(id, socket),
        }
        true
    }

    fn await_request(&mut self, id: IdKey, socket: Fd) {
        let (tap, timeout) = (self.ids.host.tap(&socket, false), self.ids.host.mpa_timeout);
        if let Ok(socket) = self.watch_for(id, socket)
            && let Some(IdSocket::Listening(listener)) = self.sockets.get_mut(&id)
        {
            listener.half_open.push_back((Handshake::new(socket, tap), os::now() + timeout));
            self.advance(id);
        }
    }

    /// Reads what the half-open connections have sent, and closes those that fail or time out.
    pub(super) fn read_requests(&mut self, mut listener: Listener) -> IdSocket {
        let (now, mut whole) = (os::now(), Vec::new());
        for (mut handshake, mut deadline) in std::mem::take(&mut listener.half_open) {
            extend_after_pause(&mut deadline, now);
            match handshake.read(Kind::Request) {
                FrameStatus::Waiting if now < deadline => {
                    listener.half_open.push_back((handshake, deadline));
                }
                FrameStatus::Whole(_) => {
                    let verdict = handshake.apply_faults(&self.ids.host, "REQ", &listener.timer);
                    if matches!(verdict, FrameVerdict::Pass | FrameVerdict::Reject) {
                        // What comes next is for the QP to read.
                        handshake.socket.set_interest(EventFlags::ONESHOT);
                        whole.push(handshake);
                    } else if now < deadline {
                        listener.half_open.push_back((handshake, deadline));
                    }
                }
                FrameStatus::Closed => {}
                FrameStatus::Waiting | FrameStatus::NotMpa => {
                    let own = tcp::local_address(&handshake.socket);
                    own.into_iter().for_each(|own| self.ids.explain_refusal(own, Cause::NotMpa));
                }
            }
        }
        if !whole.is_empty() {
            // What a client did on its earlier connections must be reported before its next request.
            // Those events come by timers, which run in order, so the requests go behind them.
            self.read_connections();
            listener.whole.push_back(whole);
            self.ids.host.wake_at(os::now(), &listener.admission_timer);
        }
        listener.half_open.drain(..listener.half_open.len().saturating_sub(MAX_HALF_OPEN));
        listener.timer_at.take_if(|at| *at <= now);
        if let (Some(&(_, deadline)), None) = (listener.half_open.front(), listener.timer_at) {
            listener.timer_at = Some(deadline);
            self.ids.host.wake_at(deadline, &listener.timer);
        }
        IdSocket::Listening(listener)
    }

    /// Reports the oldest batch of whole requests, whose timer has fired.
    fn admit_requests(&mut self, id: IdKey) {
        let Some(IdSocket::Listening(listener)) = self.sockets.get_mut(&id) else { return };
        for handshake in listener.whole.pop_front().unwrap_or_default() {
            let _ = self.admit_request(id, handshake);
        }
    }

    /// Gives a whole request an id, and tells its listener. On an error the connection just closes.
    fn admit_request(&mut self, listener_id: IdKey, mut handshake: Handshake) -> Result<()> {
        let host = &self.ids.host;
        let FrameStatus::Whole(frame) = handshake.read(Kind::Request) else { return Ok(()) };
        let request = proto::Request::new(host.mpa_options, &frame).or(Err(Errno::PROTO))?;
        let private_data = frame.private_data.to_vec();
        let source = tcp::local_address(&handshake.socket)?;
        let destination = Some(tcp::peer_address(&handshake.socket)?);
        let request = Box::new(PendingRequest { handshake, request, answered: false });
        if request.handshake.verdict == FrameVerdict::Reject {
            return Ok(());
        }
        let endpoint = host.endpoint_reached_at(source.ip()).filter(|own| host.is_up(own));
        let endpoint = endpoint.ok_or(Error::NoDevice(source.ip()))?;

        let (listener, param) =
            (self.ids.record(listener_id)?, conn_param_of(request.request.depths()));
        let mut record = Record::new(listener.channel, listener.space, listener.qp_type);
        record.route =
            Route { source: Some(source), destination, endpoint: Some(endpoint), path: None };
        record.phase = Phase::Connecting;
        let id = self.ids.insert(record);
        self.sockets.insert(id, IdSocket::Requested(request));
        self.report_request(listener_id, id, param, private_data);
        Ok(())
    }

    fn take_request(&mut self, id: IdKey, action: &'static str) -> Result<Box<PendingRequest>> {
        match self.sockets.remove(&id) {
            Some(IdSocket::Requested(request)) => Ok(request),
            other => {
                self.sockets.extend(other.map(|socket| (id, socket)));
                Err(self.ids.record(id)?.wrong_phase(action))
            }
        }
    }

    pub(super) fn accept_request(&mut self, id: IdKey, params: &Params) -> Result<()> {
        let record = self.ids.record(id)?;
        let Some(IdSocket::Requested(pending)) = self.sockets.get(&id) else {
            return Err(record.wrong_phase("accept"));
        };
        let depths = depths(record, params, pending.request.depths())?;
        Params::check_private_data(params.private_data, PRIVATE_DATA)?;
        let qp = self.ids.host.idle_qp(params.qpn)?;
        let mut request = self.take_request(id, "accept")?;
        let (reply, terms) = request.request.accept(depths, params.private_data);
        let verdict = FrameVerdict::of_reply(&self.ids.host, &request.handshake.socket);
        if tcp::has_ended(&request.handshake.socket)
            || verdict == FrameVerdict::Reject
            || (verdict == FrameVerdict::Pass && !request.reply(&reply))
        {
            let failed = softverbs_report::Error::os("accept a client that has left");
            return Err(failed(Errno::CONNRESET).into());
        }
        request.answered = true;
        let mut attached = self.attach(id, &mut request.handshake, &qp, terms)?;
        if let FrameVerdict::Delay(time) = verdict {
            let (host, socket) = (&self.ids.host, &request.handshake.socket);
            attached._delayed_reply = Some(DelayedReply::send_at(host, time, socket, reply)?);
        }
        if attached.rtr_deadline.is_none() {
            self.ids.report(id, EventKind::Established, &[]);
        } else {
            self.awaiting_rtr.insert(id);
        }
        self.sockets.insert(id, IdSocket::Attached(attached));
        Ok(())
    }

    pub(super) fn reject_request(&mut self, id: IdKey, private_data: &[u8]) -> Result<()> {
        Params::check_private_data(private_data, PRIVATE_DATA)?;
        let mut request = self.take_request(id, "reject")?;
        request.reply(&request.request.reject(private_data));
        Ok(())
    }
}
