//! XRC domains: the SRQs that a receive QP may serve.
//!
//! The processes that open one file are the *members* of its domain. Each keeps its own SRQs and
//! receive QPs, whose numbers begin with its slot, and serves calls about them on a thread that waits
//! for no other process. A receive QP runs its responder itself. For another member's SRQ, it takes
//! the receive, reaches the memory and adds the completion by such calls.

mod calls;
mod codec;
mod domain;
mod member;
mod opened;
mod server;
mod target;

pub use calls::fuzz;
pub use domain::{OpenMode, XrcDomain, XrcFiles, XrcMembership, XrcSrq};
pub use opened::{Observer, ReceiveQp};
pub use target::XrcTarget;
