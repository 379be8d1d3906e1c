//! A queue of records from one process to another. Each end takes one thread at a time.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};

use softverbs_volatile::{VolatileSlice, VolatileSliceMut};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::mapping::SharedBytes;

/// A record is its length and then its bytes, padded to this.
const ALIGN: usize = 64;
const PREFIX: usize = size_of::<u64>();
/// An empty ring begins again at its start once it has come this far, so few of its pages are used.
const REWIND_AT: usize = 32 << 10;

/// How far the two ends of a ring have come. They lie apart from its bytes, so that a process which
/// only watches the ring need not map those.
#[derive(Default)]
#[repr(C, align(64))]
pub struct Positions {
    /// Counts the bytes ever written.
    pub written: AtomicU64,
    /// The count that stands for the first byte. It changes only while the ring is empty.
    origin: AtomicU64,
    _line: [AtomicU64; 6],
    pub read: AtomicU64,
}

fn footprint(len: usize) -> usize {
    (PREFIX + len).next_multiple_of(ALIGN)
}

impl Positions {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.written.load(SeqCst) == self.read.load(SeqCst)
    }

    /// Whether a ring of `size` bytes takes a record of `len`.
    pub fn has_room(&self, size: usize, len: usize) -> bool {
        let used = self.written.load(SeqCst).wrapping_sub(self.read.load(SeqCst));
        used.saturating_add(footprint(len) as u64) <= size as u64
    }
}

#[derive(Clone, Copy)]
pub struct Ring<'a> {
    pub positions: &'a Positions,
    /// Its length is a power of two.
    pub bytes: &'a SharedBytes,
}

impl<'a> Ring<'a> {
    /// How many records it can hold at once.
    pub fn most_records(self) -> usize {
        self.bytes.len() / ALIGN
    }

    fn offset(self, count: u64) -> usize {
        count.wrapping_sub(self.positions.origin.load(Relaxed)) as usize & (self.bytes.len() - 1)
    }

    /// Begins a record of `len` bytes, if there is room.
    pub fn reserve(self, len: usize) -> Option<Writer<'a>> {
        let start = self.positions.written.load(Relaxed);
        if !self.positions.has_room(self.bytes.len(), len) {
            return None;
        }
        if self.offset(start) >= REWIND_AT && self.positions.is_empty() {
            self.positions.origin.store(start, Relaxed);
        }
        let end = start.wrapping_add(footprint(len) as u64);
        let mut writer = Writer(Cursor { ring: self, at: start, left: PREFIX + len, end });
        writer.put(&(len as u64));
        Some(writer)
    }

    /// The oldest record. A damaged ring has one that is empty and ends with its last.
    pub fn front(self) -> Option<Reader<'a>> {
        self.record_at(self.positions.read.load(Relaxed))
    }

    /// All its records, oldest first.
    pub fn records(self) -> impl Iterator<Item = Reader<'a>> {
        std::iter::successors(self.front(), move |record| self.record_at(record.end()))
            .take(self.most_records())
    }

    fn record_at(self, at: u64) -> Option<Reader<'a>> {
        let written = self.positions.written.load(Acquire);
        let used = written.wrapping_sub(at).min(self.bytes.len() as u64);
        let mut reader = Reader(Cursor { ring: self, at, left: used as usize, end: written });
        match reader.take::<u64>()? {
            len if len <= reader.left() as u64 => {
                reader.0.left = len as usize;
                reader.0.end = at.wrapping_add(footprint(len as usize) as u64);
            }
            _ => reader.0.left = 0,
        }
        Some(reader)
    }
}

struct Cursor<'a> {
    ring: Ring<'a>,
    at: u64,
    left: usize,
    end: u64,
}

impl Cursor<'_> {
    /// Returns where the next `len` bytes begin, and how many of them come before the ring wraps.
    #[inline]
    fn advance(&mut self, len: usize) -> (usize, usize) {
        self.left = self.left.checked_sub(len).expect("the bytes lie in the record");
        let offset = self.ring.offset(self.at);
        self.at = self.at.wrapping_add(len as u64);
        (offset, len.min(self.ring.bytes.len() - offset))
    }
}

