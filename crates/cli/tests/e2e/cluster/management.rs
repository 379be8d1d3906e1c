//! infiniband-diags and libibumad: on one host, in a cluster, and between two hosts of an IP subnet.

use super::{Desk, add_all};
use crate::clients::assert_mentions;
use crate::link::{Link, Pair};
use crate::plan::{Need, Plan};
use crate::process::wait_until;
use crate::site::Site;
use crate::stage;

const CLUSTER: &str = "--hosts 3 --transport infiniband";
const ONE_HOST: &str = "--port 127.0.0.1 --transport infiniband";

/// `field NAME CMD...` gives a value from a table such as smpquery prints, and `shows TEXT CMD...`
/// looks for a regular expression.
const HELPERS: &str = r#"
    field() { name=$1; shift; "$@" | sed -n "s/^[[:space:]]*$name:*\.\.*//p" | xargs; }
    shows() { text=$1; shift; "$@" >out; grep -Eq -- "$text" out || { cat out; echo "no '$text' in: $*"; exit 1; }; }
    lid() { echo $(($("$@" cat /sys/class/infiniband/sv0/ports/1/lid))); }
    guid() { "$@" ibstat -p sv0; }
    pingpong() {
        $1 ibv_rc_pingpong -n 10 -s 8192 -m 4096 & await sh -c "$1 ss -ltn | grep -q :18515"
        ibv_rc_pingpong -n 10 -s 8192 -m 4096 $2; wait $!
    }
"#;

#[track_caller]
fn in_cluster(desk: &Desk, options: &str, script: &str) -> String {
    desk.run_inside(&format!("{CLUSTER} {options}"), &format!("{HELPERS}{script}"))
}

#[track_caller]
fn on_one_host(desk: &Desk, options: &str, script: &str) -> String {
    desk.script("alone", &format!("{HELPERS}{script}"));
    desk.run(&format!("exec softverbs run {ONE_HOST} {options} -- sh alone"))
}

fn mads() -> &'static str {
    stage::compile("mads", "programs/mads.c", "-libumad")
}

fn the_diagnostics_show_one_host_on_a_switch(desk: &mut Desk) {
    on_one_host(
        desk,
        "--lmc 1 --pkey 0xffff,0x8001 --speed '4X HDR'",
        r#"own=$(lid); name="$(hostname) sv0"
           shows "Base lid: $own" ibstat; shows "LID start $own end $((own + 1))" ibaddr -L
           shows "sm lid 49151 .* SMINFO_MASTER" sminfo
           is "$(field 'Node Description' smpquery nodedesc $((own + 1)))" "$name"
           is "$(field PortGuid smpquery -D nodeinfo 0)" $(guid)
           is "$(field NodeType smpquery -D nodeinfo 0,1)" Switch
           shows '0xffff 0x8001' smpquery pkeys $own
           shows "ports 1 \"$name\"" ibhosts; shows "lid $own 4xHDR" ibnetdiscover
           shows "Active/ +LinkUp\)==> +$own +1\[  \] \"$name\"" iblinkinfo
           is "$(field NodeDescription saquery $own)" "$name"
           is "$(field dlid saquery --src-to-dst $own:$own)" $own
           ibping -S & await sh -c "ibping -c 1 -f $own | grep -q '1 received'"
           softverbs link down sv0; shows 'State: Down' ibstat
           is "$(field LinkState smpquery -D portinfo 0)" Down; fails sminfo -t 50
           is "$(field LinkDownedCounter perfquery)" 1
           softverbs link up sv0; sminfo; kill $!"#,
    );
}

