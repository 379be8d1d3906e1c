//! The `bench` command, written on the safe API alone.

mod client;
mod endpoint;
mod payload;
mod peak;
mod protocol;
mod report;
mod server;

use std::io::{self, BufRead, BufReader};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use clap::Args;
use rustix::process::{Signal, set_parent_process_death_signal};
use softverbs::{Backend, Device, Transport};

use crate::failure::Failure;
use crate::options::{BackendOptions, DeviceOptions};
use protocol::LISTENING;
use report::Report;

const DEFAULT_PORT: u16 = 18515;

#[derive(Args)]
pub struct Options {
    /// Serve one client at this address of this host, then exit
    #[arg(long, value_name = "ADDRESS[:PORT]", value_parser = address)]
    #[arg(conflicts_with_all = ["client", "json", "millis"])]
    server: Option<SocketAddr>,
    /// Measure against a server at this address
    #[arg(long, value_name = "ADDRESS[:PORT]", value_parser = address)]
    client: Option<SocketAddr>,
    /// How long each measurement lasts, in milliseconds
    #[arg(long, default_value_t = 200, value_parser = clap::value_parser!(u64).range(1..=60_000))]
    millis: u64,
    /// Print the results as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    backend: BackendOptions,
    #[command(flatten)]
    device: DeviceOptions,
}

fn address(text: &str) -> io::Result<SocketAddr> {
    softverbs_config::address::resolve(text, DEFAULT_PORT)
}

/// An address of this host that the device serves, and that needs no scope.
fn own_address(device: &Device) -> Result<IpAddr, Failure> {
    let ports = device.info()?.ports.into_iter().filter(|port| port.active);
    let is_plain = |ip: &IpAddr| !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
    let found = ports.flat_map(|port| port.addresses).filter(is_plain).min_by_key(IpAddr::is_ipv6);
    // The GIDs of an InfiniBand adapter are not IP addresses.
    found
        .filter(|_| {
            device.backend() == softverbs::Backend::Softverbs
                || device.transport() != Transport::InfiniBand
        })
        .ok_or_else(|| {
            Failure::new(format!(
                "no address of {} is known; use --server and --client",
                device.name()
            ))
        })
}

/// Measures against a server in a child process.
fn locally(device: &Device, duration: Duration) -> Result<Report, Failure> {
    let ip = own_address(device)?;
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["bench", "--server", &SocketAddr::new(ip, 0).to_string()]);
    command.env(Backend::DEVICE_VARIABLE, device.name());
    // SAFETY: this is one system call, which is allowed between `fork` and `exec`.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
    let mut server = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;

    let first_line =
        server.stdout.as_mut().and_then(|out| BufReader::new(out).lines().next()?.ok());
    let address = first_line.and_then(|line| line.strip_prefix(LISTENING)?.parse().ok());
    let outcome = address
        .ok_or_else(|| Failure::new("the server did not start"))
        .and_then(|address| client::measure(device, address, duration));
    if outcome.is_err() {
        server.kill()?;
    }
    // If the server found a fault, that is the cause of whatever the client saw.
    let complaint = server.wait_with_output()?.stderr;
    match String::from_utf8_lossy(&complaint).trim().strip_prefix("softverbs: ") {
        Some(complaint) => Err(Failure::new(format!("in the server: {complaint}"))),
        None => outcome,
    }
}

pub fn run(mut options: Options) -> Result<(), Failure> {
    let address = options.server.or(options.client);
    if address.is_none() {
        options.device.default_to(Ipv4Addr::LOCALHOST.into());
    }
    options.device.apply()?;
    let device = options.backend.open(address.map(|address| address.ip()))?;
    if let Some(address) = options.server {
        return server::serve(&device, address);
    }
    let duration = Duration::from_millis(options.millis);
    let report = match options.client {
        Some(address) => client::measure(&device, address, duration)?,
        None => locally(&device, duration)?,
    };
    Ok(report.write(&mut io::stdout().lock(), options.json)?)
}
