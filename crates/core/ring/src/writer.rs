//! The requester's end of a ring. The progress that it reads is untrusted.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use softverbs_os::barrier;
use softverbs_volatile::{VolatileSlice, VolatileSliceMut, prefetch_to_write};
use softverbs_wire::Psn;

use crate::data_area::Lap;
use crate::descriptor::Descriptor;
use crate::end::{Doorbell, End};
use crate::layout::{CELLS, Progress, RingRef, Watch};
use crate::pool::Lease;
use crate::share::{Share, SharedCopy, Ticket};
use crate::signal::{Peer, Side, Signal};

/// How many cells ahead the writer of a stream fetches.
const AHEAD: u32 = 8;

/// The payload of a cell that has been written, where a response will be.
#[derive(Clone, Copy, Debug)]
pub struct Awaited {
    cell: u32,
    word: Option<usize>,
    len: u32,
    is_short: bool,
}

pub struct Writer {
    ring: RingRef,
    end: Arc<End>,
    peer: Peer,
    pub(crate) doorbell: Doorbell,
    has_lost_reader: bool,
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
            doorbell: Doorbell::new(),
            has_lost_reader: false,
            written: 0,
            notified: 0,
            progress,
            position: 0,
            lease,
            starts: [0; _],
        }
    }

    /// A writer that waits until the reader has [accepted](crate::Reader::accept), and then looks at its
    /// progress only when the ring is full. Its first cell rings the doorbell, so that the reader takes
    /// no cell before the packets that were sent meanwhile.
    pub fn awaiting_acceptance(lease: Lease, peer: Peer) -> Self {
        let writer = Self::new(lease, peer, Psn::default());
        writer.ring.watch(Side::Reader).store(Watch::No as u32, Relaxed);
        writer.ring.watch(Side::Writer).store(Watch::Yes as u32, Relaxed);
        writer.set_awaited(false);
        if barrier::is_registered() {
            writer.end.promise_barrier();
        }
        writer
    }

    pub fn is_accepted(&self) -> bool {
        self.progress.psn != Psn::default()
    }

    pub fn end(&self) -> &Arc<End> {
        &self.end
    }

    pub fn lap(&self) -> Lap {
        self.ring.lap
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
        let (ring, number, start) = (&self.ring, self.written, self.position);
        let (cell, word) = (&ring.cell(number).0, descriptor.payload_word(len));
        let (payload, end) = ring.payload(number, (word, len), start);
        if !self.has_room(word.is_none().then_some(end)) {
            return Ok(None);
        }
        // SAFETY: the range lies in the ring, and the reader has released it. A hostile peer could
        // write there too, which would garble only bytes that are sent to it.
        fill(unsafe { VolatileSliceMut::from_raw_parts(payload, len as usize) })?;
        let [stamp, lengths, addr, rkey] = descriptor.encode(number);
        if !descriptor.is_send() {
            cell[2].store(addr, Relaxed);
            cell[3].store(rkey, Relaxed);
        }
        cell[1].store(lengths, Relaxed);
        cell[0].store(stamp, Release);
        if descriptor.is_of_stream() {
            prefetch_to_write(ring.cell(number.wrapping_add(AHEAD)));
        }
        if word.is_none() {
            self.position = end;
        }
        self.starts[(number % CELLS) as usize] = start;
        self.written = number.wrapping_add(1);
        Ok(Some(Awaited { cell: number, word, len, is_short: descriptor.has_short_response() }))
    }

    /// Whether there is room for a cell, and for the data area's position to reach `end`.
    #[inline(always)]
    fn has_room(&self, end: Option<u64>) -> bool {
        let unread = self.written.wrapping_sub(self.progress.cells);
        let fits =
            |end| unread == 0 || end - self.start_of(self.progress.cells) <= self.ring.lap as u64;
        unread != CELLS && end.is_none_or(fits)
    }

    /// Whether a payload of `len` bytes can be written, or the reader has stopped. If not, the
    /// reader's next progress rings the doorbell.
    pub fn has_room_or_awaits(&mut self, len: u32) -> bool {
        let end = Some(self.ring.data.place(len as usize, self.position, self.ring.lap).1);
        while !self.has_room(end) && !self.progress.has_stopped {
            self.refresh_or_end(false);
            if !self.has_room(end) && !self.progress.has_stopped && self.end.ask_for_doorbell() {
                self.set_awaited(true);
                return false;
            }
        }
        self.set_awaited(false);
        true
    }

    #[inline]
    fn start_of(&self, cell: u32) -> u64 {
        self.starts[(cell % CELLS) as usize]
    }

    /// To be called after writing.
    #[inline]
    pub fn notify(&mut self) {
        if self.notified != self.written {
            self.ring_if_needed();
        }
    }

    /// Like [`Self::notify`], for a caller that is sure to have written.
    #[inline(always)]
    pub fn ring_if_needed(&mut self) {
        self.notified = self.written;
        if self.doorbell.must_ring(&self.ring, Side::Reader) {
            self.peer.signal(Signal::Doorbell(Side::Reader));
        }
    }

    /// Says whether polls should look at the reader's progress.
    #[inline]
    pub fn set_awaited(&self, is_awaited: bool) {
        self.end.is_awaited.store(is_awaited, Relaxed);
    }

    /// The progress that was last read.
    #[inline]
    pub fn progress(&self) -> Progress {
        self.progress
    }

    /// Reads the progress. The responses that it covers must be taken before the next cell is written.
    #[inline]
    pub fn refresh(&mut self) {
        let word = self.ring.placed.progress.load(Acquire);
        self.end.seen.store(word, Relaxed);
        self.advance(Progress::decode(word));
    }

    /// Like [`Self::refresh`]. A reader that has died has stopped, with all that it had recorded.
    pub fn refresh_or_end(&mut self, asks_kernel: bool) {
        let has_ended = self.peer.process.has_ended(asks_kernel);
        self.refresh();
        if has_ended {
            self.has_lost_reader = true;
            // If this lies behind, it is ignored like any progress that makes no sense.
            self.advance(Progress::decode(self.ring.recorded.progress.load(Acquire)));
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
    pub fn response(
        &self,
        &Awaited { cell, word, len, is_short }: &Awaited,
    ) -> Option<VolatileSlice<'_>> {
        if self.progress.cells.wrapping_sub(cell).cast_signed() <= 0 {
            return None;
        }
        let start = if is_short {
            let report = if self.has_lost_reader { &self.ring.recorded } else { &self.ring.placed };
            report.response.as_ptr().cast()
        } else {
            self.ring.payload(cell, (word, len), self.start_of(cell)).0.cast_const()
        };
        // SAFETY: the range lies in the ring.
        Some(unsafe { VolatileSlice::from_raw_parts(start, len as usize) })
    }

    /// The share of its copying that the reader had on offer with the progress that was last read.
    pub fn offered_share(&self) -> Option<(Share, Ticket)> {
        self.shared_copy().peek(self.progress.cells)
    }

    pub fn shared_copy(&self) -> &SharedCopy {
        &self.ring.placed.share
    }

    /// Whether the reader has stopped at a reference that it could not follow.
    pub fn has_refused_references(&self) -> bool {
        self.ring.ended_references(Side::Reader).load(Relaxed) != 0
    }

    /// Has the reader stop when it has read what is there.
    pub fn close(&self) {
        self.peer.signal(Signal::Close(self.end.index));
    }

    /// Gives the ring back. It is used again once its reader has stopped.
    pub fn release(self) {
        self.ring.ended_references(Side::Writer).store(1, Release);
        self.end.is_closed.store(true, Relaxed);
        self.lease.into_iter().for_each(Lease::give_back);
    }
}
