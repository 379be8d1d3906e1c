//! The passive side: matching a request with its listener.

use std::net::SocketAddr;

use softverbs_os as os;
use softverbs_proto::cm::{self as proto, Peer, ReadDepths};
use softverbs_proto::explain::Cause;
use softverbs_proto::verbs::{Discard, QpType};
use softverbs_wire::cm::{
    CommId, IpHeader, Path, RejectReason, Req, ServiceId, SidrReq, SidrStatus, TransportType,
};
use softverbs_wire::{Gid, Lid};

use super::state::IbCm;
use crate::common::{ConnParam, Record, Route, Transport};
use crate::error::Phase;
use crate::host::Endpoint;

/// A dropped request is not repeated for seconds. Local ones are kept beyond the backlog instead,
/// up to this many.
const MAX_LOCAL_BACKLOG: usize = 1 << 16;

/// A REQ or a SIDR_REQ.
pub(super) struct IncomingRequest<'a> {
    connection: CommId,
    peer: Peer,
    service: ServiceId,
    pkey: u16,
    qp_type: Option<QpType>,
    param: ConnParam,
    private_data: &'a [u8],
}

enum Refusal {
    Reject(RejectReason),
    /// No answer is sent, so the peer asks again.
    Backlog,
}

impl IbCm {
    pub(super) fn on_request(&mut self, request: &IncomingRequest) {
        let Err(refusal) = self.admit(request) else { return };
        let (now, connection) = (os::now(), request.connection);
        let Some(manager) = &mut self.manager else { return };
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

    /// Gives the request an id, and tells its listener.
    fn admit(&mut self, request: &IncomingRequest) -> Result<(), Refusal> {
        const NO_SERVICE: Refusal = Refusal::Reject(RejectReason::INVALID_SERVICE_ID);
        const MISMATCH: Refusal = Refusal::Reject(RejectReason::CONSUMER);
        let (space, port) = request.service.split();
        if !self.ports.on_port(space, port).any(|binding| self.is_listening(binding.id)) {
            return Err(NO_SERVICE);
        }
        let agreement = self.manager.as_ref().and_then(|it| it.agreement(request.connection));
        let alternate = agreement.and_then(|agreement| agreement.alternate.clone());
        // A SIDR_REQ names no path.
        let path = agreement.filter(|_| request.qp_type != Some(QpType::Ud));
        let path = path.map(|agreement| (agreement.path.clone(), agreement.mtu));
        let (header, private_data) = if space.is_raw() {
            let (path, _) = path.as_ref().ok_or(NO_SERVICE)?;
            let (source, destination) = ((path.remote_gid.ip(), 0).into(), path.local_gid.ip());
            (IpHeader { source, destination }, request.private_data)
        } else {
            IpHeader::parse(request.private_data).or(Err(MISMATCH))?
        };
        let source = SocketAddr::new(header.destination, port);
        let found = self.listener(space, source).map(|id| (id, &self.ids.records[&id]));
        let Some((listener_id, listener)) =
            found.filter(|(_, it)| request.qp_type == Some(it.qp_type))
        else {
            self.ids.explain_refusal(source, Cause::OtherListener);
            return Err(MISMATCH);
        };
        let backlog =
            if request.peer == Peer::Network { listener.backlog } else { MAX_LOCAL_BACKLOG };
        if listener.queued.len() >= backlog {
            self.ids.explain_refusal(source, Cause::Backlog);
            return Err(Refusal::Backlog);
        }
        let endpoint = match (&path, request.peer) {
            (Some((path, _)), _) => self.ids.host.endpoint(path.local_gid),
            (None, Peer::Network) => self.ids.host.endpoint(Gid::from(source.ip())),
            (None, Peer::Process(_)) => self.ids.host.endpoint_reached_at(source.ip()),
        };
        let endpoint = endpoint.ok_or(Refusal::Reject(RejectReason::INVALID_GID))?;
        let ends = (source, header.source);
        let endpoint =
            self.enter_subnet(endpoint, request.pkey, ends, path.as_ref().map(|it| &it.0))?;
        if alternate.is_some_and(|path| self.ids.host.endpoint(path.local_gid).is_none()) {
            return Err(Refusal::Reject(RejectReason::INVALID_ALT_GID));
        }
        let [source, destination] =
            [source, header.source].map(|address| Some(endpoint.scoped(address)));
        let mut record = Record::new(listener.channel, space, listener.qp_type);
        record.options.traffic_class = listener.options.traffic_class;
        record.route = Route { source, destination, endpoint: Some(endpoint), path };
        (record.phase, record.is_unaccepted) = (Phase::Connecting, true);
        let id = self.ids.insert(record);
        self.add_connection(id, request.connection);
        self.report_request(listener_id, id, request.param, private_data.to_vec());
        Ok(())
    }

    /// Checks that a request has the port's link layer and, on InfiniBand, one of its partitions. It then
    /// makes the peer's LID lead to the peer's address. Returns the endpoint in that partition.
    fn enter_subnet(
        &self,
        endpoint: Endpoint,
        sent_pkey: u16,
        (to, from): (SocketAddr, SocketAddr),
        path: Option<&Path>,
    ) -> Result<Endpoint, Refusal> {
        const BAD_LID: Refusal = Refusal::Reject(RejectReason::INVALID_LID);
        let host = &self.ids.host;
        let has_lids = |path: &Path| path.subnet_local && Lid(path.remote_lid).is_unicast();
        if path.is_some_and(|path| has_lids(path) != endpoint.lid.is_some()) {
            self.ids.explain_refusal(to, Cause::OtherLinkLayer);
            return Err(BAD_LID);
        } else if endpoint.lid.is_none() {
            return Ok(endpoint);
        }
        let Some(endpoint) = host.in_partition(endpoint, sent_pkey) else {
            host.count_discard(Discard::BadPkey);
            self.ids.explain_refusal(to, Cause::Pkey { own: endpoint.pkey, sent: sent_pkey });
            // This is what Linux says of any path that it cannot use.
            return Err(Refusal::Reject(RejectReason::INVALID_GID));
        };
        let peer = path.map_or(from.ip().into(), |path| path.remote_gid);
        let lid = path.map(|path| Lid(path.remote_lid)).or_else(|| host.lid_at(peer));
        host.answer_to(path.map_or(to.ip().into(), |path| path.local_gid));
        host.lead_to(&endpoint, lid.unwrap_or_default(), peer).map(|()| endpoint).or(Err(BAD_LID))
    }
}

impl<'a> IncomingRequest<'a> {
    pub fn from_sidr_req(connection: CommId, route: &proto::Route, req: &'a SidrReq) -> Self {
        Self {
            connection,
            peer: route.peer,
            service: req.service_id,
            pkey: req.pkey,
            qp_type: Some(QpType::Ud),
            param: ConnParam::default(),
            private_data: &req.private_data,
        }
    }

    pub fn from_req(connection: CommId, route: &proto::Route, req: &'a Req) -> Self {
        let qp_type = match req.transport_type {
            TransportType::RC => Some(QpType::Rc),
            TransportType::UC => Some(QpType::Uc),
            _ if req.is_xrc() => Some(QpType::XrcRecv),
            _ => None,
        };
        let param = ConnParam {
            depths: ReadDepths::from_peer(req.responder_resources, req.initiator_depth),
            retry_count: req.retry_count,
            rnr_retry_count: req.rnr_retry_count,
            flow_control: req.flow_control,
            remote_qpn: req.local_qpn,
            remote_srq: req.srq,
        };
        Self {
            connection,
            peer: route.peer,
            service: req.service_id,
            pkey: req.pkey,
            qp_type,
            param,
            private_data: &req.private_data,
        }
    }
}
