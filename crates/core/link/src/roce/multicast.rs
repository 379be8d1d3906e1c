//! IP multicast. A packet leaves by the interface of its source address, and by no other.

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use softverbs_port::GidEntry;
use softverbs_port::udp::Binding;
use softverbs_proto::verbs::Address;
use softverbs_report::{Error, Result};
use softverbs_wire::{Gid, Qpn, crc32};

use super::endpoint::Endpoint;
use super::wire::{DatagramRoute, Wire};

const LOOPBACK_IFINDEX: u32 = 1;

/// The IP group that carries an InfiniBand group's packets from addresses `like` this one.
pub(super) fn ip_group(mgid: Gid, like: Gid) -> Gid {
    let hash = crc32(0, &mgid.0);
    if like.ip().is_ipv4() {
        IpAddr::from(Ipv4Addr::from_bits(239 << 24 | hash & 0xff_ffff)).into()
    } else {
        Gid::new(0xff15 << 48, hash.into())
    }
}

impl Wire {
    /// Whether a group's packets take the interface of `entry`. Shared memory stands in for loopback.
    fn carries(&self, entry: &GidEntry, mgid: Gid) -> bool {
        entry.gid.ip().is_ipv4() == mgid.ip().is_ipv4()
            && (self.env.settings.no_shm || entry.ifindex != LOOPBACK_IFINDEX)
    }

    /// Receives a group's packets from the interfaces of all ports, if any of them can bring some.
    pub(crate) fn join_group(&self, mgid: Gid) -> Result<Option<Arc<Endpoint>>> {
        let (settings, topology) = (&self.env.settings, self.env.ports.topology());
        let own = topology.ports[0].infiniband;
        let mgid = own.map_or(mgid, |own| ip_group(mgid, own.address));
        let entries = topology.entries().filter(|entry| self.carries(entry, mgid));
        let mut interfaces: Vec<_> = entries.map(|entry| entry.ifindex).collect();
        interfaces.dedup();
        let Some(&scope) = interfaces.first() else { return Ok(None) };
        // The kernel heeds the scope only for a group that is confined to one link.
        let binding = Binding { gid: mgid, scope, port: settings.udp_port };
        let start = |socket| {
            Endpoint::start(&self.env, (&self.keeper.receiver, &self.flows), binding, socket)
        };
        match binding.group_receiver(&interfaces).and_then(start) {
            Ok(endpoint) => Ok(Some(endpoint)),
            // As with unicast, whoever cannot have the port still hears local peers.
            Err(error) if error.kind() == io::ErrorKind::AddrInUse && !settings.no_shm => Ok(None),
            Err(error) => Err(Error::os("join an IP multicast group")(error)),
        }
    }

    /// The route from `source` to a group, unless its interface does not carry that group.
    pub(crate) fn group_route(
        &self,
        (source, mgid): (&GidEntry, Gid),
        address: &Address,
    ) -> Result<Option<DatagramRoute>> {
        let is_infiniband = self.env.settings.is_infiniband();
        if !self.carries(source, if is_infiniband { source.gid } else { mgid }) {
            return Ok(None);
        }
        let route = self.datagram_route((source, mgid), address, Qpn::MULTICAST)?;
        let enabled = route.path.enable_multicast(source.ifindex, self.env.settings.no_shm);
        enabled.map(|()| Some(route)).map_err(Error::os("set up IP multicast"))
    }
}
