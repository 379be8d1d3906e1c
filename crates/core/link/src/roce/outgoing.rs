//! The packets that one QP has ready during one call, and the credit that they go on.

use std::sync::Arc;

use softverbs_port::udp::{Loan, OutboundBatch, Path};
use softverbs_proto::ib::SendError;
use softverbs_proto::ib::flow::{self, Allowance, Position};
use softverbs_proto::verbs::KeyError;
use softverbs_volatile::VolatileSliceMut;
use softverbs_wire::cm::Probe;
use softverbs_wire::roce::{Body, Ecn, Header, Part};
use softverbs_wire::{Mtu, Qpn};

use super::flows::Flow;
use super::wire::{DatagramRoute, Wire};

/// A QP lets others have the thread after this much Read data, for which no credit is needed.
const READ_BYTES_PER_CALL: u32 = 4 << 20;

/// While somebody looks at the links, a reliable stream stops at the end of a run once it has sent this
/// much, and goes on at the next look. So it hears of a loss before its window is used up, and a
/// program that sends from its polls is still seen to be polling.
const REQUEST_BYTES_PER_CALL: u32 = 96 << 10;

/// Where a QP's packets go.
#[derive(Clone, Copy)]
pub(super) struct Destination<'a> {
    pub path: &'a Path,
    pub flow: Option<&'a Arc<Flow>>,
    pub loan: Option<&'a Arc<Loan>>,
}

impl Destination<'_> {
    /// Whether packets are made equally long, as a run needs. Captures are kept to what Wireshark knows.
    #[inline]
    fn pads(&self, wire: &Wire) -> bool {
        wire.env.capture.is_none() && self.flow.is_some_and(|flow| flow.is_softverbs())
    }
}

struct Open {
    batch: Box<OutboundBatch>,
    path: Path,
    credit: Option<(Arc<Flow>, Allowance)>,
    /// It waits for the end of the run, which it would otherwise cut short.
    probe: Option<(Arc<Flow>, Probe)>,
    /// Where the batch's lender belongs.
    loan: Option<Arc<Loan>>,
}

impl Open {
    #[inline]
    fn push_probe(&mut self) {
        if let Some((flow, probe)) = self.probe.take() {
            flow.push_probe(probe, &mut self.batch, &self.path);
        }
    }
}

pub(crate) struct Outgoing {
    qpn: Qpn,
    mtu: Mtu,
    open: Option<Open>,
    read_bytes: u32,
    request_bytes: u32,
    /// Where the flow stood after the packets that have left, if any of them took credit.
    position: Option<Position>,
    /// Packets go whatever the credit, the socket and the throttle say.
    pub is_urgent: bool,
    /// Packets leave as if a congested switch had marked them.
    pub is_marking: bool,
    /// Lifts [`REQUEST_BYTES_PER_CALL`].
    pub sends_all: bool,
    /// The next packet is an ACK that may travel inside the request before it.
    pub attaches_ack: bool,
}

