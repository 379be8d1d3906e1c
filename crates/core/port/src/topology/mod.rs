//! Ports: which addresses each has, in which order, and at what MTU.

pub(crate) mod interfaces;
mod order;
mod subnet;

use std::net::{IpAddr, Ipv4Addr};
use std::sync::{Arc, Mutex};

use arc_swap::{ArcSwap, ArcSwapOption, Guard};
use softverbs_config::limits::{GID_TABLE_LEN, MAX_PORTS};
use softverbs_config::{LinkRate, PortName, PortSpec, Settings, SettingsError, Subnet, Which};
use softverbs_os::{Fd, lock};
use softverbs_proto::verbs::Address;
use softverbs_report::{Error, Result, within};
use softverbs_wire::{Gid, Mtu};

use self::interfaces::Interface;
use self::subnet::SubnetView;
pub use self::subnet::{InfinibandPort, loopback_host};

/// One address of a port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GidEntry {
    pub gid: Gid,
    pub interface: String,
    pub ifindex: u32,
    /// It reports that type, for programs that choose by it. Its packets are RoCEv2 all the same.
    pub is_roce_v1: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PortAttr {
    pub active: bool,
    pub mtu: Mtu,
    pub rate: LinkRate,
    /// An address keeps its index while it exists, so there may be holes. On InfiniBand these
    /// are the addresses that rdma_cm and the wire use, and programs are shown the port's one GID.
    pub gids: Vec<Option<GidEntry>>,
    pub infiniband: Option<InfinibandPort>,
}

impl PortAttr {
    /// The GID table that programs are shown, up to its last entry.
    pub fn gid_table(&self) -> Vec<Option<GidEntry>> {
        let Some(InfinibandPort { gid, .. }) = self.infiniband else { return self.gids.clone() };
        let entry = GidEntry { gid, interface: String::new(), ifindex: 0, is_roce_v1: false };
        vec![Some(entry).filter(|_| gid != Gid::ZERO)]
    }

