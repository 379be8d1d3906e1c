//! Blocking on a family's socket.

use std::cell::Cell;
use std::ffi::{c_int, c_short};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use softverbs_sdp::HeldSignals;

use crate::errno::{Result, WOULD_BLOCK};
use crate::sockets::common::{BlockingCall, DECLINED, NATIVE, Next, Polled, Step, watch};
use crate::sockets::family::table::{self, OpenFile};
use crate::sockets::family::{Socket, WaitOn, active};

const PEEK_ALL: c_int = libc::MSG_PEEK | libc::MSG_WAITALL;
const PEEK_INTERVAL: Duration = Duration::from_millis(1);

/// What each attempt of a call is given.
pub(super) struct CallContext<'a> {
    pub socket: &'a dyn Socket,
    pub open: &'a OpenFile,
    pub blocks: bool,
    pub is_stream: bool,
    /// The bytes that the call has moved, which an attempt adds to.
    pub done: &'a Cell<usize>,
}

/// Repeats `attempt` while it would block, if the descriptor and the `MSG_` flags allow. Returns
/// its result, [`DECLINED`], or -1 with `errno` set. The caller must be `extern "C-unwind"`.
pub(super) fn block(
    fd: c_int,
    events: c_short,
    flags: c_int,
    attempt: impl Fn(&CallContext<'_>) -> Result<usize> + Copy,
) -> isize {
    let call = BlockingCall::default();
    call.run(|| match round(&call, (fd, events, flags), attempt) {
        Err(NATIVE) => Ok(Next::Return(DECLINED)),
        next => next,
    })
}

fn round(
    call: &BlockingCall,
    (fd, events, flags): (c_int, c_short, c_int),
    attempt: impl Fn(&CallContext<'_>) -> Result<usize>,
) -> Result<Next> {
    let open = table::find(fd)?;
    let socket = open.socket(fd)?;
    let is_stream = socket.identity().kind == libc::SOCK_STREAM;
    let blocks = !open.is_nonblocking.load(Relaxed)
        && flags & (libc::MSG_DONTWAIT | libc::MSG_ERRQUEUE) == 0;
    let context =
        CallContext { socket: &*socket, open: &open, blocks, is_stream, done: &call.done };
    if is_stream {
        active::insert(fd);
    }
    let signals = is_stream.then(HeldSignals::new).flatten();
    let polled = call.spin(|| {
        let (before, outcome) = (call.done.get(), attempt(&context));
        socket.refresh(table::borrowed(fd));
        let timeout = || open.timeout(events).filter(|_| blocks);
        match outcome {
            // A call that does not block goes on too, or no edge would follow its short count.
            Err(WOULD_BLOCK) if call.done.get() > before => {
                signals.iter().for_each(HeldSignals::let_in);
                Ok(Step::Advanced(timeout()))
            }
            Err(WOULD_BLOCK) if blocks => Ok(Step::Pending(timeout())),
            outcome => outcome.map(Step::Done),
        }
    });
    let left = match polled? {
        Polled::Done(result) => return Ok(Next::Return(result.cast_signed())),
        Polled::TimedOut => return Err(socket.timed_out()),
        Polled::Idle(left) => left,
    };
    active::remove(fd);
    let sleep = socket.before_sleep(events)?;
    socket.refresh(table::borrowed(fd));
    Ok(match sleep {
        // The descriptor shows only that there is some input, and all of it stays unread.
        WaitOn::Descriptor if is_stream && flags & PEEK_ALL == PEEK_ALL => {
            Next::Poll(watch(-1, 0), Some(PEEK_INTERVAL))
        }
        WaitOn::Descriptor if is_stream && events == libc::POLLIN && left.is_none() => {
            Next::Peek(fd)
        }
        WaitOn::Descriptor => Next::Poll(watch(fd, events), left),
        WaitOn::Other(other) => Next::Poll(watch(other, libc::POLLIN), left),
        WaitOn::Nothing => Next::Poll(watch(-1, 0), Some(Duration::ZERO)),
    })
}
