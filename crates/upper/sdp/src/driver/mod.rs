//! Who makes a connection progress: the program's calls while they come, and otherwise the reactor.
//!
//! Waking the reactor for each message would cost more than the message. So a blocking call that
//! has to wait polls the CQ, and marks the stream as *polled*: its CQ is then not armed, and its
//! descriptor may lag. So does a run of long calls, and a `poll` or the like that *attends* to the
//! stream before it sleeps. The reactor checks each millisecond whether calls still come.

mod descriptor;
mod handshake;

use std::io;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use softverbs::Qpn;
use softverbs_os::readiness::ReadinessFd;
use softverbs_os::wait::Spin;
use softverbs_os::{lock, thread_pointer};

pub use self::descriptor::FdMode;
pub use self::handshake::Handshake;
use crate::Options;
use crate::connection::Connection;
use crate::context::StackContext;
use crate::link::Failure;
use crate::reactor::{Reactor, Token, TokenWaker, Wakeup, Watcher};
use crate::signals;

const TICK: Duration = Duration::from_millis(1);
/// This many blocking calls in a tick keep a stream polled, as does one that had to wait.
const BUSY_CALLS: u32 = 4;
/// How long waits attend to a stream after its last use. A loop over hundreds takes milliseconds.
const ATTENTION: Duration = Duration::from_millis(10);
/// A program that looks this often in a row does not sleep between its calls.
const SPINNING_MISSES: u32 = 16;
/// Calls that move this much, each at least `LONG_CALL`, make a run.
const RUN: usize = 1 << 20;
const LONG_CALL: usize = 8 << 10;
const SPIN: Spin = Spin::yielding_late(100);
/// The longest that a wait keeps signals from their handlers.
const MAX_SIGNAL_DELAY: Duration = Duration::from_millis(100);
/// How long a closed stream waits for the peer's DisConn, and how often it looks whether a peer
/// that has not taken its data is still there.
const ORPHAN_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a flush waits for a peer that does not answer.
pub const FLUSH_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct State {
    pub connection: Connection,
    pub mode: FdMode,
    /// Whether the descriptor carries the data, or will once the handshake is over.
    pub is_shared: bool,
    /// It outlasts [`FdMode::Readiness`], because the descriptor may have yet to be refreshed.
    pub readiness: Option<ReadinessFd>,
    pub resets_on_close: bool,
    /// Whether the reactor is woken by writes to the descriptor.
    watches_writes: bool,
    /// The most unread input with which the end of the input is shown.
    last_input: usize,
    /// Whether a call sleeps on the descriptor, for reading and for writing.
    pub sleepers: [bool; 2],
    /// Calls that sleep on the condition variable.
    waiters: usize,
    /// A thread that may be asleep in `poll` or the like, which others' polling would delay.
    watching_thread: Option<usize>,
    is_polled: bool,
    calls: u32,
    /// Whether there has been a read or a write since a wait last attended to it.
    is_used: bool,
    /// Whether that was in this tick.
    is_just_attended: bool,
    /// How often in a row the program has looked without waiting, and found nothing to do.
    misses: u32,
    /// Until when waits attend to it. `None` if none ever has.
    attended_until: Option<Instant>,
    /// What long calls have moved since a short one, or since the last run.
    run: usize,
    next_tick: Option<Instant>,
    /// When a closed stream is next looked at.
    orphan_check: Option<Instant>,
    handshake: Option<Handshake>,
    queue_pair: Option<Qpn>,
    /// Whether it is registered with the reactor, and whether that counts it as having work left.
    is_watched: bool,
    is_busy: bool,
}

pub type Guard<'a> = MutexGuard<'a, State>;

pub struct Driver {
    state: Mutex<State>,
    changed: Condvar,
    /// See [`Stream::shown_events`](crate::Stream::shown_events).
    pub shown_events: AtomicU16,
    context: Arc<StackContext>,
    token: Token,
    waker: Arc<TokenWaker>,
    timeout: Duration,
    label: u16,
}

impl State {
    /// Whether the program has closed it, and the peer has all of it or never will.
    pub fn is_delivered(&self) -> bool {
        matches!(self.mode, FdMode::None) && self.connection.is_flushed()
    }

    /// Notes a call that has moved `len` bytes, and returns whether that completes a run. The slower
    /// end of a stream never has to wait, and is the one that can least afford to wake threads.
    fn ends_run(&mut self, len: usize) -> bool {
        let run = if len < LONG_CALL { 0 } else { self.run + len };
        self.run = run % RUN;
        run >= RUN
    }

    fn is_attended(&self, now: Instant) -> bool {
        self.attended_until.is_some_and(|until| now < until)
    }

    /// Whether no descriptor is left for it.
    pub fn is_closed(&self) -> bool {
        match &self.mode {
            FdMode::Relay(relay) => relay.is_gone,
            mode => matches!(mode, FdMode::None),
        }
    }
}

