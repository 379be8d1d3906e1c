//! `softverbs explore`, and the programs of the gallery that only it catches.

use std::fs;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::Value;

use crate::clients::assert_mentions;
use crate::explain::{FINDINGS_STATUS, build, count};
use crate::link::lone_site;
use crate::plan::{Need, Plan};
use crate::process::{Process, wait_until};
use crate::site::Site;
use crate::stage;

/// A wrong program must be caught within this many runs, which are made a few at a time.
const RUNS_TO_CATCH: u32 = 50;
const RUNS_AT_A_TIME: u32 = 2;

/// Starts a shell command line as the site's user, with `$OPTIONS` for those of the site.
fn shell(site: &Site, line: &str) -> Process {
    let mut command = site.host.command(Some(site.user));
    command.env("XDG_CACHE_HOME", stage::folder()).env("OPTIONS", &site.options);
    Process::start(line.into(), command.args(["prlimit", "--core=0", "sh", "-c", line]))
}

fn explore(site: &Site, arguments: &str) -> Process {
    shell(site, &format!("exec softverbs explore $OPTIONS {arguments}"))
}

fn report(site: &Site, arguments: &str) -> Value {
    let mut run = explore(site, &format!("--json {arguments}"));
    let (status, report) =
        (run.ends().code(), serde_json::from_str::<Value>(&run.output()).unwrap());
    assert_eq!(status, Some((report["failed"] != 0).into()));
    report
}

fn is_caught(name: &'static str, pattern: &str) {
    let (site, program) = (lone_site(), build(name));
    // Each of these is a race, which a busy machine can make it lose even by default.
    assert!((0..3).any(|_| site.start(&format!("{program} wrong")).ends().success()));
    let catches = |first| {
        let mut run =
            explore(&site, &format!("--seed {first} --runs {RUNS_AT_A_TIME} -- {program} wrong"));
        !run.ends().success() && count(&run.output(), pattern) > 0
    };
    assert!((0..RUNS_TO_CATCH).step_by(RUNS_AT_A_TIME as usize).any(catches));
}

fn twin_passes(name: &'static str, runs: u32) {
    let site = lone_site();
    let mut run = explore(&site, &format!("--runs {runs} -- {} right", build(name)));
    run.ends_within(Duration::from_secs(600));
    assert_eq!(run.succeeds(), format!("{runs} runs passed\n"));
}

pub fn add_exhibit(plan: &mut Plan, name: &'static str, pattern: String) {
    let needs = &[Need::Compiler];
    plan.add(format!("gallery::{name}::is_caught"), move || is_caught(name, &pattern)).needs(needs);
    for runs in [5, 200] {
        let test = plan
            .add(format!("gallery::{name}::twin_passes_{runs}"), move || twin_passes(name, runs));
        test.needs(needs).long_if(runs > 5);
    }
}

fn failures_are_grouped_and_can_be_repeated() {
    let (site, folder) = (lone_site(), stage::scratch());
    let (junit, sleeper) = (folder.path().join("junit.xml"), folder.path().join("pid"));
    // The finding counts although the script hides its status.
    let script = format!(
        r#"case $((SOFTVERBS_SEED % 5)) in 0) kill -SEGV $$;; 1) sleep 1000 & echo $! >{}; wait;;
           2) printf "<it&\033>\n"; exit 3;; 3) {} wrong; true;; esac"#,
        sleeper.display(),
        build("strict_receive_written"),
    );
    let options = format!("--seed 2 --runs 8 --timeout 5 --junit {}", junit.display());
    let report = report(&site, &format!("{options} -- sh -c '{script}'"));
    assert_eq!([&report["runs"], &report["failed"]], [8, 6]);
    let groups = report["groups"].as_array().unwrap();
    let found = groups.iter().map(|it| format!("{} {}", it["kind"].as_str().unwrap(), it["seeds"]));
    assert_eq!(
        Vec::from_iter(found),
        ["exit_status [2,7]", "finding [3,8]", "crash [5]", "hang [6]"]
    );
    assert_mentions(&groups[1]["explanation"].to_string(), &["fix: ", "strict_receive_written.c:"]);
    let stat = format!("/proc/{}/stat", fs::read_to_string(sleeper).unwrap().trim());
    wait_until("the end of the hung run", || {
        fs::read_to_string(&stat).ok().is_none_or(|it| it.contains(") Z "))
    });

    let mut again = shell(&site, groups[0]["repeat"].as_str().unwrap());
    assert_eq!((again.ends().code(), again.output()), (Some(3), "<it&\x1b>\n".into()));
    let parse = "import sys, xml.etree.ElementTree as xml; tree = xml.parse(sys.argv[1]); \
                 print(*(len(tree.findall('.//' + it)) for it in ('testcase', 'failure')))";
    assert_eq!(site.host.run(&format!("python3 -c \"{parse}\" {}", junit.display())), "8 6\n");
}

