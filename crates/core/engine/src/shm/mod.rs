//! The link between processes of one host.
//!
//! Each process claims a *slot*, the top byte of its QP numbers, by binding a socket's name. To
//! send to a slot it makes a ring and passes it over a connection to that name. The ring carries
//! the packets that the wire would, joined into bursts, so the same transport checks them. The
//! connection carries wake-ups, and reports the peer's death by hanging up.
//!
//! Between processes that trust each other, Writes and Reads may bypass the ring: see [`direct`].

mod direct;
mod fabric;
mod inbound;
mod initiators;
#[cfg(test)]
pub(crate) mod models;
mod outbound;
pub(crate) mod record;
pub(crate) mod ring;
mod route;
mod trim;
pub(crate) mod trust;

use softverbs_proto::ib::{SendError, Shape};
use softverbs_proto::verbs::KeyError;
use softverbs_volatile::VolatileSliceMut;

pub(crate) use fabric::Fabric;
pub(crate) use outbound::Turn;
pub(crate) use route::LocalRoute;
pub(crate) use softverbs_proto::cm::Slot;

pub(crate) const SHAPE: Shape = Shape::Lossless { burst: ring::MAX_BURST };

/// While faults strike packets, they go one by one and are resent as on the wire.
pub(crate) const LOSSY_SHAPE: Shape = Shape::Lossy { window: 1 << 20 };

/// Sends a packet to nobody. Its payload is still read, since a bad key is an error even then.
#[cold]
pub(crate) fn discard_payload(
    len: u32,
    fill: impl FnOnce(VolatileSliceMut<'_>) -> Result<(), KeyError>,
) -> Result<(), SendError> {
    fill(vec![0; len as usize].as_mut_slice().into()).map_err(SendError::Key)
}
