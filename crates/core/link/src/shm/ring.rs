//! A ring of records from one process to another.
//!
//! Each record has a cell. A short one lies wholly in it, often in its first cache line; a longer
//! one has its payload in the data area. The reader works out where from the lengths alone, and
//! checks them, so a hostile writer can spoil only what it sends itself.

use std::cell::UnsafeCell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::compiler_fence;

use softverbs_memory::direct::DirectAccesses;
use softverbs_os::Padded;
use softverbs_os::mapping::Shareable;
use softverbs_port::pending::Table;
use softverbs_ring::data_area::{DataArea, LINE, Lap, MAX_PAYLOAD};
use softverbs_volatile::{VolatileSlice, VolatileSliceMut, prefetch, prefetch_to_write};

use crate::atomic::{AtomicU32, AtomicU64, fence};

const CELLS: usize = 256;
const CELL_BYTES: usize = 120;
/// The bytes of a cell that share a line with its stamp.
const FIRST_LINE: usize = LINE - 8;
/// Cells kept for records that must not wait behind data, such as the ACK before an exit.
const URGENT_CELLS: u32 = 32;
/// The most payload in a record.
pub const MAX_BURST: u32 = MAX_PAYLOAD;
const LAP: Lap = Lap::Short;
/// The longest head of a record.
pub const MAX_HEAD: usize = 88;

/// In a stamp, marks a record of a [`Pace::Stream`].
const STREAM: u64 = 1 << 39;
/// How many cells ahead a streaming writer fetches.
const AHEAD: u32 = 4;

/// How soon a record is needed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pace {
    /// It must not wait behind data.
    Urgent,
    Single,
    /// More are likely to follow at once. A reader that polled the next cell would take its cache
    /// line from the writer each time, so it does better to let some pile up.
    Stream,
}

/// What the reader is doing, as it tells the writer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum ReaderState {
    /// The writer must wake it.
    Asleep,
    /// It will look at the ring without being woken.
    Awake,
    /// It looks at the ring all the time.
    Spinning,
}

#[repr(C, align(128))]
struct Cell {
    /// The record's number plus one, and the lengths of its head and payload. Written last.
    stamp: AtomicU64,
    bytes: UnsafeCell<[u8; CELL_BYTES]>,
}

#[repr(C)]
pub struct Ring {
    /// How many records the reader has finished with.
    consumed: Padded<AtomicU32>,
    reader_state: Padded<AtomicU32>,
    /// The writer wants waking when there is room.
    wants_room: Padded<AtomicU32>,
    /// Not 0 once the reader has mapped the writer's QP rings.
    pub has_qp_rings: AtomicU32,
    /// What the writer is doing in the reader's memory.
    pub accesses: DirectAccesses,
    cells: [Cell; CELLS],
    /// What the writer owes the reader. There is an entry for each ACK that waits for a cell.
    pub(crate) pending: Table<10_240, 0>,
    data: DataArea<{ LAP.bytes() }>,
}

// SAFETY: atomics and cells of bytes only.
unsafe impl Shareable for Ring {}

impl Ring {
    /// The most records that can wait.
    pub const CAPACITY: u32 = CELLS as u32;

    #[inline]
    fn cell(&self, number: u32) -> &Cell {
        &self.cells[number as usize % CELLS]
    }

