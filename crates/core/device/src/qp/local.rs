//! The local transport, which stands in for either half of an RC QP whose peer is on this host.
//!
//! Posts and polls reach it directly. Whatever else happens to the QP goes through
//! [`IbTransport::run`], which [settles](IbTransport::settle) afterwards which transport has each half.

use std::sync::Arc;

use softverbs_link::shm::PeerMemory;
use softverbs_link::{Route, Transmitter};
use softverbs_memory::BusyKeys;
use softverbs_os as os;
use softverbs_proto::cm::Slot;
use softverbs_proto::explain::Cause;
use softverbs_proto::verbs::{
    Core, Host, MigState, Operation, QpState, QpType, SendRequest, Status, Wqe,
};
use softverbs_ring::{Descriptor, End, Offer, Reader, RingIndex, Side, Writer};
use softverbs_wire::Psn;

use super::host::QpHost;
use super::ib::IbTransport;
use super::local_datagrams::{DatagramReceiver, DatagramSender};
use super::local_requester::{LocalRequester, Unusual};
use super::local_responder::LocalResponder;
use super::promotion::{self, Promotion, Wish};
use super::sink::{NoPoll, Poll};

/// A peer whose every request acknowledges one of ours must not keep the QP locked for ever.
const ACKS_PER_TURN: u32 = 64;

#[derive(Default)]
pub(super) struct LocalTransport {
    requester: Option<Box<LocalRequester>>,
    responder: Option<Box<LocalResponder>>,
    promotion: Promotion,
    pub datagrams: DatagramSender,
    pub incoming: Option<Box<DatagramReceiver>>,
}

impl LocalTransport {
    #[inline]
    pub fn is_engaged(&self) -> bool {
        self.requester.is_some() || self.responder.is_some() || self.promotion.wish != Wish::None
    }

    /// Whether the QP's requests go by a ring of its own.
    pub fn has_requester(&self) -> bool {
        self.requester.is_some()
    }

    pub fn end(&self, side: Side) -> Option<&Arc<End>> {
        match side {
            Side::Reader => {
                let of_datagrams = self.incoming.as_ref().map(|incoming| &incoming.ring);
                self.responder.as_ref().map(|it| &it.ring).or(of_datagrams).map(Reader::end)
            }
            Side::Writer => {
                let of_datagrams =
                    self.datagrams.ring.as_ref().filter(|it| it.is_full).map(|it| &it.writer);
                self.requester.as_ref().map(|it| &it.ring).or(of_datagrams).map(Writer::end)
            }
        }
    }
}

impl IbTransport {
    /// The PSNs of the next new request to be sent and of the next to be received.
    #[inline]
    pub fn psns(&self, core: &Core) -> (Psn, Psn) {
        let (sent, expected) = self.state.psns(core);
        (
            self.local.requester.as_ref().map_or(sent, |requester| requester.outstanding().1),
            self.local.responder.as_ref().map_or(expected, |responder| responder.ring.psn()),
        )
    }

