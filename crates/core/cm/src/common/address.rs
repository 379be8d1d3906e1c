//! Binding, listening, and resolving addresses, routes and multicast groups. Paths and groups
//! are made from IP addresses: on RoCEv2 as on Linux, and on InfiniBand as the subnet's administrator
//! would give them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use softverbs_config::Subnet;
use softverbs_os::Fd;
use softverbs_os::route::source_towards;
use softverbs_proto::verbs::{Address, QpType};
use softverbs_wire::cm::Path;
use softverbs_wire::roce::DEFAULT_HOP_LIMIT;
use softverbs_wire::{Gid, Lid, Mtu};

use super::event::{EventKind, IdKey};
use super::ids::Ids;
use super::record::{Record, Route};
use super::transport::Transport;
use crate::error::{Error, Phase, Result};
use crate::host::{Endpoint, Host};

/// Linux's limit, which is also its default.
const MAX_BACKLOG: usize = 1024;

impl Record {
    /// Whether a binding to `ip` takes only that address family.
    pub fn is_family_only(&self, ip: IpAddr) -> bool {
        let default = || ip.is_ipv4() || ip.is_unspecified() && system_binds_v6_only();
        self.options.family_only.unwrap_or_else(default)
    }
}

impl dyn Transport {
    pub fn bind(&mut self, id: IdKey, address: SocketAddr) -> Result<()> {
        self.bind_port(id, address, true)?;
        if self.ids().record(id)?.options.reuse_address { Ok(()) } else { self.publish_port(id) }
    }

    fn bind_port(&mut self, id: IdKey, mut address: SocketAddr, may_listen: bool) -> Result<()> {
        self.ids().record(id)?.require(Phase::Unbound, "bind")?;
        let endpoint = endpoint_for(&self.ids().host, address)?;
        address.set_port(self.reserve_port(id, address, may_listen)?);
        let record = self.ids().record_mut(id)?;
        (record.route.source, record.route.endpoint) = (Some(address), endpoint);
        record.phase = Phase::Bound;
        Ok(())
    }

    pub fn listen(&mut self, id: IdKey, backlog: usize) -> Result<()> {
        if self.ids().record(id)?.phase == Phase::Unbound {
            self.bind(id, (Ipv4Addr::UNSPECIFIED, 0).into())?;
        }
        self.ids().record(id)?.require(Phase::Bound, "listen on")?;
        self.start_listening(id)?;
        let record = self.ids().record_mut(id)?;
        record.phase = Phase::Listening;
        record.backlog = if backlog == 0 { MAX_BACKLOG } else { backlog.min(MAX_BACKLOG) };
        Ok(())
    }

    /// With a `timeout`, the next hop must answer within it.
    pub fn resolve_address(
        &mut self,
        id: IdKey,
        source: Option<SocketAddr>,
        mut destination: SocketAddr,
        timeout: Option<Duration>,
    ) -> Result<()> {
        require_scope(destination)?;
        if self.ids().record(id)?.phase == Phase::Unbound {
            let source = source.unwrap_or((wildcard_like(destination.ip()), 0).into());
            same_family(source, destination)?;
            if source.port() == 0 {
                self.bind_port(id, source, false)?
            } else {
                self.bind(id, source)?
            }
        }
        let record = self.ids().record(id)?;
        let (Phase::Bound, Some(bound)) = (record.phase, record.route.source) else {
            return Err(record.wrong_phase("resolve an address for"));
        };
        same_family(bound, destination)?;
        let bound_to = record.route.endpoint;
        let endpoint = match bound_to {
            Some(endpoint) => Some(endpoint),
            None if is_loopback(bound) && !stays_on_host(&self.ids().host, destination) => None,
            None => endpoint_towards(&self.ids().host, destination)?,
        };
        let Some(endpoint) = endpoint.filter(|endpoint| self.ids().host.is_up(endpoint)) else {
            self.ids().report(id, EventKind::AddressError, &[]);
            return Ok(());
        };
        let own_ip = match destination {
            _ if !bound.ip().is_unspecified() => bound.ip(),
            SocketAddr::V4(_) => endpoint.gid.ip(),
            SocketAddr::V6(_) => Ipv6Addr::from(endpoint.gid.0).into(),
        };
        if destination.ip().is_unspecified() {
            destination.set_ip(own_ip);
        }
        let source = endpoint.scoped(SocketAddr::new(own_ip, bound.port()));
        let solicit = |_| self.ids().host.solicit_neighbour(&endpoint, destination.ip());
        let neighbour = timeout.map_or(Ok(None), solicit)?;
        self.set_source(id, own_ip.to_canonical());
        let (source, destination, endpoint) = (Some(source), Some(destination), Some(endpoint));
        let route = Route { source, destination, endpoint, path: None };
        self.ids().finish_resolving(id, route, neighbour.zip(timeout))
    }
}

