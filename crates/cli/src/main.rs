//! The `softverbs` program, which carries the drop-in libraries inside it.

// Rust's own start-up ignores SIGPIPE and reopens closed standard streams, and `run` would pass
// both changes on to its command.
#![no_main]

mod bench;
mod cluster;
mod devices;
mod devinfo;
mod doctor;
mod explore;
mod failure;
mod faults;
mod ipoib;
mod launch;
mod manual;
mod options;
mod scope;
mod sdp;
mod status;
mod storage;
mod sysfs;
mod table;
mod unpack;

use std::ffi::{OsString, c_int};
use std::path::PathBuf;

use clap::{CommandFactory, Parser, Subcommand};

use failure::Failure;
use options::DeviceOptions;
use scope::{ClusterChoice, Topic};
use sdp::SdpOptions;

/// RDMA on any Linux machine: no adapter, no kernel module, no root.
#[derive(Parser)]
#[command(name = "softverbs", version, arg_required_else_help = false)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a program, and its children, on the softverbs device
    Run {
        #[command(flatten)]
        device: DeviceOptions,
        /// The program and its arguments
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<OsString>,
        #[command(flatten)]
        sdp: SdpOptions,
    },
    /// Print the variables that `run` sets, for a shell: eval "$(softverbs env)"
    Env {
        /// Unpack the libraries here instead of in the user's cache
        #[arg(long)]
        dir: Option<PathBuf>,
        #[command(flatten)]
        device: DeviceOptions,
        #[command(flatten)]
        sdp: SdpOptions,
    },
    /// Run a test many times under --strict --shake, and group its failures
    Explore(explore::Options),
    /// Make hosts that are joined by RDMA, and run a program there
    Cluster(cluster::Options),
    /// Run a program on a host of a cluster
    On {
        #[command(flatten)]
        cluster: ClusterChoice,
        /// The host, such as node2
        host: String,
        /// The program and its arguments
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<OsString>,
    },
    /// Cut the power of a cluster's host, or start it again
    Host {
        /// Whether to cut the power or to restore it
        action: cluster::Power,
        /// The host, such as node2
        host: String,
        #[command(flatten)]
        cluster: ClusterChoice,
    },
    /// Connect two processes, move verified data, and report latency and bandwidth
    Bench(bench::Options),
    /// Make a network interface that carries IP over RDMA
    Ipoib {
        #[command(flatten)]
        options: ipoib::Options,
        #[command(flatten)]
        device: DeviceOptions,
    },
    /// Serve files as SCSI disks over iSER and SRP
    Target(storage::target::Options),
    /// Copy a file to or from a disk that is served over iSER or SRP
    Copy(storage::copy::Options),
    /// Add, list and clear faults in running processes
    Fault {
        #[command(subcommand)]
        action: Option<faults::Action>,
        #[command(flatten)]
        recipients: faults::Recipients,
    },
    /// Pull or plug in a cable in a cluster, or take a port of running processes down or up
    Link {
        /// The state that the cable or port is to have
        state: faults::LinkState,
        /// In a cluster, HOST or HOST/RAIL. Otherwise the port's number, interface or address, or
        /// DEVICE/PORT
        port: String,
        /// Also change the rate that the port reports, such as 25Gbit or '4X HDR'
        #[arg(long, value_name = "RATE")]
        speed: Option<softverbs_config::LinkRate>,
        #[command(flatten)]
        recipients: faults::Recipients,
    },
    /// List the devices, their ports and their addresses
    Devices {
        /// Print JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        device: DeviceOptions,
    },
    /// Write the devices' files of /sys and /dev to a folder, for programs that bypass the C library
    Sysfs(sysfs::Options),
    /// Show the running processes, their QPs, what they have dropped and their last errors
    Status {
        /// Print JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        filter: status::Filter,
    },
    /// Watch the running processes' traffic
    Top(status::top::Options),
    /// Check what this machine allows, and say how to turn on what is missing
    Doctor {
        /// Print JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        device: DeviceOptions,
    },
    /// Print a file for --config that imitates the adapters in saved `ibv_devinfo -v` output
    ImportDevinfo(devinfo::Options),
    /// Print a script that completes these commands in a shell
    Completions {
        /// The shell that is to read the script
        shell: clap_complete::Shell,
    },
    /// Print the manual page
    Man {
        /// Write it to this folder instead, along with a page for each command
        #[arg(long)]
        dir: Option<PathBuf>,
    },
    /// Answer for this host a command that spans a cluster
    #[command(hide = true)]
    Answer { topic: Topic, question: String },
}

fn execute() -> Result<(), Failure> {
    if cluster::ssh::is_our_name() {
        return cluster::ssh::run();
    }
    match Cli::try_parse().map_err(Failure::usage)?.command {
        Command::Run { device, command, sdp } => launch::run(&device, &sdp, &command),
        Command::Env { dir, device, sdp } => launch::env(&device, &sdp, dir.as_deref()),
        Command::Explore(options) => explore::run(&options),
        Command::Cluster(options) => cluster::run(options),
        Command::On { cluster, host, command } => cluster::on(&cluster, &host, command),
        Command::Host { action, host, cluster } => cluster::power(&cluster, &host, action),
        Command::Answer { topic: Topic::Status, question } => {
            scope::answer::<status::Question>(&question)
        }
        Command::Answer { topic: Topic::Control, question } => {
            scope::answer::<faults::Question>(&question)
        }
        Command::Answer { topic: Topic::ReadPorts, question } => {
            scope::answer::<cluster::counters::ReadPorts>(&question)
        }
        Command::Answer { topic: Topic::WriteLines, question } => {
            scope::answer::<cluster::counters::WriteLines>(&question)
        }
        Command::Fault { action, recipients } => faults::fault(action, &recipients),
        Command::Link { state, port, speed, recipients } => {
            faults::link(state, port, speed, &recipients)
        }
        Command::Bench(options) => bench::run(options),
        Command::Ipoib { options, device } => ipoib::run(options, device),
        Command::Target(options) => storage::target::run(&options),
        Command::Copy(options) => storage::copy::run(&options),
        Command::Devices { json, device } => devices::show(&device, json),
        Command::Sysfs(options) => sysfs::run(&options),
        Command::Status { json, filter } => status::show(&filter, json),
        Command::Top(options) => status::top::run(&options),
        Command::Doctor { json, device } => doctor::run(&device, json),
        Command::ImportDevinfo(options) => devinfo::import(&options),
        Command::Completions { shell } => manual::completions(Cli::command(), shell),
        Command::Man { dir } => manual::man(Cli::command(), dir.as_deref()),
    }
}

#[unsafe(no_mangle)]
extern "C" fn main() -> c_int {
    execute().map_or_else(Failure::report, |()| 0)
}
