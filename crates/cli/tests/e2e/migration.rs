//! Devices with two ports: migration by hand, and `--failover` under cuts of real links.

use std::time::Duration;

use rustix::process::Signal;

use crate::clients::{assert_mentions, converse_alike, rping};
use crate::conformance::{cases_to_plan, program, start_case};
use crate::link::{Link, Pair, free_port};
use crate::plan::{Need, Plan};
use crate::process::{Process, all_succeed, wait_until, wait_within};
use crate::site::{Listener, Site};
use crate::stage;

const CUTS: usize = 20;
/// A CM message with its headers, over IPv4.
const PROBE_BYTES: u64 = 322;

fn with_second_cable(pair: &Pair) -> &Pair {
    pair.add_veth("eth1", [("203.0.113.1", "2001:db8:2::1"), ("203.0.113.2", "2001:db8:2::2")]);
    pair
}

pub fn with_two_ports(link: Link, pair: &Pair) -> Pair {
    if matches!(link, Link::Veth | Link::IbVeth) {
        return with_second_cable(pair).with_options("--port eth0 --port eth1");
    }
    let named = pair.server.options.contains("--port");
    pair.with_options(if named { "--port 127.0.0.2" } else { "--port 127.0.0.1,127.0.0.2" })
}

pub fn with_failover(pair: &Pair) -> Pair {
    with_two_ports(Link::Veth, pair).with_options("--failover")
}

/// Runs `connect`, and waits for a probe on the second cable. Until the ends have told each other
/// of that cable, they cannot do without the first.
pub fn and_discover<T>(pair: &Pair, connect: impl FnOnce() -> T) -> T {
    if pair.server.address == pair.client.address {
        // In a ring, that exchange goes ahead of all data.
        return connect();
    }
    let received = || pair.server.host.bytes_received("eth1");
    let (mark, connected) = (received() + PROBE_BYTES, connect());
    wait_until("a probe", || received() >= mark);
    connected
}

#[derive(Clone, Copy)]
pub enum Cut {
    /// The interface goes down, which both hosts see.
    Link,
    /// Packets vanish on their way in, and nobody is told.
    BlackHole,
}

impl Cut {
    pub fn make(self, site: &Site, interface: &str) {
        site.host.run(&match self {
            Cut::Link => format!("ip link set {interface} down"),
            Cut::BlackHole => format!(
                "nft 'add table inet {interface}
                      add chain inet {interface} hole {{ type filter hook input priority 0; }}
                      add rule inet {interface} hole iifname {interface} drop'"
            ),
        });
    }

    pub fn mend(self, pair: &Pair, site: &Site, interface: &str) {
        match self {
            Cut::Link => {
                site.host.run(&format!("ip link set {interface} up"));
                pair.await_carrier(interface);
            }
            Cut::BlackHole => drop(site.host.run(&format!("nft delete table inet {interface}"))),
        }
    }

    /// Cuts the two cables in turn, at either end. `advances` must see traffic on the one named.
    fn alternate(self, pair: &Pair, mut advances: impl FnMut(&str)) {
        advances("eth0");
        for turn in 0..CUTS {
            let (cut, other) = if turn % 2 == 0 { ("eth0", "eth1") } else { ("eth1", "eth0") };
            let site = if turn / 2 % 2 == 0 { &pair.server } else { &pair.client };
            self.make(site, cut);
            advances(other);
            self.mend(pair, site, cut);
        }
    }
}

fn rping_survives(pair: &Pair, cut: Cut) {
    let port = free_port();
    let common = format!("-a {} -p {port} -V -S 3000", pair.server.address);
    let mut server = pair.server.serve(&format!("rping -s {common}"), Listener::RdmaCm(port));
    let mut client = and_discover(pair, || pair.client.start(&format!("rping -c -v {common}")));
    cut.alternate(pair, |_| {
        // More than its output buffer and one ping under way may have held.
        let mark = client.printed() + (16 << 10);
        client.reaches("more pings", |client| client.printed() > mark);
    });
    assert_eq!((server.status(), server.output()), (None, String::new()));
    let output = client.output();
    let whole_lines = output.rsplit_once('\n').unwrap().0;
    for (number, line) in whole_lines.lines().enumerate() {
        assert!(line.starts_with(&format!("ping data: rdma-ping-{number}:")), "{number}: {line}");
    }
}

fn write_bw_survives(pair: &Pair, cut: Cut) {
    let port = free_port();
    let line = format!("ib_write_bw -R -F -p {port} --run_infinitely");
    let mut server = pair.server.serve(&line, Listener::RdmaCm(port));
    let mut client = pair.client.start(&format!("{line} {}", pair.server.address));
    cut.alternate(pair, |interface| {
        let received = || pair.server.host.bytes_received(interface);
        // More than is ever sent without an acknowledgement.
        let mark = received() + (2 << 20);
        client.reaches("more Writes", |_| received() > mark);
    });
    for side in [&mut server, &mut client] {
        assert!(side.status().is_none() && !side.output().to_lowercase().contains("error"));
    }
}

