//! What an RC QP answers to requests (IBTA 9.7.4, 9.7.5 and 9.9.3).

use softverbs_proto::verbs::{
    Access, Discard, PdId, QpAttr, QpEvent, QpState, QpType, Queue, Sge, Status,
};
use softverbs_sim::{ALL_RIGHTS, Frame, attributes};
use softverbs_wire::Key;
use softverbs_wire::roce::Part::{First, Last, Middle, Only};
use softverbs_wire::roce::{Body, Header, Service};

use crate::script::{Input, NOTHING, Script, add, read, send, write, write_immediate};

fn with_receives(count: usize) -> Script {
    let mut qp = Script::rc();
    (0..count).for_each(|_| qp.post_recv(qp.region));
    qp
}

fn assert_failed(qp: &mut Script, event: QpEvent) {
    assert_eq!((qp.state(), qp.node.machine.take_events()), (QpState::Error, vec![event]));
}

#[test]
fn acks_are_sent_on_request_and_count_whole_messages() {
    let mut qp = with_receives(1);
    let quiet = Header { ack_req: false, ..qp.header(0, send(First, 0).0) };
    assert_eq!(qp.feed_frame(&Frame::new(&quiet, &[0; 256])), NOTHING);
    for (psn, input, msn) in
        [(1, send(Middle, 256), 0), (2, send(Last, 1), 1), (2, send(Last, 1), 1)]
    {
        assert_eq!(qp.feed(psn, input), [format!("{psn} ack")]);
        assert!(matches!(qp.output[0].parse().0.body, Body::Acknowledge(aeth) if aeth.msn == msn));
    }
    assert_eq!(qp.received(), [(0, 513)]);
}

#[test]
fn a_gap_gets_one_nak_with_the_expected_psn() {
    let mut qp = with_receives(3);
    assert_eq!(qp.feed(1, send(Only, 8)), ["0 nak Sequence"]);
    assert_eq!(qp.feed(2, send(Only, 8)), NOTHING);
    assert_eq!(qp.dropped, Some(Discard::OutOfSequence));
    assert_eq!(qp.feed(0, send(Only, 8)), ["0 ack"]);
    assert_eq!(qp.feed(2, send(Only, 8)), ["1 nak Sequence"]);
    assert_eq!(qp.received(), [(0, 8)]);
}

#[test]
fn a_gap_that_is_sent_past_again_gets_another_nak() {
    let mut qp = with_receives(3);
    for _ in 0..2 {
        assert_eq!(qp.feed(1, send(Only, 8)), ["0 nak Sequence"]);
        assert_eq!(qp.feed(2, send(Only, 8)), NOTHING);
    }
}

#[test]
fn duplicates_are_acknowledged_with_the_newest_psn_and_not_executed() {
    let mut qp = with_receives(2);
    qp.feed(0, write(Only, qp.at(512, 4), 4));
    qp.feed(1, write(Only, qp.at(512, 4), 4));
    qp.feed(2, send(Only, 8));
    assert_eq!(qp.feed(0, write(Only, qp.at(512, 4), 4)), ["2 ack"]);
    assert_eq!(qp.feed(2, send(Only, 8)), ["2 ack"]);
    assert_eq!((qp.bytes(512, 4), qp.received()), (vec![2; 4], vec![(0, 8)]));
}

#[test]
fn a_read_takes_a_psn_for_each_response_across_the_wrap() {
    let rq_psn = softverbs_wire::Psn::new(0xff_ffff);
    let mut qp = Script::new(QpType::Rc, &QpAttr { rq_psn, ..attributes() });
    let answer = ["16777215 data first 256B", "0 data middle 256B", "1 data last 1B"];
    assert_eq!(qp.feed(0xff_ffff, read(qp.at(0, 513))), answer);
    assert_eq!(qp.feed(2, read(qp.at(0, 256))), ["2 data only 256B"]);
}

#[test]
fn a_duplicate_read_reads_again_from_mid_range() {
    let mut qp = Script::rc();
    qp.feed(0, read(qp.at(0, 600)));
    assert_eq!(qp.feed(3, write(Only, qp.at(256, 1), 1)), ["3 ack"]);
    assert_eq!(qp.feed(1, read(qp.at(256, 344))), ["1 data first 256B", "2 data last 88B"]);
    assert_eq!(qp.output[0].parse().1[..2], [4, 0]);
    assert_eq!(qp.feed(1, read(qp.at(256, 600))), NOTHING, "longer than the original");
    assert_eq!(qp.feed(4, write(Only, qp.at(0, 1), 1)), ["4 ack"]);
}

