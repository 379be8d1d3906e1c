//! The SRP target under information units that our initiator never sends.

use softverbs::RemoteRegion;
use softverbs_storage::{DiskOptions, Name, PortId, Protocol};

use crate::script::{Script, layout, word};
use crate::{LINKS, NAME, Rig, noise, read, write};

fn login(changes: &[(usize, &[u8])]) -> Vec<u8> {
    let target = NAME.parse::<Name>().unwrap().port_id().0.to_be_bytes();
    let usual: [(usize, &[u8]); _] =
        [(7, &[42, 0, 6, 0x80, 0]), (14, &[4, 0]), (31, &[1]), (32, &target), (48, &[0, 80])];
    layout(56, &[&usual, changes].concat())
}

fn log_in(rig: &Rig) -> Script {
    Script::connect(rig, Protocol::Srp, &login(&[])).unwrap()
}

/// Logs in, and takes the power-on unit attention.
fn start(rig: &Rig) -> Script {
    let script = log_in(rig);
    assert_eq!(script.ask(&command(0, 0, [0; 16], &[]))[48], 0x29);
    script
}

fn command(formats: u8, count: u8, cdb: [u8; 16], descriptors: &[u8]) -> Vec<u8> {
    [&layout(48, &[(0, &[2]), (5, &[formats, count, count]), (15, &[7]), (32, &cdb)]), descriptors]
        .concat()
}

fn direct(region: RemoteRegion) -> Vec<u8> {
    [region.address(), u64::from(region.key()) << 32 | region.len()].map(u64::to_be_bytes).concat()
}

fn indirect(table: RemoteRegion, total: u32, listed: &[u8]) -> Vec<u8> {
    [&direct(table), &total.to_be_bytes()[..], listed].concat()
}

#[test]
fn indirect_descriptors_scatter_and_gather() {
    // Out of order, of odd lengths, and one empty.
    const PIECES: [(usize, usize); 5] =
        [(90_000, 100), (1000, 40_000), (0, 0), (50_001, 25_435), (7, 1)];
    for link in LINKS {
        let rig = Rig::on(link);
        let script = start(&rig);
        let pieces = PIECES.map(|(at, len)| script.memory.slice(at..at + len));
        let entries = pieces.each_ref().map(|piece| direct(piece.remote())).concat();
        let table = script.memory.slice(500_000..500_000 + entries.len());
        table.write_at(0, &entries);
        let gathered = || pieces.each_ref().map(|piece| piece.to_vec()).concat();
        // With fewer than all in the command, the target must fetch the table.
        for count in [5, 2, 0] {
            let descriptor = indirect(table.remote(), 65536, &entries[..16 * usize::from(count)]);
            script.memory.write_at(0, &noise(100_000, count.into()));
            let response = script.ask(&command(0x20, count, write(8, 128), &descriptor));
            assert_eq!((word(&response, 4), response[15], &response[18..20]), (1, 7, &[0, 0][..]));
            assert!(rig.contents(0)[4096..][..65536] == gathered());
            assert_eq!(
                script.ask(&command(0x02, count, read(1000, 128), &descriptor))[18..20],
                [0, 0]
            );
            assert!(rig.contents(0)[512_000..][..65536] == gathered());
        }
    }
}

#[test]
fn immediate_data_lies_at_the_agreed_offset() {
    let rig = Rig::new();
    let script = start(&rig);
    let greeting = &script.greeting;
    assert_eq!((greeting[0], word(greeting, 4), greeting[15], greeting[26]), (0xc0, 128, 42, 0x80));
    let descriptor = layout(32 + 512, &[(2, &[2]), (32, &[9; 512])]);
    assert_eq!(script.ask(&command(0x30, 0, write(1, 1), &descriptor))[18..20], [0, 0]);
    assert_eq!(rig.contents(0)[512..1024], [9; 512]);
}

