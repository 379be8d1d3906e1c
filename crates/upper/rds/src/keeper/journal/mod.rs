//! What a keeper leaves to its successor: records in a memory file that its clients keep alive.
//!
//! The keeper may be killed between any two instructions. So each change is first noted in an undo
//! log, and the next keeper takes back a step that was not finished. Nothing may show outside the
//! keeper, in a socket's memory or on the wire, before the step that records it has ended.
//!
//! The file grows by chunks. Each begins with a bit for each unit at which a record starts, and the
//! first then has the log. A record is its kind and length, a serial number, an entry and bytes.

pub mod entries;
mod space;

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::rc::Rc;
use std::sync::atomic::Ordering::{Relaxed, Release};

use rustix::io::Errno;
use softverbs_os::Fd;
use softverbs_volatile::VolatileSlice;

use self::entries::Entry;
use self::space::Space;
use crate::Result;
use crate::shared::{SharedBytes, extend_file, file_len, take};

const WORD: usize = size_of::<u64>();
const CHUNK: usize = 4 << 20;
const UNIT: usize = 128;
/// The count of the log's items, each of which is an offset and the word that was there.
const LOG: usize = CHUNK / UNIT / 8;
const FIRST_RECORD: usize = 2 * LOG;
const MAX_LOGGED: usize = (FIRST_RECORD - LOG - WORD) / (2 * WORD);
const PREFIX: usize = 2 * WORD;
/// The most bytes in a record.
pub const MAX_RECORD: usize = CHUNK - FIRST_RECORD - 2 * UNIT;

pub struct Journal {
    file: Rc<Fd>,
    chunks: RefCell<Vec<Rc<SharedBytes>>>,
    space: RefCell<Space>,
    last_serial: Cell<u64>,
    /// How many calls of [`Self::atomically`] are under way.
    depth: Cell<usize>,
    logged: Cell<usize>,
    /// What the present step has freed. It must keep its bytes until the step has ended.
    freed: RefCell<Vec<Range<usize>>>,
    /// The chunks in which something has been freed since [`Self::trim`].
    untrimmed: RefCell<Vec<bool>>,
    is_closed: Cell<bool>,
}

/// The records that an earlier keeper has left, oldest first.
pub struct Recovered {
    journal: Rc<Journal>,
    /// The serial number and the offset of each.
    records: Vec<(u64, usize)>,
}

fn records_of(chunk: usize) -> Range<usize> {
    chunk * CHUNK + FIRST_RECORD..(chunk + 1) * CHUNK
}

/// The word and the bit that say whether a record starts at `offset`.
fn mark_of(offset: usize) -> (usize, u64) {
    let unit = offset % CHUNK / UNIT;
    (offset - offset % CHUNK + unit / 64 * WORD, 1 << (unit % 64))
}

impl Journal {
    /// Opens a file that is empty, or that no other keeper uses any longer.
    pub fn open(file: Rc<Fd>) -> Result<(Rc<Self>, Recovered)> {
        let (chunks, space, last_serial, depth, logged, freed, untrimmed, is_closed) =
            Default::default();
        let this =
            Self { file, chunks, space, last_serial, depth, logged, freed, untrimmed, is_closed };
        let count = (file_len(&this.file)? / CHUNK).max(1);
        (0..count).try_for_each(|_| this.map_chunk().map(drop))?;
        this.roll_back();
        let mut records: Vec<_> = (0..count).flat_map(|chunk| this.scan(chunk)).collect();
        records.sort_unstable();
        this.last_serial.set(records.last().map_or(0, |&(serial, _)| serial));
        let journal = Rc::new(this);
        Ok((journal.clone(), Recovered { journal, records }))
    }

    fn map_chunk(&self) -> Result<usize> {
        let mut chunks = self.chunks.borrow_mut();
        let range = chunks.len() * CHUNK..(chunks.len() + 1) * CHUNK;
        extend_file(&self.file, range.end)?;
        chunks.push(Rc::new(SharedBytes::open(&self.file, range)?));
        self.untrimmed.borrow_mut().push(false);
        Ok(chunks.len() - 1)
    }

    fn roll_back(&self) {
        for item in (0..self.load(LOG) as usize).rev().map(|it| LOG + WORD + 2 * WORD * it) {
            self.store(self.load(item) as usize, self.load(item + WORD));
        }
        self.store(LOG, 0);
    }

    /// Returns the records of a chunk, and notes the rest of it as free.
    fn scan(&self, chunk: usize) -> Vec<(u64, usize)> {
        let (mut found, Range { start: mut gap, end }) = (Vec::new(), records_of(chunk));
        for offset in records_of(chunk).step_by(UNIT) {
            let (word, bit) = mark_of(offset);
            if self.load(word) & bit != 0 {
                found.push((self.load(offset + WORD), offset));
                self.release(gap..offset);
                gap = offset + self.kind_and_len(offset).1.next_multiple_of(UNIT);
            }
        }
        self.release(gap..end);
        found
    }

    fn kind_and_len(&self, offset: usize) -> (u8, usize) {
        let word = self.load(offset);
        (word as u8, (word >> 8) as usize)
    }

