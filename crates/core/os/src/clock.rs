//! The monotonic clock.

use rustix::time::{ClockId, clock_gettime};
use softverbs_proto::time::Time;

#[inline]
pub fn now() -> Time {
    let time = clock_gettime(ClockId::Monotonic);
    Time::from_nanos(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
}

/// Sleeps, perhaps for less if a signal comes.
pub fn sleep(time: std::time::Duration) {
    let _ = rustix::thread::nanosleep(&time.try_into().unwrap_or_default());
}
