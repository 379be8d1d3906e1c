//! Reliable connected queue pairs.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::completion::Shared;
use crate::work::Action;
use crate::{
    CompletionQueue, ConnectOptions, ConnectRequest, Error, Peer, PostError, ProtectionDomain,
    Result, Work, backend,
};

/// How much work a queue pair holds at once. Work counts until its completion is polled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueSizes {
    /// Sends, Writes, Reads and atomics together.
    pub sends: u32,
    /// Receives.
    pub receives: u32,
}

impl QueueSizes {
    /// Room for at least this much of each.
    pub const fn new(sends: u32, receives: u32) -> Self {
        Self { sends, receives }
    }
}

/// A queue pair's stake in its completion queues. Dropping it frees the buffers left there.
struct Stake {
    owner: u64,
    sends: Arc<Shared>,
    receives: Arc<Shared>,
}

impl Drop for Stake {
    fn drop(&mut self) {
        self.sends.release(self.owner);
        self.receives.release(self.owner);
    }
}

/// One end of a reliable connection.
///
/// Receives may be posted as soon as it exists, and other work once it is connected. Dropping it
/// ends the connection and discards its work, buffers and completions not yet polled included.
pub struct RcQueuePair {
    // Declared before `stake`, so that the device has let go of the buffers before they are freed.
    raw: backend::QueuePair,
    stake: Stake,
    domain: ProtectionDomain,
}

impl RcQueuePair {
    pub(crate) fn new(
        domain: &ProtectionDomain,
        CompletionQueue(sends): &CompletionQueue,
        CompletionQueue(receives): &CompletionQueue,
        sizes: QueueSizes,
    ) -> Result<Self> {
        static OWNERS: AtomicU64 = AtomicU64::new(0);
        if [sends, receives].iter().any(|queue| !Arc::ptr_eq(&queue.device.0, &domain.0.device.0)) {
            return Err(Error::invalid("the completion queue belongs to another open device"));
        }
        let raw = domain.0.raw.create_queue_pair(&sends.raw, &receives.raw, sizes)?;
        let owner = OWNERS.fetch_add(1, Ordering::Relaxed);
        let stake = Stake { owner, sends: sends.clone(), receives: receives.clone() };
        Ok(Self { raw, stake, domain: domain.clone() })
    }

    /// Connects to a listener, and waits until the connection is established.
    ///
    /// # Errors
    ///
    /// [`Rejected`](crate::ErrorKind::Rejected), [`Unreachable`](crate::ErrorKind::Unreachable) or
    /// [`TimedOut`](crate::ErrorKind::TimedOut), after which a new attempt needs a new queue pair.
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if it was connected before, or an option
    /// is out of range.
    pub fn connect(&mut self, address: SocketAddr, options: &ConnectOptions) -> Result<Peer> {
        self.raw.connect(address, options)
    }

    /// Accepts a request, and waits until the connection is established.
    ///
    /// # Errors
    ///
    /// Those of [`Self::connect`].
    pub fn accept(&mut self, request: ConnectRequest, options: &ConnectOptions) -> Result<Peer> {
        self.raw.accept(request.raw, &request.peer, options)?;
        Ok(request.peer)
    }

    /// Ends the connection. Unfinished work completes as [`Flushed`](crate::Status::Flushed),
    /// which is how its buffers come back.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if it was never connected.
    pub fn disconnect(&self) -> Result<()> {
        self.raw.disconnect()
    }

    /// Whether the connection is up, as far as this side knows.
    ///
    /// When the peer disconnects or exits, posted receives may stay posted until this is called.
    /// It then flushes them as [`Self::disconnect`] does.
    pub fn is_connected(&self) -> bool {
        self.raw.is_connected()
    }

    /// Starts a piece of work. Receives complete in the order of posting, and so does other work.
    ///
    /// # Errors
    ///
    /// [`QueueFull`](crate::ErrorKind::QueueFull); or
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if it is not yet connected, the buffer is
    /// of another domain, or the remote range is too short. The error holds the work.
    pub fn post(&self, work: Work) -> Result<(), PostError> {
        let span = match work.extent() {
            Ok(len) if Arc::ptr_eq(&work.buffer.domain().0, &self.domain.0) => {
                work.buffer.span(len)
            }
            Ok(_) => {
                let error = Error::invalid("the buffer belongs to another protection domain");
                return Err(PostError::new(error, work));
            }
            Err(error) => return Err(PostError::new(error, work)),
        };
        let action = work.action;
        let Stake { owner, sends, receives } = &self.stake;
        let queue = if matches!(action, Action::Receive) { receives } else { sends };
        // SAFETY: the queue keeps the buffer out of reach until this ticket completes or `raw` has
        // been dropped.
        queue.admit(*owner, work, |ticket| unsafe { self.raw.post(ticket, action, span) })
    }
}

impl fmt::Debug for RcQueuePair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RcQueuePair").finish_non_exhaustive()
    }
}
