//! The initiator: connecting, sending the request, and taking the reply.

use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{self, sockopt};
use softverbs_proto::iwarp::{Depths, Initiator};
use softverbs_proto::time::Time;
use softverbs_wire::cm::RejectReason;
use softverbs_wire::iwarp::{Cause, Kind};

use super::{Alarm, Opening, Reading, Socket, Verdict, check_private_data, depths, terms_of};
use crate::cm::explain::Struck;
use crate::cm::record::Phase;
use crate::cm::{EventKind, GRACE, GRACE_TO_REOPEN, IdKey, Params, Result, State};
use crate::fault::Direction;
use crate::iwarp::tcp::{self, Tap};
use crate::limits::MAX_READ_DEPTH;
use crate::os;
use crate::qp::QpShared;

const RETRY: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, PartialEq)]
enum Step {
    Dial { at: Time },
    Dialling,
    AwaitingReply,
}

pub(in crate::cm) struct Attempt {
    opening: Opening,
    /// What the faults say of our request.
    request: Verdict,
    initiator: Initiator,
    destination: SocketAddr,
    qp: Weak<QpShared>,
    step: Step,
    grace_end: Time,
    deadline: Time,
    alarm: Arc<Alarm>,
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

impl State {
    pub(in crate::cm) fn iwarp_connect(&mut self, id: IdKey, params: &Params) -> Result<()> {
        let (record, node) = (self.record(id)?, self.host.node()?);
        record.require(Phase::RouteResolved, "connect")?;
        check_private_data(params.private_data)?;
        let depths = depths(record, params, Depths { ird: MAX_READ_DEPTH, ord: MAX_READ_DEPTH })?;
        let (qp, (source, destination)) = (self.idle_qp(params)?, record.ends("connect")?);
        // The id may have been bound to a wildcard, before its source was chosen.
        if let Socket::Bound(reservation) = &record.socket {
            sockopt::set_socket_reuseaddr(reservation, true)?;
        }
        let socket = tcp::bind(source, false)?;
        tcp::set_traffic_class(&socket, record.options.traffic_class);
        let socket = self.host.watch(socket, move |state, _| {
            state.iwarp_advance(id);
            true
        })?;
        let (now, settings) = (os::now(), node.settings.iwarp);
        let reopens = self.last_answered == Some(destination);
        let attempt = Attempt {
            opening: Opening::new(socket, Tap::default()),
            request: Verdict::default(),
            initiator: Initiator::new(node.settings.mpa_options(), depths, params.private_data),
            destination,
            qp,
            step: Step::Dial { at: now },
            grace_end: now + if reopens { GRACE_TO_REOPEN } else { GRACE },
            deadline: now + settings.timeout,
            alarm: self.alarm(id),
        };
        self.ring_at(attempt.deadline, &attempt.alarm);
        let record = self.record_mut(id)?;
        (record.socket, record.phase) = (Socket::Connecting(Box::new(attempt)), Phase::Connecting);
        self.iwarp_advance(id);
        Ok(())
    }

    pub(super) fn advance_attempt(&mut self, id: IdKey, mut attempt: Box<Attempt>) -> Socket {
        let (kind, private_data) = match self.step(id, &mut attempt) {
            Ok(Some(socket)) => return socket,
            Ok(None) if os::now() < attempt.deadline => return Socket::Connecting(attempt),
            Ok(None) => failure(Errno::TIMEDOUT),
            Err(failure) => failure,
        };
        for verdict in [attempt.request, attempt.opening.verdict] {
            match verdict {
                Verdict::Reject => self.note_struck(id, Struck::Rejected),
                Verdict::Lost(_) | Verdict::Delay(_) => self.note_struck(id, Struck::Lost),
                Verdict::Unjudged | Verdict::Pass => {}
            }
        }
        self.report(id, kind, &private_data);
        Socket::None
    }

