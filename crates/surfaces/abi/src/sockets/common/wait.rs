//! Blocking as a socket call does: with time-outs and signals, and as a cancellation point.
//!
//! The sleep lies outside the panic barrier, for the reason that `export` gives. So callers must be
//! `extern "C-unwind"` and hold nothing that needs dropping.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::null;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use libc::{nfds_t, pollfd, sigset_t, timespec};
use softverbs_sdp::FAULT_SIGNALS;

use super::spin::{note_fruitful_spin, spins_again};
use crate::errno::{Errno, Result};
use crate::export::guarded;

// These are cancellation points. librspreload wraps `poll`, and would call us back.
unsafe extern "C-unwind" {
    fn ppoll(
        fds: *mut pollfd,
        count: nfds_t,
        limit: *const timespec,
        mask: *const sigset_t,
    ) -> c_int;
    fn read(fd: c_int, buffer: *mut c_void, len: usize) -> isize;
}

type Receive = unsafe extern "C-unwind" fn(c_int, *mut u8, usize, c_int) -> isize;

/// The C library's `recv`, which the loader hides.
static RECV: LazyLock<Option<Receive>> = LazyLock::new(|| {
    // SAFETY: the name is a C string, and the function has this type.
    unsafe { std::mem::transmute(libc::dlsym(libc::RTLD_NEXT, c"recv".as_ptr())) }
});

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = link_early;

/// Does what takes the dynamic loader's lock, which a call on a socket must not wait for: finding a
/// function, and the process's first use of one of this library's thread-local variables.
extern "C" fn link_early() {
    thread_local!(static ANY: Cell<u8> = const { Cell::new(0) });
    ANY.with(|any| _ = std::hint::black_box(any));
    LazyLock::force(&RECV);
}

/// What one attempt of a call has found.
pub(crate) enum Step {
    Done(usize),
    /// It would block. The call may wait for this long in all, or for ever.
    Pending(Option<Duration>),
    /// Likewise, but it has made progress, so the time for spinning starts again.
    Advanced(Option<Duration>),
}

/// How a round of attempts has ended.
pub(crate) enum Polled {
    Done(usize),
    TimedOut,
    /// The call is to sleep, for at most the time that it has left.
    Idle(Option<Duration>),
}

/// What a call does once it has left the panic barrier: return, or sleep and then try again.
#[derive(Clone, Copy)]
pub(crate) enum Next {
    Return(isize),
    /// Reads an eventfd. Unlike `poll`, that is restarted exactly when a socket call would be.
    Read(c_int),
    /// Likewise, waits with `MSG_PEEK` until a stream's descriptor has something to read.
    Peek(c_int),
    /// After a signal, a call that has no time-out goes on if every handler has `SA_RESTART`.
    Poll(pollfd, Option<Duration>),
    /// Any signal ends the call. The list must stay valid until the next attempt.
    PollAll(*mut [pollfd], Option<Duration>),
}

/// One call that may block.
#[derive(Default)]
pub(crate) struct BlockingCall {
    /// The bytes moved so far. A call that has moved any returns their count, whatever ends it.
    pub done: Cell<usize>,
    deadline: Cell<Option<Instant>>,
}

impl BlockingCall {
    /// Runs `round` inside the panic barrier and sleeps as it says, until it returns a result. A
    /// failure returns -1 with `errno` set.
    pub fn run(&self, round: impl Fn() -> Result<Next> + Copy) -> isize {
        let result = loop {
            let goes_on = match guarded(round) {
                Err(_) => false,
                Ok(Next::Return(result)) => break result,
                Ok(Next::Read(fd)) => read_eventfd(fd),
                Ok(Next::Peek(fd)) => self.peek(fd),
                Ok(Next::Poll(watched, limit)) => self.poll(watched, limit),
                // SAFETY: `round` has promised that the list is valid, and it is this thread's.
                Ok(Next::PollAll(fds, limit)) => poll_ordinary(unsafe { &mut *fds }, limit),
            };
            if !goes_on {
                break -1;
            }
        };
        if self.done.get() > 0 { self.done.get().cast_signed() } else { result }
    }

