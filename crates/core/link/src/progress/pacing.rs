//! What our thread learns about the program, so as not to delay it.

use std::time::Duration;

use softverbs_proto::time::Time;

pub(super) const STANDBY_PERIOD: Duration = Duration::from_millis(1);

/// Whether to go on standby when the program seems to be polling.
///
/// Some programs poll for a while and then spin on memory, waiting for a peer's Write. Standby would
/// strand that Write each time, so after stranded work we stay armed for a while, and for longer
/// each time that it happens again at once.
#[derive(Debug, Default)]
pub struct StandbyPolicy {
    in_a_row: u32,
    strandings: u32,
    armed_until: Time,
    /// How long the program had run when the period began, and how many periods in a row were excused.
    program_time: Duration,
    excused: u32,
}

impl StandbyPolicy {
    const ARMED_PERIOD: Duration = Duration::from_millis(1);
    const MAX_DOUBLINGS: u32 = 8;
    /// A run of this many periods shows a program that really polls.
    const LONG_RUN: u32 = 4;
    const MAX_EXCUSED: u32 = 16;

    pub fn allowed(&self, now: Time) -> bool {
        now >= self.armed_until
    }

    /// Whether a program that has not polled in this period may just have been waiting for a processor.
    /// Waking our thread for each packet would then only make it wait longer.
    pub fn may_excuse(&self, program_time: Duration) -> bool {
        self.excused < Self::MAX_EXCUSED
            && program_time.saturating_sub(self.program_time) < STANDBY_PERIOD * 3 / 4
    }

    pub fn taken(&mut self, program_time: Duration, is_excused: bool) {
        self.program_time = program_time;
        self.excused = if is_excused { self.excused + 1 } else { 0 };
        self.in_a_row += 1;
        if self.in_a_row > Self::LONG_RUN {
            self.strandings = 0;
        }
    }

    /// We have taken over from the program. `stranded` says whether work had to wait for that.
    pub fn ended(&mut self, now: Time, stranded: bool) {
        if std::mem::take(&mut self.in_a_row) > 0 && stranded {
            self.armed_until = now + Self::ARMED_PERIOD * (1 << self.strandings);
            self.strandings = (self.strandings + 2).min(Self::MAX_DOUBLINGS);
        }
    }
}

/// Whether to spin for more work before sleeping.
///
/// Spinning saves a wake-up for each packet of a stream, but on a busy machine it holds up the very
/// program whose answer it waits for. So it is tried less and less often while it finds nothing.
#[derive(Debug, Default)]
pub struct SpinPolicy {
    misses: u32,
    skip: u32,
}

impl SpinPolicy {
    const MAX_DOUBLINGS: u32 = 8;

    pub fn allowed(&mut self) -> bool {
        let allowed = self.skip == 0;
        self.skip = self.skip.saturating_sub(1);
        allowed
    }

    pub fn ended(&mut self, paid_off: bool) {
        self.misses = if paid_off { 0 } else { (self.misses + 1).min(Self::MAX_DOUBLINGS) };
        self.skip = (1 << self.misses) - 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_program_that_has_hardly_run_is_excused_and_not_for_ever() {
        let (mut policy, start) = (StandbyPolicy::default(), Duration::from_secs(5));
        policy.taken(start, false);
        assert!(!policy.may_excuse(start + STANDBY_PERIOD));
        for _ in 0..StandbyPolicy::MAX_EXCUSED {
            assert!(policy.may_excuse(start + STANDBY_PERIOD / 2));
            policy.taken(start, true);
        }
        assert!(!policy.may_excuse(start));
    }
}
