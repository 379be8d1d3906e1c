//! What an RC QP makes of answers, and of their absence (IBTA 9.7.6 and 9.9.2).

use softverbs_proto::ib::{Shape, Silence};
use softverbs_proto::verbs::Status::{self, Flushed, Success};
use softverbs_proto::verbs::{Discard, Operation, QpAttr, QpState, QpType, Queue, SendFlags, Sge};
use softverbs_sim::attributes;
use softverbs_wire::Key;
use softverbs_wire::roce::Part::{First, Last, Middle, Only};
use softverbs_wire::roce::{AtomicOp, Body, Nak};

use crate::script::{NOTHING, Script, ack, data, nak, remote, rnr, was};

const SEND: Operation = Operation::Send { immediate: None };

/// A QP that sends no early probes, and spends its retries exactly as specified.
fn strict(attr: &QpAttr) -> Script {
    let mut qp = Script::new(QpType::Rc, attr);
    (qp.node.wire.shape, qp.node.wire.silence) = (Shape::Lossless { burst: 4096 }, Silence::Lost);
    qp
}

fn with_sends(mut qp: Script, count: usize) -> Script {
    (0..count).for_each(|_| drop(qp.post_send(8)));
    qp
}

#[test]
fn a_message_is_cut_at_the_mtu_and_only_its_last_packet_solicits() {
    let mut qp = Script::rc();
    let operation = Operation::Write { to: remote(qp.region), immediate: Some(1) };
    let packets = ["0 write first 256B", "1 write middle 256B", "2 write last immediate 1B!"];
    assert_eq!(qp.post_with(SendFlags::SOLICITED, operation, qp.at(0, 513)), packets);
    assert!(qp.output.iter().map(|frame| frame.parse().0.solicited).eq([false, false, true]));
    assert_eq!(qp.post_send(256), ["3 send only 256B!"]);
    assert_eq!(qp.post_send(0), ["4 send only 0B!"]);
}

#[test]
fn acks_are_cumulative_and_ghosts_are_ignored() {
    let mut qp = with_sends(Script::rc(), 3);
    for (psn, ghost) in [(3, ack()), (0x80_0000, ack()), (3, nak(Nak::RemoteAccess)), (3, was(0))] {
        assert_eq!(qp.feed(psn, ghost), NOTHING);
        assert_eq!(qp.dropped, Some(Discard::UnexpectedResponse));
    }
    assert_eq!(qp.statuses(Queue::Send), []);
    qp.feed(1, ack());
    assert_eq!(qp.statuses(Queue::Send), [Success; 2]);
    for (psn, stale) in [(1, ack()), (0, nak(Nak::Sequence)), (1, rnr(1))] {
        assert_eq!(qp.feed(psn, stale), NOTHING);
    }
    assert_eq!((qp.statuses(Queue::Send), qp.state()), (vec![], QpState::Rts));
}

#[test]
fn a_sequence_nak_acknowledges_what_precedes_it_and_resends_from_mid_message() {
    let mut qp = with_sends(Script::rc(), 1);
    qp.post(Operation::Write { to: remote(qp.region), immediate: None }, qp.at(0, 600));
    assert_eq!(qp.feed(2, nak(Nak::Sequence)), ["2 write middle 256B!", "3 write last 88B!"]);
    assert_eq!(qp.statuses(Queue::Send), [Success]);
}

#[test]
fn a_second_nak_of_one_gap_resends_at_once_and_costs_no_retry() {
    let mut qp = with_sends(strict(&QpAttr { retry_cnt: 1, ..attributes() }), 1);
    for _ in 0..3 {
        assert_eq!(qp.feed(0, nak(Nak::Sequence)), ["0 send only 8B!"]);
    }
    assert_eq!(qp.wait(68), NOTHING);
    assert_eq!(qp.statuses(Queue::Send), [Status::RetryExceeded]);
}

#[test]
fn a_nak_spends_a_retry_unless_the_link_vouches_for_the_peer() {
    for (silence, outcome) in [(Silence::Lost, Status::RetryExceeded), (Silence::Alive, Success)] {
        let mut qp = with_sends(strict(&QpAttr { retry_cnt: 0, ..attributes() }), 1);
        qp.node.wire.silence = silence;
        qp.feed(0, nak(Nak::Sequence));
        qp.feed(0, ack());
        assert_eq!(qp.statuses(Queue::Send), [outcome]);
    }
}

