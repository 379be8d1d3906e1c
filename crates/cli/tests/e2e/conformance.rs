//! Every case of the C suite in tests/conformance, on every link that has what it needs.

use std::process::Command;

use crate::link::{Link, Pair, free_port};
use crate::plan::{Need, Plan};
use crate::process::{Process, all_succeed};
use crate::site::Site;
use crate::{stage, summary};

/// The cases that the default tier runs against the guest, where each takes about a second.
const AGAINST_THE_KERNEL: [&str; 14] = [
    "transfer::send_sizes",
    "transfer::write_sizes",
    "transfer::read_sizes",
    "transfer::psns_wrap",
    "ordering::streams",
    "ordering::mixed",
    "errors::a_wrong_rkey",
    "errors::a_send_waits",
    "unreliable::ud_delivers_the",
    "cm_connect::asymmetric",
    "cm_connect::rejection",
    "cm_connect::rnr_retry",
    "cm_lifetime::a_killed",
    "cm_lifetime::the_",
];

/// siw departs from the specification so often that only these can be asked of it.
const AGAINST_SIW: [&str; 10] = [
    "transfer::send_sizes",
    "transfer::write_sizes",
    "transfer::read_sizes",
    "transfer::send_gathers",
    "ordering::streams",
    "ordering::a_fence",
    "cm_connect::rejection",
    "cm_connect::a_little_private_data",
    "cm_lifetime::a_killed",
    "cm_lifetime::the_",
];

/// The topics whose cases run again with QPs that get rings of their own from the start.
const PROMOTED: [&str; 18] = [
    "alignment",
    "churn",
    "cm_lifetime",
    "ending",
    "errors",
    "events",
    "migration",
    "missing_pages",
    "ordering",
    "pinning",
    "placement",
    "promotion",
    "queues",
    "srq",
    "states",
    "transfer",
    "unreliable",
    "windows",
];
/// It stops its requester, which could then not send again what a ring has left.
const NEEDS_PACKETS: &str = "ending::acks_that_wait_for_a_stopped_requester_outlive_their_process";

/// With no direct route, the rings carry every request.
const PROMOTIONS: [(&str, &str); 2] =
    [("promoted", "--promote always --direct off"), ("demoted", "--promote random")];

/// Topics and cases that do not run under `--shake`, since they test promises which it withdraws.
const NOT_SHAKEN: [&str; 5] = [
    // The local transport is used.
    "promotion",
    // A request has left when its post returns.
    NEEDS_PACKETS,
    // A flush, and its event, show as soon as the call that causes it returns.
    "events::a_moderated_event_waits_for_its_count_or_its_period",
    "regions::a_completion_has_the_time_of_its_arrival",
    "regions::wall_clock_times_are_steady_and_in_order",
];

const NOT_SHAKEN_ON_IWARP: [&str; 1] = [
    // The events of different ids keep their order.
    "iwarp::events_come_in_the_order_of_their_causes",
];
const SLOW_WHEN_SHAKEN: [&str; 6] = ["churn", "ending", "faults", "load", "process", "release"];

pub fn program() -> &'static str {
    stage::compile("conformance", "conformance", "-libverbs -lrdmacm")
}

/// Starts the server and the client of one case, with `program`, a build of the suite.
pub fn start_case(features: &[&str], pair: &Pair, program: &str, case: &str) -> [Process; 2] {
    let (features, port) = (features.join(","), free_port());
    let start = |role: &str, own: &Site, peer: &Site| -> Process {
        own.start(&format!(
            "{program} --has {features} --device {} --port {port} --local {} --peer {} \
             --local6 {} --peer6 {} {role} {case}",
            own.device(),
            own.address,
            peer.address,
            own.address6,
            peer.address6,
        ))
    };
    [start("server", &pair.server, &pair.client), start("client", &pair.client, &pair.server)]
}

/// Runs one case. Nothing but the verdict may be printed.
#[track_caller]
pub fn run_case(link: Link, pair: &Pair, program: &str, case: &str) {
    assert_eq!(all_succeed(start_case(&link.features(), pair, program, case)), ["passed\n"; 2]);
}

