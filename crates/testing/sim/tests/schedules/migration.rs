//! RC over two paths that the programs have loaded by hand.

use std::time::Duration;

use fastrand::Rng;
use softverbs_proto::ib::{Shape, Silence};
use softverbs_proto::verbs::{MigState, QpEvent, QpState, Status};
use softverbs_sim::{Cut, Faults, LOSSY, Traffic, World, for_each_seed};

use crate::reliable::{drive, start};

pub const WAYS: [[bool; 2]; 3] = [[true, true], [true, false], [false, true]];

pub fn steady() -> Faults {
    Faults { delay: Duration::from_micros(20), ..Faults::default() }
}

/// The same armed pair and the same traffic for each call with one `script`.
fn armed(script: u64, shape: Shape) -> (World, [Traffic; 2]) {
    let (mut world, traffic) = start(&mut Rng::with_seed(script), shape, steady());
    for node in &mut world.nodes {
        node.set_migration(MigState::Rearm, Some(1)).unwrap();
        node.core.arm();
    }
    (world, traffic)
}

/// Returns how often the nodes migrated.
fn assert_survives(mut world: World, mut traffic: [Traffic; 2]) -> usize {
    world.run_until(|world| drive(&mut traffic, world));
    world.settle();
    drive(&mut traffic, &mut world);
    traffic.iter().for_each(|traffic| traffic.assert_succeeded(&world));
    let [ours, theirs] = [0, 1].map(|side| world.nodes[side].machine.take_events());
    assert!(ours == theirs && (ours.is_empty() || ours == [QpEvent::PathMigrated]));
    ours.len()
}

fn packets_of(script: u64, shape: Shape) -> u64 {
    let (mut world, mut traffic) = armed(script, shape);
    world.run_until(|world| drive(&mut traffic, world));
    world.network.packets
}

#[test]
fn a_cut_at_any_packet_loses_and_repeats_nothing() {
    for_each_seed(12, |rng| {
        let script = rng.u64(..);
        let count = packets_of(script, LOSSY).min(300);
        for ways in WAYS {
            let survives = |from| {
                let (mut world, traffic) = armed(script, LOSSY);
                world.network.cuts.push(Cut { path: 0, from, ways });
                assert_survives(world, traffic)
            };
            assert!((0..count).map(survives).sum::<usize>() as u64 > count / 4);
        }
    });
}

#[test]
fn a_request_to_migrate_at_any_packet_loses_and_repeats_nothing() {
    for_each_seed(12, |rng| {
        let (script, leader) = (rng.u64(..), rng.usize(..2));
        let shape = if rng.bool() { LOSSY } else { Shape::Lossless { burst: 4096 } };
        for at in 0..packets_of(script, shape).min(300) {
            let (mut world, mut traffic) = armed(script, shape);
            world.run_until(|world| drive(&mut traffic, world) || world.network.packets >= at);
            world.nodes[leader].set_migration(MigState::Migrated, None).unwrap();
            assert_eq!(assert_survives(world, traffic), 1);
        }
    });
}

#[test]
fn with_both_paths_cut_the_retries_run_out() {
    for_each_seed(100, |rng| {
        let (mut world, mut traffic) = armed(rng.u64(..), LOSSY);
        let floor = Duration::from_secs(5);
        world.nodes.iter_mut().for_each(|node| node.wire.silence = Silence::Unexplained { floor });
        world.network.cuts = [0, 1].map(|path| Cut { path, from: 0, ways: [true; 2] }).into();
        world.run_until(|world| drive(&mut traffic, world));
        for (traffic, node) in traffic.iter().zip(&world.nodes) {
            assert_eq!(traffic.failure().map(|(_, status)| status), Some(Status::RetryExceeded));
            assert_eq!((node.core.state(), node.wire.path), (QpState::Error, 1));
        }
    });
}
