//! The programs by which operators look at adapters, and the counters that they show.

use std::collections::BTreeSet;

use crate::clients::assert_mentions;
use crate::config::Saved;
use crate::counters::count;
use crate::link::{Link, Pair, free_port, lone_site};
use crate::plan::{Need, Plan};
use crate::process::wait_until;
use crate::site::{Listener, Site};
use crate::stage;

const PORT: &str = "/sys/class/infiniband/sv0/ports/1";
/// Ten Sends of 4,000 bytes in each direction, each of four packets.
pub const TRANSFER: &str = "ibv_rc_pingpong -g 0 -n 10 -s 4000 -m 1024";

fn output(site: &Site, line: &str) -> String {
    site.start(line).succeeds()
}

fn ibstat_and_ibstatus_show_the_port() {
    let site = lone_site().with_options("--speed 25Gbit");
    assert_mentions(&output(&site, "ibstat"), &["CA 'sv0'", "State: Active", "Rate: 25"]);
    assert_mentions(&output(&site, "ibstatus"), &["4: ACTIVE", "25 Gb/sec (1X EDR)"]);
}

fn the_counters_match_a_transfer(link: Link, pair: &Pair) {
    count(pair, TRANSFER);
    // On one host, the port has carried the messages of both programs.
    let programs = if link == Link::Shm { 2 } else { 1 };
    let files = ["counters/port_xmit_data", "counters/port_rcv_data", "hw_counters/rdma_sends"];
    let counts = files.map(|file| output(&pair.server, &format!("cat {PORT}/{file}")));
    assert_eq!(counts, [10_000, 10_000, 10].map(|count| format!("{}\n", count * programs)));
}

fn node_exporter_shows_a_transfer(pair: &Pair) {
    let (site, folder, port) = (&pair.server, stage::scratch(), free_port());
    let root = folder.path().join("root");
    let (state, shown) = (root.join(&PORT[1..]).join("state"), root.display());
    let _writer = site.start(&format!("softverbs sysfs {shown} --interval 0.1"));
    wait_until("the files are written", || state.exists());
    let line = format!(
        "prometheus-node-exporter --path.sysfs {shown}/sys --collector.disable-defaults \
         --collector.infiniband --web.listen-address 127.0.0.1:{port}"
    );
    let _exporter = site.serve(&line, Listener::Tcp(port));
    count(pair, TRANSFER);
    let expected = [
        r#"node_infiniband_state_id{device="sv0",port="1"} 4"#,
        r#"node_infiniband_port_data_transmitted_bytes_total{device="sv0",port="1"} 80000"#,
        r#"node_infiniband_port_packets_received_total{device="sv0",port="1"} 80"#,
    ];
    wait_until("the metrics show the transfer", || {
        let metrics = site.host.run(&format!("curl -s --noproxy '*' 127.0.0.1:{port}/metrics"));
        expected.iter().all(|line| metrics.lines().any(|metric| metric == *line))
    });
}

fn every_call_of_the_c_library_finds_the_files() {
    output(&lone_site(), stage::compile("path_calls", "programs/path_calls.c", ""));
}

/// The kind and the path of everything in the folder of the site's device.
fn tree(site: &Site) -> BTreeSet<String> {
    let folder = format!("/sys/class/infiniband/{}/", site.device());
    let of_kind = |kind| {
        let found = output(site, &format!("find {folder} -type {kind}"));
        Vec::from_iter(found.lines().map(|path| format!("{kind} {}", path.replace(&folder, ""))))
    };
    ["d", "f", "l"].into_iter().flat_map(of_kind).collect()
}

fn the_tree_has_all_that_linux_has(pair: &Pair) {
    let (linux, ours) = (tree(&pair.server), tree(&pair.client));
    assert!(linux.contains("f ports/1/gids/0"));
    // The length of the GID table is the driver's choice.
    let is_beyond_our_table =
        |path: &str| path.rsplit('/').next().unwrap().parse().is_ok_and(|index: u32| index >= 128);
    let missing = linux.difference(&ours).filter(|path| !is_beyond_our_table(path));
    assert_eq!(Vec::from_iter(missing), [""; 0]);
    for file in ["node_type", "ports/1/state", "ports/1/link_layer", "ports/1/lid"] {
        let [linux, ours] = [&pair.server, &pair.client]
            .map(|it| output(it, &format!("cat /sys/class/infiniband/{}/{file}", it.device())));
        assert_eq!(ours, linux, "{file}");
    }
}

fn the_configuration_gives_an_identity() {
    let file = Saved::new(
        "speed = '2X HDR'\nvendor_id = 0x8086\nvendor_part_id = 5522\nfw_ver = '1.74'\n\
         pci_address = 'fb:00.1'\nnuma_node = 1\ngids = ['ipv4 v1', 'ipv4']",
    );
    let site = lone_site().with_options(&file.option());
    let reported = output(&site, "ibv_devinfo -v");
    assert_mentions(&reported, &["0x8086", "5522", "1.74", "2X (16)", "RoCE v1", "RoCE v2"]);
    let parent = "/sys/bus/pci/devices/0000:fb:00.1";
    let found = output(&site, &format!("cat {parent}/vendor {parent}/numa_node"));
    assert_eq!(found, "0x8086\n1\n");
    let path = output(&site, "realpath /sys/class/infiniband/sv0/device");
    assert_eq!(path, "/sys/devices/pci0000:fb/0000:fb:00.1\n");
}

fn the_speed_changes_while_a_program_runs() {
    let site = lone_site();
    let mut watcher = site.start("stdbuf -oL ibv_asyncwatch");
    watcher.prints("async event FD");
    output(&site, "softverbs link up 1 --speed 25Gbit");
    // That is `IBV_EVENT_DEVICE_SPEED_CHANGE`, whose name this program does not know.
    watcher.prints("(20)");
    assert_eq!(output(&site, &format!("cat {PORT}/rate")), "25 Gb/sec (1X EDR)\n");
}

pub fn add_tests(plan: &mut Plan) {
    plan.add("shm::tools::ibstat_and_ibstatus_show_the_port", ibstat_and_ibstatus_show_the_port)
        .needs(&[Need::Program("ibstat")]);
    plan.add(
        "shm::tools::every_call_of_the_c_library_finds_the_files",
        every_call_of_the_c_library_finds_the_files,
    )
    .needs(&[Need::Compiler]);
    plan.add(
        "shm::tools::the_configuration_gives_an_identity",
        the_configuration_gives_an_identity,
    )
    .needs(&[Need::Program("ibv_devinfo")]);
    plan.add("shm::tools::the_speed_changes", the_speed_changes_while_a_program_runs)
        .needs(&[Need::Program("ibv_asyncwatch")]);
    let pingpong = Need::Program("ibv_rc_pingpong");
    for link in [Link::Shm, Link::Veth] {
        let body = move |pair: &Pair| the_counters_match_a_transfer(link, pair);
        link.add(plan, "tools::the_counters_match_a_transfer", body).needs(&[pingpong]);
    }
    Link::Shm
        .add(plan, "tools::node_exporter_shows_a_transfer", node_exporter_shows_a_transfer)
        .needs(&[pingpong, Need::Program("prometheus-node-exporter"), Need::Program("curl")]);
    for link in [Link::ToRxe, Link::ToSiw] {
        link.add(plan, "tools::the_tree_has_all_that_linux_has", the_tree_has_all_that_linux_has);
    }
}
