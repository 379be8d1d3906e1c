//! Long streams, which ask the peer how far it has read.

use softverbs_proto::iwarp::Closed;
use softverbs_proto::verbs::{Operation, Status};

use crate::pair::{Pair, Side, at};

const LEN: u32 = 300_000;

fn write(side: &mut Side) {
    side.post(Operation::Write { to: at(0), immediate: None }, 0, LEN);
}

fn empty_segments(side: &Side) -> usize {
    side.segments().iter().filter(|(_, payload)| payload.is_empty()).count()
}

fn lending_pair() -> Pair {
    let mut pair = Pair::connected();
    pair.client.socket.lends = true;
    for _ in 0..40 {
        write(&mut pair.client);
        pair.settle();
    }
    assert!(pair.client.socket.read > 8 << 20);
    assert_eq!(pair.client.statuses(), [Status::Success; 40]);
    assert!(pair.server.bytes(0, LEN) == pair.client.bytes(0, LEN));
    pair
}

#[test]
fn a_peer_that_does_not_answer_is_asked_once_and_holds_nothing_back() {
    let mut pair = Pair::connected();
    let before = empty_segments(&pair.client);
    pair.client.socket.lends = true;
    (0..60).for_each(|_| write(&mut pair.client));
    assert_eq!((empty_segments(&pair.client), pair.client.socket.read), (before + 1, 0));
    assert_eq!(pair.client.statuses(), [Status::Success; 60]);
}

#[test]
fn requests_behind_a_probe_complete_with_its_answer_or_at_the_end() {
    for peer_ends in [false, true] {
        let mut pair = lending_pair();
        (0..6).for_each(|_| write(&mut pair.client));
        assert!(pair.client.statuses().len() < 44);
        if peer_ends {
            pair.client.socket.closed = Some(Closed::Orderly);
            pair.client.receive();
        } else {
            pair.settle();
        }
        assert_eq!(pair.client.statuses(), [Status::Success; 46]);
    }
}
