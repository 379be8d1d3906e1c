//! Blocking on rsockets, which have no descriptor that the kernel could wait on.

use std::cell::{Cell, RefCell};
use std::ffi::{c_int, c_short};
use std::time::Duration;

use softverbs_os::lock;
use softverbs_rsocket::Options;

use super::process::{ProcessState, Wakeup};
use super::table::{self, RsocketFile};
use crate::errno::{Result, WOULD_BLOCK};
use crate::export::keeping_errno;
use crate::sockets::common::{BlockingCall, Next, Polled, Step};

/// How often a thread tries again if it cannot have an eventfd.
const RETRY_INTERVAL: Duration = Duration::from_millis(1);

thread_local! {
    /// The wake-up of this thread's blocked call. It is thread-local so that cancellation drops it.
    static WAKEUP: RefCell<Option<Wakeup>> = const { RefCell::new(None) };
}

/// Readies this thread's wake-up for a sleep. It takes one from the pool or makes one, if need be.
fn take_wakeup(slot: &mut Option<Wakeup>) -> Option<&mut Wakeup> {
    if slot.as_ref().is_none_or(Wakeup::is_inherited) {
        *slot = ProcessState::current()
            .and_then(|shared| lock(&shared.wakeups).pop())
            .or_else(Wakeup::new);
    }
    slot.as_mut().map(Wakeup::reset)
}

/// Returns this thread's wake-up to the pool, which lasts while there are sockets.
fn put_back_wakeup() {
    let wakeup = WAKEUP.try_with(|slot| slot.try_borrow_mut().ok()?.take()).ok().flatten();
    if let Some(wakeup) = wakeup.filter(|wakeup| !wakeup.is_inherited()) {
        ProcessState::current().inspect(|shared| lock(&shared.wakeups).push(wakeup));
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum CallKind {
    /// Running out of time is `EAGAIN`. Without a time-out, `SA_RESTART` is honoured.
    Transfer,
    /// Running out of time returns 0.
    Poll,
}

/// Repeats `attempt` until it is done. Returns its result, or -1 with `errno` set. When it is given
/// a wake-up, `attempt` must register that with the sockets before it checks them.
pub(super) fn block_on(
    call: &BlockingCall,
    kind: CallKind,
    attempt: impl Fn(Option<&mut Wakeup>) -> Result<Step> + Copy,
) -> isize {
    let has_wakeup = Cell::new(false);
    let result = call.run(|| {
        let left = match (call.spin(|| attempt(None))?, kind) {
            (Polled::Done(result), _) => return Ok(Next::Return(result.cast_signed())),
            (Polled::TimedOut, CallKind::Transfer) => return Err(WOULD_BLOCK),
            (Polled::TimedOut, CallKind::Poll) => return Ok(Next::Return(0)),
            (Polled::Idle(left), _) => left,
        };
        has_wakeup.set(true);
        let last_attempt = |slot: &RefCell<Option<Wakeup>>| {
            let mut slot = slot.try_borrow_mut().ok()?;
            let wakeup = take_wakeup(&mut slot)?;
            Some(attempt(Some(wakeup)).map(|step| match (step, kind, left) {
                (Step::Done(result), ..) => Next::Return(result.cast_signed()),
                (_, CallKind::Transfer, None) => Next::Read(wakeup.fds[0].fd),
                _ => Next::PollAll(&raw mut wakeup.fds[..], left),
            }))
        };
        let retry = Next::PollAll(&mut [], Some(RETRY_INTERVAL));
        WAKEUP.try_with(last_attempt).ok().flatten().unwrap_or(Ok(retry))
    });
    if has_wakeup.get() {
        keeping_errno(put_back_wakeup);
    }
    result
}

/// Repeats a call on one socket while it gives `EAGAIN`, if the socket and the `MSG_` flags allow.
/// `events` selects the time-out, and `attempt` is given the count of bytes moved, to add to.
pub(super) fn block(
    fd: c_int,
    events: c_short,
    flags: c_int,
    attempt: impl Fn(&RsocketFile, &Cell<usize>) -> Result<usize> + Copy,
) -> isize {
    let call = BlockingCall::default();
    block_on(&call, CallKind::Transfer, |wakeup| {
        let entry = table::get(fd)?;
        let socket = entry.socket()?;
        if let Some(wakeup) = wakeup {
            socket.watch(&wakeup.waker);
        }
        match attempt(&entry, &call.done) {
            Err(WOULD_BLOCK) if entry.blocks() && flags & libc::MSG_DONTWAIT == 0 => {
                let Options { send_timeout, receive_timeout, .. } = socket.options();
                let timeout = if events == libc::POLLOUT { send_timeout } else { receive_timeout };
                Ok(Step::Pending(timeout))
            }
            outcome => outcome.map(Step::Done),
        }
    })
}
