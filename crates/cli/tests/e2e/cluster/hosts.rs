//! What programs find on a host.

use std::collections::BTreeSet;

use super::{Desk, add, add_all};
use crate::clients::assert_mentions;
use crate::plan::{Need, Plan};
use crate::stage;

fn rping_works_as_the_manual_has_it(desk: &mut Desk) {
    let output = desk.run(
        "softverbs cluster --hosts 2 --counters counters -- \
         sh -c 'ssh node2 rping -s -C 3 & sleep 1; rping -c -a node2 -C 3 -v'",
    );
    assert_mentions(&output, &["rdma-ping-2"]);
    assert!(desk.bytes_sent("roce") > 0);
    assert_eq!(desk.bytes_sent("ring"), 0);
}

fn hosts_are_separate_machines(desk: &mut Desk) {
    desk.script(
        "identity",
        "hostname; echo $$; cat /etc/machine-id /proc/sys/kernel/random/boot_id; hostid
         cat /sys/class/net/eth0/address; stat -c %d /dev/shm; ibv_devices | grep sv0
         for kind in net pid ipc uts mnt; do readlink /proc/self/ns/$kind; done",
    );
    let output = desk.run("softverbs cluster --hosts 3 --each -- sh identity");
    let values: BTreeSet<_> = output.lines().map(|line| line.split_once(": ").unwrap().1).collect();
    assert_eq!(values.len(), 3 * 13, "{output}");
}

fn the_user_and_the_files_are_the_same(desk: &mut Desk) {
    desk.run("id -u >uid");
    desk.run_inside(
        "--hosts 3",
        r#"is $(ssh node3 id -u) $(cat uid)
           ssh node2 'echo shared >file; touch /dev/shm/private'
           is $(cat file) shared; fails test -e /dev/shm/private
           grep -q 'CapEff:.0*$' /proc/self/status
           is $SOFTVERBS_HOST/$SOFTVERBS_HOSTS node1/node1,node2,node3
           is "$(ssh node2 'echo $SOFTVERBS_HOST $(cat $SOFTVERBS_HOSTFILE)')" 'node2 node1 node2 node3'
           script -qec true /dev/null"#,
    );
}

fn root_keeps_its_files_and_gets_no_power_over_the_network(desk: &mut Desk) {
    desk.run("mkdir -m 700 theirs; touch theirs/file");
    desk.user = None;
    desk.run_inside("", "ssh node2 rm theirs/file; fails ip link set eth0 down");
}

fn only_the_hosts_resolve_and_have_routes(desk: &mut Desk) {
    desk.run_inside(
        "--rails 2 --mtu 1500",
        r#"is "$(getent hosts node2 node2-eth1 | cut -d ' ' -f 1 | xargs)" '198.18.1.2 198.18.2.2'
           is "$(grep ^hosts: /etc/nsswitch.conf)" 'hosts: files'
           is "$(ip route | cut -d ' ' -f 1 | xargs)" '198.18.1.0/24 198.18.2.0/24'
           is "$(ls /sys/class/net | xargs)" 'eth0 eth1 lo'
           is $(cat /sys/class/net/eth1/mtu) 1500
           ping -c 1 node2-eth1"#,
    );
}

fn a_cleared_environment_has_the_devices_and_the_options(desk: &mut Desk) {
    let output = desk.run(
        r#"printf 'hosts = 3\nname = "mlx5_0"\n[limits]\nmax_sge = 7\n' >job.toml
           softverbs cluster --config job.toml --rails 2 --transport iwarp -- \
               env -i ssh node3 env -i /usr/bin/ibv_devinfo -v"#,
    );
    let words = output.split_whitespace().collect::<Vec<_>>().join(" ");
    assert_mentions(&words, &["hca_id: mlx5_0", "hca_id: mlx5_1", "iWARP", "max_sge: 7 "]);
}

fn the_systems_libraries_are_ours(desk: &mut Desk) {
    desk.run_inside(
        "",
        "for name in libibverbs.so.1 librdmacm.so.1; do
             cmp /usr/lib/$(uname -m)-linux-gnu/$name /etc/softverbs/lib/$name
         done
         softverbs run -- cat /proc/self/maps | grep -o '/.*/libibverbs.so.1' | sort -u >loaded
         is $(wc -l <loaded) 1",
    );
}