#[test]
fn a_fatal_nak_completes_what_precedes_it_and_flushes_even_the_unsignaled() {
    for (kind, status) in [
        (Nak::InvalidRequest, Status::RemoteInvalidRequest),
        (Nak::RemoteAccess, Status::RemoteAccess),
        (Nak::RemoteOperation, Status::RemoteOperation),
    ] {
        let mut qp = with_sends(Script::rc(), 2);
        qp.post_with(SendFlags::empty(), SEND, qp.at(0, 8));
        assert_eq!(qp.feed(1, nak(kind)), NOTHING);
        assert_eq!(qp.post_send(8), NOTHING);
        assert_eq!(qp.statuses(Queue::Send), [Success, status, Flushed, Flushed]);
    }
}

#[test]
fn an_ack_beyond_an_unanswered_read_is_an_implied_nak() {
    let mut qp = with_sends(Script::rc(), 1);
    qp.post_read(8);
    qp.post_send(8);
    assert_eq!(qp.feed(2, ack()), ["1 read 8B", "2 send only 8B!"]);
    assert_eq!(qp.feed(2, ack()), NOTHING);
    assert_eq!(qp.statuses(Queue::Send), [Success]);
    qp.feed(1, data(Only, 8));
    qp.feed(2, ack());
    assert_eq!(qp.statuses(Queue::Send), [Success; 2]);
}

#[test]
fn a_read_is_repeated_from_its_gap_and_takes_either_kind_of_opcode() {
    for resumption in [First, Middle] {
        let mut qp = Script::rc();
        qp.node.wire.repairs_selectively = false;
        assert_eq!(qp.post_read(600), ["0 read 600B"]);
        qp.feed(0, data(First, 256));
        assert_eq!(qp.feed(2, data(Last, 88)), ["1 read 344B"]);
        let Body::ReadRequest(reth) = qp.output[0].parse().0.body else { panic!() };
        assert_eq!(reth.addr, qp.region.addr + 256);
        qp.feed(1, data(resumption, 256));
        qp.feed(2, data(Last, 88));
        assert_eq!(qp.statuses(Queue::Send), [Success]);
        assert_eq!(qp.bytes(0, 601), [&[1; 256][..], &[2; 256], &[3; 88], &[0]].concat());
    }
}

#[test]
fn a_read_is_repeated_in_pieces_only_if_our_own_responder_has_had_it() {
    let mut qp = Script::rc();
    qp.post_read(600);
    assert_eq!(qp.feed(0, nak(Nak::Sequence)), ["0 read 600B"]);
    let mut qp = Script::rc();
    qp.post_read(600);
    assert_eq!(qp.feed(2, data(Last, 88)), ["0 read 256B", "1 read 256B", "2 read 88B"]);
}

#[test]
fn a_response_that_is_lost_twice_is_asked_for_twice() {
    let mut qp = Script::rc();
    qp.node.wire.repairs_selectively = false;
    qp.post_read(600);
    for _ in 0..2 {
        assert_eq!(qp.feed(1, data(Middle, 256)), ["0 read 600B"]);
        assert_eq!(qp.feed(2, data(Last, 88)), NOTHING);
    }
}

#[test]
fn a_response_of_the_wrong_kind_or_length_fails_its_request() {
    for (response, status) in [
        (was(1), Status::BadResponse),
        (data(Only, 7), Status::LocalLength),
        (data(Only, 9), Status::LocalLength),
    ] {
        let mut qp = Script::rc();
        qp.post_read(8);
        qp.feed(0, response);
        assert_eq!((qp.statuses(Queue::Send), qp.bytes(0, 9)), (vec![status], vec![0; 9]));
    }
    let mut qp = with_sends(Script::rc(), 1);
    qp.feed(0, data(Only, 8));
    assert_eq!(qp.statuses(Queue::Send), [Status::BadResponse]);
}

#[test]
fn the_rnr_wait_holds_even_if_a_sequence_nak_follows() {
    let mut qp = with_sends(Script::rc(), 2);
    assert_eq!(qp.feed(0, rnr(0)), NOTHING);
    assert_eq!(qp.feed(0, nak(Nak::Sequence)), NOTHING);
    assert_eq!(qp.wait(655), NOTHING);
    assert_eq!(qp.wait(1), ["0 send only 8B!", "1 send only 8B!"]);
}

