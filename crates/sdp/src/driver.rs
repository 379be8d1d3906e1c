//! Who moves a connection: the program's calls while they come, and otherwise the reactor.
//!
//! Waking the reactor for each message would cost more than the message. So a blocking call that
//! has to wait polls, and marks the stream as *attended*: its completions then wake nobody, and its
//! descriptor may lag. So does a run of long blocking calls. The reactor looks each millisecond
//! whether blocking calls still come.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use softverbs::{Event, Qpn, QueuePair};
use softverbs_beacon::Beacon;
use softverbs_engine::guest::lock;

use crate::Options;
use crate::connection::Connection;
use crate::link::{Failure, Link};
use crate::reactor::{Occasion, Reactor, Token, Watcher};
use crate::relay::Relay;
use crate::signals;
use crate::stack::Parts;
use crate::wire::Terms;

const TICK: Duration = Duration::from_millis(1);
/// This many blocking calls in a tick keep a stream attended, as does one that had to wait.
const BUSY_CALLS: u32 = 4;
/// Blocking calls that move this much, each at least `LONG_CALL`, make a run.
const RUN: usize = 1 << 20;
const LONG_CALL: usize = 8 << 10;
/// How long a wait polls before it sleeps, and after how long it gives way to other threads.
const SPIN: Duration = Duration::from_micros(100);
const SELFISH: Duration = Duration::from_micros(5);
/// How long a wait keeps signals from their handlers.
const DEAFNESS: Duration = Duration::from_millis(100);
/// How long a closed stream may get nowhere before it is reset.
const ORPHAN_PATIENCE: Duration = Duration::from_secs(60);
/// How long a flush goes on after the peer last took something.
pub const FLUSH_PATIENCE: Duration = Duration::from_secs(10);

/// What the program's descriptor is connected to.
pub enum Face {
    Beacon(Beacon),
    Relay(Relay),
    None,
}

/// What is known of the two ends before the handshake is over.
#[derive(Clone, Copy)]
pub enum Handshake {
    /// With the port that our Hello gave.
    Connecting {
        port: u16,
    },
    Accepting {
        terms: Terms,
        addresses: (SocketAddr, SocketAddr),
        listener: Token,
    },
}

pub struct State {
    pub connection: Connection,
    pub face: Face,
    /// Whether the descriptor carries the data, or will once the handshake is over.
    pub is_shared: bool,
    /// Whether `SO_ERROR` has told of the failure.
    pub has_reported: bool,
    /// Whether a call sleeps on the descriptor, for reading and for writing.
    pub sleepers: [bool; 2],
    /// The connection's progress when it was closed or last flushed.
    flushed_to: u64,
    /// Calls that sleep on the condition variable.
    waiters: usize,
    is_attended: bool,
    calls: u32,
    /// What long calls have moved since a short one, or since the last run.
    run: usize,
    next_tick: Option<Instant>,
    /// When a closed stream is next looked at, and its progress until then.
    orphan_check: Option<(Instant, u64)>,
    handshake: Option<Handshake>,
    is_watched: bool,
}

pub type Guard<'a> = MutexGuard<'a, State>;

pub struct Driver {
    state: Mutex<State>,
    changed: Condvar,
    pub reactor: Arc<Reactor>,
    token: Token,
    queue_pair: Qpn,
}

impl Driver {
    /// Makes a connection, whose handshake `begin` starts.
    pub fn start(
        Parts { domain, reactor }: &Parts,
        mut beacon: Beacon,
        (options, handshake): (&Options, Handshake),
        begin: impl FnOnce(&QueuePair) -> softverbs::Result<()>,
    ) -> io::Result<Arc<Self>> {
        let link = Link::new(domain, options.terms).map_err(|it| Failure::of_set_up(&it).errno)?;
        let (token, queue_pair) = (reactor.token(), link.qp.number());
        reactor.watch(token, &link.completions, EventFlags::IN)?;
        beacon.set_writable(false);
        let state = Mutex::new(State {
            connection: Connection::new(link, options.terms, options.zero_copy),
            face: Face::Beacon(beacon),
            is_shared: false,
            has_reported: false,
            sleepers: [false; 2],
            flushed_to: 0,
            waiters: 0,
            is_attended: false,
            calls: 0,
            run: 0,
            next_tick: None,
            orphan_check: None,
            handshake: Some(handshake),
            is_watched: true,
        });
        let (changed, reactor) = (Condvar::new(), reactor.clone());
        let driver = Arc::new(Self { state, changed, reactor, token, queue_pair });
        let mut state = lock(&driver.state);
        driver.reactor.add(token, driver.clone(), Some(queue_pair));
        if let Some(Err(error)) = state.connection.link.as_ref().map(|link| begin(&link.qp)) {
            state.connection.fail(Failure::of_set_up(&error));
            driver.settle(&mut state);
        }
        drop(state);
        Ok(driver)
    }

