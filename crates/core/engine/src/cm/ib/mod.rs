//! Ids over the InfiniBand CM: their calls become its messages.

mod attributes;
mod faults;
mod finder;
mod incoming;
mod paths;
mod redial;

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};

use softverbs_proto::cm::{self as proto, Connect, Ece, Manager, Offer, Peer, ReadDepths, Timing};
use softverbs_proto::verbs::QpType;
use softverbs_wire::cm::{
    self as wire, CommId, IpHeader, Path, RejectReason, ServiceId, SidrStatus, TransportType,
};
use softverbs_wire::{Gid, Mtu};

pub(super) use self::finder::Finder;
pub use self::paths::PathEnds;
use super::record::{Phase, Record};
use super::{DATAGRAM_QKEY, Error, EventKind, IdKey, Params, Result, State};
use crate::os;
use crate::udp::DEFAULT_HOP_LIMIT;

/// The time-out code of a QP, unless the id has its own: 537 ms.
const ACK_TIMEOUT: u8 = 17;
/// The rate code for 10 Gb/s. Nothing is paced by it.
const PACKET_RATE: u8 = 3;
const REQ_PRIVATE_DATA: usize = 92;
const SIDR_REQ_PRIVATE_DATA: usize = 216;

/// The IB CM of this process, and the id behind each of its connections.
pub(super) struct Ib {
    pub manager: Manager,
    ids: HashMap<CommId, IdKey>,
    late: faults::Late,
    redials: redial::Redials,
}

/// An id's connection.
#[derive(Clone)]
pub(super) enum Link {
    None,
    /// The request, while the process that it should go to is being found.
    Unsent {
        offer: Offer<'static>,
        private_data: Vec<u8>,
        retry_count: u8,
    },
    Open(CommId),
}

impl Record {
    pub(super) fn ends(&self, action: &'static str) -> Result<(SocketAddr, SocketAddr)> {
        self.route.source.zip(self.route.destination).ok_or(self.wrong_phase(action))
    }

    /// The path that Linux would make up: on RoCE nobody is asked for one.
    fn path(&self) -> Result<(Path, Mtu)> {
        let (source, destination) = self.ends("resolve a route for")?;
        let endpoint = self.endpoint("resolve a route for")?;
        let path = Path {
            local_lid: Path::PERMISSIVE_LID,
            remote_lid: Path::PERMISSIVE_LID,
            local_gid: endpoint.gid,
            remote_gid: Gid::from(destination.ip()),
            flow_label: (u32::from(source.port()) * 31 + u32::from(destination.port())) & 0xf_ffff,
            packet_rate: PACKET_RATE,
            traffic_class: self.options.traffic_class,
            hop_limit: DEFAULT_HOP_LIMIT,
            // Code 0 turns a QP's timer off, but the CM's own waits need a real one.
            local_ack_timeout: self
                .options
                .ack_timeout
                .filter(|&code| code > 0)
                .unwrap_or(ACK_TIMEOUT)
                .min(31),
            ..Path::default()
        };
        Ok((path, endpoint.mtu))
    }

    /// `wanted` limits the depths that the caller left open.
    fn offer(&self, params: &Params, wanted: ReadDepths) -> Result<Offer<'static>> {
        let endpoint = self.endpoint("connect")?;
        let max = endpoint.read_depths;
        let depth = |given: Option<u8>, wanted: u8, max: u8| match given {
            Some(given) if given > max && self.qp_type.is_reliable() => {
                Err(Error::ReadDepth { given, max })
            }
            given => Ok(given.unwrap_or(wanted.min(max))),
        };
        Ok(Offer {
            ca_guid: endpoint.guid,
            qpn: params.qpn,
            depths: ReadDepths {
                incoming: depth(params.incoming_reads, wanted.incoming, max.incoming)?,
                outgoing: depth(params.outgoing_reads, wanted.outgoing, max.outgoing)?,
            },
            rnr_retry_count: params.rnr_retry_count,
            flow_control: params.flow_control,
            srq: params.srq,
            ece: self.options.ece,
            private_data: &[],
        })
    }
}

