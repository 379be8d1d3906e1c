//! What the programs have in common.

use std::fmt::Debug;

use anyhow::{Result, bail};

use crate::compare::testbed::Turn;

pub const MIB: f64 = 1048576.0;

pub trait Program: Debug {
    /// Runs the program once, and returns its figure.
    fn measure(&self, turn: &Turn) -> Result<f64>;
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Metric {
    /// The median latency in microseconds: one way, but there and back for a Read.
    Latency,
    /// MiB a second.
    Bandwidth,
    /// Millions of messages a second.
    Rate,
}

/// Returns the figure that `pick` finds among the words of a line. Exactly one line must have one,
/// so that a change in a program's output is noticed.
pub fn figure_in(output: &str, pick: impl Fn(&[&str]) -> Option<f64>) -> Result<f64> {
    let figures = output.lines().filter_map(|line| pick(&Vec::from_iter(line.split_whitespace())));
    match figures.collect::<Vec<_>>()[..] {
        [figure] if figure.is_finite() => Ok(figure),
        _ => bail!("expected one figure in:\n{}", output.trim_end()),
    }
}

/// The number in a column, counting from 0.
pub fn column(words: &[&str], index: usize) -> Option<f64> {
    words.get(index)?.parse().ok()
}

/// The figure on the line `NAME FIGURE`.
pub fn named_figure(output: &str, name: &str) -> Result<f64> {
    figure_in(output, |words| column(words, 1).filter(|_| words[0] == name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn there_must_be_one_finite_figure() {
        assert_eq!(named_figure("us_each 3.5\n\nus -2e-3\n", "us").unwrap(), -0.002);
        for output in ["", "us\n", "us 1\nus 2\n", "us -nan\n", "us inf\n"] {
            assert!(named_figure(output, "us").is_err(), "{output}");
        }
    }
}
