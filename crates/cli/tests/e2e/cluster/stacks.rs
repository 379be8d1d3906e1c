//! Today's large stacks, from their makers' packages, by the recipes of docs/stacks.md.

use serde_json::Value;

use super::{Desk, add, mpi};
use crate::clients::assert_mentions;
use crate::plan::{Need, Plan};

const STACKS: &str = "SOFTVERBS_STACKS";
const MIB: u64 = 1 << 20;

fn stacks() -> String {
    std::env::var(STACKS).unwrap()
}

/// Runs an example on both hosts, which must between them send at least `bytes` by RoCE, and use all rails.
fn python_example(desk: &Desk, rails: u8, example: &str, bytes: u64) {
    desk.copy_examples();
    let output = desk.run(&format!(
        "softverbs cluster --rails {rails} --each --expect-traffic --counters counters -- \
         {}/pypi/bin/python {example}",
        stacks()
    ));
    assert_mentions(&output, &["node1: verified", "node2: verified"]);
    assert!(desk.bytes_sent("roce") >= bytes, "only {} bytes", desk.bytes_sent("roce"));
    for device in (0..rails).map(|index| format!("sv{index}")) {
        let has_carried = |line: &Value| {
            line["device"] == device && line["roce"]["bytes_sent"].as_u64() > Some(MIB)
        };
        assert!(desk.counters().iter().any(has_carried), "{device} was idle");
    }
}

/// conda-forge's `mpicc` wants a compiler of conda's.
fn open_mpi_5(desk: &Desk, options: &str) {
    let programs = format!("{}/conda/bin", stacks());
    let launcher = format!("PATH={programs}:$PATH mpirun -H node1,node2,node3 {options}");
    mpi::job(desk, &format!("OMPI_CC=cc {programs}/mpicc"), &launcher);
}

fn ceph(desk: &Desk) {
    desk.copy_examples();
    let output =
        desk.run("softverbs cluster --hosts 3 --expect-traffic --counters counters -- sh ceph.sh");
    assert_mentions(&output, &["verified"]);
    // The object goes to one OSD, from there to the other, and back to the client.
    assert!(desk.bytes_sent("roce") >= 3 * 8 * MIB, "only {} bytes", desk.bytes_sent("roce"));
}

pub fn add_tests(plan: &mut Plan) {
    let [pypi, conda] = ["pypi/installed", "conda/installed"]
        .map(|file| Need::Installed { variable: STACKS, file });
    let tests: [(_, _, fn(&Desk)); 7] = [
        ("mooncake", pypi, |desk| python_example(desk, 2, "mooncake_transfer.py", 32 * MIB)),
        ("nixl", pypi, |desk| python_example(desk, 1, "nixl_transfer.py", 32 * MIB)),
        ("nccl", pypi, |desk| python_example(desk, 2, "nccl_failover.py", 40 * MIB)),
        ("open_mpi_5_ucx", conda, |desk| open_mpi_5(desk, "")),
        ("open_mpi_5_libfabric", conda, |desk| {
            open_mpi_5(
                desk,
                "--mca pml cm --mca mtl ofi --mca mtl_ofi_provider_include 'verbs;ofi_rxm'",
            )
        }),
        ("open_mpi_5_ucc", conda, |desk| {
            open_mpi_5(desk, "--mca coll_ucc_enable 1 --mca coll_ucc_priority 100")
        }),
        ("ceph", Need::Program("ceph-osd"), ceph),
    ];
    for (name, need, test) in tests {
        add(plan, &format!("stacks::{name}"), move |desk| test(desk))
            .needs(&[need])
            .alone()
            .long_if(true);
    }
}
