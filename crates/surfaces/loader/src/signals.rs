//! Counts the calls after which a fault in registered memory might not reach the library's handler.
//! The library looks at a thread's mask and at the handlers again only when the count has changed.

use core::ffi::c_int;
use core::sync::atomic::Ordering::Release;

use crate::memory::SHARED;
use crate::next::next;

const SIGBUS: c_int = 7;
const SIGSEGV: c_int = 11;
const SIG_UNBLOCK: c_int = 1;
const FAULTS: u64 = 1 << (SIGBUS - 1) | 1 << (SIGSEGV - 1);

fn is_fault(signal: usize) -> bool {
    matches!(signal as c_int, SIGBUS | SIGSEGV)
}

/// # Safety
///
/// `set` must be null or point to a `sigset_t`.
unsafe fn blocks_faults(how: usize, set: usize) -> bool {
    // SAFETY: the caller's promise. The first word has the signals up to 64.
    how as c_int != SIG_UNBLOCK
        && unsafe { (set as *const u64).as_ref() }.is_some_and(|set| set & FAULTS != 0)
}

/// Defines functions that count when a test of their first two arguments holds.
macro_rules! interpose {
    ($(|$arguments:pat_param| $test:expr => $($name:ident)*;)*) => {$($(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(a: usize, b: usize, c: usize) -> usize {
            let (next, $arguments) = (next!($name).get(), [a, b]);
            // SAFETY: the caller keeps the contract of the C library's function.
            unsafe {
                if !$test {
                    return next(a, b, c, 0, 0, 0);
                }
                let result = next(a, b, c, 0, 0, 0);
                SHARED.signal_changes.fetch_add(1, Release);
                result
            }
        }
    )*)*};
}

interpose! {
    |[signal, action]| (is_fault(signal) && action != 0) => sigaction __sigaction;
    |[signal, _]| is_fault(signal) => signal bsd_signal sysv_signal __sysv_signal sigset sighold sigignore;
    |[how, set]| blocks_faults(how, set) => sigprocmask pthread_sigmask;
}
