//! Work requests, each of which owns its buffer.

use std::fmt;

use crate::{Buffer, Error, RemoteRegion, Result};

/// The size of the word that an atomic operation works on.
pub(crate) const ATOMIC_LEN: usize = 8;

/// What a piece of work does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Operation {
    /// See [`Work::receive`].
    Receive,
    /// See [`Work::send`].
    Send,
    /// See [`Work::write`].
    Write,
    /// See [`Work::read`].
    Read,
    /// See [`Work::fetch_add`].
    FetchAdd,
    /// See [`Work::compare_swap`].
    CompareSwap,
}

/// An operation with its arguments.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Action {
    Receive,
    Send,
    Write(RemoteRegion),
    Read(RemoteRegion),
    FetchAdd { at: RemoteRegion, add: u64 },
    CompareSwap { at: RemoteRegion, expected: u64, new: u64 },
}

impl Action {
    pub fn operation(self) -> Operation {
        match self {
            Self::Receive => Operation::Receive,
            Self::Send => Operation::Send,
            Self::Write(_) => Operation::Write,
            Self::Read(_) => Operation::Read,
            Self::FetchAdd { .. } => Operation::FetchAdd,
            Self::CompareSwap { .. } => Operation::CompareSwap,
        }
    }
}

/// One request for [`RcQueuePair::post`](crate::RcQueuePair::post). Each gets a
/// [`Completion`](crate::Completion), which returns its buffer.
#[derive(Debug)]
#[must_use = "work does nothing until it is posted"]
pub struct Work {
    pub(crate) id: u64,
    pub(crate) action: Action,
    pub(crate) buffer: Buffer,
}

impl Work {
    fn new(action: Action, buffer: Buffer) -> Self {
        Self { id: 0, action, buffer }
    }

    /// Takes the peer's next Send, which may be as long as the buffer's capacity.
    pub fn receive(buffer: Buffer) -> Self {
        Self::new(Action::Receive, buffer)
    }

    /// Sends the buffer as one message, waiting if the peer has no receive posted.
    pub fn send(buffer: Buffer) -> Self {
        Self::new(Action::Send, buffer)
    }

    /// Writes the buffer to the start of `to`.
    pub fn write(buffer: Buffer, to: RemoteRegion) -> Self {
        Self::new(Action::Write(to), buffer)
    }

    /// Fills the buffer, up to its length, from the start of `from`.
    pub fn read(buffer: Buffer, from: RemoteRegion) -> Self {
        Self::new(Action::Read(from), buffer)
    }

    /// Adds to the aligned 64-bit word at the start of `at`, wrapping. The buffer needs a capacity
    /// of 8 bytes, and [`Completion::fetched`](crate::Completion::fetched) gives the old value.
    pub fn fetch_add(buffer: Buffer, at: RemoteRegion, add: u64) -> Self {
        Self::new(Action::FetchAdd { at, add }, buffer)
    }

    /// Sets the word to `new` if it holds `expected`. Otherwise like [`Self::fetch_add`].
    pub fn compare_swap(buffer: Buffer, at: RemoteRegion, expected: u64, new: u64) -> Self {
        Self::new(Action::CompareSwap { at, expected, new }, buffer)
    }

    /// Sets the number that its completion reports. The default is 0.
    pub fn with_id(self, id: u64) -> Self {
        Self { id, ..self }
    }

    /// Gives up the work and returns its buffer.
    pub fn into_buffer(self) -> Buffer {
        self.buffer
    }

    /// How many bytes of the buffer the device is to use, if both sides have room for them.
    pub(crate) fn extent(&self) -> Result<usize> {
        let (len, remote) = match self.action {
            Action::Receive => return Ok(self.buffer.capacity()),
            Action::Send => return Ok(self.buffer.len()),
            Action::Write(remote) | Action::Read(remote) => (self.buffer.len(), remote),
            Action::FetchAdd { at, .. } | Action::CompareSwap { at, .. } => {
                if self.buffer.capacity() < ATOMIC_LEN
                    || !at.address().is_multiple_of(ATOMIC_LEN as u64)
                {
                    return Err(Error::invalid(
                        "an atomic needs an 8-byte buffer and an aligned word",
                    ));
                }
                (ATOMIC_LEN, at)
            }
        };
        if len as u64 > remote.len() {
            let room = remote.len();
            return Err(Error::invalid(format!("{len} bytes overrun a remote region of {room}")));
        }
        Ok(len)
    }
}

/// Work that could not be posted, and why. It converts to [`Error`], so `?` works.
#[derive(Debug)]
pub struct PostError(Box<(Error, Work)>);

impl PostError {
    pub(crate) fn new(error: Error, work: Work) -> Self {
        Self(Box::new((error, work)))
    }

    /// Why it was not posted.
    pub fn error(&self) -> &Error {
        &self.0.0
    }

    /// The work, unchanged, for posting again.
    pub fn into_work(self) -> Work {
        self.0.1
    }
}

impl fmt::Display for PostError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error().fmt(f)
    }
}

impl std::error::Error for PostError {}

impl From<PostError> for Error {
    fn from(refused: PostError) -> Self {
        refused.0.0
    }
}
