//! A connected QP's way to a peer on the wire.

use std::sync::Arc;

use softverbs_os as os;
use softverbs_port::GidEntry;
use softverbs_port::mad::MadPath;
use softverbs_port::pending::Pending;
use softverbs_port::udp::{EARNING_BYTES, Loan, Path, PendingResponses};
use softverbs_proto::ib::acks::{ReplyPredictor, WriteReplyPredictor};
use softverbs_proto::ib::flow::{self, Position, Throttle};
use softverbs_proto::ib::{SendError, Shape};
use softverbs_proto::verbs::{Address, KeyError};
use softverbs_report::Result;
use softverbs_volatile::VolatileSliceMut;
use softverbs_wire::roce::{Envelope, Header};
use softverbs_wire::{Gid, Lid, Mtu, Psn, Qpn};

use super::flows::Flow;
use super::outgoing::{Destination, Outgoing};
use super::peers::{WirePeer, WirePeers};
use super::receiver::Receiver;
use super::wire::Wire;
use crate::progress::{Timer, Wake};

/// A QP that congestion notifications have slowed down.
struct Slowed {
    throttle: Throttle,
    timer: Timer,
    _target: Arc<Resumption>,
}

struct Resumption(Arc<dyn Receiver>, Qpn);

impl Wake for Resumption {
    fn on_timer(self: Arc<Self>) {
        self.0.send_pending(self.1, None);
    }
}

pub struct WireRoute {
    pub(crate) path: Path,
    pub(crate) shape: Shape,
    pub(crate) replies: ReplyPredictor,
    pub(crate) write_replies: WriteReplyPredictor,
    /// The end of a pid namespace's first process kills a keeper in that namespace at the same moment.
    keeper_outlives_us: bool,
    ifindex: u32,
    responses: Option<Arc<PendingResponses>>,
    pending: Pending,
    peer: Option<Arc<WirePeer>>,
    flow: Option<Arc<Flow>>,
    /// The newest request's PSN, and where the flow stood once that had left. A resend does not count:
    /// it would excuse for ever a peer that refuses it for ever.
    newest_psn: Option<Psn>,
    position: Position,
    is_position_stale: bool,
    slowed: Option<Box<Slowed>>,
    /// The LIDs of the packets that come by the path which the QP has left for this one.
    retired: Option<(Lid, Lid)>,
    loan: Option<Arc<Loan>>,
    /// What has gone in bursts since the loan was last renewed.
    earned: u32,
}

impl WireRoute {
    /// Opens the RoCE port of the source address, if this process has not yet.
    pub(crate) fn new(
        wire: &Wire,
        ends: (&GidEntry, Gid),
        address: &Address,
        peer: Qpn,
    ) -> Result<Self> {
        let path = wire.egress.path(ends, address, peer)?;
        let endpoint = wire.keeper.endpoint_at(ends.0)?;
        Ok(Self {
            flow: wire.flows.to(&path.envelope, peer),
            newest_psn: None,
            position: Position::default(),
            is_position_stale: false,
            slowed: None,
            retired: None,
            loan: None,
            earned: 0,
            path,
            shape: Shape::Lossy { window: endpoint.window() },
            replies: ReplyPredictor::default(),
            write_replies: WriteReplyPredictor::default(),
            keeper_outlives_us: !rustix::process::getpid().is_init(),
            ifindex: ends.0.ifindex,
            responses: wire.keeper.pending().cloned(),
            pending: Pending::default(),
            peer: WirePeers::of(&wire.keeper, MadPath { local: ends.0.gid, remote: ends.1 }, peer),
        })
    }

    /// Makes sure that the packet can go. If it cannot, the QP will be resumed.
    pub(crate) fn admit(
        &mut self,
        (wire, outgoing): (&Wire, &mut Outgoing),
        header: &Header,
    ) -> Result<(), SendError> {
        if self.slowed.is_some() && !outgoing.is_exempt(header) {
            self.await_throttle()?;
        }
        outgoing.admit(wire, self.destination(), header)
    }

