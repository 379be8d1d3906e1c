//! Signals, read from a descriptor. No handler is ever set.

use std::ffi::c_int;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr;

use rustix::process::{self, Resource, Rlimit};

use super::check;

pub fn all() -> impl Iterator<Item = c_int> {
    // The C library keeps those in between for itself.
    (1..=libc::SIGSYS).chain(libc::SIGRTMIN()..=libc::SIGRTMAX())
}

fn set_of(signals: impl IntoIterator<Item = c_int>) -> libc::sigset_t {
    let mut set = MaybeUninit::uninit();
    // SAFETY: the first call fills the set.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        signals.into_iter().for_each(|signal| _ = libc::sigaddset(set.as_mut_ptr(), signal));
        set.assume_init()
    }
}

fn mask(how: c_int, set: &libc::sigset_t) {
    // SAFETY: the set is valid, and the old one is not asked for.
    unsafe { libc::sigprocmask(how, set, ptr::null_mut()) };
}

pub fn is_ignored(signal: c_int) -> bool {
    let mut action = MaybeUninit::<libc::sigaction>::uninit();
    // SAFETY: `action` is read only if the call has filled it.
    unsafe {
        libc::sigaction(signal, ptr::null(), action.as_mut_ptr()) == 0
            && action.assume_init().sa_sigaction == libc::SIG_IGN
    }
}

/// Blocks no signal, ignores these, and gives the others their default action.
pub fn reset(ignored: &[c_int]) {
    for signal in all() {
        let action = if ignored.contains(&signal) { libc::SIG_IGN } else { libc::SIG_DFL };
        // SAFETY: neither action runs any code.
        unsafe { libc::signal(signal, action) };
    }
    mask(libc::SIG_SETMASK, &set_of([]));
}

/// `target` is a pid, or a process group with a minus sign.
pub fn send(target: i32, signal: c_int) {
    // SAFETY: the call has no precondition.
    unsafe { libc::kill(target, signal) };
}

/// Lets a blocked signal take its action on this process, which may end or stop it.
pub fn take_action(signal: c_int) {
    let set = set_of([signal]);
    mask(libc::SIG_UNBLOCK, &set);
    // SAFETY: the call has no precondition.
    unsafe { libc::raise(signal) };
    mask(libc::SIG_BLOCK, &set);
}

/// Ends this process as `signal` has ended another. The core dump, if any, is that one's.
pub fn die_by(signal: c_int) -> ! {
    let _ = process::setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
    let _ = process::set_dumpable_behavior(process::DumpableBehavior::NotDumpable);
    // SAFETY: the default action runs no code.
    unsafe { libc::signal(signal, libc::SIG_DFL) };
    take_action(signal);
    std::process::exit(128 + signal)
}

pub struct Received {
    pub signal: c_int,
    /// The kernel has sent it, and no process.
    pub is_from_kernel: bool,
}

pub struct SignalFd(OwnedFd);

impl SignalFd {
    /// Blocks `signals`, in this thread and in those that it starts, so that they arrive here.
    pub fn new(signals: impl IntoIterator<Item = c_int>) -> io::Result<Self> {
        let set = set_of(signals);
        mask(libc::SIG_BLOCK, &set);
        // SAFETY: the set is valid.
        let fd = unsafe { libc::signalfd(-1, &set, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK) };
        // SAFETY: the descriptor is new.
        check(fd).map(|()| Self(unsafe { OwnedFd::from_raw_fd(fd) }))
    }

    pub fn next(&self) -> Option<Received> {
        let mut info = MaybeUninit::<libc::signalfd_siginfo>::uninit();
        // SAFETY: the kernel writes one whole record or none.
        let info = unsafe {
            let len = libc::read(self.0.as_raw_fd(), info.as_mut_ptr().cast(), size_of_val(&info));
            (len > 0).then(|| info.assume_init())?
        };
        let is_from_kernel = info.ssi_code == libc::SI_KERNEL;
        Some(Received { signal: info.ssi_signo as c_int, is_from_kernel })
    }
}

impl AsFd for SignalFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
