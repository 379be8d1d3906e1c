//! iWARP: every way of starting a connection, the first-FPDU rule, and captures.

mod bad_input;
mod scripted;

use std::process::Command;

use softverbs_wire::iwarp::{Enhanced, Opcode, Rtr};

use self::scripted::Greeter;
use crate::clients::{assert_mentions, cm_example, rdma_server_and_client, rping};
use crate::conformance::{program, run_case};
use crate::link::{Link, Pair, lone_site};
use crate::plan::{Need, Plan};
use crate::process::Process;
use crate::stage;

const IWARP: &str = "--transport iwarp";

fn with_options(pair: &Pair, server: &str, client: &str) -> Pair {
    Pair { server: pair.server.with_options(server), client: pair.client.with_options(client) }
}

/// Runs `case` under each side's every choice of CRC and markers.
fn every_framing(pair: &Pair, server: &str, client: &str, case: &str) {
    let framings = [("on", "off"), ("on", "on"), ("off", "off"), ("off", "on")]
        .map(|(crc, markers)| format!("--mpa-crc {crc} --mpa-markers {markers}"));
    for (servers, clients) in
        framings.iter().flat_map(|one| framings.iter().map(move |two| (one, two)))
    {
        let pair =
            with_options(pair, &format!("{server} {servers}"), &format!("{client} {clients}"));
        run_case(Link::Iwarp, &pair, program(), case);
    }
}

fn add_pairings(plan: &mut Plan) {
    const SERVER_FIRST: &str = "cm_connect::the_server_may_speak_first";
    const CLIENT_FIRST: &str = "cm_connect::over_ipv4";
    const OLD: &str = "--mpa-revision 1";
    let pairings = [
        ("rtr_send", "", "--mpa-rtr send", SERVER_FIRST),
        ("rtr_write", "", "--mpa-rtr write", SERVER_FIRST),
        ("rtr_read", "", "--mpa-rtr read", SERVER_FIRST),
        ("rtr_picked_by_the_server", "--mpa-rtr read", "", SERVER_FIRST),
        ("no_rtr", "", "--mpa-rtr none", CLIENT_FIRST),
        ("revision_1", OLD, OLD, CLIENT_FIRST),
        ("revision_1_client", "", OLD, CLIENT_FIRST),
        ("revision_1_server", OLD, "", CLIENT_FIRST),
    ];
    for (name, server, client, case) in pairings {
        let body = move |pair: &Pair| every_framing(pair, server, client, case);
        Link::Iwarp.add(plan, &format!("pairings::{name}"), body).needs(&[Need::Compiler]);
    }
}

/// siw takes CRCs and revision 1 when asked, and an empty Write or Read as ready-to-receive.
fn add_siw_pairings(plan: &mut Plan) {
    for rtr in ["write", "read"] {
        Link::ToSiw.add(plan, &format!("pairings::rtr_{rtr}"), move |pair| {
            cm_example(&pair.with_options(&format!("--mpa-rtr {rtr}")), "ucmatose");
        });
    }
    for (name, options) in [("no_crc", "--mpa-crc off"), ("no_rtr", "--mpa-rtr none")] {
        Link::ToSiw.add(plan, &format!("pairings::{name}"), move |pair| {
            rping(&pair.with_options(options), pair.server.address, 3);
        });
    }
    Link::ToSiw.add(plan, "pairings::revision_1", |pair| {
        rdma_server_and_client(&pair.with_options("--mpa-revision 1"));
    });
}

struct Capture(tempfile::TempDir);

impl Capture {
    fn option(&self) -> String {
        format!("--capture {}/iwarp.pcapng", self.0.path().display())
    }

    fn decode(&self, arguments: &[&str]) -> String {
        let mut tshark = Command::new("tshark");
        tshark.arg("-r").arg(self.0.path().join("iwarp.pcapng")).args(arguments);
        // Otherwise payloads are taken for these, and called malformed.
        tshark.args(
            ["rpcordma", "smb_direct", "iser"].map(|name| ["--disable-protocol", name]).concat(),
        );
        // A port may happen to be one that another protocol is known by.
        tshark.args(["-o", "tcp.try_heuristic_first:TRUE", "-o", "tcp.check_checksum:TRUE"]);
        Process::start("tshark".into(), &mut tshark).succeeds()
    }

    /// Checks that every FPDU has a good CRC, and returns the sender and opcode of each.
    fn fpdus(&self) -> Vec<(String, u8)> {
        let fields =
            ["-Y", "iwarp_rdma", "-T", "fields", "-e", "ip.src", "-e", "iwarp_rdma.opcode"];
        let table = self.decode(&fields);
        let rows = table.lines().filter_map(|row| row.split_once("\t0x"));
        let fpdus: Vec<_> =
            rows.map(|(from, code)| (from.into(), u8::from_str_radix(code, 16).unwrap())).collect();
        let details = self.decode(&["-V"]);
        assert_eq!(details.matches("(Good CRC32)").count(), fpdus.len());
        assert!(["Bad CRC32", "Malformed", "incorrect"].iter().all(|flaw| !details.contains(flaw)));
        fpdus
    }
}

