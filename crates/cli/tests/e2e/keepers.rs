//! Keepers in a container, and with many addresses or namespaces.

use rustix::process::{Signal, kill_process};

use crate::clients::{assert_mentions, rping};
use crate::conformance::{program, run_case, start_case};
use crate::link::{Link, Pair, lone_site};
use crate::plan::{Need, Plan};
use crate::process::{Process, all_succeed, wait_until};
use crate::site::Site;
use crate::wire::{all_advance, keeper_of, start_conversation};

/// The kernel counts descriptors in flight for each user, so such a test needs one of its own.
fn limited(site: &Site, user: u32) -> Site {
    Site { user, wrapper: "prlimit --nofile=1024:1024", ..site.clone() }
}

fn alike(site: &Site) -> Pair {
    Pair { server: site.clone(), client: site.clone() }
}

fn two_wildcard_listeners(site: &Site) -> [Process; 2] {
    let case = "keepers::a_wildcard_listens_for_ever";
    let mut sides = start_case(&["prompted"], &alike(site), program(), case);
    sides.iter_mut().for_each(|side| side.prints("listening"));
    sides
}

#[track_caller]
fn assert_few_are_in_flight(site: &Site) {
    let case = "keepers::few_descriptors_are_in_flight";
    all_succeed(start_case(&["prompted"], &alike(site), program(), case));
}

fn replace_keeper(site: &Site) {
    let first = keeper_of(site).expect("no keeper");
    kill_process(first, Signal::KILL).unwrap();
    wait_until("another keeper", || keeper_of(site).is_some_and(|pid| pid != first));
}

fn five_hundred_addresses(pair: &Pair) {
    let pair = Pair { server: limited(&pair.server, 4401), client: limited(&pair.client, 4401) };
    pair.server.host.run(
        "for i in $(seq 0 499); do echo address add 198.18.$((i / 250)).$((i % 250 + 1))/32 dev eth0
         done | ip -batch -",
    );
    pair.client.host.run("ip route add 198.18.0.0/15 dev eth0");
    let _listeners = two_wildcard_listeners(&pair.server);
    let open_ports = || pair.server.host.open_ports("udp").iter().filter(|&&it| it == 4791).count();
    let before = open_ports();
    let mut conversations = [start_conversation(&pair)];
    assert_few_are_in_flight(&pair.server);
    rping(&alike(&pair.server), "127.0.0.1", 3);

    // Some of the groups are parked, and the rest are made anew.
    replace_keeper(&pair.server);
    all_advance(&mut conversations);
    wait_until("every port to be open again", || open_ports() > before);
    for address in ["198.18.0.1", "198.18.0.50", "198.18.0.100"] {
        rping(&pair, address, 3);
    }
    assert_few_are_in_flight(&pair.server);
}

fn namespaces_of_one_user(count: u32) {
    let site = || limited(&lone_site().with_options("--no-shm"), 4500 + count);
    let sites: Vec<_> = (0..count).map(|_| site()).collect();
    let _listeners: Vec<_> = sites.iter().map(two_wildcard_listeners).collect();
    assert_few_are_in_flight(&sites[0]);
    let last = alike(sites.last().unwrap());
    let mut conversations = [start_conversation(&last)];
    replace_keeper(&last.server);
    all_advance(&mut conversations);
    rping(&last, last.server.address, 3);
}

fn as_first_process(pair: &Pair, case: &str) {
    let wrapper = "unshare --user --map-current-user --pid --fork --kill-child --mount-proc";
    let pair =
        Pair { server: Site { wrapper, ..pair.server.clone() }, client: pair.client.clone() };
    run_case(Link::Veth, &pair, program(), case);
}

fn a_host_with_no_keeper_rejects(pair: &Pair) {
    let start = |address| pair.client.start(&format!("rping -c -a {address}"));
    for mut client in [pair.server.address, pair.server.address6].map(start) {
        assert!(!client.ends().success());
        assert_mentions(&client.output(), &["RDMA_CM_EVENT_REJECTED, error 8"]);
    }
}

pub fn add_tests(plan: &mut Plan) {
    let needs = [Need::Root, Need::Compiler, Need::Program("rping")];
    Link::Veth
        .add(plan, "keepers::a_host_with_no_keeper_rejects", a_host_with_no_keeper_rejects)
        .needs(&needs);
    Link::Veth.add(plan, "keepers::five_hundred_addresses", five_hundred_addresses).needs(&needs);
    for count in [30, 100] {
        plan.add(format!("no_shm::keepers::{count}_namespaces"), move || {
            namespaces_of_one_user(count)
        })
        .needs(&needs)
        .long_if(count == 100);
    }
    for case in [
        "keepers::a_reaper_that_starts_the_keeper_has_no_child",
        "keepers::a_keeper_that_a_worker_started_leaves_with_it",
        "ending::the_last_send_of_a_ping_pong_completes",
    ] {
        let name = format!("as_first_process::{case}");
        Link::Veth.add(plan, &name, move |pair| as_first_process(pair, case)).needs(&needs);
    }
}
