//! The connection manager, and events.

use std::time::Duration;

use softverbs::{
    Cause, ConnectOptions, Error, ErrorKind, Event, QueuePairOptions, RejectReason, Status, Target,
    Work,
};

use super::{End, LIMIT, Rig, usual};

cases! {
    each_side_learns_the_others_private_data_and_address,
    read_depths_are_named_by_direction,
    a_rejection_carries_private_data,
    a_rejection_carries_its_reason(Ib, Softverbs),
    a_dropped_request_is_rejected,
    a_closed_port_refuses_and_the_receives_come_back,
    a_request_that_nobody_takes_times_out,
    mistakes_in_connecting_are_refused,
    a_disconnection_flushes_both_sides_unasked,
    dropping_a_queue_pair_disconnects_its_peer,
    a_raw_service_gets_all_the_private_data(ServiceIds),
    endpoints_connect_without_the_manager(Ib),
    a_send_with_no_receive_fails_after_the_retries(Ib),
}

/// Connects to a listener whose request `answer` gets, and returns why that failed.
fn refused(rig: &Rig, answer: impl FnOnce(softverbs::ConnectRequest)) -> Error {
    let client = End::new(&rig.client, usual);
    let listener = rig.server.listen((rig.address, 0)).unwrap();
    client.qp.start_connect(listener.local_address(), &ConnectOptions::new()).unwrap();
    answer(listener.wait(LIMIT).unwrap());
    client.qp.wait_connected().unwrap_err()
}

fn each_side_learns_the_others_private_data_and_address(rig: &Rig) {
    let [client, server] = rig.ends(usual);
    let terms = [b"ask", b"say"].map(|data| ConnectOptions::new().private_data(data));
    let [of_server, of_client] = rig.connect([&client.qp, &server.qp], terms.each_ref());
    assert!(of_client.private_data.starts_with(b"ask"));
    assert!(of_server.private_data.starts_with(b"say"));
    assert_eq!(of_server.address, of_client.local_address);
    assert_eq!(of_client.address.ip(), rig.address);
    assert_eq!(client.qp.peer(), Some(of_server));
    assert!(client.qp.is_connected() && server.qp.is_connected());
}

fn read_depths_are_named_by_direction(rig: &Rig) {
    let [client, server] = rig.ends(usual);
    let asked = ConnectOptions::new().outgoing_reads(5).incoming_reads(2);
    let granted = ConnectOptions::new().incoming_reads(3);
    let [of_server, of_client] = rig.connect([&client.qp, &server.qp], [&asked, &granted]);
    assert_eq!((of_client.incoming_reads, of_client.outgoing_reads), (5, 2));
    assert_eq!((of_server.outgoing_reads, of_server.incoming_reads), (3, 2));
}

fn a_rejection_carries_private_data(rig: &Rig) {
    let error = refused(rig, |request| request.reject(b"busy").unwrap());
    let rejection = error.rejection().unwrap();
    assert_eq!((error.kind(), rejection.reason), (ErrorKind::Rejected, RejectReason::CONSUMER));
    assert!(rejection.private_data.starts_with(b"busy"));
}

fn a_rejection_carries_its_reason(rig: &Rig) {
    let reason = RejectReason::NO_QUEUE_PAIR;
    let error = refused(rig, |request| request.reject_because(reason, b"").unwrap());
    assert_eq!(error.rejection().unwrap().reason, reason);
}

fn a_dropped_request_is_rejected(rig: &Rig) {
    assert_eq!(refused(rig, drop).kind(), ErrorKind::Rejected);
}

fn a_closed_port_refuses_and_the_receives_come_back(rig: &Rig) {
    let client = End::new(&rig.client, usual);
    let closed = rig.server.listen((rig.address, 0)).unwrap().local_address();
    client.post_receive(8);
    let error = client.qp.connect(closed, &ConnectOptions::new()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Rejected, "{error}");
    assert_eq!(client.next().status(), Status::Flushed);
    client.event(|it| matches!(it, Event::ConnectFailed(qp, _) if *qp == client.qp.number()));
}

