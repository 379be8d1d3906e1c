//! Every parser on arbitrary bytes.

use softverbs_storage::{Disk, DiskOptions, fuzz};

use crate::NAME;

/// Mostly zeros and small numbers, so that lengths and counts are often plausible.
fn bytes(rng: &mut fastrand::Rng, len: usize) -> Vec<u8> {
    let density = rng.u8(1..6);
    let byte = |_| match rng.u8(..2 * density) {
        0 => rng.u8(..),
        1 => [1, 2, 0x10, 0x20, 0x30, 0xff][rng.usize(..6)],
        _ => 0,
    };
    (0..len).map(byte).collect()
}

#[test]
fn no_message_causes_a_panic() {
    let rng = &mut fastrand::Rng::with_seed(1);
    for turn in 0..100_000 {
        let mut message = bytes(rng, turn % 200);
        fuzz::srp(&message);
        fuzz::small(&message[..message.len().min(turn % 20)]);
        if let Some(first) = message.first_mut() {
            *first = *first & 0x0f | 0x10;
        }
        fuzz::iser(&message);
    }
}

#[test]
fn no_login_text_causes_a_panic() {
    let keys =
        ["FirstBurstLength", "MaxBurstLength", "TargetRecvDataSegmentLength", "InitialR2T", ""];
    let values = ["", "0", "512", "0x", "0xffffffff", "99999999999", "Yes", "No", "é,", "="];
    let rng = &mut fastrand::Rng::with_seed(2);
    for _ in 0..10_000 {
        let mut text = format!("InitiatorName=iqn.a\0TargetName={NAME}\0");
        for _ in 0..rng.u8(..6) {
            text += &format!("{}={}\0", rng.choice(keys).unwrap(), rng.choice(values).unwrap());
        }
        let len = (text.len() as u16).to_be_bytes();
        let headers =
            crate::script::layout(76, &[(0, &[0x10]), (28, &[0x43, rng.u8(..)]), (34, &len)]);
        fuzz::iser(&[&headers, text.as_bytes()].concat());
    }
}

#[test]
fn no_command_causes_a_panic_or_grows_the_disk() {
    const SIZE: u64 = 1 << 16;
    let file = tempfile::NamedTempFile::new_in("/dev/shm").unwrap();
    file.as_file().set_len(SIZE).unwrap();
    let mut scsi = fuzz::Scsi::new(Disk::open(&file, &DiskOptions::new()).unwrap());
    let (rng, mut successes) = (&mut fastrand::Rng::with_seed(3), 0);
    for turn in 0..200_000u32 {
        let mut command = bytes(rng, 64);
        command[0] = turn as u8;
        successes += u32::from(scsi.command(&command));
    }
    assert!(successes > 1000, "only {successes} commands got through");
    assert_eq!(file.as_file().metadata().unwrap().len(), SIZE);
}
