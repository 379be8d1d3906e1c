//! The descriptors of the streams that the program has used lately. A wait looks only at these, so
//! idle streams cost it nothing. A stale entry does no harm.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use crate::sockets::common::MAX_DESCRIPTORS;

static WORDS: [AtomicU64; MAX_DESCRIPTORS / 64] = [const { AtomicU64::new(0) }; _];
/// No later word has ever had a bit set.
static USED_WORDS: AtomicUsize = AtomicUsize::new(0);

fn place(fd: c_int) -> (usize, u64) {
    (fd as usize / 64, 1 << (fd as usize % 64))
}

pub(crate) fn contains(fd: c_int) -> bool {
    let (index, bit) = place(fd);
    WORDS.get(index).is_some_and(|word| word.load(Relaxed) & bit != 0)
}

/// `fd` must be in the table of sockets, here and below.
pub(crate) fn insert(fd: c_int) {
    if !contains(fd) {
        let (index, bit) = place(fd);
        USED_WORDS.fetch_max(index + 1, Relaxed);
        WORDS[index].fetch_or(bit, Relaxed);
    }
}

pub(crate) fn remove(fd: c_int) {
    let (index, bit) = place(fd);
    WORDS[index].fetch_and(!bit, Relaxed);
}

pub(crate) fn all() -> impl Iterator<Item = c_int> + Clone {
    (0..).step_by(64).zip(&WORDS[..USED_WORDS.load(Relaxed)]).flat_map(|(first, word)| {
        let mut bits = word.load(Relaxed);
        std::iter::from_fn(move || {
            let fd = (bits != 0).then(|| first + bits.trailing_zeros().cast_signed())?;
            bits &= bits - 1;
            Some(fd)
        })
    })
}
