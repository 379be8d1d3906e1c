//! How a cluster starts and ends, and what its commands' ends mean.

use std::fs;
use std::os::unix::process::ExitStatusExt;

use rustix::process::Signal;

use super::{Desk, add_all};
use crate::clients::assert_mentions;
use crate::plan::{Need, Plan};
use crate::process::wait_until;

/// How many processes of the machine are in the user namespace that the file `namespace` names.
fn processes_left(desk: &Desk) -> usize {
    let namespace = desk.read("namespace");
    let links = fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .flat_map(|it| fs::read_link(it.path().join("ns/user")));
    links.filter(|link| link.as_os_str() == namespace.trim()).count()
}

const LEAVES_DAEMONS: &str = "readlink /proc/self/ns/user >namespace
    ssh node2 'setsid nohup rping -s >/dev/null 2>&1 &'; await listens node2; echo ready";

fn nothing_outlasts_the_command(desk: &mut Desk) {
    desk.run_inside("", LEAVES_DAEMONS);
    assert_eq!(processes_left(desk), 0);
}

fn nothing_outlasts_kill_9(desk: &mut Desk) {
    desk.script("inside", &format!("{LEAVES_DAEMONS}; exec sleep 1000"));
    let mut cluster = desk.start("exec softverbs cluster --name $NAME -- sh inside");
    cluster.prints("ready");
    assert!(processes_left(desk) >= 5);
    cluster.signal(Signal::KILL);
    wait_until("the cluster's processes to end", || processes_left(desk) == 0);
    desk.run("softverbs cluster --name $NAME -- true");
}

fn the_status_and_the_streams_are_the_commands(desk: &mut Desk) {
    desk.run(
        r#"is $(softverbs cluster -- sh -c 'exit 7' || echo $?) 7
           is $(softverbs cluster -- absent || echo $?) 127
           is $(softverbs cluster -- /etc/passwd || echo $?) 126
           is $(echo in | softverbs cluster -- softverbs on node2 -- cat) in
           echo three >file; is $(softverbs cluster -- sh -c 'cat <&3' 3<file) three
           softverbs cluster -- true <&- >&-
           mkdir 'a b'; cd 'a b'; umask 027; export VALUE="$(printf 'x\377')"; ulimit -Sn 500
           state='pwd; umask; echo $VALUE; ulimit -Sn; grep ^Sig[BI] /proc/self/status'
           trap '' USR1
           is "$(softverbs cluster -- softverbs on node2 -- sh -c "$state")" "$(sh -c "$state")""#,
    );
    let status = desk.start("exec softverbs cluster -- sh -c 'kill -USR2 $$'").ends();
    assert_eq!(status.signal(), Some(libc::SIGUSR2));
}

fn signals_reach_the_command(desk: &mut Desk) {
    desk.script("inside", "trap 'echo got HUP' HUP; trap 'exit 9' TERM; echo ready; while :; do sleep 0.02 || :; done");
    for prefix in ["", "softverbs on node2 --"] {
        let mut cluster = desk.start(&format!(
            "exec env --default-signal=HUP softverbs cluster -- {prefix} sh inside"
        ));
        cluster.prints("ready");
        cluster.signal(Signal::HUP);
        cluster.prints("got HUP");
        cluster.signal(Signal::TERM);
        assert_eq!(cluster.ends().code(), Some(9));
    }
}

fn a_command_dies_with_its_client(desk: &mut Desk) {
    desk.run_inside(
        "",
        "softverbs on node2 -- rping -s & await listens node2; kill -9 $!
         has_gone() { ! listens node2; }; await has_gone",
    );
}

fn each_labels_lines_and_reports_the_first_failure(desk: &mut Desk) {
    desk.script(
        "each",
        r#"case $SOFTVERBS_HOST in
           node1) sleep 1000 & printf 'no newline' ;;
           node2) await test -e failed; await softverbs on node3 -- test ! -e /proc/$(cat failed); exit 5 ;;
           node3) echo oops >&2; echo $$ >pid; mv pid failed; exit 4 ;;
           esac"#,
    );
    desk.run("is $(softverbs cluster --hosts 3 --each -- sh each >out 2>err || echo $?) 4");
    assert_eq!([desk.read("out"), desk.read("err")], ["node1: no newline\n", "node3: oops\n"]);
}

