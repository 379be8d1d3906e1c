//! The requests that ids send to connect, and those that wait for a listener to appear.

use std::collections::{HashMap, HashSet, VecDeque};
use std::net::SocketAddr;
use std::time::Duration;

use softverbs_os as os;
use softverbs_proto::cm::{Connect, Event, Manager, Offer, Peer, ReadDepths, Route, Timing};
use softverbs_proto::time::Time;
use softverbs_proto::verbs::QpType;
use softverbs_report::explain::Leniency;
use softverbs_wire::cm::{
    CommId, IpHeader, Path, PortSpace, RejectReason, ServiceId, TransportType,
};

use crate::common::{IdKey, Params, PathEnds, Record, WatchedFd, listen_grace};
use crate::error::{Error, Result};
use crate::host::Host;

const REQ_PRIVATE_DATA: usize = 92;
const SIDR_REQ_PRIVATE_DATA: usize = 216;
const LOOKUP_INTERVAL: Duration = Duration::from_millis(5);
const RESEND_INTERVAL: Duration = Duration::from_millis(20);

/// What a REQ or a REP says of this end, but for the private data. `max` limits open depths.
pub(super) fn offer(record: &Record, params: &Params, max: ReadDepths) -> Result<Offer<'static>> {
    Ok(Offer {
        ca_guid: record.endpoint("connect")?.guid,
        qpn: params.qpn,
        depths: record.read_depths(params, max)?,
        rnr_retry_count: params.rnr_retry_count,
        flow_control: params.flow_control,
        srq: params.srq,
        ece: record.options.ece,
        private_data: &[],
    })
}

pub(super) struct OutgoingRequest {
    offer: Offer<'static>,
    private_data: Vec<u8>,
    retry_count: u8,
}

impl OutgoingRequest {
    pub fn new(record: &Record, params: &Params) -> Result<Self> {
        let header_len = if record.space.is_raw() { 0 } else { IpHeader::LEN };
        let room =
            if record.qp_type == QpType::Ud { SIDR_REQ_PRIVATE_DATA } else { REQ_PRIVATE_DATA };
        Params::check_private_data(params.private_data, room - header_len)?;
        let offer = offer(record, params, ReadDepths { incoming: u8::MAX, outgoing: u8::MAX })?;
        let (source, destination) = record.ends("connect")?;
        let header = IpHeader { source, destination: destination.ip() }.encode();
        let private_data = [&header[..header_len], params.private_data].concat();
        Ok(Self { offer, private_data, retry_count: params.retry_count })
    }

    pub fn send(
        &self,
        (manager, host): (&mut Manager, &Host),
        record: &Record,
        peer: Peer,
    ) -> Option<CommId> {
        let &Self { offer, ref private_data, retry_count } = self;
        let ((path, mtu), destination) = record.route.path.clone().zip(record.route.destination)?;
        let service = ServiceId::new(record.space, destination.port());
        let (now, timing, pkey) = (os::now(), Timing::default(), record.route.endpoint?.pkey);
        let sent = if record.qp_type == QpType::Ud {
            let route = Route { peer, local: path.local_gid, remote: path.remote_gid };
            manager.resolve(now, route, (service, pkey), timing, private_data)
        } else {
            let transport = match record.qp_type {
                QpType::Rc => TransportType::RC,
                QpType::Uc => TransportType::UC,
                _ => TransportType::EXTENDED,
            };
            let alternate = record.options.alternate.map(|ends| alternate_path(host, ends, &path));
            let to = Connect {
                peer,
                service,
                path,
                alternate,
                pkey,
                transport,
                mtu,
                retry_count,
                timing,
            };
            manager.connect(now, to, &Offer { private_data, ..offer })
        };
        Some(sent.expect("the private data was measured when the id connected"))
    }
}

pub(super) fn alternate_path(host: &Host, ends: PathEnds, primary: &Path) -> Path {
    let (local_gid, remote_gid) = (ends.source.into(), ends.destination.into());
    host.with_lids(Path { local_gid, remote_gid, ..primary.clone() })
}

/// Checks a path at this end, and readies the wire for it.
pub(super) fn check_alternate(host: &Host, record: &Record, ends: PathEnds) -> Result<()> {
    let PathEnds { source, destination } = ends;
    if record.qp_type == QpType::Ud {
        return Err(Error::QpType { action: "give an alternate path to", qp_type: QpType::Ud });
    }
    if source.to_canonical().is_ipv4() != destination.to_canonical().is_ipv4() {
        return Err(Error::Family { from: source, to: destination });
    }
    let endpoint = host.endpoint(source.into()).ok_or(Error::NoDevice(source))?;
    if record.route.path.as_ref().is_some_and(|&(_, mtu)| endpoint.mtu < mtu) {
        return Err(
            softverbs_report::Error::Invalid("the alternate port's MTU is too small").into()
        );
    }
    if !host.uses_shared_memory(destination.into()) {
        host.open_wire(endpoint.gid)?;
    }
    Ok(())
}