fn a_sweep_fails_each_call_in_turn() {
    // This one asserts that each call succeeds, and so exits in good order.
    let (site, program) = (lone_site(), build("receive_too_short"));
    let report_of = |test: &str| report(&site, &format!("--runs 0 --sweep -- {test}"));
    let (status, crashes) = (FINDINGS_STATUS, "kill -SEGV $$");
    let test = format!(
        "{program} right; [ $? != {status} ] && [ $SOFTVERBS_FAULT != fail=create_qp,nth=2 ] || {crashes}"
    );
    let swept = report_of(&format!("sh -c '{test}'"));
    // Two each of regions, CQs and QPs, and six changes of state.
    assert!(swept["runs"].as_u64().unwrap() > 12);
    assert_eq!(swept["failed"], 1);
    assert_eq!(swept["groups"][0]["faults"][0], "fail=create_qp,nth=2");
    assert_mentions(
        &swept["groups"][0].to_string(),
        &["--fault fail=create_qp,nth=2", "ibv_create_qp failed"],
    );
}

fn works_around_a_cluster() {
    let (site, program) = (lone_site(), build("strict_receive_written"));
    let on_node2 = |twin| {
        let test = format!("softverbs cluster -- sh -c 'ssh node2 {program} {twin}; true'");
        let mut run = shell(&site, &format!("softverbs explore --runs 2 -- {test}"));
        (run.ends().code(), run.output())
    };
    assert_eq!(on_node2("right"), (Some(0), "2 runs passed\n".into()));
    let (status, output) = on_node2("wrong");
    assert_eq!(status, Some(1));
    assert_mentions(
        &output,
        &["finding in 2 runs", "before receive", "-- softverbs cluster -- sh"],
    );
}

fn bad_input_and_interruption() {
    let site = lone_site();
    for (arguments, status, words) in [
        ("--runs 0 -- true", 2, "nothing to run"),
        ("--timeout 0 -- true", 2, "a positive number"),
        ("--junit /nonexistent/a.xml -- true", 1, "cannot write /nonexistent/a.xml"),
        ("-- no-such-program", 127, "command not found"),
    ] {
        let mut run = explore(&site, arguments);
        assert_eq!(run.ends().code(), Some(status));
        assert_mentions(&run.output(), &[words]);
    }
    let folder = stage::scratch();
    let mark = folder.path().join("mark");
    let mut run = explore(&site, &format!("-- sh -c 'touch {}; sleep 1000'", mark.display()));
    run.reaches("starting its test", |_| mark.exists());
    run.signal(Signal::INT);
    assert_eq!(
        (run.ends().code(), run.output()),
        (Some(130), "interrupted: 0 runs passed\n".into())
    );
}

pub fn add_tests(plan: &mut Plan) {
    plan.add(
        "explore::failures_are_grouped_and_can_be_repeated",
        failures_are_grouped_and_can_be_repeated,
    )
    .needs(&[Need::Compiler, Need::Program("python3")]);
    plan.add("explore::a_sweep_fails_each_call_in_turn", a_sweep_fails_each_call_in_turn)
        .needs(&[Need::Compiler]);
    plan.add("explore::works_around_a_cluster", works_around_a_cluster)
        .needs(&[Need::Compiler, Need::Namespaces]);
    plan.add("explore::bad_input_and_interruption", bad_input_and_interruption);
}
