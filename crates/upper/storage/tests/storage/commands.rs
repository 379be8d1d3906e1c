//! The SCSI core, through both protocols.

use std::os::unix::fs::MetadataExt;

use softverbs_storage::*;

use crate::{LINKS, PROTOCOLS, Rig, SIZE, cdb, noise, read, write};

const BLOCKS: u64 = SIZE as u64 / 512;
const UNMAP: [u8; 9] = [0x42, 0, 0, 0, 0, 0, 0, 0, 40];

fn unmap_list(extents: [(u64, u32); 2]) -> Vec<u8> {
    let mut list = vec![0, 38, 0, 32, 0, 0, 0, 0];
    for (block, count) in extents {
        list.extend([block, u64::from(count) << 32].map(u64::to_be_bytes).concat());
    }
    list
}

fn data(session: &mut Session, lun: u8, cdb: &[u8], data: Data<'_>) -> Vec<u8> {
    session.execute(lun.into(), cdb, data).unwrap().into_data().unwrap()
}

#[test]
fn transfers_of_any_size_and_place_match_a_model() {
    for (link, protocol) in LINKS.into_iter().flat_map(|link| PROTOCOLS.map(|it| (link, it))) {
        let (rig, mut rng) = (Rig::on(link), fastrand::Rng::with_seed(1));
        let (mut disk, mut model) =
            (rig.open(protocol, &Default::default()).unwrap(), noise(SIZE, 0));
        assert_eq!(
            (disk.size(), disk.block_size(), disk.is_read_only()),
            (SIZE as u64, 512, false)
        );
        for turn in 0..60 {
            let len = rng.usize(..1 << (turn % 22));
            let at = rng.usize(..=SIZE - len);
            model[at..at + len].copy_from_slice(&noise(len, turn));
            let write =
                [RemoteDisk::write_at, RemoteDisk::write_through_at][usize::from(turn == 14)];
            write(&mut disk, at as u64, &model[at..at + len]).unwrap();

            let (at, mut back) = (rng.usize(..=SIZE - len), vec![0; len]);
            disk.read_at(at as u64, &mut back).unwrap();
            assert!(back == model[at..at + len], "{protocol} on {link:?}: {len} bytes at {at}");
        }
        assert!(rig.contents(0) == model);
        disk.flush().unwrap();
        disk.close().unwrap();
        rig.logs("logged out");
    }
}