/// A record that the other end cannot see until it is committed.
pub struct Writer<'a>(Cursor<'a>);

impl Writer<'_> {
    pub fn put<T: IntoBytes + Immutable + ?Sized>(&mut self, value: &T) {
        self.put_bytes(value.as_bytes().into());
    }

    #[inline]
    pub fn put_bytes(&mut self, data: VolatileSlice<'_>) {
        let (offset, first) = self.0.advance(data.len());
        self.0.ring.bytes.write(offset, data.slice(0..first));
        if first < data.len() {
            self.0.ring.bytes.write(0, data.slice(first..data.len()));
        }
    }

    /// Has `fill` write the next `len` bytes, which it is given in runs with their offsets.
    pub fn put_with(
        &mut self,
        len: usize,
        fill: impl Fn(usize, VolatileSliceMut<'_>) -> bool,
    ) -> bool {
        let (offset, first) = self.0.advance(len);
        [(0, offset..offset + first), (first, 0..len - first)].into_iter().all(|(at, run)| {
            let (len, start) = (run.len(), self.0.ring.bytes.pointer(run));
            // SAFETY: the run is mapped, and is the writer's alone until it is committed.
            len == 0 || fill(at, unsafe { VolatileSliceMut::from_raw_parts(start, len) })
        })
    }

    /// What [`Positions::written`] is once it has been committed.
    pub fn end(&self) -> u64 {
        self.0.end
    }

    pub fn commit(self) {
        self.0.ring.positions.written.store(self.0.end, SeqCst);
    }
}

/// A record that stays in the ring unless it is removed.
pub struct Reader<'a>(Cursor<'a>);

impl<'a> Reader<'a> {
    pub fn left(&self) -> usize {
        self.0.left
    }

    /// As many of the next `len` bytes as there are, in two runs.
    #[inline]
    pub fn runs(&mut self, len: usize) -> [VolatileSlice<'a>; 2] {
        let len = len.min(self.left());
        let (offset, first) = self.0.advance(len);
        let mapping = self.0.ring.bytes;
        [mapping.bytes(offset..offset + first), mapping.bytes(0..len - first)]
    }

    /// Copies as many of the next bytes as there are.
    pub fn fill(&mut self, into: &mut [u8]) -> usize {
        let [first, second] = self.runs(into.len());
        first.copy_to(&mut into[..first.len()]);
        if !second.is_empty() {
            second.copy_to(&mut into[first.len()..][..second.len()]);
        }
        first.len() + second.len()
    }

    pub fn take<T: FromBytes + IntoBytes>(&mut self) -> Option<T> {
        let mut value = T::new_zeroed();
        (self.fill(value.as_mut_bytes()) == size_of::<T>()).then_some(value)
    }

    /// What [`Positions::read`] is once it has been removed.
    pub fn end(&self) -> u64 {
        self.0.end
    }

    pub fn remove(self) {
        self.0.ring.positions.read.store(self.0.end, SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::super::create_file;
    use super::*;

    #[test]
    fn it_agrees_with_a_plain_queue() {
        let bytes =
            SharedBytes::open(create_file(4 * REWIND_AT).unwrap(), 0..4 * REWIND_AT).unwrap();
        let (positions, mut model) = (Positions::default(), VecDeque::new());
        let ring = Ring { positions: &positions, bytes: &bytes };
        let mut random = fastrand::Rng::with_seed(2);
        for turn in 0..20_000 {
            let record = vec![turn as u8; random.usize(..REWIND_AT) >> random.usize(..12)];
            if random.bool()
                && let Some(mut writer) = ring.reserve(record.len())
            {
                writer.put(&record[..]);
                writer.commit();
                model.push_back(record);
            } else if let Some(mut reader) = ring.front() {
                let mut bytes = vec![0; reader.left()];
                reader.fill(&mut bytes);
                assert_eq!(Some(bytes), model.pop_front());
                reader.remove();
            }
            assert_eq!(positions.is_empty(), model.is_empty());
            assert!(ring.records().map(|it| it.left()).eq(model.iter().map(Vec::len)));
        }
    }
}
