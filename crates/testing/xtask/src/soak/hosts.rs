//! The two hosts of one link, and what can happen to them.

use std::fs;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use rustix::process::{Pid, Signal, kill_process};

use super::RECOVERY_TIMEOUT;
use crate::system::interrupt::wait_for;
use crate::system::network::{self, Namespace};
use crate::system::{Line, Log, Process};

/// RoCE packets leave from the UDP ports from this one up.
const FIRST_SOURCE_PORT: u16 = 0xc000;

/// The hosts are numbered 1 and 2.
pub enum Hosts {
    /// Network namespaces on a veth pair. `run` is the prefix that gives a program the device.
    Veth { namespaces: [Namespace; 2], softverbs: Line, run: Line },
    /// `softverbs` has the cluster's name in its environment.
    Cluster { softverbs: Line, _supervisor: Process },
}

impl Hosts {
    pub fn veth(softverbs: &Line, name: &str, options: &str) -> Result<Self> {
        let run = softverbs.words("run --port eth0").words(options);
        Ok(Self::Veth {
            namespaces: network::veth_pair(name, 1500)?,
            softverbs: softverbs.clone(),
            run,
        })
    }

    pub fn cluster(softverbs: &Line, name: &str, options: &str) -> Result<Self> {
        let line = softverbs.words(format!("cluster --name {name} {options} -- sleep infinity"));
        let supervisor = Process::start_with(&line, Log::new()?, Signal::KILL)?;
        let softverbs = Line::new(format!("env SOFTVERBS_CLUSTER={name}")).then(softverbs);
        wait_for("a cluster", RECOVERY_TIMEOUT, || {
            supervisor.check_running().map(|()| softverbs.words("on node2 -- true").run().ok())
        })?;
        Ok(Self::Cluster { softverbs, _supervisor: supervisor })
    }

    pub fn address(&self, host: usize) -> String {
        match self {
            Self::Veth { .. } => network::address(host),
            Self::Cluster { .. } => format!("198.18.1.{host}"),
        }
    }

    /// The prefix that runs a program on `host`. A cluster's programs get no `options` of their own.
    pub fn exec(&self, host: usize, options: &Line) -> Line {
        match self {
            Self::Veth { namespaces, run, .. } => {
                namespaces[host - 1].exec().then(run).then(options).arg("--")
            }
            Self::Cluster { softverbs, .. } => softverbs.words(format!("on node{host} --")),
        }
    }

    /// `state` is `up` or `down`. With `all`, a cluster's host has each of its cables changed.
    pub fn set_cable(&self, host: usize, all: bool, state: &str) -> Result<()> {
        let rail = if all { "" } else { "/1" };
        match self {
            Self::Veth { namespaces, .. } => {
                namespaces[host - 1].ip(format!("link set eth0 {state}"))
            }
            Self::Cluster { softverbs, .. } => {
                softverbs.words(format!("link {state} node{host}{rail}")).run()
            }
        }
        .map(drop)
    }

    /// The program, for the commands that concern a cluster or the processes of host 1.
    pub fn softverbs(&self) -> Line {
        match self {
            Self::Veth { namespaces, softverbs, .. } => namespaces[0].exec().then(softverbs),
            Self::Cluster { softverbs, .. } => softverbs.clone(),
        }
    }
}

fn proc_path(pid: Pid, name: &str) -> PathBuf {
    format!("/proc/{}/{name}", pid.as_raw_pid()).into()
}

/// It is empty if the process has gone.
fn proc_text(pid: Pid, name: &str) -> String {
    String::from_utf8_lossy(&fs::read(proc_path(pid, name)).unwrap_or_default()).into()
}

fn processes() -> Result<impl Iterator<Item = Pid>> {
    let number = |entry: fs::DirEntry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?);
    Ok(fs::read_dir("/proc")?.flatten().filter_map(number))
}

/// The process that has this command line, and is no fork of another that has. In a cluster it is
/// not our child.
pub fn find_process(line: &Line) -> Result<Option<Pid>> {
    let wanted = format!("{line} ");
    let has_line = |pid: &Pid| proc_text(*pid, "cmdline").replace('\0', " ") == wanted;
    let is_fork = |pid: &Pid| {
        let status = proc_text(*pid, "status");
        let parent = status.lines().find_map(|it| it.strip_prefix("PPid:")?.trim().parse().ok());
        parent.and_then(Pid::from_raw).is_none_or(|parent| has_line(&parent))
    };
    Ok(processes()?.find(|pid| has_line(pid) && !is_fork(pid) && !is_keeper(pid)))
}

fn is_keeper(pid: &Pid) -> bool {
    proc_text(*pid, "comm").starts_with("softverbs-keep")
}

/// Kills the keepers of the host on which `program` runs.
pub fn kill_keepers(program: Pid) -> Result<()> {
    let host = fs::read_link(proc_path(program, "ns/net"))?;
    ensure!(host != fs::read_link("/proc/self/ns/net")?, "a program runs outside its host");
    let is_on_host =
        |pid: &Pid| fs::read_link(proc_path(*pid, "ns/net")).is_ok_and(|it| it == host);
    for pid in processes()?.filter(is_on_host).filter(is_keeper) {
        // The keeper may have ended by itself meanwhile.
        let _ = kill_process(pid, Signal::KILL);
    }
    Ok(())
}

/// The process's descriptors, and the KiB of its memory that no file backs.
///
/// The UDP sockets through which packets leave do not count. A device keeps one for each slot that its
/// peers have had, so they are few, but their number rises for as long as victims get new slots.
pub fn usage(pid: Pid) -> Result<[u64; 2]> {
    let kib = |line: &str| {
        let value = line.strip_prefix("RssAnon:").or(line.strip_prefix("RssShmem:"))?;
        value.trim_end_matches("kB").trim().parse::<u64>().ok()
    };
    let sending_socket = |line: &str| {
        let columns: Vec<_> = line.split_whitespace().collect();
        let port = u16::from_str_radix(columns.get(1)?.split_once(':')?.1, 16).ok()?;
        let name = PathBuf::from(format!("socket:[{}]", columns.get(9)?));
        (port >= FIRST_SOURCE_PORT).then_some(name)
    };
    let senders: Vec<_> = proc_text(pid, "net/udp").lines().filter_map(sending_socket).collect();
    let all = fs::read_dir(proc_path(pid, "fd"))?.flatten().flat_map(|it| fs::read_link(it.path()));
    let descriptors = all.filter(|target| !senders.contains(target)).count() as u64;
    Ok([descriptors, proc_text(pid, "status").lines().filter_map(kib).sum()])
}
