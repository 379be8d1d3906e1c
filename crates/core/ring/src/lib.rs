//! Rings that each carry the requests of one QP to its peer on this host, with no packets.
//!
//! The requester takes a ring from its [pool](Pool) for the peer's process, and offers it by a
//! [`Signal`]. It then writes a [`Descriptor`] for each request. The responder carries them out, and
//! stores its [`Progress`] in place of sending ACKs. The response to a Read or an atomic replaces the
//! request's payload.
//!
//! Every ring ends with its reader stopping. The progress is then final, and the reader never touches
//! the ring again, so that it can serve another QP.
//!
//! An [`End`] that has been busy is *watched*: polls of its CQ look at it. For any other, the peer
//! sends a doorbell through the ring of the two processes, which also wakes a sleeping process.

mod atomic;
pub mod data_area;
mod descriptor;
mod end;
#[doc(hidden)]
pub mod fuzz;
mod layout;
#[cfg(test)]
mod models;
mod pool;
mod read_ahead;
mod reader;
mod rest;
mod route_choice;
mod share;
mod signal;
mod split;
mod watch;
mod writer;

pub use descriptor::{Descriptor, Request};
pub use end::End;
pub use layout::{Progress, Rings};
pub use pool::{Lease, Pool};
pub use read_ahead::ReadAhead;
pub use reader::{Fragment, Reader};
pub use rest::Rest;
pub use route_choice::RouteChoice;
pub use share::{Outcome, Share, SharedCopy, Ticket};
pub use signal::{Offer, Peer, PeerProcess, RingIndex, Side, Signal};
pub use split::Split;
pub use watch::{RingOwner, WatchList, WatchLists};
pub use writer::{Awaited, Writer};
