//! Big-endian fields of any width, as SCSI has them. The caller has checked the length.

use std::ops::Range;

pub fn get(bytes: &[u8], field: Range<usize>) -> u64 {
    bytes[field].iter().fold(0, |value, &byte| value << 8 | u64::from(byte))
}

/// Stores as many of the low bytes of `value` as the field has.
pub fn put(bytes: &mut [u8], field: Range<usize>, value: u64) {
    let len = field.len();
    bytes[field].copy_from_slice(&value.to_be_bytes()[8 - len..]);
}

/// A hash of several parts, for identifiers that must stay the same from one release to the next.
pub fn fingerprint(parts: &[&[u8]]) -> u64 {
    softverbs_os::stable_hash(parts.iter().flat_map(|part| part.iter().chain(&[0])).copied())
}
