//! This project's own programs: `softverbs bench`, and C programs from `crates/cli/tests`.

use std::time::Instant;

use anyhow::{Context, Result};
use serde_json::Value;

use super::program::{MIB, Program, named_figure};
use crate::compare::testbed::{Cpus, PORT, TIMEOUT, Turn};
use crate::system::{Line, Process};

/// One of the peak figures of `softverbs bench`.
#[derive(Clone, Copy, Debug)]
pub enum Bench {
    WriteLatency,
    WriteBandwidth,
    WriteRate,
    SendLatency,
    SendRate,
}

impl Bench {
    fn parse(self, output: &str) -> Result<f64> {
        let (key, divisor) = match self {
            Bench::WriteLatency => ("write_one_way_us", 1.0),
            Bench::WriteBandwidth => ("write_bytes_per_second", MIB),
            Bench::WriteRate => ("writes_per_second", 1e6),
            Bench::SendLatency => ("send_one_way_us", 1.0),
            Bench::SendRate => ("sends_per_second", 1e6),
        };
        let report = serde_json::from_str::<Value>(output).ok();
        let figure = report.and_then(|report| report["peak"][key].as_f64());
        Ok(figure.with_context(|| format!("no {key} in:\n{output}"))? / divisor)
    }
}

impl Program for Bench {
    fn measure(&self, turn: &Turn) -> Result<f64> {
        let (bench, address) = (turn.softverbs("bench"), &turn.address);
        let server = bench.words(format!("--server {address}:{PORT}"));
        let client = bench.words(format!("--client {address}:{PORT} --millis 30 --json"));
        self.parse(&turn.client_output(&server, &client)?)
    }
}

/// Millions of RDS messages or Writes of 64 bytes a second.
#[derive(Clone, Copy, Debug)]
pub enum RdsRate {
    Messages,
    NormalWrites,
    SilentWrites,
}

impl Program for RdsRate {
    fn measure(&self, turn: &Turn) -> Result<f64> {
        let case = match self {
            RdsRate::Messages => "message_rate",
            RdsRate::NormalWrites => "normal_rate",
            RdsRate::SilentWrites => "silent_rate",
        };
        let program = turn.run("").then(&turn.testbed.workspace.compile("rds", "-D_GNU_SOURCE")?);
        let address = &turn.address;
        let side = |side| {
            program.words(format!("{side} {address} {address} {PORT} --count 200000 {case}"))
        };
        named_figure(&turn.client_output(&side("server"), &side("client"))?, "rate")
    }
}

/// The MiB a second that so many processes write to one, in total.
#[derive(Clone, Copy, Debug)]
pub struct Incast {
    pub senders: u32,
    pub options: &'static str,
}

impl Program for Incast {
    fn measure(&self, turn: &Turn) -> Result<f64> {
        let flags = "-D_GNU_SOURCE -pthread -libverbs -lrdmacm";
        let program = turn.testbed.workspace.compile("programs/incast.c", flags)?;
        let side = |role| {
            turn.run(self.options).then(&program).words(format!("{role} {} {PORT}", turn.address))
        };
        let senders = side("send").words(format!("{} 1 500", self.senders));
        named_figure(&turn.client_output(&side("receive"), &senders)?, "total")
    }
}

/// The MiB a second that a socket carries, with a copy and a checksum at each end and no protocol.
#[derive(Clone, Copy, Debug)]
pub struct BareStream {
    /// `udp` or `tcp`.
    pub protocol: &'static str,
    /// `copied` or `lent`: how the kernel gets the bytes.
    pub pages: &'static str,
}

impl Program for BareStream {
    fn measure(&self, turn: &Turn) -> Result<f64> {
        let (Self { protocol, pages }, flags) = (self, "-D_GNU_SOURCE -march=native");
        let program = turn.testbed.workspace.compile("programs/bare_stream.c", flags)?;
        let side =
            |role| program.words(format!("{role} {protocol} {pages} {} {PORT}", turn.address));
        named_figure(&turn.client_output(&side("receive"), &side("send"))?, "total")
    }
}

/// The MiB a second that two processors copy between two processes in messages of this many bytes,
/// doing nothing else.
#[derive(Clone, Copy, Debug)]
pub struct SplitCopy(pub u32);

impl Program for SplitCopy {
    fn measure(&self, turn: &Turn) -> Result<f64> {
        let program =
            turn.testbed.workspace.compile("programs/split_copy.c", "-D_GNU_SOURCE -pthread")?;
        let Cpus { server, client } = turn.testbed.cpus;
        named_figure(&program.words(format!("{} {client} {server}", self.0)).run()?, "total")
    }
}

/// One figure of a case of `crates/cli/tests/scale`. A case runs once in each round, however many
/// rows take a figure from it.
#[derive(Clone, Debug)]
pub struct Scale {
    pub case: &'static str,
    pub size: u32,
    pub figure: String,
}

impl Program for Scale {
    fn measure(&self, turn: &Turn) -> Result<f64> {
        let Self { case, size, figure } = self;
        let output = turn.testbed.once(format!("scale {case} {size} {}", turn.round), || {
            let flags = "-D_GNU_SOURCE -pthread -libverbs -lrdmacm";
            let program = turn.testbed.workspace.compile("scale", flags)?;
            let Cpus { server, client } = turn.testbed.cpus;
            let run = Line::new(format!("taskset -c {server},{client}")).then(&turn.run(""));
            Process::start(&run.then(&program).words(format!("{case} {size}")))?.finish(2 * TIMEOUT)
        })?;
        named_figure(&output, figure)
    }
}

/// The seconds that a cluster of this many hosts takes to start, run `true` and end.
#[derive(Clone, Copy, Debug)]
pub struct ClusterStart(pub u8);

impl Program for ClusterStart {
    fn measure(&self, turn: &Turn) -> Result<f64> {
        let line = turn.softverbs("cluster").words(format!("--hosts {} -- true", self.0));
        let start = Instant::now();
        line.run().map(|_| start.elapsed().as_secs_f64())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bench_is_judged_by_its_peak() {
        let output = r#"{"sends_per_second": 1, "peak": {"sends_per_second": 4500000.0}}"#;
        assert_eq!(Bench::SendRate.parse(output).unwrap(), 4.5);
        assert!(Bench::WriteRate.parse(output).is_err());
        assert!(Bench::SendRate.parse("softverbs: no route").is_err());
    }
}
