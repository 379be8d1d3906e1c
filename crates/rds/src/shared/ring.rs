//! A queue of records from one process to another. Each end takes one thread at a time.

use std::cell::UnsafeCell;
use std::ptr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// A record is its length and then its bytes, padded to this.
const ALIGN: usize = 64;
const PREFIX: usize = size_of::<u64>();
/// An empty ring begins again at its start once it has come this far, so few of its pages are used.
const WARM: usize = 32 << 10;

#[repr(C, align(64))]
struct Front {
    /// Counts the bytes ever written.
    written: AtomicU64,
    /// The count that stands for the first byte. It changes only while the ring is empty.
    origin: AtomicU64,
}

/// Its size is a power of two.
#[repr(C)]
pub struct Ring<B: ?Sized = [u8]> {
    front: Front,
    read: AtomicU64,
    _line: [AtomicU64; 7],
    bytes: UnsafeCell<B>,
}

fn footprint(len: usize) -> usize {
    (PREFIX + len).next_multiple_of(ALIGN)
}

impl Ring {
    fn size(&self) -> usize {
        self.bytes.get().len()
    }

    /// How many records it can hold at once.
    pub fn most_records(&self) -> usize {
        self.size() / ALIGN
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.front.written.load(SeqCst) == self.read.load(SeqCst)
    }

    pub fn has_room(&self, len: usize) -> bool {
        let used = self.front.written.load(SeqCst).wrapping_sub(self.read.load(SeqCst));
        used.saturating_add(footprint(len) as u64) <= self.size() as u64
    }

    fn position(&self, count: u64) -> usize {
        count.wrapping_sub(self.front.origin.load(Relaxed)) as usize & (self.size() - 1)
    }

    /// The one or two runs that hold `len` bytes from `count` on, each after how many of them.
    fn runs(&self, count: u64, len: usize) -> [(*mut u8, usize, usize); 2] {
        assert!(len <= self.size());
        let (start, position) = (self.bytes.get().cast::<u8>(), self.position(count));
        let first = len.min(self.size() - position);
        [(start.wrapping_add(position), 0, first), (start, first, len - first)]
    }

    /// Begins a record of `len` bytes, if there is room.
    pub fn reserve(&self, len: usize) -> Option<Writer<'_>> {
        let start = self.front.written.load(Relaxed);
        if !self.has_room(len) {
            return None;
        }
        if self.position(start) >= WARM && self.is_empty() {
            self.front.origin.store(start, Relaxed);
        }
        let end = start.wrapping_add(footprint(len) as u64);
        let mut writer = Writer(Cursor { ring: self, at: start, left: PREFIX + len, end });
        writer.put(&(len as u64));
        Some(writer)
    }

    /// The oldest record. A damaged ring has one that is empty and ends with its last.
    pub fn front(&self) -> Option<Reader<'_>> {
        let (at, written) = (self.read.load(Relaxed), self.front.written.load(Acquire));
        let used = written.wrapping_sub(at).min(self.size() as u64);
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

    pub fn clear(&self) {
        self.read.store(self.front.written.load(Acquire), SeqCst);
    }
}

struct Cursor<'a> {
    ring: &'a Ring,
    at: u64,
    left: usize,
    end: u64,
}

impl Cursor<'_> {
    fn advance(&mut self, len: usize) -> [(*mut u8, usize, usize); 2] {
        self.left = self.left.checked_sub(len).expect("the bytes lie in the record");
        let runs = self.ring.runs(self.at, len);
        self.at = self.at.wrapping_add(len as u64);
        runs
    }
}

/// A record that the other end cannot see until it is committed.
pub struct Writer<'a>(Cursor<'a>);

impl Writer<'_> {
    pub fn put<T: IntoBytes + Immutable + ?Sized>(&mut self, value: &T) {
        // SAFETY: a reference can be read.
        unsafe { self.put_raw(value.as_bytes().as_ptr(), size_of_val(value)) }
    }

    /// # Safety
    ///
    /// The `len` bytes at `from` must be readable.
    pub unsafe fn put_raw(&mut self, from: *const u8, len: usize) {
        for (run, done, len) in self.0.advance(len) {
            // SAFETY: the run lies in the ring, in the part that the reader does not use.
            unsafe { ptr::copy_nonoverlapping(from.add(done), run, len) };
        }
    }

    pub fn commit(self) {
        self.0.ring.front.written.store(self.0.end, SeqCst);
    }
}

/// A record that stays in the ring unless it is removed.
pub struct Reader<'a>(Cursor<'a>);

impl Reader<'_> {
    pub fn left(&self) -> usize {
        self.0.left
    }

    /// # Safety
    ///
    /// The `len` bytes at `into` must be writable.
    unsafe fn copy(&mut self, into: *mut u8, len: usize) {
        for (run, done, len) in self.0.advance(len) {
            // SAFETY: the run lies in the ring, in the part that the writer does not use.
            unsafe { ptr::copy_nonoverlapping(run, into.add(done), len) };
        }
    }

    /// Copies as many of the next bytes as there are.
    pub fn fill(&mut self, into: &mut [u8]) -> usize {
        let len = into.len().min(self.left());
        // SAFETY: the slice is at least so long.
        unsafe { self.copy(into.as_mut_ptr(), len) };
        len
    }

    pub fn take<T: FromBytes + IntoBytes>(&mut self) -> Option<T> {
        let mut value = T::new_zeroed();
        (self.fill(value.as_mut_bytes()) == size_of::<T>()).then_some(value)
    }

    pub fn take_bytes(&mut self, len: usize) -> Option<Vec<u8>> {
        let mut bytes = (len <= self.left()).then(|| Vec::with_capacity(len))?;
        // SAFETY: the copy initialises that much of the capacity.
        unsafe {
            self.copy(bytes.as_mut_ptr(), len);
            bytes.set_len(len);
        }
        Some(bytes)
    }

    pub fn remove(self) {
        self.0.ring.read.store(self.0.end, SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::super::{Layout, Shared};
    use super::*;

    type Small = Ring<[u8; 4 * WARM]>;

    // SAFETY: atomics and bytes in a cell.
    unsafe impl Layout for Small {}

    #[test]
    fn it_agrees_with_a_plain_queue() {
        let (memory, _) = Shared::<Small>::create().unwrap();
        let (ring, mut model): (&Ring, _) = (&*memory, VecDeque::new());
        let mut random = fastrand::Rng::with_seed(2);
        for turn in 0..20_000 {
            let record = vec![turn as u8; random.usize(..WARM) >> random.usize(..12)];
            if random.bool()
                && let Some(mut writer) = ring.reserve(record.len())
            {
                writer.put(&record[..]);
                writer.commit();
                model.push_back(record);
            } else if let Some(mut reader) = ring.front() {
                assert_eq!(reader.take_bytes(reader.left()), model.pop_front());
                reader.remove();
            }
            assert_eq!(ring.is_empty(), model.is_empty());
        }
    }
}
