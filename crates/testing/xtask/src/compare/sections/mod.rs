//! What is measured, beside what, and the targets. Counts keep each turn to a fraction of a second.

mod mpi;
mod scale;
mod upper;
mod verbs;
mod wire;

use std::fmt;

use clap::ValueEnum;

use super::row::Table;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Section {
    /// One host, beside UCX's shared memory and TCP
    Shm,
    /// One host from 1 B to 8 MiB, beside UCX
    Sweep,
    /// The safe API and its mapped memory, beside UCX and the C path
    Mapped,
    /// Open MPI on one host and in a cluster, beside its own shared memory and TCP
    Mpi,
    /// qperf over RDS, beside TCP; silent Writes beside messages
    Rds,
    /// qperf, iperf3 and epoll loops over SDP, and rstream over rsockets, beside TCP
    Sdp,
    /// Two network namespaces on a veth pair, beside UCX over TCP (needs root)
    Roce,
    /// The same over iWARP (needs root)
    Iwarp,
    /// InfiniBand beside RoCE, on one host and on a veth pair (needs root)
    Infiniband,
    /// iperf3 over softverbs ipoib, beside the veth pair; memory for 128 peers (needs root)
    Ipoib,
    /// iSER and SRP initiators against softverbs target, beside tgt (needs root)
    Storage,
    /// Inside the emulated guest of scripts/kernel-peer, beside rxe and siw (needs root)
    Guest,
    /// Many QPs, connections, processes, regions, threads and hosts
    Scale,
    /// Latency and bandwidth by message size, for the plot (needs root)
    Sizes,
}

impl Section {
    pub fn needs_root(self) -> bool {
        !matches!(
            self,
            Self::Shm
                | Self::Sweep
                | Self::Mapped
                | Self::Mpi
                | Self::Rds
                | Self::Sdp
                | Self::Scale
        )
    }

    /// There must be at least one MTU.
    pub fn table(self, mtus: &[u32]) -> Table {
        match self {
            Self::Shm => verbs::shm(),
            Self::Sweep => verbs::sweep(),
            Self::Mapped => verbs::mapped(),
            Self::Mpi => mpi::mpi(),
            Self::Rds => upper::rds(),
            Self::Sdp => upper::sdp(),
            Self::Roce => wire::roce(mtus),
            Self::Iwarp => wire::iwarp(mtus),
            Self::Infiniband => wire::infiniband(mtus),
            Self::Ipoib => upper::ipoib(mtus),
            Self::Storage => upper::storage(mtus[0]),
            Self::Guest => verbs::guest(),
            Self::Scale => scale::scale(),
            Self::Sizes => verbs::sizes(mtus[0]),
        }
    }
}

impl fmt::Display for Section {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}
