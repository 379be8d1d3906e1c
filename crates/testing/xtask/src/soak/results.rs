//! What the processes of one link have done, and what the survivor has held meanwhile.

use crate::statistics::quarter;

/// What processes have reported, in a line for each attempt to connect.
#[derive(Debug, Default, PartialEq)]
pub struct Tally {
    pub rounds: u64,
    pub whole: u64,
    pub broken: u64,
    pub refused: u64,
}

impl Tally {
    pub fn of(output: &str) -> Self {
        let mut tally = Self::default();
        for (rounds, outcome) in output.lines().filter_map(|line| line.split_once(' ')) {
            let Ok(rounds) = rounds.parse::<u64>() else { continue };
            match outcome {
                "whole" => tally.whole += 1,
                "broken" => tally.broken += 1,
                "refused" => tally.refused += 1,
                _ => continue,
            }
            tally.rounds += rounds;
        }
        tally
    }
}

/// Samples of a resource that the survivor holds.
#[derive(Default)]
pub struct Usage(pub Vec<u64>);

impl Usage {
    /// The lowest samples of the second and the last quarter, since others have caught connections
    /// in use. Caches are still filling in the first quarter.
    fn early_and_late(&self) -> [Option<u64>; 2] {
        [2, 4].map(|number| quarter(&self.0, number).iter().copied().min())
    }

    pub fn has_grown(&self, tolerance: u64) -> bool {
        matches!(self.early_and_late(), [Some(early), Some(late)] if late > early + tolerance)
    }

    pub fn cell(&self) -> String {
        let text = |least: Option<u64>| least.map(|it| it.to_string()).unwrap_or_default();
        self.early_and_late().map(text).join(", ")
    }
}

/// The requests that a file of counters says were served in rings of QPs' own, and the bytes that
/// were copied by reference.
pub fn promoted(counters: &str) -> [u64; 2] {
    let lines: Vec<serde_json::Value> = counters.lines().flat_map(serde_json::from_str).collect();
    ["requests_served", "bytes_by_reference"]
        .map(|name| lines.iter().filter_map(|line| line["promoted"][name].as_u64()).sum())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_lines_about_connections_are_counted() {
        let output = "12 whole\n3 broken\nsoftverbs: whole\n7 other\n0 refused\n5 whole\n";
        assert_eq!(Tally::of(output), Tally { rounds: 20, whole: 2, broken: 1, refused: 1 });
    }

    #[test]
    fn growth_in_the_first_quarter_does_not_count() {
        assert!(!Usage(vec![1, 1, 50, 50, 90, 90, 54, 99]).has_grown(4));
        assert!(Usage(vec![50, 50, 50, 99, 50, 50, 55, 55]).has_grown(4));
        assert_eq!(Usage(vec![7, 8]).cell(), ", ");
    }
}
