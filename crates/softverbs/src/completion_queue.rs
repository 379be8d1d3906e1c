//! Completion queues, which turn the device's reports back into owned memory.

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, fence};
use std::sync::{Arc, Condvar, Mutex};
use std::task::Waker;
use std::time::Duration;

use softverbs_os::wait::Deadline;
use softverbs_os::{BiasedMutex, lock};

use crate::in_flight::{self, Attachment, Entry};
use crate::types::During;
use crate::{Completion, Device, Error, ErrorKind, Result, Status, backend};

/// What has been polled from the device's CQ, and not yet returned to the program or dropped.
#[derive(Default)]
struct Backlog {
    /// These are older than anything that the device still has.
    completions: VecDeque<Completion>,
    /// The entries of finished requests. Dropping one may call the device, which is not allowed
    /// while it is being polled.
    retired: Vec<Entry>,
}

/// The CQ entries that its work queues have reserved, so that between them they can never overrun
/// it.
#[derive(Default)]
struct Reservations {
    capacity: u32,
    reserved: u64,
    /// How many queue pairs use each shared receive queue, which is reserved once.
    shared: HashMap<u64, usize>,
}

pub(crate) struct CqState {
    pub raw: backend::Queue,
    /// Whether the backlog has completions, and whether it has retired entries.
    has_backlog: AtomicBool,
    has_retired: AtomicBool,
    backlog: BiasedMutex<Backlog>,
    reservations: Mutex<Reservations>,
    /// Whether a thread is asleep on the channel. Others wait for their turn.
    has_sleeper: Mutex<bool>,
    turn: Condvar,
    id: u64,
    pub device: Device,
}

/// Room in a completion queue for all the work of one work queue.
pub(crate) struct Reservation {
    pub queue: Arc<CqState>,
    depth: u32,
    shared: Option<u64>,
}

impl Reservation {
    /// `shared` is the id of a shared receive queue.
    pub fn new(queue: &CompletionQueue, depth: u32, shared: Option<u64>) -> Result<Self> {
        let mut reservations = lock(&queue.0.reservations);
        if shared.is_none_or(|id| !reservations.shared.contains_key(&id)) {
            let reserved = reservations.reserved + u64::from(depth);
            if reserved > reservations.capacity.into() {
                let grown = queue.0.raw.resize(reserved.try_into().unwrap_or(u32::MAX));
                reservations.capacity = grown
                    .during(format_args!("grow the completion queue to {reserved} entries"))?;
            }
            reservations.reserved = reserved;
        }
        if let Some(id) = shared {
            *reservations.shared.entry(id).or_default() += 1;
        }
        Ok(Self { queue: queue.0.clone(), depth, shared })
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut reservations = lock(&self.queue.reservations);
        let others = self.shared.and_then(|id| Some((id, reservations.shared.remove(&id)? - 1)));
        match others {
            Some((id, others @ 1..)) => drop(reservations.shared.insert(id, others)),
            _ => reservations.reserved -= u64::from(self.depth),
        }
    }
}

impl CqState {
    /// Takes up to `max` reports from the device, and returns how many. Their completions go to
    /// `deliver`, which must not call the device, unless that would overtake the backlog.
    #[inline]
    fn fetch(&self, max: usize, mut deliver: impl FnMut(Completion)) -> Result<usize> {
        let polled = self.raw.poll(max, |wr_id, outcome| {
            // SAFETY: the back end runs this for one completion of a work queue at a time, and an
            // in-flight table is dropped only after its queue pairs have been destroyed and their
            // completions have left the queue.
            let entry = unsafe { in_flight::complete(wr_id, |entry| self.retire(entry)) };
            let Some(mut entry) = entry else { return };
            if entry.is_quiet && outcome.status == Status::Success {
                return self.retire(entry);
            }
            let (id, operation) = (entry.id, entry.operation);
            let payload = if matches!(entry.attachment, Attachment::None) {
                entry.payload
            } else {
                let payload = std::mem::take(&mut entry.payload);
                self.retire(entry);
                payload
            };
            let completion = Completion::new(id, operation, payload, outcome);
            if self.has_backlog.load(Relaxed) {
                self.defer(completion)
            } else {
                deliver(completion)
            }
        });
        if self.has_retired.load(Relaxed) {
            self.drop_retired();
        }
        polled.during("poll")
    }

