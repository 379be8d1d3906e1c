//! The responder's end of a ring. Everything in it is untrusted, and is copied before it is checked.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use softverbs_os as os;
use softverbs_proto::time::Time;
use softverbs_proto::verbs::Remote;
use softverbs_volatile::{VolatileSlice, VolatileSliceMut, prefetch};
use softverbs_wire::Psn;

use crate::atomic::fence;
use crate::data_area::MAX_PAYLOAD;
use crate::descriptor::Descriptor;
use crate::end::{Doorbell, End};
use crate::layout::{CELLS, Progress, QpRing, RingRef, Rings, Watch};
use crate::read_ahead::ReadAhead;
use crate::share::{Share, SharedCopy};
use crate::signal::{Offer, Peer, RingIndex, Side, Signal};

/// How long after it was found close to the writer of a stream a reader looks again.
const REST: Duration = Duration::from_nanos(600);
/// How many cells ahead it looks, in turn.
const DISTANCES: [u32; 5] = [16, 8, 4, 2, 1];

/// What a cell holds of a message.
#[derive(Clone, Copy)]
pub struct Fragment {
    /// Our copy of the one in the message's first cell.
    pub descriptor: Descriptor,
    pub offset: u32,
    pub len: u32,
    /// The cell says only where the bytes lie.
    pub is_reference: bool,
}

impl Fragment {
    #[inline(always)]
    pub fn is_last(&self) -> bool {
        self.offset + self.len == self.descriptor.len
    }

    #[inline(always)]
    pub(crate) fn payload_len(&self) -> u32 {
        if self.is_reference { Descriptor::REFERENCE_LEN } else { self.len }
    }
}

pub struct Reader {
    ring: RingRef,
    end: Arc<End>,
    peer: Peer,
    doorbell: Doorbell,
    /// A short response has been recorded, and not yet published.
    has_short_response: bool,
    read: u32,
    psn: Psn,
    position: u64,
    /// The cells before this one have been written. If the writer was not far beyond them, the reader
    /// rests until that time.
    written: u32,
    next_look: Option<Time>,
    read_ahead: ReadAhead,
    /// The message of which some fragments have been read, and their length.
    unfinished: Option<(Descriptor, u32)>,
}

impl Reader {
    /// The most cells that can wait.
    pub const CAPACITY: u32 = CELLS;

    pub fn new(rings: &Rings, offer: &Offer, peer: Peer) -> io::Result<Self> {
        let ring = rings.open(offer.ring.0, offer.lap)?;
        let end = End::new(ring.clone(), offer.ring, Side::Reader);
        Ok(Self {
            ring,
            end,
            peer,
            doorbell: Doorbell::new(),
            has_short_response: false,
            read: 0,
            psn: offer.psn,
            position: 0,
            written: 0,
            next_look: None,
            read_ahead: ReadAhead::default(),
            unfinished: None,
        })
    }

    pub fn end(&self) -> &Arc<End> {
        &self.end
    }

    pub fn index(&self) -> RingIndex {
        self.end.index
    }

    /// The PSN of the next request, or of the unfinished one.
    #[inline]
    pub fn psn(&self) -> Psn {
        self.psn
    }

    /// A copy of the next cell's descriptor, if that has been written.
    #[inline(always)]
    pub fn peek(&self) -> Option<Descriptor> {
        let cell = &self.ring.cell(self.read).0;
        let stamp = cell[0].load(Acquire);
        if stamp as u32 != self.read.wrapping_add(1) {
            return None;
        }
        let word = |at: usize| cell[at].load(Relaxed);
        Some(Descriptor::decode([stamp, word(1), word(2), word(3)]))
    }

    /// Asks for the cache line of the cell that lies this `distance` beyond the next.
    #[inline(always)]
    pub fn prefetch(&self, distance: u32) {
        prefetch(self.ring.cell(self.read.wrapping_add(distance)));
    }

