//! Random numbers and hashes.

use rustix::rand::{GetRandomFlags, getrandom};

use crate::clock::now;

/// An unpredictable number, which a forked child does not repeat.
pub fn random() -> u64 {
    let mut bytes = [0; 8];
    match rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty())) {
        Ok(8) => u64::from_ne_bytes(bytes),
        // A sandbox may deny the call. The standard library has other sources.
        _ => std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), now()),
    }
}

/// FNV-1a, for names and identifiers: unlike the standard library's hash it never changes.
pub fn stable_hash(bytes: impl IntoIterator<Item = u8>) -> u64 {
    bytes.into_iter().fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    })
}
