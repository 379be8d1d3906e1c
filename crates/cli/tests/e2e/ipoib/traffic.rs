//! What any network interface should carry, in each mode.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};
use std::time::{Duration, Instant};

use rustix::process::Signal;

use super::add;
use super::lan::{Node, PATIENCE, lan, transfer};
use crate::clients::assert_mentions;
use crate::config::Saved;
use crate::plan::{Need, Plan};
use crate::process::all_succeed;

fn iperf3(client: &Node, server: &Node, address: IpAddr, options: &str) {
    let mut serving = server.host.start("exec iperf3 -s -1 --forceflush");
    serving.prints("Server listening");
    let line = format!("exec iperf3 -c {address} {options}");
    let [_, report] = all_succeed([serving, client.host.start(&line)]);
    assert_mentions(&report, &["receiver", "iperf Done"]);
}

/// Host 1 must use `mode` for host 2, with that MTU and those receive queues.
fn carries_ip(ethernet: u32, options: [&str; 2], (mode, mtu, queues): (&str, u64, &str)) {
    let [a, b] = lan(ethernet);
    let _daemons = [a.up(options[0]), b.up(options[1])];
    for (from, to) in [(&a, &b), (&b, &a)] {
        for address in to.addresses() {
            // The largest comes first, while nothing is known of the neighbour.
            for size in [65_000, 56, 1000, 4100] {
                from.pings(address, size);
            }
        }
    }
    iperf3(&a, &b, b.ipv4(), "-n 4M");
    iperf3(&a, &b, b.ipv6(), "-n 4M --reverse");
    let listener = b.listen();
    for address in b.addresses() {
        transfer(&[&a], (&listener, address), 2 << 20);
        assert_eq!(a.reaches(address, mode)["mtu"], mtu);
        assert_eq!(b.reaches(a.ipv4(), mode)["gid"], a.gid());
    }
    let status = a.sections();
    assert_eq!(status["ipoib"]["receive_queues"], queues);
    assert_eq!(status["ipoib_counters"]["dropped_malformed"], 0);
    if mode == "connected" {
        assert_mentions(&a.host.run("ip link show ib0"), &["mtu 65520"]);
        assert_eq!(status["ipoib_counters"]["packets_split"], 0);
    }
    if (mode, queues) == ("connected", "shared") {
        a.counts("srq_limit_events", 1);
    }
    let text = a.host.run("softverbs status");
    assert_mentions(&text, &["receive_bytes: ", "MODE", "10.0.0.2", mode]);
}

fn a_device_without_an_srq_gets_rings() {
    let file = Saved::new("[limits]\nmax_srq = 0\n");
    carries_ip(1500, [&file.option(), ""], ("connected", 65_520, "per peer"));
}

fn tcp_learns_the_mtu_of_a_datagram_neighbour() {
    let [a, b] = lan(9000);
    // With a large MTU at both ends, TCP's own negotiation hides nothing.
    let _daemons = [a.up(""), b.up("--mode datagram --mtu 65520")];
    let listener = b.listen();
    for address in b.addresses() {
        transfer(&[&a], (&listener, address), 1 << 20);
        assert_mentions(&a.host.run(&format!("ip route get {address}")), &["mtu 4092"]);
    }
}

/// A broadcast, and a multicast of each family, reach every other host once, however long they are.
fn broadcasts_reach_everyone(options: [&str; 3]) {
    let nodes: [Node; 3] = lan(1500);
    let _daemons: Vec<_> = nodes.iter().zip(options).map(|(node, it)| node.up(it)).collect();
    let [sender, others @ ..] = &nodes;
    others.iter().for_each(|other| sender.pings(other.ipv4(), 56));
    let (group, group6) = (Ipv4Addr::new(239, 1, 2, 3), "ff05::1234".parse::<Ipv6Addr>().unwrap());
    let open = |node: &Node| {
        node.host.run("ip route add 239.1.0.0/16 dev ib0");
        node.host.run("ip -6 route add multicast ff05::/16 dev ib0 table local");
        let socket = node.host.inside(|| UdpSocket::bind("[::]:7000")).unwrap();
        socket.join_multicast_v4(&group, &Ipv4Addr::UNSPECIFIED).unwrap();
        socket.join_multicast_v6(&group6, 0).unwrap();
        socket.set_broadcast(true).and(socket.set_read_timeout(Some(PATIENCE))).map(|()| socket)
    };
    let [sending, receiving @ ..] = nodes.each_ref().map(|node| open(node).unwrap());
    let targets = [Ipv4Addr::new(10, 0, 0, 255).into(), group.into(), IpAddr::from(group6)];
    for (mark, target) in (0..).zip(targets) {
        for len in [10, 30_000] {
            sending.send_to(&vec![mark; len], (target, 7000)).unwrap();
            for socket in &receiving {
                let mut message = vec![0; 65_536];
                let received = socket.recv(&mut message).unwrap();
                assert!(message[..received] == vec![mark; len], "{len} bytes to {target}");
            }
        }
    }
}

