//! The one error type.

use std::io;
use std::path::PathBuf;

use crate::{Sense, Status};

/// The result of a call that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong. Messages may quote a peer's text as it came.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument is wrong. Nothing was done.
    #[error("{0}")]
    InvalidInput(String),
    /// A backing file cannot be used.
    #[error("cannot {action} {}: {source}", path.display())]
    File {
        /// What was being done.
        action: &'static str,
        /// The file.
        path: PathBuf,
        /// Why not.
        source: io::Error,
    },
    /// The target would not have the session.
    #[error("the target refused the login: {0}")]
    Refused(String),
    /// The peer broke the protocol. The session is over, unless only a command's result was wrong.
    #[error("protocol error: {0}")]
    Protocol(String),
    /// The target did not answer in time, and the session is over.
    #[error("the target does not answer")]
    TimedOut,
    /// The peer has hung up, or the session had ended before.
    #[error("the connection has ended")]
    Ended,
    /// A command did not succeed. The session goes on.
    #[error("the disk reports {}", sense.map_or(status.to_string(), |sense| sense.to_string()))]
    Command {
        /// Its status.
        status: Status,
        /// The reason for a CHECK CONDITION.
        sense: Option<Sense>,
    },
    /// The device or the connection failed.
    #[error(transparent)]
    Rdma(#[from] softverbs::Error),
    /// The process is out of threads or descriptors.
    #[error(transparent)]
    System(#[from] io::Error),
}

impl Error {
    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::InvalidInput(message.into())
    }

    pub(crate) fn protocol(message: impl Into<String>) -> Self {
        Self::Protocol(message.into())
    }
}

/// Fails with a protocol error unless the peer has kept a rule.
pub(crate) fn require(is_kept: bool, breach: &str) -> Result<()> {
    if is_kept { Ok(()) } else { Err(Error::protocol(breach)) }
}
