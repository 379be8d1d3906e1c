//! Making sure that `_exit` ends the process.
//!
//! A signal's handler may call it while the interrupted code holds a lock that our sockets need
//! to be flushed and closed, such as the allocator's.

use std::ffi::{c_int, c_void};

use softverbs_sdp::departure_steps;

/// This is longer than any one step of flushing and closing the sockets.
const STALL_TIMEOUT_SECONDS: libc::time_t = 15;
const STACK_BYTES: usize = 64 << 10;

/// Starts a thread that exits with `status` if that work makes no progress. It allocates nothing.
pub(crate) fn start(status: c_int) {
    extern "C" fn watch(status: *mut c_void) -> c_int {
        let pause = libc::timespec { tv_sec: STALL_TIMEOUT_SECONDS, tv_nsec: 0 };
        loop {
            let before = departure_steps();
            // SAFETY: the time is valid for the call. No signal can end it early.
            unsafe { libc::syscall(libc::SYS_nanosleep, &raw const pause, 0_usize) };
            if departure_steps() == before {
                // SAFETY: the program has asked for this.
                unsafe { libc::syscall(libc::SYS_exit_group, status.addr()) };
            }
        }
    }
    use libc::{CLONE_FILES, CLONE_FS, CLONE_SIGHAND, CLONE_THREAD, CLONE_VM};
    let flags = CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_SIGHAND | CLONE_THREAD;
    let (access, kind) =
        (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: the thread has a stack of its own, uses nothing thread-local, and takes no signal.
    unsafe {
        let stack = libc::mmap(std::ptr::null_mut(), STACK_BYTES, access, kind, -1, 0);
        if stack != libc::MAP_FAILED {
            let [mut all, mut saved]: [libc::sigset_t; 2] = std::mem::zeroed();
            libc::sigfillset(&mut all);
            libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut saved);
            let status = std::ptr::without_provenance_mut(status as usize);
            libc::clone(watch, stack.byte_add(STACK_BYTES), flags, status);
            libc::pthread_sigmask(libc::SIG_SETMASK, &saved, std::ptr::null_mut());
        }
    }
}
