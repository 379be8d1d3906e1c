//! The `fault` and `link` commands, which change running processes.

use std::io::{self, Write};

use clap::{Args, Subcommand, ValueEnum};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use softverbs_cluster::Cluster;
use softverbs_config::{Config, Fault, LinkRate, PortName, Settings};
use softverbs_engine::control::{self, Answer, Change, Request, Unanswered};
use softverbs_engine::{FaultReport, devices};

use crate::failure::Failure;
use crate::options::Optional;
use crate::scope::{self, HostChoice, Scope, Topic};
use crate::table::{Column, Table, or_dash};

/// The processes that a command is sent to.
#[derive(Args)]
pub struct Recipients {
    /// Act on the processes of this fabric [default: that of SOFTVERBS_FABRIC or SOFTVERBS_CONFIG]
    #[arg(long, global = true, value_name = "NAME")]
    fabric: Option<String>,
    /// Take the fabric's name from this configuration file
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<String>,
    /// Act only on this process, and on none that starts later
    #[arg(long, global = true, value_parser = clap::value_parser!(i32).range(1..))]
    pid: Option<i32>,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    hosts: HostChoice,
}

#[derive(Subcommand)]
pub enum Action {
    /// Inject faults into running processes
    Add {
        /// A fault, such as loss=1% or partition,for=2s
        #[arg(required = true, value_name = "SPEC")]
        faults: Vec<String>,
        /// Make the same decisions as another run with this seed [default: random]
        #[arg(long, value_name = "N", env = "SOFTVERBS_SEED")]
        seed: Option<Optional<u64>>,
    },
    /// List each process's faults, and how often they were injected
    List,
    /// Remove faults, including those given by --fault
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
    device: Option<String>,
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
    let scope = recipients.hosts.scope()?;
    let audience = Audience { recipients, scope };
    match action.unwrap_or(Action::List) {
        Action::Add { faults, seed } => {
            let lists = faults.iter().map(|text| parse(text)).collect::<Result<Vec<_>, _>>()?;
            let faults = lists.concat();
            audience.check_each(&faults)?;
            let change = Change::add_faults(&faults, seed.and_then(|seed| seed.0));
            audience.change(change, Some("the device or port that the fault names"))
        }
        Action::Clear { which } => {
            if let Some(which) = which.as_deref().filter(|which| !Fault::is_kind(which)) {
                parse(which)?;
            }
            let needed = which.as_ref().map(|which| format!("the fault {which:?}"));
            audience.change(Change::clear_faults(which), needed.as_deref())
        }
        Action::List => audience.list(),
    }
}

pub fn link(
    state: LinkState,
    port: String,
    speed: Option<LinkRate>,
    recipients: &Recipients,
) -> Result<(), Failure> {
    let (mut scope, up) = (recipients.hosts.scope()?, state == LinkState::Up);
    if let Scope::Hosts(cluster, hosts) = &mut scope {
        let host = if recipients.hosts.names_host() { Some(hosts[0]) } else { cluster.own_host() };
        match (cluster.layout().cables(&port), host) {
            // A host's address is also that of one of its ports.
            (Ok(_), _) if port.starts_with(char::is_alphabetic) && speed.is_some() => {
                return Err(Failure::new("--speed needs a port's number or interface, and --host"));
            }
            (Ok((host, rails)), _) if port.starts_with(char::is_alphabetic) => {
                cluster.set_cables(host, rails.clone(), up)?;
                let row = |rail: &_| json!({ "host": host.to_string(), "rail": rail, "up": up });
                return recipients.print_json(rails.iter().map(row));
            }
            (Err(unknown), _) if port.starts_with("node") => return Err(unknown.into()),
            (_, Some(host)) => *hosts = vec![host],
            (_, None) => return Err(Failure::new("name HOST or HOST/RAIL, or a port and --host")),
        }
    }
    port.parse::<PortName>().map_err(|problem| Failure::new(format!("{port:?}: {problem}")))?;
    let needed = format!("the port {port:?}");
    let audience = Audience { recipients, scope };
    if let Some(rate) = speed.map(|rate| rate.to_string()) {
        // Both changes concern the same ports, so one report is enough.
        audience.ask(Request::Change(Change::Speed { port: port.clone(), rate }))?;
    }
    audience.change(Change::Link { port, up }, Some(&needed))?;
    if let Scope::Hosts(cluster, hosts) = &audience.scope {
        hosts.iter().try_for_each(|&host| cluster.refresh(host))?;
    }
    Ok(())
}

