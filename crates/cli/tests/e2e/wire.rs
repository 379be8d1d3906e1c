//! RoCEv2 between hosts: loss, many processes on one address, the keeper and captures.

use std::net::UdpSocket;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

use crate::clients::{assert_mentions, rping};
use crate::conformance::{program, run_case, start_case};
use crate::counters::Counters;
use crate::link::{Link, Pair, free_port};
use crate::one_host::start_rping;
use crate::plan::{Need, Plan};
use crate::process::{Process, wait_until, wait_within};
use crate::site::{Listener, Site};
use crate::stage;

const ROCE_PORT: u16 = 4791;

/// Runs `traffic` while `site` loses one RoCE packet in twenty, each way.
fn with_loss(site: &Site, traffic: impl FnOnce()) {
    struct Rules<'a>(&'a Site);
    impl Drop for Rules<'_> {
        fn drop(&mut self) {
            self.0.host.start("nft delete table inet loss").ends();
        }
    }
    let rule = format!("udp dport {ROCE_PORT} numgen random mod 100 < 5 counter drop");
    // A packet dropped on output would fail the sender's system call, unlike one lost on a wire.
    site.host.run(&format!(
        "nft 'add table inet loss
              add chain inet loss wire {{ type filter hook input priority 0; }}
              add rule inet loss wire {rule}'"
    ));
    let _rules = Rules(site);
    traffic();
    assert!(!site.host.run("nft list table inet loss").contains("packets 0 "), "nothing was lost");
}

/// Without segmentation offload, the filter sees single packets and not whole batches.
fn lossy_case(link: Link, pair: &Pair, case: &str) {
    for site in [&pair.server, &pair.client] {
        site.host.run("ethtool -K eth0 tx off gso off gro off");
    }
    with_loss(&pair.server, || with_loss(&pair.client, || run_case(link, pair, program(), case)));
}

/// The queue is deep, so only a socket's send buffer could lose anything.
fn a_full_send_buffer_loses_nothing(pair: &Pair) {
    for site in [&pair.server, &pair.client] {
        site.host.run("tc qdisc add dev eth0 root tbf rate 100mbit burst 128k limit 100m");
    }
    run_case(Link::Veth, pair, program(), "load::long_messages_go_both_ways_with_no_time_out");
}

/// The kernel counts each datagram that has found a socket's buffer full.
fn sixteen_senders_overflow_no_buffer(pair: &Pair) {
    let program = stage::compile("incast", "programs/incast.c", "-libverbs -lrdmacm");
    let (address, port) = (pair.server.address, free_port());
    let line = |role| format!("env BUFFER=212992 {program} {role} {address} {port}");
    let _receiver = pair.server.serve(&line("receive"), Listener::RdmaCm(port));
    pair.client.start(&format!("{} 16 8 300", line("send"))).succeeds();
    for site in [&pair.server, &pair.client] {
        let overflows = site.host.run("awk '/^Udp: [0-9]/ { print $6 }' /proc/net/snmp");
        assert_eq!(overflows.trim(), "0");
    }
}

/// Every marked packet arrives, and both ends count what it has caused.
fn marks_slow_the_sender(pair: &Pair, fault: &str) {
    let counters = Counters::new();
    let pair = pair.with_options(&format!("{} --fault {fault}", counters.option()));
    run_case(Link::Veth, &pair, program(), "load::long_messages_go_both_ways_with_no_time_out");
    let [marked, sent, handled] = ["np_ecn_marked_roce_packets", "np_cnp_sent", "rp_cnp_handled"]
        .map(|name| counters.sum(&["congestion"], name));
    assert!(marked >= sent && sent >= handled && handled > 0, "{marked}, {sent} and {handled}");
}

/// A server and a client that are connected, and idle until [`all_advance`] prompts them.
pub fn start_conversation(pair: &Pair) -> [Process; 2] {
    let mut sides = start_case(&["prompted"], pair, program(), "process::a_round_for_each_prompt");
    sides.iter_mut().for_each(|side| side.prints("round"));
    sides
}

