//! Listening. Connections are made in the background, up to the backlog.

use std::collections::VecDeque;
use std::fmt;
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use softverbs::{ConnectRequest, RejectReason};
use softverbs_os::readiness::ReadinessFd;
use softverbs_os::{Fd, lock, unix};

use crate::context::StackContext;
use crate::driver::{Driver, Handshake};
use crate::name::{Description, in_family};
use crate::reactor::{Token, Wakeup, Watcher};
use crate::relay::poll_state;
use crate::stream::shared;
use crate::wire::Terms;
use crate::{Options, Socket, Stack, Stream, Successor};

/// How long sharing waits for the reactor, and departing for the handshakes under way.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(5);
/// How soon a shared listener tries again after it has lacked descriptors.
const RETRY_INTERVAL: Duration = Duration::from_millis(50);
const SHARED_EVENTS: EventFlags = EventFlags::OUT.union(EventFlags::RDHUP);

/// A shared listener sends each connection's two addresses as text, padded to this length.
const RECORD_LEN: usize = 128;

/// How connections reach the program.
enum AcceptQueue {
    /// It has bound the port, and does not listen yet.
    Shut,
    Readiness,
    /// As descriptors, through this socket.
    Shared(Fd),
}

struct ListenState {
    /// Gone once it is closed.
    requests: Option<softverbs::Listener>,
    queue: AcceptQueue,
    /// It outlasts [`AcceptQueue::Readiness`], because the descriptor may have yet to be refreshed.
    readiness: Option<ReadinessFd>,
    is_shared: bool,
    options: Options,
    connecting: Vec<Arc<Driver>>,
    ready: VecDeque<Arc<Driver>>,
}

pub(crate) struct Listening {
    state: Mutex<ListenState>,
    changed: Condvar,
    address: SocketAddr,
    context: Arc<StackContext>,
    token: Token,
}

/// A port, much like [`std::net::TcpListener`]. Dropping it resets the connections not yet accepted.
pub struct Listener {
    listening: Arc<Listening>,
    stack: Stack,
}

impl Listener {
    pub(crate) fn new(
        stack: Stack,
        requests: softverbs::Listener,
        address: SocketAddr,
        shared: Option<(Fd, &Options)>,
    ) -> io::Result<Self> {
        let (context, token) = (stack.context().clone(), stack.context().reactor.token());
        context.reactor.watch(token, &requests, EventFlags::IN)?;
        let (requests, is_shared) = (Some(requests), shared.is_some());
        let (queue, options) = match shared {
            Some((far, options)) => {
                context.reactor.watch(token, &far, SHARED_EVENTS)?;
                (AcceptQueue::Shared(far), options.clone())
            }
            None => (AcceptQueue::Shut, Options::new()),
        };
        let (connecting, ready, readiness, changed) = Default::default();
        let state =
            ListenState { requests, queue, readiness, is_shared, options, connecting, ready };
        let listening =
            Arc::new(Listening { state: state.into(), changed, address, context, token });
        listening.context.reactor.add(token, listening.clone());
        listening.context.reactor.set_busy(token, true);
        listening.react(Wakeup::Time);
        Ok(Self { listening, stack })
    }

