//! The messages on a connection to the keeper.
//!
//! A call brings a socket for its reply, so threads and forked children can share a connection. All
//! that comes the other way is for `read`, so the connection is readable exactly when the device is.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::fs::{self, MemfdFlags};
use rustix::io::{Errno, Result};
use rustix::net::{RecvFlags, SocketFlags, SocketType};
use serde::{Deserialize, Serialize};
use softverbs_os::files::read_memory_file;
use softverbs_os::wait::Countdown;
use softverbs_os::{Fd, unix};

/// A longer message goes in a memory file, so that it never has to be sent in parts.
const MAX_INLINE: usize = 8 << 10;
const MAX_LEN: usize = 128 << 20;
/// How long a call waits for the keeper, which on an idle machine answers at once.
const REPLY_TIMEOUT: Duration = Duration::from_secs(20);

/// The first byte of a call. In a reply that byte is an error number, and the error's reason comes
/// last. In a message for `read` it is the length of the message's header.
pub mod tag {
    /// An [`Opening`](super::Opening), as JSON.
    pub const OPEN: u8 = 1;
    pub const WRITE: u8 = 2;
    /// The request in four bytes, and then its argument, which the reply has too.
    pub const IOCTL: u8 = 3;
}

#[derive(Serialize, Deserialize)]
pub struct Opening {
    /// The caller's options, from which the keeper makes devices like the caller's.
    pub variables: BTreeMap<String, String>,
    /// A device's name and a port's number. With none, the caller only keeps the keeper running.
    pub port: Option<(String, u8)>,
}

pub struct Message {
    pub tag: u8,
    pub bytes: Vec<u8>,
    pub reply_to: Option<Fd>,
}

/// Never blocks.
pub fn send(
    socket: impl AsFd,
    tag: u8,
    bytes: &[u8],
    reply_to: Option<BorrowedFd<'_>>,
) -> Result<()> {
    if bytes.len() <= MAX_INLINE {
        return unix::send(socket, &[&[tag, 0], bytes].concat(), reply_to.as_slice());
    }
    let file = Fd::open(|| fs::memfd_create("softverbs-mad", MemfdFlags::CLOEXEC))?;
    if bytes.len() > MAX_LEN.min(softverbs_os::mapping::max_file_len())
        || rustix::io::write(&file, bytes)? < bytes.len()
    {
        return Err(Errno::NOMEM);
    }
    let fds: Vec<_> = reply_to.into_iter().chain([file.as_fd()]).collect();
    unix::send(socket, &[tag, 1], &fds)
}

/// Never blocks. Fails with `PIPE` after a hang-up.
pub fn receive(socket: impl AsFd, flags: RecvFlags) -> Result<Message> {
    let mut buffer = vec![0; 2 + MAX_INLINE];
    let (len, mut fds) = unix::receive(socket, &mut buffer, flags)?;
    let (tag, bytes) = match buffer[..len] {
        [tag, 0, ref bytes @ ..] => (tag, bytes.to_vec()),
        [tag, _] => (tag, read_memory_file(fds.pop().ok_or(Errno::MFILE)?, MAX_LEN)?),
        _ => return Err(Errno::PIPE),
    };
    Ok(Message { tag, bytes, reply_to: fds.pop() })
}

/// Repeats `attempt` while it would block, and waits for `events` in between.
fn retry_blocked<T>(
    (socket, events): (BorrowedFd<'_>, PollFlags),
    countdown: &mut Countdown,
    attempt: impl Fn() -> Result<T>,
) -> Result<T> {
    loop {
        match attempt() {
            Err(Errno::AGAIN | Errno::INTR) if countdown.wait_for(socket, events) => {}
            Err(Errno::AGAIN | Errno::INTR) => return Err(Errno::TIMEDOUT),
            outcome => return outcome,
        }
    }
}

pub fn await_message(socket: &Fd, countdown: &mut Countdown) -> Result<Message> {
    retry_blocked((socket.as_fd(), PollFlags::IN), countdown, || {
        receive(socket, RecvFlags::empty())
    })
}

/// Makes a call, and returns its reply.
pub fn call(socket: BorrowedFd<'_>, tag: u8, bytes: &[u8]) -> Result<Message> {
    let [ours, theirs] = unix::pair(SocketType::SEQPACKET, SocketFlags::empty())?;
    let countdown = &mut Countdown::new(REPLY_TIMEOUT);
    retry_blocked((socket, PollFlags::OUT), countdown, || {
        send(socket, tag, bytes, Some(theirs.as_fd()))
    })?;
    drop(theirs);
    await_message(&ours, countdown)
}
