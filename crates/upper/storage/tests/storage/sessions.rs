//! Logins, read depths, and many initiators at once.

use std::time::{Duration, Instant};

use softverbs_storage::*;

use crate::{LINKS, NAME, PROTOCOLS, Rig, SIZE, noise, read, wait_until, write};

#[track_caller]
fn assert_refused(outcome: Result<RemoteDisk>, words: &str) {
    let error = outcome.unwrap_err();
    assert!(matches!(&error, Error::Refused(reason) if reason.contains(words)), "{error}");
}

/// The initiator's device fails the connection if it gets more Reads at once than it serves.
#[test]
fn the_target_keeps_within_the_read_depth() {
    for link in LINKS {
        let rig = Rig::on(&[link, &[("strict", "on")]].concat());
        for (protocol, depth) in PROTOCOLS.into_iter().flat_map(|it| [1, 4, 16].map(|d| (it, d))) {
            let options = InitiatorOptions::new().read_depth(depth).queue_depth(32);
            let (mut disk, data) =
                (rig.open(protocol, &options).unwrap(), noise(SIZE, depth.into()));
            assert_eq!(disk.session().read_depth(), depth);
            for (index, piece) in (0..).zip(data.chunks(64 << 10)) {
                disk.session()
                    .submit(0.into(), &write(index * 128, 128), Data::Out(piece))
                    .unwrap();
            }
            while disk.session().outstanding() > 0 {
                disk.session().wait().unwrap().into_data().unwrap();
            }
            let session = rig.target.sessions().pop().unwrap();
            assert!(session.read_depth == depth && (1..=depth).contains(&session.most_reads));
            assert!(rig.contents(0) == data);
        }
    }
}

#[test]
fn a_read_depth_of_zero_serves_only_read_only_disks() {
    let options = InitiatorOptions::new().read_depth(0);
    for link in LINKS {
        let writable = Rig::on(link);
        let protected = Rig::with(link, &[DiskOptions::new().read_only(true)], |it| it);
        for protocol in PROTOCOLS {
            assert_refused(writable.open(protocol, &options), "the initiator serves no RDMA Reads");
            let (mut disk, mut all) = (protected.open(protocol, &options).unwrap(), vec![0; SIZE]);
            disk.read_at(0, &mut all).unwrap();
            assert!(all == noise(SIZE, 0) && disk.session().read_depth() == 0);
        }
        writable.logs("refused: writing needs a read depth of 1 or more");
    }
}

#[test]
fn only_allowed_initiators_log_in() {
    let friend: Name = "iqn.2026-01.org.example:friend".parse().unwrap();
    let allow = |network: &str| {
        let (names, networks) = ([friend.clone()], [network.parse().unwrap()]);
        Rig::with(&[], &[DiskOptions::new()], |it| {
            it.allow_initiators(names).allow_addresses(networks)
        })
    };
    let (near, far) = (allow("127.0.0.0/8"), allow("192.0.2.1"));
    let friendly = InitiatorOptions::new().name(friend.as_str().to_uppercase().parse().unwrap());
    for protocol in PROTOCOLS {
        near.open(protocol, &friendly).unwrap();
        assert_refused(near.open(protocol, &InitiatorOptions::new()), "not allowed");
        assert_refused(far.open(protocol, &friendly), "the address 127.0.0.1 is not allowed");
        let other = Url { target: "iqn.other".parse().unwrap(), ..near.url(protocol).clone() };
        assert_refused(RemoteDisk::open(&near.client, &other, &friendly), "target");
    }
    let portal = near.url(Protocol::Iser).address;
    let found = discover(&near.client, portal, &friendly).unwrap();
    assert_eq!(found, [(NAME.parse().unwrap(), vec![portal])]);
    assert!(matches!(discover(&near.client, portal, &Default::default()), Err(Error::Refused(_))));
}