    fn state(&self) -> io::Result<MutexGuard<'_, ListenState>> {
        if self.stack.is_inherited() {
            Err(Errno::BADF.into())
        } else {
            Ok(lock(&self.listening.state))
        }
    }

    /// Its address, with the port that was picked.
    pub fn local_address(&self) -> SocketAddr {
        self.listening.address
    }

    /// Starts to take connections. The descriptors of `socket` are readable while one waits.
    ///
    /// # Errors
    ///
    /// `InvalidInput` if it has been called before.
    pub fn listen(&self, Socket(mut readiness): Socket, options: &Options) -> io::Result<()> {
        let mut state = self.state()?;
        if !matches!(state.queue, AcceptQueue::Shut) {
            return Err(Errno::INVAL.into());
        }
        readiness.set_writable(false);
        let Listening { context, token, .. } = &*self.listening;
        readiness
            .far()
            .map(|far| context.reactor.watch_spillable(*token, far, EventFlags::empty()));
        (state.queue, state.readiness, state.options) =
            (AcceptQueue::Readiness, Some(readiness), options.clone());
        Ok(())
    }

    /// Changes how many connections it makes before any is accepted.
    pub fn set_backlog(&self, count: usize) {
        if let Ok(mut state) = self.state() {
            state.options = state.options.clone().backlog(count);
            self.listening.turn(&mut state);
        }
    }

    /// Brings a descriptor that was [taken](Socket::take_descriptor) up to date.
    pub fn refresh(&self, descriptor: BorrowedFd<'_>) {
        if let Ok(mut state) = self.state() {
            state.readiness.iter_mut().for_each(|readiness| readiness.refresh(descriptor));
        }
    }

    /// A new descriptor that is readable while a connection waits.
    ///
    /// # Errors
    ///
    /// If the process has none left, or the listener is shared or not listening.
    pub fn descriptor(&self) -> io::Result<OwnedFd> {
        self.state()?.readiness()?.near().ok_or(Errno::BADF)?.try_clone_to_owned()
    }

    /// Takes the next connection, waiting for one.
    ///
    /// # Errors
    ///
    /// `InvalidInput` if it is not listening.
    pub fn accept(&self) -> io::Result<Stream> {
        let is_empty =
            |state: &mut ListenState| state.ready.is_empty() && state.readiness().is_ok();
        let woken = self.listening.changed.wait_while(self.state()?, is_empty);
        self.take(woken.unwrap_or_else(PoisonError::into_inner))
    }

    /// Takes the next connection, if there is one.
    ///
    /// # Errors
    ///
    /// `WouldBlock`, and those of [`Self::accept`].
    pub fn try_accept(&self) -> io::Result<Stream> {
        self.take(self.state()?)
    }

    fn take(&self, mut state: MutexGuard<'_, ListenState>) -> io::Result<Stream> {
        state.readiness()?;
        let driver = state.ready.front().ok_or(Errno::AGAIN)?.clone();
        // As on TCP, a lack of descriptors leaves the connection in the queue.
        let (readiness, mut stream) = (ReadinessFd::new()?, driver.lock()?);
        driver.attach(&mut stream, readiness);
        driver.leave(&mut stream);
        drop((stream, state.ready.pop_front()));
        self.listening.turn(&mut state);
        Ok(Stream::new(driver, self.stack.clone()))
    }

    /// Lets any process that has one of its descriptors [accept](accept_shared), while this one
    /// keeps the [`Stack`]. It then listens until the last descriptor is closed. Shutting one down for
    /// writing ends it too, but only after the connections that are being made have been queued.
    pub fn share(&self) {
        let Ok(mut state) = self.state() else { return };
        // The caller may be the child of a `vfork`, which has our memory but not our descriptors.
        let is_pending = |state: &mut ListenState| matches!(state.queue, AcceptQueue::Readiness);
        if is_pending(&mut state) {
            state.is_shared = true;
            self.listening.context.reactor.schedule(self.listening.token, Instant::now());
            drop(self.listening.changed.wait_timeout_while(state, HANDOVER_TIMEOUT, is_pending));
        }
    }

    /// Stops listening now, even if it is shared, and wakes those who wait.
    pub fn close(&self) {
        if !self.stack.is_inherited() {
            self.listening.close();
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        match self.state() {
            Ok(mut state) if state.is_shared => self.listening.turn(&mut state),
            Ok(mut state) => self.listening.stop(&mut state),
            Err(_) => {}
        }
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.local_address()).finish()
    }
}

impl ListenState {
    fn readiness(&self) -> io::Result<&ReadinessFd> {
        match (&self.queue, &self.readiness) {
            _ if self.is_shared => Err(shared()),
            (AcceptQueue::Readiness, Some(readiness)) => Ok(readiness),
            _ => Err(Errno::INVAL.into()),
        }
    }
}