#[test]
fn a_duplicate_read_needs_its_key_and_the_qps_right_anew() {
    let mut qp = Script::rc();
    qp.feed(0, read(qp.at(0, 8)));
    qp.node.move_to(QpState::Rts, &QpAttr { access: Access::REMOTE_WRITE, ..attributes() });
    assert_eq!(qp.feed(0, read(qp.at(0, 8))), NOTHING);
    assert_eq!(qp.dropped, Some(Discard::BadAccess));
    qp.node.move_to(QpState::Rts, &attributes());
    qp.node.machine.deregister(qp.region);
    assert_eq!(qp.feed(0, read(qp.at(0, 8))), ["0 nak RemoteAccess"]);
}

#[test]
fn a_duplicate_atomic_gets_the_saved_result_or_nothing() {
    let mut qp = Script::rc();
    assert_eq!(qp.feed(0, add(qp.region, 5)), ["0 was 0"]);
    assert_eq!(qp.feed(1, add(qp.region, 5)), ["1 was 5"]);
    assert_eq!(qp.feed(0, add(qp.region, 5)), ["0 was 0"]);
    assert_eq!(qp.feed(1, read(qp.at(0, 8))), NOTHING, "it was no Read");
    (2..20).for_each(|psn| drop(qp.feed(psn, add(qp.region, 5))));
    assert_eq!(qp.feed(0, add(qp.region, 5)), NOTHING);
    assert_eq!(qp.dropped, Some(Discard::StaleDuplicate));
    assert_eq!(qp.bytes(0, 8), 100u64.to_ne_bytes());
}

#[test]
fn no_receive_gives_an_rnr_nak_and_silence_behind_it() {
    let mut qp = Script::rc();
    assert_eq!(qp.feed(0, send(First, 256)), ["0 rnr 12"]);
    assert_eq!(qp.feed(1, send(Last, 1)), NOTHING);
    assert_eq!(qp.dropped, Some(Discard::BehindRnr));
    qp.post_recv(qp.region);
    assert_eq!(qp.feed(0, send(First, 256)), ["0 ack"]);
}

#[test]
fn a_write_with_immediate_takes_its_receive_on_the_last_packet() {
    let mut qp = Script::rc();
    let to = qp.at(3, 300);
    assert_eq!(qp.feed(0, write(First, to, 256)), ["0 ack"]);
    assert_eq!(qp.feed(1, write_immediate(Last, to, 44)), ["1 rnr 12"]);
    qp.post_recv(qp.at(0, 0));
    assert_eq!(qp.feed(1, write_immediate(Last, to, 44)), ["1 ack"]);
    assert_eq!(qp.received(), [(0, 300)]);
    assert_eq!(qp.bytes(2, 302), [&[0][..], &[1; 256], &[2; 44], &[0]].concat());
}

#[test]
fn empty_requests_skip_the_key_and_still_take_a_psn() {
    let (mut qp, nowhere) = (with_receives(2), Sge { addr: 1, len: 0, lkey: Key(99) });
    assert_eq!(qp.feed(0, write(Only, nowhere, 0)), ["0 ack"]);
    assert_eq!(qp.feed(1, read(nowhere)), ["1 data only 0B"]);
    assert_eq!(qp.feed(2, write_immediate(Only, nowhere, 0)), ["2 ack"]);
    assert_eq!(qp.feed(3, send(Only, 0)), ["3 ack"]);
    assert_eq!(qp.received(), [(0, 0), (1, 0)]);
}

/// All but the last of `inputs` are accepted, and that one is an invalid request.
fn assert_invalid(inputs: &[Input]) {
    let mut qp = with_receives(1);
    for (psn, &input) in inputs.iter().enumerate() {
        let verdict = if psn + 1 < inputs.len() { "ack" } else { "nak InvalidRequest" };
        assert_eq!(qp.feed(psn as u32, input), [format!("{psn} {verdict}")], "{inputs:?}");
    }
    assert_eq!(qp.state(), QpState::Error);
    assert_eq!(qp.feed(inputs.len() as u32 - 1, send(Only, 1)), NOTHING);
    assert_eq!(qp.dropped, Some(Discard::QpState));
}

#[test]
fn opcodes_out_of_order_are_invalid() {
    let to = Script::rc().at(0, 600);
    assert_invalid(&[send(Middle, 256)]);
    assert_invalid(&[write(Last, to, 1)]);
    for second in [send(First, 256), send(Only, 1), write(Last, to, 1), read(to), add(to, 1)] {
        assert_invalid(&[send(First, 256), second]);
    }
    assert_invalid(&[write(First, to, 256), send(Last, 1)]);
}

