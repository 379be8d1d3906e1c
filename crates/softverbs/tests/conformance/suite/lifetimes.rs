//! Dropping and forgetting things with work in flight.

use std::any::Any;

use softverbs::{
    BufferPool, ConnectOptions, Payload, QueuePairOptions, RemoteAccess, Status, Work,
};

use super::{End, LIMIT, Rig, usual};

cases! {
    nothing_touches_memory_that_has_come_back,
    work_in_flight_outlives_every_handle_but_its_queue_pair,
    a_forgotten_queue_pair_keeps_its_memory_and_goes_on,
    a_dropped_queue_pair_takes_only_its_own_completions,
    a_shared_receive_outlives_the_queue_pair_that_took_it,
    queue_pairs_come_and_go_while_another_thread_polls,
}

/// Large enough that a request is still under way when its owner goes.
const LARGE: usize = 256 << 10;
const MARK: u8 = 0xa5;

/// Starts every kind of transfer in both directions, and then lets go of everything in a random
/// order. Each buffer that returns to its pool meanwhile is marked, and must stay so.
fn scatter_everything(rig: &Rig, seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    let ends = rig.pair();
    let pools = ends.each_ref().map(|end| end.domain.create_pool(8, LARGE).unwrap());
    let take = |pool: &BufferPool| pool.take().unwrap();
    let lent = pools.each_ref().map(|pool| take(pool).lend(RemoteAccess::WRITE).unwrap());
    let regions = ends
        .each_ref()
        .map(|end| end.domain.create_shared_region(LARGE, RemoteAccess::READ).unwrap());
    for (end, pool) in ends.iter().zip(&pools) {
        (0..2).for_each(|_| end.qp.post(Work::receive(take(pool))).unwrap());
    }
    for (own, other) in [(0, 1), (1, 0)] {
        let pool = &pools[own];
        let mut work = vec![
            Work::send(take(pool)).unsignalled(),
            Work::read(take(pool), regions[other].remote()),
            Work::write(take(pool), lent[other].remote()).unsignalled(),
            Work::send(regions[own].clone()),
            Work::read(take(pool), regions[other].remote()),
        ];
        random.shuffle(&mut work);
        ends[own].qp.post_all(&mut work).unwrap();
    }

    let mut things: Vec<Box<dyn Any>> = Vec::new();
    for ((End { qp, cq, domain }, lent), region) in ends.into_iter().zip(lent).zip(regions) {
        things.extend([
            Box::new(qp) as Box<dyn Any>,
            Box::new(cq),
            Box::new(domain),
            Box::new(lent),
            Box::new(region),
        ]);
    }
    random.shuffle(&mut things);
    let (mut returned, mut has_forgotten) = (Vec::new(), false);
    for thing in things {
        if seed % 4 == 3 && random.u8(..5) == 0 {
            has_forgotten = true;
            std::mem::forget(thing);
        } else {
            drop(thing);
        }
        for mut buffer in pools.iter().flat_map(|pool| std::iter::from_fn(|| pool.take())) {
            buffer.fill(MARK);
            returned.push(buffer);
        }
    }
    // By the end of another connection's set-up, whatever was still coming has come.
    rig.pair();
    let marked = vec![MARK; LARGE];
    assert!(returned.iter().all(|buffer| buffer[..] == marked), "written to: seed {seed}");
    assert!(has_forgotten || returned.len() == 16, "{} came back: seed {seed}", returned.len());
}

fn nothing_touches_memory_that_has_come_back(rig: &Rig) {
    (0..8).for_each(|seed| scatter_everything(rig, seed));
}

fn work_in_flight_outlives_every_handle_but_its_queue_pair(rig: &Rig) {
    let [client, End { qp, cq, domain }] = rig.pair();
    qp.post(Work::receive(domain.create_pool(1, LARGE).unwrap().take().unwrap())).unwrap();
    drop((cq, domain));
    client.succeed(Work::send(client.buffer(vec![1; LARGE])));
}

fn a_forgotten_queue_pair_keeps_its_memory_and_goes_on(rig: &Rig) {
    let [client, server] = rig.pair();
    server.post_receive(8);
    let End { qp, cq, domain } = server;
    std::mem::forget(qp);
    drop(domain);
    client.succeed(Work::send_inline(b"still"));
    assert_eq!(&cq.wait(LIMIT).unwrap().into_buffer().unwrap()[..], b"still");
}

fn a_dropped_queue_pair_takes_only_its_own_completions(rig: &Rig) {
    let End { qp, cq, domain } = End::new(&rig.client, usual);
    let (other, pool) =
        (domain.create_queue_pair(&usual(&cq)).unwrap(), domain.create_pool(4, 8).unwrap());
    for id in 0..4 {
        [&qp, &other][id % 2].post(Work::receive(pool.take().unwrap()).with_id(id as u64)).unwrap();
    }
    [&qp, &other].iter().for_each(|qp| qp.disconnect().unwrap());
    drop(qp);
    assert_eq!(pool.available(), 2);
    let successor = domain.create_queue_pair(&usual(&cq)).unwrap();
    successor.post(Work::receive(Payload::Empty)).unwrap();
    let flushed = [(); 2].map(|()| cq.wait(LIMIT).unwrap()).map(|it| (it.id(), it.status()));
    assert_eq!(flushed, [(1, Status::Flushed), (3, Status::Flushed)]);
    assert!(cq.poll().unwrap().is_none());
}

fn a_shared_receive_outlives_the_queue_pair_that_took_it(rig: &Rig) {
    let (client, End { domain, cq, .. }) =
        (End::new(&rig.client, usual), End::new(&rig.server, usual));
    let (shared, pool) =
        (domain.create_shared_receive_queue(2, 1).unwrap(), domain.create_pool(2, 8).unwrap());
    shared.post_all(&mut std::iter::from_fn(|| pool.take()).map(Work::receive).collect()).unwrap();
    let qp = domain
        .create_queue_pair(&QueuePairOptions::reliable(&cq).shared_receives(&shared))
        .unwrap();
    rig.connect([&client.qp, &qp], [&ConnectOptions::new(); 2]);
    let region = domain.create_shared_region(1, RemoteAccess::READ).unwrap();
    client.succeed(Work::send_inline(b"kept"));
    // On iWARP only a later Read shows that the Send has arrived.
    client.succeed(Work::read(client.buffer([0]), region.remote()));
    drop((qp, shared));
    assert_eq!(&cq.wait(LIMIT).unwrap().into_buffer().unwrap()[..], b"kept");
    assert_eq!(pool.available(), 2);
}

fn queue_pairs_come_and_go_while_another_thread_polls(rig: &Rig) {
    let End { qp: last, cq, domain } = End::new(&rig.client, usual);
    let pool = domain.create_pool(8, 8).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| while cq.wait(LIMIT).unwrap().id() == 0 {});
        for _ in 0..50 {
            let qp = domain.create_queue_pair(&usual(&cq)).unwrap();
            qp.post_all(&mut std::iter::from_fn(|| pool.take()).map(Work::receive).collect())
                .unwrap();
            qp.disconnect().unwrap();
        }
        last.post(Work::receive(Payload::Empty).with_id(1)).unwrap();
        last.disconnect().unwrap();
    });
    assert_eq!(pool.available(), 8);
}
