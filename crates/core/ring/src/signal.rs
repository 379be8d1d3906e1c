//! What the two ends of a ring tell each other, in order with their packets.

use std::sync::Arc;

use softverbs_wire::{Mtu, Psn, Qpn};

use crate::data_area::Lap;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Reader,
    Writer,
}

/// A ring's place in its pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RingIndex(pub u8);

/// The requests from `psn` on come by a ring. It names all that a packet's header would.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offer {
    pub ring: RingIndex,
    pub lap: Lap,
    pub source: Qpn,
    pub psn: Psn,
    pub mtu: Mtu,
    pub path: u16,
    pub pkey: u16,
    pub service_level: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    Offer(Offer),
    /// This side of the QP has something to look at.
    Doorbell(Side),
    /// No more cells will be written.
    Close(RingIndex),
}

impl Signal {
    pub const LEN: usize = 16;

    pub fn encode(&self) -> [u8; Self::LEN] {
        let words = match *self {
            Self::Offer(Offer { ring, lap, source, psn, mtu, path, pkey, service_level }) => [
                u32::from(ring.0) << 8 | u32::from(path) << 16,
                source.get() | u32::from(lap == Lap::Long) << 24,
                psn.get() | u32::from(mtu.code()) << 24,
                u32::from(pkey) | u32::from(service_level) << 16,
            ],
            Self::Close(ring) => [1 | u32::from(ring.0) << 8, 0, 0, 0],
            Self::Doorbell(side) => [2 + side as u32, 0, 0, 0],
        };
        zerocopy::transmute!(words)
    }

    pub fn parse(bytes: [u8; Self::LEN]) -> Option<Self> {
        let [first, source, last, subnet]: [u32; 4] = zerocopy::transmute!(bytes);
        let ring = RingIndex((first >> 8) as u8);
        Some(match first as u8 {
            0 => Self::Offer(Offer {
                ring,
                lap: if source >> 24 == 0 { Lap::Short } else { Lap::Long },
                source: Qpn::new(source),
                psn: Psn::new(last),
                mtu: Mtu::from_code(last >> 24)?,
                path: (first >> 16) as u16,
                pkey: subnet as u16,
                service_level: (subnet >> 16) as u8 & 0x0f,
            }),
            1 => Self::Close(ring),
            2 => Self::Doorbell(Side::Reader),
            3 => Self::Doorbell(Side::Writer),
            _ => return None,
        })
    }
}

/// The process at the other end.
pub trait PeerProcess: Send + Sync {
    fn signal(&self, to: Qpn, signal: Signal);

    /// Whether it is known to have ended. Unless `asks_kernel`, the knowledge may be a moment old.
    fn has_ended(&self, asks_kernel: bool) -> bool;
}

/// The QP at the other end.
pub struct Peer {
    pub process: Arc<dyn PeerProcess>,
    pub qpn: Qpn,
}

impl Peer {
    #[cold]
    pub fn signal(&self, signal: Signal) {
        self.process.signal(self.qpn, signal);
    }
}
