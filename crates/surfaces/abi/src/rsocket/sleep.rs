//! Blocking as a socket call does: signals end it, and it is a cancellation point.
//!
//! The sleep lies outside the panic barrier, for the reason that `export` gives. So callers must be
//! `extern "C-unwind"` and hold nothing that needs dropping.

use std::cell::{Cell, RefCell};
use std::ffi::{c_int, c_void};
use std::os::fd::{AsFd, AsRawFd};
use std::ptr::{null, null_mut};
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use libc::{nfds_t, pollfd, sigset_t, timespec};
use softverbs_rsocket::{Bell, Options};

use super::shared::Shared;
use super::table::{self, Entry};
use crate::errno::{Result, WOULD_BLOCK};
use crate::export::{guarded, keeping_errno};

/// How long to poll before sleeping: about what the sleep and the wake-up would cost.
const SPIN: Duration = Duration::from_micros(20);
/// How often a thread that cannot have a bell looks again.
const BLIND_NAP: Duration = Duration::from_millis(1);

// librspreload wraps `poll`, and would call us back.
unsafe extern "C-unwind" {
    fn ppoll(
        fds: *mut pollfd,
        count: nfds_t,
        limit: *const timespec,
        mask: *const sigset_t,
    ) -> c_int;
    fn read(fd: c_int, buffer: *mut c_void, len: usize) -> isize;
}

/// What will end this thread's next sleep.
pub(super) struct Alarm {
    bell: Arc<Bell>,
    pub waker: Waker,
    /// The bell's descriptor, and then ordinary ones.
    pub fds: Vec<pollfd>,
}

impl Alarm {
    fn new() -> Option<Self> {
        let bell = Bell::new().ok()?;
        Some(Self { waker: bell.clone().into(), bell, fds: Vec::new() })
    }

    /// Leaves this thread's alarm for the next call that sleeps, while there are sockets.
    fn put_back() {
        let alarm = ALARM.try_with(|slot| slot.try_borrow_mut().ok()?.take()).ok().flatten();
        if let Some(alarm) = alarm.filter(|alarm| !alarm.bell.is_inherited()) {
            Shared::current().inspect(|shared| shared.keep_alarm(alarm));
        }
    }

    fn reset(slot: &mut Option<Self>) -> Option<&mut Self> {
        if slot.as_ref().is_none_or(|alarm| alarm.bell.is_inherited()) {
            *slot = Shared::current().and_then(|shared| shared.take_alarm()).or_else(Self::new);
        }
        let alarm = slot.as_mut()?;
        let fd = alarm.bell.as_fd().as_raw_fd();
        if alarm.fds.first().is_some_and(|bell| bell.revents != 0) {
            wait_for_ring(fd);
        }
        alarm.fds.clear();
        alarm.fds.push(pollfd { fd, events: libc::POLLIN, revents: 0 });
        Some(alarm)
    }
}

thread_local! {
    /// That of the call in which this thread sleeps. It lies here so that cancellation drops it.
    static ALARM: RefCell<Option<Alarm>> = const { RefCell::new(None) };
}

/// Returns false, with `errno` set, if a signal came first.
fn wait_for_ring(bell: c_int) -> bool {
    let mut rings = 0_u64;
    // SAFETY: the buffer is eight bytes long.
    unsafe { read(bell, (&raw mut rings).cast(), size_of::<u64>()) >= 0 }
}

/// Returns false, with `errno` set, on failure.
pub(crate) fn poll_ordinary(fds: &mut [pollfd], limit: Option<Duration>) -> bool {
    let limit = limit.map(|limit| timespec {
        tv_sec: limit.as_secs().try_into().unwrap_or(i64::MAX),
        tv_nsec: limit.subsec_nanos().into(),
    });
    let limit = limit.as_ref().map_or(null(), std::ptr::from_ref);
    // SAFETY: both pointers are valid for the call.
    unsafe { ppoll(fds.as_mut_ptr(), fds.len() as nfds_t, limit, null()) >= 0 }
}

