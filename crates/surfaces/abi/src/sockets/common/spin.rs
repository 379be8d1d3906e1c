//! How long a socket call polls before it sleeps.
//!
//! One end of a stream that sleeps makes the other wait for longer than a short spin, and both then
//! keep sleeping. So a thread's limit stays well above the waits that have lately ended in time, and
//! is the longest after two sleeps in quick succession.

use std::cell::Cell;
use std::time::{Duration, Instant};

use softverbs_os::sched::may_spin;
use softverbs_os::wait::Spin;

const SHORTEST_MICROS: u64 = 50;
const LONGEST_MICROS: u64 = 400;
const MAX_SLEEPS: u32 = 256;

thread_local! {
    static LIMIT: Cell<u64> = const { Cell::new(SHORTEST_MICROS) };
    static LAST_SLEEP: Cell<Option<Instant>> = const { Cell::new(None) };
    /// Sleeps since the last fruitful spin.
    static SLEEPS: Cell<u32> = const { Cell::new(0) };
}

/// Follows each poll that finds nothing. Returns false when the caller should sleep.
pub(crate) fn spins_again(waited: Duration) -> bool {
    let (spin, sleeps) = (Spin::yielding_late(LIMIT.get()), SLEEPS.get());
    // Where yielding has cost too much, perhaps only because our own threads were busy, a spin without
    // it may still pay. It does not if the peer needs this processor, so it is tried less and less.
    let is_tried = sleeps.is_power_of_two() || sleeps.is_multiple_of(MAX_SLEEPS);
    let again = spin.again(waited) || (is_tried && spin.allows(waited) && may_spin());
    if !again {
        SLEEPS.set(sleeps.wrapping_add(1));
        let (now, longest) = (Instant::now(), Duration::from_micros(LONGEST_MICROS));
        let is_soon = LAST_SLEEP.replace(Some(now)).is_some_and(|last| now - last < longest);
        LIMIT.set(if is_soon { LONGEST_MICROS } else { SHORTEST_MICROS.max(LIMIT.get() / 2) });
    }
    again
}

/// A spin has found what it waited for.
pub(crate) fn note_fruitful_spin(waited: Duration) {
    if !waited.is_zero() {
        SLEEPS.set(0);
    }
    LIMIT.set((4 * waited.as_micros() as u64).clamp(LIMIT.get(), LONGEST_MICROS));
}
