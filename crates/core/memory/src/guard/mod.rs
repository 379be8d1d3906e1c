//! Guarded copies and atomics, which fail at a fault and do not crash the program.
//!
//! A region's pages can be missing: it may be paged on demand, its file may have been truncated, or
//! the program may have unmapped it by a system call of its own. So every access goes through the few
//! routines here, and [`handler`] makes a routine that faults return failure, as the kernel's
//! own accesses to user memory do.

pub mod handler;
pub mod rseq;
pub mod transfer;

use std::arch::global_asm;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Release};

use softverbs_volatile::{VolatileSlice, VolatileSliceMut};
use softverbs_wire::roce::AtomicOp;

use crate::atomic::fence;

pub const WORD: usize = 8;
/// The longest copy to an aligned address whose stores are seen in order without a fence.
const ORDERED_COPY: usize = if cfg!(target_arch = "x86_64") { 31 } else { 1 };

// Each routine is a leaf that uses no stack and returns `true`, so that a fault is recovered from
// by going on at `softverbs_guard_fault`. A copy to an aligned address stores whole words.
#[cfg(target_arch = "x86_64")]
global_asm!(include_str!("x86_64.s"));
#[cfg(target_arch = "aarch64")]
global_asm!(include_str!("aarch64.s"));

unsafe extern "C" {
    /// The first of the routines.
    fn softverbs_guard_copy(to: *mut u8, from: *const u8, len: usize) -> bool;
    fn softverbs_guard_add(word: *mut u8, add: u64, old: &mut u64) -> bool;
    fn softverbs_guard_swap(word: *mut u8, compare: u64, swap: u64, old: &mut u64) -> bool;
    /// Follows the last of the routines.
    fn softverbs_guard_fault() -> bool;
}

/// Where a thread that has faulted at the instruction `pc` goes on, if that is in one of the routines.
pub fn recovery_for(pc: usize) -> Option<usize> {
    let routines =
        softverbs_guard_copy as *const () as usize..softverbs_guard_fault as *const () as usize;
    routines.contains(&pc).then_some(routines.end)
}

/// Calls the copy routine, and tells the compiler how few registers that changes.
///
/// # Safety
/// Each range must be registered or ours.
#[inline(always)]
unsafe fn copy(to: *mut u8, from: *const u8, len: usize) -> bool {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the caller vouches for the ranges, and the routine changes only the registers named.
    unsafe {
        let is_done: u32;
        std::arch::asm!(
            "call {}", sym softverbs_guard_copy,
            inout("rdi") to => _, inout("rsi") from => _, inout("rdx") len => _,
            lateout("eax") is_done, lateout("rcx") _, out("xmm0") _, out("xmm1") _,
        );
        is_done != 0
    }
    #[cfg(not(target_arch = "x86_64"))]
    // SAFETY: the caller vouches for the ranges.
    unsafe {
        softverbs_guard_copy(to, from, len)
    }
}

/// Returns `false` if `from` is not all mapped.
///
/// # Safety
/// The bytes at `from` must be registered.
#[inline(always)]
pub unsafe fn read(from: *const u8, mut into: VolatileSliceMut<'_>) -> bool {
    let (to, len) = (into.as_mut_ptr(), into.len());
    load_in_order(
        // SAFETY: the destination is `into`, and faults at the source are caught.
        #[inline(always)]
        || unsafe {
            if from.addr().is_multiple_of(WORD) {
                copy(to, from, len)
            } else {
                read_unaligned(to, from, len)
            }
        },
    )
}

/// Runs `load` after all earlier loads, so that a Read of a flag and then a Read of its data find them
/// in that order.
#[inline(always)]
pub fn load_in_order(load: impl FnOnce() -> bool) -> bool {
    fence(Acquire);
    load()
}

/// Copies from an address that a program has named, as the kernel would. Returns `false` if the
/// bytes there are not all readable.
///
/// # Safety
/// The program must have asked for those bytes to be read.
pub unsafe fn copy_from_program(address: usize, into: VolatileSliceMut<'_>) -> bool {
    let _ready = handler::prepare_thread();
    // SAFETY: the bytes are only read, by a routine whose faults are caught.
    unsafe { read(std::ptr::with_exposed_provenance(address), into) }
}

/// # Safety
/// As for [`read`], and `to` must have room for `len` bytes.
#[inline(never)]
unsafe fn read_unaligned(to: *mut u8, from: *const u8, len: usize) -> bool {
    let head = from.align_offset(WORD).min(len);
    // SAFETY: the caller's promise.
    unsafe { copy(to, from, head) && copy(to.add(head), from.wrapping_add(head), len - head) }
}