impl State {
    /// Starts the CM, and with it this process's presence in the fabric, on first use.
    fn ib(&mut self) -> Result<&mut Ib> {
        let slot = self.host.slot()?;
        let new = || Ib {
            manager: Manager::new(slot, || os::random() as u32),
            ids: HashMap::new(),
            late: faults::Late::default(),
            redials: redial::Redials::default(),
        };
        Ok(self.ib.get_or_insert_with(new))
    }

    fn connection(&mut self, id: IdKey, action: &'static str) -> Result<(&mut Manager, CommId)> {
        let record = self.ids.get(&id).ok_or(Error::Closed)?;
        match (&record.link, &mut self.ib) {
            (&Link::Open(connection), Some(ib)) => Ok((&mut ib.manager, connection)),
            _ => Err(record.wrong_phase(action)),
        }
    }

    pub(super) fn ib_listen(&mut self, id: IdKey) -> Result<()> {
        self.ib()?;
        let (service, addresses) = self.service_of(id).ok_or(Error::Closed)?;
        self.host.listen_on_wire(service, &addresses)
    }

    pub(super) fn ib_stop_listening(&self, id: IdKey) {
        let listens = self.record(id).is_ok_and(|record| record.phase == Phase::Listening);
        if let Some((service, addresses)) = self.service_of(id).filter(|_| listens) {
            self.host.set_listening(service, &addresses, false);
        }
    }

    fn service_of(&self, id: IdKey) -> Option<(ServiceId, Vec<IpAddr>)> {
        let binding = self.ports.binding(id)?;
        Some((ServiceId::new(binding.space, binding.address.port()), self.ports.published(id)))
    }

    pub(super) fn ib_resolve_route(&mut self, id: IdKey) -> Result<()> {
        let record = self.record_mut(id)?;
        record.require(Phase::AddressResolved, "resolve a route for")?;
        (record.route.path, record.phase) = (Some(record.path()?), Phase::RouteResolved);
        self.report(id, EventKind::RouteResolved, &[]);
        Ok(())
    }

    pub(super) fn ib_connect(&mut self, id: IdKey, params: &Params) -> Result<()> {
        let record = self.record(id)?;
        record.require(Phase::RouteResolved, "connect")?;
        let header_len = if record.space.is_raw() { 0 } else { IpHeader::LEN };
        let room =
            if record.qp_type == QpType::Ud { SIDR_REQ_PRIVATE_DATA } else { REQ_PRIVATE_DATA };
        let room = room - header_len;
        if params.private_data.len() > room {
            return Err(wire::Error::PrivateData { len: params.private_data.len(), room }.into());
        }
        let offer = record.offer(params, ReadDepths { incoming: u8::MAX, outgoing: u8::MAX })?;
        let (space, (source, destination)) = (record.space, record.ends("connect")?);
        let header = IpHeader { source, destination: destination.ip() }.encode();
        let private_data = [&header[..header_len], params.private_data].concat();
        let is_local = self.host.uses_shared_memory(destination.ip().into());
        if !is_local {
            self.host.open_wire(record.endpoint("connect")?.gid)?;
        }
        if let Some(ends) = record.options.alternate {
            self.check_alternate(id, ends)?;
        }
        self.ib()?;
        let record = self.record_mut(id)?;
        record.link = Link::Unsent { offer, private_data, retry_count: params.retry_count };
        record.phase = Phase::Connecting;
        if is_local {
            self.find_listener(id, space, destination);
        } else {
            self.ib_dial(id, destination);
        }
        Ok(())
    }

