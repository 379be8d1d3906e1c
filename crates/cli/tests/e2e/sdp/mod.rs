//! `AF_SDP` and `--sdp`. The latter falls back to TCP in silence, so tests check the counters too.

mod failures;
mod programs;

use std::fs;

use tempfile::TempDir;

use crate::clients::assert_mentions;
use crate::counters::crossing;
use crate::link::{Link, Pair, free_port};
use crate::plan::{Need, Plan, Test};
use crate::process::{Process, all_succeed};
use crate::site::Listener;
use crate::stage;

const PYTHON: Need = Need::Program("python3");
/// What two blocks of sdp_stream.py hold.
const TWO_BLOCKS: u64 = 303_000;

/// One of our Python programs, where every user can read it.
struct Script {
    line: String,
    _folder: TempDir,
}

impl Script {
    fn new(name: &str) -> Self {
        let folder = stage::scratch();
        for name in [name, "sdp_fixture.py"] {
            fs::copy(stage::sources().join("programs").join(name), folder.path().join(name))
                .unwrap();
        }
        Self { line: format!("python3 -B {}", folder.path().join(name).display()), _folder: folder }
    }

    /// The receiver and the sender of sdp_stream.py.
    fn stream(&self, Pair { server, client }: &Pair, blocks: u32) -> [Process; 2] {
        let port = free_port();
        let line = |role| format!("{} {role} {} {port} {blocks}", self.line, server.address);
        [server.serve(&line("receive"), Listener::Tcp(port)), client.start(&line("send"))]
    }
}

fn moved(pair: &Pair) -> Pair {
    pair.with_options("--sdp *")
}

fn stream_whole(pair: &Pair, blocks: u32) -> [String; 2] {
    let outputs = all_succeed(Script::new("sdp_stream.py").stream(pair, blocks));
    outputs.iter().for_each(|it| assert_mentions(it, &[&format!("{blocks} blocks in all")]));
    outputs
}

fn cases(pair: &Pair, family: &str) {
    passes(pair, "sdp_cases.py", family);
}

/// These check for themselves that their sockets have left TCP.
fn process_cases(pair: &Pair, family: &str) {
    passes(pair, "sdp_processes.py", family);
}

fn passes(pair: &Pair, script: &str, family: &str) {
    let script = Script::new(script);
    let output = pair.server.start(&format!("{} {family}", script.line)).succeeds();
    assert_mentions(&output, &["\nOK\n"]);
}

fn exiting_ends_a_stream_well(pair: &Pair) {
    let (program, port) = (stage::compile("sdp-exit", "programs/sdp_exit.c", ""), free_port());
    let output = crossing(Link::Shm, &moved(pair), 3, 1000, |Pair { server, client }| {
        let mut serving = server.serve(&format!("{program} serve {port}"), Listener::Tcp(port));
        for way in ["handler", "stdio", "signal", "at_once"] {
            client.start(&format!("{program} {way} {port}")).succeeds();
        }
        serving.succeeds()
    });
    assert_eq!(output, "7 bytes, then the end\n".repeat(2) + &"others, then the end\n".repeat(2));
}

fn a_handler_can_exit_while_sockets_are_set_up(pair: &Pair) {
    let program = stage::compile("sdp-exit", "programs/sdp_exit.c", "");
    moved(pair).server.start(&format!("{program} setting_up {}", free_port())).succeeds();
}

fn wireshark_decodes(pair: &Pair) {
    let folder = stage::scratch();
    let file = folder.path().join("sdp.pcapng");
    let Pair { server, client } = moved(pair);
    let client = client.with_options(&format!("--capture {}", file.display()));
    stream_whole(&Pair { server, client }, 2);
    let view = |filter: &str, fields: &[&str]| {
        let fields = fields.iter().map(|it| format!(" -e infiniband_sdp.{it}")).collect::<String>();
        // It knows a Hello only on a second pass.
        let line = format!("tshark -2 -r {} -Y '{filter}' -T fields{fields}", file.display());
        pair.client.host.run(&format!("{line} 2>/dev/null"))
    };
    let hello = ["bsdh.mid", "bsdh.bufs", "hh.majv", "hh.ipv", "hh.localrcvsz"];
    assert_eq!(view("infiniband.cm.req", &hello), "0x00\t32\t0x02\t0x04\t32784\n");
    assert_eq!(view("infiniband.cm.rep", &hello[..2]), "0x01\t32\n");
    // It looks for a header in every packet, and only those that begin a Send have one.
    let sends = view("infiniband.bth.opcode in {0, 4}", &["bsdh.mid", "bsdh.len"]);
    let [src_avail, data, dis_conn] = ["0xfe\t96\n", "0xff\t", "0x02\t16\n"];
    assert_mentions(&sends, &[src_avail, data, dis_conn]);
}

fn a_bad_rule_is_refused(pair: &Pair) {
    let refusals = [("--sdp *:http", "a port is not"), ("--sdp * --transport iwarp", "iWARP")];
    for (options, reason) in refusals {
        let mut process = pair.server.with_options(options).start("echo started");
        assert!(!process.ends().success() && !process.output().contains("started"));
        assert_mentions(&process.output(), &["--sdp", reason]);
    }
}

/// Adds a test that needs a namespace, as these programs listen on every address.
fn add<'p>(
    plan: &'p mut Plan,
    link: Link,
    name: &str,
    body: impl FnOnce(&Pair) + Send + 'static,
) -> &'p mut Test {
    link.add(plan, &format!("sdp::{name}"), body).needs(&[Need::Root, PYTHON])
}

pub fn add_tests(plan: &mut Plan) {
    let shm = Link::Shm;
    add(plan, shm, "the_cases_hold_on_linux", |pair| cases(pair, "tcp"));
    for link in [shm, Link::NoShm] {
        let crossed =
            move |pair: &Pair, family| crossing(link, pair, 200, 15 << 20, |it| cases(it, family));
        add(plan, link, "the_cases_hold_on_af_sdp", move |pair| crossed(pair, "sdp"))
            .long_if(link != shm);
        add(plan, link, "the_cases_hold_when_moved", move |pair| crossed(&moved(pair), "tcp"))
            .long_if(link != shm);
    }
    add(plan, shm, "the_process_cases_hold_on_linux", |pair| process_cases(pair, "tcp"));
    for link in [shm, Link::NoShm] {
        add(plan, link, "the_process_cases_hold_when_moved", |it| process_cases(&moved(it), "tcp"));
    }
    for link in [shm, Link::NoShm, Link::Iwarp] {
        add(plan, link, "the_process_cases_hold_on_af_sdp", |pair| process_cases(pair, "sdp"))
            .long_if(link == Link::NoShm);
    }
    for link in [shm, Link::Seccomp, Link::TwoUsers, Link::Veth] {
        add(plan, link, "exiting_sends_the_rest", move |pair| {
            crossing(link, &moved(pair), 20, 10 * TWO_BLOCKS, |pair| stream_whole(pair, 20));
        });
    }
    add(plan, shm, "exiting_ends_a_stream_well", exiting_ends_a_stream_well)
        .needs(&[Need::Compiler]);
    let name = "a_handler_can_exit_while_sockets_are_set_up";
    add(plan, shm, name, a_handler_can_exit_while_sockets_are_set_up).needs(&[Need::Compiler]);
    add(plan, Link::Veth, "wireshark_decodes", wireshark_decodes).needs(&[Need::Program("tshark")]);
    add(plan, shm, "a_bad_rule_is_refused", a_bad_rule_is_refused);
    programs::add_tests(plan);
    failures::add_tests(plan);
}
