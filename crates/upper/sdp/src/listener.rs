//! Listening. Connections are made in the background, up to the backlog.

use std::collections::VecDeque;
use std::fmt;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use softverbs::{ConnectRequest, RejectReason};
use softverbs_os::readiness::ReadinessFd;
use softverbs_os::{Fd, lock};

use crate::driver::{Driver, Handshake};
use crate::name::Description;
use crate::parts::Parts;
use crate::reactor::{Occasion, Token, Watcher};
use crate::relay::shown;
use crate::stream::shared;
use crate::wire::Terms;
use crate::{Options, Socket, Stack, Stream, Successor};

/// How long sharing waits for the reactor, and departing for the handshakes under way.
const TIMEOUT: Duration = Duration::from_secs(5);
/// How soon a shared listener tries again after it has lacked descriptors.
const RETRY: Duration = Duration::from_millis(50);
const SHARED_EVENTS: EventFlags = EventFlags::OUT.union(EventFlags::RDHUP);

/// A shared listener sends each connection's two addresses as text, padded to this length.
const RECORD_LEN: usize = 128;

/// How connections reach the program.
enum Queue {
    /// It has bound the port, and does not listen yet.
    Shut,
    ReadinessFd,
    /// As descriptors, through this socket.
    Shared(Fd),
}

struct State {
    /// Gone once it is closed.
    requests: Option<softverbs::Listener>,
    queue: Queue,
    /// It outlasts [`Queue::ReadinessFd`], because the descriptor may have yet to be refreshed.
    beacon: Option<ReadinessFd>,
    is_shared: bool,
    options: Options,
    connecting: Vec<Arc<Driver>>,
    ready: VecDeque<Arc<Driver>>,
}