#[test]
fn a_discovery_is_not_answered_too_soon_for_iscsiadm() {
    let (rig, start) = (Rig::new(), Instant::now());
    discover(&rig.client, rig.url(Protocol::Iser).address, &InitiatorOptions::new()).unwrap();
    // It has a login and a text request at least.
    assert!(start.elapsed() >= Duration::from_millis(200));
}

#[test]
fn the_wrong_protocol_fails_at_once() {
    let rig = Rig::new();
    for [protocol, other] in [PROTOCOLS, [Protocol::Srp, Protocol::Iser]] {
        let url = Url { protocol, ..rig.url(other).clone() };
        let error = RemoteDisk::open(&rig.client, &url, &Default::default()).unwrap_err();
        assert!(error.to_string().contains("no SRP"), "{error}");
    }
}

#[test]
fn many_initiators_write_at_once_up_to_the_limit() {
    const COUNT: usize = 16;
    let rig = Rig::with(&[], &[DiskOptions::new()], |options| options.max_sessions(COUNT));
    let open = |index: usize| rig.open(PROTOCOLS[index % 2], &Default::default());
    let mut disks: Vec<_> = (0..COUNT).map(|index| open(index).unwrap()).collect();
    (0..2).for_each(|index| assert_refused(open(index), "limit of 16 sessions"));
    let data = noise(SIZE, 5);
    std::thread::scope(|scope| {
        for (index, (disk, part)) in disks.iter_mut().zip(data.chunks(SIZE / COUNT)).enumerate() {
            scope.spawn(move || disk.write_through_at((index * part.len()) as u64, part).unwrap());
        }
    });
    assert!(rig.contents(0) == data);
    disks.clear();
    wait_until(|| rig.target.sessions().is_empty());
    open(0).unwrap();
}

#[test]
fn a_full_window_of_commands_with_unsolicited_data_finds_receives() {
    for (link, protocol) in LINKS.into_iter().flat_map(|link| PROTOCOLS.map(|it| (link, it))) {
        let (rig, data) = (Rig::on(link), noise(SIZE, 3));
        let options = InitiatorOptions::new().queue_depth(128);
        let mut session = rig.session_with(protocol, &options);
        for (index, piece) in (0..256).zip(data.chunks(32 << 10).cycle()) {
            session.submit(0.into(), &write(index % 128 * 64, 64), Data::Out(piece)).unwrap();
        }
        (0..256).for_each(|_| drop(session.wait().unwrap().into_data().unwrap()));
        assert!(rig.contents(0) == data);
    }
}

#[test]
fn iser_responses_invalidate_the_buffer() {
    for link in LINKS {
        let rig = Rig::on(link);
        let mut session = rig.session(Protocol::Iser);
        let mut invalidates =
            |cdb: [u8; 16], data| session.execute(0.into(), &cdb, data).unwrap().was_invalidated;
        assert!(invalidates(read(0, 8), Data::In(4096)));
        assert!(invalidates(write(0, 128), Data::Out(&[1; 65536])));
        assert!(!invalidates(write(0, 8), Data::Out(&[1; 4096])));
    }
}

#[test]
fn an_initiator_learns_that_its_target_has_gone_or_is_silent() {
    for protocol in PROTOCOLS {
        let rig = Rig::new();
        let mut session = rig.session(protocol);
        drop(rig);
        assert!(matches!(session.ping(), Err(Error::Ended | Error::Rdma(_))));
        assert!(matches!(session.ping(), Err(Error::Ended)));
    }
    let rig = Rig::new();
    let silent = rig.client.listen((softverbs::Fabric::ADDRESS, 0)).unwrap();
    let url = Url { address: silent.local_address(), ..rig.url(Protocol::Iser).clone() };
    let options = InitiatorOptions::new().timeout(Duration::from_millis(50));
    let error = Session::connect(&rig.client, &url, &options).unwrap_err();
    assert!(error.to_string().contains("time ran out"), "{error}");
}
