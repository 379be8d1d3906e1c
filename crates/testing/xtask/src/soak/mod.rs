//! Runs checked traffic on all three links, while processes are killed and stopped and links flap.

use std::collections::BTreeMap;
use std::fs;
use std::io::{Write, stdout};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::{Args, value_parser};
use fastrand::Rng;
use rustix::process::{Signal, kill_process};

use crate::statistics::{low_median, quarter};
use crate::system::interrupt::{sleep_ms, wait_for};
use crate::system::network::{self, Namespace};
use crate::system::workspace::{ProgramOption, Workspace};
use crate::system::{Line, Log, Process};

/// A shorter run has too few samples to show whether memory and descriptors stay flat.
const JUDGED_FROM_SECONDS: u64 = 120;
/// A sample may or may not catch a connection, which is worth about this much.
const KIB_TOLERANCE: u64 = 1024;
const DESCRIPTOR_TOLERANCE: u64 = 4;
const RECOVERY_TIMEOUT: Duration = Duration::from_secs(150);

/// Run checked traffic on all three links, while processes are killed and stopped and links flap
///
/// On each of shared memory, RoCE and iWARP, two processes connect to each other again and again.
/// One of them is often killed. The other lives throughout, and its memory and descriptors must stay
/// flat. It needs root, cc, ip and the headers of libibverbs and librdmacm.
#[derive(Args)]
#[command(verbatim_doc_comment)]
pub struct Options {
    /// How long to go on; flatness is judged from 120 up
    #[arg(long, value_name = "N", default_value_t = 1800, value_parser = value_parser!(u64).range(1..))]
    seconds: u64,
    /// Decides the order of the faults
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u64,
    #[command(flatten)]
    program: ProgramOption,
}

struct Link {
    /// The name of the link and of its fabric.
    name: &'static str,
    transport: &'static str,
    /// The host of the process that is killed. The survivor is always on host 1.
    victim_host: usize,
    port: u16,
}

static LINKS: [Link; 3] = [
    Link { name: "shm", transport: "roce", victim_host: 1, port: 18750 },
    Link { name: "roce", transport: "roce", victim_host: 2, port: 18760 },
    Link { name: "iwarp", transport: "iwarp", victim_host: 2, port: 18770 },
];

/// What processes have reported, in a line for each connection.
#[derive(Debug, Default, PartialEq)]
struct Tally {
    rounds: u64,
    whole: u64,
    broken: u64,
}

impl Tally {
    fn of(output: &str) -> Self {
        let mut tally = Self::default();
        for (rounds, outcome) in output.lines().filter_map(|line| line.split_once(' ')) {
            let Ok(rounds) = rounds.parse::<u64>() else { continue };
            match outcome {
                "whole" => tally.whole += 1,
                "broken" => tally.broken += 1,
                _ => continue,
            }
            tally.rounds += rounds;
        }
        tally
    }
}

/// Samples of a resource that the survivor holds.
#[derive(Default)]
struct Usage(Vec<u64>);

impl Usage {
    /// The medians of the second and the last quarter. Caches are still filling in the first.
    fn early_and_late(&self) -> [Option<u64>; 2] {
        [2, 4].map(|number| low_median(quarter(&self.0, number)))
    }

    fn has_grown(&self, tolerance: u64) -> bool {
        matches!(self.early_and_late(), [Some(early), Some(late)] if late > early + tolerance)
    }

    fn cell(&self) -> String {
        let text = |median: Option<u64>| median.map(|it| it.to_string()).unwrap_or_default();
        self.early_and_late().map(text).join(", ")
    }
}

/// The two processes on one link.
struct Pair {
    link: &'static Link,
    survivor: Process,
    victim: Process,
    victim_line: Line,
    kib: Usage,
    descriptors: Usage,
}

impl Pair {
    fn start(link: &'static Link, workspace: &Workspace, hosts: &[Namespace; 2]) -> Result<Self> {
        let program = workspace.compile("programs/soak.c", "-pthread -libverbs -lrdmacm")?;
        let Link { name, transport, port, victim_host } = *link;
        let run = workspace.softverbs.words(format!(
            "run --port eth0 --fabric {name} --udp-port {port} --transport {transport} --"
        ));
        let line = |own: (usize, u16), peer: (usize, u16)| {
            let ends = [own, peer].map(|(host, port)| format!("{} {port}", network::address(host)));
            hosts[own.0 - 1].exec().then(&run).then(&program).words(ends.join(" "))
        };
        let (survivor, victim) = ((1, port), (victim_host, port + 1));
        let victim_line = line(victim, survivor);
        Ok(Self {
            link,
            survivor: Process::start_with(&line(survivor, victim), Log::new()?, Signal::KILL)?,
            victim: Process::start_with(&victim_line, Log::new()?, Signal::KILL)?,
            victim_line,
            kib: Usage::default(),
            descriptors: Usage::default(),
        })
    }

    fn processes(&self) -> [&Process; 2] {
        [&self.survivor, &self.victim]
    }

    fn kill_and_restart_victim(&mut self) -> Result<()> {
        self.victim.signal(Signal::KILL)?;
        wait_for("a killed process to end", RECOVERY_TIMEOUT, || {
            Ok((!self.victim.is_running()).then_some(()))
        })?;
        self.victim =
            Process::start_with(&self.victim_line, self.victim.log.clone(), Signal::KILL)?;
        Ok(())
    }

    fn sample(&mut self) -> Result<()> {
        let survivor = &self.survivor;
        self.descriptors.0.push(survivor.open_descriptors()?);
        self.kib.0.push(survivor.memory_kib("RssAnon")? + survivor.memory_kib("RssShmem")?);
        Ok(())
    }