    fn release(&self, range: Range<usize>) {
        if !range.is_empty() {
            self.untrimmed.borrow_mut()[range.start / CHUNK] = true;
            self.space.borrow_mut().free(range);
        }
    }

    fn load(&self, offset: usize) -> u64 {
        self.chunks.borrow()[offset / CHUNK].word(offset % CHUNK).load(Relaxed)
    }

    /// The ordering keeps the compiler from moving an earlier store behind this one.
    fn store(&self, offset: usize, value: u64) {
        self.chunks.borrow()[offset / CHUNK].word(offset % CHUNK).store(value, Release);
    }

    /// Changes a word as part of the present step.
    fn change(&self, offset: usize, update: impl FnOnce(u64) -> u64) {
        if self.is_closed.get() || std::thread::panicking() {
            return;
        }
        let (old, logged) = (self.load(offset), self.logged.get());
        assert!(self.is_in_step() && logged < MAX_LOGGED);
        let item = LOG + WORD + 2 * WORD * logged;
        self.store(item, offset as u64);
        self.store(item + WORD, old);
        self.store(LOG, logged as u64 + 1);
        self.logged.set(logged + 1);
        self.store(offset, update(old));
    }

    /// Makes all the changes of `step`, which must be few, or else none. Inside another step it is
    /// part of that.
    pub fn atomically<T>(&self, step: impl FnOnce() -> T) -> T {
        self.depth.update(|depth| depth + 1);
        let result = step();
        self.depth.update(|depth| depth - 1);
        if !self.is_in_step() && self.logged.replace(0) > 0 {
            self.store(LOG, 0);
            self.freed.borrow_mut().drain(..).for_each(|range| self.release(range));
        }
        result
    }

    pub fn is_in_step(&self) -> bool {
        self.depth.get() > 0
    }

    /// Makes sure that the next `count` records can be added, if they have `len` bytes in all.
    pub fn ensure_room(&self, len: usize, count: usize) -> Result<()> {
        let len = len + 2 * UNIT * count;
        if len > records_of(0).len() {
            return Err(Errno::MSGSIZE);
        }
        if self.space.borrow().longest() < len {
            let chunk = self.map_chunk()?;
            self.space.borrow_mut().free(records_of(chunk));
        }
        Ok(())
    }

    /// Adds a record with room for `len` bytes, which the same step should write.
    pub fn add<T: Entry>(self: &Rc<Self>, entry: T, len: usize) -> Result<Record<T>> {
        const { assert!(PREFIX + size_of::<T>() <= UNIT) };
        self.ensure_room(len, 1)?;
        let len = PREFIX + size_of::<T>() + len;
        let offset =
            self.space.borrow_mut().allocate(len.next_multiple_of(UNIT)).ok_or(Errno::NOMEM)?.start;
        self.last_serial.update(|serial| serial + 1);
        self.store(offset, (len as u64) << 8 | u64::from(T::KIND));
        self.store(offset + WORD, self.last_serial.get());
        self.chunks.borrow()[offset / CHUNK]
            .write(offset % CHUNK + PREFIX, entry.as_bytes().into());
        let (word, bit) = mark_of(offset);
        self.atomically(|| self.change(word, |marks| marks | bit));
        Ok(self.record(offset, entry))
    }

    fn record<T: Entry>(self: &Rc<Self>, offset: usize, entry: T) -> Record<T> {
        let (serial, end) =
            (self.load(offset + WORD), offset % CHUNK + self.kind_and_len(offset).1);
        Record {
            journal: self.clone(),
            chunk: self.chunks.borrow()[offset / CHUNK].clone(),
            offset,
            bytes: offset % CHUNK + PREFIX + size_of::<T>()..end,
            serial,
            entry: Cell::new(entry),
        }
    }

    /// Whether [`Self::trim`] may have something to do.
    pub fn is_untrimmed(&self) -> bool {
        self.untrimmed.borrow()[1..].contains(&true)
    }

    /// Gives back the pages of the chunks that are empty, but for the first.
    pub fn trim(&self) {
        for (chunk, is_untrimmed) in self.untrimmed.borrow_mut().iter_mut().enumerate().skip(1) {
            if std::mem::take(is_untrimmed) && self.space.borrow().has(records_of(chunk)) {
                self.chunks.borrow()[chunk].discard();
            }
        }
    }

    /// Leaves it as it is for the next keeper, whatever is dropped from now on.
    pub fn close(&self) {
        self.is_closed.set(true);
    }

    #[cfg(test)]
    pub fn for_test() -> Rc<Self> {
        Self::open(Rc::new(crate::shared::create_file(0).unwrap())).unwrap().0
    }
}

impl Recovered {
    /// Takes those of one kind.
    pub fn take<T: Entry>(&mut self) -> Vec<Record<T>> {
        let journal = &self.journal;
        let is_wanted = |&mut (_, offset): &mut (_, _)| journal.kind_and_len(offset).0 == T::KIND;
        let read = |(_, offset): (u64, usize)| {
            let start = offset % CHUNK + PREFIX;
            let entry = take(&mut journal.chunks.borrow()[offset / CHUNK].bytes(start..CHUNK))?;
            Some(journal.record(offset, entry))
        };
        self.records.extract_if(.., is_wanted).filter_map(read).collect()
    }
}