fn the_fabric_may_be_ipv6() {
    let [a, b, c] = lan(1500);
    let _daemons =
        [a.up("--port 2001:db8::1"), b.up("--port 2001:db8::2"), c.up("--peer 2001:db8::1")];
    for other in [&b, &c] {
        other.pings(a.ipv4(), 65_000);
        assert_eq!(other.reaches(a.ipv4(), "connected")["gid"], "2001:db8::1");
    }
}

fn routes_and_later_addresses_are_followed() {
    let [a, b] = lan(9000);
    let _daemons = [a.up(""), b.up("--mode datagram")];
    a.pings(b.ipv4(), 56);
    b.host.run(
        "ip address add 10.0.0.77/24 dev ib0; ip address add 10.9.0.1/32 dev lo
         ip address add 10.8.0.1/32 dev lo; ip address add fd09::1/128 dev lo",
    );
    a.host.run(
        "ip route add 10.9.0.0/24 via 10.0.0.2; ip route add fd09::/64 via fd00::2
         ip route add 10.8.0.0/24 via inet6 fd00::2",
    );
    for address in ["10.0.0.77", "10.9.0.1", "10.8.0.1", "fd09::1"] {
        a.pings(address.parse().unwrap(), 9000);
    }
    let absent =
        ["10.0.0.99", "fd00::99"].map(|ip| a.host.start(&format!("! ping -c 1 -W 30 {ip}")));
    let [ipv4, ipv6] = all_succeed(absent);
    assert_mentions(&(ipv4 + &ipv6), &["Destination Host Unreachable", "Address unreachable"]);
}

fn a_route_into_itself_does_not_loop() {
    let [a, b] = lan(1500);
    let _daemons = [a.up("--mode datagram"), b.up("")];
    a.pings(b.ipv4(), 56);
    a.host.run("ip route add 198.51.100.2 via 10.0.0.2; ! ping -c 1 -W 0.1 10.0.0.2");
    a.counts("dropped_looping", 1);
    a.host.run("ip route delete 198.51.100.2");
    a.pings(b.ipv4(), 56);
}

fn datagrams_follow_the_mtu_of_the_port() {
    let [a, b] = lan(9000);
    let _daemons = [&a, &b].map(|node| node.up("--mode datagram"));
    a.pings(b.ipv4(), 65_000);
    for node in [&a, &b] {
        node.host.run("ip link set eth0 mtu 1500");
        node.shows("the smaller MTU", |status| status["ipoib"]["datagram_mtu"] == 1020);
    }
    b.addresses().into_iter().for_each(|address| a.pings(address, 65_000));
}

/// Host 2 loses everything, its keeper included, so nothing says goodbye. Host 1 has one place.
fn a_restarted_peer_is_reached(options: [&str; 2]) {
    let [a, b] = lan(1500);
    let _first = a.up(&format!("--max-connections 1 --on-reject error {}", options[0]));
    let mut second = b.up(options[1]);
    for (from, to) in [(&a, &b), (&b, &a)] {
        to.addresses().into_iter().for_each(|address| from.pings(address, 30_000));
        b.host.clear();
        second.ends();
        second = b.up(options[1]);
        let start = Instant::now();
        for address in to.addresses() {
            while !from.host.start(&format!("ping -c 1 -W 0.5 {address}")).ends().success() {
                assert!(start.elapsed() < Duration::from_secs(5), "{address} is out of reach");
            }
        }
    }
}

