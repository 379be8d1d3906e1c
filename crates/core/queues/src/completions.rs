//! The completions of a CQ.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::task::Waker;
use std::time::Duration;

use softverbs_os::reactor::{Reactor, Timer, Wake};
use softverbs_os::{self as os, BiasedGuard, BiasedMutex, wakes};
use softverbs_proto::time::Time;
use softverbs_proto::verbs::{Completion, Status};
use softverbs_report::{Error, Result};
use softverbs_wire::Qpn;

use crate::channel::CompletionChannel;
use crate::dice::Dice;
use crate::events::{AsyncEvent, EventQueue};
use crate::late::Late;

/// Programs ask for huge CQs and use little of them, so storage beyond this comes on demand.
const RESERVED_ENTRIES: u32 = 4096;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Armed {
    #[default]
    No,
    Solicited,
    Any,
}

/// Holds a CQ's event back until `count` completions have come, or `period` has passed.
struct Moderation {
    count: u16,
    period: Duration,
    timer: Timer,
    /// How many have come since the one that called for the event, and when the event is due.
    held: Option<(u16, Time)>,
}

impl Moderation {
    /// Counts a completion, and returns whether the event is due.
    #[cold]
    fn releases(&mut self, calls_for_event: bool) -> bool {
        if self.held.is_none() && calls_for_event {
            let due = os::now() + self.period;
            self.timer.restart(due);
            self.held = Some((0, due));
        }
        self.held.as_mut().is_some_and(|(seen, _)| {
            *seen = seen.saturating_add(1);
            *seen == self.count
        })
    }
}

impl fmt::Debug for Moderation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} completions or {:?}", self.count, self.period)
    }
}

#[derive(Debug, Default)]
struct Entries {
    /// Each with its position among all that the CQ has had.
    queue: VecDeque<(u64, Completion)>,
    next_position: u64,
    capacity: u32,
    /// The capacity, or 0 under `--shake`, so that one comparison finds all that is unusual.
    plain_capacity: u32,
    late: Option<Box<Late>>,
    armed: Armed,
    moderation: Option<Box<Moderation>>,
    waker: Option<Waker>,
    overrun: bool,
    /// An injected fault has made it so.
    is_injected: bool,
    keeps_time: bool,
}

impl Entries {
    /// Returns whether the CQ's event is due.
    #[inline(always)]
    fn append(&mut self, position: u64, completion: &Completion) -> bool {
        let time = if self.keeps_time { os::now() } else { completion.time };
        self.queue.push_back((position, Completion { time, ..*completion }));
        let urgent = completion.solicited || completion.status != Status::Success;
        let notifies = self.armed == Armed::Any || (self.armed == Armed::Solicited && urgent);
        self.moderation.as_mut().map_or(notifies, |it| it.releases(notifies))
    }

    /// How many completions it has, whether they show or not.
    fn len(&self) -> usize {
        self.queue.len() + self.late.as_ref().map_or(0, |late| late.completions.len())
    }

    fn disarm(&mut self) {
        self.armed = Armed::No;
        self.moderation.iter_mut().for_each(|it| it.held = None);
    }
}

/// The part of a CQ that its QPs hold.
#[derive(Debug)]
pub struct CqRing {
    entries: BiasedMutex<Entries>,
    /// Whether a poll would find anything, so that an empty one takes no lock.
    ready: AtomicBool,
    /// Something must happen for each completion besides its being polled.
    needs_queue: AtomicBool,
    /// The last poll found nothing, or one is looking.
    seemed_empty: AtomicBool,
    polled: AtomicU64,
    tag: u64,
    pub channel: Option<Arc<CompletionChannel>>,
    events: Arc<EventQueue<AsyncEvent>>,
}

impl CqRing {
    /// `tag` identifies the CQ in the events that it gives to `channel` and `events`.
    pub fn new(
        capacity: u32,
        tag: u64,
        channel: Option<&Arc<CompletionChannel>>,
        events: &Arc<EventQueue<AsyncEvent>>,
    ) -> Result<Arc<Self>> {
        let mut entries = Entries { capacity, plain_capacity: capacity, ..Entries::default() };
        entries.queue.try_reserve_exact(capacity.min(RESERVED_ENTRIES) as usize)?;
        let (ready, needs_queue, seemed_empty, polled) = Default::default();
        let (entries, channel, events) =
            (BiasedMutex::new(entries), channel.cloned(), Arc::clone(events));
        Ok(Arc::new(Self {
            entries,
            ready,
            needs_queue,
            seemed_empty,
            polled,
            tag,
            channel,
            events,
        }))
    }

