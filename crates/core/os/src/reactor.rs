//! What wakes the progress thread: descriptors, deadlines and other threads.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use rustix::event::Timespec;
use rustix::event::epoll::EventFlags;
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};
use softverbs_proto::time::Time;

use crate::clock::now;
use crate::fork::Fd;
use crate::sync::lock;
use crate::wait::{EventFd, Poller};

const WAKER: u64 = 0;
const TIMER: u64 = 1;
/// Fewer deadlines than this are not searched for those whose target has gone.
const MIN_SWEEP: usize = 64;

/// Something that the progress thread calls, with no lock held. It must not block.
pub trait Wake: Send + Sync {
    /// The watched descriptor is ready, or has hung up. This repeats until that is dealt with.
    fn on_ready(self: Arc<Self>) {}

    /// A deadline has passed. It may be stale.
    fn on_timer(self: Arc<Self>) {}
}

/// One deadline that can be moved. Dropping the timer cancels it.
pub struct Timer {
    reactor: Arc<Reactor>,
    id: u64,
    /// The latest deadline, in nanoseconds. It changes only while the deadlines are locked.
    deadline: AtomicU64,
    target: Weak<dyn Wake>,
}

impl Timer {
    /// Has the target called at `deadline`, in place of the last one.
    pub fn restart(&self, deadline: Time) {
        let mut deadlines = lock(&self.reactor.deadlines);
        let old = Time::from_nanos(self.deadline.swap(deadline.as_nanos(), Relaxed));
        deadlines.targets.remove(&(old, self.id));
        self.reactor.insert(&mut deadlines, (deadline, self.id), Weak::clone(&self.target));
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        if let deadline @ 1.. = *self.deadline.get_mut()
            && !self.reactor.poller.is_inherited()
        {
            lock(&self.reactor.deadlines).targets.remove(&(Time::from_nanos(deadline), self.id));
        }
    }
}

#[derive(Default)]
struct Deadlines {
    /// A weak reference keeps its target's allocation, so those that have gone are swept out.
    targets: BTreeMap<(Time, u64), Weak<dyn Wake>>,
    /// Sweeping only when their number has doubled keeps the cost constant on average.
    after_sweep: usize,
}

pub struct Reactor {
    poller: Poller,
    waker: EventFd,
    timer: Fd,
    next_id: AtomicU64,
    watchers: Mutex<HashMap<u64, Weak<dyn Wake>>>,
    deadlines: Mutex<Deadlines>,
}

impl Reactor {
    pub fn new() -> io::Result<Arc<Self>> {
        let (poller, waker) = (Poller::new()?, EventFd::new()?);
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let timer = Fd::open(|| time::timerfd_create(TimerfdClockId::Monotonic, flags))?;
        poller.add_waker(&waker, WAKER)?;
        poller.add(&timer, TIMER, EventFlags::IN)?;
        let (watchers, deadlines) = Default::default();
        Ok(Arc::new(Self {
            poller,
            waker,
            timer,
            next_id: AtomicU64::new(TIMER + 1),
            watchers,
            deadlines,
        }))
    }

    /// Wakes the progress thread.
    pub fn wake(&self) {
        self.waker.notify();
    }

    /// Has `target` called at `deadline`, if it still exists.
    pub fn wake_at(&self, deadline: Time, target: Weak<dyn Wake>) {
        let key = (deadline, self.next_id.fetch_add(1, Relaxed));
        self.insert(&mut lock(&self.deadlines), key, target);
    }

    pub fn timer(self: &Arc<Self>, target: Weak<dyn Wake>) -> Timer {
        let (reactor, id) = (Arc::clone(self), self.next_id.fetch_add(1, Relaxed));
        Timer { reactor, id, deadline: AtomicU64::new(0), target }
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
    pub fn watch<F: AsFd>(self: &Arc<Self>, fd: F) -> Watch<F> {
        Watch { fd, id: self.next_id.fetch_add(1, Relaxed), reactor: Arc::clone(self) }
    }

    /// Sleeps until something happens, and calls whom it concerns.
    pub fn wait(&self, timeout: Option<Duration>) {
        for token in self.poller.wait(timeout).unwrap_or_default() {
            match token {
                WAKER => {}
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
            let later = deadlines.targets.split_off(&(now(), u64::MAX));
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
pub struct Watch<F: AsFd = Fd> {
    fd: F,
    id: u64,
    reactor: Arc<Reactor>,
}

impl<F: AsFd> Watch<F> {
    #[inline]
    pub fn get(&self) -> &F {
        &self.fd
    }

    /// Has `target` called whenever the descriptor is readable or has hung up.
    pub fn start<T: Wake + 'static>(&self, target: &Arc<T>) -> io::Result<()> {
        lock(&self.reactor.watchers).insert(self.id, Arc::<T>::downgrade(target));
        Ok(self.reactor.poller.add(&self.fd, self.id, EventFlags::IN)?)
    }

    /// Changes what wakes the thread. Errors and hang-ups always do.
    pub fn set_interest(&self, interest: EventFlags) {
        let _ = self.reactor.poller.modify(&self.fd, self.id, interest);
    }

    /// Stops watching, and leaves the descriptor open.
    pub fn stop(&self) {
        if !self.reactor.poller.is_inherited()
            && lock(&self.reactor.watchers).remove(&self.id).is_some()
        {
            self.reactor.poller.remove(&self.fd);
        }
    }
}

impl<F: AsFd> AsFd for Watch<F> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl<F: AsFd> Drop for Watch<F> {
    fn drop(&mut self) {
        self.stop();
    }
}
