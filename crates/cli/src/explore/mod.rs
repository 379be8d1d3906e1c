//! The `explore` command: one test, under `--strict --shake`, with one seed after another.

mod junit;
mod outcome;
mod report;
mod runner;

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};
use softverbs_config::{Call, Settings};
use softverbs_engine::random_seed;

use self::outcome::{Outcome, Trial};
use self::report::Report;
use self::runner::Runner;
use crate::failure::Failure;
use crate::options::DeviceOptions;
use crate::sdp::SdpOptions;

const INTERRUPTED: i32 = 128 + libc::SIGINT;

#[derive(Args)]
pub struct Options {
    /// How many seeds to try. They count up from --seed
    #[arg(long, value_name = "N", default_value_t = 50, env = "SOFTVERBS_RUNS")]
    runs: u32,
    /// Afterwards, fail each set-up call in turn. The program may then exit with any status
    #[arg(long, env = "SOFTVERBS_SWEEP", value_parser = clap::builder::FalseyValueParser::new())]
    sweep: bool,
    /// End a run that takes longer, and count it as a hang
    #[arg(long, value_name = "SECONDS", default_value = "60", env = "SOFTVERBS_TIMEOUT")]
    #[arg(value_parser = parse_timeout)]
    timeout: Duration,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Also write the runs to this file as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// The test and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    device: DeviceOptions,
    #[command(flatten)]
    sdp: SdpOptions,
}

fn parse_timeout(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.trim().trim_end_matches('s').parse().ok();
    let timeout = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    timeout.filter(|it| !it.is_zero()).ok_or("expected a positive number of seconds")
}

/// The runs so far.
struct Exploration<'a> {
    runner: Runner<'a>,
    outcomes: Vec<Outcome>,
    bar: ProgressBar,
}

impl Exploration<'_> {
    /// `None` once a signal has asked us to stop.
    fn attempt(&mut self, trial: Trial) -> Result<Option<&Outcome>, Failure> {
        let Some(outcome) = self.runner.run(trial)? else { return Ok(None) };
        self.outcomes.push(outcome);
        let failed = self.outcomes.iter().filter(|it| it.failure.is_some()).count();
        self.bar.set_message(format!("{failed} failed"));
        self.bar.inc(1);
        Ok(self.outcomes.last())
    }

    /// Returns whether it has got to the end.
    fn explore(&mut self, options: &Options, first_seed: u64) -> Result<bool, Failure> {
        for number in 0..options.runs {
            let seed = first_seed.wrapping_add(number.into());
            if self.attempt(Trial { seed, failing: None })?.is_none() {
                return Ok(false);
            }
        }
        for &call in Call::SET_UP.iter().filter(|_| options.sweep) {
            for nth in 1.. {
                match self.attempt(Trial { seed: first_seed, failing: Some((call, nth)) })? {
                    Some(outcome) if outcome.was_injected => self.bar.inc_length(1),
                    Some(_) => break,
                    None => return Ok(false),
                }
            }
            // The last run has only shown that no process makes the call so often.
            self.outcomes.pop_if(|last| last.failure.is_none());
        }
        Ok(true)
    }
}

pub fn run(options: &Options) -> Result<(), Failure> {
    if options.runs == 0 && !options.sweep {
        return Err(
            Failure::new("--runs 0 needs --sweep, or there is nothing to run").with_status(2)
        );
    }
    let config = options.device.config()?;
    let first_seed =
        config.devices.iter().find_map(|it: &Settings| it.seed).unwrap_or_else(random_seed);
    let create = |path: &PathBuf| {
        File::create(path)
            .map_err(|error| Failure::new(format!("cannot write {}: {error}", path.display())))
    };
    let junit_file = options.junit.as_ref().map(create).transpose()?;
    let sweeps = if options.sweep { Call::SET_UP.len() as u64 } else { 0 };
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} runs, {msg}, {eta} left")?;
    let bar = ProgressBar::new(u64::from(options.runs) + sweeps).with_style(style);
    bar.set_message("0 failed");
    let mut exploration =
        Exploration { runner: Runner::new(options, &config)?, outcomes: Vec::new(), bar };
    let is_complete = exploration.explore(options, first_seed);
    exploration.bar.finish_and_clear();

    let report = Report::new(&exploration.runner, &exploration.outcomes, is_complete?);
    if let Some(mut file) = junit_file {
        file.write_all(junit::document(&exploration.runner, &exploration.outcomes).as_bytes())?;
    }
    let text = if options.json {
        serde_json::to_string_pretty(&report)? + "\n"
    } else {
        report.to_string()
    };
    io::stdout().write_all(text.as_bytes())?;
    match report {
        Report { failed: 1.., .. } => Err(Failure::silent(1)),
        Report { interrupted: true, .. } => Err(Failure::silent(INTERRUPTED)),
        _ => Ok(()),
    }
}
