//! Stream sockets: binding, listening, connecting and closing.

mod backlog;
mod connection;
mod mappings;
mod rings;

use std::mem::replace;
use std::net::{Shutdown, SocketAddr};
use std::sync::{Arc, Mutex, Weak};
use std::task::Waker;
use std::time::Instant;

use rustix::event::PollFlags;
use rustix::io::Errno;
use softverbs_engine::cm::{Event, EventKind, Id, IdOption, Params, PortSpace, Route};
use softverbs_engine::verbs::QpType;
use softverbs_engine::{Pd, Qp};
use softverbs_os::lock;

use self::backlog::Backlog;
use self::connection::{Connection, Resources};
pub use self::mappings::Mapping;
use crate::error::{Error, Result};
use crate::socket::{Family, Options, Socket};
use crate::stack::{Handler, Stack};
use crate::waiting::Waiters;
use crate::wire::PrivateData;

enum Phase {
    Idle,
    Listening(Backlog<Stream>),
    Connecting(Box<Resources>),
    Open(Box<Connection>),
    /// Connecting failed, for a reason that is kept until it is reported.
    Failed(Option<Errno>),
    Closed,
}

struct State {
    phase: Phase,
    id: Id,
    options: Options,
    /// What the program bound it to, which holds for every attempt to connect.
    bound: Option<SocketAddr>,
    /// The listener that accepted it, until the peer has completed the connection.
    listener: Weak<Stream>,
}

pub struct Stream {
    me: Weak<Self>,
    family: Family,
    waiters: Arc<Waiters>,
    state: Mutex<State>,
    stack: Arc<Stack>,
}

impl State {
    fn qp(&self) -> Option<&Qp> {
        match &self.phase {
            Phase::Connecting(own) => Some(&own.queues.qp),
            Phase::Open(connection) => Some(&connection.own.queues.qp),
            _ => None,
        }
    }

    fn connection(&mut self) -> Result<&mut Connection> {
        match &mut self.phase {
            Phase::Open(connection) => Ok(connection),
            Phase::Connecting(_) => Err(Error::WouldBlock),
            Phase::Failed(error) => Err(error.take().unwrap_or(Errno::NOTCONN).into()),
            Phase::Idle | Phase::Listening(_) => Err(Errno::NOTCONN.into()),
            Phase::Closed => Err(Errno::BADF.into()),
        }
    }

    /// The peer has accepted our request.
    fn establish(&mut self, private_data: &[u8]) {
        let Phase::Connecting(own) = replace(&mut self.phase, Phase::Failed(Some(Errno::PROTO)))
        else {
            return;
        };
        match PrivateData::parse(private_data) {
            Some(peer) if self.id.establish(Some(&own.queues.qp)).is_ok() => {
                self.phase = Phase::Open(Box::new(Connection::new(*own, peer)));
            }
            Some(_) => self.phase = Phase::Failed(Some(Errno::CONNABORTED)),
            None => self.id.close(),
        }
    }

    /// The connection manager has ended the connection, or the attempt at one.
    fn end(&mut self, error: Option<Errno>) {
        let _ = self.id.disconnect(self.qp());
        match &mut self.phase {
            Phase::Open(connection) => {
                connection.progress();
                connection.end(error);
                connection.error = connection.error.or(error);
            }
            Phase::Connecting(_) => self.phase = Phase::Failed(error.or(Some(Errno::CONNRESET))),
            _ => {}
        }
    }
}

/// Passes on to the id those of its options that differ.
fn configure(id: &Id, old: &Options, new: &Options) -> Result<()> {
    if old.reuse_address != new.reuse_address {
        // The id refuses this only once it is too late to matter.
        let _ = id.set_option(IdOption::ReuseAddress(new.reuse_address));
    }
    if let Some(only) = new.v6_only.filter(|_| old.v6_only != new.v6_only) {
        id.set_option(IdOption::FamilyOnly(only))?;
    }
    if old.traffic_class != new.traffic_class {
        id.set_option(IdOption::TrafficClass(new.traffic_class))?;
    }
    Ok(())
}

