//! A growing array that takes its memory from the kernel, for code that may run inside `malloc`.

use std::alloc::{Layout, handle_alloc_error};
use std::ops::{Deref, DerefMut, Range};
use std::ptr::{self, NonNull};

use rustix::mm::{self, MapFlags, MremapFlags};

use super::mapping::READ_WRITE;

const FIRST_CAPACITY: usize = 256;

pub struct MappedVec<T: Copy> {
    start: NonNull<T>,
    len: usize,
    capacity: usize,
}

// SAFETY: it owns its items, as a `Vec` does.
unsafe impl<T: Copy + Send> Send for MappedVec<T> {}

impl<T: Copy> MappedVec<T> {
    #[expect(clippy::new_without_default, reason = "only statics need an empty one")]
    pub const fn new() -> Self {
        Self { start: NonNull::dangling(), len: 0, capacity: 0 }
    }

    pub fn with_capacity(capacity: usize) -> Self {
        let mut empty = Self::new();
        empty.grow(capacity);
        empty
    }

    /// All of its memory, whether in use or not.
    pub fn room(&mut self) -> Range<*mut T> {
        self.start.as_ptr()..self.start.as_ptr().wrapping_add(self.capacity)
    }

    pub fn push(&mut self, item: T) {
        if self.len == self.capacity {
            self.grow(FIRST_CAPACITY.max(2 * self.capacity));
        }
        // SAFETY: there is room for one more.
        unsafe { self.start.add(self.len).write(item) };
        self.len += 1;
    }

    fn grow(&mut self, capacity: usize) {
        let bytes = capacity * size_of::<T>();
        // SAFETY: the first call makes a new mapping. The second moves one that nobody has borrowed.
        let grown = unsafe {
            match self.capacity * size_of::<T>() {
                0 => mm::mmap_anonymous(ptr::null_mut(), bytes, READ_WRITE, MapFlags::PRIVATE),
                old => mm::mremap(self.start.as_ptr().cast(), old, bytes, MremapFlags::MAYMOVE),
            }
        };
        let start = grown.ok().and_then(|start| NonNull::new(start.cast()));
        self.start = start.unwrap_or_else(|| handle_alloc_error(Layout::new::<T>()));
        self.capacity = capacity;
    }
}

impl<T: Copy> Deref for MappedVec<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the first `len` items have been written.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl<T: Copy> DerefMut for MappedVec<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as above, and the borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

impl<T: Copy> Drop for MappedVec<T> {
    fn drop(&mut self) {
        if self.capacity > 0 {
            let bytes = self.capacity * size_of::<T>();
            // SAFETY: the mapping is ours, and no borrow outlives us.
            let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), bytes) };
        }
    }
}
