//! Negotiation, and the rule that the responder does not send first.

use softverbs_proto::iwarp::{Depths, Ending, Initiator, Options, Request};
use softverbs_proto::verbs::{Operation, Status};
use softverbs_wire::iwarp::{Cause, Enhanced, Frame, Header, Kind, Opcode, Rtr};

use crate::pair::{Pair, SEND, at, negotiate};

fn with_rtr(rtr: Rtr) -> Options {
    Options { rtr, ..Options::default() }
}

fn every_option() -> impl Iterator<Item = Options> {
    let modes = [Rtr::empty(), Rtr::SEND, Rtr::WRITE, Rtr::READ, Rtr::all()].map(|rtr| (2, rtr));
    modes.into_iter().chain([(1, Rtr::all())]).flat_map(|(revision, rtr)| {
        [(false, false), (false, true), (true, false), (true, true)].map(|(crc, markers)| Options {
            revision,
            crc,
            markers,
            ..with_rtr(rtr)
        })
    })
}

fn server_speaks_first(client: Options, server: Options) {
    let mut pair = Pair::start(client, server, 1);
    pair.client.post_recv(0x1000, 700);
    pair.server.post_recv(0x2000, 700);
    pair.server.post(SEND, 0, 700);
    assert!(pair.server.stream.is_holding() && pair.server.socket.outgoing.is_empty());
    pair.settle();

    let asks = client.revision == 2 && server.revision == 2 && !client.rtr.is_empty();
    if asks && !server.rtr.is_empty() && !server.rtr.intersects(client.rtr) {
        let refused = Ending::ReceivedTerminate(Cause::NO_MATCHING_RTR);
        return assert_eq!(pair.server.stream.ending(), Some(refused));
    }
    let terms = pair.server.stream.terms();
    assert_eq!((terms.crc, terms.sends_markers), (client.crc || server.crc, client.markers));
    assert_eq!(pair.client.receives().len(), usize::from(asks));
    assert_eq!(pair.server.sent.is_empty(), !asks);
    assert_eq!((pair.server.receives(), pair.client.statuses()), (vec![], vec![]));

    pair.client.post(SEND, 0, 600);
    pair.client.post(Operation::Read { from: at(0) }, 0x3000, 900);
    pair.settle();
    assert_eq!(pair.client.bytes(0x1000, 700), pair.server.bytes(0, 700));
    assert_eq!(pair.server.bytes(0x2000, 600), pair.client.bytes(0, 600));
    assert_eq!(pair.client.bytes(0x3000, 900), pair.server.bytes(0, 900));
    assert_eq!(pair.client.statuses(), [Status::Success; 2]);
    assert_eq!(pair.server.statuses(), [Status::Success]);
}

#[test]
fn a_server_speaks_first_under_every_pairing() {
    for client in every_option() {
        for server in every_option() {
            let outcome = std::panic::catch_unwind(|| server_speaks_first(client, server));
            assert!(outcome.is_ok(), "{client:?} to {server:?}");
        }
    }
}

#[test]
fn the_initiator_sends_the_type_that_the_reply_picks() {
    let types =
        [(Rtr::READ, Opcode::ReadRequest), (Rtr::WRITE, Opcode::Write), (Rtr::SEND, Opcode::Send)];
    for (rtr, opcode) in types {
        // Even a Read needs no read depth of the programs.
        let mut pair = Pair::start(Options::default(), with_rtr(rtr), 0);
        pair.settle();
        let sent: Vec<_> = pair.client.segments().iter().map(|(header, _)| header.opcode).collect();
        assert_eq!(sent, [opcode]);
        assert_eq!((pair.client.stream.ending(), pair.server.stream.ending()), (None, None));
        assert!(!pair.server.stream.is_holding());
    }
}

#[test]
fn only_the_first_empty_send_is_hidden() {
    let mut pair = Pair::start(with_rtr(Rtr::SEND), Options::default(), 1);
    pair.server.post_recv(0, 8);
    pair.server.post_recv(8, 8);
    pair.client.post(SEND, 0, 0);
    pair.settle();
    assert_eq!(pair.server.receives().iter().map(|done| done.byte_len).collect::<Vec<_>>(), [0]);
}

#[test]
fn another_first_message_than_the_agreed_one_is_refused() {
    let mut pair = Pair::start(with_rtr(Rtr::WRITE), Options::default(), 1);
    pair.server.inject(Header::untagged(Opcode::Send, 1, 0, true), &[]);
    pair.server.receive();
    assert_eq!(pair.server.stream.ending(), Some(Ending::SentTerminate(Cause::NO_MATCHING_RTR)));
}

