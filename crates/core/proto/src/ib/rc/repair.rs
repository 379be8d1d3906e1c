//! Selective repair: sending again what was lost, and not all that followed it.
//!
//! This extends the specification, between our own ends only. After a loss, a requester whose link
//! knows the peer sets [`Header::selective`] on its requests, and the responder sets it on their
//! responses. Whoever gets such a packet beyond a gap keeps it, and has the gap filled:
//!
//! - The responder sends a *gap report*: a sequence NAK with the bit, whose PSN and MSN say where the
//!   gap begins and how long it is. It acknowledges nothing.
//! - The requester repeats a Read for just the part that is missing, again with the bit.
//!
//! Each is sent twice, since losing it would cost a time-out. Packets are still acted on in order.

use softverbs_wire::Psn;
use softverbs_wire::roce::{Body, Header};

use super::Requester;
use crate::ib::segment::Segment;
use crate::ib::{Context, Link, Packet};
use crate::verbs::Host;

/// This many neighbouring packets are not lost by chance: a queue has overflowed.
pub(super) const BURST: u32 = 3;
/// The bit costs a Read's responder a checksum, so it is cleared after so many PSNs with no loss.
const SELECTIVE_PSNS: u32 = 1 << 16;

impl Requester {
    #[inline]
    pub(super) fn is_selective(&self) -> bool {
        matches!(self.selective_psns, Some(1..))
    }

    pub(super) fn expect_losses(&mut self, link: &impl Link) {
        if link.repairs_selectively() {
            self.selective_psns = Some(SELECTIVE_PSNS);
        }
    }

    /// The responder lacks `count` PSNs from `first` on.
    #[cold]
    pub(super) fn on_gap_report(
        &mut self,
        cx: &mut Context<'_, impl Host, impl Link>,
        (first, count): (Psn, u32),
    ) {
        // What lies beyond `next` will be sent again anyway.
        let Some(left @ 1..) = self.next.since(self.oldest).checked_sub(first.since(self.oldest))
        else {
            return;
        };
        if !self.repair(cx, (first, first + count.min(left)), false) {
            self.on_loss(cx, true);
        }
    }

    /// Takes a response that came beyond a missing one. Returns `false` if we must go back instead.
    #[cold]
    pub(super) fn keep_early(
        &mut self,
        cx: &mut Context<'_, impl Host, impl Link>,
        packet: &Packet<'_>,
        is_ack: bool,
    ) -> bool {
        let Header { psn, body, .. } = packet.header;
        let has_data = !matches!(body, Body::Acknowledge(_));
        let is_steady = self.is_selective() && self.next == self.sent && !self.recovering;
        let mtu = cx.core.attr().path_mtu;
        if !(is_steady && (is_ack || has_data && self.early.keep(packet, self.oldest, mtu))) {
            return false;
        }
        let (seen, reached) = (self.answered.unwrap_or(self.oldest), psn + u32::from(is_ack));
        let last = psn + (packet.count() - 1);
        let steps_back = has_data && psn - std::mem::replace(&mut self.stray, last) < 0;
        let gap = if psn - seen >= 0 {
            self.answered = Some(last + 1);
            (seen, reached)
        } else if steps_back {
            // Gaps are filled in order, so what was to fill the first is lost too.
            (self.oldest, self.early.first().unwrap_or(psn))
        } else {
            return true;
        };
        gap.0 == gap.1 || (0..2).all(|_| self.repair(cx, gap, true))
    }

    /// A gap in the responses has been filled by `filler`: acts on what was kept, up to the next gap.
    #[cold]
    pub(super) fn catch_up(&mut self, cx: &mut Context<'_, impl Host, impl Link>, filler: &Header) {
        if !filler.selective {
            // It was read afresh, so what follows it must be too.
            return self.on_loss(cx, true);
        }
        while let Some(answered) = self.answered.filter(|_| cx.core.state().sends()) {
            if self.acknowledge(cx, answered) {
                self.answered = None;
                return self.early.clear();
            }
            let kept = self.early.take(self.oldest).filter(|_| cx.core.state().sends());
            let Some(kept) = kept else { return };
            if let Err(status) = self.on_data(cx, &kept.packet()) {
                cx.core.fail_send(cx.host, status);
            }
            self.early.recycle(kept);
        }
    }

    /// Sends again the requests for the PSNs from `first` up to `end`, or only the Reads and atomics
    /// among them if it is responses that are missing. Returns whether that is likely to be enough.
    fn repair(
        &mut self,
        cx: &mut Context<'_, impl Host, impl Link>,
        (first, end): (Psn, Psn),
        lacks_responses: bool,
    ) -> bool {
        let (mut psn, mut lost, mtu) = (first, 0, cx.core.attr().path_mtu);
        let mut number = cx.core.sq.completed();
        while psn != end {
            let wqe = cx.core.sq.wqe(number);
            let done = psn.since(Psn::new(wqe.first_sequence));
            if done >= wqe.sequence_count {
                number += 1;
                continue;
            }
            let (fetches, left) = (wqe.operation.fetches(), wqe.sequence_count - done);
            let count = match (fetches, lacks_responses) {
                (true, _) => self.fetch_at(psn).end.since(psn).min(end.since(psn)),
                (false, true) => left.min(end.since(psn)),
                (false, false) => 1,
            };
            if fetches || !lacks_responses {
                lost += if lacks_responses { count } else { 1 };
                if lost >= BURST {
                    return false;
                }
                cx.link.set_urgent(true);
                let sent = if fetches {
                    let header = Self::fetch_header(cx, number, (psn, count));
                    cx.link.send(&Header { selective: true, ..header }, 0, |_| Ok(()))
                } else {
                    let segment = Segment::at(cx, (number, done * mtu.bytes()), psn, 1);
                    Segment { ack_req: true, selective: true, ..segment }.send(cx).map(drop)
                };
                cx.link.set_urgent(false);
                if sent.is_err() {
                    return false;
                }
            }
            psn += count;
        }
        if lost > 0 {
            self.expect_losses(cx.link);
            self.retry.on_repair(cx.host, cx.core.attr(), cx.link.shape());
            self.window.on_gap(lost, mtu);
        }
        true
    }
}
