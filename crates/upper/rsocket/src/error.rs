//! Why a call on a socket failed.

use rustix::io::Errno;
use softverbs_engine::{self as engine, cm};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the call would block")]
    WouldBlock,
    /// What a kernel socket would say in the same state.
    #[error(transparent)]
    Socket(Errno),
    #[error(transparent)]
    Device(#[from] engine::Error),
    #[error(transparent)]
    Manager(#[from] cm::Error),
}

impl From<Errno> for Error {
    fn from(errno: Errno) -> Self {
        if errno == Errno::AGAIN { Self::WouldBlock } else { Self::Socket(errno) }
    }
}

impl From<engine::verbs::PostError> for Error {
    fn from(error: engine::verbs::PostError) -> Self {
        Self::Device(error.into())
    }
}