    /// Returns the completion's position, or `None` if the CQ has overrun.
    #[inline]
    pub fn push(&self, completion: &Completion) -> Option<u64> {
        let mut entries = self.entries.lock();
        if entries.overrun || entries.queue.len() >= entries.plain_capacity as usize {
            return self.push_unusually(entries, completion);
        }
        let position = entries.next_position;
        entries.next_position += 1;
        let is_event_due = entries.append(position, completion);
        self.announce(entries, is_event_due);
        Some(position)
    }

    #[cold]
    fn push_unusually(
        &self,
        mut entries: BiasedGuard<'_, Entries>,
        completion: &Completion,
    ) -> Option<u64> {
        let position = entries.next_position;
        let has_room = !entries.overrun && entries.len() < entries.capacity as usize;
        if let Some(late) = entries.late.as_mut().filter(|_| has_room) {
            let waits = late.holds(position, completion);
            entries.next_position += 1;
            if !waits {
                self.release(entries);
            }
            return Some(position);
        }
        if !std::mem::replace(&mut entries.overrun, true) {
            self.events.push(AsyncEvent::CqOverrun { tag: self.tag });
        }
        self.release(entries);
        None
    }

    /// From now on completions come late and in bursts, and events later still.
    pub fn shake(self: &Arc<Self>, dice: Dice, reactor: &Arc<Reactor>) {
        let late = Box::new(Late::new(dice, reactor.timer(Arc::<Self>::downgrade(self))));
        self.change(|entries| (entries.late, entries.plain_capacity) = (Some(late), 0));
    }

    /// Shows the completions that [`Self::shake`] has put off.
    pub fn release_late(&self) {
        self.release(self.entries.lock());
    }

    fn release(&self, mut entries: BiasedGuard<'_, Entries>) {
        let burst = entries.late.as_mut().map(|late| late.take_burst()).unwrap_or_default();
        if burst.is_empty() {
            return;
        }
        let mut is_event_due = false;
        burst.iter().for_each(|(position, it)| is_event_due |= entries.append(*position, it));
        if is_event_due && entries.late.as_mut().is_some_and(|late| late.holds_event()) {
            entries.disarm();
            self.note_needs(&entries);
            is_event_due = false;
        }
        self.announce(entries, is_event_due);
    }

    /// Completions have been appended.
    #[inline(always)]
    fn announce(&self, mut entries: BiasedGuard<'_, Entries>, is_event_due: bool) {
        self.ready.store(true, Release);
        if is_event_due {
            self.notify(entries);
        } else if let Some(waker) = entries.waker.take() {
            self.note_needs(&entries);
            drop(entries);
            wakes::wake(waker);
        }
    }

    #[inline]
    fn notify(&self, mut entries: BiasedGuard<'_, Entries>) {
        entries.disarm();
        self.note_needs(&entries);
        // The woken program polls at once, and should not find us holding the lock.
        drop(entries);
        self.channel.as_ref().inspect(|channel| channel.raise(self.tag));
    }

    /// From now on an event waits for `count` completions, but no longer than `period`. With a
    /// `count` of 0 it waits for the period. One that is waiting already is delivered.
    pub fn moderate(self: &Arc<Self>, count: u16, period: Duration, reactor: &Arc<Reactor>) {
        let new = (count != 1 && !period.is_zero()).then(|| {
            let timer = reactor.timer(Arc::<Self>::downgrade(self));
            Box::new(Moderation { count, period, timer, held: None })
        });
        let mut entries = self.entries.lock();
        if std::mem::replace(&mut entries.moderation, new).is_some_and(|old| old.held.is_some()) {
            self.notify(entries);
        }
    }

    /// Whether a poll would find anything.
    #[inline]
    pub fn is_ready(&self) -> bool {
        self.ready.load(Acquire)
    }

    /// Whether a completion may go straight to a poll. If so, all earlier ones have been taken.
    #[inline]
    pub fn can_be_bypassed(&self) -> bool {
        !self.is_ready() && !self.needs_queue.load(Relaxed)
    }

    fn note_needs(&self, entries: &Entries) {
        let needs = entries.armed != Armed::No || entries.waker.is_some() || entries.keeps_time;
        self.needs_queue.store(needs, Relaxed);
    }

    /// A poll has taken completions that bypassed the queue.
    #[inline]
    pub fn note_fruitful_poll(&self) {
        self.seemed_empty.store(false, Relaxed);
    }

    #[inline]
    pub fn note_empty_poll(&self) {
        if !self.seemed_empty.load(Relaxed) {
            self.seemed_empty.store(true, Relaxed);
        }
    }

