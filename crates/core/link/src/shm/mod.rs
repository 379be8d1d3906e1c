//! The link between processes of one host.
//!
//! Each process claims a *slot*, the top byte of its QP numbers, by binding a socket's name. To
//! send to a slot it makes a ring and passes it over a connection to that name. The ring carries
//! the packets that the wire would, joined into bursts, so the same transport checks them. The
//! connection carries wake-ups, and reports the peer's death by hanging up.
//!
//! Between processes that trust each other, Writes and Reads may bypass the ring: see
//! [`softverbs_memory::direct`].

mod fabric;
#[doc(hidden)]
pub mod fuzz;
mod inbound;
mod initiators;
mod mapped;
#[cfg(test)]
pub(crate) mod models;
mod multicast;
mod outbound;
mod peer_memory;
mod receiver;
mod record;
mod ring;
mod route;
mod trim;

use softverbs_proto::ib::Shape;

pub use fabric::Fabric;
pub use inbound::{Arrival, Run};
pub use mapped::MappedRoute;
pub(crate) use multicast::LocalMembership;
pub(crate) use outbound::{Turn, discard_payload};
pub use peer_memory::PeerMemory;
pub use receiver::{Message, Receiver};
pub(crate) use route::LARGE;
pub use route::LocalRoute;

pub(crate) const SHAPE: Shape = Shape::Lossless { burst: ring::MAX_BURST };

/// While faults are injected into packets, they go one by one and are resent as on the wire.
pub(crate) const LOSSY_SHAPE: Shape = Shape::Lossy { window: 1 << 20 };
