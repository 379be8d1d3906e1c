//! The ends that are looked at without a doorbell.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use arc_swap::ArcSwap;
use softverbs_os::{self as os, BiasedMutex, Contention};
use softverbs_proto::time::Time;

use crate::end::End;
use crate::layout::CELLS;
use crate::signal::Side;

/// A list keeps this many ends that have no news, besides those of streams.
const MAX_IDLE: usize = 16;
/// A poll looks at no more ends than this, so an empty one costs the same with any number of QPs.
const LOOKS_PER_POLL: usize = 2 * MAX_IDLE;
/// An end that has carried few cells for this long is no longer that of a stream.
const STREAM_PERIOD: Duration = Duration::from_millis(10);
/// Of the polls that look at the links, one in this many also serves the list of some CQ.
const GLANCES_PER_TURN: usize = 4;
const SPIN_LOOKS: usize = 256;
const SPIN_TURNS: u32 = 16;

/// The QP to which an end belongs.
pub trait RingOwner: Send + Sync + 'static {
    /// Acts on some of the news, with no poll to take its completions. No QP is locked.
    fn serve(&self, side: Side);
}

struct Entry<O> {
    end: Arc<End>,
    owner: Arc<O>,
    /// A doorbell and fences for each burst would cost a stream more than waiting for its turn does.
    is_of_stream: bool,
    is_leaving: bool,
}

struct Entries<O> {
    /// The oldest comes first.
    all: Vec<Entry<O>>,
    /// Where the next poll begins, so that one busy ring does not starve the others.
    next: usize,
    /// How many are those of streams, and when that was last judged.
    streams: usize,
    judged_at: Time,
    is_listed: bool,
}

impl<O: RingOwner> Entries<O> {
    fn retain(&mut self, stays: impl FnMut(&mut Entry<O>) -> bool) {
        self.all.retain_mut(stays);
        self.streams = self.all.iter().filter(|entry| entry.is_of_stream).count();
    }

    fn remove_closed(&mut self) {
        self.retain(|entry| !entry.end.is_closed.load(Relaxed));
    }

    /// Gives `turns` to the ends in order, until one says that it has been enough.
    #[inline(always)]
    fn take_turns(&mut self, turns: usize, mut turn: impl FnMut(&Entry<O>) -> ControlFlow<()>) {
        let (all, mut next) = (&self.all[..], self.next);
        for _ in 0..turns {
            next = if next < all.len() { next + 1 } else { 1 };
            if all.get(next - 1).is_none_or(|entry| turn(entry).is_break()) {
                break;
            }
        }
        self.next = next;
        if self.all.len() > MAX_IDLE {
            self.shorten();
        }
    }

    /// See [`WatchList::poll`].
    #[inline(never)]
    fn poll_several(&mut self, mut serve: impl FnMut(&O, Side) -> ControlFlow<()>) -> bool {
        let mut worked = false;
        self.take_turns(self.all.len().min(LOOKS_PER_POLL), |Entry { end, owner, .. }| {
            let flow = end.take_turn_if_due(|| serve(owner, end.side));
            flow.inspect(|_| worked = true).unwrap_or(ControlFlow::Continue(()))
        });
        worked
    }

    #[inline(never)]
    fn shorten(&mut self) {
        let now = os::now();
        if now - self.judged_at >= STREAM_PERIOD {
            self.judged_at = now;
            self.retain(|entry| {
                entry.is_of_stream &= entry.end.has_streamed();
                true
            });
        }
        let excess = (self.all.len() - self.streams).saturating_sub(MAX_IDLE);
        if excess == 0 {
            return;
        }
        let is_idle = |Entry { end, owner, .. }: &Entry<O>| {
            // News that no poll waits for would keep an end here.
            if !end.is_awaited.load(Relaxed) && end.has_news() {
                owner.serve(end.side);
            }
            !end.has_news()
        };
        let idle = self.all.iter_mut().filter(|entry| !entry.is_of_stream && is_idle(entry));
        idle.take(excess).for_each(|entry| entry.is_leaving = true);
        self.remove_leaving();
    }

