//! Debian's rsocket programs, and plain socket programs under Debian's librspreload.

use std::fs;
use std::sync::LazyLock;

use crate::clients::assert_mentions;
use crate::counters::crossing;
use crate::link::{Link, Pair, free_port};
use crate::plan::{Need, Plan};
use crate::process::{Process, all_succeed};
use crate::site::{Listener, Site};
use crate::stage;

/// Each way: 50 transfers, of a size that wraps the buffers at ever different places.
const TRANSFERS: &str = "-S 70001 -C 10 -I 5";
const BYTES: u64 = 50 * 70001;
/// librspreload makes this in fork mode, and never removes it.
const FORK_SEMAPHORE: &str = "/dev/shm/sem.rsocket_fork";

static PRELOAD: LazyLock<String> = LazyLock::new(|| {
    format!("env LD_PRELOAD=/usr/lib/{}-linux-gnu/rsocket/librspreload.so", std::env::consts::ARCH)
});
static PRELOAD_FOR_FORK: LazyLock<String> =
    LazyLock::new(|| format!("{} RDMAV_FORK_SAFE=1", *PRELOAD));

fn under(wrapper: &'static str, pair: &Pair) -> Pair {
    let wrap = |site: &Site| Site { wrapper, ..site.clone() };
    Pair { server: wrap(&pair.server), client: wrap(&pair.client) }
}

/// A server that does not block never sleeps, but its port shows only once it listens.
fn serve(site: &Site, line: &str, listener: Listener) -> Process {
    let mut server = site.start(line);
    server.reaches("listening", |_| site.has(listener));
    server
}

/// rstream or riostream, which print a row only if every transfer arrived intact.
fn stream(link: Link, pair: &Pair, line: &str, listener: fn(u16) -> Listener) {
    crossing(link, pair, 50, BYTES, |Pair { server, client }| {
        let (port, address) = (free_port(), server.address);
        let line = format!("{line} -p {port} {TRANSFERS}");
        let server = serve(server, &format!("{line} -b {address}"), listener(port));
        for output in all_succeed([server, client.start(&format!("{line} -s {address}"))]) {
            assert_mentions(&output, &["custom "]);
        }
    });
}

fn rstream_forking(link: Link, pair: &Pair) {
    stream(link, &under(&PRELOAD_FOR_FORK, pair), "rstream -T v -T b -T f", Listener::Tcp);
    fs::remove_file(FORK_SEMAPHORE).unwrap();
}

fn rcopy(link: Link, pair: &Pair) {
    let (folder, port) = (stage::scratch(), free_port());
    let [original, copy] = ["original", "copy"].map(|name| folder.path().join(name));
    let bytes: Vec<_> = (0..750_001_u32).flat_map(u32::to_le_bytes).collect();
    fs::write(&original, &bytes).unwrap();
    crossing(link, pair, 3, bytes.len() as u64, |Pair { server, client }| {
        let _server = server.serve(&format!("rcopy -p {port}"), Listener::RdmaCm(port));
        let (from, address, to) = (original.display(), server.address, copy.display());
        client.start(&format!("rcopy {from} {address}:{to} -p {port}")).succeeds();
    });
    assert!(fs::read(copy).unwrap() == bytes, "the copy differs");
}

/// The server never exits, so only the client is counted. Its first datagram goes by UDP.
fn udpong(link: Link, pair: &Pair) {
    crossing(link, pair, 100, 100 * 512, |Pair { server, client }| {
        let (port, address) = (free_port(), server.address);
        let mut serving = server.start(&format!("udpong -T b -p {port} -b {address}"));
        serving.reaches("binding", |_| server.host.open_ports("udp").contains(&port));
        let line = format!("udpong -T b -T e -p {port} -s {address} -C 200 -S 512");
        assert_mentions(&client.start(&line).succeeds(), &["custom "]);
    });
}

fn echo(link: Link, pair: &Pair) {
    let program = stage::compile("tcp-echo", "programs/tcp_echo.c", "");
    crossing(link, &under(&PRELOAD, pair), 2, 2 << 20, |Pair { server, client }| {
        let port = free_port();
        let line = |role| format!("{program} {role} {} {port}", server.address);
        let serving = server.serve(&line("server"), Listener::RdmaCm(port));
        let outputs = all_succeed([serving, client.start(&line("client"))]);
        assert_eq!(outputs, ["1048576 bytes echoed\n"; 2]);
    });
}

fn add_streams(plan: &mut Plan, link: Link, modes: &[(&str, &'static str, &'static str)]) {
    for &(name, program, options) in modes {
        let line = format!("{program} -T v {options}");
        let body = move |pair: &Pair| stream(link, pair, &line, Listener::RdmaCm);
        link.add(plan, &format!("rsockets::{program}_{name}"), body)
            .needs(&[Need::Program(program)])
            .alone();
    }
}

pub fn add_tests(plan: &mut Plan) {
    let modes = [
        ("blocking", "rstream", "-T b"),
        ("blocking", "riostream", "-T b"),
        ("nonblocking", "rstream", "-T n"),
        ("async", "rstream", "-T a"),
        ("small_buffers", "rstream", "-T b -B 2500"),
        ("async", "riostream", "-T a"),
    ];
    for link in [Link::Shm, Link::Veth] {
        add_streams(plan, link, &modes);
        let mut add = |name: &str, body: fn(Link, &Pair), needs: &[Need]| {
            link.add(plan, &format!("rsockets::{name}"), move |pair| body(link, pair))
                .needs(needs)
                .alone();
        };
        add("rstream_forking", rstream_forking, &[Need::Program("rstream"), Need::Root]);
        add("rcopy", rcopy, &[Need::Program("rcopy")]);
        add("udpong", udpong, &[Need::Program("udpong")]);
        add("echo_under_librspreload", echo, &[Need::Program("rstream"), Need::Compiler]);
    }
    for link in [Link::ToRxe, Link::FromRxe] {
        add_streams(plan, link, &modes[..2]);
    }
}
