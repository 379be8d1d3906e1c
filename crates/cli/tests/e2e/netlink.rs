//! RDMA netlink, as the `rdma` program, libibverbs and UCX use it.

use std::path::Path;

use serde_json::{Value, json};

use crate::clients::assert_mentions;
use crate::counters::count;
use crate::link::{Link, Pair, free_port, lone_site};
use crate::plan::{Need, Plan};
use crate::process::wait_until;
use crate::site::{Listener, Site};
use crate::summary;
use crate::tools::TRANSFER;

/// Where scripts/test puts conda-forge's UCX and rdma-core.
const CURRENT: &str = "/var/cache/softverbs-ucx";

fn text(site: &Site, command: &str) -> String {
    site.start(&format!("rdma {command}")).succeeds()
}

/// Older releases put the rows of each message in a list of their own.
fn rows(site: &Site, command: &str) -> Vec<Value> {
    fn flat(value: Value) -> Vec<Value> {
        match value {
            Value::Array(items) => items.into_iter().flat_map(flat).collect(),
            row => vec![row],
        }
    }
    flat(serde_json::from_str(&text(site, &format!("-j -d {command}"))).unwrap())
}

#[track_caller]
fn assert_has(row: &Value, fields: Value) {
    fields
        .as_object()
        .unwrap()
        .iter()
        .for_each(|(key, it)| assert_eq!(&row[key], it, "{key} in {row}"));
}

fn rdma_shows_the_device() {
    let site = lone_site().with_options("--port 127.0.0.1 --port 127.0.0.2");
    assert_mentions(&text(&site, "dev"), &["0: sv0: node_type ca fw ", "node_guid "]);
    assert_eq!(
        text(&site, "link show sv0/2").trim(),
        "link sv0/2 state ACTIVE physical_state LINK_UP netdev lo"
    );
    assert_mentions(&text(&site, "system"), &["netns shared", "copy-on-fork on"]);
    assert_mentions(&text(&site, "resource"), &["0: sv0: pd 0 cq 0 qp 0 cm_id 0 mr 0 ctx 0 srq 0"]);
    assert_has(&rows(&site, "dev")[0], json!({"ifname": "sv0", "node_type": "ca"}));
    let links = rows(&site, "link");
    assert_eq!(links.len(), 2);
    assert_has(&links[0], json!({"ifname": "sv0", "port": 1, "netdev": "lo", "netdev_index": 1}));
    for command in
        ["statistic qp show", "statistic qp mode", "statistic mr", "statistic mode supported"]
    {
        text(&site, command);
    }
    assert_mentions(&text(&site.with_options("--transport iwarp"), "dev"), &["node_type rnic"]);
}

fn a_change_is_refused() {
    let site = lone_site();
    for command in [
        "link add rxe0 type rxe netdev lo",
        "link delete sv0",
        "dev set sv0 name other",
        "system set netns exclusive",
        "statistic qp set link sv0/1 auto type on",
    ] {
        let mut refused = site.start(&format!("rdma {command}"));
        assert!(!refused.ends().success(), "{command}");
        assert_mentions(&refused.output(), &["softverbs"]);
    }
}

fn the_statistics_match_a_transfer(pair: &Pair) {
    count(pair, TRANSFER);
    assert_has(
        &rows(&pair.server, "statistic show")[0],
        json!({"port": 1, "rdma_sends": 20, "sent_pkts": 80}),
    );
    assert_mentions(&text(&pair.server, "statistic"), &["link sv0/1", "rdma_recvs 20 "]);
}

fn a_connection_is_listed(pair: &Pair) {
    let (site, port) = (&pair.server, free_port());
    let line = format!("rping -a {} -p {port}", site.address);
    let server = site.serve(&format!("{line} -s"), Listener::RdmaCm(port));
    let client = pair.client.start(&format!("{line} -c"));
    let of_server =
        |kind: &str| rows(site, &format!("resource show {kind} pid {}", server.pid().as_raw_pid()));
    wait_until("the QP is ready", || {
        of_server("qp").first().is_some_and(|qp| qp["state"] == "RTS")
    });
    wait_until("the id has its QP", || of_server("cm_id").iter().any(|id| id["lqpn"].is_u64()));
    let ([qp], [_, pd], [cq]) = (&of_server("qp")[..], &of_server("pd")[..], &of_server("cq")[..])
    else {
        panic!("rping has one of each, and librdmacm a PD");
    };
    assert_has(qp, json!({"type": "RC", "comm": "rping", "port": 1, "pdn": pd["pdn"]}));
    assert_has(cq, json!({"users": 2, "ctxn": pd["ctxn"]}));
    assert_eq!(of_server("mr").iter().filter(|mr| mr["pdn"] == pd["pdn"]).count(), 3);
    assert_has(pd, json!({"users": 4, "comm": "rping"}));
    let (ids, address) = (of_server("cm_id"), format!("{}:{port}", site.address));
    assert_has(&ids[0], json!({"state": "LISTEN", "ps": "TCP", "src-addr": address}));
    assert_has(&ids[1], json!({"state": "CONNECT", "lqpn": qp["lqpn"], "qp-type": "RC"}));
    assert_mentions(
        &text(site, &format!("resource show qp link sv0/1 lqpn {}", qp["lqpn"])),
        &["comm rping"],
    );
    assert_mentions(
        &text(site, &format!("resource show pd dev sv0 pdn {}", pd["pdn"])),
        &["users 4"],
    );
    drop((server, client));
    wait_until("nothing is left", || text(site, "resource show qp").is_empty());
}

