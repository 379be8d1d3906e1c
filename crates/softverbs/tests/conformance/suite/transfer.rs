//! Moving data over a reliable connection.

use std::os::fd::AsFd;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use softverbs::{
    Buffer, ConnectOptions, ErrorKind, Event, Operation, Payload, QueuePairOptions, RemoteAccess,
    RemoteRegion, Segment, Status, Work,
};

use super::{End, LIMIT, Rig, pattern, usual, wait_until};

cases! {
    a_receive_returns_its_buffer_with_the_message_in_view,
    writes_and_reads_reach_a_shared_region,
    atomics_return_the_old_word(Atomics),
    lists_gather_and_scatter,
    immediate_data_arrives(Ib),
    unsignalled_work_returns_its_buffers_to_their_pool,
    a_chain_stops_at_the_first_refusal_and_keeps_the_rest,
    refused_work_comes_back_unchanged,
    a_message_longer_than_its_receive_fails_at_both_ends(Ib),
    the_descriptor_is_readable_once_armed_and_completed,
    threads_share_a_queue_pair_and_its_completions,
    queue_pairs_draw_on_a_shared_queue_and_it_reports_its_limit,
    a_completion_queue_grows_with_its_queue_pairs,
}

const SIZES: [usize; 7] = [0, 1, 64, 65, 1025, 4096, 70_001];

fn is_readable(source: impl AsFd, within: Duration) -> bool {
    let timeout = Timespec::try_from(within).unwrap();
    poll(&mut [PollFd::new(&source, PollFlags::IN)], Some(&timeout)).unwrap() == 1
}

fn a_receive_returns_its_buffer_with_the_message_in_view(rig: &Rig) {
    let [client, server] = rig.pair();
    for len in SIZES {
        server.qp.post(Work::receive(server.buffer([9; 80_000])).with_id(7)).unwrap();
        let sent = client.outcome(Work::send(client.buffer(pattern(len))).with_id(3));
        assert_eq!((sent.id(), sent.queue_pair()), (3, client.qp.number()));
        let received = server.next();
        let summary = (received.id(), received.operation(), received.received_len());
        assert_eq!(summary, (7, Operation::Receive, len));
        assert_eq!(received.sender(), None);
        let buffer = received.into_buffer().unwrap();
        assert_eq!((&buffer[..], buffer.capacity()), (&pattern(len)[..], 80_000));
    }
}

fn writes_and_reads_reach_a_shared_region(rig: &Rig) {
    let [client, server] = rig.pair();
    let access = RemoteAccess::READ | RemoteAccess::WRITE;
    let region = server.domain.create_shared_region(80_000, access).unwrap();
    let remote = RemoteRegion::from_bytes(region.remote().to_bytes());
    for len in SIZES {
        let place = remote.slice(3, len as u64).unwrap();
        client.succeed(Work::write(client.buffer(pattern(len)), place));
        let read = client.outcome(Work::read(client.buffer(vec![0; len]), place));
        assert_eq!(read.into_buffer().unwrap()[..], pattern(len));
        assert_eq!(region.slice(3..3 + len).to_vec(), pattern(len));
    }
}

fn atomics_return_the_old_word(rig: &Rig) {
    let [client, server] = rig.pair();
    let region = server.domain.create_shared_region(16, RemoteAccess::ALL).unwrap();
    let (word, buffer) = (region.slice(8..).remote(), || client.buffer([0; 16]));
    let swap = |old| client.outcome(Work::compare_swap(buffer(), word, old, 40)).fetched();
    assert_eq!([swap(1), swap(0)], [Some(0); 2]);
    assert_eq!(client.outcome(Work::fetch_add(buffer(), word, 2)).fetched(), Some(40));
    assert_eq!(region.word(8).load(std::sync::atomic::Ordering::Acquire), 42);
}

fn lists_gather_and_scatter(rig: &Rig) {
    let [client, server] = rig.pair();
    let middle = client.domain.create_shared_region(8, RemoteAccess::NONE).unwrap();
    middle.write_at(0, b"..region");
    let mut head = client.buffer("skip head ");
    head.set_range(5..10);
    let list: Vec<Segment> = vec![head.into(), client.buffer("").into(), middle.slice(2..).into()];
    server.qp.post(Work::receive([4, 16, 4].map(|len| server.buffer(vec![0; len])))).unwrap();
    assert_eq!(client.outcome(Work::send(list)).into_payload().into_buffers().count(), 2);
    let parts: Vec<_> = server.next().into_payload().into_buffers().map(|it| it.to_vec()).collect();
    assert_eq!(parts, [&b"head"[..], b" region", b""]);
}

