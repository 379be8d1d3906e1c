//! The responder: listening, reading requests, and answering them.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Weak};

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use softverbs_proto::iwarp as proto;
use softverbs_proto::time::Time;
use softverbs_wire::iwarp::Kind;

use super::{Alarm, Opening, Reading, Socket, Verdict, check_private_data, depths, terms_of};
use crate::cm::channel::Queued;
use crate::cm::host::Watched;
use crate::cm::record::{Phase, Record};
use crate::cm::{Error, EventKind, IdKey, Params, Result, Route, Service, State};
use crate::explain::Cause;
use crate::iwarp::tcp::{self, Tap};
use crate::os::{self, fork::Fd, unix};

/// A listener's connections whose request is not whole yet. One more drives out the oldest.
const MAX_HALF_OPEN: usize = 64;
/// Its requests that the program has not fetched. Further ones wait in the kernel's queue.
const MAX_UNFETCHED: usize = 128;

pub(in crate::cm) struct Listener {
    /// `None` if another device accepts for this one.
    _socket: Option<Watched>,
    /// The devices that this one accepts for.
    others: Vec<Weak<Service>>,
    /// Oldest first, each with its deadline.
    half_open: VecDeque<(Opening, Time)>,
    /// When the alarm rings next.
    sweep_at: Option<Time>,
    alarm: Arc<Alarm>,
}

/// A request that awaits the program's answer.
pub(in crate::cm) struct Request {
    opening: Opening,
    request: proto::Request,
    answered: bool,
}

impl Request {
    fn reply(&mut self, frame: &[u8]) -> bool {
        self.answered = true;
        self.opening.tcp().send_whole(frame)
    }
}

/// Merely closing would have the initiator try again with revision 1.
impl Drop for Request {
    fn drop(&mut self) {
        if !self.answered {
            self.reply(&self.request.reject(&[]));
        }
    }
}

impl State {
    pub(in crate::cm) fn iwarp_listen(&mut self, id: IdKey) -> Result<()> {
        // Starts the thread that accepts.
        self.host.fabric()?;
        let record = self.record(id)?;
        let (Socket::Bound(socket), Some(source)) = (&record.socket, record.route.source) else {
            return Err(record.wrong_phase("listen on"));
        };
        tcp::set_traffic_class(socket, record.options.traffic_class);
        tcp::listen(socket).map_err(|errno| match errno {
            Errno::ADDRINUSE => Error::AddressInUse(source),
            errno => errno.into(),
        })?;
        let accept = move |state: &mut State, socket: BorrowedFd| state.on_arrival(id, socket);
        let socket = self.host.watch(tcp::duplicate(socket)?, accept)?;
        self.start_listening(id, Some(socket));
        Ok(())
    }

    /// Takes the connections that another device passes on.
    pub(in crate::cm) fn iwarp_listen_beside(&mut self, id: IdKey) -> Result<()> {
        self.host.fabric()?;
        self.start_listening(id, None);
        Ok(())
    }

    /// Has a wildcard listener pass on the connections to the addresses of a later device.
    pub(in crate::cm) fn iwarp_share(&mut self, id: IdKey, other: Weak<Service>) -> Result<()> {
        if let Socket::Listening(listener) = &mut self.record_mut(id)?.socket {
            listener.others.push(other);
        }
        Ok(())
    }

    fn start_listening(&mut self, id: IdKey, socket: Option<Watched>) {
        let listener = Listener {
            _socket: socket,
            others: Vec::new(),
            half_open: VecDeque::new(),
            sweep_at: None,
            alarm: self.alarm(id),
        };
        self.put_socket(id, Socket::Listening(listener));
    }

    /// Accepts one connection. Returns false if none can be taken for now.
    fn on_arrival(&mut self, id: IdKey, listening: BorrowedFd) -> bool {
        let Ok(record) = self.record(id) else { return false };
        if record.queued.len() >= MAX_UNFETCHED {
            return false;
        }
        let socket = match unix::accept(listening) {
            Ok(socket) => socket,
            Err(errno) => return matches!(errno, Errno::AGAIN | Errno::INTR | Errno::CONNABORTED),
        };
        let others = match &record.socket {
            Socket::Listening(listener) => &listener.others[..],
            _ => &[],
        };
        let foreign = |ip: &_| !others.is_empty() && !self.host.has(*ip);
        // The CMs are locked in the order of their devices.
        let owner =
            tcp::local_address(&socket).ok().map(|own| own.ip()).filter(foreign).and_then(|ip| {
                others
                    .iter()
                    .filter_map(Weak::upgrade)
                    .find(|it| it.update(|state| state.host.has(ip)))
            });
        match owner {
            Some(owner) => owner.update(|state| state.await_request(id, socket)),
            None => self.await_request(id, socket),
        }
        true
    }

    fn await_request(&mut self, id: IdKey, socket: Fd) {
        let Ok(node) = self.host.node() else { return };
        let tap = Tap::new(&node, &socket, false);
        let watched = self.host.watch(socket, move |state, _| {
            state.iwarp_advance(id);
            true
        });
        if let (Ok(socket), Ok(Record { socket: Socket::Listening(listener), .. })) =
            (watched, self.record_mut(id))
        {
            let opening = Opening::new(socket, tap);
            listener.half_open.push_back((opening, os::now() + node.settings.iwarp.timeout));
            self.iwarp_advance(id);
        }
    }