fn a_named_cluster_stays_up_beside_another(desk: &mut Desk) {
    let output = desk.run(
        r#"is "$(softverbs cluster --name $NAME --hosts 3 --detach)" ''
           fails softverbs cluster --name $NAME --detach
           softverbs cluster list | grep "^$NAME  *3 "
           softverbs on --cluster $NAME node3 -- readlink /proc/self/ns/user >namespace
           export SOFTVERBS_CLUSTER=$NAME
           softverbs on node2 -- rping -s -C 1 & await listens node2
           SOFTVERBS_CLUSTER= softverbs cluster -- sh -c 'softverbs status | grep -q "No process"'
           softverbs on node3 -- rping -c -a node2 -C 1 -v; wait $!
           softverbs cluster stop $NAME; fails softverbs on node1 -- true"#,
    );
    assert_mentions(&output, &["is running already", "rdma-ping-0", "no cluster of yours"]);
    wait_until("the cluster's processes to end", || processes_left(desk) == 0);
}

fn another_user_cannot_enter(desk: &mut Desk) {
    desk.run("softverbs cluster --name $NAME --detach");
    let owner = desk.user.replace(4242);
    let output = desk.run("fails softverbs on --cluster $NAME node1 -- true");
    desk.user = owner;
    assert_mentions(&output, &["no cluster of yours"]);
}

fn sixty_four_hosts_reach_each_other(desk: &mut Desk) {
    let output = desk.run("softverbs cluster --hosts 64 --each -- ping -qc 1 node64");
    assert_eq!(output.matches(" 1 received").count(), 64);
}

fn expect_traffic_tells_rdma_from_tcp(desk: &mut Desk) {
    desk.script(
        "rdma",
        "ssh node2 rping -s -C 1 & await listens node2; rping -c -a node2 -C 1; wait",
    );
    desk.script(
        "unfinished",
        "ssh node2 rping -s & await listens node2; stdbuf -oL rping -c -a node2 -v >log & await grep -q ping-1 log",
    );
    let output = desk.run(
        "softverbs cluster --expect-traffic -- sh rdma
         softverbs cluster --expect-traffic -- sh unfinished
         softverbs cluster --expect-traffic --counters counters -- sh rdma
         fails softverbs cluster --expect-traffic --counters counters -- ping -c 1 node2
         fails softverbs cluster --expect-traffic --each -- ibv_devinfo
         is $(softverbs cluster --expect-traffic -- sh -c 'exit 3' || echo $?) 3",
    );
    assert_eq!(output.matches("no data crossed the devices").count(), 2);
}

fn programs_that_end_with_their_host_leave_their_counters(desk: &mut Desk) {
    desk.script(
        "inside",
        "ssh node2 rping -s & await listens node2; stdbuf -oL rping -c -a node2 -v >log &
         await grep -q ping-1 log; softverbs host kill node2",
    );
    desk.run("softverbs cluster --counters counters -- sh inside");
    let hosts: Vec<_> = desk.counters().into_iter().map(|line| line["host"].clone()).collect();
    assert_eq!(hosts, ["node2", "node1"]);
    assert!(desk.counters().iter().all(|line| line["roce"]["bytes_sent"].as_u64() > Some(0)));
}

pub fn add_tests(plan: &mut Plan) {
    add_all!(
        plan,
        &[Need::Program("rping"), Need::Program("ping")],
        nothing_outlasts_the_command,
        nothing_outlasts_kill_9,
        the_status_and_the_streams_are_the_commands,
        signals_reach_the_command,
        a_command_dies_with_its_client,
        each_labels_lines_and_reports_the_first_failure,
        a_named_cluster_stays_up_beside_another,
        sixty_four_hosts_reach_each_other,
        expect_traffic_tells_rdma_from_tcp,
        programs_that_end_with_their_host_leave_their_counters,
    );
    add_all!(plan, &[Need::Root], another_user_cannot_enter);
}