/// The list of cases, for making tests from it. Without a compiler it is empty, and one test called
/// `group` is skipped in their place.
pub fn cases_to_plan(plan: &mut Plan, group: &str) -> String {
    if stage::can_compile() {
        return list_cases();
    }
    plan.add(group, || drop(program().to_owned())).needs(&[Need::Compiler]);
    String::new()
}

/// A line for each case: its name, and the features that it needs.
pub fn list_cases() -> String {
    let list = Command::new(stage::folder().join(program())).arg("--list").output().unwrap();
    let list = String::from_utf8(list.stdout).unwrap();
    assert!(!list.is_empty(), "the conformance suite lists no cases");
    list
}

fn excuse_the_kernel(link: Link) {
    match link {
        Link::ToRxe | Link::FromRxe => {
            summary::excuse("rxe is not given the conformance cases that need `exact`");
        }
        Link::ToSiw | Link::FromSiw => {
            summary::excuse("siw is given only the conformance cases in `AGAINST_SIW`");
        }
        _ => {}
    }
}

/// Topics to which the link layer matters little.
const APART_FROM_ADDRESSES: [&str; 10] = [
    "churn::",
    "ending::",
    "exhaustion::",
    "faults::",
    "keepers::",
    "load::",
    "missing_pages::",
    "pinning",
    "process::",
    "rsocket::",
];

pub fn add_tests(plan: &mut Plan) {
    let list = cases_to_plan(plan, "conformance");
    for link in Link::ALL {
        let features = link.features();
        for line in list.lines() {
            let mut words = line.split(' ');
            let case = words.next().unwrap().to_owned();
            let lacking: Vec<_> = words.filter(|need| !features.contains(need)).collect();
            // Only a namespace gives the port an IPv6 address beside its IPv4 one.
            let needs: &[Need] = match lacking[..] {
                [] => &[],
                ["ipv6"] => &[Need::Root],
                _ => continue,
            };
            let among = |list: &[&str]| list.iter().any(|start| case.starts_with(start));
            if link.has_kernel_peer() && link.is_iwarp() && !among(&AGAINST_SIW) {
                continue;
            }
            let is_variant = matches!(link, Link::Seccomp | Link::TwoUsers | Link::NoShm);
            let long = (link.has_kernel_peer() && !among(&AGAINST_THE_KERNEL))
                || (is_variant && among(&["faults::"]))
                || (link == Link::IbShm && among(&APART_FROM_ADDRESSES))
                // A cluster runs them too, on the same kind of link.
                || (link == Link::IbVeth && !line.contains(" ipv6"));
            let topic = case.split("::").next().unwrap();
            let is_promoted =
                link == Link::Shm && PROMOTED.contains(&topic) && case != NEEDS_PACKETS
                    || link == Link::IbShm && ["infiniband", "unreliable"].contains(&topic);
            for (mode, options) in PROMOTIONS.into_iter().filter(|_| is_promoted) {
                let case = case.clone();
                link.add(plan, &format!("{mode}::{case}"), move |pair| {
                    run_case(link, &pair.with_options(options), program(), &case);
                })
                .needs(needs);
            }
            let is_spared = among(&NOT_SHAKEN) || (link.is_iwarp() && among(&NOT_SHAKEN_ON_IWARP));
            if matches!(link, Link::Shm | Link::Veth | Link::Iwarp) && !is_spared {
                let case = case.clone();
                link.add(plan, &format!("shaken::{case}"), move |pair| {
                    let options = format!(
                        "--shake --seed {}",
                        softverbs_os::stable_hash(case.bytes()) as u32
                    );
                    run_case(link, &pair.with_options(&options), program(), &case);
                })
                .needs(needs)
                .long_if(link != Link::Shm || SLOW_WHEN_SHAKEN.contains(&topic));
            }
            link.add(plan, &case.clone(), move |pair| {
                excuse_the_kernel(link);
                run_case(link, pair, program(), &case);
            })
            .needs(needs)
            .long_if(long);
        }
    }
}
