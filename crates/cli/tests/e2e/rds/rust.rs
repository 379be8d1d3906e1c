//! The Rust interface. This program runs each side, under another name, and is its own keeper.

use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::process::ExitCode;
use std::sync::Once;
use std::sync::atomic::Ordering::Acquire;
use std::time::Duration;

use softverbs_rds::{
    Atomic, Cookie, KeyUse, LinkState, Memory, Message, Operation, Received, Report, Socket,
    Status, Transport,
};

use crate::link::{Link, Pair};
use crate::plan::Plan;
use crate::process::{all_succeed, wait_until};
use crate::stage;

const PROGRAM: &str = "rds-rust";
const MESSAGES: u32 = 100_000;
const RESETS: u32 = 50;

/// A socket that is connected to the other side's.
struct Side {
    socket: Socket,
    is_client: bool,
    other: IpAddr,
}

impl Side {
    fn say(&self, text: &[u8]) {
        self.socket.send(&Message::new(text)).unwrap();
    }

    #[track_caller]
    fn hear(&self, text: &[u8]) -> Option<Cookie> {
        let mut buffer = [0; 16];
        let datagram = self.socket.receive_message(&mut buffer).unwrap();
        assert_eq!(&buffer[..datagram.len], text);
        datagram.cookie
    }

    fn exchange(&self, text: &[u8]) {
        if self.is_client {
            self.say(text);
            self.hear(text);
        } else {
            self.hear(text);
            self.say(text);
        }
    }

    fn perform(&self, operation: Operation) -> Status {
        self.socket.send(&Message::new(b"").with(operation.notify().token(7))).unwrap();
        match self.socket.receive(&mut [], Duration::from_secs(60)).unwrap() {
            Received::Notification(it) if it.token == 7 => it.status,
            other => panic!("{other:?}"),
        }
    }

    fn reset(&self) {
        wait_until("the connection", || {
            Report::take().unwrap().connections[0].state == LinkState::Up
        });
        self.socket.reset_connection(self.other).unwrap();
    }
}

/// Each side breaks the connection in turn, with messages in flight.
fn resets(side: &Side) {
    // Data can overtake the RTU, so a link is sure to be counted only once a side has sent by it.
    // The two sides therefore exchange a message on the first link, and on the last.
    let period = MESSAGES / RESETS;
    side.exchange(b"start");
    for number in 0..MESSAGES {
        if side.is_client {
            side.say(&number.to_be_bytes())
        } else {
            _ = side.hear(&number.to_be_bytes())
        }
        if number % period == period / 2 && side.is_client == (number / period).is_multiple_of(2) {
            side.reset();
        }
        // So that no two resets hit the same link.
        if number % period == period - 1 {
            if side.is_client { _ = side.hear(b"next") } else { side.say(b"next") }
        }
    }
    side.exchange(b"end");
    let connects = Report::take().unwrap().connections[0].connects;
    assert!(connects > RESETS.into(), "{connects} connects");
}

fn silent(side: &Side) {
    const ROUNDS: u64 = 200;
    let memory = Memory::new(8192).unwrap();
    let (data, flag) = (memory.slice(0..8184), memory.slice(8184..8192));
    if side.is_client {
        side.say(b"ready");
        let cookie = side.hear(b"key").unwrap();
        for round in 1..=ROUNDS {
            data.write_at(0, &round.to_ne_bytes().repeat(1023));
            flag.write_at(0, &round.to_ne_bytes());
            let write = Operation::write(&memory, cookie, 0).silent();
            side.socket.send(&Message::new(b"").with(write)).unwrap();
        }
        let add = Operation::atomic(Atomic::fetch_add(1), &flag, cookie, 8184);
        assert_eq!(side.perform(add.silent()), Status::Success);
        assert_eq!(flag.word(0).load(Acquire), ROUNDS);
        side.hear(b"synced");
        assert_eq!(side.perform(Operation::read(&flag, cookie, 8184)), Status::Success);
        assert_eq!(flag.word(0).load(Acquire), ROUNDS + 1);
        side.hear(b"used");
        assert_eq!(side.perform(Operation::write(&flag, cookie, 0)), Status::RemoteError);
        return side.say(b"end");
    }
    let key = side.socket.register(&memory, KeyUse::Once).unwrap();
    side.hear(b"ready");
    side.socket.send(&Message::new(b"key").with_cookie(key.cookie())).unwrap();
    while let round @ ..=ROUNDS = flag.word(0).load(Acquire) {
        assert!((0..1023).all(|index| data.word(8 * index).load(Acquire) >= round));
        std::thread::yield_now();
    }
    assert!(key.sync().unwrap(), "a silent operation has used the key up");
    assert!(side.socket.try_receive(&mut []).is_err());
    side.say(b"synced");
    side.hear(b"");
    assert!(!key.sync().unwrap());
    side.say(b"used");
    side.hear(b"end");
    assert_eq!(data.to_vec(), ROUNDS.to_ne_bytes().repeat(1023));
}

/// `rds-rust CASE server|client LOCAL PEER`
pub fn run_if_asked() -> Option<ExitCode> {
    let [name, case, role, own, other] = std::env::args().collect::<Vec<_>>().try_into().ok()?;
    name.ends_with(PROGRAM).then_some(())?;
    let (socket, is_client, other) =
        (Socket::new().unwrap(), role == "client", other.parse().unwrap());
    if case.ends_with("tcp") {
        socket.set_transport(Transport::Tcp).unwrap();
    }
    socket.bind_to(SocketAddr::new(own.parse().unwrap(), 4000 + u16::from(is_client))).unwrap();
    socket.connect((other, 4000 + u16::from(!is_client))).unwrap();
    println!("bound");
    let side = Side { socket, is_client, other };
    if case == "silent" {
        silent(&side)
    } else {
        resets(&side)
    }
    Some(ExitCode::SUCCESS)
}

fn run(Pair { server, client }: &Pair, case: &str) {
    static COPIED: Once = Once::new();
    COPIED.call_once(|| {
        _ = fs::copy(std::env::current_exe().unwrap(), stage::folder().join(PROGRAM)).unwrap()
    });
    let mut serving =
        server.start(&format!("{PROGRAM} {case} server {} {}", server.address, client.address));
    serving.prints("bound");
    all_succeed([
        serving,
        client.start(&format!("{PROGRAM} {case} client {} {}", client.address, server.address)),
    ]);
}

pub fn add_tests(plan: &mut Plan) {
    let cases = [
        (Link::Shm, "silent"),
        (Link::Veth, "silent"),
        (Link::Veth, "resets_over_rdma"),
        (Link::Veth, "resets_over_tcp"),
    ];
    for (link, case) in cases {
        link.add(plan, &format!("rds::rust::{case}"), move |pair| run(pair, case));
    }
}
