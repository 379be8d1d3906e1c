//! The safe API's system back end: on our own drop-in libraries, and on the kernel's rxe and siw.

#[path = "../../../softverbs/tests/conformance/suite/mod.rs"]
mod suite;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::panic::{self, AssertUnwindSafe};
use std::process::ExitCode;
use std::sync::Once;

use softverbs::Backend;

use crate::link::{Link, free_port, lone_site};
use crate::plan::Plan;
use crate::process::all_succeed;
use crate::site::{Listener, Site};
use crate::stage;

/// The name under which this program runs the suite in place of the tests.
const PROGRAM: &str = "api-conformance";

/// Where Linux 6.1 departs from the specification. docs/rust.md says how.
const RXE_FAILS: &[&str] = &[
    "a_message_longer_than_its_receive_fails_at_both_ends",
    "a_window_is_open_until_the_peer_invalidates_it",
    "a_group_reaches_its_members",
];
const SIW_FAILS: &[&str] = &[
    "read_depths_are_named_by_direction",
    "a_completion_queue_grows_with_its_queue_pairs",
    "a_region_has_the_address_that_it_is_given",
];

/// These address datagrams by IP, and an InfiniBand adapter's GIDs hold no such address.
const NEED_IP_GIDS: &[&str] = &[
    "a_datagram_names_its_sender_and_can_be_answered",
    "only_a_datagram_has_a_destination_and_each_needs_one",
    "a_group_reaches_its_members",
    "a_member_leaves_once_and_can_be_dropped_without",
];

/// `api-conformance ADDRESS [-CASE | CASE]...` leaves out the first kind and runs only the second.
pub fn run_if_asked() -> Option<ExitCode> {
    let mut arguments = std::env::args();
    arguments.next().filter(|name| name.ends_with(PROGRAM))?;
    let address = arguments.next().unwrap().parse().unwrap();
    let (left_out, only): (Vec<_>, Vec<_>) = arguments.partition(|name| name.starts_with('-'));
    let mut status = ExitCode::SUCCESS;
    for case in suite::cases() {
        let is_wanted = left_out.iter().all(|name| name[1..] != *case.name)
            && (only.is_empty() || only.iter().any(|name| name == case.name));
        let rig =
            suite::Rig::new([(); 2].map(|()| Backend::System.open_for(address).unwrap()), address);
        if is_wanted && rig.has(case.needs) {
            let passed = panic::catch_unwind(AssertUnwindSafe(|| (case.run)(&rig))).is_ok();
            println!("{}: {}", case.name, if passed { "passed" } else { "FAILED" });
            status = if passed { status } else { ExitCode::FAILURE };
        }
    }
    Some(status)
}

fn run_suite(site: &Site, left_out: &[&str]) {
    static COPIED: Once = Once::new();
    COPIED.call_once(|| {
        let copy = stage::folder().join(PROGRAM);
        fs::copy(std::env::current_exe().unwrap(), &copy).unwrap();
        fs::set_permissions(copy, Permissions::from_mode(0o755)).unwrap();
    });
    let left_out: String = left_out.iter().map(|name| format!(" -{name}")).collect();
    let mut suite = site.start(&format!("{PROGRAM} {}{left_out}", site.address));
    let (status, output) = (suite.ends(), suite.output());
    assert!(status.success(), "{output}");
    assert!(output.matches(": passed").count() > suite::cases().count() / 2, "{output}");
}

pub fn add_tests(plan: &mut Plan) {
    plan.add("shm::safe_api::system_back_end", || run_suite(&lone_site(), &[]));
    plan.add("iwarp::safe_api::system_back_end", || {
        run_suite(&lone_site().with_options("--transport iwarp"), &[]);
    });
    plan.add("ib_shm::safe_api::system_back_end", || {
        run_suite(&lone_site().with_options("--transport infiniband"), NEED_IP_GIDS);
    });
    for (link, left_out) in [(Link::ToRxe, RXE_FAILS), (Link::ToSiw, SIW_FAILS)] {
        link.add(plan, "safe_api::system_back_end", move |pair| {
            let (link, cases) = (link.name(), left_out.join(", "));
            crate::summary::excuse(format!("{link} leaves out what the kernel fails: {cases}"));
            run_suite(&pair.server, left_out);
        });
        // The kernel's stack serves through the system back end, and the engine measures.
        link.add(plan, "safe_api::bench", |pair| {
            let port = free_port();
            let address = format!("{}:{port}", pair.server.address);
            let line = format!("softverbs bench --backend system --server {address}");
            let server = pair.server.serve(&line, Listener::RdmaCm(port));
            let client =
                pair.client.start(&format!("softverbs bench --millis 5 --client {address}"));
            assert!(all_succeed([server, client])[1].contains("data verified"));
        });
    }
    plan.add("shm::safe_api::bench_on_the_system_back_end", || {
        let [output] =
            all_succeed([lone_site().start("softverbs bench --backend system --millis 5")]);
        assert!(output.contains("data verified"));
    });
}