    pub fn gid_table_len(&self) -> usize {
        self.infiniband.map_or(GID_TABLE_LEN, |_| Subnet::GID_TABLE_LEN)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PortEvent {
    Active,
    Error,
    GidChange,
    LidChange,
    RateChange,
}

/// The ports and the host's addresses at one moment.
#[derive(Debug, Default)]
pub struct Topology {
    /// Port 1 comes first.
    pub ports: Vec<PortAttr>,
    interfaces: Vec<Interface>,
    /// The ports that have been switched off by hand.
    disabled: Vec<u8>,
    subnet: Option<SubnetView>,
}

impl Topology {
    #[inline]
    pub fn is_active(&self, port: u8) -> bool {
        self.ports.get(usize::from(port).wrapping_sub(1)).is_some_and(|port| port.active)
    }

    pub fn is_disabled(&self, port: u8) -> bool {
        self.disabled.contains(&port)
    }

    /// Whether `gid` belongs to a port that is up, by an interface that is up.
    pub fn has_carrier(&self, gid: Gid) -> bool {
        let is_up = |entry: &GidEntry| {
            self.interfaces.iter().any(|interface| interface.index == entry.ifindex && interface.up)
        };
        self.entry(gid).is_some_and(is_up) && !self.is_cut_off(gid)
    }

    /// Whether `gid` belongs to a port, and only to ports that are down.
    pub fn is_cut_off(&self, gid: Gid) -> bool {
        let has = |port: &&PortAttr| port.gids.iter().flatten().any(|entry| entry.gid == gid);
        self.ports.iter().filter(has).map(|port| port.active).max() == Some(false)
    }

    pub fn port(&self, number: u8) -> Result<&PortAttr> {
        within("the port", number.into(), 1, self.ports.len() as u32)?;
        Ok(&self.ports[usize::from(number) - 1])
    }

    /// The addresses of all ports.
    pub fn entries(&self) -> impl Iterator<Item = &GidEntry> {
        self.ports.iter().flat_map(|port| port.gids.iter().flatten())
    }

    pub fn entry(&self, gid: Gid) -> Option<&GidEntry> {
        self.entries().find(|entry| entry.gid == gid)
    }

    /// The number of the first port that has `gid`.
    pub fn port_with(&self, gid: Gid) -> Option<u8> {
        let has = |port: &PortAttr| port.gids.iter().flatten().any(|entry| entry.gid == gid);
        self.ports.iter().position(has).map(|index| index as u8 + 1)
    }

    /// Whether `gid` is an address of this host, whether or not a port has it.
    pub fn is_local(&self, gid: Gid) -> bool {
        let ip = gid.ip();
        ip.is_loopback() || self.interfaces.iter().any(|interface| interface.has(ip))
    }

    /// The source entry and the destination that an address vector stands for. On RoCE, one without a
    /// GID leads from the port's first address to itself.
    pub fn endpoints(&self, address: &Address) -> Result<(&GidEntry, Gid)> {
        if let Some(subnet) = self.subnet.as_ref().filter(|it| it.goes_by_lid(address)) {
            return self.endpoints_by_lid(subnet, address);
        }
        let mut gids = self.port(address.port)?.gids.iter().map(Option::as_ref);
        let source = if address.is_global {
            gids.nth(address.sgid_index.into()).flatten()
        } else {
            gids.flatten().next()
        };
        let source =
            source.ok_or(Error::NoGid { port: address.port, index: address.sgid_index })?;
        let named = address.is_global && address.dgid != Gid::ZERO;
        Ok((source, if named { address.dgid } else { source.gid }))
    }
}

/// Follows the namespace's interfaces.
pub struct Ports {
    settings: Arc<Settings>,
    topology: ArcSwap<Topology>,
    /// A copy, from which the device goes on when it is made again.
    last: Arc<ArcSwapOption<Topology>>,
    /// Absent in a sandbox that denies netlink; the ports then stay as they were found.
    subscription: Option<Fd>,
    refreshing: Mutex<()>,
}

impl Ports {
    /// A port whose interface or address is missing is a mistake, unless it `may_be_absent`.
    pub fn new(
        settings: &Arc<Settings>,
        last: &Arc<ArcSwapOption<Topology>>,
        may_be_absent: bool,
    ) -> Result<Self> {
        let subscription = interfaces::subscribe().ok();
        let interfaces = interfaces::list().unwrap_or_default();
        let is_absent = |spec: &&PortSpec| members(Some(spec), &interfaces).is_none();
        if let Some(spec) = settings.ports.iter().find(is_absent).filter(|_| !may_be_absent) {
            let problem = match spec {
                PortSpec::Interface(_) => "there is no such interface",
                PortSpec::Address(_) => "no interface has this address",
            };
            let (variable, value) = (Settings::PORT, spec.to_string());
            return Err(SettingsError { variable, value, problem: problem.into() }.into());
        }
        let port_count = settings.ports.len().max(1);
        if let Some(port) = settings.down.iter().find(|&&port| usize::from(port) > port_count) {
            let (value, problem) = (port.to_string(), "the device has no such port".into());
            return Err(SettingsError { variable: Settings::DOWN, value, problem }.into());
        }
        if settings.is_infiniband() {
            settings.check_subnet()?;
        }
        let first =
            || Arc::new(Topology { disabled: settings.down.clone(), ..Topology::default() });
        let old = last.load_full().unwrap_or_else(first);
        let ports = Self {
            settings: Arc::clone(settings),
            topology: ArcSwap::new(Arc::clone(&old)),
            last: Arc::clone(last),
            subscription,
            refreshing: Mutex::default(),
        };
        ports.replace(interfaces, |_| ());
        if !may_be_absent {
            ports.topology().check_listed_lids()?;
        }
        Ok(ports)
    }

    /// The latest that is known, at no cost.
    #[inline]
    pub fn topology(&self) -> Guard<Arc<Topology>> {
        self.topology.load()
    }

    /// The numbers of the ports that a user means by `name`.
    pub fn named<'a>(&'a self, name: &'a PortName) -> impl Iterator<Item = u8> + 'a {
        let Settings { name: device, ports: specs, .. } = &*self.settings;
        let (topology, is_ours) = (self.topology(), name.device.iter().all(|it| it == device));
        (1..=MAX_PORTS as u8).filter(move |&port| {
            let Some(attr) = topology.port(port).ok().filter(|_| is_ours) else { return false };
            let mut entries = attr.gids.iter().flatten();
            match &name.which {
                Which::Number(number) => *number == port,
                Which::Spec(spec) if specs.get(usize::from(port) - 1) == Some(spec) => true,
                Which::Spec(PortSpec::Address(ip)) => entries.any(|entry| entry.gid.ip() == *ip),
                Which::Spec(PortSpec::Interface(name)) => {
                    name == device || entries.any(|entry| entry.interface == *name)
                }
            }
        })
    }

    /// A socket that is readable while [`Self::refresh`] has something to do.
    pub fn subscription(&self) -> Option<&Fd> {
        self.subscription.as_ref()
    }

    /// Catches up with the kernel, and returns the events if anything has changed.
    pub fn refresh(&self) -> Option<Vec<(u8, PortEvent)>> {
        let _alone = lock(&self.refreshing);
        let changed = self.subscription.as_ref().is_some_and(interfaces::changed);
        let interfaces = changed.then(interfaces::list)?.ok()?;
        Some(self.replace(interfaces, |_| ()))
    }

    /// Switches a port off, or lets it follow its interfaces again. Returns the events.
    pub fn set_enabled(&self, port: u8, enabled: bool) -> Result<Vec<(u8, PortEvent)>> {
        self.change(port, |new| {
            new.disabled.retain(|&other| other != port);
            new.disabled.extend((!enabled).then_some(port));
        })
    }

    /// Changes the rate that a port claims. Returns the events.
    pub fn set_rate(&self, port: u8, rate: LinkRate) -> Result<Vec<(u8, PortEvent)>> {
        self.change(port, |new| new.ports[usize::from(port) - 1].rate = rate)
    }

    fn change(&self, port: u8, change: impl FnOnce(&mut Topology)) -> Result<Vec<(u8, PortEvent)>> {
        let _alone = lock(&self.refreshing);
        let old = self.topology.load_full();
        old.port(port).map(|_| self.replace(old.interfaces.clone(), change))
    }

    fn replace(
        &self,
        interfaces: Vec<Interface>,
        change: impl FnOnce(&mut Topology),
    ) -> Vec<(u8, PortEvent)> {
        let old = self.topology.load_full();
        let mut new = survey(&self.settings, interfaces, &old);
        change(&mut new);
        new.disabled.iter().for_each(|&port| new.ports[usize::from(port) - 1].active = false);
        let mut events = Vec::new();
        for (port, (old, new)) in (1..).zip(old.ports.iter().zip(&new.ports)) {
            let (before, after) = (old.infiniband.unwrap_or_default(), new.infiniband);
            if after.map_or(old.gids != new.gids, |after| after.gid != before.gid) {
                events.push((port, PortEvent::GidChange));
            }
            if after.is_some_and(|after| after.lid != before.lid) {
                events.push((port, PortEvent::LidChange));
            }
            if old.rate != new.rate {
                events.push((port, PortEvent::RateChange));
            }
            if old.active != new.active {
                events.push((port, if new.active { PortEvent::Active } else { PortEvent::Error }));
            }
        }
        self.topology.store(Arc::new(new));
        self.last.store(Some(self.topology.load_full()));
        events
    }
}

fn survey(settings: &Settings, mut interfaces: Vec<Interface>, old: &Topology) -> Topology {
    // Shared memory needs no network, so loopback's address serves even where it is down.
    if !interfaces.iter().any(|interface| interface.loopback) {
        let (name, addresses) = ("lo".into(), Vec::new());
        interfaces.push(Interface {
            name,
            index: 1,
            mtu: 65536,
            up: true,
            loopback: true,
            addresses,
            networks: Vec::new(),
        });
    }
    for interface in interfaces.iter_mut().filter(|interface| interface.loopback) {
        interface.up = true;
        if interface.addresses.is_empty() {
            interface.addresses.push(Ipv4Addr::LOCALHOST.into());
        }
    }
    let preferred = interfaces::default_route();
    interfaces.sort_by_key(|interface| {
        (interface.loopback, !interface.up, Some(&interface.name) != preferred.as_ref())
    });
    let specs = &settings.ports;
    let specs: Vec<_> =
        if specs.is_empty() { vec![None] } else { specs.iter().map(Some).collect() };
    let ports = specs.into_iter().enumerate().map(|(i, spec)| {
        let members = members(spec, &interfaces).unwrap_or_default();
        let configured = settings.rates.get(i).or(settings.rates.last()).copied();
        let first = PortAttr { rate: configured.unwrap_or_default(), ..PortAttr::default() };
        describe(settings, &members, old.ports.get(i).unwrap_or(&first))
    });
    let subnet = old.subnet.clone().or_else(|| SubnetView::new(settings));
    Topology { ports: ports.collect(), interfaces, disabled: old.disabled.clone(), subnet }
}

/// A port's addresses with their interfaces, best first, or `None` if the host has no such thing.
fn members<'a>(
    spec: Option<&PortSpec>,
    interfaces: &'a [Interface],
) -> Option<Vec<(IpAddr, &'a Interface)>> {
    let all = |interface: &'a Interface| interface.addresses.iter().map(move |&ip| (ip, interface));
    let mut members: Vec<_> = match spec {
        None => interfaces.iter().flat_map(all).collect(),
        Some(PortSpec::Interface(name)) => {
            all(interfaces.iter().find(|interface| interface.name == *name)?).collect()
        }
        Some(&PortSpec::Address(ip)) => {
            vec![(ip, interfaces.iter().find(|interface| interface.has(ip))?)]
        }
    };
    let link_local = |ip: &IpAddr| matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
    members.sort_by_key(|(ip, interface)| {
        (link_local(ip), interface.loopback, !interface.up, ip.is_ipv6())
    });
    // GID 0 is the IPv4 address that other hosts would reach, or else loopback's.
    if let Some(first) = members.iter().position(|(ip, interface)| ip.is_ipv4() && interface.up) {
        members[..=first].rotate_right(1);
    }
    Some(members)
}

fn describe(settings: &Settings, members: &[(IpAddr, &Interface)], old: &PortAttr) -> PortAttr {
    let entry = |&(ip, interface): &(IpAddr, &Interface)| GidEntry {
        gid: ip.into(),
        interface: interface.name.clone(),
        ifindex: interface.index,
        is_roce_v1: false,
    };
    let entries: Vec<_> = members.iter().map(entry).collect();
    let infiniband = (settings.is_infiniband())
        .then(|| InfinibandPort::new(&settings.subnet, members, old.infiniband));
    let choices = if infiniband.is_some() { Vec::new() } else { settings.gid_slots() };
    let gids = order::arrange(&choices, &entries, &old.gids);
    // The port's MTU must suit whichever of its working interfaces a packet takes.
    let mtu =
        |only_up: bool| members.iter().filter(|(_, i)| i.up || !only_up).map(|(_, i)| i.mtu).min();
    let fitting = Mtu::fitting(mtu(true).or(mtu(false)).unwrap_or(0));
    PortAttr {
        active: mtu(true).is_some(),
        // InfiniBand's packets are cut to fit.
        mtu: infiniband.map_or(fitting, |_| Mtu::B4096).min(settings.limits.max_mtu),
        infiniband,
        rate: old.rate,
        gids,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn interface(name: &str, mtu: u32, addresses: &[&str]) -> Interface {
        let addresses = addresses.iter().map(|ip| ip.parse().unwrap()).collect();
        let (loopback, networks) = (name == "lo", Vec::new());
        Interface { name: name.into(), index: 1, mtu, up: true, loopback, addresses, networks }
    }

    fn gids(topology: &Topology) -> Vec<String> {
        let text = |entry: &Option<GidEntry>| {
            entry.as_ref().map_or("-".into(), |entry| entry.gid.to_string())
        };
        topology.ports[0].gids.iter().map(text).collect()
    }

    #[test]
    fn the_reachable_ipv4_address_comes_first_and_indexes_are_stable() {
        let lo = interface("lo", 65536, &["127.0.0.1", "::1"]);
        let net = interface("net0", 1500, &["fe80::1", "2001:db8::1", "198.51.100.1"]);
        let before = survey(&Settings::default(), vec![lo.clone(), net], &Topology::default());
        assert_eq!(gids(&before), ["198.51.100.1", "2001:db8::1", "127.0.0.1", "::1", "fe80::1"]);
        assert_eq!(before.ports[0].mtu, Mtu::B1024);

        let after = survey(
            &Settings::default(),
            vec![lo, interface("net0", 9000, &["fe80::1", "198.51.100.2"])],
            &before,
        );
        assert_eq!(gids(&after), ["198.51.100.2", "-", "127.0.0.1", "::1", "fe80::1"]);
        assert_eq!(after.ports[0].mtu, Mtu::B4096);
    }

    #[test]
    fn the_default_port_is_active_with_no_network() {
        let topology = survey(&Settings::default(), Vec::new(), &Topology::default());
        assert!(topology.ports[0].active);
        assert_eq!(gids(&topology), ["127.0.0.1"]);
    }
}
