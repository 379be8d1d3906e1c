//! Completion queues and their channels.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex};
use std::task::Waker;

use softverbs_proto::time::Time;
use softverbs_proto::verbs::{Completion, Status};
use softverbs_wire::Qpn;

use crate::context::Share;
use crate::error::within;
use crate::explain::Diagnosis;
use crate::fault::Call;
use crate::node::Node;
use crate::os::{self, lock};
use crate::progress::BUSY_POLLS;
use crate::{AsyncEvent, Context, Error, EventQueue, Result};

/// Programs ask for huge CQs and use little of them, so storage beyond this comes on demand.
const RESERVED_ENTRIES: u32 = 4096;
/// After this many fruitless polls, some tens of microseconds, whoever we wait for may need the core.
const POLLS_PER_YIELD: u32 = 1024;

/// Holds the tag of each CQ that has had an event.
pub type CompletionChannel = EventQueue<u64>;

/// The device's clock, by which CQs keep time. It is `CLOCK_MONOTONIC`.
pub fn clock() -> Time {
    os::now()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Armed {
    No,
    Solicited,
    Any,
}

#[derive(Debug)]
struct Entries {
    /// Each with its position among all that the CQ has had.
    queue: VecDeque<(u64, Completion)>,
    next_position: u64,
    capacity: u32,
    armed: Armed,
    waker: Option<Waker>,
    overrun: bool,
    /// An injected fault has made it so.
    struck: bool,
    keeps_time: bool,
}

/// The part of a CQ that its QPs hold.
#[derive(Debug)]
pub(crate) struct CqRing {
    entries: Mutex<Entries>,
    /// Whether a poll would find anything, so that an empty one takes no lock.
    ready: AtomicBool,
    /// The last poll found nothing, or one is looking.
    seemed_empty: AtomicBool,
    polled: AtomicU64,
    tag: u64,
    channel: Option<Arc<CompletionChannel>>,
    events: Arc<EventQueue<AsyncEvent>>,
}

impl CqRing {
    /// Returns the completion's position, or `None` if the CQ has overrun.
    #[inline]
    pub fn push(&self, completion: &Completion) -> Option<u64> {
        let mut entries = lock(&self.entries);
        if entries.overrun || entries.queue.len() >= entries.capacity as usize {
            if !std::mem::replace(&mut entries.overrun, true) {
                self.events.push(AsyncEvent::CqOverrun { tag: self.tag });
            }
            return None;
        }
        let position = entries.next_position;
        entries.next_position += 1;
        let time = if entries.keeps_time { clock() } else { completion.time };
        entries.queue.push_back((position, Completion { time, ..*completion }));
        self.ready.store(true, Release);
        let urgent = completion.solicited || completion.status != Status::Success;
        if entries.armed == Armed::Any || (entries.armed == Armed::Solicited && urgent) {
            entries.armed = Armed::No;
            // The woken program polls at once, and should not find us holding the lock.
            drop(entries);
            self.channel.as_ref().inspect(|channel| channel.push(self.tag));
        } else if let Some(waker) = entries.waker.take() {
            drop(entries);
            waker.wake();
        }
        Some(position)
    }

    pub fn capacity(&self) -> u32 {
        lock(&self.entries).capacity
    }

    /// Puts the CQ in the state that an overrun leaves, and wakes whoever waits for it.
    pub fn strike(&self) {
        let mut entries = lock(&self.entries);
        entries.struck = true;
        if !std::mem::replace(&mut entries.overrun, true) {
            self.events.push(AsyncEvent::CqOverrun { tag: self.tag });
            self.ready.store(true, Release);
            let (waker, armed) = (entries.waker.take(), entries.armed);
            entries.armed = Armed::No;
            drop(entries);
            self.channel.iter().filter(|_| armed != Armed::No).for_each(|it| it.push(self.tag));
            waker.into_iter().for_each(Waker::wake);
        }
    }

    pub fn was_struck(&self) -> bool {
        lock(&self.entries).struck
    }

    #[inline]
    pub fn polled(&self) -> u64 {
        self.polled.load(Acquire)
    }

    /// Whether it holds a success of the QP, though the program last found it empty.
    pub fn has_news_of(&self, qpn: Qpn) -> bool {
        let is_news = |(_, it): &(u64, Completion)| it.qp == qpn && it.status == Status::Success;
        self.seemed_empty.load(Relaxed) && lock(&self.entries).queue.iter().any(is_news)
    }

    /// Drops the completions of a QP that was reset or destroyed, as adapters do: their ids often
    /// point at memory that the program is about to free.
    pub fn purge(&self, qpn: Qpn) {
        lock(&self.entries).queue.retain(|(_, completion)| completion.qp != qpn);
    }
}

/// A completion queue.
#[derive(Debug)]
pub struct Cq {
    pub(crate) ring: Arc<CqRing>,
    context: Arc<Context>,
    polls: AtomicU32,
    /// Polls in a row that found nothing.
    empty_polls: AtomicU32,
    _share: Share,
}

/// Adapters round a CQ up to one less than a power of two, and programs come to rely on the slack.
fn granted(node: &Node, entries: u32) -> Result<u32> {
    let max = node.settings.limits.max_cqe;
    let entries = within("the CQ's size", entries, 1, max)?;
    Ok(if node.settings.strict {
        entries
    } else {
        ((entries + 1).next_power_of_two() - 1).min(max)
    })
}

impl Context {
    pub fn create_channel(&self) -> Result<Arc<CompletionChannel>> {
        self.node()?.check_call(Call::CreateCompChannel)?;
        EventQueue::new().map(Arc::new)
    }

    /// `tag` identifies the CQ in its events.
    pub fn create_cq(
        self: &Arc<Self>,
        entries: u32,
        channel: Option<&Arc<CompletionChannel>>,
        tag: u64,
    ) -> Result<Arc<Cq>> {
        self.node()?.check_call(Call::CreateCq)?;
        let capacity = granted(self.node()?, entries)?;
        let share = self.node()?.quotas.cqs.take()?;
        let mut queue = VecDeque::new();
        queue.try_reserve_exact(capacity.min(RESERVED_ENTRIES) as usize)?;
        let ring = Arc::new(CqRing {
            entries: Mutex::new(Entries {
                queue,
                next_position: 0,
                capacity,
                armed: Armed::No,
                waker: None,
                overrun: false,
                struck: false,
                keeps_time: false,
            }),
            ready: AtomicBool::new(false),
            seemed_empty: AtomicBool::new(false),
            polled: AtomicU64::new(0),
            tag,
            channel: channel.cloned(),
            events: Arc::clone(&self.events),
        });
        Ok(Arc::new(Cq {
            ring,
            context: Arc::clone(self),
            polls: AtomicU32::new(0),
            empty_polls: AtomicU32::new(0),
            _share: share,
        }))
    }
}

impl Cq {
    pub fn context(&self) -> &Arc<Context> {
        &self.context
    }

    /// How many completions it holds, which is at least what was asked for.
    pub fn capacity(&self) -> u32 {
        self.ring.capacity()
    }

    /// From now on, each completion gets the [`clock`]'s time.
    pub fn keep_time(&self) {
        lock(&self.ring.entries).keeps_time = true;
    }

    pub fn resize(&self, entries: u32) -> Result<()> {
        self.context.node()?.check_call(Call::ResizeCq)?;
        let capacity = granted(self.context.node()?, entries)?;
        let mut held = lock(&self.ring.entries);
        if held.queue.len() > entries as usize {
            return Err(Error::Invalid("the CQ holds more completions than the new size"));
        }
        held.capacity = capacity;
        Ok(())
    }

    /// Hands up to `max` completions to `take`, which must not call the device, and returns how
    /// many. A CQ that has overrun gives what it holds, and then fails.
    #[inline]
    pub fn poll(&self, max: usize, mut take: impl FnMut(&Completion)) -> Result<usize> {
        let (node, ring) = (self.context.node()?, &*self.ring);
        node.check_call(Call::PollCq)?;
        // Even a CQ that is never empty must lend the links a hand now and then.
        let polls = self.polls.load(Relaxed).wrapping_add(1);
        self.polls.store(polls, Relaxed);
        let is_empty = !ring.ready.load(Acquire);
        if is_empty && !ring.seemed_empty.load(Relaxed) {
            ring.seemed_empty.store(true, Relaxed);
        }
        let looks = is_empty || polls.is_multiple_of(BUSY_POLLS);
        let worked = looks && node.glance_at_links();
        let found = ring.ready.load(Acquire);
        if !found {
            node.attention.note_poll(worked);
            if !self.yields_and_finds(node, worked) {
                return Ok(0);
            }
        }
        self.empty_polls.store(0, Relaxed);
        ring.seemed_empty.store(false, Relaxed);
        let mut entries = lock(&ring.entries);
        // A program that has asked for an event empties the CQ, and then sleeps without a word.
        if found && entries.armed == Armed::No {
            node.attention.note_poll(worked);
        }
        if entries.overrun && entries.queue.is_empty() {
            return Err(Error::Overrun);
        }
        let count = max.min(entries.queue.len());
        for _ in 0..count {
            if let Some((position, completion)) = entries.queue.pop_front() {
                if (completion.status != Status::Success) | node.settings.strict {
                    node.examine(&completion);
                }
                take(&completion);
                ring.polled.store(position + 1, Release);
            }
        }
        if entries.queue.is_empty() && !entries.overrun {
            // Starts again at the front of the storage, which is in the cache.
            entries.queue.clear();
            ring.ready.store(false, Relaxed);
        }
        Ok(count)
    }

    /// Why a completion has an error, as long as its QP has not been reset or destroyed. For a flush
    /// that is why the QP left service. This may be called from within [`Self::poll`].
    pub fn diagnose(&self, completion: &Completion) -> Option<Diagnosis> {
        let qp = self.context.node().ok()?.qps.get(completion.qp)?;
        (completion.status != Status::Success).then(|| qp.diagnose(completion))?
    }

    /// Now and then, lets others have the processor and looks again. Programs take "empty" for fresh
    /// news: libfabric flushes its sends if it then finds that the peer has disconnected.
    #[inline]
    fn yields_and_finds(&self, node: &Node, worked: bool) -> bool {
        let polls = if worked { 0 } else { (self.empty_polls.load(Relaxed) + 1) % POLLS_PER_YIELD };
        self.empty_polls.store(polls, Relaxed);
        polls == POLLS_PER_YIELD - 1 && {
            os::sched::yield_now();
            node.glance_at_links();
            self.ring.ready.load(Acquire)
        }
    }

    /// Like [`Self::arm`], in place of a channel. The waker runs with a QP locked, so it must not
    /// call the device.
    pub fn wake_on_completion(&self, waker: Waker) {
        if let Ok(node) = self.context.node() {
            lock(&self.ring.entries).waker = Some(waker);
            node.prepare_to_wait();
        }
    }

    /// Asks for one event at the next completion, or at the next solicited or failed one.
    pub fn arm(&self, solicited_only: bool) -> Result<()> {
        let node = self.context.node()?;
        node.check_call(Call::ReqNotifyCq)?;
        let mut entries = lock(&self.ring.entries);
        entries.armed =
            entries.armed.max(if solicited_only { Armed::Solicited } else { Armed::Any });
        drop(entries);
        node.prepare_to_wait();
        Ok(())
    }
}

impl Drop for Cq {
    fn drop(&mut self) {
        let tag = self.ring.tag;
        self.ring.events.extract(|event| *event == AsyncEvent::CqOverrun { tag });
        self.ring.channel.as_ref().inspect(|channel| drop(channel.extract(|&event| event == tag)));
    }
}
