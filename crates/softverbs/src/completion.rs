//! Completion queues, which hold the buffers of work in flight and hand them back.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use slab::Slab;

use crate::backend::{self, Deadline};
use crate::work::ATOMIC_LEN;
use crate::{Buffer, Device, Error, ErrorKind, Operation, PostError, Result, Work};

/// How a piece of work ended. After any failure its queue pair does no more work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Status {
    /// It was done.
    Success,
    /// It was abandoned, because the queue pair had failed or been disconnected.
    Flushed,
    /// The message was longer than the receive.
    LocalLength,
    /// The device could not use the local memory.
    LocalProtection,
    /// The peer found the request invalid, as when a Send is longer than its receive.
    RemoteInvalidRequest,
    /// The peer's key is dead, or does not allow this operation on this range.
    RemoteAccess,
    /// The peer could not carry out a valid request.
    RemoteOperation,
    /// The peer did not answer.
    RetryExceeded,
    /// The peer kept having no receive posted.
    RnrRetryExceeded,
    /// A failure that has no name here. It may later get its own.
    Other,
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Success => "success",
            Self::Flushed => "the connection has ended",
            Self::LocalLength => "the message is longer than the receive",
            Self::LocalProtection => "the local memory cannot be used",
            Self::RemoteInvalidRequest => "the peer found the request invalid",
            Self::RemoteAccess => "the peer's key does not allow it",
            Self::RemoteOperation => "the peer could not carry it out",
            Self::RetryExceeded => "the peer does not answer",
            Self::RnrRetryExceeded => "the peer has no receive posted",
            Self::Other => "the device reported an error",
        })
    }
}

/// The end of a piece of [`Work`], with its buffer.
#[derive(Debug)]
#[must_use = "the work may have failed"]
pub struct Completion {
    work: Work,
    status: Status,
}

impl Completion {
    /// The number given to [`Work::with_id`].
    pub fn id(&self) -> u64 {
        self.work.id
    }

    /// What the work was.
    pub fn operation(&self) -> Operation {
        self.work.action.operation()
    }

    /// How it ended.
    pub fn status(&self) -> Status {
        self.status
    }

    /// The value that a successful atomic operation found in the remote word.
    pub fn fetched(&self) -> Option<u64> {
        let word = self.work.buffer.first_chunk().copied().map(u64::from_ne_bytes);
        word.filter(|_| self.status == Status::Success && self.is_atomic())
    }

    fn is_atomic(&self) -> bool {
        matches!(self.operation(), Operation::FetchAdd | Operation::CompareSwap)
    }

    /// The buffer, however the work ended. After a failure it may hold part of the data.
    pub fn into_buffer(self) -> Buffer {
        self.work.buffer
    }

    /// The buffer, if the work succeeded.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Work`] with the status.
    pub fn into_result(self) -> Result<Buffer> {
        match self.status {
            Status::Success => Ok(self.into_buffer()),
            status => {
                let message = format!("a {:?} failed: {status}", self.operation());
                Err(Error::new(ErrorKind::Work(status), message))
            }
        }
    }
}

struct InFlight {
    /// The id by which the device knows it: a serial number above its slot in the ledger. The
    /// serial number keeps a dropped queue pair's completion from releasing the slot's next work.
    ticket: u64,
    owner: u64,
    work: Work,
}

#[derive(Default)]
struct Ledger {
    slots: Slab<InFlight>,
    serial: u64,
}

/// The bits of a ticket that hold the slot.
const SLOT_BITS: u32 = 24;

fn slot(ticket: u64) -> usize {
    (ticket % (1 << SLOT_BITS)) as usize
}

/// What a completion queue shares with its queue pairs, which keep it alive.
pub(crate) struct Shared {
    pub raw: backend::Queue,
    ledger: Mutex<Ledger>,
    capacity: usize,
    pub device: Device,
}

impl Shared {
    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Keeps `work` until its completion, if `post` accepts it under the ticket that it is given.
    pub fn admit(
        &self,
        owner: u64,
        work: Work,
        post: impl FnOnce(u64) -> Result<()>,
    ) -> Result<(), PostError> {
        let mut ledger = self.ledger();
        if ledger.slots.len() >= self.capacity {
            let error = Error::new(ErrorKind::QueueFull, "the completion queue is full");
            return Err(PostError::new(error, work));
        }
        ledger.serial += 1;
        let ticket = ledger.serial << SLOT_BITS | ledger.slots.vacant_key() as u64;
        // Entered first, so that not even a panic in `post` frees a buffer that the device has.
        ledger.slots.insert(InFlight { ticket, owner, work });
        post(ticket).map_err(|error| PostError::new(error, ledger.slots.remove(slot(ticket)).work))
    }

    /// Frees the buffers of a queue pair that no longer exists.
    pub fn release(&self, owner: u64) {
        self.ledger().slots.retain(|_, entry| entry.owner != owner);
    }

    fn redeem(&self, outcome: &backend::Outcome) -> Option<Completion> {
        let mut ledger = self.ledger();
        ledger.slots.get(slot(outcome.ticket)).filter(|entry| entry.ticket == outcome.ticket)?;
        let work = ledger.slots.remove(slot(outcome.ticket)).work;
        drop(ledger);

        let mut completion = Completion { work, status: outcome.status };
        if completion.operation() == Operation::Receive {
            completion.work.buffer.set_len(outcome.received);
        } else if completion.is_atomic() {
            completion.work.buffer.set_len(ATOMIC_LEN);
        }
        Some(completion)
    }
}

/// Where the completions of one or more queue pairs arrive.
///
/// Work is refused while the queue has no room for its completion, so polling late loses nothing.
pub struct CompletionQueue(pub(crate) Arc<Shared>);

impl CompletionQueue {
    pub(crate) fn new(device: &Device, capacity: u32) -> Result<Self> {
        if !(1..=1 << SLOT_BITS).contains(&capacity) {
            return Err(Error::invalid(format!(
                "a completion queue cannot hold {capacity} entries"
            )));
        }
        Ok(Self(Arc::new(Shared {
            raw: device.0.create_queue(capacity)?,
            ledger: Mutex::default(),
            capacity: capacity as usize,
            device: device.clone(),
        })))
    }

    /// Takes the oldest completion, if there is one. It never waits.
    ///
    /// # Errors
    ///
    /// If the queue itself has failed. Failed work is reported by its [`Completion`].
    pub fn poll(&self) -> Result<Option<Completion>> {
        while let Some(outcome) = self.0.raw.poll()? {
            if let Some(completion) = self.0.redeem(&outcome) {
                return Ok(Some(completion));
            }
        }
        Ok(None)
    }

    /// Takes the oldest completion, sleeping until there is one. `None` waits for ever.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::TimedOut`], and those of [`Self::poll`].
    pub fn wait(&mut self, timeout: Option<Duration>) -> Result<Completion> {
        let deadline = Deadline::after(timeout);
        loop {
            if let Some(completion) = self.poll()? {
                return Ok(completion);
            }
            // A completion that came just before arming raises no event, so look once more.
            self.0.raw.arm()?;
            if let Some(completion) = self.poll()? {
                return Ok(completion);
            }
            self.0.raw.sleep(deadline)?;
        }
    }
}

impl fmt::Debug for CompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompletionQueue")
            .field("capacity", &self.0.capacity)
            .finish_non_exhaustive()
    }
}
