//! Network namespaces and veth pairs.

use std::time::Duration;

use anyhow::{Result, ensure};
use rustix::process::{Pid, Signal, geteuid, kill_process};

use super::{Line, interrupt};

pub fn check_root() -> Result<()> {
    ensure!(geteuid().is_root(), "making network namespaces needs root");
    Ok(())
}

/// A name that no other run on this machine has.
pub fn unique_name(task: &str) -> String {
    format!("softverbs-{task}-{}", std::process::id())
}

/// Dropping it kills all that runs in it, such as keepers, and deletes it.
pub struct Namespace {
    pub name: String,
}

impl Namespace {
    pub fn new(name: String) -> Result<Self> {
        Line::new(format!("ip netns add {name}")).run()?;
        Ok(Self { name })
    }

    /// The prefix that runs a command here.
    pub fn exec(&self) -> Line {
        Line::new(format!("ip netns exec {}", self.name))
    }

    pub fn ip(&self, command: impl AsRef<str>) -> Result<String> {
        Line::new(format!("ip -n {}", self.name)).words(command).run()
    }

    /// Adds a veth pair whose ends are both called `interface`.
    pub fn connect(&self, peer: &Namespace, interface: &str) -> Result<()> {
        let peer = &peer.name;
        self.ip(format!("link add {interface} type veth peer name {interface} netns {peer}"))?;
        Ok(())
    }

    pub fn processes(&self) -> Result<Vec<Pid>> {
        let list = Line::new(format!("ip netns pids {}", self.name)).run()?;
        Ok(list.lines().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)).collect())
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        // A process may start another before it is killed, so this looks again until none is left.
        for _ in 0..100 {
            let processes = self.processes().unwrap_or_default();
            if processes.is_empty() {
                break;
            }
            for pid in processes {
                let _ = kill_process(pid, Signal::KILL);
            }
        }
        if let Err(error) = Line::new(format!("ip netns delete {}", self.name)).run() {
            eprintln!("{error:#}");
        }
    }
}

/// The address of host `number` on the first network. The prefix is for documentation (RFC 5737).
pub fn address(number: usize) -> String {
    format!("198.51.100.{number}")
}

/// Makes hosts 1 and 2, each with an `eth0` on one veth pair.
pub fn veth_pair(name: &str, mtu: u32) -> Result<[Namespace; 2]> {
    let hosts = [Namespace::new(format!("{name}-1"))?, Namespace::new(format!("{name}-2"))?];
    hosts[0].connect(&hosts[1], "eth0")?;
    for (host, number) in hosts.iter().zip(1..) {
        host.ip("link set lo up")?;
        // BBR's pacing would slow the peers on TCP, and flatter us.
        host.exec().words("sysctl -qw net.ipv4.tcp_congestion_control=reno").run()?;
        host.ip(format!("address add {}/24 dev eth0", address(number)))?;
        host.ip(format!("link set eth0 mtu {mtu} up"))?;
    }
    for host in &hosts {
        interrupt::wait_for("the veth pair", Duration::from_secs(30), || {
            Ok(host.ip("link show eth0")?.contains("state UP").then_some(()))
        })?;
    }
    Ok(hosts)
}
