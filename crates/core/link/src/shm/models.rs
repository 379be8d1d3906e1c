//! Loom's checks of the ring and of its wake-ups.
//!
//! Loom cannot see plain bytes, so a relaxed atomic stands in for a payload: it is sure to be seen
//! only if the code under test orders it.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use softverbs_model::{check, spawn};
use softverbs_os::lock;
use softverbs_os::mapping::Mapping;
use softverbs_volatile::VolatileSliceMut;

use super::ring::{self, MAX_BURST, Reader, ReaderState, Ring, Writer};
use crate::atomic::AtomicBool;

pub const RING: &str = "shm/ring.rs";

/// A ring with both its ends. Each end is for one thread at a time.
pub struct ModelRing {
    ring: Mapping<Ring>,
    writer: Mutex<Writer>,
    reader: Mutex<Reader>,
    payload: AtomicBool,
}

impl ModelRing {
    pub fn new() -> Arc<Self> {
        let (writer, (reader, payload)) = (Mutex::new(Writer::new()), Default::default());
        let line = Self { ring: Mapping::private().unwrap(), writer, reader, payload };
        line.disarm();
        Arc::new(line)
    }

    fn full() -> Arc<Self> {
        let line = Self::new();
        while line.write(MAX_BURST, || ()) {}
        line
    }

    fn write(&self, len: u32, fill: impl FnOnce()) -> bool {
        let fill = |_: VolatileSliceMut<'_>| {
            fill();
            Ok::<(), ()>(())
        };
        lock(&self.writer).write(&self.ring, |_| 8, (len, super::ring::Pace::Single), fill).unwrap()
    }

    /// Writes a record, and returns whether the reader must be woken.
    pub fn send(&self) -> bool {
        assert!(self.write(8, || ()));
        self.ring.must_wake_reader()
    }

    /// Has `look` at the next record, if there is one, and releases it.
    pub fn read<T>(&self, look: impl FnOnce() -> T) -> Option<T> {
        let mut reader = lock(&self.reader);
        let record = reader.peek(&self.ring).unwrap()?;
        let seen = look();
        reader.advance(&record);
        reader.release(&self.ring);
        Some(seen)
    }

    /// Returns whether the reader may sleep.
    pub fn arm(&self) -> bool {
        ring::fall_asleep([&*self.ring]);
        !self.ring.has(lock(&self.reader).read())
    }

    pub fn disarm(&self) {
        self.ring.set_reader_state(ReaderState::Awake);
    }

    pub fn announce_spinning(&self) {
        self.ring.set_reader_state(ReaderState::Spinning);
    }
}

#[test]
fn a_record_is_whole_when_it_is_seen() {
    check(&[(RING, "write"), (RING, "peek")], || {
        let line = ModelRing::new();
        let reader = spawn(&line, |line| line.read(|| line.payload.load(Relaxed)));
        assert!(line.write(MAX_BURST, || line.payload.store(true, Relaxed)));
        reader.join().unwrap() != Some(false)
    });
}

#[test]
fn space_is_used_again_only_after_it_has_been_read() {
    check(&[(RING, "release"), (RING, "consumed")], || {
        let line = ModelRing::full();
        let reader = spawn(&line, |line| line.read(|| line.payload.store(true, Relaxed)));
        let mut was_read = true;
        line.write(MAX_BURST, || was_read = line.payload.load(Relaxed));
        reader.join().unwrap();
        was_read
    });
}

#[test]
fn a_reader_never_sleeps_through_a_record() {
    check(&[(RING, "must_wake_reader"), (RING, "fall_asleep")], || {
        let line = ModelRing::new();
        let writer = spawn(&line, ModelRing::send);
        let sleeps = line.arm();
        writer.join().unwrap() || !sleeps
    });
}

#[test]
fn a_writer_never_sleeps_through_room() {
    check(&[(RING, "ask_for_room"), (RING, "must_wake_writer")], || {
        let line = ModelRing::full();
        let reader = spawn(&line, |line| {
            // A writer waits for the room of two bursts.
            (0..2).filter(|_| line.read(|| ()).is_some() && line.ring.must_wake_writer()).count()
        });
        line.ring.ask_for_room();
        let sleeps = !lock(&line.writer).has_room(&line.ring);
        reader.join().unwrap() > 0 || !sleeps
    });
}
