//! Why an interface cannot start or go on.

use std::io;

/// The result of a call that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an interface cannot start or go on. What a peer does is never one of these.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A value is wrong, or does not suit the device.
    #[error("{0}")]
    Invalid(String),
    /// The machine lacks something, or withholds it.
    #[error("{0}")]
    Missing(String),
    /// The kernel has refused.
    #[error("cannot {action}: {source}")]
    Host {
        /// What was being done.
        action: String,
        /// The kernel's answer.
        source: io::Error,
    },
    /// The RDMA device has refused, or failed.
    #[error(transparent)]
    Device(#[from] softverbs::Error),
}

impl Error {
    pub(crate) fn host<E: Into<io::Error>>(action: impl Into<String>) -> impl FnOnce(E) -> Self {
        move |source| Self::Host { action: action.into(), source: source.into() }
    }
}

impl From<softverbs::PostError> for Error {
    fn from(refused: softverbs::PostError) -> Self {
        Self::Device(refused.into())
    }
}
