//! Promises about one host that go beyond any single case: loading, isolation and leftovers.

use std::fs;
use std::process::ExitCode;

use rustix::process::Signal;

use crate::clients::assert_mentions;
use crate::conformance::{cases_to_plan, run_case};
use crate::link::{Link, Pair, free_port, lone_site};
use crate::plan::{Need, Plan};
use crate::process::{Process, all_succeed, wait_until};
use crate::site::{Listener, NOBODY};
use crate::{stage, summary};

/// A server and a client of rping that have exchanged data and will go on for `count` rounds.
pub fn start_rping(pair: &Pair, count: Option<u32>) -> [Process; 2] {
    let port = free_port();
    let count = count.map(|count| format!("-C {count}")).unwrap_or_default();
    let common = format!("-a {} -p {port} -V -S 32 {count}", pair.server.address);
    let server = pair.server.serve(&format!("rping -s {common}"), Listener::RdmaCm(port));
    let mut client = pair.client.start(&format!("rping -c -v {common}"));
    client.prints("ping data");
    [server, client]
}

pub fn sanitized_suite() -> &'static str {
    stage::compile("conformance-asan", "conformance", "-O0 -fsanitize=address -libverbs -lrdmacm")
}

fn address_sanitizer(pair: &Pair) {
    let program = sanitized_suite();
    for case in
        ["transfer::send_sizes", "transfer::write_sizes", "cm_connect::synchronous_endpoints"]
    {
        run_case(Link::Shm, pair, program, case);
    }
}

/// The process is ours as much as the program's, so what valgrind finds anywhere in it counts.
fn valgrind(pair: &Pair, case: &str) {
    // Cases do not free all that they make, and the search for leaks is slow in a forked child.
    let options = "-q --error-exitcode=99 --leak-check=no";
    let program = format!("valgrind {options} {}", crate::conformance::program());
    run_case(Link::Shm, pair, &program, case);
}

const UNFIT_FOR_VALGRIND: [&str; 7] = [
    // It only imitates the limit on descriptors, and not for `socketpair`.
    "exhaustion::without_descriptors",
    // It rightly reports the faults that these plant.
    "missing_pages::",
    "pinning::a_signal_handler",
    // It warns that it does not know the system call.
    "pinning::a_region_has_no_faults",
    // It has an allocator and a data segment of its own, and no second view of a shared mapping.
    "pinning_malloc::",
    "pinning::a_region_keeps_",
    // Its own tables take more address space than the case allows.
    "pinning::kept_pages_go",
];

fn add_valgrind(plan: &mut Plan) {
    let (list, features) = (cases_to_plan(plan, "valgrind"), Link::Shm.features());
    for line in list.lines().filter(|it| it.split(' ').skip(1).all(|it| features.contains(&it))) {
        let case = line.split(' ').next().unwrap().to_owned();
        if UNFIT_FOR_VALGRIND.iter().any(|start| case.starts_with(start)) {
            continue;
        }
        Link::Shm
            .add(plan, &format!("valgrind::{case}"), move |pair| {
                summary::excuse(format!("valgrind cannot run {}", UNFIT_FOR_VALGRIND.join(", ")));
                valgrind(pair, &case);
            })
            .needs(&[Need::Program("valgrind")])
            .long_if(true);
    }
}

/// Under the name `xtask`, this program is that of `scripts/soak`. The script itself would have cargo
/// build a second one while the tests run.
pub fn run_xtask_if_asked() -> Option<ExitCode> {
    (std::env::args_os().next()? == "xtask").then(xtask::main)
}

fn a_short_soak() {
    let folder = stage::folder();
    std::os::unix::fs::symlink(std::env::current_exe().unwrap(), folder.join("xtask")).unwrap();
    let line = format!("xtask soak --seconds 4 --program {}/softverbs", folder.display());
    let host = crate::host::Host::new();
    let mut soak = host.start(&format!("exec {line}"));
    soak.last_signal = Signal::TERM; // so that it removes its namespaces
    assert_mentions(&soak.succeeds(), &["No wrong byte"]);
}

/// The stop is the subject here, so its length is a sleep and not a wait for something.
fn rping_resumes_after_a_breakpoint(pair: &Pair) {
    let [server, mut client] = start_rping(pair, Some(4000));
    server.signal(Signal::STOP);
    std::thread::sleep(std::time::Duration::from_secs(10));
    assert_eq!(client.status(), None, "the client did not wait");
    server.signal(Signal::CONT);
    assert_mentions(&all_succeed([server, client])[1], &["rdma-ping-3999"]);
}

fn files_in_shared_memory_of(user: u32) -> usize {
    use std::os::unix::fs::MetadataExt;
    let owners = fs::read_dir("/dev/shm").unwrap().filter_map(|entry| entry.ok()?.metadata().ok());
    owners.filter(|file| file.uid() == user).count()
}

