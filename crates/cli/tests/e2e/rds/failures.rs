//! Keepers that die or end, and peers that make no sense.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use rustix::net::{AddressFamily, SocketAddrUnix, SocketType, connect, socket};
use rustix::process::{Pid, Signal, kill_process};

use super::{command_lines, start_solo};
use crate::link::{Link, Pair};
use crate::plan::{Need, Plan};
use crate::process::{Process, all_succeed, wait_until};
use crate::site::{Listener, Site};

const TCP_PORT: u16 = 16385;

fn waiter(site: &Site, options: &str) -> Process {
    let mut waiter = start_solo(site, site.address, &format!("{options} wait_for_a_message"));
    waiter.prints("waiting");
    waiter
}

fn keepers(site: &Site) -> Vec<Pid> {
    let all = site.host.processes().into_iter();
    all.filter(|(_, name)| name.starts_with("softverbs-keep")).map(|(pid, _)| pid).collect()
}

/// Those that have served a client, and so have mapped memory of RDS.
pub fn rds_keepers(site: &Site) -> Vec<Pid> {
    let maps = |pid: &Pid| std::fs::read_to_string(format!("/proc/{}/maps", pid.as_raw_pid()));
    let is_of_rds = |pid: &Pid| maps(pid).is_ok_and(|maps| maps.contains("memfd:softverbs-rds"));
    keepers(site).into_iter().filter(is_of_rds).collect()
}

/// Returns once all its threads have stopped.
pub fn stop(process: Pid) {
    kill_process(process, Signal::STOP).unwrap();
    let is_stopped = |thread: std::fs::DirEntry| {
        std::fs::read_to_string(thread.path().join("stat")).is_ok_and(|stat| stat.contains(") T "))
    };
    let threads = format!("/proc/{}/task", process.as_raw_pid());
    wait_until("a stop", || std::fs::read_dir(&threads).unwrap().flatten().all(is_stopped));
}

fn kill(site: &Site, victims: &[Pid]) {
    victims.iter().for_each(|&pid| _ = kill_process(pid, Signal::KILL));
    wait_until("the keepers to die", || !keepers(site).iter().any(|pid| victims.contains(pid)));
}

/// The keeper of the wire dies too.
pub fn kill_keepers(site: &Site) {
    kill(site, &keepers(site));
}

/// Runs a case that streams until SIGUSR1, and kills the keepers of `victims` in turn. Two of three
/// kills come while messages flow, and the third while a keeper is starting or taking over.
fn stream_across_kills(pair: &Pair, words: &str, victims: &[&Site]) {
    let is_full = std::env::var("SOFTVERBS_FULL").as_deref() == Ok("1");
    let kills = match pair.server.guest_device {
        Some(_) => 5,
        None => victims.len() * if is_full { 300 } else { 12 },
    };
    let (port, lines) = command_lines(pair, words);
    let mut server = pair.server.serve(&lines[0], Listener::Tcp(port));
    let mut client = pair.client.start(&lines[1]);
    client.prints("running");
    for (round, site) in victims.iter().cycle().take(kills).enumerate() {
        if round % 3 != 2 {
            let printed = server.printed();
            server.reaches("more messages", |server| server.printed() > printed + 1);
        }
        wait_until("a keeper", || !rds_keepers(site).is_empty());
        if round % 5 == 4 { kill_keepers(site) } else { kill(site, &rds_keepers(site)) }
    }
    client.signal(Signal::USR1);
    all_succeed([server, client]);
}

/// `helper` starts the next keeper, while the waiter cannot come to it.
fn a_stopped_program_keeps_its_port(pair: &Pair, options: &str, helper_comes_late: bool) {
    let start_helper = || {
        let words = format!("{options} --port 6000 hold_a_port");
        let mut helper = start_solo(&pair.server, pair.server.address, &words);
        helper.prints("waiting");
        helper
    };
    let mut waiter = waiter(&pair.server, options);
    let early = (!helper_comes_late).then(start_helper);
    stop(waiter.pid());
    kill_keepers(&pair.server);
    let _helper = early.unwrap_or_else(start_helper);
    let words = format!("{options} --port 7000 send_and_ping");
    start_solo(&pair.client, pair.server.address, &words).succeeds();
    kill_keepers(&pair.server);
    waiter.signal(Signal::CONT);
    waiter.succeeds();
}

