//! `import-devinfo`. `adapters.txt` is made up and abridged, in the shapes that drivers print.

use super::{Saved, complaint, reported};
use crate::clients::assert_mentions;
use crate::link::{Link, Pair, lone_site};
use crate::plan::{Need, Plan};
use crate::site::Site;

const ADAPTERS: &str = include_str!("../../programs/adapters.txt");

fn import(site: &Site, saved: impl AsRef<[u8]>, options: &str) -> String {
    let saved = Saved::new(saved);
    site.host.run(&format!("softverbs import-devinfo {options} < {}", saved.path))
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
    let saved: [Vec<u8>; 6] = [
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.into(),
        format!("me@node:~$ {}", &ADAPTERS[ADAPTERS.find("hca_id").unwrap()..]).into(),
        format!("me@node:~$ ibv_devinfo -v\n{}me@node:~$ ", ADAPTERS.replace('\t', "    ")).into(),
        format!("```\n{}```", ADAPTERS.replace('\t', "\u{a0}\u{a0}")).into(),
        ADAPTERS.lines().flat_map(|line| ["> ", line, "\n"]).collect::<String>().into(),
    ];
    let expected = import(&site, ADAPTERS, "");
    saved.iter().for_each(|bytes| assert_eq!(import(&site, bytes, ""), expected));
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
    let config = import(&site, &real, "");
    let file = Saved::new(&config);
    let again = site.with_options(&file.option()).start("ibv_devinfo -v").succeeds();
    let again = import(&site, again, "");
    // softverbs has less of some things, and the rest is the same.
    for line in
        config.lines().filter(|line| !line.starts_with("gids") && !line.starts_with("max_a"))
    {
        assert_mentions(&again, &[line.split(" #").next().unwrap()]);
    }
}

pub fn add_tests(plan: &mut Plan) {
    let needs = [Need::Root, Need::Program("ibv_devinfo")];
    plan.add("shm::config::each_adapter_is_imitated", each_adapter_is_imitated).needs(&needs);
    plan.add("shm::config::import_reads_what_people_save", it_reads_what_people_save);
    plan.add(
        "shm::config::import_reports_a_mistake_with_its_line",
        a_mistake_is_reported_with_its_line,
    );
    for link in [Link::Veth, Link::ToRxe, Link::ToSiw] {
        link.add(plan, "config::a_real_device_is_imitated", a_real_device_is_imitated)
            .needs(&needs);
    }
}