pub(super) enum Step {
    Done(isize),
    /// The call may wait for this long in all, or for ever.
    Pending(Option<Duration>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Manner {
    /// Running out of time is `EAGAIN`. Without a limit, `SA_RESTART` is honoured.
    Transfer,
    /// Running out of time returns 0.
    Poll,
}

enum Next {
    Return(isize),
    Sleep { fds: *mut pollfd, count: usize, left: Option<Duration> },
}

/// Repeats `attempt` until it is done. Returns its result, or -1 with `errno` set. When it is given
/// an alarm, `attempt` must set that before it looks.
pub(super) fn drive(
    manner: Manner,
    attempt: impl Fn(Option<&mut Alarm>) -> Result<Step> + Copy,
) -> isize {
    let start = Cell::new(None);
    let result = loop {
        let woken = match guarded(|| prepare(manner, &start, attempt)) {
            Err(_) => break -1,
            Ok(Next::Return(result)) => break result,
            Ok(Next::Sleep { count: 0, left, .. }) => poll_ordinary(&mut [], left),
            Ok(Next::Sleep { fds, count, left }) => {
                // SAFETY: the list is this thread's, and changes only in `prepare`.
                let fds = unsafe { std::slice::from_raw_parts_mut(fds, count) };
                match (manner, left) {
                    (Manner::Transfer, None) => wait_for_ring(fds[0].fd),
                    _ => poll_ordinary(fds, left),
                }
            }
        };
        if !woken {
            break -1;
        }
    };
    if start.get().is_some() {
        keeping_errno(Alarm::put_back);
    }
    result
}

fn prepare(
    manner: Manner,
    start: &Cell<Option<Instant>>,
    attempt: impl Fn(Option<&mut Alarm>) -> Result<Step>,
) -> Result<Next> {
    let mut spinning_since = None;
    let left = loop {
        let limit = match attempt(None)? {
            Step::Done(result) => return Ok(Next::Return(result)),
            Step::Pending(limit) => limit,
        };
        let now = Instant::now();
        let began = start.get().unwrap_or(now);
        start.set(Some(began));
        match (limit.map(|limit| limit.saturating_sub(now - began)), manner) {
            (Some(Duration::ZERO), Manner::Transfer) => return Err(WOULD_BLOCK),
            (Some(Duration::ZERO), Manner::Poll) => return Ok(Next::Return(0)),
            (left, _) if now - *spinning_since.get_or_insert(now) > SPIN => break left,
            _ => {}
        }
    };
    let with_alarm = |slot: &RefCell<Option<Alarm>>| {
        let mut slot = slot.try_borrow_mut().ok()?;
        let alarm = Alarm::reset(&mut slot)?;
        Some(attempt(Some(alarm)).map(|step| match step {
            Step::Done(result) => Next::Return(result),
            Step::Pending(_) => {
                Next::Sleep { fds: alarm.fds.as_mut_ptr(), count: alarm.fds.len(), left }
            }
        }))
    };
    let blind = Next::Sleep { fds: null_mut(), count: 0, left: Some(BLIND_NAP) };
    ALARM.try_with(with_alarm).ok().flatten().unwrap_or(Ok(blind))
}

/// Repeats a call on one socket while it gives `EAGAIN`, if the socket and the `MSG_` flags allow.
pub(super) fn block(
    fd: c_int,
    flags: c_int,
    limit: fn(Options) -> Option<Duration>,
    call: impl Fn(&Entry) -> Result<usize> + Copy,
) -> isize {
    drive(Manner::Transfer, |alarm| {
        let entry = table::get(fd)?;
        let socket = entry.socket()?;
        if let Some(alarm) = alarm {
            socket.watch(&alarm.waker);
        }
        match call(&entry) {
            Err(WOULD_BLOCK) if entry.blocks() && flags & libc::MSG_DONTWAIT == 0 => {
                Ok(Step::Pending(limit(socket.options())))
            }
            outcome => outcome.map(|result| Step::Done(result.cast_signed())),
        }
    })
}