    /// Reads what the half-open connections have sent, and closes those that are no good.
    pub(super) fn sweep(&mut self, id: IdKey, mut listener: Listener) -> Listener {
        let now = os::now();
        for (mut opening, deadline) in std::mem::take(&mut listener.half_open) {
            match opening.read(Kind::Request) {
                Reading::Waiting if now < deadline => {
                    listener.half_open.push_back((opening, deadline));
                }
                Reading::Whole(_) => match self.judge_arrival(&mut opening, "REQ", &listener.alarm)
                {
                    Verdict::Pass | Verdict::Reject => drop(self.admit_request(id, opening)),
                    _ => listener.half_open.extend((now < deadline).then_some((opening, deadline))),
                },
                Reading::Closed => {}
                Reading::Waiting | Reading::NotMpa => {
                    let own = tcp::local_address(&opening.socket);
                    own.into_iter().for_each(|own| self.explain_refusal(own, Cause::NotMpa));
                }
            }
        }
        listener.half_open.drain(..listener.half_open.len().saturating_sub(MAX_HALF_OPEN));
        listener.sweep_at.take_if(|at| *at <= now);
        if let (Some(&(_, deadline)), None) = (listener.half_open.front(), listener.sweep_at) {
            listener.sweep_at = Some(deadline);
            self.ring_at(deadline, &listener.alarm);
        }
        listener
    }

    /// Gives a whole request an id, and tells its listener. On an error the connection just closes.
    fn admit_request(&mut self, listener_id: IdKey, mut opening: Opening) -> Result<()> {
        let options = self.host.node()?.settings.mpa_options();
        let Reading::Whole(frame) = opening.read(Kind::Request) else { return Ok(()) };
        let request = proto::Request::new(options, &frame).or(Err(Errno::PROTO))?;
        let private_data = frame.private_data.to_vec();
        // What comes next is for the QP to read.
        opening.socket.set_interest(EventFlags::ONESHOT);
        let source = tcp::local_address(&opening.socket)?;
        let destination = Some(tcp::peer_address(&opening.socket)?);
        let request = Box::new(Request { opening, request, answered: false });
        if request.opening.verdict == Verdict::Reject {
            return Ok(());
        }
        let endpoint = self.host.endpoint(source.ip().into()).filter(|own| self.host.is_up(own));
        let endpoint = endpoint.ok_or(Error::NoDevice(source.ip()))?;

        let (listener, terms) = (self.record(listener_id)?, terms_of(request.request.depths()));
        let mut record = Record::new(listener.channel, listener.space, listener.qp_type);
        record.route =
            Route { source: Some(source), destination, endpoint: Some(endpoint), path: None };
        (record.phase, record.socket) = (Phase::Connecting, Socket::Requested(request));
        let (id, kind) = (self.insert(record), EventKind::ConnectRequest(terms));
        if !self.enqueue(Queued { id: listener_id, kind, private_data, request: Some(id) }) {
            self.close(id);
        }
        Ok(())
    }

    fn request(&self, id: IdKey, action: &'static str) -> Result<&Request> {
        match self.record(id)? {
            Record { socket: Socket::Requested(request), .. } => Ok(request),
            record => Err(record.wrong_phase(action)),
        }
    }

    fn take_request(&mut self, id: IdKey, action: &'static str) -> Result<Box<Request>> {
        let record = self.record_mut(id)?;
        match std::mem::take(&mut record.socket) {
            Socket::Requested(request) => Ok(request),
            other => {
                record.socket = other;
                Err(record.wrong_phase(action))
            }
        }
    }

    pub(in crate::cm) fn iwarp_accept(&mut self, id: IdKey, params: &Params) -> Result<()> {
        let depths =
            depths(self.record(id)?, params, self.request(id, "accept")?.request.depths())?;
        check_private_data(params.private_data)?;
        let qp = self.idle_qp(params)?;
        let mut request = self.take_request(id, "accept")?;
        let (reply, terms) = request.request.accept(depths, params.private_data);
        let verdict = self.judge_reply(&request.opening);
        if tcp::has_ended(&request.opening.socket)
            || verdict == Verdict::Reject
            || (verdict == Verdict::Pass && !request.reply(&reply))
        {
            return Err(crate::Error::os("accept a client that has left")(Errno::CONNRESET).into());
        }
        request.answered = true;
        let mut attached = self.attach(id, &mut request.opening, &qp, terms)?;
        if let Verdict::Delay(time) = verdict {
            attached._late_reply = Some(self.reply_at(time, &request.opening, reply)?);
        }
        if attached.rtr_deadline.is_none() {
            self.report(id, EventKind::Established, &[]);
        }
        self.put_socket(id, Socket::Attached(attached));
        Ok(())
    }

    pub(in crate::cm) fn iwarp_reject(&mut self, id: IdKey, private_data: &[u8]) -> Result<()> {
        check_private_data(private_data)?;
        let mut request = self.take_request(id, "reject")?;
        request.reply(&request.request.reject(private_data));
        Ok(())
    }
}
