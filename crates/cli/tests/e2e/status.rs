//! `status`, `top` and `doctor`, on real programs and restricted machines.

use std::collections::BTreeSet;
use std::net::UdpSocket;

use rustix::process::Signal;
use serde_json::{Value, json};
use softverbs_engine::verbs::{QpCaps, QpType};
use softverbs_engine::{QpInit, Settings};

use crate::clients::assert_mentions;
use crate::config::Saved;
use crate::link::{Link, Pair, free_port, lone_site};
use crate::plan::{Need, Plan};
use crate::process::{Process, wait_until, wait_within};
use crate::site::{Listener, Site};
use crate::stage;

/// Starts a shell command line as the site's user, without the drop-in libraries.
fn shell(site: &Site, line: &str) -> Process {
    let mut command = site.host.command(Some(site.user));
    command.env("XDG_CACHE_HOME", stage::folder()).env("LANG", "C.UTF-8");
    Process::start(line.into(), command.args(["sh", "-ec", line]))
}

fn processes(site: &Site) -> Vec<Value> {
    let output = shell(site, "softverbs status --json").succeeds();
    serde_json::from_value(serde_json::from_str::<Value>(&output).unwrap()["processes"].take())
        .unwrap()
}

/// Waits for a QP that passes `test`, and returns its device and it.
#[track_caller]
fn qp_that(site: &Site, test: impl Fn(&Value) -> bool) -> (Value, Value) {
    wait_within(std::time::Duration::from_secs(60), "such a QP", || {
        processes(site).iter().find_map(|process| {
            let device = &process["devices"][0];
            Some((device.clone(), device["qps"].as_array()?.iter().find(|qp| test(qp))?.clone()))
        })
    })
}

/// Pings until it is dropped.
fn endless_rping(pair: &Pair) -> [Process; 2] {
    let (port, address) = (free_port(), pair.server.address);
    let line = format!("rping -p {port} -a {address} -S 32768");
    [
        pair.server.serve(&format!("{line} -s"), Listener::RdmaCm(port)),
        pair.client.start(&format!("{line} -c")),
    ]
}

fn a_connection_is_described(pair: &Pair, route: &str) {
    let _running = endless_rping(pair);
    let is_busy = |qp: &Value| {
        qp["route"] == route && qp["traffic"][route]["bytes_sent"].as_u64() > Some(32768)
    };
    let (device, qp) = qp_that(&pair.server, is_busy);
    assert_eq!(
        (&device["name"], &qp["type"], &qp["state"]),
        (&json!("sv0"), &json!("RC"), &json!("RTS"))
    );
    assert_eq!((&qp["send_queue"]["size"], &qp["port"]), (&json!(16), &json!(1)));
    assert_eq!(
        (&qp["peer"]["address"], &qp["last_error"]),
        (&json!(pair.client.address), &Value::Null)
    );
    assert!(device["listeners"][0].as_str().unwrap().starts_with(pair.server.address));
    if route != "iwarp" {
        assert_eq!(qp["migration"], "migrated");
        qp_that(&pair.client, |peer| {
            peer["number"] == qp["peer"]["qp"] && peer["peer"]["qp"] == qp["number"]
        });
    }
    let text = shell(&pair.server, "softverbs status").succeeds();
    assert_mentions(
        &text,
        &["(rping)", "running", "RTS", route, &format!("{:#08x}", qp["number"].as_u64().unwrap())],
    );
}

fn failures_are_shown() {
    let site = lone_site();
    let mut program = site.start(stage::compile("stuck", "programs/stuck.c", "-libverbs"));
    program.prints("ready");
    let (_, waiting) = qp_that(&site, |qp| qp["rnr_retries"].as_u64() > Some(0));
    assert_eq!(waiting["send_queue"], json!({"used": 3, "size": 8}));
    let (device, failed) = qp_that(&site, |qp| qp["state"] == "ERR");
    assert_eq!(failed["retries"], 2);
    assert_mentions(failed["last_error"].as_str().unwrap(), &["IBV_WC_RETRY_EXC_ERR", "INIT"]);
    assert!(device["dropped"]["qp_state"].as_u64() >= Some(3));
    assert_eq!(
        qp_that(&site, |qp| qp["state"] == "INIT").1["receive_queue"],
        json!({"used": 1, "size": 4})
    );

    // The program has named itself with an escape sequence, a new line, CSI and a stray byte.
    let shown = r"a\u{1b}[2J\n\u{9b}�)";
    assert_eq!(processes(&site)[0]["name"], "a\x1b[2J\n\u{9b}\u{fffd})");
    let text = shell(&site, "softverbs status").succeeds();
    assert_mentions(&text, &[shown, "last error: QP", "dropped: ", "qp_state"]);
    let json = shell(&site, "softverbs status --json").succeeds();
    assert!(!(text + &json).contains(|c: char| c.is_control() && c != '\n'));

    program.signal(Signal::STOP);
    wait_until("the stop", || processes(&site)[0]["state"] == "stopped");
    assert_mentions(&shell(&site, "softverbs status").succeeds(), &[shown, "stopped"]);
    program.signal(Signal::CONT);
    wait_until("an answer", || processes(&site)[0]["state"] == "running");

    let stranger = Site { user: site.user - 1, ..site.clone() };
    assert_mentions(&shell(&stranger, "softverbs status").succeeds(), &["No process"]);
    assert_mentions(&shell(&site, "softverbs status --fabric other").succeeds(), &["No process"]);
}