impl Listening {
    /// Hands over the connections that are made, and starts as many more as there is room for.
    fn turn(&self, state: &mut ListenState) {
        let ListenState { connecting, ready, queue, readiness, .. } = state;
        let before = ready.len();
        connecting.retain(|driver| {
            let Ok(state) = driver.lock() else { return false };
            let (is_connecting, is_made) =
                (state.connection.is_connecting(), state.connection.addresses.is_some());
            drop(state);
            match (is_connecting, is_made) {
                (true, _) => {}
                (false, true) => ready.push_back(driver.clone()),
                (false, false) => driver.discard(),
            }
            is_connecting
        });
        match (&*queue, readiness) {
            (AcceptQueue::Readiness, Some(readiness)) if ready.len() > before => {
                readiness.signal_input()
            }
            (AcceptQueue::Readiness, Some(readiness)) => readiness.set_readable(!ready.is_empty()),
            (AcceptQueue::Shared(far), _) => {
                let seen = poll_state(far.as_fd());
                if seen.contains(PollFlags::HUP) {
                    return self.stop(state);
                }
                self.hand_out(ready, far);
                if seen.contains(PollFlags::RDHUP) {
                    self.stop_admitting(state);
                    if state.connecting.is_empty() && state.ready.is_empty() {
                        return self.end_queue(state);
                    }
                }
            }
            _ => {}
        }
        self.admit_up_to(state, state.options.backlog);
        self.changed.notify_all();
    }

    fn hand_out(&self, ready: &mut VecDeque<Arc<Driver>>, far: &Fd) {
        while !ready.is_empty() && poll_state(far.as_fd()).contains(PollFlags::OUT) {
            let Ok(readiness) = ReadinessFd::new() else {
                return self.context.reactor.schedule(self.token, Instant::now() + RETRY_INTERVAL);
            };
            if let Some(driver) = ready.pop_front() {
                send_connection(&driver, readiness, far).unwrap_or_else(|_| driver.discard());
            }
        }
    }

    fn admit_up_to(&self, state: &mut ListenState, backlog: usize) {
        while state.connecting.len() + state.ready.len() < backlog
            && let Some(request) = state.requests.as_ref().and_then(softverbs::Listener::poll)
        {
            let driver = self.admit(state, request);
            state.connecting.extend(driver);
        }
    }

    /// Gives up the port, after answering every request that has come.
    fn stop_admitting(&self, state: &mut ListenState) {
        self.admit_up_to(state, usize::MAX);
        state.requests = None;
    }

    /// Closing would not show the end to the child of a `vfork`, which has a copy of our socket.
    fn end_queue(&self, state: &mut ListenState) {
        if let AcceptQueue::Shared(far) = &state.queue {
            let _ = net::shutdown(far, net::Shutdown::Write);
        }
        self.stop(state);
    }

    /// Makes the descriptor carry the connections.
    fn start_sharing(&self, state: &mut ListenState) -> Option<Fd> {
        let readiness = state.readiness.as_mut()?;
        readiness.start_carrying(0, false);
        readiness.end_quietly();
        let far = readiness.take_far()?.duplicate().ok()?;
        let label = state.options.label;
        Description { label, local: self.address, peer: None }.put_on(far.as_fd());
        self.context.reactor.watch(self.token, &far, SHARED_EVENTS).ok().and(Some(far))
    }

    /// Whether it is shared, and some process may yet accept from it.
    pub fn is_in_use_elsewhere(&self) -> bool {
        let mut state = lock(&self.state);
        self.turn(&mut state);
        matches!(state.queue, AcceptQueue::Shared(_)) && state.requests.is_some()
    }

    /// Passes the port to a successor, and queues the connections that are being made.
    pub fn depart(&self, successor: &Successor) {
        let mut state = lock(&self.state);
        self.stop_admitting(&mut state);
        if let AcceptQueue::Shared(far) = &state.queue {
            // If this fails, those who accept find that the listener has gone.
            let _ = successor.take_listener(self.address, &state.options, far.as_fd());
        }
        self.turn(&mut state);
        let is_pending = |state: &mut ListenState| !state.connecting.is_empty();
        let woken = self.changed.wait_timeout_while(state, HANDOVER_TIMEOUT, is_pending);
        self.stop(&mut woken.unwrap_or_else(PoisonError::into_inner).0);
    }