fn a_stopped_peer_holds_up_nobody_else() {
    let [a, b, c] = lan(1500);
    let daemons = [a.up(""), b.up(""), c.up("")];
    a.pings(b.ipv4(), 56);
    daemons[1].signal(Signal::STOP);
    let socket = a.host.inside(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
    for _ in 0..400 {
        socket.send_to(&[0; 60_000], (b.ipv4(), 9)).unwrap();
    }
    transfer(&[&a], (&c.listen(), c.ipv4()), 2 << 20);
    a.counts("dropped_unsent", 1);
    daemons[1].signal(Signal::CONT);
    transfer(&[&a], (&b.listen(), b.ipv4()), 2 << 20);
}

fn tcp_survives_loss(mode: &str) {
    let [a, b] = lan(1500);
    let options = format!("--mode {mode} --no-srq --fault loss=1%");
    let _daemons = [a.up(&options), b.up(&options)];
    let listener = b.listen();
    b.addresses().into_iter().for_each(|address| transfer(&[&a], (&listener, address), 1 << 20));
}

pub fn add_tests(plan: &mut Plan) {
    let (datagram, lean) = ("--mode datagram", "--mode datagram --no-srq");
    let modes = [
        ("connected", 1500, ["", ""], ("connected", 65_520, "shared")),
        ("connected_without_srq", 9000, ["--no-srq"; 2], ("connected", 65_520, "per peer")),
        ("datagram", 1500, [datagram; 2], ("datagram", 1020, "none")),
        ("datagram_without_srq", 9000, [lean; 2], ("datagram", 4092, "none")),
        ("connected_to_datagram", 1500, ["", datagram], ("datagram", 1020, "shared")),
    ];
    let iperf3 = [Need::Program("iperf3")];
    for (name, mtu, options, expected) in modes {
        add(plan, &format!("ping_and_iperf3::{name}"), move || carries_ip(mtu, options, expected))
            .needs(&iperf3);
    }
    for (mode, mtu, queues) in [("connected", 65520, "shared"), ("datagram", 4092, "none")] {
        let options = format!("--transport infiniband --mode {mode}");
        let body = move || carries_ip(1500, [&options; 2].map(String::as_str), (mode, mtu, queues));
        add(plan, &format!("ping_and_iperf3::infiniband_{mode}"), body).needs(&iperf3);
    }
    add(plan, "ping_and_iperf3::device_without_srq", a_device_without_an_srq_gets_rings)
        .needs(&iperf3);
    let everyone = "--peer 198.51.100.1 --peer 198.51.100.2 --peer 198.51.100.3";
    let (first, second) = ("--peer 198.51.100.1", "--peer 198.51.100.2");
    for (name, options) in
        [("group", [""; 3]), ("list", [everyone; 3]), ("hub", ["", first, first])]
    {
        add(plan, &format!("broadcast::{name}"), move || broadcasts_reach_everyone(options));
    }
    let restarts = [
        ("group", ["", ""]),
        ("datagram", [datagram; 2]),
        ("list", [second, first]),
        ("hub", [second, ""]),
    ];
    for (name, options) in restarts {
        add(plan, &format!("restart::{name}"), move || a_restarted_peer_is_reached(options));
    }
    for mode in ["connected", "datagram"] {
        add(plan, &format!("tcp_survives_loss::{mode}"), move || tcp_survives_loss(mode));
    }
    add(
        plan,
        "tcp_learns_the_mtu_of_a_datagram_neighbour",
        tcp_learns_the_mtu_of_a_datagram_neighbour,
    );
    add(plan, "a_route_into_itself_does_not_loop", a_route_into_itself_does_not_loop);
    add(plan, "datagrams_follow_the_mtu_of_the_port", datagrams_follow_the_mtu_of_the_port);
    add(plan, "the_fabric_may_be_ipv6", the_fabric_may_be_ipv6);
    add(plan, "routes_and_later_addresses_are_followed", routes_and_later_addresses_are_followed);
    add(plan, "a_stopped_peer_holds_up_nobody_else", a_stopped_peer_holds_up_nobody_else);
}