    /// Those that turn out to have news stay.
    fn remove_leaving(&mut self) {
        End::ask_for_doorbells(self.all.iter().filter(|it| it.is_leaving).map(|it| &*it.end));
        self.retain(|entry| !std::mem::take(&mut entry.is_leaving) || entry.end.has_news());
    }
}

/// The watched ends whose completions go to one CQ.
pub struct WatchList<O> {
    entries: BiasedMutex<Entries<O>>,
    is_in_use: AtomicBool,
    /// Whether its CQ has been polled since a poll of another last looked.
    is_polled: AtomicBool,
}

impl<O> Default for WatchList<O> {
    fn default() -> Self {
        let (all, next, streams, judged_at, is_listed) = Default::default();
        let entries = BiasedMutex::new(Entries { all, next, streams, judged_at, is_listed });
        Self { entries, is_in_use: false.into(), is_polled: false.into() }
    }
}

impl<O: RingOwner> WatchList<O> {
    #[inline]
    pub fn is_in_use(&self) -> bool {
        self.is_in_use.load(Relaxed)
    }

    /// For a poll of the CQ. It has `serve` act on each end that has news, until that says that the poll
    /// is full. Returns whether there was any news.
    #[inline(always)]
    pub fn poll(&self, mut serve: impl FnMut(&O, Side) -> ControlFlow<()>) -> bool {
        let Some(mut entries) = self.entries.lock_as(Contention::GiveWay) else { return false };
        self.is_polled.store(true, Relaxed);
        if let [Entry { end, owner, .. }] = &entries.all[..] {
            return end.take_turn_if_due(|| serve(owner, end.side)).is_some();
        }
        entries.poll_several(serve)
    }

    /// Drops the ends that have been closed, which would keep their QPs and their memory.
    pub fn remove_closed(&self) {
        self.entries.lock().remove_closed();
    }
}

/// A list, whatever the type of its QPs.
trait AnyList: Send + Sync {
    fn is_in_use(&self) -> bool;

    /// Whether its CQ has not been polled since the last call.
    fn is_neglected(&self) -> bool;

    /// Serves the ends that are due, and returns how often it has.
    fn serve(&self, contention: Contention, due: Due) -> u32;

    /// Stops watching. Returns `false` if there is news already. A list that was not in use calls `unlist`.
    fn arm(&self, unlist: &dyn Fn()) -> bool;
}

/// Which ends to serve.
#[derive(Clone, Copy)]
enum Due {
    /// For a caller that will be back.
    Awaited,
    /// The same, again and again for about a microsecond, or until a few have been served.
    AwaitedSoon,
    /// Those with news, once they have rested.
    Rested,
    Any,
}

impl<O: RingOwner> AnyList for WatchList<O> {
    fn is_in_use(&self) -> bool {
        self.is_in_use()
    }

    fn is_neglected(&self) -> bool {
        let is_polled = self.is_polled.load(Relaxed);
        self.is_polled.store(false, Relaxed);
        !is_polled
    }