    /// Repeats `attempt` until it is done, the time runs out, or it is time to sleep.
    pub fn spin(&self, attempt: impl Fn() -> Result<Step>) -> Result<Polled> {
        let (mut idle_since, mut waited) = (None, Duration::ZERO);
        loop {
            let step = attempt()?;
            if !matches!(step, Step::Pending(_)) && idle_since.take().is_some() {
                note_fruitful_spin(waited);
            }
            let timeout = match step {
                Step::Done(result) => return Ok(Polled::Done(result)),
                Step::Pending(timeout) | Step::Advanced(timeout) => timeout,
            };
            let now = Instant::now();
            waited = now - *idle_since.get_or_insert(now);
            self.deadline.update(|deadline| deadline.or_else(|| now.checked_add(timeout?)));
            match self.deadline.get().map(|deadline| deadline.saturating_duration_since(now)) {
                Some(Duration::ZERO) => return Ok(Polled::TimedOut),
                _ if spins_again(waited) => {}
                left => return Ok(Polled::Idle(left)),
            }
        }
    }

    fn peek(&self, fd: c_int) -> bool {
        // SAFETY: the buffer is one byte long.
        match RECV.map(|recv| unsafe { recv(fd, [0].as_mut_ptr(), 1, libc::MSG_PEEK) }) {
            Some(0..) => true,
            Some(_) if Errno::last() != Errno(libc::ENOTSOCK) => false,
            _ => self.poll(watch(fd, libc::POLLIN), None),
        }
    }

    fn poll(&self, watched: pollfd, limit: Option<Duration>) -> bool {
        let may_restart = || self.deadline.get().is_none() && Errno::last() == Errno(libc::EINTR);
        poll_ordinary(&mut [watched], limit) || (may_restart() && every_handler_restarts())
    }
}

pub(crate) fn watch(fd: c_int, events: i16) -> pollfd {
    pollfd { fd, events, revents: 0 }
}

/// Waits for a notification and clears it. Returns false, with `errno` set, if a signal came first.
fn read_eventfd(fd: c_int) -> bool {
    let mut count = 0_u64;
    // SAFETY: the buffer is eight bytes long.
    unsafe { read(fd, (&raw mut count).cast(), size_of::<u64>()) >= 0 }
}

/// Polls ordinary descriptors. Returns false, with `errno` set, on failure.
pub(crate) fn poll_ordinary(fds: &mut [pollfd], limit: Option<Duration>) -> bool {
    let limit = limit.map(|limit| timespec {
        tv_sec: limit.as_secs().try_into().unwrap_or(i64::MAX),
        tv_nsec: limit.subsec_nanos().into(),
    });
    let limit = limit.as_ref().map_or(null(), std::ptr::from_ref);
    // SAFETY: both pointers are valid for the call.
    unsafe { ppoll(fds.as_mut_ptr(), fds.len() as nfds_t, limit, null()) >= 0 }
}

/// `poll` does not say which signal ended it, so a call restarts only if all handlers ask for that.
fn every_handler_restarts() -> bool {
    let interrupts = |signal| {
        let mut action = MaybeUninit::<libc::sigaction>::zeroed();
        // SAFETY: this only reads the action, and all zeros is a valid one.
        let action = unsafe {
            libc::sigaction(signal, std::ptr::null(), action.as_mut_ptr());
            action.assume_init()
        };
        // A handler with `SA_RESETHAND` has been reset by now, but its flags remain.
        let is_handled =
            action.sa_sigaction > libc::SIG_IGN || action.sa_flags & libc::SA_RESETHAND != 0;
        is_handled && action.sa_flags & libc::SA_RESTART == 0
    };
    let restarts = !(1..=libc::SIGRTMAX()).filter(|it| !FAULT_SIGNALS.contains(it)).any(interrupts);
    Errno(libc::EINTR).set();
    restarts
}
