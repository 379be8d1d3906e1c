//! One QP's counts.

use std::array;
use std::ops::{Add, Sub};
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering::Relaxed};

use serde::{Deserialize, Serialize};
use softverbs_proto::verbs::{Counter, Queue};

/// What carried a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Carrier {
    /// Shared memory.
    Ring,
    /// A copy between two address spaces, in which the target takes no part and counts nothing.
    Direct,
    Roce,
    Iwarp,
}

impl Carrier {
    pub const ALL: [Self; 4] = [Self::Ring, Self::Direct, Self::Roce, Self::Iwarp];

    pub const fn name(self) -> &'static str {
        ["ring", "direct", "roce", "iwarp"][self as usize]
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Traffic {
    /// Send requests that succeeded, Reads and atomics among them.
    pub messages_sent: u64,
    pub bytes_sent: u64,
    /// Sends and Writes that were placed.
    pub messages_received: u64,
    pub bytes_received: u64,
}

impl Traffic {
    fn without(self, part: Self) -> Self {
        Self {
            messages_sent: self.messages_sent.saturating_sub(part.messages_sent),
            bytes_sent: self.bytes_sent.saturating_sub(part.bytes_sent),
            messages_received: self.messages_received.saturating_sub(part.messages_received),
            bytes_received: self.bytes_received.saturating_sub(part.bytes_received),
        }
    }
}

// A meter's cells. A row has the fields of `Traffic` for one carrier. What shared memory writes
// comes first, so that it takes few cache lines.
const ROW: usize = 4;
const PROMOTED: usize = 0;
const REFERRED: usize = PROMOTED + 2;
const ROWS: usize = REFERRED + 1;
const COUNTERS: usize = ROWS + ROW * Carrier::ALL.len();
const CELLS: usize = COUNTERS + Counter::ALL.len();

/// Only the holder of the QP's lock writes the counts, so counting is a plain load and store; they
/// are atomic so that reading needs no lock. They are never reset: the next QP goes on from them.
#[derive(Debug)]
#[repr(C, align(64))]
pub struct Meter {
    carrier: AtomicU8,
    cells: [AtomicU64; CELLS],
}

impl Default for Meter {
    fn default() -> Self {
        Self { carrier: AtomicU8::new(0), cells: [const { AtomicU64::new(0) }; _] }
    }
}

impl Meter {
    /// Says what carries the QP's messages from now on.
    #[inline]
    pub fn switch_to(&self, carrier: Carrier) {
        self.carrier.store(carrier as u8, Relaxed);
    }

    #[inline]
    pub fn carrier(&self) -> Carrier {
        Carrier::ALL[usize::from(self.carrier.load(Relaxed)) % Carrier::ALL.len()]
    }

    #[inline]
    pub fn count(&self, queue: Queue, messages: u64, bytes: u64) {
        let row = usize::from(self.carrier.load(Relaxed)) % Carrier::ALL.len();
        self.count_in_row(row, queue, messages, bytes);
    }

    /// The bytes of the requests that have completed, by either route of shared memory. Only
    /// differences mean anything.
    #[inline]
    pub fn local_bytes_sent(&self) -> u64 {
        self.cells[ROWS + ROW * Carrier::Ring as usize + 1].load(Relaxed)
    }

    /// A number that changes whenever a request succeeds.
    pub fn messages_sent(&self) -> u64 {
        self.sum_of_column(0)
    }

    /// The bytes of those requests.
    pub fn bytes_sent(&self) -> u64 {
        self.sum_of_column(1)
    }

    fn sum_of_column(&self, column: usize) -> u64 {
        let cells = self.cells[ROWS + column..COUNTERS].iter().step_by(ROW);
        cells.fold(0, |sum, cell| sum.wrapping_add(cell.load(Relaxed)))
    }

    /// Notes that a request of the ring, which is counted when it completes, went directly.
    #[inline]
    pub fn count_direct(&self, bytes: u64) {
        self.count_in_row(Carrier::Direct as usize, Queue::Send, 1, bytes);
    }

    /// Notes that requests of the ring, in one direction, went by a ring of the QP's own.
    #[inline]
    pub fn count_promoted(&self, queue: Queue, requests: u64) {
        self.increase(PROMOTED + queue as usize, requests);
    }

    /// Notes that bytes of a peer's request were copied by reference.
    pub fn count_referred(&self, bytes: u64) {
        self.increase(REFERRED, bytes);
    }

    #[inline]
    pub fn add(&self, counter: Counter, more: u64) {
        self.increase(COUNTERS + counter as usize, more);
    }

    #[inline]
    fn count_in_row(&self, row: usize, queue: Queue, messages: u64, bytes: u64) {
        let first = ROWS + ROW * row + if queue == Queue::Send { 0 } else { 2 };
        self.increase(first, messages);
        self.increase(first + 1, bytes);
    }

    #[inline]
    fn increase(&self, cell: usize, more: u64) {
        let count = &self.cells[cell];
        count.store(count.load(Relaxed).wrapping_add(more), Relaxed);
    }

    pub(super) fn read(&self) -> Reading {
        Reading(self.cells.each_ref().map(|cell| cell.load(Relaxed)))
    }

    pub(super) fn store(&self, reading: &Reading) {
        self.cells.iter().zip(reading.0).for_each(|(cell, count)| cell.store(count, Relaxed));
    }
}

/// The counts of a meter at one moment, or their sum or difference.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Reading([u64; CELLS]);

impl Reading {
    pub const ZERO: Self = Self([0; _]);

    /// By carrier. A request that went directly is counted under [`Carrier::Ring`] too.
    pub fn rows(&self) -> [Traffic; Carrier::ALL.len()] {
        array::from_fn(|carrier| {
            let [messages_sent, bytes_sent, messages_received, bytes_received] =
                array::from_fn(|field| self.0[ROWS + ROW * carrier + field]);
            Traffic { messages_sent, bytes_sent, messages_received, bytes_received }
        })
    }

    /// By carrier, with each request counted once.
    pub fn traffic(&self) -> [Traffic; Carrier::ALL.len()] {
        self.traffic_since(&Default::default())
    }

    /// Like [`Self::traffic`], without what some earlier [`Self::rows`] had.
    pub fn traffic_since(
        &self,
        earlier: &[Traffic; Carrier::ALL.len()],
    ) -> [Traffic; Carrier::ALL.len()] {
        let now = self.rows();
        let [ring, direct, roce, iwarp] = array::from_fn(|at| now[at].without(earlier[at]));
        [ring.without(direct), direct, roce, iwarp]
    }

    /// The requests that were sent, and those that were carried out, in rings of QPs' own.
    pub fn promoted(&self) -> [u64; 2] {
        [self.0[PROMOTED], self.0[PROMOTED + 1]]
    }

    pub fn referred_bytes(&self) -> u64 {
        self.0[REFERRED]
    }

    pub fn get(&self, counter: Counter) -> u64 {
        self.0[COUNTERS + counter as usize]
    }
}

impl Add for Reading {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(array::from_fn(|cell| self.0[cell].wrapping_add(other.0[cell])))
    }
}

impl Sub for Reading {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(array::from_fn(|cell| self.0[cell].wrapping_sub(other.0[cell])))
    }
}
