//! Asking for the next payload of a stream while the present one is copied out of the ring.
//!
//! If the two processors share a cache, that is up to three times as fast. If they do not, it is slower
//! by a third, so a stream tries both ways.

use softverbs_os::{self as os, Choice};
use softverbs_volatile::{VolatileSlice, prefetch};

use crate::data_area::{LINE, Lap};

/// The clock is read once for so many bytes.
const TIMED_BYTES: u32 = 64 << 10;

#[derive(Default)]
pub struct ReadAhead {
    /// The second way is to do without.
    choice: Choice,
    untimed: u32,
}

impl ReadAhead {
    /// Shorter payloads gain nothing.
    pub const SHORTEST: u32 = 2 << 10;

    /// A payload of `len` bytes is about to be copied. `next` is the one after it, if that has been written.
    #[inline(never)]
    pub fn step(&mut self, (len, lap): (u32, Lap), next: Option<VolatileSlice<'_>>) {
        self.untimed += len;
        if self.untimed >= TIMED_BYTES {
            self.choice.note_start(std::mem::take(&mut self.untimed), lap as u32, os::now());
        }
        if let Some(next) = next.filter(|_| !self.choice.takes_second()) {
            (0..next.len()).step_by(LINE).for_each(|at| prefetch(next.as_ptr().wrapping_add(at)));
        }
    }
}