    /// Writes and posts a request, if the QP has a ring and nothing stands in the way.
    /// Unless it `is_last`, the peer may not learn of it before [`Self::transmit_locally`].
    #[inline(always)]
    pub fn write_at_once(
        &mut self,
        core: &mut Core,
        host: (&QpHost, BusyKeys<'_>),
        request: &SendRequest<'_>,
        is_last: bool,
    ) -> Option<()> {
        if let Operation::Datagram { .. } = request.operation {
            self.write_datagram_at_once(core, host, request)?;
            host.0.fail_if_overrun(core);
            return Some(());
        }
        let ack = self.ack();
        let requester = self.local.requester.as_deref_mut()?;
        let len = core.sq.admit_started(request, || host.0.polled())?;
        // The first copy is compiled for payloads that lie in their cell.
        #[expect(clippy::if_same_then_else)]
        if len <= Descriptor::SHORT_LEN {
            requester.write_at_once(core, host, &self.routes, (request, len, ack))?;
        } else {
            requester.write_at_once(core, host, &self.routes, (request, len, ack))?;
        }
        if is_last && core.sq.completed() < core.sq.started() {
            requester.ring.ring_if_needed();
        } else if host.0.has_overrun() {
            self.recover(core, host.0);
        }
        Some(())
    }

    /// See [`PlainSend::expect`](super::PlainSend::expect).
    #[inline(always)]
    pub fn expect(&self, operation: &Operation) {
        if let (Operation::Write { to, .. }, Some(requester)) = (operation, &self.local.requester) {
            requester.prefetch_target(*to);
        }
    }

    /// The PSN that the QP's responder expects.
    #[inline(always)]
    fn ack(&mut self) -> Psn {
        match &self.local.responder {
            Some(responder) => responder.ring.psn(),
            None => self.state.halves().map(|(_, it)| it.next_psn()).unwrap_or_default(),
        }
    }

    /// Transmits what has been posted, and returns `true`, if the QP has a ring and all is well.
    #[inline(always)]
    pub(super) fn transmit_locally(&mut self, core: &mut Core, host: &QpHost) -> bool {
        let Some(requester) = &mut self.local.requester else {
            if core.spec().kind == QpType::Rc {
                self.note_posted(core, host);
            }
            return false;
        };
        if requester.has_more(core) {
            return !host.faults.are_engaged()
                && self.write_cells(core, host).is_ok()
                && !host.has_overrun();
        }
        requester.ring.notify();
        true
    }

    /// Counts a post of an RC QP that has no ring towards getting one.
    #[inline]
    fn note_posted(&mut self, core: &Core, host: &QpHost) {
        let outstanding = core.sq.completed()..core.sq.posted();
        let last = outstanding.clone().next_back().map(|number| core.sq.wqe(number));
        let mode = host.links.env.settings.promote;
        self.local.promotion.note_posted(outstanding, last.map_or(0, |wqe| wqe.len), mode);
        if let Some(&Wqe {
            operation: Operation::Send { .. } | Operation::Read { .. }, len, ..
        }) = last
            && matches!(&self.routes.current, Route::Local(route) if route.may_go_directly())
        {
            self.local.promotion.note_referable(len, mode);
        }
    }

    #[inline(never)]
    fn write_cells(&mut self, core: &mut Core, host: &QpHost) -> Result<(), Unusual> {
        let ack = self.ack();
        let Some(requester) = &mut self.local.requester else { return Ok(()) };
        requester.transmit(core, host, &mut self.routes, ack).inspect_err(|_| requester.close())
    }

    /// Acts on the progress of the ring's reader.
    #[inline(always)]
    pub(super) fn serve_progress(&mut self, core: &mut Core, host: &QpHost, poll: &mut impl Poll) {
        let Some(requester) = &mut self.local.requester else {
            return self.resume_datagrams(core, host);
        };
        // A reply often follows the acknowledgement, and can travel while that is dealt with.
        self.local.responder.as_ref().inspect(|responder| responder.ring.prefetch(0));
        requester.ring.refresh();
        let outcome = requester.take_progress(core, host, poll);
        let has_more = requester.has_more(core);
        self.go_on(core, host, (outcome, has_more));
    }

    /// Carries out a batch of the peer's requests.
    #[inline(always)]
    pub(super) fn serve_requests(&mut self, core: &mut Core, host: &QpHost, poll: &mut impl Poll) {
        for _ in 0..ACKS_PER_TURN {
            let Some(responder) = &mut self.local.responder else {
                return self.serve_datagrams(core, host, poll);
            };
            match responder.serve(core, host, poll) {
                Ok(None) => return self.go_on(core, host, (Ok(()), false)),
                Ok(Some(ack)) => self.take_ack(core, host, poll, ack),
                Err(Unusual) => {
                    self.stop_responder(core);
                    return self.recover(core, host);
                }
            }
            if poll.is_full() {
                return;
            }
        }
    }

    #[inline(never)]
    fn take_ack(&mut self, core: &mut Core, host: &QpHost, poll: &mut impl Poll, ack: Psn) {
        let Some(requester) = &mut self.local.requester else {
            return self.take_ack_of_packets(core, host, ack);
        };
        let outcome = requester.take_ack(core, host, poll, ack);
        let has_more = requester.has_more(core);
        self.go_on(core, host, (outcome, has_more));
    }

    fn take_ack_of_packets(&mut self, core: &mut Core, host: &QpHost, ack: Psn) {
        self.run(core, host, |transport, cx| {
            transport.halves().map(|(requester, _)| requester.acknowledge_before(cx, ack))
        });
    }

    /// Writes more cells if the requester `has_more`, and deals with anything unusual.
    #[inline(always)]
    fn go_on(
        &mut self,
        core: &mut Core,
        host: &QpHost,
        (outcome, has_more): (Result<(), Unusual>, bool),
    ) {
        if outcome.is_err()
            || has_more && self.write_cells(core, host).is_err()
            || host.has_overrun()
        {
            self.recover(core, host);
        }
    }

    /// The local transport has met something unusual.
    #[cold]
    fn recover(&mut self, core: &mut Core, host: &QpHost) {
        self.run(core, host, |_, _| ());
    }

    fn may_use_rings(&self, core: &Core, host: &QpHost) -> bool {
        core.spec().kind == QpType::Rc
            && core.attr().path_mig_state == MigState::Migrated
            && matches!(self.routes.current, Route::Local(_))
            && !host.needs_packets()
    }

    fn peer_memory(&self) -> Option<PeerMemory> {
        if let Route::Local(route) = &self.routes.current { route.peer_memory() } else { None }
    }

    /// Takes the ring that the process in `slot` offers, if its first request would be the next.
    pub(super) fn receive_offer(
        &mut self,
        core: &mut Core,
        host: &QpHost,
        (slot, offer): (Slot, &Offer),
        reader: Reader,
    ) {
        let agrees = self.local.responder.is_none()
            && self.may_use_rings(core, host)
            && matches!(&self.routes.current, Route::Local(route) if route.admits(&host.links.env, slot, offer))
            && core.admits_pkey(offer.pkey)
            && offer.mtu == core.attr().path_mtu
            && core.state().receives()
            && self
                .state
                .halves()
                .is_some_and(|(_, it)| it.is_idle() && it.expected() == Some(offer.psn));
        if agrees {
            core.note_service_level(offer.service_level);
            core.note_request(host);
            let limit = promotion::lifetime(host.links.env.settings.promote);
            self.local.responder = Some(LocalResponder::new(reader, self.peer_memory(), limit));
            // The first request opens the QP to the direct route, by which the peer copies its shares.
            self.run_packets(core, host, |_, _| ());
        } else {
            reader.stop();
        }
    }

    /// Carries out what is left in a ring to which nothing more is written, and leaves it.
    pub(super) fn close_ring(
        &mut self,
        core: &mut Core,
        host: &QpHost,
        (slot, ring): (Slot, RingIndex),
    ) {
        self.close_datagram_ring(core, host, (slot, ring));
        let is_ours = |local: &LocalTransport| {
            local.responder.as_ref().is_some_and(|responder| responder.ring.index() == ring)
        };
        if Slot::of_qp(core.attr().dest_qp) != Some(slot) || !is_ours(&self.local) {
            return;
        }
        for _ in 0..Reader::CAPACITY {
            if self.local.end(Side::Reader).is_some_and(|end| end.has_news()) {
                self.serve_requests(core, host, &mut NoPoll);
            }
        }
        self.stop_responder(core);
        self.recover(core, host);
    }

    fn stop_responder(&mut self, core: &Core) {
        let Some(local) = self.local.responder.take() else { return };
        if let Some((_, responder)) = self.state.halves().filter(|_| core.state() != QpState::Reset)
        {
            responder.skip_to(local.ring.psn(), local.requests as u32);
        }
        local.ring.stop();
    }

    /// Completes what the peer has placed, as its ACKs would have, and acts on a wish for a ring.
    /// Unless `asks_kernel`, the peer's death may not be known yet.
    #[inline(never)]
    pub(super) fn catch_up(&mut self, core: &mut Core, host: &QpHost, asks_kernel: bool) {
        if let Some(requester) = self.local.requester.as_mut().filter(|_| core.state().sends()) {
            requester.ring.refresh_or_end(asks_kernel);
            let _ = requester.take_progress(core, host, &mut NoPoll);
        }
        self.promote(core, host);
    }

    /// Gives each half to the transport that should have it now, and lets that transmit.
    #[inline(never)]
    pub(super) fn settle(&mut self, core: &mut Core, host: &QpHost) {
        self.promote(core, host);
        let may_write = core.state() == QpState::Rts && self.may_use_rings(core, host);
        if let Some(requester) = self.local.requester.as_mut().filter(|_| !may_write) {
            requester.close();
        }
        let _ = self.write_cells(core, host);
        let is_over = |requester: &mut Box<LocalRequester>| {
            requester.is_finished(core) || !core.state().sends()
        };
        self.local.requester.take_if(is_over).into_iter().for_each(|it| self.demote(core, it));
        let packets_wait = self.local.requester.is_none() && core.sq.completed() < core.sq.posted();
        if packets_wait || host.has_overrun() {
            self.run_packets(core, host, |transport, cx| transport.transmit(cx));
        }
        // The QP must still receive, and no packet may have overtaken the ring.
        if let Some(first) = self.local.responder.as_ref().map(|responder| responder.first)
            && !(self.may_use_rings(core, host)
                && self.state.open_to_shortcuts(core) == Some(first))
        {
            self.stop_responder(core);
            self.run_packets(core, host, |_, _| ());
        }
        if self.local.requester.is_some() && !core.state().sends() {
            self.settle(core, host);
        }
    }

    fn promote(&mut self, core: &Core, host: &QpHost) {
        let wish = self.local.promotion.wish;
        if wish == Wish::None {
            return;
        }
        let may_write = core.state() == QpState::Rts && self.may_use_rings(core, host);
        let peer = self.peer_memory();
        let tx = Transmitter::new(&host.links, &mut self.routes, core, &host.meter);
        let (LocalTransport { requester, promotion, .. }, first) =
            (&mut self.local, core.sq.started());
        let Some((packets, _)) = self.state.halves().filter(|_| may_write && tx.can_offer_ring())
        else {
            promotion.wish = Wish::None;
            return self.state.halves().into_iter().for_each(|(it, _)| it.set_draining(false));
        };
        if first < promotion.boundary || !packets.is_idle(core) {
            return packets.set_draining(wish == Wish::Now && first >= promotion.boundary);
        }
        let psn = packets.next_new_psn();
        if let Some(ring) = tx.offer_ring(psn) {
            let limit = first.saturating_add(promotion::lifetime(host.links.env.settings.promote));
            *requester = Some(LocalRequester::new((ring, peer), psn, limit));
            packets.suspend();
            host.wake_at(promotion.note_promoted(first));
        } else {
            promotion.wish = Wish::None;
            packets.set_draining(false);
        }
    }

    fn demote(&mut self, core: &Core, mut local: Box<LocalRequester>) {
        local.close();
        if let Route::Local(route) = &mut self.routes.current
            && local.ring.has_refused_references()
        {
            route.references.note_failure(os::now());
        }
        self.state.halves().into_iter().for_each(|(it, _)| it.resume(core, local.outstanding()));
        self.local.promotion.note_demoted(core.sq.posted(), core.sq.completed() < core.sq.posted());
        local.ring.release();
    }

    /// Gives back a ring that has fallen idle. A peer that is stopped cannot say how far it has got,
    /// but if the port is down its requests must time out all the same.
    pub(super) fn on_local_timer(&mut self, core: &mut Core, host: &QpHost) {
        let LocalTransport { requester: Some(requester), promotion, .. } = &mut self.local else {
            let had_ring = self.local.datagrams.ring.is_some();
            self.local.datagrams.on_timer(host);
            if had_ring {
                self.run(core, host, |transport, cx| transport.transmit(cx));
            }
            return;
        };
        let Some((is_idle, next)) = promotion.is_idle(core.sq.posted()) else { return };
        host.wake_at(next);
        if requester.has_timed_out(core, self.routes.current.is_down()) {
            host.suspect(Cause::PathDown);
            core.fail_send(host, Status::RetryExceeded);
        } else if is_idle && !requester.has_more(core) {
            requester.close();
        }
    }
}