impl Driver {
    /// Makes a connection, whose handshake is yet to [begin](Self::begin).
    pub fn new(context: &Arc<StackContext>, options: &Options) -> io::Result<Arc<Self>> {
        let token = context.reactor.token();
        let waker = context.reactor.waker(token);
        let link = handshake::new_link(context, &waker, options.terms).map_err(|it| it.errno)?;
        let state = Mutex::new(State {
            connection: Connection::new(link, options.terms, options.zero_copy),
            last_input: descriptor::LAST_INPUT,
            is_watched: true,
            is_busy: true,
            ..State::default()
        });
        let driver = Arc::new(Self {
            state,
            changed: Condvar::new(),
            shown_events: 0.into(),
            context: context.clone(),
            token,
            waker,
            timeout: options.timeout,
            label: options.label,
        });
        context.reactor.add(token, driver.clone());
        context.reactor.set_busy(token, true);
        Ok(driver)
    }

    fn reactor(&self) -> &Reactor {
        &self.context.reactor
    }

    /// Fails in a forked child.
    pub fn lock(&self) -> Result<Guard<'_>, Errno> {
        if self.reactor().is_inherited() { Err(Errno::BADF) } else { Ok(lock(&self.state)) }
    }

    /// Whether the stack has no other stream or listener with work left.
    pub fn is_last(&self) -> bool {
        self.reactor().is_last(self.token)
    }

    /// Has a successor's stream wait for its peer to connect.
    pub fn await_peer(&self, state: &mut State) {
        let deadline = Instant::now() + self.timeout;
        state.handshake = Some(Handshake::Awaiting(deadline));
        self.reactor().schedule(self.token, deadline);
    }

    /// Ends a read or a write. After one that does not block, the program may wait for the
    /// descriptor, so the stream stays polled only if its waits attend to it.
    pub fn end_call(&self, state: &mut State, outcome: Result<usize, Errno>, blocks: bool) {
        state.is_used = true;
        if !blocks && outcome == Err(Errno::AGAIN) {
            self.note_miss(state);
        } else {
            state.misses = 0;
        }
        if !blocks && state.attended_until.is_none() {
            return self.leave(state);
        }
        state.calls = state.calls.saturating_add(blocks.into());
        if outcome.map_or_else(|error| blocks && error == Errno::AGAIN, |len| state.ends_run(len)) {
            self.expect_calls(state);
        }
        self.settle(state);
    }

    /// A program that spins attends to the stream as well as a wait does.
    fn note_miss(&self, state: &mut State) {
        state.misses = (state.misses + 1) % SPINNING_MISSES;
        if state.misses == 0 {
            state.attended_until.get_or_insert_with(Instant::now);
            self.expect_calls(state);
        }
    }

    /// The program will call again at once.
    fn expect_calls(&self, state: &mut State) {
        state.calls = BUSY_CALLS;
        self.begin_polling(state);
    }

    fn begin_polling(&self, state: &mut State) {
        if !state.is_polled && state.waiters == 0 && state.sleepers == [false; 2] {
            state.is_polled = !state.is_shared && !state.connection.is_connecting();
            self.keep_ticking(state);
        }
    }

    /// See [`Stream::attend`](crate::Stream::attend).
    pub fn attend(&self, state: &mut State, now: Instant, may_sleep: bool) -> bool {
        // A wait that cannot sleep may be followed by one that does not attend, as on an outer epoll set.
        if may_sleep {
            (state.is_just_attended, state.misses) = (true, 0);
            if std::mem::take(&mut state.is_used) {
                state.attended_until = Some(now + ATTENTION);
            }
            state.watching_thread.take_if(|thread| *thread == thread_pointer());
            if state.is_attended(now) && state.watching_thread.is_none() {
                self.begin_polling(state);
            }
        } else {
            self.note_miss(state);
        }
        if state.is_polled {
            self.catch_up(state);
        } else if may_sleep {
            state.watching_thread.get_or_insert_with(thread_pointer);
        }
        state.is_polled
    }

    /// The thread that has attended to the stream is about to sleep.
    pub fn stop_attending(&self, state: &mut State) {
        state.watching_thread.get_or_insert_with(thread_pointer);
        self.leave(state);
    }

    /// Like [`Self::settle`], but even a polled stream's descriptor then shows all that is true.
    fn catch_up(&self, state: &mut State) {
        if state.is_polled {
            state.connection.pump();
            state.update_readiness(true);
        }
        self.settle(state);
    }

    fn keep_ticking(&self, state: &mut State) {
        if state.is_polled && state.next_tick.is_none() {
            self.reactor().schedule(self.token, *state.next_tick.insert(Instant::now() + TICK));
        }
    }

    /// Stops polling the stream from the program's thread, so that the reactor takes over.
    pub fn leave(&self, state: &mut State) {
        state.is_polled = false;
        self.settle(state);
    }

    /// Must follow every change: arms the CQ unless the stream is polled, and updates the
    /// descriptor.
    pub fn settle(&self, state: &mut State) {
        // The CQ may still be armed from before.
        self.waker.set_muted(state.is_polled);
        let connection = &mut state.connection;
        if !state.is_polled {
            if let Some(Err(error)) = connection.link.as_ref().map(|link| link.completions.arm()) {
                connection.fail(error.into());
            }
            if connection.pump() {
                self.reactor().schedule(self.token, Instant::now());
            }
        }
        self.follow_if_due(state);
        self.turn_relay(state);
        state.update_readiness(!state.is_polled);
        let trusted =
            state.readiness.as_ref().filter(|_| state.is_polled && state.is_just_attended);
        self.shown_events.store(trusted.map_or(0, |it| it.events().bits()), Relaxed);
        if state.waiters > 0 {
            self.changed.notify_all();
        }
        self.reap(state);
    }

    fn reap(&self, state: &mut State) {
        let has_link = state.connection.link.is_some();
        let is_busy = matches!(state.mode, FdMode::Relay(_)) || (has_link && !state.is_delivered());
        if std::mem::replace(&mut state.is_busy, is_busy) != is_busy {
            self.reactor().set_busy(self.token, is_busy);
        }
        if has_link {
            if state.is_closed() && state.orphan_check.is_none() {
                let at = Instant::now() + ORPHAN_TIMEOUT;
                self.reactor().schedule(self.token, *state.orphan_check.insert(at));
            }
            return;
        }
        if let Some(Handshake::Accepting { listener, .. }) = state.handshake.take() {
            self.reactor().schedule(listener, Instant::now());
        }
        if matches!(state.mode, FdMode::None) && std::mem::take(&mut state.is_watched) {
            state.orphan_check.take().inspect(|&at| self.reactor().unschedule(self.token, at));
            self.reactor().own(self.token, state.queue_pair.take(), None);
            self.reactor().remove(self.token);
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
        let (mut signals_due, mut may_spin) = (start + MAX_SIGNAL_DELAY, true);
        loop {
            state.connection.pump();
            if is_done(&mut state) {
                return (state, true);
            }
            let now = Instant::now();
            let left = deadline.map_or(ORPHAN_TIMEOUT, |it| it.saturating_duration_since(now));
            if left.is_zero() {
                return (state, false);
            }
            if may_spin && SPIN.allows(now - start) {
                self.expect_calls(&mut state);
                // What this thread has taken in may be what another sleeps for.
                if !state.is_polled {
                    self.settle(&mut state);
                }
                drop(state);
                may_spin = SPIN.again(now - start);
                state = lock(&self.state);
                continue;
            }
            self.leave(&mut state);
            if is_done(&mut state) {
                return (state, true);
            }
            if signals::are_held() && now >= signals_due {
                drop(state);
                signals::let_in();
                (state, signals_due) = (lock(&self.state), now + MAX_SIGNAL_DELAY);
                continue;
            }
            let left = if signals::are_held() { left.min(signals_due - now) } else { left };
            state.waiters += 1;
            state =
                self.changed.wait_timeout(state, left).unwrap_or_else(PoisonError::into_inner).0;
            state.waiters -= 1;
        }
    }

    /// Resets a connection that the program never got.
    pub fn discard(&self) {
        let mut state = lock(&self.state);
        state.connection.abort("nobody has accepted the connection");
        state.connection.close();
        (state.mode, state.readiness) = (FdMode::None, None);
        self.leave(&mut state);
    }

    fn on_time(&self, state: &mut State) {
        let now = Instant::now();
        if state.next_tick.take_if(|at| *at <= now).is_some() {
            state.is_just_attended = false;
            state.is_polled &=
                std::mem::take(&mut state.calls) >= BUSY_CALLS || state.is_attended(now);
            self.keep_ticking(state);
        }
        if matches!(state.handshake, Some(Handshake::Awaiting(deadline)) if deadline <= now) {
            state.connection.fail(Failure::reset("the peer has not followed the stream"));
        }
        if state.orphan_check.take_if(|at| *at <= now).is_some() {
            if state.is_delivered() {
                state.connection.fail(Failure::reset("the peer has not closed its side"));
            }
            state.connection.probe();
        }
    }
}

