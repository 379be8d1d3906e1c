//! Each operation when all is well.

use softverbs_proto::iwarp::{Closed, Ending, Options};
use softverbs_proto::verbs::{Opcode as Done, Operation, Remote, SendFlags, Sge, Status};
use softverbs_wire::Key;
use softverbs_wire::iwarp::{AtomicRequest, AtomicResponse, Header, Opcode};
use softverbs_wire::roce::{AtomicOp, Extra};

use crate::pair::{KEY, Pair, SEND, Side, at};

fn opcodes(side: &Side) -> Vec<Opcode> {
    side.segments().iter().map(|(header, _)| header.opcode).collect()
}

#[test]
fn messages_of_every_size_arrive_whole() {
    for len in [0, 1, 7, 32767, 32768, 32769, 300_001] {
        let mut pair = Pair::connected();
        let data = pair.client.bytes(1, len);
        pair.server.post_recv(3, len);
        pair.client.post(SEND, 1, len);
        pair.client.post(Operation::Write { to: at(500_005), immediate: None }, 1, len);
        pair.client.post(Operation::Read { from: at(500_005) }, 400_002, len);
        pair.settle();
        assert_eq!(pair.client.statuses(), [Status::Success; 3]);
        assert_eq!(pair.server.receives()[0].byte_len, len);
        assert!(pair.server.bytes(3, len) == data && pair.client.bytes(400_002, len) == data);
    }
}

#[test]
fn empty_messages_need_no_key() {
    let mut pair = Pair::connected();
    let nowhere = Remote { addr: u64::MAX, rkey: Key(0) };
    pair.client.post(Operation::Write { to: nowhere, immediate: None }, 0, 0);
    pair.client.post(Operation::Read { from: nowhere }, 0, 0);
    pair.settle();
    assert_eq!(pair.client.statuses(), [Status::Success; 2]);
}

#[test]
fn each_send_variant_and_immediate_data_has_its_opcode() {
    let write = Operation::Write { to: at(64), immediate: Some(0x0102_0304) };
    let (immediate, invalidate) = (Extra::Immediate(0x0102_0304), Extra::Invalidate(KEY));
    let cases = [
        (SEND, [Opcode::Send, Opcode::SendSolicited], Done::Receive, Extra::None),
        (
            Operation::SendInvalidate { rkey: KEY },
            [Opcode::SendInvalidate, Opcode::SendSolicitedInvalidate],
            Done::Receive,
            invalidate,
        ),
        (
            write,
            [Opcode::Immediate, Opcode::ImmediateSolicited],
            Done::ReceiveWriteImmediate,
            immediate,
        ),
    ];
    for (operation, sent, opcode, extra) in cases {
        for (sent, flags) in sent.into_iter().zip([SendFlags::empty(), SendFlags::SOLICITED]) {
            let mut pair = Pair::connected();
            pair.server.post_recv(0, 40_000);
            pair.client.post_with(operation, &[Sge { addr: 0, len: 40_000, lkey: KEY }], flags);
            pair.settle();
            assert_eq!(opcodes(&pair.client).last(), Some(&sent));
            let [done] = pair.server.receives()[..] else { panic!("{operation:?}") };
            assert_eq!((done.opcode, done.byte_len, done.extra), (opcode, 40_000, extra));
            assert_eq!(done.solicited, !flags.is_empty());
        }
    }
}

#[test]
fn atomics_return_the_old_value_and_wait_for_earlier_reads() {
    let mut pair = Pair::connected();
    let atomic = |op| Operation::Atomic { at: at(599_992), op };
    pair.server.set_word(599_992, 5);
    pair.client.post(Operation::Read { from: at(0) }, 0, 600_000);
    pair.client.post(atomic(AtomicOp::FetchAdd { add: 2 }), 600_000, 8);
    pair.client.post(atomic(AtomicOp::CompareSwap { compare: 6, swap: 1 }), 600_008, 8);
    pair.client.post(atomic(AtomicOp::CompareSwap { compare: 7, swap: 9 }), 600_016, 8);
    pair.settle();
    assert_eq!([0, 8, 16, 24].map(|at| pair.client.word(599_992 + at)), [5, 5, 7, 7]);
    assert_eq!(pair.server.word(599_992), 9);
}

