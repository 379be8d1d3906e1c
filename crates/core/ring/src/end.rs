//! One end of a ring, as whoever watches it sees it without locking its QP.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};

use crate::atomic::fence;
use crate::layout::{QpRing, RingRef};
use crate::rest::Rest;
use crate::signal::{RingIndex, Side};

/// Only the holder of the QP's lock changes it.
pub struct End {
    pub(crate) ring: RingRef,
    pub(crate) index: RingIndex,
    pub(crate) side: Side,
    /// The reader's count of cells, or the progress that the writer has acted on.
    pub(crate) seen: AtomicU64,
    /// Whether a poll could gain anything from news.
    pub(crate) is_awaited: AtomicBool,
    /// Whether polls call the QP even with no news.
    pub(crate) is_eager: AtomicBool,
    pub(crate) rest: Rest,
    pub(crate) is_closed: AtomicBool,
}

impl End {
    pub(crate) fn new(ring: RingRef, index: RingIndex, side: Side) -> Arc<Self> {
        let is_awaited = true.into();
        let (seen, is_eager, rest, is_closed) = Default::default();
        Arc::new(Self { ring, index, side, seen, is_awaited, is_eager, rest, is_closed })
    }

    /// Whether the other end has done something that this one has not acted on.
    #[inline]
    pub fn has_news(&self) -> bool {
        let (ring, seen) = (&self.ring, self.seen.load(Relaxed));
        match self.side {
            _ if self.is_closed.load(Relaxed) => false,
            Side::Reader => {
                ring.cell(seen as u32).0[0].load(Acquire) as u32 == (seen as u32).wrapping_add(1)
            }
            Side::Writer => ring.placed.load(Acquire) != seen,
        }
    }

    /// Like [`Self::has_news`], for a caller that will be back. It spares the other end from losing
    /// a cache line that it is about to write again.
    #[inline]
    pub(crate) fn is_due(&self) -> bool {
        self.is_awaited.load(Relaxed)
            && (self.is_eager.load(Relaxed) || !self.rest.lasts() && self.has_news())
    }

    /// Asks for a doorbell at the next news. Returns `false` if there is news already.
    pub(crate) fn ask_for_doorbell(&self) -> bool {
        self.is_closed.load(Relaxed) || {
            self.ring.watched[self.side as usize].store(0, Relaxed);
            fence(SeqCst);
            !self.has_news()
        }
    }
}

/// After making news: whether the `other` end needs a doorbell.
#[inline(always)]
pub(crate) fn must_ring(ring: &QpRing, other: Side) -> bool {
    // Either the other end sees the news, or we see that it has stopped watching.
    fence(SeqCst);
    let watched = &ring.watched[other as usize];
    watched.load(Relaxed) == 0 && watched.swap(1, Relaxed) == 0
}
