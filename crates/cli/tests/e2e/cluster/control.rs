//! Cables, power and faults.

use super::{Desk, add_all};
use crate::clients::assert_mentions;
use crate::plan::{Need, Plan};
use crate::stage;

fn a_pulled_cable_cuts_everything_and_stays_out(desk: &mut Desk) {
    desk.run_inside(
        "--hosts 3 --rails 2",
        r#"states() { ssh $1 ibv_devinfo | grep -o 'PORT_[A-Z]*' | xargs; }
           ssh node2 stdbuf -oL ibv_asyncwatch -d sv1 >events & await grep -q 'async event FD' events
           ssh node3 softverbs link down node2/2; await grep -q PORT_ERR events; kill $!
           is "$(states node2)" 'PORT_ACTIVE PORT_DOWN'; is "$(states node1)" 'PORT_ACTIVE PORT_ACTIVE'
           ping -c 1 node2; fails ping -c 1 -W 0.1 node2-eth1; ping -c 1 node3-eth1
           softverbs link down node2; fails ping -c 1 -W 0.1 node2
           softverbs host kill node2; softverbs host start node2
           is "$(states node2)" 'PORT_DOWN PORT_DOWN'
           softverbs link up node2; is "$(states node2)" 'PORT_ACTIVE PORT_ACTIVE'
           ping -c 1 node2; ping -c 1 node2-eth1"#,
    );
}

fn a_failover_stream_survives_the_loss_of_a_rail(desk: &mut Desk) {
    stage::compile("path-stream", "programs/path_stream.c", "-libverbs -lrdmacm");
    desk.run_inside(
        "--rails 2 --failover",
        r#"armed() { [ $(softverbs status | grep -c ' armed ') = 2 ]; }
           rounds() { [ $(grep -c ^gap log) = $1 ]; }
           ssh node2 path-stream server 198.18.1.2 7174 & server=$!; await listens node2
           path-stream client 198.18.1.2 7174 >log & client=$!
           for rail in 1 2; do
               await armed; softverbs link down node2/$rail
               kill -USR1 $client; await rounds $rail
               softverbs link up node2/$rail
           done
           kill $client; wait $client; wait $server"#,
    );
}

fn a_killed_host_falls_silent_and_starts_afresh(desk: &mut Desk) {
    let output = desk.run_inside(
        "",
        r#"ids() { ssh node2 cat /etc/machine-id /proc/sys/kernel/random/boot_id; }
           ids >before; ssh node2 touch /dev/shm/lost
           softverbs on node2 -- rping -s -P & server=$!; await listens node2
           ssh node2 iperf3 -s & await sh -c 'ssh node2 ss -ltn | grep -q :5201'
           bash -c 'exec 3<>/dev/tcp/node2/5201; exec sleep 1000' &
           connected() { ss -tn state established | grep -q :5201; }; await connected
           softverbs host kill node2; fails wait $server
           connected; fails ssh node2 true; fails listens node2; softverbs status
           softverbs host start node2; ids >after
           is $(head -1 after) $(head -1 before); fails cmp -s before after; ssh node2 test ! -e /dev/shm/lost
           ssh node2 rping -s -C 1 & await listens node2; rping -c -a node2 -C 1 -v"#,
    );
    assert_mentions(&output, &["node2 has gone down", "node2 is off", "rdma-ping-0"]);
}

fn faults_span_the_hosts_and_wait_for_programs(desk: &mut Desk) {
    desk.run_inside(
        "--hosts 3",
        r#"hosts_with() { softverbs fault list | grep "$1" | cut -d ' ' -f 1 | xargs; }
           ssh node3 rping -s & await listens node3
           softverbs status --json | grep -q '"host": "node3"'
           softverbs fault add fail=open_device --host node2
           fails ssh node2 ibv_devinfo; fails ssh node2 ibv_devinfo; ibv_devinfo
           softverbs fault add delay=1ms
           is "$(hosts_with open_device)" node2; is "$(hosts_with delay)" 'node1 node2 node3'
           is "$(hosts_with ' sv0 .*delay')" node3
           fails softverbs fault add loss,device=sv7
           softverbs fault clear delay --host node3; is "$(hosts_with delay)" 'node1 node2'
           softverbs fault clear; is "$(hosts_with node)" ''; ssh node2 ibv_devinfo"#,
    );
}

fn a_host_that_runs_no_program_rejects_a_connection(desk: &mut Desk) {
    // The request alone would be repeated for over a minute.
    let script = r#"refused() { fails timeout 45 "$@" 2>log; grep 'nothing listens on that port' log; }
                    refused rping -c -a node2; refused udaddy -s node2
                    ssh node2 rping -s -C 1 & await listens node2; rping -c -a node2 -C 1"#;
    for options in ["--explain", "--explain --strict --transport infiniband"] {
        let output = desk.run_inside(options, script);
        assert_mentions(&output, &["RDMA_CM_EVENT_REJECTED", "RDMA_CM_EVENT_UNREACHABLE"]);
    }
}

pub fn add_tests(plan: &mut Plan) {
    add_all!(
        plan,
        &[Need::Compiler, Need::Program("rping"), Need::Program("ping"), Need::Program("iperf3")],
        a_pulled_cable_cuts_everything_and_stays_out,
        a_failover_stream_survives_the_loss_of_a_rail,
        a_killed_host_falls_silent_and_starts_afresh,
        faults_span_the_hosts_and_wait_for_programs,
        a_host_that_runs_no_program_rejects_a_connection,
    );
}
