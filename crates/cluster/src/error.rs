//! What can go wrong. An error may have to travel from a process in the cluster to its client.

use std::fmt::Display;
use std::io;

use serde::{Deserialize, Serialize};

use crate::denial::Denial;
use crate::layout::Host;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error, Serialize, Deserialize)]
pub enum Error {
    /// This machine does not let the user make a cluster.
    #[error("{}; {}", .0.cause, .0.fix)]
    Denied(Denial),
    #[error("cannot {action}: {reason}")]
    System { action: String, reason: String, errno: Option<i32> },
    #[error("{0} is off; `softverbs host start {0}` starts it")]
    Off(Host),
    /// A job's program could not be run, for the reason with this number.
    #[error("{}", io::Error::from_raw_os_error(*.0))]
    Exec(i32),
    /// The request cannot be met, and this says why.
    #[error("{0}")]
    Refused(String),
}

pub(crate) trait Context<T> {
    /// Says what was being done, in words that can follow "cannot".
    fn to(self, action: impl Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for std::result::Result<T, E> {
    fn to(self, action: impl Display) -> Result<T> {
        self.map_err(Into::into).map_err(|error| Error::System {
            action: action.to_string(),
            reason: error.to_string(),
            errno: error.raw_os_error(),
        })
    }
}