impl Stream {
    pub fn new(stack: &Arc<Stack>, family: Family) -> Result<Arc<Self>> {
        let id = Id::new(&stack.channel, PortSpace::Tcp, QpType::Rc)?;
        let (phase, options, listener) = (Phase::Idle, Options::default(), Weak::new());
        Ok(Self::wrap(stack, family, State { phase, id, options, bound: None, listener }))
    }

    fn wrap(stack: &Arc<Stack>, family: Family, state: State) -> Arc<Self> {
        let key = state.id.key();
        let stream = Arc::new_cyclic(|me| Self {
            me: me.clone(),
            family,
            waiters: Arc::default(),
            state: Mutex::new(state),
            stack: Arc::clone(stack),
        });
        stack.add_stream(key, stream.me.clone());
        stream
    }

    /// Where the memory of a [`Mapping`] must be registered.
    pub fn pd(&self) -> &Arc<Pd> {
        &self.stack.pd
    }

    pub fn family(&self) -> Family {
        self.family
    }

    /// Takes the error that no call has reported yet.
    pub fn take_error(&self) -> Option<Errno> {
        match &mut lock(&self.state).phase {
            Phase::Open(connection) => connection.error.take(),
            Phase::Failed(error) => error.take(),
            _ => None,
        }
    }

    pub fn route(&self) -> Route {
        lock(&self.state).id.route()
    }

    pub fn is_listening(&self) -> bool {
        matches!(lock(&self.state).phase, Phase::Listening(_))
    }

    pub fn listen(&self, backlog: usize) -> Result<()> {
        let state = &mut *lock(&self.state);
        if matches!(state.phase, Phase::Idle) {
            if state.id.route().source.is_none() {
                state.id.bind(self.family.wildcard())?;
            }
            state.id.listen(0)?;
            state.phase = Phase::Listening(Backlog::new());
        }
        self.with_backlog(state, |waiting| waiting.set_capacity(backlog))
    }

    pub fn accept(&self) -> Result<Arc<Self>> {
        let next = self.with_backlog(&mut lock(&self.state), |backlog| backlog.ready.pop_front());
        next?.ok_or(Error::WouldBlock)
    }

    /// Changes the backlog, and then answers the requests that it has room for.
    fn with_backlog<T>(
        &self,
        state: &mut State,
        change: impl FnOnce(&mut Backlog<Self>) -> T,
    ) -> Result<T> {
        let Phase::Listening(backlog) = &mut state.phase else { return Err(Errno::INVAL.into()) };
        let result = change(backlog);
        backlog.admit(|id, peer| self.answer(id, peer, state.options));
        Ok(result)
    }

    fn answer(&self, id: Id, peer: PrivateData, options: Options) -> Result<Arc<Self>> {
        let own = Resources::new(&self.stack, &id, options)?;
        let private_data = &own.private_data().encode();
        let phase = Phase::Open(Box::new(Connection::new(own, peer)));
        let state = State { phase, id, options, bound: None, listener: self.me.clone() };
        let stream = Self::wrap(&self.stack, self.family, state);
        let state = lock(&stream.state);
        state.id.accept(state.qp(), &Params { private_data, ..Params::default() })?;
        drop(state);
        Ok(stream)
    }

    fn request(&self, state: &mut State, address: SocketAddr) -> Result<()> {
        state.id.resolve_address(None, address)?;
        state.id.route().destination.ok_or(Errno::NETUNREACH)?;
        state.id.resolve_route()?;
        let own = Resources::new(&self.stack, &state.id, state.options)?;
        let params = Params {
            private_data: &own.private_data().encode(),
            // The protocol has no Reads, but iWARP's start-up may use one.
            incoming_reads: Some(1),
            outgoing_reads: Some(1),
            flow_control: true,
            ..Params::default()
        };
        state.id.connect(Some(&own.queues.qp), &params)?;
        state.phase = Phase::Connecting(Box::new(own));
        Ok(())
    }

