//! The ends that are looked at without a doorbell.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};

use arc_swap::ArcSwap;
use softverbs_os::Contention;
use softverbs_os::lock;
use softverbs_proto::verbs::Completion;

use crate::end::End;
use crate::layout::CELLS;
use crate::signal::Side;

/// A list keeps this many ends that have no news. So an empty poll costs the same with any number of QPs.
const MAX_IDLE: usize = 16;
/// Of the polls that look at the links, one in this many also serves the list of some CQ.
const GLANCES_PER_TURN: usize = 4;

/// A poll that takes completions straight from rings.
pub struct PollBatch<'a> {
    take: &'a mut dyn FnMut(&Completion),
    room: usize,
}

impl<'a> PollBatch<'a> {
    #[inline]
    pub fn new(room: usize, take: &'a mut dyn FnMut(&Completion)) -> Self {
        Self { take, room }
    }

    /// How many more completions it takes.
    #[inline]
    pub fn room(&self) -> usize {
        self.room
    }

    #[inline]
    pub fn add(&mut self, completion: &Completion) {
        self.room -= 1;
        (self.take)(completion);
    }
}

/// The QP to which an end belongs.
pub trait RingOwner: Send + Sync {
    /// Acts on some of the news. Completions for that side's CQ may go to `batch`. No QP is locked.
    fn serve(&self, side: Side, batch: Option<&mut PollBatch<'_>>);
}

struct Entry {
    end: Arc<End>,
    owner: Arc<dyn RingOwner>,
}

#[derive(Default)]
struct Entries {
    /// The oldest comes first.
    all: Vec<Entry>,
    /// Where the next poll begins, so that one busy ring does not starve the others.
    next: usize,
    is_listed: bool,
}

impl Entries {
    fn remove_closed(&mut self) {
        self.all.retain(|entry| !entry.end.is_closed.load(Relaxed));
    }

    #[cold]
    fn shorten(&mut self) {
        // News that no poll waits for would keep an end here.
        let is_unawaited =
            |entry: &&Entry| !entry.end.is_awaited.load(Relaxed) && entry.end.has_news();
        self.all
            .iter()
            .filter(is_unawaited)
            .for_each(|Entry { end, owner }| owner.serve(end.side, None));
        let mut excess = self.all.len() - MAX_IDLE;
        self.all.retain(|Entry { end, .. }| {
            let goes = excess > 0 && !end.has_news() && end.ask_for_doorbell();
            excess -= usize::from(goes);
            !goes
        });
    }
}

/// The watched ends whose completions go to one CQ.
#[derive(Default)]
pub struct WatchList {
    entries: Mutex<Entries>,
    is_in_use: AtomicBool,
}

impl WatchList {
    #[inline]
    pub fn is_in_use(&self) -> bool {
        self.is_in_use.load(Relaxed)
    }

    /// For a poll of the CQ. Returns whether there was any news.
    #[inline(always)]
    pub fn poll(&self, batch: &mut PollBatch<'_>) -> bool {
        let Some(mut entries) = Contention::GiveWay.lock(&self.entries) else { return false };
        let (len, mut at, mut worked) = (entries.all.len(), entries.next, false);
        for _ in 0..len {
            at = if at < len { at } else { 0 };
            let Entry { end, owner } = &entries.all[at];
            at += 1;
            if end.is_due() {
                owner.serve(end.side, Some(batch));
                worked = true;
                if batch.room == 0 {
                    break;
                }
            }
        }
        entries.next = at;
        if len > MAX_IDLE && batch.room > 0 {
            entries.shorten();
        }
        worked
    }

    /// Serves each end once, if `is_due` says so, and returns whether any was.
    fn serve(&self, contention: Contention, is_due: impl Fn(&End) -> bool) -> bool {
        let Some(mut entries) = self.is_in_use().then(|| contention.lock(&self.entries)).flatten()
        else {
            return false;
        };
        let due = entries.all.iter().filter(|entry| is_due(&entry.end));
        let worked = due.map(|Entry { end, owner }| owner.serve(end.side, None)).count() > 0;
        if entries.all.len() > MAX_IDLE {
            entries.shorten();
        }
        worked
    }

    /// Drops the ends that have been closed, which would keep their QPs and their memory.
    pub fn remove_closed(&self) {
        lock(&self.entries).remove_closed();
    }
}

impl std::fmt::Debug for WatchList {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("WatchList").finish_non_exhaustive()
    }
}

/// The lists of a device that are in use, or lately were.
#[derive(Default)]
pub struct WatchLists {
    lists: ArcSwap<Vec<Arc<WatchList>>>,
    /// Whether there has ever been one.
    has_lists: AtomicBool,
    glances: AtomicUsize,
}

impl WatchLists {
    /// Watches an end whose doorbell has rung. No QP may be locked.
    pub fn add(&self, list: &Arc<WatchList>, end: Arc<End>, owner: Arc<dyn RingOwner>) {
        let mut entries = lock(&list.entries);
        entries.all.retain(|old| !Arc::ptr_eq(&old.end, &end));
        entries.all.push(Entry { end, owner });
        entries.remove_closed();
        list.is_in_use.store(true, Relaxed);
        if !std::mem::replace(&mut entries.is_listed, true) {
            self.has_lists.store(true, Relaxed);
            self.lists.rcu(|all| all.iter().chain([list]).cloned().collect::<Vec<_>>());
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
        list.is_some_and(|list| list.serve(Contention::GiveWay, End::is_due))
    }

    /// Serves every list. Returns whether there was any news.
    pub fn poll(&self) -> bool {
        let is_due = |end: &End| {
            end.rest.await_end();
            end.has_news()
        };
        self.lists.load().iter().fold(false, |any, list| list.serve(Contention::Wait, is_due) | any)
    }

    /// Acts on all that the rings hold now, however fast more comes. Each turn takes a cell at least.
    pub fn drain(&self) {
        for list in self.lists.load().iter() {
            (0..CELLS).all(|_| list.serve(Contention::Wait, End::has_news));
        }
    }

    /// Stops watching, so that the next news rings a doorbell. Returns `false` if there is news already.
    pub fn arm(&self) -> bool {
        self.lists.load().iter().fold(true, |all, list| {
            let mut entries = lock(&list.entries);
            if !list.is_in_use() && std::mem::take(&mut entries.is_listed) {
                let others = |other: &&Arc<WatchList>| !Arc::ptr_eq(other, list);
                self.lists.rcu(|all| all.iter().filter(others).cloned().collect::<Vec<_>>());
            }
            entries.all.retain(|entry| !entry.end.ask_for_doorbell());
            list.is_in_use.store(!entries.all.is_empty(), Relaxed);
            all && entries.all.is_empty()
        })
    }
}
