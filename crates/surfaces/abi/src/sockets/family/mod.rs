//! What the families that are reached through the C library's calls have in common.

pub(super) mod active;
pub(super) mod epoll;
pub(super) mod hidden;
mod message;
mod socket;
pub(super) mod table;

pub(super) use {message::*, socket::*};
