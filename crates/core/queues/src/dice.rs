//! The decisions of `--shake`, which depend only on a seed and on how many came before.

use std::time::Duration;

/// Each object draws its longest delay from these, so that some are prompt and overtake the others.
const LONGEST_DELAYS: [Duration; 4] = [
    Duration::from_micros(100),
    Duration::from_millis(1),
    Duration::from_millis(4),
    Duration::from_millis(12),
];
/// An object's first occasions are mostly delayed. Later ones are so ever more seldom, and briefly,
/// or a long test would never end.
const EARLY_OCCASIONS: u64 = 32;
/// Each further object starts one occasion later, for a test may also be long by making many.
const EARLY_OBJECTS: u64 = 256;
const RAREST_DELAY: u64 = 128;
const LONGEST_LATER_DELAY: Duration = Duration::from_millis(1);

/// One step of SplitMix64.
pub fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ value >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ value >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ value >> 31
}

/// One object's sequence of decisions.
#[derive(Debug)]
pub struct Dice {
    state: u64,
    occasions: u64,
    longest: Duration,
}

impl Dice {
    pub fn new(seed: u64) -> Self {
        let state = mix(seed);
        Self { state, occasions: 0, longest: LONGEST_DELAYS[state as usize % LONGEST_DELAYS.len()] }
    }

    /// For an object that follows so many others.
    pub fn after(self, objects: u64) -> Self {
        Self { occasions: objects.saturating_sub(EARLY_OBJECTS), ..self }
    }

    pub fn roll(&mut self) -> u64 {
        self.state = mix(self.state);
        self.state
    }

    /// Counts an occasion, and says for how long it is to be put off, if at all.
    pub fn delay(&mut self) -> Option<Duration> {
        self.occasions += 1;
        let sides = self.occasions.clamp(EARLY_OCCASIONS, EARLY_OCCASIONS * RAREST_DELAY);
        if self.occasions > EARLY_OCCASIONS {
            self.longest = self.longest.min(LONGEST_LATER_DELAY);
        }
        let is_delayed = self.roll() % sides < EARLY_OCCASIONS * 3 / 4;
        is_delayed.then(|| self.longest * (4 + self.roll() as u32 % 13) / 16)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn delays(seed: u64, count: usize) -> Vec<Option<Duration>> {
        let mut dice = Dice::new(seed);
        std::iter::repeat_with(|| dice.delay()).take(count).collect()
    }

    #[test]
    fn the_seed_alone_decides_and_a_long_run_is_seldom_delayed() {
        assert_eq!(delays(7, 100), delays(7, 100));
        assert_ne!(delays(7, 100), delays(8, 100));
        for seed in 0..8 {
            let total: Duration = delays(seed, 100_000).into_iter().flatten().sum();
            assert!((Duration::from_millis(10)..Duration::from_secs(1)).contains(&total));
        }
    }
}
