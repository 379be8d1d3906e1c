//! A device's counts in shared memory, where a keeper finds them after the process has been killed.

use std::array;
use std::ops::Sub;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use softverbs_config::limits::MAX_QP;
use softverbs_os::mapping::Shareable;
use softverbs_proto::verbs::Discard;

use super::meter::{Meter, Reading};

/// A QP's meter is free only when its timers have let go of it too, so some are to spare.
const METERS: usize = MAX_QP as usize + 1024;

/// What RoCEv2's congestion control counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Congestion {
    /// A packet has arrived with the mark "congestion experienced".
    Marked,
    CnpSent,
    /// A congestion notification has slowed a QP down.
    CnpHandled,
}

impl Congestion {
    pub const ALL: [Self; 3] = [Self::Marked, Self::CnpSent, Self::CnpHandled];

    /// The name that adapters give the counter in `hw_counters`.
    pub const fn name(self) -> &'static str {
        ["np_ecn_marked_roce_packets", "np_cnp_sent", "rp_cnp_handled"][self as usize]
    }

    pub(super) const fn index(self) -> usize {
        Discard::ALL.len() + self as usize
    }
}

pub(super) const EVENTS: usize = Discard::ALL.len() + Congestion::ALL.len();

/// The counts that belong to no QP: one for each [`Discard`], and then for each [`Congestion`].
#[derive(Debug)]
#[repr(transparent)]
pub(super) struct Events(pub [AtomicU64; EVENTS]);

impl Events {
    pub const fn new() -> Self {
        Self([const { AtomicU64::new(0) }; _])
    }

    pub fn names() -> impl Iterator<Item = &'static str> {
        Discard::ALL.map(Discard::name).into_iter().chain(Congestion::ALL.map(Congestion::name))
    }

    pub fn read(&self) -> [u64; EVENTS] {
        self.0.each_ref().map(|count| count.load(Relaxed))
    }
}

/// All that a device has counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Totals {
    pub reading: Reading,
    pub events: [u64; EVENTS],
}

impl Totals {
    const ZERO: Self = Self { reading: Reading::ZERO, events: [0; _] };
}

impl Sub for Totals {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        let events = array::from_fn(|at| self.events[at].wrapping_sub(other.events[at]));
        Self { reading: self.reading - other.reading, events }
    }
}

#[derive(Debug)]
#[repr(C)]
pub(super) struct StoredTotals(Meter, Events);

impl StoredTotals {
    pub fn load(&self) -> Totals {
        Totals { reading: self.0.read(), events: self.1.read() }
    }

    pub fn store(&self, totals: &Totals) {
        self.0.store(&totals.reading);
        self.1.0.iter().zip(totals.events).for_each(|(cell, count)| cell.store(count, Relaxed));
    }
}

/// What the counters file has been told.
#[derive(Clone, Copy, Debug)]
pub(super) struct Reported {
    /// What the device's latest line leaves out, since earlier ones have it.
    pub before: Totals,
    pub so_far: Totals,
    /// Where that line ends, and its length. There is none while that is 0.
    pub end: u64,
    pub len: usize,
}

impl Reported {
    pub const NOTHING: Self = Self { before: Totals::ZERO, so_far: Totals::ZERO, end: 0, len: 0 };
}

#[derive(Debug)]
#[repr(C)]
pub(super) struct StoredReported {
    before: StoredTotals,
    so_far: StoredTotals,
    end: AtomicU64,
    len: AtomicUsize,
}

impl StoredReported {
    pub fn load(&self) -> Reported {
        let (end, len) = (self.end.load(Relaxed), self.len.load(Relaxed));
        Reported { before: self.before.load(), so_far: self.so_far.load(), end, len }
    }

    pub fn store(&self, reported: &Reported) {
        self.before.store(&reported.before);
        self.so_far.store(&reported.so_far);
        self.end.store(reported.end, Relaxed);
        self.len.store(reported.len, Relaxed);
    }
}

#[derive(Debug)]
#[repr(C)]
pub(super) struct Table {
    pub reported: StoredReported,
    /// What had been counted when the table was made.
    pub base: StoredTotals,
    pub events: Events,
    /// How many meters have ever been used. The pages of the rest are not touched.
    pub used: AtomicUsize,
    pub meters: [Meter; METERS],
}

// SAFETY: it holds only atomics, in `repr(C)` structures.
unsafe impl Shareable for Table {}

impl Table {
    pub fn totals(&self) -> Totals {
        let used = self.meters.iter().take(self.used.load(Relaxed));
        let (base, events) = (self.base.load(), self.events.read());
        Totals {
            reading: used.fold(base.reading, |sum, meter| sum + meter.read()),
            events: array::from_fn(|at| base.events[at] + events[at]),
        }
    }
}
