//! What either half of a QP keeps for [selective repair](super::repair).

use std::collections::VecDeque;

use softverbs_wire::roce::{Body, Header};
use softverbs_wire::{Mtu, Psn, crc32};

use crate::ib::Packet;

/// The most that is kept, which is as much as a requester has in flight.
const KEPT_BYTES: u32 = 1 << 20;

#[derive(Debug)]
pub(super) struct Kept {
    header: Header,
    payload: Box<[u8]>,
}

impl Kept {
    pub fn packet(&self) -> Packet<'_> {
        let payload = self.payload[..].into();
        Packet { header: self.header, payload, burst_mtu: None, envelope: None }
    }
}

/// The packets that came beyond a gap, in order.
#[derive(Debug, Default)]
pub(super) struct Early(VecDeque<Kept>);

impl Early {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub fn clear(&mut self) {
        if self.0.capacity() > 0 {
            *self = Self::default();
        }
    }

    pub fn first(&self) -> Option<Psn> {
        self.0.front().map(|kept| kept.header.psn)
    }

    /// The PSN that follows those of the newest packet.
    pub fn end(&self, mtu: Mtu) -> Option<Psn> {
        let Header { psn, body, .. } = self.0.back()?.header;
        Some(psn + if let Body::ReadRequest(reth) = body { mtu.packets(reth.len) } else { 1 })
    }

    /// Keeps a packet that lies beyond `expected`, if it may and can.
    pub fn keep(&mut self, packet: &Packet<'_>, expected: Psn, mtu: Mtu) -> bool {
        let (header, ahead) = (packet.header, packet.header.psn.since(expected));
        let may = header.selective
            && packet.burst_mtu.is_none()
            && packet.payload.len() <= mtu.bytes() as usize
            && ahead <= mtu.packets(KEPT_BYTES);
        let place = |kept: &Kept| kept.header.psn.since(expected);
        let kept = || Kept { header, payload: packet.payload.to_vec().into() };
        if may && self.0.back().is_none_or(|newest| place(newest) < ahead) {
            self.0.push_back(kept());
        } else if may && let Err(index) = self.0.binary_search_by_key(&ahead, place) {
            self.0.insert(index, kept());
        }
        may
    }

    /// The packet with PSN `expected`, if it is here. Earlier ones are of no more use.
    pub fn take(&mut self, expected: Psn) -> Option<Kept> {
        while self.0.pop_front_if(|kept| kept.header.psn - expected < 0).is_some() {}
        self.0.pop_front_if(|kept| kept.header.psn == expected)
    }
}

/// The checksums of a responder's newest Read responses.
///
/// A repeated Read reads again. If the memory has changed meanwhile, the requester must not join the
/// new bytes to older ones of a later Read, or the two would seem to have run in the wrong order.
#[derive(Debug, Default)]
pub(super) struct Digests {
    sums: VecDeque<(Psn, u32)>,
    /// Holds the payload in hand, which must not change between its checksum and its sending.
    pub payload: Vec<u8>,
}

impl Digests {
    /// The payload has been sent for the first time, with `psn`.
    pub fn record(&mut self, psn: Psn, mtu: Mtu) {
        let is_old = |(old, _): &mut (Psn, u32)| psn.since(*old) > mtu.packets(KEPT_BYTES);
        while self.sums.pop_front_if(is_old).is_some() {}
        self.sums.push_back((psn, crc32(0, &self.payload)));
    }

    /// Whether the payload is what was first sent with `psn`.
    pub fn matches(&self, psn: Psn) -> bool {
        let found = self.sums.binary_search_by_key(&0, |&(other, _)| other - psn);
        found.is_ok_and(|index| self.sums[index].1 == crc32(0, &self.payload))
    }
}