    /// Writes record `number` as a hostile writer could: with any lengths, and any bytes.
    ///
    /// # Safety
    /// No record of the ring may be in use.
    pub unsafe fn forge(&self, number: u32, lengths: u32, bytes: &[u8]) {
        let (cell, len) = (self.cell(number), bytes.len().min(CELL_BYTES));
        // SAFETY: the copy lies within the cell, which nobody else is using.
        unsafe { cell.bytes.get().cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), len) };
        cell.stamp.store(u64::from(number.wrapping_add(1)) | u64::from(lengths) << 32, Release);
    }

    /// Whether record `number` has been written.
    #[inline]
    pub fn has(&self, number: u32) -> bool {
        self.cell(number).stamp.load(Acquire) as u32 == number.wrapping_add(1)
    }

    #[inline]
    pub fn prefetch(&self, number: u32) {
        prefetch(self.cell(number));
    }

    #[inline]
    pub fn consumed(&self) -> u32 {
        self.consumed.load(Acquire)
    }

    #[inline]
    pub fn reader_is(&self, reader_state: ReaderState) -> bool {
        self.reader_state.load(Relaxed) == reader_state as u32
    }

    /// For the reader. `Asleep` is for [`fall_asleep`].
    pub fn set_reader_state(&self, reader_state: ReaderState) {
        if !self.reader_is(reader_state) {
            self.reader_state.store(reader_state as u32, Relaxed);
        }
    }

    /// For the writer, after writing: whether it must wake the reader.
    #[inline]
    pub fn must_wake_reader(&self) -> bool {
        // Either the reader sees our record, or we see that it sleeps.
        fence(SeqCst);
        let (asleep, awake) = (ReaderState::Asleep as u32, ReaderState::Awake as u32);
        self.reader_is(ReaderState::Asleep)
            && self.reader_state.compare_exchange(asleep, awake, Relaxed, Relaxed).is_ok()
    }

    /// For the writer, which must look for room once more afterwards.
    pub fn ask_for_room(&self) {
        self.wants_room.store(1, Relaxed);
        fence(SeqCst);
    }

    /// For the reader, after releasing: whether it must wake the writer.
    #[inline]
    pub fn must_wake_writer(&self) -> bool {
        fence(SeqCst);
        self.wants_room.load(Relaxed) != 0 && self.wants_room.swap(0, Relaxed) != 0
    }
}

/// For the reader, which must look at each ring once more afterwards.
pub fn fall_asleep<'a>(rings: impl IntoIterator<Item = &'a Ring>) {
    rings.into_iter().for_each(|ring| ring.set_reader_state(ReaderState::Asleep));
    fence(SeqCst);
}

/// Where a record's payload lies, and the position in the data area after it.
#[inline]
fn place(
    ring: &Ring,
    cell: &Cell,
    (head_len, len): (usize, usize),
    position: u64,
) -> (*mut u8, u64) {
    let offset = head_len.next_multiple_of(8);
    if offset + len > CELL_BYTES {
        return ring.data.place(len, position, LAP);
    }
    (cell.bytes.get().cast::<u8>().wrapping_add(offset), position)
}

/// The writer's position, which lies in its private memory.
pub struct Writer {
    next: u32,
    /// What the reader had consumed when we last looked.
    consumed: u32,
    position: u64,
    /// The position before each record that may be unread.
    starts: [u64; CELLS],
}

impl Writer {
    pub fn new() -> Self {
        Self { next: 0, consumed: 0, position: 0, starts: [0; CELLS] }
    }

    /// The number of records written.
    #[inline]
    pub fn written(&self) -> u32 {
        self.next
    }

    /// The bytes of the data area that were ever used or skipped.
    #[inline]
    pub fn position(&self) -> u64 {
        self.position
    }

    /// The data area, if the reader has finished with all of it.
    pub fn vacant_data(&mut self, ring: &Ring) -> Option<*mut [u8]> {
        self.reserve(ring, self.position + LAP as u64, true).then_some(ring.data.bytes())
    }

    /// Whether a full burst could be written.
    pub fn has_room(&mut self, ring: &Ring) -> bool {
        self.reserve(ring, self.position + 2 * u64::from(MAX_BURST), false)
    }

    #[inline]
    fn reserve(&mut self, ring: &Ring, end: u64, urgent: bool) -> bool {
        let cells = CELLS as u32 - if urgent { 0 } else { URGENT_CELLS };
        let fits = |writer: &Self| {
            let unread = writer.next.wrapping_sub(writer.consumed);
            let oldest = if unread == 0 {
                writer.position
            } else {
                writer.starts[writer.consumed as usize % CELLS]
            };
            unread < cells && end - oldest <= LAP as u64
        };
        fits(self) || {
            let consumed = ring.consumed();
            if consumed.wrapping_sub(self.consumed) <= self.next.wrapping_sub(self.consumed) {
                self.consumed = consumed;
            }
            fits(self)
        }
    }