#[test]
fn masked_atomics_follow_rfc_7306() {
    let (add, swap) = (AtomicRequest::FETCH_ADD, AtomicRequest::COMPARE_SWAP);
    let cases = [
        (add, 0x0101, 0x8080, 0, 0x1300),
        (swap, 0xabcd, 0x0ff0, 0x1200, 0x1bcf),
        (swap, 0xabcd, 0x0ff0, 0x1300, 0x12ff),
    ];
    for (operation, data, mask, compare, result) in cases {
        let mut server = Pair::connected().server;
        server.set_word(0, 0x12ff);
        let request = AtomicRequest {
            operation: operation.into(),
            id: 77.into(),
            stag: KEY.0.into(),
            offset: 0.into(),
            data: data.into(),
            mask: mask.into(),
            compare: compare.into(),
            compare_mask: 0xff00.into(),
        };
        server.inject(Header::untagged(Opcode::AtomicRequest, 1, 0, true), request.bytes());
        server.receive();
        assert_eq!(server.word(0), result);
        let response = AtomicResponse { id: 77.into(), original: 0x12ff.into() };
        let header = Header::untagged(Opcode::AtomicResponse, 1, 0, true);
        assert_eq!(server.segments(), [(header, response.bytes().to_vec())]);
    }
}

#[test]
fn reads_keep_to_their_depth_and_a_fence_waits_for_them() {
    let mut pair = Pair::connected();
    for _ in 0..6 {
        pair.client.post(Operation::Read { from: at(0) }, 0, 100_000);
    }
    let write = Operation::Write { to: at(0), immediate: None };
    pair.client.post_with(write, &[Sge { addr: 200_000, len: 8, lkey: KEY }], SendFlags::FENCE);
    assert_eq!(opcodes(&pair.client)[1..], [Opcode::ReadRequest; 4]);
    let before = pair.server.bytes(0, 8);
    pair.settle();
    assert_eq!(pair.client.statuses(), [Status::Success; 7]);
    assert_eq!(pair.client.bytes(0, 8), before);
}

#[test]
fn a_send_completes_only_once_tcp_has_all_of_it() {
    let mut client = Pair::connected().client;
    client.socket.limits = [100].into();
    client.post(SEND, 0, 100);
    assert!(client.stream.is_blocked() && client.statuses().is_empty());
    client.transmit();
    assert_eq!(client.statuses(), [Status::Success]);
}

#[test]
fn no_word_is_split_between_segments() {
    let mut server = Pair::connected().server;
    server.set_word(8, 0);
    server.inject(Header::tagged(Opcode::Write, KEY, 0, false), &[0xff; 12]);
    server.receive();
    assert_eq!((server.word(0), server.word(8)), (u64::MAX, 0));
    server.inject(Header::tagged(Opcode::Write, KEY, 12, true), &[0xff; 4]);
    server.receive();
    assert_eq!(server.word(8), u64::MAX);
}

#[test]
fn what_came_before_the_close_is_delivered_and_the_rest_is_flushed() {
    let mut pair = Pair::connected();
    pair.server.post_recv(0, 8);
    pair.server.post_recv(8, 8);
    pair.client.post(SEND, 0, 8);
    pair.settle();
    pair.server.socket.closed = Some(Closed::Orderly);
    pair.server.receive();
    let statuses: Vec<_> = pair.server.receives().iter().map(|done| done.status).collect();
    assert_eq!(statuses, [Status::Success, Status::Flushed]);
    assert_eq!(pair.server.stream.ending(), Some(Ending::Peer(Closed::Orderly)));
    assert_eq!(*pair.server.device.events.borrow(), []);
}

#[test]
fn only_what_the_rfcs_define_is_carried() {
    let (all, plain) = (Options::default(), Options { extensions: false, ..Options::default() });
    let write = Operation::Write { to: at(0), immediate: Some(1) };
    assert!(all.carries(&write) && !plain.carries(&write) && plain.carries(&SEND));
    assert!(!all.carries(&Operation::Send { immediate: Some(1) }));
}
