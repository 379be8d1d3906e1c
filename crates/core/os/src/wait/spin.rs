//! Polling before a sleep, on a machine that has other work.

use std::cell::Cell;
use std::time::{Duration, Instant};

use crate::sched::{may_spin, yield_now};

/// A yield that takes this long has lost a whole time slice to another thread.
const TIME_SLICE: Duration = Duration::from_micros(500);
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// A time slice that is lost this soon after a pause makes the next pause longer.
const PAUSE_MEMORY: Duration = Duration::from_millis(10);

/// How long a wait polls before it sleeps. The limit should be about what the sleep and the
/// wake-up would cost.
#[derive(Clone, Copy, Debug)]
pub struct Spin {
    limit: Duration,
    yield_after: Duration,
}

impl Spin {
    /// Polls for `micros`, and yields between polls.
    pub const fn yielding(micros: u64) -> Self {
        Self { limit: Duration::from_micros(micros), yield_after: Duration::ZERO }
    }

    /// Polls for `micros`, and yields only after the few in which a peer on another processor answers.
    pub const fn yielding_late(micros: u64) -> Self {
        Self { yield_after: Duration::from_micros(5), ..Self::yielding(micros) }
    }

    /// Polls for `micros`, and never yields.
    pub const fn busy(micros: u64) -> Self {
        Self { yield_after: Duration::MAX, ..Self::yielding(micros) }
    }

    /// Whether a wait that has found nothing for `waited` is still within the limit.
    #[inline]
    pub fn allows(self, waited: Duration) -> bool {
        waited < self.limit
    }

    /// Call this, with no lock held, after each poll that finds nothing. It may [`give_way`], and
    /// returns `false` when the caller should sleep.
    #[inline]
    pub fn again(self, waited: Duration) -> bool {
        self.allows(waited) && (waited < self.yield_after || give_way())
    }
}

/// A time without polling.
#[derive(Clone, Copy)]
struct Pause {
    length: Duration,
    end: Instant,
}

impl Pause {
    /// The pause for a yield that lasted from `before` to `after`, if it calls for one.
    fn following(last: Option<Self>, before: Instant, after: Instant) -> Option<Self> {
        let length = match last {
            _ if after - before < TIME_SLICE => return None,
            Some(last) if before < last.end + PAUSE_MEMORY => (4 * last.length).min(LONGEST_PAUSE),
            _ => SHORTEST_PAUSE,
        };
        Some(Self { length, end: after + length })
    }
}

/// Call this between polls that find nothing. It lets a peer on the same processor run, and returns
/// `false` if the thread should now sleep instead of polling on.
///
/// Beside a busy thread each yield costs milliseconds, whereas a sleeper is let in as soon as it is
/// woken. So after such a yield the answer is `false` for a while, and for longer if it recurs.
#[must_use]
pub fn give_way() -> bool {
    thread_local!(static PAUSE: Cell<Option<Pause>> = const { Cell::new(None) });
    let (last, before) = (PAUSE.get(), Instant::now());
    if last.is_some_and(|pause| before < pause.end) || !may_spin() {
        return false;
    }
    yield_now();
    let pause = Pause::following(last, before, Instant::now());
    PAUSE.set(pause.or(last));
    pause.is_none()
}

#[cfg(test)]
mod tests {
    use super::*;

    const TURN: Duration = Duration::from_millis(3);

    #[test]
    fn pauses_grow_while_turns_are_lost_and_start_afresh_after_a_quiet_time() {
        let start = Instant::now();
        assert!(Pause::following(None, start, start + TIME_SLICE / 2).is_none());
        let first = Pause::following(None, start, start + TURN);
        let next = |last: &Pause| Pause::following(Some(*last), last.end, last.end + TURN);
        let pauses: Vec<_> = std::iter::successors(first, next).take(7).collect();
        let lengths: Vec<_> = pauses.iter().map(|pause| pause.length.as_millis()).collect();
        assert_eq!(lengths, [1, 4, 16, 64, 256, 1000, 1000]);
        let later = pauses[6].end + PAUSE_MEMORY;
        let afresh = Pause::following(Some(pauses[6]), later, later + TURN).unwrap();
        assert_eq!(afresh.length, SHORTEST_PAUSE);
    }
}
