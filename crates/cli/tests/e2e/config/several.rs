//! Several devices in one process.

use serde_json::{Value, json};

use super::Saved;
use crate::clients::{assert_mentions, converse};
use crate::link::{Link, Pair, free_port, lone_site};
use crate::plan::{Need, Plan};
use crate::site::Listener;
use crate::stage;

const FOUR: &str = "
[[device]]\nname = 'mlx5_0'\nport = '127.0.0.1'\ngids = ['link-local', 'none', 'ipv4', 'ipv4']
[[device]]\nname = 'siw0'\nport = '127.0.0.2'\ntransport = 'iwarp'
[[device]]\nname = 'mlx5_1'\nport = ['127.0.0.3', '127.0.0.4']
[[device]]\nport = '127.0.0.5'\ntransport = 'iwarp'";

fn every_view_shows_them() {
    let file = Saved::new(FOUR);
    let site = lone_site().with_options(&file.option());
    let output = |line: &str| site.start(line).succeeds();
    let listed = site.host.run(&format!("softverbs devices --json {}", file.option()));
    let listed: Vec<Value> = serde_json::from_str(&listed).unwrap();
    let all = |key: &str| Value::from_iter(listed.iter().map(|device| device[key].clone()));
    assert_eq!(all("name"), json!(["mlx5_0", "siw0", "mlx5_1", "sv3"]));
    assert_eq!(all("transport"), json!(["roce", "iwarp", "roce", "iwarp"]));
    assert_eq!(listed[0]["ports"][0]["gids"], json!(["127.0.0.1", null, "127.0.0.1", "127.0.0.1"]));

    assert_mentions(&output("ibv_devinfo -d siw0"), &["iWARP"]);
    assert_mentions(&output("ibv_devinfo -v -d mlx5_1 -i 2"), &["::ffff:127.0.0.4"]);
    assert_eq!(output("ls /sys/class/infiniband"), "mlx5_0\nmlx5_1\nsiw0\nsv3\n");
    assert_eq!(output("cat /sys/class/infiniband_verbs/uverbs2/ibdev"), "mlx5_1\n");
    let empty = output("cat /sys/class/infiniband/mlx5_0/ports/1/gids/1");
    assert_eq!(empty, "0000:0000:0000:0000:0000:0000:0000:0000\n");
    output("test -c /dev/infiniband/uverbs3");
    let registry = output("cat /dev/infiniband/dat.conf");
    let names: Vec<_> = registry.lines().filter_map(|line| line.split(' ').next()).collect();
    assert_eq!(names, ["mlx5_0", "siw0", "mlx5_1", "mlx5_1-2", "sv3"]);
}

fn rdma_cm_chooses_by_address(pair: &Pair) {
    let file = Saved::new(FOUR);
    let program = stage::compile("devices", "programs/devices.c", "-libverbs -lrdmacm");
    let line = format!("{program} 127.0.0.5 127.0.0.4 127.0.0.2 127.0.0.1");
    let round = "sv3 to sv3\nmlx5_1 to mlx5_1\nsiw0 to siw0\nmlx5_0 to mlx5_0\n";
    assert_eq!(pair.server.with_options(&file.option()).start(&line).succeeds(), round.repeat(2));
}

fn traffic_goes_from_one_device_to_another(pair: &Pair) {
    let file = Saved::new(FOUR);
    let (pair, port) = (pair.with_options(&file.option()), free_port());
    let pingpong = format!("ibv_rc_pingpong -p {port} -c -e -n 20");
    let server = format!("{pingpong} -d mlx5_0 -g 3");
    let client = format!("{pingpong} -d mlx5_1 -i 2 -g 0 127.0.0.1");
    let [_, output] = converse(&pair, Listener::Tcp(port), &server, &client);
    assert_mentions(&output, &["20 iters in", "GID ::ffff:127.0.0.4", "GID ::ffff:127.0.0.1"]);

    for (from, to, listens_at) in [(1, 3, "0.0.0.0"), (4, 1, "127.0.0.1"), (2, 5, "0.0.0.0")] {
        let port = free_port();
        let server = format!("rping -s -V -C 3 -p {port} -a {listens_at}");
        let client = format!("rping -c -V -v -C 3 -p {port} -I 127.0.0.{from} -a 127.0.0.{to}");
        let [_, output] = converse(&pair, Listener::RdmaCm(port), &server, &client);
        assert_mentions(&output, &["rdma-ping-2"]);
    }
}

/// The device that leads to the other host is not the first, and has mlx5's GID order.
fn the_route_chooses_the_device(pair: &Pair) {
    let file = Saved::new(
        "[[device]]\nport = 'lo'\n[[device]]\nname = 'mlx5_0'\nport = 'eth0'\ngids = ['ipv6', 'ipv6', 'ipv4', 'ipv4']",
    );
    let (pair, port, address) =
        (pair.with_options(&file.option()), free_port(), pair.server.address);
    let server = format!("rping -s -V -C 3 -p {port} -a 0.0.0.0");
    let client = format!("rping -c -V -v -C 3 -p {port} -a {address}");
    let [_, output] = converse(&pair, Listener::RdmaCm(port), &server, &client);
    assert_mentions(&output, &["rdma-ping-2"]);
    if !pair.server.options.contains("iwarp") {
        let server = format!("ib_write_bw -d mlx5_0 -x 3 -F -n 20 -p {port}");
        let [_, output] =
            converse(&pair, Listener::Tcp(port), &server, &format!("{server} {address}"));
        assert_mentions(&output, &["GID index       : 3", "255:255:198:51:100:01"]);
    }
}

pub fn add_tests(plan: &mut Plan) {
    let programs = ["rping", "ibv_rc_pingpong", "ib_write_bw"].map(Need::Program);
    plan.add("shm::config::every_view_shows_every_device", every_view_shows_them)
        .needs(&[Need::Root, Need::Program("ibv_devinfo")]);
    for link in [Link::Shm, Link::NoShm] {
        link.add(plan, "config::rdma_cm_chooses_by_address", rdma_cm_chooses_by_address)
            .needs(&[Need::Root, Need::Compiler]);
        link.add(
            plan,
            "config::traffic_goes_from_one_device_to_another",
            traffic_goes_from_one_device_to_another,
        )
        .needs(&[Need::Root])
        .needs(&programs);
    }
    for link in [Link::Veth, Link::Iwarp] {
        link.add(plan, "config::the_route_chooses_the_device", the_route_chooses_the_device)
            .needs(&programs);
    }
}
