//! Programs that use ordinary sockets and files: iperf3, rstream, sockperf, qperf and dd.

use anyhow::Result;

use super::program::{MIB, Program, column, figure_in, named_figure};
use crate::compare::testbed::{PORT, TIMEOUT, Turn};
use crate::system::{Line, Process};

/// Whether a program runs under `softverbs run`, and with which options.
#[derive(Clone, Debug)]
pub enum Launch {
    Plain,
    Softverbs(String),
}

impl Launch {
    pub fn softverbs(options: impl Into<String>) -> Self {
        Launch::Softverbs(options.into())
    }

    fn prefix(&self, turn: &Turn) -> Line {
        match self {
            Launch::Plain => Line::default(),
            Launch::Softverbs(options) => turn.run(options),
        }
    }
}

/// The MiB/s of a TCP stream.
#[derive(Clone, Debug)]
pub struct Iperf3 {
    launch: Launch,
    /// The options that say when to stop, such as `-n 1G` or `-t 1`.
    amount: &'static str,
}

pub fn iperf3(launch: Launch, amount: &'static str) -> Iperf3 {
    Iperf3 { launch, amount }
}

/// With several streams, their sum comes last.
fn parse_iperf3(output: &str) -> Result<f64> {
    let total = output.lines().rfind(|line| line.ends_with("receiver")).unwrap_or(output);
    figure_in(total, |words| match words {
        [.., figure, "MBytes/sec", "receiver"] => figure.parse().ok(),
        _ => None,
    })
}

impl Program for Iperf3 {
    fn measure(&self, turn: &Turn) -> Result<f64> {
        let line = self.launch.prefix(turn).words(format!("iperf3 -p {PORT}"));
        let client = line.words(format!("-c {} {} -f M", turn.address, self.amount));
        parse_iperf3(&turn.client_output(&line.words("-s -1"), &client)?)
    }
}

/// The MiB/s of rdma-core's `rstream`, which sends so many bytes each way in turn.
#[derive(Clone, Copy, Debug)]
pub struct Rstream {
    pub bytes: u32,
    /// Such as `-T b` to block, or `-T s` for TCP.
    pub options: &'static str,
}

/// It gives its rate in units of 10⁹ bits a second.
fn parse_rstream(output: &str) -> Result<f64> {
    figure_in(output, |words| match words {
        ["custom", .., rate, _] => Some(rate.parse::<f64>().ok()? * 1e9 / 8.0 / MIB),
        _ => None,
    })
}

impl Program for Rstream {
    fn measure(&self, turn: &Turn) -> Result<f64> {
        let (Self { bytes, options }, address) = (self, &turn.address);
        let count = ((512 << 20) / bytes).min(20_000);
        let line = turn.run("").words(format!("rstream -p {PORT} -S {bytes} -C {count} -I 1"));
        let side = |role| line.words(format!("{role} {address} {options}"));
        parse_rstream(&turn.client_output(&side("-b"), &side("-s"))?)
    }
}

/// The thousands of small requests a second that an epoll loop answers on so many connections.
#[derive(Clone, Debug)]
pub struct EventLoop(pub Launch, pub u32);

impl Program for EventLoop {
    fn measure(&self, turn: &Turn) -> Result<f64> {
        let program = turn.testbed.workspace.compile("programs/event_loop.c", "")?;
        let line = self.0.prefix(turn).then(&program);
        let side = |role| line.words(format!("{role} {PORT} {}", self.1));
        named_figure(&turn.client_output(&side("server"), &side("client"))?, "rate")
    }
}

/// The median latency one way, in microseconds. Both sides poll, unless they block.
#[derive(Clone, Copy, Debug)]
pub enum Sockperf {
    Udp,
    Tcp,
    BlockingTcp,
}

fn parse_sockperf(output: &str) -> Result<f64> {
    figure_in(output, |words| match words {
        [.., "percentile", "50.000", "=", figure] => figure.parse().ok(),
        _ => None,
    })
}

