//! UC and UD, which never answer (IBTA 9.8).

use softverbs_proto::verbs::{
    Address, Destination, Discard, Network, Operation, QpState, QpType, Queue, Sge, Status,
};
use softverbs_sim::{ALL_RIGHTS, QKEY, attributes};
use softverbs_wire::roce::Part::{First, Last, Middle, Only};
use softverbs_wire::roce::{Body, Deth, parse_grh};
use softverbs_wire::{Key, Qpn};

use crate::script::{Input, NOTHING, Script, send, write};

fn datagram(qkey: u32, len: usize) -> Input {
    (Body::Datagram { deth: Deth { qkey, src_qp: Qpn::new(7) }, immediate: None }, len)
}

fn datagram_to(qkey: u32) -> Operation {
    let to = Destination { address: Address::default(), qpn: Qpn::new(7), qkey };
    Operation::Datagram { to, immediate: None }
}

#[test]
fn a_gap_costs_uc_its_message_and_the_receive_is_used_again() {
    let mut qp = Script::new(QpType::Uc, &attributes());
    qp.post_recv(qp.region);
    qp.feed(0, send(First, 256));
    for (psn, input) in [(2, send(Middle, 256)), (1, send(Last, 1)), (3, send(Last, 1))] {
        assert_eq!(qp.feed(psn, input), NOTHING);
        assert_eq!(qp.dropped, Some(Discard::OutOfSequence));
    }
    assert_eq!(qp.feed(77, send(Only, 5)), NOTHING);
    assert_eq!((qp.received(), qp.bytes(0, 5)), (vec![(0, 5)], vec![78; 5]));
}

#[test]
fn uc_drops_what_rc_would_refuse() {
    let mut qp = Script::new(QpType::Uc, &attributes());
    for (input, reason) in [
        (send(Only, 8), Discard::NoReceive),
        (send(First, 8), Discard::BadLength),
        (write(Only, qp.at(1020, 8), 8), Discard::BadAccess),
    ] {
        assert_eq!(qp.feed(0, input), NOTHING);
        assert_eq!((qp.dropped, qp.state()), (Some(reason), QpState::Rts));
    }
}

#[test]
fn a_local_error_stops_uc_sending_but_not_receiving() {
    let mut qp = Script::new(QpType::Uc, &attributes());
    qp.post_recv(qp.region);
    qp.post(Operation::Send { immediate: None }, Sge { lkey: Key(99), ..qp.region });
    assert_eq!(qp.post_send(8), NOTHING);
    qp.feed(0, send(Only, 8));
    assert_eq!((qp.state(), qp.received()), (QpState::Sqe, vec![(0, 8)]));
    qp.node.move_to(QpState::Rts, &attributes());
    assert_eq!(qp.post_send(8), ["0 send only 8B"]);
    assert_eq!(
        qp.statuses(Queue::Send),
        [Status::LocalProtection, Status::Flushed, Status::Success]
    );
}

#[test]
fn a_datagram_needs_the_qkey_and_room_for_its_grh() {
    let mut qp = Script::new(QpType::Ud, &attributes());
    qp.feed(0, datagram(QKEY, 8));
    assert_eq!(qp.dropped, Some(Discard::NoReceive));
    qp.post_recv(qp.at(0, 48));
    qp.feed(0, datagram(QKEY + 1, 8));
    assert_eq!(qp.dropped, Some(Discard::BadQkey));
    qp.feed(0, datagram(QKEY, 9));
    assert_eq!(qp.dropped, Some(Discard::BadLength));
    assert_eq!(qp.feed(41, datagram(QKEY, 8)), NOTHING);
    let [got] = qp.completions(Queue::Receive)[..] else { panic!("one completion") };
    assert_eq!((got.byte_len, got.src_qp, got.network), (48, Qpn::new(7), Some(Network::Ipv4)));
    let bytes = qp.bytes(0, 48);
    let (grh, payload) = bytes.split_first_chunk().unwrap();
    assert_eq!(parse_grh(grh).unwrap().source.to_string(), "192.0.2.1");
    // The total length: IP, UDP, BTH, DETH, payload and ICRC.
    assert_eq!((&grh[22..24], payload), (&[0, 20 + 8 + 12 + 8 + 8 + 4][..], &[42; 8][..]));
}

#[test]
fn a_qkey_with_the_top_bit_stands_for_the_qps_own() {
    let mut qp = Script::new(QpType::Ud, &attributes());
    for (given, sent) in [(5, 5), (0x8000_0005, QKEY)] {
        qp.post(datagram_to(given), qp.at(0, 8));
        assert!(
            matches!(qp.output[0].parse().0.body, Body::Datagram { deth, .. } if deth.qkey == sent)
        );
    }
}

#[test]
fn a_datagram_beyond_the_mtu_is_a_local_error() {
    let mut qp = Script::new(QpType::Ud, &attributes());
    let long = qp.node.machine.register(&[0; 4097], 0, ALL_RIGHTS);
    assert_eq!(qp.post(datagram_to(QKEY), long), NOTHING);
    assert_eq!((qp.statuses(Queue::Send), qp.state()), (vec![Status::LocalLength], QpState::Sqe));
}