pub(crate) struct Listening {
    state: Mutex<State>,
    changed: Condvar,
    address: SocketAddr,
    parts: Arc<Parts>,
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
        let (parts, token) = (stack.parts().clone(), stack.parts().reactor.token());
        parts.reactor.watch(token, &requests, EventFlags::IN)?;
        let (requests, is_shared) = (Some(requests), shared.is_some());
        let (queue, options) = match shared {
            Some((far, options)) => {
                parts.reactor.watch(token, &far, SHARED_EVENTS)?;
                (Queue::Shared(far), options.clone())
            }
            None => (Queue::Shut, Options::new()),
        };
        let (connecting, ready, beacon, changed) = Default::default();
        let state = State { requests, queue, beacon, is_shared, options, connecting, ready };
        let listening = Arc::new(Listening { state: state.into(), changed, address, parts, token });
        listening.parts.reactor.add(token, listening.clone());
        listening.parts.reactor.set_busy(token, true);
        listening.react(Occasion::Time);
        Ok(Self { listening, stack })
    }

    fn state(&self) -> io::Result<MutexGuard<'_, State>> {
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
    pub fn listen(&self, Socket(mut beacon): Socket, options: &Options) -> io::Result<()> {
        let mut state = self.state()?;
        if !matches!(state.queue, Queue::Shut) {
            return Err(Errno::INVAL.into());
        }
        beacon.set_writable(false);
        let Listening { parts, token, .. } = &*self.listening;
        beacon.far().map(|far| parts.reactor.watch_aside(*token, far, EventFlags::empty()));
        (state.queue, state.beacon, state.options) =
            (Queue::ReadinessFd, Some(beacon), options.clone());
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
            state.beacon.iter_mut().for_each(|beacon| beacon.refresh(descriptor));
        }
    }

    /// A new descriptor that is readable while a connection waits.
    ///
    /// # Errors
    ///
    /// If the process has none left, or the listener is shared or not listening.
    pub fn descriptor(&self) -> io::Result<OwnedFd> {
        self.state()?.beacon()?.near().ok_or(Errno::BADF)?.try_clone_to_owned()
    }

    /// Takes the next connection, waiting for one.
    ///
    /// # Errors
    ///
    /// `InvalidInput` if it is not listening.
    pub fn accept(&self) -> io::Result<Stream> {
        let is_empty = |state: &mut State| state.ready.is_empty() && state.beacon().is_ok();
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

    fn take(&self, mut state: MutexGuard<'_, State>) -> io::Result<Stream> {
        state.beacon()?;
        let driver = state.ready.front().ok_or(Errno::AGAIN)?.clone();
        // As on TCP, a lack of descriptors leaves the connection in the queue.
        let (beacon, mut stream) = (ReadinessFd::new()?, driver.lock()?);
        driver.attach(&mut stream, beacon);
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
        let is_pending = |state: &mut State| matches!(state.queue, Queue::ReadinessFd);
        if is_pending(&mut state) {
            state.is_shared = true;
            self.listening.parts.reactor.schedule(self.listening.token, Instant::now());
            drop(self.listening.changed.wait_timeout_while(state, TIMEOUT, is_pending));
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

impl State {
    fn beacon(&self) -> io::Result<&ReadinessFd> {
        match (&self.queue, &self.beacon) {
            _ if self.is_shared => Err(shared()),
            (Queue::ReadinessFd, Some(beacon)) => Ok(beacon),
            _ => Err(Errno::INVAL.into()),
        }
    }
}

impl Listening {
    /// Hands over the connections that are made, and starts as many more as there is room for.
    fn turn(&self, state: &mut State) {
        let State { connecting, ready, queue, beacon, .. } = state;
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
        match (&*queue, beacon) {
            (Queue::ReadinessFd, Some(beacon)) if ready.len() > before => beacon.pulse(),
            (Queue::ReadinessFd, Some(beacon)) => beacon.set_readable(!ready.is_empty()),
            (Queue::Shared(far), _) => {
                let seen = shown(far.as_fd());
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
        while !ready.is_empty() && shown(far.as_fd()).contains(PollFlags::OUT) {
            let Ok(beacon) = ReadinessFd::new() else {
                return self.parts.reactor.schedule(self.token, Instant::now() + RETRY);
            };
            if let Some(driver) = ready.pop_front() {
                send_connection(&driver, beacon, far).unwrap_or_else(|_| driver.discard());
            }
        }
    }

    fn admit_up_to(&self, state: &mut State, backlog: usize) {
        while state.connecting.len() + state.ready.len() < backlog
            && let Some(request) = state.requests.as_ref().and_then(softverbs::Listener::poll)
        {
            let driver = self.admit(state, request);
            state.connecting.extend(driver);
        }
    }

    /// Gives up the port, after answering every request that has come.
    fn stop_admitting(&self, state: &mut State) {
        self.admit_up_to(state, usize::MAX);
        state.requests = None;
    }

    /// Closing would not show the end to the child of a `vfork`, which has a copy of our socket.
    fn end_queue(&self, state: &mut State) {
        if let Queue::Shared(far) = &state.queue {
            let _ = net::shutdown(far, net::Shutdown::Write);
        }
        self.stop(state);
    }

    /// Makes the descriptor carry the connections.
    fn start_sharing(&self, state: &mut State) -> Option<Fd> {
        let beacon = state.beacon.as_mut()?;
        beacon.start_carrying(0, false);
        beacon.end_quietly();
        let far = beacon.take_far()?.duplicate().ok()?;
        let label = state.options.label;
        Description { label, local: self.address, peer: None }.put_on(far.as_fd());
        self.parts.reactor.watch(self.token, &far, SHARED_EVENTS).ok().and(Some(far))
    }

    /// Whether it is shared, and some process may yet accept from it.
    pub fn is_in_use_elsewhere(&self) -> bool {
        let mut state = lock(&self.state);
        self.turn(&mut state);
        matches!(state.queue, Queue::Shared(_)) && state.requests.is_some()
    }

    /// Passes the port to a successor, and queues the connections that are being made.
    pub fn depart(&self, successor: &Successor) {
        let mut state = lock(&self.state);
        self.stop_admitting(&mut state);
        if let Queue::Shared(far) = &state.queue {
            // If this fails, those who accept find that the listener has gone.
            let _ = successor.take_listener(self.address, &state.options, far.as_fd());
        }
        self.turn(&mut state);
        let is_pending = |state: &mut State| !state.connecting.is_empty();
        let woken = self.changed.wait_timeout_while(state, TIMEOUT, is_pending);
        self.stop(&mut woken.unwrap_or_else(PoisonError::into_inner).0);
    }

    fn admit(
        &self,
        State { queue, options, .. }: &State,
        request: ConnectRequest,
    ) -> Option<Arc<Driver>> {
        let peer = request.peer();
        let (ours, theirs) =
            (peer.local_address.ip().to_canonical(), peer.address.ip().to_canonical());
        if matches!(queue, Queue::Shut) || (options.is_v6_only && ours.is_ipv4()) {
            return request.reject_because(RejectReason::NO_LISTENER, &[]).ok().and(None);
        }
        let (terms, port) = Terms::parse_hello(&peer.private_data).ok()?;
        let in_our_family = |ip| match ip {
            IpAddr::V4(ip) if self.address.is_ipv6() => ip.to_ipv6_mapped().into(),
            ip => ip,
        };
        let local = SocketAddr::new(in_our_family(ours), self.address.port());
        let addresses = (local, SocketAddr::new(in_our_family(theirs), port));
        let handshake = Handshake::Accepting { terms, addresses, listener: self.token };
        let driver = Driver::new(&self.parts, options).ok()?;
        driver.accept(&mut *driver.lock().ok()?, handshake, request);
        Some(driver)
    }

    fn stop(&self, state: &mut State) {
        if let Some(mut beacon) =
            state.beacon.take_if(|_| matches!(state.queue, Queue::ReadinessFd))
        {
            beacon.hang_up();
            beacon.end_quietly();
        }
        (state.requests, state.queue) = (None, Queue::Shut);
        state.connecting.drain(..).chain(state.ready.drain(..)).for_each(|driver| driver.discard());
        self.parts.reactor.remove(self.token);
        self.parts.reactor.set_busy(self.token, false);
        self.changed.notify_all();
    }
}

impl Watcher for Listening {
    fn react(&self, _: Occasion<'_>) {
        let mut state = lock(&self.state);
        if matches!(state.queue, Queue::ReadinessFd) {
            let far = state.beacon.as_ref().and_then(ReadinessFd::far);
            // The program has closed it by a call that we did not see.
            if far.is_some_and(|far| far.with(shown).contains(PollFlags::HUP)) {
                return self.stop(&mut state);
            }
            if state.is_shared {
                let Some(far) = self.start_sharing(&mut state) else {
                    return self.stop(&mut state);
                };
                state.queue = Queue::Shared(far);
            }
        }
        self.turn(&mut state);
    }

    fn close(&self) {
        self.stop(&mut lock(&self.state));
    }
}

/// Sends a connection's descriptor through a shared listener's socket.
fn send_connection(driver: &Driver, beacon: ReadinessFd, far: &Fd) -> io::Result<()> {
    let descriptor = Fd::open(|| beacon.near().ok_or(Errno::BADF)?.try_clone_to_owned())?;
    let mut state = driver.lock()?;
    let (local, peer) = state.connection.addresses.ok_or(Errno::NOTCONN)?;
    driver.attach(&mut state, beacon);
    state.is_shared = true;
    driver.leave(&mut state);
    drop(state);
    let record = format!("{:RECORD_LEN$}", format!("{local} {peer}"));
    let (mut space, descriptors) = ([MaybeUninit::uninit(); 32], [descriptor.as_fd()]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    net::sendmsg(far, &[IoSlice::new(record.as_bytes())], &mut control, flags)?;
    Ok(())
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
