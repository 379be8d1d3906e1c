//! Sending: through the keeper, or straight into a ring of a local socket.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use rustix::io::Errno;
use softverbs_memory::copy_from_program;
use softverbs_os::lock;
use softverbs_os::mapping::Mapping;
use softverbs_volatile::{VolatileSlice, VolatileSliceMut};

use super::session::LocalPeer;
use super::{Attachment, Core, Socket, unicast};
use crate::rdma::Verb;
use crate::shared::records::{Charge, MAX_SPANS, OpHeader, SendHeader, timestamp};
use crate::shared::requests::{Reply, SocketRequest, exactly};
use crate::shared::{CongestionMap, Queue, Writer, port_bit};
use crate::{Flag, MAX_MESSAGE, Message, Operation, Result, Span, Transport};

/// Each route to a local socket holds a descriptor.
const MAX_ROUTES: usize = 128;

pub(super) enum Route {
    Remote(Mapping<CongestionMap>),
    Local { to: Arc<LocalPeer>, lane: Option<usize> },
}

impl Route {
    fn is_congested(&self, port: u16) -> bool {
        match self {
            Self::Remote(map) => map.has(port),
            Self::Local { to, .. } => to.is_congested(),
        }
    }
}

impl Attachment {
    /// Whether `to` is congested. If so, the keeper will learn when that ends.
    pub(super) fn stays_congested(&mut self, to: SocketAddr) -> Result<bool> {
        let route = match self.route(to) {
            Err(Errno::NOBUFS) => return Ok(true),
            route => route?,
        };
        if let Some(Route::Local { to, .. }) = route {
            to.sock.congestion.is_known.store(true, SeqCst);
        }
        Ok(route.is_some_and(|route| route.is_congested(to.port())))
    }

    /// `None` for a local port that nobody has, or that only the keeper can reach.
    fn route(&mut self, to: SocketAddr) -> Result<Option<&Route>> {
        let is_open = |route: &Route| match route {
            Route::Local { to, .. } => to.is_open(),
            Route::Remote(_) => true,
        };
        let host = SocketAddr::new(to.ip(), 0);
        if let Some(known) = [to, host].iter().find(|it| self.routes.get(it).is_some_and(is_open)) {
            return Ok(self.routes.get(known));
        }
        self.routes.retain(|_, route| is_open(route));
        if self.routes.len() >= MAX_ROUTES {
            self.routes.clear();
        }
        let (key, route) = match self.ask(SocketRequest::Route(to))? {
            (Reply::Remote, descriptors) => {
                let [map] = exactly(descriptors)?;
                (host, Route::Remote(Mapping::inheritable(map)?))
            }
            (Reply::Local { inode, lane }, descriptors) => (
                to,
                Route::Local { to: self.session.local_peer((inode, lane), descriptors)?, lane },
            ),
            _ => return Ok(None),
        };
        Ok(Some(self.routes.entry(key).or_insert(route)))
    }
}

impl Operation {
    fn check_shape(&self) -> Result<()> {
        if self.local.len() > MAX_SPANS || self.len() > MAX_MESSAGE as u64 {
            return Err(Errno::MSGSIZE);
        }
        match (self.verb, &self.local[..]) {
            (_, []) => Err(Errno::INVAL),
            (Verb::Atomic(_), [old]) if old.len != 8 || old.address % 8 != 0 => Err(Errno::FAULT),
            _ => Ok(()),
        }
    }

    /// Bad memory for a Write shows when that is copied.
    fn check_memory(&self) -> Result<()> {
        let is_written = self.verb != Verb::Write && self.memory.is_none();
        let check = |span: &Span| if is_written { span.check(true) } else { span.end().map(drop) };
        self.local.iter().try_for_each(check)
    }

    /// How many bytes follow its [`OpHeader`].
    fn trailer_len(&self) -> usize {
        if self.verb == Verb::Write { self.len() as usize } else { size_of_val(&self.local[..]) }
    }

