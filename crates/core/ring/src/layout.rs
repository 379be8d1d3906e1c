//! What the two processes share.

use std::io;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use softverbs_os::mapping::{self, View};
use softverbs_os::{Fd, Padded};
use softverbs_wire::Psn;

use crate::atomic::{AtomicU32, AtomicU64};
use crate::data_area::{DataArea, Lap};
use crate::share::SharedCopy;
use crate::signal::Side;

pub(crate) const CELLS: u32 = 256;
pub(crate) const CELL_WORDS: usize = 8;
pub(crate) const SHORT_RESPONSE_WORDS: usize = 4;

/// One cache line. The first word is written last, and its low half is the cell's number plus one.
#[repr(C, align(64))]
pub(crate) struct Cell(pub [AtomicU64; CELL_WORDS]);

/// What the reader tells the writer, in one cache line.
#[repr(C)]
pub(crate) struct Report {
    pub progress: AtomicU64,
    /// The last [short response](crate::Descriptor::with_short_response).
    pub response: [AtomicU64; SHORT_RESPONSE_WORDS],
    pub share: SharedCopy,
}

/// Whether an end looks for news without a doorbell.
#[repr(u32)]
pub(crate) enum Watch {
    No,
    Yes,
    /// And it will use a heavy barrier when it stops.
    UntilBarrier,
}

#[repr(C)]
pub(crate) struct QpRing {
    /// The reader's report after each batch.
    pub placed: Padded<Report>,
    /// The same, stored earlier: before the program can see a request's effect.
    /// It counts only if the reader dies.
    pub recorded: Padded<Report>,
    /// Each side's [`Watch`].
    watches: [Padded<AtomicU32>; 2],
    /// For each side, whether it has given up references. The writer's no longer hold, and the reader
    /// has failed to follow one.
    ended_references: Padded<[AtomicU32; 2]>,
    cells: [Cell; CELLS as usize],
    pub data: DataArea<{ Lap::Long.bytes() }>,
}

impl QpRing {
    #[inline(always)]
    pub fn watch(&self, side: Side) -> &AtomicU32 {
        &self.watches[side as usize]
    }

    pub fn ended_references(&self, side: Side) -> &AtomicU32 {
        &self.ended_references[side as usize]
    }

    #[inline]
    pub fn cell(&self, number: u32) -> &Cell {
        &self.cells[(number % CELLS) as usize]
    }

    /// For the writer, before it offers the ring. The offer serves as the reader's first doorbell.
    pub fn reset(&self, start: Progress) {
        self.cells.iter().for_each(|cell| cell.0[0].store(0, Relaxed));
        self.placed.progress.store(start.encode(), Relaxed);
        self.recorded.progress.store(start.encode(), Relaxed);
        self.placed.share.cancel();
        self.ended_references.iter().for_each(|word| word.store(0, Relaxed));
        self.watch(Side::Reader).store(Watch::Yes as u32, Relaxed);
        self.watch(Side::Writer).store(Watch::No as u32, Relaxed);
    }
}

/// The rings from one process to another. Only those in use have pages.
pub struct Rings(Arc<View>);

impl Rings {
    const LEN: usize = 256 * size_of::<QpRing>();

    /// Makes rings, and the file to share them by.
    pub fn create() -> io::Result<(Self, Fd)> {
        let file = mapping::unshrinkable_file("softverbs-qp-rings")?;
        mapping::grow(&file, Self::LEN)?;
        Ok((Self::of_peer(&file)?, file))
    }

    /// Fails under `ulimit -v`, since the rings would take address space that the program may need.
    pub fn of_peer(file: &Fd) -> io::Result<Self> {
        if mapping::is_address_space_limited() {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        View::closed(file, Self::LEN).map(|view| Self(Arc::new(view)))
    }

    pub(crate) fn open(&self, index: u8, lap: Lap) -> io::Result<RingRef> {
        let start = usize::from(index) * size_of::<QpRing>();
        let ring = self.0.open(start..start + size_of::<QpRing>())?.cast();
        Ok(RingRef { ring, lap, _view: Arc::clone(&self.0) })
    }
}

/// One of the [`Rings`], which it keeps mapped.
#[derive(Clone)]
pub(crate) struct RingRef {
    ring: NonNull<QpRing>,
    pub lap: Lap,
    _view: Arc<View>,
}

impl RingRef {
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
            None => self.data.place(len as usize, position, self.lap),
        }
    }
}

// SAFETY: it stands for a shared reference to memory that any thread or process may use.
unsafe impl Send for RingRef {}
// SAFETY: as above.
unsafe impl Sync for RingRef {}

impl std::ops::Deref for RingRef {
    type Target = QpRing;

    #[inline(always)]
    fn deref(&self) -> &QpRing {
        // SAFETY: the ring lies in an open part of the view that we hold. It has only atomics and
        // cells of bytes, so any content is valid.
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
    /// It has offered a [share](crate::Share) of the next cell's copying.
    pub has_offered: bool,
}

impl Progress {
    pub(crate) const STOPPED: u64 = 1 << 63;
    const OFFERED: u64 = 1 << 62;

    #[inline]
    pub(crate) const fn running(cells: u32, psn: Psn) -> Self {
        Self { cells, psn, has_stopped: false, has_offered: false }
    }

    #[inline]
    pub(crate) fn encode(self) -> u64 {
        let stopped = if self.has_stopped { Self::STOPPED } else { 0 };
        let offered = if self.has_offered { Self::OFFERED } else { 0 };
        u64::from(self.cells) | u64::from(self.psn.get()) << 32 | stopped | offered
    }

    #[inline]
    pub(crate) fn decode(word: u64) -> Self {
        let (cells, psn) = (word as u32, Psn::new((word >> 32) as u32));
        Self {
            cells,
            psn,
            has_stopped: word & Self::STOPPED != 0,
            has_offered: word & Self::OFFERED != 0,
        }
    }
}
