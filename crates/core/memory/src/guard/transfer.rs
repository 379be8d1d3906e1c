//! One access to registered memory, and the ways of carrying it out at an address.

use std::ops::Range;

use softverbs_volatile::{VolatileSlice, VolatileSliceMut};
use softverbs_wire::roce::AtomicOp;

pub enum Transfer<'a> {
    Read(VolatileSliceMut<'a>),
    Write(VolatileSlice<'a>),
    /// With room for the word's old value.
    Atomic(AtomicOp, &'a mut u64),
}

impl Transfer<'_> {
    #[inline(always)]
    pub fn len(&self) -> usize {
        match self {
            Self::Read(into) => into.len(),
            Self::Write(data) => data.len(),
            Self::Atomic(..) => size_of::<u64>(),
        }
    }

    /// Only an atomic has to be.
    #[inline(always)]
    pub fn is_aligned_at(&self, address: *mut u8) -> bool {
        !matches!(self, Self::Atomic(..)) || address.cast::<u64>().is_aligned()
    }

    /// The transfer of some of its bytes. An atomic's word is never divided.
    pub fn part(&mut self, range: Range<usize>) -> Transfer<'_> {
        match self {
            Self::Read(into) => Transfer::Read(into.slice(range)),
            Self::Write(data) => Transfer::Write(data.slice(range)),
            Self::Atomic(op, old) => Transfer::Atomic(*op, old),
        }
    }

    /// Returns `false` at a fault, for which the thread must be ready.
    ///
    /// # Safety
    /// The bytes at `address` must be registered for the access, and an atomic's word be aligned.
    #[inline(always)]
    pub unsafe fn carry_out(&mut self, address: *mut u8) -> bool {
        // SAFETY: the caller vouches for the bytes at `address`, and for a word's alignment.
        unsafe {
            match self {
                Self::Read(into) => super::read(address, into.reborrow()),
                Self::Write(data) => super::write(address, *data),
                Self::Atomic(op, old) => super::atomic(address, *op).map(|it| **old = it).is_some(),
            }
        }
    }
}
