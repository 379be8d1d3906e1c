//! Views of bytes that another process may change at any time, such as the payloads in a shared ring.
//!
//! A `&[u8]` promises the compiler that its bytes stay as they are. These views promise nothing of
//! the kind, and so their bytes can only be copied. An ordinary slice converts to one, so that the
//! same code serves for private memory.
//!
//! ```
//! use softverbs_volatile::{VolatileSlice, VolatileSliceMut};
//!
//! let mut room = [0; 3];
//! VolatileSliceMut::from(&mut room[..]).copy_from(b"abc");
//! assert_eq!(VolatileSlice::from(&room[..]).slice(1..3).to_vec(), b"bc");
//! ```

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::atomic::{Ordering, compiler_fence};

/// Bytes to copy from.
#[derive(Clone, Copy, Debug)]
pub struct VolatileSlice<'a> {
    start: *const u8,
    len: usize,
    memory: PhantomData<&'a [u8]>,
}

impl<'a> VolatileSlice<'a> {
    /// # Safety
    /// The `len` bytes at `start` must stay mapped and readable for `'a`.
    #[inline]
    pub unsafe fn from_raw_parts(start: *const u8, len: usize) -> Self {
        Self { start, len, memory: PhantomData }
    }

    #[inline]
    pub fn as_ptr(self) -> *const u8 {
        self.start
    }

    #[inline]
    pub fn len(self) -> usize {
        self.len
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// # Panics
    /// If `range` does not lie within the bytes.
    #[inline]
    pub fn slice(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len);
        Self { start: self.start.wrapping_add(range.start), len: range.len(), ..self }
    }

    #[inline]
    pub fn split_at(self, middle: usize) -> (Self, Self) {
        (self.slice(0..middle), self.slice(middle..self.len))
    }

    /// # Panics
    /// If the lengths differ.
    #[inline]
    pub fn copy_to(self, into: &mut [u8]) {
        assert_eq!(self.len, into.len());
        // SAFETY: the source is readable, and cannot overlap an exclusive borrow.
        unsafe { self.start.copy_to_nonoverlapping(into.as_mut_ptr(), self.len) };
        // The caller may check the copy, so the compiler must not read the source again in its place.
        compiler_fence(Ordering::SeqCst);
    }

    pub fn to_vec(self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.append_to(&mut bytes);
        bytes
    }

    pub fn append_to(self, vector: &mut Vec<u8>) {
        vector.reserve(self.len);
        // SAFETY: the source is readable, and the copy initialises that much of the spare capacity.
        unsafe {
            self.start.copy_to_nonoverlapping(vector.as_mut_ptr().add(vector.len()), self.len);
            vector.set_len(vector.len() + self.len);
        }
        compiler_fence(Ordering::SeqCst);
    }
}

impl<'a> From<&'a [u8]> for VolatileSlice<'a> {
    #[inline]
    fn from(bytes: &'a [u8]) -> Self {
        Self { start: bytes.as_ptr(), len: bytes.len(), memory: PhantomData }
    }
}

/// Bytes to copy into.
#[derive(Debug)]
pub struct VolatileSliceMut<'a> {
    start: *mut u8,
    len: usize,
    memory: PhantomData<&'a mut [u8]>,
}

impl<'a> VolatileSliceMut<'a> {
    /// # Safety
    /// The `len` bytes at `start` must stay mapped and writable for `'a`, and nothing else in this
    /// process may use them meanwhile.
    #[inline]
    pub unsafe fn from_raw_parts(start: *mut u8, len: usize) -> Self {
        Self { start, len, memory: PhantomData }
    }

    #[inline]
    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        self.start
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The same bytes, to copy from.
    #[inline]
    pub fn as_volatile_slice(&self) -> VolatileSlice<'_> {
        VolatileSlice { start: self.start, len: self.len, memory: PhantomData }
    }

    /// # Panics
    /// If `range` does not lie within the bytes.
    #[inline]
    pub fn slice(&mut self, range: Range<usize>) -> VolatileSliceMut<'_> {
        let part = self.as_volatile_slice().slice(range);
        VolatileSliceMut { start: part.start.cast_mut(), len: part.len, memory: PhantomData }
    }

    /// All the bytes, for a callee that would otherwise consume the view.
    #[inline]
    pub fn reborrow(&mut self) -> VolatileSliceMut<'_> {
        self.slice(0..self.len)
    }

    /// # Panics
    /// If the lengths differ.
    #[inline]
    pub fn copy_from(&mut self, data: &[u8]) {
        assert_eq!(self.len, data.len());
        // SAFETY: the destination is writable, and no other borrow in this process overlaps it.
        unsafe { self.start.copy_from_nonoverlapping(data.as_ptr(), self.len) };
    }

    /// Like [`Self::copy_from`], with no call for 8 to 32 bytes. A call would cost more than the copy.
    #[inline(always)]
    pub fn copy_from_short(&mut self, data: &[u8]) {
        match data.len() {
            8..16 => self.copy_ends::<8>(data),
            16..=32 => self.copy_ends::<16>(data),
            _ => self.reborrow().copy_from_out_of_line(data),
        }
    }

    #[inline(always)]
    fn copy_ends<const LEN: usize>(&mut self, data: &[u8]) {
        let last = data.len() - LEN;
        self.slice(0..LEN).copy_from(&data[..LEN]);
        self.slice(last..self.len).copy_from(&data[last..]);
    }

    /// It is cold so that its callers keep their values in registers on the other paths.
    #[cold]
    #[inline(never)]
    fn copy_from_out_of_line(mut self, data: &[u8]) {
        self.copy_from(data);
    }

    /// Like [`Self::copy_from`], for bytes that another processor has read last and will read next. They
    /// go to memory if they are aligned, so that this one need not take each cache line from the other.
    /// Later stores are seen after them.
    pub fn copy_past_caches(&mut self, data: &[u8]) {
        assert_eq!(self.len, data.len());
        #[cfg(target_arch = "x86_64")]
        if self.start.addr().is_multiple_of(16) {
            use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};
            let (blocks, rest) = data.as_chunks::<16>();
            // SAFETY: each load lies in `data`, and each store is aligned and lies in the destination.
            unsafe {
                for (at, block) in blocks.iter().enumerate() {
                    let to = self.start.cast::<__m128i>().add(at);
                    _mm_stream_si128(to, _mm_loadu_si128(block.as_ptr().cast()));
                }
                _mm_sfence();
            }
            return self.slice(data.len() - rest.len()..data.len()).copy_from(rest);
        }
        self.copy_from(data);
    }

    pub fn fill(&mut self, byte: u8) {
        // SAFETY: the bytes are writable.
        unsafe { self.start.write_bytes(byte, self.len) };
    }
}

impl<'a> From<&'a mut [u8]> for VolatileSliceMut<'a> {
    #[inline]
    fn from(bytes: &'a mut [u8]) -> Self {
        Self { start: bytes.as_mut_ptr(), len: bytes.len(), memory: PhantomData }
    }
}

/// Asks for a cache line that will be read soon.
#[inline(always)]
pub fn prefetch<T>(_line: *const T) {
    // SAFETY: a prefetch changes nothing that a program can see.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_line.cast());
    }
    // SAFETY: as above.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) _line, options(nostack, readonly, preserves_flags));
    }
}

/// Asks for a cache line that will be written soon.
#[inline(always)]
pub fn prefetch_to_write<T>(_line: *const T) {
    // SAFETY: a prefetch changes nothing that a program can see.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) _line, options(nostack, readonly, preserves_flags));
    }
    // SAFETY: as above.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) _line, options(nostack, readonly, preserves_flags));
    }
}
