//! How a work request has ended.

use std::fmt;

/// How a piece of work ended. After a failure, a reliable queue pair does no more work.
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
    /// A window could not be bound or invalidated.
    Window,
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
            Self::Window => "the window cannot be bound or invalidated",
            Self::RemoteInvalidRequest => "the peer found the request invalid",
            Self::RemoteAccess => "the peer's key does not allow it",
            Self::RemoteOperation => "the peer could not carry it out",
            Self::RetryExceeded => "the peer does not answer",
            Self::RnrRetryExceeded => "the peer has no receive posted",
            Self::Other => "the device reported an error",
        })
    }
}
