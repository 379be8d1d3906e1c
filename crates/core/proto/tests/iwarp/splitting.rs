//! TCP may cut and join the stream anywhere, and a peer may send anything.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use softverbs_proto::iwarp::{Ending, Options};
use softverbs_proto::verbs::{Operation, QpState, Status};
use softverbs_wire::iwarp::{Header, Opcode, Rtr};
use softverbs_wire::roce::AtomicOp;

use crate::pair::{KEY, Pair, SEND, at};

/// Every request has a slot of its own to land in, above what all of them read.
const SLOT: u64 = 70_000;

type Script = [(bool, u8, u32)];

fn run(options: (Options, Options), script: &Script, limits: &[usize]) -> Pair {
    let mut pair = Pair::start(options.0, options.1, 2);
    pair.client.socket.limits.extend(limits);
    pair.server.socket.limits.extend(limits.iter().rev());
    for (slot, &(from_client, kind, len)) in (1..).map(|slot| slot * SLOT).zip(script) {
        let Pair { client, server } = &mut pair;
        let (side, peer) = if from_client { (client, server) } else { (server, client) };
        if kind < 2 {
            peer.post_recv(slot, len);
        }
        match kind {
            0 => side.post(SEND, 1, len),
            1 => side.post(Operation::Write { to: at(slot + 3), immediate: Some(len) }, 2, len),
            2 => side.post(Operation::Write { to: at(slot + 5), immediate: None }, 3, len),
            3 => side.post(Operation::Read { from: at(4) }, slot, len),
            _ => side.post(
                Operation::Atomic { at: at(slot), op: AtomicOp::FetchAdd { add: 1 } },
                slot,
                8,
            ),
        }
    }
    pair.settle();
    pair
}

fn options() -> impl Strategy<Value = (Options, Options)> {
    let rtr = prop_oneof![Just(Rtr::SEND), Just(Rtr::WRITE), Just(Rtr::READ)];
    (any::<[bool; 3]>(), rtr).prop_map(|([crc, to_client, to_server], rtr)| {
        [to_client, to_server]
            .map(|markers| Options { crc, markers, rtr, ..Options::default() })
            .into()
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 200,
        rng_seed: RngSeed::Fixed(5044),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_result_does_not_depend_on_where_the_stream_is_cut(
        options in options(),
        script in vec((any::<bool>(), 0..5u8, prop_oneof![0..20u32, 0..1100u32, 0..69_000u32]), 1..13),
        limits in vec(prop_oneof![1..8usize, 1..600usize, 1..100_000usize], 1..12),
    ) {
        let (whole, cut) = (run(options, &script, &[]), run(options, &script, &limits));
        let statuses = [cut.client.statuses(), cut.server.statuses()].concat();
        prop_assert_eq!(statuses, vec![Status::Success; script.len()]);
        prop_assert!(whole.client.device == cut.client.device);
        prop_assert!(whole.server.device == cut.server.device);
    }

    #[test]
    fn any_segment_is_served_or_answered_with_a_terminate(
        segments in vec((0..12usize, 0..3u32, any::<bool>(), vec(0..3u8, 0..60)), 1..6),
    ) {
        let mut server = Pair::connected().server;
        server.post_recv(0, 32);
        server.post(Operation::Read { from: at(0) }, 1, 32);
        for (code, number, last, payload) in segments {
            let opcode = Opcode::ALL[code];
            let header = match opcode.queue() {
                Some(_) => Header::untagged(opcode, number, 0, last),
                None => Header::tagged(opcode, KEY, number.into(), last),
            };
            server.inject(header, &payload);
        }
        server.receive();
        let terminated = server.segments().last().unwrap().0.opcode == Opcode::Terminate;
        let ending = server.stream.ending();
        prop_assert_eq!(terminated, matches!(ending, Some(Ending::SentTerminate(_))));
        prop_assert_eq!(ending.is_some(), server.core.state() == QpState::Error);
    }
}