/// The server and the client of path_stream.c.
struct Stream([Process; 2]);

impl Stream {
    fn start(pair: &Pair) -> Self {
        let program = stage::compile("path-stream", "programs/path_stream.c", "-libverbs -lrdmacm");
        let (address, port) = (pair.server.address, free_port());
        let line = |role| format!("{program} {role} {address} {port}");
        let server = pair.server.serve(&line("server"), Listener::RdmaCm(port));
        let mut client = and_discover(pair, || pair.client.start(&line("client")));
        client.prints("connected");
        let mut stream = Self([server, client]);
        stream.advances();
        stream
    }

    fn advances(&mut self) {
        let (client, reports) =
            (&mut self.0[1], |side: &Process| side.output().matches("gap").count());
        let before = reports(client);
        client.signal(Signal::USR1);
        client.reaches("another round", |client| reports(client) > before);
    }

    fn end(self) -> [String; 2] {
        self.0[1].signal(Signal::TERM);
        all_succeed(self.0)
    }
}

fn reads_and_atomics_survive(pair: &Pair, cut: Cut) {
    let mut stream = Stream::start(pair);
    cut.alternate(pair, |_| stream.advances());
    for output in stream.end() {
        assert!(output.matches("path migrated").count() >= CUTS);
    }
}

/// Cuts each port of one host in turn with our own commands, which need no root.
fn survives_commands(pair: &Pair, [cut, mend]: [&str; 2]) {
    let mut stream = Stream::start(pair);
    let command = |words: &str, port: usize| {
        let words = words.replace("PORT", &port.to_string());
        pair.server.start(&format!("softverbs {words}")).succeeds();
    };
    for port in (0..6).map(|turn| 1 + turn % 2) {
        command(cut, port);
        stream.advances();
        command(mend, port);
    }
    stream.end().iter().for_each(|output| assert!(output.matches("path migrated").count() >= 6));
}

fn ports_follow_their_interfaces(pair: &Pair) {
    let mut stream = Stream::start(pair);
    Cut::Link.make(&pair.client, "eth1");
    stream.0.iter_mut().for_each(|side| side.prints("port error"));
    assert_mentions(&pair.server.start("ibv_devinfo -i 2").succeeds(), &["PORT_DOWN"]);
    // Its IPv6 address has gone with it.
    stream.0[1].prints("GID table change");
    Cut::Link.mend(pair, &pair.client, "eth1");
    stream.0.iter_mut().for_each(|side| side.prints("port active"));
    assert!(!stream.end().concat().contains("path migrated"));
}

fn fails_with_both_paths_cut(pair: &Pair, cut: Cut) {
    let Stream([_server, mut client]) = Stream::start(pair);
    cut.make(&pair.client, "eth0");
    cut.make(&pair.client, "eth1");
    client.prints("failed: transport retry counter exceeded");
}

/// A stop is the subject here, so its length is a sleep and not a wait for something.
fn a_stopped_peer_is_no_reason_to_take_a_dead_path(pair: &Pair) {
    let mut stream = Stream::start(pair);
    Cut::BlackHole.make(&pair.server, "eth1");
    stream.0[0].signal(Signal::STOP);
    std::thread::sleep(Duration::from_millis(500));
    stream.0[0].signal(Signal::CONT);
    stream.advances();
    assert!(!stream.end().concat().contains("path migrated"));
}

/// The keeper speaks for a killed process, whose QP has moved to the other cable.
fn a_death_is_reported_by_the_new_path(pair: &Pair) {
    let mut stream = Stream::start(pair);
    Cut::Link.make(&pair.server, "eth0");
    stream.advances();
    let Stream([mut server, client]) = stream;
    client.signal(Signal::KILL);
    let told = || server.output().contains("disconnected").then_some(());
    wait_within(Duration::from_secs(3), "DISCONNECTED", told);
    server.succeeds();
}

fn the_default_port_fails_over_between_its_interfaces(pair: &Pair) {
    let pair = with_second_cable(pair).with_options("--failover");
    let mut streams = [(); 2].map(|()| Stream::start(&pair));
    for (cut, interface) in [(Cut::Link, "eth0"), (Cut::BlackHole, "eth1")] {
        cut.make(&pair.server, interface);
        streams.iter_mut().for_each(Stream::advances);
        cut.mend(&pair, &pair.server, interface);
    }
    streams.into_iter().for_each(|stream| drop(stream.end()));
}

