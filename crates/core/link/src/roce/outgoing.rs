//! The packets that one QP has ready during one call, and the credit that they go on.

use std::sync::Arc;

use softverbs_port::udp::{OutboundBatch, Path};
use softverbs_proto::ib::SendError;
use softverbs_proto::ib::flow::{self, Allowance, Position};
use softverbs_proto::verbs::KeyError;
use softverbs_volatile::VolatileSliceMut;
use softverbs_wire::roce::{Body, Ecn, Header, Part};
use softverbs_wire::{Mtu, Qpn};

use super::flows::Flow;
use super::wire::Wire;

/// A QP lets others have the thread after this much Read data, for which no credit is needed.
const READ_BYTES_PER_CALL: u32 = 4 << 20;

/// While somebody looks at the links, a reliable stream stops at the end of a run once it has sent this
/// much, and goes on at the next look. So it hears of a loss before its window is used up, and a
/// program that sends from its polls is still seen to be polling.
const REQUEST_BYTES_PER_CALL: u32 = 32 << 10;

/// Where a QP's packets go.
#[derive(Clone, Copy)]
pub(super) struct Destination<'a> {
    pub path: &'a Path,
    pub flow: Option<&'a Arc<Flow>>,
}

struct Open {
    batch: Box<OutboundBatch>,
    path: Path,
    credit: Option<(Arc<Flow>, Allowance)>,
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
}

impl Outgoing {
    #[inline]
    pub fn new(qpn: Qpn, mtu: Mtu) -> Self {
        let (open, read_bytes, request_bytes, position) = Default::default();
        let (is_urgent, is_marking, sends_all) = Default::default();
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
        Destination { path, flow }: Destination<'_>,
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
        let open = self.open.get_or_insert_with(|| Open {
            batch: wire.egress.take_batch(),
            path: path.clone(),
            credit: None,
        });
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
        let (open, capture) =
            (self.open.as_mut().expect("it is admitted"), wire.env.capture.as_deref());
        if let Body::Send { .. } | Body::Write { .. } = header.body {
            self.request_bytes = self.request_bytes.saturating_add(len);
        }
        if let Body::ReadResponse { .. } = header.body {
            self.read_bytes += len;
        } else if let Some((_, allowance)) =
            open.credit.as_mut().filter(|_| !header.body.is_response())
        {
            allowance.spend(flow::cost(&header, len, self.mtu));
            // The QP may have to wait now, and its timer should not run meanwhile.
            header.ack_req |= allowance.is_spent() && header.service.is_reliable();
        }
        // A run needs packets of one length. Captures are kept to what Wireshark knows.
        header.padded = lacks_first_header(&header.body)
            && capture.is_none()
            && to.flow.is_some_and(|flow| flow.is_softverbs());
        open.batch.push((to.path, capture), &header, len as usize, fill).map_err(SendError::Key)
    }

    /// Like [`Self::push`], for a datagram.
    pub fn push_datagram(
        &mut self,
        wire: &Wire,
        path: &Path,
        (header, len): (&Header, u32),
        fill: impl FnOnce(VolatileSliceMut<'_>) -> Result<(), KeyError>,
    ) -> Result<(), SendError> {
        let open = self.open.as_ref().filter(|open| open.path == *path);
        let flow = match open.and_then(|open| open.credit.as_ref()) {
            Some((flow, _)) => Some(Arc::clone(flow)),
            None => wire.flows.to(&path.envelope, header.dest_qp),
        };
        self.push(wire, Destination { path, flow: flow.as_ref() }, (*header, len), fill)
    }

    pub fn corrupt_last(&mut self) {
        self.open.iter_mut().for_each(|open| open.batch.corrupt_last());
    }

    #[inline]
    fn settle(&mut self) {
        if let Some(open) = &mut self.open
            && let Some((flow, allowance)) = open.credit.take()
        {
            self.position = Some(flow.settle(allowance, &mut open.batch, &open.path));
        }
    }

    #[inline]
    pub fn flush(&mut self, wire: &Wire) {
        self.settle();
        if let Some(Open { batch, path, .. }) = self.open.take() {
            wire.egress.send(batch, &path);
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
