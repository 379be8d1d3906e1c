//! What wakes the progress thread: descriptors, deadlines and other threads.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};
use softverbs_proto::time::Time;

use crate::os::fork::Fd;
use crate::os::{self, lock};

const KICK: u64 = 0;
const TIMER: u64 = 1;
/// Fewer deadlines than this are not searched for those whose target has gone.
const MIN_SWEEP: usize = 64;

/// Something that the progress thread calls, with no lock held. It must not block.
pub(crate) trait Wake: Send + Sync {
    /// The watched descriptor is ready, or has hung up. This repeats until that is dealt with.
    fn on_ready(self: Arc<Self>) {}

    /// A deadline has passed. It may be stale.
    fn on_timer(self: Arc<Self>) {}
}

/// One deadline that can be moved or cancelled. Its owner must cancel it in order to be freed.
pub(crate) struct Timer {
    id: u64,
    /// The latest deadline, in nanoseconds. It changes only while the deadlines are locked.
    deadline: AtomicU64,
}

#[derive(Default)]
struct Deadlines {
    /// A weak reference keeps its target's allocation, so those that have gone are swept out.
    targets: BTreeMap<(Time, u64), Weak<dyn Wake>>,
    /// Sweeping only when their number has doubled keeps the cost constant on average.
    after_sweep: usize,
}

pub(crate) struct Reactor {
    epoll: Fd,
    kick: Fd,
    timer: Fd,
    next_id: AtomicU64,
    watchers: Mutex<HashMap<u64, Weak<dyn Wake>>>,
    deadlines: Mutex<Deadlines>,
}

impl Reactor {
    pub fn new() -> io::Result<Arc<Self>> {
        let epoll = Fd::open(|| epoll::create(CreateFlags::CLOEXEC))?;
        let kick = Fd::open(|| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK))?;
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let timer = Fd::open(|| time::timerfd_create(TimerfdClockId::Monotonic, flags))?;
        // Each write to an eventfd is an edge, so it need never be read.
        epoll::add(&epoll, &kick, EventData::new_u64(KICK), EventFlags::IN | EventFlags::ET)?;
        epoll::add(&epoll, &timer, EventData::new_u64(TIMER), EventFlags::IN)?;
        let (watchers, deadlines) = Default::default();
        Ok(Arc::new(Self {
            epoll,
            kick,
            timer,
            next_id: AtomicU64::new(TIMER + 1),
            watchers,
            deadlines,
        }))
    }

    /// Wakes the progress thread.
    pub fn kick(&self) {
        let _ = rustix::io::write(&self.kick, &1_u64.to_ne_bytes());
    }

    /// Has `target` called at `deadline`, if it still exists.
    pub fn wake_at(&self, deadline: Time, target: Weak<dyn Wake>) {
        let key = (deadline, self.next_id.fetch_add(1, Relaxed));
        self.insert(&mut lock(&self.deadlines), key, target);
    }

    pub fn new_timer(&self) -> Timer {
        Timer { id: self.next_id.fetch_add(1, Relaxed), deadline: AtomicU64::new(0) }
    }

    /// Like [`Self::wake_at`], in place of the deadline that `timer` had.
    pub fn restart(&self, timer: &Timer, deadline: Time, target: Weak<dyn Wake>) {
        let mut deadlines = lock(&self.deadlines);
        let old = Time::from_nanos(timer.deadline.swap(deadline.as_nanos(), Relaxed));
        deadlines.targets.remove(&(old, timer.id));
        self.insert(&mut deadlines, (deadline, timer.id), target);
    }

    pub fn cancel(&self, timer: &Timer) {
        let mut deadlines = lock(&self.deadlines);
        deadlines.targets.remove(&(Time::from_nanos(timer.deadline.load(Relaxed)), timer.id));
    }

    fn insert(&self, deadlines: &mut Deadlines, key: (Time, u64), target: Weak<dyn Wake>) {
        let Deadlines { targets, after_sweep } = deadlines;
        if targets.len() >= MIN_SWEEP.max(2 * *after_sweep) {
            targets.retain(|_, target| target.strong_count() > 0);
            *after_sweep = targets.len();
        }
        *after_sweep = targets.len().min(*after_sweep);
        if targets.first_key_value().is_none_or(|(first, _)| key < *first) {
            self.set_timer(Some(key.0));
        }
        targets.insert(key, target);
    }

    /// Wraps `fd` for watching, which begins with [`Watch::start`].
    pub fn watch(self: &Arc<Self>, fd: Fd) -> Watch {
        Watch { fd, id: self.next_id.fetch_add(1, Relaxed), reactor: Arc::clone(self) }
    }

    /// Sleeps until something happens, and calls whom it concerns.
    pub(super) fn wait(&self, timeout: Option<Duration>) {
        let mut events = [MaybeUninit::uninit(); 32];
        let (epoll, events) = (&self.epoll, &mut events);
        let wait = move |timeout: Option<&_>| epoll::wait(epoll, events, timeout);
        let Ok((events, _)) = os::sched::idle(timeout, wait) else {
            return;
        };
        for event in events {
            match event.data.u64() {
                KICK => {}
                TIMER => self.run_timers(),
                id => {
                    let watcher = lock(&self.watchers).get(&id).and_then(Weak::upgrade);
                    watcher.into_iter().for_each(Wake::on_ready);
                }
            }
        }
    }

    fn run_timers(&self) {
        let due = {
            let mut deadlines = lock(&self.deadlines);
            let later = deadlines.targets.split_off(&(os::now(), u64::MAX));
            self.set_timer(later.first_key_value().map(|(&(first, _), _)| first));
            std::mem::replace(&mut deadlines.targets, later)
        };
        due.values().filter_map(Weak::upgrade).for_each(Wake::on_timer);
    }

    /// Also clears an expiry that has not been read.
    fn set_timer(&self, deadline: Option<Time>) {
        let nanos = deadline.map_or(0, |deadline| deadline.as_nanos().max(1));
        let it_value = Timespec::try_from(Duration::from_nanos(nanos)).unwrap_or_default();
        let setting = Itimerspec { it_interval: Timespec::default(), it_value };
        let _ = time::timerfd_settime(&self.timer, TimerfdTimerFlags::ABSTIME, &setting);
    }
}

/// A descriptor that the progress thread watches until it is dropped.
pub(crate) struct Watch {
    fd: Fd,
    id: u64,
    reactor: Arc<Reactor>,
}

impl Watch {
    /// Has `target` called whenever the descriptor is readable or has hung up.
    pub fn start<T: Wake + 'static>(&self, target: &Arc<T>) -> io::Result<()> {
        lock(&self.reactor.watchers).insert(self.id, Arc::<T>::downgrade(target));
        Ok(epoll::add(&self.reactor.epoll, &self.fd, EventData::new_u64(self.id), EventFlags::IN)?)
    }

    /// Changes what wakes the thread. Errors and hang-ups always do.
    pub fn set_interest(&self, interest: EventFlags) {
        let _ = epoll::modify(&self.reactor.epoll, &self.fd, EventData::new_u64(self.id), interest);
    }

    /// Stops watching, and leaves the descriptor open.
    pub fn stop(&self) {
        if !self.fd.is_inherited() && lock(&self.reactor.watchers).remove(&self.id).is_some() {
            let _ = epoll::delete(&self.reactor.epoll, &self.fd);
        }
    }
}

impl AsFd for Watch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.stop();
    }
}
