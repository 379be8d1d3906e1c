//! Alternate paths that the CM loads: on request, and under failover.

use std::time::Duration;

use fastrand::Rng;
use softverbs_proto::ib::Silence;
use softverbs_proto::verbs::{MigState, QpState, QpType, Status};
use softverbs_sim::{Cut, Faults, LOSSY, Traffic, World, attributes, for_each_seed, micros};
use softverbs_wire::Mtu;
use softverbs_wire::cm::AprStatus;

use crate::end::{End, path};
use crate::migration::{WAYS, steady};
use crate::reliable::drive;

const MTU: Mtu = Mtu::B1024;

struct Pair {
    world: World,
    ends: [End; 2],
    rng: Rng,
}

impl Pair {
    /// `prepare` sets the ends up before they connect.
    fn new(script: u64, faults: Faults, prepare: impl FnOnce(&mut [End; 2])) -> Self {
        let mut rng = Rng::with_seed(script);
        let world = World::new(&mut rng, 1, QpType::Rc, LOSSY, faults);
        let mut ends = [0, 1].map(|index| End::new(&mut rng, index));
        prepare(&mut ends);
        ends[0].connect(&world, MTU);
        let mut pair = Self { world, ends, rng };
        pair.run_until(|pair| pair.ends.iter().all(|end| end.established == 1));
        pair
    }

    fn armed(script: u64, spares: u8, faults: Faults) -> Self {
        let mut pair = Self::new(script, faults, |ends| {
            ends.iter_mut().for_each(|end| end.spares = Some(spares))
        });
        pair.run_until(Self::is_armed);
        pair
    }

    fn is_armed(&mut self) -> bool {
        self.world.nodes.iter().all(|node| node.core.is_armed())
    }

    fn paths(&self) -> [u8; 2] {
        [0, 1].map(|side| self.world.nodes[side].wire.path)
    }

    fn run_until(&mut self, mut done: impl FnMut(&mut Self) -> bool) {
        loop {
            self.ends.iter_mut().for_each(|end| end.turn(&mut self.world));
            if done(self) {
                return;
            }
            assert!(self.world.step(), "stalled for good after {:?}", self.world.elapsed());
        }
    }

    fn wait(&mut self, time: Duration) {
        let end = self.world.now() + time;
        self.world.wake_program_at(end);
        self.run_until(|pair| pair.world.now() >= end);
    }

    fn cut(&mut self, path: u8, after: u64, ways: [bool; 2]) {
        self.world.network.cuts.push(Cut { path, from: self.world.network.packets + after, ways });
    }

    fn plan(&mut self) -> [Traffic; 2] {
        [0, 1].map(|side| Traffic::new(&mut self.rng, &mut self.world, side, MTU))
    }

    /// Runs traffic both ways, and returns how long it took.
    fn converse(&mut self) -> Duration {
        let (start, mut traffic) = (self.world.now(), self.plan());
        self.run_until(|pair| drive(&mut traffic, &mut pair.world));
        traffic.iter().for_each(|traffic| traffic.assert_succeeded(&self.world));
        self.world.now() - start
    }

    /// Returns how long it took until both ends knew.
    fn hang_up(&mut self, side: usize) -> Duration {
        let start = self.world.now();
        self.ends[side].disconnect(&mut self.world.nodes[side], start);
        self.run_until(|pair| pair.ends.iter().all(|end| end.disconnected == 1));
        self.world.now() - start
    }

    fn load(&mut self, side: usize, number: u8) -> Option<AprStatus> {
        let end = &mut self.ends[side];
        end.cm.load_alternate(self.world.now(), end.id.unwrap(), path(side, number)).unwrap();
        self.answer(side)
    }

    fn answer(&mut self, side: usize) -> Option<AprStatus> {
        self.run_until(|pair| !pair.ends[side].answers.is_empty());
        self.ends[side].answers.remove(0)
    }
}

