//! Streams of 64 KiB messages through a narrow or lossy path. All times are virtual.

use std::time::Duration;

use fastrand::Rng;
use softverbs_proto::verbs::{
    Data, Operation, QpAttr, QpType, Queue, Remote, SendFlags, SendRequest, Sge, Status,
};
use softverbs_sim::{ALL_RIGHTS, Bottleneck, Faults, LOSSY, World, attributes, for_each_seed};
use softverbs_wire::Mtu;

const MESSAGE: usize = 64 << 10;
const PACKETS: u32 = 64;
/// About what a socket's default buffer holds.
const PATH: Bottleneck = Bottleneck { capacity: 90, per_packet: Duration::from_micros(2) };

#[derive(Clone, Copy, Debug)]
enum Verb {
    Write,
    Read,
}

/// One stream from each even node.
struct Streams {
    world: World,
    requests: Vec<(Operation, Sge)>,
}

impl Streams {
    fn new(rng: &mut Rng, count: usize, verb: Verb, loss: f32) -> Self {
        let delay = Duration::from_micros(15);
        let faults = Faults { loss, delay, bottleneck: Some(PATH), ..Faults::default() };
        let mut world = World::new(rng, count, QpType::Rc, LOSSY, faults);
        let mut buffers = Vec::new();
        for node in &mut world.nodes {
            node.connect(&QpAttr { path_mtu: Mtu::B1024, ..attributes() });
            buffers.push(node.machine.register(&vec![1; MESSAGE], 0, ALL_RIGHTS));
        }
        let request = |pair: &[Sge]| {
            let remote = Remote { addr: pair[1].addr, rkey: pair[1].lkey };
            match verb {
                Verb::Write => (Operation::Write { to: remote, immediate: None }, pair[0]),
                Verb::Read => (Operation::Read { from: remote }, pair[0]),
            }
        };
        Self { world, requests: buffers.chunks(2).map(request).collect() }
    }

    /// Keeps every queue full until `total` more messages are through. Returns each stream's count.
    fn run(&mut self, total: u32) -> Vec<u32> {
        let mut counts = vec![0; self.requests.len()];
        self.world.run_until(|world| {
            for (stream, &(operation, local)) in self.requests.iter().enumerate() {
                let node = &mut world.nodes[2 * stream];
                while let Some(completion) = node.machine.poll(Queue::Send) {
                    assert_eq!(completion.status, Status::Success);
                    counts[stream] += 1;
                }
                let (flags, data) = (SendFlags::SIGNALED, Data::Registered(&[local]));
                while node.post_send(&SendRequest { wr_id: 0, operation, flags, data }).is_ok() {}
            }
            counts.iter().sum::<u32>() >= total
        });
        counts
    }

    /// The share of the path's capacity that `messages` have used well.
    fn goodput(&self, messages: u32) -> f64 {
        (PATH.per_packet * PACKETS * messages).div_duration_f64(self.world.elapsed())
    }
}

#[test]
fn four_streams_share_one_bounded_queue() {
    const TOTAL: u32 = 2500;
    for verb in [Verb::Write, Verb::Read] {
        for_each_seed(1, |rng| {
            let mut streams = Streams::new(rng, 4, verb, 0.0);
            let counts = streams.run(TOTAL);
            let (goodput, network) = (streams.goodput(TOTAL), &streams.world.network);
            println!("{verb:?}s got {goodput:.3} of the path, shared as {counts:?}");
            assert!(network.overflowed > 0, "the queue must be the limit");
            assert!(goodput > 0.6, "{verb:?}s got {goodput:.3} of the path");
            assert!(counts.iter().all(|&count| count > TOTAL / 40), "{verb:?}s: {counts:?}");
        });
    }
}

#[test]
fn losses_slow_a_stream_within_reason() {
    for (verb, loss, least) in [
        (Verb::Write, 0.0, 0.8),
        (Verb::Write, 0.01, 0.8),
        (Verb::Write, 0.05, 0.12),
        (Verb::Read, 0.0, 0.6),
        (Verb::Read, 0.01, 0.3),
        (Verb::Read, 0.05, 0.05),
    ] {
        for_each_seed(2, |rng| {
            let mut streams = Streams::new(rng, 1, verb, loss);
            streams.run(200);
            let goodput = streams.goodput(200);
            println!("{verb:?} at a loss of {loss}: {goodput:.3}");
            assert!(goodput >= least, "{verb:?} at a loss of {loss} got {goodput:.3} of the path");
        });
    }
}

#[test]
fn reads_recover_from_single_losses_as_writes_do() {
    for verb in [Verb::Write, Verb::Read] {
        for_each_seed(2, |rng| {
            let mut streams = Streams::new(rng, 1, verb, 0.01);
            streams.world.network.faults.bottleneck = Some(Bottleneck { capacity: 1000, ..PATH });
            streams.run(400);
            let goodput = streams.goodput(400);
            assert!(goodput > 0.7, "{verb:?}s got {goodput:.3} of the path");
        });
    }
}

#[test]
fn a_long_gap_costs_few_packets_beyond_itself() {
    for_each_seed(3, |rng| {
        // The first loss makes the requester ask for selective repair.
        let mut streams = Streams::new(rng, 1, Verb::Write, 0.01);
        streams.run(20);
        streams.world.network.faults.loss = 0.0;
        streams.run(20);
        let start = streams.world.now();
        streams.world.network.faults.partitions[1] = start..start + PATH.per_packet * 20;
        streams.run(5);
        let time = streams.world.now() - start;
        assert!(time < PATH.per_packet * PACKETS * 10, "five messages took {time:?}");
    });
}

#[test]
fn a_path_that_becomes_slow_is_not_taken_for_a_lossy_one() {
    for_each_seed(1, |rng| {
        let mut streams = Streams::new(rng, 1, Verb::Write, 0.0);
        streams.run(20);
        streams.world.network.faults.delay = Duration::from_millis(15);
        streams.run(20);
        let start = streams.world.now();
        streams.run(20);
        let each = (streams.world.now() - start) / 20;
        assert!(each < Duration::from_millis(90), "a message takes {each:?}");
    });
}