    #[inline]
    fn retire(&self, entry: Entry) {
        if entry.holds_anything() {
            let mut backlog = self.backlog.lock();
            backlog.retired.push(entry);
            self.has_retired.store(true, Relaxed);
        }
    }

    fn drop_retired(&self) {
        let mut backlog = self.backlog.lock();
        let mut retired = std::mem::take(&mut backlog.retired);
        self.has_retired.store(false, Relaxed);
        drop(backlog);
        retired.clear();
        let mut backlog = self.backlog.lock();
        if backlog.retired.capacity() == 0 {
            backlog.retired = retired;
        }
    }

    #[cold]
    fn defer(&self, completion: Completion) {
        let mut backlog = self.backlog.lock();
        backlog.completions.push_back(completion);
        self.has_backlog.store(true, SeqCst);
    }

    #[cold]
    fn take_deferred(&self) -> Option<Completion> {
        let mut backlog = self.backlog.lock();
        let oldest = backlog.completions.pop_front();
        self.has_backlog.store(!backlog.completions.is_empty(), SeqCst);
        oldest
    }

    /// Moves all that the device's queue holds now to the backlog.
    pub fn move_to_backlog(&self) -> Result<()> {
        let mut left = lock(&self.reservations).capacity as usize;
        while left > 0 {
            match self.fetch(left, |completion| self.defer(completion))? {
                0 => break,
                taken => left = left.saturating_sub(taken),
            }
        }
        Ok(())
    }

    /// Forgets the completions in the backlog that `picks` selects.
    pub fn discard(&self, picks: impl FnMut(&Completion) -> bool) {
        let mut backlog = self.backlog.lock();
        let (_discarded, kept): (VecDeque<_>, _) = backlog.completions.drain(..).partition(picks);
        backlog.completions = kept;
        drop(backlog);
    }

    /// Hands up to `max` completions to `deliver`, and at least one if there is any.
    #[inline]
    fn poll(&self, max: usize, mut deliver: impl FnMut(Completion)) -> Result<()> {
        loop {
            if self.has_backlog.load(Acquire)
                && let Some(completion) = self.take_deferred()
            {
                deliver(completion);
                return Ok(());
            }
            let mut delivered = false;
            let taken = self.fetch(max, |completion| {
                delivered = true;
                deliver(completion);
            })?;
            // Another thread may have emptied the device's queue into the backlog meanwhile.
            fence(Acquire);
            if delivered || (taken == 0 && !self.has_backlog.load(Acquire)) {
                return Ok(());
            }
        }
    }
}

/// Where the completions of one or more queue pairs arrive. Clones refer to the same one.
///
/// It cannot overrun: each queue pair reserves room for all its work, and the queue grows if it must.
///
/// To wait in an event loop of your own, watch its descriptor. Call [`Self::arm`], then poll until
/// there is nothing, and only then sleep.
#[derive(Clone)]
pub struct CompletionQueue(pub(crate) Arc<CqState>);

impl Device {
    /// Creates a completion queue. It grows beyond `capacity` if its queue pairs need that, except
    /// on adapters that cannot resize one.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidInput`] if `capacity` is zero or beyond the device's limit.
    pub fn create_completion_queue(&self, capacity: u32) -> Result<CompletionQueue> {
        CompletionQueue::new(self, capacity, None)
    }

    /// Like [`Self::create_completion_queue`], for this workspace's protocols, which have too many
    /// queues to give each a descriptor. On softverbs an armed queue wakes `waker`, which must not
    /// call the device, and neither its descriptor nor its `wait` is of any use. On an adapter it
    /// is an ordinary queue.
    #[doc(hidden)]
    pub fn create_waking_queue(&self, capacity: u32, waker: Waker) -> Result<CompletionQueue> {
        CompletionQueue::new(self, capacity, Some(waker))
    }
}

