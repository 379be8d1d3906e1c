//! Injected faults under Debian's programs, and the commands that change running processes. The
//! conformance suite's `faults` cases look at each kind more closely.

use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde_json::Value;

use crate::clients::{assert_mentions, converse, converse_alike, rping};
use crate::counters::Counters;
use crate::link::{Link, Pair, free_port, lone_site};
use crate::one_host::start_rping;
use crate::plan::{Need, Plan};
use crate::process::{Process, wait_until};
use crate::site::{Listener, NOBODY, Site};
use crate::stage;

fn command(site: &Site, words: &str) -> Process {
    site.start(&format!("softverbs {words}"))
}

#[track_caller]
fn refused(site: &Site, words: &str, complaint: &str) {
    let mut process = command(site, words);
    assert!(!process.ends().success());
    assert_mentions(&process.output(), &[complaint]);
}

fn listed(site: &Site) -> Vec<Value> {
    serde_json::from_str(&command(site, "fault list --json").succeeds()).unwrap()
}

/// A program that has the device open and prints its events.
fn watcher(site: &Site) -> Process {
    let mut watcher = site.start("stdbuf -oL ibv_asyncwatch");
    watcher.prints("async event FD");
    watcher
}

fn rping_survives_loss(link: Link, pair: &Pair) {
    let counters = Counters::new();
    let faults = "--fault loss=5%,qp=1 --fault reorder=5% --fault duplicate=5% --seed 1";
    rping(&pair.with_options(&format!("{faults} {}", counters.option())), pair.server.address, 50);
    assert!(link.is_iwarp() || counters.sum(&["dropped"], "injected") > 0);
}

fn corruption_shows_at_the_receiver(pair: &Pair) {
    let counters = Counters::new();
    let client = pair.client.with_options("--fault corrupt,qp=1,every=10,count=3");
    let server = pair.server.with_options(&counters.option());
    rping(&Pair { server, client }, pair.server.address, 20);
    assert_eq!(counters.sum(&["dropped"], "bad_icrc"), 3);
}

fn a_fault_turns_the_direct_route_off(pair: &Pair) {
    let (counters, port) = (Counters::new(), free_port());
    let pair = pair.with_options("--direct open");
    let server = pair.server.with_options("--fault rnr=0%");
    let pair = Pair { server, client: pair.client.with_options(&counters.option()) };
    converse_alike(&pair, Listener::Tcp(port), |_| {
        format!("ib_write_bw -F -n 10 -s 100000 -p {port}")
    });
    assert_eq!([["ring"], ["direct"]].map(|it| counters.sum(&it, "bytes_sent")), [1_000_000, 0]);
}

fn a_lost_request_is_repeated(pair: &Pair) {
    let counters = Counters::new();
    let server =
        pair.server.with_options(&format!("--fault cm-loss=REQ,nth=1 {}", counters.option()));
    rping(&Pair { server, client: pair.client.clone() }, pair.server.address, 1);
    assert_eq!(counters.sum(&["dropped"], "injected"), 1);
}

/// The client knows nothing of the fault, and would wait for a live local server for ever.
fn requests_that_are_all_lost_time_out(pair: &Pair) {
    let (port, server) = (free_port(), pair.server.with_options("--fault cm-loss=REQ"));
    let line = format!("rping -a 127.0.0.1 -p {port}");
    let _server = server.serve(&format!("{line} -s"), Listener::RdmaCm(port));
    let mut client = pair.client.with_options("--explain").start(&format!("{line} -c"));
    assert!(!client.ends_within(Duration::from_secs(200)).success());
    assert_mentions(&client.output(), &["RDMA_CM_EVENT_UNREACHABLE", "injected"]);
}

fn a_partition_ends_a_pingpong_and_is_explained(pair: &Pair) {
    let (pair, port) = (pair.with_options("--explain"), free_port());
    let line = format!("stdbuf -oL ibv_rc_pingpong -g 0 -e -n 1000000000 -p {port}");
    let _server = pair.server.serve(&line, Listener::Tcp(port));
    let client = pair.client.with_options("--fault partition");
    let mut client = client.start(&format!("{line} {}", pair.server.address));
    assert!(!client.ends().success());
    assert_mentions(&client.output(), &["transport retry counter exceeded", "injected"]);
}