#[test]
fn lengths_that_disagree_with_the_mtu_or_the_reth_are_invalid() {
    let to = |len| Script::rc().at(0, len);
    assert_invalid(&[send(First, 252)]);
    assert_invalid(&[send(Only, 257)]);
    assert_invalid(&[send(First, 256), send(Middle, 260)]);
    assert_invalid(&[send(First, 256), send(Last, 0)]);
    assert_invalid(&[write(Only, to(9), 8)]);
    assert_invalid(&[write(Only, to(7), 8)]);
    assert_invalid(&[write(First, to(256), 256)]);
    assert_invalid(&[write(First, to(300), 256), write(Last, to(0), 45)]);
    assert_invalid(&[write(First, to(300), 256), write(Middle, to(0), 256)]);
    assert_invalid(&[(read(to(8)).0, 4)]);
    assert_invalid(&[read(to((1 << 31) + 1))]);
}

#[test]
fn a_reserved_opcode_is_invalid_only_in_its_turn() {
    for opcode in [0x15, 0x18, 0x1e, 0x1f] {
        let mut qp = Script::rc();
        let mut feed = |psn| {
            let mut packet =
                Frame::new(&qp.header(psn, send(Only, 0).0), &[]).without_icrc().to_vec();
            packet[0] = opcode;
            qp.feed_frame(&Frame::seal(packet))
        };
        assert_eq!(feed(0xff_ffff), NOTHING);
        assert_eq!(feed(1), ["0 nak Sequence"]);
        assert_eq!(feed(0), ["0 nak InvalidRequest"]);
        assert_failed(&mut qp, QpEvent::InvalidRequest);
    }
}

#[test]
fn an_operation_that_the_qp_does_not_serve_is_invalid_even_if_empty() {
    let empty = Script::rc().at(0, 0);
    for input in [write(Only, empty, 0), read(empty), add(empty, 1)] {
        let mut qp = Script::new(QpType::Rc, &QpAttr { access: Access::empty(), ..attributes() });
        assert_eq!(qp.feed(0, input), ["0 nak InvalidRequest"]);
        assert_failed(&mut qp, QpEvent::InvalidRequest);
    }
}

#[test]
fn a_misaligned_atomic_is_invalid() {
    let mut qp = Script::rc();
    assert_eq!(qp.feed(0, add(qp.at(4, 8), 1)), ["0 nak InvalidRequest"]);
    assert_failed(&mut qp, QpEvent::AccessError);
}

#[test]
fn nothing_overtakes_waiting_answers_and_one_read_too_many_is_invalid() {
    let mut qp = Script::new(QpType::Rc, &QpAttr { max_dest_rd_atomic: 1, ..attributes() });
    qp.node.wire.room = 0;
    assert_eq!(qp.feed(0, read(qp.at(0, 8))), NOTHING);
    assert_eq!(qp.feed(1, write(Only, qp.at(8, 8), 8)), NOTHING);
    assert_eq!(qp.feed(2, read(qp.at(0, 8))), NOTHING);
    qp.node.wire.room = 9;
    qp.node.transmit();
    assert_eq!(qp.sent(), ["0 data only 8B", "2 nak InvalidRequest"]);
    assert_failed(&mut qp, QpEvent::AccessError);
}

#[test]
fn a_bad_key_range_domain_or_right_is_an_access_error_and_touches_nothing() {
    let requests: [fn(Sge) -> Input; 3] = [|to| write(First, to, 256), read, |at| add(at, 1)];
    for (request, case) in
        requests.into_iter().flat_map(|request| (0..6).map(move |n| (request, n)))
    {
        let mut qp = Script::rc();
        let place = match case {
            0 => Sge { lkey: Key(99), ..qp.region },
            1 => qp.at(1024, 300),
            2 => Sge { addr: qp.region.addr - 8, ..qp.region },
            3 => Sge { addr: u64::MAX - 7, ..qp.region },
            4 => qp.node.machine.register_in(PdId(2), &[0; 512], 0, ALL_RIGHTS),
            _ => qp.node.machine.register(&[0; 512], 0, Access::LOCAL_WRITE),
        };
        assert_eq!(qp.feed(0, request(place)), ["0 nak RemoteAccess"], "case {case}");
        assert_failed(&mut qp, QpEvent::AccessError);
        assert_eq!((qp.node.machine.take_stores(), qp.node.machine.atomics()), (vec![], 0));
    }
}

#[test]
fn a_write_is_checked_whole_at_first_and_its_key_on_every_packet() {
    let mut qp = Script::rc();
    assert_eq!(qp.feed(0, write(First, qp.at(0, 1025), 256)), ["0 nak RemoteAccess"]);
    assert_eq!(qp.bytes(0, 1), [0]);
    let mut qp = Script::rc();
    qp.feed(0, write(First, qp.region, 256));
    qp.node.machine.deregister(qp.region);
    assert_eq!(qp.feed(1, write(Middle, qp.region, 256)), ["1 nak RemoteAccess"]);
}

