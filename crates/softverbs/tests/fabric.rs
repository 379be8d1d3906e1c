//! The fixture, with its faults, paths and causes.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use softverbs::{
    Cause, ConnectOptions, ErrorKind, Event, Fabric, Host, Path, QueuePairOptions, RemoteAccess,
    Status, Work,
};

const LIMIT: Duration = Duration::from_secs(20);

fn exchange(client: &Host, server: &Host, message: &[u8]) {
    let (sent, room) =
        (client.domain.create_buffer_from(message), server.domain.create_buffer(message.len()));
    server.queue_pair.post(Work::receive(room.unwrap())).unwrap();
    client.queue_pair.post(Work::send(sent.unwrap())).unwrap();
    client.completions.wait(LIMIT).unwrap().check().unwrap();
    assert!(server.completions.wait(LIMIT).unwrap().into_buffer().unwrap()[..] == *message);
}

fn event(host: &Host, picks: fn(&Event) -> bool) -> Event {
    let events = host.device.events().unwrap();
    std::iter::repeat_with(|| events.wait(LIMIT).unwrap()).find(picks).unwrap()
}

#[test]
fn fabrics_share_nothing() {
    let [first, second] = [(); 2].map(|()| Fabric::new().unwrap());
    let address = (Fabric::ADDRESS, 7471);
    let _listeners =
        [&first, &second].map(|fabric| fabric.device().unwrap().listen(address).unwrap());
    let taken = first.device().unwrap().listen(address).unwrap_err();
    assert_eq!(taken.kind(), ErrorKind::AddressInUse);
}

#[test]
fn bad_options_and_faults_are_refused() {
    for option in [("colour", "red"), ("fault", "loss=200%"), ("config", "x")] {
        assert_eq!(Fabric::with_options(&[option]).unwrap_err().kind(), ErrorKind::InvalidInput);
    }
    let error = Fabric::new().unwrap().device().unwrap().add_fault("los=1%").unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
}

#[test]
fn a_connection_survives_loss() {
    let options = ConnectOptions::new().ack_timeout(Duration::from_millis(10));
    let [client, server] = Fabric::new().unwrap().connect_with(&options).unwrap();
    client.device.add_fault("loss,every=20").unwrap();
    exchange(&client, &server, &(0..200_000).map(|at| (at % 251) as u8).collect::<Vec<_>>());
    assert!(client.device.clear_faults().unwrap() > 0);
}

#[test]
fn a_partition_is_given_as_the_cause() {
    let options = ConnectOptions::new().ack_timeout(Duration::from_millis(1)).retries(1);
    let [client, _server] = Fabric::new().unwrap().connect_with(&options).unwrap();
    client.device.add_fault("partition").unwrap();
    client.queue_pair.post(Work::send_inline(b"lost")).unwrap();
    let failed = client.completions.wait(LIMIT).unwrap();
    assert_eq!(failed.status(), Status::RetryExceeded);
    assert_eq!(failed.diagnosis().unwrap().cause(), Cause::Injected);
}

#[test]
fn both_ends_are_told_why_a_key_was_refused() {
    let [client, server] = Fabric::new().unwrap().connect().unwrap();
    let region = server.domain.create_shared_region(8, RemoteAccess::READ).unwrap();
    client.queue_pair.post(Work::write_inline(b"x", region.remote())).unwrap();
    let error = client.completions.wait(LIMIT).unwrap().check().unwrap_err();
    let diagnosis = error.diagnosis().unwrap();
    assert_eq!((diagnosis.cause(), diagnosis.is_at_peer()), (Cause::Key, true), "{error}");
    let Event::QueuePairFailed(_, error) =
        event(&server, |it| matches!(it, Event::QueuePairFailed(..)))
    else {
        unreachable!()
    };
    assert_eq!(error.diagnosis().unwrap().cause(), Cause::Key);
}