pub(super) type Target = (PortSpace, SocketAddr);

/// The searches for the local process that listens on a port, for which no caller waits. Ids with
/// the same target share one search, and so one descriptor.
#[derive(Default)]
pub(super) struct Lookups {
    pending: HashMap<Target, Lookup>,
    last_found: Option<Target>,
    pub retry_at: Option<Time>,
}

#[derive(Default)]
struct Lookup {
    /// Each id comes with the time at which it stops waiting for a listener.
    ids: Vec<(IdKey, Time)>,
    socket: Option<WatchedFd>,
    /// An earlier query has found no listener.
    has_missed: bool,
}

impl Lookups {
    /// Returns whether the caller has to query the target, because no query is under way.
    pub fn add(&mut self, host: &Host, target: Target, id: IdKey) -> bool {
        let lookup = self.pending.entry(target).or_default();
        lookup.ids.push((id, os::now() + listen_grace(host, self.last_found == Some(target))));
        lookup.socket.is_none()
    }

    /// Waits for the answer on `socket` or, without one, for the time to query again.
    pub fn wait(&mut self, target: Target, socket: Option<WatchedFd>) {
        if socket.is_none() {
            self.retry_at.get_or_insert(os::now() + LOOKUP_INTERVAL);
        }
        self.pending.entry(target).or_default().socket = socket;
    }

    /// Returns the ids that stop waiting: all if a listener was `found`, else those out of time.
    pub fn finish(&mut self, target: Target, found: bool) -> Vec<IdKey> {
        let Some(Lookup { mut ids, has_missed, .. }) = self.pending.remove(&target) else {
            return Vec::new();
        };
        if found && has_missed {
            Leniency::LateListener.note();
        }
        let now = os::now();
        let done: Vec<_> = ids.extract_if(.., |it| found || it.1 <= now).map(|it| it.0).collect();
        if !done.is_empty() {
            self.last_found = found.then_some(target);
        }
        if !ids.is_empty() {
            self.pending.insert(target, Lookup { ids, socket: None, has_missed: true });
            self.wait(target, None);
        }
        done
    }

    /// Returns the targets to query again.
    pub fn take_due(&mut self, now: Time) -> Vec<Target> {
        let Some(_) = self.retry_at.take_if(|at| *at <= now) else { return Vec::new() };
        self.pending.iter().filter(|(_, it)| it.socket.is_none()).map(|(&to, _)| to).collect()
    }
}

/// Asks again when another host refuses the port at which it last answered. Its server is probably
/// between two listeners, and a kernel's CM does not hold the request as our keeper does.
#[derive(Default)]
pub(super) struct Retries {
    pub last_answered: Option<SocketAddr>,
    /// The requests that may be repeated, each with the time until which it may.
    pub sent: HashMap<CommId, (OutgoingRequest, Time)>,
    pub waiting: VecDeque<Retry>,
    /// The ids whose latest request was sent in the place of a rejected one.
    repeated: HashSet<IdKey>,
}

pub(super) struct Retry {
    pub id: IdKey,
    pub due: Time,
    pub grace_end: Time,
}

impl Retries {
    /// Returns the request to send again later, if the event is a REJ to hide from the program.
    pub fn on_event(
        &mut self,
        id: IdKey,
        connection: CommId,
        destination: Option<SocketAddr>,
        event: &Event,
    ) -> Option<OutgoingRequest> {
        let was_repeated = self.repeated.remove(&id);
        match (event, self.sent.remove(&connection)) {
            (Event::Reply(_), _) => {
                self.last_answered = destination;
                if was_repeated {
                    Leniency::SwallowedReject.note();
                }
            }
            (Event::Rejected(rej), Some((request, grace_end)))
                if rej.reason == RejectReason::INVALID_SERVICE_ID =>
            {
                let due = os::now() + RESEND_INTERVAL;
                if due < grace_end {
                    self.repeated.insert(id);
                    self.waiting.push_back(Retry { id, due, grace_end });
                    return Some(request);
                }
                self.last_answered = None;
            }
            _ => {}
        }
        None
    }
}
