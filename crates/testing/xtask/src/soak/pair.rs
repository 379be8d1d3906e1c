//! The two processes on one link, and the faults that strike them.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use fastrand::Rng;
use rustix::process::{Pid, Signal, kill_process};

use super::RECOVERY_TIMEOUT;
use super::hosts::{self, Hosts};
use super::results::{self, Tally, Usage};
use crate::system::interrupt::{sleep_ms, wait_for};
use crate::system::workspace::Workspace;
use crate::system::{Line, Log, Process, network};

/// The lowest sample may still have caught a connection, which is worth about this much.
const KIB_TOLERANCE: u64 = 2048;
const DESCRIPTOR_TOLERANCE: u64 = 4;
/// The user that a victim becomes.
const OTHER_USER: &str = "4321";

#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    OneHost,
    TwoHosts,
    Cluster,
}

pub struct Link {
    pub name: &'static str,
    pub place: Place,
    pub options: &'static str,
}

/// The survivor lives throughout, on host 1. The victim is killed and started again.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Survivor,
    Victim,
}

/// A running `soak.c`.
struct Program {
    /// In a cluster this is the `softverbs on` that stands for the program.
    process: Process,
    pid: Pid,
}

impl Program {
    fn signal(&self, signal: Signal) -> Result<()> {
        self.process.check_running()?;
        Ok(kill_process(self.pid, signal)?)
    }

    fn await_end(&self) -> Result<()> {
        wait_for("a killed process to end", RECOVERY_TIMEOUT, || {
            Ok((!self.process.is_running()).then_some(()))
        })
    }
}

/// All that is needed to start the programs of one link.
struct Launcher {
    link: &'static Link,
    hosts: Hosts,
    program: Line,
    /// Where the victims' devices leave their counters.
    counters: PathBuf,
}

impl Launcher {
    fn host(&self, role: Role) -> usize {
        if role == Role::Survivor || self.link.place == Place::OneHost { 1 } else { 2 }
    }

    fn start(&self, role: Role, log: Log, random: &mut Rng) -> Result<Program> {
        let end = |role| format!("{} {}", self.hosts.address(self.host(role)), 7000 + role as u16);
        let (mut options, seed) = (Line::default(), random.u32(..));
        let peer = if role == Role::Survivor { Role::Victim } else { Role::Survivor };
        let mut line = self.program.words(format!("{seed} {} {}", end(role), end(peer)));
        // A cluster's programs cannot change their user.
        if role == Role::Victim && self.link.place != Place::Cluster {
            (line, options) = (line.arg(OTHER_USER), options.arg("--counters").arg(&self.counters));
        }
        let whole = self.hosts.exec(self.host(role), &options).then(&line);
        let process = Process::start_with(&whole, log, Signal::KILL)?;
        let pid = wait_for("a program to start", RECOVERY_TIMEOUT, || {
            process.check_running().and_then(|()| hosts::find_process(&line))
        })?;
        Ok(Program { process, pid })
    }
}

pub struct Pair {
    /// By role. They are dropped before their hosts.
    programs: [Program; 2],
    launcher: Launcher,
    kib: Usage,
    descriptors: Usage,
}

pub fn sleep_at_random(random: &mut Rng) -> Result<()> {
    sleep_ms(100 * random.u64(1..=8))
}

impl Pair {
    pub fn start(link: &'static Link, workspace: &Workspace, random: &mut Rng) -> Result<Self> {
        let program = workspace.compile("programs/soak.c", "-pthread -libverbs -lrdmacm")?;
        let make = if link.place == Place::Cluster { Hosts::cluster } else { Hosts::veth };
        let hosts = make(&workspace.softverbs, &network::unique_name(link.name), link.options)?;
        let launcher = Launcher { link, hosts, program, counters: workspace.path(link.name) };
        let mut start = |role| launcher.start(role, Log::new()?, random);
        let programs = [start(Role::Survivor)?, start(Role::Victim)?];
        Ok(Self { programs, launcher, kib: Usage::default(), descriptors: Usage::default() })
    }

