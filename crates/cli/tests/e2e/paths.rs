//! The device's files under /sys and /dev, as ordinary programs see them.

use crate::link::{Link, Pair, lone_site};
use crate::plan::Plan;
use crate::site::Site;

const DEVICE: &str = "/sys/class/infiniband/sv0";

fn output(site: &Site, line: &str) -> String {
    site.start(line).succeeds()
}

fn the_device_is_described() {
    let site = lone_site();
    assert_eq!(output(&site, "ls /sys/class/infiniband"), "sv0\n");
    assert_eq!(output(&site, "stat -L -c %F /dev/infiniband/uverbs0"), "character special file\n");
    output(&site, "test -w /dev/infiniband/uverbs0");
    let files = ["state", "gids/0", "gid_attrs/types/0", "gid_attrs/ndevs/0"];
    let files = files.map(|file| format!("{DEVICE}/ports/1/{file}")).join(" ");
    assert_eq!(
        output(&site, &format!("cat {files}")),
        "4: ACTIVE\n0000:0000:0000:0000:0000:ffff:7f00:0001\nRoCE v2\nlo\n"
    );
    assert!(output(&site, &format!("readlink {DEVICE}/device/driver")).ends_with("/softverbs\n"));
    assert!(output(&site, &format!("find {DEVICE}/ -name pkeys")).ends_with("/ports/1/pkeys\n"));
    assert!(!site.start("ls /sys/class/infiniband/sv1").ends().success());
}

fn the_files_follow_the_ports(pair: &Pair) {
    let interfaces = format!("ls {DEVICE}/device/net/");
    assert_eq!(output(&pair.server, &interfaces), "eth0\n");
    assert_eq!(
        output(&pair.server.with_options("--port lo --port eth0"), &interfaces),
        "eth0\nlo\n"
    );
    for site in [&pair.server, &pair.client] {
        assert!(output(site, "cat /dev/infiniband/dat.conf").contains(site.address));
    }
}

/// A shell would go on to use the descriptors' numbers for its own ends.
fn looking_leaves_no_descriptor_open() {
    let descriptors = |folder| {
        output(&lone_site(), &format!("find {folder} /proc/self/fd/ -maxdepth 1 -path /proc/*"))
    };
    assert_eq!(descriptors("/dev/infiniband"), descriptors("/dev/null"));
}

pub fn add_tests(plan: &mut Plan) {
    plan.add("shm::paths::the_device_is_described", the_device_is_described);
    plan.add("shm::paths::looking_leaves_no_descriptor_open", looking_leaves_no_descriptor_open);
    Link::Veth.add(plan, "paths::the_files_follow_the_ports", the_files_follow_the_ports);
}
