//! One exchange a test.

use softverbs_proto::cm::{
    Ece, Error, Event, Ignored, Offer, Peer, ReadDepths, Route, Slot, State, Timing,
};
use softverbs_proto::time::Time;
use softverbs_wire::Qpn;
use softverbs_wire::cm::{CommId, Dreq, Mad, Message, RejectReason, Req, SidrStatus};

use crate::pair::{Pair, SERVICE, Side, names, slot};

const DISCONNECTED: Event = Event::Disconnected { timed_out: false };

fn rejection(side: &mut Side) -> RejectReason {
    match &side.events()[..] {
        [Event::Rejected(rej)] => rej.reason,
        other => panic!("not one rejection: {other:?}"),
    }
}

#[test]
fn the_wire_describes_the_sender_and_the_agreement_the_receiver() {
    let mut pair = Pair::on_two_hosts();
    let depths = |incoming, outgoing| ReadDepths { incoming, outgoing };
    let ece = Ece { vendor_id: 0x12_3456, options: 9 };
    let offer = Offer { depths: depths(3, 7), rnr_retry_count: 4, ece, ..pair.client.offer(10) };
    let client = pair.client.cm.connect(pair.now, pair.destination(), &offer).unwrap();
    pair.exchange();
    let Some((server, Event::Request(_, req))) = pair.server.cm.poll_event() else { panic!() };
    assert_eq!((req.responder_resources, req.initiator_depth), (3, 7));
    assert_eq!(pair.server.cm.agreement(server).unwrap().depths, depths(7, 3));

    let offer = Offer { depths: depths(5, 2), rnr_retry_count: 200, ece, ..pair.server.offer(11) };
    pair.server.cm.accept(pair.now, server, &offer).unwrap();
    pair.exchange();
    let active = pair.client.cm.agreement(client).unwrap();
    let passive = pair.server.cm.agreement(server).unwrap();
    assert_eq!((active.depths, passive.depths), (depths(2, 5), depths(5, 2)));
    assert_eq!((active.rnr_retry_count, passive.rnr_retry_count), (7, 4));
    assert_eq!((active.retry_count, passive.retry_count), (7, 7));
    assert_eq!((active.remote_qpn.get(), passive.remote_qpn.get()), (11, 10));
    assert_eq!((active.receive_psn, passive.send_psn), (req.starting_psn, req.starting_psn));
    assert_eq!(active.send_psn, passive.receive_psn);
    assert_eq!((active.remote_ece, passive.remote_ece), (ece, ece));
    assert_eq!(active.path, passive.path.reversed());
    assert_eq!((Slot::of(client), Slot::of(server)), (Some(slot(1)), Some(slot(2))));
}

#[test]
fn the_first_side_to_disconnect_waits_for_the_second() {
    let mut pair = Pair::on_two_hosts();
    let (client, server) = pair.established(10);
    pair.client.cm.disconnect(pair.now, client).unwrap();
    assert_eq!(pair.exchange(), ["DREQ"]);
    assert_eq!((pair.client.events(), pair.server.events()), (vec![], vec![DISCONNECTED]));
    pair.server.cm.disconnect(pair.now, server).unwrap();
    assert_eq!(pair.exchange(), ["DREP"]);
    assert!(pair.wait() && !pair.wait());
    assert_eq!((pair.now - Time::default()).as_millis(), 536);
    assert_eq!(pair.client.events(), [DISCONNECTED, Event::TimeWaitExit]);
    assert_eq!(pair.server.events(), [Event::TimeWaitExit]);
}

#[test]
fn crossing_dreqs_disconnect_each_side_once() {
    let mut pair = Pair::on_two_hosts();
    let (client, server) = pair.established(10);
    pair.client.cm.disconnect(pair.now, client).unwrap();
    pair.server.cm.disconnect(pair.now, server).unwrap();
    assert_eq!(pair.exchange(), ["DREQ", "DREQ", "DREP", "DREP"]);
    assert_eq!([pair.client.events(), pair.server.events()], [[DISCONNECTED], [DISCONNECTED]]);
}

#[test]
fn a_lost_drep_is_repeated_after_the_id_has_gone() {
    let mut pair = Pair::on_two_hosts();
    let (client, server) = pair.established(10);
    pair.client.cm.disconnect(pair.now, client).unwrap();
    pair.exchange();
    pair.server.cm.release(pair.now, server);
    assert_eq!(names(&pair.server.sent()), ["DREP"]);
    assert!(pair.wait() && pair.wait());
    assert_eq!(pair.server.cm.connection_count(), 0);
    assert_eq!(pair.exchange(), ["DREQ", "DREP"]);
    assert_eq!(pair.client.events(), [DISCONNECTED]);
}