/// The ends of the parts in which `len` bytes are stored at `address`: up to the first whole word, up
/// to the last, that word, and the rest.
#[inline]
pub fn part_ends(address: usize, len: usize) -> [usize; 4] {
    let head = (address.wrapping_neg() % WORD).min(len);
    let words_end = len - (len - head) % WORD;
    [head, words_end.saturating_sub(WORD).max(head), words_end, len]
}

/// Stores `data` so that a reader who sees its last word, or its last byte, sees all before.
/// Returns `false` if `to` is not all mapped and writable.
///
/// # Safety
/// The bytes at `to` must be registered for writing.
#[inline(always)]
pub unsafe fn write(to: *mut u8, data: VolatileSlice<'_>) -> bool {
    if !to.addr().is_multiple_of(WORD) || data.len() > ORDERED_COPY {
        // SAFETY: the caller's promise is passed on.
        return unsafe { write_in_parts(to, data) };
    }
    fence(Release);
    // SAFETY: the source is `data`, and faults at the destination are caught.
    unsafe { copy(to, data.as_ptr(), data.len()) }
}

/// # Safety
/// As for [`write()`].
unsafe fn write_in_parts(to: *mut u8, data: VolatileSlice<'_>) -> bool {
    // SAFETY: the source is within `data`, and faults at the destination are caught.
    store_in_order(to.addr(), data.len(), |part| unsafe {
        copy(to.wrapping_add(part.start), data.as_ptr().add(part.start), part.len())
    })
}

/// Has `store` store each [part](part_ends) after all earlier accesses, until one fails.
#[inline(always)]
pub fn store_in_order(
    address: usize,
    len: usize,
    mut store: impl FnMut(Range<usize>) -> bool,
) -> bool {
    let mut done = 0;
    for end in part_ends(address, len) {
        if end > done {
            fence(Release);
            if !store(done..end) {
                return false;
            }
            done = end;
        }
    }
    true
}

/// Returns the old value, or `None` if the word is not mapped and writable.
///
/// # Safety
/// `word` must be aligned, and registered for writing.
#[inline]
pub unsafe fn atomic(word: *mut u8, op: AtomicOp) -> Option<u64> {
    let mut old = 0;
    // SAFETY: the caller vouches for `word`, and faults at it are caught.
    let done = unsafe {
        match op {
            AtomicOp::FetchAdd { add } => softverbs_guard_add(word, add, &mut old),
            AtomicOp::CompareSwap { compare, swap } => {
                softverbs_guard_swap(word, compare, swap, &mut old)
            }
        }
    };
    done.then_some(old)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copies_are_exact_at_every_alignment() {
        let data: Vec<u8> = (0..5000).map(|i| (i % 251 + 1) as u8).collect();
        for len in (0..80).chain([255, 256, 257, 1023, 1024, 4999]) {
            for offset in 0..WORD {
                let (mut memory, mut back) = (vec![0; len + 2 * WORD], vec![0; len]);
                // SAFETY: `memory` is ours, with room for `len` bytes at `offset`.
                unsafe {
                    assert!(write(memory.as_mut_ptr().add(offset), data[..len].into()));
                    assert!(read(memory.as_ptr().add(offset), back.as_mut_slice().into()));
                }
                assert_eq!(back, data[..len]);
                assert_eq!(memory.iter().filter(|&&byte| byte != 0).count(), len);
            }
        }
    }

    #[test]
    fn atomics_return_the_old_value() {
        let mut word = 5_u64;
        let at = (&raw mut word).cast();
        let ops = [
            AtomicOp::FetchAdd { add: 2 },
            AtomicOp::CompareSwap { compare: 1, swap: 100 },
            AtomicOp::CompareSwap { compare: 7, swap: 9 },
        ];
        // SAFETY: `word` is ours and aligned.
        assert_eq!(ops.map(|op| unsafe { atomic(at, op) }), [Some(5), Some(7), Some(7)]);
        assert_eq!(word, 9);
    }

    #[test]
    fn a_fault_is_a_failure_and_no_crash() {
        let _ready = handler::prepare_thread();
        let nowhere = std::ptr::without_provenance_mut(4096);
        // SAFETY: nothing is ever mapped in the second page.
        unsafe {
            for len in [1, 8, 100, 5000] {
                assert!(!write(nowhere, vec![0; len].as_slice().into()));
                assert!(!read(nowhere, vec![0; len].as_mut_slice().into()));
            }
            assert_eq!(atomic(nowhere, AtomicOp::FetchAdd { add: 1 }), None);
        }
    }
}
