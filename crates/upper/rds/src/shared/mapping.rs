//! Memory files, and mappings of parts of them.

use std::ops::Range;
use std::os::fd::AsFd;
use std::ptr;
use std::sync::atomic::AtomicU64;

use rustix::io::Errno;
use rustix::mm::{self, Advice};
use softverbs_os::Fd;
use softverbs_os::mapping::{Mapping, Shareable, View, checked_len, grow, unshrinkable_file};
use softverbs_volatile::VolatileSlice;
use zerocopy::{FromBytes, IntoBytes};

use crate::{Result, errno};

/// Parts of a file that are mapped separately begin at multiples of this, the largest page size.
pub const MAPPING_ALIGN: usize = 64 << 10;

/// Makes a memory file, whose pages cost nothing until they are used.
pub fn create_file(len: usize) -> Result<Fd> {
    let file = unshrinkable_file("softverbs-rds").map_err(errno)?;
    extend_file(&file, len).map(|()| file)
}

/// Makes a memory file at least `len` bytes long.
pub fn extend_file(file: impl AsFd, len: usize) -> Result<()> {
    if file_len(&file)? < len { grow(file, len).map_err(errno) } else { Ok(()) }
}

/// Fails for a file that is not safe to map.
pub fn file_len(file: impl AsFd) -> Result<usize> {
    checked_len(file).map(|len| len as usize).or(Err(Errno::BADF))
}

/// Makes a memory file that holds one `T`, and maps it.
pub fn create_mapping<T: Shareable>() -> Result<(Mapping<T>, Fd)> {
    let file = create_file(size_of::<T>())?;
    Ok((Mapping::inheritable(&file)?, file))
}

/// A mapped range of a memory file, which other processes may write at any time.
pub struct SharedBytes(View);

impl SharedBytes {
    pub fn open(file: impl AsFd, range: Range<usize>) -> Result<Self> {
        View::inheritable(file, range).map(Self)
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Where `range` begins. It panics, like the calls below, if that lies outside.
    #[inline]
    pub fn pointer(&self, range: Range<usize>) -> *mut u8 {
        assert!(range.start <= range.end && range.end <= self.len());
        self.0.start().wrapping_add(range.start)
    }

    #[inline]
    pub fn bytes(&self, range: Range<usize>) -> VolatileSlice<'_> {
        // SAFETY: the range stays mapped until we are dropped.
        unsafe { VolatileSlice::from_raw_parts(self.pointer(range.clone()), range.len()) }
    }

    #[inline]
    pub fn write(&self, offset: usize, data: VolatileSlice<'_>) {
        // SAFETY: the target is mapped, and no reference covers it.
        unsafe { ptr::copy(data.as_ptr(), self.pointer(offset..offset + data.len()), data.len()) }
    }

    #[inline]
    pub fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset.is_multiple_of(8));
        // SAFETY: the word is aligned, and stays mapped until we are dropped.
        unsafe { AtomicU64::from_ptr(self.pointer(offset..offset + 8).cast()) }
    }

    /// Gives its pages back to the system, after which it holds zeros.
    pub fn discard(&self) {
        // SAFETY: no reference relies on what the mapping holds.
        let _ = unsafe { mm::madvise(self.0.start().cast(), self.len(), Advice::LinuxRemove) };
    }
}

/// Takes the first `len` bytes off `bytes`, if there are so many.
pub fn split_off<'a>(bytes: &mut VolatileSlice<'a>, len: usize) -> Option<VolatileSlice<'a>> {
    let (front, rest) = (len <= bytes.len()).then(|| bytes.split_at(len))?;
    *bytes = rest;
    Some(front)
}

/// Takes a copy of a `T` off the front of `bytes`.
pub fn take<T: FromBytes + IntoBytes>(bytes: &mut VolatileSlice<'_>) -> Option<T> {
    let mut value = T::new_zeroed();
    split_off(bytes, size_of::<T>())?.copy_to(value.as_mut_bytes());
    Some(value)
}

#[cfg(test)]
mod tests {
    use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create};

    use super::*;

    #[test]
    fn a_file_that_could_fault_is_not_mapped() {
        const LEN: usize = 2 << 20;
        let refusal = |flags, seals, len: usize| {
            let file = memfd_create("test", MemfdFlags::ALLOW_SEALING | flags).ok()?;
            ftruncate(&file, len as u64).and_then(|()| fcntl_add_seals(&file, seals)).ok()?;
            Some(SharedBytes::open(&file, 0..LEN).err())
        };
        let (plain, sealed, refused) = (MemfdFlags::empty(), SealFlags::SHRINK, Some(Errno::BADF));
        assert_eq!(refusal(plain, sealed, LEN), Some(None));
        assert_eq!(refusal(plain, SealFlags::empty(), LEN), Some(refused));
        assert_eq!(refusal(plain, sealed, LEN - 1), Some(refused));
        // Not every kernel has huge pages of this size.
        assert!(refusal(MemfdFlags::HUGETLB, sealed, LEN).is_none_or(|it| it == refused));
    }
}