impl Program for Sockperf {
    fn measure(&self, turn: &Turn) -> Result<f64> {
        let protocol = if matches!(self, Sockperf::Udp) { "" } else { "--tcp" };
        let polling =
            if matches!(self, Sockperf::BlockingTcp) { "" } else { "--nonblocked --timeout 0" };
        let address = &turn.address;
        let options = format!("-i {address} -p {PORT} {polling} --uc-reuseaddr {protocol}");
        let server = Line::new(format!("sockperf server {options}"));
        // sockperf sends no fewer than 14 bytes.
        let client = Line::new(format!("sockperf ping-pong {options} -t 1 -m 14"));
        parse_sockperf(&turn.client_output(&server, &client)?)
    }
}

/// The microseconds one way, or the MiB/s, of a test such as `rds_lat` or `sdp_bw`.
#[derive(Clone, Debug)]
pub struct Qperf {
    launch: Launch,
    test: &'static str,
    bytes: u32,
}

pub fn qperf(launch: Launch, test: &'static str, bytes: u32) -> Qperf {
    Qperf { launch, test, bytes }
}

/// With `-uu`, qperf prints nanoseconds and bytes a second.
fn parse_qperf(output: &str) -> Result<f64> {
    figure_in(output, |words| match words {
        ["latency", "=", ..] => Some(column(words, 2)? / 1000.0),
        ["bw" | "recv_bw", "=", ..] => Some(column(words, 2)? / MIB),
        _ => None,
    })
}

impl Program for Qperf {
    fn measure(&self, turn: &Turn) -> Result<f64> {
        let server = self.launch.prefix(turn).words(format!("qperf -lp {PORT}"));
        let test = format!("{} -t 1 -uu -m {} {}", turn.address, self.bytes, self.test);
        parse_qperf(&turn.client_output(&server, &server.words(test))?)
    }
}

/// The microseconds that dd takes for a read and a write of one byte.
#[derive(Clone, Copy, Debug)]
pub enum ByteCopies {
    Plain,
    UnderSoftverbs,
}

/// The seconds for a million copies are the microseconds for one.
fn parse_dd(output: &str) -> Result<f64> {
    figure_in(output, |words| match words {
        [.., "copied,", seconds, "s,", _, _] => seconds.parse().ok(),
        _ => None,
    })
}

impl Program for ByteCopies {
    fn measure(&self, turn: &Turn) -> Result<f64> {
        let prefix = match self {
            ByteCopies::Plain => Line::default(),
            ByteCopies::UnderSoftverbs => turn.testbed.workspace.softverbs.words("run --"),
        };
        let dd = prefix.words("dd if=/dev/zero of=/dev/null bs=1 count=1000000");
        parse_dd(&Process::start(&turn.client.then(&dd))?.finish(TIMEOUT)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn iperf3_is_judged_by_the_receiver() {
        let output = "\
[ ID] Interval           Transfer     Bitrate         Retr
[  5]   0.00-0.43   sec  1.00 GBytes  2381 MBytes/sec    0             sender
[  5]   0.00-0.43   sec  1021 MBytes  2360 MBytes/sec                  receiver
";
        assert_eq!(parse_iperf3(output).unwrap(), 2360.0);
    }

    #[test]
    fn rstream_is_converted_to_our_units() {
        let output = "\
name      bytes   xfers   iters   total       time     Gb/sec    usec/xfer
custom    64k     5k      1       625m        0.06s     83.89       6.25
";
        assert_eq!(parse_rstream(output).unwrap().round(), 10000.0);
    }

    #[test]
    fn sockperf_is_judged_by_the_median() {
        let output = "\
sockperf: ---> percentile 75.000 =    4.871
sockperf: ---> percentile 50.000 =    4.213
sockperf: ---> <MIN> observation =    3.502
";
        assert_eq!(parse_sockperf(output).unwrap(), 4.213);
    }

    #[test]
    fn qperf_is_converted_to_our_units() {
        assert_eq!(parse_qperf("sdp_lat:\n    latency  =  2500 ns\n").unwrap(), 2.5);
        assert_eq!(parse_qperf("tcp_bw:\n    bw  =  3145728 bytes/sec\n").unwrap(), 3.0);
        assert!(parse_qperf("rds_lat:\nserver: failed to bind\n").is_err());
    }

    #[test]
    fn dd_is_judged_by_its_time() {
        let output = "1000000+0 records out\n\
                      1000000 bytes (1.0 MB, 977 KiB) copied, 0.412 s, 2.4 MB/s\n";
        assert_eq!(parse_dd(output).unwrap(), 0.412);
    }
}
