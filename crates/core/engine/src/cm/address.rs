//! Binding, listening and address resolution.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use softverbs_wire::Gid;

use super::names::wildcard_like;
use super::ports::Binding;
use super::record::Phase;
use super::{Endpoint, Error, EventKind, IdKey, Result, State};
use crate::os::fork::Fd;
use crate::os::route::source_towards;

/// Linux's limit, which is also its default.
const MAX_BACKLOG: usize = 1024;

impl State {
    pub(super) fn bind(&mut self, id: IdKey, address: SocketAddr) -> Result<()> {
        self.bind_port(id, address, true)?;
        if self.record(id)?.options.reuse_address || self.host.is_iwarp() {
            return Ok(());
        }
        self.publish(id).inspect_err(|_| self.unbind(id))
    }

    /// Binds within this process. Only other processes' names are looked at, and none is claimed.
    fn bind_port(
        &mut self,
        id: IdKey,
        mut address: SocketAddr,
        for_publishing: bool,
    ) -> Result<()> {
        self.record(id)?.require(Phase::Unbound, "bind")?;
        let endpoint = self.endpoint_for(address)?;
        let binding = Binding { for_publishing, ..self.binding(id, address)? };
        address.set_port(if self.host.is_iwarp() {
            self.iwarp_bind(binding, address)?
        } else {
            self.ports.bind(&self.host, binding)?
        });
        let record = self.record_mut(id)?;
        (record.route.source, record.route.endpoint) = (Some(address), endpoint);
        record.phase = Phase::Bound;
        Ok(())
    }

    fn unbind(&mut self, id: IdKey) {
        self.ports.unbind(id);
        if let Some(record) = self.ids.get_mut(&id) {
            (record.phase, record.route) = (Phase::Unbound, Default::default());
        }
    }

    /// Makes the binding exclusive, and visible to other processes.
    fn publish(&mut self, id: IdKey) -> Result<()> {
        let record = self.record(id)?;
        let source = record.route.source.ok_or(record.wrong_phase("listen on"))?;
        let binding = Binding { shared: false, ..self.binding(id, source)? };
        self.ports.publish(&self.host, binding)
    }

    pub(super) fn binding(&self, id: IdKey, address: SocketAddr) -> Result<Binding> {
        let record = self.record(id)?;
        let family_only = record.options.family_only.unwrap_or_else(|| match address.ip() {
            IpAddr::V4(_) => true,
            IpAddr::V6(ip) => ip.is_unspecified() && system_binds_v6_only(),
        });
        let address = SocketAddr::new(address.ip().to_canonical(), address.port());
        let shared = record.options.reuse_address;
        Ok(Binding { id, space: record.space, address, family_only, shared, for_publishing: true })
    }

    fn endpoint_for(&self, address: SocketAddr) -> Result<Option<Endpoint>> {
        let ip = address.ip();
        if ip.is_unspecified() {
            return Ok(None);
        }
        require_scope(address)?;
        match self.host.endpoint(Gid::from(ip)) {
            Some(endpoint) => Ok(Some(endpoint)),
            None if self.host.is_local(ip.into()) => Err(Error::NoDevice(ip)),
            None => Err(Error::ForeignAddress(ip)),
        }
    }

    pub(super) fn listen(&mut self, id: IdKey, backlog: usize) -> Result<()> {
        if self.record(id)?.phase == Phase::Unbound {
            self.bind(id, (Ipv4Addr::UNSPECIFIED, 0).into())?;
        }
        self.record(id)?.require(Phase::Bound, "listen on")?;
        if self.host.is_iwarp() {
            self.iwarp_listen(id)?;
        } else {
            self.publish(id)?;
            self.ib_listen(id)?;
        }
        let record = self.record_mut(id)?;
        record.phase = Phase::Listening;
        record.backlog = if backlog == 0 { MAX_BACKLOG } else { backlog.min(MAX_BACKLOG) };
        Ok(())
    }

    pub(super) fn resolve_address(
        &mut self,
        id: IdKey,
        source: Option<SocketAddr>,
        mut destination: SocketAddr,
    ) -> Result<()> {
        require_scope(destination)?;
        if self.record(id)?.phase == Phase::Unbound {
            let source = source.unwrap_or((wildcard_like(destination.ip()), 0).into());
            same_family(source, destination)?;
            if source.port() == 0 {
                self.bind_port(id, source, false)?
            } else {
                self.bind(id, source)?
            }
        }
        let record = self.record(id)?;
        let (Phase::Bound, Some(bound)) = (record.phase, record.route.source) else {
            return Err(record.wrong_phase("resolve an address for"));
        };
        same_family(bound, destination)?;
        let endpoint = match record.route.endpoint {
            Some(endpoint) => Some(endpoint),
            None => self.endpoint_towards(destination)?,
        };
        let Some(endpoint) = endpoint.filter(|endpoint| self.host.is_up(endpoint)) else {
            self.report(id, EventKind::AddressError, &[]);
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
        self.ports.settle(id, own_ip.to_canonical());
        let record = self.record_mut(id)?;
        (record.route.source, record.route.destination) = (Some(source), Some(destination));
        (record.route.endpoint, record.phase) = (Some(endpoint), Phase::AddressResolved);
        self.report(id, EventKind::AddressResolved, &[]);
        Ok(())
    }

    /// The source that the routing table gives, if a device has it. Any address of the right
    /// family can reach this host, or a multicast group.
    pub(super) fn endpoint_towards(&self, destination: SocketAddr) -> Result<Option<Endpoint>> {
        let ip = destination.ip().to_canonical();
        let target = if ip.is_unspecified() { loopback_like(ip) } else { ip };
        if let Some(endpoint) = self.host.endpoint(target.into()) {
            return Ok(Some(endpoint));
        }
        let routed = || source_towards(destination).map(|source| self.host.endpoint(source.into()));
        if ip.is_multicast()
            && let Ok(Some(endpoint)) = routed()
        {
            return Ok(Some(endpoint));
        }
        if ip.is_multicast() || self.host.is_local(target.into()) {
            return Ok(self
                .host
                .endpoints()
                .into_iter()
                .find(|own| own.gid.ip().is_ipv4() == ip.is_ipv4()));
        }
        Ok(routed()?)
    }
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
