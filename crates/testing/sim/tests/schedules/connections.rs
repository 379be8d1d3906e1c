//! The CM and RC together: connect, use and disconnect over one faulty network.

use softverbs_proto::verbs::QpType;
use softverbs_sim::{Faults, LOSSY, Traffic, World, for_each_seed, random_mtu};

use crate::end::End;
use crate::reliable::drive;

#[test]
fn a_connection_is_made_used_and_ended_once_on_each_side() {
    for_each_seed(1500, |rng| {
        let (faults, mtu) = (Faults::random(rng), random_mtu(rng));
        let mut world = World::new(rng, 1, QpType::Rc, LOSSY, faults);
        let mut ends = [0, 1].map(|index| End::new(rng, index));
        let mut traffic = [0, 1].map(|side| Traffic::new(rng, &mut world, side, mtu));
        ends[0].connect(&world, mtu);
        world.run_until(|world| {
            ends.iter_mut().for_each(|end| end.turn(world));
            drive(&mut traffic, world)
        });
        traffic.iter().for_each(|traffic| traffic.assert_succeeded(&world));
        // One end hangs up, or both at once.
        let (who, now) = (rng.u8(1..=3), world.now());
        for end in ends.iter_mut().filter(|end| who >> end.index & 1 == 1) {
            end.disconnect(&mut world.nodes[end.index], now);
        }
        world.run_until(|world| {
            ends.iter_mut().for_each(|end| end.turn(world));
            ends.iter().all(|end| end.cm.connection_count() == 0)
        });
        assert!(ends.iter().all(|end| (end.established, end.disconnected) == (1, 1)));
    });
}
