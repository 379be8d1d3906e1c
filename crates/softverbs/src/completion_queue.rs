//! Completion queues, which turn the device's reports back into owned memory.

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, fence};
use std::sync::{Arc, Condvar, Mutex};
use std::task::Waker;
use std::time::Duration;

use softverbs_os::wait::Deadline;
use softverbs_os::{BiasedMutex, lock};

use crate::backend::Outcome;
use crate::in_flight::{self, Entry};
use crate::types::During;
use crate::{Completion, Device, Error, ErrorKind, Result, Status, backend};

/// For a larger `max`, [`CompletionQueue::poll_many`] uses only the room that the vector has.
const RESERVED_COMPLETIONS: usize = 1024;

/// The places for the completions of one poll. Each is built where the program will find it, since
/// moving a value that was just written field by field stalls the processor.
struct Room<'a> {
    places: &'a mut [MaybeUninit<Completion>],
    filled: usize,
}

impl<'a> Room<'a> {
    #[inline(always)]
    fn new(places: &'a mut [MaybeUninit<Completion>]) -> Self {
        Self { places, filled: 0 }
    }
}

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
    /// Takes up to `max` reports from the device, and returns how many. Their completions fill `room`,
    /// unless they would overtake the backlog. Those that do not fit join the backlog.
    #[inline]
    fn fetch(&self, max: usize, room: &mut Room<'_>) -> Result<usize> {
        let polled = self.raw.poll(
            max,
            #[inline(always)]
            |wr_id, outcome| {
                // SAFETY: the back end runs this for one completion of a work queue at a time, and an
                // in-flight table is dropped only after its queue pairs have been destroyed and their
                // completions have left the queue.
                unsafe {
                    in_flight::complete(
                        wr_id,
                        #[inline(always)]
                        |entry| self.report(entry, outcome, room),
                        |entry| self.retire(entry),
                    );
                }
            },
        );
        if self.has_retired.load(Relaxed) {
            self.drop_retired();
        }
        polled.during("poll")
    }

    #[inline(always)]
    fn report(&self, entry: &mut Entry, outcome: Outcome, room: &mut Room<'_>) {
        if entry.is_quiet && outcome.status == Status::Success {
            return;
        }
        match room.places.get_mut(room.filled).filter(|_| !self.has_backlog.load(Relaxed)) {
            Some(place) => {
                place.write(Completion::take_from(entry, outcome)).apply_received_len();
                room.filled += 1;
            }
            None => self.defer(Completion::take_from(entry, outcome)),
        }
    }

    #[inline(never)]
    fn retire(&self, entry: Entry) {
        let mut backlog = self.backlog.lock();
        backlog.retired.push(entry);
        self.has_retired.store(true, Relaxed);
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
    fn defer(&self, mut completion: Completion) {
        completion.apply_received_len();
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
            match self.fetch(left, &mut Room::new(&mut []))? {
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

    /// Adds completions to an empty `room`, and at least one if there is any.
    #[inline]
    fn poll(&self, room: &mut Room<'_>) -> Result<()> {
        loop {
            if self.has_backlog.load(Acquire)
                && let Some(completion) = self.take_deferred()
            {
                room.places[0].write(completion);
                room.filled = 1;
                return Ok(());
            }
            let taken = self.fetch(room.places.len(), room)?;
            // Another thread may have emptied the device's queue into the backlog meanwhile.
            fence(Acquire);
            if room.filled > 0 || (taken == 0 && !self.has_backlog.load(Acquire)) {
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
        let mut oldest = MaybeUninit::uninit();
        let mut room = Room::new(std::slice::from_mut(&mut oldest));
        self.0.poll(&mut room)?;
        // SAFETY: the room says that its place has been filled.
        Ok((room.filled > 0).then(|| unsafe { oldest.assume_init() }))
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
        into.reserve(max.min(RESERVED_COMPLETIONS));
        let spare = into.spare_capacity_mut();
        let max = max.min(spare.len());
        let mut room = Room::new(&mut spare[..max]);
        let (polled, count) = (self.0.poll(&mut room), room.filled);
        // SAFETY: the room says that so many places after the end have been filled.
        unsafe { into.set_len(into.len() + count) };
        polled.map(|()| count)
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
