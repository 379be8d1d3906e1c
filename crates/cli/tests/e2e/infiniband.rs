//! InfiniBand beyond the conformance suite: what tools show, captures, other IP subnets and clashes.

use crate::clients::{assert_mentions, converse_alike, rping};
use crate::config::Saved;
use crate::conformance::{program, start_case};
use crate::link::{Link, Pair, free_port};
use crate::plan::{Need, Plan};
use crate::process::all_succeed;
use crate::site::{Listener, Site};
use crate::stage;

fn pingpong(pair: &Pair, program: &str, options: &str) -> [String; 2] {
    let port = free_port();
    let line = |_: &Site| format!("{program} -p {port} -e -c -n 10 -s 4096 {options}");
    let outputs = converse_alike(pair, Listener::Tcp(port), line);
    outputs.iter().for_each(|output| assert_mentions(output, &["10 iters in"]));
    outputs
}

fn sysfs_and_netlink_show_the_port(pair: &Pair) {
    let site = pair.server.with_options("--lmc 1 --pkey 0xffff,5 --subnet-prefix fe80:0:0:7");
    let files = "link_layer lid lid_mask_count sm_lid pkeys/0 pkeys/1 gids/0 gids/1";
    let line = format!("env -C /sys/class/infiniband/sv0/ports/1 cat {files}");
    assert_eq!(
        site.start(&line).succeeds(),
        "InfiniBand\n0x4802\n1\n0xbfff\n0xffff\n0x0005\nfe80:0000:0000:0007:0253:5600:c633:6401\n\
         0000:0000:0000:0000:0000:0000:0000:0000\n"
    );
    let link = site.start("rdma link").succeeds();
    assert_mentions(&link, &["subnet_prefix fe80:0000:0000:0007 lid 18434 sm_lid 49151 lmc 1"]);
    assert!(!link.contains("netdev"), "{link}");
    assert_mentions(&site.start("softverbs devices").succeeds(), &["198.51.100.1", "18434"]);
}

fn wireshark_shows_the_lrh(link: Link, pair: &Pair) {
    let folder = stage::scratch();
    let file = folder.path().join("capture").display().to_string();
    // Only one end records, so the file has both what was sent and what was received.
    let options = "--pkey 0x8007";
    let server = pair.server.with_options(&format!("{options} --capture {file}"));
    let pair = Pair { server, client: pair.client.with_options(options) };
    let dissect =
        |options: &str| pair.server.host.run(&format!("tshark -r {file} {options} 2>/dev/null"));
    let [server, client] = if link == Link::IbShm { [0xb001; 2] } else { [0x6401, 0x6402] };
    let fields = |filter: &str, names: &str| {
        assert_eq!(dissect("-Y '!infiniband.lrh || _ws.malformed'"), "");
        let names: String = names.split(' ').map(|name| format!(" -e infiniband.{name}")).collect();
        let rows = dissect(&format!("-Y '{filter}' -T fields {names}"));
        let number =
            |it: &str| it.strip_prefix("0x").map_or(it.parse(), |it| u32::from_str_radix(it, 16));
        let row = |row: &str| row.split('\t').map(|it| number(it).unwrap()).collect();
        rows.lines().map(row).collect::<Vec<Vec<_>>>()
    };
    pingpong(&pair, "ibv_rc_pingpong", "-m 4096 -l 3");
    let sends =
        fields("infiniband.bth.opcode == 4", "lrh.slid lrh.dlid lrh.sl bth.p_key lrh.pktlen");
    let words = (8 + 12 + 4096 + 4) / 4;
    let each_way = [[client, server, 3, 0x8007, words], [server, client, 3, 0x8007, words]];
    assert!(
        sends.len() >= 20 && sends.iter().all(|it| each_way.iter().any(|way| it == way)),
        "{sends:?}"
    );
    assert!(each_way.iter().all(|way| sends.contains(&way.to_vec())));
    rping(&pair, pair.server.address, 2);
    let names = "lrh.slid cm.req.prim_locallid cm.req.prim_remotelid cm.req.pkey";
    assert_eq!(fields("infiniband.cm.req", names)[0], [client, client, server, 0x8007]);
}

fn a_capture_may_hold_roce_too(pair: &Pair) {
    let folder = stage::scratch();
    let file = folder.path().join("capture").display().to_string();
    let config = Saved::new("[[device]]\ntransport = 'infiniband'\n[[device]]");
    let plain = Site { options: String::new(), ..pair.server.clone() };
    let site = plain.with_options(&format!("{} --capture {file}", config.option()));
    let port = free_port();
    let script = Saved::new(format!(
        "for device in sv1 sv0; do
             line=\"ibv_rc_pingpong -d $device -p {port} -e -n 1 -s 8\"
             $line & until $line 127.0.0.1; do sleep 0.05; done; wait $!
         done"
    ));
    site.start(&format!("sh -e {}", script.path)).succeeds();
    let protocols =
        site.host.run(&format!("tshark -r {file} -T fields -e frame.protocols 2>/dev/null"));
    let has = |start: &str| protocols.lines().any(|line| line.starts_with(start));
    assert!(has("raw:ip:udp:infiniband") && has("erf:infiniband"), "{protocols}");
}

