//! One connection of the connection manager, from its handshake to its end.

use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use softverbs_engine::cm::{EventKind, Params, PathEnds};
use softverbs_engine::verbs::{QpAttr, QpMask, QpState};
use softverbs_os::wait::Deadline;

use crate::backend::IdKey;
use crate::{
    ConnectOptions, Error, ErrorKind, Event, Peer, RejectReason, Rejection, Result, Target, backend,
};

enum Role {
    Connecting(Target),
    Accepting(Peer),
}

pub struct CmConnection {
    /// A failed handshake gives it up, which tells a peer that may yet answer.
    pub id: Option<backend::Id>,
    pub key: IdKey,
    qp: Arc<backend::QueuePair>,
    role: Role,
    options: ConnectOptions,
    pub deadline: Option<Instant>,
    /// How the handshake ended.
    pub outcome: Option<Result<Peer>>,
    has_ended: bool,
    pub wakers: Vec<Waker>,
}

fn params(options: &ConnectOptions) -> Params<'_> {
    Params {
        private_data: &options.private_data,
        incoming_reads: options.incoming_reads,
        outgoing_reads: options.outgoing_reads,
        retry_count: options.retries,
        rnr_retry_count: options.rnr_retries,
        ..Params::default()
    }
}

impl CmConnection {
    fn new(
        id: backend::Id,
        qp: &Arc<backend::QueuePair>,
        role: Role,
        options: ConnectOptions,
    ) -> Self {
        let Deadline(deadline) = Deadline::after(Some(options.timeout));
        let (key, id, qp, wakers) = (id.key(), Some(id), qp.clone(), Vec::new());
        Self { id, key, qp, role, options, deadline, outcome: None, has_ended: false, wakers }
    }

    pub fn connect(
        channel: &backend::Channel,
        qp: &Arc<backend::QueuePair>,
        (to, alternate): (Target, Option<PathEnds>),
        options: &ConnectOptions,
    ) -> Result<Self> {
        let id = channel.resolve(to, alternate, options)?;
        Ok(Self::new(id, qp, Role::Connecting(to), options.clone()))
    }

    pub fn accept(
        id: backend::Id,
        qp: &Arc<backend::QueuePair>,
        peer: Peer,
        options: &ConnectOptions,
    ) -> Result<Self> {
        let mut options = options.clone();
        options.incoming_reads = options.incoming_reads.map(|it| it.min(peer.incoming_reads));
        options.outgoing_reads = options.outgoing_reads.map(|it| it.min(peer.outgoing_reads));
        options.ack_timeout.map(|code| id.set_ack_timeout(code)).transpose()?;
        let asked = (peer.incoming_reads, peer.outgoing_reads);
        id.accept(qp, &params(&options), asked)?;
        let connection = Self::new(id, qp, Role::Accepting(peer), options);
        connection.set_rnr_wait();
        Ok(connection)
    }

    /// The connection manager would have a Send that finds no receive wait 655 ms to try again.
    fn set_rnr_wait(&self) {
        let attr = QpAttr { min_rnr_timer: self.options.rnr_wait, ..QpAttr::default() };
        // This fails only on iWARP, or if the queue pair already has, which its completions report.
        let _ = self.qp.modify(&attr, QpMask::MIN_RNR_TIMER);
    }

    pub fn on_event(&mut self, kind: EventKind, private_data: Vec<u8>) -> Option<Event> {
        let number = self.qp.number();
        match kind {
            EventKind::AlternatePathLoaded => Some(Event::AlternatePathLoaded(number)),
            EventKind::AlternatePathRefused(_) => Some(Event::AlternatePathRefused(number)),
            _ if self.outcome.is_none() => {
                let outcome = self.advance(kind, private_data).transpose()?;
                Some(self.conclude(outcome))
            }
            EventKind::Disconnected { .. } | EventKind::Rejected(_) => self.end(),
            _ => None,
        }
    }

    /// Takes the handshake's next step, and returns the peer if that was the last.
    fn advance(&self, kind: EventKind, private_data: Vec<u8>) -> Result<Option<Peer>> {
        let unreachable = |reason: &'static str| Err(Error::new(ErrorKind::Unreachable, reason));
        let Some(id) = &self.id else { return Ok(None) };
        match (kind, &self.role) {
            (EventKind::AddressResolved, _) => id.resolve_route()?,
            (EventKind::RouteResolved, _) => id.connect(&self.qp, &params(&self.options))?,
            (EventKind::ConnectResponse(terms), Role::Connecting(_)) => {
                id.establish(&self.qp)?;
                self.set_rnr_wait();
                return Ok(Some(super::peer(id, terms, private_data)));
            }
            (EventKind::Established | EventKind::ConnectResponse(_), Role::Accepting(peer)) => {
                return Ok(Some(peer.clone()));
            }
            (EventKind::AddressError, _) => {
                return unreachable("no port of the device leads there");
            }
            (EventKind::Unreachable, _) => return unreachable("the peer does not answer"),
            (EventKind::Rejected(reason), _) => {
                let rejection = Rejection { reason: RejectReason(reason.0), private_data };
                let error = Error::new(ErrorKind::Rejected, reason.to_string());
                return Err(error.with_rejection(rejection));
            }
            (EventKind::Disconnected { .. }, _) => {
                return Err(Error::new(ErrorKind::Rejected, "the peer has hung up"));
            }
            (EventKind::Failed { errno }, _) => {
                return Err(Error::os(std::io::Error::from_raw_os_error(errno)));
            }
            _ => {}
        }
        Ok(None)
    }

    fn conclude(&mut self, outcome: Result<Peer>) -> Event {
        let diagnosis = self.id.as_ref().and_then(backend::Id::diagnosis);
        let outcome = outcome.map_err(|error| error.with_diagnosis(diagnosis));
        let outcome = outcome.map_err(|error| match &self.role {
            Role::Connecting(to) => error.during(format_args!("connect to {to}")),
            Role::Accepting(peer) => error.during(format_args!("accept {}", peer.address)),
        });
        let number = self.qp.number();
        match self.outcome.insert(outcome).clone() {
            Ok(_) => Event::Connected(number),
            Err(error) => {
                self.has_ended = true;
                self.flush();
                self.id = None;
                Event::ConnectFailed(number, error)
            }
        }
    }

    pub fn load_alternate_path(&self, ends: PathEnds) -> Option<Result<()>> {
        let backend::Either::Soft(id) = self.id.as_ref()? else { return None };
        Some(id.load_alternate_path(ends))
    }

    fn flush(&self) {
        // Every state leads to this one.
        let _ = self.qp.enter(QpState::Error);
    }

    pub fn expire(&mut self) -> Option<Event> {
        let error = Error::new(ErrorKind::TimedOut, "the time ran out");
        self.outcome.is_none().then(|| self.conclude(Err(error)))
    }

    /// Data shows that the connection is established, even if the peer's last message is lost.
    pub fn on_first_packet(&mut self) -> Option<Event> {
        if let Some(id) = self.id.as_ref().filter(|_| self.outcome.is_none()) {
            id.notify_established();
        }
        None
    }

    /// Starts a disconnection, answers the peer's, or gives up the handshake.
    pub fn end(&mut self) -> Option<Event> {
        if self.outcome.is_none() {
            return Some(self.conclude(Err(Error::new(ErrorKind::Other, "it was called off"))));
        }
        if std::mem::replace(&mut self.has_ended, true) {
            return None;
        }
        self.flush();
        self.id.as_ref().inspect(|id| id.disconnect());
        Some(Event::Disconnected(self.qp.number()))
    }
}