fn every_qp_and_section_of_every_device_is_listed() {
    let (site, fabric) = (lone_site(), format!("pages-{}", std::process::id()));
    let open = |name: &str, count: usize| {
        let (name, fabric, ports) =
            (name.into(), fabric.clone(), vec!["127.0.0.1".parse().unwrap()]);
        let device = softverbs_engine::devices::create(Settings {
            name,
            fabric,
            ports,
            ..Settings::default()
        })
        .unwrap();
        let context = device.open().unwrap();
        let (pd, cq) = (context.alloc_pd().unwrap(), context.create_cq(1, None, 0).unwrap());
        let (send_cq, recv_cq, caps) = (cq.clone(), cq, QpCaps::default());
        let init = QpInit {
            kind: QpType::Uc,
            send_cq,
            recv_cq,
            srq: None,
            caps,
            signal_all: true,
            tag: 0,
        };
        (device, (0..count).map(|_| pd.create_qp(init.clone()).unwrap()).collect::<Vec<_>>())
    };
    let devices = site.host.inside(|| [open("a", 1000), open("b", 300)]);
    let neighbours = || json!([{"address": "192.0.2.1", "qp": 7}, {"address": "\x1b"}]);
    let section = devices[1].0.add_status_section("neighbours", neighbours).unwrap();

    let status =
        |options: &str| site.host.run(&format!("softverbs status --fabric {fabric} {options}"));
    let listed: Value = serde_json::from_str(&status("--json")).unwrap();
    for (index, (_, qps)) in devices.iter().enumerate() {
        let listed = listed["processes"][0]["devices"][index]["qps"].as_array().unwrap();
        let numbers: BTreeSet<_> = listed.iter().filter_map(|qp| qp["number"].as_u64()).collect();
        assert_eq!(listed.len(), qps.len());
        assert_eq!(numbers, qps.iter().map(|qp| qp.qpn().get().into()).collect());
    }
    assert_mentions(
        &status(""),
        &["neighbours:\n      ADDRESS    QP\n      192.0.2.1  7\n      \\u{1b}     -\n"],
    );
    drop(section);
    assert!(!status("").contains("neighbours"));
}

fn top_shows_live_traffic(pair: &Pair) {
    let (site, folder) = (&pair.server, stage::scratch());
    assert_mentions(&shell(site, "softverbs top || true").succeeds(), &["top needs a terminal"]);
    let tmux = |line: &str| {
        let socket = folder.path().join("tmux");
        shell(site, &format!("SHELL=/bin/sh tmux -f /dev/null -S {} {line}", socket.display()))
            .succeeds()
    };
    // With the history, since what is printed while the window is tiny scrolls away.
    let shows = |what: &str| wait_until(what, || tmux("capture-pane -p -J -S -").contains(what));
    tmux(
        "new-session -d -x 100 -y 20 'softverbs top --interval 0.1; echo ended $?; stty -a; read line'",
    );
    shows("No process");
    let [server, _client] = endless_rping(pair);
    shows("MB/s");
    shows("RTS");
    server.signal(Signal::STOP);
    shows("stopped");
    let title =
        || tmux("capture-pane -p").lines().find(|line| line.contains("QPs of")).map(String::from);
    let first = title();
    tmux("send-keys Down");
    wait_until("the other process", || title() != first);
    tmux("resize-window -x 3 -y 2 \\; send-keys Up \\; resize-window -x 100 -y 20 \\; send-keys q");
    shows("ended 0");
    wait_until("icanon", || {
        tmux("capture-pane -p -J -S -").split_whitespace().any(|it| it == "icanon")
    });
    tmux("kill-server");
}

/// Returns whether `doctor` succeeded, and a way to get each check.
fn doctor(site: &Site, wrapper: &str, options: &str) -> (bool, impl Fn(&str) -> Value + use<>) {
    let mut process =
        shell(site, &format!("{wrapper} softverbs doctor --json {options} 2>/dev/null"));
    let usable = process.ends().success();
    let report: Value = serde_json::from_str(&process.output()).unwrap();
    assert_eq!(report["usable"], usable);
    let check = move |name: &str| {
        report["checks"].as_array().unwrap().iter().find(|it| it["name"] == name).unwrap().clone()
    };
    (usable, check)
}

