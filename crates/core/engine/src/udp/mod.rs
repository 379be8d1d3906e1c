//! RoCEv2 over unprivileged UDP sockets.
//!
//! All of an address's traffic arrives on one port, which the [keeper](crate::keeper) shares out
//! so that each process has a socket that receives exactly its own QPs' packets. Packets leave
//! through other sockets, in batches.

mod acks;
mod batch;
mod endpoint;
mod group;
mod inbox;
mod link;
mod peers;
mod pending;
mod route;
mod socket;

pub(crate) use batch::Batch;
pub(crate) use endpoint::Endpoint;
pub(crate) use inbox::{Arrival, Inbox};
pub(crate) use link::{DEFAULT_HOP_LIMIT, Outgoing, Path, Senders, Wire};
pub(crate) use pending::PendingResponses;
pub(crate) use route::WireRoute;
pub use socket::BUFFER_BYTES;
pub(crate) use socket::{Binding, FIRST_SOURCE_PORT, set_option};
