//! Measures programs on softverbs beside the best that the same machine does without it.
//!
//! Times move from second to second, so the two take short turns, and what counts is the median of
//! the rounds' ratios. A new row goes in `sections`, and a new program in `programs`.

mod programs;
mod report;
mod results;
mod row;
mod sections;
mod testbed;

use std::fs;
use std::io::{Write, stdout};
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, ValueEnum, value_parser};
use regex_lite::Regex;

use crate::statistics::Summary;
use crate::system::workspace::{self, ProgramOption, Workspace};
use crate::system::{Line, interrupt, network};
use results::{PointResult, Results, RowResult};
use row::{Measurement, Table};
use sections::Section;
use testbed::{Cpus, Testbed};

const PACKAGES: &str = "perftest ucx-utils iperf3 iputils-ping sockperf iproute2 gnuplot-nox qperf \
                        rdmacm-utils gcc libc6-dev libibverbs-dev librdmacm-dev";
const MPI_PACKAGES: &str = "openmpi-bin libopenmpi-dev";
const STORAGE_PACKAGES: &str = "tgt libiscsi-bin qemu-utils qemu-block-extra";

/// Measure programs on softverbs beside the best that this machine does without it
#[derive(Args)]
#[command(
    after_help = "The exit status is 1 if a measurement failed. A missed target is only marked."
)]
pub struct Options {
    /// The sections to measure [default: all]
    #[arg(value_name = "SECTION")]
    sections: Vec<Section>,
    /// Turns for each program
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = value_parser!(u32).range(1..))]
    rounds: u32,
    /// Measure only the rows that match this regular expression
    #[arg(long, value_name = "PATTERN", default_value = ".", allow_hyphen_values = true)]
    only: Regex,
    /// Name the rows, and measure nothing
    #[arg(long)]
    list: bool,
    /// The MTUs of the veth pair; the plot takes the first
    #[arg(long, value_name = "N,...", default_value = "1500,9000", value_delimiter = ',')]
    #[arg(action = clap::ArgAction::Set)]
    mtu: Vec<u32>,
    /// The processors of the server and the client
    #[arg(long, value_name = "S,C", default_value = "0,1", value_parser = parse_cpus)]
    cpus: Cpus,
    #[command(flatten)]
    program: ProgramOption,
    /// The folder for results.md, results.json and sizes.png [default: target/compare]
    #[arg(long, value_name = "FOLDER")]
    out: Option<PathBuf>,
}

fn parse_cpus(text: &str) -> Result<Cpus> {
    let (server, client) = text.split_once(',').context("give two processors, such as 0,1")?;
    Ok(Cpus { server: server.parse()?, client: client.parse()? })
}

impl Options {
    /// The sections that were asked for, each with those of its rows that were asked for.
    fn tables(&self) -> Vec<(Section, Table)> {
        let all = Section::value_variants();
        let wanted = |&section: &Section| {
            let mut table = section.table(&self.mtu);
            table.rows.retain(|row| self.only.is_match(&row.title));
            table.points.retain(|point| self.only.is_match(&point.title()));
            (section, table)
        };
        if self.sections.is_empty() { all } else { &self.sections }.iter().map(wanted).collect()
    }
}

fn describe_machine() -> Result<String> {
    let processors = fs::read_to_string("/proc/cpuinfo")?;
    let model = processors.lines().find_map(|it| it.strip_prefix("model name")?.split_once(": "));
    let model = model.unwrap_or_default().1;
    let (count, release) = (Line::new("nproc").run()?, Line::new("uname -r").run()?);
    Ok(format!("{model}, {} processors, Linux {}", count.trim_end(), release.trim_end()))
}

struct Run {
    testbed: Testbed,
    results: Results,
    has_failed: bool,
}

impl Run {
    /// Returns a summary for each measurement, or none at all if one of them fails.
    fn take_turns(&mut self, measurements: &[&Measurement], rounds: u32) -> Result<Vec<Summary>> {
        let mut samples = vec![Vec::new(); measurements.len()];
        for round in 0..rounds {
            for (Measurement { place, program }, samples) in measurements.iter().zip(&mut samples) {
                match self.testbed.turn(*place, round).and_then(|turn| program.measure(&turn)) {
                    Ok(figure) => samples.push(figure),
                    Err(error) => {
                        interrupt::check()?;
                        eprintln!("compare: no figure from {program:?} in {place:?}: {error:#}");
                        self.has_failed = true;
                        return Ok(Vec::new());
                    }
                }
            }
        }
        Ok(samples.into_iter().map(Summary::of).collect())
    }

    fn measure(&mut self, table: &Table) -> Result<()> {
        for row in &table.rows {
            let mut measurements = vec![&row.ours];
            measurements.extend(row.peer.as_ref().map(|(_, theirs)| theirs));
            let rounds = if row.is_measured_once { 1 } else { self.results.rounds };
            let summaries = self.take_turns(&measurements, rounds)?;
            self.results.rows.push(RowResult::new(table.heading, row, summaries));
            write!(stdout(), "{}", report::last_row(&self.results.rows))?;
        }
        for point in &table.points {
            let measurements = Vec::from_iter(point.series.iter().map(|(_, it)| it));
            let summaries = self.take_turns(&measurements, self.results.rounds)?;
            let (plot, bytes) = (point.plot.name(), point.bytes);
            for (&(series, _), summary) in point.series.iter().zip(summaries) {
                self.results.points.push(PointResult { plot, series, bytes, summary });
            }
        }
        self.testbed.shut_down_guest();
        Ok(())
    }
}

fn list(tables: &[(Section, Table)]) -> Result<()> {
    for (section, table) in tables {
        let rows = table.rows.iter().map(|row| row.title.clone());
        for title in rows.chain(table.points.iter().map(|point| point.title())) {
            writeln!(stdout(), "{section}: {title}")?;
        }
    }
    Ok(())
}

pub fn run(options: &Options) -> Result<()> {
    let (start, tables) = (Instant::now(), options.tables());
    if options.list {
        return list(&tables);
    }
    let sections = || tables.iter().map(|&(section, _)| section);
    if let Some(section) = sections().find(|section| section.needs_root())
        && network::check_root().is_err()
    {
        bail!(
            "the section {section} needs root; shm, sweep, mapped, mpi, rds, sdp and scale do not"
        );
    }
    let is_empty = tables.iter().all(|(_, table)| table.rows.is_empty() && table.points.is_empty());
    ensure!(!is_empty, "no row matches \"{}\"", options.only);

    workspace::install_packages(PACKAGES)?;
    if sections().any(|section| section == Section::Mpi) {
        workspace::install_packages(MPI_PACKAGES)?;
    }
    if sections().any(|section| section == Section::Storage) {
        workspace::install_packages(STORAGE_PACKAGES)?;
    }
    let out = options.out.clone().unwrap_or_else(|| workspace::target_folder().join("compare"));
    fs::create_dir_all(&out).with_context(|| format!("cannot make {}", out.display()))?;

    let results = Results {
        date: Line::new("date -u +%F").run()?.trim_end().to_owned(),
        machine: describe_machine()?,
        rounds: options.rounds,
        rows: Vec::new(),
        points: Vec::new(),
    };
    let testbed = Testbed::new(Workspace::new(&options.program)?, options.cpus);
    let mut run = Run { testbed, results, has_failed: false };
    for (_, table) in &tables {
        run.measure(table)?;
    }
    report::write(&run.results, &out)?;
    eprintln!("\nThe results are in {}, after {} s.", out.display(), start.elapsed().as_secs());
    ensure!(!run.has_failed, "some measurements failed");
    Ok(())
}
