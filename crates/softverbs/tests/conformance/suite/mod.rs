//! What the safe API does on every device. Both ends of a case are in one process.

/// Declares a module's cases, each with what it needs of the device.
macro_rules! cases {
    ($($name:ident $(($($need:ident),*))?,)*) => {
        pub const CASES: &[super::Case] = &[$(super::Case {
            name: stringify!($name),
            needs: &[$($(super::Need::$need),*)?],
            run: $name,
        }),*];
    };
}

mod connecting;
mod lifetimes;
mod memory;
mod transfer;
mod unreliable;

use std::net::IpAddr;
use std::time::{Duration, Instant};

use softverbs::{
    Backend, Buffer, Completion, CompletionQueue, ConnectOptions, Device, ErrorKind, Event, Peer,
    ProtectionDomain, QueuePair, QueuePairOptions, Status, Transport, Work,
};

pub const LIMIT: Duration = Duration::from_secs(20);

#[derive(Clone, Copy)]
pub enum Need {
    Atomics,
    Windows,
    Multicast,
    ServiceIds,
    /// InfiniBand's transports and connection manager, as opposed to iWARP's.
    Ib,
    /// The engine, used directly.
    Softverbs,
}

pub struct Case {
    pub name: &'static str,
    pub needs: &'static [Need],
    pub run: fn(&Rig),
}

pub fn cases() -> impl Iterator<Item = &'static Case> {
    [connecting::CASES, transfer::CASES, memory::CASES, unreliable::CASES, lifetimes::CASES]
        .into_iter()
        .flatten()
}

/// The client's device and the server's, which have the same address.
pub struct Rig {
    client: Device,
    server: Device,
    address: IpAddr,
}

type Shape = fn(&CompletionQueue) -> QueuePairOptions;

fn usual(completions: &CompletionQueue) -> QueuePairOptions {
    QueuePairOptions::reliable(completions).sends(8).receives(8).segments(3)
}

impl Rig {
    pub fn new([client, server]: [Device; 2], address: IpAddr) -> Self {
        Self { client, server, address }
    }

    pub fn has(&self, needs: &[Need]) -> bool {
        let (device, can) = (&self.client, self.client.capabilities());
        needs.iter().all(|need| match need {
            Need::Atomics => can.atomics,
            Need::Windows => can.memory_windows,
            Need::Multicast => can.multicast,
            Need::ServiceIds => can.service_ids,
            Need::Ib => device.transport() != Transport::Iwarp,
            Need::Softverbs => device.backend() == Backend::Softverbs,
        })
    }

    fn ends(&self, shape: Shape) -> [End; 2] {
        [&self.client, &self.server].map(|device| End::new(device, shape))
    }

    /// Returns what the client learnt of the server, and the server of the client.
    fn connect(&self, [client, server]: [&QueuePair; 2], terms: [&ConnectOptions; 2]) -> [Peer; 2] {
        let listener = self.server.listen((self.address, 0)).unwrap();
        client.start_connect(listener.local_address(), terms[0]).unwrap();
        let of_client = server.accept(listener.wait(LIMIT).unwrap(), terms[1]).unwrap();
        [client.wait_connected().unwrap(), of_client]
    }

    fn pair(&self) -> [End; 2] {
        let [client, server] = self.ends(usual);
        self.connect([&client.qp, &server.qp], [&ConnectOptions::new(); 2]);
        [client, server]
    }
}

struct End {
    qp: QueuePair,
    cq: CompletionQueue,
    domain: ProtectionDomain,
}

impl End {
    fn new(device: &Device, shape: impl FnOnce(&CompletionQueue) -> QueuePairOptions) -> Self {
        let domain = device.create_domain().unwrap();
        let cq = device.create_completion_queue(64).unwrap();
        Self { qp: domain.create_queue_pair(&shape(&cq)).unwrap(), cq, domain }
    }

    fn buffer(&self, contents: impl AsRef<[u8]>) -> Buffer {
        self.domain.create_buffer_from(contents).unwrap()
    }

    fn post_receive(&self, capacity: usize) {
        self.qp.post(Work::receive(self.domain.create_buffer(capacity).unwrap())).unwrap();
    }

    #[track_caller]
    fn next(&self) -> Completion {
        self.cq.wait(LIMIT).unwrap()
    }

    #[track_caller]
    fn message(&self) -> Vec<u8> {
        self.next().into_buffer().unwrap().to_vec()
    }

    #[track_caller]
    fn complete(&self, work: Work<'_>) -> Completion {
        self.qp.post(work).unwrap();
        self.next()
    }

    #[track_caller]
    fn succeed(&self, work: Work<'_>) {
        self.complete(work).check().unwrap();
    }

    #[track_caller]
    fn outcome(&self, work: Work<'_>) -> Completion {
        Some(self.complete(work)).inspect(|completion| completion.check().unwrap()).unwrap()
    }

    /// On iWARP a refusal ends the connection, and the work is flushed.
    #[track_caller]
    fn is_refused(&self, work: Work<'_>) {
        let is_iwarp = self.domain.device().transport() == Transport::Iwarp;
        let status = self.complete(work).status();
        assert!(
            status == Status::RemoteAccess || is_iwarp && status != Status::Success,
            "{status}"
        );
    }

    #[track_caller]
    fn refusal(&self, work: Work<'_>) -> ErrorKind {
        self.qp.post(work).unwrap_err().error().kind()
    }

    #[track_caller]
    fn event(&self, picks: impl Fn(&Event) -> bool) -> Event {
        let events = self.domain.device().events().unwrap();
        std::iter::repeat_with(|| events.wait(LIMIT).unwrap()).find(picks).unwrap()
    }
}

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251 + len % 5) as u8).collect()
}

#[track_caller]
fn wait_until(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < LIMIT, "the wait was in vain");
        std::thread::yield_now();
    }
}
