//! The connection manager between devices that stand for separate processes.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use softverbs_engine::cm::{
    Channel, Error, Event, EventKind, Id, IdOption, Params, PortSpace, ReadDepths, RejectReason,
};
use softverbs_engine::verbs::{QpState, QpType};
use softverbs_engine::wire::Qpn;
use softverbs_engine::{Device, Settings};

const LIMIT: Duration = Duration::from_secs(30);

struct Process {
    channel: Channel,
}

/// Each test has a fabric, and so ports, of its own.
fn processes<const N: usize>(test: &str) -> [Process; N] {
    let fabric = format!("{test}-{}", std::process::id());
    let device = || -> Arc<Device> {
        let ports = vec!["127.0.0.1".parse().unwrap()];
        softverbs_engine::devices::create(Settings {
            ports,
            fabric: fabric.clone(),
            ..Settings::default()
        })
        .unwrap()
    };
    std::array::from_fn(|_| Process { channel: Channel::new(&device()).unwrap() })
}

fn address(text: &str) -> SocketAddr {
    text.parse().unwrap()
}

impl Process {
    fn id(&self) -> Id {
        Id::new(&self.channel, PortSpace::Tcp, QpType::Rc).unwrap()
    }

    fn next(&self) -> Event {
        let mut events = std::iter::from_fn(|| self.channel.next(Some(LIMIT)));
        events.find(|event| event.kind != EventKind::TimeWaitExit).expect("an event")
    }

    fn bind(&self, to: &str) -> Result<Id, Error> {
        let id = self.id();
        id.bind(address(to)).map(|()| id)
    }

    fn listen(&self, on: &str) -> Id {
        let id = self.bind(on).unwrap();
        id.listen(1).unwrap();
        id
    }

    fn resolve(&self, id: Id, to: &str) -> Id {
        id.resolve_address(None, address(to)).unwrap();
        assert_eq!(self.next().kind, EventKind::AddressResolved);
        id.resolve_route().unwrap();
        assert_eq!(self.next().kind, EventKind::RouteResolved);
        id
    }

    fn connect(&self, to: &str) -> Id {
        let id = self.resolve(self.id(), to);
        // A QP number that is offered twice marks a stale connection.
        let qpn = Qpn::new(id.route().source.unwrap().port().into());
        id.connect(None, &Params { qpn, ..Params::default() }).unwrap();
        id
    }
}

#[test]
fn a_port_that_was_given_up_is_not_the_next_to_be_chosen() {
    let [owner, _] = processes("fresh-ports");
    let _keeps_the_block = owner.bind("127.0.0.1:0").unwrap();
    let choose = |_| {
        let id = owner.bind("127.0.0.1:0").unwrap();
        id.route().source.unwrap().port()
    };
    let ports: std::collections::HashSet<_> = (0..32).map(choose).collect();
    assert!(ports.len() > 8, "{ports:?}");
}

#[test]
fn conflicts_are_the_same_within_and_between_processes() {
    let [owner, other] = processes("conflicts");
    let held = [
        owner.bind("127.0.0.1:100").unwrap(),
        owner.bind("0.0.0.0:200").unwrap(),
        owner.bind("127.0.0.1:0").unwrap(),
    ];
    let ephemeral = held[2].route().source.unwrap().to_string();
    for rival in [&owner, &other] {
        assert!(matches!(rival.bind("127.0.0.1:100"), Err(Error::AddressInUse(_))));
        assert!(matches!(rival.bind(&ephemeral), Err(Error::AddressInUse(_))));
        for overlapping in ["0.0.0.0:100", "127.0.0.1:200", "0.0.0.0:200"] {
            assert!(
                matches!(rival.bind(overlapping), Err(Error::WildcardInUse(_))),
                "{overlapping}"
            );
        }
        let v6 = rival.id();
        v6.set_option(IdOption::FamilyOnly(true)).unwrap();
        v6.bind(address("[::]:200")).unwrap();
    }
    drop(held);
    other.bind("0.0.0.0:100").unwrap();
    other.bind("127.0.0.1:200").unwrap();
}

#[test]
fn a_shared_port_has_one_listener() {
    let [first, second] = processes("shared");
    let ids = [&first, &second].map(|process| {
        let id = process.id();
        id.set_option(IdOption::ReuseAddress(true)).unwrap();
        id.bind(address("127.0.0.1:100")).unwrap();
        id
    });
    ids[0].listen(0).unwrap();
    assert!(matches!(ids[1].listen(0), Err(Error::AddressInUse(_))));
}

#[test]
fn a_request_finds_a_wildcard_or_is_rejected() {
    let [client, server] = processes("wildcard");
    let listener = server.id();
    listener.set_option(IdOption::FamilyOnly(false)).unwrap();
    listener.bind(address("[::]:100")).unwrap();
    listener.listen(0).unwrap();
    for to in ["127.0.0.1:100", "127.0.1.1:100"] {
        let id = client.connect(to);
        let route = server.next().request.unwrap().route();
        assert_eq!((route.source, route.destination), (Some(address(to)), id.route().source));
        assert_eq!(client.next().kind, EventKind::Rejected(RejectReason::CONSUMER));
    }
    let _bound = server.bind("127.0.0.1:200").unwrap();
    for closed in ["127.0.0.1:200", "127.0.0.1:300"] {
        let _id = client.connect(closed);
        assert_eq!(client.next().kind, EventKind::Rejected(RejectReason::INVALID_SERVICE_ID));
    }
}