    /// For a reader that has carried out a cell of a stream. Returns whether to go on, or else rests.
    ///
    /// A reader that follows the writer closely takes each cache line from it just before it is written,
    /// and then both wait for every cell. So it looks ahead, and takes only the cells before one that is there.
    #[inline(always)]
    pub fn keeps_distance(&mut self) -> bool {
        self.written.wrapping_sub(self.read).cast_signed() > 0 || self.look_ahead()
    }

    #[inline(never)]
    fn look_ahead(&mut self) -> bool {
        if let Some(time) = self.next_look.take().filter(|&time| os::now() < time) {
            self.end.rest.begin(time);
            return false;
        }
        let count = DISTANCES.into_iter().find(|&count| self.has_cells(count)).unwrap_or(0);
        (0..count.saturating_sub(1)).for_each(|distance| self.prefetch(distance));
        self.written = self.read.wrapping_add(count);
        if count == 0 {
            self.end.rest.begin(os::now() + REST);
        } else if count < DISTANCES[0] {
            self.next_look = Some(os::now() + REST);
        }
        count > 0
    }

    /// Whether so many cells wait.
    #[inline(always)]
    fn has_cells(&self, count: u32) -> bool {
        let stamp = self.read.wrapping_add(count);
        self.ring.cell(stamp.wrapping_sub(1)).0[0].load(Relaxed) as u32 == stamp
    }

    /// To be called before carrying out the next cell. The one after it is taken to be as long.
    #[inline(always)]
    pub fn read_ahead(&mut self, descriptor: Descriptor) {
        if descriptor.len >= ReadAhead::SHORTEST {
            self.read_ahead_of(self.fragment(descriptor));
        }
    }

    #[inline(never)]
    fn read_ahead_of(&mut self, fragment: Fragment) {
        let Fragment { descriptor, len, is_reference, .. } = fragment;
        let is_alone = !descriptor.is_of_stream() && fragment.is_last();
        if is_alone || is_reference || descriptor.request().fetches() {
            return;
        }
        let (next, _) = self.ring.data.place(len as usize, self.locate(&fragment).1, self.ring.lap);
        // SAFETY: the range lies in the ring.
        let next = unsafe { VolatileSlice::from_raw_parts(next, len as usize) };
        let is_written = self.has_cells(2);
        self.read_ahead.step((len, self.ring.lap), is_written.then_some(next));
    }

    /// What the next cell holds, if that is a whole message.
    #[inline(always)]
    pub fn whole(&self, descriptor: Descriptor) -> Option<Fragment> {
        let is_whole = self.unfinished.is_none() && descriptor.len <= MAX_PAYLOAD;
        is_whole.then_some(Fragment {
            descriptor,
            offset: 0,
            len: descriptor.len,
            is_reference: false,
        })
    }

    /// What the next cell holds.
    pub fn fragment(&self, descriptor: Descriptor) -> Fragment {
        let (descriptor, offset) = self.unfinished.unwrap_or((descriptor, 0));
        Fragment {
            descriptor,
            offset,
            len: descriptor.fragment_len(offset),
            is_reference: descriptor.refers_at(offset),
        }
    }

    #[inline(always)]
    fn locate(&self, fragment: &Fragment) -> (*mut u8, u64) {
        let (descriptor, len) = (fragment.descriptor, fragment.payload_len());
        self.ring.payload(self.read, (descriptor.payload_word(len), len), self.position)
    }

