//! Each mistake draws the Terminate that the RFCs give it, and both programs hear of it.

use softverbs_proto::iwarp::{Closed, Ending, Options};
use softverbs_proto::verbs::{Operation, QpEvent, QpState, Remote, SendFlags, Sge, Status};
use softverbs_wire::Key;
use softverbs_wire::iwarp::{Cause, Header, Opcode, ReadRequest};
use softverbs_wire::roce::AtomicOp;

use crate::pair::{FOREIGN_KEY, KEY, LOCAL_KEY, Pair, SEND, SIZE, at};

const ADD: AtomicOp = AtomicOp::FetchAdd { add: 1 };

#[track_caller]
fn assert_server_terminates(pair: &mut Pair, cause: Cause) {
    pair.settle();
    assert_eq!(pair.server.stream.ending(), Some(Ending::SentTerminate(cause)));
    assert_eq!(pair.client.stream.ending(), Some(Ending::ReceivedTerminate(cause)));
    assert_eq!([pair.client.core.state(), pair.server.core.state()], [QpState::Error; 2]);
}

#[test]
fn a_key_that_does_not_allow_an_access_ends_the_stream() {
    let key = |rkey| Remote { addr: 0, rkey };
    let cases = [
        (key(Key(9)), Cause::TAGGED_STAG, Cause::STAG),
        (key(LOCAL_KEY), Cause::RIGHTS, Cause::RIGHTS),
        (key(FOREIGN_KEY), Cause::TAGGED_DOMAIN, Cause::DOMAIN),
        (at(SIZE as u64 - 8), Cause::TAGGED_BOUNDS, Cause::BOUNDS),
        (at(u64::MAX - 7), Cause::TAGGED_WRAP, Cause::WRAP),
    ];
    for (place, write_cause, read_cause) in cases {
        let mut pair = Pair::connected();
        let before = pair.server.bytes(0, SIZE as u32);
        pair.client.post(Operation::Write { to: place, immediate: None }, 0, 16);
        pair.client.post(Operation::Read { from: at(0) }, 0, 16);
        assert_server_terminates(&mut pair, write_cause);
        assert!(pair.server.bytes(0, SIZE as u32) == before);
        assert_eq!(pair.client.statuses(), [Status::Success, Status::Flushed]);
        assert_eq!(*pair.client.device.events.borrow(), [QpEvent::AccessError]);

        let mut pair = Pair::connected();
        for from in [at(0), place, at(0)] {
            pair.client.post(Operation::Read { from }, 0, 16);
        }
        assert_server_terminates(&mut pair, read_cause);
        assert_eq!(
            pair.client.statuses(),
            [Status::Success, Status::RemoteAccess, Status::Flushed]
        );
        assert_eq!(*pair.server.device.events.borrow(), [QpEvent::AccessError]);
    }
}

#[test]
fn a_request_that_cannot_be_served_ends_the_stream() {
    let cases = [
        (SEND, None, Cause::NO_BUFFER),
        (SEND, Some(7), Cause::TOO_LONG),
        (Operation::SendInvalidate { rkey: LOCAL_KEY }, Some(8), Cause::CANNOT_INVALIDATE),
        (Operation::Write { to: at(0), immediate: Some(1) }, None, Cause::NO_BUFFER),
        (Operation::Atomic { at: at(4), op: ADD }, None, Cause::STREAM_CATASTROPHIC),
    ];
    for (operation, receive, cause) in cases {
        let mut pair = Pair::connected();
        receive.into_iter().for_each(|len| pair.server.post_recv(0, len));
        pair.client.post(operation, 0, 8);
        assert_server_terminates(&mut pair, cause);
        let statuses: Vec<_> = pair.server.receives().iter().map(|done| done.status).collect();
        assert_eq!(statuses == [Status::LocalLength], cause == Cause::TOO_LONG);
    }
}

#[test]
fn an_invalidated_key_is_dead() {
    let mut pair = Pair::connected();
    pair.server.post_recv(0, 8);
    pair.client.post(Operation::SendInvalidate { rkey: KEY }, 0, 8);
    pair.client.post(Operation::Read { from: at(0) }, 0, 8);
    assert_server_terminates(&mut pair, Cause::STAG);
}

#[test]
fn a_peer_without_rfc_7306_refuses_an_atomic() {
    let plain = Options { extensions: false, ..Options::default() };
    let mut pair = Pair::start(Options::default(), plain, 1);
    pair.client.post(Operation::Atomic { at: at(0), op: ADD }, 0, 8);
    assert_server_terminates(&mut pair, Cause::OPCODE);
    assert_eq!(pair.client.statuses(), [Status::RemoteInvalidRequest]);
}