#[test]
fn unanswered_messages_are_sent_sixteen_times() {
    let mut pair = Pair::on_two_hosts();
    pair.connect(10);
    while pair.wait() {}
    assert_eq!(names(&pair.client.sent()), ["REQ"; 16]);
    assert_eq!(pair.client.events(), [Event::TimedOut]);
    assert_eq!((pair.now - Time::default()).as_secs(), 77);

    pair.replied(20);
    while pair.wait() {}
    assert_eq!(names(&pair.server.sent()), ["REP"; 15]);
    assert_eq!(pair.server.events(), [Event::TimedOut]);

    let (client, _) = pair.established(30);
    pair.client.cm.disconnect(pair.now, client).unwrap();
    while pair.wait() {}
    assert_eq!(names(&pair.client.sent()), ["DREQ"; 16]);
    assert_eq!(
        pair.client.events(),
        [Event::Disconnected { timed_out: true }, Event::TimeWaitExit]
    );
}

#[test]
fn a_local_peer_is_waited_for_until_patience_is_withdrawn() {
    let mut pair = Pair::on_one_host();
    let client = pair.connect(10);
    for _ in 0..1000 {
        assert!(pair.wait());
    }
    assert_eq!(pair.client.events(), []);
    pair.client.cm.set_patient(client, false);
    while pair.wait() {}
    assert_eq!(pair.client.events(), [Event::TimedOut]);
}

#[test]
fn a_repeated_req_or_rep_draws_an_mra_that_lengthens_the_wait() {
    let mut pair = Pair::on_two_hosts();
    let (client, server) = pair.requested(10);
    pair.wait();
    assert_eq!(pair.exchange(), ["REQ", "MRA"]);
    assert_eq!((pair.client.cm.next_deadline().unwrap() - pair.now).as_secs(), 69);
    assert_eq!(pair.server.events(), []);

    pair.server.cm.accept(pair.now, server, &pair.server.offer(11)).unwrap();
    pair.exchange();
    pair.wait();
    assert_eq!(pair.exchange(), ["REP", "MRA"]);
    assert_eq!((pair.server.cm.next_deadline().unwrap() - pair.now).as_secs(), 69);
    pair.client.cm.confirm(client).unwrap();
    pair.exchange();
    assert_eq!(pair.server.events(), [Event::Established]);
}

#[test]
fn a_lost_rtu_is_made_good_by_a_resend_by_data_or_by_a_dreq() {
    let lose_rtu = || {
        let mut pair = Pair::on_two_hosts();
        let (client, server) = pair.replied(10);
        pair.client.cm.confirm(client).unwrap();
        pair.client.sent();
        (pair, client, server)
    };
    let (mut pair, ..) = lose_rtu();
    pair.wait();
    assert_eq!(pair.exchange(), ["REP", "RTU"]);
    assert_eq!(pair.server.events(), [Event::Established]);

    let (mut pair, _, server) = lose_rtu();
    pair.server.cm.notify_established(pair.now, server).unwrap();
    assert_eq!(pair.server.events(), [Event::Established]);
    assert!(pair.server.cm.notify_established(pair.now, server).is_err() && !pair.wait());

    let (mut pair, client, _) = lose_rtu();
    pair.client.cm.disconnect(pair.now, client).unwrap();
    pair.exchange();
    assert_eq!(pair.server.events(), [DISCONNECTED]);
}

#[test]
fn a_disconnect_before_the_rtu_follows_it() {
    let mut pair = Pair::on_two_hosts();
    let (client, server) = pair.replied(10);
    pair.server.cm.disconnect(pair.now, server).unwrap();
    pair.client.cm.confirm(client).unwrap();
    assert_eq!(pair.exchange(), ["RTU", "DREQ"]);
    assert_eq!(pair.client.events(), [DISCONNECTED]);
}

#[test]
fn a_rejection_carries_private_data() {
    let mut pair = Pair::on_two_hosts();
    let (_, server) = pair.requested(10);
    let mut reject =
        |data: &[u8]| pair.server.cm.reject(pair.now, server, RejectReason::CONSUMER, data);
    assert!(matches!(reject(&[1; 149]), Err(Error::Message(_))));
    reject(&[1; 148]).unwrap();
    assert_eq!(reject(&[]), Err(Error::State { action: "reject", state: State::Idle }));
    pair.exchange();
    let [Event::Rejected(rej)] = &pair.client.events()[..] else { panic!() };
    assert_eq!((rej.local_comm_id, rej.private_data.0), (CommId::UNKNOWN, [1; 148]));
    assert!(!pair.wait());
}

