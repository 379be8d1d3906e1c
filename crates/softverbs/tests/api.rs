//! The safe API, over connections within this process.

use std::net::SocketAddr;
use std::sync::Once;
use std::time::{Duration, Instant};

use softverbs::{
    Buffer, Completion, CompletionQueue, ConnectOptions, Device, ErrorKind, Operation, Peer,
    ProtectionDomain, QueueSizes, RcQueuePair, RemoteAccess, RemoteRegion, Status, Work,
};

const LIMIT: Option<Duration> = Some(Duration::from_secs(60));

fn device() -> Device {
    static SETTINGS: Once = Once::new();
    // SAFETY: every test begins here, so no other thread is reading the environment.
    SETTINGS.call_once(|| unsafe {
        std::env::set_var("SOFTVERBS_PORT", "127.0.0.1");
        std::env::set_var("SOFTVERBS_FABRIC", format!("api-{}", std::process::id()));
    });
    Device::open_default().unwrap()
}

fn any_port() -> SocketAddr {
    ([127, 0, 0, 1], 0).into()
}

struct End {
    qp: RcQueuePair,
    cq: CompletionQueue,
    domain: ProtectionDomain,
}

impl End {
    fn new() -> Self {
        let device = device();
        let domain = device.create_domain().unwrap();
        let cq = device.create_completion_queue(4).unwrap();
        let qp = domain.create_rc_queue_pair(&cq, &cq, QueueSizes::new(8, 8)).unwrap();
        Self { qp, cq, domain }
    }

    fn buffer(&self, contents: &[u8]) -> Buffer {
        let mut buffer = self.domain.create_buffer(contents.len()).unwrap();
        buffer.copy_from_slice(contents);
        buffer
    }

    fn complete(&mut self, work: impl FnOnce(Buffer) -> Work, contents: &[u8]) -> Completion {
        self.qp.post(work(self.buffer(contents))).unwrap();
        self.cq.wait(LIMIT).unwrap()
    }
}

/// The client and the server, each with what it learnt of the other.
fn connect_with(asked: &ConnectOptions, granted: &ConnectOptions) -> [(End, Peer); 2] {
    let (mut client, mut server) = (End::new(), End::new());
    let mut listener = device().listen(any_port()).unwrap();
    let address = listener.local_address();
    let (of_server, of_client) = std::thread::scope(|scope| {
        let connecting = scope.spawn(|| client.qp.connect(address, asked).unwrap());
        let of_client = server.qp.accept(listener.wait(LIMIT).unwrap(), granted).unwrap();
        (connecting.join().unwrap(), of_client)
    });
    [(client, of_server), (server, of_client)]
}

fn pair() -> [End; 2] {
    connect_with(&ConnectOptions::new(), &ConnectOptions::new()).map(|(end, _)| end)
}

#[test]
fn a_receive_returns_its_buffer_with_the_messages_length() {
    let [mut client, mut server] = pair();
    for message in [&b"hello"[..], b""] {
        server.qp.post(Work::receive(server.buffer(&[0; 64])).with_id(7)).unwrap();
        assert_eq!(&client.complete(Work::send, message).into_result().unwrap()[..], message);
        let received = server.cq.wait(LIMIT).unwrap();
        assert_eq!((received.id(), received.operation()), (7, Operation::Receive));
        let buffer = received.into_result().unwrap();
        assert_eq!((&buffer[..], buffer.capacity()), (message, 64));
    }
}

#[test]
fn one_sided_work_reaches_a_shared_region() {
    let [mut client, server] = pair();
    let all = RemoteAccess::READ | RemoteAccess::WRITE | RemoteAccess::ATOMIC;
    let region = server.domain.create_shared_region(29, all).unwrap();
    let remote = RemoteRegion::from_bytes(region.remote().to_bytes());
    let (word, text) = (remote.slice(0, 8).unwrap(), remote.slice(11, 18).unwrap());

    region.write_at(11, b"written by its own");
    let written = client.complete(|buffer| Work::write(buffer, text), b"WRITTEN");
    assert_eq!(written.status(), Status::Success);
    let read = client.complete(|buffer| Work::read(buffer, text), &[0; 18]);
    assert_eq!(&read.into_result().unwrap()[..], b"WRITTEN by its own");

    let mut swap = |old| client.complete(|at| Work::compare_swap(at, word, old, 40), &[0; 8]);
    assert_eq!([swap(1), swap(0)].map(|done| done.fetched()), [Some(0); 2]);
    assert_eq!(client.complete(|at| Work::fetch_add(at, word, 2), &[0; 16]).fetched(), Some(40));
    let mut seen = [0xff; 14];
    region.read_at(0, &mut seen);
    assert_eq!(seen[..], [&42u64.to_ne_bytes()[..], b"\0\0\0WRI"].concat());
}

#[test]
fn a_region_allows_only_its_rights_and_only_while_it_lives() {
    for (access, keep) in [(RemoteAccess::READ, true), (RemoteAccess::WRITE, false)] {
        let [mut client, server] = pair();
        let region = server.domain.create_shared_region(8, access).unwrap();
        let remote = region.remote();
        let _kept = keep.then_some(region);
        let refused = client.complete(|buffer| Work::write(buffer, remote), b"x").into_result();
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::Work(Status::RemoteAccess));
    }
}

