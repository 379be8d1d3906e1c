//! Sending by a QP's routes, whichever links they take.

use softverbs_port::GidEntry;
use softverbs_proto::cm::Slot;
use softverbs_proto::explain::{Cause, Note};
use softverbs_proto::ib::{SendError, Shortcut, Silence};
use softverbs_proto::verbs::{Address, Core, Counter, Discard, KeyError};
use softverbs_report::{Carrier, Congestion, Error, Meter};
use softverbs_ring::Writer;
use softverbs_volatile::VolatileSliceMut;
use softverbs_wire::roce::{Body, Envelope, Header};
use softverbs_wire::{Gid, Mtu, Psn, Qpn};

use crate::links::Links;
use crate::roce::{DatagramRoute, Outgoing, Wire, WireRoute};
use crate::route::{Route, Routes, local_envelope};
use crate::shm::{self, LocalRoute, MappedRoute, Turn, discard_payload};

/// Which of a QP's paths a packet has come by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ArrivalPath {
    Current,
    Alternate,
    Other,
}

/// One QP's use of the links, for as long as the QP is locked. It must be flushed at the end.
pub struct Transmitter<'a> {
    links: &'a Links,
    pub routes: &'a mut Routes,
    turn: Turn<'a>,
    outgoing: Outgoing,
    /// The last datagram's route on the wire, with its destination unless that is a group.
    datagrams: Option<(Option<(Address, Qpn)>, DatagramRoute)>,
    /// Whether a request is among `outgoing`.
    has_request: bool,
    /// Whether the data of a Read is.
    has_read_data: bool,
}

impl<'a> Transmitter<'a> {
    /// No shorter Write or Read is worth waiting for the direct route.
    pub const LARGE: u32 = shm::LARGE;

    #[inline]
    pub fn new(links: &'a Links, routes: &'a mut Routes, core: &Core, meter: &'a Meter) -> Self {
        let (env, keys) = (&*links.env, &links.memory.keys);
        let turn = Turn {
            env,
            keys,
            qpn: core.spec().qpn,
            meter,
            mtu: core.attr().path_mtu,
            pkey: core.pkey(),
            sent: 0,
        };
        Self {
            links,
            routes,
            turn,
            outgoing: Outgoing::new(core.spec().qpn, core.attr().path_mtu),
            datagrams: None,
            has_request: false,
            has_read_data: false,
        }
    }

    /// The route, if the QP is connected through shared memory.
    #[inline]
    pub fn local(&mut self) -> Option<&mut LocalRoute> {
        if let Route::Local(route) = &mut self.routes.current { Some(route) } else { None }
    }

    /// The route, if the QP is connected over the wire.
    #[inline]
    pub fn wire(&mut self) -> Option<&mut WireRoute> {
        if let Route::Wire(route) = &mut self.routes.current { Some(route) } else { None }
    }

    /// Whether the QP's port is down.
    #[inline]
    pub fn is_down(&self) -> bool {
        self.routes.current.is_down()
    }

    /// Sorts a packet from a ring by its addresses, and captures it.
    #[inline(always)]
    pub fn admit_local(&mut self, arrival: &shm::Arrival<'_>) -> ArrivalPath {
        let (slot, tag, route) = (arrival.slot(), arrival.tag, self.local());
        arrival
            .capture(|| route.as_ref().map_or_else(Envelope::default, |it| it.envelope.reversed()));
        if let Some(route) = route {
            route.note_packet();
            if route.brought(slot, tag) {
                return ArrivalPath::Current;
            }
        }
        match (&self.routes.current, &self.routes.alternate) {
            (_, Route::Local(alternate)) if alternate.brought(slot, tag) => ArrivalPath::Alternate,
            (Route::Local(current), _) if current.tolerates(self.turn.env, slot, tag) => {
                ArrivalPath::Current
            }
            _ => ArrivalPath::Other,
        }
    }

    /// Sorts a packet from the wire by its addresses.
    #[inline(always)]
    pub fn path_of(&self, arrival: &Envelope) -> ArrivalPath {
        match (&self.routes.current, &self.routes.alternate) {
            (Route::Wire(current), _) if current.brought(arrival) => ArrivalPath::Current,
            (_, Route::Wire(alternate)) if alternate.brought(arrival) => ArrivalPath::Alternate,
            (Route::Wire(current), _) if current.tolerates(arrival) => ArrivalPath::Current,
            (_, Route::Wire(alternate)) if alternate.tolerates(arrival) => ArrivalPath::Alternate,
            _ => ArrivalPath::Other,
        }
    }