    fn admit(
        &self,
        ListenState { queue, options, .. }: &ListenState,
        request: ConnectRequest,
    ) -> Option<Arc<Driver>> {
        let peer = request.peer();
        let (ours, theirs) =
            (peer.local_address.ip().to_canonical(), peer.address.ip().to_canonical());
        if matches!(queue, AcceptQueue::Shut) || (options.is_v6_only && ours.is_ipv4()) {
            return request.reject_because(RejectReason::NO_LISTENER, &[]).ok().and(None);
        }
        let (terms, port) = Terms::parse_hello(&peer.private_data).ok()?;
        let addresses = ((ours, self.address.port()).into(), (theirs, port).into());
        let addresses = in_family(addresses, self.address.is_ipv6());
        let handshake = Handshake::Accepting { terms, addresses, listener: self.token };
        let driver = Driver::new(&self.context, options).ok()?;
        driver.accept(&mut *driver.lock().ok()?, handshake, request);
        Some(driver)
    }

    fn stop(&self, state: &mut ListenState) {
        if let Some(mut readiness) =
            state.readiness.take_if(|_| matches!(state.queue, AcceptQueue::Readiness))
        {
            readiness.hang_up();
            readiness.end_quietly();
        }
        (state.requests, state.queue) = (None, AcceptQueue::Shut);
        state.connecting.drain(..).chain(state.ready.drain(..)).for_each(|driver| driver.discard());
        self.context.reactor.remove(self.token);
        self.context.reactor.set_busy(self.token, false);
        self.changed.notify_all();
    }
}

impl Watcher for Listening {
    fn react(&self, _: Wakeup<'_>) {
        let mut state = lock(&self.state);
        if matches!(state.queue, AcceptQueue::Readiness) {
            let far = state.readiness.as_ref().and_then(ReadinessFd::far);
            // The program has closed it by a call that we did not see.
            if far.is_some_and(|far| far.with(poll_state).contains(PollFlags::HUP)) {
                return self.stop(&mut state);
            }
            if state.is_shared {
                let Some(far) = self.start_sharing(&mut state) else {
                    return self.stop(&mut state);
                };
                state.queue = AcceptQueue::Shared(far);
            }
        }
        self.turn(&mut state);
    }

    fn close(&self) {
        self.stop(&mut lock(&self.state));
    }
}

/// Sends a connection's descriptor through a shared listener's socket.
fn send_connection(driver: &Driver, readiness: ReadinessFd, far: &Fd) -> io::Result<()> {
    let descriptor = Fd::open(|| readiness.near().ok_or(Errno::BADF)?.try_clone_to_owned())?;
    let mut state = driver.lock()?;
    let (local, peer) = state.connection.addresses.ok_or(Errno::NOTCONN)?;
    driver.attach(&mut state, readiness);
    state.is_shared = true;
    driver.leave(&mut state);
    drop(state);
    let record = format!("{:RECORD_LEN$}", format!("{local} {peer}"));
    Ok(unix::send(far, record.as_bytes(), &[descriptor.as_fd()])?)
}

/// A connection from a shared listener.
#[derive(Debug)]
#[non_exhaustive]
pub struct SharedConnection {
    /// A Unix socket that carries the stream.
    pub descriptor: OwnedFd,
    /// This side's address and the peer's.
    pub addresses: (SocketAddr, SocketAddr),
}

/// Takes the next connection from a descriptor of a [shared](Listener::share) listener.
///
/// # Errors
///
/// `WouldBlock` if there is none, or `InvalidInput` once the listener's own process has gone.
pub fn accept_shared(listener: BorrowedFd<'_>) -> io::Result<SharedConnection> {
    let (mut record, mut space) = ([0; RECORD_LEN], [MaybeUninit::uninit(); 32]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    if net::recvmsg(listener, &mut [IoSliceMut::new(&mut record)], &mut control, flags)?.bytes == 0
    {
        return Err(Errno::INVAL.into());
    }
    let descriptor = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    let mut words =
        str::from_utf8(&record).unwrap_or_default().split(' ').map_while(|it| it.parse().ok());
    let addresses = words.next().zip(words.next()).ok_or(Errno::CONNABORTED)?;
    Ok(SharedConnection { descriptor: descriptor.ok_or(Errno::MFILE)?, addresses })
}
