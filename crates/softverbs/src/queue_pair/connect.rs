//! Connecting a queue pair through the connection manager. The device's agent thread does the
//! waiting.

use softverbs_engine::verbs::QpState;

use super::{QueuePair, paths};
use crate::agent::{Agent, CmConnection};
use crate::types::During;
use crate::{ConnectOptions, ConnectRequest, Error, Peer, Result, Service, Target};

impl QueuePair {
    pub(crate) fn agent(&self) -> &std::sync::Arc<Agent> {
        self.domain.device().agent()
    }

    pub(super) fn require_unused(&self) -> Result<()> {
        if self.raw.query()?.state == QpState::Init && !self.agent().knows(self.number) {
            Ok(())
        } else {
            Err(Error::invalid("the queue pair is for datagrams, or has been connected before"))
        }
    }

    fn require_connectable(&self) -> Result<()> {
        if self.service != Service::Reliable {
            return Err(Error::invalid("the connection manager makes only reliable connections"));
        }
        self.require_unused()
    }

    /// Connects to a listener, and waits until the connection is established.
    ///
    /// # Errors
    ///
    /// [`Rejected`](crate::ErrorKind::Rejected), [`Unreachable`](crate::ErrorKind::Unreachable) or
    /// [`TimedOut`](crate::ErrorKind::TimedOut). Its receives are then flushed, and a new attempt
    /// needs a new queue pair. [`InvalidInput`](crate::ErrorKind::InvalidInput) if it was connected
    /// before, or an option is out of range.
    pub fn connect(&self, to: impl Into<Target>, options: &ConnectOptions) -> Result<Peer> {
        self.start_connect(to, options)?;
        self.wait_connected()
    }

    /// Accepts a request, and waits until the connection is established.
    ///
    /// # Errors
    ///
    /// Those of [`Self::connect`].
    pub fn accept(&self, request: ConnectRequest, options: &ConnectOptions) -> Result<Peer> {
        self.start_accept(request, options)?;
        self.wait_connected()
    }

    /// Begins [`Self::connect`], which goes on by itself. The outcome is an [`Event`](crate::Event),
    /// and is also what [`Self::wait_connected`] returns.
    ///
    /// # Errors
    ///
    /// Those of [`Self::connect`] that are known at once.
    pub fn start_connect(&self, to: impl Into<Target>, options: &ConnectOptions) -> Result<()> {
        let to = to.into();
        let started = self.require_connectable().and_then(|()| {
            let ends = options.alternate.map(|path| paths::ends(self.domain.device(), &path));
            let to = (to, ends.transpose()?);
            self.agent().add(&self.raw, |it| CmConnection::connect(it, &self.raw, to, options))
        });
        started.during(format_args!("connect to {to}"))
    }

    /// Begins [`Self::accept`], like [`Self::start_connect`].
    ///
    /// # Errors
    ///
    /// Those of [`Self::connect`] that are known at once. The request is then refused.
    pub fn start_accept(&self, request: ConnectRequest, options: &ConnectOptions) -> Result<()> {
        let ConnectRequest { id, peer, device } = request;
        let from = peer.address;
        let started = if device.is(self.domain.device()) {
            let accept = |_: &_| CmConnection::accept(id, &self.raw, peer, options);
            self.require_connectable().and_then(|()| self.agent().add(&self.raw, accept))
        } else {
            Err(Error::invalid("the request came to another open device"))
        };
        started.during(format_args!("accept {from}"))
    }

    /// Waits for the outcome of [`Self::start_connect`] or [`Self::start_accept`], at most for the
    /// time limit in their options. A connection that was made counts, even if it has since ended.
    ///
    /// # Errors
    ///
    /// Those of [`Self::connect`].
    pub fn wait_connected(&self) -> Result<Peer> {
        self.agent().wait_for_outcome(self.number)
    }

    /// The other end, once the connection manager has made the connection.
    pub fn peer(&self) -> Option<Peer> {
        self.agent().outcome(self.number, None)?.ok()
    }

    /// Ends the connection, or the attempt at one. Unfinished work completes as
    /// [`Flushed`](crate::Status::Flushed), which is how its memory comes back.
    ///
    /// # Errors
    ///
    /// If the device has failed.
    pub fn disconnect(&self) -> Result<()> {
        if self.agent().disconnect(self.number) {
            return Ok(());
        }
        self.raw.enter(QpState::Error).during("disconnect")
    }

    /// Whether it can send, as far as this side knows.
    pub fn is_connected(&self) -> bool {
        self.raw.query().is_ok_and(|attr| attr.state == QpState::Rts)
    }
}
