//! Touching a program's memory without crashing it.
//!
//! A program may unmap a region that is still registered. So every access goes through the few
//! routines here, and a fault inside them makes the routine return failure, as the kernel's own
//! accesses to user memory do. Any other fault goes on to the handler that we displaced.

use std::arch::global_asm;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::{Ordering, fence};

use softverbs_volatile::{VolatileSlice, VolatileSliceMut};
use softverbs_wire::roce::AtomicOp;

const WORD: usize = 8;

// Each routine is a leaf that uses no stack and returns `true`, so that a fault is recovered from
// by going on at `softverbs_guard_fault`. A copy to an aligned address stores whole words.
#[cfg(target_arch = "x86_64")]
global_asm!(include_str!("guard_x86_64.s"));
#[cfg(target_arch = "aarch64")]
global_asm!(include_str!("guard_aarch64.s"));

unsafe extern "C" {
    /// The first of the routines.
    fn softverbs_guard_copy(to: *mut u8, from: *const u8, len: usize) -> bool;
    fn softverbs_guard_add(word: *mut u8, add: u64, old: &mut u64) -> bool;
    fn softverbs_guard_swap(word: *mut u8, compare: u64, swap: u64, old: &mut u64) -> bool;
    /// Follows the last of the routines.
    fn softverbs_guard_fault() -> bool;
}

/// Returns `false` if `from` is not all mapped.
///
/// # Safety
/// The bytes at `from` must be registered.
#[inline]
pub unsafe fn read(from: *const u8, mut into: VolatileSliceMut<'_>) -> bool {
    let (to, len) = (into.as_mut_ptr(), into.len());
    let head = from.align_offset(WORD).min(len);
    // SAFETY: the destinations lie within `into`, and faults at the source are caught.
    unsafe {
        (head == 0 || softverbs_guard_copy(to, from, head))
            && softverbs_guard_copy(to.add(head), from.wrapping_add(head), len - head)
    }
}

/// Stores `data` so that a reader who sees its last word, or its last byte, sees all before.
/// Returns `false` if `to` is not all mapped and writable.
///
/// # Safety
/// The bytes at `to` must be registered for writing.
#[inline]
pub unsafe fn write(to: *mut u8, data: VolatileSlice<'_>) -> bool {
    let len = data.len();
    let head = to.align_offset(WORD).min(len);
    let words_end = len - (len - head) % WORD;
    let last_word = words_end.saturating_sub(WORD).max(head);
    let mut done = 0;
    for end in [head, last_word, words_end, len] {
        if end > done {
            fence(Ordering::Release);
            // SAFETY: the source is within `data`, and faults at the destination are caught.
            if !unsafe {
                softverbs_guard_copy(to.wrapping_add(done), data.as_ptr().add(done), end - done)
            } {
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

type Handler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

const SIGNALS: [c_int; 2] = [libc::SIGSEGV, libc::SIGBUS];
/// A program may displace our handler with one that chains to it, and we then displace that.
/// Each installation has its own entry point and predecessor, so the chain cannot loop.
const HANDLERS: [Handler; 4] = [handle::<0>, handle::<1>, handle::<2>, handle::<3>];
static DISPLACED: [[OnceLock<libc::sigaction>; HANDLERS.len()]; SIGNALS.len()] =
    [const { [const { OnceLock::new() }; HANDLERS.len()] }; SIGNALS.len()];

/// Makes sure that our handler is the first to see a fault.
pub fn install() {
    for (signal, displaced) in SIGNALS.into_iter().zip(&DISPLACED) {
        let mut current = MaybeUninit::zeroed();
        // SAFETY: this only reads the action, and all zeros is a valid one too.
        let current: libc::sigaction = unsafe {
            libc::sigaction(signal, ptr::null(), current.as_mut_ptr());
            current.assume_init()
        };
        if HANDLERS.iter().any(|&ours| ours as usize == current.sa_sigaction) {
            continue;
        }
        let same = |old: &libc::sigaction| old.sa_sigaction == current.sa_sigaction;
        let Some(level) = displaced.iter().position(|old| same(old.get_or_init(|| current))) else {
            continue;
        };
        let ours = libc::sigaction {
            sa_sigaction: HANDLERS[level] as usize,
            sa_flags: current.sa_flags & libc::SA_NODEFER | libc::SA_SIGINFO | libc::SA_ONSTACK,
            ..current
        };
        // SAFETY: the handler is async-signal-safe, and its predecessor is recorded.
        unsafe { libc::sigaction(signal, &ours, ptr::null_mut()) };
    }
}

extern "C" fn handle<const LEVEL: usize>(
    signal: c_int,
    info: *mut libc::siginfo_t,
    context: *mut c_void,
) {
    // SAFETY: the kernel, or a handler that chains to us, passes a valid context.
    let registers = unsafe { &mut (*context.cast::<libc::ucontext_t>()).uc_mcontext };
    #[cfg(target_arch = "x86_64")]
    let pc = &mut registers.gregs[libc::REG_RIP as usize];
    #[cfg(target_arch = "aarch64")]
    let pc = &mut registers.pc;
    // SAFETY: `info` is valid for the same reason.
    let is_fault = unsafe { (*info).si_code } > 0;
    let guarded =
        softverbs_guard_copy as *const () as usize..softverbs_guard_fault as *const () as usize;
    if is_fault && guarded.contains(&(*pc as usize)) {
        *pc = guarded.end as _;
        return;
    }
    let Some(old) = DISPLACED[usize::from(signal == libc::SIGBUS)][LEVEL].get() else { return };
    // SAFETY: this does what the kernel would have done with the displaced action, whose flags
    // say which type its handler has.
    unsafe {
        match old.sa_sigaction {
            libc::SIG_IGN if !is_fault => {}
            libc::SIG_DFL | libc::SIG_IGN => {
                libc::signal(signal, libc::SIG_DFL);
                // A fault comes again by itself when we return.
                if !is_fault {
                    libc::raise(signal);
                }
            }
            handler => {
                if old.sa_flags & libc::SA_RESETHAND != 0 {
                    libc::signal(signal, libc::SIG_DFL);
                }
                if old.sa_flags & libc::SA_SIGINFO == 0 {
                    std::mem::transmute::<usize, extern "C" fn(c_int)>(handler)(signal);
                } else {
                    std::mem::transmute::<usize, Handler>(handler)(signal, info, context);
                }
            }
        }
    }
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
        install();
        let nowhere = ptr::without_provenance_mut(4096);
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