    /// Does nothing if the id was closed while its peer was being found.
    fn send_request(&mut self, id: IdKey, peer: Peer) {
        let now = os::now();
        let (Some(record), Some(ib)) = (self.ids.get_mut(&id), &mut self.ib) else { return };
        let (
            &Link::Unsent { offer, ref private_data, retry_count },
            Some((path, mtu)),
            Some(destination),
        ) = (&record.link, record.route.path.clone(), record.route.destination)
        else {
            return;
        };
        let (service, timing) =
            (ServiceId::new(record.space, destination.port()), Timing::default());
        let sent = if record.qp_type == QpType::Ud {
            let route = proto::Route { peer, local: path.local_gid, remote: path.remote_gid };
            ib.manager.resolve(now, route, service, timing, private_data)
        } else {
            let transport = match record.qp_type {
                QpType::Rc => TransportType::RC,
                QpType::Uc => TransportType::UC,
                _ => TransportType::EXTENDED,
            };
            let alternate = record.options.alternate.map(|ends| ends.like(&path));
            let to =
                Connect { peer, service, path, alternate, transport, mtu, retry_count, timing };
            ib.manager.connect(now, to, &Offer { private_data, ..offer })
        };
        let connection = sent.expect("the private data was measured when the id connected");
        record.link = Link::Open(connection);
        ib.ids.insert(connection, id);
    }

    /// Checks the terms of an acceptance, before the QP is touched, and gives its read depths.
    pub(super) fn ib_accept_depths(&mut self, id: IdKey, params: &Params) -> Result<ReadDepths> {
        let (manager, connection) = self.connection(id, "accept")?;
        let wanted =
            manager.agreement(connection).map(|agreement| agreement.depths).unwrap_or_default();
        manager.check_accept(connection, params.private_data)?;
        Ok(self.record(id)?.offer(params, wanted)?.depths)
    }

    pub(super) fn ib_accept(
        &mut self,
        id: IdKey,
        params: &Params,
        depths: ReadDepths,
    ) -> Result<()> {
        let now = os::now();
        let mut offer = self.record(id)?.offer(params, depths)?;
        offer.ece.vendor_id = self.ib_remote_ece(id).vendor_id;
        let (manager, connection) = self.connection(id, "accept")?;
        Ok(manager.accept(
            now,
            connection,
            &Offer { private_data: params.private_data, ..offer },
        )?)
    }

    pub(super) fn ib_accept_datagrams(&mut self, id: IdKey, params: &Params) -> Result<()> {
        let (manager, request) = self.connection(id, "accept")?;
        Ok(manager.answer_resolution(
            request,
            Ok((params.qpn, DATAGRAM_QKEY)),
            params.private_data,
        )?)
    }

    pub(super) fn ib_reject(
        &mut self,
        id: IdKey,
        reason: RejectReason,
        private_data: &[u8],
    ) -> Result<()> {
        let (now, qp_type) = (os::now(), self.record(id)?.qp_type);
        let (manager, connection) = self.connection(id, "reject")?;
        Ok(match qp_type {
            QpType::Ud => {
                manager.answer_resolution(connection, Err(SidrStatus::REJECTED), private_data)
            }
            _ => manager.reject(now, connection, reason, private_data),
        }?)
    }

    pub(super) fn ib_establish(&mut self, id: IdKey) -> Result<()> {
        let (manager, connection) = self.connection(id, "establish")?;
        Ok(manager.confirm(connection)?)
    }

    pub(super) fn ib_notify_established(&mut self, id: IdKey) -> Result<()> {
        let now = os::now();
        let (manager, connection) = self.connection(id, "notify")?;
        if manager.state(connection) == Some(proto::State::Established) {
            return Err(Error::AlreadyEstablished);
        }
        Ok(manager.notify_established(now, connection)?)
    }

    pub(super) fn ib_disconnect(&mut self, id: IdKey) -> Result<()> {
        self.record(id)?.require(Phase::Connecting, "disconnect")?;
        let now = os::now();
        if let Ok((manager, connection)) = self.connection(id, "disconnect") {
            // As on Linux, it is no error that there is nothing to disconnect yet.
            let _ = manager.disconnect(now, connection);
        }
        Ok(())
    }

    pub(super) fn ib_remote_ece(&mut self, id: IdKey) -> Ece {
        let connection = self.connection(id, "query").ok();
        let agreement = connection.and_then(|(manager, connection)| manager.agreement(connection));
        agreement.map(|agreement| agreement.remote_ece).unwrap_or_default()
    }

    pub(super) fn ib_release(&mut self, link: &Link) {
        if let (&Link::Open(connection), Some(ib)) = (link, &mut self.ib) {
            ib.ids.remove(&connection);
            ib.redials.forget(connection);
            ib.manager.release(os::now(), connection);
        }
    }
}
