//! Keys: what they open, and when they die.

use softverbs::{ErrorKind, Operation, RegionOptions, RemoteAccess, RemoteRegion, Work};

use super::{End, Rig, pattern, usual};

cases! {
    a_region_allows_only_its_rights,
    a_key_dies_with_the_last_handle_to_its_region,
    a_region_has_the_address_that_it_is_given,
    borrowed_memory_is_used_in_place,
    copies_of_a_region_agree_at_every_alignment,
    a_lent_buffer_is_open_until_it_is_reclaimed,
    a_window_is_open_until_the_peer_invalidates_it(Windows),
    a_zero_based_window_is_open_until_its_owner_invalidates_it(Windows),
    sizes_beyond_the_limits_are_refused,
}

fn read(end: &End, from: RemoteRegion) -> Work<'static> {
    Work::read(end.buffer(vec![0; from.len() as usize]), from)
}

fn a_region_allows_only_its_rights(rig: &Rig) {
    let [client, server] = rig.pair();
    let region = server.domain.create_shared_region(8, RemoteAccess::WRITE).unwrap();
    client.is_refused(read(&client, region.remote()));
}

fn a_key_dies_with_the_last_handle_to_its_region(rig: &Rig) {
    let [client, server] = rig.pair();
    let region = server.domain.create_shared_region(8, RemoteAccess::READ).unwrap();
    let (remote, part) = (region.remote(), region.slice(4..));
    drop(region.deregister().unwrap_err());
    client.succeed(read(&client, remote));
    part.deregister().unwrap();
    client.is_refused(read(&client, remote));
}

fn a_region_has_the_address_that_it_is_given(rig: &Rig) {
    let [client, server] = rig.pair();
    for address in [0, 0x7000_0000] {
        let options = RegionOptions::new(RemoteAccess::READ).address(address);
        let region = server.domain.create_shared_region(5000, options).unwrap();
        region.write_at(0, &pattern(5000));
        let remote = RemoteRegion::new(address + 4090, 10, region.remote().key());
        assert_eq!(region.slice(4090..4100).remote(), remote);
        assert_eq!(
            client.outcome(read(&client, remote)).into_buffer().unwrap()[..],
            pattern(5000)[4090..4100]
        );
    }
}

fn borrowed_memory_is_used_in_place(rig: &Rig) {
    static CONSTANT: [u8; 100] = [5; 100];
    let [client, server] = rig.pair();
    let mut target = vec![1_u8; 110];
    let read_only = RegionOptions::new(RemoteAccess::NONE).read_only();
    // SAFETY: both outlive their regions, and `target` is not touched until it is deregistered.
    let (from, to) = unsafe {
        let from = client.domain.register(CONSTANT.as_ptr().cast_mut(), 100, read_only);
        (
            from.unwrap(),
            server.domain.register(target.as_mut_ptr().add(3), 102, RemoteAccess::ALL).unwrap(),
        )
    };
    to.write_at(100, &[7, 7]);
    client.succeed(Work::write(from, to.remote()));
    client.succeed(read(&client, to.remote()));
    to.deregister().unwrap();
    assert_eq!(target, [&[1; 3][..], &CONSTANT, &[7, 7], &[1; 5]].concat());
}

fn copies_of_a_region_agree_at_every_alignment(rig: &Rig) {
    let domain = End::new(&rig.client, usual).domain;
    let region = domain.create_shared_region(29, RemoteAccess::NONE).unwrap();
    let mut model = [0; 29];
    for (start, end) in (0..=29).flat_map(|end| (0..=end).map(move |start| (start, end))) {
        let data = vec![(start * 31 + end) as u8; end - start];
        model[start..end].copy_from_slice(&data);
        region.write_at(start, &data);
        assert_eq!((region.to_vec(), region.slice(start..end).to_vec()), (model.to_vec(), data));
    }
}

fn a_lent_buffer_is_open_until_it_is_reclaimed(rig: &Rig) {
    let [client, server] = rig.pair();
    let mut buffer = server.buffer("head ....");
    buffer.set_range(5..9);
    let lent = buffer.lend(RemoteAccess::READ | RemoteAccess::WRITE).unwrap();
    let remote = lent.remote();
    client.succeed(Work::write_inline(b"tail", remote));
    client.succeed(read(&client, remote));
    let mut buffer = lent.reclaim().unwrap();
    client.is_refused(read(&client, remote));
    buffer.set_len(9);
    assert_eq!(&buffer[..], b"head tail");
}

fn a_window_is_open_until_the_peer_invalidates_it(rig: &Rig) {
    let [client, server] = rig.pair();
    let region = server.domain.create_shared_region(100, RemoteAccess::NONE).unwrap();
    region.write_at(0, &pattern(100));
    let window = server.domain.create_window().unwrap();
    let keys = [10, 20].map(|start| {
        let (bind, remote) = window.bind(region.slice(start..start + 8), RemoteAccess::READ);
        assert_eq!(server.outcome(bind).operation(), Operation::Bind);
        assert_eq!(
            client.outcome(read(&client, remote)).into_buffer().unwrap()[..],
            pattern(100)[start..][..8]
        );
        server.post_receive(8);
        client.succeed(Work::send_inline(b"done").invalidating(remote.key()));
        assert_eq!(server.next().invalidated_key(), Some(remote.key()));
        remote
    });
    assert_ne!(keys[0].key(), keys[1].key());
    client.is_refused(read(&client, keys[1]));
}

fn a_zero_based_window_is_open_until_its_owner_invalidates_it(rig: &Rig) {
    let [client, server] = rig.pair();
    let region = server.domain.create_shared_region(100, RemoteAccess::NONE).unwrap();
    region.write_at(50, b"mid");
    let window = server.domain.create_window().unwrap();
    let (bind, remote) = window.bind_zero_based(region.slice(50..53), RemoteAccess::READ);
    drop(region);
    server.succeed(bind);
    assert_eq!(remote.address(), 0);
    assert_eq!(&client.outcome(read(&client, remote)).into_buffer().unwrap()[..], b"mid");
    server.succeed(Work::invalidate(remote.key()));
    client.is_refused(read(&client, remote));
}

fn sizes_beyond_the_limits_are_refused(rig: &Rig) {
    let End { domain, cq, .. } = End::new(&rig.client, usual);
    assert_eq!(domain.create_buffer((1 << 31) + 1).unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(domain.create_pool(usize::MAX, 64).unwrap_err().kind(), ErrorKind::Exhausted);
    assert_eq!(rig.client.create_completion_queue(0).unwrap_err().kind(), ErrorKind::InvalidInput);
    assert!(domain.create_queue_pair(&usual(&cq).sends(u32::MAX)).is_err());
    assert!(domain.create_shared_receive_queue(u32::MAX, 1).is_err());
    let foreign = rig.server.create_completion_queue(8).unwrap();
    assert_eq!(
        domain.create_queue_pair(&usual(&foreign)).unwrap_err().kind(),
        ErrorKind::InvalidInput
    );
}
