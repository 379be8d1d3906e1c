//! The one error type.

use std::borrow::Cow;
use std::{fmt, io};

use crate::Status;

/// The result of a call that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument or a setting is wrong, or the object is in the wrong state for the call.
    InvalidInput,
    /// There is no such device.
    NotFound,
    /// A queue has no room until completions are polled.
    QueueFull,
    /// The time allowed ran out.
    TimedOut,
    /// Something else already listens on the address.
    AddressInUse,
    /// The address is not this device's, or there is no way to reach it.
    Unreachable,
    /// Nothing listens at the address, or the listener refused.
    Rejected,
    /// A piece of work completed with this status.
    Work(Status),
    /// Anything else, such as a lack of memory. An error of this kind may later get its own.
    Other,
}

/// A failure, with a message that says what was being done.
#[derive(Debug)]
pub struct Error {
    kind: ErrorKind,
    message: Cow<'static, str>,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<Cow<'static, str>>) -> Self {
        Self { kind, message: message.into() }
    }

    pub(crate) fn invalid(message: impl Into<Cow<'static, str>>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error.kind {
            ErrorKind::InvalidInput => io::ErrorKind::InvalidInput,
            ErrorKind::NotFound => io::ErrorKind::NotFound,
            ErrorKind::QueueFull => io::ErrorKind::WouldBlock,
            ErrorKind::TimedOut => io::ErrorKind::TimedOut,
            ErrorKind::AddressInUse => io::ErrorKind::AddrInUse,
            ErrorKind::Unreachable => io::ErrorKind::HostUnreachable,
            ErrorKind::Rejected => io::ErrorKind::ConnectionRefused,
            ErrorKind::Work(_) | ErrorKind::Other => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}
