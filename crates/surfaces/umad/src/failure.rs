//! Why a call on the device fails.

use std::borrow::Cow;

use rustix::io::Errno;
use softverbs_mad::Refusal;

#[derive(Debug)]
pub struct Failure {
    pub errno: Errno,
    /// For `--explain`. It is empty if the number says all.
    pub reason: Cow<'static, str>,
}

pub type Result<T> = std::result::Result<T, Failure>;

impl Failure {
    pub(crate) fn new(errno: Errno, reason: &'static str) -> Self {
        Self { errno, reason: reason.into() }
    }

    pub(crate) fn invalid(reason: &'static str) -> Self {
        Self::new(Errno::INVAL, reason)
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Invalid(reason) => Self::invalid(reason),
            Refusal::NoRoom(reason) => Self::new(Errno::NOMEM, reason),
        }
    }
}

/// To a program, a keeper that has been killed is a device that has been removed.
impl From<Errno> for Failure {
    fn from(errno: Errno) -> Self {
        match errno {
            Errno::PIPE | Errno::CONNRESET => {
                Self::new(Errno::IO, "the management keeper has ended")
            }
            Errno::TIMEDOUT => Self::new(Errno::IO, "the management keeper does not answer"),
            _ => Self::new(errno, ""),
        }
    }
}
