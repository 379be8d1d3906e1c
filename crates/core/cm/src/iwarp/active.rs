//! The initiator: connecting, sending the request, and taking the reply.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{self, sockopt};
use softverbs_config::fault::Direction;
use softverbs_config::limits::MAX_READ_DEPTH;
use softverbs_link::tcp::{self, Tap};
use softverbs_os as os;
use softverbs_proto::iwarp::{Depths, Initiator};
use softverbs_proto::time::Time;
use softverbs_report::explain::Leniency;
use softverbs_wire::cm::RejectReason;
use softverbs_wire::iwarp::{Cause, Kind};

use super::handshake::{
    FrameStatus, FrameVerdict, Handshake, PRIVATE_DATA, conn_param_of, depths, extend_after_pause,
};
use super::state::{IdSocket, IdTimer, IwarpCm};
use crate::common::{EventKind, IdKey, InjectedFault, Params, listen_grace};
use crate::error::{Phase, Result};
use crate::host::IdleQp;

const RETRY_INTERVAL: Duration = Duration::from_millis(10);

pub(super) struct Attempt {
    handshake: Handshake,
    /// What injected faults do to our request.
    request: FrameVerdict,
    initiator: Initiator,
    destination: SocketAddr,
    qp: IdleQp,
    /// The earliest time to connect and send the request. `None` while the reply is awaited.
    send_at: Option<Time>,
    /// Until then, a refused TCP connection is tried again.
    grace_end: Time,
    was_refused: bool,
    deadline: Time,
    timer: Arc<IdTimer>,
}

/// How an attempt has failed, with the private data of a rejection.
type Failure = (EventKind, Vec<u8>);

fn failure(errno: Errno) -> Failure {
    let kind = match errno {
        Errno::CONNREFUSED => EventKind::Rejected(RejectReason::INVALID_SERVICE_ID),
        Errno::CONNRESET => EventKind::Rejected(RejectReason::CONSUMER),
        Errno::TIMEDOUT => EventKind::Unreachable,
        errno => EventKind::Failed { errno: errno.raw_os_error() },
    };
    (kind, Vec::new())
}

impl IwarpCm {
    pub(super) fn start_connecting(&mut self, id: IdKey, params: &Params) -> Result<()> {
        let (record, host) = (self.ids.record(id)?, &self.ids.host);
        record.require(Phase::RouteResolved, "connect")?;
        Params::check_private_data(params.private_data, PRIVATE_DATA)?;
        let depths = depths(record, params, Depths { ird: MAX_READ_DEPTH, ord: MAX_READ_DEPTH })?;
        let (qp, (source, destination)) = (host.idle_qp(params.qpn)?, record.ends("connect")?);
        // The id may have been bound to a wildcard, before its source was chosen.
        if let Some(IdSocket::Bound(reservation)) = self.sockets.get(&id) {
            sockopt::set_socket_reuseaddr(reservation, true)?;
        }
        let socket = tcp::bind(source, false)?;
        tcp::set_traffic_class(&socket, record.options.traffic_class);
        let (socket, now) = (self.watch_for(id, socket)?, os::now());
        let attempt = Attempt {
            handshake: Handshake::new(socket, Tap::default()),
            request: FrameVerdict::default(),
            initiator: Initiator::new(host.mpa_options, depths, params.private_data),
            destination,
            qp,
            send_at: Some(now),
            grace_end: now + listen_grace(host, self.last_answered == Some(destination)),
            was_refused: false,
            deadline: now + host.mpa_timeout,
            timer: self.timer(id),
        };
        self.ids.host.wake_at(attempt.deadline, &attempt.timer);
        self.ids.record_mut(id)?.phase = Phase::Connecting;
        self.sockets.insert(id, IdSocket::Connecting(Box::new(attempt)));
        self.advance(id);
        Ok(())
    }

    pub(super) fn advance_attempt(
        &mut self,
        id: IdKey,
        mut attempt: Box<Attempt>,
    ) -> Option<IdSocket> {
        let now = os::now();
        if extend_after_pause(&mut attempt.deadline, now) {
            self.ids.host.wake_at(attempt.deadline, &attempt.timer);
        }
        let (kind, private_data) = match self.step(id, &mut attempt) {
            Ok(Some(socket)) => return Some(socket),
            Ok(None) if now < attempt.deadline => return Some(IdSocket::Connecting(attempt)),
            Ok(None) => failure(Errno::TIMEDOUT),
            Err(failure) => failure,
        };
        for verdict in [attempt.request, attempt.handshake.verdict] {
            match verdict {
                FrameVerdict::Reject => self.ids.note_injected(id, InjectedFault::Rejected),
                FrameVerdict::Lost(_) | FrameVerdict::Delay(_) => {
                    self.ids.note_injected(id, InjectedFault::Lost)
                }
                FrameVerdict::Unchecked | FrameVerdict::Pass => {}
            }
        }
        self.ids.report(id, kind, &private_data);
        None
    }