    fn serve(&self, contention: Contention, due: Due) -> u32 {
        let Some(mut entries) =
            self.is_in_use().then(|| self.entries.lock_as(contention)).flatten()
        else {
            return 0;
        };
        let (looks, most) = match due {
            Due::Awaited => (entries.all.len().min(LOOKS_PER_POLL), u32::MAX),
            Due::AwaitedSoon => (SPIN_LOOKS, SPIN_TURNS),
            Due::Rested | Due::Any => (entries.all.len(), u32::MAX),
        };
        let mut served = 0;
        entries.take_turns(looks, |Entry { end, owner, .. }| {
            let is_due = match due {
                Due::Awaited | Due::AwaitedSoon => end.is_due(),
                Due::Rested => {
                    end.rest.await_end();
                    end.has_news()
                }
                Due::Any => end.has_news(),
            };
            if is_due {
                end.take_turn(|| owner.serve(end.side));
                served += 1;
            }
            if served == most { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        served
    }

    fn arm(&self, unlist: &dyn Fn()) -> bool {
        let mut entries = self.entries.lock();
        if !self.is_in_use() && std::mem::take(&mut entries.is_listed) {
            unlist();
        }
        entries.all.iter_mut().for_each(|entry| entry.is_leaving = true);
        entries.remove_leaving();
        self.is_in_use.store(!entries.all.is_empty(), Relaxed);
        entries.all.is_empty()
    }
}

/// The lists of a device that are in use, or lately were.
#[derive(Default)]
pub struct WatchLists {
    lists: ArcSwap<Vec<Arc<dyn AnyList>>>,
    /// Whether there has ever been one.
    has_lists: AtomicBool,
    glances: AtomicUsize,
}

impl WatchLists {
    /// Watches an end whose doorbell has rung. No QP may be locked.
    pub fn add<O: RingOwner>(&self, list: &Arc<WatchList<O>>, end: Arc<End>, owner: Arc<O>) {
        let mut entries = list.entries.lock();
        entries.all.retain(|old| !Arc::ptr_eq(&old.end, &end));
        entries.all.push(Entry { is_of_stream: end.has_streamed(), is_leaving: false, end, owner });
        entries.remove_closed();
        list.is_in_use.store(true, Relaxed);
        if !std::mem::replace(&mut entries.is_listed, true) {
            self.has_lists.store(true, Relaxed);
            let list: Arc<dyn AnyList> = Arc::<WatchList<O>>::clone(list);
            self.lists.rcu(|all| all.iter().chain([&list]).cloned().collect::<Vec<_>>());
        }
    }

    /// Now and then serves one list, and another the next time. A program need not poll every CQ.
    #[inline]
    pub fn glance(&self) -> bool {
        if !self.has_lists.load(Relaxed) {
            return false;
        }
        let glances = self.glances.load(Relaxed);
        self.glances.store(glances.wrapping_add(1), Relaxed);
        glances.is_multiple_of(GLANCES_PER_TURN) && self.serve_in_turn(glances / GLANCES_PER_TURN)
    }

    fn serve_in_turn(&self, turn: usize) -> bool {
        let lists = self.lists.load();
        let list =
            turn.checked_rem(lists.len()).map(|at| &lists[at]).filter(|it| it.is_neglected());
        list.is_some_and(|list| list.serve(Contention::GiveWay, Due::Awaited) > 0)
    }

    /// Serves every list. Returns whether there was any news.
    pub fn poll(&self) -> bool {
        let lists = self.lists.load();
        lists.iter().map(|list| list.serve(Contention::Wait, Due::Rested)).sum::<u32>() > 0
    }

    /// Looks at every list again and again for about a microsecond, or until it has served a few.
    /// Returns how many it has.
    pub fn spin(&self) -> u32 {
        let (lists, mut served) = (self.lists.load(), 0);
        let in_use = lists.iter().filter(|list| list.is_in_use());
        if in_use.clone().nth(1).is_none() {
            return in_use.map(|list| list.serve(Contention::Wait, Due::AwaitedSoon)).sum();
        }
        for list in in_use.cycle().take(SPIN_LOOKS) {
            served += list.serve(Contention::Wait, Due::Awaited);
            if served >= SPIN_TURNS {
                break;
            }
        }
        served
    }

    /// Acts on all that the rings hold now, however fast more comes. Each turn takes a cell at least.
    pub fn drain(&self) {
        for list in self.lists.load().iter() {
            (0..CELLS).all(|_| list.serve(Contention::Wait, Due::Any) > 0);
        }
    }

    /// Stops watching, so that the next news rings a doorbell. Returns `false` if there is news already.
    pub fn arm(&self) -> bool {
        self.lists.load().iter().fold(true, |all, list| {
            let others = |other: &&Arc<dyn AnyList>| !Arc::ptr_eq(other, list);
            let unlist = || {
                drop(self.lists.rcu(|all| all.iter().filter(others).cloned().collect::<Vec<_>>()))
            };
            list.arm(&unlist) && all
        })
    }
}
