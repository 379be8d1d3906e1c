//! The thread that moves a stack's streams while the program is elsewhere.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};
use softverbs::{Event, Events, Qpn};
use softverbs_engine::guest::{Fd, idle, lock, spawn};

/// Names a watcher. The reactor's own descriptors have 0.
pub type Token = u64;

/// Why a watcher is called.
pub enum Occasion<'a> {
    /// One of its descriptors has changed.
    Descriptor,
    /// A time that it asked for has come.
    Time,
    /// The device reports on its queue pair, or on everything.
    Event(&'a Event),
}

pub trait Watcher: Send + Sync {
    /// Called on the reactor's thread, with none of the reactor's locks held.
    fn react(&self, occasion: Occasion<'_>);

    /// The stack is ending: closes whatever the program still has open.
    fn close(&self);

    /// Waits until `deadline` for a stream's data to get across. Returns whether only some has.
    fn flush(&self, _deadline: Instant) -> bool {
        false
    }
}

#[derive(Default)]
struct Table {
    watchers: HashMap<Token, Arc<dyn Watcher>>,
    owners: HashMap<Qpn, Token>,
    timers: BTreeSet<(Instant, Token)>,
    is_asleep: bool,
    is_stopped: bool,
}

pub struct Reactor {
    epoll: Fd,
    kicks: Fd,
    events: Events,
    table: Mutex<Table>,
    next_token: AtomicU64,
}

impl Reactor {
    pub fn start(events: Events) -> io::Result<Arc<Self>> {
        let epoll = Fd::open(|| epoll::create(CreateFlags::CLOEXEC))?;
        let kicks = Fd::open(|| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK))?;
        epoll::add(&epoll, &events, EventData::new_u64(0), EventFlags::IN)?;
        // Each write is an edge, so the count is never read.
        epoll::add(&epoll, &kicks, EventData::new_u64(0), EventFlags::IN | EventFlags::ET)?;
        let (table, next_token) = (Mutex::default(), AtomicU64::new(1));
        let reactor = Arc::new(Self { epoll, kicks, events, table, next_token });
        let running = Arc::clone(&reactor);
        spawn("softverbs-sdp", move || running.run()).map(|()| reactor)
    }

    /// Whether this is a forked child's copy, which has no thread and whose locks may be held.
    pub fn is_inherited(&self) -> bool {
        self.epoll.is_inherited()
    }

    pub fn token(&self) -> Token {
        self.next_token.fetch_add(1, Relaxed)
    }

    pub fn add(&self, token: Token, watcher: Arc<dyn Watcher>, queue_pair: Option<Qpn>) {
        let mut table = lock(&self.table);
        table.watchers.insert(token, watcher);
        table.owners.extend(queue_pair.map(|number| (number, token)));
    }

    pub fn remove(&self, token: Token, queue_pair: Option<Qpn>) {
        let mut table = lock(&self.table);
        // A new queue pair may have the number already.
        if let Some(number) = queue_pair.filter(|it| table.owners.get(it) == Some(&token)) {
            table.owners.remove(&number);
        }
        let watcher = table.watchers.remove(&token);
        drop((table, watcher));
    }

    /// Reports each change of a descriptor, until it is closed.
    pub fn watch(&self, token: Token, descriptor: impl AsFd, events: EventFlags) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, descriptor, EventData::new_u64(token), events | EventFlags::ET)?)
    }

    pub fn schedule(&self, token: Token, at: Instant) {
        let mut table = lock(&self.table);
        if table.is_asleep && table.timers.first().is_none_or(|first| at < first.0) {
            self.kick(&mut table);
        }
        table.timers.insert((at, token));
    }

    pub fn unschedule(&self, token: Token, at: Instant) {
        lock(&self.table).timers.remove(&(at, token));
    }

    fn kick(&self, table: &mut Table) {
        table.is_asleep = false;
        let _ = rustix::io::write(&self.kicks, &1_u64.to_ne_bytes());
    }

    pub fn watchers(&self) -> Vec<Arc<dyn Watcher>> {
        lock(&self.table).watchers.values().cloned().collect()
    }

    /// Ends the thread, and drops every watcher.
    pub fn stop(&self) {
        let mut table = lock(&self.table);
        table.is_stopped = true;
        self.kick(&mut table);
        let watchers = std::mem::take(&mut table.watchers);
        drop((table, watchers));
    }

    fn call(&self, token: Token, occasion: Occasion<'_>) {
        let watcher = lock(&self.table).watchers.get(&token).cloned();
        watcher.inspect(|watcher| watcher.react(occasion));
    }

    fn run(&self) {
        let mut ready = Vec::with_capacity(64);
        loop {
            let mut table = lock(&self.table);
            if table.is_stopped {
                return;
            }
            table.is_asleep = true;
            let left =
                table.timers.first().map(|it| it.0.saturating_duration_since(Instant::now()));
            drop(table);
            if idle(left, |left| epoll::wait(&self.epoll, spare_capacity(&mut ready), left))
                .is_err_and(|errno| errno != rustix::io::Errno::INTR)
            {
                return;
            }
            let due = self.wake_up();
            for event in ready.drain(..) {
                match event.data.u64() {
                    0 => self.pass_on_events(),
                    token => self.call(token, Occasion::Descriptor),
                }
            }
            due.into_iter().for_each(|(_, token)| self.call(token, Occasion::Time));
        }
    }

    /// Returns the timers that have run out.
    fn wake_up(&self) -> BTreeSet<(Instant, Token)> {
        let mut table = lock(&self.table);
        table.is_asleep = false;
        let later = table.timers.split_off(&(Instant::now(), Token::MAX));
        std::mem::replace(&mut table.timers, later)
    }

    fn pass_on_events(&self) {
        while let Some(event) = self.events.poll() {
            if let Event::DeviceFailed = event {
                self.watchers().iter().for_each(|watcher| watcher.react(Occasion::Event(&event)));
            }
            let owner =
                event.queue_pair().and_then(|it| lock(&self.table).owners.get(&it).copied());
            owner.inspect(|&token| self.call(token, Occasion::Event(&event)));
        }
    }
}