#[test]
fn a_receive_that_is_short_or_has_a_bad_key_reports_the_error_itself() {
    let region = Script::rc().region;
    for (buffer, answer, status) in [
        (Sge { len: 7, ..region }, "0 nak InvalidRequest", Status::LocalLength),
        (Sge { lkey: Key(99), ..region }, "0 nak RemoteOperation", Status::LocalProtection),
    ] {
        let mut qp = Script::rc();
        qp.post_recv(buffer);
        qp.post_recv(region);
        assert_eq!(qp.feed(0, send(Only, 8)), [answer]);
        assert_eq!(qp.statuses(Queue::Receive), [status, Status::Flushed]);
        assert_eq!(qp.node.machine.take_events(), []);
    }
}

#[test]
fn foreign_packets_are_dropped_in_silence() {
    let mut qp = with_receives(1);
    let good = qp.header(0, send(Only, 0).0);
    let mut corrupt = Frame::new(&good, &[0; 8]);
    corrupt.bytes[13] ^= 1;
    for (frame, reason) in [
        (Frame::new(&Header { pkey: 0x8001, ..good }, &[]), Discard::BadPkey),
        (Frame::new(&Header { service: Service::Uc, ..good }, &[]), Discard::BadOpcode),
        (corrupt, Discard::BadIcrc),
    ] {
        assert_eq!(qp.feed_frame(&frame), NOTHING);
        assert_eq!(qp.dropped, Some(reason));
    }
    let limited = Header { pkey: 0x7fff, mig_req: false, ..good };
    assert_eq!(qp.feed_frame(&Frame::new(&limited, &[])), ["0 ack"]);
}

#[test]
fn requests_are_served_from_rtr_and_the_first_is_announced() {
    let mut qp = Script::unconnected(QpType::Rc);
    qp.node.move_to(QpState::Init, &attributes());
    assert_eq!(qp.feed(0, add(qp.region, 1)), NOTHING);
    qp.node.move_to(QpState::Rtr, &attributes());
    assert_eq!(qp.feed(0, add(qp.region, 1)), ["0 was 0"]);
    assert_eq!(qp.feed(1, add(qp.region, 1)), ["1 was 1"]);
    assert_eq!(qp.node.machine.take_events(), [QpEvent::CommunicationEstablished]);
}

#[test]
fn the_response_on_record_is_the_one_that_is_sent() {
    let mut qp = with_receives(2);
    let shared = qp.node.machine.register(&[7; 512], 0, ALL_RIGHTS);
    let mut psns = 0..;
    for place in [qp.region, shared] {
        let (word, long) = (Sge { len: 8, ..place }, Sge { len: 300, ..place });
        qp.feed(psns.next().unwrap(), write(First, long, 256));
        assert!(qp.node.wire.recorded.is_empty());
        for input in [write(Last, long, 44), add(word, 5), send(Only, 8)] {
            qp.feed(psns.next().unwrap(), input);
            let headers = |all: &[Frame]| all.iter().map(|it| it.parse().0).collect::<Vec<_>>();
            assert_eq!(headers(&std::mem::take(&mut qp.node.wire.recorded)), headers(&qp.output));
        }
    }
}

#[test]
fn no_response_is_on_record_for_a_request_that_is_refused() {
    let region = Script::rc().at(0, 8);
    let unknown = Sge { lkey: Key(9), ..region };
    for input in
        [send(Only, 8), write_immediate(Only, region, 8), write(Only, unknown, 8), add(unknown, 1)]
    {
        let mut qp = Script::rc();
        qp.feed(0, input);
        assert!(qp.node.wire.recorded.is_empty(), "{input:?}");
    }
}

#[test]
fn a_selective_repeat_of_a_read_says_whether_its_bytes_are_the_same() {
    let mut script = Script::rc();
    let mut ask = |psn, (body, len): Input, selective| {
        let header = Header { selective, ..script.header(psn, body) };
        script.feed_frame(&Frame::new(&header, &vec![7; len]));
        script.output[0].parse().0.selective
    };
    let word = Script::rc().at(0, 8);
    assert!(ask(0, read(word), true));
    assert!(ask(0, read(word), true));
    assert!(!ask(1, write(Only, word, 8), false));
    assert!(!ask(0, read(word), true));
}

#[test]
fn the_second_copy_of_a_long_selective_read_is_not_answered() {
    let mut script = Script::rc();
    let mut ask = |psn, (offset, len), selective| {
        let header = Header { selective, ..script.header(psn, read(script.at(offset, len)).0) };
        script.feed_frame(&Frame::new(&header, &[])).len()
    };
    assert_eq!([ask(0, (0, 1024), true), ask(0, (0, 1024), true)], [4, 0]);
    // A repair, and going back.
    assert_eq!([ask(1, (256, 512), true), ask(0, (0, 1024), false)], [2, 4]);
}
