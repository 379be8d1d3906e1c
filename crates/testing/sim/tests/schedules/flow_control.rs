//! Many senders and one receiver, with Linux's old default for a socket's buffer.

use std::time::Duration;

use fastrand::Rng;
use softverbs_proto::ib::Silence;
use softverbs_proto::verbs::{
    Data, Operation, QpAttr, QpType, Queue, Remote, SendFlags, SendRequest, Sge, Status,
};
use softverbs_sim::{ALL_RIGHTS, Incast, attributes, for_each_seed, micros};
use softverbs_wire::Mtu;

const BUFFER: u32 = 2 * 212_992;
const MESSAGE: usize = 16 << 10;
const PATIENCE: Duration = Duration::from_secs(5);

/// Each QP of each sender keeps one request under way.
struct Load {
    incast: Incast,
    requests: Vec<(Operation, Sge)>,
    /// For each sender.
    successes: Vec<u32>,
    failures: Vec<Duration>,
}

impl Load {
    fn new(size: (usize, usize), kind: QpType, timeout: u8, reads: bool) -> Self {
        let attr = QpAttr { path_mtu: Mtu::B1024, timeout, ..attributes() };
        let mut incast = Incast::new(size, BUFFER, kind, &attr);
        let mut requests = Vec::new();
        for pair in incast.nodes.chunks_mut(2) {
            pair[0].wire.silence = Silence::Unexplained { floor: PATIENCE };
            let [local, far] =
                [0, 1].map(|i| pair[i].machine.register(&[1; MESSAGE], 0, ALL_RIGHTS));
            let remote = Remote { addr: far.addr, rkey: far.lkey };
            let write = Operation::Write { to: remote, immediate: None };
            requests.push((if reads { Operation::Read { from: remote } } else { write }, local));
        }
        let mut load = Self { incast, requests, successes: vec![0; size.0], failures: Vec::new() };
        (0..load.requests.len()).for_each(|qp| load.post(qp));
        load
    }

    fn post(&mut self, qp: usize) {
        let (operation, local) = self.requests[qp];
        let (flags, data) = (SendFlags::SIGNALED, Data::Registered(&[local]));
        let request = SendRequest { wr_id: 0, operation, flags, data };
        self.incast.with_node(2 * qp, |node| node.post_send(&request)).unwrap();
    }

    /// Every process reads at a pace of its own, and the receiver only if it `runs`.
    fn step(&mut self, rng: &mut Rng, time: Duration, runs: bool) {
        for process in 0..self.incast.receiver() {
            self.incast.read(process, if rng.u8(..4) == 0 { 0 } else { rng.usize(..200) });
        }
        if runs {
            self.incast.read(self.incast.receiver(), rng.usize(..100));
        }
        self.incast.wait(time);
        for qp in 0..self.requests.len() {
            match self.incast.nodes[2 * qp].machine.poll(Queue::Send).map(|it| it.status) {
                Some(Status::Success) => {
                    let sender = qp * self.successes.len() / self.requests.len();
                    self.successes[sender] += 1;
                    self.post(qp);
                }
                Some(_) => self.failures.push(self.incast.elapsed()),
                None => {}
            }
        }
    }

    fn run(&mut self, rng: &mut Rng, messages: u32) {
        let (total, start) = (self.successes.iter().sum::<u32>() + messages, self.incast.elapsed());
        while self.successes.iter().sum::<u32>() < total {
            let time = micros(rng, 0..=400);
            self.step(rng, time, true);
            assert!(self.incast.elapsed() - start < PATIENCE, "stalled at {:?}", self.successes);
        }
    }

    fn run_without_receiver(&mut self, rng: &mut Rng, time: Duration) {
        let end = self.incast.elapsed() + time;
        while self.incast.elapsed() < end {
            self.step(rng, Duration::from_millis(4), false);
        }
    }

    #[track_caller]
    fn assert_nothing_lost(&self) {
        assert_eq!((self.incast.overflowed, self.failures.len()), (0, 0));
    }
}

#[test]
fn sixteen_senders_share_a_small_buffer_fairly_and_lose_nothing() {
    for (kind, timeout, reads) in [
        (QpType::Rc, 14, false),
        (QpType::Rc, 1, false),
        (QpType::Rc, 0, false),
        (QpType::Rc, 0, true),
        (QpType::Uc, 0, false),
    ] {
        for_each_seed(1, |rng| {
            let mut load = Load::new((16, 20), kind, timeout, reads);
            load.run(rng, 800);
            load.assert_nothing_lost();
            let shares = &load.successes;
            assert!(shares.iter().all(|&share| share > 800 / 16 / 2), "{kind:?}: {shares:?}");
            // The QPs of one sender take turns.
            assert!(load.incast.nodes.iter().step_by(2).all(|node| node.core.sq.completed() > 0));
        });
    }
}

#[test]
fn a_stopped_receiver_is_waited_for_and_its_buffer_holds() {
    for_each_seed(3, |rng| {
        let mut load = Load::new((16, 4), QpType::Rc, 14, false);
        let messages = 100 * rng.u32(..3);
        load.run(rng, messages);
        load.run_without_receiver(rng, 6 * PATIENCE);
        load.run(rng, 200);
        load.assert_nothing_lost();
    });
}

#[test]
fn a_dead_host_fails_every_qp_in_time_although_most_wait_for_credit() {
    for_each_seed(2, |rng| {
        let mut load = Load::new((4, 50), QpType::Rc, 14, false);
        load.run(rng, 100);
        let death = load.incast.elapsed();
        load.incast.is_reachable = false;
        load.run_without_receiver(rng, PATIENCE + Duration::from_millis(300));
        assert_eq!(load.failures.len(), 4 * 50);
        assert!(load.failures[0] - death > PATIENCE - Duration::from_millis(100));
    });
}