    fn put(&self, writer: &mut Writer<'_>, reports_errors: bool) -> Result<()> {
        let flags = [
            (self.is_silent, OpHeader::SILENT),
            (self.notifies, OpHeader::REPORT_SUCCESS),
            (self.notifies || reports_errors, OpHeader::REPORT_FAILURE),
        ];
        writer.put(&OpHeader {
            verb: self.verb.into(),
            address: self.cookie.address(self.offset),
            token: self.token,
            key: self.cookie.key(),
            len: self.trailer_len() as u32,
            flags: flags.iter().filter(|(is_set, _)| *is_set).map(|(_, bit)| bit).sum(),
        });
        if self.verb != Verb::Write {
            writer.put(&self.local[..]);
            return Ok(());
        }
        for &Span { address, len } in &self.local {
            if self.memory.is_some() {
                let from = std::ptr::with_exposed_provenance(address as usize);
                // SAFETY: it lies in the `Memory` that we hold.
                writer.put_bytes(unsafe { VolatileSlice::from_raw_parts(from, len as usize) });
                continue;
            }
            // SAFETY: the operation's maker has asked for this.
            let copy = |at, into: VolatileSliceMut<'_>| unsafe {
                copy_from_program(address as usize + at, into)
            };
            writer.put_with(len as usize, copy).then_some(()).ok_or(Errno::FAULT)?;
        }
        Ok(())
    }
}

impl Core {
    /// Where a message goes, if it can be sent at all.
    pub(super) fn destination(&self, message: &Message<'_>) -> Result<SocketAddr> {
        let options = &self.sock.options;
        let to = message.to.map(unicast).transpose()?.or_else(|| options.peer.get());
        let (from, to) = options.address.get().zip(to).ok_or(Errno::NOTCONN)?;
        match (from, to) {
            (SocketAddr::V4(_), SocketAddr::V4(_)) => {}
            (SocketAddr::V6(from), SocketAddr::V6(to)) => {
                if from.scope_id() != to.scope_id() && from.scope_id().min(to.scope_id()) != 0 {
                    return Err(Errno::INVAL);
                }
            }
            _ => return Err(Errno::OPNOTSUPP),
        }
        if message.len() > MAX_MESSAGE.min(options.send_limit() as usize) {
            return Err(Errno::MSGSIZE);
        }
        let operations = &message.operations;
        if operations.is_empty() {
            return Ok(to);
        }
        operations.iter().try_for_each(Operation::check_shape)?;
        let atomics = operations.iter().filter(|it| matches!(it.verb, Verb::Atomic(_))).count();
        if message.cookie.is_some() || atomics > 1 || operations.len() - atomics > 1 {
            return Err(Errno::INVAL);
        }
        if options.transport() == Some(Transport::Rdma) { Ok(to) } else { Err(Errno::OPNOTSUPP) }
    }

    /// Fails with `ENOBUFS` if the port is congested, and `EAGAIN` if the send buffer is full.
    fn check_room(&self, route: Option<&Route>, port: u16) -> Result<()> {
        if route.is_some_and(|route| route.is_congested(port)) {
            return Err(Errno::NOBUFS);
        }
        if self.sock.is_full() {
            self.sock.update_writable(self.near.as_fd(), self.far.as_fd());
            return Err(Errno::AGAIN);
        }
        Ok(())
    }

    fn offer(&self, attachment: &mut Attachment, message: &Message<'_>) -> Result<usize> {
        let to = self.destination(message)?;
        self.check_room(attachment.route(to)?, to.port())?;
        message.operations.iter().try_for_each(Operation::check_memory)?;
        if let Some(cookie) = message.cookie {
            attachment.ask(SocketRequest::Check(cookie.key()))?;
        }
        if !self.sock.options.has_sent.load(Relaxed) {
            self.sock.options.has_sent.store(true, Relaxed);
        }
        let route = attachment.route(to)?;
        if !route.is_some_and(|route| self.deliver_by_lane(route, message)) {
            let is_local = !matches!(route, Some(Route::Remote(_)));
            self.enqueue(message, to, is_local, attachment.session.id)?;
            attachment.session.mark_pending(attachment.slot);
            self.sock.update_writable(self.near.as_fd(), self.far.as_fd());
        }
        Ok(message.len())
    }

