//! RC in both directions at once.

use std::time::Duration;

use fastrand::Rng;
use softverbs_proto::ib::{Shape, Silence};
use softverbs_proto::time::{Time, timeout_from_code};
use softverbs_proto::verbs::{QpAttr, QpState, QpType, Status};
use softverbs_sim::{
    Faults, LOSSY, Traffic, World, attributes, for_each_seed, micros, random_mtu, random_psn,
};

/// Connects a pair with random attributes, and plans its traffic.
pub fn start(rng: &mut Rng, shape: Shape, faults: Faults) -> (World, [Traffic; 2]) {
    let mut world = World::new(rng, 1, QpType::Rc, shape, faults);
    let (path_mtu, psns) = (random_mtu(rng), [random_psn(rng), random_psn(rng)]);
    let depths = [(); 2].map(|()| [1, 2, 3, 7, 16][rng.usize(..5)]);
    for (side, node) in world.nodes.iter_mut().enumerate() {
        node.connect(&QpAttr {
            path_mtu,
            sq_psn: psns[side],
            rq_psn: psns[side ^ 1],
            max_rd_atomic: depths[side],
            max_dest_rd_atomic: rng.u8(depths[side ^ 1]..=16).min(depths[side ^ 1] + 1),
            min_rnr_timer: rng.u8(8..=18),
            timeout: rng.u8(8..=16),
            retry_cnt: rng.u8(..=7),
            ..attributes()
        });
    }
    let traffic = [0, 1].map(|side| Traffic::new(rng, &mut world, side, path_mtu));
    (world, traffic)
}

pub fn drive(traffic: &mut [Traffic; 2], world: &mut World) -> bool {
    traffic[0].drive(world) & traffic[1].drive(world)
}

fn assert_success(mut world: World, mut traffic: [Traffic; 2]) {
    world.run_until(|world| drive(&mut traffic, world));
    // Late duplicates must change nothing.
    world.settle();
    drive(&mut traffic, &mut world);
    traffic.iter().for_each(|traffic| traffic.assert_succeeded(&world));
    for node in &mut world.nodes {
        assert_eq!((node.core.state(), node.machine.take_events()), (QpState::Rts, vec![]));
    }
}

#[test]
fn a_lossy_link_delivers_everything_once_and_in_order() {
    for_each_seed(6000, |rng| {
        let (shape, faults) = (Shape::Lossy { window: 1024 << rng.u8(..9) }, Faults::random(rng));
        let (mut world, traffic) = start(rng, shape, faults);
        world.nodes[0].wire.repairs_selectively = rng.bool();
        assert_success(world, traffic);
    });
}

#[test]
fn a_slow_lossless_link_delivers_everything_once_and_in_order() {
    for_each_seed(3000, |rng| {
        let (shape, faults) = (Shape::Lossless { burst: 4096 << rng.u8(..3) }, Faults::slow(rng));
        let (mut world, traffic) = start(rng, shape, faults);
        world.nodes[0].wire.silence = if rng.bool() { Silence::Alive } else { Silence::Unread };
        assert_success(world, traffic);
    });
}

#[test]
fn draining_the_send_queue_loses_nothing() {
    for_each_seed(500, |rng| {
        let faults = Faults::random(rng);
        let (mut world, mut traffic) = start(rng, LOSSY, faults);
        let pause = world.now() + micros(rng, 0..=2000);
        world.wake_program_at(pause);
        world.run_until(|world| drive(&mut traffic, world) || world.now() >= pause);
        world.nodes[0].move_to(QpState::Sqd, &attributes());
        world.run_until(|world| {
            drive(&mut traffic, world);
            !world.nodes[0].core.attr().sq_draining
        });
        world.nodes[0].move_to(QpState::Rts, &attributes());
        assert_success(world, traffic);
    });
}

#[test]
fn a_lasting_partition_fails_one_request_and_flushes_the_rest_but_not_too_soon() {
    const DELAY: Duration = Duration::from_micros(20);
    /// Covers the pauses of the program and the waits after RNR NAKs.
    const SLACK: Duration = Duration::from_millis(60);
    let (mut schedules, mut failures) = (0, 0);
    for_each_seed(1000, |rng| {
        let cut = Time::default() + micros(rng, 0..=200);
        let partitions = [(); 2].map(|()| cut..Time::from_nanos(u64::MAX));
        let faults = Faults { delay: DELAY, partitions, ..Faults::default() };
        let (mut world, mut traffic) = start(rng, LOSSY, faults);
        let floor = micros(rng, 0..=500_000) * rng.u32(..2);
        world.nodes.iter_mut().for_each(|node| node.wire.silence = Silence::Unexplained { floor });
        world.run_until(|world| drive(&mut traffic, world));
        schedules += 1;
        for (traffic, node) in traffic.iter().zip(&world.nodes) {
            let Some((time, status)) = traffic.failure() else { continue };
            failures += 1;
            assert_eq!((status, node.core.state()), (Status::RetryExceeded, QpState::Error));
            let period = timeout_from_code(node.core.attr().timeout);
            let least = floor.max(period * (u32::from(node.core.attr().retry_cnt) + 1));
            let waited = time - cut;
            assert!(waited + 3 * DELAY >= least, "gave up after {waited:?}, before {least:?}");
            assert!(waited <= least + 2 * period + SLACK, "waited {waited:?} for {least:?}");
        }
    });
    assert!(schedules == 1 || failures > schedules);
}
