//! What a device remembers from one opening to the next. The conformance suite's `release` cases
//! show that it holds nothing in between.

use rustix::process::Signal;

use crate::conformance::{program, run_case, start_case};
use crate::counters::Counters;
use crate::link::{Link, Pair};
use crate::plan::{Need, Plan};
use crate::process::Process;
use crate::stage;

/// Has the program open the device once more, and checks its report.
#[track_caller]
fn reopens(program: &mut Process, expected: &str) {
    let round = program.output().lines().count();
    program.signal(Signal::USR1);
    program.prints(&format!("{round}: "));
    assert_eq!(program.output().lines().last(), Some(&*format!("{round}: {expected}")));
}

fn reporters(pair: &Pair) -> [Process; 2] {
    let mut sides = start_case(&["prompted"], pair, program(), "release::a_report_for_each_prompt");
    sides.iter_mut().for_each(|side| side.prints("0: active, PD made"));
    sides
}

fn faults_go_on_counting(pair: &Pair) {
    let [mut program, _] = reporters(&pair.with_options("--fault fail=alloc_pd,nth=3"));
    for pd in ["made", "refused", "made"] {
        reopens(&mut program, &format!("active, PD {pd}"));
    }
}

fn commands_reach_a_device_that_was_closed(pair: &Pair) {
    let site = &pair.server;
    let command = |words: &str| site.start(&format!("softverbs {words}")).succeeds();
    let [mut program, _] = reporters(pair);
    let mut bystander = site.start("stdbuf -oL ibv_asyncwatch");
    bystander.prints("async event FD");
    command("fault add fail=alloc_pd");
    reopens(&mut program, "active, PD refused");
    command("fault clear");
    command("link down 1");
    reopens(&mut program, "down, PD made");

    drop(bystander);
    crate::process::wait_until("the ledger to end", || {
        site.host.unix_listeners().iter().all(|name| !name.contains("/ledger/"))
    });
    reopens(&mut program, "down, PD made");
}

fn counters_and_captures_cover_every_opening(pair: &Pair) {
    let (counters, folder) = (Counters::new(), stage::scratch());
    let file = folder.path().join("all.pcapng");
    let client =
        pair.client.with_options(&format!("{} --capture {}", counters.option(), file.display()));
    let case = "release::a_side_that_stays_open_meets_one_that_reopens";
    run_case(Link::Shm, &Pair { server: pair.server.clone(), client }, program(), case);
    assert_eq!(counters.sum(&["ring"], "messages_sent"), 20);
    let packets = pair.client.host.run(&format!("tshark -r {} 2>/dev/null", file.display()));
    assert_eq!(packets.matches("ConnectRequest").count(), 20);
}

/// The dynamic loader's lock is held meanwhile.
fn a_constructor_leaves_no_thread(pair: &Pair) {
    let source = "programs/constructor.c";
    let library = stage::compile("constructor.so", source, "-shared -fPIC -libverbs");
    let loader = stage::compile("constructor", source, "-DLOADER -ldl");
    let line = format!("{loader} {}", stage::folder().join(library).display());
    assert_eq!(pair.server.start(&line).succeeds(), "threads: 1\n");
}

pub fn add_tests(plan: &mut Plan) {
    let mut add = |name: &str, body: fn(&Pair), needs: &[Need]| {
        Link::Shm
            .add(plan, &format!("release::{name}"), body)
            .needs(&[Need::Compiler])
            .needs(needs);
    };
    add("a_constructor_leaves_no_thread", a_constructor_leaves_no_thread, &[]);
    add("faults_go_on_counting", faults_go_on_counting, &[]);
    add(
        "commands_reach_a_device_that_was_closed",
        commands_reach_a_device_that_was_closed,
        &[Need::Root, Need::Program("ibv_asyncwatch")],
    );
    add(
        "counters_and_captures_cover_every_opening",
        counters_and_captures_cover_every_opening,
        &[Need::Program("tshark")],
    );
}