    /// A lone Send has come by the wire. Returns whether its ACK has been put off until the reply.
    #[inline]
    pub fn defer_ack(&mut self) -> bool {
        self.wire().is_some_and(WireRoute::defers_ack)
            && self.links.wire().is_some_and(|wire| wire.deferred.defer_to_poll(self.turn.qpn))
    }

    /// Like [`Self::defer_ack`], for a lone, short Write.
    #[inline]
    pub fn hold_ack(&mut self) -> bool {
        self.wire().is_some_and(WireRoute::holds_ack)
            && self.links.wire().inspect(|wire| wire.held_acks.hold(self.turn.qpn)).is_some()
    }

    /// Requests have come by the wire that are no lone, short Write.
    #[inline]
    pub fn note_other_requests(&mut self) {
        self.wire().into_iter().for_each(|route| route.write_replies.on_other_request());
    }

    /// Says whether all that the window allows leaves in this call, and not just one run.
    #[inline]
    pub fn set_sends_all(&mut self, sends_all: bool) {
        self.outgoing.sends_all = sends_all;
    }

    /// The route, if the QP is connected over the wire.
    #[inline]
    fn wire_route(&self) -> Option<&WireRoute> {
        if let Route::Wire(route) = &self.routes.current { Some(route) } else { None }
    }

    /// A congestion notification has come by the QP's route.
    #[cold]
    pub fn slow_down(&mut self) {
        if let (Route::Wire(route), Some(wire)) = (&mut self.routes.current, self.links.wire()) {
            route.slow_down(wire, self.turn.qpn);
            self.turn.env.counters.count_congestion(Congestion::CnpHandled);
        }
    }

    /// Says whether packets go on the wire even if others would have to wait.
    pub fn set_urgent(&mut self, is_urgent: bool) {
        self.outgoing.is_urgent = is_urgent;
    }

    /// Says whether packets leave on the wire as if a congested switch had marked them.
    pub fn set_marking(&mut self, is_marking: bool) {
        self.outgoing.is_marking = is_marking;
    }

    /// Makes sure that the wire, if that is the QP's link, will take this packet next.
    pub fn admit(&mut self, header: &Header) -> Result<(), SendError> {
        match (&mut self.routes.current, self.links.wire()) {
            (Route::Wire(route), Some(wire)) => route.admit((wire, &mut self.outgoing), header),
            _ => Ok(()),
        }
    }

    /// See [`Link`](softverbs_proto::ib::Link) for this and the next three.
    pub fn may_be_unread(&self) -> bool {
        self.wire_route().is_some_and(|route| route.may_be_unread(self.turn.qpn))
    }

    #[inline]
    pub fn is_in_doubt(&self) -> bool {
        self.wire_route().is_some_and(WireRoute::is_in_doubt)
    }

    pub fn repairs_selectively(&self) -> bool {
        self.wire_route().is_some_and(WireRoute::peer_is_softverbs)
    }

    #[inline]
    pub fn read_limit(&self) -> u32 {
        self.wire_route().map_or(u32::MAX, |route| route.read_limit(self.turn.mtu))
    }

    /// Passes a note to the peer, if it is a trusted process of this host.
    #[cold]
    pub fn tell(&mut self, note: &Note) {
        let from = self.turn.qpn;
        self.local().inspect(|route| route.tell(from, note));
    }

    pub fn reroute(&mut self, route: Route) {
        // The old route's responses must have left before their records are erased.
        self.flush();
        self.routes.current.clear_pending();
        let on_wire = matches!(route.when_up(), Route::Wire(_));
        self.turn.meter.switch_to(if on_wire { Carrier::Roce } else { Carrier::Ring });
        self.routes.current = route;
    }

    /// Makes the alternate route the current one.
    pub fn migrate(&mut self) {
        let mut route = std::mem::take(&mut self.routes.alternate);
        route.succeed(&self.routes.current);
        self.reroute(route);
    }

    /// Whether a request is about to leave on the wire, so that an ACK could go with it.
    #[inline]
    pub fn has_request(&self) -> bool {
        self.has_request
    }

