//! The rows that measure Open MPI.

use crate::compare::programs::mpi::{Carrier, Mpi, Ranks, SIZES};
use crate::compare::row::Table;
use crate::compare::row::Target::{self, AtMost};
use crate::compare::testbed::Place::OneHost;

pub fn mpi() -> Table {
    let mut table = Table::new("Open MPI on UCX");
    let mut add = |(place, peer), ranks, operation, bytes, target| {
        let job = |carrier| OneHost.run(Mpi { ranks, carrier, operation, bytes });
        table
            .row(format!("{place}: {operation} {bytes} B"), "µs", job(Carrier::Softverbs))
            .beside(peer, job(Carrier::OpenMpi))
            .target(target);
    };
    for bytes in SIZES {
        let target = match bytes {
            8 => AtMost(1.5),
            // That is 1.2 times the rate.
            0x10_0000 => AtMost(0.833),
            _ => Target::None,
        };
        add(("One host", "shared memory"), Ranks::OneHost, "pingpong", bytes, target);
    }
    let (two, eight) = (Ranks::Cluster { hosts: 2, each: 1 }, Ranks::Cluster { hosts: 4, each: 2 });
    for (place, ranks, operation, target) in [
        ("2 hosts", two, "pingpong", 1.15),
        ("2 hosts", two, "allreduce", 1.15),
        ("2 hosts", two, "alltoall", 1.15),
        ("8 ranks on one host", Ranks::Crowded(8), "allreduce", 1.0),
        ("8 ranks on one host", Ranks::Crowded(8), "alltoall", 1.0),
        ("8 ranks on 4 hosts", eight, "allreduce", 1.0),
        ("8 ranks on 4 hosts", eight, "alltoall", 1.0),
    ] {
        for bytes in SIZES {
            add((place, "TCP"), ranks, operation, bytes, AtMost(target));
        }
    }
    table
}
