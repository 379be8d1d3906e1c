//! Which link a QP's packets take.

use std::sync::Arc;

use softverbs_proto::ib::{Link, SendError, Shape, Shortcut, Silence, Transport};
use softverbs_proto::verbs::{Address, Core, Discard, Host, KeyError};
use softverbs_volatile::VolatileSliceMut;
use softverbs_wire::roce::{Body, Envelope, Header};
use softverbs_wire::{Gid, Mtu, Psn, Qpn};

use super::QpShared;
use crate::explain::{Cause, Note};
use crate::mad::Notice;
use crate::node::Node;
use crate::port::Topology;
use crate::shm::{self, LocalRoute, Slot, Turn};
use crate::udp::{DEFAULT_HOP_LIMIT, Outgoing, Wire, WireRoute};
use crate::{Carrier, GidEntry, Result, fault};

/// Where a connected QP's peer is.
#[derive(Default)]
pub(crate) enum Route {
    /// Nowhere: the QP is not connected, or is a UD QP.
    #[default]
    None,
    Local(LocalRoute),
    Wire(WireRoute),
    /// A UD QP has met a full ring: these local processes still lack its multicast datagram.
    Group(Vec<Slot>),
    /// Its port is down, so nothing goes either way. This is the route for when it is back.
    Down(Box<Route>),
}

impl Route {
    pub(super) fn to(
        node: &Arc<Node>,
        topology: &Topology,
        address: &Address,
        peer: Qpn,
    ) -> Result<Self> {
        let (source, destination) = topology.endpoints(address)?;
        if node.uses_shared_memory(topology, destination) {
            LocalRoute::new(node.join()?, envelope(source, destination, address), peer)
                .map(Self::Local)
        } else {
            WireRoute::new(node, (source, destination), address, peer).map(Self::Wire)
        }
    }

    /// The link has every response that was recorded, or has lost it.
    #[inline]
    fn clear_pending(&mut self) {
        match self {
            Self::Local(route) => route.clear_pending(),
            Self::Wire(route) => route.clear_pending(),
            Self::Down(route) => route.clear_pending(),
            Self::None | Self::Group(_) => {}
        }
    }
}

/// The IP header that a local packet would have had.
fn envelope(source: &GidEntry, destination: Gid, address: &Address) -> Envelope {
    Envelope {
        source: source.gid,
        destination,
        traffic_class: address.traffic_class,
        hop_limit: if address.hop_limit == 0 { DEFAULT_HOP_LIMIT } else { address.hop_limit },
        flow_label: address.flow_label,
        ..Envelope::default()
    }
}

/// A QP's link, for as long as the QP is locked.
pub(crate) struct QpLink<'a> {
    pub qp: &'a QpShared,
    pub(super) route: &'a mut Route,
    pub(super) alternate: &'a mut Route,
    turn: Turn<'a>,
    outgoing: Outgoing,
    /// Whether a request is among `outgoing`.
    has_request: bool,
    /// Whether the data of a Read is.
    has_read_data: bool,
}

impl<'a> QpLink<'a> {
    #[inline]
    pub(super) fn new(qp: &'a QpShared, [route, alternate]: &'a mut [Route; 2], mtu: Mtu) -> Self {
        Self {
            qp,
            route,
            alternate,
            turn: Turn::new(qp, mtu),
            outgoing: Outgoing::default(),
            has_request: false,
            has_read_data: false,
        }
    }

    /// The route, if the QP is connected through shared memory.
    #[inline]
    pub fn local(&mut self) -> Option<&mut LocalRoute> {
        match self.route {
            Route::Local(route) => Some(route),
            _ => None,
        }
    }

    /// The route, if the QP is connected over the wire.
    #[inline]
    pub fn wire(&mut self) -> Option<&mut WireRoute> {
        match self.route {
            Route::Wire(route) => Some(route),
            _ => None,
        }
    }

    /// Whether the QP's port is down.
    #[inline]
    pub fn is_down(&self) -> bool {
        matches!(self.route, Route::Down(_))
    }

    pub fn alternate(&self) -> &Route {
        self.alternate
    }

    /// Passes a note to the peer, if it is a trusted process of this host.
    #[cold]
    pub fn tell(&mut self, note: &Note) {
        let from = self.qp.qpn;
        self.local().inspect(|route| route.tell(from, note));
    }

    pub(super) fn reroute(&mut self, route: Route) {
        // The old route's responses must have left before their records are erased.
        self.flush();
        self.route.clear_pending();
        let on_wire = matches!(route.when_up(), Route::Wire(_));
        self.qp.meter.switch_to(if on_wire { Carrier::Roce } else { Carrier::Ring });
        *self.route = route;
    }

    /// Whether a request is about to leave on the wire, so that an ACK could go with it.
    #[inline]
    pub(super) fn has_request(&self) -> bool {
        self.has_request
    }

    /// Puts on the wire what has been sent so far.
    #[inline]
    pub fn flush(&mut self) {
        self.outgoing.flush(&self.qp.node);
        self.has_read_data = false;
    }