impl Recipients {
    fn print_json(&self, rows: impl Iterator<Item = Value>) -> Result<(), Failure> {
        if self.json {
            writeln!(io::stdout(), "{:#}", Value::from_iter(rows))?;
        }
        Ok(())
    }
}

/// A request for the processes of one host.
#[derive(Serialize, Deserialize)]
pub struct Question {
    /// By default, that of the host's configuration.
    fabric: Option<String>,
    pid: Option<i32>,
    request: Request,
}

/// Whether a host of a cluster keeps `change` for the processes that start later.
fn lasts(change: &Change) -> bool {
    match change {
        Change::AddFaults { faults, .. } => {
            faults.iter().any(|text| text.parse().is_ok_and(|fault: Fault| !fault.is_event()))
        }
        other => matches!(other, Change::ClearFaults { .. }),
    }
}

impl scope::Question for Question {
    const TOPIC: Topic = Topic::Control;
    type Answer = Answer;

    fn answer(self) -> Result<Vec<Answer>, Failure> {
        let Self { fabric, pid, request } = self;
        let installed = || Config::from_lookup(|_| None).map(Config::without_capture);
        let is_for_host = pid.is_none() && Cluster::current()?.is_some();
        let fabric = fabric.map_or_else(|| installed().map(first_fabric), Ok)?;
        let mut answers = match &request {
            Request::Change(change) if is_for_host && lasts(change) => {
                if let Change::AddFaults { faults, .. } = change {
                    let mut config = installed()?;
                    config.devices[0].faults = parse(&faults.join(";"))?;
                    devices::check_fault_scopes(&devices::create_all(&config)?)?;
                }
                control::change_for_good(&fabric, change)?
            }
            Request::Change(change) => control::change(&fabric, pid, change)?,
            request => control::ask(&fabric, request)?,
        };
        answers.retain(|answer| pid.is_none_or(|pid| pid == answer.pid));
        if is_for_host && answers.is_empty() && matches!(request, Request::Faults) {
            answers.push(Answer { pid: 0, outcome: Ok(awaiting_process(&fabric)) });
        }
        Ok(answers)
    }
}

fn first_fabric(mut config: Config) -> String {
    config.devices.swap_remove(0).fabric
}

/// A [`Listing`] of the faults that an idle host keeps for its next process.
fn awaiting_process(fabric: &str) -> Value {
    let mut reports = Vec::new();
    for change in control::recorded(fabric) {
        if let Change::AddFaults { faults, seed, .. } = change {
            let report = |fault| json!({ "fault": fault, "seed": seed, "state": "waiting", "seen": 0, "struck": 0 });
            reports.extend(faults.into_iter().map(report));
        }
    }
    json!({ "faults": reports })
}

/// The recipients, on the hosts that are meant.
struct Audience<'a> {
    recipients: &'a Recipients,
    scope: Scope,
}

/// How messages name a process.
fn process_name(host: &Option<String>, pid: i32) -> String {
    format!("process {pid}{}", host.as_ref().map(|host| format!(" on {host}")).unwrap_or_default())
}

