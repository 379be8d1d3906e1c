//! Device memory: a buffer that the device owns, and that programs reach by offset.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::ptr::NonNull;
use std::sync::Arc;

use softverbs_config::limits::MAX_DM_SIZE;
use softverbs_report::{Error, Result};

use crate::guard;

/// Adapters copy in units of this many bytes, and programs are written to that rule.
const UNIT: usize = 4;
/// Atomics need their words aligned.
const MIN_ALIGNMENT: usize = 8;

/// It is ordinary memory of this process, and so needs no open device.
#[derive(Debug)]
pub struct DeviceMemory {
    start: NonNull<u8>,
    layout: Layout,
}

// SAFETY: the bytes are never lent out, and are copied only as registered memory is.
unsafe impl Send for DeviceMemory {}
// SAFETY: as above.
unsafe impl Sync for DeviceMemory {}

impl DeviceMemory {
    /// Allocates `len` zeroed bytes, aligned to `2^log_alignment`.
    pub fn new(len: usize, log_alignment: u32) -> Result<Arc<Self>> {
        let alignment = 1_usize.checked_shl(log_alignment).filter(|&bytes| bytes <= MAX_DM_SIZE);
        let layout = alignment
            .filter(|_| (1..=MAX_DM_SIZE).contains(&len))
            .and_then(|bytes| Layout::from_size_align(len, bytes.max(MIN_ALIGNMENT)).ok())
            .ok_or(Error::Invalid("device memory has no such size or alignment"))?;
        // SAFETY: the size is not zero.
        let start = NonNull::new(unsafe { alloc_zeroed(layout) })
            .ok_or_else(|| Error::os("allocate device memory")(rustix::io::Errno::NOMEM))?;
        Ok(Arc::new(Self { start, layout }))
    }

    /// The address of `len` bytes at `offset`.
    pub fn at(&self, offset: u64, len: usize) -> Result<*mut u8> {
        let room = (self.layout.size() as u64).checked_sub(offset);
        if room.is_none_or(|room| len as u64 > room) {
            return Err(Error::Invalid("the range lies outside the device memory"));
        }
        Ok(self.start.as_ptr().wrapping_add(offset as usize))
    }

    fn units_at(&self, offset: u64, len: usize) -> Result<*mut u8> {
        if !offset.is_multiple_of(UNIT as u64) || !len.is_multiple_of(UNIT) {
            return Err(Error::Invalid("device memory is copied in aligned units of four bytes"));
        }
        self.at(offset, len)
    }

    pub fn write(&self, offset: u64, data: &[u8]) -> Result<()> {
        let to = self.units_at(offset, data.len())?;
        // SAFETY: the range lies in our allocation, so the copy cannot fault either.
        unsafe { guard::write(to, data.into()) };
        Ok(())
    }

    pub fn read(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        let from = self.units_at(offset, into.len())?;
        // SAFETY: the range lies in our allocation, so the copy cannot fault either.
        unsafe { guard::read(from, into.into()) };
        Ok(())
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        // SAFETY: it was allocated with this layout, and no region is left.
        unsafe { dealloc(self.start.as_ptr(), self.layout) };
    }
}