/// An entry and some bytes, which leave the journal when this is dropped.
pub struct Record<T: Entry> {
    journal: Rc<Journal>,
    chunk: Rc<SharedBytes>,
    offset: usize,
    /// Where they lie in the chunk.
    bytes: Range<usize>,
    serial: u64,
    /// A copy of what the journal has.
    entry: Cell<T>,
}

impl<T: Entry> Record<T> {
    pub fn journal(&self) -> &Rc<Journal> {
        &self.journal
    }

    /// Not 0, and higher than that of any older record.
    pub fn serial(&self) -> u64 {
        self.serial
    }

    pub fn get(&self) -> T {
        self.entry.get()
    }

    pub fn update(&self, edit: impl FnOnce(&mut T)) {
        let (old, mut new) = (self.get(), self.get());
        edit(&mut new);
        self.entry.set(new);
        let words = old.as_bytes().as_chunks().0.iter().zip(new.as_bytes().as_chunks().0);
        self.journal.atomically(|| {
            for (index, (_, &new)) in words.enumerate().filter(|(_, (old, new))| old != new) {
                let offset = self.offset + PREFIX + WORD * index;
                self.journal.change(offset, |_| u64::from_ne_bytes(new));
            }
        });
    }

    pub fn bytes(&self) -> VolatileSlice<'_> {
        self.chunk.bytes(self.bytes.clone())
    }

    /// Where some of its bytes lie. Changes to those are never taken back.
    pub fn pointer(&self, range: Range<usize>) -> *mut u8 {
        assert!(range.end <= self.bytes.len());
        self.chunk.pointer(self.bytes.start + range.start..self.bytes.start + range.end)
    }

    pub fn write(&self, offset: usize, data: VolatileSlice<'_>) {
        assert!(offset + data.len() <= self.bytes.len());
        self.chunk.write(self.bytes.start + offset, data);
    }
}

impl<T: Entry> Drop for Record<T> {
    fn drop(&mut self) {
        let (word, bit) = mark_of(self.offset);
        let len = (self.bytes.end - self.offset % CHUNK).next_multiple_of(UNIT);
        self.journal.atomically(|| {
            self.journal.change(word, |marks| marks & !bit);
            self.journal.freed.borrow_mut().push(self.offset..self.offset + len);
        });
    }
}

#[cfg(test)]
mod tests {
    use super::entries::{ConnectionEntry, MessageEntry};
    use super::*;

    fn message(journal: &Rc<Journal>, sequence: u64, len: usize) -> Record<MessageEntry> {
        let record = journal.add(MessageEntry { sequence, ..Default::default() }, len).unwrap();
        record.write(0, vec![sequence as u8; len][..].into());
        record
    }

    /// What a keeper would find if the one that has `journal` were killed now.
    fn successor(journal: &Journal) -> (Vec<u64>, u64) {
        let (next, mut recovered) = Journal::open(journal.file.clone()).unwrap();
        next.close();
        let sequence = |record: Record<MessageEntry>| {
            let (bytes, sequence) = (record.bytes().to_vec(), record.get().sequence);
            assert!(bytes.iter().all(|&byte| byte == sequence as u8));
            sequence
        };
        let received = recovered.take::<ConnectionEntry>()[0].get().received;
        (recovered.take().into_iter().map(sequence).collect(), received)
    }

    #[test]
    fn a_step_is_found_whole_or_not_at_all() {
        let journal = Journal::for_test();
        let connection = journal.add(ConnectionEntry::default(), 0).unwrap();
        let (first, second) = (message(&journal, 1, 300), message(&journal, 2, 300));
        let _third = journal.atomically(|| {
            drop(first);
            connection.update(|entry| entry.received = 1);
            message(&journal, 3, 300)
        });
        assert_eq!(successor(&journal), (vec![2, 3], 1));
        journal.atomically(|| {
            drop(second);
            connection.update(|entry| entry.received = 2);
            connection.update(|entry| entry.received = 3);
            let _fourth = message(&journal, 4, 300);
            assert_eq!(successor(&journal), (vec![2, 3], 1));
        });
    }

    #[test]
    fn it_grows_and_gives_its_pages_back() {
        let journal = Journal::for_test();
        let pages = || rustix::fs::fstat(&journal.file).unwrap().st_blocks as usize * 512;
        let _connection = journal.add(ConnectionEntry::default(), 0).unwrap();
        let records: Vec<_> =
            (1..=9).map(|sequence| message(&journal, sequence, 1 << 20)).collect();
        journal.trim();
        assert_eq!(successor(&journal).0, Vec::from_iter(1..=9));
        assert!(pages() > 2 * CHUNK);
        drop(records);
        assert!(journal.is_untrimmed());
        journal.trim();
        assert!(pages() <= CHUNK && !journal.is_untrimmed());
    }
}