fn tshark_decodes(pair: &Pair, options: &str, expected: [usize; 4]) {
    let (capture, pair) = (Capture(stage::scratch()), pair.with_options(options));
    // Both write to the one file, where each packet must appear once.
    rping(&pair.with_options(&capture.option()), pair.server.address, 4);
    let fpdus = capture.fpdus();
    let count = |opcode: Opcode| fpdus.iter().filter(|(_, code)| *code == opcode as u8).count();
    let counts =
        [Opcode::Send, Opcode::ReadRequest, Opcode::ReadResponse, Opcode::Write].map(count);
    assert_eq!(counts, expected);
}

fn tshark_decodes_long_messages(pair: &Pair) {
    let capture = Capture(stage::scratch());
    let pair = with_options(pair, &capture.option(), "");
    run_case(
        Link::Iwarp,
        &pair,
        program(),
        "iwarp::what_has_completed_arrives_although_the_sender_leaves",
    );
    assert_eq!(capture.fpdus().len(), 1 + (8 << 20) / (32 << 10));
}

/// Without a ready-to-receive message, the greeting waits for the client's first FPDU.
fn the_server_holds_its_greeting(pair: &Pair, enhanced: Option<Enhanced>) {
    let capture = Capture(stage::scratch());
    let mut greeter = Greeter::start(pair, &format!("{} --mpa-hold forever", capture.option()));
    let mut client = greeter.connect(enhanced);
    greeter.process.prints("RDMA_CM_EVENT_ESTABLISHED 0");
    client.assert_silence();
    client.send_empty_write();
    client.assert_greeted();
    drop(client);
    greeter.process.prints("DISCONNECTED");
    let order = [(pair.client.address, Opcode::Write), (pair.server.address, Opcode::Send)];
    assert_eq!(capture.fpdus(), order.map(|(from, opcode)| (from.into(), opcode as u8)));
}

fn the_hold_ends_by_default_and_is_explained(pair: &Pair) {
    let mut greeter = Greeter::start(pair, "--explain");
    let mut client = greeter.connect(None);
    client.assert_greeted();
    greeter.process.prints("has waited 1 s: the passive iWARP side speaks first");
}

fn the_device_is_an_rnic(options: &str, atomics: &str) {
    let site = lone_site().with_options(IWARP).with_options(options);
    assert_mentions(&site.start("ibv_devinfo -v").succeeds(), &["iWARP (1)", atomics]);
}

pub fn add_tests(plan: &mut Plan) {
    add_pairings(plan);
    add_siw_pairings(plan);
    bad_input::add_tests(plan);
    let (link, rping_program) = (Link::Iwarp, Need::Program("rping"));
    plan.add("iwarp::clients::rping_on_one_host", || {
        let site = lone_site().with_options(IWARP);
        rping(&Pair { server: site.clone(), client: site }, "127.0.0.1", 10);
    })
    .needs(&[rping_program]);
    plan.add("iwarp::clients::ibv_devinfo", || {
        the_device_is_an_rnic("", "ATOMIC_HCA");
        the_device_is_an_rnic("--rfc7306 off", "ATOMIC_NONE");
    })
    .needs(&[Need::Program("ibv_devinfo")]);

    let decoding = [Need::Program("tshark"), rping_program, Need::Compiler];
    link.add(plan, "capture::plain", |pair| tshark_decodes(pair, "", [16, 4, 4, 4 + 1]))
        .needs(&decoding);
    // Wireshark miscounts an FPDU that ends just where a marker is due. With a Send, none does.
    let markers = "--mpa-markers on --mpa-rtr send";
    link.add(plan, "capture::markers", |pair| tshark_decodes(pair, markers, [16 + 1, 4, 4, 4]))
        .needs(&decoding);
    link.add(plan, "capture::long_messages", tshark_decodes_long_messages).needs(&decoding);
    let client_server = Enhanced { peer_to_peer: false, rtr: Rtr::empty(), ird: 1, ord: 1 };
    for (name, enhanced) in [("revision_1", None), ("revision_2", Some(client_server))] {
        let body = move |pair: &Pair| the_server_holds_its_greeting(pair, enhanced);
        link.add(plan, &format!("hold::{name}"), body).needs(&decoding);
    }
    link.add(plan, "hold::ends_by_default", the_hold_ends_by_default_and_is_explained)
        .needs(&[Need::Compiler]);
}
