//! The devices `/dev/infiniband/umad*` of InfiniBand ports.
//!
//! A keeper does on each host what Linux and the adapter's firmware would: it holds the agents of
//! all programs, answers for the node, and exchanges MADs with other hosts' keepers. A
//! [`Descriptor`] is a connection to it, and has no state of its own.

mod call;
mod descriptor;
mod failure;
mod keeper;
mod user_mad;

pub use descriptor::{Attendance, Descriptor};
pub use failure::Failure;
#[doc(hidden)]
pub use keeper::fuzz;
pub use user_mad::argument_len;
