//! Resolving a path on a device, and the destinations of datagrams.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use softverbs_engine::verbs::{self, Address};
use softverbs_engine::wire;
use softverbs_os::source_towards;

use crate::types::During;
use crate::{
    Backend, Device, Error, ErrorKind, Path, ProtectionDomain, Qpn, Result, Transport, backend,
};

/// The room that the routing header takes at the start of a datagram's receive.
pub const GRH_LEN: usize = wire::roce::GRH_LEN;

impl Path {
    /// Settles the port and the source GID, which is also returned.
    pub(crate) fn resolve(&self, device: &Device) -> Result<(Address, IpAddr)> {
        let destination = self.destination.to_canonical();
        let is_routed = self.source.is_none()
            && (device.backend() == Backend::Softverbs
                || device.transport() != Transport::InfiniBand);
        let routed = is_routed.then(|| source_towards((destination, 0).into()).ok()).flatten();
        let ports = device.info()?.ports;
        let ports = ports.iter().filter(|port| self.port.is_none_or(|asked| asked == port.number));
        let sources = ports.flat_map(|port| {
            port.addresses.iter().zip(&port.gid_indexes).map(move |(&ip, &index)| (port, ip, index))
        });
        let best = sources
            .filter(|&(_, ip, _)| match self.source {
                Some(source) => source.to_canonical() == ip,
                None => ip.is_ipv4() == destination.is_ipv4(),
            })
            .min_by_key(|&(port, ip, _)| (!port.active, ip != destination, Some(ip) != routed));
        let (port, source, sgid_index) = best.ok_or_else(|| {
            Error::new(ErrorKind::Unreachable, format!("no port has a source for {destination}"))
        })?;
        let address = Address {
            dgid: destination.into(),
            flow_label: self.flow_label,
            sgid_index,
            hop_limit: self.hop_limit,
            traffic_class: self.traffic_class,
            is_global: true,
            dlid: self.lid,
            sl: self.service_level,
            port: port.number,
            ..Address::default()
        };
        Ok((address, source))
    }
}

struct Resolved {
    raw: backend::AddressHandle,
    to: verbs::Destination,
    domain: ProtectionDomain,
}

/// Where datagrams go: an address handle, with a queue pair and its Q_Key. See
/// [`Work::to`](crate::Work::to). Clones refer to the same one.
#[derive(Clone)]
pub struct Destination(Arc<Resolved>);

impl ProtectionDomain {
    /// Makes the address of a datagram queue pair, or with [`Qpn::MULTICAST`] of a group.
    ///
    /// # Errors
    ///
    /// [`Unreachable`](crate::ErrorKind::Unreachable) if no port has an address to send from.
    pub fn create_destination(
        &self,
        path: impl Into<Path>,
        queue_pair: Qpn,
        qkey: u32,
    ) -> Result<Destination> {
        Destination::new(self, &path.into(), queue_pair, qkey).during("create a destination")
    }
}

impl Destination {
    fn new(domain: &ProtectionDomain, path: &Path, qpn: Qpn, qkey: u32) -> Result<Self> {
        let (address, _) = path.resolve(domain.device())?;
        let to = verbs::Destination { address, qpn: wire::Qpn::new(qpn.0), qkey };
        let raw = domain.0.raw.create_address_handle(&address)?;
        Ok(Self(Arc::new(Resolved { raw, to, domain: domain.clone() })))
    }

    /// The GID that it leads to.
    pub fn address(&self) -> IpAddr {
        self.0.to.address.dgid.ip()
    }

    /// The queue pair that it leads to.
    pub fn queue_pair(&self) -> Qpn {
        Qpn(self.0.to.qpn.get())
    }

    #[inline]
    pub(crate) fn within(&self, domain: &ProtectionDomain) -> Result<verbs::Destination> {
        let foreign = || Error::invalid("the destination belongs to another protection domain");
        self.0.domain.is(domain).then_some(self.0.to).ok_or_else(foreign)
    }

    #[inline]
    pub(crate) fn handles(&self) -> backend::Handles<'_> {
        backend::Handles::Datagram(&self.0.raw)
    }
}

impl fmt::Debug for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Destination").field(&self.address()).field(&self.queue_pair()).finish()
    }
}
