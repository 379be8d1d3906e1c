//! `--explain` and `--strict`: the gallery of wrong programs, and right ones that must draw nothing.

use std::fs;

use crate::clients::{assert_mentions, cm_example, converse_alike, rdma_server_and_client};
use crate::link::{Link, Pair, free_port, lone_site};
use crate::plan::{Need, Plan};
use crate::process::{all_succeed, wait_until};
use crate::site::{Listener, Site};
use crate::{conformance, explore, stage};

pub const FINDINGS_STATUS: i32 = 66;

/// The gallery's names for links, with their options and needs.
const LINKS: [(&str, &str, &[Need]); 3] = [
    ("shm", "", &[Need::Compiler]),
    ("roce", "--no-shm", &[Need::Compiler, Need::Root]),
    ("iwarp", "--transport iwarp", &[Need::Compiler]),
];

/// Whether `line` has the parts of `pattern` between its stars, in order.
pub fn matches(line: &str, pattern: &str) -> bool {
    let after = |rest: &str, part| rest.find(part).map(|at| at + str::len(part));
    pattern.split('*').try_fold(line, |rest, part| Some(&rest[after(rest, part)?..])).is_some()
}

pub fn count(output: &str, pattern: &str) -> usize {
    output.lines().filter(|line| matches(line, pattern)).count()
}

