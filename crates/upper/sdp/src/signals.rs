//! Keeping signal handlers out of a socket call, as the kernel does.
//!
//! A C program's handler may write to the socket, call `exit` or jump away. Each would then wait for
//! a lock that the interrupted call holds.

use std::cell::Cell;
use std::marker::PhantomData;
use std::ptr::null_mut;

use libc::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP, sigset_t};

/// The kernel kills a thread that causes one of these while it is blocked.
pub const FAULT_SIGNALS: [i32; 7] = [SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP];

thread_local! {
    /// The thread's own mask, while signals are held.
    static OWN_MASK: Cell<Option<sigset_t>> = const { Cell::new(None) };
}

/// Holds back this thread's asynchronous signals until it is dropped. A call that waits long for
/// its peer lets them in from time to time, with no lock held.
#[derive(Debug)]
#[must_use]
pub struct HeldSignals(PhantomData<*const ()>);

impl HeldSignals {
    /// Returns `None` if they are held already.
    pub fn new() -> Option<Self> {
        (!are_held()).then(|| {
            hold();
            Self(PhantomData)
        })
    }

    /// Runs the handlers of the signals that have come.
    pub fn let_in(&self) {
        let_in();
    }

    /// Ends the hold, and returns whether a handler has run for a signal that came during it.
    pub fn release(self) -> bool {
        let Some(own) = OWN_MASK.take() else { return false };
        let at_once = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: the time and the set are valid for the calls, and the kernel's set has 8 bytes.
        unsafe {
            let result = libc::syscall(libc::SYS_ppoll, 0, 0, &at_once, &own, size_of::<u64>());
            libc::pthread_sigmask(libc::SIG_SETMASK, &own, null_mut());
            result < 0
        }
    }
}

impl Drop for HeldSignals {
    fn drop(&mut self) {
        release();
    }
}

pub(crate) fn are_held() -> bool {
    OWN_MASK.get().is_some()
}

pub(crate) fn let_in() {
    if release() {
        hold();
    }
}

fn hold() {
    // SAFETY: all zeros is a valid set, and each call is given pointers to two such.
    let own = unsafe {
        let [mut held, mut own]: [sigset_t; 2] = std::mem::zeroed();
        libc::sigfillset(&mut held);
        for fault in FAULT_SIGNALS {
            libc::sigdelset(&mut held, fault);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, &held, &mut own);
        own
    };
    OWN_MASK.set(Some(own));
}

/// Returns whether they were held. A handler finds that they are not.
fn release() -> bool {
    let Some(own) = OWN_MASK.take() else { return false };
    // SAFETY: the set is valid for the call.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &own, null_mut()) };
    true
}
