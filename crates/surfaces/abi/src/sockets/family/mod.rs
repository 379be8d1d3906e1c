//! What the families that are reached through the C library's calls have in common.

pub(super) mod epoll;
pub(super) mod hidden;
pub(super) mod message;
pub(super) mod socket;
pub(super) mod table;
