//! Zeroed memory that shares no cache line with its neighbours.

use std::alloc::{self, Layout};
use std::ptr::{self, NonNull};

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use crate::{Error, ErrorKind, Result};

pub const CACHE_LINE: usize = 64;
/// From this size on, memory is mapped, so that a page costs nothing until it is used.
const MAPPED: usize = 128 << 10;

pub struct Allocation {
    pub start: NonNull<u8>,
    layout: Layout,
}

impl Allocation {
    /// `align` is at most the size of a page.
    pub fn new(len: usize, align: usize) -> Result<Self> {
        let exhausted = || Error::new(ErrorKind::Exhausted, format!("cannot allocate {len} bytes"));
        let layout = Layout::from_size_align(len.max(1), align).map_err(|_| exhausted())?;
        let layout = layout.pad_to_align();
        let start = if layout.size() >= MAPPED {
            let rights = ProtFlags::READ | ProtFlags::WRITE;
            // SAFETY: the kernel picks an unused address.
            unsafe { mmap_anonymous(ptr::null_mut(), layout.size(), rights, MapFlags::PRIVATE) }
                .map_or(ptr::null_mut(), <*mut _>::cast)
        } else {
            // SAFETY: the size is not zero.
            unsafe { alloc::alloc_zeroed(layout) }
        };
        Ok(Self { start: NonNull::new(start).ok_or_else(exhausted)?, layout })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if self.layout.size() >= MAPPED {
            // SAFETY: it was mapped with this size.
            let _ = unsafe { munmap(self.start.as_ptr().cast(), self.layout.size()) };
        } else {
            // SAFETY: it was allocated with this layout.
            unsafe { alloc::dealloc(self.start.as_ptr(), self.layout) };
        }
    }
}
