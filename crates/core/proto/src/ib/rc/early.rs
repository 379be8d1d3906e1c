//! What either half of a QP keeps for [selective repair](super::repair).

use std::collections::VecDeque;

use softverbs_wire::roce::{Body, Header};
use softverbs_wire::{Mtu, Psn, crc32};

use crate::ib::Packet;

/// The most that is kept, which is as much as a requester has in flight.
const KEPT_BYTES: u32 = 1 << 20;
/// The C library would give the pages of so long a payload back to the kernel each time. So once a QP
/// has kept [`STREAM_BURSTS`] of them, it uses their buffers again.
const LONG_BURST: usize = 8 << 10;
const STREAM_BURSTS: u32 = 64;
const MAX_SPARE: usize = 24;

/// A packet or a burst.
#[derive(Debug)]
pub(super) struct Kept {
    header: Header,
    payload: Vec<u8>,
    burst_mtu: Option<Mtu>,
}

impl Kept {
    fn new(packet: &Packet<'_>, mut payload: Vec<u8>) -> Self {
        packet.payload.append_to(&mut payload);
        Self { header: packet.header, payload, burst_mtu: packet.burst_mtu }
    }

    pub fn packet(&self) -> Packet<'_> {
        let Self { header, burst_mtu, .. } = *self;
        Packet { header, payload: self.payload[..].into(), burst_mtu, envelope: None }
    }

    fn lies_before(&self, psn: Psn) -> bool {
        self.header.psn + self.packet().count() - psn <= 0
    }
}

/// The packets that came beyond a gap, in order.
#[derive(Debug, Default)]
pub(super) struct Early {
    kept: VecDeque<Kept>,
    spare: Option<Box<Spare>>,
}

#[derive(Debug, Default)]
struct Spare {
    buffers: Vec<Vec<u8>>,
    long_bursts: u32,
}

impl Early {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.kept.is_empty()
    }

    #[inline]
    pub fn clear(&mut self) {
        if self.kept.capacity() > 0 {
            self.kept = VecDeque::new();
        }
    }

    /// Takes back the buffer of what has been [taken](Self::take).
    pub fn recycle(&mut self, Kept { mut payload, .. }: Kept) {
        if payload.len() >= LONG_BURST {
            let Spare { buffers, long_bursts } = &mut **self.spare.get_or_insert_default();
            *long_bursts = long_bursts.saturating_add(1);
            payload.clear();
            buffers.extend(
                (*long_bursts > STREAM_BURSTS && buffers.len() < MAX_SPARE).then_some(payload),
            );
        }
    }

    /// Frees those buffers, if `header` shows that losses are no longer expected.
    #[inline]
    pub fn follow(&mut self, header: &Header) {
        self.spare.take_if(|_| !header.selective);
    }

    pub fn first(&self) -> Option<Psn> {
        self.kept.front().map(|kept| kept.header.psn)
    }

    /// The PSN that follows those of the newest packet.
    pub fn end(&self, mtu: Mtu) -> Option<Psn> {
        let newest = self.kept.back()?.packet();
        let Header { psn, body, .. } = newest.header;
        Some(
            psn + if let Body::ReadRequest(it) = body {
                mtu.packets(it.len)
            } else {
                newest.count()
            },
        )
    }

    /// Whether every packet here does.
    #[inline]
    pub fn lies_before(&self, psn: Psn) -> bool {
        self.kept.back().is_none_or(|newest| newest.lies_before(psn))
    }

    /// Keeps a packet or a burst that lies beyond `expected`, if it may and can.
    pub fn keep(&mut self, packet: &Packet<'_>, expected: Psn, mtu: Mtu) -> bool {
        let (psn, count) = (packet.header.psn, packet.count());
        let is_newest = self.lies_before(psn);
        let may = packet.header.selective
            && packet.burst_mtu.is_none_or(|theirs| theirs == mtu && is_newest)
            && packet.payload.len() <= (count * mtu.bytes()) as usize
            && psn.since(expected) + (count - 1) <= mtu.packets(KEPT_BYTES);
        if may {
            let index = self.kept.partition_point(|kept| kept.lies_before(psn));
            if self.kept.get(index).is_none_or(|next| next.header.psn - psn > 0) {
                let spare = self.spare.as_mut().filter(|_| packet.payload.len() >= LONG_BURST);
                let buffer = spare.and_then(|spare| spare.buffers.pop()).unwrap_or_default();
                self.kept.insert(index, Kept::new(packet, buffer));
            }
        }
        may
    }

    /// What is here from PSN `expected` on, if that packet is. Earlier ones are of no more use.
    pub fn take(&mut self, expected: Psn) -> Option<Kept> {
        while self.kept.pop_front_if(|kept| kept.lies_before(expected)).is_some() {}
        let kept = self.kept.pop_front_if(|kept| kept.header.psn - expected <= 0)?;
        Some(match (expected.since(kept.header.psn), kept.packet()) {
            (0, _) => kept,
            (done, burst) => Kept::new(&burst.slice(done..burst.count()), Vec::new()),
        })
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
