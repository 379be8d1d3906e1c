//! Starting a thread that the program never notices.

use std::io;
use std::mem::MaybeUninit;
use std::os::unix::thread::JoinHandleExt;
use std::ptr;
use std::sync::{Arc, Once};

use super::sched::{self, Origin};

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
    let (origin, prepared) = (Origin::current(), Arc::new(Once::new()));
    let awaited = Arc::clone(&prepared);
    let spawned = std::thread::Builder::new().name(name.into()).spawn(move || {
        awaited.wait();
        sched::begin(origin);
        body();
    });
    // SAFETY: `saved` was initialised above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, saved.as_ptr(), ptr::null_mut()) };
    // The thread cannot do this for itself, since a real-time caller may never let it start.
    // SAFETY: the thread waits for `prepared`.
    spawned.map(|thread| prepared.call_once(|| unsafe { sched::prepare(thread.as_pthread_t()) }))
}
