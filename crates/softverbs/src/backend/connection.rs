//! The engine's connection manager. Each listener and each connection has a channel to itself.

use std::fmt::Display;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use softverbs_engine as engine;
use softverbs_engine::cm::{
    self, Channel, Event, EventKind, Id, Params, PortSpace, RejectReason, Terms,
};
use softverbs_engine::verbs::{QpAttr, QpMask, QpState, QpType};

use super::{Deadline, Device, QueuePair};
use crate::{ConnectOptions, Error, ErrorKind, Peer, Result};

/// The timer code for 0.64 ms.
const RNR_WAIT: u8 = 12;

/// What a call is doing, for its errors.
#[derive(Clone, Copy)]
struct Attempt(&'static str, SocketAddr);

impl Attempt {
    fn error(self, kind: ErrorKind, reason: impl Display) -> Error {
        Error::new(kind, format!("cannot {} {}: {reason}", self.0, self.1))
    }

    fn check<T>(self, result: cm::Result<T>) -> Result<T> {
        use cm::Error::*;
        result.map_err(|error| {
            let kind = match &error {
                AddressInUse(_) | WildcardInUse(_) => ErrorKind::AddressInUse,
                ForeignAddress(_) | NoDevice(_) => ErrorKind::Unreachable,
                System(cause) if cause.kind() == std::io::ErrorKind::NetworkUnreachable => {
                    ErrorKind::Unreachable
                }
                NoScope(_) | Family { .. } | ReadDepth { .. } | Connection(_) => {
                    ErrorKind::InvalidInput
                }
                _ => ErrorKind::Other,
            };
            self.error(kind, error)
        })
    }

    /// The next event, unless it is one of failure.
    fn next(self, channel: &Channel, deadline: Deadline) -> Result<Event> {
        let event = channel.next(deadline.left());
        let event = event.ok_or_else(|| self.error(ErrorKind::TimedOut, "the time ran out"))?;
        let (kind, reason) = match event.kind {
            EventKind::AddressError => (ErrorKind::Unreachable, "no port leads there"),
            EventKind::Unreachable => (ErrorKind::Unreachable, "the peer does not answer"),
            EventKind::Rejected(RejectReason::INVALID_SERVICE_ID) => {
                (ErrorKind::Rejected, "nothing listens there")
            }
            EventKind::Rejected(_) | EventKind::Disconnected { .. } => {
                (ErrorKind::Rejected, "the peer refused")
            }
            EventKind::Failed { errno } => {
                let cause = std::io::Error::from_raw_os_error(errno);
                return Err(self.error(ErrorKind::Unreachable, cause));
            }
            _ => return Ok(event),
        };
        Err(self.error(kind, reason))
    }
}

pub(super) struct Connection {
    id: Id,
    channel: Channel,
    ended: AtomicBool,
}

impl Connection {
    fn open(device: &Arc<engine::Device>) -> cm::Result<Self> {
        let channel = Channel::new(device)?;
        Ok(Self {
            id: Id::new(&channel, PortSpace::Tcp, QpType::Rc)?,
            channel,
            ended: false.into(),
        })
    }
}

fn peer(address: SocketAddr, terms: Terms, private_data: Vec<u8>) -> Peer {
    let cm::ReadDepths { incoming, outgoing } = terms.depths;
    Peer { address, private_data, outgoing_reads: outgoing, incoming_reads: incoming }
}

fn params(options: &ConnectOptions) -> Params<'_> {
    let ConnectOptions { ref private_data, incoming_reads, outgoing_reads, .. } = *options;
    Params { private_data, incoming_reads, outgoing_reads, ..Params::default() }
}

pub struct Listener {
    connection: Connection,
    address: SocketAddr,
}

/// Dropping it rejects the request.
pub struct Request(Connection);

impl Device {
    pub fn listen(&self, address: SocketAddr) -> Result<Listener> {
        let listener = Connection::open(self.0.device()).and_then(|connection| {
            connection.id.bind(address)?;
            connection.id.listen(0)?;
            Ok(Listener { address: connection.id.route().source.unwrap_or(address), connection })
        });
        Attempt("listen on", address).check(listener)
    }
}

impl Listener {
    pub fn local_address(&self) -> SocketAddr {
        self.address
    }