fn immediate_data_arrives(rig: &Rig) {
    let [client, server] = rig.pair();
    let region = server.domain.create_shared_region(8, RemoteAccess::WRITE).unwrap();
    server.post_receive(8);
    server.qp.post(Work::receive(Payload::Empty)).unwrap();
    client.succeed(Work::send_inline(b"a").with_immediate(0x0102_0304));
    client.succeed(Work::write_inline(b"bc", region.remote()).with_immediate(5));
    let seen = [(); 2]
        .map(|()| server.next())
        .map(|it| (it.operation(), it.immediate(), it.received_len()));
    assert_eq!(
        seen,
        [(Operation::Receive, Some(0x0102_0304), 1), (Operation::ReceiveWrite, Some(5), 2)]
    );
    assert_eq!(region.slice(..2).to_vec(), b"bc");
}

fn unsignalled_work_returns_its_buffers_to_their_pool(rig: &Rig) {
    let [client, server] = rig.pair();
    let region = server.domain.create_shared_region(200, RemoteAccess::ALL).unwrap();
    let pool = client.domain.create_pool(12, 100).unwrap();
    for value in 0..100 {
        let mut buffer = pool.take().unwrap();
        buffer.fill(value);
        let mut work = vec![Work::write(buffer, region.remote()).unsignalled()];
        wait_until(|| {
            assert!(client.cq.poll().unwrap().is_none());
            client.qp.post_all(&mut work).is_ok()
        });
    }
    let mut last = vec![Work::read(client.buffer([0; 100]), region.remote())];
    wait_until(|| client.cq.poll().unwrap().is_none() && client.qp.post_all(&mut last).is_ok());
    assert_eq!(client.message(), [99; 100]);
    assert_eq!(pool.available(), 12);
}

fn a_chain_stops_at_the_first_refusal_and_keeps_the_rest(rig: &Rig) {
    let [client, server] = rig.pair();
    (0..8).for_each(|_| server.post_receive(1));
    let mut chain: Vec<_> =
        (0..11).map(|n| Work::send(client.buffer([n])).with_id(n.into())).collect();
    chain.insert(2, Work::receive(Payload::Empty));
    assert_eq!(client.qp.post_all(&mut chain).unwrap_err().kind(), ErrorKind::QueueFull);
    assert_eq!(chain.iter().map(Work::id).collect::<Vec<_>>(), [8, 9, 10]);
    assert_eq!([(); 8].map(|()| server.message()[0]), [0, 1, 2, 3, 4, 5, 6, 7]);
    let mut done = Vec::new();
    wait_until(|| client.cq.poll_many(&mut done, 3).unwrap() <= 3 && done.len() == 8);
    assert!(done.iter().map(|it| it.id()).eq(0..8));
}

fn refused_work_comes_back_unchanged(rig: &Rig) {
    let [end, _server] = rig.pair();
    let (other, kept) = (End::new(&rig.client, usual), || end.buffer("kept"));
    let refusal = |end: &End, work| {
        let refused = end.qp.post(work).unwrap_err();
        let kind = refused.error().kind();
        assert_eq!(&refused.into_work().into_payload().into_buffers().next().unwrap()[..], b"kept");
        kind
    };
    let (short, long) = (RemoteRegion::new(0, 3, 0), RemoteRegion::new(0, 8, 0));
    for work in [
        Work::receive(other.buffer("kept")),
        Work::send(other.buffer("kept")),
        Work::write(kept(), short),
        Work::fetch_add(kept(), long, 1),
        Work::read(kept(), long).with_immediate(1),
        Work::write(kept(), long).invalidating(1),
        Work::send((0..33).map(|_| kept()).collect::<Vec<Buffer>>()),
    ] {
        assert_eq!(refusal(&end, work), ErrorKind::InvalidInput);
    }
    assert_eq!(refusal(&other, Work::send(other.buffer("kept"))), ErrorKind::InvalidInput);
    assert_eq!(end.refusal(Work::send_inline(&[0; 2000])), ErrorKind::InvalidInput);
    (0..8).for_each(|_| end.post_receive(1));
    assert_eq!(refusal(&end, Work::receive(kept())), ErrorKind::QueueFull);
}

