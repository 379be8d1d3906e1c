//! InfiniBand's addresses. Links and the connection manager go by IP addresses, and this is where
//! LIDs become those.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use softverbs_config::address::IpNet;
use softverbs_config::{Settings, SettingsError, Subnet};
use softverbs_proto::verbs::Address;
use softverbs_report::{Error, Result};
use softverbs_wire::infiniband::{Grh, Lrh, Routing};
use softverbs_wire::{Gid, Lid};

use super::interfaces::Interface;
use super::{GidEntry, Ports, Topology};

/// What IPv6 demands of every link. It is assumed beyond a router, where we cannot know.
const ROUTED_MTU: u32 = 1280;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct InfinibandPort {
    /// The base LID, or 0 if the port has never had an address.
    pub lid: Lid,
    pub gid: Gid,
    /// The IP address that both follow from.
    pub address: Gid,
    /// That address with the length of its prefix.
    pub network: IpNet,
}

impl InfinibandPort {
    /// `members` are the port's addresses, best first. It stays with its `old` one while it can.
    pub(super) fn new(
        subnet: &Subnet,
        members: &[(IpAddr, &Interface)],
        old: Option<Self>,
    ) -> Self {
        let kept = members.iter().find(|(ip, _)| old.is_some_and(|old| old.address.ip() == *ip));
        let Some(&(ip, interface)) = kept.or(members.first()) else {
            return old.unwrap_or_default();
        };
        let network = interface.networks.iter().copied().find(|network| network.addr() == ip);
        let (lid, gid) = (subnet.lid_of(ip), subnet.gid_of(ip));
        Self { lid, gid, address: ip.into(), network: network.unwrap_or(ip.into()) }
    }
}

/// The subnet as one device knows it.
#[derive(Clone, Debug)]
pub(super) struct SubnetView {
    settings: Arc<Subnet>,
    learnt: Arc<Learnt>,
}

/// What rdma_cm, which is given IP addresses, has found out and the settings do not say.
#[derive(Clone, Debug, Default)]
struct Learnt {
    /// Our address and the peer's, by our port and the peer's first LID.
    paths: HashMap<(u8, Lid), (Gid, Gid)>,
    /// Loopback addresses at which we have been called, although no port has them.
    aliases: HashSet<Gid>,
}

impl SubnetView {
    pub fn new(settings: &Settings) -> Option<Self> {
        let view = || Self { settings: Arc::new(settings.subnet.clone()), learnt: Arc::default() };
        settings.is_infiniband().then(view)
    }

    /// Whether the LID of an address vector decides where it leads. It does not for our own upper
    /// protocols, which know their peers by IP address and put that in the place of the GID.
    pub fn goes_by_lid(&self, address: &Address) -> bool {
        let Address { is_global, dgid, dlid, .. } = *address;
        !is_global
            || dgid == Gid::ZERO
            || Lid(dlid).is_multicast()
            || self.settings.is_port_gid(dgid)
    }
}

impl Topology {
    fn infiniband(&self, port: u8) -> Option<(&SubnetView, &InfinibandPort)> {
        self.subnet.as_ref().zip(self.port(port).ok()?.infiniband.as_ref())
    }

    /// The IP address of the port that `lid` leads to from ours.
    pub fn address_of(&self, port: u8, lid: Lid) -> Option<Gid> {
        let (SubnetView { settings, learnt }, own) = self.infiniband(port)?;
        let first = Some(settings.first_of(lid)).filter(|_| lid.is_unicast())?;
        if first == settings.first_of(own.lid) {
            return Some(own.address);
        } else if let Some(&(_, peer)) = learnt.paths.get(&(port, first)) {
            return Some(peer);
        }
        let is_like_ours = |ip: IpAddr| ip.is_ipv4() == own.address.ip().is_ipv4();
        let others = || {
            let interfaces = self.interfaces.iter().filter(|interface| !interface.loopback);
            interfaces.flat_map(|it| &it.networks).filter(|network| is_like_ours(network.addr()))
        };
        // A network that is too large for the LIDs would claim them all.
        let in_other =
            |&network| settings.address_in(network, lid).filter(|_| settings.fits(network));
        let found = (settings.fixed_address(lid))
            .or_else(|| settings.address_in(own.network, lid))
            .or_else(|| others().map(IpNet::addr).find(|&ip| settings.is_lid_of(lid, ip)))
            .or_else(|| others().find_map(in_other));
        found.map(Gid::from)
    }

