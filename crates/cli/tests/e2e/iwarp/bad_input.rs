//! A peer's mistake ends its own connection and nothing else.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use softverbs_wire::Key;
use softverbs_wire::iwarp::{Cause, Header, Opcode};

use super::scripted::{Client, Greeter, PEER_TO_PEER, assert_closes, fpdu};
use super::with_options;
use crate::clients::assert_mentions;
use crate::link::{Link, Pair, free_port};
use crate::plan::{Need, Plan};
use crate::process::wait_until;
use crate::site::Listener;

/// Runs `trouble`, and checks that an older connection and a new one are served afterwards.
fn beside_others(pair: &Pair, options: &str, trouble: impl FnOnce(&mut Greeter)) {
    let mut greeter = Greeter::start(pair, options);
    let mut bystander = greeter.established();
    trouble(&mut greeter);
    bystander.assert_served();
    greeter.established().assert_served();
}

fn bad_fpdus_draw_a_terminate(pair: &Pair) {
    fn write(client: &Client, flip: u32) -> Vec<u8> {
        fpdu(Header::tagged(Opcode::Write, Key(client.rkey.0 ^ flip), client.addr, true), b"wrong")
    }
    type Make = fn(&Client) -> Vec<u8>;
    let cases: [(Make, Cause); 5] = [
        (|client| write(client, 0x100), Cause::TAGGED_STAG),
        (|client| [&write(client, 0)[..24], &[0; 4]].concat(), Cause::CRC),
        (|_| vec![0xff; 2], Cause::MARKER_OR_LENGTH),
        (|_| fpdu(Header::untagged(Opcode::Send, 1, 0, true), b"unasked"), Cause::NO_BUFFER),
        // The Terminate must not be lost to a reset, although much is left unread.
        (|client| write(client, 0x100).repeat(100_000), Cause::TAGGED_STAG),
    ];
    beside_others(pair, "", |greeter| {
        for (make, cause) in cases {
            let mut client = greeter.established();
            client.send(&make(&client));
            client.assert_terminated(cause);
        }
        let disconnections = |output: String| output.matches("DISCONNECTED 0").count();
        greeter
            .process
            .reaches("all ends", |process| disconnections(process.output()) == cases.len());
    });
}

fn strangers_are_shut_out(pair: &Pair) {
    let openings: [&[u8]; 5] = [
        b"GET / HTTP/1.1\r\n\r\n",
        b"\n",
        b"MPA ID Rep Frame\x40\x01\x00\x00",
        b"MPA ID Req Frame\x40\x03\x00\x00",
        b"MPA ID Req Frame\x40\x01\x02\x01",
    ];
    beside_others(pair, "--mpa-timeout 600", |greeter| {
        for opening in openings {
            let mut socket = greeter.dial();
            socket.write_all(opening).unwrap();
            assert_closes(&mut socket);
        }
        assert_eq!(greeter.process.output().matches("CONNECT_REQUEST").count(), 1);
    });
}

fn silent_clients_time_out(pair: &Pair) {
    beside_others(pair, "--mpa-timeout 2", |greeter| {
        let (silent, mut halting) = (greeter.dial(), greeter.dial());
        halting.write_all(b"MPA ID Req").unwrap();
        let never_ready = greeter.connect(PEER_TO_PEER).socket;
        [silent, halting, never_ready].iter_mut().for_each(assert_closes);
        greeter.process.prints(&format!("DISCONNECTED -{}", libc::ETIMEDOUT));
    });
}

fn half_open_connections_are_bounded(pair: &Pair) {
    beside_others(pair, "--mpa-timeout 600", |greeter| {
        let crowd: Vec<_> = (0..300).map(|_| greeter.dial()).collect();
        for mut socket in &crowd {
            socket.write_all(b"M").unwrap();
            socket.set_nonblocking(true).unwrap();
        }
        let is_open = |socket: &&TcpStream| {
            socket.peek(&mut [0]).is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock)
        };
        wait_until("all but 64 to be closed", || crowd.iter().filter(is_open).count() == 64);
        greeter.established().assert_served();
    });
}

/// What rping says when a server answers each request with `reply`, or with nothing.
fn rping_against(pair: &Pair, reply: &[u8], closes: bool) -> (String, Vec<u8>) {
    let address = (pair.server.address, free_port());
    let listener = pair.server.host.inside(|| TcpListener::bind(address).unwrap());
    listener.set_nonblocking(true).unwrap();
    let line = format!("rping -c -C 1 -a {} -p {}", address.0, address.1);
    let mut client = pair.client.with_options("--mpa-timeout 2").start(&line);
    let (mut kept, mut revisions) = (Vec::new(), Vec::new());
    wait_until("rping to give up", || {
        if let Ok((mut socket, _)) = listener.accept() {
            let mut request = [0; 20];
            socket.read_exact(&mut request).unwrap();
            revisions.push(request[17]);
            socket.write_all(reply).unwrap();
            kept.extend((!closes).then_some(socket));
        }
        client.status().is_some()
    });
    (client.output(), revisions)
}

fn bad_servers_are_reported(pair: &Pair) {
    let cases: [(&[u8], bool, &str, &[u8]); 4] = [
        (b"SSH-2.0-x\r\n", false, "CONNECT_ERROR, error -71", &[2]),
        (b"", false, "UNREACHABLE, error -110", &[2]),
        (b"", true, "REJECTED, error -104", &[2, 1]),
        (
            b"MPA ID Rep Frame\x50\x02\x00\x04\x00\x01\x01\x00",
            false,
            "CONNECT_ERROR, error -12",
            &[2],
        ),
    ];
    for (reply, closes, complaint, revisions) in cases {
        let (output, seen) = rping_against(pair, reply, closes);
        assert_mentions(&output, &[complaint]);
        assert_eq!(seen, revisions);
    }
}

fn sides_with_no_rtr_in_common_part(pair: &Pair) {
    let (pair, port) = (with_options(pair, "--mpa-rtr read", "--mpa-rtr send"), free_port());
    let common = format!("-C 1 -a {} -p {port}", pair.server.address);
    let mut server = pair.server.serve(&format!("rping -s {common}"), Listener::RdmaCm(port));
    pair.client.start(&format!("rping -c {common}")).prints("CONNECT_ERROR, error -71");
    server.prints("DISCONNECT EVENT");
}

pub fn add_tests(plan: &mut Plan) {
    type Body = fn(&Pair);
    let tests: [(&str, Body); 6] = [
        ("bad_fpdus_draw_a_terminate", bad_fpdus_draw_a_terminate),
        ("strangers_are_shut_out", strangers_are_shut_out),
        ("silent_clients_time_out", silent_clients_time_out),
        ("half_open_connections_are_bounded", half_open_connections_are_bounded),
        ("bad_servers_are_reported", bad_servers_are_reported),
        ("sides_with_no_rtr_in_common_part", sides_with_no_rtr_in_common_part),
    ];
    for (name, body) in tests {
        Link::Iwarp
            .add(plan, &format!("bad_input::{name}"), body)
            .needs(&[Need::Compiler, Need::Program("rping")]);
    }
}