/// Has each conversation in turn exchange verified messages.
pub fn all_advance(conversations: &mut [[Process; 2]]) {
    for [server, client] in conversations {
        let mark = client.printed();
        server.signal(Signal::USR1);
        client.signal(Signal::USR1);
        client.reaches("another round", |client| client.printed() > mark);
        assert!(client.output().ends_with("round\n"));
    }
}

pub fn keeper_of(site: &Site) -> Option<Pid> {
    site.host
        .processes()
        .into_iter()
        .find_map(|(pid, name)| name.starts_with("softverbs-keep").then_some(pid))
}

fn sees_disconnection(survivor: &Process) {
    let seen = || survivor.output().contains("DISCONNECT EVENT").then_some(());
    wait_within(Duration::from_secs(2), "DISCONNECTED", seen);
}

fn many_processes_share_an_address(pair: &Pair) {
    let mut conversations: Vec<_> = (0..32).map(|_| start_conversation(pair)).collect();
    all_advance(&mut conversations);

    // The earliest are the hardest to lose: they came first to everything that is shared.
    let [killed, _] = &conversations.remove(0);
    killed.signal(Signal::KILL);
    all_advance(&mut conversations);
    let [stopped, _] = &conversations.remove(0);
    stopped.signal(Signal::STOP);
    all_advance(&mut conversations);
    kill_process(keeper_of(&pair.server).expect("no keeper"), Signal::KILL).unwrap();
    all_advance(&mut conversations);
    conversations.push(start_conversation(pair));
    all_advance(&mut conversations);
}

fn a_new_keeper_takes_over(pair: &Pair) {
    let mut conversations = [start_conversation(pair)];
    let [server, client] = start_rping(pair, None);
    let first = keeper_of(&pair.client).expect("no keeper");
    kill_process(first, Signal::KILL).unwrap();
    wait_until("another keeper", || keeper_of(&pair.client).is_some_and(|pid| pid != first));
    rping(pair, pair.server.address, 3);
    all_advance(&mut conversations);

    client.signal(Signal::KILL);
    sees_disconnection(&server);
}

fn the_keeper_leaves_after_its_last_client(pair: &Pair) {
    rping(pair, pair.server.address, 3);
    for Site { host, .. } in [&pair.server, &pair.client] {
        wait_until("the keeper to leave", || host.processes().is_empty());
        wait_until("its sockets to close", || {
            host.open_ports("udp").is_empty() && host.unix_listeners().is_empty()
        });
    }
}

fn a_taken_port_is_explained(pair: &Pair) {
    let _squatter = pair.client.host.inside(|| UdpSocket::bind(("0.0.0.0", ROCE_PORT)).unwrap());
    let mut client =
        pair.client.start(&format!("rping -c -C 1 -a {} -p {}", pair.server.address, free_port()));
    client.prints("connect error"); // after which rping waits for ever for its own thread
    assert_mentions(&client.output(), &["4791", "--udp-port"]);

    let local = Pair { server: pair.client.clone(), client: pair.client.clone() };
    rping(&local, local.server.address, 3);
    let elsewhere = pair.with_options("--udp-port 4792");
    rping(&elsewhere, pair.server.address, 3);
}

fn libraries_under_a_space_reach_the_wire(pair: &Pair) {
    let (folder, port) = (stage::scratch(), free_port());
    let line = format!("rping -C 1 -a {} -p {port}", pair.server.address);
    let _server = pair.server.serve(&format!("{line} -s"), Listener::RdmaCm(port));
    let folder = folder.path().display();
    pair.client.host.run(&format!("eval \"$(softverbs env --dir '{folder}/a b')\"; {line} -c"));
}

fn a_new_address_gets_a_gid(pair: &Pair) {
    let mut conversations = [start_conversation(pair)];
    pair.server.host.run("ip address add 198.51.100.77/24 dev eth0");
    rping(pair, "198.51.100.77", 3);
    all_advance(&mut conversations);
}

fn the_mtu_follows_the_interface(pair: &Pair) {
    for (interface, path) in [(1500, 1024), (4191, 2048), (4192, 4096)] {
        pair.server.host.run(&format!("ip link set eth0 mtu {interface}"));
        let output = pair.server.start("ibv_devinfo").succeeds();
        assert_mentions(&output, &[&format!("active_mtu:\t\t{path} ")]);
    }
}