fn faults_come_and_go_in_a_running_rping(pair: &Pair) {
    let (site, [_server, mut client]) = (&pair.server, start_rping(pair, None));
    refused(site, "fault add loss=2% delay=5", "at position 7");
    refused(site, "fault add loss,port=2", "no running process has");
    assert_eq!(listed(site), [Value::Null; 0]);

    command(site, "fault add loss=2% delay=1us --seed 5").succeeds();
    wait_until("both to lose packets", || {
        let struck = |row: &Value| row["seed"] == 5 && row["struck"].as_u64() > Some(0);
        listed(site).iter().filter(|row| row["fault"] == "loss=2%" && struck(row)).count() == 2
    });
    command(site, "fault clear loss").succeeds();
    let table = command(site, "fault list").succeeds();
    assert_eq!((table.matches("delay=1us").count(), table.contains("loss")), (2, false));
    command(site, "fault clear").succeeds();
    let printed = client.printed();
    client.reaches("more pings", |client| client.printed() > printed + 10_000);
}

fn a_delay_can_be_added_again(pair: &Pair) {
    let (site, server) = (&pair.client, pair.server.clone());
    let client = Site { wrapper: "stdbuf -oL", ..site.clone() };
    let [_server, mut client] = start_rping(&Pair { server, client }, None);
    let mut goes_on = || {
        let printed = client.printed();
        client.reaches("more pings", |client| client.printed() > printed + 100);
    };
    for _ in 0..3 {
        command(site, "fault add delay=50ms cm_loss=req").succeeds();
        goes_on();
        command(site, "fault clear cm_loss").succeeds();
        command(site, "fault clear delay").succeeds();
        assert_eq!(listed(site), [Value::Null; 0]);
        // The timer of the last delay rings meanwhile.
        let cleared = Instant::now();
        while cleared.elapsed() < Duration::from_millis(100) {
            goes_on();
        }
    }
}

/// The fault is refused unless the device has that port.
fn bench_keeps_the_port_of_a_later_device(pair: &Pair) {
    let folder = stage::scratch();
    let path = folder.path().join("two.toml");
    std::fs::write(&path, "[[device]]\n[[device]]\nport = '127.0.0.2'\n").unwrap();
    let options = "--device sv1 --millis 1 --fault loss=0%,port=127.0.0.2";
    command(&pair.client, &format!("bench --config {} {options}", path.display())).succeeds();
}

fn a_malformed_option_starts_nothing() {
    let site = lone_site();
    let malformed = ["at position 9", "port=PORT", "delay=TIME"];
    for (fault, complaints) in [("loss=1%,prot=2", &malformed[..]), ("loss,port=2", &["no such"])] {
        let mut run = site.with_options(&format!("--fault {fault}")).start("echo started");
        assert!(!run.ends().success());
        assert_mentions(&run.output(), complaints);
        assert!(!run.output().contains("started"));
    }
}