fn is_loopback(address: SocketAddr) -> bool {
    address.ip().to_canonical().is_loopback()
}

fn stays_on_host(host: &Host, destination: SocketAddr) -> bool {
    destination.ip().is_unspecified() || host.is_local(destination.ip().into())
}

fn endpoint_for(host: &Host, address: SocketAddr) -> Result<Option<Endpoint>> {
    let ip = address.ip();
    if ip.is_unspecified() {
        return Ok(None);
    }
    require_scope(address)?;
    match host.endpoint(ip.into()) {
        Some(endpoint) => Ok(Some(endpoint)),
        // Linux binds to loopback without a device, and libfabric finds no provider if that fails.
        None if is_loopback(address) => Ok(None),
        None if host.is_local(ip.into()) => Err(Error::NoDevice(ip)),
        None => Err(Error::ForeignAddress(ip)),
    }
}

/// The source that the routing table gives, if a device has it. Any address of the right
/// family can reach this host, or a multicast group.
pub(crate) fn endpoint_towards(host: &Host, destination: SocketAddr) -> Result<Option<Endpoint>> {
    let ip = destination.ip().to_canonical();
    let target = if ip.is_unspecified() { loopback_like(ip) } else { ip };
    if let Some(endpoint) = host.endpoint(target.into()) {
        return Ok(Some(endpoint));
    }
    let routed = || source_towards(destination).map(|source| host.endpoint(source.into()));
    if ip.is_multicast()
        && let Ok(Some(endpoint)) = routed()
    {
        return Ok(Some(endpoint));
    }
    if ip.is_multicast() || host.is_local(target.into()) {
        return Ok(host.endpoints().into_iter().find(|own| own.gid.ip().is_ipv4() == ip.is_ipv4()));
    }
    let no_route = |errno: Errno| softverbs_report::Error::Unreachable {
        peer: ip,
        errno: errno.raw_os_error(),
    };
    routed().map_err(|errno| match errno {
        Errno::NETUNREACH | Errno::HOSTUNREACH => no_route(errno).into(),
        _ => errno.into(),
    })
}

pub(crate) fn wildcard_like(ip: IpAddr) -> IpAddr {
    if ip.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

fn loopback_like(ip: IpAddr) -> IpAddr {
    if ip.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() }
}

fn same_family(from: SocketAddr, to: SocketAddr) -> Result<()> {
    let same = from.is_ipv4() == to.is_ipv4();
    if same { Ok(()) } else { Err(Error::Family { from: from.ip(), to: to.ip() }) }
}

fn require_scope(address: SocketAddr) -> Result<()> {
    match address {
        SocketAddr::V6(v6) if v6.ip().is_unicast_link_local() && v6.scope_id() == 0 => {
            Err(Error::NoScope(address.ip()))
        }
        _ => Ok(()),
    }
}

/// A new socket shows the setting even where there is no `/proc`.
fn system_binds_v6_only() -> bool {
    let open =
        || net::socket_with(AddressFamily::INET6, SocketType::DGRAM, SocketFlags::CLOEXEC, None);
    Fd::open(open).and_then(net::sockopt::ipv6_v6only) == Ok(true)
}

/// The time-out code of a QP, unless the id has its own: 537 ms.
const ACK_TIMEOUT: u8 = 17;
/// The rate code for 10 Gb/s. Nothing is paced by it.
const PACKET_RATE: u8 = 3;

