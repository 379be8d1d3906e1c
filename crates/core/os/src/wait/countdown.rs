//! A time limit for an answer from another process of this host.

use std::os::fd::AsFd;
use std::time::Duration;

use rustix::event::PollFlags;
use softverbs_proto::time::Time;

use super::poll_one;
use crate::now;

/// The longest single wait. Of the time between two looks, no more than twice this counts.
const STEP: Duration = Duration::from_millis(250);

/// Counts only the time in which this process has been able to run.
///
/// The clock goes on while a container or a virtual machine is paused. The process that we wait for
/// was then paused too, and must not be taken for dead as soon as both resume.
#[derive(Debug)]
pub struct Countdown {
    left: Duration,
    looked_at: Time,
}

impl Countdown {
    pub fn new(limit: Duration) -> Self {
        Self { left: limit, looked_at: now() }
    }

    fn has_run_out_at(&mut self, now: Time) -> bool {
        let elapsed = now - std::mem::replace(&mut self.looked_at, now);
        self.left = self.left.saturating_sub(elapsed.min(2 * STEP));
        self.left.is_zero()
    }

    /// Call it at least four times a second.
    pub fn has_run_out(&mut self) -> bool {
        self.has_run_out_at(now())
    }

    /// Waits until `fd` has one of `events` or an error. Returns `false` if the time runs out first.
    pub fn wait_for(&mut self, fd: impl AsFd, events: PollFlags) -> bool {
        while !self.has_run_out() {
            if poll_one(&fd, events, Some(self.left.min(STEP))).is_ok_and(|it| !it.is_empty()) {
                return true;
            }
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_counts_for_little_and_the_time_around_it_in_full() {
        let mut countdown = Countdown::new(Duration::from_secs(2));
        let resumed = countdown.looked_at + Duration::from_secs(3600);
        let steps = (0..).take_while(|&step| !countdown.has_run_out_at(resumed + STEP * step));
        assert_eq!(steps.count(), 6);
    }
}
