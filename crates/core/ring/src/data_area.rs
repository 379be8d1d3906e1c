//! The part of a ring that holds the payloads which are too long for their cells.

use std::cell::UnsafeCell;

use rustix::mm::{Advice, madvise};

pub const LINE: usize = 64;

/// The longest payload. It is short enough that writer and reader copy at the same time.
pub const MAX_PAYLOAD: u32 = 32 << 10;

/// How much of a data area its ring goes round.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Lap {
    Short = 256 << 10,
    /// By the time that the writer comes back to a cache line, that has left the reader's own cache
    /// for the shared one. Taking it from there is up to twice as fast.
    Long = 1 << 20,
}

impl Lap {
    #[inline(always)]
    pub const fn bytes(self) -> usize {
        self as usize
    }
}

/// Room for a lap of up to `LEN` bytes.
#[repr(C, align(4096))]
pub struct DataArea<const LEN: usize>(UnsafeCell<[u8; LEN]>);

impl<const LEN: usize> DataArea<LEN> {
    pub fn bytes(&self) -> *mut [u8] {
        self.0.get()
    }

    /// Where the next payload lies, and the position after it. A position counts all the bytes that
    /// were ever used or skipped. Both ends work this out alike, so neither need trust the other's.
    #[inline]
    pub fn place(&self, len: usize, position: u64, lap: Lap) -> (*mut u8, u64) {
        assert!(len <= MAX_PAYLOAD as usize && lap.bytes() <= LEN);
        let offset = position as usize & (lap.bytes() - 1);
        let (skip, start) =
            if offset + len > lap.bytes() { (lap.bytes() - offset, 0) } else { (0, offset) };
        let start = self.0.get().cast::<u8>().wrapping_add(start);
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
