//! The IB CM's events become those of ids.

use std::net::SocketAddr;

use softverbs_proto::cm::{self as proto, Event, Peer, ReadDepths, Slot};
use softverbs_proto::time::Time;
use softverbs_proto::verbs::QpType;
use softverbs_wire::cm::{
    AprStatus, CommId, IpHeader, Mad, Path, PortSpace, RejectReason, Rep, Req, ServiceId, SidrRep,
    SidrStatus, TransportType,
};
use softverbs_wire::{Gid, Mtu};

use super::Link;
use crate::cm::channel::Queued;
use crate::cm::record::{Options, Phase, Record};
use crate::cm::{EventKind, IdKey, Route, State, Terms};
use crate::explain::Cause;
use crate::fault::Direction;
use crate::os;

/// A dropped request is not repeated for seconds. Local ones are kept beyond the backlog instead,
/// up to this many.
const MAX_LOCAL_BACKLOG: usize = 1 << 16;

/// A REQ or a SIDR_REQ.
struct Request<'a> {
    connection: CommId,
    peer: Peer,
    service: ServiceId,
    qp_type: Option<QpType>,
    terms: Terms,
    private_data: &'a [u8],
}

enum Refusal {
    Reject(RejectReason),
    /// Say nothing, so that the peer asks again.
    Backlog,
}

impl State {
    pub(in crate::cm) fn ib_receive(&mut self, route: proto::Route, mad: &Mad) {
        if self.host.is_cut(&route)
            || self.ib().is_err()
            || !self.passes_faults(Direction::In, route, mad)
        {
            return;
        }
        if let Ok(ib) = self.ib() {
            // Duplicates and latecomers are part of the protocol.
            let _ = ib.manager.handle_mad(os::now(), route, mad);
        }
    }

    pub(in crate::cm) fn ib_peer_died(&mut self, slot: Slot) {
        if let Some(ib) = &mut self.ib {
            ib.manager.handle_peer_death(os::now(), slot);
        }
        self.peer_died = true;
        self.ib_flush();
        self.peer_died = false;
    }

    pub(in crate::cm) fn ib_deadline(&self) -> Option<Time> {
        let ib = self.ib.as_ref()?;
        [
            ib.manager.next_deadline(),
            ib.late.next_due(),
            ib.redials.next_due(),
            self.finder.retry_at,
        ]
        .into_iter()
        .flatten()
        .min()
    }

    pub(in crate::cm) fn ib_timeout(&mut self, now: Time) {
        self.retry_searches(now);
        self.release_late(now);
        self.redial_due(now);
        if let Some(ib) = &mut self.ib {
            ib.manager.handle_timeout(now);
        }
    }

    /// Passes on whatever the CM has to report and to send.
    pub(in crate::cm) fn ib_flush(&mut self) {
        if let Some(ib) = &mut self.ib {
            ib.manager.tend_paths(os::now(), &mut self.host);
        }
        while let Some((connection, event)) =
            self.ib.as_mut().and_then(|ib| ib.manager.poll_event())
        {
            self.on_event(connection, event);
        }
        for (id, farewell) in self.ib.iter_mut().flat_map(|ib| ib.manager.drain_farewells()) {
            self.host.set_farewell(id, &farewell);
        }
        while let Some(transmit) = self.ib.as_mut().and_then(|ib| ib.manager.poll_transmit()) {
            if self.host.is_cut(&transmit.route) {
                // A known failure ends in the specified time, even if the peer is alive.
                self.ib_lose_patience(transmit.mad.sender());
            } else if self.passes_faults(Direction::Out, transmit.route, &transmit.mad) {
                if self.host.node().is_ok_and(|node| node.settings.strict) {
                    self.ib_lose_patience(transmit.mad.sender());
                }
                self.host.send(&transmit);
            }
        }
    }

    fn on_event(&mut self, connection: CommId, event: Event) {
        let id = self.ib.as_ref().and_then(|ib| ib.ids.get(&connection).copied());
        if id.is_some_and(|id| self.redials_after(id, connection, &event)) {
            return;
        }
        let (kind, private_data): (_, &[u8]) = match &event {
            Event::Request(route, req) => {
                return self.on_request(&Request::connect(connection, route, req));
            }
            Event::ResolutionRequest(route, req) => {
                return self.on_request(&Request {
                    connection,
                    peer: route.peer,
                    service: req.service_id,
                    qp_type: Some(QpType::Ud),
                    terms: Terms::default(),
                    private_data: &req.private_data,
                });
            }
            Event::Reply(rep) => (EventKind::ConnectResponse(reply_terms(rep)), &rep.private_data),
            Event::Established => (EventKind::Established, &[]),
            Event::Rejected(rej) => (EventKind::Rejected(rej.reason), &rej.private_data),
            Event::TimedOut => (EventKind::Unreachable, &[]),
            &Event::Disconnected { timed_out } => (EventKind::Disconnected { timed_out }, &[]),
            Event::TimeWaitExit => (EventKind::TimeWaitExit, &[]),
            Event::AlternatePath(Some(AprStatus::LOADED)) => (EventKind::AlternatePathLoaded, &[]),
            &Event::AlternatePath(status) => (EventKind::AlternatePathRefused(status), &[]),
            Event::Resolved(rep) => (self.resolution(id, rep), &rep.private_data),
        };
        if let Some(id) = id {
            self.report(id, kind, private_data);
        }
    }

    fn resolution(&self, id: Option<IdKey>, rep: &SidrRep) -> EventKind {
        let route = id.and_then(|id| self.ids.get(&id)).map(|record| &record.route);
        match route.and_then(Route::address) {
            Some(address) if rep.status == SidrStatus::SUCCESS => {
                EventKind::DatagramService { address, qpn: rep.qpn, qkey: rep.qkey }
            }
            _ => EventKind::DatagramRefused(rep.status),
        }
    }

