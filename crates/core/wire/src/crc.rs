//! CRC-32 and CRC-32C.
//!
//! The libraries are fast with carry-less multiplication. The default processors of emulators and
//! of some hypervisors lack it, and there the libraries take two loads for each byte. So a message
//! is first cut down to a short one with the same CRC, by adding multiples of the polynomial that
//! have few terms.

/// A multiple of a CRC's polynomial, as how far each other term lies below the highest.
trait Multiple {
    /// Each is above 64, so that a word never affects itself, and below `64 * HISTORY`.
    const DISTANCES: &[usize];
}

/// x^300 + x^155 + x^117 + x^89 + 1
struct Ethernet;

impl Multiple for Ethernet {
    const DISTANCES: &[usize] = &[145, 183, 211, 300];
}

/// x^209 + x^144 + x^54 + x^39 + x^14 + 1
struct Castagnoli;

impl Multiple for Castagnoli {
    const DISTANCES: &[usize] = &[65, 155, 170, 195, 209];
}

const HISTORY: usize = 5;
const BLOCK: usize = 8 * HISTORY;
const WORTH_SHORTENING: usize = 4 * BLOCK;

/// The words that were last cancelled, as a ring.
type History = [u64; HISTORY];

/// What cancelling the earlier words has added to the one that takes place `at` in the ring.
#[inline(always)]
fn carried<M: Multiple>(history: &History, at: usize) -> u64 {
    let back = |words: usize| history[(at + HISTORY - words) % HISTORY];
    M::DISTANCES.iter().fold(0, |sum, distance| {
        let (words, bits) = (distance / 64, distance % 64);
        sum ^ back(words) << bits ^ back(words + 1) >> (64 - bits)
    })
}

/// A message whose CRC is that of `bytes`, following whatever had the CRC `before`.
#[inline(never)]
fn shorten<'a, M: Multiple>(before: u32, bytes: &[u8], room: &'a mut [u8; 2 * BLOCK]) -> &'a [u8] {
    let (cancelled, rest) = bytes.split_at(bytes.len() - bytes.len() % BLOCK - BLOCK);
    let (mut history, mut register) = (History::default(), u64::from(!before));
    for block in cancelled.as_chunks::<BLOCK>().0 {
        for (at, word) in block.as_chunks().0.iter().enumerate() {
            let word = u64::from_le_bytes(*word) ^ std::mem::take(&mut register);
            history[at] = word ^ carried::<M>(&history, at);
        }
    }
    let short = &mut room[..rest.len()];
    short.copy_from_slice(rest);
    // This undoes the ones with which the short message's own CRC begins.
    register ^= u64::from(u32::MAX);
    for (at, word) in short[..BLOCK].as_chunks_mut().0.iter_mut().enumerate() {
        let added = carried::<M>(&history, at) ^ std::mem::take(&mut register);
        *word = (u64::from_le_bytes(*word) ^ added).to_le_bytes();
        history[at] = 0;
    }
    short
}

#[inline]
fn should_shorten(bytes: &[u8]) -> bool {
    #[cfg(target_arch = "x86_64")]
    let has_help = is_x86_feature_detected!("pclmulqdq");
    #[cfg(not(target_arch = "x86_64"))]
    let has_help = true;
    !has_help && bytes.len() >= WORTH_SHORTENING
}

/// The CRC-32 of `bytes`, following whatever had the CRC `before`. That of nothing is 0.
#[inline]
pub fn crc32(before: u32, bytes: &[u8]) -> u32 {
    if should_shorten(bytes) {
        return crc32fast::hash(shorten::<Ethernet>(before, bytes, &mut [0; 2 * BLOCK]));
    }
    let mut hasher = crc32fast::Hasher::new_with_initial(before);
    hasher.update(bytes);
    hasher.finalize()
}

#[inline]
pub fn crc32c(bytes: &[u8]) -> u32 {
    if should_shorten(bytes) {
        return crc_fast::crc32_iscsi(shorten::<Castagnoli>(0, bytes, &mut [0; 2 * BLOCK]));
    }
    crc_fast::crc32_iscsi(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shortened_message_has_the_crc_of_the_whole() {
        let (mut random, room) = (fastrand::Rng::with_seed(1), &mut [0; 2 * BLOCK]);
        for len in (BLOCK..600).chain([4096, 65_535]) {
            let whole: Vec<_> = std::iter::repeat_with(|| random.u8(..)).take(7 + len).collect();
            let (head, bytes) = whole.split_at(7);
            let short = shorten::<Ethernet>(crc32fast::hash(head), bytes, room);
            assert_eq!(crc32fast::hash(short), crc32fast::hash(&whole), "{len} bytes");
            let short = shorten::<Castagnoli>(0, bytes, room);
            assert_eq!(crc_fast::crc32_iscsi(short), crc_fast::crc32_iscsi(bytes), "{len} bytes");
        }
    }
}
