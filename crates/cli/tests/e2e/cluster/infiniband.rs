//! Three hosts on InfiniBand, and programs that are told nothing about it.

use std::collections::{BTreeMap, HashSet};

use serde_json::Value;

use super::{Desk, add, mpi};
use crate::clients::assert_mentions;
use crate::conformance::{cases_to_plan, program};
use crate::link::Link;
use crate::plan::{Need, Plan};

const CLUSTER: &str = "--transport infiniband --hosts 3";
/// The topics of the conformance suite that a run without `--full` takes.
const USUAL_TOPICS: [&str; 4] = ["infiniband", "transfer", "unreliable", "multicast"];

/// `converse SERVER CLIENT PORT LINE [CLIENT'S LINE]` runs a program on two hosts. Without the last
/// argument, the client's line is the server's and its host.
const CONVERSE: &str = r#"
    serves() { ssh "$1" ss -ltn | grep -q ":$2 " || listens "$1" "$2"; }
    converse() {
        ssh "$1" "$4" & server=$!
        await serves "$1" "$3"
        ssh "$2" "${5:-$4 $1}"
        wait $server
    }
"#;

impl Desk {
    /// Runs a script that may `converse`, and checks that the devices sent at least `bytes`.
    #[track_caller]
    fn converse(&self, script: &str, bytes: u64) -> String {
        let options = format!("{CLUSTER} --counters counters --expect-traffic");
        let output = self.run_inside(&options, &format!("{CONVERSE}{script}"));
        let sent = self.bytes_sent("roce");
        assert!(sent >= bytes, "the devices sent {sent} bytes, and not {bytes}");
        output
    }
}

/// The hosts take turns as server and client. The link is too small for the longest packets.
fn conformance(desk: &Desk, cases: &[String]) {
    let features = Link::IbVeth.features().into_iter().filter(|it| *it != "ipv6");
    let suite =
        format!("{} --device sv0 --has {}", program(), features.collect::<Vec<_>>().join(","));
    let mut script = String::new();
    for (turn, case) in cases.iter().enumerate() {
        let (server, client, port) = (1 + turn % 3, 1 + (turn + 1) % 3, 18600 + turn);
        let side = |role, own, peer| {
            format!(
                "softverbs on node{own} -- {suite} --port {port} --local 198.18.1.{own} \
                 --peer 198.18.1.{peer} {role} {case}"
            )
        };
        let [server, client] = [side("server", server, client), side("client", client, server)];
        script += &format!("echo {case}; {server} & {client}; wait $!\n");
    }
    let output = desk.run_inside(&format!("{CLUSTER} --mtu 1500"), &script);
    assert_eq!(
        output,
        cases.iter().map(|it| format!("{it}\npassed\npassed\n")).collect::<String>()
    );
}

fn lids_are_unique_and_stable(desk: &mut Desk) {
    let list = || {
        let script = "for host in node1 node2 node3; do ssh $host softverbs devices --json; done";
        desk.run_inside(&format!("{CLUSTER} --rails 2 --lmc 1"), script)
    };
    let first = list();
    assert_eq!(list(), first);
    let hosts = serde_json::Deserializer::from_str(&first).into_iter::<Vec<Value>>();
    let devices: Vec<_> = hosts.flat_map(Result::unwrap).collect();
    let lids: HashSet<_> =
        devices.iter().map(|it| it["ports"][0]["lid"].as_u64().unwrap() / 2).collect();
    let guids: HashSet<_> = devices.iter().map(|it| it["guid"].as_str().unwrap()).collect();
    assert_eq!((lids.len(), guids.len()), (6, 6));
}

fn pingpongs_need_no_gid(desk: &mut Desk) {
    let script = "options='-e -c -n 100 -s 4096'
        converse node1 node2 18515 \"ibv_rc_pingpong $options -m 4096\"
        converse node2 node3 18515 \"ibv_uc_pingpong $options\"
        converse node3 node1 18515 \"ibv_ud_pingpong $options\"
        converse node1 node3 18515 \"ibv_srq_pingpong $options\"";
    let output = desk.converse(script, 4 * 2 * 100 * 4096);
    assert_eq!(output.matches("100 iters in").count(), 8, "{output}");
    assert!(output.contains("LID 0x0103") && !output.contains("invalid data"), "{output}");
}

