//! Devices with two ports on loopback: ports that go down, and connections that outlive them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use softverbs_engine::cm::{
    AprStatus, Channel, Error, EventKind, Id, IdOption, Params, PathEnds, PortSpace, RejectReason,
};
use softverbs_engine::verbs::{
    Data, MigState, Operation, QpCaps, QpEvent, QpType, Remote, SendFlags, SendRequest, Status,
};
use softverbs_engine::wire::Key;
use softverbs_engine::{AsyncEvent, Context, Qp, QpInit, Settings, Transport};

const LIMIT: Duration = Duration::from_secs(30);

fn wait_for<T>(mut probe: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        match probe() {
            Some(found) => return found,
            None => assert!(start.elapsed() < LIMIT, "waited in vain"),
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// From the address of one port to that of another.
fn ends(source: u8, destination: u8) -> PathEnds {
    let [source, destination] = [source, destination].map(|last| [127, 0, 0, last].into());
    PathEnds { source, destination }
}

/// A device that stands for a process, with one QP.
struct End {
    context: Arc<Context>,
    channel: Channel,
    qp: Qp,
    id: Id,
}

impl End {
    fn new(settings: &Settings, kind: QpType) -> Self {
        let device = softverbs_engine::devices::create(settings.clone()).unwrap();
        let (context, channel) = (device.open().unwrap(), Channel::new(&device).unwrap());
        let cq = context.create_cq(16, None, 0).unwrap();
        let init = QpInit {
            kind,
            send_cq: cq.clone(),
            recv_cq: cq,
            srq: None,
            caps: QpCaps { max_send_wr: 4, ..QpCaps::default() },
            signal_all: true,
            tag: 0,
        };
        let qp = context.alloc_pd().unwrap().create_qp(init).unwrap();
        let space = if kind == QpType::Rc { PortSpace::Tcp } else { PortSpace::Ib };
        Self { id: Id::new(&channel, space, kind).unwrap(), context, channel, qp }
    }

    fn next(&self) -> EventKind {
        self.channel.next(Some(LIMIT)).expect("an event").kind
    }

    fn switch(&self, port: u8, enabled: bool) {
        self.context.device().set_port_enabled(port, enabled).unwrap();
    }

    fn await_armed(&self) {
        wait_for(|| (self.qp.query().unwrap().path_mig_state == MigState::Armed).then_some(()));
    }

    fn await_migration(&self, port: u8) {
        let mut events = std::iter::from_fn(|| self.context.events().get(Some(LIMIT)));
        assert!(
            events.any(|event| event == AsyncEvent::Qp { tag: 0, event: QpEvent::PathMigrated })
        );
        assert_eq!(self.qp.query().unwrap().port, port);
    }

    /// Sends an empty Write, which needs no memory.
    fn write(&self) -> Status {
        let operation = Operation::Write { to: Remote { addr: 0, rkey: Key(0) }, immediate: None };
        let (flags, data) = (SendFlags::empty(), Data::Registered(&[]));
        let request = SendRequest { wr_id: 0, operation, flags, data };
        self.qp.post_send(|batch| batch.push(&request)).unwrap().unwrap();
        wait_for(|| {
            let mut status = None;
            self.qp.init().send_cq.poll(1, |completion| status = Some(completion.status)).unwrap();
            status
        })
    }
}

fn settings(test: &str) -> Settings {
    let ports = ["127.0.0.1", "127.0.0.2"].map(|port| port.parse().unwrap()).into();
    Settings { ports, fabric: format!("{test}-{}", std::process::id()), ..Settings::default() }
}

/// A server, and a client that has asked it for a connection by port 1.
fn requested(settings: &Settings, kind: QpType, options: &[IdOption]) -> [End; 2] {
    let [server, client] = [(); 2].map(|()| End::new(settings, kind));
    let first = server.context.device().gid(1, 0).unwrap().unwrap().gid;
    server.id.bind((first.ip(), 0).into()).unwrap();
    server.id.listen(1).unwrap();
    options.iter().for_each(|&option| client.id.set_option(option).unwrap());
    client.id.resolve_address(None, server.id.route().source.unwrap()).unwrap();
    client.id.resolve_route().unwrap();
    assert_eq!(
        [client.next(), client.next()],
        [EventKind::AddressResolved, EventKind::RouteResolved]
    );
    client.id.prepare(&client.qp).unwrap();
    client.id.connect(Some(&client.qp), &Params::default()).unwrap();
    [server, client]
}

fn connected(settings: &Settings, kind: QpType, options: &[IdOption]) -> [End; 2] {
    let [mut server, client] = requested(settings, kind, options);
    server.id = server.channel.next(Some(LIMIT)).unwrap().request.unwrap();
    server.id.prepare(&server.qp).unwrap();
    server.id.accept(Some(&server.qp), &Params::default()).unwrap();
    assert!(matches!(client.next(), EventKind::ConnectResponse(_)));
    client.id.establish(Some(&client.qp)).unwrap();
    assert_eq!(server.next(), EventKind::Established);
    [server, client]
}

#[test]
fn a_port_that_is_down_at_either_end_carries_nothing() {
    for side in [0, 1] {
        let ends = connected(&settings("down"), QpType::Rc, &[IdOption::AckTimeout(10)]);
        assert_eq!(ends[1].write(), Status::Success);
        ends[side].switch(1, false);
        assert!(!ends[side].context.device().port(1).unwrap().active);
        assert_eq!(ends[1].write(), Status::RetryExceeded);
        ends[side].switch(1, true);
        let events = [(); 2].map(|()| ends[side].context.events().try_get().unwrap());
        assert_eq!(events, [AsyncEvent::PortError { port: 1 }, AsyncEvent::PortActive { port: 1 }]);
    }
}

#[test]
fn a_port_that_is_down_ends_its_iwarp_connections_and_makes_no_new_ones() {
    let settings = Settings { transport: Transport::Iwarp, ..settings("iwarp") };
    let [server, client] = connected(&settings, QpType::Rc, &[]);
    assert!(matches!(client.id.load_alternate_path(ends(2, 2)), Err(Error::Device(_))));
    client.switch(1, false);
    assert!(matches!(
        [server.next(), client.next()],
        [EventKind::Disconnected { .. }, EventKind::Disconnected { .. }]
    ));
    let id = Id::new(&client.channel, PortSpace::Tcp, QpType::Rc).unwrap();
    id.resolve_address(None, "127.0.0.1:1".parse().unwrap()).unwrap();
    assert_eq!(client.next(), EventKind::AddressError);
}

#[test]
fn a_loaded_path_takes_over_the_qp_and_the_cm() {
    let offer = IdOption::AlternatePath(ends(2, 2));
    let [server, client] = connected(&settings("loaded"), QpType::Rc, &[offer]);
    assert_eq!(client.next(), EventKind::AlternatePathLoaded);
    for (from, to) in [(1, 2), (2, 1)] {
        [&server, &client].into_iter().for_each(End::await_armed);
        server.switch(from, false);
        [&server, &client].into_iter().for_each(|end| end.await_migration(to));
        assert_eq!(client.write(), Status::Success);
        client.id.load_alternate_path(ends(to, to)).unwrap();
        let refusal = EventKind::AlternatePathRefused(Some(AprStatus::SAME_AS_CURRENT));
        assert_eq!(client.next(), refusal);
        server.switch(from, true);
        server.id.load_alternate_path(ends(from, from)).unwrap();
        assert_eq!(server.next(), EventKind::AlternatePathLoaded);
    }
}

#[test]
fn a_path_to_no_port_is_refused() {
    // 127.0.0.1 would stand in for every other address of its network.
    let ports = ["127.0.0.2", "127.0.0.3"].map(|port| port.parse().unwrap()).into();
    let settings = Settings { ports, ..settings("refused") };
    let [_server, client] =
        requested(&settings, QpType::Rc, &[IdOption::AlternatePath(ends(3, 9))]);
    assert_eq!(client.next(), EventKind::Rejected(RejectReason::INVALID_ALT_GID));

    let [_server, client] =
        connected(&Settings { fabric: settings.fabric + "b", ..settings }, QpType::Rc, &[]);
    assert!(matches!(client.id.load_alternate_path(ends(9, 3)), Err(Error::NoDevice(_))));
    client.id.load_alternate_path(ends(3, 9)).unwrap();
    assert_eq!(client.next(), EventKind::AlternatePathRefused(Some(AprStatus::INVALID_GID)));
    assert_eq!(client.write(), Status::Success);
}

#[test]
fn failover_arms_idle_connections_and_follows_ports() {
    for kind in [QpType::Rc, QpType::Uc] {
        let ends = connected(&Settings { failover: true, ..settings("failover") }, kind, &[]);
        for turn in 0..8 {
            let (side, from) = (&ends[usize::from(turn / 2 % 2)], 1 + turn % 2);
            ends.iter().for_each(End::await_armed);
            side.switch(from, false);
            ends.iter().for_each(|end| end.await_migration(3 - from));
            ends.iter().for_each(|end| assert_eq!(end.write(), Status::Success));
            side.switch(from, true);
        }
        // The client leaves by a path that has just gone down at the server.
        ends[0].switch(1, false);
        ends[1].id.disconnect(Some(&ends[1].qp)).unwrap();
        assert_eq!(ends[0].next(), EventKind::Disconnected { timed_out: false });
    }
}
