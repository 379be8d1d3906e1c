//! UCX, libfabric and qperf.

use super::add;
use crate::clients::{assert_mentions, converse};
use crate::link::{Link, Pair, free_port};
use crate::plan::Plan;
use crate::site::Listener;

const ITERATIONS: u64 = 100;

fn ucx_perftest(pair: &Pair, transports: &str, test: &str, size: u64) {
    let port = free_port();
    let server = format!("env UCX_TLS={transports} ucx_perftest -p {port}");
    let client =
        format!("{server} {} -t {test} -s {size} -n {ITERATIONS} -w 1", pair.server.address);
    let [_, output] = converse(pair, Listener::Tcp(port), &server, &client);
    let last = output.lines().find_map(|line| line.strip_prefix("Final:")).expect("no result");
    assert_eq!(last.split_whitespace().next(), Some(&*ITERATIONS.to_string()));
}

fn add_ucx(plan: &mut Plan, link: Link) {
    let tests = [
        ("tag_lat", 8),
        ("tag_bw", 65536),
        ("ucp_put_bw", 8192),
        ("ucp_get", 8192),
        ("ucp_add", 8),
        ("ucp_fadd", 8),
        ("ucp_swap", 8),
        ("ucp_cswap", 8),
    ];
    // rc_verbs sets up its connections over ud_verbs.
    for (name, transports) in [("rc", "rc_verbs,ud_verbs"), ("ud", "ud_verbs")] {
        for (test, size) in tests {
            let body = move |pair: &Pair| ucx_perftest(pair, transports, test, size);
            let volume = (ITERATIONS, ITERATIONS * size);
            add(plan, link, (&format!("ucx_{name}_{test}"), "ucx_perftest"), volume, body).long_if(
                matches!(test, "ucp_add" | "ucp_swap" | "ucp_cswap")
                    || link == Link::NoShm
                    || link.is_infiniband() && test != "tag_bw",
            );
        }
    }
}

fn fi_pingpong(link: Link, pair: &Pair, endpoint: &str) {
    if link == Link::Shm {
        // libfabric offers connected endpoints only on an interface other than loopback.
        pair.server.host.run(
            "ip link add eth0 type veth peer name eth1; ip address add 198.51.100.1/24 dev eth0
             ip link set eth0 addrgenmode none up; ip link set eth1 addrgenmode none up",
        );
    }
    let port = free_port();
    let common = format!("fi_pingpong {endpoint} -c -I 20 -S 512");
    let client = format!("{common} -P {port} {}", pair.server.address);
    for output in converse(pair, Listener::Tcp(port), &format!("{common} -B {port}"), &client) {
        assert_mentions(&output, &["=20"]);
    }
}

fn add_libfabric(plan: &mut Plan, link: Link) {
    let endpoints = [
        ("msg", "-p verbs -e msg -d sv0"),
        ("rdm", "-p verbs;ofi_rxm -e rdm -d sv0"),
        ("dgram", "-p verbs -e dgram -d sv0-dgram"),
    ];
    for (name, endpoint) in endpoints {
        if name != "dgram" || link.has("ud") {
            let body = move |pair: &Pair| fi_pingpong(link, pair, endpoint);
            add(plan, link, (&format!("libfabric_{name}"), "fi_pingpong"), (38, 38 * 512), body);
        }
    }
}

/// Each of `tests` takes a second. Returns what the client printed.
pub fn qperf(pair: &Pair, options: &str, tests: &str) -> String {
    let port = free_port();
    let server = format!("qperf -lp {port}");
    let client = format!("{server} {} -t 1 {options} {tests} quit", pair.server.address);
    let [_, output] = converse(pair, Listener::Tcp(port), &server, &client);
    for test in tests.split(' ') {
        let (_, results) = output.split_once(&format!("{test}:\n")).expect(test);
        let figure = results.split_whitespace().nth(2).and_then(|word| word.parse::<f64>().ok());
        assert!(figure.is_some_and(|figure| figure > 0.0), "{test} has no result");
    }
    output
}

fn add_qperf(plan: &mut Plan) {
    let mut add_one = |link, name: &str, options: &'static str, tests: &'static str| {
        let body = move |pair: &Pair| _ = qperf(pair, options, tests);
        add(plan, link, (&format!("qperf_{name}"), "qperf"), (10, 65536), body);
    };
    // Without rdma_cm qperf names its peer by LID, which on RoCE reaches only this host.
    let rc = "rc_lat rc_bw rc_rdma_read_bw rc_rdma_write_poll_lat ver_rc_compare_swap";
    add_one(Link::IbShm, "all", "", "rc_lat rc_rdma_read_bw uc_bw ud_lat");
    add_one(Link::Shm, "rc", "", rc);
    add_one(Link::Shm, "uc", "", "uc_lat uc_bw uc_rdma_write_lat");
    add_one(Link::Shm, "ud", "", "ud_lat ud_bw");
    for link in [Link::Veth, Link::Iwarp] {
        add_one(link, "rc", "-cm1", "rc_lat rc_rdma_read_bw");
    }
}

pub fn add_tests(plan: &mut Plan) {
    for link in [Link::Shm, Link::NoShm, Link::Veth, Link::IbVeth] {
        add_ucx(plan, link);
    }
    for link in [Link::Shm, Link::Veth, Link::Iwarp, Link::IbVeth] {
        add_libfabric(plan, link);
    }
    add_qperf(plan);
}
