//! The one error type.

use std::borrow::Cow;
use std::{fmt, io};

use crate::{Diagnosis, Rejection, Status};

/// The result of a call that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument or a setting is wrong, or the object is in the wrong state for the call.
    InvalidInput,
    /// There is no such device.
    NotFound,
    /// The device, its transport or the back end cannot do this.
    Unsupported,
    /// A queue has no room until completions are polled.
    QueueFull,
    /// Memory, or one of the device's resources, has run out.
    Exhausted,
    /// The time allowed ran out.
    TimedOut,
    /// Something else already listens on the address.
    AddressInUse,
    /// The address is not this device's, or there is no way to reach it.
    Unreachable,
    /// Nothing listens at the address, or the peer refused. See [`Error::rejection`].
    Rejected,
    /// A piece of work completed with this status.
    Work(Status),
    /// Anything else. An error of this kind may later get its own.
    Other,
}

/// A failure, with a message that says what was being done.
#[derive(Clone)]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: Message,
    rejection: Option<Rejection>,
    diagnosis: Option<Diagnosis>,
}

#[derive(Clone)]
enum Message {
    Text(Cow<'static, str>),
    /// A stream may meet this at every post, so it is put into words only when it is shown.
    QueueFull {
        depth: u32,
    },
}

impl Error {
    #[cold]
    pub(crate) fn new(kind: ErrorKind, message: impl Into<Cow<'static, str>>) -> Self {
        Self::of(kind, Message::Text(message.into()))
    }

    #[cold]
    pub(crate) fn full(depth: u32) -> Self {
        Self::of(ErrorKind::QueueFull, Message::QueueFull { depth })
    }

    fn of(kind: ErrorKind, message: Message) -> Self {
        Self(Box::new(Details { kind, message, rejection: None, diagnosis: None }))
    }

    pub(crate) fn invalid(message: impl Into<Cow<'static, str>>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    pub(crate) fn unsupported(message: impl Into<Cow<'static, str>>) -> Self {
        Self::new(ErrorKind::Unsupported, message)
    }

    /// Says what was being done.
    pub(crate) fn during(mut self, action: impl fmt::Display) -> Self {
        if let Message::Text(text) = &mut self.0.message {
            *text = format!("cannot {action}: {text}").into();
        }
        self
    }

    pub(crate) fn with_rejection(mut self, rejection: Rejection) -> Self {
        self.0.rejection = Some(rejection);
        self
    }

    pub(crate) fn with_diagnosis(mut self, diagnosis: Option<Diagnosis>) -> Self {
        self.0.diagnosis = diagnosis;
        self
    }

    pub(crate) fn os(error: impl Into<io::Error>) -> Self {
        let error = error.into();
        let kind = match error.raw_os_error().unwrap_or(0) {
            libc::EINVAL | libc::EFAULT => ErrorKind::InvalidInput,
            libc::ENOMEM | libc::EMFILE | libc::ENFILE => ErrorKind::Exhausted,
            libc::EOPNOTSUPP | libc::ENOSYS | libc::EPROTONOSUPPORT => ErrorKind::Unsupported,
            libc::EADDRINUSE => ErrorKind::AddressInUse,
            libc::ETIMEDOUT => ErrorKind::TimedOut,
            libc::ECONNREFUSED | libc::ECONNRESET => ErrorKind::Rejected,
            libc::EADDRNOTAVAIL | libc::ENETUNREACH | libc::EHOSTUNREACH | libc::ENODEV => {
                ErrorKind::Unreachable
            }
            _ => ErrorKind::Other,
        };
        Self::new(kind, error.to_string())
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Why work or a connection failed, if the device knows. It is part of the message.
    pub fn diagnosis(&self) -> Option<&Diagnosis> {
        self.0.diagnosis.as_ref()
    }

    /// What the peer said, if it refused a connection.
    pub fn rejection(&self) -> Option<&Rejection> {
        self.0.rejection.as_ref()
    }
}

/// Lets a failure say what was being done.
pub(crate) trait During<T> {
    fn during(self, action: impl fmt::Display) -> Result<T>;
}

impl<T> During<T> for Result<T> {
    #[inline]
    fn during(self, action: impl fmt::Display) -> Result<T> {
        self.map_err(|error| error.during(action))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0.message {
            Message::Text(text) => f.write_str(text)?,
            Message::QueueFull { depth } => {
                write!(f, "cannot post: the queue is full: it holds {depth} requests")?;
            }
        }
        self.diagnosis().map_or(Ok(()), |diagnosis| write!(f, " ({diagnosis})"))
    }
}

/// This is what `main` and `unwrap` print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error.kind() {
            ErrorKind::InvalidInput => io::ErrorKind::InvalidInput,
            ErrorKind::NotFound => io::ErrorKind::NotFound,
            ErrorKind::Unsupported => io::ErrorKind::Unsupported,
            ErrorKind::QueueFull => io::ErrorKind::WouldBlock,
            ErrorKind::Exhausted => io::ErrorKind::OutOfMemory,
            ErrorKind::TimedOut => io::ErrorKind::TimedOut,
            ErrorKind::AddressInUse => io::ErrorKind::AddrInUse,
            ErrorKind::Unreachable => io::ErrorKind::HostUnreachable,
            ErrorKind::Rejected => io::ErrorKind::ConnectionRefused,
            ErrorKind::Work(_) | ErrorKind::Other => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}
