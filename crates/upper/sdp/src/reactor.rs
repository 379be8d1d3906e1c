//! The thread that moves a stack's streams while the program is elsewhere.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io;
use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, OnceLock};
use std::task::Wake;
use std::time::Instant;

use rustix::event::epoll::EventFlags;
use softverbs::{Event, Events, Qpn};
use softverbs_os::readiness::SpillableFd;
pub use softverbs_os::wait::Token;
use softverbs_os::wait::{EventFd, Poller};
use softverbs_os::{Worker, lock};

/// The tokens of the device's events and of the thread's eventfd. Watchers get those that follow.
const EVENTS: Token = 0;
const WAKER: Token = 1;

/// Why a watcher is called.
pub enum Wakeup<'a> {
    /// One of its descriptors has changed.
    Descriptor,
    /// Its waker has been woken.
    Woken,
    /// A time that it asked for has come.
    Time,
    /// The device reports on its queue pair, or on everything.
    Event(&'a Event),
}

pub trait Watcher: std::any::Any + Send + Sync {
    /// Called on the reactor's thread, with none of the reactor's locks held.
    fn react(&self, wakeup: Wakeup<'_>);

    /// The stack is ending: closes whatever the program still has open.
    fn close(&self);

    /// Waits until `deadline` for a stream's data to get across. Returns whether the stream is
    /// closed and would lose data if the process ended now.
    fn flush(&self, _deadline: Instant) -> bool {
        false
    }
}

#[derive(Default)]
struct Table {
    watchers: HashMap<Token, Arc<dyn Watcher>>,
    owners: HashMap<Qpn, Token>,
    /// The thread runs while there is a handle, or a watcher that has work left.
    handles: usize,
    busy: HashSet<Token>,
    has_become_idle: bool,
    is_stopped: bool,
}

#[derive(Default)]
struct Pending {
    woken: Vec<Token>,
    timers: BTreeSet<(Instant, Token)>,
    is_asleep: bool,
}

/// The wake-ups and timers that are pending. It holds nothing of the device's, so the device may
/// drop it anywhere.
struct WakeQueue {
    waker: EventFd,
    pending: Mutex<Pending>,
}

impl WakeQueue {
    fn wake(&self, token: Token) {
        let mut pending = lock(&self.pending);
        pending.woken.push(token);
        let was_asleep = std::mem::take(&mut pending.is_asleep);
        // The thread may run at once, and should not find us holding the lock.
        drop(pending);
        if was_asleep {
            self.waker.notify();
        }
    }
}

/// Has the thread call a watcher.
pub struct TokenWaker {
    queue: Arc<WakeQueue>,
    pub token: Token,
    is_muted: AtomicBool,
}

impl TokenWaker {
    /// Wake-ups are dropped while it is muted. Arming a CQ orders this before the next of them.
    pub fn set_muted(&self, is_muted: bool) {
        self.is_muted.store(is_muted, Relaxed);
    }
}

impl Wake for TokenWaker {
    fn wake(self: Arc<Self>) {
        if !self.is_muted.load(Relaxed) {
            self.queue.wake(self.token);
        }
    }
}

pub struct Reactor {
    poller: Poller,
    wake_queue: Arc<WakeQueue>,
    events: Events,
    table: Mutex<Table>,
    next_token: AtomicU64,
    stopped: Condvar,
    worker: OnceLock<Worker>,
}

impl Reactor {
    /// It has one handle. The thread calls `on_idle` whenever the last watcher has run out of work.
    pub fn start(events: Events, on_idle: fn()) -> io::Result<Arc<Self>> {
        let (poller, waker) = (Poller::new()?, EventFd::new()?);
        poller.add(&events, EVENTS, EventFlags::IN)?;
        poller.add_waker(&waker, WAKER)?;
        let table = Mutex::new(Table { handles: 1, ..Table::default() });
        let wake_queue = Arc::new(WakeQueue { waker, pending: Mutex::default() });
        let (next_token, stopped, worker) =
            (AtomicU64::new(WAKER + 1), Condvar::new(), OnceLock::new());
        let reactor =
            Arc::new(Self { poller, wake_queue, events, table, next_token, stopped, worker });
        let running = Arc::clone(&reactor);
        let worker = Worker::spawn("softverbs-sdp", move || {
            // After a bug, those who wait for the end must still see it.
            let _ = catch_unwind(AssertUnwindSafe(|| running.run(on_idle)));
            running.stop();
        })?;
        reactor.worker.get_or_init(|| worker);
        Ok(reactor)
    }

    /// Whether this is a forked child's copy, which has no thread and whose locks may be held.
    pub fn is_inherited(&self) -> bool {
        self.poller.is_inherited()
    }

    pub fn token(&self) -> Token {
        self.next_token.fetch_add(1, Relaxed)
    }

    pub fn waker(&self, token: Token) -> Arc<TokenWaker> {
        Arc::new(TokenWaker { queue: self.wake_queue.clone(), token, is_muted: false.into() })
    }

    pub fn add(&self, token: Token, watcher: Arc<dyn Watcher>) {
        lock(&self.table).watchers.insert(token, watcher);
    }

    /// Sends a watcher the events of a queue pair, in place of an `old` one's.
    pub fn own(&self, token: Token, old: Option<Qpn>, new: Option<Qpn>) {
        let mut table = lock(&self.table);
        // A new queue pair may have the number already.
        if let Some(number) = old.filter(|it| table.owners.get(it) == Some(&token)) {
            table.owners.remove(&number);
        }
        table.owners.extend(new.map(|number| (number, token)));
    }