    /// Lets the ACK that is sent next travel inside that request.
    #[inline]
    pub fn attach_next_ack(&mut self) {
        self.outgoing.attaches_ack = true;
    }

    /// Puts on the wire what has been sent so far.
    #[inline]
    pub fn flush(&mut self) {
        if !self.outgoing.is_empty()
            && let Some(wire) = self.links.wire()
        {
            self.outgoing.flush(wire);
            if let Route::Wire(route) = &mut self.routes.current {
                route.note_flush((wire, &mut self.outgoing));
            }
        }
        self.has_read_data = false;
    }

    /// Sends a packet of a connected QP, with `len` bytes of payload that `fill` supplies.
    #[inline(always)]
    pub fn send(
        &mut self,
        header: &Header,
        len: u32,
        fill: impl FnOnce(VolatileSliceMut<'_>) -> Result<(), KeyError>,
    ) -> Result<(), SendError> {
        match &mut self.routes.current {
            Route::Local(route) => route.send(&mut self.turn, header, len, fill),
            Route::Wire(route) => {
                let Some(wire) = self.links.wire() else { return Ok(()) };
                route.send((wire, &mut self.outgoing), (*header, len), fill)?;
                self.note_sent(header, 1);
                Ok(())
            }
            Route::Down(_) => {
                self.turn.env.counters.discard(Discard::PortDown);
                discard_payload(len, fill)
            }
            Route::Nowhere(_) => {
                self.turn.env.counters.discard(Discard::Unsent);
                discard_payload(len, fill)
            }
            Route::None | Route::Group(_) => Ok(()),
        }
    }

    /// Like [`Self::admit`], for a burst. Returns how many of its packets [`Self::send_burst`] takes,
    /// which is none if they must go by [`Self::send`].
    #[inline]
    pub fn admit_burst(&mut self, header: &Header, len: u32) -> Result<u32, SendError> {
        match (&self.routes.current, self.links.wire()) {
            (Route::Wire(route), Some(wire)) if len > self.turn.mtu.bytes() => {
                route.admit_burst((wire, &mut self.outgoing), (header, len))
            }
            _ => Ok(0),
        }
    }

    /// Sends the first `packets` of a burst of `len` bytes, which have been admitted. Returns their bytes.
    #[inline(never)]
    pub fn send_burst(
        &mut self,
        (header, len): (&Header, u32),
        packets: u32,
        fill: impl FnMut(u32, VolatileSliceMut<'_>) -> Result<(), KeyError>,
    ) -> Result<u32, SendError> {
        let (Route::Wire(route), Some(wire)) = (&mut self.routes.current, self.links.wire()) else {
            unreachable!("only the wire admits a burst");
        };
        let mtu = self.turn.mtu;
        let front = header.of_packets(0..packets, mtu.packets(len));
        let burst = (front, len.min(packets * mtu.bytes()), mtu);
        let sent = route.send_burst((wire, &mut self.outgoing), burst, fill)?;
        self.note_sent(header, mtu.packets(sent));
        Ok(sent)
    }

    /// So many packets with this header have joined `outgoing`.
    #[inline]
    fn note_sent(&mut self, header: &Header, packets: u32) {
        if !header.body.is_response()
            && !std::mem::replace(&mut self.has_request, true)
            && let Some(route) = self.wire()
        {
            route.replies.on_request_sent();
            route.write_replies.on_request_sent(softverbs_os::now);
        }
        self.turn.meter.add(Counter::PacketsSent, packets.into());
        self.has_read_data |= matches!(header.body, Body::ReadResponse { .. });
    }

    /// Sends a datagram. If it can go nowhere, `on_drop` is told why.
    pub fn send_to(
        &mut self,
        address: &Address,
        (header, len): (&Header, u32),
        fill: impl FnOnce(VolatileSliceMut<'_>) -> Result<(), KeyError>,
        on_drop: impl FnOnce(Cause),
    ) -> Result<(), SendError> {
        let (env, links, to) = (self.turn.env, self.links, Some((*address, header.dest_qp)));
        if self.datagrams.as_ref().is_some_and(|(last, _)| *last == to) {
            return self.send_on_wire((header, len), fill);
        }
        let topology = env.ports.topology();
        if self.is_down() || !topology.is_active(address.port) {
            env.counters.discard(Discard::PortDown);
            on_drop(Cause::PathDown);
            return discard_payload(len, fill);
        }
        let ends = topology.endpoints(address);
        if let Ok(ends @ (_, destination)) = ends
            && let Some((fabric, wire)) = links.fabric().zip(links.wire())
        {
            if destination.ip().is_multicast() {
                let mut payload = vec![0; len as usize];
                fill(payload.as_mut_slice().into()).map_err(SendError::Key)?;
                return self.send_to_group(wire, ends, address, header, &payload);
            } else if !env.uses_shared_memory(&topology, destination) {
                if let Ok(route) = wire.datagram_route(ends, address, header.dest_qp) {
                    self.datagrams = Some((to, route));
                    return self.send_on_wire((header, len), fill);
                }
            } else if let Some(Ok(Some(ring))) =
                Slot::of_qp(header.dest_qp).map(|it| fabric.outbound(it))
            {
                let envelope = local_envelope(&topology, ends, address);
                self.turn.meter.switch_to(Carrier::Ring);
                return ring.send_datagram(&mut self.turn, &envelope, header, len, fill);
            }
        }
        env.counters.discard(Discard::Unsent);
        on_drop(match ends {
            Err(Error::NoSuchLid(lid)) => Cause::NoSuchLid { lid },
            _ => Cause::Undeliverable { to: header.dest_qp },
        });
        discard_payload(len, fill)
    }

    /// Sends a datagram by [`Self::datagrams`].
    #[inline]
    fn send_on_wire(
        &mut self,
        packet: (&Header, u32),
        fill: impl FnOnce(VolatileSliceMut<'_>) -> Result<(), KeyError>,
    ) -> Result<(), SendError> {
        let (wire, (_, route)) =
            self.links.wire().zip(self.datagrams.as_ref()).expect("it has a route");
        self.turn.meter.switch_to(Carrier::Roce);
        self.outgoing.push_datagram(wire, route, packet, fill)?;
        self.turn.meter.add(Counter::PacketsSent, 1);
        Ok(())
    }

    /// Sends a datagram to the local members of a group, and then on the wire.
    fn send_to_group(
        &mut self,
        wire: &Wire,
        (source, mgid): (&GidEntry, Gid),
        address: &Address,
        header: &Header,
        payload: &[u8],
    ) -> Result<(), SendError> {
        let (env, len) = (self.turn.env, payload.len() as u32);
        let fill = |mut into: VolatileSliceMut<'_>| {
            into.copy_from(payload);
            Ok(())
        };
        let earlier = std::mem::take(&mut self.routes.current);
        if let Some(fabric) = self.links.fabric().filter(|_| !env.settings.no_shm) {
            self.turn.meter.switch_to(Carrier::Ring);
            let mut members = match earlier {
                Route::Group(members) => members,
                _ => fabric.members_of(mgid).unwrap_or_else(|_| {
                    env.counters.discard(Discard::Unsent);
                    Vec::new()
                }),
            };
            let envelope = local_envelope(&env.ports.topology(), (source, mgid), address);
            while let Some(&slot) = members.last() {
                if let Ok(Some(ring)) = fabric.outbound(slot)
                    && let Err(full) =
                        ring.send_datagram(&mut self.turn, &envelope, header, len, fill)
                {
                    self.routes.current = Route::Group(members);
                    return Err(full);
                }
                members.pop();
            }
        }
        match wire.group_route((source, mgid), address) {
            Ok(Some(route)) => {
                self.datagrams = Some((None, route));
                self.send_on_wire((header, len), fill).inspect_err(|_| {
                    // The local members have had it.
                    self.routes.current = Route::Group(Vec::new());
                })?
            }
            Ok(None) if !env.settings.no_shm => {}
            _ => env.counters.discard(Discard::Unsent),
        }
        self.turn.meter.add(Counter::MulticastSent, 1);
        Ok(())
    }

    /// Whether a packet, or a datagram `to` an address, will have an ICRC for [`Self::corrupt_last`].
    pub fn can_corrupt(&self, to: Option<&Address>) -> bool {
        let Some(address) = to else { return matches!(self.routes.current, Route::Wire(_)) };
        let (env, topology) = (self.turn.env, self.turn.env.ports.topology());
        topology.endpoints(address).is_ok_and(|(_, destination)| {
            !destination.ip().is_multicast() && !env.uses_shared_memory(&topology, destination)
        })
    }

    pub fn corrupt_last(&mut self) {
        self.outgoing.corrupt_last();
    }

    /// Has a response reach the peer even if this process ends before sending it.
    #[inline]
    pub fn record_response(&mut self, response: &Header) {
        // The request cannot complete without the Reads before it, whose data is not recorded.
        if self.has_read_data {
            self.flush();
        }
        match &mut self.routes.current {
            Route::Local(route) => route.record_response(self.turn.qpn, response),
            Route::Wire(route) => route.record_response(self.turn.qpn, response),
            _ => {}
        }
    }

    pub fn withdraw_response(&mut self, psn: Psn) {
        match &mut self.routes.current {
            Route::Local(route) => route.withdraw_response(psn),
            Route::Wire(route) => route.withdraw_response(psn),
            _ => {}
        }
    }

    /// What the link knows of a peer that has not answered, and the cause, unless the peer has given it.
    pub fn silence(&mut self) -> (Silence, Option<Cause>) {
        match &mut self.routes.current {
            Route::Local(route) => route.silence(),
            Route::Wire(route) if route.peer_has_exited() => (Silence::Lost, Some(Cause::PeerGone)),
            Route::Wire(route) => {
                let (floor, address) =
                    (self.turn.env.settings.patience, route.path.envelope.destination);
                if !floor.is_zero() && route.is_unread(self.turn.qpn) {
                    (Silence::Unread, Some(Cause::PeerStopped))
                } else {
                    (Silence::Unexplained { floor }, Some(Cause::Silent { address }))
                }
            }
            &mut Route::Nowhere(lid) => (Silence::Lost, Some(Cause::NoSuchLid { lid })),
            Route::Down(_) => (Silence::Lost, Some(Cause::PathDown)),
            Route::None | Route::Group(_) => (Silence::Lost, None),
        }
    }

    /// Whether a Write or Read should wait for earlier requests, so as to take the direct route.
    #[inline]
    pub fn prefers_to_wait(&mut self, len: u32) -> bool {
        let Route::Local(route) = &mut self.routes.current else { return false };
        route.prefers_to_wait(&self.turn, len)
    }

    /// Like [`Self::prefers_to_wait`], for a QP that has a ring of its own.
    #[inline]
    pub fn prefers_direct(&mut self, len: u32) -> bool {
        let Route::Local(route) = &mut self.routes.current else { return false };
        route.prefers_direct(&self.turn, len)
    }

    /// Whether the peer is a process of this host that can be offered a ring.
    pub fn can_offer_ring(&self) -> bool {
        matches!(&self.routes.current, Route::Local(route) if route.has_qp_rings(self.turn.env))
    }

    /// Offers the peer a ring for the requests from `psn` on, if one is free.
    pub fn offer_ring(&self, psn: Psn) -> Option<Writer> {
        let Route::Local(route) = &self.routes.current else { return None };
        route.offer_ring(&self.turn, psn)
    }

    /// Offers a ring for datagrams like this one, if they go to a process of this host and a ring is
    /// free. It comes with the MTU of the port.
    pub fn offer_datagram_ring(&self, address: &Address, header: &Header) -> Option<(Writer, Mtu)> {
        let (env, topology) = (self.turn.env, self.turn.env.ports.topology());
        let (source, destination) = topology.endpoints(address).ok()?;
        let is_up = !self.is_down() && topology.is_active(address.port);
        if !is_up
            || destination.ip().is_multicast()
            || !env.uses_shared_memory(&topology, destination)
        {
            return None;
        }
        let outbound = self.links.fabric()?.outbound(Slot::of_qp(header.dest_qp)?).ok()??;
        let writer = outbound.offer_datagram_ring(
            &self.turn,
            local_envelope(&topology, (source, destination), address),
            header,
        )?;
        Some((writer, topology.port(address.port).ok()?.mtu))
    }

    /// Opens the region of a request that has just gone by the direct route, if that is mapped.
    pub fn open_mapped(&self, request: &Shortcut<'_>) -> Option<MappedRoute> {
        let Route::Local(route) = &self.routes.current else { return None };
        route.open_mapped(&self.turn, request)
    }

    /// Carries out a request by the direct route, or returns `false`.
    #[inline]
    pub fn shortcut(&mut self, request: &Shortcut<'_>) -> bool {
        let Route::Local(route) = &mut self.routes.current else { return false };
        route.shortcut(&self.turn, request)
    }
}
