//! The requester's end of a ring. The progress that it reads is untrusted.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use softverbs_volatile::{VolatileSlice, VolatileSliceMut};
use softverbs_wire::Psn;
use zerocopy::IntoBytes;

use crate::data_area::{DataArea, prefetch_to_write};
use crate::descriptor::Descriptor;
use crate::end::{End, must_ring};
use crate::layout::{CELL_WORDS, CELLS, Progress, RingRef};
use crate::pool::Lease;
use crate::signal::{Peer, Side, Signal};

/// How many cells ahead the writer of a stream fetches.
const AHEAD: u32 = 4;

/// The payload of a cell that has been written, where a response will be.
#[derive(Clone, Copy, Debug)]
pub struct Awaited {
    cell: u32,
    word: Option<usize>,
    len: u32,
}

pub struct Writer {
    ring: RingRef,
    end: Arc<End>,
    peer: Peer,
    written: u32,
    notified: u32,
    progress: Progress,
    position: u64,
    lease: Option<Lease>,
    /// The position before each cell that may be unread.
    starts: [u64; CELLS as usize],
}

impl Writer {
    /// A writer of the requests from `psn` on.
    pub fn new(lease: Lease, peer: Peer, psn: Psn) -> Self {
        Self::of(Arc::clone(&lease.end), Some(lease), peer, psn)
    }

    pub(crate) fn of(end: Arc<End>, lease: Option<Lease>, peer: Peer, psn: Psn) -> Self {
        let progress = Progress::running(0, psn);
        end.seen.store(progress.encode(), Relaxed);
        Self {
            ring: end.ring.clone(),
            end,
            peer,
            written: 0,
            notified: 0,
            progress,
            position: 0,
            lease,
            starts: [0; _],
        }
    }

    pub fn end(&self) -> &Arc<End> {
        &self.end
    }

    #[inline]
    pub fn written(&self) -> u32 {
        self.written
    }

    /// Writes a cell with `len` bytes of payload, which `fill` supplies. `None` means no room.
    #[inline(always)]
    pub fn write<E>(
        &mut self,
        descriptor: &Descriptor,
        len: u32,
        fill: impl FnOnce(VolatileSliceMut<'_>) -> Result<(), E>,
    ) -> Result<Option<Awaited>, E> {
        let (ring, number, start) = (&*self.ring, self.written, self.position);
        let unread = number.wrapping_sub(self.progress.cells);
        if unread == CELLS {
            return Ok(None);
        }
        // The reader polls the cell's line, so it is touched only when all is ready to go in.
        let (mut staged, word) = ([0_u64; CELL_WORDS - 2], descriptor.payload_word(len));
        let (mut end, len_in_bytes) = (start, len as usize);
        fill(if word.is_some() {
            (&mut staged.as_mut_bytes()[..len_in_bytes]).into()
        } else {
            let payload;
            (payload, end) = ring.data.place(len_in_bytes, start);
            if unread > 0 && end - self.start_of(self.progress.cells) > DataArea::LEN as u64 {
                return Ok(None);
            }
            // SAFETY: the range lies in the data area, and the reader has released it. A hostile
            // reader could write to it too, which would garble only bytes that are sent to it.
            unsafe { VolatileSliceMut::from_raw_parts(payload, len_in_bytes) }
        })?;
        let (cell, words) = (&ring.cell(number).0, descriptor.encode(number));
        let [a, b, c, d, e, f] = staged;
        let rest =
            if word == Some(2) { [a, b, c, d, e, f] } else { [words[2], words[3], a, b, c, d] };
        cell[1].store(words[1], Relaxed);
        (0..rest.len()).for_each(|at| cell[2 + at].store(rest[at], Relaxed));
        cell[0].store(words[0], Release);
        if descriptor.is_of_stream() {
            prefetch_to_write(ring.cell(number.wrapping_add(AHEAD)));
        }
        self.position = end;
        self.starts[(number % CELLS) as usize] = start;
        self.written = number.wrapping_add(1);
        Ok(Some(Awaited { cell: number, word, len }))
    }

    #[inline]
    fn start_of(&self, cell: u32) -> u64 {
        self.starts[(cell % CELLS) as usize]
    }

    /// To be called after writing.
    #[inline(always)]
    pub fn notify(&mut self) {
        if std::mem::replace(&mut self.notified, self.written) != self.written
            && must_ring(&self.ring, Side::Reader)
        {
            self.peer.signal(Signal::Doorbell(Side::Reader));
        }
    }

    /// Says whether polls should look at the reader's progress.
    #[inline]
    pub fn set_awaited(&self, is_awaited: bool) {
        self.end.is_awaited.store(is_awaited, Relaxed);
    }

    /// Says whether polls should call the QP without looking at the reader's progress.
    #[inline]
    pub fn set_eager(&self, is_eager: bool) {
        self.end.is_eager.store(is_eager, Relaxed);
    }

    /// The progress that was last read.
    #[inline]
    pub fn progress(&self) -> Progress {
        self.progress
    }

    /// Reads the progress. The responses that it covers must be taken before the next cell is written.
    #[inline]
    pub fn refresh(&mut self) {
        let word = self.ring.placed.load(Acquire);
        self.end.seen.store(word, Relaxed);
        self.advance(Progress::decode(word));
    }

    /// Like [`Self::refresh`]. A reader that has died has stopped, with all that it had recorded.
    pub fn refresh_or_end(&mut self, asks_kernel: bool) {
        let has_ended = self.peer.process.has_ended(asks_kernel);
        self.refresh();
        if has_ended {
            // If this lies behind, it is ignored like any progress that makes no sense.
            self.advance(Progress::decode(self.ring.recorded.load(Acquire)));
            self.progress.has_stopped = true;
        }
    }

    /// A reader that claims to have got further than we have written counts as stopped.
    #[inline]
    fn advance(&mut self, news: Progress) {
        let Progress { cells, has_stopped, .. } = self.progress;
        if has_stopped {
            return;
        }
        if news.cells.wrapping_sub(cells) <= self.written.wrapping_sub(cells) {
            self.progress = news;
        } else {
            self.progress.has_stopped = true;
        }
    }

    /// A response, if the progress that was last read covers it.
    #[inline]
    pub fn response(&self, &Awaited { cell, word, len }: &Awaited) -> Option<VolatileSlice<'_>> {
        if self.progress.cells.wrapping_sub(cell).cast_signed() <= 0 {
            return None;
        }
        let start = self.ring.payload(cell, (word, len), self.start_of(cell)).0;
        // SAFETY: the range lies in the ring.
        Some(unsafe { VolatileSlice::from_raw_parts(start, len as usize) })
    }

    /// Has the reader stop when it has read what is there.
    pub fn close(&self) {
        self.peer.signal(Signal::Close(self.end.index));
    }

    /// Gives the ring back. It is used again once its reader has stopped.
    pub fn release(self) {
        self.end.is_closed.store(true, Relaxed);
        self.lease.into_iter().for_each(Lease::give_back);
    }
}
