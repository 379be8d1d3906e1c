//! What an RC requester makes of ACKs, NAKs and returned data (IBTA 9.7.6).

use softverbs_wire::Psn;
use softverbs_wire::roce::{Aeth, Body, Nak, Syndrome};

use super::Requester;
use crate::explain::Cause;
use crate::ib::{Context, Link, Packet};
use crate::verbs::{Counter, Discard, Host, Operation, Status};

impl Requester {
    /// See [`Transport::takes_whole`](crate::ib::Transport::takes_whole).
    #[inline]
    pub fn takes_whole(&self, burst: &Packet<'_>) -> bool {
        let psn = burst.header.psn;
        psn.since(self.oldest) + burst.count() <= self.sent.since(self.oldest)
            && self.early.lies_before(psn)
    }

    #[inline]
    pub fn receive(
        &mut self,
        cx: &mut Context<'_, impl Host, impl Link>,
        packet: &Packet<'_>,
    ) -> Result<(), Discard> {
        let psn = packet.header.psn;
        let verdict = match packet.header.body {
            Body::Acknowledge(Aeth { syndrome, .. }) => Some(syndrome),
            _ => None,
        };
        let is_ack = matches!(verdict, Some(Syndrome::Ack { .. }));
        if !cx.core.state().sends() || psn.since(self.oldest) >= self.sent.since(self.oldest) {
            // An ACK of the newest acknowledged PSN answers a duplicate or updates credits.
            // Repairs are asked for twice, so their answers come twice.
            let repeats = (is_ack && psn + 1 == self.oldest)
                || (packet.header.selective && self.selective_psns.is_some());
            self.suspect_psn(cx, psn, verdict);
            return if repeats { Ok(()) } else { Err(Discard::UnexpectedResponse) };
        }
        if let Body::Acknowledge(Aeth { syndrome: Syndrome::Nak(Nak::Sequence), msn }) =
            packet.header.body
            && packet.header.selective
            && self.selective_psns.is_some()
        {
            cx.host.add(Counter::SequenceNakReceived, 1);
            self.on_gap_report(cx, (psn, msn));
        // Every other response acknowledges all that precedes it, and an ACK its own PSN too.
        } else if !self.acknowledge(cx, psn + u32::from(is_ack)) {
            if verdict.is_none() && self.newest_data.is_none_or(|newest| psn - newest > 0) {
                self.newest_data = Some(psn);
            }
            if cx.core.state().sends() && !self.keep_early(cx, packet, is_ack) {
                // A step backwards shows that the responder has begun again, with the same gap.
                let last = psn + (packet.count() - 1);
                let again = psn - std::mem::replace(&mut self.stray, last) < 0;
                self.on_loss(cx, again);
            }
        } else if cx.core.state().sends() {
            let outcome = match verdict {
                Some(syndrome) => self.on_syndrome(cx, syndrome),
                None => self.on_data(cx, packet),
            };
            if let Err(status) = outcome {
                cx.core.fail_send(cx.host, status);
            }
            if self.answered.is_some() && verdict.is_none() {
                self.catch_up(cx, &packet.header);
            }
        }
        self.transmit(cx);
        Ok(())
    }

    /// Before anything has been acknowledged, a response outside our PSNs shows what the peer expects.
    #[cold]
    fn suspect_psn(
        &self,
        cx: &Context<'_, impl Host, impl Link>,
        psn: Psn,
        verdict: Option<Syndrome>,
    ) {
        let expected = match verdict {
            Some(Syndrome::Ack { .. }) => psn + 1,
            Some(Syndrome::Nak(Nak::Sequence)) => psn,
            _ => return,
        };
        let sent = self.oldest;
        if cx.core.state().sends() && sent == cx.core.attr().sq_psn && sent != expected {
            cx.host.suspect(Cause::Psn { expected, sent });
        }
    }

    /// Takes all before `next` as acknowledged. Only its data can answer a Read or an atomic, so
    /// this stops short, and returns `false`, if one lies in between: an implied NAK.
    #[inline]
    pub(super) fn acknowledge(
        &mut self,
        cx: &mut Context<'_, impl Host, impl Link>,
        next: Psn,
    ) -> bool {
        let reached = match self.fetches.front() {
            Some(fetch) if fetch.first - self.oldest <= 0 => self.oldest,
            Some(fetch) if fetch.first - next < 0 => fetch.first,
            _ => next,
        };
        self.progress_to(cx, reached);
        reached == next
    }