    /// Writes a record. `head` writes its head and gives the length, and `fill` its payload.
    /// `Ok(false)` means no room.
    #[inline(always)]
    pub fn write<E>(
        &mut self,
        ring: &Ring,
        head: impl FnOnce(&mut [u8; MAX_HEAD]) -> usize,
        (len, pace): (u32, Pace),
        fill: impl FnOnce(VolatileSliceMut<'_>) -> Result<(), E>,
    ) -> Result<bool, E> {
        // The reader polls the cell's line, so it is touched only when all is ready to go in.
        let mut staged = [0; CELL_BYTES];
        let head_len = head(staged.first_chunk_mut().expect("a head fits a cell"));
        assert!(head_len <= MAX_HEAD && len <= MAX_BURST);
        let cell = ring.cell(self.next);
        let (payload, end) = place(ring, cell, (head_len, len as usize), self.position);
        if !self.reserve(ring, end, pace == Pace::Urgent) {
            return Ok(false);
        }
        let mut used = head_len;
        if end == self.position {
            used = head_len.next_multiple_of(8) + len as usize;
            fill((&mut staged[used - len as usize..used]).into())?;
        } else {
            // SAFETY: the range lies in the data area, and the reader has released it. A hostile
            // reader could write to it too, which would garble only bytes that are sent to it.
            fill(unsafe { VolatileSliceMut::from_raw_parts(payload, len as usize) })?;
        }
        // SAFETY: the reader has released this cell, and both copies lie within its bytes.
        unsafe {
            let bytes = cell.bytes.get().cast::<u8>();
            if used > FIRST_LINE {
                bytes
                    .add(FIRST_LINE)
                    .copy_from_nonoverlapping(staged.as_ptr().add(FIRST_LINE), LINE);
            }
            bytes.copy_from_nonoverlapping(staged.as_ptr(), FIRST_LINE);
        }
        self.starts[self.next as usize % CELLS] = self.position;
        (self.next, self.position) = (self.next.wrapping_add(1), end);
        let mut stamp = u64::from(self.next) | (head_len as u64) << 32 | u64::from(len) << 40;
        if pace == Pace::Stream {
            stamp |= STREAM;
            (0..AHEAD)
                .for_each(|ahead| prefetch_to_write(ring.cell(self.next.wrapping_add(ahead))));
        }
        cell.stamp.store(stamp, Release);
        Ok(true)
    }
}

/// A record that has not been released.
pub struct Record<'a> {
    head: [u8; MAX_HEAD],
    head_len: usize,
    pub payload: VolatileSlice<'a>,
    pub is_of_stream: bool,
    end: u64,
}

impl Record<'_> {
    /// Our own copy.
    #[inline]
    pub fn head(&self) -> &[u8] {
        &self.head[..self.head_len]
    }
}

/// The writer has broken the ring's rules.
#[derive(Debug, PartialEq, Eq)]
pub struct Corrupt;

/// The reader's position, which lies in its private memory.
#[derive(Default)]
pub struct Reader {
    next: u32,
    position: u64,
}

impl Reader {
    /// The number of records read.
    #[inline]
    pub fn read(&self) -> u32 {
        self.next
    }

