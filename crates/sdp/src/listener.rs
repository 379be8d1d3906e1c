//! Listening. Connections are made in the background, up to the backlog.

use std::collections::VecDeque;
use std::fmt;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use rustix::event::PollFlags;
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use softverbs::{ConnectOptions, ConnectRequest, QueuePair, RejectReason};
use softverbs_beacon::Beacon;
use softverbs_engine::guest::{Fd, lock};

use crate::driver::{Driver, Face, Handshake};
use crate::reactor::{Occasion, Token, Watcher};
use crate::relay::shown;
use crate::stack::Parts;
use crate::stream::shared;
use crate::wire::Terms;
use crate::{Options, Socket, Stack, Stream};

/// A shared listener sends each connection's two addresses as text, padded to this length.
const RECORD_LEN: usize = 128;

/// How connections reach the program.
enum Door {
    /// It has bound the port, and does not listen yet.
    Shut,
    Beacon(Beacon),
    /// As descriptors, through this socket.
    Shared(Fd),
}

struct State {
    /// Gone once it is closed.
    requests: Option<softverbs::Listener>,
    door: Door,
    options: Options,
    connecting: Vec<Arc<Driver>>,
    ready: VecDeque<Arc<Driver>>,
}

struct Listening {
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
    ) -> io::Result<Self> {
        let (parts, token) = (stack.parts().clone(), stack.parts().reactor.token());
        parts.reactor.watch(token, &requests, EventFlags::IN)?;
        let (requests, options) = (Some(requests), Options::new());
        let (connecting, ready, changed) = Default::default();
        let state = Mutex::new(State { requests, door: Door::Shut, options, connecting, ready });
        let listening = Arc::new(Listening { state, changed, address, parts, token });
        listening.parts.reactor.add(token, listening.clone(), None);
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
        if !matches!(state.door, Door::Shut) {
            return Err(Errno::INVAL.into());
        }
        beacon.set_writable(false);
        (state.door, state.options) = (Door::Beacon(beacon), options.clone());
        Ok(())
    }

    /// A new descriptor that is readable while a connection waits.
    ///
    /// # Errors
    ///
    /// If the process has none left, or the listener is shared or not listening.
    pub fn descriptor(&self) -> io::Result<OwnedFd> {
        self.state()?.beacon()?.as_fd().try_clone_to_owned()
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
        let driver = state.ready.pop_front().ok_or(Errno::AGAIN)?;
        self.listening.turn(&mut state);
        Ok(Stream::new(driver, self.stack.clone()))
    }

    /// Lets any process that has one of its descriptors [accept](accept_shared), while this one
    /// keeps the [`Stack`]. It then listens until the last descriptor is closed.
    pub fn share(&self) {
        let Ok(mut state) = self.state() else { return };
        let (reactor, token) = (&self.listening.parts.reactor, self.listening.token);
        state.door = match std::mem::replace(&mut state.door, Door::Shut) {
            Door::Beacon(beacon) => (beacon.into_ends().1)
                .filter(|far| reactor.watch(token, far, EventFlags::OUT).is_ok())
                .map_or(Door::Shut, Door::Shared),
            other => other,
        };
        self.listening.turn(&mut state);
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
            Ok(mut state) if matches!(state.door, Door::Shared(_)) => {
                self.listening.turn(&mut state)
            }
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
    fn beacon(&self) -> io::Result<&Beacon> {
        match &self.door {
            Door::Beacon(beacon) => Ok(beacon),
            Door::Shared(_) => Err(shared()),
            Door::Shut => Err(Errno::INVAL.into()),
        }
    }
}

impl Listening {
    /// Hands over the connections that are made, and starts as many more as there is room for.
    fn turn(&self, state: &mut State) {
        let State { connecting, ready, door, .. } = state;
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
        match door {
            Door::Beacon(beacon) if ready.len() > before => beacon.pulse(),
            Door::Beacon(beacon) => beacon.set_readable(!ready.is_empty()),
            Door::Shared(far) if shown(&*far).contains(PollFlags::HUP) => return self.stop(state),
            Door::Shared(far) => {
                while shown(&*far).contains(PollFlags::OUT)
                    && let Some(driver) = ready.pop_front()
                {
                    hand_over(&driver, far).unwrap_or_else(|_| driver.discard());
                }
            }
            Door::Shut => {}
        }
        while state.connecting.len() + state.ready.len() < state.options.backlog
            && let Some(request) = state.requests.as_ref().and_then(softverbs::Listener::poll)
        {
            let driver = self.admit(state, request);
            state.connecting.extend(driver);
        }
        self.changed.notify_all();
    }

    fn admit(
        &self,
        State { door, options, .. }: &State,
        request: ConnectRequest,
    ) -> Option<Arc<Driver>> {
        let peer = request.peer();
        let (ours, theirs) =
            (peer.local_address.ip().to_canonical(), peer.address.ip().to_canonical());
        if matches!(door, Door::Shut) || (options.is_v6_only && ours.is_ipv4()) {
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
        let reply = ConnectOptions::new().private_data(&options.terms.hello_ack());
        let begin = |qp: &QueuePair| qp.start_accept(request, &reply.timeout(options.timeout));
        Driver::start(&self.parts, Beacon::new().ok()?, (options, handshake), begin).ok()
    }

    fn stop(&self, state: &mut State) {
        if let Door::Beacon(beacon) = &mut state.door {
            beacon.hang_up();
        }
        (state.requests, state.door) = (None, Door::Shut);
        state.connecting.drain(..).chain(state.ready.drain(..)).for_each(|driver| driver.discard());
        self.parts.reactor.remove(self.token, None);
        self.changed.notify_all();
    }
}

impl Watcher for Listening {
    fn react(&self, _: Occasion<'_>) {
        self.turn(&mut lock(&self.state));
    }

    fn close(&self) {
        self.stop(&mut lock(&self.state));
    }
}

/// Sends a connection's descriptor through a shared listener's socket.
fn hand_over(driver: &Driver, far: &Fd) -> io::Result<()> {
    let mut state = driver.lock()?;
    let (Face::Beacon(beacon), Some((local, peer))) = (&state.face, state.connection.addresses)
    else {
        return Ok(());
    };
    let descriptor = beacon.as_fd().try_clone_to_owned()?;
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
