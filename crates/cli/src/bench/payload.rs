//! Data that can be checked at memory speed: a fixed pattern, in which each page begins with the
//! message's number. Stale, misplaced and missing pages all show.

use std::sync::LazyLock;

use super::protocol::LARGE;

const PAGE: usize = 4096;
const STAMP: usize = size_of::<u64>();

/// Its period is prime, so no two pages are alike.
pub static PATTERN: LazyLock<Vec<u8>> =
    LazyLock::new(|| (0..LARGE).map(|at| (at % 251) as u8).collect());

/// Marks a buffer of whole words, which already holds the pattern.
pub fn stamp(data: &mut [u8], number: u64) {
    for page in data.chunks_mut(PAGE) {
        page[..STAMP].copy_from_slice(&number.to_be_bytes());
    }
}

pub fn is_intact(data: &[u8], number: u64) -> bool {
    let matches = |(page, pattern): (&[u8], &[u8])| {
        page.starts_with(&number.to_be_bytes()) && page[STAMP..] == pattern[STAMP..page.len()]
    };
    (1..=LARGE).contains(&data.len()) && data.chunks(PAGE).zip(PATTERN.chunks(PAGE)).all(matches)
}
