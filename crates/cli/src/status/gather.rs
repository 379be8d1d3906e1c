//! Collects the status of the running processes.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use clap::Args;
use serde::{Deserialize, Serialize};
use softverbs_config::Settings;
use softverbs_engine::control::{self, Request, Unanswered};
use softverbs_engine::status::{DeviceStatus, Page, QpStatus};

use crate::failure::Failure;
use crate::scope::{self, HostChoice, Scope, Topic};

/// After this long, no more pages of QPs are asked for.
const PAGING_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Args)]
pub struct Filter {
    /// Show only this fabric [default: all]
    #[arg(long, value_name = "NAME", env = Settings::FABRIC)]
    fabric: Option<String>,
    #[command(flatten)]
    hosts: HostChoice,
}

impl Filter {
    pub fn source(&self) -> Result<Source, Failure> {
        let given = self.fabric.clone().filter(|name| !name.trim().is_empty());
        let lookup = |name: &str| given.clone().filter(|_| name == Settings::FABRIC);
        let checked = Settings::from_lookup(lookup)?.fabric;
        Ok(Source { scope: self.hosts.scope()?, fabric: given.map(|_| checked) })
    }
}

/// This user's processes in one fabric, or in every one.
pub struct Source {
    pub scope: Scope,
    pub fabric: Option<String>,
}

impl Source {
    pub fn gather(&self) -> Result<Vec<Process>, Failure> {
        let answers = self.scope.ask(Question { fabric: self.fabric.clone() })?;
        Ok(answers.into_iter().map(|(host, process)| Process { host, ..process }).collect())
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ProcessState {
    Running,
    Stopped,
    /// It is not stopped, and has given no answer or none that was understood.
    Silent,
}

impl ProcessState {
    pub const fn name(self) -> &'static str {
        ["running", "stopped", "silent"][self as usize]
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Process {
    /// `None` outside a cluster.
    pub host: Option<String>,
    /// `None` outside our pid namespace.
    pub pid: Option<i32>,
    /// Its pid in its own namespace, in that case.
    #[serde(skip)]
    pub hidden_pid: Option<u32>,
    pub name: String,
    pub fabric: String,
    pub state: ProcessState,
    /// Why it is silent.
    pub error: Option<String>,
    pub devices: Vec<DeviceStatus>,
}

/// The fabrics in which anyone's devices are open, by the names of their sockets.
fn fabrics() -> BTreeSet<String> {
    let table = std::fs::read("/proc/thread-self/net/unix").unwrap_or_default();
    let table = String::from_utf8_lossy(&table);
    let named = table.lines().filter_map(|line| control::fabric_of(line.split_once(" @")?.1));
    named.chain(["default"]).map(String::from).collect()
}

fn name_of(pid: i32) -> String {
    let name = std::fs::read(format!("/proc/{pid}/comm")).unwrap_or_default();
    String::from_utf8_lossy(name.strip_suffix(b"\n").unwrap_or(&name)).into()
}

type Answer = (i32, Result<Page, Unanswered>);

fn ask(fabric: &str, from: u16) -> Result<impl Iterator<Item = Answer>, Failure> {
    let parse =
        |value| serde_json::from_value(value).map_err(|it| Unanswered::Refused(it.to_string()));
    let answers = control::ask(fabric, &Request::Status { from })?;
    Ok(answers.into_iter().map(move |answer| (answer.pid, answer.outcome.and_then(parse))))
}

/// Each device's first page, with the QPs of its later ones.
fn all_pages(fabric: &str) -> Result<Vec<Answer>, Failure> {
    let (mut answers, deadline): (Vec<_>, _) =
        (ask(fabric, 0)?.collect(), Instant::now() + PAGING_TIMEOUT);
    let mut firsts: Vec<_> = answers.iter_mut().filter_map(|(_, it)| it.as_mut().ok()).collect();
    while let Some(from) = firsts.iter().filter_map(|page| page.next).min()
        && Instant::now() < deadline
    {
        let mut later: BTreeMap<_, _> =
            ask(fabric, from)?.filter_map(|(_, page)| page.ok()).map(|it| (it.id, it)).collect();
        for first in &mut firsts {
            let Some(wanted) = first.next else { continue };
            // Every device is asked from the same QP on, so some repeat QPs that we have.
            let page = later.remove(&first.id).unwrap_or_default();
            let is_new = |qp: &QpStatus| qp.number as u16 >= wanted;
            first.device.qps.extend(page.device.qps.into_iter().filter(is_new));
            first.next = page.next.map(|next| next.max(wanted));
        }
    }
    Ok(answers)
}

fn in_fabric(fabric: &str) -> Result<impl Iterator<Item = Process>, Failure> {
    let mut processes = BTreeMap::new();
    for (pid, outcome) in all_pages(fabric)? {
        let hidden_pid = outcome.as_ref().ok().filter(|_| pid == 0).map(|page| page.pid);
        let process = processes.entry((pid, hidden_pid)).or_insert_with(|| Process {
            host: None,
            pid: (pid > 0).then_some(pid),
            hidden_pid,
            name: name_of(pid),
            fabric: fabric.into(),
            state: ProcessState::Running,
            error: None,
            devices: Vec::new(),
        });
        match outcome {
            Ok(page) => {
                process.name = page.process;
                process.devices.push(page.device);
                process.devices.sort_by(|a, b| a.name.cmp(&b.name));
            }
            Err(Unanswered::Stopped) => process.state = ProcessState::Stopped,
            Err(why) => {
                (process.state, process.error) = (ProcessState::Silent, Some(why.to_string()))
            }
        }
    }
    Ok(processes.into_values())
}

/// Asks for the processes of one host.
#[derive(Serialize, Deserialize)]
pub struct Question {
    fabric: Option<String>,
}

impl scope::Question for Question {
    const TOPIC: Topic = Topic::Status;
    type Answer = Process;

    fn answer(self) -> Result<Vec<Process>, Failure> {
        let mut processes = Vec::new();
        for fabric in self.fabric.map_or_else(fabrics, |fabric| [fabric].into()) {
            processes.extend(in_fabric(&fabric)?);
        }
        Ok(processes)
    }
}
