//! Debian's perftest, on softverbs or on the kernel's devices.

use anyhow::Result;

use super::program::{Metric, Program, column, figure_in};
use crate::compare::testbed::{KernelDevice, PORT, Turn};
use crate::system::Line;

#[derive(Clone, Copy, Debug)]
pub enum Operation {
    Send,
    Write,
    Read,
    Atomic,
}

impl Operation {
    /// Its name in the names of perftest's programs.
    pub fn name(self) -> &'static str {
        match self {
            Operation::Send => "send",
            Operation::Write => "write",
            Operation::Read => "read",
            Operation::Atomic => "atomic",
        }
    }
}

/// The RDMA stacks under the two sides.
#[derive(Clone, Copy, Debug)]
enum Stacks {
    Softverbs,
    Kernel(KernelDevice),
    /// The server is on the kernel's rxe, and the client on softverbs.
    SoftverbsToRxe,
}

#[derive(Clone, Debug)]
pub struct Perftest {
    metric: Metric,
    operation: Operation,
    bytes: u32,
    count: u32,
    stacks: Stacks,
    softverbs_options: String,
    flags: String,
    is_tail: bool,
}

pub fn perftest(metric: Metric, operation: Operation, bytes: u32, count: u32) -> Perftest {
    let (softverbs_options, flags) = Default::default();
    Perftest {
        metric,
        operation,
        bytes,
        count,
        stacks: Stacks::Softverbs,
        softverbs_options,
        flags,
        is_tail: false,
    }
}

impl Perftest {
    /// Adds options of `softverbs run`.
    pub fn options(self, options: &str) -> Self {
        Self { softverbs_options: format!("{} {options}", self.softverbs_options), ..self }
    }

    /// Adds options of perftest, on both sides.
    pub fn flags(self, flags: &str) -> Self {
        Self { flags: format!("{} {flags}", self.flags), ..self }
    }

    /// An iWARP connection can be made only through rdma_cm.
    pub fn iwarp(self) -> Self {
        self.options("--transport iwarp").flags("-R")
    }

    /// Takes the 99th percentile of a latency, in place of its median.
    pub fn tail(self) -> Self {
        Self { is_tail: true, ..self }
    }

    pub fn on_kernel(self, device: KernelDevice) -> Self {
        Self { stacks: Stacks::Kernel(device), ..self }
    }

    pub fn against_rxe(self) -> Self {
        Self { stacks: Stacks::SoftverbsToRxe, ..self }
    }

    /// perftest prints zeros when it has failed to time its clock, and they are no figure.
    fn parse(&self, output: &str) -> Result<f64> {
        let index = match self.metric {
            Metric::Bandwidth => 3,
            Metric::Latency if self.is_tail => 7,
            Metric::Latency | Metric::Rate => 4,
        };
        figure_in(output, |words| {
            let is_result = column(words, 0)? == f64::from(self.bytes);
            column(words, index).filter(|figure| is_result && *figure > 0.0)
        })
    }
}

impl Program for Perftest {
    fn measure(&self, turn: &Turn) -> Result<f64> {
        const RXE: &str = "-d rxe0 -x 1";
        let Self { bytes, count, flags, .. } = self;
        let kind = if self.metric == Metric::Latency { "lat" } else { "bw --noPeak" };
        let name = self.operation.name();
        // An atomic has one size, which perftest refuses to be told.
        let size = if matches!(self.operation, Operation::Atomic) {
            String::new()
        } else {
            format!("-s {bytes}")
        };
        let line = Line::new(format!("ib_{name}_{kind} -F -p {PORT} {size} -n {count} {flags}"));
        let ours = turn.run(&self.softverbs_options).then(&line);
        let both = |line: Line| (line.clone(), line);
        let (server, client) = match self.stacks {
            Stacks::Softverbs => both(ours),
            Stacks::Kernel(KernelDevice::Rxe) => both(line.words(RXE)),
            Stacks::Kernel(KernelDevice::Siw) => both(line.words("-d siw0 -R")),
            Stacks::SoftverbsToRxe => (line.words(RXE), ours.words("-x 0")),
        };
        self.parse(&turn.client_output(&server, &client.arg(&turn.address))?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LATENCY: &str = "\
 Mtu             : 4096[B]
 #bytes #iterations    t_min[usec]    t_max[usec]  t_typical[usec]    t_avg[usec]    t_stdev[usec]
 8       1000          0.52           14.27        0.66     \t       0.71        \t0.43
";
    const BANDWIDTH: &str = "\
 #bytes     #iterations    BW peak[MB/sec]    BW average[MB/sec]   MsgRate[Mpps]
 8          1000             0.00               38.91  \t\t   5.100271
";

    fn parse(metric: Metric, bytes: u32, output: &str) -> Option<f64> {
        perftest(metric, Operation::Send, bytes, 1000).parse(output).ok()
    }

    #[test]
    fn each_metric_has_its_column() {
        assert_eq!(parse(Metric::Latency, 8, LATENCY), Some(0.66));
        assert_eq!(parse(Metric::Bandwidth, 8, BANDWIDTH), Some(38.91));
        assert_eq!(parse(Metric::Rate, 8, BANDWIDTH), Some(5.100271));
    }

    #[test]
    fn zeros_and_other_sizes_are_no_figure() {
        assert_eq!(parse(Metric::Bandwidth, 8, " 8 1000 0.00 0.00 0.000000\n"), None);
        assert_eq!(parse(Metric::Bandwidth, 16, BANDWIDTH), None);
    }
}
