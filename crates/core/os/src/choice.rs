//! Which of two ways carries a stream's bytes faster.
//!
//! That depends on whether the two processors share a cache, which can change from second to second.
//! Only trying tells, so a stream tries the other way now and then.

use std::time::Duration;

use softverbs_proto::time::Time;

/// How long a way is watched before it is judged.
const WINDOW: Duration = Duration::from_micros(300);
/// The first pause between trials is this many times as long as a window has taken.
const WINDOWS_PER_PAUSE: u32 = 4;
/// Each trial that changes nothing makes the pause four times as long, up to this many times.
const MAX_LOSSES: u32 = 3;
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);

/// The first way is taken unless the second is clearly faster.
#[derive(Debug, Default)]
pub struct Choice {
    takes_second: bool,
    /// During a trial, the other way's rate, in bytes a microsecond.
    rival: Option<u64>,
    /// The bytes since the last change of way, or the last gap in the stream.
    run: u64,
    /// When the window began, and how many bytes have been started since.
    since: Time,
    bytes: u64,
    /// By when a stream would have started more.
    stream_ends: Time,
    /// After a trial, the pause before the next begins when a window has shown how long those take.
    next_trial: Time,
    has_just_tried: bool,
    losses: u32,
}

impl Choice {
    #[inline]
    pub fn takes_second(&self) -> bool {
        self.takes_second
    }

    /// Whether the stream goes on, and is trying the other way.
    pub fn is_on_trial(&self, now: Time) -> bool {
        self.rival.is_some() && now <= self.stream_ends
    }

    /// The first way does not work for now.
    pub fn note_failure(&mut self, now: Time) {
        let next_trial = now + PAUSE_AFTER_FAILURE;
        *self = Self { takes_second: true, next_trial, ..Self::default() };
    }

    /// `len` bytes have been started in the chosen way. That way can take `backlog` bytes before the
    /// reader's speed holds the writer back.
    pub fn note_start(&mut self, len: u32, backlog: u32, now: Time) {
        if now > self.stream_ends {
            self.takes_second ^= self.rival.take().is_some();
            self.run = 0;
        }
        // Either way moves well over a byte in a nanosecond.
        self.stream_ends = now + WINDOW + Duration::from_nanos(len.into());
        let is_settled = self.run > backlog.into();
        self.run += u64::from(len);
        if is_settled && now - self.since < WINDOW {
            self.bytes += u64::from(len);
            return;
        }
        if is_settled {
            self.judge(now);
        }
        (self.since, self.bytes) = (now, len.into());
    }

    fn judge(&mut self, now: Time) {
        let window = now - self.since;
        let rate = self.bytes / window.as_micros() as u64;
        let changes = if let Some(rival) = self.rival.take() {
            let (first, second) = if self.takes_second { (rival, rate) } else { (rate, rival) };
            let has_lost = self.takes_second != (second > first + first / 8);
            self.losses = if has_lost { MAX_LOSSES.min(self.losses + 1) } else { 0 };
            self.has_just_tried = true;
            has_lost
        } else {
            if std::mem::take(&mut self.has_just_tried) {
                self.next_trial = now + window * (WINDOWS_PER_PAUSE << (2 * self.losses));
            }
            self.rival = (now >= self.next_trial).then_some(rate);
            self.rival.is_some()
        };
        if changes {
            (self.takes_second, self.run) = (!self.takes_second, 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of 100,000 messages that go the first way, given each way's microseconds for one.
    fn share(mut choice: Choice, len: u32, times: [u64; 2]) -> f64 {
        let (mut now, mut count) = (Time::default(), 0);
        for _ in 0..100_000 {
            let takes_second = choice.takes_second();
            choice.note_start(len, 1 << 19, now);
            now = now + Duration::from_micros(times[usize::from(takes_second)]);
            count += u32::from(!takes_second);
        }
        f64::from(count) / 1e5
    }

    #[test]
    fn a_stream_finds_the_faster_way() {
        for (len, scale) in [(1 << 16, 1), (8 << 20, 128)] {
            let share = |times: [u64; 2]| share(Choice::default(), len, times.map(|it| it * scale));
            assert!(share([4, 16]) > 0.98);
            assert!(share([4, 4]) > 0.98);
            assert!(share([4, 2]) < 0.02);
        }
    }

    #[test]
    fn a_way_that_has_failed_is_not_tried_soon() {
        let mut choice = Choice::default();
        choice.note_failure(Time::default());
        assert_eq!(share(choice, 1 << 16, [4, 9]), 0.0);
    }
}
