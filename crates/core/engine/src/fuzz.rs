//! Entries for a fuzzer. Each takes any bytes, and must return without a panic.

use std::path::Path;

use crate::control::{Change, Request};
use crate::explain::Note;
use crate::keeper::message::Message;
use crate::os::mapping::Mapping;
use crate::shm::record::{self, Head};
use crate::shm::ring::{MAX_HEAD, Reader, Ring};
use crate::{Config, Fault, PortName};

/// Records of a peer's ring: for each, the four bytes of its lengths and then its cell.
pub fn ring<'a>(records: impl Iterator<Item = &'a [u8]>) {
    thread_local! {
        static RING: Mapping<Ring> = Mapping::private().expect("memory for a ring");
    }
    RING.with(|ring| {
        let start = std::ptr::from_ref::<Ring>(ring).cast::<u8>();
        let mut reader = Reader::default();
        for (&lengths, cell) in records.filter_map(<[u8]>::split_first_chunk) {
            // SAFETY: the ring is this thread's, and the previous record has been dropped.
            unsafe { ring.forge(reader.read(), u32::from_le_bytes(lengths), cell) };
            let Ok(Some(record)) = reader.peek(ring) else { return };
            let payload = record.payload.as_ptr();
            let end = payload.wrapping_add(record.payload.len());
            assert!(start <= payload && end <= start.wrapping_add(size_of::<Ring>()));
            check_head(record.head());
            record.payload.to_vec().first_chunk().and_then(Note::parse).map(|note| note.encode());
            reader.advance(&record);
        }
    });
}

fn check_head(bytes: &[u8]) {
    let Ok(head) = Head::parse(bytes) else { return };
    let mut again = [0; MAX_HEAD];
    let len = head.encode(&mut again);
    assert_eq!(Head::parse(&again[..len]), Ok(head));
    if let Head::Packet { header, .. } = head {
        assert_eq!(record::connected_destination(bytes), Some(header.dest_qp));
    }
}

/// A message to the keeper, and a command's request to a running process.
pub fn control(bytes: &[u8]) {
    Message::parse(bytes).map(|message| message.encode());
    let Ok(Request::Change(change)) = serde_json::from_slice(bytes) else { return };
    if let Change::Link { port, .. } = &change {
        let _ = port.parse::<PortName>();
    }
    let mut log = Vec::new();
    change.clone().record(&mut log);
    change.record(&mut log);
}

/// A configuration file.
pub fn config(bytes: &[u8]) {
    let Ok(text) = crate::text::read_text(bytes, 1) else { return };
    let _ = Config::from_text(Path::new("job.toml"), &text, |_| None).map_err(|it| it.to_string());
}

/// Saved output of `ibv_devinfo -v`. What is made of it must be a good configuration.
pub fn devinfo(bytes: &[u8]) {
    let Ok(text) = crate::text::read_text(bytes, 1) else { return };
    let Ok(config) = crate::devinfo::convert(&text, &[]) else { return };
    if let Err(error) = Config::from_text(Path::new("job.toml"), &config, |_| None) {
        panic!("{error}, in:\n{config}");
    }
}

/// A list of faults. Commands pass each on as its text, which must therefore be good too.
pub fn faults(bytes: &[u8]) {
    let faults = Fault::parse_list(&String::from_utf8_lossy(bytes)).map_err(|it| it.to_string());
    for text in faults.iter().flatten().map(Fault::to_string) {
        assert_eq!(text.parse::<Fault>().ok().map(|again| again.to_string()), Some(text));
    }
}