fn perftest_runs_with_and_without_the_cm(desk: &mut Desk) {
    let script = "for cm in '' -R; do
            converse node1 node2 18515 \"ib_send_bw -F -n 50 $cm\"
            converse node2 node3 18515 \"ib_write_bw -F -n 50 $cm\"
            converse node3 node1 18515 \"ib_read_bw -F -n 50 $cm\"
        done
        converse node1 node3 18515 'ib_atomic_lat -F -n 50'
        converse node2 node1 18515 'ib_send_lat -F -n 50 -c UD -s 4096'";
    let output = desk.converse(script, 6 * 50 * 65536);
    assert_mentions(&output, &["Link type       : IB", "Mtu             : 4096[B]"]);
}

fn qperf_needs_no_cm(desk: &mut Desk) {
    const TESTS: &str = "rc_bw rc_rdma_write_lat uc_lat ud_bw";
    let script = format!("converse node2 node3 19765 qperf 'qperf node2 -t 1 {TESTS} quit'");
    let output = desk.converse(&script, 1 << 20);
    for test in TESTS.split(' ') {
        let (_, results) = output.split_once(&format!("{test}:\n")).expect(test);
        let figure = results.split_whitespace().nth(2).and_then(|word| word.parse::<f64>().ok());
        assert!(figure.is_some_and(|figure| figure > 0.0), "{test} has no result");
    }
}

fn rping_connects_by_name(desk: &mut Desk) {
    let script = "converse node3 node2 7174 'rping -s -V -C 9' 'rping -c -a node3 -v -V -C 9'";
    assert_mentions(&desk.converse(script, 9 * 2 * 64), &["rdma-ping-8"]);
}

fn a_host_in_another_partition_gets_nothing(desk: &mut Desk) {
    let script = r#"
        violations() { ssh $1 cat /sys/class/infiniband/sv0/ports/1/counters/port_rcv_constraint_errors; }
        has_some() { [ $(violations $1) -gt 0 ]; }
        pingpong='ibv_rc_pingpong -e -n 10'
        converse node2 node1 18515 "SOFTVERBS_PKEY=1 $pingpong" "SOFTVERBS_PKEY=0x8001 $pingpong node2"
        ssh node3 "SOFTVERBS_PKEY=0x8002 exec $pingpong" &
        await serves node3 18515
        fails env SOFTVERBS_PKEY=0x8001 $pingpong node3
        await has_some node3
        is $(violations node2) 0"#;
    let options = format!("{CLUSTER} --explain --patience 0");
    let output = desk.run_inside(&options, &format!("{CONVERSE}{script}"));
    assert_eq!(output.matches("10 iters in").count(), 2, "{output}");
    let violation = "P_Key violation: the QP has P_Key 0x8002, and the packet has 0x8001";
    assert_mentions(&output, &[violation, "transport retry counter exceeded"]);
}

pub fn add_tests(plan: &mut Plan) {
    let (list, features) = (cases_to_plan(plan, "cluster::infiniband"), Link::IbVeth.features());
    let mut topics = BTreeMap::<_, Vec<String>>::new();
    for (case, needs) in list.lines().map(|line| line.split_once(' ').unwrap_or((line, ""))) {
        if needs.split_whitespace().all(|need| need != "ipv6" && features.contains(&need)) {
            topics.entry(case.split("::").next().unwrap()).or_default().push(case.into());
        }
    }
    for (topic, cases) in topics {
        add(plan, &format!("infiniband::conformance::{topic}"), move |desk| {
            conformance(desk, &cases)
        })
        .needs(&[Need::Compiler])
        .long_if(!USUAL_TOPICS.contains(&topic));
    }
    add(plan, "infiniband::lids_are_unique_and_stable", lids_are_unique_and_stable);
    let programs: [(_, _, fn(&mut Desk)); 5] = [
        ("pingpongs", "ibv_rc_pingpong", pingpongs_need_no_gid),
        ("perftest", "ib_send_bw", perftest_runs_with_and_without_the_cm),
        ("qperf", "qperf", qperf_needs_no_cm),
        ("rping", "rping", rping_connects_by_name),
        ("partitions", "ibv_rc_pingpong", a_host_in_another_partition_gets_nothing),
    ];
    for (name, program, body) in programs {
        let test = add(plan, &format!("infiniband::{name}"), body);
        test.needs(&[Need::Program(program), Need::Program("ss")]);
        if name == "qperf" {
            test.alone();
        }
    }
    let (compiler, launcher) = ("mpicc.openmpi", "mpirun.openmpi -H node1,node2,node3");
    let body =
        move |desk: &mut Desk| mpi::job_with(desk, "--transport infiniband", compiler, launcher);
    add(plan, "infiniband::open_mpi", body)
        .needs(&[Need::Compiler, Need::Program(compiler)])
        .alone();
}
