//! The vendor-neutral part of rdma-core's own test suite, unmodified.

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use crate::counters::Counters;
use crate::host::Host;
use crate::link::Link;
use crate::plan::{Need, Plan};
use crate::site::Site;
use crate::{stage, summary};

const SUITE: &str = "/usr/share/doc/rdma-core/tests";
const VENDORS: [&str; 3] = ["mlx5", "efa", "cuda"];
const LEAST_PASSES: usize = 130;

/// Every reason for which a test may be skipped.
const EXCUSES: &[&str] = &[
    // The device reports these as unsupported.
    "RAW QP",
    "Must be run by root on Ethernet link layer",
    "Importing a device is not supported",
    "Some object imports are not supported",
    // The machine may lack these.
    "/dev/dri/render",
    "huge pages",
];

fn run_suite(link: Link) {
    let site = Site::new(Host::new(), "198.51.100.1", "");
    site.host.run(
        "ip link add eth0 type veth peer name eth1; ip address add 198.51.100.1/24 dev eth0
         ip link set eth1 addrgenmode none up; ip link set eth0 addrgenmode none up
         until ip link show eth0 | grep -q 'state UP'; do sleep 0.01; done",
    );
    // Debian compresses the longer files.
    let scratch = stage::scratch();
    let folder = scratch.path().join("tests").display().to_string();
    site.host.run(&format!("cp -r {SUITE} {folder}; gunzip -r {folder}; chmod -R a+rX {folder}"));
    let module = |name: String| Some(name.strip_suffix(".py")?.to_owned());
    let mut modules: Vec<_> = fs::read_dir(&folder)
        .unwrap()
        .filter_map(|entry| module(entry.unwrap().file_name().into_string().unwrap()))
        .filter(|name| name.starts_with("test_") && !VENDORS.iter().any(|v| name.contains(v)))
        .collect();
    modules.sort();

    let counters = Counters::new();
    let route = if link == Link::NoShm { "--no-shm" } else { "" };
    let mut suite = site
        .with_options(&format!("{route} {}", counters.option()))
        .start(&format!("/usr/bin/python3 {folder}/run_tests.py -v {}", modules.join(" ")));
    assert!(suite.ends_within(Duration::from_secs(300)).success(), "some tests failed");

    let output = suite.output();
    let skips: Vec<_> = output.lines().filter_map(|line| line.split_once("... skipped ")).collect();
    for (test, reason) in &skips {
        // These are refused a CQ with tag matching's fields, and blame the CQ.
        let is_excused =
            test.contains("Tag Matching") || EXCUSES.iter().any(|excuse| reason.contains(excuse));
        assert!(is_excused, "{test} skips: {reason}");
    }
    let reasons = BTreeSet::from_iter(skips.iter().map(|&(_, reason)| reason));
    for reason in reasons {
        let count = skips.iter().filter(|skip| skip.1 == reason).count();
        summary::excuse(format!("pyverbs skips {count} of its tests: {reason}"));
    }
    let ran = output.lines().find_map(|line| line.strip_prefix("Ran ")?.split(' ').next());
    let ran: usize = ran.expect("no summary").parse().unwrap();
    assert!(output.contains(&format!("OK (skipped={})", skips.len())), "a skip went unseen");
    assert!(ran - skips.len() >= LEAST_PASSES, "{ran} ran, and {} were skipped", skips.len());
    counters.assert_crossed(link, 10_000, 10_000_000);
}

pub fn add_tests(plan: &mut Plan) {
    for link in [Link::Shm, Link::NoShm] {
        plan.add(format!("{}::pyverbs", link.name()), move || run_suite(link))
            .needs(&[Need::Root, Need::Program("/usr/share/doc/rdma-core/tests/run_tests.py")])
            .alone();
    }
}
