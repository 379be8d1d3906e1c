//! RDS: the cases of `tests/rds` between softverbs and the kernel, qperf, and CPython's tests.

mod failures;
mod rust;
mod tcp_peer;

use std::sync::Once;

pub use self::rust::run_if_asked;
use crate::applications::middleware;
use crate::clients::{assert_mentions, converse};
use crate::link::{Link, Pair, free_port};
use crate::plan::{Need, Plan};
use crate::process::Process;
use crate::site::{Listener, Site};
use crate::{lab, stage};

const MESSAGES: &str = "ping sizes slow_receiver polled numbered";
const RDMA: &str = "transfers use_once silent pinned";
/// Linux's atomics are masked, which rxe lacks.
const EXACT_RDMA: &str = "atomics bad_ranges many_single_use_keys";
const SILENT_RUNS: &str = "silent_stream freed_under_silent_writes";
const INTERFACE: &str = "naming options bad_requests receiving";

fn program() -> &'static str {
    stage::compile("rds-cases", "rds", "")
}

/// `rds_rdma` would take the port of `rds_tcp` through siw if it came first.
fn prepare(site: &Site) {
    static LOADED: Once = Once::new();
    if site.guest_device.is_some() {
        LOADED.call_once(|| _ = lab::start("modprobe rds_tcp; modprobe rds_rdma").succeeds());
    }
}

/// The port on which the two sides keep in step, and the server's and the client's command line.
fn command_lines(pair: &Pair, words: &str) -> (u16, [String; 2]) {
    let Pair { server, client } = pair;
    [server, client].into_iter().for_each(prepare);
    let (program, port) = (program(), free_port());
    let linux = if server.guest_device.is_some() { "--linux" } else { "" };
    let line = |role, own: &Site, other: &Site| {
        format!("{program} {role} {} {} {port} {linux} {words}", own.address, other.address)
    };
    (port, [line("server", server, client), line("client", client, server)])
}

/// Runs the cases and options in `words`, and returns what the server and the client printed.
fn run_cases(pair: &Pair, words: &str) -> [String; 2] {
    let (port, lines) = command_lines(pair, words);
    let outputs = converse(pair, Listener::Tcp(port), &lines[0], &lines[1]);
    let last = format!("{}: passed", words.rsplit(' ').next().unwrap());
    outputs.iter().for_each(|output| assert_mentions(output, &[&last]));
    outputs
}

fn start_solo(site: &Site, peer: &str, words: &str) -> Process {
    prepare(site);
    site.start(&format!("{} solo {} {peer} 0 {words}", program(), site.address))
}

fn over_ipv6(pair: &Pair) -> Pair {
    let move_over = |site: &Site| Site { address: site.address6, ..site.clone() };
    Pair { server: move_over(&pair.server), client: move_over(&pair.client) }
}

/// Both keepers are denied too, so each program's own device must do the copying.
fn without_process_vm(pair: &Pair) -> Pair {
    wrapped(pair, stage::compile("deny-process-vm", "programs/deny_process_vm.c", ""))
}

fn wrapped(pair: &Pair, wrapper: &'static str) -> Pair {
    let wrap = |site: &Site| Site { wrapper, ..site.clone() };
    Pair { server: wrap(&pair.server), client: wrap(&pair.client) }
}

/// The keepers inherit the limits: `ulimit -v 1000000` and `ulimit -f 10000`.
fn under_limits(pair: &Pair) {
    let pair = wrapped(pair, "prlimit --as=1024000000 --fsize=10240000");
    run_cases(&pair, &format!("--count 100 {MESSAGES} transfers"));
    let words = "many_sockets small_file_limit locked_memory";
    start_solo(&pair.server, pair.client.address, words).succeeds();
}

/// One of our side's requests fails every so often, which breaks the connection.
fn numbered_across_faults(pair: &Pair, (count, period): (u32, u32), least_resets: u32) {
    let pair = pair.with_options(&format!("--fault status=RETRY_EXC_ERR:send,every={period}"));
    let [server, client] = run_cases(&pair, &format!("--count {count} numbered"));
    let output = if pair.client.guest_device.is_some() { server } else { client };
    let resets = output.lines().find_map(|line| line.strip_prefix("resets ")?.parse::<u32>().ok());
    assert!(resets.is_some_and(|resets| resets >= least_resets), "{output}");
}

fn tcp_by_variable(pair: &Pair) {
    let (variable, address) = (softverbs_rds::Transport::VARIABLE, pair.server.address);
    let line = format!("env {variable}=tcp {} solo {address} {address} 0 naming", program());
    pair.server.start(&line).succeeds();
}