fn failures_are_explained(link: Link, pair: &Pair) {
    let explained = |case: &str| {
        let pair = pair.with_options("--explain");
        all_succeed(start_case(&link.features(), &pair, program(), &format!("infiniband::{case}")))
    };
    let [server, client] = explained("a_qp_in_another_partition_gets_nothing");
    let violation = "has P_Key 0x8002, and the packet has 0x8001";
    assert_mentions(&server, &["P_Key violation", violation, "two limited members"]);
    assert!(link != Link::IbShm || client.contains(violation), "{client}");
    let [_, client] = explained("a_lid_that_no_port_has_leads_nowhere");
    assert_mentions(&client, &["LID 0 leads to no port", "LID 49151 leads to no port"]);
}

/// The same hosts with these addresses alone, each in a subnet of its own.
fn apart(pair: &Pair, [first, second]: [&'static str; 2]) -> Pair {
    let [server, client] = [(&pair.server, first, second), (&pair.client, second, first)].map(
        |(site, address, peer)| {
            site.host.run(&format!(
                "ip address flush dev eth0; ip address add {address}/24 dev eth0
                 ip route add {peer} dev eth0"
            ));
            Site { address, ..site.clone() }
        },
    );
    Pair { server, client }
}

fn hosts_in_two_ip_subnets_are_listed(pair: &Pair) {
    let pair = apart(pair, ["198.51.100.1", "203.0.113.9"]);
    rping(&pair, pair.server.address, 3);
    let listed = pair.with_options("--lid 198.51.100.1=1 --lid 203.0.113.9=2");
    for program in ["ibv_rc_pingpong", "ibv_ud_pingpong"] {
        let [server, _] = pingpong(&listed, program, "");
        assert_mentions(&server, &["local address:  LID 0x0001", "remote address: LID 0x0002"]);
    }
}

fn a_clash_is_reported(pair: &Pair) {
    let (pair, port) = (apart(pair, ["198.18.0.5", "198.19.0.5"]), free_port());
    let fails = |site: &Site, line: &str, words: &str| {
        let mut process = site.start(line);
        assert!(!process.ends().success());
        assert_mentions(&process.output(), &[words]);
    };
    let clash = "LID clash: the ports at 198.19.0.5 and 198.18.0.5 both have LID 5";
    fails(&pair.client, "rping -c -a 198.18.0.5", clash);

    let line = format!("ibv_rc_pingpong -e -p {port}");
    let _server = pair.server.serve(&line, Listener::Tcp(port));
    let client = pair.client.with_options("--explain");
    fails(&client, &format!("{line} 198.18.0.5"), "the two LIDs clash");

    let listed = pair.client.with_options("--lid 198.18.0.5=5");
    fails(&listed, "ibv_devices", "it clashes with the LID of 198.19.0.5");
    rping(&pair.with_options("--lid 198.18.0.5=1,198.19.0.5=2"), pair.server.address, 3);

    pair.client.host.run("ip address add 198.18.0.5/32 dev eth0");
    let two_ports = pair.client.with_options("--port 198.19.0.5,198.18.0.5");
    assert_mentions(&two_ports.start("ibv_devices").succeeds(), &[clash]);
}

fn devices_on_one_address_reach_each_other(pair: &Pair) {
    let config = Saved::new("[[device]]\n[[device]]");
    let (pair, port) = (pair.with_options(&config.option()), free_port());
    for program in ["ibv_rc_pingpong", "ibv_ud_pingpong"] {
        let line = format!("{program} -e -n 10 -p {port}");
        let server = pair.server.serve(&format!("{line} -d sv1"), Listener::Tcp(port));
        let client = pair.client.start(&format!("{line} -d sv0 {}", pair.server.address));
        let [output, _] = all_succeed([server, client]);
        let lids: Vec<_> = output.split("LID ").skip(1).map(|rest| &rest[..6]).collect();
        assert!(lids[0] != lids[1] && output.contains("10 iters in"), "{output}");
    }
}

pub fn add_tests(plan: &mut Plan) {
    let needs = [Need::Root, Need::Program("ibv_rc_pingpong"), Need::Program("rping")];
    let (tshark, rdma) = ([Need::Program("tshark")], [Need::Program("rdma")]);
    for link in [Link::IbShm, Link::IbVeth] {
        link.add(plan, "subnet::wireshark_shows_the_lrh", move |it| {
            wireshark_shows_the_lrh(link, it)
        })
        .needs(&needs)
        .needs(&tshark);
        link.add(plan, "subnet::failures_are_explained", move |it| {
            failures_are_explained(link, it)
        })
        .needs(&[Need::Compiler]);
        link.add(plan, "subnet::devices_on_one_address", devices_on_one_address_reach_each_other)
            .needs(&needs);
    }
    Link::IbShm
        .add(plan, "subnet::a_capture_may_hold_roce_too", a_capture_may_hold_roce_too)
        .needs(&needs)
        .needs(&tshark);
    Link::IbVeth
        .add(plan, "subnet::sysfs_and_netlink", sysfs_and_netlink_show_the_port)
        .needs(&rdma);
    Link::IbVeth
        .add(plan, "subnet::two_ip_subnets", hosts_in_two_ip_subnets_are_listed)
        .needs(&needs);
    Link::IbVeth.add(plan, "subnet::a_clash_is_reported", a_clash_is_reported).needs(&needs);
}