    /// Goes as far as it can, and returns the id's socket once it is connected.
    fn step(&mut self, id: IdKey, attempt: &mut Attempt) -> Result<Option<IdSocket>, Failure> {
        if attempt.send_at.is_some() && !self.send_request(attempt).map_err(failure)? {
            return Ok(None);
        }
        if matches!(attempt.handshake.read(Kind::Reply), FrameStatus::Whole(_)) {
            match attempt.handshake.apply_faults(&self.ids.host, "REP", &attempt.timer) {
                FrameVerdict::Pass => {}
                FrameVerdict::Reject => return Err(failure(Errno::CONNRESET)),
                _ => return Ok(None),
            }
        }
        let (terms, private_data) = match attempt.handshake.read(Kind::Reply) {
            FrameStatus::Waiting => return Ok(None),
            FrameStatus::NotMpa => return Err(failure(Errno::PROTO)),
            FrameStatus::Closed => {
                if !(attempt.handshake.frame.is_empty() && attempt.initiator.fall_back()) {
                    return Err(failure(Errno::CONNRESET));
                }
                return self.reconnect_at(attempt, os::now()).map(|()| None).map_err(failure);
            }
            FrameStatus::Whole(reply) if reply.reject => {
                return Err((failure(Errno::CONNRESET).0, reply.private_data.to_vec()));
            }
            FrameStatus::Whole(reply) => {
                (attempt.initiator.conclude(&reply), reply.private_data.to_vec())
            }
        };
        self.last_answered = Some(attempt.destination);
        if attempt.was_refused {
            Leniency::LateListener.note();
        }
        let attached = self.attach(id, &mut attempt.handshake, &attempt.qp, terms);
        let attached = attached.map_err(|_| failure(Errno::INVAL))?;
        match terms.refusal {
            Some(Cause::INSUFFICIENT_IRD) => return Err(failure(Errno::NOMEM)),
            Some(_) => return Err(failure(Errno::PROTO)),
            None => {}
        }
        self.ids.report(id, EventKind::ConnectResponse(conn_param_of(terms.depths)), &private_data);
        Ok(Some(IdSocket::Attached(attached)))
    }

    /// Makes the TCP connection and sends the request. Returns false if that has to wait.
    fn send_request(&self, attempt: &mut Attempt) -> Result<bool, Errno> {
        let (now, socket) = (os::now(), &attempt.handshake.socket);
        if attempt.send_at.is_some_and(|at| now < at) {
            return Ok(false);
        }
        let ends = || tcp::local_address(socket).ok().zip(Some(attempt.destination));
        attempt.request.update(&self.ids.host, Direction::Out, "REQ", ends);
        match attempt.request {
            FrameVerdict::Delay(at) | FrameVerdict::Lost(at) => {
                return self.reconnect_at(attempt, at).map(|()| false);
            }
            FrameVerdict::Reject => return Err(Errno::CONNRESET),
            _ => {}
        }
        // Called again, `connect` tells how the first call has ended.
        match net::connect(socket, &attempt.destination) {
            Ok(()) | Err(Errno::ISCONN) => socket.set_interest(EventFlags::IN),
            Err(Errno::INPROGRESS | Errno::ALREADY | Errno::INTR) => {
                socket.set_interest(EventFlags::OUT);
                return Ok(false);
            }
            Err(Errno::CONNREFUSED) if now < attempt.grace_end => {
                attempt.was_refused = true;
                return self.reconnect_at(attempt, now + RETRY_INTERVAL).map(|()| false);
            }
            Err(errno) => return Err(errno),
        }
        let (handshake, host) = (&mut attempt.handshake, &self.ids.host);
        handshake.tap = host.tap(&handshake.socket, true);
        // If the peer has closed already, reading will say so.
        handshake.tcp().send_whole(&attempt.initiator.request());
        (attempt.send_at, attempt.deadline) = (None, now + host.mpa_timeout);
        self.ids.host.wake_at(attempt.deadline, &attempt.timer);
        Ok(true)
    }

    /// Drops the TCP connection, and keeps the socket and its port for another try.
    fn reconnect_at(&self, attempt: &mut Attempt, at: Time) -> Result<(), Errno> {
        net::connect_unspec(&attempt.handshake.socket)?;
        // An unconnected socket counts as hung up, whatever the interest.
        attempt.handshake.socket.set_interest(EventFlags::ONESHOT);
        attempt.send_at = Some(at);
        self.ids.host.wake_at(at, &attempt.timer);
        Ok(())
    }
}
