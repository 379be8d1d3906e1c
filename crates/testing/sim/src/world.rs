//! The clock, and the order in which things happen.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use softverbs_proto::ib::Shape;
use softverbs_proto::time::Time;
use softverbs_proto::verbs::QpType;

use crate::{Faults, Frame, Network, Node, describe, micros, seeds};

/// No schedule may take longer, in virtual time or in events.
const TIME_LIMIT: Duration = Duration::from_secs(300);
const EVENT_LIMIT: u64 = 2_000_000;

#[derive(Debug)]
enum Event {
    Arrival(Frame),
    EndOfBatch,
    Room,
    Timer,
    /// Only gives the program a turn.
    Program,
}

/// Pairs of nodes: 0 with 1, 2 with 3, and so on.
#[derive(Debug)]
pub struct World {
    pub nodes: Vec<Node>,
    pub network: Network,
    now: Time,
    rng: Rng,
    /// By time, and then in the order in which they were scheduled.
    events: BTreeMap<(Time, u64), (usize, Event)>,
    scheduled: u64,
    traces: bool,
}

impl World {
    pub fn new(rng: &mut Rng, pairs: usize, kind: QpType, shape: Shape, faults: Faults) -> Self {
        let traces = seeds::replayed().is_some();
        if traces {
            println!("{shape:?}, {faults:?}");
        }
        Self {
            nodes: (0..2 * pairs).map(|index| Node::new(index, kind, shape)).collect(),
            network: Network::new(faults),
            now: Time::default(),
            rng: rng.fork(),
            events: BTreeMap::new(),
            scheduled: 0,
            traces,
        }
    }

    pub const fn now(&self) -> Time {
        self.now
    }

    pub fn elapsed(&self) -> Duration {
        self.now - Time::default()
    }

    /// Makes sure that the program gets a turn at `time`.
    pub fn wake_program_at(&mut self, time: Time) {
        self.schedule(time, 0, Event::Program);
    }

    /// Gives `program` a turn after every event, until it says that it is done.
    ///
    /// # Panics
    /// If that takes too long, or nothing is left to happen.
    pub fn run_until(&mut self, mut program: impl FnMut(&mut Self) -> bool) {
        while !program(self) {
            assert!(self.step(), "stalled for good after {:?}", self.elapsed());
        }
    }

    /// Runs until no packet is under way and no timer is set.
    pub fn settle(&mut self) {
        while self.step() {}
    }

    /// Lets the next thing happen, if there is one.
    pub fn step(&mut self) -> bool {
        (0..self.nodes.len()).for_each(|index| self.collect(index));
        let Some(((time, _), (index, event))) = self.events.pop_first() else { return false };
        self.now = time;
        assert!(self.elapsed() < TIME_LIMIT && self.scheduled < EVENT_LIMIT, "it does not end");
        self.nodes.iter_mut().for_each(|node| node.machine.now = time);
        match event {
            Event::Arrival(frame) => {
                let outcome = self.nodes[index].receive_joined(&frame, |join| {
                    let next = self.events.first_entry().filter(|next| match next.get() {
                        (to, Event::Arrival(later)) if (next.key().0, *to) == (time, index) => {
                            self.rng.u8(..8) > 0 && join(later)
                        }
                        _ => false,
                    });
                    next.map(|next| next.remove()).is_some()
                });
                self.trace(index, || format!("gets  {}: {outcome:?}", describe(&frame)));
                if self.nodes[index].enter(|transport, _| transport.owes_acknowledgement()) {
                    let end = time + micros(&mut self.rng, 0..=3);
                    self.schedule(end, index, Event::EndOfBatch);
                }
            }
            Event::EndOfBatch => self.nodes[index].acknowledge(),
            Event::Room => {
                self.nodes[index].wire.room = usize::MAX;
                self.nodes[index].transmit();
            }
            Event::Timer => self.nodes[index].on_timer(),
            Event::Program => {}
        }
        true
    }

    /// Turns what a node has sent and asked for into events.
    fn collect(&mut self, index: usize) {
        if let Some(wake) = self.nodes[index].machine.take_wake() {
            self.events.retain(|_, event| !matches!(event, (node, Event::Timer) if *node == index));
            self.schedule(wake, index, Event::Timer);
        }
        for frame in std::mem::take(&mut self.nodes[index].wire.sent) {
            self.trace(index, || format!("sends {} by path {}", describe(&frame), frame.path));
            let peer = index ^ 1;
            if !self.network.carries(&frame, peer) {
                continue;
            }
            for time in self.network.arrivals(&mut self.rng, self.now, peer).into_iter().flatten() {
                self.schedule(time, peer, Event::Arrival(frame.clone()));
            }
            if self.rng.f32() < self.network.faults.fullness {
                let room = &mut self.nodes[index].wire.room;
                *room = self.rng.usize(..3).min(*room);
            }
        }
        if std::mem::take(&mut self.nodes[index].wire.refused) {
            let wait = self.network.faults.lag.mul_f32(self.rng.f32());
            self.schedule(self.now + wait, index, Event::Room);
        }
    }

    fn schedule(&mut self, time: Time, index: usize, event: Event) {
        self.scheduled += 1;
        self.events.insert((time.max(self.now), self.scheduled), (index, event));
    }

    fn trace(&self, index: usize, line: impl FnOnce() -> String) {
        if self.traces {
            println!("{:>14.6?} node {index} {}", self.elapsed(), line());
        }
    }
}
