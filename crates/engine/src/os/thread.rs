//! Starting a thread that the program never notices.

use std::io;
use std::mem::MaybeUninit;
use std::ptr;

/// Asks Linux 6.12 and later for short turns, which lets a woken thread preempt a spinning one.
const TURN_NANOS: u64 = 100_000;

/// Starts a detached thread that takes no asynchronous signal.
pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let (mut blocked, mut saved) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: `sigfillset` initialises `blocked`, and `pthread_sigmask` `saved`.
    unsafe {
        libc::sigfillset(blocked.as_mut_ptr());
        // Blocking these would turn a fault that the memory guard catches into a kill.
        libc::sigdelset(blocked.as_mut_ptr(), libc::SIGSEGV);
        libc::sigdelset(blocked.as_mut_ptr(), libc::SIGBUS);
        libc::pthread_sigmask(libc::SIG_SETMASK, blocked.as_ptr(), saved.as_mut_ptr());
    }
    let spawned = std::thread::Builder::new().name(name.into()).spawn(|| {
        ask_for_short_turns();
        body();
    });
    // SAFETY: `saved` was initialised above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, saved.as_ptr(), ptr::null_mut()) };
    spawned.map(drop)
}

fn ask_for_short_turns() {
    let size = size_of::<libc::sched_attr>();
    // SAFETY: all zeros is a valid `sched_attr`, and both calls are given one of `size` bytes.
    unsafe {
        let mut attr: libc::sched_attr = std::mem::zeroed();
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attr, size, 0) == 0
            && attr.sched_policy == libc::SCHED_OTHER as u32
        {
            attr.sched_runtime = TURN_NANOS;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attr, 0);
        }
    }
}
