//! More peers than there is room for.

use std::io::ErrorKind;
use std::net::UdpSocket;

use serde_json::Value;

use super::add;
use super::lan::{Node, PATIENCE, lan, neighbour, transfer};
use crate::clients::assert_mentions;
use crate::plan::Plan;

fn receive_bytes(status: &Value) -> u64 {
    status["ipoib"]["receive_bytes"].as_u64().unwrap()
}

/// `limit` leaves the hub this much `room`.
fn six_peers_fall_back(limit: &str, room: usize) {
    let [hub, peers @ ..] = &lan::<7>(1500);
    let _hub = hub.up(limit);
    let _peers = peers.each_ref().map(|peer| peer.up(""));
    let listener = hub.listen();
    for address in hub.addresses() {
        transfer(&peers.each_ref(), (&listener, address), 1 << 19);
    }
    for (index, peer) in peers.iter().enumerate() {
        let mode = if index < room { "connected" } else { "datagram" };
        let row = peer.reaches(hub.ipv4(), mode);
        assert_eq!(row["reason"].as_str(), (index >= room).then_some("rejected"));
        hub.reaches(peer.ipv4(), mode);
        peer.pings(hub.ipv6(), 65_000);
    }
    hub.counts("rejections_sent", 6 - room as u64);
    let status = hub.sections();
    assert_eq!(status["ipoib"]["connections"], room);
    assert!(Some(receive_bytes(&status)) <= status["ipoib"]["receive_bytes_limit"].as_u64());
}

/// A refusal, unlike silence, cannot be mistaken for a slow machine.
#[track_caller]
fn is_refused(client: &Node, server: &Node) {
    let kinds = [ErrorKind::HostUnreachable, ErrorKind::PermissionDenied];
    for (address, kind) in server.addresses().into_iter().zip(kinds) {
        assert_eq!(client.connect(address).unwrap_err().kind(), kind);
        let socket = client.host.inside(|| UdpSocket::bind("[::]:0")).unwrap();
        socket.connect((address, 7000)).and(socket.set_read_timeout(Some(PATIENCE))).unwrap();
        assert_eq!(socket.send(b"?").and_then(|_| socket.recv(&mut [0])).unwrap_err().kind(), kind);
    }
}

fn rejected_peers_get_errors(options: &str) {
    let [hub, peers @ ..] = &lan::<7>(1500);
    let _hub = hub.up(&format!("--max-connections 2 --on-reject error {options}"));
    let _peers = peers.each_ref().map(|peer| peer.up("--on-reject error"));
    let (listener, [first, second, rejected @ ..]) = (hub.listen(), peers);
    transfer(&[first, second], (&listener, hub.ipv4()), 1 << 20);
    for peer in rejected {
        // TCP then gives up after three seconds, and with another error.
        peer.host.run("echo 1 >/proc/sys/net/ipv4/tcp_syn_retries");
        is_refused(peer, hub);
        assert_eq!(peer.reaches(hub.ipv4(), "error")["reason"], "rejected");
    }
    assert_mentions(&rejected[0].host.run("! ping -c 1 -W 30 10.0.0.1"), &["Prohibited"]);
    // The hub's own programs fare alike.
    is_refused(hub, &rejected[0]);
    transfer(&[first, second], (&listener, hub.ipv6()), 1 << 20);
}

fn the_rejected_side_chooses_the_policy() {
    let [hub, peer] = lan(1500);
    let _daemons = [hub.up("--max-connections 0 --on-reject error"), peer.up("")];
    transfer(&[&peer], (&hub.listen(), hub.ipv4()), 1 << 20);
}

fn an_idle_peer_makes_way(policy: &str) {
    let [hub, early, late] = lan(1500);
    let _daemons = [
        hub.up("--no-srq --max-connections 1 --idle-timeout 2"),
        early.up(""),
        late.up(&format!("--on-reject {policy}")),
    ];
    let empty = receive_bytes(&hub.sections());
    let busy = early.host.start("exec ping -i 0.1 10.0.0.1");
    let ring = hub.reaches(early.ipv4(), "connected")["receive_bytes"].as_u64().unwrap();
    assert!(ring > 0 && receive_bytes(&hub.sections()) == empty + ring);
    let waiting = late.host.start("exec ping -i 0.1 10.0.0.1");
    late.reaches(hub.ipv4(), policy);
    drop(busy);
    late.reaches(hub.ipv4(), "connected");
    assert_eq!(neighbour(&early.sections(), hub.ipv4())["mode"], "idle");
    // With no back-off there would have been ten a second.
    assert!(late.counts("rejections_received", 1) < 8);
    drop(waiting);
    hub.shows("the rings to be freed", |status| receive_bytes(status) == empty);
    early.pings(hub.ipv4(), 65_000);
    hub.counts("connections_reclaimed", 2);
}

fn a_scan_does_not_grow_the_table() {
    let [a, b] = lan(1500);
    let _daemons = [a.up("--address 10.1.0.1/16 --max-neighbours 32"), b.up("")];
    a.pings(b.ipv4(), 56);
    let socket = a.host.inside(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
    for last in 0..=255 {
        socket.send_to(&[0; 1000], (std::net::Ipv4Addr::new(10, 1, 1, last), 9)).unwrap();
    }
    a.counts("neighbours_evicted", 200);
    let status = a.sections();
    assert!(status["ipoib_neighbours"].as_array().unwrap().len() <= 32);
    assert_eq!(neighbour(&status, b.ipv4())["mode"], "connected");
}

pub fn add_tests(plan: &mut Plan) {
    let limits = [
        ("limit", "--max-connections 2", 2),
        ("limit_without_srq", "--max-connections 2 --no-srq", 2),
        ("budget", "--memory 2M --no-srq", 3),
    ];
    for (name, limit, room) in limits {
        add(plan, &format!("six_peers_fall_back::{name}"), move || {
            six_peers_fall_back(limit, room)
        });
    }
    for (name, options) in [("srq", ""), ("no_srq", "--no-srq")] {
        add(plan, &format!("rejected_peers_get_errors::{name}"), move || {
            rejected_peers_get_errors(options)
        });
    }
    for policy in ["datagram", "error"] {
        add(plan, &format!("an_idle_peer_makes_way::{policy}"), move || {
            an_idle_peer_makes_way(policy)
        });
    }
    add(plan, "the_rejected_side_chooses_the_policy", the_rejected_side_chooses_the_policy);
    add(plan, "a_scan_does_not_grow_the_table", a_scan_does_not_grow_the_table);
}
