//! Time as the state machines see it, and the specification's timer codes.

use std::ops::{Add, Sub};
use std::time::Duration;

/// A point on the caller's monotonic clock, real or simulated.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Time(u64);

impl Time {
    pub const fn from_nanos(nanos: u64) -> Self {
        Self(nanos)
    }

    pub const fn as_nanos(self) -> u64 {
        self.0
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, wait: Duration) -> Self {
        Self(self.0.saturating_add(u64::try_from(wait.as_nanos()).unwrap_or(u64::MAX)))
    }
}

impl Sub for Time {
    type Output = Duration;

    /// Zero if `earlier` is in fact later.
    fn sub(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

/// The wait that a five-bit time-out code stands for: 4.096 µs × 2^code.
pub const fn timeout_from_code(code: u8) -> Duration {
    Duration::from_nanos(4096 << (code & 31))
}

/// The wait that the five-bit timer code of an RNR NAK asks for (IBTA 9.7.5.2.8).
pub const fn rnr_wait_from_code(code: u8) -> Duration {
    // In units of 10 µs the codes run 1, 2, 3, 4, 6, 8, 12, ..., and 0 stands for 32.
    let units = match code & 31 {
        0 => 1 << 16,
        1 => 1,
        code if code % 2 == 0 => 1 << (code / 2),
        code => 3 << (code / 2 - 1),
    };
    Duration::from_micros(10 * units)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn codes_match_the_specification() {
        assert_eq!(timeout_from_code(14).as_millis(), 67);
        let waits = [0, 1, 2, 3, 5, 12, 30, 31].map(|code| rnr_wait_from_code(code).as_micros());
        assert_eq!(waits, [655_360, 10, 20, 30, 60, 640, 327_680, 491_520]);
    }
}