fn qperf(pair: &Pair) {
    pair.server.withhold_refusals();
    let output = middleware::qperf(pair, "-uu -v", "rds_lat rds_bw");
    assert!(!output.contains("_errors"), "{output}");
}

fn cpython(pair: &Pair) {
    let classes = "test.test_socket.BasicRDSTest test.test_socket.RDSTest";
    let output =
        pair.client.start(&format!("/usr/bin/python3 -m unittest -v {classes}")).succeeds();
    assert_mentions(&output, &["Ran 8 tests"]);
    assert!(!output.contains("skipped"), "{output}");
}

fn add(plan: &mut Plan, link: Link, name: &str, body: impl FnOnce(&Pair) + Send + 'static) {
    link.add(plan, &format!("rds::{name}"), body).needs(&[Need::Compiler]);
}

fn add_cases(plan: &mut Plan, link: Link, name: &str, words: String) {
    add(plan, link, name, move |pair| _ = run_cases(pair, &words));
}

fn add_solo(plan: &mut Plan, link: Link, name: &str, words: &'static str) {
    add(plan, link, name, move |pair| {
        _ = start_solo(&pair.server, pair.client.address, words).succeeds()
    });
}

pub fn add_tests(plan: &mut Plan) {
    for link in [Link::Shm, Link::Veth] {
        add_cases(plan, link, "messages", MESSAGES.into());
        add_cases(plan, link, "rdma", format!("{RDMA} {EXACT_RDMA} stopped_target"));
        add(plan, link, "rdma_without_process_vm", |pair| {
            run_cases(&without_process_vm(pair), &format!("{RDMA} {EXACT_RDMA}"));
        });
        add_solo(plan, link, "interface", INTERFACE);
        add_solo(plan, link, "closing_releases_everything", "closing_releases_everything");
        add(plan, link, "under_limits", under_limits);
        link.add(plan, "rds::qperf", qperf)
            .needs(&[Need::Root, Need::Program("qperf"), Need::Program("nft")])
            .alone();
    }
    add_cases(plan, Link::Shm, "runs_of_silent_writes", SILENT_RUNS.into());
    add(plan, Link::Shm, "runs_of_silent_writes_without_process_vm", |pair| {
        run_cases(&without_process_vm(pair), SILENT_RUNS);
    });
    Link::Shm.add(plan, "rds::cpython", cpython).needs(&[Need::Program("python3")]);
    add_solo(plan, Link::Shm, "loopback_ping", "loopback_ping");
    add_solo(plan, Link::Shm, "never_passed_on", "never_passed_on");
    add_solo(plan, Link::Shm, "many_processes", "many_processes");
    add(plan, Link::Veth, "tcp_by_variable", tcp_by_variable);
    add_solo(plan, Link::Veth, "cancelling", "cancelling");
    add_cases(plan, Link::Veth, "messages_over_tcp", format!("--tcp {MESSAGES}"));
    add_cases(plan, Link::IbVeth, "messages_and_rdma", format!("ping sizes {RDMA}"));
    add_cases(plan, Link::Iwarp, "falls_back_on_tcp", "ping sizes".into());
    add(plan, Link::Veth, "ipv6", |pair| {
        _ = run_cases(&over_ipv6(pair), "sizes transfers --tcp sizes")
    });
    add(plan, Link::Veth, "exactly_once_across_faults", |pair| {
        numbered_across_faults(pair, (100_000, 1900), 50)
    });
    add(plan, Link::Veth, "under_loss", |pair| {
        let words = "ping sizes numbered transfers silent read_before_write";
        run_cases(&pair.with_options("--fault loss=1%"), words);
    });
    for link in [Link::ToRxe, Link::FromRxe] {
        add_cases(plan, link, "messages", format!("--count 100 {MESSAGES}"));
        add_cases(plan, link, "messages_over_tcp", format!("--tcp --count 100 {MESSAGES}"));
        add_cases(plan, link, "rdma", RDMA.into());
        add(plan, link, "exactly_once_across_faults", move |pair| {
            numbered_across_faults(pair, (1000, if link == Link::ToRxe { 300 } else { 12 }), 2);
        });
    }
    // Linux gives both transports one IPv6 port, and beside siw only the first gets it.
    add(plan, Link::ToRxe, "ipv6", |pair| _ = run_cases(&over_ipv6(pair), "--tcp ping"));
    // This shows that the cases expect what Linux does.
    add_solo(plan, Link::ToRxe, "interface_of_linux", INTERFACE);
    failures::add_tests(plan);
    rust::add_tests(plan);
    tcp_peer::add_tests(plan);
}
