//! Runs checked traffic on every link, while processes are killed and stopped and links flap.

mod hosts;
mod pair;
mod results;

use std::collections::BTreeMap;
use std::io::{Write, stdout};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::builder::PossibleValuesParser;
use clap::{Args, value_parser};
use fastrand::Rng;

use self::pair::{Link, Pair, Place, Role, sleep_at_random};
use crate::system::interrupt::wait_for;
use crate::system::network;
use crate::system::workspace::{ProgramOption, Workspace};

/// A shorter run has too few samples to show whether memory and descriptors stay flat.
const JUDGED_FROM_SECONDS: u64 = 600;
const RECOVERY_TIMEOUT: Duration = Duration::from_secs(150);
/// A fault that seems to take longer has met a pause of the whole machine, which is no part of the run.
const LONGEST_STEP: Duration = Duration::from_secs(10);

static LINKS: [Link; 7] = [
    Link { name: "shm", place: Place::OneHost, options: "" },
    // Its QPs leave their rings all the time.
    Link {
        name: "ib-shm",
        place: Place::OneHost,
        options: "--transport infiniband --promote random",
    },
    Link { name: "roce", place: Place::TwoHosts, options: "" },
    Link { name: "iwarp", place: Place::TwoHosts, options: "--transport iwarp" },
    Link { name: "ib", place: Place::TwoHosts, options: "--transport infiniband" },
    Link { name: "cluster", place: Place::Cluster, options: "--rails 2 --failover" },
    Link { name: "ib-cluster", place: Place::Cluster, options: "--transport infiniband" },
];

/// Run checked traffic on every link, while processes are killed and stopped and links flap
///
/// On each link, two processes connect to each other again and again. They also fork, unmap
/// registered memory and change their user. In the first quarter of the run they are only stopped and
/// lose their keepers, which must break no connection. After that one of them is often killed. The
/// other lives throughout, and its memory and descriptors must stay flat. It needs root, cc, ip and
/// the headers of libibverbs and librdmacm.
#[derive(Args)]
#[command(verbatim_doc_comment)]
pub struct Options {
    /// The links to use [default: all]
    #[arg(value_name = "LINK", value_parser = PossibleValuesParser::new(LINKS.iter().map(|it| it.name)))]
    links: Vec<String>,
    /// How long to go on; flatness is judged from 600 up
    #[arg(long, value_name = "N", default_value_t = 1800, value_parser = value_parser!(u64).range(1..))]
    seconds: u64,
    /// Decides the order of the faults
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u64,
    #[command(flatten)]
    program: ProgramOption,
}

struct Soak {
    pairs: Vec<Pair>,
    random: Rng,
    /// How many of each kind there have been.
    faults: BTreeMap<&'static str, u32>,
}

impl Soak {
    fn check_running(&self) -> Result<()> {
        self.pairs.iter().try_for_each(Pair::check_running)
    }

    /// Waits until each process has made one more whole connection.
    fn wait_for_progress(&self) -> Result<()> {
        let all = self.pairs.iter().flat_map(|it| [(it, Role::Survivor), (it, Role::Victim)]);
        let all: Vec<_> = all.map(|(pair, role)| (pair, role, pair.tally(&[role]).whole)).collect();
        for (pair, role, before) in all {
            let what = format!("progress of the {role:?} on {}", pair.link().name).to_lowercase();
            wait_for(&what, RECOVERY_TIMEOUT, || {
                self.check_running().map(|()| (pair.tally(&[role]).whole > before).then_some(()))
            })?;
        }
        Ok(())
    }

    /// For each pair, the connections that have been broken or refused.
    fn failures(&self) -> Vec<u64> {
        let tallies = self.pairs.iter().map(|pair| pair.tally(&[Role::Survivor, Role::Victim]));
        tallies.map(|tally| tally.broken + tally.refused).collect()
    }

    fn inject_for(
        &mut self,
        mut left: Duration,
        inject: fn(&mut Pair, &mut Rng) -> Result<&'static str>,
    ) -> Result<()> {
        while !left.is_zero() {
            let (start, chosen) = (Instant::now(), self.random.usize(..self.pairs.len()));
            *self.faults.entry(inject(&mut self.pairs[chosen], &mut self.random)?).or_default() +=
                1;
            sleep_at_random(&mut self.random)?;
            self.check_running()?;
            self.pairs.iter_mut().try_for_each(Pair::sample)?;
            left = left.saturating_sub(start.elapsed().min(LONGEST_STEP));
        }
        Ok(())
    }

    fn run(&mut self, length: Duration) -> Result<()> {
        self.wait_for_progress()?;
        let failures = self.failures();
        self.inject_for(length / 4, |pair, random| pair.disturb(random))?;
        for ((pair, before), now) in self.pairs.iter().zip(failures).zip(self.failures()) {
            ensure!(now == before, "a connection on {} has failed with no cause", pair.link().name);
        }
        self.inject_for(length - length / 4, Pair::inject_fault)?;
        self.wait_for_progress()?;
        for pair in self.pairs.iter().filter(|_| length.as_secs() >= JUDGED_FROM_SECONDS) {
            let Link { name, place, .. } = pair.link();
            ensure!(!pair.has_grown(), "memory or descriptors have grown on {name}");
            let has_used_rings = pair.promoted().iter().all(|&count| count > 0);
            ensure!(has_used_rings || *place != Place::OneHost, "no QP on {name} has used a ring");
        }
        Ok(())
    }

    fn print(&self) -> Result<()> {
        let mut out = stdout();
        writeln!(out, "| {} |", Pair::HEADINGS.join(" | "))?;
        writeln!(out, "|{}", " --- |".repeat(Pair::HEADINGS.len()))?;
        self.pairs.iter().try_for_each(|pair| writeln!(out, "| {} |", pair.cells().join(" | ")))?;
        Ok(self.faults.iter().try_for_each(|(fault, count)| writeln!(out, "{count} {fault}"))?)
    }
}

pub fn run(&Options { ref links, seconds, seed, ref program }: &Options) -> Result<()> {
    network::check_root()?;
    let (workspace, mut random) = (Workspace::new(program)?, Rng::with_seed(seed));
    let chosen =
        LINKS.iter().filter(|link| links.is_empty() || links.iter().any(|it| it == link.name));
    let pairs =
        chosen.map(|link| Pair::start(link, &workspace, &mut random)).collect::<Result<_>>()?;
    let mut soak = Soak { pairs, random, faults: BTreeMap::new() };
    let outcome = soak.run(Duration::from_secs(seconds));
    soak.print().and(outcome)?;
    Ok(writeln!(stdout(), "No wrong byte, hang or crash in {seconds} s.")?)
}