fn a_message_longer_than_its_receive_fails_at_both_ends(rig: &Rig) {
    let [client, server] = rig.pair();
    server.post_receive(4);
    let sent = client.complete(Work::send(client.buffer([1; 100])).unsignalled());
    assert_eq!(
        [sent.status(), server.next().status()],
        [Status::RemoteInvalidRequest, Status::LocalLength]
    );
}

fn the_descriptor_is_readable_once_armed_and_completed(rig: &Rig) {
    let [client, server] = rig.pair();
    for _ in 0..2 {
        server.post_receive(8);
        server.cq.arm().unwrap();
        assert!(!is_readable(&server.cq, Duration::ZERO));
        client.succeed(Work::send_inline(b"wake"));
        assert!(is_readable(&server.cq, LIMIT));
        assert!(server.cq.poll().unwrap().is_some());
    }
    assert_eq!(server.cq.wait(Duration::ZERO).unwrap_err().kind(), ErrorKind::TimedOut);
}

fn threads_share_a_queue_pair_and_its_completions(rig: &Rig) {
    let [client, server] = rig.pair();
    let region = server.domain.create_shared_region(4 * 200, RemoteAccess::READ).unwrap();
    region.write_at(0, &pattern(4 * 200));
    std::thread::scope(|scope| {
        for thread in 0..4 {
            let (client, region) = (&client, &region);
            let mut buffer = client.buffer([0]);
            scope.spawn(move || {
                for at in thread * 200..(thread + 1) * 200 {
                    let work = Work::read(buffer, region.slice(at..).remote()).with_id(at as u64);
                    let done = client.outcome(work);
                    let expected = region.slice(done.id() as usize..).to_vec()[0];
                    buffer = done.into_buffer().unwrap();
                    assert_eq!(buffer[0], expected);
                }
            });
        }
    });
}

fn queue_pairs_draw_on_a_shared_queue_and_it_reports_its_limit(rig: &Rig) {
    let End { domain, cq, .. } = End::new(&rig.server, usual);
    let shared = domain.create_shared_receive_queue(4, 1).unwrap();
    let pool = domain.create_pool(5, 8).unwrap();
    let mut receives = std::iter::from_fn(|| pool.take()).map(Work::receive).collect();
    assert_eq!(shared.post_all(&mut receives).unwrap_err().kind(), ErrorKind::QueueFull);
    shared.arm(3).unwrap();
    let options = QueuePairOptions::reliable(&cq).shared_receives(&shared);
    let server = [b"one", b"two"].map(|message| {
        let (client, qp) =
            (End::new(&rig.client, usual), domain.create_queue_pair(&options).unwrap());
        rig.connect([&client.qp, &qp], [&ConnectOptions::new(); 2]);
        client.succeed(Work::send_inline(message));
        let received = cq.wait(LIMIT).unwrap();
        assert_eq!(
            (received.queue_pair(), &received.buffer().unwrap()[..]),
            (qp.number(), &message[..])
        );
        End { qp, cq: cq.clone(), domain: domain.clone() }
    });
    server[0].event(|it| matches!(it, Event::ReceivesLow(id) if *id == shared.id()));
    assert_eq!(server[0].refusal(Work::receive(Payload::Empty)), ErrorKind::InvalidInput);
    shared.post_all(&mut receives).unwrap();
}

fn a_completion_queue_grows_with_its_queue_pairs(rig: &Rig) {
    let domain = rig.client.create_domain().unwrap();
    let cq = rig.client.create_completion_queue(1).unwrap();
    let qp = domain.create_queue_pair(&QueuePairOptions::reliable(&cq).receives(100)).unwrap();
    (0..100).for_each(|id| qp.post(Work::receive(Payload::Empty).with_id(id)).unwrap());
    qp.disconnect().unwrap();
    (0..100).for_each(|id| assert_eq!(cq.wait(LIMIT).unwrap().id(), id));
}
