//! A QP's reaction to congestion notifications (IBTA A17.9.3), which the specification leaves open.
//!
//! It limits a rate and not a window, since UC and the responses to a Read have no window.

use std::time::Duration;

use crate::time::Time;

const PERIOD: Duration = Duration::from_micros(250);
/// Packets in a period: more than a socket can send, so the limit ends here.
const UNLIMITED: u32 = 1024;

/// A period with a notification takes a quarter off the rate, and one without adds a sixteenth.
#[derive(Debug)]
pub struct Throttle {
    /// Packets in each period, and how many more may go in this one.
    rate: u32,
    left: u32,
    period_start: Time,
    is_notified: bool,
}

impl Throttle {
    pub fn new(now: Time) -> Self {
        Self { rate: UNLIMITED / 2, left: UNLIMITED / 2, period_start: now, is_notified: false }
    }

    pub fn on_notification(&mut self, now: Time) {
        self.advance(now);
        if !std::mem::replace(&mut self.is_notified, true) {
            self.rate = (self.rate * 3 / 4).max(1);
            self.left = self.left.min(self.rate);
        }
    }

    /// When the next packet may go, unless it may now.
    pub fn wait(&mut self, now: Time) -> Option<Time> {
        self.advance(now);
        (self.left == 0).then(|| self.period_start + PERIOD)
    }

    /// Counts a packet, and returns whether it was the period's last.
    pub fn spend(&mut self) -> bool {
        self.left = self.left.saturating_sub(1);
        self.left == 0
    }

    pub const fn is_over(&self) -> bool {
        self.rate >= UNLIMITED
    }

    fn advance(&mut self, now: Time) {
        let periods = (now - self.period_start).as_nanos() / PERIOD.as_nanos();
        if periods == 0 {
            return;
        }
        for _ in u128::from(std::mem::take(&mut self.is_notified))..periods {
            if self.is_over() {
                break;
            }
            self.rate += self.rate.div_ceil(16);
        }
        (self.left, self.period_start) = (self.rate, now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn notifications_slow_a_qp_to_a_crawl_and_it_recovers_without_them() {
        let (mut now, mut throttle) = (Time::default(), Throttle::new(Time::default()));
        let mut period = |notifications: u32| {
            (0..notifications).for_each(|_| throttle.on_notification(now));
            let mut packets = 0;
            while throttle.wait(now).is_none() {
                throttle.spend();
                packets += 1;
            }
            now = now + PERIOD;
            packets
        };
        assert_eq!([period(1), period(50), period(0), period(0)], [384, 288, 288, 306]);
        assert_eq!((0..30).map(|_| period(1)).last(), Some(1));
        assert!((0..100).any(|_| period(0) >= UNLIMITED));
    }
}