    #[inline(always)]
    pub fn peek<'a>(&self, ring: &'a Ring) -> Result<Option<Record<'a>>, Corrupt> {
        let cell = ring.cell(self.next);
        let stamp = cell.stamp.load(Acquire);
        if stamp as u32 != self.next.wrapping_add(1) {
            return Ok(None);
        }
        let (head_len, len) =
            (usize::from(((stamp & !STREAM) >> 32) as u8), (stamp >> 40) as usize);
        if head_len > MAX_HEAD || len > MAX_BURST as usize {
            return Err(Corrupt);
        }
        let (payload, end) = place(ring, cell, (head_len, len), self.position);
        // Leaves the cell's second line alone unless the head reaches it.
        let mut head = [0; MAX_HEAD];
        let bytes = cell.bytes.get().cast::<u8>();
        // SAFETY: both copies lie within the cell's bytes and within `head`.
        unsafe {
            bytes.copy_to_nonoverlapping(head.as_mut_ptr(), FIRST_LINE);
            if head_len > FIRST_LINE {
                bytes.add(FIRST_LINE).copy_to_nonoverlapping(
                    head.as_mut_ptr().add(FIRST_LINE),
                    MAX_HEAD - FIRST_LINE,
                );
            }
        }
        // The copy must be all that is read from now on, since the writer could change the cell.
        compiler_fence(SeqCst);
        // SAFETY: `place` keeps the checked length within the cell or the data area.
        let payload = unsafe { VolatileSlice::from_raw_parts(payload, len) };
        Ok(Some(Record { head, head_len, payload, is_of_stream: stamp & STREAM != 0, end }))
    }

    /// Moves on to the next record. The writer learns of it at [`Self::release`].
    #[inline]
    pub fn advance(&mut self, record: &Record<'_>) {
        (self.next, self.position) = (self.next.wrapping_add(1), record.end);
    }

    #[inline]
    pub fn release(&self, ring: &Ring) {
        ring.consumed.store(self.next, Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use softverbs_os::mapping::Mapping;

    /// Record `number`'s head length, payload length and the byte that fills both.
    fn shape(number: u32) -> (usize, u32, u8) {
        let hash = number.wrapping_mul(0x9e37_79b9) >> 7;
        let len = if hash.is_multiple_of(5) { hash % (MAX_BURST + 1) } else { hash % 200 };
        (hash as usize % (MAX_HEAD + 1), len, hash as u8)
    }

    fn write(writer: &mut Writer, ring: &Ring, pace: Pace) -> bool {
        let (head_len, len, byte) = shape(writer.written());
        let head = |head: &mut [u8; MAX_HEAD]| {
            head.fill(byte);
            head_len
        };
        let fill = |mut payload: VolatileSliceMut<'_>| {
            payload.fill(byte);
            Ok::<(), ()>(())
        };
        writer.write(ring, head, (len, pace), fill).unwrap()
    }

    #[test]
    fn records_of_every_size_arrive_whole_and_in_order() {
        const RECORDS: u32 = 20_000;
        let ring = Mapping::<Ring>::private().unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let mut writer = Writer::new();
                while writer.written() < RECORDS {
                    if !write(&mut writer, &ring, Pace::Stream) {
                        std::thread::yield_now();
                    }
                }
            });
            let mut reader = Reader::default();
            while reader.read() < RECORDS {
                let Some(record) = reader.peek(&ring).unwrap() else {
                    std::thread::yield_now();
                    continue;
                };
                let (head_len, len, byte) = shape(reader.read());
                assert_eq!(record.head(), vec![byte; head_len]);
                assert_eq!(record.payload.to_vec(), vec![byte; len as usize]);
                reader.advance(&record);
                reader.release(&ring);
            }
        });
    }

    #[test]
    fn an_urgent_record_fits_a_full_ring() {
        let (ring, mut writer) = (Mapping::<Ring>::private().unwrap(), Writer::new());
        let mut write = |pace| writer.write(&ring, |_| 8, (0, pace), |_| Ok::<(), ()>(()));
        while write(Pace::Single).unwrap() {}
        assert_eq!(write(Pace::Urgent), Ok(true));
    }

    #[test]
    fn the_data_area_is_vacant_only_when_its_records_are_released() {
        let (ring, mut writer) = (Mapping::<Ring>::private().unwrap(), Writer::new());
        let mut reader = Reader::default();
        writer.write(&ring, |_| 8, (1000, Pace::Single), |_| Ok::<(), ()>(())).unwrap();
        reader.advance(&reader.peek(&ring).unwrap().unwrap());
        assert!(writer.vacant_data(&ring).is_none());
        reader.release(&ring);
        assert!(writer.vacant_data(&ring).is_some());
    }

    #[test]
    fn lies_in_shared_memory_are_not_believed() {
        let ring = Mapping::<Ring>::private().unwrap();
        ring.cells[0].stamp.store(1 | u64::from(MAX_BURST + 1) << 40, Release);
        assert!(Reader::default().peek(&ring).is_err());

        let mut writer = Writer::new();
        while write(&mut writer, &ring, Pace::Urgent) {}
        ring.consumed.store(writer.written() + 1, Release);
        assert!(!write(&mut writer, &ring, Pace::Urgent));
    }
}
