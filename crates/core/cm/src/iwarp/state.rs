//! Each id's socket, and what becomes of it once it is connected.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::sync::{Arc, Weak};

use softverbs_device::{Connection, StreamState};
use softverbs_link::progress::{Contention, Wake};
use softverbs_os::{self as os, Fd};
use softverbs_proto::iwarp as proto;
use softverbs_proto::time::Time;

use super::active::Attempt;
use super::handshake::{DelayedReply, Handshake, extend_after_pause};
use super::passive::{Listener, PendingRequest};
use crate::common::{EventKind, IdKey, Ids, Locked, WatchedFd, watch};
use crate::error::Result;
use crate::host::{Host, IdleQp};

pub(crate) struct IwarpCm {
    pub(super) this: Weak<Locked<Self>>,
    pub(super) ids: Ids,
    pub(super) sockets: HashMap<IdKey, IdSocket>,
    /// The accepted connections whose ready-to-receive message has yet to be reported.
    pub(super) awaiting_rtr: HashSet<IdKey>,
    /// The listener that has most recently answered us.
    pub(super) last_answered: Option<SocketAddr>,
}

/// An id's socket. Dropping it frees the port, rejects the request or closes the connection.
pub(super) enum IdSocket {
    Bound(Fd),
    Listening(Listener),
    Connecting(Box<Attempt>),
    Requested(Box<PendingRequest>),
    Attached(Attached),
}

/// A connection whose start-up is over, and which its QP has taken.
pub(super) struct Attached {
    pub connection: Arc<Connection>,
    /// Until when the ready-to-receive message may come. `None` once established.
    pub rtr_deadline: Option<Time>,
    timer: Arc<IdTimer>,
    pub _delayed_reply: Option<Arc<DelayedReply>>,
}

impl Drop for Attached {
    fn drop(&mut self) {
        self.connection.close();
    }
}

/// Has the progress thread advance an id, at a deadline or when its stream changes state.
pub(super) struct IdTimer {
    cm: Weak<Locked<IwarpCm>>,
    id: IdKey,
}

impl Wake for IdTimer {
    fn on_timer(self: Arc<Self>) {
        if let Some(cm) = self.cm.upgrade() {
            cm.update(|cm| cm.advance(self.id));
        }
    }
}

impl IwarpCm {
    pub fn new(host: Host, this: Weak<Locked<Self>>) -> Self {
        let (sockets, awaiting_rtr) = Default::default();
        Self { this, ids: Ids::new(host), sockets, awaiting_rtr, last_answered: None }
    }

    pub(super) fn timer(&self, id: IdKey) -> Arc<IdTimer> {
        Arc::new(IdTimer { cm: self.this.clone(), id })
    }

    /// Advances `id` whenever `socket` is ready.
    pub(super) fn watch_for(&self, id: IdKey, socket: Fd) -> Result<WatchedFd> {
        watch(&self.ids.host, &self.this, socket, move |cm, _| {
            cm.advance(id);
            true
        })
    }

    /// Hands a connection whose start-up is over to its QP.
    pub(super) fn attach(
        &self,
        id: IdKey,
        handshake: &mut Handshake,
        qp: &IdleQp,
        terms: proto::Negotiated,
    ) -> Result<Attached> {
        let (timer, timeout) = (self.timer(id), self.ids.host.mpa_timeout);
        let observer = Arc::<IdTimer>::downgrade(&timer);
        let connection = qp.connect(terms, &handshake.socket, &mut handshake.tap, observer)?;
        let awaits_rtr = terms.role == proto::Role::Responder && !terms.rtr.is_empty();
        let rtr_deadline = awaits_rtr.then(|| os::now() + timeout);
        rtr_deadline.inspect(|&deadline| self.ids.host.wake_at(deadline, &timer));
        Ok(Attached { connection, rtr_deadline, timer, _delayed_reply: None })
    }

    /// Does whatever is due for an id. It is safe to call this at any time.
    pub(super) fn advance(&mut self, id: IdKey) {
        let next = match self.sockets.remove(&id) {
            Some(IdSocket::Listening(listener)) => Some(self.read_requests(listener)),
            Some(IdSocket::Connecting(attempt)) => self.advance_attempt(id, attempt),
            Some(IdSocket::Attached(attached)) => self.advance_attached(id, attached),
            other => other,
        };
        self.sockets.extend(next.map(|socket| (id, socket)));
    }

    /// Acts on what has arrived on the connections. Their events follow by way of their timers.
    pub(super) fn read_connections(&mut self) {
        self.ids.host.read_connections();
        self.awaiting_rtr.retain(|id| match self.sockets.get(id) {
            Some(IdSocket::Attached(attached)) if attached.rtr_deadline.is_some() => {
                attached.connection.await_reader();
                true
            }
            _ => false,
        });
    }

    fn advance_attached(&mut self, id: IdKey, mut attached: Attached) -> Option<IdSocket> {
        let now = os::now();
        if let Some(deadline) = &mut attached.rtr_deadline
            && extend_after_pause(deadline, now)
        {
            self.ids.host.wake_at(*deadline, &attached.timer);
        }
        let is_late = attached.rtr_deadline.is_some_and(|deadline| deadline <= now);
        if is_late {
            // The message may have arrived while this process was not running.
            attached.connection.receive(Contention::Wait);
        }
        let state = attached.connection.state();
        let timed_out = is_late && state == StreamState::AwaitingFirstFpdu;
        // This is reported even if the stream has ended, since servers take any other event as an
        // error of their own, and exit.
        if (timed_out || state != StreamState::AwaitingFirstFpdu)
            && attached.rtr_deadline.take().is_some()
        {
            self.ids.report(id, EventKind::Established, &[]);
        }
        if timed_out || matches!(state, StreamState::Ended(_)) {
            drop(attached);
            self.ids.report(id, EventKind::Disconnected { timed_out }, &[]);
            return None;
        }
        Some(IdSocket::Attached(attached))
    }
}
