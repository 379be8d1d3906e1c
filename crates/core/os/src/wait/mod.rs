//! Waiting and waking: epoll, eventfd, `poll`, deadlines, and spinning before a sleep.
//!
//! A thread's event loop sleeps in [`Poller::wait`] or [`readable`], which keep its real-time
//! [budget](crate::sched::idle). Both may return early, so the caller looks again.

mod countdown;
mod deadline;
mod poller;
mod spin;

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Result;

pub use self::countdown::Countdown;
pub use self::deadline::Deadline;
pub use self::poller::{EventFd, Poller, Token};
pub use self::spin::{Spin, give_way};
use crate::sched::idle;

/// Sleeps until a descriptor is readable or has hung up, and says which. `None` sets no time limit.
pub fn readable<const N: usize>(fds: [BorrowedFd<'_>; N], timeout: Option<Duration>) -> [bool; N] {
    let mut watched = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
    let _ = idle(timeout, |timeout| poll(&mut watched, timeout));
    watched.map(|fd| !fd.revents().is_empty())
}

/// Calls `poll` on one descriptor, and returns its events, which are none after a time-out. This is
/// for a wait in the middle of a piece of work, so only a signal cuts the time short.
pub fn poll_one(fd: impl AsFd, events: PollFlags, timeout: Option<Duration>) -> Result<PollFlags> {
    let mut watched = [PollFd::new(&fd, events)];
    poll(&mut watched, timeout.and_then(|it| Timespec::try_from(it).ok()).as_ref())?;
    Ok(watched[0].revents())
}

/// Which of `events` a descriptor has now, with any error or hang-up.
pub fn ready_now(fd: impl AsFd, events: PollFlags) -> PollFlags {
    poll_one(fd, events, Some(Duration::ZERO)).unwrap_or(PollFlags::empty())
}
