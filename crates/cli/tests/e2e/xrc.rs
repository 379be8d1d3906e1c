//! Debian's programs that use XRC, and domains that two processes share over the wire.

use std::path::Path;

use crate::clients::{assert_mentions, converse, converse_alike};
use crate::conformance::{cases_to_plan, program, start_case};
use crate::counters::crossing;
use crate::link::{Link, Pair, free_port};
use crate::plan::{Need, Plan};
use crate::process::all_succeed;
use crate::site::Listener;

fn xsrq_pingpong(pair: &Pair) {
    let (port, domain) = (free_port(), Path::new("/tmp/xrc_domain"));
    let existed = domain.exists();
    let outputs = converse_alike(pair, Listener::Tcp(port), |site| {
        format!("ibv_xsrq_pingpong -p {port} -g {} -n 100 -s 5000", site.gid_index())
    });
    // The program makes this file and leaves it behind.
    if !existed {
        std::fs::remove_file(domain).unwrap();
    }
    outputs.iter().for_each(|output| assert_mentions(output, &["success"]));
}

fn xserver_and_xclient(pair: &Pair) {
    let port = free_port();
    let server = format!("rdma_xserver -c x -p {port}");
    let client = format!("rdma_xclient -c x -p {port} -s {}", pair.server.address);
    for output in converse(pair, Listener::RdmaCm(port), &server, &client) {
        assert_mentions(&output, &["end 0"]);
    }
}

pub fn add_tests(plan: &mut Plan) {
    // The suite has no feature for one host and one user, so it plans these for shared memory alone.
    let list = cases_to_plan(plan, "no_shm::xrc");
    let cases = list.lines().filter_map(|line| line.split(' ').next());
    for case in cases.filter(|case| case.starts_with("xrc::shared_domain")).map(String::from) {
        Link::NoShm.add(plan, &case.clone(), move |pair| {
            let features = [Link::NoShm.features(), vec!["solo"]].concat();
            assert_eq!(all_succeed(start_case(&features, pair, program(), &case)), ["passed\n"; 2]);
        });
    }
    for link in [Link::Shm, Link::NoShm, Link::Veth] {
        link.add(plan, "clients::ibv_xsrq_pingpong", move |pair| {
            crossing(link, pair, 190, 190 * 5000, xsrq_pingpong);
        })
        .needs(&[Need::Program("ibv_xsrq_pingpong")])
        .alone();
        link.add(plan, "clients::rdma_xserver", move |pair| {
            crossing(link, pair, 1, 16, xserver_and_xclient);
        })
        .needs(&[Need::Program("rdma_xserver")]);
    }
}