/// Captures a short rping at its client, and returns Wireshark's reading under each of `views`.
fn dissect_rping<const N: usize>(pair: &Pair, views: [&str; N]) -> [String; N] {
    let folder = stage::scratch();
    let file = folder.path().join("rping.pcapng");
    let client = pair.client.with_options(&format!("--capture {}", file.display()));
    rping(&Pair { server: pair.server.clone(), client }, pair.server.address, 3);
    // Left alone, Wireshark would guess at protocols inside rping's payloads.
    let no_guesses = ["smb_direct", "rpcordma", "iser"]
        .map(|name| format!("--disable-protocol {name}"))
        .join(" ");
    views.map(|view| {
        pair.client
            .host
            .run(&format!("tshark -r {} {no_guesses} {view} 2>/dev/null", file.display()))
    })
}

fn wireshark_decodes_a_capture(pair: &Pair) {
    let [all, undecoded] = dissect_rping(pair, ["", "-Y '!infiniband || _ws.malformed'"]);
    assert_mentions(&all, &["ConnectRequest", "ConnectReply", "ReadyToUse", "DisconnectRequest"]);
    assert_mentions(&all, &["Send Only", "Read Request", "Read Response", "RDMA Write"]);
    assert_eq!(undecoded, "");
}

pub fn add_tests(plan: &mut Plan) {
    let (rping_program, nft) = (Need::Program("rping"), Need::Program("nft"));
    let lossy = [
        "ordering::streams_in_both_directions",
        "ordering::mixed_operations_arrive_intact",
        "load::a_long_stream_arrives_intact",
    ];
    let roce = lossy.map(|case| (Link::Veth, case));
    for (link, case) in roce.into_iter().chain([(Link::IbVeth, lossy[1])]) {
        link.add(plan, &format!("loss::{case}"), move |pair| lossy_case(link, pair, case))
            .needs(&[nft, Need::Program("ethtool"), Need::Compiler]);
    }
    Link::FromRxe
        .add(plan, "loss::mixed_operations_arrive_intact", move |pair| {
            with_loss(&pair.server, || run_case(Link::FromRxe, pair, program(), lossy[1]));
        })
        .needs(&[nft, Need::Compiler]);

    Link::Veth
        .add(plan, "wire::a_full_send_buffer_loses_nothing", a_full_send_buffer_loses_nothing)
        .needs(&[Need::Program("tc"), Need::Compiler]);
    for (name, fault) in [("out", "ecn=2%"), ("in", "ecn=2%,dir=in")] {
        let body = move |pair: &Pair| marks_slow_the_sender(pair, fault);
        Link::Veth
            .add(plan, &format!("wire::marks_slow_the_sender::{name}"), body)
            .needs(&[Need::Compiler]);
    }

    let mut on_veth = |name: &str, body: fn(&Pair), alone: bool| {
        let test = Link::Veth
            .add(plan, &format!("wire::{name}"), body)
            .needs(&[rping_program, Need::Compiler]);
        if alone {
            test.alone();
        }
    };
    on_veth("many_processes_share_an_address", many_processes_share_an_address, true);
    on_veth("a_new_keeper_takes_over", a_new_keeper_takes_over, true);
    on_veth(
        "the_keeper_leaves_after_its_last_client",
        the_keeper_leaves_after_its_last_client,
        false,
    );
    on_veth("sixteen_senders_overflow_no_buffer", sixteen_senders_overflow_no_buffer, false);
    on_veth("a_taken_port_is_explained", a_taken_port_is_explained, false);
    on_veth("libraries_under_a_space", libraries_under_a_space_reach_the_wire, false);
    on_veth("a_new_address_gets_a_gid", a_new_address_gets_a_gid, false);
    on_veth("the_mtu_follows_the_interface", the_mtu_follows_the_interface, false);
    for link in [Link::Shm, Link::Veth] {
        link.add(plan, "wire::wireshark_decodes_a_capture", wireshark_decodes_a_capture)
            .needs(&[rping_program, Need::Program("tshark")]);
    }
}
