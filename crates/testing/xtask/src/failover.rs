//! Measures for how long traffic pauses under `--failover` when its path is cut.

use std::io::{Write, stdout};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Args, value_parser};
use rustix::process::Signal;

use crate::statistics::low_median;
use crate::system::interrupt::{sleep_ms, wait_for};
use crate::system::network::{self, Namespace};
use crate::system::workspace::{ProgramOption, Workspace};
use crate::system::{Line, Log, Process};

/// The networks of `eth0` and `eth1`.
const NETWORKS: [&str; 2] = ["198.51.100", "203.0.113"];
const PORT: u16 = 18740;

/// Measure for how long traffic pauses under --failover when its path is cut
///
/// Joins two network namespaces by two veth pairs, and cuts whichever one carries the traffic.
/// It needs root, cc, ip, nft and the headers of libibverbs and librdmacm.
#[derive(Args)]
#[command(verbatim_doc_comment)]
pub struct Options {
    /// Cuts of each kind
    #[arg(long, value_name = "N", default_value_t = 20, value_parser = value_parser!(u32).range(1..))]
    cuts: u32,
    #[command(flatten)]
    program: ProgramOption,
}

#[derive(Clone, Copy)]
enum Cut<'a> {
    None,
    LinkDown(&'a Namespace),
    /// The link stays up, but the host drops all that arrives on it.
    DropInput(&'a Namespace),
}

impl Cut<'_> {
    fn make(self, interface: &str) -> Result<()> {
        match self {
            Cut::None => Ok(()),
            Cut::LinkDown(host) => host.ip(format!("link set {interface} down")).map(drop),
            Cut::DropInput(host) => {
                let rules = format!(
                    "add table inet cut
                     add chain inet cut wire {{ type filter hook input priority 0; }}
                     add rule inet cut wire iifname {interface} drop"
                );
                host.exec().arg("nft").arg(rules).run().map(drop)
            }
        }
    }

    fn undo(self, interface: &str) -> Result<()> {
        match self {
            Cut::None => Ok(()),
            Cut::LinkDown(host) => host.ip(format!("link set {interface} up")).map(drop),
            Cut::DropInput(host) => host.exec().words("nft delete table inet cut").run().map(drop),
        }
    }
}

/// The pauses that the client has reported, in microseconds. A line may be half written.
fn reported_pauses(output: &str) -> Vec<u64> {
    let pause =
        |line: &str| line.strip_suffix('\n')?.strip_prefix("gap ")?.split(' ').next()?.parse().ok();
    output.split_inclusive('\n').filter_map(pause).collect()
}

struct Stream {
    client: Process,
    _server: Process,
    /// The index of the veth pair that carries the traffic.
    path: usize,
}

impl Stream {
    fn start(workspace: &Workspace, server: &Namespace, client: &Namespace) -> Result<Self> {
        let program = workspace.compile("programs/path_stream.c", "-pthread -libverbs -lrdmacm")?;
        let run = workspace.softverbs.words("run --port eth0 --port eth1 --failover --");
        let start = |host: &Namespace, side: &str| {
            let arguments = Line::new(format!("{side} {}.1 {PORT}", NETWORKS[0]));
            let line = host.exec().then(&run).then(&program).then(&arguments);
            Process::start_with(&line, Log::new()?, Signal::KILL)
        };
        let server = start(server, "server")?;
        sleep_ms(500)?;
        let client = start(client, "client")?;
        wait_for("a connection", Duration::from_secs(30), || {
            server.check_running().and(client.check_running())?;
            Ok(client.log.text().contains("connected").then_some(()))
        })?;
        Ok(Self { client, _server: server, path: 0 })
    }

    /// The longest that a round of the stream has taken since the last call, in microseconds.
    fn longest_pause(&self) -> Result<u64> {
        let before = reported_pauses(&self.client.log.text()).len();
        self.client.signal(Signal::USR1)?;
        wait_for("the client's report", Duration::MAX, || {
            self.client.check_running()?;
            Ok(reported_pauses(&self.client.log.text()).get(before).copied())
        })
    }

    fn pause_after(&mut self, cut: Cut) -> Result<u64> {
        // The connection needs this time to arm its alternate path again.
        sleep_ms(500)?;
        self.longest_pause()?;
        let interface = format!("eth{}", self.path);
        cut.make(&interface)?;
        sleep_ms(250)?;
        let pause = self.longest_pause()?;
        cut.undo(&interface)?;
        if !matches!(cut, Cut::None) {
            self.path = 1 - self.path;
        }
        Ok(pause)
    }
}

pub fn run(options: &Options) -> Result<()> {
    network::check_root()?;
    let workspace = Workspace::new(&options.program)?;
    let name = network::unique_name("failover");
    let server = Namespace::new(format!("{name}-server"))?;
    let client = Namespace::new(format!("{name}-client"))?;
    for (index, network) in NETWORKS.iter().enumerate() {
        server.connect(&client, &format!("eth{index}"))?;
        for (host, number) in [(&server, 1), (&client, 2)] {
            host.ip(format!("address add {network}.{number}/24 dev eth{index}"))?;
            host.ip(format!("link set eth{index} up"))?;
        }
    }
    // The kernel may take a second to report that the links are up.
    sleep_ms(1500)?;
    let mut stream = Stream::start(&workspace, &server, &client)?;

    writeln!(stdout(), "| Cut | Median pause (ms) | Longest of {} (ms) |", options.cuts)?;
    writeln!(stdout(), "| --- | --- | --- |")?;
    for (title, cut) in [
        ("None", Cut::None),
        ("Link down at the requester", Cut::LinkDown(&client)),
        ("Link down at the responder", Cut::LinkDown(&server)),
        ("Requests vanish", Cut::DropInput(&server)),
        ("Responses vanish", Cut::DropInput(&client)),
    ] {
        let pauses: Vec<_> =
            (0..options.cuts).map(|_| stream.pause_after(cut)).collect::<Result<_>>()?;
        let median = low_median(&pauses).context("no pause")? as f64 / 1000.0;
        let longest = *pauses.iter().max().context("no pause")? as f64 / 1000.0;
        writeln!(stdout(), "| {title} | {median:.1} | {longest:.1} |")?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_half_written_pause_is_left_for_later() {
        assert_eq!(reported_pauses("connected\ngap 120\ngap 4031\ngap 9"), [120, 4031]);
    }
}