/// The preload cannot reach a static program, as it cannot reach one in Go.
fn a_static_program_sees_the_devices_live(desk: &mut Desk) {
    stage::compile("static-cat", "programs/cat.c", "-static");
    desk.run_inside(
        "--rails 2",
        r#"port=/sys/class/infiniband/sv1/ports/1
           shows() { [ "$(ssh $1 static-cat $2)" = "$3" ]; }
           shows node2 $port/gids/0 0000:0000:0000:0000:0000:ffff:c612:0202
           shows node1 /sys/class/net/eth1/device/infiniband/sv1/ports/1/gid_attrs/ndevs/0 eth1
           shows node1 /sys/class/infiniband_verbs/uverbs1/ibdev sv1
           static-cat /dev/infiniband/uverbs1 /dev/infiniband/rdma_cm /sys/class/net/eth0/mtu
           is "$(ls /sys/class | grep infiniband$) $(ls /sys/class/net/eth1/device/infiniband/sv1/ports)" 'infiniband 1'

           ssh node2 rping -s -C 10 -S 4096 & await listens node2
           rping -c -a node2-eth1 -C 10 -S 4096; wait $!
           words=$((10 * (4096 + 2 * 16) / 4))
           await shows node1 $port/counters/port_xmit_data $words
           await shows node2 $port/counters/port_rcv_data $words
           shows node1 /sys/class/infiniband/sv0/ports/1/counters/port_xmit_data 0

           softverbs link down node2/2; shows node2 $port/state '1: DOWN'
           softverbs link up node2/2; shows node2 $port/state '4: ACTIVE'"#,
    );
}

/// No port of a host has loopback.
fn loopback_reaches_the_hosts_own_device(desk: &mut Desk) {
    desk.script(
        "inside",
        "for address in 0.0.0.0 127.0.0.1; do
             rping -s -a $address -C 2 -V & await listens node1
             rping -c -a 127.0.0.1 -C 2 -V; wait $!
         done
         fails rping -c -I 127.0.0.1 -a node2 -C 1",
    );
    desk.run(
        "for it in roce iwarp; do softverbs cluster --rails 2 --transport $it -- sh inside; done",
    );
    desk.run_inside("", "udaddy -c 1 & await listens node1; udaddy -c 1 -s 127.0.0.1; wait $!");
}

/// It offers these only if it can bind to loopback.
fn libfabric_has_reliable_datagrams(desk: &mut Desk) {
    desk.run_inside(
        "--expect-traffic",
        r#"test="fi_pingpong -c -p 'verbs;ofi_rxm' -e rdm -I 10 -S 65536"
           ssh node2 "$test" & await sh -c 'ssh node2 ss -ltn | grep -q :47592'
           sh -c "$test node2"; wait $!"#,
    );
}

/// Docker mounts files in `/etc`, which rules an overlay out.
fn it_starts_where_the_machine_has_mounts_in_etc(desk: &mut Desk) {
    desk.user = None;
    desk.script(
        "inside",
        "is $(ssh node2 cat /etc/hostname) node2; grep -q nobody /etc/passwd; env -i ibv_devinfo",
    );
    desk.run(
        "echo container >name; unshare -m sh -ec 'mount --bind name /etc/hostname; mount -o remount,bind,ro /sys
         setpriv --reuid=65534 --regid=65534 --clear-groups softverbs cluster -- sh inside'",
    );
}

fn ssh_takes_what_launchers_pass(desk: &mut Desk) {
    desk.run_inside(
        "--rails 2",
        r#"is $(ssh -x -o BatchMode=yes -p22 -l me -tt node2 hostname) node2
           is $(/usr/bin/ssh me@198.18.2.2 -n -- hostname -s) node2
           is $(rsh node2 ssh localhost hostname) node2
           is "$(echo in | ssh node2 cat '&&' echo "'a  b'" -n)" "$(printf 'in\na  b -n')"
           is $(echo hostname | ssh node2) node2
           ssh -f node2 'sleep 0.1; touch later'; await test -e later
           is $(ssh node2 exit 7 || echo $?) 7
           is $(ssh node3 true || echo $?) 255
           is $(ssh -L 1:node1:1 node2 true || echo $?) 255"#,
    );
}

