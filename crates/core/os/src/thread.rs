//! Telling threads apart, and starting one that the program never notices.

use std::arch::asm;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::os::unix::thread::JoinHandleExt;
use std::sync::{Arc, Once};
use std::{io, ptr, slice};

use super::sched;

const STACK_BYTES: usize = 2 << 20;

/// The address of the calling thread's control block, which is aligned, and is no other live thread's.
#[inline(always)]
pub fn thread_pointer() -> usize {
    let pointer;
    // SAFETY: the instruction only reads, from where the processor's ABI keeps that address.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("mov {}, fs:0", out(reg) pointer, options(nostack, readonly, pure, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("mrs {}, tpidr_el0", out(reg) pointer, options(nostack, nomem, pure, preserves_flags));
    }
    pointer
}

/// The size of the program's thread-local variables, which glibc takes out of each thread's stack.
fn thread_local_bytes() -> usize {
    unsafe extern "C" fn add(object: *mut libc::dl_phdr_info, _: usize, sum: *mut c_void) -> c_int {
        // SAFETY: the dynamic loader passes an object with its headers, and `sum` is the one below.
        unsafe {
            let headers = slice::from_raw_parts((*object).dlpi_phdr, (*object).dlpi_phnum.into());
            let variables = headers.iter().find(|header| header.p_type == libc::PT_TLS);
            *sum.cast::<usize>() += variables.map_or(0, |header| header.p_memsz as usize);
        }
        0
    }
    let mut sum = 0_usize;
    // SAFETY: the callback gets the pointer that it expects.
    unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut sum).cast()) };
    sum
}

/// Starts a detached thread that takes no asynchronous signal. It should wait for its work in
/// [`sched::idle`].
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
    let (stays_real_time, prepared) = (sched::serves_real_time(), Arc::new(Once::new()));
    let awaited = Arc::clone(&prepared);
    let builder = std::thread::Builder::new().stack_size(STACK_BYTES + thread_local_bytes());
    let spawned = builder.name(name.into()).spawn(move || {
        awaited.wait();
        sched::begin(stays_real_time);
        body();
    });
    // SAFETY: `saved` was initialised above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, saved.as_ptr(), ptr::null_mut()) };
    // The thread cannot do this for itself, since a real-time caller may never let it start.
    // SAFETY: the thread waits for `prepared`.
    spawned.map(|thread| prepared.call_once(|| unsafe { sched::prepare(thread.as_pthread_t()) }))
}
