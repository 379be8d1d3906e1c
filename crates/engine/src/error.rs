//! Why a call failed, and the errno that C programs get for it.

use std::io;
use std::net::SocketAddr;

use softverbs_proto::verbs::{KeyError, ModifyError, PostError};

use crate::SettingsError;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(transparent)]
    Settings(#[from] SettingsError),
    #[error(transparent)]
    Post(#[from] PostError),
    #[error(transparent)]
    Modify(#[from] ModifyError),
    #[error("{what} is {value}, outside the range from {min} to {max}")]
    Range { what: &'static str, value: u64, min: u64, max: u64 },
    #[error("{0}")]
    Invalid(&'static str),
    #[error("{0}")]
    Forbidden(&'static str),
    #[error("{0}")]
    Busy(&'static str),
    #[error(transparent)]
    Key(#[from] KeyError),
    #[error("{0}")]
    Unsupported(&'static str),
    #[error("all {max} {what} are in use")]
    Exhausted { what: &'static str, max: u32 },
    #[error("the {len} bytes at {addr:#x} are not all mapped with the access asked for")]
    NotMapped { addr: usize, len: usize },
    #[error("the CQ has overrun")]
    Overrun,
    #[error("the handle was inherited through fork; open the device again")]
    Inherited,
    #[error(
        "cannot use RoCE on {address}: the UDP port is taken, by the kernel's rxe, another user or \
         another fabric; free it, or give both ends another with --udp-port"
    )]
    PortTaken { address: SocketAddr },
    #[error("cannot {action}: {source}")]
    Os { action: &'static str, source: io::Error },
}

impl Error {
    pub fn errno(&self) -> i32 {
        match self {
            Self::Post(PostError::Full { .. }) | Self::Exhausted { .. } => libc::ENOMEM,
            Self::Settings(_)
            | Self::Post(_)
            | Self::Modify(_)
            | Self::Range { .. }
            | Self::Invalid(_) => libc::EINVAL,
            Self::Unsupported(_) => libc::EOPNOTSUPP,
            Self::Forbidden(_) => libc::EPERM,
            Self::Busy(_) => libc::EBUSY,
            Self::Key(KeyError::Rights | KeyError::Domain) => libc::EPERM,
            Self::Key(KeyError::Unknown) => libc::ENOENT,
            Self::NotMapped { .. } | Self::Key(_) => libc::EFAULT,
            Self::Overrun => libc::EOVERFLOW,
            Self::PortTaken { .. } => libc::EADDRINUSE,
            Self::Inherited => libc::EACCES,
            Self::Os { source, .. } => source.raw_os_error().unwrap_or(libc::EIO),
        }
    }

    /// For `map_err` on a system call that was meant to `action`.
    pub(crate) fn os<E: Into<io::Error>>(action: &'static str) -> impl FnOnce(E) -> Self {
        move |source| Self::Os { action, source: source.into() }
    }
}

/// Refuses a `value` outside `min..=max`.
pub(crate) fn within(what: &'static str, value: u32, min: u32, max: u32) -> Result<u32> {
    if (min..=max).contains(&value) {
        Ok(value)
    } else {
        Err(Error::Range { what, value: value.into(), min: min.into(), max: max.into() })
    }
}