    /// Hands up to `max` completions to `take`. Returns how many, and whether the CQ is armed.
    #[inline]
    pub fn take(&self, max: usize, mut take: impl FnMut(&Completion)) -> (Result<usize>, bool) {
        self.seemed_empty.store(false, Relaxed);
        let mut entries = self.entries.lock();
        let (count, is_armed) = (max.min(entries.queue.len()), entries.armed != Armed::No);
        if entries.overrun && entries.queue.is_empty() {
            return (Err(Error::Overrun), is_armed);
        }
        for _ in 0..count {
            if let Some((position, completion)) = entries.queue.pop_front() {
                take(&completion);
                self.polled.store(position + 1, Release);
            }
        }
        if entries.queue.is_empty() && !entries.overrun {
            // Starts again at the front of the storage, which is in the cache.
            entries.queue.clear();
            self.ready.store(false, Release);
        }
        (Ok(count), is_armed)
    }

    pub fn arm(&self, solicited_only: bool) {
        let asked = if solicited_only { Armed::Solicited } else { Armed::Any };
        self.change(|entries| entries.armed = entries.armed.max(asked));
    }

    pub fn set_waker(&self, waker: Waker) {
        self.change(|entries| entries.waker = Some(waker));
    }

    pub fn keep_time(&self) {
        self.change(|entries| entries.keeps_time = true);
    }

    fn change(&self, change: impl FnOnce(&mut Entries)) {
        let mut entries = self.entries.lock();
        change(&mut entries);
        self.note_needs(&entries);
    }

    /// `capacity` is what is granted for the `asked` size.
    pub fn resize(&self, asked: u32, capacity: u32) -> Result<()> {
        let mut entries = self.entries.lock();
        if entries.len() > asked as usize {
            return Err(Error::Invalid("the CQ holds more completions than the new size"));
        }
        entries.capacity = capacity;
        entries.plain_capacity = if entries.late.is_some() { 0 } else { capacity };
        Ok(())
    }

    /// Takes back the events of the CQ that the program has not fetched.
    pub fn withdraw_events(&self) {
        self.entries.lock().late.iter_mut().for_each(|late| late.events = 0);
        self.events.extract(|event| *event == AsyncEvent::CqOverrun { tag: self.tag });
        self.channel.as_ref().inspect(|channel| drop(channel.extract(|&tag| tag == self.tag)));
    }

    pub fn capacity(&self) -> u32 {
        self.entries.lock().capacity
    }

    /// Puts the CQ in the state that an overrun leaves, and wakes whoever waits for it.
    pub fn inject_error(&self) {
        self.release_late();
        let mut entries = self.entries.lock();
        entries.is_injected = true;
        if !std::mem::replace(&mut entries.overrun, true) {
            self.events.push(AsyncEvent::CqOverrun { tag: self.tag });
            self.ready.store(true, Release);
            let (waker, armed) = (entries.waker.take(), entries.armed);
            (entries.armed, entries.moderation) = (Armed::No, None);
            drop(entries);
            self.channel.iter().filter(|_| armed != Armed::No).for_each(|it| it.push(self.tag));
            waker.into_iter().for_each(Waker::wake);
        }
    }

    pub fn has_injected_error(&self) -> bool {
        self.entries.lock().is_injected
    }

    #[inline]
    pub fn polled(&self) -> u64 {
        self.polled.load(Acquire)
    }

    /// Whether it holds a success of the QP, though the program last found it empty.
    pub fn has_news_of(&self, qpn: Qpn) -> bool {
        let is_news = |(_, it): &(u64, Completion)| it.qp == qpn && it.status == Status::Success;
        self.seemed_empty.load(Relaxed) && self.entries.lock().queue.iter().any(is_news)
    }

    /// Drops the completions of a QP that was reset or destroyed, as adapters do: their ids often
    /// point at memory that the program is about to free.
    pub fn purge(&self, qpn: Qpn) {
        let (mut entries, stays) = (self.entries.lock(), |it: &(u64, Completion)| it.1.qp != qpn);
        entries.queue.retain(stays);
        entries.late.iter_mut().for_each(|late| late.completions.retain(stays));
    }
}

/// The period of moderation has passed, or a delay of `--shake`.
impl Wake for CqRing {
    fn on_timer(self: Arc<Self>) {
        let expired = self.entries.lock().late.as_mut().map(|late| late.expire());
        let (are_due, events) = expired.unwrap_or_default();
        self.channel.as_ref().inspect(|it| (0..events).for_each(|_| it.raise(self.tag)));
        if are_due {
            self.release_late();
        }
        let entries = self.entries.lock();
        let held = entries.moderation.as_ref().and_then(|it| it.held);
        if held.is_some_and(|(_, due)| due <= os::now()) {
            self.notify(entries);
        }
    }
}
