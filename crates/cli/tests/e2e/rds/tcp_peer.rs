//! A scripted peer over TCP. Like Linux, it never sends again what TCP has acknowledged.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use rustix::process::Signal;
use softverbs_rds::wire::{
    CONGESTION_MAP, Extension, HEADER_LEN, Header, MAP_LEN, PORT, PROBE_PORT, RETRANSMITTED,
};

use super::failures::{kill_keepers, rds_keepers, stop};
use super::{add, start_solo};
use crate::link::{Link, Pair};
use crate::plan::Plan;
use crate::process::{Process, wait_until, wait_within};

const TIMEOUT: Duration = Duration::from_secs(60);
/// That of a program's first case.
const RDS_PORT: u16 = 4010;

struct PeerLink(TcpStream);

impl PeerLink {
    fn new(stream: TcpStream) -> Self {
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        Self(stream)
    }

    /// The client has the higher address, so it takes a connection from the server's host.
    fn dial(pair: &Pair) -> Self {
        let stream = pair.server.host.inside(|| TcpStream::connect((pair.client.address, PORT)));
        let mut this = Self::new(stream.unwrap());
        this.put(Header { flags: CONGESTION_MAP, ..Header::default() }, &[0; MAP_LEN]);
        this
    }

    fn put(&mut self, header: Header, data: &[u8]) {
        let header = Header { len: data.len() as u32, ..header };
        self.0.write_all(&[&header.to_bytes(), data].concat()).unwrap();
    }

    fn send(&mut self, sequence: u64, flags: u8, text: &str) {
        let header = Header { sequence, flags, ..Header::default() };
        self.put(Header { source: 5000, destination: RDS_PORT, ..header }, text.as_bytes());
    }

    /// A probe from `PROBE_PORT`, or from port 0 the answer to one.
    fn probe(&mut self, source: u16, (sequence, flags): (u64, u8), generation: u32) {
        let (destination, extension) =
            (PROBE_PORT - source, Extension::Probe { paths: 8, generation });
        self.put(
            Header { sequence, flags, source, destination, extension, ..Header::default() },
            &[],
        );
    }

    /// Skips to the next frame that is wanted.
    fn expect(&mut self, is_wanted: impl Fn(&Header, &[u8]) -> bool) -> Header {
        loop {
            let mut bytes = [0; HEADER_LEN];
            self.0.read_exact(&mut bytes).unwrap();
            let (header, _) = Header::parse(&bytes).unwrap();
            let mut data = vec![0; header.len as usize];
            self.0.read_exact(&mut data).unwrap();
            if is_wanted(&header, &data) {
                return header;
            }
        }
    }

    fn await_acknowledgement(&self) {
        wait_until("TCP's acknowledgement", || {
            let mut unacknowledged: libc::c_int = 0;
            // SAFETY: the request stores one `int`.
            unsafe { libc::ioctl(self.0.as_raw_fd(), libc::TIOCOUTQ, &raw mut unacknowledged) };
            unacknowledged == 0
        });
    }

    /// Ends it once the keeper has dealt with all that was sent.
    fn end(mut self) {
        self.0.shutdown(std::net::Shutdown::Write).unwrap();
        let _ = self.0.read_to_end(&mut Vec::new());
    }
}

fn printer(pair: &Pair) -> Process {
    let mut printer = start_solo(&pair.client, pair.server.address, "--tcp print_messages");
    printer.prints("waiting");
    printer
}

#[track_caller]
fn expect_printed(mut printer: Process, texts: &str) {
    let output = printer.succeeds();
    assert!(output.contains(&format!("waiting\n{texts}print_messages: passed")), "{output}");
}

/// After each restart the peer's first link has broken unheard, so all is marked as retransmitted.
fn a_restarted_peer_is_known_by_its_generation(pair: &Pair) {
    const AGAIN: u8 = RETRANSMITTED;
    let printer = printer(pair);
    let mut link = PeerLink::dial(pair);
    link.probe(PROBE_PORT, (1, 0), 111);
    link.send(2, 0, "a");
    link.send(3, 0, "b");
    let answer = link.expect(|header, _| header.destination == PROBE_PORT);
    assert!(matches!(answer.extension, Extension::Probe { paths: 1, .. }));
    link.end();

    // It has not restarted.
    let mut link = PeerLink::dial(pair);
    link.probe(PROBE_PORT, (1, AGAIN), 111);
    link.send(3, AGAIN, "b");
    link.send(4, AGAIN, "c");
    link.end();

    // Its probe comes first.
    let mut link = PeerLink::dial(pair);
    link.probe(PROBE_PORT, (1, AGAIN), 222);
    link.send(2, AGAIN, "d");
    link.end();

    // Its probe comes behind a message.
    let mut link = PeerLink::dial(pair);
    link.send(1, AGAIN, "e");
    link.probe(PROBE_PORT, (2, AGAIN), 333);
    link.end();

    // It has to be asked.
    let mut link = PeerLink::dial(pair);
    link.send(1, AGAIN, "f");
    link.expect(|header, _| header.source == PROBE_PORT);
    link.probe(0, (2, 0), 444);
    link.end();

    // It does not answer, and so counts as the same.
    let mut link = PeerLink::dial(pair);
    link.send(1, AGAIN, "f");
    link.send(3, AGAIN, "");
    expect_printed(printer, "<a><b><c><d><e><f>");
}

