//! Polling on a machine that has other work.

use std::cell::Cell;
use std::time::{Duration, Instant};

use softverbs_os::{may_spin, yield_now};

/// A yield that takes this long has handed a whole turn to another thread.
const WHOLE_TURN: Duration = Duration::from_micros(500);
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// Turns that are lost as closely as this after a pause have the same cause.
const MEMORY: Duration = Duration::from_millis(10);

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
            _ if after - before < WHOLE_TURN => return None,
            Some(last) if before < last.end + MEMORY => (4 * last.length).min(LONGEST_PAUSE),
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
        assert!(Pause::following(None, start, start + WHOLE_TURN / 2).is_none());
        let first = Pause::following(None, start, start + TURN);
        let next = |last: &Pause| Pause::following(Some(*last), last.end, last.end + TURN);
        let pauses: Vec<_> = std::iter::successors(first, next).take(7).collect();
        let lengths: Vec<_> = pauses.iter().map(|pause| pause.length.as_millis()).collect();
        assert_eq!(lengths, [1, 4, 16, 64, 256, 1000, 1000]);
        let later = pauses[6].end + MEMORY;
        let afresh = Pause::following(Some(pauses[6]), later, later + TURN).unwrap();
        assert_eq!(afresh.length, SHORTEST_PAUSE);
    }
}