/// As perftest does with `-R`.
#[test]
fn a_request_waits_for_a_server_that_is_between_listeners() {
    let [client, server] = processes("reopen");
    let first = server.listen("127.0.0.1:100");
    let _control = (client.connect("127.0.0.1:100"), server.next());
    drop(first);
    let _before_bind = client.connect("127.0.0.1:100");
    let second = server.bind("127.0.0.1:100").unwrap();
    let _before_listen = client.connect("127.0.0.1:100");
    second.listen(0).unwrap();
    let requests = [server.next(), server.next()];
    assert!(requests.iter().all(|event| event.id == second.key()));
}

#[test]
fn a_listener_takes_only_its_own_qp_type() {
    let [client, server] = processes("types");
    let id =
        |process: &Process, qp_type| Id::new(&process.channel, PortSpace::Ib, qp_type).unwrap();
    let listener = id(&server, QpType::Uc);
    listener.bind(address("127.0.0.1:100")).unwrap();
    listener.listen(0).unwrap();
    let [rc, uc] =
        [QpType::Rc, QpType::Uc].map(|kind| client.resolve(id(&client, kind), "127.0.0.1:100"));
    rc.connect(None, &Params::default()).unwrap();
    assert_eq!(client.next().kind, EventKind::Rejected(RejectReason::CONSUMER));
    uc.connect(None, &Params::default()).unwrap();
    assert_eq!(server.next().id, listener.key());
}

#[test]
fn both_ends_get_matching_qp_attributes() {
    let [client, server] = processes("attributes");
    let _listener = server.listen("127.0.0.1:100");
    let active = client.resolve(client.id(), "127.0.0.1:100");
    let asked = Params { incoming_reads: Some(16), outgoing_reads: Some(0), ..Params::default() };
    active.connect(None, &asked).unwrap();
    let event = server.next();
    let EventKind::ConnectRequest(terms) = event.kind else { panic!("{event:?}") };
    assert_eq!(terms.depths, ReadDepths { incoming: 0, outgoing: 16 });
    let passive = event.request.unwrap();
    passive.accept(None, &Params { outgoing_reads: Some(8), ..Params::default() }).unwrap();
    assert!(matches!(client.next().kind, EventKind::ConnectResponse(_)));
    let [ours, theirs] = [&active, &passive].map(|id| id.qp_attributes(QpState::Rts).unwrap().0);
    assert_eq!((ours.sq_psn, ours.rq_psn), (theirs.rq_psn, theirs.sq_psn));
    assert_eq!((ours.max_dest_rd_atomic, ours.max_rd_atomic), (8, 0));
    assert_eq!((theirs.max_dest_rd_atomic, theirs.max_rd_atomic), (0, 8));
}

#[test]
fn a_listener_migrates_with_its_waiting_requests() {
    let [process] = processes("migrate");
    let listener = process.listen("127.0.0.1:100");
    let stranger = processes::<1>("migrate");
    assert!(matches!(listener.migrate(&stranger[0].channel), Err(Error::OtherDevice)));

    let other = Process { channel: Channel::new(process.channel.device()).unwrap() };
    let client = stranger[0].connect("127.0.0.1:100");
    let mut readable = [PollFd::new(&process.channel, PollFlags::IN)];
    assert_eq!(poll(&mut readable, Some(&LIMIT.try_into().unwrap())), Ok(1));
    listener.migrate(&other.channel).unwrap();
    assert!(process.channel.try_next().is_none());
    let request = other.next().request.unwrap();
    request.accept(None, &Params::default()).unwrap();
    assert!(matches!(stranger[0].next().kind, EventKind::ConnectResponse(_)));
    client.establish(None).unwrap();
    let event = other.next();
    assert_eq!((event.id, event.kind), (request.key(), EventKind::Established));
}

#[test]
fn ten_thousand_connections_need_few_descriptors() {
    const COUNT: u32 = 10_000;
    let [client, server] = processes("many");
    let _listener = server.listen("127.0.0.1:100");
    let numbered = |n| Params { qpn: Qpn::new(n), ..Params::default() };
    let clients: Vec<_> =
        (0..COUNT).map(|_| client.resolve(client.id(), "127.0.0.1:100")).collect();
    (0..).zip(&clients).for_each(|(n, id)| id.connect(None, &numbered(n)).unwrap());
    let servers: Vec<_> = (0..COUNT).map(|_| server.next().request.unwrap()).collect();
    (0..).zip(&servers).for_each(|(n, id)| id.accept(None, &numbered(n)).unwrap());
    clients
        .iter()
        .for_each(|_| assert!(matches!(client.next().kind, EventKind::ConnectResponse(_))));
    clients.iter().for_each(|id| id.establish(None).unwrap());
    servers.iter().for_each(|_| assert_eq!(server.next().kind, EventKind::Established));

    assert!(std::fs::read_dir("/proc/self/fd").unwrap().count() < 1000);
    let ports: HashSet<_> = clients.iter().map(|id| id.route().source).collect();
    assert_eq!(ports.len(), clients.len());
    drop(clients);
    servers
        .iter()
        .for_each(|_| assert_eq!(server.next().kind, EventKind::Disconnected { timed_out: false }));
}