#[test]
fn segments_out_of_place_end_the_stream() {
    let cases = [
        (Header::untagged(Opcode::Send, 2, 0, true), 4, Cause::MSN),
        (Header::untagged(Opcode::Send, 1, 4, true), 4, Cause::OFFSET),
        (Header::untagged(Opcode::Immediate, 1, 0, true), 4, Cause::STREAM_CATASTROPHIC),
        (Header::untagged(Opcode::ReadRequest, 1, 0, true), 27, Cause::STREAM_CATASTROPHIC),
        (Header::untagged(Opcode::ReadRequest, 1, 0, false), 28, Cause::TOO_LONG),
        (Header::untagged(Opcode::AtomicResponse, 1, 0, true), 12, Cause::OPCODE),
        (Header::tagged(Opcode::ReadResponse, KEY, 0, true), 4, Cause::OPCODE),
    ];
    for (header, len, cause) in cases {
        let mut pair = Pair::connected();
        pair.server.post_recv(0, 64);
        pair.server.inject(header, &vec![0; len]);
        assert_server_terminates(&mut pair, cause);
    }
}

#[test]
fn a_response_must_fit_its_read() {
    let cases = [
        (LOCAL_KEY, 0, 16, Cause::TAGGED_STAG),
        (KEY, 8, 16, Cause::TAGGED_BOUNDS),
        (KEY, 0, 17, Cause::TAGGED_BOUNDS),
        (KEY, 0, 15, Cause::TAGGED_BOUNDS),
    ];
    for (stag, offset, len, cause) in cases {
        let mut client = Pair::connected().client;
        client.post(Operation::Read { from: at(0) }, 0, 16);
        client.inject(Header::tagged(Opcode::ReadResponse, stag, offset, true), &vec![0; len]);
        client.receive();
        assert_eq!(client.stream.ending(), Some(Ending::SentTerminate(cause)));
        assert_eq!(client.statuses(), [Status::BadResponse]);
    }
}

#[test]
fn more_reads_than_the_depth_end_the_stream() {
    let mut server = Pair::connected().server;
    let (len, source_stag) = ((SIZE as u32).into(), KEY.0.into());
    let read = ReadRequest { len, source_stag, ..ReadRequest::default() };
    for msn in 1..=5 {
        server.inject(Header::untagged(Opcode::ReadRequest, msn, 0, true), read.bytes());
    }
    server.receive();
    assert_eq!(server.stream.ending(), Some(Ending::SentTerminate(Cause::NO_BUFFER)));
}

#[test]
fn a_damaged_fpdu_places_nothing() {
    for (at, cause) in [(20, Cause::CRC), (0, Cause::MARKER_OR_LENGTH)] {
        let mut pair = Pair::connected();
        let before = pair.server.bytes(0, 64);
        pair.server.inject(Header::tagged(Opcode::Write, KEY, 0, true), &[0; 64]);
        pair.server.socket.incoming[at] ^= 0xff;
        assert_server_terminates(&mut pair, cause);
        assert_eq!(pair.server.bytes(0, 64), before);
        assert_eq!(*pair.server.device.events.borrow(), [QpEvent::Fatal]);
    }
}

#[test]
fn a_local_error_is_reported_in_its_turn() {
    let mut pair = Pair::connected();
    pair.server.post(Operation::Read { from: at(0) }, 0, 8);
    pair.server.post_with(SEND, &[Sge { addr: 0, len: 8, lkey: Key(9) }], SendFlags::empty());
    pair.server.post(SEND, 0, 8);
    assert_server_terminates(&mut pair, Cause::RDMAP_CATASTROPHIC);
    assert_eq!(pair.server.statuses(), [Status::Success, Status::LocalProtection, Status::Flushed]);
}

#[test]
fn a_read_with_no_depth_fails_here() {
    let mut pair = Pair::start(Options::default(), Options::default(), 0);
    pair.server.post(Operation::Read { from: at(0) }, 0, 8);
    assert_server_terminates(&mut pair, Cause::RDMAP_CATASTROPHIC);
    assert_eq!(pair.server.statuses(), [Status::LocalQpOperation]);
}

#[test]
fn a_terminate_is_read_even_if_sending_fails_first() {
    let mut client = Pair::connected().client;
    client.inject(Header::untagged(Opcode::Terminate, 1, 0, true), &[0x12, 2, 0, 0]);
    client.socket.closed = Some(Closed::Broken);
    client.post(SEND, 0, 8);
    assert_eq!(client.stream.ending(), Some(Ending::ReceivedTerminate(Cause::NO_BUFFER)));
    assert_eq!(client.statuses(), [Status::Flushed]);
}

#[test]
fn a_send_that_the_peer_has_taken_succeeds_though_the_next_is_cut_off() {
    let mut pair = Pair::connected();
    pair.server.post_recv(0, 100);
    pair.client.socket.limits = [0].into();
    (0..2).for_each(|_| pair.client.post(SEND, 0, 100));
    pair.client.socket.limits = [150].into();
    pair.client.transmit();
    pair.server.socket.incoming.extend(&pair.client.socket.outgoing);
    pair.server.receive();
    assert_eq!(pair.server.receives().len(), 1);
    pair.client.socket.closed = Some(Closed::Broken);
    pair.client.receive();
    assert_eq!(pair.client.statuses(), [Status::Success, Status::Flushed]);
}