    /// Fails in a forked child.
    pub fn lock(&self) -> Result<Guard<'_>, Errno> {
        if self.reactor.is_inherited() { Err(Errno::BADF) } else { Ok(lock(&self.state)) }
    }

    /// Notes a blocking call, and whether it will be back at once because it could do nothing.
    pub fn note_blocking(&self, state: &mut State, waits: bool) {
        state.calls = state.calls.saturating_add(if waits { BUSY_CALLS } else { 1 });
        if waits && !state.is_attended && state.waiters == 0 && state.sleepers == [false; 2] {
            state.is_attended = !state.is_shared && !state.connection.is_connecting();
            self.keep_ticking(state);
        }
    }

    /// Notes a blocking call that has moved `len` bytes. The slower end of a stream never has to
    /// wait, and is the one that can least afford to wake threads.
    pub fn note_transfer(&self, state: &mut State, len: usize) {
        state.run = if len < LONG_CALL { 0 } else { state.run + len };
        let is_run = state.run >= RUN;
        state.run %= RUN;
        self.note_blocking(state, is_run);
    }

    fn keep_ticking(&self, state: &mut State) {
        if state.is_attended && state.next_tick.is_none() {
            self.reactor.schedule(self.token, *state.next_tick.insert(Instant::now() + TICK));
        }
    }

    /// Leaves the stream to the reactor.
    pub fn leave(&self, state: &mut State) {
        state.is_attended = false;
        self.settle(state);
    }

    /// Ends every change: sees that the next completion is noticed, and shows the new state.
    pub fn settle(&self, state: &mut State) {
        let connection = &mut state.connection;
        if !state.is_attended {
            if let Some(Err(error)) = connection.link.as_ref().map(|link| link.completions.arm()) {
                connection.fail(error.into());
            }
            if connection.pump() {
                self.reactor.schedule(self.token, Instant::now());
            }
        }
        if state.is_shared && !connection.is_connecting() && matches!(state.face, Face::Beacon(_)) {
            self.start_relay(state);
        }
        let State { connection, face, .. } = state;
        if let Face::Relay(relay) = face
            && !relay.turn(connection)
        {
            *face = Face::None;
            connection.close();
        }
        state.show(!state.is_attended);
        if state.waiters > 0 {
            self.changed.notify_all();
        }
        self.reap(state);
    }

    fn start_relay(&self, state: &mut State) {
        let Face::Beacon(beacon) = std::mem::replace(&mut state.face, Face::None) else { return };
        let events = EventFlags::IN | EventFlags::OUT | EventFlags::RDHUP;
        let relay = Relay::new(beacon, &state.connection)
            .and_then(|relay| self.reactor.watch(self.token, &relay, events).map(|()| relay));
        match relay {
            Ok(relay) => state.face = Face::Relay(relay),
            Err(error) => state.connection.fail(Failure::reset(error)),
        }
    }

    fn reap(&self, state: &mut State) {
        let State { connection, face, orphan_check, .. } = state;
        if connection.link.is_some() {
            if connection.is_orphan && orphan_check.is_none() {
                let at = Instant::now() + ORPHAN_PATIENCE;
                *orphan_check = Some((at, connection.progress));
                self.reactor.schedule(self.token, at);
            }
            return;
        }
        if let Some(Handshake::Accepting { listener, .. }) = state.handshake.take() {
            self.reactor.schedule(listener, Instant::now());
        }
        if matches!(face, Face::None) && std::mem::take(&mut state.is_watched) {
            orphan_check.take().inspect(|check| self.reactor.unschedule(self.token, check.0));
            self.reactor.remove(self.token, Some(self.queue_pair));
        }
    }

    /// Moves the connection until `is_done`, or the deadline. Returns whether it is done.
    pub fn wait<'a>(
        &'a self,
        mut state: Guard<'a>,
        deadline: Option<Instant>,
        mut is_done: impl FnMut(&mut State) -> bool,
    ) -> (Guard<'a>, bool) {
        let start = Instant::now();
        let (mut deaf_until, mut may_spin) = (start + DEAFNESS, true);
        loop {
            state.connection.pump();
            if is_done(&mut state) {
                return (state, true);
            }
            let now = Instant::now();
            let left = deadline.map_or(ORPHAN_PATIENCE, |it| it.saturating_duration_since(now));
            if left.is_zero() {
                return (state, false);
            }
            if may_spin && now - start < SPIN {
                self.note_blocking(&mut state, true);
                // What this thread has taken in may be what another sleeps for.
                if !state.is_attended {
                    self.settle(&mut state);
                }
                drop(state);
                may_spin = now - start <= SELFISH || softverbs::give_way();
                state = lock(&self.state);
                continue;
            }
            self.leave(&mut state);
            if is_done(&mut state) {
                return (state, true);
            }
            if signals::are_held() && now >= deaf_until {
                drop(state);
                signals::let_in();
                (state, deaf_until) = (lock(&self.state), now + DEAFNESS);
                continue;
            }
            let left = if signals::are_held() { left.min(deaf_until - now) } else { left };
            state.waiters += 1;
            state =
                self.changed.wait_timeout(state, left).unwrap_or_else(PoisonError::into_inner).0;
            state.waiters -= 1;
        }
    }

    /// Has the reactor start a relay, and waits for that. The caller may be the child of a `vfork`,
    /// which has our memory but not our descriptors.
    pub fn share(&self) {
        let Ok(mut state) = self.lock() else { return };
        if std::mem::replace(&mut state.is_shared, true) || state.connection.is_connecting() {
            return;
        }
        state.is_attended = false;
        self.reactor.schedule(self.token, Instant::now());
        state.waiters += 1;
        let is_pending = |state: &mut State| matches!(state.face, Face::Beacon(_));
        let woken = self.changed.wait_timeout_while(state, FLUSH_PATIENCE, is_pending);
        woken.unwrap_or_else(PoisonError::into_inner).0.waiters -= 1;
    }

    /// Resets a connection that the program never got.
    pub fn discard(&self) {
        let mut state = lock(&self.state);
        state.connection.abort("nobody has accepted the connection");
        state.connection.close();
        state.face = Face::None;
        self.leave(&mut state);
    }

    fn on_event(&self, state: &mut State, event: &Event) {
        let failure = match event {
            Event::Connected(_) => return self.on_connected(state),
            Event::ConnectFailed(_, error) => Failure::of_set_up(error),
            Event::Disconnected(_) => Failure::reset("the peer has gone"),
            Event::QueuePairFailed(_, error) => Failure::reset(error),
            Event::DeviceFailed => Failure::reset("the device has failed"),
            _ => return,
        };
        while state.connection.pump() {}
        state.connection.fail(failure);
    }

    fn on_connected(&self, state: &mut State) {
        let connection = &mut state.connection;
        let Some(peer) = connection.link.as_ref().and_then(|link| link.qp.peer()) else { return };
        match state.handshake.take() {
            Some(Handshake::Connecting { port }) => {
                let mut local = peer.local_address;
                local.set_port(port);
                match Terms::parse_hello_ack(&peer.private_data) {
                    Ok(terms) => connection.establish(terms, (local, peer.address)),
                    Err(violation) => {
                        connection.fail(Failure { errno: Errno::CONNREFUSED, ..violation.into() });
                    }
                }
            }
            Some(Handshake::Accepting { terms, addresses, listener }) => {
                connection.establish(terms, addresses);
                self.reactor.schedule(listener, Instant::now());
            }
            None => {}
        }
    }

    fn on_time(&self, state: &mut State) {
        let now = Instant::now();
        if state.next_tick.take_if(|at| *at <= now).is_some() {
            state.is_attended &= std::mem::take(&mut state.calls) >= BUSY_CALLS;
            self.keep_ticking(state);
        }
        if let Some((_, progress)) = state.orphan_check.take_if(|check| check.0 <= now)
            && progress == state.connection.progress
        {
            state.connection.fail(Failure::reset("the peer has not finished with a closed stream"));
        }
    }
}