#[test]
fn each_side_learns_the_others_terms_in_its_own_direction() {
    let asked = ConnectOptions::new().outgoing_reads(5).incoming_reads(2).private_data(b"ask");
    let granted = ConnectOptions::new().incoming_reads(3).private_data(b"grant");
    let [(_client, of_server), (_server, of_client)] = connect_with(&asked, &granted);
    assert_eq!((of_client.incoming_reads, of_client.outgoing_reads), (5, 2));
    assert_eq!((of_server.outgoing_reads, of_server.incoming_reads), (3, 2));
    assert!(of_client.private_data.starts_with(b"ask"));
    assert!(of_server.private_data.starts_with(b"grant"));
}

#[test]
fn refused_work_comes_back_unchanged() {
    let (end, other) = (End::new(), End::new());
    let refusal = |work| {
        let refused = end.qp.post(work).unwrap_err();
        let kind = refused.error().kind();
        assert_eq!(&refused.into_work().into_buffer()[..], b"kept");
        kind
    };
    let short = RemoteRegion::new(0, 3, 0);
    for work in [
        Work::send(end.buffer(b"kept")),
        Work::receive(other.buffer(b"kept")),
        Work::write(end.buffer(b"kept"), short),
        Work::fetch_add(end.buffer(b"kept"), short, 1),
    ] {
        assert_eq!(refusal(work), ErrorKind::InvalidInput);
    }
    for _ in 0..4 {
        end.qp.post(Work::receive(end.buffer(b"room"))).unwrap();
    }
    assert_eq!(refusal(Work::receive(end.buffer(b"kept"))), ErrorKind::QueueFull);
}

#[test]
fn disconnecting_returns_the_buffers_of_unfinished_work() {
    let [mut client, _server] = pair();
    client.qp.post(Work::receive(client.buffer(b"mine"))).unwrap();
    client.qp.disconnect().unwrap();
    let flushed = client.cq.wait(LIMIT).unwrap();
    assert_eq!((flushed.status(), flushed.into_buffer().capacity()), (Status::Flushed, 4));
}

#[test]
fn a_dropped_queue_pairs_completion_does_not_release_later_work() {
    let [End { qp, cq, domain }, _server] = pair();
    let receive = || Work::receive(domain.create_buffer(8).unwrap());
    qp.post(receive()).unwrap();
    qp.disconnect().unwrap();
    drop(qp);
    let successor = domain.create_rc_queue_pair(&cq, &cq, QueueSizes::new(1, 1)).unwrap();
    successor.post(receive()).unwrap();
    assert!(cq.poll().unwrap().is_none());
}

#[test]
fn work_in_flight_outlives_every_handle_but_its_queue_pair() {
    let [mut client, End { qp, cq, domain }] = pair();
    qp.post(Work::receive(domain.create_buffer(1 << 20).unwrap())).unwrap();
    drop((cq, domain));
    assert_eq!(client.complete(Work::send, &[1; 1 << 20]).status(), Status::Success);
}

#[test]
fn failures_to_connect_have_their_kinds() {
    let mut listener = device().listen(any_port()).unwrap();
    let address = listener.local_address();
    let attempt = |options| End::new().qp.connect(address, &options).unwrap_err().kind();
    assert_eq!(device().listen(address).unwrap_err().kind(), ErrorKind::AddressInUse);
    assert_eq!(listener.wait(Some(Duration::ZERO)).unwrap_err().kind(), ErrorKind::TimedOut);
    assert_eq!(attempt(ConnectOptions::new().private_data(&[0; 57])), ErrorKind::InvalidInput);
    std::thread::scope(|scope| {
        scope.spawn(|| drop(listener.wait(LIMIT).unwrap()));
        assert_eq!(attempt(ConnectOptions::new()), ErrorKind::Rejected);
    });
    let impatient = ConnectOptions::new().timeout(Duration::from_millis(10));
    assert_eq!(attempt(impatient), ErrorKind::TimedOut);
    drop(listener);
    assert_eq!(attempt(ConnectOptions::new()), ErrorKind::Rejected);
    assert_eq!(Device::open("absent").unwrap_err().kind(), ErrorKind::NotFound);
}

#[test]
fn a_peers_departure_is_noticed_and_flushes_receives() {
    let [client, mut server] = pair();
    server.qp.post(Work::receive(server.buffer(b"mine"))).unwrap();
    assert!(server.qp.is_connected());
    drop(client);
    let start = Instant::now();
    while server.qp.is_connected() {
        assert!(Some(start.elapsed()) < LIMIT);
        std::thread::yield_now();
    }
    assert_eq!(server.cq.wait(LIMIT).unwrap().status(), Status::Flushed);
}

#[test]
fn handles_can_be_shared_between_threads() {
    let [client, mut server] = pair();
    std::thread::scope(|scope| {
        for byte in 0..4 {
            let client = &client;
            scope.spawn(move || client.qp.post(Work::send(client.buffer(&[byte]))).unwrap());
        }
    });
    let mut seen = [0; 4].map(|_| server.complete(Work::receive, &[9]).into_result().unwrap()[0]);
    seen.sort_unstable();
    assert_eq!(seen, [0, 1, 2, 3]);
}
