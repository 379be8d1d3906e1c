//! The Rust interface, between two devices of a private fabric.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::scope;
use std::time::Duration;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use softverbs::{
    CompletionQueue, ConnectOptions, Fabric, QueuePair, QueuePairOptions, RemoteRegion, Target,
    Work,
};
use softverbs_sdp::wire::{Flow, Message, SRC_AVAIL_LEN, Terms, service_id};
use softverbs_sdp::{
    HeldSignals, Listener, Options, Socket, Stack, Stream, accept_shared, is_shared, reset_on_close,
};

const LIMIT: Duration = Duration::from_secs(60);

struct Network {
    fabric: Fabric,
    listener: Listener,
    server: Stack,
    client: Stack,
    options: Options,
}

impl Network {
    fn new() -> Self {
        Self::with(&[], Options::new())
    }

    fn with(settings: &[(&str, &str)], options: Options) -> Self {
        let fabric = Fabric::with_options(settings).unwrap();
        let [server, client] = [(); 2].map(|()| Stack::new(fabric.device().unwrap()).unwrap());
        let listener = server.bind((Fabric::ADDRESS, 0).into()).unwrap();
        listener.listen(Socket::new().unwrap(), &options).unwrap();
        Self { fabric, listener, server, client, options }
    }

    fn start_connect(&self, to: SocketAddr) -> Stream {
        Socket::new().unwrap().connect(&self.client, to, &self.options).unwrap()
    }

    /// The client and the server.
    fn pair(&self) -> (Stream, Stream) {
        let client = self.start_connect(self.listener.local_address());
        client.wait_connected().unwrap();
        (client, self.listener.accept().unwrap())
    }
}