fn faults_come_from_the_configuration_file() {
    let (folder, site) = (stage::scratch(), lone_site());
    let path = folder.path().join("faults.toml");
    std::fs::write(&path, "fault = [\"loss=1%,after=1h\", \"rnr\"]\nseed = 3\n").unwrap();
    let _watcher = watcher(&site.with_options(&format!("--config {}", path.display())));
    let describe = |row: &Value| format!("{} {} {}", row["fault"], row["state"], row["seed"]);
    let rows: Vec<_> = listed(&site).iter().map(describe).collect();
    assert_eq!(rows, [r#""loss=1%,after=1h" "waiting" 3"#, r#""rnr" "active" 3"#]);
}

fn changes_reach_stopped_and_later_processes() {
    let site = lone_site();
    let state = || site.start("ibv_devinfo").succeeds();
    refused(&site, "link down 1", "no process of yours");
    let mut first = watcher(&site);
    refused(&site, "link down 2", "no running process has the port");

    first.signal(Signal::STOP);
    assert_mentions(&command(&site, "link down sv0/127.0.0.1").succeeds(), &["when it resumes"]);
    command(&site, "fault add fail=alloc_pd:EPERM").succeeds();
    assert_mentions(&state(), &["PORT_DOWN"]);
    let mut second = watcher(&site);
    first.signal(Signal::CONT);
    first.prints("IBV_EVENT_PORT_ERR");
    assert_eq!(listed(&site).len(), 2);

    drop(first);
    assert_mentions(&state(), &["PORT_DOWN"]);
    command(&site, "link up 1").succeeds();
    second.prints("IBV_EVENT_PORT_ACTIVE");
    assert_mentions(&state(), &["PORT_ACTIVE"]);

    command(&site, "link down lo").succeeds();
    drop(second);
    wait_until("nothing to be left", || site.host.processes().is_empty());
    wait_until("the link to be forgotten", || state().contains("PORT_ACTIVE"));
}

fn only_the_same_user_and_fabric_are_reached() {
    let site = lone_site();
    let _watcher = watcher(&site);
    let other = Site { user: NOBODY - 1, ..site.clone() };
    refused(&other, "link down 1", "no process of yours");
    refused(&site, "link down 1 --fabric another", "no process of yours");
    assert_mentions(&site.start("ibv_devinfo").succeeds(), &["PORT_ACTIVE"]);
}

/// Runs an example, and returns how many records the sender forgot and how many were stored.
fn journal(pair: &Pair, program: &str, options: &str) -> [u32; 2] {
    let port = free_port();
    let pair = Pair { server: pair.server.with_options(options), client: pair.client.clone() };
    let [store, send] =
        ["store", "send"].map(|role| format!("{program} {role} {} {port}", pair.server.address));
    let [stored, forgot] = converse(&pair, Listener::RdmaCm(port), &store, &send);
    [forgot, stored].map(|line| line.split(' ').nth(1).unwrap().parse().unwrap())
}

fn the_examples(pair: &Pair) {
    let [trusts, awaits] = ["trusts_ack", "awaits_reply"].map(|name| {
        let source = format!("../../../examples/lying-adapter/{name}.c");
        stage::compile(name, &source, "-libverbs -lrdmacm")
    });
    for program in [trusts, awaits] {
        assert_eq!(journal(pair, program, ""), [10, 10]);
    }
    let [forgot, stored] = journal(pair, trusts, "--fault ack-and-die,nth=4");
    assert!(stored == 3 && forgot > stored, "{forgot} were forgotten and {stored} stored");
    assert_eq!(journal(pair, awaits, "--fault ack-and-die,nth=4"), [3, 3]);
}

pub fn add_tests(plan: &mut Plan) {
    let [rping, watch] = ["rping", "ibv_asyncwatch"].map(Need::Program);
    for link in [Link::Shm, Link::Veth, Link::Iwarp] {
        link.add(plan, "faults::rping_survives_loss", move |pair| rping_survives_loss(link, pair))
            .needs(&[rping]);
    }
    let mut on = |links: &[Link], name: &str, body: fn(&Pair), need: Need, long: bool| {
        for link in links {
            link.add(plan, &format!("faults::{name}"), body).needs(&[need]).long_if(long);
        }
    };
    let (shm, both) = (&[Link::Shm], &[Link::Shm, Link::Veth]);
    let [pingpong, perftest] = ["ibv_rc_pingpong", "ib_write_bw"].map(Need::Program);
    on(&[Link::Shm, Link::Veth, Link::Iwarp], "the_examples", the_examples, Need::Compiler, false);
    on(both, "partition_explained", a_partition_ends_a_pingpong_and_is_explained, pingpong, false);
    on(&[Link::Veth], "corruption_shows", corruption_shows_at_the_receiver, rping, false);
    on(shm, "direct_route_off", a_fault_turns_the_direct_route_off, perftest, false);
    on(shm, "come_and_go", faults_come_and_go_in_a_running_rping, rping, false);
    on(&[Link::Iwarp], "a_delay_can_be_added_again", a_delay_can_be_added_again, rping, false);
    on(shm, "bench_keeps_a_port", bench_keeps_the_port_of_a_later_device, Need::Root, false);
    on(shm, "a_lost_request_is_repeated", a_lost_request_is_repeated, rping, false);
    on(shm, "lost_requests_time_out", requests_that_are_all_lost_time_out, rping, true);
    plan.add("shm::faults::a_malformed_option", a_malformed_option_starts_nothing);
    plan.add("shm::faults::stopped_and_later_processes", changes_reach_stopped_and_later_processes)
        .needs(&[watch]);
    plan.add("shm::faults::from_the_file", faults_come_from_the_configuration_file).needs(&[watch]);
    plan.add("shm::faults::only_the_same_user", only_the_same_user_and_fabric_are_reached)
        .needs(&[Need::Root, watch]);
}
