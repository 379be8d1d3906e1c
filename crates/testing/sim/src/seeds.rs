//! Running a schedule for many seeds, and the random choices that schedules share.

use std::ops::RangeInclusive;
use std::time::Duration;
use std::{env, thread};

use fastrand::Rng;
use softverbs_wire::{Mtu, Psn};

const FULL_FACTOR: u64 = 30;

/// The seed of the one schedule to run, if there is one.
pub(crate) fn replayed() -> Option<u64> {
    let seed = env::var("SOFTVERBS_SEED").ok()?;
    Some(seed.parse().expect("SOFTVERBS_SEED must be a number"))
}

struct Running(u64);

impl Drop for Running {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("to replay this schedule, run its test with SOFTVERBS_SEED={}", self.0);
        }
    }
}

/// Runs `schedule` for `count` seeds, and names the one that fails.
pub fn for_each_seed(count: u64, mut schedule: impl FnMut(&mut Rng)) {
    let full = env::var("SOFTVERBS_FULL").is_ok_and(|value| value == "1");
    let count = if full { count * FULL_FACTOR } else { count };
    for seed in replayed().map_or(0..=count - 1, |seed| seed..=seed) {
        let _running = Running(seed);
        schedule(&mut Rng::with_seed(seed));
    }
}

pub fn micros(rng: &mut Rng, range: RangeInclusive<u64>) -> Duration {
    Duration::from_micros(rng.u64(range))
}

pub fn random_mtu(rng: &mut Rng) -> Mtu {
    Mtu::from_code(rng.u32(1..=5)).expect("there are five codes")
}

/// Mostly just short of the wrap, or of the point where the sign bit changes.
pub fn random_psn(rng: &mut Rng) -> Psn {
    Psn::new(match rng.u8(..4) {
        0 => rng.u32(..),
        1 => (1 << 23) - rng.u32(..20),
        _ => (1 << 24) - rng.u32(..20),
    })
}