    fn on_request(&mut self, request: &Request) {
        let Err(refusal) = self.admit(request) else { return };
        let (now, connection) = (os::now(), request.connection);
        let Some(manager) = self.ib.as_mut().map(|ib| &mut ib.manager) else { return };
        // These fail only if the peer has withdrawn the request meanwhile.
        let _ = match (refusal, request.qp_type) {
            (Refusal::Backlog, _) => return manager.discard(connection),
            (Refusal::Reject(RejectReason::INVALID_SERVICE_ID), Some(QpType::Ud)) => {
                manager.answer_resolution(connection, Err(SidrStatus::UNSUPPORTED), &[])
            }
            (_, Some(QpType::Ud)) => {
                manager.answer_resolution(connection, Err(SidrStatus::REJECTED), &[])
            }
            (Refusal::Reject(reason), _) => manager.reject(now, connection, reason, &[]),
        };
        manager.release(now, connection);
    }

    pub(in crate::cm) fn listener(&self, space: PortSpace, address: SocketAddr) -> Option<IdKey> {
        self.ports.covering(space, address).find(|&id| self.is_listening(id))
    }

    fn is_listening(&self, id: IdKey) -> bool {
        self.record(id).is_ok_and(|record| record.phase == Phase::Listening)
    }

    /// Gives the request an id, and tells its listener.
    fn admit(&mut self, request: &Request) -> Result<(), Refusal> {
        const NO_SERVICE: Refusal = Refusal::Reject(RejectReason::INVALID_SERVICE_ID);
        const MISMATCH: Refusal = Refusal::Reject(RejectReason::CONSUMER);
        let (space, port) = request.service.split();
        if !self.ports.on_port(space, port).any(|binding| self.is_listening(binding.id)) {
            return Err(NO_SERVICE);
        }
        let path = self.requested_path(request);
        let (header, private_data) = if space.is_raw() {
            let (path, _) = path.as_ref().ok_or(NO_SERVICE)?;
            let (source, destination) = ((path.remote_gid.ip(), 0).into(), path.local_gid.ip());
            (IpHeader { source, destination }, request.private_data)
        } else {
            IpHeader::parse(request.private_data).or(Err(MISMATCH))?
        };
        let source = SocketAddr::new(header.destination, port);
        let found = self.listener(space, source).map(|id| (id, &self.ids[&id]));
        let Some((listener_id, listener)) =
            found.filter(|(_, it)| request.qp_type == Some(it.qp_type))
        else {
            self.explain_refusal(source, Cause::OtherListener);
            return Err(MISMATCH);
        };
        let backlog =
            if request.peer == Peer::Network { listener.backlog } else { MAX_LOCAL_BACKLOG };
        if listener.queued.len() >= backlog {
            self.explain_refusal(source, Cause::Backlog);
            return Err(Refusal::Backlog);
        }
        let gid = path.as_ref().map_or(Gid::from(source.ip()), |(path, _)| path.local_gid);
        let endpoint = self.host.endpoint(gid).ok_or(Refusal::Reject(RejectReason::INVALID_GID))?;
        if !self.has_alternate_port(request.connection) {
            return Err(Refusal::Reject(RejectReason::INVALID_ALT_GID));
        }
        let [source, destination] =
            [source, header.source].map(|address| Some(endpoint.scoped(address)));
        let mut record = Record::new(listener.channel, space, listener.qp_type);
        record.options =
            Options { traffic_class: listener.options.traffic_class, ..Options::default() };
        record.route = Route { source, destination, endpoint: Some(endpoint), path };
        (record.phase, record.link) = (Phase::Connecting, Link::Open(request.connection));

        let id = self.insert(record);
        if let Some(ib) = &mut self.ib {
            ib.ids.insert(request.connection, id);
        }
        let (kind, private_data) =
            (EventKind::ConnectRequest(request.terms), private_data.to_vec());
        if !self.enqueue(Queued { id: listener_id, kind, private_data, request: Some(id) }) {
            self.close(id);
        }
        Ok(())
    }

    /// A SIDR_REQ names none.
    fn requested_path(&self, request: &Request) -> Option<(Path, Mtu)> {
        let agreement = self.ib.as_ref()?.manager.agreement(request.connection)?;
        (request.qp_type != Some(QpType::Ud)).then(|| (agreement.path.clone(), agreement.mtu))
    }
}

impl<'a> Request<'a> {
    fn connect(connection: CommId, route: &proto::Route, req: &'a Req) -> Self {
        let qp_type = match req.transport_type {
            TransportType::RC => Some(QpType::Rc),
            TransportType::UC => Some(QpType::Uc),
            _ if req.is_xrc() => Some(QpType::XrcRecv),
            _ => None,
        };
        let terms = Terms {
            depths: ReadDepths::from_peer(req.responder_resources, req.initiator_depth),
            retry_count: req.retry_count,
            rnr_retry_count: req.rnr_retry_count,
            flow_control: req.flow_control,
            remote_qpn: req.local_qpn,
            remote_srq: req.srq,
        };
        let (peer, service) = (route.peer, req.service_id);
        Self { connection, peer, service, qp_type, terms, private_data: &req.private_data }
    }
}

fn reply_terms(rep: &Rep) -> Terms {
    Terms {
        depths: ReadDepths::from_peer(rep.responder_resources, rep.initiator_depth),
        retry_count: 0,
        rnr_retry_count: rep.rnr_retry_count,
        flow_control: rep.flow_control,
        remote_qpn: rep.local_qpn,
        remote_srq: rep.srq,
    }
}