    pub(super) fn endpoints_by_lid(
        &self,
        view: &SubnetView,
        address: &Address,
    ) -> Result<(&GidEntry, Gid)> {
        let (&Address { port, dgid, is_global, sgid_index, .. }, lid) =
            (address, Lid(address.dlid));
        let own = self.port(port)?.infiniband.unwrap_or_default();
        let learnt = view.learnt.paths.get(&(port, view.settings.first_of(lid)));
        let source = learnt.and_then(|&(source, _)| self.entry(source)).or(self.entry(own.address));
        let source = (source.filter(|_| !is_global || sgid_index == 0))
            .ok_or(Error::NoGid { port, index: sgid_index })?;
        let destination = if lid.is_multicast() {
            Some(dgid).filter(|mgid| is_global && mgid.ip().is_multicast())
        } else {
            // A port takes no packet whose GRH names another.
            let has_dgid = |ip: &Gid| dgid.guid() as u32 == ip.guid() as u32;
            self.address_of(port, lid).filter(|ip| !is_global || dgid == Gid::ZERO || has_dgid(ip))
        };
        Ok((source, destination.ok_or(Error::NoSuchLid(lid))?))
    }

    /// The LID and the GID of the port at `address`, on this host or another.
    pub fn port_at(&self, address: Gid) -> Option<(Lid, Gid)> {
        let (settings, ip) = (&self.subnet.as_ref()?.settings, address.ip());
        let own = self.port_with(address).and_then(|port| self.infiniband(port));
        Some(
            own.map_or_else(
                || (settings.lid_of(ip), settings.gid_of(ip)),
                |it| (it.1.lid, it.1.gid),
            ),
        )
    }

    /// The headers of the packets for an address vector that has these [ends](Self::endpoints).
    #[inline]
    pub fn routing(&self, address: &Address, ends: (&GidEntry, Gid)) -> Option<Routing> {
        self.subnet.as_ref()?;
        self.infiniband_routing(address, ends)
    }

    fn infiniband_routing(
        &self,
        address: &Address,
        (source, destination): (&GidEntry, Gid),
    ) -> Option<Routing> {
        let (view, own) = self.infiniband(address.port)?;
        let (source_gid, dlid) = match destination {
            _ if view.goes_by_lid(address) => (own.gid, Lid(address.dlid)),
            group if group.ip().is_multicast() => (source.gid, Lid::of_group(group)),
            peer => (source.gid, self.port_at(peer)?.0),
        };
        let path_bits = u16::from(address.src_path_bits) % (1 << view.settings.lmc);
        let (source, service_level) = (Lid(own.lid.0 | path_bits), address.sl & 0x0f);
        let &Address { dgid, flow_label, traffic_class, hop_limit, .. } = address;
        let grh =
            Grh { source: source_gid, destination: dgid, flow_label, traffic_class, hop_limit };
        let lrh = Lrh { source, destination: dlid, service_level, virtual_lane: 0 };
        Some(Routing { lrh, grh: address.is_global.then_some(grh) })
    }

    /// The addresses that a packet from a process of this host stands for, unless it is for another
    /// port than ours.
    pub fn local_ends(&self, Routing { lrh, grh }: &Routing) -> Option<(Gid, Gid)> {
        let ours = |lid| {
            let mut ports = self.ports.iter().filter_map(|port| port.infiniband);
            let settings = &self.subnet.as_ref()?.settings;
            ports.find(|port| settings.first_of(port.lid) == settings.first_of(lid))
        };
        let address = |lid| ours(lid).map(|port| port.address).or_else(|| self.address_of(1, lid));
        let destination = match grh.filter(|_| lrh.destination.is_multicast()) {
            Some(grh) => grh.destination,
            None => address(lrh.destination).filter(|&it| self.answers_to(loopback_host(it)))?,
        };
        Some((address(lrh.source).unwrap_or(destination), destination))
    }

