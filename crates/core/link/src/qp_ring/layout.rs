//! What the two processes share.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use softverbs_os::Padded;
use softverbs_os::mapping::{Mapping, Shareable};
use softverbs_wire::Psn;

use crate::atomic::{AtomicU32, AtomicU64};
use crate::data_area::DataArea;

pub(super) const CELLS: u32 = 256;
pub(super) const CELL_WORDS: usize = 8;

/// One cache line. The first word is written last, and its low half is the cell's number plus one.
#[repr(C, align(64))]
pub(super) struct Cell(pub [AtomicU64; CELL_WORDS]);

#[repr(C)]
pub(super) struct QpRing {
    /// The reader's [`Progress`], after each batch.
    pub placed: Padded<AtomicU64>,
    /// The same, before the program can see a request's effect. It counts only if the reader dies.
    pub committed: Padded<AtomicU64>,
    /// For each side, 0 if it needs a doorbell.
    pub watched: [Padded<AtomicU32>; 2],
    cells: [Cell; CELLS as usize],
    pub data: DataArea,
}

impl QpRing {
    #[inline]
    pub fn cell(&self, number: u32) -> &Cell {
        &self.cells[(number % CELLS) as usize]
    }

    /// Where the `len` bytes of cell `number`'s payload lie, and the data area's position after them.
    #[inline(always)]
    pub fn payload(
        &self,
        number: u32,
        (word, len): (Option<usize>, u32),
        position: u64,
    ) -> (*mut u8, u64) {
        match word {
            Some(word) => (self.cell(number).0[word..].as_ptr().cast_mut().cast(), position),
            None => self.data.place(len as usize, position),
        }
    }

    /// For the writer, before it offers the ring. The offer serves as the reader's first doorbell.
    pub fn reset(&self, start: Progress) {
        self.cells.iter().for_each(|cell| cell.0[0].store(0, Relaxed));
        self.placed.store(start.encode(), Relaxed);
        self.committed.store(start.encode(), Relaxed);
        self.watched[0].store(1, Relaxed);
        self.watched[1].store(0, Relaxed);
    }
}

/// The rings from one process to another. Only those in use have pages.
#[repr(C)]
pub(crate) struct Rings(pub(super) [QpRing; 256]);

// SAFETY: atomics and cells of bytes only.
unsafe impl Shareable for Rings {}

/// One of the [`Rings`], which it keeps mapped.
#[derive(Clone)]
pub(super) struct RingRef {
    ring: NonNull<QpRing>,
    _rings: Arc<Mapping<Rings>>,
}

// SAFETY: it stands for a shared reference to memory that any thread or process may use.
unsafe impl Send for RingRef {}
// SAFETY: as above.
unsafe impl Sync for RingRef {}

impl RingRef {
    pub fn new(rings: &Arc<Mapping<Rings>>, index: u8) -> Self {
        Self { ring: NonNull::from(&rings.0[usize::from(index)]), _rings: Arc::clone(rings) }
    }
}

impl std::ops::Deref for RingRef {
    type Target = QpRing;

    #[inline(always)]
    fn deref(&self) -> &QpRing {
        // SAFETY: the ring lies in the mapping that we hold.
        unsafe { self.ring.as_ref() }
    }
}

/// How far the reader has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progress {
    /// How many cells it has finished with.
    pub cells: u32,
    /// The PSN after the last request that it has carried out in full.
    pub psn: Psn,
    pub has_stopped: bool,
}

impl Progress {
    pub(super) const STOPPED: u64 = 1 << 63;

    #[inline]
    pub(super) const fn running(cells: u32, psn: Psn) -> Self {
        Self { cells, psn, has_stopped: false }
    }

    #[inline]
    pub(super) fn encode(self) -> u64 {
        let stopped = if self.has_stopped { Self::STOPPED } else { 0 };
        u64::from(self.cells) | u64::from(self.psn.get()) << 32 | stopped
    }

    #[inline]
    pub(super) fn decode(word: u64) -> Self {
        let (cells, psn) = (word as u32, Psn::new((word >> 32) as u32));
        Self { cells, psn, has_stopped: word & Self::STOPPED != 0 }
    }
}
