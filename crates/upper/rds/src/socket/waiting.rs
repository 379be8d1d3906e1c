//! The calls that wait.

use std::io::{self, IoSliceMut};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::io::Errno;
use softverbs::keeper::Channel;
use softverbs_os::wait::{Spin, poll_one};

use super::Socket;
use crate::shared::requests::Request;
use crate::{Datagram, Message, Received};

/// Longer than it takes to wake a local peer and get its answer.
const SPIN: Spin = Spin::yielding(50);

/// One call's wait, which spins at first and ends at the time limit.
struct Wait {
    start: Instant,
    limit: Option<Duration>,
}

impl Wait {
    fn new(limit: Option<Duration>) -> Self {
        Self { start: Instant::now(), limit }
    }

    fn spins(&self) -> bool {
        let waited = self.start.elapsed();
        self.limit.is_none_or(|limit| waited < limit) && SPIN.again(waited)
    }

    fn sleep(&self, descriptor: BorrowedFd<'_>, events: PollFlags) -> io::Result<()> {
        let left = self.limit.map(|limit| limit.saturating_sub(self.start.elapsed()));
        if left == Some(Duration::ZERO) {
            return Err(Errno::TIMEDOUT.into());
        }
        match poll_one(descriptor, events, left) {
            Ok(_) | Err(Errno::INTR) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}

impl Socket {
    /// Sends a message, and returns its length. It waits while the send buffer is full or the port
    /// is congested. A message for a port that nobody has is dropped there.
    ///
    /// # Errors
    ///
    /// `ENOTCONN` if it is not bound or the message has nowhere to go; `EMSGSIZE` above 1 MiB or the
    /// send buffer; `EOPNOTSUPP` for another IP version, or an operation over TCP; and `EINVAL`.
    pub fn send(&self, message: &Message<'_>) -> io::Result<usize> {
        self.send_within(message, None)
    }

    /// Like [`Self::send`], with a time limit.
    ///
    /// # Errors
    ///
    /// `ETIMEDOUT`, and those of [`Self::send`].
    pub fn send_within(
        &self,
        message: &Message<'_>,
        limit: impl Into<Option<Duration>>,
    ) -> io::Result<usize> {
        let wait = Wait::new(limit.into());
        loop {
            match self.offer(message).map_err(crate::errno) {
                Err(Errno::AGAIN | Errno::NOBUFS) if wait.spins() => {}
                Err(Errno::AGAIN) => wait.sleep(self.as_fd(), PollFlags::OUT)?,
                Err(Errno::NOBUFS) => {
                    if let Some(relief) = self.relief(self.0.destination(message)?)? {
                        wait.sleep(relief.as_fd(), PollFlags::IN)?;
                    }
                }
                outcome => return Ok(outcome?),
            }
        }
    }

    /// [`Self::send`] for a plain message.
    ///
    /// # Errors
    ///
    /// Those of that call.
    pub fn send_to(&self, data: &[u8], to: impl Into<SocketAddr>) -> io::Result<usize> {
        self.send(&Message::new(data).to(to))
    }

    /// If `port` is congested, something that becomes readable once it may no longer be.
    ///
    /// # Errors
    ///
    /// `ENOTCONN` if it is not bound.
    pub fn relief(&self, port: SocketAddr) -> io::Result<Option<Channel>> {
        let ([ours, theirs], port) = (Channel::pair()?, super::unicast(port)?);
        let is_congested = self.0.attached(|attachment| {
            attachment.session.ask(&Request::AwaitRelief, &[theirs.as_fd()])?;
            attachment.stays_congested(port)
        })?;
        Ok(is_congested.then_some(ours))
    }

    /// Takes what is next, sleeping until there is something. `None` waits for ever.
    ///
    /// # Errors
    ///
    /// `ETIMEDOUT`, and those of [`Self::look`].
    pub fn receive(
        &self,
        into: &mut [u8],
        limit: impl Into<Option<Duration>>,
    ) -> io::Result<Received> {
        let wait = Wait::new(limit.into());
        loop {
            if let Some(received) = self.look(&mut [IoSliceMut::new(into)], false)? {
                return Ok(received);
            }
            if !wait.spins() {
                self.rest()?;
                wait.sleep(self.as_fd(), PollFlags::IN)?;
            }
        }
    }

    /// Waits for a message, and discards whatever else comes first.
    ///
    /// # Errors
    ///
    /// Those of [`Self::look`].
    pub fn receive_message(&self, into: &mut [u8]) -> io::Result<Datagram> {
        loop {
            if let Received::Message(datagram) = self.receive(into, None)? {
                return Ok(datagram);
            }
        }
    }
}
