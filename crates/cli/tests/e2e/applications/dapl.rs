//! uDAPL, with the registry that `softverbs run` provides.

use super::add;
use crate::clients::assert_mentions;
use crate::link::{Link, Pair};
use crate::plan::Plan;
use crate::process::all_succeed;

/// Sends, a Write and a Read, with their data validated.
const TRANSACTION: &str = "-i 20 -V client SR 256 server RW 4096 server SR 256 \
                           client RR 4096 client SR 256 server SR 256";

/// A server that has failed may still exit with status 0.
fn dtest(pair: &Pair) {
    let line = "stdbuf -oL dtest -P sv0 -b 4096 -B 10";
    let mut server = pair.server.start(line);
    server.prints("waiting for client connection");
    let client = pair.client.start(&format!("{line} -h {}", pair.server.address));
    for output in all_succeed([server, client]) {
        assert_mentions(&output, &["DAPL Test Complete. PASSED"]);
    }
}

fn dapltest(pair: &Pair) {
    let mut server = pair.server.start("stdbuf -oL dapltest -T S -D sv0");
    server.prints("Service Point Ready");
    let client = |test: &str, options: &str| {
        let address = pair.server.address;
        pair.client.start(&format!("dapltest -T {test} -s {address} -D sv0 {options}")).succeeds()
    };
    let output = client("T", TRANSACTION);
    assert_mentions(&output, &["Total RDMA Read", "End of Work"]);
    client("Q", "");
    assert_mentions(&server.succeeds(), &["Transaction Test Finished"]);
    assert!(!output.contains("Error") && !server.output().contains("Error"));
}

pub fn add_tests(plan: &mut Plan) {
    for link in [Link::Shm, Link::Veth, Link::Iwarp] {
        add(plan, link, ("dtest", "dtest"), (40, 40 * 4096), dtest);
        add(plan, link, ("dapltest", "dapltest"), (120, 40 * 4096), dapltest);
    }
}
