//! One end of a ring, as whoever watches it sees it without locking its QP.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use softverbs_os::barrier::{self, Scope, Streak};

use crate::atomic::{fence, heavy_barrier, light_barrier};
use crate::layout::{RingRef, Watch};
use crate::rest::Rest;
use crate::signal::{RingIndex, Side};

/// So many cells between two doorbells are a stream.
const STREAM_CELLS: u32 = 32;

/// Only the holder of the QP's lock changes it, or of its watch list's.
pub struct End {
    pub(crate) ring: RingRef,
    pub(crate) index: RingIndex,
    pub(crate) side: Side,
    /// The reader's count of cells, or the progress that the writer has acted on.
    pub(crate) seen: AtomicU64,
    /// Whether a poll could gain anything from news.
    pub(crate) is_awaited: AtomicBool,
    pub(crate) rest: Rest,
    pub(crate) is_closed: AtomicBool,
    fences: Streak,
    /// The other end has been told that it needs no fence.
    owes_barrier: AtomicBool,
    /// The count of cells at the last call of [`Self::has_streamed`].
    counted: AtomicU32,
}

impl End {
    pub(crate) fn new(ring: RingRef, index: RingIndex, side: Side) -> Arc<Self> {
        let (seen, rest, is_closed, fences, owes_barrier, counted) = Default::default();
        Arc::new(Self {
            ring,
            index,
            side,
            seen,
            is_awaited: true.into(),
            rest,
            is_closed,
            fences,
            owes_barrier,
            counted,
        })
    }

    /// Whether the other end has done something that this one has not acted on.
    #[inline(always)]
    pub fn has_news(&self) -> bool {
        let has_news = match self.side {
            Side::Reader => self.has_cell(),
            Side::Writer => self.ring.placed.progress.load(Acquire) != self.seen.load(Relaxed),
        };
        has_news && !self.is_closed.load(Relaxed)
    }

    #[inline(always)]
    fn has_cell(&self) -> bool {
        let next = self.seen.load(Relaxed) as u32;
        self.ring.cell(next).0[0].load(Acquire) as u32 == next.wrapping_add(1)
    }

    /// Like [`Self::has_news`], for a caller that will be back. It spares the other end from losing
    /// a cache line that it is about to write again.
    #[inline(always)]
    pub(crate) fn is_due(&self) -> bool {
        self.is_awaited.load(Relaxed) && !self.rest.lasts() && self.has_news()
    }

    /// Has `serve` act on its news. If that goes on with no doorbell, the other end is spared its fences.
    #[inline(always)]
    pub(crate) fn take_turn<R>(&self, serve: impl FnOnce() -> R) -> R {
        let before = self.seen.load(Relaxed) as u32;
        let outcome = serve();
        if !self.owes_barrier.load(Relaxed) {
            self.count_fences(before);
        }
        outcome
    }

    #[inline(always)]
    pub(crate) fn take_turn_if_due<R>(&self, serve: impl FnOnce() -> R) -> Option<R> {
        if self.is_due() { Some(self.take_turn(serve)) } else { None }
    }

    #[inline(never)]
    fn count_fences(&self, seen_before: u32) {
        let cells = (self.seen.load(Relaxed) as u32).wrapping_sub(seen_before);
        if self.fences.lengthen(if self.side == Side::Reader { cells } else { 1 }) {
            self.promise_barrier();
        }
    }

    #[cold]
    pub(crate) fn promise_barrier(&self) {
        self.owes_barrier.store(true, Relaxed);
        if !self.is_closed.load(Relaxed) {
            self.ring.watch(self.side).store(Watch::UntilBarrier as u32, Relaxed);
        }
    }

    /// Whether it has carried many cells since this was last asked.
    pub(crate) fn has_streamed(&self) -> bool {
        let (cells, before) = (self.seen.load(Relaxed) as u32, self.counted.load(Relaxed));
        self.counted.store(cells, Relaxed);
        cells.wrapping_sub(before) >= STREAM_CELLS
    }

    /// Asks for a doorbell at the next news. Returns `false` if there is news already.
    pub(crate) fn ask_for_doorbell(&self) -> bool {
        Self::ask_for_doorbells([self]);
        !self.has_news()
    }

    /// Asks for each end's doorbell, with one barrier for all. The caller must then look for news.
    pub(crate) fn ask_for_doorbells<'a>(ends: impl IntoIterator<Item = &'a Self>) {
        let mut owes_barrier = false;
        for end in ends.into_iter().filter(|end| !end.is_closed.load(Relaxed)) {
            end.ring.watch(end.side).store(Watch::No as u32, Relaxed);
            // One end alone pays for the barrier with a longer streak, and the others keep theirs.
            if !end.owes_barrier.swap(false, Relaxed) {
                end.fences.restart();
            } else if !std::mem::replace(&mut owes_barrier, true) {
                end.fences.note_heavy_barrier();
            }
        }
        if owes_barrier { heavy_barrier(Scope::AnyProcess) } else { fence(SeqCst) }
    }
}

/// One end's way of learning whether the other needs a doorbell.
pub(crate) struct Doorbell {
    /// The state that spares us a fence. There is none if heavy barriers do not reach this process.
    unfenced: u32,
}

impl Doorbell {
    pub fn new() -> Self {
        Self::with_barriers(barrier::is_registered())
    }

    pub fn with_barriers(has_barriers: bool) -> Self {
        Self { unfenced: if has_barriers { Watch::UntilBarrier as u32 } else { u32::MAX } }
    }

    /// To be called after making news for the `other` end. Either that sees the news, or we see that
    /// it has stopped watching.
    #[inline(always)]
    pub fn must_ring(&self, ring: &RingRef, other: Side) -> bool {
        light_barrier();
        ring.watch(other).load(Relaxed) != self.unfenced && Self::must_ring_fenced(ring, other)
    }

    #[inline(never)]
    fn must_ring_fenced(ring: &RingRef, other: Side) -> bool {
        fence(SeqCst);
        let (watch, no) = (ring.watch(other), Watch::No as u32);
        watch.load(Relaxed) == no && watch.swap(Watch::Yes as u32, Relaxed) == no
    }
}
