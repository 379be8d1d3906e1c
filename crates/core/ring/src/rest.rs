//! A reader that polled the next cell of a stream would take its cache line from the writer each
//! time. So one that has caught up leaves the ring alone for a moment, and lets some cells pile up.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use softverbs_os as os;
use softverbs_proto::time::Time;

/// When the rest ends, in nanoseconds, or 0.
#[derive(Default)]
pub struct Rest(AtomicU64);

impl Rest {
    #[inline]
    pub fn begin(&self, until: Time) {
        self.0.store(until.as_nanos(), Relaxed);
    }

    /// Whether it is still going on. Once it has ended, this does not read the clock.
    #[inline]
    pub fn lasts(&self) -> bool {
        let until = self.0.load(Relaxed);
        until != 0 && {
            let lasts = os::now().as_nanos() < until;
            if !lasts {
                self.0.store(0, Relaxed);
            }
            lasts
        }
    }

    /// For a caller that will not be back.
    #[inline]
    pub fn await_end(&self) {
        while self.lasts() {}
    }
}