fn a_capture_has_each_packet_once(desk: &mut Desk) {
    desk.run_inside(
        "--capture all.pcapng --hosts 3",
        "for host in node2 node3; do
             ssh $host rping -s -C 2 & await listens $host; rping -c -a $host -C 2; wait $!
         done",
    );
    // Each round of rping has one Write, which is the opcode 10.
    let writes = desk
        .run("tshark -r all.pcapng -Y infiniband.bth.opcode==10 -T fields -e ip.src 2>/dev/null");
    assert_eq!(writes, "198.18.1.2\n198.18.1.2\n198.18.1.3\n198.18.1.3\n");
}

fn bad_options_are_refused_in_one_line(desk: &mut Desk) {
    let cases = [
        ("cluster --hosts 0 -- true", "from 1 to 254"),
        ("cluster --rails 9 -- true", "from 1 to 8"),
        ("cluster --port ens1 -- true", "the hosts' interfaces are eth0"),
        ("cluster --fault loss,device=sv1 -- true", "no such device"),
        ("cluster --detach", "--name"),
        ("cluster --name a/b --detach", "letters"),
        ("cluster -- softverbs on node3 -- true", "node1 to node2"),
        ("cluster -- softverbs link down node2/2", "rail 1 only"),
        ("cluster -- softverbs cluster -- true", "within a cluster"),
        ("cluster -- absent", "absent: command not found"),
        ("on node1 -- true", "--cluster NAME"),
        ("status --cluster $NAME", "no cluster of yours"),
    ];
    for (arguments, complaint) in cases {
        let output = desk.run(&format!("fails softverbs {arguments}"));
        assert!(output.contains(complaint) && output.lines().count() == 1, "{arguments}: {output}");
    }
}

fn a_denial_is_explained_with_its_fix(desk: &mut Desk) {
    desk.script(
        "denied",
        "echo 0 >/proc/sys/user/max_user_namespaces
         fails softverbs cluster -- true 2>complaint; is $(wc -l <complaint) 1; cat complaint
         softverbs doctor --port 127.0.0.1 | grep -A 1 'limited  cluster'",
    );
    let output = desk.run("XDG_CACHE_HOME=$PWD/cache; mkdir cache; unshare -Urn sh denied");
    assert_eq!(output.matches("sudo sysctl user.max_user_namespaces=").count(), 2, "{output}");
}

pub fn add_tests(plan: &mut Plan) {
    let rping = Need::Program("rping");
    // It gives its server one second.
    add(plan, "rping_works_as_the_manual_has_it", rping_works_as_the_manual_has_it)
        .needs(&[rping])
        .alone();
    add_all!(
        plan,
        &[Need::Program("ibv_devinfo"), Need::Program("ip"), Need::Program("ping")],
        hosts_are_separate_machines,
        the_user_and_the_files_are_the_same,
        only_the_hosts_resolve_and_have_routes,
        a_cleared_environment_has_the_devices_and_the_options,
        the_systems_libraries_are_ours,
        ssh_takes_what_launchers_pass,
        bad_options_are_refused_in_one_line,
        a_denial_is_explained_with_its_fix,
    );
    add_all!(
        plan,
        &[Need::Root],
        root_keeps_its_files_and_gets_no_power_over_the_network,
        it_starts_where_the_machine_has_mounts_in_etc,
    );
    add_all!(plan, &[rping, Need::Compiler], a_static_program_sees_the_devices_live);
    add_all!(plan, &[rping], loopback_reaches_the_hosts_own_device);
    add_all!(plan, &[Need::Program("fi_pingpong")], libfabric_has_reliable_datagrams);
    add_all!(plan, &[rping, Need::Program("tshark")], a_capture_has_each_packet_once);
}