#[test]
fn a_call_that_fails_gives_the_work_back() {
    let [client, server] = Fabric::new().unwrap().connect().unwrap();
    let buffer = || client.domain.create_buffer_from("kept").unwrap();
    for (call, work) in
        [("post_send", Work::send(buffer())), ("post_recv", Work::receive(buffer()))]
    {
        client.device.add_fault(&format!("fail={call}:EIO,count=1")).unwrap();
        let refused = client.queue_pair.post(work).unwrap_err().into_work();
        assert_eq!(&refused.into_payload().into_buffer().unwrap()[..], b"kept");
    }
    exchange(&client, &server, b"after");
}

#[test]
fn memory_comes_back_after_the_device_or_its_queue_has_died() {
    for fault in ["fatal=device", "fatal=cq", "fail=poll_cq"] {
        let [client, _server] = Fabric::new().unwrap().connect().unwrap();
        let pool = client.domain.create_pool(1, 8).unwrap();
        client.queue_pair.post(Work::receive(pool.take().unwrap())).unwrap();
        client.device.add_fault(fault).unwrap();
        drop(client);
        assert_eq!(pool.available(), 1, "{fault}");
    }
}

#[test]
fn a_thread_that_waits_learns_that_its_queue_has_died() {
    let [client, _server] = Fabric::new().unwrap().connect().unwrap();
    client.device.add_fault("fatal=cq,after=50ms").unwrap();
    let error = client.completions.wait(LIMIT).unwrap_err();
    assert_ne!(error.kind(), ErrorKind::TimedOut);
}

#[test]
fn a_fault_that_is_refused_or_waits_for_its_turn_changes_nothing() {
    let [client, server] = Fabric::new().unwrap().connect().unwrap();
    client.device.add_fault("partition; loss,port=7").unwrap_err();
    exchange(&client, &server, b"no partition");
    client.device.add_fault("fatal=qp,nth=1").unwrap();
    assert_eq!(client.device.clear_faults().unwrap(), 0);
    exchange(&client, &server, b"still alive");
}

fn second_path() -> (Fabric, Path) {
    let address = IpAddr::from([127, 0, 0, 2]);
    let fabric = Fabric::with_options(&[("port", "127.0.0.1,127.0.0.2")]).unwrap();
    (fabric, Path::to(address).source(address))
}

#[test]
fn a_connection_that_begins_with_an_alternate_path_outlives_its_port() {
    let (fabric, path) = second_path();
    let [client, server] =
        fabric.connect_with(&ConnectOptions::new().alternate_path(path)).unwrap();
    exchange(&client, &server, b"before");
    let start = Instant::now();
    while !(client.queue_pair.has_alternate_path() && server.queue_pair.has_alternate_path()) {
        assert!(start.elapsed() < LIMIT, "the two ends did not arm");
        std::thread::yield_now();
    }
    server.device.set_port_enabled(1, false).unwrap();
    exchange(&client, &server, b"after");
    event(&client, |it| matches!(it, Event::PathMigrated(_)));
}

#[test]
fn a_manual_connection_migrates_when_told() {
    let (fabric, path) = second_path();
    let mut hosts = fabric.connect().unwrap();
    for host in &mut hosts {
        let options = QueuePairOptions::reliable(&host.completions);
        host.queue_pair = host.domain.create_queue_pair(&options).unwrap();
    }
    let [client, server] = &hosts;
    assert_eq!(client.queue_pair.migrate().unwrap_err().kind(), ErrorKind::InvalidInput);
    for (own, other) in [(client, server), (server, client)] {
        let peer = other.queue_pair.endpoint().unwrap();
        own.queue_pair.connect_manually(&peer, &ConnectOptions::new()).unwrap();
        own.queue_pair.set_alternate_path(path).unwrap();
    }
    exchange(client, server, b"there");
    exchange(server, client, b"back");
    client.queue_pair.migrate().unwrap();
    exchange(client, server, b"moved");
    event(server, |it| matches!(it, Event::PathMigrated(_)));
}