fn doctor_tries_the_routes() {
    let site = lone_site();
    let (usable, check) = doctor(&site, "", "--direct open");
    for name in ["libraries", "ports", "shared_memory", "direct_route", "roce", "iwarp"] {
        assert_eq!(check(name)["state"], "ok", "{name}");
    }
    assert!(usable);

    let deny = stage::compile("deny-process-vm", "programs/deny_process_vm.c", "");
    let (usable, check) = doctor(&site, deny, "");
    assert!(
        usable
            && check("shared_memory")["state"] == "ok"
            && check("direct_route")["state"] == "limited"
    );
    assert_mentions(check("direct_route")["fix"].as_str().unwrap(), &["process_vm_writev"]);

    site.host.run("ip link set lo down");
    assert_mentions(&shell(&site, "softverbs doctor").succeeds(), &["fix: ip link set lo up"]);
    let (usable, check) = doctor(&site, "", "--port absent0");
    assert!(!usable && check("ports")["state"] == "failed");
    wait_until("the trials' processes to end", || site.host.processes().is_empty());
}

fn doctor_tells_whose_the_roce_port_is(pair: &Pair) {
    let port = |options: &str| doctor(&pair.server, "", options).1("roce_port");
    let holder = pair.server.host.inside(|| UdpSocket::bind("0.0.0.0:4791").unwrap());
    assert_mentions(port("")["fix"].as_str().unwrap(), &["--udp-port"]);
    assert_eq!(port("--no-shm")["state"], "failed");
    drop(holder);
    let _running = endless_rping(pair);
    qp_that(&pair.server, |qp| qp["route"] == "roce");
    assert_eq!(
        (&port("")["state"], &port("--fabric other")["state"]),
        (&json!("ok"), &json!("limited"))
    );
}

/// Each of these options shows in a way of its own that it has been taken from the file.
fn the_options_of_a_file_take_effect(pair: &Pair) {
    let file = Saved::new(
        "port = ['127.0.0.1', '127.0.0.2']\nfailover = true\nfault = ['delay=1ms', 'loss=1%']\nseed = 7",
    );
    let running = endless_rping(&pair.with_options(&file.option()));
    let (device, _) = qp_that(&pair.server, |qp| qp["migration"] == "armed");
    assert_eq!(
        (&device["faults"][1]["fault"], &device["faults"][1]["seed"]),
        (&json!("loss=1%"), &json!(7))
    );
    assert_mentions(&shell(&pair.server, "softverbs status").succeeds(), &["fault: delay=1ms"]);
    drop(running);

    let file = Saved::new("strict = true\nexplain = 'saved.why'");
    let (site, port) = (pair.server.with_options(&file.option()), free_port());
    let _server = site.serve(&format!("ibv_rc_pingpong -r 500 -p {port}"), Listener::Tcp(port));
    qp_that(&site, |qp| qp["receive_queue"] == json!({"used": 500, "size": 500}));
    assert!(!site.start("ibv_rc_pingpong -r 70000").ends().success());
    assert_mentions(&std::fs::read_to_string(file.path + ".why").unwrap(), &["max_recv_wr"]);
}

pub fn add_tests(plan: &mut Plan) {
    // Without a namespace of their own, they would see the programs of other tests.
    let needs = [Need::Root, Need::Program("rping")];
    for (link, route) in [
        (Link::Shm, "direct"),
        (Link::Seccomp, "ring"),
        (Link::Veth, "roce"),
        (Link::Iwarp, "iwarp"),
    ] {
        let body = move |pair: &Pair| {
            a_connection_is_described(&pair.with_options("--direct open"), route)
        };
        link.add(plan, "status::a_connection_is_described", body).needs(&needs);
    }
    Link::Shm
        .add(plan, "status::the_options_of_a_file_take_effect", the_options_of_a_file_take_effect)
        .needs(&needs)
        .needs(&[Need::Program("ibv_rc_pingpong")]);
    plan.add("shm::status::failures_are_shown", failures_are_shown)
        .needs(&[Need::Root, Need::Compiler]);
    plan.add(
        "shm::status::every_qp_and_section_is_listed",
        every_qp_and_section_of_every_device_is_listed,
    );
    Link::Shm
        .add(plan, "status::top_shows_live_traffic", top_shows_live_traffic)
        .needs(&needs)
        .needs(&[Need::Program("tmux")]);
    plan.add("shm::status::doctor_tries_the_routes", doctor_tries_the_routes)
        .needs(&[Need::Root, Need::Compiler]);
    Link::Veth
        .add(
            plan,
            "status::doctor_tells_whose_the_roce_port_is",
            doctor_tells_whose_the_roce_port_is,
        )
        .needs(&needs);
}