#[test]
fn a_bad_descriptor_is_a_check_condition_or_the_end() {
    let rig = Rig::new();
    let script = start(&rig);
    let part = |len| script.memory.slice(..len).remote();
    let good = direct(part(512));
    for (index, (formats, count, descriptor)) in [
        (0x00, 0, vec![]),
        (0x10, 0, good[..10].to_vec()),
        (0x10, 0, direct(part(511))),
        (0x10, 0, direct(RemoteRegion::new(u64::MAX - 5, 512, 1))),
        (0x11, 0, good.repeat(2)),
        (0x70, 0, good.clone()),
        (0x03, 0, good.clone()),
        (0x30, 0, layout(32 + 100, &[(2, &[2])])),
        (0x20, 1, indirect(part(16), 1024, &good)),
        (0x20, 2, indirect(part(32), 512, &good)),
        (0x20, 2, indirect(part(16), 1024, &good.repeat(2))),
        (0x20, 0, indirect(part(17), 512, &[])),
        (0x20, 0, indirect(part(32), 512, &[])),
        (0x20, 0, indirect(part(1 << 20), 512, &[])),
    ]
    .into_iter()
    .enumerate()
    {
        let response = script.ask(&command(formats, count, write(0, 1), &descriptor));
        assert_eq!((response[19], &response[48..50]), (2, &[0x0e, 0x03][..]), "case {index}");
    }
    drop(script);

    for case in 0..4 {
        let script = start(&rig);
        let good = script.memory.slice(..512).remote();
        let halves =
            [good, RemoteRegion::new(good.address(), 512, !good.key())].map(direct).concat();
        let second_key_is_dead = indirect(RemoteRegion::new(0, 32, 0), 1024, &halves);
        let messages = [
            command(0x20, 2, write(0, 2), &second_key_is_dead),
            vec![2; 20],
            vec![0x55; 64],
            vec![],
        ];
        script.send(&messages[case]);
        assert_eq!(script.receive(), None, "case {case}");
    }
    rig.assert_untouched();
}

#[test]
fn a_bad_login_gets_its_reason() {
    let rig = Rig::new();
    let cases: [((usize, &[u8]), u32); _] = [
        ((11, &[1]), 0x1_0000),
        ((12, &[1]), 0x1_0002),
        ((40, &[0; 8]), 0x1_0003),
        ((8, &[1]), 0x1_0004),
        ((10, &[2]), 0x1_0005),
    ];
    for (change, reason) in cases {
        let error = Script::connect(&rig, Protocol::Srp, &login(&[change])).err().unwrap();
        let reject = &error.rejection().unwrap().private_data;
        assert_eq!((reject[0], word(reject, 4), reject[15]), (0xc2, reason, 42));
    }
}

#[test]
fn an_allowed_port_may_have_the_portals_extension() {
    let allowed = format!("{:032x}", 1).parse().unwrap();
    let rig = Rig::with(&[], &[DiskOptions::new()], |it| it.allow_initiators([allowed]));
    let own = PortId::extension_for(rig.url(Protocol::Srp).address);
    let is_accepted = |(extension, guid): (u64, u8)| {
        let login = login(&[(16, &extension.to_be_bytes()), (31, &[guid])]);
        Script::connect(&rig, Protocol::Srp, &login).is_ok()
    };
    assert_eq!(
        [(0, 1), (own, 1), (!own, 1), (own, 2)].map(is_accepted),
        [true, true, false, false]
    );
}

#[test]
fn a_single_channel_login_ends_the_others() {
    let rig = Rig::new();
    let first = log_in(&rig);
    let second = Script::connect(&rig, Protocol::Srp, &login(&[(10, &[1])])).unwrap();
    assert_eq!((second.greeting[26], rig.target.sessions().len()), (0x02, 2));
    assert_eq!(log_in(&rig).greeting[26], 0x81);
    for ended in [first, second] {
        assert_eq!((ended.receive().unwrap()[0], ended.receive()), (0x80, None));
    }
}
