//! What describes an RDMA operation, for a socket and the keeper alike.

use std::io;

use rustix::io::Errno;
use rustix::mm::{Advice, MsyncFlags, madvise, msync};
use softverbs_memory::copy_from_program;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::Result;

/// Cookies count in pages of this size, whatever the machine's.
pub(crate) const PAGE: u64 = 4096;

/// Names registered memory to a peer: its key in the low half, and above that its offset in a page.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Cookie(pub u64);

impl Cookie {
    pub(crate) fn new(key: u32, offset: u32) -> Self {
        Self(u64::from(offset) << 32 | u64::from(key))
    }

    pub(crate) fn key(self) -> u32 {
        self.0 as u32
    }

    /// The address on the wire of the byte at `offset`. Regions are zero-based.
    pub(crate) fn address(self, offset: u64) -> u64 {
        (self.0 >> 32).wrapping_add(offset)
    }
}

/// A range of this process's addresses, laid out as `struct rds_iovec`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Span {
    /// Its first byte.
    pub address: u64,
    /// Its length in bytes.
    pub len: u64,
}

impl Span {
    /// Finds out whether it can be read, or written, without touching it.
    ///
    /// # Errors
    ///
    /// `EINVAL` if it is empty or wraps around, and otherwise `EFAULT`.
    pub fn probe(self, for_writing: bool) -> io::Result<()> {
        Ok(self.check(for_writing)?)
    }

    /// Reads the spans that it holds.
    ///
    /// # Safety
    ///
    /// The program must have asked for those bytes to be read.
    ///
    /// # Errors
    ///
    /// Those of [`Self::probe`].
    pub unsafe fn read_spans(self) -> io::Result<Vec<Self>> {
        self.end()?;
        let mut spans = vec![Self { address: 0, len: 0 }; self.len as usize / size_of::<Self>()];
        // SAFETY: the caller's promise.
        let is_read =
            unsafe { copy_from_program(self.address as usize, spans.as_mut_bytes().into()) };
        Ok(is_read.then_some(spans).ok_or(Errno::FAULT)?)
    }

    pub(crate) fn end(self) -> Result<u64> {
        self.address.checked_add(self.len).filter(|_| self.len > 0).ok_or(Errno::INVAL)
    }

    pub(crate) fn check(self, for_writing: bool) -> Result<()> {
        let end = self.end()?;
        let first = self.address - self.address % rustix::param::page_size() as u64;
        let (start, len) =
            (std::ptr::without_provenance_mut(first as usize), (end - first) as usize);
        let advice =
            if for_writing { Advice::LinuxPopulateWrite } else { Advice::LinuxPopulateRead };
        // SAFETY: none of these changes what the memory holds.
        unsafe {
            match madvise(start, len, advice) {
                // Before Linux 5.14, which refuses even an empty range, rights cannot be asked for.
                Err(_) if madvise(start, 0, advice).is_err() => {
                    msync(start, len, MsyncFlags::ASYNC)
                }
                outcome => outcome,
            }
        }
        .or(Err(Errno::FAULT))
    }
}

/// A change to an aligned 64-bit word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Atomic {
    /// Adds.
    FetchAdd {
        /// The addend.
        add: u64,
        /// The bits out of which nothing is carried: 0 for a plain sum.
        no_carry: u64,
    },
    /// Stores if the word holds what is expected.
    CompareSwap {
        /// What it must hold.
        compare: u64,
        /// What it is then to hold.
        swap: u64,
        /// The bits that are compared.
        compare_mask: u64,
        /// The bits that are stored.
        swap_mask: u64,
    },
}

impl Atomic {
    /// A plain [`Self::FetchAdd`].
    pub const fn fetch_add(add: u64) -> Self {
        Self::FetchAdd { add, no_carry: 0 }
    }

    /// A plain [`Self::CompareSwap`].
    pub const fn compare_swap(compare: u64, swap: u64) -> Self {
        Self::CompareSwap { compare, swap, compare_mask: u64::MAX, swap_mask: u64::MAX }
    }

    /// What it makes of a word.
    pub(crate) fn apply(self, old: u64) -> u64 {
        match self {
            Self::FetchAdd { add, no_carry } => {
                (old & !no_carry).wrapping_add(add & !no_carry) ^ ((old ^ add) & no_carry)
            }
            Self::CompareSwap { compare, compare_mask, .. }
                if (old ^ compare) & compare_mask != 0 =>
            {
                old
            }
            Self::CompareSwap { swap, swap_mask, .. } => old & !swap_mask | swap & swap_mask,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verb {
    Write,
    Read,
    Atomic(Atomic),
}

/// How an [`Operation`](crate::Operation) ended. The numbers are Linux's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// It was done.
    Success = 0,
    /// The key is dead, or does not cover the range.
    RemoteError = 1,
    /// It was [cancelled](crate::Socket::cancel), perhaps too late.
    Cancelled = 2,
    /// The connection broke while it was under way, and it may be partly done.
    Dropped = 3,
    /// Anything else, such as local memory that has been unmapped.
    OtherError = 4,
}

impl Status {
    pub(crate) fn from_code(code: u64) -> Self {
        let mut named =
            [Self::Success, Self::RemoteError, Self::Cancelled, Self::Dropped].into_iter();
        named.find(|&status| status as u64 == code).unwrap_or(Self::OtherError)
    }
}
