//! `import-devinfo`. `adapters.txt` is made up and abridged, in the shapes that drivers print.

use super::{Saved, complaint, reported};
use crate::clients::assert_mentions;
use crate::link::{Link, Pair, lone_site};
use crate::plan::{Need, Plan};
use crate::site::Site;

const ADAPTERS: &str = include_str!("../../programs/adapters.txt");

fn import(site: &Site, saved: impl AsRef<[u8]>, options: &str) -> String {
    let saved = Saved::new(saved);
    site.host.run(&format!("softverbs import-devinfo {options} < {} 2>/dev/null", saved.path))
}

fn warnings(site: &Site, saved: &str) -> String {
    let saved = Saved::new(saved);
    site.host.run(&format!("softverbs import-devinfo < {} >/dev/null", saved.path))
}

fn each_adapter_is_imitated() {
    let site = lone_site();
    let imitation = |name: &str| {
        let file = Saved::new(import(&site, ADAPTERS, &format!("--device {name}")));
        let reported = reported(&site.with_options(&file.option()));
        move |keys: &str| keys.split(',').map(|key| &*reported[key]).collect::<Vec<_>>().join(", ")
    };
    assert_eq!(
        imitation("mlx5_0")("hca_id,max_qp,max_sge,max_qp_rd_atom,active_mtu,max_msg_sz,GID[  3]"),
        "mlx5_0, 60000, 30, 16, 1024 (3), 0x40000000, ::ffff:127.0.0.1, RoCE v2"
    );
    assert_eq!(
        imitation("cxgb4_0")(
            "transport,phys_port_cnt,max_qp_wr,max_sge_rd,max_srq,atomic_cap,active_mtu"
        ),
        "iWARP (1), 2, 8191, 1, 0, ATOMIC_NONE (0), 2048 (4)"
    );
    assert_eq!(
        imitation("rocep1s0f0")("max_sge_rd,max_qp_init_rd_atom,max_mr_size,GID[  2]"),
        "13, 128, 0x200000000000, ::ffff:127.0.0.1, RoCE v2"
    );
    let all = Saved::new(import(&site, ADAPTERS, ""));
    let names = site.with_options(&all.option()).start("ibv_devices").succeeds();
    assert_mentions(&names, &["mlx5_0", "cxgb4_0", "rocep1s0f0"]);
}

fn it_reads_what_people_save() {
    let site = lone_site();
    let windows =
        format!("\u{feff}PS C:\\> ssh node ibv_devinfo -v\n{ADAPTERS}").replace('\n', "\r\n");
    let prefixed =
        |start| ADAPTERS.lines().flat_map(|line| [start, line, "\n"]).collect::<String>();
    let whole = ADAPTERS.lines().filter(|line| !line.starts_with("libibverbs"));
    let saved: [Vec<u8>; 13] = [
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.into(),
        format!("me@node:~$ {}", &ADAPTERS[ADAPTERS.find("hca_id").unwrap()..]).into(),
        format!("me@node:~$ ibv_devinfo -v\n{}me@node:~$ ", ADAPTERS.replace('\t', "    ")).into(),
        format!("```\n{}```", ADAPTERS.replace('\t', "\u{a0}\u{a0}")).into(),
        prefixed("> ").into(),
        prefixed("node1: ").into(),
        prefixed("2026-03-01T10:00:00.1Z \x1b[32m").into(),
        whole.collect::<Vec<_>>().join(" ").into(),
        ADAPTERS.replace('_', "\\_").into(),
        ADAPTERS.replace('\n', "\\n").replace('\t', "\\t").into(),
        ADAPTERS.replace('\n', "<br>").replace('\t', "&nbsp;").into(),
        ADAPTERS.replace("max_qp_wr:", "max_qp_wr:\n").into(),
    ];
    let expected = import(&site, ADAPTERS, "");
    saved.iter().for_each(|bytes| assert_eq!(import(&site, bytes, ""), expected));
}

fn identity_and_port_state_are_carried_over() {
    let site = lone_site();
    let imitation = |saved: &str, name: &str| {
        let file = Saved::new(import(&site, saved, &format!("--device {name}")));
        site.with_options(&file.option()).start("ibv_devinfo -v").succeeds()
    };
    let identified = |vendor: &str| {
        let rate = "link_layer: Ethernet\nactive_width: 2X (16)\nactive_speed: 50.0 Gbps (64)";
        let ids = format!("vendor_id: {vendor}\nvendor_part_id: 4125\nfw_ver:");
        ADAPTERS.replacen("fw_ver:", &ids, 1).replacen("link_layer:\t\tEthernet", rate, 1)
    };
    let plain = imitation(&identified("0x8086"), "mlx5_0");
    assert_mentions(&plain, &["0x8086", "4125", "22.36.1010", "2X (16)", "50.0 Gbps", "RoCE v1"]);
    let with_own_library = imitation(&identified("0x02c9"), "mlx5_0");
    assert!(!with_own_library.contains("0x02c9") && !with_own_library.contains("\t4125\n"));
    let states = imitation(ADAPTERS, "cxgb4_0");
    assert!(states.find("PORT_ACTIVE (4)").unwrap() < states.find("PORT_DOWN").unwrap());
    // These lines are printed only for a device that has SRQs.
    let no_srq: Vec<_> = ADAPTERS.lines().filter(|line| !line.contains("max_srq_")).collect();
    assert_mentions(&imitation(&no_srq.join("\n"), "rocep1s0f0"), &["rocep1s0f0"]);
}