#[test]
fn a_silent_cut_at_any_packet_costs_less_than_200_ms() {
    for_each_seed(6, |rng| {
        let (script, spares) = (rng.u64(..), rng.u8(1..=2));
        let mut whole = Pair::armed(script, spares, steady());
        let (first, usual) = (whole.world.network.packets, whole.converse());
        for after in 0..(whole.world.network.packets - first).min(200) {
            for ways in WAYS {
                let mut pair = Pair::armed(script, spares, steady());
                pair.cut(0, after, ways);
                let took = pair.converse();
                assert!(took < usual + Duration::from_millis(200), "{took:?} at {after}");
                assert!(pair.hang_up(after as usize % 2) < Duration::from_millis(60));
            }
        }
    });
}

#[test]
fn any_one_message_may_be_lost() {
    let life = |script, side: usize, loses| {
        let mut pair = Pair::new(script, steady(), |ends| {
            ends.iter_mut().for_each(|end| end.spares = Some(1));
            ends[side].loses = loses;
        });
        pair.run_until(Pair::is_armed);
        pair.cut(0, 0, [true; 2]);
        pair.converse();
        pair.world.network.cuts.clear();
        pair.run_until(Pair::is_armed);
        assert_eq!(pair.paths(), [1, 1]);
        pair.cut(1, 0, [true; 2]);
        pair.hang_up(0);
        std::mem::take(&mut pair.ends[side].sent)
    };
    for_each_seed(10, |rng| {
        let script = rng.u64(..);
        let sent = [0, 1].map(|side| life(script, side, None));
        for name in ["REQ", "REP", "RTU", "LAP", "APR", "DREQ", "DREP"] {
            assert!(sent.concat().contains(&name), "no {name} in {sent:?}");
        }
        for (side, sent) in sent.iter().enumerate() {
            (0..sent.len()).for_each(|place| drop(life(script, side, Some(place))));
        }
    });
}

#[test]
fn a_lost_rtu_does_not_hold_up_arming() {
    let mut pair = Pair::new(1, steady(), |[client, server]| {
        (client.spares, server.spares, client.loses) = (Some(1), Some(1), Some(1));
    });
    pair.run_until(Pair::is_armed);
    assert_eq!(pair.ends[0].sent[1], "RTU");
    assert!(pair.world.elapsed() < Duration::from_millis(1));
}

#[test]
fn a_migration_during_discovery_does_not_hide_the_first_path() {
    let mut pair = Pair::new(1, steady(), |[client, server]| {
        (client.spares, server.spares, server.loses) = (Some(1), Some(1), Some(1));
    });
    // The repeated LAP is lost too, so the server's probe comes first.
    pair.run_until(|pair| pair.ends[1].sent.len() == 2);
    pair.cut(0, 0, [true; 2]);
    pair.run_until(Pair::is_armed);
    pair.world.nodes[0].enter(|transport, cx| transport.migrate(cx));
    pair.wait(Duration::from_secs(1));
    pair.world.network.cuts.clear();
    pair.cut(1, 0, [false, true]);
    assert!(pair.converse() < Duration::from_millis(200));
}

#[test]
fn paths_may_fail_in_turn_faster_than_the_pair_can_rearm() {
    for_each_seed(1500, |rng| {
        let faults = Faults { partitions: Default::default(), ..Faults::random(rng) };
        let spares = rng.u8(1..=2);
        let mut pair = Pair::armed(rng.u64(..), spares, faults);
        let (mut traffic, mut next, mut cuts) = (pair.plan(), pair.world.now(), 0);
        pair.run_until(|pair| {
            if pair.world.now() >= next && cuts < 20 {
                let path = pair.paths()[rng.usize(..2)];
                pair.world.network.cuts.clear();
                pair.cut(path, rng.u64(..4), WAYS[rng.usize(..3)]);
                (next, cuts) = (pair.world.now() + micros(rng, 0..=120_000), cuts + 1);
                pair.world.wake_program_at(next);
                // As when a port is seen to go down.
                if rng.bool() {
                    pair.world.nodes[rng.usize(..2)].enter(|transport, cx| transport.migrate(cx));
                }
            }
            drive(&mut traffic, &mut pair.world)
        });
        traffic.iter().for_each(|traffic| traffic.assert_succeeded(&pair.world));
    });
}