/// The keeper is stopped, so its death finds messages in a link and in one that is not yet accepted.
fn what_tcp_has_acknowledged_outlives_the_keeper(pair: &Pair) {
    let printer = printer(pair);
    let mut link = PeerLink::dial(pair);
    link.probe(PROBE_PORT, (1, 0), 111);
    link.expect(|header, _| header.destination == PROBE_PORT);
    let [keeper] = rds_keepers(&pair.client)[..] else { panic!("there is not one keeper") };
    stop(keeper);
    link.send(2, 0, "a");
    link.await_acknowledgement();
    drop(link);
    let mut link = PeerLink::dial(pair);
    link.send(2, RETRANSMITTED, "a");
    link.send(3, 0, "b");
    link.send(4, 0, "");
    link.await_acknowledgement();
    kill_keepers(&pair.client);
    expect_printed(printer, "<a><b>");
}

fn a_peer_that_ignores_congestion_is_held_back(pair: &Pair) {
    /// In MiB, the most that a keeper holds for a socket.
    const BOUND: u64 = 256;
    const MESSAGES: u64 = BOUND + 50;
    let (printer, sent) = (printer(pair), AtomicU64::new(0));
    stop(printer.pid());
    let mut link = PeerLink::dial(pair);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for sequence in 1..=MESSAGES {
                let text = format!("{sequence}");
                link.send(sequence, 0, &(text.clone() + &"\0".repeat((1 << 20) - text.len())));
                sent.store(sequence, SeqCst);
            }
            link.send(MESSAGES + 1, 0, "");
        });
        let mut seen = (0, Instant::now());
        wait_until("the peer to be held back", || {
            if sent.load(SeqCst) != seen.0 {
                seen = (sent.load(SeqCst), Instant::now());
            }
            seen.0 >= BOUND && seen.1.elapsed() > Duration::from_millis(300)
        });
        printer.signal(Signal::CONT);
        assert!(seen.0 < MESSAGES);
    });
    expect_printed(printer, &(1..=MESSAGES).map(|it| format!("<{it}>")).collect::<String>());
}

/// The peer never takes the first link, so the message is still unacknowledged when a program with
/// other settings comes.
fn a_keeper_that_makes_way_hands_its_messages_on(pair: &Pair) {
    let address = pair.client.address;
    let listener = pair.client.host.inside(|| TcpListener::bind((address, PORT))).unwrap();
    listener.set_nonblocking(true).unwrap();
    let next_message = || {
        let mut link = PeerLink::new(wait_within(TIMEOUT, "a link", || listener.accept().ok()).0);
        (link.expect(|_, data| data == b"wake up"), link)
    };
    start_solo(&pair.server, address, "--tcp send_and_go").succeeds();
    let ((first, _link), old) = (next_message(), rds_keepers(&pair.server));
    let _newcomer = start_solo(&pair.server.with_options("--no-shm"), address, "--tcp hold_a_port");
    let (second, _) = next_message();
    assert_eq!((second.sequence, second.flags), (first.sequence, RETRANSMITTED));
    assert!(rds_keepers(&pair.server).iter().any(|keeper| !old.contains(keeper)));
}

pub fn add_tests(plan: &mut Plan) {
    let tests: [(_, fn(&Pair)); _] = [
        (
            "a_restarted_peer_is_known_by_its_generation",
            a_restarted_peer_is_known_by_its_generation,
        ),
        (
            "what_tcp_has_acknowledged_outlives_the_keeper",
            what_tcp_has_acknowledged_outlives_the_keeper,
        ),
        (
            "a_peer_that_ignores_congestion_is_held_back",
            a_peer_that_ignores_congestion_is_held_back,
        ),
        (
            "a_keeper_that_makes_way_hands_its_messages_on",
            a_keeper_that_makes_way_hands_its_messages_on,
        ),
    ];
    tests.into_iter().for_each(|(name, test)| add(plan, Link::Veth, name, test));
}
