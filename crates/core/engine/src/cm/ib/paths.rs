//! Alternate paths: an id's calls for them, and the device as the CM's path logic sees it.

use std::net::IpAddr;

use softverbs_proto::cm::{self as proto, Adapter, Peer, QpPaths};
use softverbs_proto::verbs::{QpType, Steward};
use softverbs_wire::cm::{AprStatus, CommId, Path, Spares};
use softverbs_wire::{Gid, Mtu, Qpn};

use crate::cm::host::Host;
use crate::cm::{Endpoint, Error, IdKey, Result, State};
use crate::os;

/// The two addresses of a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PathEnds {
    /// An address of one of the device's ports.
    pub source: IpAddr,
    pub destination: IpAddr,
}

impl PathEnds {
    pub(super) fn like(self, primary: &Path) -> Path {
        let (local_gid, remote_gid) = (self.source.into(), self.destination.into());
        Path { local_gid, remote_gid, ..primary.clone() }
    }
}

impl State {
    /// Checks a path at this end, and readies the wire for it.
    pub(super) fn check_alternate(&self, id: IdKey, ends: PathEnds) -> Result<()> {
        let PathEnds { source, destination } = ends;
        let record = self.record(id)?;
        if record.qp_type == QpType::Ud {
            return Err(Error::QpType { action: "give an alternate path to", qp_type: QpType::Ud });
        }
        if source.to_canonical().is_ipv4() != destination.to_canonical().is_ipv4() {
            return Err(Error::Family { from: source, to: destination });
        }
        let endpoint = self.host.endpoint(source.into()).ok_or(Error::NoDevice(source))?;
        if record.route.path.as_ref().is_some_and(|&(_, mtu)| endpoint.mtu < mtu) {
            return Err(crate::Error::Invalid("the alternate port's MTU is too small").into());
        }
        if !self.host.uses_shared_memory(destination.into()) {
            self.host.open_wire(endpoint.gid)?;
        }
        Ok(())
    }

    pub(in crate::cm) fn ib_load_alternate(&mut self, id: IdKey, ends: PathEnds) -> Result<()> {
        self.check_alternate(id, ends)?;
        let (manager, connection) = self.connection(id, "give an alternate path to")?;
        let agreement = manager.agreement(connection).ok_or(proto::Error::Unknown(connection))?;
        let path = ends.like(&agreement.path);
        Ok(manager.load_alternate(os::now(), connection, path)?)
    }

    pub(in crate::cm) fn ib_notify_migrated(&mut self, id: IdKey) -> Result<()> {
        let (manager, connection) = self.connection(id, "notify")?;
        Ok(manager.notify_migrated(connection)?)
    }

    /// Whether the alternate path of a request, if it has one, leads to a port of ours.
    pub(super) fn has_alternate_port(&self, request: CommId) -> bool {
        let agreement = self.ib.as_ref().and_then(|ib| ib.manager.agreement(request));
        let path = agreement.and_then(|agreement| agreement.alternate.as_ref());
        path.is_none_or(|path| self.host.endpoint(path.local_gid).is_some())
    }
}

/// Addresses of different kinds cannot reach the same peers.
fn kind_of(gid: Gid) -> (bool, bool, bool) {
    let ip = gid.ip();
    (ip.is_ipv4(), ip.is_loopback(), matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local()))
}

impl Adapter for Host {
    fn paths(&mut self, qpn: Qpn, peer: Qpn) -> Option<QpPaths> {
        self.node().ok()?.qps.get(qpn)?.paths(peer)
    }

    fn load(&mut self, qpn: Qpn, path: &Path, steward: Steward) -> Result<(), AprStatus> {
        let endpoint = self.endpoint(path.local_gid).ok_or(AprStatus::INVALID_GID)?;
        let remote = path.remote_gid.ip();
        if remote.is_ipv4() != endpoint.gid.ip().is_ipv4()
            || remote.is_unspecified()
            || remote.is_multicast()
        {
            return Err(AprStatus::INVALID_GID);
        }
        let qp = self.node().ok().and_then(|node| node.qps.get(qpn));
        qp.ok_or(AprStatus::INVALID_QPN)?
            .load_alternate(endpoint.address_of(path), path.local_ack_timeout, steward)
            .or(Err(AprStatus::REJECTED))
    }

    fn migrate(&mut self, qpn: Qpn) {
        if let Some(qp) = self.node().ok().and_then(|node| node.qps.get(qpn)) {
            qp.migrate();
        }
    }

    /// One address of each other port and, on the wire, of each other interface of a port.
    fn spares(&mut self, route: proto::Route, mtu: Mtu) -> Option<Spares> {
        self.node().ok().filter(|node| node.settings.failover)?;
        let on_wire = route.peer == Peer::Network;
        let place = |own: &Endpoint| (own.port, on_wire.then_some(own.ifindex));
        let suits = |own: &Endpoint| {
            own.mtu >= mtu && (kind_of(own.gid) == kind_of(route.local) || !on_wire)
        };
        let mut taken = vec![place(&self.endpoint(route.local)?)];
        let mut spares = Spares::default();
        for own in self.endpoints().into_iter().filter(suits) {
            if own.gid.ip().is_ipv4() == route.local.ip().is_ipv4() && !taken.contains(&place(&own))
            {
                taken.push(place(&own));
                spares.0.push(own.gid);
            }
        }
        Some(spares)
    }

    fn can_try(&mut self, route: proto::Route, first: proto::Route) -> bool {
        let Ok(node) = self.node() else { return false };
        let topology = node.ports.topology();
        // Both hosts may have the same private address, as on a container bridge.
        topology.is_local(route.remote) == topology.is_local(first.remote)
            && (first.peer != Peer::Network || kind_of(route.remote) == kind_of(first.remote))
            && topology.has_carrier(route.local)
            && !topology.is_cut_off(route.remote)
    }
}