fn the_diagnostics_show_hosts_on_a_switch_for_each_rail(desk: &mut Desk) {
    in_cluster(
        desk,
        "--rails 2",
        r#"two=$(lid ssh node2); three=$(lid ssh node3)
           names() { "$@" | grep -o '"[^"]*"$' | sort | xargs; }
           is "$(names ibhosts)" 'node1 sv0 node2 sv0 node3 sv0'
           is "$(names ssh node3 ibhosts -C sv1)" 'node1 sv1 node2 sv1 node3 sv1'
           is "$(ibswitches)" "$(ssh node2 ibswitches)"; shows 'ports 3 "rail2 switch"' ibswitches -C sv1
           shows "^\[3\].*\"node3 sv0\" lid $three 4xEDR" ibnetdiscover
           shows "49151 +2\[  \] ==.*Active/ +LinkUp\)==> +$two +1\[  \] \"node2 sv0\"" iblinkinfo
           shows "LID start $two end $two" ibaddr -L -G $(guid ssh node2)
           is "$(ssh node2 sminfo | cut -d , -f 1)" "$(sminfo | cut -d , -f 1)"
           for route in "$three" "-D 0,1,3" "-c 49151 0,3" "-G $(guid ssh node3)"; do
               is "$(field PortGuid smpquery nodeinfo $route)" $(guid ssh node3)
           done
           for query in portinfo switchinfo pkeys sl2vl vlarb guidinfo; do smpquery $query 49151; done
           is "$(field NodeDescription saquery)" 'rail1 switch node1 sv0 node2 sv0 node3 sv0'
           is "$(field dlid saquery --src-to-dst $two:$three)" $three
           is "$(field mtu saquery --src-to-dst $two:$three)" 0x85
           is "$(field EndPortLid saquery -s)" 49151; is "$(field Lid saquery PIR $two)" $two
           is "$(field ToLID saquery LR 49151/3)" $three
           for query in CPI SL2VL PKTR VLAR IIR SR PR MCMR LFTR MFTR GIR SWIR SMIR; do saquery $query; done
           shows "^0x0103 003 .*node3 sv0" ibroute 49151 $three $three
           shows 'switch port .*\[2\].*rail1 switch' ibtracert $two $three
           shows '4 nodes checked, 0 bad' ibqueryerrors
           shows ' 0 received' ibping -c 1 -f $two
           ssh node2 ibping -S & await sh -c "ibping -c 1 -f $two | grep -q '1 received'"
           shows '100 received' ssh node3 ibping -c 100 -f $two; grep -q 'node2.*statistics' out"#,
    );
}

fn the_diagnostics_show_a_pulled_link(desk: &mut Desk) {
    in_cluster(
        desk,
        "",
        r#"two=$(lid ssh node2)
           is_gone() {
               shows '49151 +2\[  \] ==\( +Down/ Polling' iblinkinfo; is $(ibhosts | wc -l) 2
               is "$(ibnetdiscover | grep -c node2)$(saquery | grep -c node2)" 00
               is "$(saquery --src-to-dst $(lid):$two)" ''; fails smpquery -t 50 nodeinfo $two
               is "$(field LinkState smpquery portinfo 49151 2)" Down
           }
           softverbs link down node2; is_gone
           shows 'State: Down' ssh node2 ibstat; fails ssh node2 sminfo -t 50
           is "$(field LinkDownedCounter perfquery 49151 2)" 1
           softverbs link up node2; is $(ibhosts | wc -l) 3
           is "$(field LinkDownedCounter perfquery $two)" 1
           softverbs host kill node2; is_gone
           softverbs host start node2; is "$(field LinkState smpquery portinfo $two)" Active
           ssh node2 'kill -KILL $(grep -l BE_KEEPER=management /proc/[0-9]*/environ | cut -d / -f 3)'
           await smpquery -t 100 nodeinfo $two"#,
    );
}

fn perfquery_matches_a_transfer_and_resets_on_one_host(desk: &mut Desk) {
    on_one_host(
        desk,
        "",
        r#"pingpong env 127.0.0.1
           is "$(field PortXmitData perfquery) $(field PortRcvPkts perfquery -x -r)" '40960 40'
           is "$(field PortXmitData perfquery) $(field PortRcvPkts perfquery -x)" '0 0'
           is $(cat /sys/class/infiniband/sv0/ports/1/counters/port_rcv_data) 0
           pingpong env 127.0.0.1; is "$(field PortRcvData perfquery)" 40960"#,
    );
}

