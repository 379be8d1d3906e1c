//! The rules of docs/security.md: who gets the direct route, and who may give commands.

use std::os::fd::OwnedFd;

use rustix::net::{self, AddressFamily, SendFlags, SocketAddrUnix, SocketType};

use crate::clients::assert_mentions;
use crate::conformance::{program, run_case};
use crate::counters::{Counters, count};
use crate::lab;
use crate::link::{Link, Pair, free_port};
use crate::one_host::start_rping;
use crate::plan::{Need, Plan};
use crate::site::{NOBODY, Site};

const USER_NAMESPACE: &str = "unshare --user --map-current-user";
const PID_NAMESPACE: &str = "unshare --user --map-current-user --pid --fork --kill-child";

/// The bytes of Writes and Reads that took the direct route, with a target that invites it.
fn direct_bytes(pair: &Pair) -> u64 {
    let counters = Counters::new();
    let pair = pair.with_options("--direct open");
    run_case(Link::Shm, &pair.with_options(&counters.option()), program(), "transfer::read_sizes");
    counters.sum(&["direct"], "bytes_sent")
        + count(&pair, "ib_write_bw -F -n 10 -s 100000").sum(&["direct"], "bytes_sent")
}

fn with_server(pair: &Pair, wrapper: &'static str) -> Pair {
    Pair { server: Site { wrapper, ..pair.server.clone() }, client: pair.client.clone() }
}

fn another_user_gives_no_commands(pair: &Pair) {
    let [_server, mut client] = start_rping(pair, None);
    let stranger = Site { user: NOBODY - 2, ..pair.server.clone() };
    for command in ["status --json", "link down 1", "fault add fatal=device"] {
        let mut command = stranger.start(&format!("softverbs {command}"));
        command.ends();
        assert!(!command.output().contains("rping"), "{}", command.output());
    }
    let before = client.printed();
    client.reaches("more rounds", |client| client.printed() > before + 20_000);
    assert_mentions(&pair.server.start("softverbs status --json").succeeds(), &["rping"]);
}

fn another_version_is_refused_in_words(pair: &Pair) {
    let host = &pair.server.host;
    let [mut server, mut client] = start_rping(pair, None);
    let greet = |name: &String| -> OwnedFd {
        let socket = net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap();
        let address = SocketAddrUnix::new_abstract_name(&name.as_bytes()[1..]).unwrap();
        net::connect(&socket, &address).unwrap();
        net::send(&socket, b"sv\xff\x07", SendFlags::empty()).unwrap();
        socket
    };
    let names = host.unix_listeners();
    let slots = names.iter().filter(|name| name.contains("/slot/"));
    let _sockets: Vec<_> = host.inside(|| slots.map(greet).collect());
    server.prints("run both with one version");
    let before = client.printed();
    client.reaches("more rounds", |client| client.printed() > before + 20_000);
}

/// Yama lets a process reach only its descendants, unless the other says otherwise.
fn under_yama() {
    lab::host();
    let (program, port) = (program(), free_port());
    let features = Link::Shm.features().join(",");
    let script = format!(
        r#"echo 1 >/proc/sys/kernel/yama/ptrace_scope
        trap 'echo 0 >/proc/sys/kernel/yama/ptrace_scope' EXIT
        eval "$(softverbs env --dir /var/tmp/softverbs --port 127.0.0.1)"
        for direct in auto open; do
            export SOFTVERBS_DIRECT=$direct SOFTVERBS_COUNTERS=/var/tmp/counters-$direct
            install -m 666 /dev/null $SOFTVERBS_COUNTERS
            side="setpriv --reuid={NOBODY} --regid={NOBODY} --clear-groups {program} --has {features} --port {port}"
            $side server process::a_sleeping_target_serves_requests & $side client process::a_sleeping_target_serves_requests
            wait $!
            echo $direct $(grep -c '"direct":{{"messages_sent":[1-9]' $SOFTVERBS_COUNTERS)
        done"#
    );
    assert_mentions(
        &lab::start(&script).succeeds(),
        &["passed\npassed\nauto 0", "passed\npassed\nopen 1"],
    );
}

pub fn add_tests(plan: &mut Plan) {
    let needs = [Need::Root, Need::Compiler, Need::Program("ib_write_bw"), Need::Program("rping")];
    let mut add = |link: Link, name: &str, body: fn(&Pair)| {
        link.add(plan, &format!("trust::{name}"), body).needs(&needs);
    };
    add(Link::Shm, "the_same_user_goes_direct", |pair| assert!(direct_bytes(pair) > 0));
    add(Link::TwoUsers, "only_the_ring", |pair| assert_eq!(direct_bytes(pair), 0));
    add(Link::Shm, "only_the_ring_across_user_namespaces", |pair| {
        assert_eq!(direct_bytes(&with_server(pair, USER_NAMESPACE)), 0)
    });
    add(Link::Shm, "only_the_ring_across_pid_namespaces", |pair| {
        assert_eq!(direct_bytes(&with_server(pair, PID_NAMESPACE)), 0)
    });
    add(Link::Shm, "another_user_gives_no_commands", another_user_gives_no_commands);
    add(Link::Shm, "another_version_is_refused_in_words", another_version_is_refused_in_words);
    plan.add("guest::trust::under_yama", under_yama).needs(&[Need::Lab, Need::Compiler]);
}
