//! What a device has done, and what it has dropped.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use softverbs_proto::verbs::Discard;

/// A count that may be read at any time.
#[derive(Debug, Default)]
pub struct Counter(AtomicU64);

impl Counter {
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    pub(crate) fn add(&self, count: u64) {
        self.0.fetch_add(count, Relaxed);
    }
}

#[derive(Debug, Default)]
pub struct Counters {
    discards: [Counter; Discard::ALL.len()],
}

impl Counters {
    /// The packets dropped for `reason`.
    pub fn discarded(&self, reason: Discard) -> u64 {
        self.discards[reason as usize].get()
    }

    #[cold]
    pub(crate) fn discard(&self, reason: Discard) {
        self.discard_many(reason, 1);
    }

    #[cold]
    pub(crate) fn discard_many(&self, reason: Discard, count: u64) {
        self.discards[reason as usize].add(count);
    }
}
