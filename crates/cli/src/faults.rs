//! The `fault` and `link` commands, which change running processes.

use std::io::{self, Write};

use clap::{Args, Subcommand, ValueEnum};
use serde::Deserialize;
use serde_json::{Value, json};
use softverbs_config::{Config, Fault, PortName, Settings};
use softverbs_engine::FaultReport;
use softverbs_engine::control::{self, Answer, Change, Request, Unanswered};

use crate::failure::Failure;
use crate::options::Optional;
use crate::table::Table;

/// The processes that a command is sent to.
#[derive(Args)]
pub struct Recipients {
    /// The fabric whose processes are meant [default: that of SOFTVERBS_FABRIC or SOFTVERBS_CONFIG]
    #[arg(long, global = true, value_name = "NAME")]
    fabric: Option<String>,
    /// Take the fabric's name from this configuration file
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<String>,
    /// Only this process, and none that starts later
    #[arg(long, global = true, value_parser = clap::value_parser!(i32).range(1..))]
    pid: Option<i32>,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
pub enum Action {
    /// Put faults in force, such as loss=1% or partition,for=2s
    Add {
        #[arg(required = true, value_name = "SPEC")]
        faults: Vec<String>,
        /// The same seed gives the same decisions [default: random]
        #[arg(long, value_name = "N", env = "SOFTVERBS_SEED")]
        seed: Option<Optional<u64>>,
    },
    /// List each process's faults, and how often they were injected
    List,
    /// Remove faults, also those given by --fault
    Clear {
        /// A fault, or a kind such as `loss` [default: all]
        #[arg(value_name = "SPEC")]
        which: Option<String>,
    },
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum LinkState {
    Down,
    Up,
}

#[derive(Deserialize)]
struct Listing {
    device: String,
    faults: Vec<FaultReport>,
}

fn parse(text: &str) -> Result<Vec<Fault>, Failure> {
    let faults = match Fault::parse_list(text) {
        Ok(none) if none.is_empty() => text.parse().map(|fault| vec![fault]),
        parsed => parsed,
    };
    faults.map_err(|error| Failure::new(format!("the fault {text:?}: {error}")))
}

pub fn fault(action: Option<Action>, recipients: &Recipients) -> Result<(), Failure> {
    match action.unwrap_or(Action::List) {
        Action::Add { faults, seed } => {
            let lists = faults.iter().map(|text| parse(text)).collect::<Result<Vec<_>, _>>()?;
            let faults = lists.concat();
            recipients.check_each(&faults)?;
            let change = Change::add_faults(&faults, seed.and_then(|seed| seed.0));
            recipients.change(&change, Some("the device or port that the fault names"))
        }
        Action::Clear { which } => {
            if let Some(which) = which.as_deref().filter(|which| !Fault::is_kind(which)) {
                parse(which)?;
            }
            let needed = which.as_ref().map(|which| format!("the fault {which:?}"));
            recipients.change(&Change::clear_faults(which), needed.as_deref())
        }
        Action::List => list(recipients),
    }
}

pub fn link(state: LinkState, port: String, recipients: &Recipients) -> Result<(), Failure> {
    port.parse::<PortName>().map_err(|problem| Failure::new(format!("{port:?}: {problem}")))?;
    let needed = format!("the port {port:?}");
    recipients.change(&Change::Link { port, up: state == LinkState::Up }, Some(&needed))
}

impl Recipients {
    fn fabric(&self) -> Result<String, Failure> {
        let lookup = |name: &str| match name {
            Settings::FABRIC => self.fabric.clone().or_else(|| std::env::var(name).ok()),
            Settings::CONFIG => self.config.clone().or_else(|| std::env::var(name).ok()),
            _ => None,
        };
        Ok(Config::from_lookup(lookup)?.devices.swap_remove(0).fabric)
    }

    /// Refuses the whole list if one of its faults names a device or a port that no process has.
    fn check_each(&self, faults: &[Fault]) -> Result<(), Failure> {
        if faults.len() < 2 {
            return Ok(());
        }
        let request = Request::Suit(faults.iter().map(Fault::to_string).collect());
        let mut answers = control::ask(&self.fabric()?, &request)?;
        answers.retain(|answer| self.pid.is_none_or(|pid| pid == answer.pid));
        for (index, fault) in faults.iter().enumerate().filter(|_| !answers.is_empty()) {
            if answers.iter().all(|it| it.outcome.as_ref().is_ok_and(|all| all[index] == false)) {
                let needed = format!("the device or port that {:?} names", fault.to_string());
                return Err(Failure::new(format!("no running process has {needed}")));
            }
        }
        Ok(())
    }

    /// It is an error if no process has what the change `needs`.
    fn change(&self, change: &Change, needs: Option<&str>) -> Result<(), Failure> {
        let fabric = self.fabric()?;
        let answers = control::change(&fabric, self.pid, change)?;
        if self.json {
            let describe = |answer: &Answer| match &answer.outcome {
                Ok(count) => json!({ "pid": answer.pid, "changed": count }),
                Err(why) => json!({ "pid": answer.pid, "error": why.to_string() }),
            };
            writeln!(io::stdout(), "{:#}", Value::from_iter(answers.iter().map(describe)))?;
        }
        for Answer { pid, outcome } in &answers {
            match outcome {
                Ok(_) => {}
                Err(Unanswered::Refused(why)) => {
                    return Err(Failure::new(format!("process {pid}: {why}")));
                }
                Err(why) => {
                    eprintln!("softverbs: process {pid}: {why}; it gets this when it resumes")
                }
            }
        }
        let only_restores = matches!(change, Change::Link { up: true, .. }) || needs.is_none();
        let complaint = match (self.pid, needs) {
            (Some(pid), _) if answers.is_empty() => {
                format!("process {pid} is not one of yours with a device open in fabric {fabric:?}")
            }
            _ if answers.is_empty() && only_restores => return Ok(()),
            _ if answers.is_empty() => {
                format!("no process of yours has a device open in fabric {fabric:?}")
            }
            (_, Some(needs)) if !answers.iter().any(Answer::has_taken_change) => {
                format!("no running process has {needs}")
            }
            _ => return Ok(()),
        };
        Err(Failure::new(complaint))
    }
}

fn list(recipients: &Recipients) -> Result<(), Failure> {
    let mut rows = Vec::new();
    for Answer { pid, outcome } in control::ask(&recipients.fabric()?, &Request::Faults)? {
        match outcome {
            _ if recipients.pid.is_some_and(|wanted| wanted != pid) => {}
            Ok(listing) => {
                let Listing { device, faults } = serde_json::from_value(listing)?;
                rows.extend(faults.into_iter().map(|report| (pid, device.clone(), report)));
            }
            Err(why) => eprintln!("softverbs: process {pid}: {why}"),
        }
    }
    let mut out = io::stdout().lock();
    if recipients.json {
        let describe = |(pid, device, report): (i32, String, FaultReport)| {
            let mut row = json!(report);
            (row["pid"], row["device"]) = (pid.into(), device.into());
            row
        };
        return Ok(writeln!(out, "{:#}", Value::from_iter(rows.into_iter().map(describe)))?);
    }
    let mut table = Table::new(&[">PID", "DEVICE", "STATE", ">SEEN", ">STRUCK", ">SEED", "FAULT"]);
    for (pid, device, FaultReport { fault, seed, state, seen, struck, .. }) in rows {
        table.add(&[&pid, &device, &state, &seen, &struck, &seed, &fault]);
    }
    Ok(table.lines().try_for_each(|line| writeln!(out, "{line}"))?)
}
