//! Whether large messages in a QP's ring go by reference, or are copied through it.
//!
//! By reference, each byte is copied once, and each end's system call copies half. Through the ring it is
//! copied twice, at memory's speed if the two processors share a cache and at a fifth of that if not.
//! Only trying tells, so a stream tries the other way now and then.

use std::time::Duration;

use softverbs_proto::time::Time;
use softverbs_ring::Descriptor;

/// How long a way is watched before it is judged.
const WINDOW: Duration = Duration::from_micros(400);
/// After a change, this many cells may be written before the reader's speed holds the writer back.
const SETTLING_CELLS: u32 = 8;
/// The first pause between trials is this many times as long as a window has taken.
const WINDOWS_PER_PAUSE: u32 = 8;
const MAX_DOUBLINGS: u32 = 6;
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub struct ReferenceChoice {
    copies: bool,
    /// During a trial, the other way's rate, in bytes a microsecond.
    rival: Option<u64>,
    settled_cells: u32,
    /// When the window began, and how many bytes have been started since.
    since: Time,
    bytes: u64,
    /// By when a stream would have started its next message.
    stream_ends: Time,
    next_trial: Option<Time>,
    doublings: u32,
}

impl ReferenceChoice {
    pub fn prefers_references(&self) -> bool {
        !self.copies
    }

    /// The peer could not follow a reference.
    pub fn note_refusal(&mut self, now: Time) {
        *self =
            Self { copies: true, next_trial: Some(now + PAUSE_AFTER_REFUSAL), ..Self::default() };
    }

    /// A message of `len` bytes has been started in the preferred way.
    pub fn note_start(&mut self, len: u32, now: Time) {
        if now > self.stream_ends {
            self.settled_cells = 0;
        }
        // Either way moves well over a byte in a nanosecond.
        self.stream_ends = now + WINDOW + Duration::from_nanos(len.into());
        if self.settled_cells < SETTLING_CELLS {
            self.settled_cells += len.div_ceil(Descriptor::MAX_REFERRED);
            (self.since, self.bytes) = (now, 0);
        } else if now - self.since >= WINDOW {
            self.judge(now);
            (self.since, self.bytes) = (now, 0);
        }
        self.bytes += u64::from(len);
    }

    fn judge(&mut self, now: Time) {
        let window = now - self.since;
        let rate = self.bytes / window.as_micros() as u64;
        let changes = if let Some(rival) = self.rival.take() {
            // Copying takes more of both processors, so it must be clearly better.
            let (copied, referred) = if self.copies { (rate, rival) } else { (rival, rate) };
            let has_lost = self.copies != (copied > referred + referred / 8);
            self.doublings = if has_lost { MAX_DOUBLINGS.min(self.doublings + 1) } else { 0 };
            self.next_trial = None;
            has_lost
        } else {
            let pause = window * (WINDOWS_PER_PAUSE << self.doublings);
            self.rival = (now >= *self.next_trial.get_or_insert(now + pause)).then_some(rate);
            self.rival.is_some()
        };
        if changes {
            (self.copies, self.settled_cells) = (!self.copies, 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of 100,000 messages that go by reference, given each way's microseconds for one.
    fn share(mut choice: ReferenceChoice, len: u32, referred: u64, copied: u64) -> f64 {
        let (mut now, mut count) = (Time::default(), 0);
        for _ in 0..100_000 {
            let refers = choice.prefers_references();
            choice.note_start(len, now);
            now = now + Duration::from_micros(if refers { referred } else { copied });
            count += u32::from(refers);
        }
        f64::from(count) / 1e5
    }

    #[test]
    fn a_stream_finds_the_faster_way() {
        for (len, scale) in [(1 << 16, 1), (8 << 20, 128)] {
            let share = |referred: u64, copied: u64| {
                share(Default::default(), len, referred * scale, copied * scale)
            };
            assert!(share(4, 16) > 0.98);
            assert!(share(4, 4) > 0.98);
            assert!(share(4, 2) < 0.02);
        }
    }

    #[test]
    fn references_are_not_tried_soon_after_a_refusal() {
        let mut choice = ReferenceChoice::default();
        choice.note_refusal(Time::default());
        assert_eq!(share(choice, 1 << 16, 4, 9), 0.0);
    }
}