#[test]
fn bad_commands_get_their_sense_and_change_nothing() {
    let rig = Rig::with(&[], &[DiskOptions::new(), DiskOptions::new().read_only(true)], |it| it);
    let (block, two) = (Data::Out(&[7; 512]), Data::Out(&[7; 1024]));
    let partly_outside = unmap_list([(0, 8), (BLOCKS - 1, 2)]);
    let cases: &[(u8, &[u8], Data<'_>, Sense)] = &[
        (0, &write(BLOCKS, 1), block, Sense::OUT_OF_RANGE),
        (0, &write(BLOCKS - 1, 2), two, Sense::OUT_OF_RANGE),
        (0, &write(u64::MAX, 2), two, Sense::OUT_OF_RANGE),
        (0, &read(BLOCKS, 1), Data::In(512), Sense::OUT_OF_RANGE),
        (0, &cdb(0x9e, 0x12, BLOCKS, 24), Data::In(24), Sense::OUT_OF_RANGE),
        (0, &read(0, 513), Data::In(MAX_TRANSFER), Sense::INVALID_FIELD),
        (0, &cdb(0x8a, 0x20, 0, 1), block, Sense::INVALID_FIELD),
        (0, &write(0, 2), block, Sense::INVALID_INFORMATION_UNIT),
        (0, &write(0, 1), Data::In(512), Sense::INVALID_INFORMATION_UNIT),
        (0, &cdb(0x93, 0, 0, 0), block, Sense::INVALID_FIELD),
        (0, &cdb(0x93, 0, 0, 4), two, Sense::INVALID_INFORMATION_UNIT),
        (0, &UNMAP, Data::Out(&partly_outside), Sense::OUT_OF_RANGE),
        (0, &[0xa3, 0x0c], Data::In(64), Sense::INVALID_OPCODE),
        (0, &[0x12, 1, 0x55, 0, 64], Data::In(64), Sense::INVALID_FIELD),
        (1, &write(0, 1), block, Sense::WRITE_PROTECTED),
        (1, &cdb(0x93, 0, 0, 1), block, Sense::WRITE_PROTECTED),
        (1, &UNMAP, Data::Out(&partly_outside), Sense::WRITE_PROTECTED),
        (2, &write(0, 1), block, Sense::NO_SUCH_UNIT),
    ];
    for protocol in PROTOCOLS {
        let mut session = rig.session(protocol);
        for &(lun, cdb, data, sense) in cases {
            let reply = session.execute(lun.into(), cdb, data).unwrap();
            assert_eq!(
                (reply.status, reply.sense),
                (Status::CHECK_CONDITION, Some(sense)),
                "{cdb:x?}"
            );
        }
    }
    rig.assert_untouched();
}

#[test]
fn residuals_count_what_was_not_moved() {
    for protocol in PROTOCOLS {
        let rig = Rig::new();
        let mut session = rig.session(protocol);
        let cases: &[(&[u8], Data<'_>, Residual, usize)] = &[
            (&read(0, 1), Data::In(512), Residual::None, 512),
            (&read(0, 1), Data::In(10_000), Residual::Underflow(9488), 512),
            (&read(0, 2), Data::In(200), Residual::Overflow(824), 200),
            (&read(0, 1), Data::None, Residual::Overflow(512), 0),
            (&read(BLOCKS, 1), Data::In(512), Residual::Underflow(512), 0),
            (&[0x12, 0, 0, 0, 255], Data::In(255), Residual::Underflow(159), 96),
            (&[0x12, 0, 0, 0, 5], Data::In(5), Residual::None, 5),
            (&write(0, 1), Data::Out(&[7; 50_000]), Residual::Underflow(49_488), 0),
            (&write(4, 2), Data::Out(&[7; 512]), Residual::Overflow(512), 0),
        ];
        for &(cdb, data, residual, len) in cases {
            let reply = session.execute(0.into(), cdb, data).unwrap();
            assert_eq!((reply.residual, reply.data.len()), (residual, len), "{protocol} {cdb:x?}");
        }
        assert!(rig.contents(0) == [&[7; 512], &noise(SIZE, 0)[512..]].concat());
    }
}

#[test]
fn units_describe_themselves() {
    let disks = [DiskOptions::new(), DiskOptions::new().block_size(4096).read_only(true)];
    let rig = Rig::with(&[], &disks, |it| it);
    let session = &mut rig.session(Protocol::Srp);
    let luns = data(session, 9, &[0xa0, 0, 0, 0, 0, 0, 0, 0, 1, 0], Data::In(256));
    assert_eq!(luns, [16 << 32, 0, 1 << 48].map(u64::to_be_bytes).concat());
    assert_eq!(data(session, 9, &[0x12, 0, 0, 0, 1], Data::In(1)), [0x7f]);
    let mut page = |lun, page| data(session, lun, &[0x12, 1, page, 0, 255], Data::In(255));
    assert_ne!(page(0, 0x83), page(1, 0x83));
    assert_eq!(page(0, 0xb0)[8..12], 512u32.to_be_bytes());
    assert_eq!(page(1, 0xb0)[8..12], 64u32.to_be_bytes());
    let caching = data(session, 1, &[0x5a, 0x08, 0x08, 0, 0, 0, 0, 0, 255], Data::In(255));
    assert_eq!(caching[..11], [0, 26, 0, 0x90, 0, 0, 0, 0, 0x08, 18, 0x04]);

    let url = |lun: u8| Url { lun: lun.into(), ..rig.url(Protocol::Iser).clone() };
    let mut second = RemoteDisk::open(&rig.client, &url(1), &Default::default()).unwrap();
    assert_eq!((second.block_size(), second.is_read_only()), (4096, true));
    let mut all = vec![0; SIZE];
    second.read_at(0, &mut all).unwrap();
    assert!(all == noise(SIZE, 1));
    assert!(matches!(second.read_at(1, &mut all), Err(Error::InvalidInput(_))));
    let missing = RemoteDisk::open(&rig.client, &url(2), &Default::default()).unwrap_err();
    assert_eq!(missing.to_string(), "the target has no LUN 2");
}

#[test]
fn unmapped_blocks_are_zeros_and_take_no_space() {
    let rig = Rig::new();
    let space = || rig.files[0].as_file().metadata().unwrap().blocks();
    let (mut disk, before) = (rig.open(Protocol::Iser, &Default::default()).unwrap(), space());
    disk.unmap(1 << 20, 1 << 20).unwrap();
    assert!(space() < before);
    let status = data(disk.session(), 0, &cdb(0x9e, 0x12, 0, 56), Data::In(56));
    let extents = [52 << 32, 0, 2048 << 32, 2048, 2048 << 32 | 1 << 24, 4096, 4096 << 32];
    assert_eq!(status, extents.map(u64::to_be_bytes).concat());

    // Only a block of zeros may be unmapped in place of being written.
    data(disk.session(), 0, &cdb(0x93, 0x08, 1, 3), Data::Out(&[9; 512]));
    data(disk.session(), 0, &cdb(0x93, 0x09, 5, 1), Data::None);
    let mut model = noise(SIZE, 0);
    for (range, byte) in [(1 << 20..2 << 20, 0), (512..2048, 9), (2560..3072, 0)] {
        model[range].fill(byte);
    }
    assert!(rig.contents(0) == model);

    model[700] ^= 1;
    let reply = disk.session().execute(0.into(), &cdb(0x8f, 2, 0, 2), Data::Out(&model[..1024]));
    let sense = reply.unwrap().sense.unwrap();
    assert_eq!((sense.code, sense.information), (Sense::MISCOMPARE.code, Some(700)));
}

#[test]
fn a_file_that_shrinks_is_a_medium_error() {
    let rig = Rig::new();
    let mut disk = rig.open(Protocol::Srp, &Default::default()).unwrap();
    rig.files[0].as_file().set_len(1 << 20).unwrap();
    let error = disk.read_at(0, &mut vec![0; SIZE]).unwrap_err();
    assert!(matches!(error, Error::Command { sense: Some(Sense::READ_ERROR), .. }), "{error}");
    rig.logs("has failed");
    // Neither of these may turn the lost blocks into zeros.
    let error = disk.write_at(SIZE as u64 - 512, &[7; 512]).unwrap_err();
    assert!(matches!(error, Error::Command { sense: Some(Sense::WRITE_ERROR), .. }), "{error}");
    let status = data(disk.session(), 0, &cdb(0x9e, 0x12, 4096, 24), Data::In(24));
    assert_eq!(status, [20 << 32, 4096, 4096 << 32].map(u64::to_be_bytes).concat());
    disk.read_at(0, &mut [0; 512]).unwrap();
}

#[test]
fn each_unit_reports_the_power_on_once_to_each_session() {
    let rig = Rig::with(&[], &[DiskOptions::new(); 2], |it| it);
    for protocol in PROTOCOLS {
        let session =
            &mut Session::connect(&rig.client, rig.url(protocol), &Default::default()).unwrap();
        data(session, 0, &[0x12, 0, 0, 0, 36], Data::In(36));
        data(session, 0, &[0xa0, 0, 0, 0, 0, 0, 0, 0, 1, 0], Data::In(256));
        session.manage(0.into(), Function::LogicalUnitReset).unwrap();
        let reply = session.execute(0.into(), &write(0, 1), Data::Out(&[7; 512])).unwrap();
        assert_eq!(reply.sense.map(|sense| (sense.key, sense.code)), Some((6, 0x2900)));
        let sense = data(session, 1, &[0x03, 0, 0, 0, 18], Data::In(18));
        assert_eq!((sense[2], sense[12], sense[13]), (6, 0x29, 0));
        (0..2).for_each(|lun| drop(data(session, lun, &[0], Data::None)));
    }
    rig.assert_untouched();
}

#[test]
fn a_ping_leaves_a_reset_to_be_reported() {
    let rig = Rig::with(&[], &[DiskOptions::new()], |it| it);
    for protocol in PROTOCOLS {
        let mut session = rig.session(protocol);
        session.manage(0.into(), Function::LogicalUnitReset).unwrap();
        session.ping().unwrap();
        let reply = session.execute(0.into(), &[0], Data::None).unwrap();
        assert_eq!(reply.sense, Some(Sense::UNIT_WAS_RESET));
    }
}

#[test]
fn a_reset_is_news_once_for_every_session() {
    let rig = Rig::with(&[], &[DiskOptions::new(); 2], |it| it);
    let mut sessions = PROTOCOLS.map(|protocol| rig.session(protocol));
    for resetter in 0..2 {
        let answer = sessions[resetter].manage(1.into(), Function::LogicalUnitReset).unwrap();
        assert_eq!(answer, Managed::Complete);
        for session in &mut sessions {
            data(session, 1, &[0x12, 0, 0, 0, 36], Data::In(36));
            let mut sense = |lun: u8| session.execute(lun.into(), &[0], Data::None).unwrap().sense;
            assert_eq!([sense(0), sense(1), sense(1)], [None, Some(Sense::UNIT_WAS_RESET), None]);
        }
    }
    assert_eq!(sessions[0].manage(5.into(), Function::AbortTaskSet).unwrap(), Managed::NoSuchUnit);
}

/// The race goes either way, but a command has exactly one end, and credits are not lost.
#[test]
fn an_aborted_command_gets_no_reply() {
    for protocol in PROTOCOLS {
        let rig = Rig::new();
        let mut session = rig.session(protocol);
        for turn in 0..300 {
            let tag =
                session.submit(0.into(), &write(0, 128), Data::Out(&[turn as u8; 65536])).unwrap();
            let function = [Function::AbortTask(tag), Function::AbortTaskSet][turn % 2];
            let answer = session.manage(0.into(), function).unwrap();
            if session.outstanding() > 0 {
                assert_eq!(session.wait().unwrap().status, Status::GOOD);
            } else {
                assert_eq!(answer, Managed::Complete);
            }
        }
        session.ping().unwrap();
        session.log_out().unwrap();
    }
}

#[test]
fn a_file_is_served_only_once() {
    let (rig, folder) = (Rig::new(), tempfile::tempdir().unwrap());
    let [link, empty, missing] = ["link", "empty", "missing"].map(|name| folder.path().join(name));
    std::os::unix::fs::symlink(rig.files[0].path(), &link).unwrap();
    std::fs::write(&empty, "short").unwrap();
    for (path, words) in [
        (&*link, "already served"),
        (&empty, "smaller than a block"),
        (&missing, "No such file"),
        (folder.path(), "neither a file nor a block device"),
    ] {
        let error = Disk::open(path, &DiskOptions::new().read_only(true)).unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }
    assert!(!missing.exists());
}
