//! Whether a receiver's senders do better by taking turns than by having equal shares.
//!
//! Senders that share a processor pay for each grant with a change of process, so they gain from
//! large windows in turn. Senders that are limited by their own links or programs lose by it. The
//! receiver cannot see which kind it has, so it tries.

use std::time::Duration;

use crate::time::Time;

const PERIOD: Duration = Duration::from_millis(16);
/// After so many periods, what turns are compared with is measured anew.
const MAX_PERIODS: u32 = 64;
/// Each trial that fails doubles the periods until the next, this many times at most.
const MAX_FAILURES: u32 = 8;

#[derive(Clone, Copy, Debug)]
enum Phase {
    Shares {
        periods_left: u32,
    },
    /// `baseline` is what was spent in a period of shares. A period that pays excuses the next one.
    Turns {
        baseline: u64,
        periods: u32,
        is_excused: bool,
    },
}

#[derive(Debug)]
pub(super) struct TurnPolicy {
    phase: Phase,
    failures: u32,
    began: Time,
    spent: u64,
}

impl Default for TurnPolicy {
    fn default() -> Self {
        let phase = Phase::Shares { periods_left: 0 };
        Self { phase, failures: 0, began: Time::default(), spent: 0 }
    }
}

impl TurnPolicy {
    pub fn takes_turns(&self) -> bool {
        matches!(self.phase, Phase::Turns { .. })
    }

    /// One of many senders has used up a window of `spent`, out of a pool of `pool`.
    pub fn note(&mut self, now: Time, spent: u32, pool: u32) {
        self.spent += u64::from(spent);
        let elapsed = now - self.began;
        if elapsed < PERIOD {
            return;
        }
        let spent = u128::from(std::mem::take(&mut self.spent)) * PERIOD.as_nanos();
        let (spent, is_busy) = ((spent / elapsed.as_nanos()) as u64, elapsed < 2 * PERIOD);
        let pays = |baseline| spent >= baseline + baseline / 4;
        self.began = now;
        self.phase = match self.phase {
            Phase::Shares { periods_left: 0 } if is_busy && spent >= 2 * u64::from(pool) => {
                Phase::Turns { baseline: spent, periods: 0, is_excused: false }
            }
            Phase::Shares { periods_left } => {
                Phase::Shares { periods_left: periods_left.saturating_sub(1) }
            }
            Phase::Turns { baseline, periods: periods @ ..MAX_PERIODS, is_excused }
                if is_excused || pays(baseline) =>
            {
                self.failures = 0;
                Phase::Turns { baseline, periods: periods + 1, is_excused: pays(baseline) }
            }
            Phase::Turns { periods, .. } => {
                self.failures = (self.failures + u32::from(periods == 0)).min(MAX_FAILURES);
                Phase::Shares { periods_left: (1 << self.failures) - 1 }
            }
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In how many of 10,000 milliseconds the senders take turns, if each way spends so many pools in one.
    fn time_in_turns(by_shares: u32, by_turns: u32) -> usize {
        let mut policy = TurnPolicy::default();
        let millisecond = |&nth: &u64| {
            let pools = if policy.takes_turns() { by_turns } else { by_shares };
            policy.note(Time::default() + Duration::from_millis(nth), pools << 20, 1 << 20);
            policy.takes_turns()
        };
        (1..=10_000).filter(millisecond).count()
    }

    #[test]
    fn turns_are_kept_only_while_they_pay() {
        assert!(time_in_turns(1, 2) > 9700);
        assert!((1..200).contains(&time_in_turns(2, 2)));
        assert!((1..200).contains(&time_in_turns(8, 1)));
        assert_eq!(time_in_turns(0, 1), 0);
    }
}