#[test]
fn an_initiator_takes_what_a_responder_sends_early() {
    let mut pair = Pair::start(with_rtr(Rtr::empty()), Options::default(), 1);
    pair.client.post_recv(0, 8);
    pair.server.post(SEND, 0, 8);
    pair.server.stream.stop_holding();
    pair.settle();
    assert_eq!(pair.client.receives()[0].status, Status::Success);
}

#[test]
fn nobody_issues_more_reads_than_the_other_serves() {
    let depths = |client: (u8, u8), server: (u8, u8)| {
        let side = |(ird, ord)| (Options::default(), Depths { ird, ord });
        let (client, server) = negotiate(side(client), side(server));
        [client.depths, server.depths].map(|Depths { ird, ord }| (ird, ord))
    };
    assert_eq!(depths((16, 0), (0, 8)), [(8, 0), (0, 8)]);
    assert_eq!(depths((3, 7), (5, 2)), [(2, 5), (5, 2)]);
    assert_eq!(depths((3, 7), (9, 9)), [(3, 7), (9, 3)]);
}

fn frame(kind: Kind, ird: u16, ord: u16) -> Frame<'static> {
    let enhanced = Some(Enhanced { peer_to_peer: false, rtr: Rtr::empty(), ird, ord });
    Frame {
        kind,
        revision: 2,
        markers: false,
        crc: false,
        reject: false,
        enhanced,
        private_data: &[],
    }
}

#[test]
fn an_unnegotiated_depth_is_echoed_in_the_opposite_field() {
    let request = frame(Kind::Request, Enhanced::UNNEGOTIATED, 2);
    let request = Request::new(Options::default(), &request).unwrap();
    assert_eq!(request.depths(), Depths { ird: 2, ord: 128 });
    let (reply, _) = request.accept(Depths { ird: 4, ord: 5 }, b"");
    let reply = Frame::parse(Kind::Reply, &reply).unwrap();
    assert_eq!(reply.enhanced, frame(Kind::Reply, 4, Enhanced::UNNEGOTIATED).enhanced);
    let depths = Depths { ird: 6, ord: 2 };
    assert_eq!(Initiator::new(Options::default(), depths, b"").conclude(&reply).depths, depths);
}

#[test]
fn a_reply_that_asks_too_much_is_refused() {
    let initiator = Initiator::new(Options::default(), Depths::default(), b"");
    let terms = initiator.conclude(&frame(Kind::Reply, 0, 129));
    assert_eq!(terms.refusal, Some(Cause::INSUFFICIENT_IRD));
}

#[test]
fn revision_1_is_tried_once_and_answered_in_kind() {
    let mut initiator = Initiator::new(Options::default(), Depths::default(), b"hello");
    assert!(initiator.fall_back() && !initiator.fall_back());
    let bytes = initiator.request();
    assert_eq!(bytes, b"MPA ID Req Frame\x40\x01\x00\x05hello");
    let request = Request::new(Options::default(), &Frame::parse(Kind::Request, &bytes).unwrap());
    assert_eq!(request.unwrap().reject(b"no"), b"MPA ID Rep Frame\x60\x01\x00\x02no");
}

#[test]
fn the_ready_to_receive_write_is_repeated_only_to_a_silent_server() {
    let mut pair = Pair::connected();
    pair.client.post_recv(0x1000, 8);
    for speaks in [false, true, false] {
        pair.client.stream.remind_server();
        pair.server.stream.remind_server();
        pair.client.transmit();
        if speaks {
            pair.server.post(SEND, 0, 8);
        }
        pair.settle();
    }
    assert_eq!([&pair.client, &pair.server].map(|side| side.segments().len()), [3, 1]);
    assert_eq!((pair.server.receives(), pair.server.stream.ending()), (vec![], None));
}

#[test]
fn without_ready_to_receive_only_a_client_that_has_spoken_reminds_its_server() {
    let mut pair = Pair::start(with_rtr(Rtr::empty()), Options::default(), 1);
    pair.server.post_recv(0x1000, 8);
    for speaks in [false, true] {
        if speaks {
            pair.client.post(SEND, 0, 8);
        }
        pair.client.stream.remind_server();
        pair.client.transmit();
        pair.settle();
        assert_eq!(pair.client.segments().len(), if speaks { 2 } else { 0 });
    }
    assert_eq!((pair.server.receives().len(), pair.server.stream.ending()), (1, None));
}