    #[inline]
    fn destination(&self) -> Destination<'_> {
        Destination { path: &self.path, flow: self.flow.as_ref(), loan: self.loan.as_ref() }
    }

    /// Like [`Self::admit`], for a burst. Returns how many of its packets [`Self::send_burst`] takes,
    /// which is none if they must go one by one.
    #[inline]
    pub(crate) fn admit_burst(
        &self,
        (wire, outgoing): (&Wire, &mut Outgoing),
        burst: (&Header, u32),
    ) -> Result<u32, SendError> {
        if self.slowed.is_some() {
            Ok(0)
        } else {
            outgoing.admit_burst(wire, self.destination(), burst)
        }
    }

    #[inline]
    pub(crate) fn send_burst(
        &mut self,
        (wire, outgoing): (&Wire, &mut Outgoing),
        (header, len, mtu): (Header, u32, Mtu),
        fill: impl FnMut(u32, VolatileSliceMut<'_>) -> Result<(), KeyError>,
    ) -> Result<u32, SendError> {
        let len = outgoing.push_burst(wire, self.destination(), (header, len), fill)?;
        if !header.body.is_response() {
            self.note_request(header.psn + (mtu.packets(len) - 1));
        }
        if header.service.is_reliable() {
            self.earned = self.earned.saturating_add(len);
        }
        Ok(len)
    }

    #[inline]
    fn note_request(&mut self, psn: Psn) {
        if self.newest_psn.is_none_or(|newest| psn - newest > 0) {
            (self.newest_psn, self.is_position_stale) = (Some(psn), true);
        }
    }

    #[inline]
    pub(crate) fn send(
        &mut self,
        (wire, outgoing): (&Wire, &mut Outgoing),
        (mut header, len): (Header, u32),
        fill: impl FnOnce(VolatileSliceMut<'_>) -> Result<(), KeyError>,
    ) -> Result<(), SendError> {
        let is_request = !header.body.is_response();
        if self.slowed.is_some() && !outgoing.is_exempt(&header) {
            self.admit((wire, outgoing), &header)?;
            let is_last = self.slowed.as_mut().is_some_and(|slowed| slowed.throttle.spend());
            header.ack_req |= is_last && is_request && header.service.is_reliable();
        }
        outgoing.push(wire, self.destination(), (header, len), fill)?;
        if is_request {
            self.note_request(header.psn);
        }
        Ok(())
    }

    /// The packets have left.
    #[inline]
    pub(crate) fn note_flush(&mut self, (wire, outgoing): (&Wire, &mut Outgoing)) {
        if self.earned >= EARNING_BYTES {
            self.earned = 0;
            if self.peer_is_softverbs() {
                self.loan.get_or_insert_with(|| Loan::new(&wire.env.reactor)).renew();
            }
        }
        if let Some(position) = outgoing.take_position().filter(|_| self.is_position_stale) {
            (self.position, self.is_position_stale) = (position, false);
        }
    }

    #[cold]
    fn await_throttle(&mut self) -> Result<(), SendError> {
        if let Some(slowed) = &mut self.slowed
            && let Some(time) = slowed.throttle.wait(os::now())
        {
            slowed.timer.restart(time);
            return Err(SendError::Full);
        }
        self.slowed.take_if(|slowed| slowed.throttle.is_over());
        Ok(())
    }

    /// A congestion notification has come for the QP `own`.
    pub(crate) fn slow_down(&mut self, wire: &Wire, own: Qpn) {
        let now = os::now();
        let slowed = self.slowed.get_or_insert_with(|| {
            let target = Arc::new(Resumption(Arc::clone(&wire.egress.receiver), own));
            let timer = wire.env.reactor.timer(Arc::<Resumption>::downgrade(&target));
            Box::new(Slowed { throttle: Throttle::new(now), timer, _target: target })
        });
        slowed.throttle.on_notification(now);
    }

    pub(crate) fn peer_is_softverbs(&self) -> bool {
        self.flow.as_ref().is_some_and(|flow| flow.is_softverbs())
    }

    #[inline]
    pub(crate) fn is_in_doubt(&self) -> bool {
        self.flow.as_ref().is_some_and(|flow| flow.is_in_doubt())
    }

    #[inline]
    pub(crate) fn read_limit(&self, mtu: Mtu) -> u32 {
        self.flow.as_ref().map_or(u32::MAX, |flow| flow::read_limit(flow.window(), mtu))
    }

    /// Whether the requests of the QP `own` may yet have to be read. If need be, the peer is asked.
    pub(crate) fn may_be_unread(&self, own: Qpn) -> bool {
        self.flow.as_ref().is_some_and(|flow| {
            flow.inquire(flow.update(|credit| credit.inquire()));
            flow.update(|credit| credit.may_be_unread(own, self.position))
        })
    }

    /// Whether they are known to wait for a peer that lives.
    pub(crate) fn is_unread(&mut self, own: Qpn) -> bool {
        self.flow.as_ref().is_some_and(|flow| {
            flow.inquire(flow.update(|credit| credit.inquire()));
            flow.update(|credit| credit.is_unread(own, &mut self.position))
        })
    }

    pub(crate) fn peer_has_exited(&self) -> bool {
        self.peer.as_ref().is_some_and(|peer| peer.has_exited())
    }

    #[inline]
    pub(crate) fn record_response(&mut self, responder: Qpn, response: &Header) {
        if let Some(responses) = &self.responses {
            let path = || self.path.to_words(self.ifindex, response.pkey);
            self.pending.record(&responses.table, (responder, response), path);
        }
    }

    pub(crate) fn withdraw_response(&mut self, psn: Psn) {
        if let Some(responses) = &self.responses {
            self.pending.withdraw(&responses.table, psn);
        }
    }

    #[inline]
    pub(crate) fn clear_pending(&mut self) {
        // What a full socket holds would end with the process.
        if let Some(responses) = self.responses.as_ref().filter(|_| !self.path.sender.is_full()) {
            self.pending.clear(|index| responses.table.release(index));
        }
    }

    /// A lone Send has been received. Returns whether its ACK should wait for the reply.
    #[inline]
    pub(crate) fn defers_ack(&mut self) -> bool {
        self.replies.on_message() && self.pending.has_ack() && self.keeper_outlives_us
    }

    /// Like [`Self::defers_ack`], for a lone, short Write.
    #[inline]
    pub(crate) fn holds_ack(&mut self) -> bool {
        self.write_replies.on_write(os::now()) && self.pending.has_ack() && self.keeper_outlives_us
    }

    /// Whether a packet came by this route, the other way.
    #[inline]
    pub(crate) fn brought(&self, arrival: &Envelope) -> bool {
        self.has_addresses_of(arrival) && lids_of(arrival) == self.incoming_lids()
    }

    /// Whether it may pass for one that did. The two ends of an InfiniBand path need not agree on
    /// their path bits, so only the path that the QP has left is shut out.
    pub(crate) fn tolerates(&self, arrival: &Envelope) -> bool {
        let lids = self.incoming_lids().and(lids_of(arrival));
        self.has_addresses_of(arrival) && lids.is_some() && lids != self.retired
    }

    pub(crate) fn succeed(&mut self, old: &Self) {
        self.retired = old.incoming_lids();
    }

    #[inline]
    fn has_addresses_of(&self, arrival: &Envelope) -> bool {
        let ours = &self.path.envelope;
        (arrival.source, arrival.destination) == (ours.destination, ours.source)
    }

    #[inline]
    fn incoming_lids(&self) -> Option<(Lid, Lid)> {
        lids_of(&self.path.envelope).map(|(ours, theirs)| (theirs, ours))
    }
}

/// The source and the destination.
#[inline]
fn lids_of(envelope: &Envelope) -> Option<(Lid, Lid)> {
    envelope.infiniband.as_ref().map(|routing| (routing.lrh.source, routing.lrh.destination))
}

/// A route that was given up while its socket was full may still hold entries of the table.
impl Drop for WireRoute {
    fn drop(&mut self) {
        if let Some(responses) = self.responses.as_ref().filter(|it| !it.file.is_inherited()) {
            self.pending.clear(|index| responses.table.release(index));
        }
    }
}