impl Watcher for Driver {
    fn react(&self, wakeup: Wakeup<'_>) {
        let mut state = lock(&self.state);
        match wakeup {
            Wakeup::Descriptor => self.on_descriptor(&mut state),
            Wakeup::Woken => {}
            Wakeup::Time => self.on_time(&mut state),
            Wakeup::Event(event) => self.on_event(&mut state, event),
        }
        self.catch_up(&mut state);
    }

    /// The descriptor stays as it is, for the threads that are still using it.
    fn close(&self) {
        let mut state = lock(&self.state);
        state.check_bare_write();
        if !state.is_relayed() {
            state.end_connection();
        }
        self.leave(&mut state);
    }

    fn flush(&self, deadline: Instant) -> bool {
        let mut state = lock(&self.state);
        state.connection.hurry();
        self.leave(&mut state);
        let is_draining = |state: &State| matches!(&state.mode, FdMode::Relay(it) if it.is_gone);
        let is_flushed = |state: &mut State| !is_draining(state) && state.connection.is_flushed();
        let (mut state, is_done) = self.wait(state, Some(deadline), is_flushed);
        let is_needed =
            is_draining(&state) || (state.connection.is_orphan && state.connection.needs_process());
        if !is_done {
            state.connection.probe();
        }
        self.leave(&mut state);
        is_needed
    }
}
