//! iWARP between hosts: strangers on the listening port, and captures.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use crate::clients::assert_mentions;
use crate::link::{Link, Pair, free_port};
use crate::plan::{Need, Plan};
use crate::process::all_succeed;
use crate::site::Listener;
use crate::wire::dissect_rping;

/// A stranger says `greeting` and no more. It must be turned away, and a real client then served.
fn turns_away(pair: &Pair, greeting: &[u8]) {
    let (address, port) = (pair.server.address, free_port());
    let line = format!("rping -V -C 3 -a {address} -p {port}");
    let server = pair.server.serve(&format!("{line} -s"), Listener::RdmaCm(port));
    let mut stranger = pair.client.host.inside(|| TcpStream::connect((address, port)).unwrap());
    stranger.write_all(greeting).unwrap();
    stranger.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
    if let Err(error) = stranger.read_to_end(&mut Vec::new()) {
        assert_eq!(error.kind(), ErrorKind::ConnectionReset, "the connection stayed open");
    }
    all_succeed([server, pair.client.start(&format!("{line} -c"))]);
}

fn wireshark_decodes_a_capture(pair: &Pair) {
    let [all, details] = dissect_rping(pair, ["", "-O iwarp_mpa"]);
    assert_mentions(&all, &["MPA Request", "MPA Reply", "Send", "Read Request", "Write"]);
    assert_mentions(&details, &["Good CRC32"]);
    assert!(!details.contains("Bad CRC32") && !all.contains("Malformed"));
}

pub fn add_tests(plan: &mut Plan) {
    let rping = Need::Program("rping");
    let strangers: [(&str, &[u8]); 3] = [
        ("a_web_client", b"GET / HTTP/1.1\r\nHost: example.org\r\n\r\n"),
        ("oversized_private_data", b"MPA ID Req Frame\x40\x01\xff\xff"),
        ("a_silent_client", b""),
    ];
    for (name, greeting) in strangers {
        Link::Iwarp
            .add(plan, &format!("stream::turns_away_{name}"), move |pair| {
                turns_away(pair, greeting)
            })
            .needs(&[rping]);
    }
    Link::Iwarp
        .add(plan, "stream::wireshark_decodes_a_capture", wireshark_decodes_a_capture)
        .needs(&[rping, Need::Program("tshark")]);
}
