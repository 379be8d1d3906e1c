//! `ucx_perftest`, without softverbs.

use anyhow::Result;

use super::program::{Metric, Program, column, figure_in};
use crate::compare::testbed::{PORT, Turn};
use crate::system::Line;

#[derive(Clone, Debug)]
pub struct Ucx {
    metric: Metric,
    test: &'static str,
    bytes: u32,
    count: u32,
    transports: &'static str,
}

/// A test, such as `tag_lat`, on UCX's shared memory.
pub fn ucx(metric: Metric, test: &'static str, bytes: u32, count: u32) -> Ucx {
    Ucx { metric, test, bytes, count, transports: "sm,self" }
}

impl Ucx {
    /// Sets `UCX_TLS`.
    pub fn transports(self, transports: &'static str) -> Self {
        Self { transports, ..self }
    }

    fn parse(&self, output: &str) -> Result<f64> {
        let (index, divisor) = match self.metric {
            Metric::Latency => (1, 1.0),
            Metric::Bandwidth => (5, 1.0),
            Metric::Rate => (7, 1e6),
        };
        figure_in(&output.replace("Final:", ""), |words| {
            let is_result = column(words, 0)? == f64::from(self.count);
            Some(column(words, index).filter(|_| is_result)? / divisor)
        })
    }
}

impl Program for Ucx {
    fn measure(&self, turn: &Turn) -> Result<f64> {
        let Self { test, bytes, count, transports, .. } = self;
        let server = Line::new(format!("env UCX_TLS={transports} ucx_perftest -p {PORT}"));
        let test = format!("-t {test} -s {bytes} -n {count} -w {} -f", count / 20);
        self.parse(&turn.client_output(&server, &server.arg(&turn.address).words(test))?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_metric_has_its_column_with_or_without_a_label() {
        let heading = "| # iterations | 50.0%ile | average | overall |  average |  overall |\n";
        let row = "   200000      0.321     0.335     0.336       22.77      22.71     2985074     2976190\n";
        for label in ["", "Final:"] {
            let output = format!("{heading}{label}{row}");
            let parse = |metric, count| ucx(metric, "tag_lat", 8, count).parse(&output).ok();
            assert_eq!(parse(Metric::Latency, 200_000), Some(0.321));
            assert_eq!(parse(Metric::Bandwidth, 200_000), Some(22.71));
            assert_eq!(parse(Metric::Rate, 200_000), Some(2.97619));
            assert_eq!(parse(Metric::Rate, 100_000), None);
        }
    }
}