    /// Whether a packet from this host is for us, given the [`loopback_host`] of its destination. The
    /// sender has checked any other kind of address, but cannot know which loopback addresses we use.
    pub fn answers_to(&self, host: u8) -> bool {
        let aliases = self.subnet.iter().flat_map(|view| view.learnt.aliases.iter().copied());
        let mut ours = self.entries().map(|entry| entry.gid).chain(aliases);
        host == 0 || ours.any(|address| loopback_host(address) == host)
    }

    /// The longest IP packet that gets from `source` to `destination`.
    pub fn link_mtu(&self, source: &GidEntry, destination: Gid) -> u32 {
        let (ip, own) =
            (destination.ip(), self.interfaces.iter().find(|it| it.index == source.ifindex));
        let is_on = |it: &&Interface| it.has(ip) || it.networks.iter().any(|it| it.contains(&ip));
        let way = own.filter(|own| ip.is_multicast() || is_on(own));
        let beyond =
            way.or_else(|| self.interfaces.iter().find(is_on)).map_or(ROUTED_MTU, |it| it.mtu);
        own.map_or(ROUTED_MTU, |own| own.mtu).min(beyond)
    }

    /// Refuses a list that gives the LID of one of our ports to another address.
    pub(super) fn check_listed_lids(&self) -> Result<(), SettingsError> {
        let Some(SubnetView { settings, .. }) = &self.subnet else { return Ok(()) };
        for own in self.ports.iter().filter_map(|port| port.infiniband) {
            let clashes = |it: &&(IpAddr, Lid)| {
                it.1 == settings.first_of(own.lid) && it.0 != own.address.ip()
            };
            if let Some((ip, lid)) = settings.lids.iter().find(clashes) {
                let problem = format!("it clashes with the LID of {}; list that too", own.address);
                let value = format!("{ip}={lid}");
                return Err(SettingsError { variable: Settings::LID, value, problem });
            }
        }
        Ok(())
    }
}

/// The last byte of a loopback address, and 0 for any other.
pub fn loopback_host(address: Gid) -> u8 {
    if address.ip().is_loopback() { address.0[15] } else { 0 }
}

impl Ports {
    /// Makes `lid` lead from `port` to the peer of a connection between the addresses `ends`, ours
    /// first. Unless the connection takes the `wire`, it is enough that `lid` leads to this host.
    pub fn learn(&self, port: u8, lid: Lid, ends: (Gid, Gid), wire: bool) -> Result<()> {
        let (topology, peer) = (self.topology(), ends.1);
        let Some((view, own)) = topology.infiniband(port) else { return Ok(()) };
        let first = view.settings.first_of(lid);
        let is_ours = first == view.settings.first_of(own.lid);
        if is_ours && !topology.is_local(peer) {
            return Err(Error::LidClash { lid, first: own.address, second: peer });
        }
        let address = Address { port, dlid: lid.0, ..Address::default() };
        let is_known = topology.endpoints(&address).is_ok_and(|(source, destination)| {
            if wire { (source.gid, destination) == ends } else { topology.is_local(destination) }
        });
        if !is_ours && !is_known {
            self.update_learnt(|learnt| _ = learnt.paths.insert((port, first), ends));
        }
        Ok(())
    }

    /// From now on takes local packets for `address`, a loopback address to which a connection has come.
    pub fn answer_to(&self, address: Gid) {
        if !self.topology().answers_to(loopback_host(address)) {
            self.update_learnt(|learnt| _ = learnt.aliases.insert(address));
        }
    }

    fn update_learnt(&self, update: impl FnOnce(&mut Learnt)) {
        let _ = self.change(1, |new| {
            if let Some(view) = &mut new.subnet {
                update(Arc::make_mut(&mut view.learnt));
            }
        });
    }
}