    fn schedule_keepalive(&self, state: &State) {
        if state.options.keepalive
            && let Some(time) = Instant::now().checked_add(state.options.keepalive_period)
        {
            self.stack.keep_alive_at(state.id.key(), time);
        }
    }

    /// Takes as much of `data` as there is room for.
    pub fn send(&self, data: &[u8]) -> Result<usize> {
        lock(&self.state).connection()?.send(data)
    }

    /// Tells the peer that this process is about to exit. Unless more is sent, the peer then
    /// reports the disconnection as the end of the stream and not as a reset.
    pub fn announce_leaving(&self) {
        if let Phase::Open(connection) = &mut lock(&self.state).phase {
            connection.announce_leaving();
        }
    }

    /// Returns 0 at the end of the stream, and fails if the peer has gone without ending it.
    pub fn receive(&self, into: &mut [u8]) -> Result<usize> {
        lock(&self.state).connection()?.receive(into)
    }

    /// Like [`Self::receive`], but passes over `skip` bytes and leaves all unread.
    pub fn peek(&self, skip: usize, into: &mut [u8]) -> Result<usize> {
        lock(&self.state).connection()?.peek(skip, into)
    }

    /// The peer learns of the mapping before any data that is sent after this.
    pub fn map(&self, mapping: Mapping) -> Result<()> {
        lock(&self.state).connection()?.map(mapping)
    }

    /// The peer is not told, and a write of its to the old offsets ends the connection.
    pub fn unmap(&self, addr: u64, len: usize) -> Result<Mapping> {
        lock(&self.state).connection()?.mappings.remove(addr, len)
    }

    /// Writes to the peer's mappings, in order with the stream, up to an offset that is in none.
    pub fn write_at(&self, offset: u64, data: &[u8]) -> Result<usize> {
        lock(&self.state).connection()?.write_at(offset, data)
    }
}

impl Handler for Stream {
    fn on_event(&self, Event { id, kind, private_data, request }: Event) {
        let mut state = lock(&self.state);
        match (kind, request) {
            _ if id != state.id.key() => return,
            (_, Some(request)) => {
                let add = |backlog: &mut Backlog<_>| backlog.on_request(request, &private_data);
                let _ = self.with_backlog(&mut state, add);
            }
            (EventKind::ConnectResponse(_), _) => state.establish(&private_data),
            (EventKind::Established, _) => {}
            (EventKind::Disconnected { .. }, _) => state.end(None),
            (EventKind::Rejected(_), _) => state.end(Some(Errno::CONNREFUSED)),
            (EventKind::Unreachable, _) => state.end(Some(Errno::TIMEDOUT)),
            (EventKind::Failed { errno }, _) => state.end(Some(Errno::from_raw_os_error(errno))),
            _ => return,
        }
        if let Phase::Open(connection) = &mut state.phase {
            // This offers the second half of the receive buffer.
            connection.progress();
            self.schedule_keepalive(&state);
        }
        let listener = std::mem::take(&mut state.listener).upgrade();
        drop(state);
        self.waiters.wake_all();
        if let Some(listener) = listener {
            let made = matches!(kind, EventKind::Established | EventKind::Disconnected { .. });
            let complete = |backlog: &mut Backlog<_>| backlog.on_completed(self, made);
            let _ = listener.with_backlog(&mut lock(&listener.state), complete);
            listener.waiters.wake_all();
        }
    }

    fn on_keepalive(&self) {
        let state = &mut *lock(&self.state);
        if let (Phase::Open(connection), true) = (&mut state.phase, state.options.keepalive) {
            connection.probe();
            self.schedule_keepalive(state);
        }
    }
}

impl Socket for Stream {
    fn options(&self) -> Options {
        lock(&self.state).options
    }

    fn set_options(&self, options: Options) -> Result<()> {
        let state = &mut *lock(&self.state);
        configure(&state.id, &state.options, &options)?;
        let old = replace(&mut state.options, options.granted());
        if state.qp().is_some() {
            let Options { send_buffer, receive_buffer, .. } = old;
            state.options = Options { send_buffer, receive_buffer, ..state.options };
            self.schedule_keepalive(state);
        }
        Ok(())
    }

