//! Blocking as a socket call does: with time-outs and signals, and as a cancellation point.
//!
//! The sleep lies outside the panic barrier, for the reason that `export` gives. So callers must be
//! `extern "C-unwind"` and hold nothing that needs dropping.

use std::cell::Cell;
use std::ffi::{c_int, c_short};
use std::mem::MaybeUninit;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use libc::pollfd;
use softverbs_sdp::HeldSignals;

use super::table::{self, Open};
use super::{DECLINED, NATIVE, Sleep, Socket};
use crate::errno::{Errno, Result, WOULD_BLOCK};
use crate::export::guarded;
use crate::rsocket::sleep::poll_ordinary;

/// How long to keep trying before sleeping: about what the sleep and the wake-up would cost.
const SPIN: Duration = Duration::from_micros(50);
/// After this long, each try gives way to a peer that may be waiting for the same core.
const SELFISH: Duration = Duration::from_micros(5);
const PEEK_ALL: c_int = libc::MSG_PEEK | libc::MSG_WAITALL;
const PEEK_INTERVAL: Duration = Duration::from_millis(1);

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

/// What each attempt of a call is given.
pub(super) struct Turn<'a> {
    pub socket: &'a dyn Socket,
    pub open: &'a Open,
    pub blocks: bool,
    pub is_stream: bool,
    /// An attempt sets this if it got somewhere, and would block for the rest.
    pub has_advanced: Cell<bool>,
}

enum Next {
    Return(isize),
    /// Until a stream's descriptor has something to read, however long that takes.
    Peek(Receive),
    Poll(pollfd, Option<Duration>),
}

/// Repeats `attempt` while it would block, if the descriptor and the `MSG_` flags allow. Returns
/// its result, [`DECLINED`], or -1 with `errno` set.
pub(super) fn block(
    fd: c_int,
    events: c_short,
    flags: c_int,
    attempt: impl Fn(&Turn<'_>) -> Result<usize> + Copy,
) -> isize {
    let deadline = Cell::new(None);
    loop {
        let next = guarded(|| match spin((fd, events, flags), &deadline, attempt) {
            Err(NATIVE) => Ok(Next::Return(DECLINED)),
            next => next,
        });
        let goes_on = match next {
            Err(_) => false,
            Ok(Next::Return(result)) => return result,
            // Unlike `poll`, this is restarted exactly when the program's own call would be.
            Ok(Next::Peek(recv)) => {
                // SAFETY: the buffer is one byte long.
                let peeked = unsafe { recv(fd, [0].as_mut_ptr(), 1, libc::MSG_PEEK) };
                match Errno::last() {
                    _ if peeked >= 0 => true,
                    Errno(libc::ENOTSOCK) => poll(pollfd { fd, events, revents: 0 }, None, true),
                    _ => false,
                }
            }
            Ok(Next::Poll(watched, limit)) => poll(watched, limit, deadline.get().is_none()),
        };
        if !goes_on {
            return -1;
        }
    }
}

fn poll(watched: pollfd, limit: Option<Duration>, may_restart: bool) -> bool {
    poll_ordinary(&mut [watched], limit)
        || (may_restart && Errno::last() == Errno(libc::EINTR) && every_handler_restarts())
}

/// `poll` does not say which signal ended it, so a call restarts only if any would have it do so.
fn every_handler_restarts() -> bool {
    use libc::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};
    let faults = [SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP];
    let interrupts = |signal| {
        let mut action = MaybeUninit::<libc::sigaction>::zeroed();
        // SAFETY: this only reads the action, and all zeros is a valid one.
        let action = unsafe {
            libc::sigaction(signal, std::ptr::null(), action.as_mut_ptr());
            action.assume_init()
        };
        // A handler that runs once has gone by now.
        let is_handled =
            action.sa_sigaction > libc::SIG_IGN || action.sa_flags & libc::SA_RESETHAND != 0;
        is_handled && action.sa_flags & libc::SA_RESTART == 0
    };
    let restarts = !(1..=libc::SIGRTMAX()).filter(|it| !faults.contains(it)).any(interrupts);
    Errno(libc::EINTR).set();
    restarts
}

fn spin(
    (fd, events, flags): (c_int, c_short, c_int),
    deadline: &Cell<Option<Instant>>,
    attempt: impl Fn(&Turn<'_>) -> Result<usize>,
) -> Result<Next> {
    let open = table::find(fd)?;
    let socket = open.socket(fd)?;
    let turn = Turn {
        socket: &*socket,
        open: &open,
        blocks: !open.is_nonblocking.load(Relaxed)
            && flags & (libc::MSG_DONTWAIT | libc::MSG_ERRQUEUE) == 0,
        is_stream: socket.identity().kind == libc::SOCK_STREAM,
        has_advanced: Cell::new(false),
    };
    let signals = turn.is_stream.then(HeldSignals::new).flatten();
    let mut idle_since = None;
    let left = loop {
        let outcome = attempt(&turn);
        socket.refresh(table::borrowed(fd));
        match outcome {
            // A call that does not block goes on too, or no edge would follow its short count.
            Err(WOULD_BLOCK) if turn.blocks || turn.has_advanced.get() => {}
            outcome => return outcome.map(|result| Next::Return(result.cast_signed())),
        }
        if turn.has_advanced.take() {
            idle_since = None;
            signals.as_ref().inspect(|signals| signals.let_in());
            if !turn.blocks {
                continue;
            }
        }
        let now = Instant::now();
        if deadline.get().is_none() {
            deadline.set(open.timeout(events).and_then(|limit| now.checked_add(limit)));
        }
        let left = deadline.get().map(|deadline| deadline.saturating_duration_since(now));
        match now - *idle_since.get_or_insert(now) {
            _ if left == Some(Duration::ZERO) => return Err(socket.timed_out()),
            idle if idle > SPIN => break left,
            idle if idle > SELFISH && !softverbs::give_way() => break left,
            _ => {}
        }
    };
    let watch = |fd, events, limit| Next::Poll(pollfd { fd, events, revents: 0 }, limit);
    let peek = RECV.filter(|_| turn.is_stream && events == libc::POLLIN && left.is_none());
    let sleep = socket.before_sleep(events)?;
    socket.refresh(table::borrowed(fd));
    Ok(match sleep {
        // The descriptor shows only that there is some input, and all of it stays unread.
        Sleep::Descriptor if turn.is_stream && flags & PEEK_ALL == PEEK_ALL => {
            watch(-1, 0, Some(PEEK_INTERVAL))
        }
        Sleep::Descriptor => peek.map_or(watch(fd, events, left), Next::Peek),
        Sleep::Other(other) => watch(other, libc::POLLIN, left),
        Sleep::No => watch(-1, 0, Some(Duration::ZERO)),
    })
}
