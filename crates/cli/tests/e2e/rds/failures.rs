//! Keepers that die or end, and peers that make no sense.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

use super::{add, start_solo};
use crate::link::{Link, Pair};
use crate::plan::Plan;
use crate::process::{Process, wait_until};
use crate::site::Site;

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

pub fn add_tests(plan: &mut Plan) {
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
