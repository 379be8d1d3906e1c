//! The conformance cases that begin as root, and what others see of a daemon that has dropped it.

use crate::clients::{assert_mentions, rping};
use crate::conformance::{cases_to_plan, program, start_case};
use crate::counters::Counters;
use crate::link::{Link, Pair};
use crate::plan::{Need, Plan};
use crate::process::{all_succeed, wait_until};
use crate::site::Site;
use crate::stage;

/// The user that the cases become.
const DAEMON: u32 = 4321;

fn as_user(pair: &Pair, user: u32) -> Pair {
    let site = |site: &Site| Site { user, ..site.clone() };
    Pair { server: site(&pair.server), client: site(&pair.client) }
}

#[track_caller]
fn run_as_root(link: Link, pair: &Pair, more: &[&str], case: &str) -> [String; 2] {
    let features = [&link.features()[..], &["root"], more].concat();
    all_succeed(start_case(&features, &as_user(pair, 0), program(), case))
}

fn trust_ends(pair: &Pair, case: &str) {
    let counters = Counters::new();
    run_as_root(Link::Shm, &pair.with_options(&counters.option()), &["allocated"], case);
    assert!((1..100_000).contains(&counters.sum(&["direct"], "bytes_sent")));
}

/// Each has an empty root when it opens the device for the last time.
fn files_that_are_out_of_reach_stop_nothing(pair: &Pair) {
    let folder = stage::scratch();
    let (config, capture) = (folder.path().join("job.toml"), folder.path().join("job.pcapng"));
    std::fs::write(&config, "limits.max_qp = 9").unwrap();
    let options = format!("--config {} --capture {}", config.display(), capture.display());
    let case = "privileges::both_change_user_and_root";
    for output in run_as_root(Link::Shm, &pair.with_options(&options), &[], case) {
        assert_mentions(&output, &["the capture ends here", "passed"]);
    }
}

/// A uid is all that tells such processes apart.
fn across_pid_namespaces(pair: &Pair) {
    let site = |site: &Site| Site { wrapper: "unshare --pid --fork --kill-child", ..site.clone() };
    let pair = Pair { server: site(&pair.server), client: site(&pair.client) };
    for case in
        ["a_listener_changes_user", "a_resolved_client_changes_user", "the_server_changes_user"]
    {
        run_as_root(Link::Shm, &pair, &[], &format!("privileges::{case}"));
    }
}

fn a_daemon_belongs_to_its_new_user(pair: &Pair) {
    let (root, daemon) = (as_user(pair, 0), as_user(pair, DAEMON));
    let case = "privileges::a_daemon_listens_for_ever";
    let mut sides = start_case(&["root", "prompted"], &root, program(), case);
    sides.iter_mut().for_each(|side| side.prints("listening"));
    let seen_by = |pair: &Pair| {
        let mut status = pair.server.start("softverbs status --json");
        status.ends();
        status.output().matches(program()).count()
    };
    wait_until("commands of the new user to arrive", || seen_by(&daemon) == 2);
    assert_eq!(seen_by(&root), 0);
    // Root's keeper has the port.
    rping(&daemon, daemon.server.address, 3);
    rping(&root, root.server.address, 3);
}

pub fn add_tests(plan: &mut Plan) {
    let needs = [Need::Root, Need::Compiler];
    let list = cases_to_plan(plan, "privileges");
    for line in list.lines() {
        if let Some(case) = line.strip_suffix(" allocated root").map(String::from) {
            Link::Shm.add(plan, &case.clone(), move |pair| trust_ends(pair, &case)).needs(&needs);
        }
        let Some(case) = line.strip_suffix(" root").filter(|it| !it.contains(' ')) else {
            continue;
        };
        for link in [Link::Shm, Link::NoShm, Link::Veth, Link::Iwarp] {
            let name = case.to_owned();
            let body =
                move |pair: &Pair| assert_eq!(run_as_root(link, pair, &[], &name), ["passed\n"; 2]);
            link.add(plan, case, body).needs(&needs);
        }
    }
    let mut add = |link: Link, name: &str, body: fn(&Pair)| {
        link.add(plan, &format!("privileges::{name}"), body)
            .needs(&needs)
            .needs(&[Need::Program("rping")]);
    };
    add(
        Link::Shm,
        "files_that_are_out_of_reach_stop_nothing",
        files_that_are_out_of_reach_stop_nothing,
    );
    add(Link::Shm, "across_pid_namespaces", across_pid_namespaces);
    add(Link::NoShm, "a_daemon_belongs_to_its_new_user", a_daemon_belongs_to_its_new_user);
}