/// The address goes with its interface, so the QP's GID index is no longer valid.
fn ipv6_fails_over(pair: &Pair) {
    let server = Site { address: pair.server.address6, ..pair.server.clone() };
    let mut stream = Stream::start(&Pair { server, client: pair.client.clone() });
    Cut::Link.make(&pair.server, "eth0");
    stream.advances();
    stream.end().iter().for_each(|output| assert_mentions(output, &["path migrated"]));
}

fn pingpong_on_the_second_port(pair: &Pair, program: &str) {
    let port = free_port();
    let line = |_: &Site| format!("{program} -i 2 -g 0 -p {port} -e -c -n 20 -s 1024");
    for output in converse_alike(pair, Listener::Tcp(port), line) {
        assert_mentions(&output, &["20 iters in"]);
        assert!(output.contains("127.0.0.2") || output.contains("203.0.113."));
    }
}

fn add_cases(plan: &mut Plan) {
    let list = cases_to_plan(plan, "migration");
    for case in list.lines().filter_map(|line| line.strip_suffix(" paths")) {
        for link in [Link::Shm, Link::Seccomp, Link::NoShm, Link::Veth, Link::IbShm, Link::IbVeth] {
            let (case, features) = (case.to_owned(), [link.features(), vec!["paths"]].concat());
            link.add(plan, &case.clone(), move |pair| {
                let sides = start_case(&features, &with_two_ports(link, pair), program(), &case);
                assert_eq!(all_succeed(sides), ["passed\n"; 2]);
            });
        }
    }
}

pub fn add_tests(plan: &mut Plan) {
    add_cases(plan);
    for program in ["ibv_rc_pingpong", "ibv_ud_pingpong"] {
        for link in [Link::Shm, Link::Veth] {
            link.add(plan, &format!("migration::{program}_on_the_second_port"), move |pair| {
                pingpong_on_the_second_port(&with_two_ports(link, pair), program);
            })
            .needs(&[Need::Program(program)]);
        }
    }
    for (name, commands) in [
        ("link_commands", ["link down PORT", "link up PORT"]),
        ("partitions", ["fault add partition,port=PORT", "fault clear"]),
    ] {
        for link in [Link::Shm, Link::IbShm] {
            link.add(plan, &format!("failover::survives_{name}"), move |pair| {
                survives_commands(&with_two_ports(link, pair).with_options("--failover"), commands);
            })
            .needs(&[Need::Compiler]);
        }
    }
    let needs = [Need::Program("rping"), Need::Program("nft"), Need::Compiler];
    for (kind, cut) in [("link_down", Cut::Link), ("black_hole", Cut::BlackHole)] {
        let mut add = |name: &str, body: fn(&Pair, Cut), polls: bool| {
            let name = format!("failover::{kind}::{name}");
            let test = Link::Veth.add(plan, &name, move |pair| body(&with_failover(pair), cut));
            if polls {
                test.needs(&[Need::Program("ib_write_bw")]).alone();
            }
            test.needs(&needs);
        };
        add("rping_survives", rping_survives, false);
        add("write_bw_survives", write_bw_survives, true);
        add("reads_and_atomics_survive", reads_and_atomics_survive, false);
        add("fails_with_both_paths_cut", fails_with_both_paths_cut, false);
        let body = move |pair: &Pair| reads_and_atomics_survive(&with_failover(pair), cut);
        Link::IbVeth
            .add(plan, &format!("failover::{kind}::reads_and_atomics_survive"), body)
            .needs(&needs);
    }
    let mut add = |name: &str, body: fn(&Pair)| {
        let name = format!("failover::{name}");
        Link::Veth.add(plan, &name, move |pair| body(&with_failover(pair))).needs(&needs);
    };
    add("ports_follow_their_interfaces", ports_follow_their_interfaces);
    add("ipv6", ipv6_fails_over);
    add("a_stopped_peer_changes_nothing", a_stopped_peer_is_no_reason_to_take_a_dead_path);
    add("a_death_is_reported_by_the_new_path", a_death_is_reported_by_the_new_path);
    for link in [Link::Veth, Link::IbVeth] {
        let body = the_default_port_fails_over_between_its_interfaces;
        link.add(plan, "failover::on_the_default_port", body).needs(&needs);
    }
    for link in [Link::Veth, Link::ToRxe, Link::FromRxe, Link::Iwarp] {
        link.add(plan, "failover::a_peer_without_it_connects", |pair| {
            let mut pair = Pair { server: pair.server.clone(), client: pair.client.clone() };
            let ours = if pair.client.guest_device.is_some() {
                &mut pair.server
            } else {
                &mut pair.client
            };
            *ours = ours.with_options("--failover");
            rping(&pair, pair.server.address, 20);
        })
        .needs(&needs[..1]);
    }
}
