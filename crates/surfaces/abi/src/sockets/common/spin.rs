//! How long a socket call polls before it sleeps.
//!
//! One end of a stream that sleeps makes the other wait for longer than a short spin, and both then
//! keep sleeping. So a thread's limit stays well above the waits that have lately ended in time, and
//! is the longest after two sleeps in quick succession.

use std::cell::Cell;
use std::time::{Duration, Instant};

use softverbs_os::wait::Spin;

const SHORTEST_MICROS: u64 = 50;
const LONGEST_MICROS: u64 = 400;

thread_local! {
    static LIMIT: Cell<u64> = const { Cell::new(SHORTEST_MICROS) };
    static LAST_SLEEP: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// Follows each poll that finds nothing. Returns false when the caller should sleep.
pub(crate) fn spins_again(waited: Duration) -> bool {
    let again = Spin::yielding_late(LIMIT.get()).again(waited);
    if !again {
        let (now, longest) = (Instant::now(), Duration::from_micros(LONGEST_MICROS));
        let is_soon = LAST_SLEEP.replace(Some(now)).is_some_and(|last| now - last < longest);
        LIMIT.set(if is_soon { LONGEST_MICROS } else { SHORTEST_MICROS.max(LIMIT.get() / 2) });
    }
    again
}

/// A spin has found what it waited for.
pub(crate) fn note_fruitful_spin(waited: Duration) {
    LIMIT.set((4 * waited.as_micros() as u64).clamp(LIMIT.get(), LONGEST_MICROS));
}