    pub fn wait(&self, deadline: Deadline) -> Result<(Request, Peer)> {
        let attempt = Attempt("get a request at", self.address);
        let listening = &self.connection.channel;
        loop {
            let event = attempt.next(listening, deadline)?;
            if let (EventKind::ConnectRequest(terms), Some(id)) = (event.kind, event.request)
                && let Some(address) = id.route().destination
            {
                // The id takes along any events that it already has on the listener's channel.
                let channel = attempt.check(Channel::new(listening.device()))?;
                attempt.check(id.migrate(&channel))?;
                let request = Request(Connection { id, channel, ended: false.into() });
                return Ok((request, peer(address, terms, event.private_data)));
            }
        }
    }
}

impl QueuePair {
    fn check_unused(&self, attempt: Attempt) -> Result<()> {
        if attempt.check(self.qp.query().map_err(Into::into))?.state == QpState::Init {
            Ok(())
        } else {
            Err(attempt.error(ErrorKind::InvalidInput, "the queue pair has been used before"))
        }
    }

    /// The connection manager would have a Send that finds no receive wait 655 ms to try again.
    fn shorten_rnr_wait(&self) {
        let attr = QpAttr { min_rnr_timer: RNR_WAIT, ..QpAttr::default() };
        // This fails only if the queue pair already has, which its completions report.
        let _ = self.qp.modify(&attr, QpMask::MIN_RNR_TIMER);
    }

    /// The peer's answer to a request or an acceptance. Without one the queue pair is flushed.
    fn answer(&self, attempt: Attempt, channel: &Channel, deadline: Deadline) -> Result<Event> {
        attempt.next(channel, deadline).inspect_err(|_| Id::abandon(Some(&self.qp)))
    }

    pub fn connect(&mut self, address: SocketAddr, options: &ConnectOptions) -> Result<Peer> {
        let (attempt, deadline) =
            (Attempt("connect to", address), Deadline::after(Some(options.timeout)));
        self.check_unused(attempt)?;
        let connection = attempt.check(Connection::open(self.qp.pd().context().device()))?;
        let Connection { id, channel, .. } = &connection;
        attempt.check(id.resolve_address(None, address))?;
        attempt.next(channel, deadline)?;
        attempt.check(id.resolve_route())?;
        attempt.next(channel, deadline)?;
        attempt.check(id.connect(Some(&self.qp), &params(options)))?;

        let event = self.answer(attempt, channel, deadline)?;
        let EventKind::ConnectResponse(terms) = event.kind else {
            return Err(attempt.error(ErrorKind::Other, format!("unexpected {:?}", event.kind)));
        };
        attempt.check(id.establish(Some(&self.qp)))?;
        self.shorten_rnr_wait();
        self.connection = Some(connection);
        Ok(peer(address, terms, event.private_data))
    }

    pub fn accept(
        &mut self,
        request: Request,
        peer: &Peer,
        options: &ConnectOptions,
    ) -> Result<()> {
        let (attempt, deadline) =
            (Attempt("accept", peer.address), Deadline::after(Some(options.timeout)));
        self.check_unused(attempt)?;
        let Connection { id, channel, .. } = &request.0;
        if channel.try_next().is_some() {
            return Err(attempt.error(ErrorKind::Rejected, "the peer has given up"));
        }
        let mut params = params(options);
        params.incoming_reads = params.incoming_reads.map(|depth| depth.min(peer.incoming_reads));
        params.outgoing_reads = params.outgoing_reads.map(|depth| depth.min(peer.outgoing_reads));
        attempt.check(id.accept(Some(&self.qp), &params))?;
        self.shorten_rnr_wait();
        self.answer(attempt, channel, deadline)?;
        self.connection = Some(request.0);
        Ok(())
    }

    pub fn disconnect(&self) -> Result<()> {
        let connection = self.connection.as_ref();
        let connection =
            connection.ok_or_else(|| Error::invalid("the queue pair was never connected"))?;
        connection.ended.store(true, Ordering::Relaxed);
        let failed = |error| Error::new(ErrorKind::Other, format!("cannot disconnect: {error}"));
        connection.id.disconnect(Some(&self.qp)).map_err(failed)
    }

    pub fn is_connected(&self) -> bool {
        let Some(connection) = &self.connection else { return false };
        while let Some(event) = connection.channel.try_next() {
            if matches!(event.kind, EventKind::Disconnected { .. }) {
                // This flushes the queue pair even if the peer cannot be answered.
                let _ = self.disconnect();
            }
        }
        !connection.ended.load(Ordering::Relaxed)
            && self.qp.query().is_ok_and(|attr| attr.state == QpState::Rts)
    }
}