#[test]
fn a_client_that_gives_up_is_found_by_its_guid() {
    let mut pair = Pair::on_two_hosts();
    let (client, _) = pair.requested(10);
    pair.client.cm.release(pair.now, client);
    let rej = pair.client.cm.poll_transmit().unwrap();
    assert_eq!(rej.service, Some(SERVICE));
    pair.server.cm.handle_mad(pair.now, pair.server.route, &rej.mad).unwrap();
    assert_eq!(rejection(&mut pair.server), RejectReason::TIMEOUT);
    assert_eq!(pair.client.cm.connection_count(), 0);
}

#[test]
fn a_discarded_request_comes_again() {
    let mut pair = Pair::on_two_hosts();
    let (_, server) = pair.requested(10);
    pair.server.cm.discard(server);
    pair.wait();
    assert_eq!(pair.exchange(), ["REQ"]);
    assert!(matches!(pair.server.events()[..], [Event::Request(..)]));
}

#[test]
fn a_qp_offered_twice_ends_both_connections() {
    let mut pair = Pair::on_two_hosts();
    pair.established(10);
    pair.connect(10);
    assert_eq!(pair.exchange(), ["REQ", "DREQ", "REJ"]);
    let [DISCONNECTED, Event::Rejected(rej)] = &pair.client.events()[..] else { panic!() };
    assert_eq!(rej.reason, RejectReason::STALE_CONNECTION);

    let mut pair = Pair::on_two_hosts();
    pair.established(10);
    let (_, server) = pair.requested(20);
    pair.server.cm.accept(pair.now, server, &pair.server.offer(11)).unwrap();
    assert_eq!(pair.exchange(), ["REP", "DREQ", "REJ"]);
    assert_eq!(rejection(&mut pair.client), RejectReason::STALE_CONNECTION);
}

#[test]
fn a_qp_may_connect_again_during_time_wait() {
    let mut pair = Pair::on_two_hosts();
    let (client, server) = pair.established(10);
    pair.client.cm.release(pair.now, client);
    pair.server.cm.release(pair.now, server);
    pair.exchange();
    assert_eq!(pair.server.cm.state(server), Some(State::TimeWait));
    pair.established(10);
}

#[test]
fn a_qp_number_may_return_although_the_server_never_answers_the_dreq() {
    let mut pair = Pair::on_two_hosts();
    let (client, server) = pair.established(10);
    pair.client.cm.release(pair.now, client);
    assert_eq!(pair.exchange(), ["DREQ"]);
    assert_eq!(pair.server.events(), [DISCONNECTED]);
    // Both ends offer the numbers that they had.
    pair.established(10);
    assert_eq!(pair.server.cm.state(server), Some(State::DreqReceived));
}

#[test]
fn a_closed_port_rejects_only_a_request_that_is_unanswered() {
    let mut pair = Pair::on_two_hosts();
    let (established, _) = pair.established(10);
    let unanswered = pair.connect(20);
    pair.client.cm.handle_closed_port(pair.now, established);
    pair.client.cm.handle_closed_port(pair.now, unanswered);
    assert_eq!(rejection(&mut pair.client), RejectReason::INVALID_SERVICE_ID);
    assert_eq!(pair.client.cm.state(established), Some(State::Established));
}

#[test]
fn a_dead_process_is_reported_as_its_kernel_would() {
    let mut pair = Pair::on_one_host();
    let kill_each = |pair: &mut Pair| {
        pair.client.cm.handle_peer_death(pair.now, slot(2));
        pair.server.cm.handle_peer_death(pair.now, slot(1));
    };
    pair.requested(10);
    kill_each(&mut pair);
    assert_eq!(rejection(&mut pair.client), RejectReason::CONSUMER);
    assert_eq!(rejection(&mut pair.server), RejectReason::TIMEOUT);

    let (client, server) = pair.established(10);
    pair.client.cm.handle_peer_death(pair.now, slot(3));
    assert_eq!(pair.client.events(), []);
    pair.client.cm.disconnect(pair.now, client).unwrap();
    pair.client.sent();
    kill_each(&mut pair);
    assert_eq!([pair.client.events(), pair.server.events()], [[DISCONNECTED], [DISCONNECTED]]);
    pair.server.cm.disconnect(pair.now, server).unwrap();
    assert_eq!(pair.server.sent(), []);
    assert_eq!(pair.server.cm.state(server), Some(State::TimeWait));
}