    /// Goes as far as it can, and returns the id's socket once it is connected.
    fn step(&mut self, id: IdKey, attempt: &mut Attempt) -> Result<Option<Socket>, Failure> {
        if attempt.step != Step::AwaitingReply && !self.dial(attempt).map_err(failure)? {
            return Ok(None);
        }
        if matches!(attempt.opening.read(Kind::Reply), Reading::Whole(_)) {
            match self.judge_arrival(&mut attempt.opening, "REP", &attempt.alarm) {
                Verdict::Pass => {}
                Verdict::Reject => return Err(failure(Errno::CONNRESET)),
                _ => return Ok(None),
            }
        }
        let (terms, private_data) = match attempt.opening.read(Kind::Reply) {
            Reading::Waiting => return Ok(None),
            Reading::NotMpa => return Err(failure(Errno::PROTO)),
            Reading::Closed => {
                if !(attempt.opening.frame.is_empty() && attempt.initiator.fall_back()) {
                    return Err(failure(Errno::CONNRESET));
                }
                return self.redial(attempt, os::now()).map(|()| None).map_err(failure);
            }
            Reading::Whole(reply) if reply.reject => {
                return Err((failure(Errno::CONNRESET).0, reply.private_data.to_vec()));
            }
            Reading::Whole(reply) => {
                (attempt.initiator.conclude(&reply), reply.private_data.to_vec())
            }
        };
        self.last_answered = Some(attempt.destination);
        let attached = self.attach(id, &mut attempt.opening, &attempt.qp, terms);
        let attached = attached.map_err(|_| failure(Errno::INVAL))?;
        match terms.refusal {
            Some(Cause::INSUFFICIENT_IRD) => return Err(failure(Errno::NOMEM)),
            Some(_) => return Err(failure(Errno::PROTO)),
            None => {}
        }
        self.report(id, EventKind::ConnectResponse(terms_of(terms.depths)), &private_data);
        Ok(Some(Socket::Attached(attached)))
    }

    /// Returns whether the request has been sent.
    fn dial(&self, attempt: &mut Attempt) -> Result<bool, Errno> {
        let (now, socket) = (os::now(), &attempt.opening.socket);
        if matches!(attempt.step, Step::Dial { at } if now < at) {
            return Ok(false);
        }
        let ends = || tcp::local_address(socket).ok().zip(Some(attempt.destination));
        self.judge_frame(&mut attempt.request, (Direction::Out, "REQ"), ends);
        match attempt.request {
            Verdict::Delay(at) | Verdict::Lost(at) => {
                return self.redial(attempt, at).map(|()| false);
            }
            Verdict::Reject => return Err(Errno::CONNRESET),
            _ => {}
        }
        // Called again, `connect` tells how the first call has fared.
        match net::connect(socket, &attempt.destination) {
            Ok(()) | Err(Errno::ISCONN) => socket.set_interest(EventFlags::IN),
            Err(Errno::INPROGRESS | Errno::ALREADY | Errno::INTR) => {
                attempt.step = Step::Dialling;
                socket.set_interest(EventFlags::OUT);
                return Ok(false);
            }
            Err(Errno::CONNREFUSED) if now < attempt.grace_end => {
                return self.redial(attempt, now + RETRY).map(|()| false);
            }
            Err(errno) => return Err(errno),
        }
        let (opening, node) = (&mut attempt.opening, self.host.node().or(Err(Errno::NODEV))?);
        opening.tap = Tap::new(&node, &opening.socket, true);
        // If the peer has closed already, reading will say so.
        opening.tcp().send_whole(&attempt.initiator.request());
        (attempt.step, attempt.deadline) = (Step::AwaitingReply, now + node.settings.iwarp.timeout);
        self.ring_at(attempt.deadline, &attempt.alarm);
        Ok(true)
    }

    /// Dissolves the connection but keeps the socket and its port.
    fn redial(&self, attempt: &mut Attempt, at: Time) -> Result<(), Errno> {
        net::connect_unspec(&attempt.opening.socket)?;
        // An unconnected socket counts as hung up, whatever the interest.
        attempt.opening.socket.set_interest(EventFlags::ONESHOT);
        attempt.step = Step::Dial { at };
        self.ring_at(at, &attempt.alarm);
        Ok(())
    }
}