fn a_port_is_free_if_its_program_has_died_with_the_keeper(pair: &Pair) {
    let mut helper = start_solo(&pair.server, pair.server.address, "--port 6000 hold_a_port");
    helper.prints("waiting");
    let mut first = waiter(&pair.server, "");
    stop(first.pid());
    kill_keepers(&pair.server);
    wait_until("another keeper", || !rds_keepers(&pair.server).is_empty());
    first.signal(Signal::KILL);
    first.ends();
    waiter(&pair.server, "");
}

fn a_child_that_changes_its_user_keeps_its_keeper(pair: &Pair) {
    let root = Site { user: 0, ..pair.server.clone() };
    start_solo(&root, root.address, "child_changes_user").succeeds();
}

/// The name by which such a child comes is open to all, so the keeper asks for its anchor.
fn a_stranger_is_not_served(pair: &Pair) {
    let _waiter = waiter(&pair.server, "");
    let names = pair.server.host.unix_listeners();
    let name = names.iter().find(|name| name.contains("/rds-keeper/")).unwrap();
    let socket = pair
        .server
        .host
        .inside(|| socket(AddressFamily::UNIX, SocketType::SEQPACKET, None))
        .unwrap();
    connect(&socket, &SocketAddrUnix::new_abstract_name(&name.as_bytes()[1..]).unwrap()).unwrap();
    let (mut socket, mut answer) = (std::fs::File::from(socket), String::new());
    socket.write_all(br#""Report""#).unwrap();
    socket.read_to_string(&mut answer).unwrap();
    assert_eq!(answer, format!(r#"{{"Err":{}}}"#, libc::EACCES));
}

fn a_message_outlives_its_sender(pair: &Pair) {
    let mut waiter = waiter(&pair.server, "");
    start_solo(&pair.client, pair.server.address, "send_and_go").succeeds();
    waiter.succeeds();
    for site in [&pair.server, &pair.client] {
        wait_until("the keepers to end", || site.host.processes().is_empty());
    }
}

/// The waiter sleeps in `poll` throughout.
fn a_killed_keeper_is_replaced(pair: &Pair) {
    let mut waiter = waiter(&pair.server, "--tcp");
    let old = keepers(&pair.server);
    assert!(!old.is_empty());
    old.iter().for_each(|&pid| kill_process(pid, Signal::KILL).unwrap());
    wait_until("another keeper", || keepers(&pair.server).iter().any(|pid| !old.contains(pid)));
    start_solo(&pair.client, pair.server.address, "--tcp send_and_go").succeeds();
    waiter.succeeds();
}

/// The waiter has the higher address, so it takes a connection from the other.
fn a_malformed_peer_loses_its_connection(pair: &Pair) {
    let mut waiter = waiter(&pair.client, "--tcp");
    let mut too_long = [0; 48];
    too_long[16] = 0x7f;
    for header in [too_long, [0x55; 48]] {
        let mut stream = pair
            .server
            .host
            .inside(|| TcpStream::connect((pair.client.address, TCP_PORT)))
            .unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        stream.write_all(&header).unwrap();
        let ending = stream.read_to_end(&mut Vec::new()).map_err(|error| error.kind());
        assert!(matches!(ending, Ok(_) | Err(std::io::ErrorKind::ConnectionReset)), "{ending:?}");
    }
    start_solo(&pair.server, pair.client.address, "--tcp send_and_go").succeeds();
    waiter.succeeds();
}

/// Linux refuses a link while it is still ending the last, after its TCP has acknowledged data.
fn a_refused_link_loses_no_message(pair: &Pair) {
    let address = pair.client.address;
    let listener = pair.client.host.inside(|| TcpListener::bind((address, TCP_PORT))).unwrap();
    listener.set_nonblocking(true).unwrap();
    let mut sender = start_solo(&pair.server, address, "--tcp send_and_go");
    for _link in 0..2 {
        let mut accepted = None;
        wait_until("a link", || {
            accepted = listener.accept().ok();
            accepted.is_some()
        });
        let (mut stream, _) = accepted.unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        let (mut carried, mut chunk) = (Vec::new(), [0; 4096]);
        while !carried.ends_with(b"wake up") {
            let len = stream.read(&mut chunk).unwrap();
            assert_ne!(len, 0, "the link ended without the message");
            carried.extend(&chunk[..len]);
        }
    }
    sender.succeeds();
}

fn status_shows_connections(pair: &Pair) {
    let _waiter = waiter(&pair.server, "");
    start_solo(&pair.client, pair.server.address, "ping").succeeds();
    let status = pair.server.start("softverbs status --json").succeeds();
    let status: String = status.split_whitespace().collect();
    assert!(status.contains(&format!(r#""remote":"{}""#, pair.client.address)), "{status}");
}

/// These tests find their keepers by the namespace.
fn add(plan: &mut Plan, link: Link, name: &str, body: impl FnOnce(&Pair) + Send + 'static) {
    link.add(plan, &format!("rds::{name}"), body).needs(&[Need::Compiler, Need::Root]);
}

pub fn add_tests(plan: &mut Plan) {
    let streams = [
        (Link::Shm, "", ""),
        (Link::Veth, "", ""),
        (Link::Veth, "_over_tcp", "--tcp"),
        (Link::ToRxe, "", ""),
        (Link::ToRxe, "_over_tcp", "--tcp"),
    ];
    for (link, suffix, options) in streams {
        add(plan, link, &format!("exactly_once_across_kills{suffix}"), move |pair| {
            let ours =
                [&pair.client, &pair.server].into_iter().filter(|it| it.guest_device.is_none());
            stream_across_kills(pair, &format!("{options} stream"), &Vec::from_iter(ours));
        });
        if !link.has_kernel_peer() {
            add(plan, link, &format!("a_stopped_program_keeps_its_port{suffix}"), move |pair| {
                a_stopped_program_keeps_its_port(pair, options, false);
                // Under Yama, a keeper cannot take the anchor from a stopped program.
                let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope");
                if scope.is_err() || scope.is_ok_and(|scope| scope.trim() == "0") {
                    a_stopped_program_keeps_its_port(pair, options, true);
                } else {
                    crate::summary::skip("kernel.yama.ptrace_scope=0 for their second half")
                        .unwrap();
                }
            });
        }
    }
    add(plan, Link::Veth, "writes_are_reported_once_across_kills", |pair| {
        stream_across_kills(pair, "stream_of_writes", &[&pair.client])
    });
    add(
        plan,
        Link::Shm,
        "a_port_is_free_if_its_program_has_died_with_the_keeper",
        a_port_is_free_if_its_program_has_died_with_the_keeper,
    );
    add(
        plan,
        Link::Shm,
        "a_child_that_changes_its_user_keeps_its_keeper",
        a_child_that_changes_its_user_keeps_its_keeper,
    );
    add(plan, Link::Shm, "a_stranger_is_not_served", a_stranger_is_not_served);
    add(plan, Link::Veth, "a_message_outlives_its_sender", a_message_outlives_its_sender);
    add(plan, Link::Veth, "a_killed_keeper_is_replaced", a_killed_keeper_is_replaced);
    add(
        plan,
        Link::Veth,
        "a_malformed_peer_loses_its_connection",
        a_malformed_peer_loses_its_connection,
    );
    add(plan, Link::Veth, "a_refused_link_loses_no_message", a_refused_link_loses_no_message);
    add(plan, Link::Veth, "status_shows_connections", status_shows_connections);
}