    pub fn link(&self) -> &'static Link {
        self.launcher.link
    }

    fn program(&self, role: Role) -> &Program {
        &self.programs[role as usize]
    }

    pub fn check_running(&self) -> Result<()> {
        self.programs.iter().try_for_each(|program| program.process.check_running())
    }

    pub fn tally(&self, roles: &[Role]) -> Tally {
        Tally::of(&roles.iter().map(|&it| self.program(it).process.log.text()).collect::<String>())
    }

    /// Injects a fault that must break no connection, and returns the name under which it is counted.
    pub fn disturb(&self, random: &mut Rng) -> Result<&'static str> {
        let program = &self.programs[random.usize(..2)];
        if random.u8(..3) == 0 {
            return hosts::kill_keepers(program.pid).map(|()| "kills of keepers");
        }
        program.signal(Signal::STOP)?;
        sleep_at_random(random)?;
        program.signal(Signal::CONT).map(|()| "stops")
    }

    /// Injects any fault, and returns the name under which it is counted.
    pub fn inject_fault(&mut self, random: &mut Rng) -> Result<&'static str> {
        let (hosts, place) = (&self.launcher.hosts, self.link().place);
        let (host, all_cables) = (random.usize(1..=2), random.bool());
        match random.u8(..8) {
            0..=2 => self.disturb(random),
            3..=5 => {
                self.program(Role::Victim).signal(Signal::KILL)?;
                self.replace_victim(random).map(|()| "kills")
            }
            6 => {
                hosts.set_cable(host, all_cables, "down")?;
                sleep_at_random(random)?;
                hosts.set_cable(host, all_cables, "up").map(|()| "cable flaps")
            }
            _ if place == Place::Cluster => {
                self.check_running()?;
                hosts.softverbs().words("host kill node2").run()?;
                sleep_at_random(random)?;
                hosts.softverbs().words("host start node2").run()?;
                self.replace_victim(random).map(|()| "power cuts")
            }
            _ => {
                let mut link = hosts.softverbs().words("link");
                // A victim that changed its user meanwhile would not hear that the port is up again.
                if place == Place::OneHost {
                    let survivor = self.program(Role::Survivor).pid.as_raw_pid();
                    link = link.words(format!("--pid {survivor}"));
                }
                link.words("down 1").run()?;
                sleep_at_random(random)?;
                link.words("up 1").run().map(|_| "port flaps")
            }
        }
    }

    fn replace_victim(&mut self, random: &mut Rng) -> Result<()> {
        let victim = &mut self.programs[Role::Victim as usize];
        victim.await_end()?;
        *victim = self.launcher.start(Role::Victim, victim.process.log.clone(), random)?;
        Ok(())
    }

    pub fn sample(&mut self) -> Result<()> {
        let [descriptors, kib] = hosts::usage(self.program(Role::Survivor).pid)?;
        self.descriptors.0.push(descriptors);
        self.kib.0.push(kib);
        Ok(())
    }

    pub fn has_grown(&self) -> bool {
        self.kib.has_grown(KIB_TOLERANCE) || self.descriptors.has_grown(DESCRIPTOR_TOLERANCE)
    }

    /// See [`results::promoted`]. Only the victims that have been killed count.
    pub fn promoted(&self) -> [u64; 2] {
        results::promoted(&fs::read_to_string(&self.launcher.counters).unwrap_or_default())
    }

    pub const HEADINGS: [&str; 9] = [
        "Link",
        "Rounds",
        "Connections",
        "Broken",
        "Refused",
        "Promoted requests",
        "MiB by reference",
        "KiB, second and last quarter",
        "Descriptors",
    ];

    pub fn cells(&self) -> [String; 9] {
        let Tally { rounds, whole, broken, refused } = self.tally(&[Role::Survivor, Role::Victim]);
        let [promoted, referred] = self.promoted();
        let [rounds, made, broken, refused, promoted, referred] =
            [rounds, whole + broken, broken, refused, promoted, referred >> 20]
                .map(|it| it.to_string());
        let (name, kib, descriptors) =
            (self.link().name.into(), self.kib.cell(), self.descriptors.cell());
        [name, rounds, made, broken, refused, promoted, referred, kib, descriptors]
    }
}
