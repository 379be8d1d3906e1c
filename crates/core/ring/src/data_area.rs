//! The part of a ring that holds the payloads which are too long for their cells.

use std::cell::UnsafeCell;

use rustix::mm::{Advice, madvise};

pub const LINE: usize = 64;

#[repr(C, align(4096))]
pub struct DataArea(UnsafeCell<[u8; Self::LEN]>);

impl DataArea {
    pub const LEN: usize = 256 << 10;
    /// The longest payload. It is short enough that writer and reader copy at the same time.
    pub const MAX_PAYLOAD: u32 = 32 << 10;

    pub fn bytes(&self) -> *mut [u8] {
        self.0.get()
    }

    /// Where the next payload lies, and the position after it. A position counts all the bytes that
    /// were ever used or skipped. Both ends work this out alike, so neither need trust the other's.
    #[inline]
    pub fn place(&self, len: usize, position: u64) -> (*mut u8, u64) {
        assert!(len <= Self::MAX_PAYLOAD as usize);
        let offset = position as usize % Self::LEN;
        let skip = if offset + len > Self::LEN { Self::LEN - offset } else { 0 };
        let start = self.0.get().cast::<u8>().wrapping_add((offset + skip) % Self::LEN);
        (start, position + (skip + len.next_multiple_of(LINE)) as u64)
    }
}

/// Gives back the whole pages among `bytes` of shared memory, which become zeros. If the program has
/// locked its memory this fails, and they stay.
///
/// # Safety
/// Nobody may be using the bytes.
pub unsafe fn free_pages(bytes: *mut [u8]) {
    let page = rustix::param::page_size();
    let skip = bytes.cast::<u8>().align_offset(page);
    let (start, len) = (bytes.wrapping_byte_add(skip).cast(), (bytes.len() - skip) / page * page);
    // SAFETY: the pages lie within the bytes.
    let _ = unsafe { madvise(start, len, Advice::LinuxRemove) };
}