impl Outgoing {
    #[inline]
    pub fn new(qpn: Qpn, mtu: Mtu) -> Self {
        let (open, read_bytes, request_bytes, position) = Default::default();
        let (is_urgent, is_marking, sends_all, attaches_ack) = Default::default();
        Self {
            qpn,
            mtu,
            open,
            read_bytes,
            request_bytes,
            position,
            is_urgent,
            is_marking,
            sends_all,
            attaches_ack,
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.open.is_none()
    }

    /// Whether a packet must go even when others wait.
    #[inline]
    pub(super) fn is_exempt(&self, header: &Header) -> bool {
        self.is_urgent || matches!(header.body, Body::Acknowledge(_))
    }

    /// Makes sure that the packet can go. If it cannot, the QP will be resumed.
    #[inline]
    pub(super) fn admit(
        &mut self,
        wire: &Wire,
        to @ Destination { path, flow, loan }: Destination<'_>,
        header: &Header,
    ) -> Result<(), SendError> {
        if self.open.as_ref().is_some_and(|open| open.path != *path) {
            self.flush(wire);
        }
        let is_exempt = self.is_exempt(header);
        if !is_exempt && path.sender.is_full() {
            wire.egress.await_room(path, Some(self.qpn));
            return Err(SendError::Full);
        } else if !is_exempt && self.has_had_its_turn(wire, header) {
            wire.deferred.defer(self.qpn);
            return Err(SendError::Full);
        }
        let has_credit = self.open.as_ref().and_then(|open| open.credit.as_ref());
        let has_credit = has_credit.is_some_and(|(_, allowance)| !allowance.is_spent());
        let credit = match flow.filter(|_| !has_credit && !header.body.is_response()) {
            Some(_) if is_exempt => None,
            Some(flow) => {
                self.settle();
                let allowance = flow.update(|credit| credit.reserve(self.qpn, header.service));
                Some((Arc::clone(flow), allowance.ok_or(SendError::Full)?))
            }
            None => None,
        };
        let open = self.open.get_or_insert_with(|| {
            let mut batch = wire.egress.take_batch();
            batch.fills = to.pads(wire);
            batch.lender = loan.and_then(|loan| loan.take());
            Open { batch, path: path.clone(), credit: None, probe: None, loan: loan.cloned() }
        });
        if open.probe.is_some() && open.batch.is_between_runs() {
            open.push_probe();
        }
        if credit.is_some() {
            open.credit = credit;
        }
        Ok(())
    }

    #[inline]
    fn has_had_its_turn(&self, wire: &Wire, header: &Header) -> bool {
        self.read_bytes >= READ_BYTES_PER_CALL
            || self.request_bytes >= REQUEST_BYTES_PER_CALL
                && self.open.as_ref().is_none_or(|open| open.batch.is_between_runs())
                && !self.sends_all
                && header.service.is_reliable()
                && !header.body.is_response()
                && wire.env.attention.is_attended()
    }

    /// Adds a packet with `len` bytes of payload that `fill` supplies.
    #[inline]
    pub(super) fn push(
        &mut self,
        wire: &Wire,
        to: Destination<'_>,
        (mut header, len): (Header, u32),
        fill: impl FnOnce(VolatileSliceMut<'_>) -> Result<(), KeyError>,
    ) -> Result<(), SendError> {
        let marked = self.is_marking.then(|| {
            let mut path = to.path.clone();
            path.envelope.set_ecn(Ecn::CongestionExperienced);
            path
        });
        let to = Destination { path: marked.as_ref().unwrap_or(to.path), ..to };
        self.admit(wire, to, &header)?;
        let attaches = std::mem::take(&mut self.attaches_ack) && to.pads(wire);
        let batch = self.charge(&mut header, len);
        if attaches
            && matches!(header.body, Body::Acknowledge(_))
            && batch.attach_ack(to.path, &header)
        {
            return Ok(());
        }
        header.padded = lacks_first_header(&header.body) && to.pads(wire);
        let by = (to.path, wire.env.capture.as_deref());
        batch.push(by, &header, len as usize, fill).map_err(SendError::Key)
    }

    /// Like [`Self::admit`], for a burst. Returns how many of its packets can go at once.
    #[inline]
    pub(super) fn admit_burst(
        &mut self,
        wire: &Wire,
        to: Destination<'_>,
        (header, len): (&Header, u32),
    ) -> Result<u32, SendError> {
        self.admit(wire, to, header)?;
        let (Open { batch, credit, .. }, mtu) = (self.open.as_ref().expect("it is open"), self.mtu);
        let mut first = header.of_packets(0..1, mtu.packets(len));
        first.padded = to.pads(wire);
        let credit = credit.as_ref().filter(|_| !header.body.is_response());
        let paid = credit.map_or(u32::MAX, |(_, allowance)| allowance.packets(mtu).max(1));
        Ok(batch.room_in_run(to.path, &first, mtu.bytes() as usize).min(paid).min(mtu.packets(len)))
    }

    /// Adds the packets of a burst that has been admitted, and returns their bytes. They are fewer
    /// only if `fill` fails.
    #[inline]
    pub(super) fn push_burst(
        &mut self,
        wire: &Wire,
        to: Destination<'_>,
        (mut burst, len): (Header, u32),
        mut fill: impl FnMut(u32, VolatileSliceMut<'_>) -> Result<(), KeyError>,
    ) -> Result<u32, SendError> {
        let (count, size, pads) = (self.mtu.packets(len), self.mtu.bytes(), to.pads(wire));
        let (batch, by) = (self.charge(&mut burst, len), (to.path, wire.env.capture.as_deref()));
        let mut i = 0;
        while i < count {
            let (mut header, offset) = (burst.of_packets(i..i + 1, count), i * size);
            header.padded = pads && lacks_first_header(&header.body);
            let len = size.min(len - offset) as usize;
            if let Err(error) = batch.push(by, &header, len, |into| fill(offset, into)) {
                return if i == 0 { Err(SendError::Key(error)) } else { Ok(offset) };
            }
            i += 1;
            // Only the burst's last packet differs from a middle one.
            if i + 1 < count && header.body.part() == Some(Part::Middle) && by.1.is_none() {
                let fill = |nth, into: VolatileSliceMut<'_>| fill((i + nth) * size, into);
                i += batch.repeat_newest(to.path, (&header, len), count - 1 - i, fill);
            }
        }
        Ok(len)
    }

    /// Pays for a packet or a burst that has been admitted, and returns the batch for it.
    #[inline]
    fn charge(&mut self, header: &mut Header, len: u32) -> &mut OutboundBatch {
        let open = self.open.as_mut().expect("it is admitted");
        if let Body::Send { .. } | Body::Write { .. } = header.body {
            self.request_bytes = self.request_bytes.saturating_add(len);
        }
        if let Body::ReadResponse { .. } = header.body {
            self.read_bytes += len;
        } else if let Some((_, allowance)) =
            open.credit.as_mut().filter(|_| !header.body.is_response())
        {
            allowance.spend(flow::cost(header, len, self.mtu));
            // The QP may have to wait now, and its timer should not run meanwhile.
            header.ack_req |= allowance.may_be_last() && header.service.is_reliable();
        }
        &mut open.batch
    }

    /// Like [`Self::push`], for a datagram.
    #[inline]
    pub fn push_datagram(
        &mut self,
        wire: &Wire,
        DatagramRoute { path, flow }: &DatagramRoute,
        (header, len): (&Header, u32),
        fill: impl FnOnce(VolatileSliceMut<'_>) -> Result<(), KeyError>,
    ) -> Result<(), SendError> {
        self.push(wire, Destination { path, flow: flow.as_ref(), loan: None }, (*header, len), fill)
    }

    pub fn corrupt_last(&mut self) {
        self.open.iter_mut().for_each(|open| open.batch.corrupt_last());
    }

    #[inline]
    fn settle(&mut self) {
        if let Some(open) = &mut self.open
            && let Some((flow, allowance)) = open.credit.take()
        {
            let (position, probe) = flow.settle(allowance);
            self.position = Some(position);
            if let Some(probe) = probe {
                open.push_probe();
                open.probe = Some((flow, probe));
            }
        }
    }

    #[inline]
    pub fn flush(&mut self, wire: &Wire) {
        self.settle();
        self.open.iter_mut().for_each(Open::push_probe);
        if let Some(Open { batch, path, loan, .. }) = self.open.take() {
            let lender = wire.egress.send(batch, &path);
            loan.inspect(|loan| loan.give_back(lender));
        }
    }

    #[inline]
    pub(super) fn take_position(&mut self) -> Option<Position> {
        self.position.take()
    }
}

/// Whether the first packet of the same message has a header that this one has not.
#[inline]
fn lacks_first_header(body: &Body) -> bool {
    matches!(
        body,
        Body::Write { part: Part::Middle | Part::Last, .. }
            | Body::ReadResponse { part: Part::Middle, .. }
    )
}
