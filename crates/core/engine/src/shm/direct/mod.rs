//! The direct route: a Write or Read as one `process_vm_writev` or `process_vm_readv`, or as a
//! plain copy if the target lies in memory that we allocated.
//!
//! It is a short cut for when all is well. The owner publishes its keys, and a *gate* for each QP
//! that is ready. On any mismatch the initiator uses the ring instead, and the owner decides.

mod access;
mod choice;
mod gates;
mod initiator;
#[cfg(test)]
pub mod models;
mod owner;

pub use access::{Access, Accesses};
pub use choice::Choice;
pub use initiator::{Grant, Means, Requester};
pub use owner::Owner;
