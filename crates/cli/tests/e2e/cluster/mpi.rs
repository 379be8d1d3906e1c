//! Debian's Open MPI and MPICH on UCX, with no setting but the hosts.

use super::{Desk, add};
use crate::clients::assert_mentions;
use crate::plan::{Need, Plan};

/// Runs `launcher` with the program `a.out` on three hosts, and checks that the devices carried all
/// that crossed the network.
pub fn job(desk: &Desk, compiler: &str, launcher: &str) {
    job_with(desk, "", compiler, launcher);
}

/// The same, with further `options` of the cluster.
pub fn job_with(desk: &Desk, options: &str, compiler: &str, launcher: &str) {
    desk.copy_examples();
    desk.run(&format!("{compiler} mpi_check.c"));
    let output = desk.run_inside(
        &format!("--hosts 3 --counters counters --expect-traffic {options}"),
        &format!(
            "{launcher} ./a.out
             for host in node1 node2 node3; do ssh $host cat /sys/class/net/eth0/statistics/tx_bytes; done >sent"
        ),
    );
    assert_mentions(
        &output,
        &["rank 0 of 3 verified", "rank 1 of 3 verified", "rank 2 of 3 verified"],
    );
    let on_network: u64 = desk.read("sent").lines().map(|line| line.parse::<u64>().unwrap()).sum();
    // The rest is headers, and the launcher's own TCP.
    let on_devices = desk.bytes_sent("roce");
    assert!(on_devices > 15 << 20, "the devices carried only {on_devices} bytes");
    assert!(
        on_devices > on_network / 10 * 9,
        "the devices carried {on_devices} of {on_network} bytes"
    );
}

pub fn add_tests(plan: &mut Plan) {
    let jobs = [
        ("open_mpi", "mpicc.openmpi", "mpirun.openmpi -H node1,node2,node3"),
        ("mpich", "mpicc.mpich", "mpirun.mpich -hosts node1,node2,node3"),
    ];
    for (name, compiler, launcher) in jobs {
        add(plan, name, move |desk| job(desk, compiler, launcher))
            .needs(&[Need::Compiler, Need::Program(compiler)])
            .alone();
    }
}
