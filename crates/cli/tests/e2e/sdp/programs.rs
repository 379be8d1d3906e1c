//! qperf, iperf3 and curl, unmodified.

use std::fs;

use super::{add, moved, stream_whole};
use crate::applications::middleware::qperf;
use crate::applications::noise;
use crate::clients::{assert_mentions, converse};
use crate::counters::{Counters, crossing};
use crate::link::{Link, Pair, free_port};
use crate::plan::{Need, Plan};
use crate::site::Listener;
use crate::stage;

const LEN: usize = 8 << 20;

/// iperf3 stops reading when the test ends, on TCP too, so what was then in flight is missing.
/// It also garbles its file after a short write, so a rate makes it wait for room before each.
fn iperf3(link: Link, pair: &Pair, is_reversed: bool) {
    let (folder, port, bytes) = (stage::scratch(), free_port(), noise(LEN, 1));
    let [original, copy] = ["original", "copy"].map(|name| folder.path().join(name));
    fs::write(&original, &bytes).unwrap();
    let (files, direction) =
        if is_reversed { ([&original, &copy], "-R") } else { ([&copy, &original], "") };
    let [server, client] = files.map(|file| format!("iperf3 -p {port} -F {}", file.display()));
    let client = format!("{client} -c {} -n {LEN} -l 64K -b 100G {direction}", pair.server.address);
    crossing(link, &pair.with_options(&format!("--sdp *:{port}")), 100, LEN as u64 / 2, |pair| {
        converse(pair, Listener::Tcp(port), &format!("{server} -s -1"), &client)
    });
    let copy = fs::read(copy).unwrap();
    assert!(copy.len() >= LEN / 2 && bytes.starts_with(&copy), "{} wrong bytes came", copy.len());
}

/// Only curl is counted, as the server never exits.
fn curl(link: Link, pair: &Pair) {
    let (folder, port, bytes) = (stage::scratch(), free_port(), noise(LEN, 2));
    let (root, address) = (folder.path().display(), pair.server.address);
    fs::write(folder.path().join("large"), &bytes).unwrap();
    fs::write(folder.path().join("small"), "small").unwrap();
    let Pair { server, client } = pair.with_options(&format!("--sdp {address}:{port}"));
    let _server =
        server.serve(&format!("python3 -m http.server -d {root} {port}"), Listener::Tcp(port));
    let counters = Counters::new();
    // The same listener serves a client that has no SDP.
    for (name, client) in [("sdp", &client), ("tcp", &pair.client)] {
        let url = format!("http://{address}:{port}");
        let line = format!("curl -fsS {url}/large -o {root}/{name} {url}/small");
        assert_eq!(client.with_options(&counters.option()).start(&line).succeeds(), "small");
        assert!(fs::read(folder.path().join(name)).unwrap() == bytes, "the copy differs");
    }
    let carriers: &[_] = if link == Link::Shm { &["ring", "direct"] } else { &["roce"] };
    assert_eq!(counters.sum(carriers, "bytes_received") / LEN as u64, 1);
}

fn tcp_is_kept(pair: &Pair, [server, client]: [&str; 2]) -> String {
    let counters = Counters::new();
    let Pair { server: receiver, client: sender } = pair.with_options(&counters.option());
    let pair = Pair { server: receiver.with_options(server), client: sender.with_options(client) };
    let [_, output] = stream_whole(&pair, 4);
    assert_eq!(counters.sum(&["ring", "direct", "roce"], "bytes_sent"), 0);
    output
}

pub fn add_tests(plan: &mut Plan) {
    for link in [Link::Shm, Link::Veth, Link::Iwarp] {
        add(plan, link, "qperf", move |pair| {
            crossing(link, pair, 10, 65536, |pair| qperf(pair, "", "sdp_lat sdp_bw"));
        })
        .needs(&[Need::Program("qperf")])
        .alone();
    }
    for link in [Link::Shm, Link::Veth] {
        for (name, is_reversed) in [("iperf3", false), ("iperf3_reversed", true)] {
            add(plan, link, name, move |pair| iperf3(link, pair, is_reversed))
                .needs(&[Need::Program("iperf3")]);
        }
        add(plan, link, "curl", move |pair| curl(link, pair)).needs(&[Need::Program("curl")]);
        add(plan, link, "a_server_without_sdp_gets_tcp", |pair| {
            let output = tcp_is_kept(pair, ["", "--sdp * --explain"]);
            assert_mentions(&output, &["connect by SDP failed", "TCP is used instead"]);
        });
    }
    add(plan, Link::IbVeth, "curl", |pair| curl(Link::IbVeth, pair))
        .needs(&[Need::Program("curl")]);
    add(plan, Link::Shm, "rules_leave_other_connections_alone", |pair| {
        for rule in ["*:1", "192.0.2.0/24", "listen=*", "!127.0.0.1,*"] {
            tcp_is_kept(pair, ["--sdp *", &format!("--sdp {rule}")]);
        }
    });
    add(plan, Link::Shm, "long_writes_are_read_unless_that_is_off", |pair| {
        for (option, reads) in [("", true), ("--sdp-zero-copy 0", false)] {
            let counters = Counters::new();
            let Pair { server, client } = moved(pair).with_options(option);
            stream_whole(&Pair { server: server.with_options(&counters.option()), client }, 2);
            // A Read counts for the side that asks for it.
            assert_eq!(counters.sum(&["ring", "direct"], "bytes_sent") > 200_000, reads);
        }
    });
}
