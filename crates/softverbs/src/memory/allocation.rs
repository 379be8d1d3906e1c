//! Zeroed memory that shares no cache line with its neighbours.

use std::alloc::{self, Layout};
use std::ptr::NonNull;

use softverbs_engine::Pages;

use crate::{Error, ErrorKind, Result};

pub const CACHE_LINE: usize = 64;
/// From this size on, memory has pages of its own. They cost nothing until they are used, and a
/// local peer on softverbs reaches them with no system call.
const PAGED: usize = 4096;

pub struct Allocation {
    pub start: NonNull<u8>,
    layout: Layout,
    pages: Option<Pages>,
}

impl Allocation {
    /// `align` is at most the size of a page.
    pub fn new(len: usize, align: usize) -> Result<Self> {
        let exhausted = || Error::new(ErrorKind::Exhausted, format!("cannot allocate {len} bytes"));
        let layout = Layout::from_size_align(len.max(1), align).map_err(|_| exhausted())?;
        let layout = layout.pad_to_align();
        if layout.size() >= PAGED {
            let pages = Pages::zeroed(layout.size()).map_err(|_| exhausted())?;
            return Ok(Self { start: pages.start(), layout, pages: Some(pages) });
        }
        // SAFETY: the size is not zero.
        let start = NonNull::new(unsafe { alloc::alloc_zeroed(layout) }).ok_or_else(exhausted)?;
        Ok(Self { start, layout, pages: None })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if self.pages.is_none() {
            // SAFETY: it was allocated with this layout.
            unsafe { alloc::dealloc(self.start.as_ptr(), self.layout) };
        }
    }
}
