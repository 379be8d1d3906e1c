//! The keeper: one small process per user and fabric, for the jobs that must outlive any program.
//!
//! It shares out each address's RoCE port, hands CM messages to the processes that they are for,
//! answers for one that is stopped, and tells the peers of one that has died. It starts when a program first needs
//! the wire, ends soon after its last client, and is never on the data path. If it is killed, its
//! clients start another and tell it what they know.

pub mod admission;
mod cm;
mod group;
mod launch;
pub mod message;
mod serve;
mod succession;

pub use group::has_sockets;
pub(crate) use group::holds;
pub use launch::{launch, launch_successor};