    fn has_grown(&self) -> bool {
        self.kib.has_grown(KIB_TOLERANCE) || self.descriptors.has_grown(DESCRIPTOR_TOLERANCE)
    }

    fn table_line(&self) -> String {
        let Tally { rounds, whole, broken } =
            Tally::of(&self.processes().map(|process| process.log.text()).join("\n"));
        let (name, kib, descriptors) = (self.link.name, self.kib.cell(), self.descriptors.cell());
        format!("| {name} | {rounds} | {} | {broken} | {kib} | {descriptors} |", whole + broken)
    }
}

struct Soak {
    pairs: Vec<Pair>,
    hosts: [Namespace; 2],
    workspace: Workspace,
    random: Rng,
}

fn sleep_at_random(random: &mut Rng) -> Result<()> {
    sleep_ms(100 * random.u64(1..=8))
}

fn kill_keepers(host: &Namespace) -> Result<()> {
    for pid in host.processes()? {
        let name = fs::read_to_string(format!("/proc/{}/comm", pid.as_raw_pid()));
        if name.is_ok_and(|name| name.starts_with("softverbs-keep")) {
            // The keeper may have ended by itself meanwhile.
            let _ = kill_process(pid, Signal::KILL);
        }
    }
    Ok(())
}

impl Soak {
    fn processes(&self) -> impl Iterator<Item = &Process> {
        self.pairs.iter().flat_map(Pair::processes)
    }

    fn check_running(&self) -> Result<()> {
        self.processes().try_for_each(Process::check_running)
    }

    /// Injects one fault, and returns the name under which it is counted.
    fn inject_fault(&mut self) -> Result<&'static str> {
        let random = &mut self.random;
        let pair = &mut self.pairs[random.usize(..LINKS.len())];
        let host = &self.hosts[random.usize(..2)];
        match random.u8(..8) {
            0..=2 => pair.kill_and_restart_victim().map(|()| "kills"),
            3 | 4 => {
                let process = pair.processes()[random.usize(..2)];
                process.signal(Signal::STOP)?;
                sleep_at_random(random)?;
                process.signal(Signal::CONT).map(|()| "stops")
            }
            5 => {
                host.ip("link set eth0 down")?;
                sleep_at_random(random)?;
                host.ip("link set eth0 up").map(|_| "cable flaps")
            }
            6 => {
                let softverbs = self.hosts[0].exec().then(&self.workspace.softverbs);
                let link = softverbs.words("link --fabric").arg(pair.link.name);
                link.words("down 1").run()?;
                sleep_at_random(random)?;
                link.words("up 1").run().map(|_| "port flaps")
            }
            _ => kill_keepers(host).map(|()| "kills of keepers"),
        }
    }

    /// Waits until each process has made one more whole connection.
    fn wait_for_progress(&self) -> Result<()> {
        let start = Instant::now();
        for pair in &self.pairs {
            for (process, role) in pair.processes().into_iter().zip(["survivor", "victim"]) {
                let whole = || Tally::of(&process.log.text()).whole;
                let (before, left) = (whole(), RECOVERY_TIMEOUT.saturating_sub(start.elapsed()));
                wait_for(&format!("progress of the {role} on {}", pair.link.name), left, || {
                    self.check_running().map(|()| (whole() > before).then_some(()))
                })?;
            }
        }
        Ok(())
    }
}

pub fn run(&Options { seconds, seed, ref program }: &Options) -> Result<()> {
    network::check_root()?;
    let workspace = Workspace::new(program)?;
    let hosts = network::veth_pair(&network::unique_name("soak"), 1500)?;
    let pairs = LINKS.iter().map(|link| Pair::start(link, &workspace, &hosts));
    let pairs = pairs.collect::<Result<_>>()?;
    let mut soak = Soak { pairs, hosts, workspace, random: Rng::with_seed(seed) };
    soak.wait_for_progress()?;

    let (start, mut faults) = (Instant::now(), BTreeMap::<_, u32>::new());
    while start.elapsed().as_secs() < seconds {
        *faults.entry(soak.inject_fault()?).or_default() += 1;
        sleep_at_random(&mut soak.random)?;
        soak.check_running()?;
        soak.pairs.iter_mut().try_for_each(Pair::sample)?;
    }
    soak.wait_for_progress()?;

    let mut out = stdout();
    let kib = "KiB, second and last quarter";
    writeln!(out, "| Link | Rounds | Connections | Broken | {kib} | Descriptors |")?;
    writeln!(out, "| --- | --- | --- | --- | --- | --- |")?;
    for pair in &soak.pairs {
        writeln!(out, "{}", pair.table_line())?;
    }
    for (fault, count) in faults {
        writeln!(out, "{count} {fault}")?;
    }
    let has_grown = seconds >= JUDGED_FROM_SECONDS && soak.pairs.iter().any(Pair::has_grown);
    ensure!(!has_grown, "memory or descriptors have grown");
    Ok(writeln!(out, "No wrong byte, hang or crash in {seconds} s.")?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_lines_about_connections_are_counted() {
        let output = "12 whole\n3 broken\nsoftverbs: whole\n7 other\n5 whole\n";
        assert_eq!(Tally::of(output), Tally { rounds: 20, whole: 2, broken: 1 });
    }

    #[test]
    fn growth_in_the_first_quarter_does_not_count() {
        assert!(!Usage(vec![1, 1, 50, 50, 90, 90, 54, 54]).has_grown(4));
        assert!(Usage(vec![50, 50, 50, 50, 50, 50, 55, 55]).has_grown(4));
        assert_eq!(Usage(vec![7, 8]).cell(), ", ");
    }
}
