//! Starting and ending: with few rights, with too few, and with bad options.

use rustix::process::Signal;

use super::add;
use super::lan::lan;
use crate::clients::assert_mentions;
use crate::config::Saved;
use crate::host::Host;
use crate::plan::Plan;
use crate::process::Process;
use crate::site::NOBODY;

/// Runs `line` as nobody, with a /dev/net of its own that has a TUN node of this `mode`, or none.
fn as_nobody(host: &Host, mode: Option<&str>, line: &str) -> Process {
    let node = mode.map_or(":".into(), |mode| format!("mknod -m {mode} /dev/net/tun c 10 200"));
    host.start(&format!(
        "exec unshare --mount sh -ec 'mount -t tmpfs -o mode=755 none /dev/net; {node}
         exec setpriv --reuid={NOBODY} --regid={NOBODY} --clear-groups --pdeathsig=KILL {line}'"
    ))
}

/// `far` starts an interface with 10.0.0.2 in the namespace of the process `$other`.
fn works_in_a_user_namespace(far: &str) {
    let script = Saved::new(format!(
        "ip link set lo up
         unshare --net sleep 90 & other=$!
         while [ \"$(readlink /proc/$other/ns/net)\" = \"$(readlink /proc/$$/ns/net)\" ]; do :; done
         {far} --address 10.0.0.2/24 &
         softverbs ipoib --address 10.0.0.1/24 &
         until ping -c 1 -W 1 -s 65000 10.0.0.2; do sleep 0.05; done
         softverbs status; echo finished; wait"
    ));
    let host = Host::new();
    let mut shell = as_nobody(&host, Some("666"), &format!("unshare -Urn sh -e {}", script.path));
    shell.prints("finished");
    assert_mentions(&shell.output(), &["65008 bytes from 10.0.0.2", "name: ib0"]);
}

#[track_caller]
fn complains(mut process: Process, phrases: &[&str]) {
    assert!(matches!(process.ends().code(), Some(1 | 2)));
    assert_eq!(process.output().lines().count(), 1);
    assert_mentions(&process.output(), phrases);
}

fn what_is_missing_is_named() {
    let (host, line) = (Host::new(), "softverbs ipoib --address 10.0.0.1/24");
    complains(as_nobody(&host, Some("666"), line), &["CAP_NET_ADMIN", "unshare -Urn"]);
    host.clear();
    complains(as_nobody(&host, Some("600"), line), &["/dev/net/tun", "chmod"]);
    host.clear();
    complains(as_nobody(&host, None, line), &["/dev/net/tun", "modprobe tun"]);
}

fn bad_options_are_refused() {
    let [node] = lan(1500);
    let cases = [
        ("--address 10.0.0.1", "10.0.0.1/24"),
        ("--address 10.0.0.1/33", "at most 32 bits"),
        ("--address 198.51.100.9/24", "an address of the fabric"),
        ("--name a-name-that-is-too-long", "cannot name an interface"),
        ("--name \"$(printf 'a\\033b')\"", "\"a\\u{1b}b\""),
        ("--name eth0", "exists already"),
        ("--mode fast", "connected, datagram"),
        ("--on-reject drop", "datagram, error"),
        ("--memory 10K", "memory"),
        ("--memory 99999999999999999G", "such as 128M"),
        ("--max-connections 5000", "0 to 4096"),
        ("--max-neighbours 0", "1 to 16384"),
        ("--idle-timeout NaN", "idle time-out"),
        ("--mtu 1000 --address fd00::1/64", "1280 to 65520"),
        ("--qkey 0x80000000", "Q_Key"),
        ("--group 198.51.100.2", "not a multicast address"),
        ("--peer 198.51.100.2 --peer 2001:db8::2", "2001:db8::2 is not a host"),
        ("--netns /dev/null", "it is not one"),
        ("--transport iwarp", "RoCE"),
    ];
    for (options, phrase) in cases {
        complains(node.host.start(&format!("exec softverbs ipoib {options}")), &[phrase]);
    }
    assert!(!node.host.run("ip link").contains("ib0"));
}

fn it_ends_with_its_interface() {
    let [a, b] = lan(1500);
    let [mut first, mut second] = [a.up(""), b.up("")];
    a.pings(b.ipv4(), 56);
    a.host.run("ip link set ib0 down; ip link set ib0 up");
    a.pings(b.ipv4(), 56);
    first.signal(Signal::TERM);
    first.succeeds();
    assert!(!a.host.run("ip link").contains("ib0"));
    b.shows("the connections to end", |status| status["ipoib"]["connections"] == 0);
    b.host.run("ip link delete ib0");
    assert_eq!(second.ends().code(), Some(1));
    assert_mentions(&second.output(), &["ib0 has been deleted"]);
}

pub fn add_tests(plan: &mut Plan) {
    let by_veth = "ip link add eth0 up type veth peer name eth0 netns $other
         ip address add 198.51.100.1/24 dev eth0
         nsenter -n -t $other sh -ec 'ip address add 198.51.100.2/24 dev eth0; ip link set eth0 up'
         until ip link show eth0 | grep -q 'state UP'; do sleep 0.05; done
         until nsenter -n -t $other ip link show eth0 | grep -q 'state UP'; do sleep 0.05; done
         nsenter -n -t $other softverbs ipoib";
    let by_memory = "softverbs ipoib --netns /proc/$other/ns/net";
    for (name, far) in [("veth", by_veth), ("shared_memory", by_memory)] {
        add(plan, &format!("user_namespace::{name}"), move || works_in_a_user_namespace(far));
    }
    add(plan, "what_is_missing_is_named", what_is_missing_is_named);
    add(plan, "bad_options_are_refused", bad_options_are_refused);
    add(plan, "it_ends_with_its_interface", it_ends_with_its_interface);
}
