//! The ends that are looked at without a doorbell.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use arc_swap::ArcSwap;
use softverbs_os::{BiasedMutex, Contention};

use crate::end::End;
use crate::layout::CELLS;
use crate::signal::Side;

/// A list keeps this many ends that have no news. So an empty poll costs the same with any number of QPs.
const MAX_IDLE: usize = 16;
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
}

struct Entries<O> {
    /// The oldest comes first.
    all: Vec<Entry<O>>,
    /// Where the next poll begins, so that one busy ring does not starve the others.
    next: usize,
    is_listed: bool,
}

impl<O: RingOwner> Entries<O> {
    fn remove_closed(&mut self) {
        self.all.retain(|entry| !entry.end.is_closed.load(Relaxed));
    }

    /// Gives each end a `turn`, which returns `None` if it had no news. Returns whether any had.
    #[inline(always)]
    fn take_turns(&mut self, mut turn: impl FnMut(&Entry<O>) -> Option<ControlFlow<()>>) -> bool {
        let (len, mut worked) = (self.all.len(), false);
        for _ in 0..len {
            let at = if self.next < len { self.next } else { 0 };
            self.next = at + 1;
            match turn(&self.all[at]) {
                Some(ControlFlow::Break(())) => return true,
                outcome => worked |= outcome.is_some(),
            }
        }
        if len > MAX_IDLE {
            self.shorten();
        }
        worked
    }

    #[cold]
    fn shorten(&mut self) {
        // News that no poll waits for would keep an end here.
        let is_unawaited =
            |entry: &&Entry<O>| !entry.end.is_awaited.load(Relaxed) && entry.end.has_news();
        self.all.iter().filter(is_unawaited).for_each(|Entry { end, owner }| owner.serve(end.side));
        let mut excess = self.all.len() - MAX_IDLE;
        self.all.retain(|Entry { end, .. }| {
            let goes = excess > 0 && !end.has_news() && end.ask_for_doorbell();
            excess -= usize::from(goes);
            !goes
        });
    }
}

/// The watched ends whose completions go to one CQ.
pub struct WatchList<O> {
    entries: BiasedMutex<Entries<O>>,
    is_in_use: AtomicBool,
}

impl<O> Default for WatchList<O> {
    fn default() -> Self {
        let entries = BiasedMutex::new(Entries { all: Vec::new(), next: 0, is_listed: false });
        Self { entries, is_in_use: false.into() }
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
        let mut turn = |Entry { end, owner }: &Entry<O>| {
            end.is_due().then(
                #[inline(always)]
                || end.take_turn(|| serve(owner, end.side)),
            )
        };
        if let [only] = &entries.all[..] {
            return turn(only).is_some();
        }
        entries.take_turns(turn)
    }

    /// Drops the ends that have been closed, which would keep their QPs and their memory.
    pub fn remove_closed(&self) {
        self.entries.lock().remove_closed();
    }
}

/// A list, whatever the type of its QPs.
trait AnyList: Send + Sync {
    fn is_in_use(&self) -> bool;

    /// Serves each end once, if it is due, and returns whether any was.
    fn serve(&self, contention: Contention, due: Due) -> bool;

    /// Stops watching. Returns `false` if there is news already. A list that was not in use calls `unlist`.
    fn arm(&self, unlist: &dyn Fn()) -> bool;
}

/// Which ends to serve.
#[derive(Clone, Copy)]
enum Due {
    /// For a caller that will be back.
    Awaited,
    /// Those with news, once they have rested.
    Rested,
    Any,
}

impl<O: RingOwner> AnyList for WatchList<O> {
    fn is_in_use(&self) -> bool {
        self.is_in_use()
    }

    fn serve(&self, contention: Contention, due: Due) -> bool {
        let Some(mut entries) =
            self.is_in_use().then(|| self.entries.lock_as(contention)).flatten()
        else {
            return false;
        };
        entries.take_turns(|Entry { end, owner }| {
            let is_due = match due {
                Due::Awaited => end.is_due(),
                Due::Rested => {
                    end.rest.await_end();
                    end.has_news()
                }
                Due::Any => end.has_news(),
            };
            is_due.then(|| {
                end.take_turn(|| owner.serve(end.side));
                ControlFlow::Continue(())
            })
        })
    }

    fn arm(&self, unlist: &dyn Fn()) -> bool {
        let mut entries = self.entries.lock();
        if !self.is_in_use() && std::mem::take(&mut entries.is_listed) {
            unlist();
        }
        entries.all.retain(|entry| !entry.end.ask_for_doorbell());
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
        entries.all.push(Entry { end, owner });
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
        let list = turn.checked_rem(lists.len()).map(|at| &lists[at]);
        list.is_some_and(|list| list.serve(Contention::GiveWay, Due::Awaited))
    }

    /// Serves every list. Returns whether there was any news.
    pub fn poll(&self) -> bool {
        self.lists
            .load()
            .iter()
            .fold(false, |any, list| list.serve(Contention::Wait, Due::Rested) | any)
    }

    /// Looks at every list again and again for about a microsecond, or until it has served a few.
    /// Returns how many it has.
    pub fn spin(&self) -> u32 {
        let (lists, mut served) = (self.lists.load(), 0);
        for list in lists.iter().filter(|list| list.is_in_use()).cycle().take(SPIN_LOOKS) {
            served += u32::from(list.serve(Contention::Wait, Due::Awaited));
            if served == SPIN_TURNS {
                break;
            }
        }
        served
    }

    /// Acts on all that the rings hold now, however fast more comes. Each turn takes a cell at least.
    pub fn drain(&self) {
        for list in self.lists.load().iter() {
            (0..CELLS).all(|_| list.serve(Contention::Wait, Due::Any));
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