    pub fn remove(&self, token: Token) {
        let watcher = lock(&self.table).watchers.remove(&token);
        drop(watcher);
    }

    pub fn set_busy(&self, token: Token, is_busy: bool) {
        let mut table = lock(&self.table);
        if is_busy {
            table.busy.insert(token);
        } else if table.busy.remove(&token) && table.busy.is_empty() {
            table.has_become_idle = true;
            self.wake_queue.wake(EVENTS);
        }
    }

    /// Whether no other watcher has work left.
    pub fn is_last(&self, token: Token) -> bool {
        lock(&self.table).busy.iter().all(|&other| other == token)
    }

    /// Fails once the thread is ending.
    pub fn add_handle(&self) -> bool {
        let mut table = lock(&self.table);
        table.handles += usize::from(!table.is_stopped);
        !table.is_stopped
    }

    /// Returns whether that was the last. If no work is left either, this ends the thread.
    pub fn remove_handle(&self) -> bool {
        let mut table = lock(&self.table);
        table.handles = table.handles.saturating_sub(1);
        let is_last = table.handles == 0;
        table.is_stopped |= is_last && table.busy.is_empty();
        let is_stopped = table.is_stopped;
        drop(table);
        if is_stopped {
            self.stop_and_wait();
        }
        is_last
    }

    /// Reports each change of a descriptor, until it is closed.
    pub fn watch(&self, token: Token, descriptor: impl AsFd, events: EventFlags) -> io::Result<()> {
        Ok(self.poller.add(descriptor, token, events | EventFlags::ET)?)
    }

    pub fn watch_spillable(
        &self,
        token: Token,
        fd: &SpillableFd,
        events: EventFlags,
    ) -> io::Result<()> {
        fd.watch(&self.poller, token, events | EventFlags::ET)
    }

    pub fn schedule(&self, token: Token, at: Instant) {
        let mut pending = lock(&self.wake_queue.pending);
        if pending.timers.first().is_none_or(|first| at < first.0)
            && std::mem::take(&mut pending.is_asleep)
        {
            self.wake_queue.waker.notify();
        }
        pending.timers.insert((at, token));
    }

    pub fn unschedule(&self, token: Token, at: Instant) {
        lock(&self.wake_queue.pending).timers.remove(&(at, token));
    }

    pub fn watchers(&self) -> Vec<Arc<dyn Watcher>> {
        lock(&self.table).watchers.values().cloned().collect()
    }

    /// Ends the thread, which drops every watcher.
    pub fn stop_and_wait(&self) {
        lock(&self.table).is_stopped = true;
        self.wake_queue.wake(EVENTS);
        self.worker.get().inspect(|worker| worker.join());
    }

    /// Waits until it has neither handles nor work.
    pub fn wait_until_stopped(&self) {
        drop(self.stopped.wait_while(lock(&self.table), |table| !table.is_stopped));
    }

    fn stop(&self) {
        let mut table = lock(&self.table);
        table.is_stopped = true;
        let watchers = std::mem::take(&mut table.watchers);
        drop((table, watchers));
        self.stopped.notify_all();
    }

    fn call(&self, token: Token, wakeup: Wakeup<'_>) {
        let watcher = lock(&self.table).watchers.get(&token).cloned();
        watcher.inspect(|watcher| watcher.react(wakeup));
    }

    /// Returns whether the thread is to go on.
    fn check_users(&self, on_idle: fn()) -> bool {
        let mut table = lock(&self.table);
        table.is_stopped |= table.handles == 0 && table.busy.is_empty();
        let (goes_on, is_idle) = (!table.is_stopped, std::mem::take(&mut table.has_become_idle));
        drop(table);
        if goes_on && is_idle {
            on_idle();
        }
        goes_on
    }

    fn run(&self, on_idle: fn()) {
        let mut woken = Vec::new();
        while self.check_users(on_idle) {
            let mut pending = lock(&self.wake_queue.pending);
            pending.is_asleep = pending.woken.is_empty();
            let now = Instant::now();
            let next =
                if pending.is_asleep { pending.timers.first().map(|it| it.0) } else { Some(now) };
            drop(pending);
            let left = next.map(|at| at.duration_since(now));
            let Ok(ready) = self.poller.wait(left) else { return };
            let timers = self.wake_up(&mut woken);
            woken.drain(..).for_each(|token| self.call(token, Wakeup::Woken));
            for token in ready {
                match token {
                    EVENTS => self.pass_on_events(),
                    WAKER => {}
                    token => self.call(token, Wakeup::Descriptor),
                }
            }
            timers.into_iter().for_each(|(_, token)| self.call(token, Wakeup::Time));
        }
    }

    /// Takes the tokens that have been woken, and returns the timers that have run out.
    fn wake_up(&self, woken: &mut Vec<Token>) -> BTreeSet<(Instant, Token)> {
        let mut pending = lock(&self.wake_queue.pending);
        pending.is_asleep = false;
        std::mem::swap(woken, &mut pending.woken);
        let later = pending.timers.split_off(&(Instant::now(), Token::MAX));
        std::mem::replace(&mut pending.timers, later)
    }

    fn pass_on_events(&self) {
        while let Some(event) = self.events.poll() {
            if let Event::DeviceFailed = event {
                self.watchers().iter().for_each(|watcher| watcher.react(Wakeup::Event(&event)));
            }
            let owner =
                event.queue_pair().and_then(|it| lock(&self.table).owners.get(&it).copied());
            owner.inspect(|&token| self.call(token, Wakeup::Event(&event)));
        }
    }
}