fn a_request_that_nobody_takes_times_out(rig: &Rig) {
    let client = End::new(&rig.client, usual);
    let listener = rig.server.listen((rig.address, 0)).unwrap();
    assert_eq!(listener.wait(Duration::ZERO).unwrap_err().kind(), ErrorKind::TimedOut);
    let impatient = ConnectOptions::new().timeout(Duration::from_millis(50));
    let error = client.qp.connect(listener.local_address(), &impatient).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TimedOut);
}

fn mistakes_in_connecting_are_refused(rig: &Rig) {
    let [client, _server] = rig.pair();
    let listener = rig.server.listen((rig.address, 0)).unwrap();
    let address = listener.local_address();
    assert_eq!(rig.client.listen(address).unwrap_err().kind(), ErrorKind::AddressInUse);
    let again = client.qp.connect(address, &ConnectOptions::new());
    assert_eq!(again.unwrap_err().kind(), ErrorKind::InvalidInput);
    let wrong = ConnectOptions::new().private_data(&[0; 600]);
    for options in [wrong, ConnectOptions::new().outgoing_reads(255)] {
        let error = End::new(&rig.client, usual).qp.connect(address, &options).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error}");
    }
}

fn a_disconnection_flushes_both_sides_unasked(rig: &Rig) {
    let [client, server] = rig.pair();
    [&client, &server].iter().for_each(|end| end.post_receive(8));
    client.qp.disconnect().unwrap();
    for end in [&server, &client] {
        let flushed = end.next();
        assert_eq!(flushed.status(), Status::Flushed);
        assert_eq!(flushed.into_payload().into_buffer().unwrap().capacity(), 8);
        end.event(|it| matches!(it, Event::Disconnected(qp) if *qp == end.qp.number()));
        assert!(!end.qp.is_connected());
    }
}

fn dropping_a_queue_pair_disconnects_its_peer(rig: &Rig) {
    let [client, server] = rig.pair();
    server.post_receive(8);
    drop(client);
    assert_eq!(server.next().status(), Status::Flushed);
}

fn a_raw_service_gets_all_the_private_data(rig: &Rig) {
    for id in [0x1000_0000_00ab_cdef, 0x1000_0000_00ab_0000, 0x0001_1f90] {
        let [client, server] = rig.ends(usual);
        let (service, hello) = (Target::Service { address: rig.address, id }, [7; 92]);
        let listener = rig.server.listen(service).unwrap();
        assert_eq!(rig.client.listen(service).unwrap_err().kind(), ErrorKind::AddressInUse);
        client.qp.start_connect(service, &ConnectOptions::new().private_data(&hello)).unwrap();
        let peer = server.qp.accept(listener.wait(LIMIT).unwrap(), &ConnectOptions::new());
        assert_eq!(peer.unwrap().private_data, hello);
        client.qp.wait_connected().unwrap();
        server.post_receive(8);
        client.succeed(Work::send_inline(b"raw"));
        assert_eq!(server.message(), b"raw");

        let other = Target::Service { address: rig.address, id: id + 1 };
        let error = End::new(&rig.client, usual).qp.connect(other, &ConnectOptions::new());
        assert_eq!(error.unwrap_err().rejection().unwrap().reason, RejectReason::NO_LISTENER);
    }
}

fn endpoints_connect_without_the_manager(rig: &Rig) {
    let [client, server] = rig.ends(QueuePairOptions::reliable);
    for (own, other) in [(&client, &server), (&server, &client)] {
        let peer = softverbs::Endpoint::from_bytes(other.qp.endpoint().unwrap().to_bytes());
        own.qp.connect_manually(&peer, &ConnectOptions::new()).unwrap();
    }
    server.post_receive(8);
    client.succeed(Work::send_inline(b"manual"));
    assert_eq!(server.message(), b"manual");
}

fn a_send_with_no_receive_fails_after_the_retries(rig: &Rig) {
    let [client, server] = rig.ends(usual);
    let terms = ConnectOptions::new().receiver_not_ready_retries(Some(2));
    rig.connect([&client.qp, &server.qp], [&terms; 2]);
    let error = client.complete(Work::send_inline(b"early")).check().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Work(Status::RnrRetryExceeded));
    let expected = rig.has(&[super::Need::Softverbs]).then_some(Cause::NoReceive);
    assert_eq!(error.diagnosis().map(|it| it.cause()), expected, "{error}");
}