impl Audience<'_> {
    /// `None` if a cluster's hosts are to use their own.
    fn fabric(&self) -> Result<Option<String>, Failure> {
        let Recipients { fabric, config, .. } = self.recipients;
        let variable = |name: &str| std::env::var(name).ok().filter(|_| !self.scope.is_remote());
        let lookup = |name: &str| match name {
            Settings::FABRIC => fabric.clone().or_else(|| variable(name)),
            Settings::CONFIG => config.clone().or_else(|| variable(name)),
            _ => None,
        };
        if self.scope.is_remote() && fabric.is_none() && config.is_none() {
            return Ok(None);
        }
        Ok(Some(first_fabric(Config::from_lookup(lookup)?)))
    }

    fn ask(&self, request: Request) -> Result<Vec<(Option<String>, Answer)>, Failure> {
        self.scope.ask(Question { fabric: self.fabric()?, pid: self.recipients.pid, request })
    }

    /// Refuses the whole list if one of its faults names a device or a port that no process has.
    fn check_each(&self, faults: &[Fault]) -> Result<(), Failure> {
        if faults.len() < 2 {
            return Ok(());
        }
        let answers = self.ask(Request::Suit(faults.iter().map(Fault::to_string).collect()))?;
        for (index, fault) in faults.iter().enumerate().filter(|_| !answers.is_empty()) {
            let lacks =
                |answer: &Answer| answer.outcome.as_ref().is_ok_and(|all| all[index] == false);
            if answers.iter().all(|(_, answer)| lacks(answer)) {
                let needed = format!("the device or port that {:?} names", fault.to_string());
                return Err(Failure::new(format!("no running process has {needed}")));
            }
        }
        Ok(())
    }

    /// It is an error if no process has what the change `needs`, unless hosts keep it for later ones.
    fn change(&self, change: Change, needs: Option<&str>) -> Result<(), Failure> {
        let pid = self.recipients.pid;
        let is_kept = matches!(self.scope, Scope::Hosts(..)) && pid.is_none() && lasts(&change);
        let only_restores = matches!(change, Change::Link { up: true, .. }) || needs.is_none();
        let answers = self.ask(Request::Change(change))?;
        self.recipients.print_json(answers.iter().map(|(host, Answer { pid, outcome })| {
            match outcome {
                Ok(count) => json!({ "host": host, "pid": pid, "changed": count }),
                Err(why) => json!({ "host": host, "pid": pid, "error": why.to_string() }),
            }
        }))?;
        for (host, Answer { pid, outcome }) in &answers {
            let process = process_name(host, *pid);
            match outcome {
                Ok(_) => {}
                Err(Unanswered::Refused(why)) => {
                    return Err(Failure::new(format!("{process}: {why}")));
                }
                Err(why) => eprintln!("softverbs: {process}: {why}; it gets this when it resumes"),
            }
        }
        let place = self.fabric()?.map_or("the cluster".into(), |name| format!("fabric {name:?}"));
        let complaint = match (pid, needs) {
            _ if is_kept => return Ok(()),
            (Some(pid), _) if answers.is_empty() => {
                format!("process {pid} is not one of yours with a device open in {place}")
            }
            _ if answers.is_empty() && only_restores => return Ok(()),
            _ if answers.is_empty() => format!("no process of yours has a device open in {place}"),
            (_, Some(needs)) if !answers.iter().any(|(_, answer)| answer.has_taken_change()) => {
                format!("no running process has {needs}")
            }
            _ => return Ok(()),
        };
        Err(Failure::new(complaint))
    }

    fn list(&self) -> Result<(), Failure> {
        let mut rows = Vec::new();
        for (host, Answer { pid, outcome }) in self.ask(Request::Faults)? {
            match outcome {
                Ok(listing) => {
                    let Listing { device, faults } = serde_json::from_value(listing)?;
                    let pid = device.is_some().then_some(pid);
                    let row =
                        |report| Row { host: host.clone(), pid, device: device.clone(), report };
                    rows.extend(faults.into_iter().map(row));
                }
                Err(why) => eprintln!("softverbs: {}: {why}", process_name(&host, pid)),
            }
        }
        if self.recipients.json {
            return self.recipients.print_json(rows.iter().map(|row| json!(row)));
        }
        let columns: &[Column<Row>] = &[
            ("HOST", |row| or_dash(row.host.as_ref())),
            (">PID", |row| or_dash(row.pid)),
            ("DEVICE", |row| or_dash(row.device.as_ref())),
            ("STATE", |row| row.report.state.to_string()),
            (">SEEN", |row| row.report.seen.to_string()),
            (">STRUCK", |row| row.report.struck.to_string()),
            (">SEED", |row| row.report.seed.to_string()),
            ("FAULT", |row| row.report.fault.clone()),
        ];
        let table = Table::of(&rows, &columns[usize::from(matches!(self.scope, Scope::Here))..]);
        Ok(table.lines().try_for_each(|line| writeln!(io::stdout(), "{line}"))?)
    }
}

/// One fault of one device, or of an idle host.
#[derive(Serialize)]
struct Row {
    host: Option<String>,
    pid: Option<i32>,
    device: Option<String>,
    #[serde(flatten)]
    report: FaultReport,
}
