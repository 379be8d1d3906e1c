//! The keeper: one small process per user and fabric, for the jobs that must outlive any program.
//!
//! It shares out each address's RoCE port, hands CM messages to the processes that they are for,
//! and says goodbye to the peers of a process that has died. It starts when a program first needs
//! the wire, ends soon after its last client, and is never on the data path. If it is killed, its
//! clients start another and tell it what they know.

mod admission;
mod client;
mod cm;
mod group;
pub(crate) mod message;
pub(crate) mod serve;
pub(crate) mod succession;

pub(crate) use crate::launch::{Task, launch};
pub(crate) use client::Client;
pub(crate) use group::holds;

/// The keeper's socket. The version keeps releases that would not understand each other apart.
fn socket_name(fabric: &str, user: u32) -> String {
    format!("softverbs/{fabric}/keeper/2/{user}")
}

fn own_socket_name(fabric: &str) -> String {
    socket_name(fabric, crate::os::user())
}
