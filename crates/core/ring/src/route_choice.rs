//! Whether a stream of large Writes or Reads takes the direct route or the ring.
//!
//! A system call pins each page and copies once, on one processor. The ring puts two to work at
//! once: up to three times as fast if both are free, and otherwise slower. Only
//! trying tells, so a stream that keeps its thread busy tries the other route now and then.

use std::time::Duration;

use softverbs_os::Choice;
use softverbs_proto::time::Time;

/// How long a route is watched before it is judged.
const WINDOW: Duration = Duration::from_micros(500);
/// The pause between trials of the ring doubles with each that it loses.
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const MAX_DOUBLINGS: u32 = 7;
/// The direct route may have been timed at a bad moment, so it is timed again this often. The first
/// moment is the likeliest to be bad, since pages are still being faulted in.
const FIRST_DIRECT_PAUSE: Duration = Duration::from_millis(16);
const DIRECT_PAUSE: Duration = Duration::from_millis(128);

#[derive(Debug, Default)]
pub struct RouteChoice {
    /// When the current window began.
    since: Time,
    /// On the ring: how many bytes the QP had completed by then.
    ring_start: Option<u64>,
    /// The ring loses only by two bad windows in a row. One may be spent on waking the peer's thread.
    has_fallen_behind: bool,
    /// On the direct route: the bytes of this window, and the time spent on them.
    bytes: u64,
    busy: Duration,
    /// In bytes a microsecond.
    direct_rate: u64,
    /// When the other route is next tried.
    next_trial: Time,
    doublings: u32,
}

fn rate(bytes: u64, time: Duration) -> u64 {
    bytes / (time.as_micros() as u64).max(1)
}

impl RouteChoice {
    /// `completed` counts the bytes of all the QP's requests. The ring is not judged while its
    /// choice of `references` is on trial.
    pub fn takes_ring(
        &mut self,
        now: impl FnOnce() -> Time,
        completed: u64,
        references: &Choice,
    ) -> bool {
        let Some(start) = self.ring_start else { return false };
        let now = now();
        if references.is_on_trial(now) {
            (self.since, self.ring_start) = (now, Some(completed));
        } else if now - self.since >= WINDOW {
            // It costs the peer a processor, so it must be clearly better.
            let wins = rate(completed - start, now - self.since) > self.direct_rate * 9 / 8;
            let was_behind = std::mem::replace(&mut self.has_fallen_behind, !wins);
            (self.since, self.ring_start) = (now, Some(completed));
            if wins {
                self.doublings = 0;
                self.ring_start.take_if(|_| now >= self.next_trial);
            } else if was_behind {
                (self.ring_start, self.next_trial) =
                    (None, now + FIRST_PAUSE * (1 << self.doublings));
                self.doublings = MAX_DOUBLINGS.min(self.doublings + 1);
            }
        }
        self.ring_start.is_some()
    }

    /// `len` bytes have gone directly, between two times.
    pub fn note_direct(&mut self, len: u32, (began, ended): (Time, Time), completed: u64) {
        if self.bytes == 0 {
            self.since = began;
        }
        (self.bytes, self.busy) = (self.bytes + u64::from(len), self.busy + (ended - began));
        if self.busy >= WINDOW {
            // The thread may also be making the data, as a disk's server does.
            let is_stream = self.busy * 3 >= ended - self.since;
            self.direct_rate = rate(self.bytes, ended - self.since);
            if is_stream && ended >= self.next_trial {
                (self.ring_start, self.has_fallen_behind) = (Some(completed), false);
                let is_first = self.next_trial == Time::default();
                self.next_trial = ended + if is_first { FIRST_DIRECT_PAUSE } else { DIRECT_PAUSE };
            }
            (self.since, self.bytes, self.busy) = (ended, 0, Duration::ZERO);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of 100,000 requests that take the ring, given each route's time for one and the
    /// program's time between two, in microseconds.
    fn ring_share(direct: u64, ring: u64, pause: u64) -> f64 {
        ring_share_if(|_| direct, ring, pause)
    }

    /// The direct route's time depends on the request's number.
    fn ring_share_if(direct: impl Fn(u64) -> u64, ring: u64, pause: u64) -> f64 {
        let (mut choice, mut now, mut on_ring) = (RouteChoice::default(), Time::default(), 0);
        for number in 0..100_000 {
            let began = now + Duration::from_micros(pause);
            if choice.takes_ring(|| began, number << 16, &Choice::default()) {
                (now, on_ring) = (began + Duration::from_micros(ring), on_ring + 1);
            } else {
                now = began + Duration::from_micros(direct(number));
                choice.note_direct(1 << 16, (began, now), number << 16);
            }
        }
        f64::from(on_ring) / 1e5
    }

    #[test]
    fn a_stream_finds_the_faster_route_and_a_trickle_leaves_the_peer_alone() {
        assert!(ring_share(6, 2, 0) > 0.99);
        assert!(ring_share(6, 10, 0) < 0.02);
        assert!(ring_share(6, 2, 6) > 0.99);
        assert!(ring_share(6, 6, 6) < 0.02);
        assert_eq!(ring_share(6, 2, 20), 0.0);
    }

    #[test]
    fn a_slow_start_does_not_condemn_the_direct_route() {
        assert!(ring_share_if(|number| if number < 100 { 30 } else { 6 }, 10, 0) < 0.03);
    }

    #[test]
    fn one_pause_of_the_peer_does_not_condemn_the_ring() {
        let (mut choice, references) = (RouteChoice::default(), Choice::default());
        let at = |micros| Time::default() + Duration::from_micros(micros);
        choice.note_direct(500_000, (at(0), at(500)), 0);
        let windows =
            [(1000, 1 << 20), (4000, 1 << 20), (4500, 2 << 20), (5000, 2 << 20), (5500, 2 << 20)];
        let takes =
            windows.map(|(end, completed)| choice.takes_ring(|| at(end), completed, &references));
        assert_eq!(takes, [true, true, true, true, false]);
    }
}
