//! Open MPI, with the program `mpi_times.c`.

use anyhow::Result;

use super::program::{Program, named_figure};
use crate::compare::testbed::{Cpus, TIMEOUT, Turn};
use crate::system::{Line, Process};

/// A job times all of these, in bytes.
pub const SIZES: [u32; 8] = [8, 256, 4 << 10, 32 << 10, 100_000, 256 << 10, 1 << 20, 4 << 20];
/// The least time of each of the runs that a job makes for a size.
const MILLISECONDS: u32 = 5;

/// Where the ranks run.
#[derive(Clone, Copy, Debug)]
pub enum Ranks {
    /// Two, each on a processor of its own.
    OneHost,
    /// So many on one host, which share the processors.
    Crowded(u32),
    /// In a cluster of so many hosts, with so many on each.
    Cluster { hosts: u32, each: u32 },
}

/// What carries the messages between ranks.
#[derive(Clone, Copy, Debug)]
pub enum Carrier {
    Softverbs,
    /// TCP between hosts and between [crowded](Ranks::Crowded) ranks, and otherwise Open MPI's own shared
    /// memory.
    OpenMpi,
}

/// The microseconds that one operation takes.
#[derive(Clone, Copy, Debug)]
pub struct Mpi {
    pub ranks: Ranks,
    pub carrier: Carrier,
    /// `pingpong`, `allreduce` or `alltoall`.
    pub operation: &'static str,
    pub bytes: u32,
}

impl Mpi {
    /// The command that starts the ranks.
    fn launcher(&self, turn: &Turn) -> Line {
        let mpirun = Line::new("mpirun.openmpi --allow-run-as-root").words(
            match (self.carrier, self.ranks) {
                (Carrier::Softverbs, _) => "--mca pml ucx",
                (Carrier::OpenMpi, Ranks::Crowded(_)) => "--mca pml ob1 --mca btl tcp,self",
                (Carrier::OpenMpi, _) => "--mca pml ob1 --mca btl vader,tcp,self",
            },
        );
        let on_one_host = |placement: &str| {
            let mpirun = mpirun.words(placement).words("--mca oob_tcp_if_include lo");
            match self.carrier {
                Carrier::OpenMpi => mpirun.words("--mca btl_tcp_if_include lo"),
                Carrier::Softverbs => mpirun
                    .words("--mca btl self --mca pml_ucx_tls any --mca pml_ucx_devices any")
                    .words("-x UCX_TLS=rc_verbs,ud_verbs,self")
                    .then(&turn.run("")),
            }
        };
        match self.ranks {
            Ranks::OneHost => on_one_host("-np 2 --bind-to core"),
            Ranks::Crowded(count) => on_one_host(&format!(
                "-np {count} --oversubscribe --bind-to none --mca mpi_yield_when_idle 1"
            )),
            Ranks::Cluster { hosts, each } => {
                let names = Vec::from_iter((1..=hosts).map(|it| format!("node{it}:{each}")));
                let cluster = turn.testbed.workspace.softverbs.arg("cluster");
                let cluster = cluster.words(format!("--hosts {hosts} --"));
                cluster.then(&mpirun).arg("-H").arg(names.join(","))
            }
        }
    }

    fn run_job(&self, turn: &Turn) -> Result<String> {
        let flags = Line::new("mpicc.openmpi --showme:compile").run()?
            + &Line::new("mpicc.openmpi --showme:link").run()?;
        let program = turn.testbed.workspace.compile("programs/mpi_times.c", &flags)?;
        let sizes = SIZES.map(|size| size.to_string()).join(" ");
        let program = program.words(format!("{} {MILLISECONDS} {sizes}", self.operation));
        let Cpus { server, client } = turn.testbed.cpus;
        let pinned = Line::new(format!("taskset -c {server},{client}"));
        Process::start(&pinned.then(&self.launcher(turn)).then(&program))?.finish(TIMEOUT)
    }
}

impl Program for Mpi {
    fn measure(&self, turn: &Turn) -> Result<f64> {
        let job = format!("{:?} {}", Self { bytes: 0, ..*self }, turn.round);
        named_figure(&turn.testbed.once(job, || self.run_job(turn))?, &self.bytes.to_string())
    }
}