    #[inline]
    fn on_syndrome(
        &mut self,
        cx: &mut Context<'_, impl Host, impl Link>,
        syndrome: Syndrome,
    ) -> Result<(), Status> {
        match syndrome {
            Syndrome::Ack { .. } => {}
            Syndrome::Rnr { .. } if self.retry.waits_for_receiver() => {}
            Syndrome::Rnr { timer } => {
                cx.host.add(Counter::RnrNakReceived, 1);
                cx.host.suspect(Cause::NoReceive);
                self.retry.on_rnr(cx.host, cx.core.attr(), timer)?;
                self.go_back(cx.core);
            }
            // A responder NAKs a gap once, so another NAK means that the resend was lost too.
            Syndrome::Nak(Nak::Sequence) => {
                cx.host.add(Counter::SequenceNakReceived, 1);
                self.on_loss(cx, true);
            }
            Syndrome::Nak(Nak::InvalidRequest) => return Err(Status::RemoteInvalidRequest),
            Syndrome::Nak(Nak::RemoteAccess) => return Err(Status::RemoteAccess),
            Syndrome::Nak(Nak::RemoteOperation) => return Err(Status::RemoteOperation),
        }
        Ok(())
    }

    /// While we are recovering, a sign of loss counts only if it shows the packet lost `again`. That
    /// costs no further retry, since the network may have repeated the sign; the timer still runs.
    #[cold]
    pub(super) fn on_loss(&mut self, cx: &mut Context<'_, impl Host, impl Link>, again: bool) {
        // Some peers follow an RNR NAK with a sequence NAK; the wait still holds.
        if (self.recovering && !again)
            || self.retry.waits_for_receiver()
            || !cx.core.state().sends()
        {
            return;
        }
        if !self.recovering {
            let may_migrate = self.may_migrate(cx.core);
            if !self.retry.on_loss(cx.host, cx.core.attr(), cx.link.silence().unless(may_migrate)) {
                if may_migrate {
                    return self.migrate(cx);
                }
                return cx.core.fail_send(cx.host, Status::RetryExceeded);
            }
            self.retry.end_backoff(cx.host, cx.core.attr(), cx.link.shape());
            self.expect_losses(cx.link);
            self.recovering = true;
            self.window.on_loss();
        }
        self.go_back(cx.core);
    }

    /// Places the answer to the oldest request, which `packet` is next in sequence for.
    pub(super) fn on_data(
        &mut self,
        cx: &mut Context<'_, impl Host, impl Link>,
        packet: &Packet<'_>,
    ) -> Result<(), Status> {
        let (number, mtu) = (cx.core.sq.completed(), cx.core.attr().path_mtu);
        self.early.follow(&packet.header);
        let wqe = cx.core.sq.wqe(number);
        let offset = self.oldest.since(Psn::new(wqe.first_sequence)) * mtu.bytes();
        let original;
        let data = match (packet.header.body, wqe.operation) {
            // A repeated Read may be answered with any opcode of the four, so the length decides.
            (Body::ReadResponse { .. }, Operation::Read { .. }) => {
                let (len, left) = (packet.payload.len(), (wqe.len - offset) as usize);
                let asked = self.fetches.front().map_or(0, |fetch| fetch.end.since(self.oldest));
                if len > left || !packet.fits(mtu, len == left) || packet.psn_count(mtu) > asked {
                    cx.host.blame(packet.misfit(mtu));
                    return Err(Status::LocalLength);
                }
                packet.payload
            }
            (Body::AtomicAcknowledge { original: value, .. }, Operation::Atomic { .. }) => {
                original = value.to_ne_bytes();
                original[..].into()
            }
            (
                Body::ReadResponse { .. },
                Operation::AtomicWrite { .. } | Operation::Flush { .. },
            ) if packet.payload.is_empty() => packet.payload,
            _ => return Err(Status::BadResponse),
        };
        let sink = cx.core.sq.buffers(number);
        sink.scatter(cx.host, offset, data).map_err(|_| Status::LocalProtection)?;
        self.progress_to(cx, self.oldest + mtu.packets(data.len() as u32));
        Ok(())
    }
}