fn noise(len: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// What the descriptor shows of `events`, after waiting up to `limit` for any.
fn shown(descriptor: &OwnedFd, events: PollFlags, limit: Duration) -> PollFlags {
    let mut watched = [PollFd::new(descriptor, events)];
    poll(&mut watched, Some(&Timespec::try_from(limit).unwrap())).unwrap();
    watched[0].revents()
}

/// Reads until the end, and says what that was.
fn drain(mut stream: impl Read) -> (Vec<u8>, Option<ErrorKind>) {
    let mut bytes = Vec::new();
    let end = stream.read_to_end(&mut bytes).err().map(|error| error.kind());
    (bytes, end)
}

/// Both sides write and read at once, in pieces from a byte to a mebibyte.
fn exchange(network: &Network, len: usize) {
    let (client, server) = network.pair();
    let piece = |random: &mut fastrand::Rng| {
        let bits = random.u32(..=21);
        random.usize(1..=1 << bits)
    };
    scope(|scope| {
        for (seed, mut from, mut to) in [(1, &client, &server), (2, &server, &client)] {
            scope.spawn(move || {
                let (bytes, mut random) = (noise(len, seed), fastrand::Rng::with_seed(seed));
                let mut rest = &bytes[..];
                while !rest.is_empty() {
                    rest =
                        &rest[from.write(&rest[..piece(&mut random).min(rest.len())]).unwrap()..];
                }
                from.shutdown(Shutdown::Write).unwrap();
            });
            scope.spawn(move || {
                let (mut got, mut random) = (vec![0; len + 1], fastrand::Rng::with_seed(seed + 2));
                let mut at = 0;
                loop {
                    let end = (at + piece(&mut random)).min(len + 1);
                    match to.read(&mut got[at..end]).unwrap() {
                        0 => break,
                        read => at += read,
                    }
                }
                assert!(got[..at] == noise(len, seed), "{at} bytes came, and not the right ones");
            });
        }
    });
}

#[test]
fn streams_arrive_whole_on_every_link() {
    let links: [&[_]; 4] =
        [&[], &[("direct", "off")], &[("transport", "iwarp")], &[("fault", "loss=1%")]];
    for link in links {
        exchange(&Network::with(link, Options::new()), 6 << 20);
    }
}

#[test]
fn streams_arrive_whole_with_tiny_buffers_and_offers() {
    let options = Options::new().buffers(16, 256).zero_copy_from(Some(1024));
    exchange(&Network::with(&[("strict", "on")], options), 2 << 20);
}

#[test]
fn each_side_knows_the_others_address() {
    let network = Network::new();
    let (client, server) = network.pair();
    let (local, peer) = client.addresses().unwrap();
    assert_eq!(
        (peer, server.addresses().unwrap()),
        (network.listener.local_address(), (peer, local))
    );
    assert_ne!(local.port(), 0);
    assert_eq!(network.client.listen(peer).unwrap_err().kind(), ErrorKind::AddrInUse);
}

#[test]
fn a_port_that_is_only_bound_refuses() {
    let network = Network::new();
    let bound = network.server.bind((Fabric::ADDRESS, 0).into()).unwrap();
    let stream = network.start_connect(bound.local_address());
    assert!(shown(&stream.descriptor().unwrap(), PollFlags::OUT, LIMIT).contains(PollFlags::ERR));
    let errors = [(); 2].map(|()| stream.take_error().map(|error| error.kind()));
    assert_eq!(errors, [Some(ErrorKind::ConnectionRefused), None]);
}

#[test]
fn a_half_closed_stream_still_answers() {
    let network = Network::new();
    let (mut client, mut server) = network.pair();
    client.write_all(b"question").unwrap();
    client.shutdown(Shutdown::Write).unwrap();
    assert_eq!(client.write(b"more").unwrap_err().kind(), ErrorKind::BrokenPipe);
    assert_eq!(drain(&server), (b"question".into(), None));
    server.write_all(b"answer").unwrap();
    drop(server);
    assert_eq!(drain(client), (b"answer".into(), None));
}

#[test]
fn aborting_and_closing_with_unread_data_reset() {
    let network = Network::new();
    for aborts in [true, false] {
        let (mut client, server) = network.pair();
        client.write_all(b"unread").unwrap();
        shown(&server.descriptor().unwrap(), PollFlags::IN, LIMIT);
        if aborts {
            server.abort()
        } else {
            drop(server)
        }
        for _ in 0..2 {
            assert_eq!(drain(&client), (vec![], Some(ErrorKind::ConnectionReset)));
        }
    }
}

#[test]
fn both_sides_can_write_large_buffers_before_either_reads() {
    let network = Network::new();
    let ((client, server), bytes) = (network.pair(), noise(1 << 20, 3));
    scope(|scope| {
        for mut side in [&client, &server] {
            let bytes = &bytes;
            scope.spawn(move || {
                side.write_all(bytes).unwrap();
                side.shutdown(Shutdown::Write).unwrap();
                assert!(drain(side) == (bytes.clone(), None));
            });
        }
    });
}

#[test]
fn the_descriptor_follows_a_nonblocking_stream() {
    let (network, both) = (Network::new(), PollFlags::IN | PollFlags::OUT);
    let (mut client, mut server) = network.pair();
    let (writer, reader) = (client.descriptor().unwrap(), server.descriptor().unwrap());
    [&client, &server].iter().for_each(|side| side.set_nonblocking(true));
    assert_eq!(server.read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
    assert_eq!(shown(&reader, both, Duration::ZERO), PollFlags::OUT);

    // Single bytes use up the credits at once, and must still fit.
    let bytes = noise(4 << 20, 4);
    bytes[..1000].chunks(1).for_each(|byte| client.write_all(byte).unwrap());
    let mut sent = 1000;
    while let Ok(len) = client.write(&bytes[sent..]) {
        sent += len;
    }
    assert!((200 << 10..bytes.len()).contains(&sent), "{sent}");
    let mut got = Vec::new();
    while got.len() < sent {
        assert_eq!(shown(&reader, PollFlags::IN, LIMIT), PollFlags::IN);
        assert_eq!(server.read_to_end(&mut got).unwrap_err().kind(), ErrorKind::WouldBlock);
    }
    assert!(got == bytes[..sent]);
    assert_eq!(shown(&reader, both, Duration::ZERO), PollFlags::OUT);
    assert_eq!(shown(&writer, both, LIMIT), PollFlags::OUT);
    drop(client);
    assert_eq!(shown(&reader, PollFlags::RDHUP, LIMIT), PollFlags::RDHUP);
}

/// Returns a function that waits, up to a limit, for the next edge of `events`.
fn edges(stream: &Stream, events: EventFlags) -> impl Fn(Duration) -> bool + use<> {
    let set = epoll::create(epoll::CreateFlags::CLOEXEC).unwrap();
    epoll::add(&set, stream.descriptor().unwrap(), EventData::new_u64(0), events | EventFlags::ET)
        .unwrap();
    move |limit| {
        let (mut room, limit) = (Vec::with_capacity(1), Timespec::try_from(limit).unwrap());
        epoll::wait(&set, rustix::buffer::spare_capacity(&mut room), Some(&limit)).unwrap() == 1
    }
}

#[test]
fn an_edge_follows_each_short_write() {
    let (network, bytes) = (Network::new(), vec![0; 16 << 20]);
    let (mut client, server) = network.pair();
    let has_edge = edges(&client, EventFlags::OUT);
    client.set_nonblocking(true);
    scope(|scope| {
        scope.spawn(|| std::io::copy(&mut &server, &mut std::io::sink()));
        let mut rest = &bytes[..];
        while !rest.is_empty() && has_edge(LIMIT) {
            rest = &rest[client.write(rest).unwrap_or(0)..];
        }
        drop(client);
        assert_eq!(rest.len(), 0);
    });
}

#[test]
fn reading_the_end_again_makes_no_edge() {
    let network = Network::new();
    let (client, mut server) = network.pair();
    let has_edge = edges(&server, EventFlags::IN);
    server.set_nonblocking(true);
    client.shutdown(Shutdown::Write).unwrap();
    assert!(has_edge(LIMIT));
    assert_eq!(server.read(&mut [0]).unwrap(), 0);
    // The first end may have come as two edges.
    has_edge(Duration::ZERO);
    assert_eq!((server.read(&mut [0]).unwrap(), has_edge(Duration::ZERO)), (0, false));
}

/// The pauses are the subject: each is shorter than the 10 s of patience, and their sum is longer.
#[test]
fn finishing_waits_for_a_slow_peer_beside_stalled_ones() {
    let network = Network::new();
    let mut pairs = [(); 8].map(|()| network.pair());
    let sent = pairs.each_mut().map(|(client, _)| {
        client.set_write_timeout(Some(Duration::from_millis(100)));
        std::iter::from_fn(|| client.write(&[1; 4096]).ok()).sum::<usize>()
    });
    let (first, mut got) = (300 << 10, Vec::new());
    let (client, slow) = &mut pairs[0];
    scope(|threads| {
        threads.spawn(|| {
            std::thread::sleep(Duration::from_secs(5));
            slow.read_exact(&mut vec![0; first]).unwrap();
            std::thread::sleep(Duration::from_secs(6));
            slow.read_to_end(&mut got).unwrap();
        });
        network.client.finish();
        // As the end of the process would.
        client.abort();
    });
    assert_eq!(first + got.len(), sent[0]);
}

#[test]
fn a_closed_stream_gets_across_with_nobody_reading() {
    for link in [&[][..], &[("transport", "iwarp")], &[("fault", "loss=1%")]] {
        let (network, bytes) = (Network::with(link, Options::new()), noise(4 << 20, 7));
        let (mut client, server) = network.pair();
        client.set_write_timeout(Some(Duration::from_millis(100)));
        let sent = bytes.chunks(4096).take_while(|it| client.write_all(it).is_ok()).count() * 4096;
        // Its device goes too, as at the end of the process.
        drop((client, network.client));
        let (got, end) = drain(server);
        assert!(end.is_none() && got.len() >= sent && bytes.starts_with(&got), "{link:?}");
    }
}

#[test]
fn a_read_times_out() {
    let network = Network::new();
    let (mut client, _server) = network.pair();
    client.set_read_timeout(Some(Duration::from_millis(5)));
    assert_eq!(client.read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[test]
fn a_lost_adapter_is_a_reset_and_never_an_end_of_file() {
    let faults = ["fatal=device,nth=5", "fatal=qp,nth=5", "fatal=cq,nth=5", "ack-and-die,nth=5"];
    let cases =
        faults.iter().map(|fault| (fault, true)).chain(faults[..3].iter().map(|it| (it, false)));
    for (fault, at_receiver) in cases {
        let (network, bytes) = (Network::new(), noise(1 << 20, 5));
        let (mut client, server) = network.pair();
        let victim = if at_receiver { &network.server } else { &network.client };
        victim.device().add_fault(fault).unwrap();
        server.set_read_timeout(Some(LIMIT));
        let (got, end) = scope(|scope| {
            scope.spawn(|| {
                let _ = bytes.chunks(10_000).try_for_each(|chunk| client.write_all(chunk));
                let _ = client.shutdown(Shutdown::Write);
            });
            drain(&server)
        });
        assert_eq!(end, Some(ErrorKind::ConnectionReset), "{fault} after {} bytes", got.len());
        assert!(bytes.starts_with(&got), "{fault}");
        client.set_read_timeout(Some(LIMIT));
        assert_eq!(drain(&client).1, Some(ErrorKind::ConnectionReset), "{fault}");
    }
}

#[test]
fn a_shared_stream_is_carried_by_its_descriptor() {
    let (network, bytes) = (Network::new(), noise(3 << 20, 6));
    let (mut client, mut server) = network.pair();
    client.write_all(&bytes[..100]).unwrap();
    let descriptor = server.descriptor().unwrap();
    shown(&descriptor, PollFlags::IN, LIMIT);
    server.share();
    assert!(is_shared(&server.read(&mut [0]).unwrap_err()));
    drop(server);
    scope(|scope| {
        scope.spawn(|| {
            let socket = UnixStream::from(descriptor);
            std::io::copy(&mut &socket, &mut &socket).unwrap();
        });
        scope.spawn(|| {
            (&client).write_all(&bytes[100..]).unwrap();
            client.shutdown(Shutdown::Write).unwrap();
        });
        assert!(drain(&client) == (bytes.clone(), None));
    });
}

#[test]
fn writing_to_a_taken_descriptor_shares_the_stream_unless_that_is_too_late() {
    let network = Network::new();
    for is_late in [false, true] {
        let (mut client, server) = network.pair();
        let mut socket = UnixStream::from(client.take_descriptor().unwrap());
        if is_late {
            client.write_all(b"first").unwrap();
        }
        socket.write_all(b"unseen").unwrap();
        drop(socket);
        let (got, end) = drain(server);
        let expected = if is_late { Some(ErrorKind::ConnectionReset) } else { None };
        assert_eq!((got == b"unseen", end), (!is_late, expected));
    }
}

fn relayed(stream: Stream) -> UnixStream {
    let descriptor = stream.descriptor().unwrap();
    stream.share();
    descriptor.into()
}

#[test]
fn closing_a_shared_stream_resets_it_as_on_tcp() {
    let network = Network::new();
    for has_unread in [true, false] {
        let (mut client, server) = network.pair();
        let mut socket = relayed(server);
        if has_unread {
            client.write_all(b"ab").unwrap();
            socket.read_exact(&mut [0]).unwrap();
        } else {
            reset_on_close(socket.as_fd()).unwrap();
        }
        drop(socket);
        assert_eq!(drain(client).1, Some(ErrorKind::ConnectionReset));
    }
}

#[test]
fn a_reset_ends_the_write_of_a_shared_stream_that_has_input_waiting() {
    let (network, bytes) =
        (Network::with(&[], Options::new().buffers(256, 32 << 10)), [0; 1 << 16]);
    let (mut client, server) = network.pair();
    let mut socket = relayed(server);
    // This is more than the descriptor holds.
    (0..48).for_each(|_| client.write_all(&bytes).unwrap());
    client.wait_delivered(LIMIT).unwrap();
    client.abort();
    socket.set_write_timeout(Some(LIMIT)).unwrap();
    let error = std::iter::repeat_with(|| socket.write(&bytes)).find_map(Result::err).unwrap();
    assert_eq!(error.kind(), ErrorKind::BrokenPipe);
    let (got, end) = drain(socket);
    assert_eq!((got.len(), end), (48 << 16, Some(ErrorKind::ConnectionReset)));
}

#[test]
fn a_shared_listener_hands_out_descriptors_that_are_reset_too() {
    let network = Network::new();
    let door = network.listener.descriptor().unwrap();
    network.listener.share();
    let mut client = network.start_connect(network.listener.local_address());
    shown(&door, PollFlags::IN, LIMIT);
    let accepted = accept_shared(door.as_fd()).unwrap();
    client.write_all(b"part").unwrap();
    assert_eq!(accepted.addresses.1, client.addresses().unwrap().0);
    let mut socket = UnixStream::from(accepted.descriptor);
    socket.write_all(b"!").unwrap();
    client.read_exact(&mut [0]).unwrap();
    client.abort();
    assert_eq!(drain(socket), (b"part".into(), Some(ErrorKind::ConnectionReset)));
}

/// A peer that sends whatever it is told to.
struct Puppet {
    qp: QueuePair,
    completions: CompletionQueue,
}

impl Puppet {
    const TERMS: Terms = Terms { buffers: 16, buffer_size: 4096 };

    fn connect(network: &Network, hello: &[u8]) -> softverbs::Result<Self> {
        let device = network.fabric.device()?;
        let (domain, completions) = (device.create_domain()?, device.create_completion_queue(32)?);
        let qp = domain.create_queue_pair(&QueuePairOptions::reliable(&completions))?;
        for _ in 0..Self::TERMS.buffers {
            qp.post(Work::receive(domain.create_buffer(4096)?))?;
        }
        let id = service_id(network.listener.local_address().port());
        let options = ConnectOptions::new().private_data(hello);
        qp.connect(Target::Service { address: Fabric::ADDRESS, id }, &options)?;
        Ok(Self { qp, completions })
    }

    fn hello() -> Vec<u8> {
        Self::TERMS.hello((Fabric::ADDRESS, 1).into(), Fabric::ADDRESS)
    }

    fn send(&self, bytes: &[u8]) {
        self.qp.post(Work::send_inline(bytes)).unwrap();
    }

    /// The next message that is not a credit update.
    fn next(&self) -> Message {
        loop {
            let Some(buffer) = self.completions.wait(LIMIT).unwrap().into_payload().into_buffer()
            else {
                continue;
            };
            match Message::parse(&buffer).unwrap() {
                (_, Message::Data, []) => {}
                (_, message, _) => return message,
            }
        }
    }
}

fn encoded(message: Message, (mseq, mseq_ack): (u32, u32), payload: &[u8]) -> Vec<u8> {
    let mut headers = [0; SRC_AVAIL_LEN];
    let len = message.encode(Flow { bufs: 16, mseq, mseq_ack }, payload.len(), &mut headers);
    [&headers[..len], payload].concat()
}

#[test]
fn a_malformed_peer_loses_only_its_own_connection() {
    let network = Network::new();
    let (mut client, mut server) = network.pair();
    for (offset, byte) in [(0, 1), (3, 2), (16, 0x23), (19, 0), (26, 0)] {
        let mut hello = Puppet::hello();
        hello[offset] = byte;
        assert!(Puppet::connect(&network, &hello).is_err(), "{byte} at {offset}");
    }
    let good = encoded(Message::Data, (1, 0), b"x");
    let messages = [
        good[..15].to_vec(),
        [&good[..], b"y"].concat(),
        [&[0xfd], &good[1..]].concat(),
        encoded(Message::Data, (2, 0), b"x"),
        encoded(Message::Data, (1, 1), b"x"),
        encoded(Message::DisConn, (1, 0), b"x"),
        encoded(Message::RdmaRdCompl(1), (1, 0), b""),
        encoded(Message::SendSm, (1, 0), b""),
        encoded(Message::RedirectAck, (1, 0), b""),
        encoded(Message::SrcAvail(RemoteRegion::new(4096, 1, 1)), (1, 0), b"xy"),
        encoded(Message::SrcAvail(RemoteRegion::new(4096, 1 << 31, 1)), (1, 0), b""),
    ];
    for message in messages {
        let puppet = Puppet::connect(&network, &Puppet::hello()).unwrap();
        puppet.send(&message);
        let end = drain(network.listener.accept().unwrap());
        assert_eq!(end, (vec![], Some(ErrorKind::ConnectionReset)), "{message:?}");
    }
    client.write_all(b"!").unwrap();
    server.read_exact(&mut [0]).unwrap();
}

#[test]
fn a_long_write_is_offered_and_withdrawn_if_nobody_reads() {
    let network = Network::new();
    let puppet = Puppet::connect(&network, &Puppet::hello()).unwrap();
    let mut stream = network.listener.accept().unwrap();
    scope(|scope| {
        let writer = scope.spawn(|| stream.write(&vec![7; Options::ZERO_COPY]).unwrap());
        let Message::SrcAvail(region) = puppet.next() else { panic!("no offer") };
        assert_eq!(region.len(), Options::ZERO_COPY as u64);
        assert_eq!(puppet.next(), Message::SrcAvailCancel);
        puppet.send(&encoded(Message::RdmaRdCompl(1000), (1, 2), b""));
        puppet.send(&encoded(Message::SendSm, (2, 2), b""));
        assert_eq!(writer.join().unwrap(), 64 + 1000);
        // The buffer is the program's again.
        let into = puppet.qp.domain().create_buffer(8).unwrap();
        puppet.qp.post(Work::read(into, region)).unwrap();
        let mut ends = std::iter::repeat_with(|| puppet.completions.wait(LIMIT).unwrap());
        let read = ends.find(|it| it.operation() == softverbs::Operation::Read).unwrap();
        assert_eq!(read.status(), softverbs::Status::RemoteAccess);
    });
}

#[test]
fn held_signals_come_in_while_a_write_waits_for_its_peer() {
    static HAS_COME: AtomicBool = AtomicBool::new(false);
    extern "C" fn note(_: libc::c_int) {
        HAS_COME.store(true, SeqCst);
    }
    let network = Network::new();
    let puppet = Puppet::connect(&network, &Puppet::hello()).unwrap();
    let mut stream = network.listener.accept().unwrap();
    scope(|scope| {
        let writer = scope.spawn(|| {
            let _held = HeldSignals::new();
            // SAFETY: the handler only stores to an atomic, and no other test uses the signal.
            unsafe {
                libc::signal(libc::SIGUSR1, note as *const () as usize);
                libc::raise(libc::SIGUSR1);
            }
            assert!(!HAS_COME.load(SeqCst));
            stream.write(&vec![7; Options::ZERO_COPY]).unwrap()
        });
        let start = std::time::Instant::now();
        while !HAS_COME.load(SeqCst) && start.elapsed() < LIMIT {
            std::thread::yield_now();
        }
        let has_come = HAS_COME.load(SeqCst);
        puppet.send(&encoded(Message::SendSm, (1, 1), b""));
        assert_eq!((has_come, writer.join().unwrap()), (true, 64));
    });
}
