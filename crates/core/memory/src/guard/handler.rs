//! The handler of `SIGSEGV` and `SIGBUS`, which turns a fault in one of the guarded routines
//! into a failure. Any other fault goes on to the handler that we displaced.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use softverbs_os::signals::{SavedMask, SignalSet};

use super::recovery_for;
use crate::preload::Preload;

type Handler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

macro_rules! handlers {
    ($($level:literal)*) => { [$(handle::<$level>),*] };
}

const SIGNALS: [c_int; 2] = [libc::SIGSEGV, libc::SIGBUS];
/// A program may displace our handler with one that chains to it, and we then displace that.
/// Each installation has its own entry point and predecessor, so the chain cannot loop.
const HANDLERS: [Handler; 16] = handlers!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
static DISPLACED: [[OnceLock<libc::sigaction>; HANDLERS.len()]; SIGNALS.len()] =
    [const { [const { OnceLock::new() }; HANDLERS.len()] }; SIGNALS.len()];

/// How often the program has changed its signals, plus one. `None` if no preload counts that.
#[inline]
fn signal_changes() -> Option<u64> {
    Preload::get().map(|preload| preload.signal_changes.load(Acquire) + 1)
}

thread_local!(static READY_AT: Cell<u64> = const { Cell::new(0) });

/// What a thread knew at one moment about whether a fault in a guarded routine is caught.
#[derive(Clone, Copy)]
pub struct Readiness {
    changes: &'static AtomicU64,
    ready_at: u64,
}

impl Readiness {
    pub fn of_thread() -> Self {
        static UNCOUNTED: AtomicU64 = AtomicU64::new(0);
        let changes = Preload::get().map_or(&UNCOUNTED, |preload| preload.signal_changes);
        Self { changes, ready_at: READY_AT.get().wrapping_sub(1) }
    }

    /// Whether the thread was ready, and nothing has changed since.
    #[inline(always)]
    pub fn holds(self) -> bool {
        self.changes.load(Acquire) == self.ready_at
    }
}

/// Makes sure that a fault in a guarded routine is caught, for as long as the result is kept. That
/// costs two system calls in a thread that blocks the signals, and usually none in another.
#[inline]
pub fn prepare_thread() -> Option<SavedMask> {
    let changes = signal_changes();
    if changes == Some(READY_AT.get()) {
        return None;
    }
    let saved = prepare_thread_uncached();
    if saved.is_none() {
        READY_AT.set(changes.unwrap_or_default());
    }
    saved
}

/// Like [`prepare_thread`], for code that may run inside `malloc`. The C library allocates when a
/// thread first uses a thread-local variable of ours.
#[cold]
pub fn prepare_thread_uncached() -> Option<SavedMask> {
    install();
    SavedMask::unblock(SignalSet::MEMORY_FAULTS)
}

/// Makes sure that our handler is the first to see a fault.
pub fn install() {
    static INSTALLED_AT: AtomicU64 = AtomicU64::new(0);
    let changes = signal_changes();
    if changes != Some(INSTALLED_AT.load(Acquire)) {
        displace_handlers();
        INSTALLED_AT.store(changes.unwrap_or_default(), Release);
    }
}

fn displace_handlers() {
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
    if let Some(recovery) = recovery_for(*pc as usize).filter(|_| is_fault) {
        *pc = recovery as _;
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