#[test]
fn a_dreq_needs_the_right_peer_ids_and_qp() {
    let mut pair = Pair::on_one_host();
    let (local_comm_id, remote_comm_id) = pair.established(10);
    let good = Dreq { local_comm_id, remote_comm_id, remote_qpn: Qpn::new(11), ..Dreq::default() };
    let route = pair.server.route;
    for (route, dreq) in [
        (Route { peer: Peer::Network, ..route }, good.clone()),
        (route, Dreq { local_comm_id: CommId(5), ..good.clone() }),
        (route, Dreq { remote_qpn: Qpn::new(12), ..good.clone() }),
    ] {
        assert!(pair.server.cm.handle_mad(pair.now, route, &Mad::new(1, dreq)).is_err());
        assert_eq!(pair.server.cm.state(remote_comm_id), Some(State::Established));
    }
    assert_eq!(pair.server.cm.handle_mad(pair.now, route, &Mad::new(1, good)), Ok(()));
}

#[test]
fn a_bad_mtu_is_refused() {
    let mut pair = Pair::on_two_hosts();
    let mut answer = |message: Message| {
        pair.server.cm.handle_mad(pair.now, pair.server.route, &Mad::new(77, message)).unwrap();
        let [mad] = &pair.server.sent()[..] else { panic!("not one answer") };
        assert_eq!(mad.transaction_id(), 77);
        mad.message().unwrap()
    };
    let rej = answer(Req { local_comm_id: CommId(1), ..Req::default() }.into());
    assert!(matches!(rej, Message::Rej(rej) if rej.reason == RejectReason::INVALID_MTU));
}

#[test]
fn a_lost_sidr_rep_is_repeated_without_a_second_event() {
    let mut pair = Pair::on_two_hosts();
    pair.client
        .cm
        .resolve(pair.now, pair.client.route, (SERVICE, 0xffff), Timing::default(), b"?")
        .unwrap();
    pair.exchange();
    let Some((id, Event::ResolutionRequest(..))) = pair.server.cm.poll_event() else { panic!() };
    pair.server.cm.answer_resolution(id, Ok((Qpn::new(9), 0x1234)), b"!").unwrap();
    let lost = pair.server.sent();
    pair.wait();
    assert_eq!(pair.exchange(), ["SIDR_REQ", "SIDR_REP"]);
    assert_eq!(pair.server.events(), []);
    let [Event::Resolved(rep)] = &pair.client.events()[..] else { panic!() };
    assert_eq!((rep.status, rep.qpn.get(), rep.qkey), (SidrStatus::SUCCESS, 9, 0x1234));
    let late = pair.client.cm.handle_mad(pair.now, pair.client.route, &lost[0]);
    assert_eq!(late, Err(Ignored::State(State::Idle)));
}

#[test]
fn ten_thousand_connections_come_and_go() {
    let mut pair = Pair::on_one_host();
    let ids: Vec<_> = (1..=10_000).map(|n| pair.established(2 * n)).collect();
    for (client, server) in ids {
        pair.client.cm.release(pair.now, client);
        pair.exchange();
        assert_eq!(pair.server.cm.poll_event(), Some((server, DISCONNECTED)));
        pair.server.cm.release(pair.now, server);
        pair.exchange();
    }
    while pair.wait() {}
    assert_eq!((pair.client.cm.connection_count(), pair.server.cm.connection_count()), (0, 0));
}

#[test]
fn a_released_connection_is_freed_soon_whatever_its_time_out() {
    let mut pair = Pair::on_two_hosts();
    let mut destination = pair.destination();
    destination.path.local_ack_timeout = 31;
    let client = pair.client.cm.connect(pair.now, destination, &pair.client.offer(10)).unwrap();
    pair.exchange();
    let (server, _) = pair.server.cm.poll_event().unwrap();
    pair.server.cm.accept(pair.now, server, &pair.server.offer(11)).unwrap();
    pair.exchange();
    pair.client.cm.confirm(client).unwrap();
    // One is released before its time-wait, and the other during it.
    pair.client.cm.release(pair.now, client);
    pair.exchange();
    pair.server.cm.disconnect(pair.now, server).unwrap();
    pair.exchange();
    assert_eq!(pair.server.cm.state(server), Some(State::TimeWait));
    pair.server.cm.release(pair.now, server);
    while pair.wait() {}
    assert_eq!((pair.now - Time::default()).as_secs(), 1);
    assert_eq!((pair.client.cm.connection_count(), pair.server.cm.connection_count()), (0, 0));
}