pub fn build(name: &'static str) -> &'static str {
    let common = stage::compile("gallery.o", "gallery/common", "-O0 -c");
    let flags = format!("-O0 {} -libverbs -lrdmacm", stage::folder().join(common).display());
    stage::compile(name, &format!("gallery/{name}.c"), &flags)
}

fn exhibit(name: &'static str, site: &Site, patterns: &[String]) {
    let program = build(name);
    let mut wrong = site.start(&format!("{program} wrong"));
    for pattern in patterns {
        wrong.reaches(pattern, |wrong| count(&wrong.output(), pattern) > 0);
    }
    if site.options.contains("--strict") {
        let is_finding = patterns[0].contains("strict:");
        assert_eq!(wrong.ends().code(), Some(if is_finding { FINDINGS_STATUS } else { 0 }));
        let output = wrong.output();
        assert_eq!(count(&output, &patterns[0]), 1, "it is not reported once");
        assert!(count(&output, &format!("#* main *{name}.c:")) > 0, "it has no backtrace");
    }
    drop(wrong);
    let right = site.with_options(if site.options.contains("--strict") { "" } else { "--strict" });
    let right =
        right.with_options(if site.options.contains("--explain") { "" } else { "--explain" });
    assert_eq!(right.start(&format!("{program} right")).succeeds(), "");
}

fn add_gallery(plan: &mut Plan) {
    let files = fs::read_dir(stage::sources().join("gallery")).unwrap();
    let mut files: Vec<_> =
        files.map(|entry| entry.unwrap().path()).filter(|it| it.is_file()).collect();
    files.sort();
    for file in files {
        let name: &'static str = file.file_stem().unwrap().to_str().unwrap().to_owned().leak();
        let source = fs::read_to_string(&file).unwrap();
        let rows = source.lines().filter_map(|line| line.strip_prefix(" * ")?.split_once(": "));
        let under = |heading: &str| -> Vec<String> {
            let rows = rows.clone().filter(|(words, _)| words.split(' ').any(|it| it == heading));
            rows.map(|(_, text)| text.into()).collect()
        };
        let mut headings = LINKS.iter().map(|(link, ..)| *link).chain(["explore"]);
        assert!(headings.any(|heading| !under(heading).is_empty()), "{name} expects nothing");
        under("explore").into_iter().for_each(|pattern| explore::add_exhibit(plan, name, pattern));
        for (link, options, needs) in LINKS {
            let patterns = under(link);
            if !patterns.is_empty() {
                let options = format!("{options} {}", under("options")[0]);
                let body = move || exhibit(name, &lone_site().with_options(&options), &patterns);
                plan.add(format!("gallery::{name}::{link}"), body).needs(needs);
            }
        }
    }
}

fn nothing_is_printed_unless_asked_for() {
    let site = lone_site();
    for name in ["write_past_the_region", "cq_destroyed_first", "strict_buffer_changed"] {
        let mut wrong = site.start(&format!("{} wrong", build(name)));
        assert_ne!(wrong.ends().code(), Some(FINDINGS_STATUS));
        assert!(!wrong.output().contains("softverbs["));
    }
}

fn messages_go_to_the_file() {
    let folder = stage::scratch();
    let path = folder.path().join("why.txt");
    let site = lone_site().with_options(&format!("--strict --explain={}", path.display()));
    for name in ["cq_destroyed_first", "strict_no_grh"] {
        let mut wrong = site.start(&format!("{} wrong", build(name)));
        assert!(!wrong.ends().success() && !wrong.output().contains("softverbs["));
    }
    assert_mentions(&fs::read_to_string(path).unwrap(), &["EBUSY", "fix: destroy", "no GRH"]);

    let site = lone_site().with_options("--explain=/nonexistent/why.txt");
    let mut run = site.start("true");
    assert!(!run.ends().success() && run.output().contains("open the file for explanations"));
}

/// The program is right, and makes a Send and a receive on a connection of rdma_cm or by hand.
fn injected_faults_say_so(site: &Site) {
    let faults = [
        ("fail=reg_mr", "ibv_reg_mr failed with ENOMEM * an injected fault"),
        ("status=REM_ACCESS_ERR", "Send of 64 B * IBV_WC_REM_ACCESS_ERR * was injected"),
        ("status=LOC_LEN_ERR:recv", "receive * IBV_WC_LOC_LEN_ERR * was injected"),
        ("fatal=qp", "IBV_EVENT_QP_FATAL: * was injected"),
        ("fatal=cq", "IBV_EVENT_CQ_ERR: * was injected"),
        ("fatal=device", "IBV_EVENT_DEVICE_FATAL: * was injected"),
    ];
    for (fault, pattern) in faults {
        let site = site.with_options(&format!("--explain --fault {fault}"));
        let mut program = site.start(&format!("{} right", build("receive_too_short")));
        program.reaches(pattern, |program| count(&program.output(), pattern) > 0);
    }
}

/// Only the requester explains, so all that it knows of the responder has come from there.
fn the_responders_reason_is_for_its_own_user(link: Link, pair: &Pair) {
    let pair = Pair { client: pair.client.with_options("--explain"), server: pair.server.clone() };
    let (features, case) = (link.features(), "errors::a_wrong_rkey");
    let [server, client] =
        all_succeed(conformance::start_case(&features, &pair, conformance::program(), case));
    assert_eq!(server, "passed\n");
    assert_mentions(&client, &["IBV_WC_REM_ACCESS_ERR"]);
    for detail in ["names no region", "(pid "] {
        assert_eq!(client.contains(detail), link == Link::Shm, "{detail}");
    }
}

/// A finding would make any of these exit with a failure. rping is left out, since one of its threads
/// sometimes uses the destroyed event channel.
fn real_clients_draw_no_finding(link: Link, pair: &Pair) {
    let pair = &pair.with_options("--strict");
    rdma_server_and_client(pair);
    cm_example(pair, "ucmatose");
    if link.has("manual") {
        cm_example(pair, "udaddy");
        let perftests =
            ["ib_send_bw", "ib_read_bw", "ib_write_lat"].map(|it| format!("{it} -x 0 -F"));
        for program in perftests.iter().map(String::as_str).chain(["ibv_rc_pingpong -g 0 -e"]) {
            let port = free_port();
            converse_alike(pair, Listener::Tcp(port), |_| format!("{program} -n 20 -p {port}"));
        }
    }
}

/// Ethernet's 1500 bytes make an active MTU of 1024.
fn a_path_mtu_above_the_ports_is_found(pair: &Pair) {
    let (pair, port) = (pair.with_options("--strict"), free_port());
    let line = format!("ibv_rc_pingpong -g 0 -e -n 1 -s 64 -m 4096 -p {port}");
    let mut server = pair.server.serve(&line, Listener::Tcp(port));
    let _client = pair.client.start(&format!("{line} {}", pair.server.address));
    assert_eq!(server.ends().code(), Some(FINDINGS_STATUS));
    assert_mentions(&server.output(), &["path MTU 4096 is above the port's active MTU of 1024"]);
}

/// Runs `ibv_rc_pingpong` between two hosts, and waits for its client to give `cause`.
fn pingpong_fails_for(pair: &Pair, options: &str, cause: &str) {
    let (pair, port) = (pair.with_options("--explain --patience 0"), free_port());
    let line = format!("ibv_rc_pingpong -e -n 100000000 -p {port} {options}");
    let _server = pair.server.serve(&line, Listener::Tcp(port));
    let mut client = pair.client.start(&format!("{line} {}", pair.server.address));
    client.reaches(cause, |client| count(&client.output(), cause) > 0);
    assert_eq!(
        count(&client.output(), "nothing came back") + count(&client.output(), "has exited"),
        0
    );
}

fn a_path_mtu_above_the_links_is_named(pair: &Pair) {
    let cause = "retries ran out: path MTU 4096 does not fit the MTU of the link, which is 1500 B";
    pingpong_fails_for(pair, "-g 0 -m 4096 -s 4096", cause);
}

fn a_missing_gid_is_named(pair: &Pair) {
    pingpong_fails_for(pair, "", "retries ran out: the address has no GID");
}

fn a_missing_route_is_named(pair: &Pair) {
    // The client may be the one that waits for a message, so the server loses its route too.
    let (pair, port) = (pair.with_options("--explain --patience 0"), free_port());
    let line = format!("ibv_rc_pingpong -e -g 0 -s 64 -n 100000000 -p {port}");
    let server = pair.server.serve(&line, Listener::Tcp(port));
    let client = pair.client.start(&format!("{line} {}", pair.server.address));
    wait_until("traffic", || pair.server.host.bytes_received("eth0") > 100_000);
    for site in [&pair.client, &pair.server] {
        site.host.run("ip route flush dev eth0");
    }
    let cause = "retries ran out: there is no route to 198.51.100.";
    wait_until(cause, || count(&(server.output() + &client.output()), cause) > 0);
    let mut again = pair.client.start(&format!("rping -c -C 1 -a {}", pair.server.address));
    assert!(!again.ends().success());
    assert_mentions(&again.output(), &["rdma_resolve_addr failed", "there is no route to it"]);
}

fn a_path_mtu_that_has_worked_is_not_suspected(pair: &Pair) {
    for site in [&pair.client, &pair.server] {
        site.host.run("ip link set eth0 mtu 9000");
    }
    let (pair, port) = (pair.with_options("--explain --patience 0"), free_port());
    let line = format!("ib_write_bw -F -x 0 -t 4 -n 1000000 -p {port}");
    let _server = pair.server.serve(&line, Listener::Tcp(port));
    let mut client = pair.client.start(&format!("{line} {}", pair.server.address));
    wait_until("traffic", || pair.server.host.bytes_received("eth0") > 2_000_000);
    pair.server.host.run("ip route flush dev eth0");
    let cause = "retries ran out: nothing came back";
    client.reaches(cause, |client| count(&client.output(), cause) > 0);
    assert_eq!(count(&client.output(), "in each packet"), 0);
}

fn a_leniency_is_noted_once() {
    let (pair, port) = (lone_site().with_options("--explain"), free_port());
    let pair = Pair { server: pair.clone(), client: pair };
    let line = |_: &Site| format!("ibv_srq_pingpong -e -q 4 -n 20 -p {port}");
    for output in converse_alike(&pair, Listener::Tcp(port), line) {
        assert_eq!(count(&output, "softverbs["), 1);
        assert_mentions(&output, &["relies on the leniency no-grh"]);
    }
}

pub fn add_tests(plan: &mut Plan) {
    type Case = (&'static str, fn(&Pair));
    let causes: [Case; 4] = [
        ("a_path_mtu_above_the_links_is_named", a_path_mtu_above_the_links_is_named),
        (
            "a_path_mtu_that_has_worked_is_not_suspected",
            a_path_mtu_that_has_worked_is_not_suspected,
        ),
        ("a_missing_gid_is_named", a_missing_gid_is_named),
        ("a_missing_route_is_named", a_missing_route_is_named),
    ];
    for (name, body) in causes {
        let programs = ["ibv_rc_pingpong", "ib_write_bw", "rping"].map(Need::Program);
        Link::Veth.add(plan, &format!("explain::{name}"), body).needs(&programs);
    }
    plan.add("shm::explain::a_leniency_is_noted_once", a_leniency_is_noted_once)
        .needs(&[Need::Program("ibv_srq_pingpong"), Need::Root]);
    add_gallery(plan);
    plan.add(
        "shm::explain::nothing_is_printed_unless_asked_for",
        nothing_is_printed_unless_asked_for,
    )
    .needs(&[Need::Compiler]);
    plan.add("shm::explain::messages_go_to_the_file", messages_go_to_the_file)
        .needs(&[Need::Compiler]);
    for (link, options, needs) in LINKS {
        let body = move || injected_faults_say_so(&lone_site().with_options(options));
        plan.add(format!("explain::injected_faults_say_so::{link}"), body).needs(needs);
    }
    for link in [Link::Shm, Link::TwoUsers, Link::Veth] {
        let body = move |pair: &Pair| the_responders_reason_is_for_its_own_user(link, pair);
        link.add(plan, "explain::the_responders_reason_is_for_its_own_user", body)
            .needs(&[Need::Compiler]);
    }
    Link::Veth
        .add(
            plan,
            "explain::a_path_mtu_above_the_ports_is_found",
            a_path_mtu_above_the_ports_is_found,
        )
        .needs(&[Need::Program("ibv_rc_pingpong")]);
    let programs = ["rping", "ib_send_bw", "ibv_rc_pingpong"].map(Need::Program);
    for link in [Link::Shm, Link::Veth, Link::Iwarp] {
        let body = move |pair: &Pair| real_clients_draw_no_finding(link, pair);
        link.add(plan, "explain::real_clients_draw_no_finding", body).needs(&programs).alone();
    }
}