fn an_infiniband_port_stays_one() {
    let site = lone_site();
    let port = "link_layer: InfiniBand\nport_lid: 12\nport_lmc: 0x02";
    let saved = ADAPTERS.replacen("link_layer:\t\tEthernet", port, 1);
    let file = Saved::new(import(&site, saved, "--device mlx5_0"));
    let reported = reported(&site.with_options(&file.option()));
    let values = ["link_layer", "port_lmc", "max_sge"].map(|key| &*reported[key]);
    assert_eq!(values, ["InfiniBand", "0x02", "30"]);
}

fn no_line_is_dropped_in_silence() {
    let site = lone_site();
    let damaged =
        ADAPTERS.replacen("max_cqe:", "max_cqe", 1).replacen("::ffff:192.0.2.1", "secret", 1);
    assert_mentions(
        &warnings(&site, &damaged),
        &[
            ":13: skipped \"max_cqe 4194303\"",
            ":37: skipped GID 3",
            "libibverbs: Warning",
            "invalid MTU",
        ],
    );
    assert_mentions(
        &import(&site, ADAPTERS, ""),
        &["max_tso", "max_sge_rd of 0", "does not give max_cq,"],
    );
}

fn a_mistake_is_reported_with_its_line() {
    let site = lone_site();
    let cases = [
        (ADAPTERS.replace("32768", "lots"), "", "saved:7: bad value for `max_qp_wr`"),
        (ADAPTERS[..300].into(), "", "saved:1: the output for mlx5_0 is cut short"),
        (ADAPTERS.replace("hca_id:\tcxgb4_0", ""), "", "is a line with `hca_id:` missing?"),
        (ADAPTERS.replace("mlx5_0", "a\"\x1b"), "", "saved:1: bad value for `hca_id`"),
        (ADAPTERS.repeat(2), "", "mlx5_0 is on line 1 too"),
        (ADAPTERS.into(), "--device mlx5", "no device `mlx5`; the nearest is `mlx5_0`"),
        ("hca_id: a\n".into(), "", "save the output of `ibv_devinfo -v`"),
        ("No IB devices found\n".into(), "", "no line has `hca_id:`"),
    ];
    for (text, options, expected) in cases {
        let saved = Saved::new(text);
        let line = format!("softverbs import-devinfo {options} {}", saved.path);
        assert_mentions(&complaint(&site, &line), &[expected]);
    }
    let endless = complaint(&site, "softverbs import-devinfo /dev/zero");
    assert_mentions(&endless, &["larger than the limit of 4 MiB"]);
}

/// The whole output of a real `ibv_devinfo`, for whichever device the server has.
fn a_real_device_is_imitated(pair: &Pair) {
    let (site, device) = (lone_site(), pair.server.device());
    let real = pair.server.start(&format!("ibv_devinfo -v -d {device}")).succeeds();
    assert!(!warnings(&site, &real).contains("skipped"));
    let config = import(&site, &real, "");
    let file = Saved::new(&config);
    let again = site.with_options(&file.option()).start("ibv_devinfo -v").succeeds();
    let again = import(&site, again, "");
    // softverbs has less of some things, and the rest is the same.
    for line in config
        .lines()
        .filter(|it| !["gids", "max_a", "#"].iter().any(|start| it.starts_with(start)))
    {
        assert_mentions(&again, &[line.split(" #").next().unwrap()]);
    }
}

pub fn add_tests(plan: &mut Plan) {
    let needs = [Need::Root, Need::Program("ibv_devinfo")];
    plan.add("shm::config::each_adapter_is_imitated", each_adapter_is_imitated).needs(&needs);
    plan.add(
        "shm::config::import_carries_over_identity_and_port_state",
        identity_and_port_state_are_carried_over,
    )
    .needs(&needs);
    plan.add("ib_shm::config::an_imported_port_stays_one", an_infiniband_port_stays_one)
        .needs(&needs);
    plan.add("shm::config::import_drops_no_line_in_silence", no_line_is_dropped_in_silence);
    plan.add("shm::config::import_reads_what_people_save", it_reads_what_people_save);
    plan.add(
        "shm::config::import_reports_a_mistake_with_its_line",
        a_mistake_is_reported_with_its_line,
    );
    for link in [Link::Veth, Link::ToRxe, Link::ToSiw, Link::IbVeth] {
        link.add(plan, "config::a_real_device_is_imitated", a_real_device_is_imitated)
            .needs(&needs);
    }
}
