//! When the polls of a CQ look at the links, and when they let others have the processor.
//!
//! Looking at the links takes several times as long as looking at a CQ's own rings, and on the wire it is a
//! system call. One look serves all CQs of the device.

use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use softverbs_link::Links;
use softverbs_link::progress::BUSY_POLLS;
use softverbs_os::{self as os, Padded};

/// While only rings have work and the program polls in a tight loop, so many polls leave the links out.
const POLLS_WITHOUT_GLANCE: i32 = 128;
/// In a tight loop, that many polls take less than this.
const TIGHT_LOOP_NANOS: u64 = 10_000;

/// After so many fruitless glances, some microseconds, whoever we wait for may need the processor.
const MIN_GLANCES_PER_YIELD: u32 = 32;
const MAX_GLANCES_PER_YIELD: u32 = 1024;
/// A yield that is over sooner has found nobody waiting.
const IDLE_YIELD: Duration = Duration::from_micros(3);
/// The longer others have kept the processor, the longer we keep it: by one glance for each so much.
const YIELD_PER_GLANCE: Duration = Duration::from_micros(2);

/// What the CQs of a device tell each other. Counts that coincide may be lost.
#[derive(Default)]
pub(crate) struct DeviceGlances {
    count: Padded<AtomicU32>,
    /// How often a CQ has taken completions from its rings between two of its glances.
    fruitful_periods: AtomicU32,
}

/// One CQ's part.
#[derive(Default)]
pub(crate) struct Glances {
    /// Counts polls down. Once it is no longer positive, an empty poll glances.
    until_due: AtomicI32,
    is_fruitful: AtomicBool,
    /// The device's counts as they were at the last glance.
    count: AtomicU32,
    fruitful_periods: AtomicU32,
    /// When the last glance was with the rings busy, in nanoseconds.
    glanced_at: AtomicU64,
    /// The glances in a row that have found nothing, and how many lead to a yield.
    fruitless: AtomicU32,
    per_yield: AtomicU32,
}

/// Whether a poll should glance.
#[derive(Clone, Copy)]
pub(crate) struct Due(i32);

impl Due {
    #[inline(always)]
    pub fn if_empty(self) -> bool {
        self.0 <= 0
    }

    /// Even a CQ that is never empty must have the links read now and then.
    #[inline(always)]
    pub fn in_any_case(self) -> bool {
        self.0 <= -BUSY_POLLS.cast_signed()
    }
}

/// Stores `new`, and returns what was there. Only one thread should be doing so.
#[inline(always)]
fn replace(word: &AtomicU32, new: u32) -> u32 {
    let old = word.load(Relaxed);
    word.store(new, Relaxed);
    old
}

impl Glances {
    #[inline(always)]
    pub fn begin_poll(&self) -> Due {
        let until_due = self.until_due.load(Relaxed).saturating_sub(1);
        self.until_due.store(until_due, Relaxed);
        Due(until_due)
    }

    #[inline(always)]
    pub fn note_fruitful_poll(&self) {
        self.is_fruitful.store(true, Relaxed);
    }

    /// Looks at the links, unless a poll of another CQ has since this one's last glance. So a program that
    /// polls several CQs in turn looks once in each round. Returns whether there was any work.
    pub fn glance(&self, (device, links): (&DeviceGlances, &Links), has_rings: bool) -> bool {
        let count = device.count.load(Relaxed);
        let looks = replace(&self.count, count) == count;
        if looks {
            device.count.store(count.wrapping_add(1), Relaxed);
            self.count.store(count.wrapping_add(1), Relaxed);
        }
        let (worked, is_fruitful) = (looks && links.glance(), self.is_fruitful.load(Relaxed));
        self.is_fruitful.store(false, Relaxed);

        let mut periods = device.fruitful_periods.load(Relaxed);
        if is_fruitful && has_rings {
            periods = periods.wrapping_add(1);
            device.fruitful_periods.store(periods, Relaxed);
        }
        let rings_are_busy = replace(&self.fruitful_periods, periods) != periods;
        let skips = rings_are_busy && !worked && self.is_in_tight_loop();
        self.until_due.store(if skips { POLLS_WITHOUT_GLANCE } else { 0 }, Relaxed);

        let fruitless = self.fruitless.load(Relaxed).saturating_add(looks.into());
        let is_busy = worked || is_fruitful || rings_are_busy;
        self.fruitless.store(if is_busy { 0 } else { fruitless }, Relaxed);
        worked
    }

    fn is_in_tight_loop(&self) -> bool {
        let (now, before) = (os::now().as_nanos(), self.glanced_at.load(Relaxed));
        self.glanced_at.store(now, Relaxed);
        now.wrapping_sub(before) < TIGHT_LOOP_NANOS
    }

    /// Lets others have the processor if glances have long been fruitless. Returns whether it has.
    #[inline]
    pub fn yields(&self) -> bool {
        let is_due =
            self.fruitless.load(Relaxed) >= self.per_yield.load(Relaxed).max(MIN_GLANCES_PER_YIELD);
        if is_due {
            let began = os::now();
            os::sched::yield_now();
            self.per_yield.store(glances_per_yield(os::now() - began), Relaxed);
            self.fruitless.store(0, Relaxed);
        }
        is_due
    }
}

/// Programs that share a processor and wait for each other give it back soon, and gain by early yields.
/// A program that only computes keeps it for a whole time slice.
fn glances_per_yield(last_yield: Duration) -> u32 {
    if last_yield < IDLE_YIELD {
        return MAX_GLANCES_PER_YIELD;
    }
    (last_yield.as_nanos() / YIELD_PER_GLANCE.as_nanos()).min(MAX_GLANCES_PER_YIELD.into()) as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn yields_come_early_only_beside_programs_that_soon_give_the_processor_back() {
        let counts = [1, 100, 3000].map(|micros| glances_per_yield(Duration::from_micros(micros)));
        assert_eq!(counts, [MAX_GLANCES_PER_YIELD, 50, MAX_GLANCES_PER_YIELD]);
    }
}
