//! The direct route: a Write or Read as one `process_vm_writev` or `process_vm_readv`, or as a
//! plain copy if the target lies in memory that we allocated.
//!
//! The owner of the memory publishes its keys and the attributes of each QP that is ready. The
//! initiator checks a request against them, and on any mismatch sends it through the ring instead.

pub(crate) mod access;
mod copy;
mod initiator;
mod mapped;
mod owner;
pub(crate) mod qps;

pub use access::{DirectAccess, DirectAccesses};
pub use copy::DirectCopy;
pub use initiator::{Grant, Means, Requester, Target};
pub use mapped::MappedRegion;
pub use owner::Owner;
