//! Repairing a gap with one packet, in place of sending again all that followed it.
//!
//! This extends the specification, between our own ends only. Our sequence NAKs carry
//! [`Header::selective`], which others ignore. A requester that has seen one sets the bit on its
//! Sends and Writes, and the responder keeps those that come early. They are still executed in
//! order. Each step of a repair is sent twice, since losing one would cost a time-out.

use std::collections::VecDeque;

use softverbs_wire::Psn;
use softverbs_wire::roce::{Body, Header};

use super::Requester;
use crate::ib::segment::Segment;
use crate::ib::{Context, Link, Packet};
use crate::verbs::Host;

/// The most that a responder keeps, which is as much as a requester has in flight.
const KEPT_BYTES: u32 = 1 << 20;
/// This many neighbouring packets are not lost by chance: a queue has overflowed.
const BURST: u32 = 3;

/// The requests that came beyond a gap, in order.
#[derive(Debug, Default)]
pub(super) struct Early(VecDeque<(Header, Box<[u8]>)>);

impl Early {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn clear(&mut self) {
        *self = Self::default();
    }

    /// Keeps a packet that lies beyond `expected`, if it may and can.
    pub fn keep(&mut self, packet: &Packet<'_>, expected: Psn, mtu: u32) -> bool {
        let (header, ahead) = (packet.header, packet.header.psn.since(expected));
        let may = header.selective
            && matches!(header.body, Body::Send { .. } | Body::Write { .. })
            && packet.burst_mtu.is_none()
            && packet.payload.len() <= mtu as usize
            && ahead <= KEPT_BYTES / mtu;
        let place = |(kept, _): &(Header, _)| kept.psn.since(expected);
        if may && self.0.back().is_none_or(|newest| place(newest) < ahead) {
            self.0.push_back((header, packet.payload.to_vec().into()));
        } else if may && let Err(index) = self.0.binary_search_by_key(&ahead, place) {
            self.0.insert(index, (header, packet.payload.to_vec().into()));
        }
        may
    }

    /// The packet with PSN `expected`, if it is here. Earlier ones are of no more use.
    pub fn take(&mut self, expected: Psn) -> Option<(Header, Box<[u8]>)> {
        while self.0.pop_front_if(|(header, _)| header.psn - expected < 0).is_some() {}
        self.0.pop_front_if(|(header, _)| header.psn == expected)
    }
}

/// The gap that a requester has last tried to fill.
#[derive(Clone, Copy, Debug)]
pub(super) struct Repair {
    psn: Psn,
    /// One past what had been sent by then. The answer covers all that, or there is another gap.
    sent: Psn,
    /// How many packets in a row have been missing, up to this one.
    run: u32,
}

impl Requester {
    /// Whether the answer to a repair has come, and stops short at another gap.
    #[inline]
    pub(super) fn finds_next_gap(&mut self) -> bool {
        let Some(repair) = self.repair.filter(|repair| repair.psn != self.oldest) else {
            return false;
        };
        let stops_short = self.oldest.since(repair.psn) < repair.sent.since(repair.psn);
        self.repair = self.repair.filter(|_| stops_short);
        stops_short
    }

    pub(super) fn is_repairing_oldest(&self) -> bool {
        self.repair.is_some_and(|repair| repair.psn == self.oldest)
    }

    /// Sends the oldest unacknowledged packet again, if that is likely to be enough.
    pub(super) fn repair(&mut self, cx: &mut Context<'_, impl Host, impl Link>) -> bool {
        let before = self.repair.take().filter(|before| before.psn + 1 == self.oldest);
        let run = before.map_or(1, |before| before.run + 1);
        if !self.selective || run == BURST || !self.fetches.is_empty() || self.next != self.sent {
            return false;
        }
        let (number, mtu) = (cx.core.sq.completed(), cx.core.attr().path_mtu);
        let done = self.oldest.since(Psn::new(cx.core.sq.wqe(number).first_sequence));
        let mut segment = Segment::at(cx, number, done * mtu.bytes(), self.oldest);
        (segment.ack_req, segment.selective) = (true, true);
        let sent = (0..2).all(|_| segment.send(cx).is_ok());
        self.repair = sent.then_some(Repair { psn: self.oldest, sent: self.sent, run });
        sent
    }
}