    /// Delivers it without the keeper, if that is possible and overtakes nothing.
    fn deliver_by_lane(&self, route: &Route, message: &Message<'_>) -> bool {
        let Route::Local { to, lane: Some(lane) } = route else { return false };
        let Some(from) = self.sock.options.address.get() else { return false };
        let LocalPeer { sock, far } = &**to;
        let may_overtake = !message.operations.is_empty()
            || self.sock.account.get().relayed != 0
            || sock.congestion.overflows.load(SeqCst);
        let (origin, len) = ((from.into(), message.cookie.map_or(0, |it| it.0)), message.len());
        let lane = sock.mapped(Queue::Lane(*lane)).filter(|_| !may_overtake);
        let Some(mut writer) = lane.and_then(|it| sock.begin_message(it, origin, timestamp, len))
        else {
            return false;
        };
        message.pieces().iter().for_each(|piece| writer.put(&**piece));
        sock.admit(len);
        writer.commit();
        sock.signal_input(far.as_fd());
        true
    }

    fn enqueue(
        &self,
        message: &Message<'_>,
        to: SocketAddr,
        is_local: bool,
        session: u64,
    ) -> Result<()> {
        let (account, operations) = (&self.sock.account, &message.operations);
        let ops: usize = operations.iter().map(|it| size_of::<OpHeader>() + it.trailer_len()).sum();
        let len = size_of::<SendHeader>() + ops + message.len();
        let outbox = self.sock.map(Queue::Outbox, &self.file)?;
        let mut writer = outbox.reserve(len).ok_or(Errno::AGAIN)?;
        let charges = operations.iter().map(|it| Charge::of_operation(it.verb, it.len()));
        let charge = charges.fold(Charge::of_message(message.len(), is_local), Charge::plus);
        writer.put(&SendHeader {
            charge,
            to: to.into(),
            cookie: message.cookie.map_or(0, |it| it.0),
            session,
            ops: operations.len() as u32,
            is_local: is_local.into(),
        });
        let reports_errors = self.sock.options.has(Flag::ReportErrors);
        operations.iter().try_for_each(|operation| operation.put(&mut writer, reports_errors))?;
        message.pieces().iter().for_each(|piece| writer.put(&**piece));

        if charge.fetches > 0 {
            self.keep_targets(operations);
        }
        account.add(charge);
        writer.commit();
        Ok(())
    }

    /// Keeps the memory of Reads and atomics until no such operation is left.
    fn keep_targets(&self, operations: &[Operation]) {
        self.has_lent.store(true, SeqCst);
        let mut targets = lock(&self.targets);
        if self.sock.account.get().fetches == 0 {
            targets.clear();
        }
        if targets.len() + 1 >= targets.capacity() {
            targets.sort_by_key(|memory| (memory.span().address, memory.span().len));
            targets.dedup_by_key(|memory| memory.span());
            let len = targets.len();
            targets.reserve(len);
        }
        let fetches = operations.iter().filter(|operation| operation.verb != Verb::Write);
        targets.extend(fetches.filter_map(|operation| operation.memory.clone()));
    }
}

impl Socket {
    /// Sends a message, and returns its length. It never waits for room.
    ///
    /// # Errors
    ///
    /// `EAGAIN` if the send buffer is full. `ENOBUFS` if the port is congested, and the descriptor
    /// then becomes readable when that has ended. Otherwise those of [`Self::send`].
    pub fn try_send(&self, message: &Message<'_>) -> io::Result<usize> {
        if self.0.sock.relieved.load(Relaxed) != 0 && !self.flag(Flag::CongestionMonitor) {
            self.0.sock.relieved.store(0, SeqCst);
            self.rest()?;
        }
        Ok(self.0.attached(|attachment| {
            loop {
                let outcome = self.0.offer(attachment, message);
                if outcome != Err(Errno::NOBUFS) {
                    return outcome;
                }
                let to = self.0.destination(message)?;
                self.0.sock.awaited.fetch_or(port_bit(to.port()), SeqCst);
                if attachment.stays_congested(to)? {
                    return outcome;
                }
            }
        })?)
    }

    /// Like [`Self::try_send`], for a caller that does its own waiting: after `ENOBUFS` the
    /// descriptor does not become readable. See [`Self::relief`].
    ///
    /// # Errors
    ///
    /// Those of [`Self::try_send`].
    pub fn offer(&self, message: &Message<'_>) -> io::Result<usize> {
        Ok(self.0.attached(|attachment| self.0.offer(attachment, message))?)
    }
}
