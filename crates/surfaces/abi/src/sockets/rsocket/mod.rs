//! rsockets, translated onto `softverbs-rsocket`. Each function has the contract of the socket call
//! that it is named after, which is also what its `unsafe` blocks rely on.

mod epoll;
mod options;
mod poll;
mod process;
mod socket;
pub(crate) mod table;
mod transfer;
mod wait;

use softverbs_rsocket::Error;

pub(crate) use self::{epoll::*, options::*, poll::*, socket::*, transfer::*};
use crate::errno::Errno;

impl From<Error> for Errno {
    fn from(error: Error) -> Self {
        match error {
            Error::WouldBlock => Self(libc::EAGAIN),
            Error::Socket(errno) => errno.into(),
            Error::Device(error) => error.into(),
            Error::Manager(error) => error.into(),
        }
    }
}
