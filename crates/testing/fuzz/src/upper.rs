//! The targets for upper layers that have no entry of their own.

use std::cell::RefCell;

use softverbs_sdp::wire::{Message, Redirect, SRC_AVAIL_LEN, Terms};
use softverbs_sdp::{Role, Rules};
use softverbs_storage::{Disk, DiskOptions, fuzz};
use tempfile::NamedTempFile;

pub fn sdp(bytes: &[u8]) {
    let _ = (Terms::parse_hello(bytes), Terms::parse_hello_ack(bytes), Redirect::token_of(bytes));
    let Ok((flow, message, payload)) = Message::parse(bytes) else { return };
    let mut headers = [0; SRC_AVAIL_LEN];
    let len = message.encode(flow, payload.len(), &mut headers);
    assert_eq!(Message::parse(&[&headers[..len], payload].concat()), Ok((flow, message, payload)));
}

/// A command and its data. None may change the disk's size.
pub fn scsi(bytes: &[u8]) {
    const SIZE: u64 = 1 << 16;
    thread_local! {
        static DISK: RefCell<(fuzz::Scsi, std::fs::File)> = {
            let file = NamedTempFile::new_in("/dev/shm").expect("a file in memory");
            file.as_file().set_len(SIZE).expect("room for a disk");
            let disk = Disk::open(&file, &DiskOptions::new()).expect("a disk");
            RefCell::new((fuzz::Scsi::new(disk), file.into_file()))
        };
    }
    DISK.with_borrow_mut(|(scsi, file)| {
        scsi.command(bytes);
        assert_eq!(file.metadata().expect("the disk's size").len(), SIZE);
    });
}

/// What users type for SDP and storage.
pub fn names(bytes: &[u8]) {
    fuzz::small(bytes);
    match String::from_utf8_lossy(bytes).parse::<Rules>() {
        Ok(rules) => _ = rules.choose(Role::Connect, ([192, 0, 2, 1], 80).into()),
        Err(error) => assert!(!error.to_string().is_empty()),
    }
}
