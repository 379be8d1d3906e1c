//! An entry for a fuzzer. It takes any bytes, and must return without a panic.

use softverbs_os::mapping::Mapping;
use softverbs_proto::explain::Note;

use super::record::{self, Head};
use super::ring::{MAX_HEAD, Reader, Ring};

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