impl State {
    /// Brings the descriptor up to date. Unless `wholly`, it may show less than is true.
    pub fn show(&mut self, wholly: bool) {
        let Self { connection, face: Face::Beacon(beacon), .. } = self else { return };
        if let Some(Err(_)) = connection.end_of_input() {
            // First, so that whoever wakes sees the error with the rest.
            beacon.fail();
        }
        let (is_readable, is_writable) = (connection.is_readable(), connection.is_writable());
        if wholly && connection.take_news() && is_readable {
            beacon.pulse();
        } else if wholly || !is_readable {
            beacon.set_readable(is_readable);
        }
        if wholly || !is_writable {
            beacon.set_writable(is_writable);
        }
        self.sleepers = [self.sleepers[0] && !is_readable, self.sleepers[1] && !is_writable];
        // These are for good, so they wait until nothing is left that a relay might have to carry.
        match connection.end_of_input() {
            Some(Ok(())) if connection.is_output_shut() => beacon.hang_up(),
            Some(Ok(())) => beacon.end_input(),
            _ => {}
        }
    }
}

impl Watcher for Driver {
    fn react(&self, occasion: Occasion<'_>) {
        let mut state = lock(&self.state);
        match occasion {
            Occasion::Descriptor => {}
            Occasion::Time => self.on_time(&mut state),
            Occasion::Event(event) => self.on_event(&mut state, event),
        }
        if state.is_attended {
            state.connection.pump();
            state.show(true);
        }
        self.settle(&mut state);
    }

    fn close(&self) {
        let mut state = lock(&self.state);
        if !matches!(state.face, Face::Relay(_)) {
            state.connection.pump();
            state.connection.close();
        }
        state.flushed_to = state.connection.progress;
        self.leave(&mut state);
    }

    fn flush(&self, deadline: Instant) -> bool {
        let state = lock(&self.state);
        let is_flushed = |state: &mut State| {
            let State { connection, face, .. } = state;
            let is_drained = match face {
                Face::Relay(relay) => relay.pass_output(connection),
                _ => true,
            };
            connection.link.is_none() || (is_drained && connection.is_flushed())
        };
        let (mut state, is_done) = self.wait(state, Some(deadline), is_flushed);
        self.leave(&mut state);
        // What it did while other streams were waited for counts too.
        let progress = state.connection.progress;
        !is_done && std::mem::replace(&mut state.flushed_to, progress) != progress
    }
}