fn perfquery_matches_a_transfer_and_resets(desk: &mut Desk) {
    in_cluster(
        desk,
        "",
        r#"two=$(lid ssh node2); three=$(lid ssh node3)
           data() { field 'Port[XR][mc][iv]t*Data' perfquery "$@"; }
           pingpong 'ssh node2' node2
           is "$(data) $(data $two) $(data -x $two 1) $(data $three)" '20480 20480 20480 20480 20480 20480 0 0'
           is "$(data 49151 2) $(data -a 49151)" '20480 20480 40960 40960'
           ssh node3 perfquery -R $two 1 0x1000
           is "$(data) $(data $two) $(data 49151 2)" '20480 20480 0 20480 20480 20480'
           perfquery -R $two; perfquery -R -a 49151
           is "$(data $two) $(data 49151 2) $(field PortXmitPkts perfquery $two)" '0 0 0 0 0'
           pingpong 'ssh node2' node2
           is "$(data) $(data $two) $(data 49151 1)" '40960 40960 20480 20480 20480 20480'"#,
    );
}

fn the_sa_knows_multicast_groups(desk: &mut Desk) {
    in_cluster(
        desk,
        "",
        r#"shows ff12:401b:ffff::ffff:ffff saquery -g
           ssh node2 mckey -m 239.1.2.3 -b 198.18.1.2 -C 1 & receiver=$!
           await sh -c 'saquery -m | grep -q "node2 sv0"'
           is "$(field qkey saquery MCMR)" '0xb1b 0x1234567'
           ssh node3 mckey -m 239.1.2.3 -b 198.18.1.3 -C 1 -s; wait $receiver
           fails sh -c 'saquery -m | grep "node2 sv0"'
           ssh node2 ib_send_bw -F -c UD --mcg -n 20 & await sh -c 'ssh node2 ss -ltn | grep -q :18515'
           ib_send_bw -F -c UD --mcg -n 20 node2; wait $!"#,
    );
}

fn programs_have_agents_of_their_own(desk: &mut Desk) {
    let script = |host: &str| {
        let program = mads();
        format!(
            "{host} {program} serve >log & await grep -q serving log; {program} $(lid {host}); kill $!"
        )
    };
    on_one_host(desk, "", &script("env"));
    in_cluster(desk, "", &script("softverbs on node3 --"));
}

fn a_mad_from_another_partition_is_dropped_and_counted(desk: &mut Desk) {
    in_cluster(
        desk,
        "--pkey 0x7fff",
        r#"two=$(lid ssh node2); fails perfquery -t 50 $two
           counted() { [ "$(field PkeyViolations smpquery portinfo $two)" -gt 0 ]; }; await counted
           is "$(saquery --src-to-dst $(lid):$two)" ''"#,
    );
}

fn lid(site: &Site) -> String {
    site.start("cat /sys/class/infiniband/sv0/ports/1/lid").succeeds().trim().into()
}

fn hosts_of_an_ip_subnet_find_each_other(pair: &Pair) {
    let Pair { server, client } = pair.with_options("--transport infiniband");
    let mut serving = server.start(&format!("{} serve", mads()));
    serving.prints("serving");
    client.start(&format!("{} {}", mads(), lid(&server))).succeeds();
    // A host that is starved can miss one broadcast.
    wait_until("both hosts are found", || client.start("ibhosts").succeeds().lines().count() == 2);
    let port = client.start(&format!("smpquery portinfo {}", lid(&server))).succeeds();
    assert_mentions(&port, &["Active"]);
    client.start("perfquery -R -a 49151").succeeds();
}

pub fn add_tests(plan: &mut Plan) {
    let needs = [
        Need::Compiler,
        Need::Program("ibnetdiscover"),
        Need::Program("ib_send_bw"),
        Need::Program("mckey"),
    ];
    add_all!(
        plan,
        &needs,
        the_diagnostics_show_one_host_on_a_switch,
        the_diagnostics_show_hosts_on_a_switch_for_each_rail,
        the_diagnostics_show_a_pulled_link,
        perfquery_matches_a_transfer_and_resets_on_one_host,
        perfquery_matches_a_transfer_and_resets,
        the_sa_knows_multicast_groups,
        programs_have_agents_of_their_own,
        a_mad_from_another_partition_is_dropped_and_counted,
    );
    let name = "management::hosts_of_an_ip_subnet_find_each_other";
    Link::Veth.add(plan, name, hosts_of_an_ip_subnet_find_each_other).needs(&needs);
}