    fn bind(&self, address: SocketAddr) -> Result<()> {
        let (state, address) = (&mut *lock(&self.state), self.family.check(address)?);
        state.id.bind(address)?;
        state.bound = Some(address);
        Ok(())
    }

    fn connect(&self, address: SocketAddr) -> Result<()> {
        let (state, address) = (&mut *lock(&self.state), self.family.check(address)?);
        match state.phase {
            Phase::Idle => {}
            Phase::Failed(None) => {
                // An id serves for one attempt.
                let id = Id::new(&self.stack.channel, PortSpace::Tcp, QpType::Rc)?;
                configure(&id, &Options::default(), &state.options)?;
                self.stack.add_stream(id.key(), self.me.clone());
                self.stack.remove_stream(replace(&mut state.id, id).key());
                state.bound.map_or(Ok(()), |bound| state.id.bind(bound))?;
            }
            Phase::Listening(_) => return Err(Errno::INVAL.into()),
            // `connected` reports the outcome of the earlier call.
            _ => return Ok(()),
        }
        self.request(state, address).inspect_err(|_| state.phase = Phase::Failed(None))
    }

    fn connected(&self) -> Result<()> {
        lock(&self.state).connection().map(drop)
    }

    fn local_address(&self) -> Result<SocketAddr> {
        Ok(self.family.present(self.route().source.unwrap_or(self.family.wildcard())))
    }

    fn peer_address(&self) -> Result<SocketAddr> {
        let state = lock(&self.state);
        let peer = state.id.route().destination.filter(|_| matches!(state.phase, Phase::Open(_)));
        Ok(self.family.present(peer.ok_or(Errno::NOTCONN)?))
    }

    fn shutdown(&self, how: Shutdown) -> Result<()> {
        let state = &mut *lock(&self.state);
        match &mut state.phase {
            Phase::Open(connection) => connection.shutdown(how),
            Phase::Listening(_) if how == Shutdown::Write => {}
            Phase::Listening(_) | Phase::Connecting(_) => {
                state.id.close();
                state.phase = Phase::Failed(None);
            }
            _ => return Err(Errno::NOTCONN.into()),
        }
        self.waiters.wake_all();
        Ok(())
    }

    fn readiness(&self) -> PollFlags {
        match &mut lock(&self.state).phase {
            Phase::Open(connection) => connection.readiness(),
            Phase::Listening(backlog) if !backlog.ready.is_empty() => PollFlags::IN,
            Phase::Idle | Phase::Listening(_) | Phase::Connecting(_) => PollFlags::empty(),
            Phase::Failed(None) => PollFlags::IN | PollFlags::OUT | PollFlags::HUP,
            Phase::Failed(_) => PollFlags::IN | PollFlags::OUT | PollFlags::HUP | PollFlags::ERR,
            Phase::Closed => PollFlags::NVAL,
        }
    }

    fn changes(&self) -> u64 {
        match &lock(&self.state).phase {
            Phase::Open(connection) => connection.changes,
            Phase::Listening(backlog) => backlog.arrivals,
            _ => 0,
        }
    }

    fn watch(&self, waker: &Waker) {
        match &lock(&self.state).phase {
            Phase::Open(connection) => self.waiters.add(waker, Some(&connection.own.queues.cq)),
            _ => self.waiters.add(waker, None),
        }
    }

    fn flush(&self) -> Result<()> {
        let Phase::Open(connection) = &mut lock(&self.state).phase else { return Ok(()) };
        if connection.is_flushed() { Ok(()) } else { Err(Error::WouldBlock) }
    }

    fn close(&self) {
        let state = &mut *lock(&self.state);
        // The QP goes first, so that its last acknowledgements precede the disconnection.
        state.phase = Phase::Closed;
        state.id.close();
        self.stack.remove_stream(state.id.key());
        self.waiters.wake_all();
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.close();
    }
}
