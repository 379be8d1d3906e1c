//! `--strict`: the buffers that receives, Reads and atomics are to fill.
//!
//! Each has a copy, which a write by a device brings up to date. Any other difference is the program's.
//! Many requests may name one buffer, and several devices may write to it, so the process has one
//! table, by address.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use softverbs_memory::MemoryTable;
use softverbs_os::{PerProcess, lock};
use softverbs_proto::verbs::{Memory, Place};

const BLOCK: usize = 4096;

static SINKS: PerProcess<Mutex<Sinks>> = PerProcess::new();

/// The address, the length and the key.
type SinkId = (u64, u32, u32);

#[derive(Default)]
struct Sinks {
    all: BTreeMap<SinkId, Sink>,
    /// No sink is longer.
    longest: u32,
}

struct Sink {
    memory: Arc<MemoryTable>,
    place: Place,
    len: usize,
    /// The buffer's last known contents. A block of zeros is `None`, so a large buffer that is never
    /// used costs little.
    copy: Vec<Option<Box<[u8; BLOCK]>>>,
    watches: u32,
    /// How often the program has been found to have written to it.
    changes: u64,
    /// The number and the first offset of those changes, both rising. A change is left out once a later
    /// one begins no further on, since that concerns every watch which the earlier one did.
    changed_from: Vec<(u64, usize)>,
}

impl Sink {
    /// Brings the copy of the bytes in `range` up to date, and returns the first offset that differed.
    fn refresh(&mut self, range: Range<usize>) -> Option<usize> {
        const ZEROS: &[u8; BLOCK] = &[0; _];
        let (mut room, mut first, end) = (*ZEROS, None, range.end.min(self.len));
        let mut at = range.start;
        while at < end {
            let part = at % BLOCK..BLOCK.min(at % BLOCK + end - at);
            let (now, kept) = (&mut room[part.clone()], &mut self.copy[at / BLOCK]);
            let addr = self.place.addr.wrapping_add(at as u64);
            self.memory.keys.read(&Place { addr, ..self.place }, now.into()).ok()?;
            let before = &kept.as_deref().unwrap_or(ZEROS)[part.clone()];
            if before != now {
                first = first
                    .or_else(|| Some(at + before.iter().zip(&*now).position(|(a, b)| a != b)?));
                kept.get_or_insert_with(|| Box::new(*ZEROS))[part.clone()].copy_from_slice(now);
            }
            at += part.len();
        }
        first
    }

    /// Looks for the program's writes in `range`.
    fn verify(&mut self, range: Range<usize>) {
        if let Some(offset) = self.refresh(range) {
            self.changes += 1;
            while self.changed_from.pop_if(|(_, earlier)| *earlier >= offset).is_some() {}
            self.changed_from.push((self.changes, offset));
        }
    }
}

/// One request's interest in a buffer.
pub(super) struct SinkWatch {
    id: SinkId,
    changes_before: u64,
}

impl SinkWatch {
    /// `None` if the key does not allow the access, for which the request fails by itself.
    pub fn new(memory: &Arc<MemoryTable>, place: &Place, len: u32) -> Option<Self> {
        memory.keys.check(place, len.into()).ok()?;
        let id = (memory.keys.address_of(place).ok()?, len, place.key.0);
        let mut sinks = lock(SINKS.get());
        sinks.longest = if sinks.all.is_empty() { len } else { sinks.longest.max(len) };
        let sink = sinks.all.entry(id).or_insert_with(|| Sink {
            memory: Arc::clone(memory),
            place: *place,
            len: len as usize,
            copy: vec![None; (len as usize).div_ceil(BLOCK)],
            watches: 0,
            changes: 0,
            changed_from: Vec::new(),
        });
        sink.watches += 1;
        sink.verify(0..sink.len);
        Some(Self { id, changes_before: sink.changes })
    }

    /// Whether the program has written to the first `len` bytes since the watch began. No adapter
    /// touches what lies beyond its message, and UCX's receives overlap the headers of their neighbours.
    pub fn has_seen_a_write(&self, len: u32) -> bool {
        lock(SINKS.get()).all.get_mut(&self.id).is_some_and(|sink| {
            sink.verify(0..len as usize);
            let concerns_us = |&(number, offset): &(u64, usize)| {
                number > self.changes_before && offset < len as usize
            };
            sink.changed_from.iter().any(concerns_us)
        })
    }
}

impl Drop for SinkWatch {
    fn drop(&mut self) {
        let mut sinks = lock(SINKS.get());
        if let Some(sink) = sinks.all.get_mut(&self.id) {
            sink.watches -= 1;
            if sink.watches == 0 {
                sinks.all.remove(&self.id);
            }
        }
    }
}

/// Runs `write`, by which a device changes the `len` bytes at `address`.
pub(super) fn around_write<R>((address, len): (u64, u64), write: impl FnOnce() -> R) -> R {
    let (mut sinks, end) = (lock(SINKS.get()), address.saturating_add(len));
    let near = (address.saturating_sub(sinks.longest.into()), 0, 0)..(end, 0, 0);
    let mut touched: Vec<_> = (sinks.all.range_mut(near))
        .filter(|((start, len, _), _)| address < start + u64::from(*len))
        .map(|((start, ..), it)| {
            (address.saturating_sub(*start) as usize..(end - start) as usize, it)
        })
        .collect();
    touched.iter_mut().for_each(|(range, sink)| sink.verify(range.clone()));
    let result = write();
    touched.into_iter().for_each(|(range, sink)| _ = sink.refresh(range));
    result
}