impl Route {
    /// The address vector of the path.
    pub(crate) fn address(&self) -> Option<Address> {
        let (endpoint, (path, _)) = self.endpoint.as_ref().zip(self.path.as_ref())?;
        Some(endpoint.address_of(path))
    }
}

fn path_of(host: &Host, record: &Record) -> Result<(Path, Mtu)> {
    let (source, destination) = record.ends("resolve a route for")?;
    let endpoint = record.endpoint("resolve a route for")?;
    // Code 0 turns a QP's timer off, but the CM's own waits need a real one.
    let ack_timeout = record.options.ack_timeout.filter(|&code| code > 0).unwrap_or(ACK_TIMEOUT);
    let remote_gid = Gid::from(destination.ip());
    // The endpoint stands in for loopback at both ends if the device has none.
    let is_to_self = is_loopback(destination)
        && !endpoint.gid.ip().is_loopback()
        && host.endpoint(remote_gid).is_none();
    let path = Path {
        local_lid: Path::PERMISSIVE_LID,
        remote_lid: Path::PERMISSIVE_LID,
        local_gid: endpoint.gid,
        remote_gid: if is_to_self { endpoint.gid } else { remote_gid },
        flow_label: (u32::from(source.port()) * 31 + u32::from(destination.port())) & 0xf_ffff,
        packet_rate: PACKET_RATE,
        traffic_class: record.options.traffic_class,
        hop_limit: DEFAULT_HOP_LIMIT,
        local_ack_timeout: ack_timeout.min(31),
        ..Path::default()
    };
    if endpoint.lid.is_none() {
        return Ok((path, endpoint.mtu));
    }
    let path =
        host.with_lids(Path { flow_label: 0, hop_limit: 0, packet_rate: endpoint.rate, ..path });
    host.lead_to(endpoint, Lid(path.remote_lid), path.remote_gid)?;
    Ok((path, endpoint.mtu))
}

impl Ids {
    pub fn resolve_route(&mut self, id: IdKey) -> Result<()> {
        let record = self.record(id)?;
        record.require(Phase::AddressResolved, "resolve a route for")?;
        let path = path_of(&self.host, record)?;
        let record = self.record_mut(id)?;
        (record.route.path, record.phase) = (Some(path), Phase::RouteResolved);
        self.report(id, EventKind::RouteResolved, &[]);
        Ok(())
    }

    /// Returns the MGID, which on RoCE is the group's IP address.
    pub fn join_group(&mut self, id: IdKey, group: IpAddr) -> Result<Gid> {
        const ACTION: &str = "join a multicast group with";
        let record = self.record(id)?;
        if record.qp_type != QpType::Ud {
            return Err(Error::QpType { action: ACTION, qp_type: record.qp_type });
        }
        if !matches!(record.phase, Phase::Bound | Phase::AddressResolved) {
            return Err(record.wrong_phase(ACTION));
        }
        let (endpoint, group) = (record.endpoint(ACTION)?, group.to_canonical());
        if !group.is_multicast() {
            return Err(softverbs_report::Error::Invalid("that is not a multicast address").into());
        }
        if endpoint.gid.ip().is_ipv4() != group.is_ipv4() {
            return Err(Error::Family { from: endpoint.gid.ip(), to: group });
        }
        let address = Address {
            dgid: group.into(),
            sgid_index: endpoint.gid_index,
            hop_limit: DEFAULT_HOP_LIMIT,
            traffic_class: record.options.traffic_class,
            is_global: true,
            port: endpoint.port,
            ..Address::default()
        };
        let address = endpoint.lid.map_or(address, |_| {
            let (dgid, static_rate) = (Subnet::mgid_of(group, endpoint.pkey), endpoint.rate);
            let dlid = Lid::of_group(dgid).0;
            Address { dgid, dlid, static_rate, sgid_index: 0, hop_limit: 0, ..address }
        });
        self.report(id, EventKind::GroupJoined(address), &[]);
        Ok(address.dgid)
    }
}
