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
mod outbound;
mod record;
mod ring;
mod route;
mod trust;

use std::fmt;

use softverbs_proto::ib::{SendError, Shape};
use softverbs_proto::verbs::KeyError;
use softverbs_wire::Qpn;

pub(crate) use fabric::Fabric;
pub(crate) use outbound::Turn;
pub(crate) use route::LocalRoute;

use crate::limits::MAX_PROCESSES;

pub(crate) const SHAPE: Shape = Shape::Lossless { burst: ring::MAX_BURST };

/// A process's place in its fabric: from 1 to [`MAX_PROCESSES`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Slot(u8);

impl Slot {
    pub fn new(number: u8) -> Option<Self> {
        (1..=MAX_PROCESSES).contains(&number).then_some(Self(number))
    }

    /// The slot of the process that would own this QP.
    #[inline]
    pub fn of_qp(qpn: Qpn) -> Option<Self> {
        Self::new((qpn.get() >> 16) as u8)
    }

    pub fn get(self) -> u8 {
        self.0
    }

    pub fn qpn(self, low_bits: u16) -> Qpn {
        Qpn::new(u32::from(self.0) << 16 | u32::from(low_bits))
    }
}

impl fmt::Display for Slot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Sends a packet to nobody. Its payload is still read, since a bad key is an error even then.
#[cold]
pub(crate) fn discard_payload(
    len: u32,
    fill: impl FnOnce(&mut [u8]) -> Result<(), KeyError>,
) -> Result<(), SendError> {
    fill(&mut vec![0; len as usize]).map_err(SendError::Key)
}