#[test]
fn rnr_retries_run_out_unless_they_are_seven() {
    for (rnr_retry, resends) in [(0, 0), (2, 2), (6, 6), (7, 20)] {
        let mut qp = with_sends(strict(&QpAttr { rnr_retry, retry_cnt: 0, ..attributes() }), 1);
        let refuse = |_| [qp.feed(0, rnr(1)), qp.wait(1)].concat().len();
        assert_eq!((0..20).map(refuse).sum::<usize>(), resends);
        let failure = (rnr_retry < 7).then_some(Status::RnrRetryExceeded);
        assert_eq!(qp.statuses(Queue::Send), failure.as_slice());
    }
}

#[test]
fn time_outs_spend_retries_and_progress_restores_them() {
    let mut qp = with_sends(strict(&QpAttr { retry_cnt: 1, ..attributes() }), 3);
    assert_eq!(qp.wait(67), NOTHING);
    assert_eq!(qp.wait(1).len(), 3);
    qp.feed(0, ack());
    assert_eq!(qp.wait(1000), ["1 send only 8B!", "2 send only 8B!"]);
    assert_eq!(qp.statuses(Queue::Send), [Success, Status::RetryExceeded, Flushed]);
}

#[test]
fn a_time_out_of_zero_waits_for_ever() {
    let mut qp = with_sends(Script::new(QpType::Rc, &QpAttr { timeout: 0, ..attributes() }), 1);
    assert_eq!(qp.wait(100_000), NOTHING);
    assert_eq!(qp.state(), QpState::Rts);
}

#[test]
fn a_read_without_a_slot_blocks_what_is_behind_it() {
    let mut qp = Script::new(QpType::Rc, &QpAttr { max_rd_atomic: 1, ..attributes() });
    let op = AtomicOp::CompareSwap { compare: 1, swap: 2 };
    assert_eq!(
        qp.post(Operation::Atomic { at: remote(qp.region), op }, qp.at(8, 8)),
        ["0 swap 1 for 2"]
    );
    assert_eq!([qp.post_read(8), qp.post_send(8)].concat(), NOTHING);
    assert_eq!(qp.feed(0, was(77)), ["1 read 8B", "2 send only 8B!"]);
    assert_eq!(qp.bytes(8, 8), 77u64.to_ne_bytes());
}

#[test]
fn a_fence_waits_for_reads_and_not_for_sends() {
    let mut qp = with_sends(Script::rc(), 1);
    assert_eq!(qp.post_with(SendFlags::FENCE, SEND, qp.at(0, 8)), ["1 send only 8B!"]);
    qp.post_read(300);
    assert_eq!(qp.post_with(SendFlags::FENCE, SEND, qp.at(0, 8)), NOTHING);
    assert_eq!(qp.feed(2, data(First, 256)), NOTHING);
    assert_eq!(qp.feed(3, data(Last, 44)), ["4 send only 8B!"]);
}

#[test]
fn a_bad_local_key_sends_nothing_and_is_reported_in_its_turn() {
    let mut qp = with_sends(Script::rc(), 1);
    assert_eq!(qp.post(SEND, Sge { lkey: Key(99), ..qp.region }), NOTHING);
    assert_eq!(qp.post_send(8), NOTHING);
    assert_eq!(qp.statuses(Queue::Send), []);
    qp.feed(0, ack());
    assert_eq!(qp.statuses(Queue::Send), [Success, Status::LocalProtection, Flushed]);
}

#[test]
fn a_read_with_a_bad_local_key_fails_when_its_response_comes() {
    let mut qp = with_sends(Script::rc(), 1);
    let (read, into) = (Operation::Read { from: remote(Sge::default()) }, qp.at(0, 8));
    assert_eq!(qp.post(read, Sge { lkey: Key(99), ..into }), ["1 read 8B"]);
    qp.post_send(8);
    assert_eq!(qp.statuses(Queue::Send), []);
    qp.feed(1, data(Only, 8));
    assert_eq!(qp.statuses(Queue::Send), [Success, Status::LocalProtection, Flushed]);
}