#[test]
fn a_peer_that_never_answers_ends_in_the_usual_error_at_the_usual_time() {
    for_each_seed(100, |rng| {
        let mut pair = Pair::armed(rng.u64(..), 1, steady());
        let floor = Duration::from_secs(5);
        pair.world.nodes[0].wire.silence = Silence::Unexplained { floor };
        match rng.u8(..3) {
            0 => [0, 1].into_iter().for_each(|path| pair.cut(path, 0, [true; 2])),
            1 => pair.world.nodes[1].move_to(QpState::Error, &attributes()),
            // Every probe succeeds, and no data gets through.
            _ => pair.world.network.only_mads = true,
        }
        let mut traffic = Traffic::new(&mut pair.rng, &mut pair.world, 0, MTU);
        let start = pair.world.now();
        pair.run_until(|pair| traffic.drive(&mut pair.world));
        let (time, status) = traffic.failure().unwrap();
        assert_eq!(status, Status::RetryExceeded);
        assert!((floor..floor * 2).contains(&(time - start)), "after {:?}", time - start);
    });
}

#[test]
fn a_pair_falls_silent_once_it_is_armed_or_knows_that_it_cannot_be() {
    for (spares, ignores_laps, arms) in
        [(Some(1), false, true), (None, false, false), (None, true, false)]
    {
        let mut pair = Pair::new(1, steady(), |[client, server]| {
            (client.spares, server.spares, server.ignores_laps) = (Some(1), spares, ignores_laps);
        });
        pair.wait(Duration::from_secs(60));
        assert_eq!(pair.is_armed(), arms);
        assert!(pair.ends.iter().all(|end| end.cm.next_deadline().is_none()));
        pair.converse();
    }
}

#[test]
fn a_lap_arms_an_idle_pair_or_says_why_not() {
    for side in [0, 1] {
        let mut pair = Pair::new(1, steady(), |_| {});
        assert_eq!(pair.load(side, 0), Some(AprStatus::SAME_AS_CURRENT));
        assert_eq!(pair.load(side, 3), Some(AprStatus::INVALID_GID));
        for path in [1, 0] {
            assert_eq!(pair.load(side, path), Some(AprStatus::LOADED));
            pair.run_until(Pair::is_armed);
            pair.world.network.cuts.clear();
            pair.world.nodes[side].set_migration(MigState::Migrated, None).unwrap();
            pair.run_until(|pair| pair.paths() == [path; 2]);
            // The next LAP, or the DREQ, must take the new path.
            pair.cut(1 - path, 0, [true; 2]);
        }
        assert!(pair.hang_up(side) < Duration::from_millis(1));
    }
}

#[test]
fn the_path_in_a_req_is_loaded_whichever_message_is_lost() {
    for (side, place) in [0, 1].into_iter().flat_map(|side| (0..4).map(move |place| (side, place)))
    {
        let mut pair = Pair::new(1, steady(), |ends| {
            (ends[0].alternate, ends[side].loses) = (Some(1), Some(place));
        });
        assert_eq!(pair.answer(0), Some(AprStatus::LOADED));
        pair.run_until(Pair::is_armed);
        pair.cut(0, 0, [true; 2]);
        pair.converse();
        assert_eq!(pair.paths(), [1, 1]);
    }
}

#[test]
fn the_path_in_a_req_needs_more_than_a_rep() {
    for (alternate, answer) in [(0, Some(AprStatus::REJECTED)), (1, None)] {
        let mut pair = Pair::new(1, steady(), |[client, server]| {
            (client.alternate, server.ignores_laps) = (Some(alternate), true);
        });
        assert_eq!(pair.answer(0), answer);
        assert_eq!(pair.world.nodes[0].core.attr().path_mig_state, MigState::Migrated);
    }
}