    /// Sends a datagram to the local members of a group, and then on the wire.
    fn send_to_group(
        &mut self,
        (source, mgid): (&GidEntry, Gid),
        address: &Address,
        header: &Header,
        payload: &[u8],
    ) -> Result<(), SendError> {
        let (node, len) = (&self.qp.node, payload.len() as u32);
        let fill = |mut into: VolatileSliceMut<'_>| {
            into.copy_from(payload);
            Ok(())
        };
        if let Some(fabric) = node.fabric().filter(|_| !node.settings.no_shm) {
            self.qp.meter.switch_to(Carrier::Ring);
            let mut members = match std::mem::take(self.route) {
                Route::Group(members) => members,
                _ => node.groups.roster.members(fabric, mgid).unwrap_or_else(|_| {
                    node.counters.discard(Discard::Unsent);
                    Vec::new()
                }),
            };
            let envelope = envelope(source, mgid, address);
            while let Some(&slot) = members.last() {
                if let Ok(Some(ring)) = fabric.outbound(slot)
                    && let Err(full) =
                        ring.send_datagram(&mut self.turn, &envelope, header, len, fill)
                {
                    *self.route = Route::Group(members);
                    return Err(full);
                }
                members.pop();
            }
        }
        match Wire::group_path(node, (source, mgid), address) {
            Ok(Some(path)) => {
                self.qp.meter.switch_to(Carrier::Roce);
                self.outgoing.push(node, &path, header, len, fill).map_err(SendError::Key)?
            }
            Ok(None) if !node.settings.no_shm => {}
            _ => node.counters.discard(Discard::Unsent),
        }
        Ok(())
    }

    /// [`Link::send`], beyond the faults.
    #[inline(always)]
    pub fn carry(
        &mut self,
        header: &Header,
        len: u32,
        fill: impl FnOnce(VolatileSliceMut<'_>) -> Result<(), KeyError>,
    ) -> Result<(), SendError> {
        match self.route {
            Route::Local(route) => route.send(&mut self.turn, header, len, fill),
            Route::Wire(route) => {
                if !header.body.is_response() && !std::mem::replace(&mut self.has_request, true) {
                    route.habit.on_request_sent();
                }
                self.has_read_data |= matches!(header.body, Body::ReadResponse { .. });
                self.outgoing
                    .push(&self.qp.node, &route.path, header, len, fill)
                    .map_err(SendError::Key)
            }
            Route::Down(_) => {
                self.qp.node.counters.discard(Discard::PortDown);
                shm::discard_payload(len, fill)
            }
            Route::None | Route::Group(_) => Ok(()),
        }
    }

    /// [`Link::send_to`], beyond the faults.
    pub fn carry_to(
        &mut self,
        address: &Address,
        header: &Header,
        len: u32,
        fill: impl FnOnce(VolatileSliceMut<'_>) -> Result<(), KeyError>,
    ) -> Result<(), SendError> {
        let node = &self.qp.node;
        let topology = node.ports.topology();
        if self.is_down() || !topology.is_active(address.port) {
            node.counters.discard(Discard::PortDown);
            self.qp.explain_drop(Cause::PathDown);
            return shm::discard_payload(len, fill);
        }
        if let Ok((source, destination)) = topology.endpoints(address) {
            if destination.ip().is_multicast() {
                let mut payload = vec![0; len as usize];
                fill(payload.as_mut_slice().into()).map_err(SendError::Key)?;
                return self.send_to_group((source, destination), address, header, &payload);
            } else if !node.uses_shared_memory(&topology, destination) {
                if let Ok(path) = Wire::path(node, (source, destination), address, header.dest_qp) {
                    self.qp.meter.switch_to(Carrier::Roce);
                    return self
                        .outgoing
                        .push(node, &path, header, len, fill)
                        .map_err(SendError::Key);
                }
            } else if let Some((fabric, slot)) = node.fabric().zip(Slot::of_qp(header.dest_qp))
                && let Ok(Some(outbound)) = fabric.outbound(slot)
            {
                let envelope = envelope(source, destination, address);
                self.qp.meter.switch_to(Carrier::Ring);
                return outbound.send_datagram(&mut self.turn, &envelope, header, len, fill);
            }
        }
        node.counters.discard(Discard::Unsent);
        self.qp.explain_drop(Cause::Undeliverable { to: header.dest_qp });
        shm::discard_payload(len, fill)
    }

    /// The addresses of this end and of the peer, if the QP is connected.
    pub fn ends(&self) -> Option<(Gid, Gid)> {
        self.route.ends()
    }

    /// Whether a packet, or a datagram `to` an address, will have an ICRC for [`Self::corrupt_last`].
    pub fn can_corrupt(&self, to: Option<&Address>) -> bool {
        let Some(address) = to else { return matches!(self.route, Route::Wire(_)) };
        let (node, topology) = (&self.qp.node, self.qp.node.ports.topology());
        topology.endpoints(address).is_ok_and(|(_, destination)| {
            !destination.ip().is_multicast() && !node.uses_shared_memory(&topology, destination)
        })
    }

    pub fn corrupt_last(&mut self) {
        self.outgoing.corrupt_last();
    }

    /// Sends what is left, and tells a local peer how the QP stands now.
    #[inline]
    pub(super) fn finish(mut self, core: &Core, transport: &Transport) {
        let has_faults = self.qp.faults.are_engaged();
        if has_faults {
            self.qp.end_faulty_turn(&mut self);
        }
        self.flush();
        if !(transport.owes_response() || has_faults && self.qp.faults.hold_back_packets()) {
            self.route.clear_pending();
        }
        if !has_faults
            && let (Route::Local(_), Some(fabric)) = (self.route, self.qp.node.fabric())
            && let Some(expected) = transport.open_to_shortcuts(core)
        {
            fabric.open_gate(core, expected);
        }
    }
}

impl Link for QpLink<'_> {
    #[inline]
    fn shape(&self) -> Shape {
        match &*self.route {
            Route::Wire(route) => route.shape,
            Route::Down(route) => route.shape_when_up(),
            _ if self.qp.faults.are_lossy() => shm::LOSSY_SHAPE,
            _ => shm::SHAPE,
        }
    }

    #[inline(always)]
    fn send(
        &mut self,
        header: &Header,
        len: u32,
        fill: impl FnOnce(VolatileSliceMut<'_>) -> Result<(), KeyError>,
    ) -> Result<(), SendError> {
        if self.qp.faults.are_engaged() {
            return fault::send(self, (*header, None), len, fill);
        }
        self.carry(header, len, fill)
    }

    #[inline]
    fn send_to(
        &mut self,
        address: &Address,
        header: &Header,
        len: u32,
        fill: impl FnOnce(VolatileSliceMut<'_>) -> Result<(), KeyError>,
    ) -> Result<(), SendError> {
        if self.qp.faults.are_engaged() {
            return fault::send(self, (*header, Some(address)), len, fill);
        }
        self.carry_to(address, header, len, fill)
    }

    #[inline]
    fn record_response(&mut self, response: &Header) {
        // The request cannot complete without the Reads before it, whose data is not recorded.
        if self.has_read_data {
            self.flush();
        }
        match self.route {
            Route::Local(route) => route.record_response(self.qp.qpn, response),
            Route::Wire(route) => route.record_response(self.qp.qpn, response),
            _ => {}
        }
    }

    fn withdraw_response(&mut self, psn: Psn) {
        match self.route {
            Route::Local(route) => route.withdraw_response(psn),
            Route::Wire(route) => route.withdraw_response(psn),
            _ => {}
        }
    }

    #[inline]
    fn datagram_mtu(&self, port: u8) -> Mtu {
        self.qp.node.ports.topology().port(port).map_or(Mtu::B256, |port| port.mtu)
    }

    fn silence(&mut self) -> Silence {
        let settings = &self.qp.node.settings;
        let (silence, cause) = match self.route {
            Route::Local(route) => route.silence(),
            Route::Wire(route) if route.peer_has_exited() => (Silence::Lost, Some(Cause::PeerGone)),
            Route::Wire(route) => (
                Silence::Unexplained { floor: settings.patience },
                Some(Cause::Silent { address: route.path.envelope.destination }),
            ),
            Route::Down(_) => (Silence::Lost, Some(Cause::PathDown)),
            Route::None | Route::Group(_) => (Silence::Lost, None),
        };
        let is_up = !matches!(silence, Silence::Unread) && cause != Some(Cause::PathDown);
        if is_up && self.qp.faults.take_known_loss() && cause != Some(Cause::PeerGone) {
            self.qp.note_suspect(Cause::Injected);
            return Silence::Lost;
        }
        cause.inspect(|&cause| self.qp.note_suspect(cause));
        if settings.strict { Silence::Lost } else { silence }
    }

    fn explain_refusal(&mut self) {
        self.qp.refusal().inspect(|note| self.tell(note));
    }

    fn migrate(&mut self) {
        self.qp.faults.leave_path();
        let mut route = std::mem::take(self.alternate);
        route.succeed(self.route);
        self.reroute(route);
        self.qp.node.notify_agent(Notice::Path(self.qp.qpn));
    }

    fn note_stall(&mut self) {
        self.qp.node.notify_agent(Notice::Path(self.qp.qpn));
    }

    #[inline]
    fn prefers_to_wait(&mut self, len: u32) -> bool {
        match self.route {
            Route::Local(route) => {
                route.prefers_to_wait(&self.turn, len) && !self.qp.faults.are_engaged()
            }
            _ => false,
        }
    }

    #[inline]
    fn shortcut(&mut self, request: &Shortcut<'_>) -> bool {
        match self.route {
            Route::Local(route) if !self.qp.faults.are_engaged() => {
                route.shortcut(&self.turn, request)
            }
            _ => false,
        }
    }
}