impl CompletionQueue {
    fn new(device: &Device, capacity: u32, waker: Option<Waker>) -> Result<Self> {
        let id = backend::unique_id();
        let raw = device.raw().create_queue(capacity, id, waker);
        let raw = raw.during("create a completion queue")?;
        Ok(Self(Arc::new(CqState {
            reservations: Mutex::new(Reservations {
                capacity: raw.capacity(),
                ..Reservations::default()
            }),
            raw,
            has_backlog: false.into(),
            has_retired: false.into(),
            backlog: BiasedMutex::default(),
            has_sleeper: Mutex::default(),
            turn: Condvar::new(),
            id,
            device: device.clone(),
        })))
    }

    /// The number by which [`Event`](crate::Event)s name it.
    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// Takes the oldest completion, if there is one. It never waits.
    ///
    /// # Errors
    ///
    /// If the queue itself has failed. Failed work is reported by its [`Completion`].
    #[inline]
    pub fn poll(&self) -> Result<Option<Completion>> {
        let mut oldest = None;
        self.0.poll(1, |completion| oldest = Some(completion))?;
        oldest.iter_mut().for_each(Completion::apply_received_len);
        Ok(oldest)
    }

    /// Appends up to `max` completions to `into`, oldest first, and returns how many: 0 only if
    /// there is none. It never waits, and costs less for each than [`Self::poll`].
    ///
    /// # Errors
    ///
    /// Those of [`Self::poll`].
    #[inline]
    pub fn poll_many(&self, into: &mut Vec<Completion>, max: usize) -> Result<usize> {
        if max == 0 {
            return Ok(0);
        }
        let before = into.len();
        let polled = self.0.poll(max, |completion| into.push(completion));
        into[before..].iter_mut().for_each(Completion::apply_received_len);
        polled.map(|()| into.len() - before)
    }

    /// Takes the oldest completion, sleeping until there is one. `None` waits for ever.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::TimedOut`], and those of [`Self::poll`].
    pub fn wait(&self, timeout: impl Into<Option<Duration>>) -> Result<Completion> {
        if let Some(completion) = self.poll()? {
            return Ok(completion);
        }
        let deadline = Deadline::after(timeout.into());
        let timed_out = || Error::new(ErrorKind::TimedOut, "no work completed in time");
        let CqState { has_sleeper, turn, .. } = &*self.0;
        let mut taken = deadline.wait_while(turn, lock(has_sleeper), |taken| *taken);
        if std::mem::replace(&mut *taken, true) {
            return Err(timed_out());
        }
        drop(taken);
        let outcome = self.sleep_and_poll(deadline);
        *lock(has_sleeper) = false;
        turn.notify_one();
        outcome?.ok_or_else(timed_out)
    }

    fn sleep_and_poll(&self, deadline: Deadline) -> Result<Option<Completion>> {
        loop {
            // A completion that came just before arming raises no event, so look once more.
            self.arm()?;
            match self.poll()? {
                None if self.0.raw.spin() || deadline.wait_for([self.as_fd()]) => {}
                outcome => return Ok(outcome),
            }
            if let Some(completion) = self.poll()? {
                return Ok(Some(completion));
            }
        }
    }

    /// Makes the descriptor unreadable until the next completion arrives. Those that are here
    /// already do not count, so poll afterwards.
    ///
    /// # Errors
    ///
    /// If the queue has failed.
    pub fn arm(&self) -> Result<()> {
        self.0.raw.arm(false).during("wait for a completion")
    }

    /// Like [`Self::arm`], for the next failure or [solicited](crate::Work::solicited) message.
    ///
    /// # Errors
    ///
    /// If the queue has failed.
    pub fn arm_solicited(&self) -> Result<()> {
        self.0.raw.arm(true).during("wait for a completion")
    }
}

impl AsFd for CompletionQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.raw.descriptor()
    }
}

impl fmt::Debug for CompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompletionQueue").field("id", &self.id()).finish_non_exhaustive()
    }
}
