//! End-to-end tests: the conformance suite and Debian's own RDMA programs under `softverbs run`.
//!
//! `cargo test --test e2e -- FILTER` runs the tests whose names contain FILTER, and
//! `SOFTVERBS_FULL=1` adds the long ones. See docs/testing.md.

mod applications;
mod clients;
mod cluster;
mod config;
mod conformance;
mod counters;
mod explain;
mod explore;
mod faults;
mod host;
mod infiniband;
mod ipoib;
mod iwarp;
mod keepers;
mod lab;
mod link;
mod mapped;
mod migration;
mod multicast;
mod netlink;
mod one_host;
mod paths;
mod plan;
mod preload;
mod privileges;
mod process;
mod pyverbs;
mod rds;
mod realtime;
mod release;
mod rsockets;
mod safe_api;
mod scale;
mod sdp;
mod site;
mod stage;
mod status;
mod storage;
mod summary;
mod tools;
mod trust;
mod wire;
mod xrc;

use std::process::ExitCode;

fn main() -> ExitCode {
    let other_programs = [safe_api::run_if_asked, rds::run_if_asked, one_host::run_xtask_if_asked];
    if let Some(status) = other_programs.iter().find_map(|run_if_asked| run_if_asked()) {
        return status;
    }
    // First, because a bad argument ends the process before anything can be cleaned up.
    let arguments = libtest_mimic::Arguments::from_args();
    let mut plan = plan::Plan::default();
    conformance::add_tests(&mut plan);
    clients::add_tests(&mut plan);
    cluster::add_tests(&mut plan);
    config::add_tests(&mut plan);
    counters::add_tests(&mut plan);
    faults::add_tests(&mut plan);
    paths::add_tests(&mut plan);
    tools::add_tests(&mut plan);
    netlink::add_tests(&mut plan);
    status::add_tests(&mut plan);
    mapped::add_tests(&mut plan);
    multicast::add_tests(&mut plan);
    rds::add_tests(&mut plan);
    realtime::add_tests(&mut plan);
    rsockets::add_tests(&mut plan);
    sdp::add_tests(&mut plan);
    pyverbs::add_tests(&mut plan);
    safe_api::add_tests(&mut plan);
    xrc::add_tests(&mut plan);
    applications::add_tests(&mut plan);
    explain::add_tests(&mut plan);
    explore::add_tests(&mut plan);
    one_host::add_tests(&mut plan);
    keepers::add_tests(&mut plan);
    privileges::add_tests(&mut plan);
    preload::add_tests(&mut plan);
    release::add_tests(&mut plan);
    trust::add_tests(&mut plan);
    scale::add_tests(&mut plan);
    wire::add_tests(&mut plan);
    migration::add_tests(&mut plan);
    storage::add_tests(&mut plan);
    iwarp::add_tests(&mut plan);
    infiniband::add_tests(&mut plan);
    ipoib::add_tests(&mut plan);
    let outcome = plan.run(arguments);
    lab::shut_down();
    stage::remove();
    outcome
}
