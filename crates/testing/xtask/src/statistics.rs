//! Medians and ranges.

use serde::Serialize;

/// The samples of one measurement, in the order in which they were taken.
#[derive(Debug, PartialEq, Serialize)]
pub struct Summary {
    pub median: f64,
    pub min: f64,
    pub max: f64,
    pub samples: Vec<f64>,
}

impl Summary {
    /// There must be at least one sample.
    pub fn of(samples: Vec<f64>) -> Self {
        let mut sorted = samples.clone();
        sorted.sort_by(f64::total_cmp);
        let count = sorted.len();
        let median = sorted[(count - 1) / 2].midpoint(sorted[count / 2]);
        Self { median, min: sorted[0], max: sorted[count - 1], samples }
    }

    /// Divides sample by sample, since a machine's speed changes less within a round than between
    /// rounds. A divisor is kept above zero so that the ratio is a number that JSON can hold.
    pub fn ratio_to(&self, other: &Self) -> Self {
        let pairs = self.samples.iter().zip(&other.samples);
        Self::of(pairs.map(|(ours, theirs)| ours / theirs.max(1e-9)).collect())
    }
}

/// The middle sample, or the lower of the two middle ones.
pub fn low_median(samples: &[u64]) -> Option<u64> {
    let mut sorted = samples.to_vec();
    sorted.sort_unstable();
    sorted.get(sorted.len().checked_sub(1)? / 2).copied()
}

/// Quarter `number` of the samples, counting from 1.
pub fn quarter(samples: &[u64], number: usize) -> &[u64] {
    let boundary = |quarters: usize| (samples.len() * quarters).div_ceil(4);
    &samples[boundary(number - 1)..boundary(number)]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_summary_keeps_the_order_of_its_samples() {
        let samples = vec![4.0, 1.0, 9.0, 2.0];
        let expected = Summary { median: 3.0, min: 1.0, max: 9.0, samples: samples.clone() };
        assert_eq!(Summary::of(samples), expected);
        assert_eq!(Summary::of(vec![5.0, -1.0, 2.0]).median, 2.0);
        assert_eq!(Summary::of(vec![7.0]).median, 7.0);
    }

    #[test]
    fn the_ratio_is_the_median_of_the_ratios_of_the_rounds() {
        let (ours, theirs) = (Summary::of(vec![1.0, 4.0, 9.0]), Summary::of(vec![1.0, 8.0, 3.0]));
        assert_eq!(ours.ratio_to(&theirs).median, 1.0);
        assert!(ours.ratio_to(&Summary::of(vec![0.0; 3])).max.is_finite());
    }

    #[test]
    fn the_low_median_is_a_sample() {
        assert_eq!(low_median(&[9, 1, 5, 3]), Some(3));
        assert_eq!(low_median(&[9, 1, 5]), Some(5));
        assert_eq!(low_median(&[]), None);
    }

    #[test]
    fn the_quarters_hold_every_sample_once() {
        for count in 0..10 {
            let samples = Vec::from_iter(0..count);
            assert_eq!([1, 2, 3, 4].map(|number| quarter(&samples, number)).concat(), samples);
        }
        assert_eq!(quarter(&[1, 2, 3, 4, 5, 6, 7, 8], 2), [3, 4]);
    }
}
