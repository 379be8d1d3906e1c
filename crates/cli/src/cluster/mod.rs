//! The `cluster`, `on` and `host` commands.

pub mod counters;
mod each;
mod job;
mod plan;
pub mod ssh;
mod traffic;

use std::ffi::OsString;
use std::io::{self, Write};

use clap::{Args, Subcommand, ValueEnum};
use softverbs_cluster::{Cluster, Denial, Error, Host, Lifetime, Session, SignalRelay, Supervisor};
use softverbs_config::{Config, parse_fabric};

use self::traffic::TrafficCheck;
use crate::failure::Failure;
use crate::options::{DeviceOptions, cluster_arguments, prepare_files};
use crate::scope::{ClusterChoice, find_cluster};
use crate::sdp::SdpOptions;
use crate::table::Table;

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
#[command(disable_help_subcommand = true, args = cluster_arguments())]
pub struct Options {
    #[command(subcommand)]
    action: Option<Action>,
    /// Give the cluster a name, for the --cluster of commands outside it
    #[arg(long, value_name = "NAME", value_parser = parse_name, help_heading = "Cluster options")]
    name: Option<String>,
    /// Run no program, and leave the cluster up until `softverbs cluster stop NAME`
    #[arg(long, requires = "name", conflicts_with = "command", help_heading = "Cluster options")]
    detach: bool,
    /// The program to run on node1, and its arguments
    #[arg(required_unless_present = "detach", trailing_var_arg = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    device: DeviceOptions,
    #[command(flatten)]
    sdp: SdpOptions,
}

#[derive(Subcommand)]
enum Action {
    /// End a named cluster, with all that runs in it
    Stop { name: String },
    /// List your named clusters
    List,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Power {
    Kill,
    Start,
}

fn parse_name(text: &str) -> Result<String, String> {
    if text.is_empty() { Err("expected a name".into()) } else { parse_fabric(text) }
}

pub fn run(options: Options) -> Result<(), Failure> {
    match options.action {
        Some(Action::Stop { name }) => {
            let cluster = find_cluster(Some(&name))?.expect("it is named");
            counters::report(&cluster, cluster.layout().hosts());
            Ok(cluster.stop()?)
        }
        Some(Action::List) => list(),
        None => start(options),
    }
}

fn list() -> Result<(), Failure> {
    let mut table = Table::new(&["NAME", ">HOSTS", ">RAILS", ">MTU"]);
    for name in Cluster::names() {
        // It may have stopped since.
        if let Ok(layout) = Cluster::named(&name).map(|cluster| cluster.layout()) {
            table.add(&[&name, &layout.hosts, &layout.rails, &layout.mtu]);
        }
    }
    Ok(table.lines().try_for_each(|line| writeln!(io::stdout(), "{line}"))?)
}

fn start(Options { name, detach, command, device, sdp, .. }: Options) -> Result<(), Failure> {
    if Cluster::current()?.is_some() {
        return Err(Failure::new("a cluster cannot start within a cluster"));
    }
    let config = device.config()?;
    let settings = config.cluster(|name| device.get(name))?;
    if detach && (settings.each || settings.expect_traffic) {
        return Err(Failure::new(
            "--each and --expect-traffic need a program, and --detach runs none",
        ));
    }
    let check = settings.expect_traffic.then(|| TrafficCheck::new(&config));
    let lookup = |name: &str| device.get(name).or_else(|| check.as_ref()?.variable(name));
    let mut plan = plan::make(&config, settings, lookup, name)?;
    let sdp = sdp.variables(&config)?.into_iter().map(|(name, value)| (name.to_owned(), value));
    for (name, value) in sdp {
        plan.description.replaced_variables.push(name.clone());
        plan.description.default_variables.push((name, value));
    }
    prepare_files(&config)?;
    if detach {
        return Ok(Supervisor::start(&plan, Lifetime::Detached).map(drop)?);
    }

    let supervisor = Supervisor::start(&plan, Lifetime::Attached)?;
    let (cluster, relay) = (supervisor.cluster()?, SignalRelay::new()?);
    let (outcome, output) = if settings.each {
        each::run(&cluster, &relay, &command).map(|(outcome, output)| (outcome, Some(output)))?
    } else {
        (job::run(&cluster, &relay, Host::FIRST, command, Session::Shared)?, None)
    };
    counters::report(&cluster, cluster.layout().hosts());
    let verdict = check.filter(|_| outcome.is_success()).map(|check| check.judge(&cluster));
    drop(supervisor);
    // The output ends only now, as processes in the background may have held it open.
    output.into_iter().for_each(each::Output::finish);
    verdict.unwrap_or_else(|| job::end_like(outcome))
}

pub fn on(choice: &ClusterChoice, host: &str, command: Vec<OsString>) -> Result<(), Failure> {
    let cluster = choice.require()?;
    let (host, session) = (cluster.layout().host(host)?, Session::Own { on_hangup: libc::SIGKILL });
    job::end_like(job::run(&cluster, &SignalRelay::new()?, host, command, session)?)
}

pub fn power(choice: &ClusterChoice, host: &str, action: Power) -> Result<(), Failure> {
    let cluster = choice.require()?;
    let host = cluster.layout().host(host)?;
    match action {
        Power::Kill => {
            counters::report(&cluster, [host]);
            Ok(cluster.kill(host)?)
        }
        Power::Start => Ok(cluster.start(host)?),
    }
}

/// Starts a cluster and ends it, for `doctor`. Says what was seen, or why the machine denies it.
pub fn try_one() -> Result<Result<String, Denial>, Failure> {
    if let Some(host) = Cluster::current()?.and_then(|cluster| cluster.own_host()) {
        return Ok(Ok(format!("this is {host} of one")));
    }
    let plan = plan::make(&Config::from_lookup(|_| None)?, Default::default(), |_| None, None)?;
    match Supervisor::start(&plan, Lifetime::Attached) {
        Ok(_) => Ok(Ok("two hosts came up".into())),
        Err(Error::Denied(denial)) => Ok(Err(denial)),
        Err(error) => Err(error.into()),
    }
}
