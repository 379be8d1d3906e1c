//! The direct route: a Write or Read as one `process_vm_writev` or `process_vm_readv`.
//!
//! It is a short cut for when all is well. The owner publishes its keys, and a *gate* for each QP
//! that is ready. On any mismatch the initiator uses the ring instead, and the owner decides.

mod access;
mod gates;
mod initiator;
#[cfg(test)]
pub mod models;
mod owner;

pub use access::{Access, Accesses};
pub use initiator::{Grant, Requester};
pub use owner::Owner;
