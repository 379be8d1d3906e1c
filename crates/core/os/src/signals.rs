//! The calling thread's signal mask. It is changed by the system call itself, so that no wrapper of
//! the program's, of a sanitizer's or of our preload's takes it for the program's doing.

use std::ffi::c_int;

/// A set of signals as the kernel keeps it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SignalSet(u64);

impl SignalSet {
    /// What a bad access to memory raises. If one is blocked at that moment, the kernel kills.
    pub const MEMORY_FAULTS: Self = Self(bit(libc::SIGSEGV) | bit(libc::SIGBUS));
    /// All but those and the signal of a seccomp filter, which cannot wait either.
    pub const ASYNCHRONOUS: Self = Self(!(Self::MEMORY_FAULTS.0 | bit(libc::SIGSYS)));
}

const fn bit(signal: c_int) -> u64 {
    1 << (signal - 1)
}

/// The thread's earlier mask, which comes back when this is dropped.
pub struct SavedMask(SignalSet);

impl SavedMask {
    /// Blocks `signals` and no others.
    pub fn set(signals: SignalSet) -> Self {
        Self(change(libc::SIG_SETMASK, signals))
    }

    /// `None` if none of `signals` was blocked.
    pub fn unblock(signals: SignalSet) -> Option<Self> {
        let before = change(libc::SIG_UNBLOCK, signals);
        (before.0 & signals.0 != 0).then(|| Self(before))
    }
}

impl Drop for SavedMask {
    fn drop(&mut self) {
        change(libc::SIG_SETMASK, self.0);
    }
}

fn change(how: c_int, signals: SignalSet) -> SignalSet {
    let mut before = 0_u64;
    // SAFETY: both sets have the size that is passed.
    unsafe {
        let (new, old) = (&raw const signals.0, &raw mut before);
        libc::syscall(libc::SYS_rt_sigprocmask, how, new, old, size_of::<u64>());
    }
    SignalSet(before)
}