    #[inline(always)]
    pub fn payload(&self, fragment: &Fragment) -> VolatileSlice<'_> {
        // SAFETY: the range lies in the ring.
        unsafe {
            VolatileSlice::from_raw_parts(self.locate(fragment).0, fragment.payload_len() as usize)
        }
    }

    /// Where the bytes of a reference lie in the writer.
    pub fn reference(&self, fragment: &Fragment) -> Remote {
        let mut bytes = [0; _];
        self.payload(fragment).copy_to(&mut bytes);
        Descriptor::decode_reference(bytes)
    }

    /// Whether the writer still stands by its references. Its program may have their memory back otherwise.
    pub fn has_valid_references(&self) -> bool {
        fence(Acquire);
        self.ring.ended_references(Side::Writer).load(Relaxed) == 0
    }

    /// To be called before stopping at a reference that could not be followed.
    pub fn refuse_references(&self) {
        self.ring.ended_references(Side::Reader).store(1, Relaxed);
    }

    /// Offers a share of the next cell's copying, unless the writer would have to be woken for it.
    pub fn offer(&mut self, share: Share) -> bool {
        let is_watched = self.ring.watch(Side::Writer).load(Relaxed) != Watch::No as u32;
        if is_watched {
            self.shared_copy().offer(self.read, share);
            self.report(Progress { has_offered: true, ..Progress::running(self.read, self.psn) });
        }
        is_watched
    }

    pub fn shared_copy(&self) -> &SharedCopy {
        &self.ring.placed.share
    }

    /// Has `fill` supply the response, which replaces the payload unless it is short.
    #[inline(always)]
    pub fn respond<E>(
        &mut self,
        fragment: &Fragment,
        fill: impl FnOnce(VolatileSliceMut<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let start = if fragment.descriptor.has_short_response() {
            self.has_short_response = true;
            self.ring.recorded.response.as_ptr().cast_mut().cast()
        } else {
            self.locate(fragment).0
        };
        // SAFETY: the range lies in the ring, and only our peer could also write to it.
        fill(unsafe { VolatileSliceMut::from_raw_parts(start, fragment.payload_len() as usize) })
    }

    /// Has the request that ends in this cell, and takes `psns`, complete even if this process ends.
    #[inline]
    pub fn record(&self, psns: u32) {
        let progress = Progress::running(self.read.wrapping_add(1), self.psn + psns);
        self.ring.recorded.progress.store(progress.encode(), Release);
    }

    /// Takes back [`Self::record`].
    pub fn withdraw(&self) {
        self.ring.recorded.progress.store(Progress::running(self.read, self.psn).encode(), Release);
    }

    /// Moves on to the next cell. The message takes `psns`.
    #[inline(always)]
    pub fn advance(&mut self, fragment: &Fragment, psns: u32) {
        self.position = self.locate(fragment).1;
        self.read = self.read.wrapping_add(1);
        if fragment.is_last() {
            (self.psn, self.unfinished) = (self.psn + psns, None);
        } else {
            self.unfinished = Some((fragment.descriptor, fragment.offset + fragment.len));
        }
    }

    /// Tells a writer that waits for it that the ring will be read. This takes a PSN.
    pub fn accept(&mut self) {
        self.psn += 1;
        self.report(Progress::running(self.read, self.psn));
    }

    /// Tells the writer how far we have got.
    #[inline(always)]
    pub fn publish(&mut self) {
        self.end.seen.store(self.read.into(), Relaxed);
        self.report(Progress::running(self.read, self.psn));
        if self.doorbell.must_ring(&self.ring, Side::Writer) {
            self.peer.signal(Signal::Doorbell(Side::Writer));
        }
    }

    #[inline(always)]
    fn report(&mut self, progress: Progress) {
        let QpRing { placed, recorded, .. } = &*self.ring;
        if std::mem::take(&mut self.has_short_response) {
            let words = placed.response.iter().zip(&recorded.response);
            words.for_each(|(to, from)| to.store(from.load(Relaxed), Relaxed));
        }
        placed.progress.store(progress.encode(), Release);
    }

    /// Leaves the ring for good. The requests that were not carried out in full will come as packets.
    pub fn stop(mut self) {
        self.end.is_closed.store(true, Relaxed);
        self.report(Progress { has_stopped: true, ..Progress::running(self.read, self.psn) });
        self.peer.signal(Signal::Doorbell(Side::Writer));
    }
}