/// They take many messages.
fn many_qps_and_their_srq_are_listed() {
    let (site, port) = (lone_site(), free_port());
    let _server =
        site.serve(&format!("ibv_srq_pingpong -p {port} -q 250 -r 500"), Listener::Tcp(port));
    let port = free_port();
    let _other = site.serve(&format!("ib_write_bw -p {port}"), Listener::Tcp(port));
    assert_eq!(rows(&site, "resource show qp state INIT").len(), 250);
    assert_has(
        &rows(&site, "resource show srq")[0],
        json!({"type": "BASIC", "comm": "ibv_srq_pingpon"}),
    );
    assert_has(&rows(&site, "resource")[0], json!({"qp": 250, "srq": 1, "ctx": 2}));
}

fn the_answers_have_all_that_linux_has(pair: &Pair) {
    let port = free_port();
    let serve = |site: &Site| {
        site.serve(&format!("rping -s -a {} -p {port}", site.address), Listener::RdmaCm(port))
    };
    let _servers = [&pair.server, &pair.client].map(serve);
    for command in
        ["dev", "link", "resource", "resource show cm_id", "resource show pd", "resource show ctx"]
    {
        let [linux, ours] = [&pair.server, &pair.client].map(|site| {
            let is_ours = |row: &&Value| row.get("ifname").is_none_or(|name| name == site.device());
            let is_of_kernel = |row: &Value| row.get("comm").is_some_and(|name| name != "rping");
            rows(site, command)
                .iter()
                .filter(is_ours)
                .find(|row| !is_of_kernel(row))
                .cloned()
                .unwrap()
        });
        // These two depend on the driver.
        let keys = linux
            .as_object()
            .unwrap()
            .keys()
            .filter(|key| !["fw", "local_dma_lkey"].contains(&key.as_str()));
        assert_eq!(
            Vec::from_iter(keys.filter(|key| ours.get(key).is_none())),
            [""; 0],
            "{command}"
        );
    }
}

fn current_ucx_starts_without_an_error() {
    if !Path::new(CURRENT).join("bin/ucx_info").exists() {
        return summary::excuse("conda-forge's UCX is not tried, as it needs micromamba and root");
    }
    let output = lone_site().start(&format!("{CURRENT}/bin/ucx_info -d")).succeeds();
    assert_mentions(&output, &["Device: sv0:1", "rc_verbs"]);
    assert!(!output.contains("ERROR") && !output.contains("WARN"), "{output}");
}

pub fn add_tests(plan: &mut Plan) {
    let rdma = Need::Program("rdma");
    plan.add("shm::netlink::rdma_shows_the_device", rdma_shows_the_device).needs(&[rdma]);
    plan.add("shm::netlink::a_change_is_refused", a_change_is_refused).needs(&[rdma]);
    plan.add("shm::netlink::many_qps_and_their_srq_are_listed", many_qps_and_their_srq_are_listed)
        .needs(&[rdma, Need::Program("ibv_srq_pingpong"), Need::Program("ib_write_bw")]);
    plan.add(
        "shm::netlink::current_ucx_starts_without_an_error",
        current_ucx_starts_without_an_error,
    );
    Link::Shm
        .add(plan, "netlink::the_statistics_match_a_transfer", the_statistics_match_a_transfer)
        .needs(&[rdma, Need::Program("ibv_rc_pingpong")]);
    Link::ToRxe
        .add(
            plan,
            "netlink::the_answers_have_all_that_linux_has",
            the_answers_have_all_that_linux_has,
        )
        .needs(&[rdma, Need::Program("rping")]);
    for link in [Link::Shm, Link::Veth, Link::Iwarp] {
        link.add(plan, "netlink::a_connection_is_listed", a_connection_is_listed)
            .needs(&[rdma, Need::Program("rping")]);
    }
}
