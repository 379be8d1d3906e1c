//! A table by descriptor number. It takes no lock, which a fork could leave held.

use std::ffi::c_int;
use std::sync::{Arc, OnceLock};

use arc_swap::ArcSwapOption;

use crate::errno::{Errno, Result};

const PAGE: usize = 1024;
pub(crate) const MAX_DESCRIPTORS: usize = PAGE * PAGE;

pub(crate) struct DescriptorTable<T>([OnceLock<Box<[ArcSwapOption<T>; PAGE]>>; PAGE]);

impl<T> DescriptorTable<T> {
    pub const fn new() -> Self {
        Self([const { OnceLock::new() }; _])
    }

    /// `None` if it is certainly empty.
    pub fn slot(&self, fd: c_int) -> Option<&ArcSwapOption<T>> {
        let fd = usize::try_from(fd).ok()?;
        Some(&self.0.get(fd / PAGE)?.get()?[fd % PAGE])
    }

    pub fn make_slot(&self, fd: c_int) -> Result<&ArcSwapOption<T>> {
        let page = self.0.get(fd as usize / PAGE).ok_or(Errno(libc::EMFILE))?;
        let page = page.get_or_init(|| Box::new([const { ArcSwapOption::const_empty() }; _]));
        Ok(&page[fd as usize % PAGE])
    }

    pub fn numbered(&self) -> impl Iterator<Item = (c_int, Arc<T>)> {
        let pages = (0..).step_by(PAGE).zip(&self.0).filter_map(|it| Some((it.0, it.1.get()?)));
        let slots = pages.flat_map(|(first, page)| (first..).zip(page.iter()));
        slots.filter_map(|(fd, slot)| Some((fd, slot.load_full()?)))
    }
}