fn nothing_is_opened_or_left_behind(pair: &Pair) {
    let host = &pair.server.host;
    let before = files_in_shared_memory_of(NOBODY);
    let port = free_port();
    let line = format!("stdbuf -oL ibv_rc_pingpong -p {port} -e -n 1000000000");
    let server = pair.server.serve(&line, Listener::Tcp(port));
    let mut client = pair.client.start(&format!("{line} 127.0.0.1"));
    client.prints("remote address");
    assert_eq!(host.processes().len(), 2, "one-host use needs no keeper");
    assert_eq!(host.open_ports("udp"), [0u16; 0]);

    server.signal(Signal::KILL);
    client.signal(Signal::KILL);
    wait_until("the processes to end", || host.processes().is_empty());
    wait_until("their names to be freed", || host.unix_listeners().is_empty());
    assert_eq!(files_in_shared_memory_of(NOBODY), before);
}

fn rping_sees_its_peer_killed(pair: &Pair) {
    let [mut server, client] = start_rping(pair, None);
    client.signal(Signal::KILL);
    server.ends();
    assert_mentions(&server.output(), &["DISCONNECT EVENT"]);
    let host = &pair.server.host;
    wait_until("nothing to be left", || {
        host.processes().is_empty() && host.unix_listeners().is_empty()
    });
}

fn fabrics_are_apart(pair: &Pair) {
    let port = free_port();
    let line = format!("rping -a 127.0.0.1 -p {port} -C 1");
    let [red, blue] =
        ["red", "blue"].map(|name| pair.server.with_options(&format!("--fabric {name}")));
    let server = red.serve(&format!("{line} -s"), Listener::RdmaCm(port));
    let mut stranger = blue.start(&format!("{line} -c"));
    assert!(!stranger.ends().success());
    assert_mentions(&stranger.output(), &["RDMA_CM_EVENT_REJECTED"]);
    all_succeed([server, red.start(&format!("{line} -c"))]);
}

fn without_direct_routes(pair: &Pair) {
    let pair =
        Pair { server: pair.server.with_options("--direct off"), client: pair.client.clone() };
    for case in ["transfer::write_sizes", "transfer::read_sizes"] {
        run_case(Link::Shm, &pair, crate::conformance::program(), case);
    }
}

fn loaded_at_run_time() {
    let program = stage::compile("dlopen-client", "programs/dlopen_client.c", "-ldl");
    for library in ["libibverbs.so", "libibverbs.so.1"] {
        assert_eq!(lone_site().start(&format!("{program} {library}")).succeeds(), "sv0\n");
    }
}

/// `DT_RPATH` beats `LD_LIBRARY_PATH`, and conda's programs all have one.
fn linked_with_an_rpath(pair: &Pair) {
    let library = pair.server.host.run("realpath \"$(cc -print-file-name=libibverbs.so)\"");
    let folder = library.rsplit_once('/').unwrap().0;
    let flags = format!("-O0 -Wl,--disable-new-dtags,-rpath,{folder} -libverbs -lrdmacm");
    run_case(
        Link::Shm,
        pair,
        stage::compile("conformance-rpath", "conformance", &flags),
        "cm_connect::over_ipv4",
    );
}

fn no_home_and_no_executable_tmp() {
    // A mount namespace keeps these mounts, and the libraries unpacked into them, private.
    let script = format!(
        "mount -t tmpfs tmp /var/tmp; cp {}/softverbs /var/tmp; mount -t tmpfs -o noexec tmp /tmp
         exec setpriv --reuid={NOBODY} --regid={NOBODY} --clear-groups \
             env HOME=/nonexistent /var/tmp/softverbs run -- ibv_devices",
        stage::folder().display()
    );
    let output = lone_site().host.run(&format!("unshare --mount sh -ec '{script}'"));
    assert_mentions(&output, &["sv0"]);
}

pub fn add_tests(plan: &mut Plan) {
    let rping = Need::Program("rping");
    let mut on_shm = |name: &str, body: fn(&Pair), needs: &[Need]| {
        Link::Shm.add(plan, &format!("host::{name}"), body).needs(needs);
    };
    on_shm("address_sanitizer", address_sanitizer, &[Need::Compiler]);
    on_shm("rping_resumes_after_a_breakpoint", rping_resumes_after_a_breakpoint, &[rping]);
    on_shm(
        "nothing_is_opened_or_left_behind",
        nothing_is_opened_or_left_behind,
        &[Need::Root, Need::Program("ibv_rc_pingpong")],
    );
    on_shm("rping_sees_its_peer_killed", rping_sees_its_peer_killed, &[Need::Root, rping]);
    on_shm("fabrics_are_apart", fabrics_are_apart, &[Need::Root, rping]);
    on_shm("without_direct_routes", without_direct_routes, &[Need::Compiler]);
    on_shm("linked_with_an_rpath", linked_with_an_rpath, &[Need::Compiler]);
    add_valgrind(plan);
    plan.add("soak", a_short_soak).needs(&[Need::Root, Need::Compiler]);
    plan.add("shm::host::loaded_at_run_time", loaded_at_run_time).needs(&[Need::Compiler]);
    plan.add("shm::host::no_home_and_no_executable_tmp", no_home_and_no_executable_tmp)
        .needs(&[Need::Root, Need::Program("ibv_devices")]);
}
