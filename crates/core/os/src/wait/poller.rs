//! An epoll set, and the eventfd by which other threads end a wait.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::task::Wake;
use std::time::Duration;

use arrayvec::ArrayVec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use rustix::io::{Errno, Result};

use crate::fork::Fd;
use crate::sched::idle;

/// The most descriptors that one wait reports. The next wait reports the rest.
const BATCH: usize = 64;

/// The number under which a [`Poller`] reports a descriptor.
pub type Token = u64;

/// An epoll set. It is readable itself while a member is ready, so one can be put in another.
#[derive(Debug)]
pub struct Poller(Fd);

impl Poller {
    pub fn new() -> Result<Self> {
        Fd::open(|| epoll::create(CreateFlags::CLOEXEC)).map(Self)
    }

    /// Reports `events`, errors and hang-ups until the descriptor is removed or closed.
    pub fn add(&self, fd: impl AsFd, token: Token, events: EventFlags) -> Result<()> {
        epoll::add(self, fd, EventData::new_u64(token), events)
    }

    /// Reports each notification of `waker` as an edge, so that it need never be cleared.
    pub fn add_waker(&self, waker: &EventFd, token: Token) -> Result<()> {
        self.add(waker, token, EventFlags::IN | EventFlags::ET)
    }

    pub fn modify(&self, fd: impl AsFd, token: Token, events: EventFlags) -> Result<()> {
        epoll::modify(self, fd, EventData::new_u64(token), events)
    }

    pub fn remove(&self, fd: impl AsFd) {
        let _ = epoll::delete(self, fd);
    }

    /// Sleeps until descriptors are ready, and returns their tokens: none after a signal or a
    /// time-out. It fails only if the program has closed the set behind our back.
    pub fn wait(&self, timeout: Option<Duration>) -> Result<ArrayVec<Token, BATCH>> {
        idle(timeout, |timeout| self.tokens(timeout))
    }

    /// The tokens of the descriptors that are ready now.
    #[inline]
    pub fn ready_now(&self) -> ArrayVec<Token, BATCH> {
        self.tokens(Some(&Timespec::default())).unwrap_or_default()
    }

    #[inline]
    fn tokens(&self, timeout: Option<&Timespec>) -> Result<ArrayVec<Token, BATCH>> {
        match epoll::wait(self, &mut [MaybeUninit::uninit(); BATCH], timeout) {
            Ok((events, _)) => Ok(events.iter().map(|event| event.data.u64()).collect()),
            Err(Errno::INTR) => Ok(ArrayVec::new()),
            Err(error) => Err(error),
        }
    }

    /// Whether this is a forked child's copy, which has no descriptor.
    pub fn is_inherited(&self) -> bool {
        self.0.is_inherited()
    }
}

impl AsFd for Poller {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// An eventfd: it is readable from a notification until it is cleared. In an `Arc` it converts to
/// a [`std::task::Waker`].
#[derive(Debug)]
pub struct EventFd(Fd);

impl EventFd {
    pub fn new() -> Result<Self> {
        Fd::open(|| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)).map(Self)
    }

    /// One whose `read` sleeps until a notification, which honours `SA_RESTART` as `poll` does not.
    pub fn blocking() -> Result<Self> {
        Fd::open(|| eventfd(0, EventfdFlags::CLOEXEC)).map(Self)
    }

    /// Does nothing in a forked child, where the number may have come to name another file.
    pub fn notify(&self) {
        if !self.is_inherited() {
            // The write fails only when the count is full, and then the descriptor is readable.
            let _ = rustix::io::write(self, &1_u64.to_ne_bytes());
        }
    }

    pub fn clear(&self) {
        let _ = rustix::io::read(self, &mut [0; 8]);
    }

    /// Whether this is a forked child's copy, which has no descriptor.
    pub fn is_inherited(&self) -> bool {
        self.0.is_inherited()
    }
}

impl AsFd for EventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Wake for EventFd {
    fn wake(self: Arc<Self>) {
        self.notify();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wait::readable;

    #[test]
    fn each_notification_ends_one_wait_and_the_eventfd_is_readable_until_cleared() {
        let (poller, waker) = (Poller::new().unwrap(), EventFd::new().unwrap());
        poller.add_waker(&waker, 7).unwrap();
        for _ in 0..2 {
            waker.notify();
            assert_eq!(poller.wait(None).unwrap()[..], [7]);
            assert!(poller.ready_now().is_empty());
        }
        assert_eq!(readable([poller.as_fd(), waker.as_fd()], None), [false, true]);
        waker.clear();
        assert_eq!(readable([waker.as_fd()], Some(Duration::ZERO)), [false]);
    }
}
