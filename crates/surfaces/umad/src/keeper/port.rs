//! One of the host's InfiniBand ports at one moment.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::path::Path;
use std::sync::Arc;

use softverbs_config::address::IpNet;
use softverbs_config::cluster;
use softverbs_engine::wire::{Gid, Lid};
use softverbs_engine::{Device, Explain, PortAttr, Settings, devices};
use softverbs_mad::{EndPort, Link};
use softverbs_port::Topology;
use softverbs_sysfs::Adapter;

/// Our vendor's prefix, and bits that no adapter has.
const SWITCH_GUID: u64 = 0x0253_56ff_0000_0000;

pub struct Port {
    /// It has no counters or records.
    pub info: EndPort,
    pub settings: Arc<Settings>,
    /// The address from which its LID comes.
    pub address: IpAddr,
    network: IpNet,
    pub interface: String,
    pub ifindex: u32,
    /// In a cluster, the number of its rail.
    pub rail: Option<u8>,
    topology: Arc<Topology>,
}

/// A device that shows the ports as they are now, with what commands have done to them.
pub fn look_at(settings: &Settings) -> Option<Arc<Device>> {
    let quiet =
        Settings { explain: Explain::Off, capture: None, counters: None, ..settings.clone() };
    devices::create(quiet).ok()
}

fn rail_of(interface: &str) -> Option<u8> {
    let index: u8 = interface.strip_prefix("eth")?.parse().ok()?;
    index.checked_add(1).filter(|_| Path::new(cluster::HOSTFILE).exists())
}

impl Port {
    /// A port that has no address has no LID, and is left out.
    pub fn all_of(device: &Device, settings: &Arc<Settings>) -> Vec<Self> {
        let topology = Arc::clone(&device.ports().fresh_topology());
        let (subnet, identity) = (&settings.subnet, &settings.identity);
        let describe = |(number, attr): (u8, &PortAttr)| {
            let own = attr.infiniband.as_ref()?;
            let entry = topology.entry(own.address)?;
            let info = EndPort {
                node_guid: device.guid(),
                description: Adapter::description(settings),
                port_count: device.port_count(),
                vendor_id: identity.vendor_id,
                device_id: identity.vendor_part_id as u16,
                revision: identity.hw_ver,
                number,
                guid: own.gid.guid(),
                prefix: subnet.prefix,
                lid: own.lid.0,
                lmc: subnet.lmc,
                sm_lid: Lid::SM.0,
                capabilities: Adapter::port_capabilities(settings),
                is_active: attr.active,
                physical_state: Adapter::physical_state(attr).0,
                link: Link {
                    width: attr.rate.width_code,
                    speed: attr.rate.speed.code,
                    mbps: attr.rate.mbps(),
                    mtu: attr.mtu.code(),
                },
                pkeys: subnet.pkeys.clone(),
                ..EndPort::default()
            };
            Some(Self {
                info,
                settings: Arc::clone(settings),
                address: own.address.ip(),
                network: own.network.trunc(),
                interface: entry.interface.clone(),
                ifindex: entry.ifindex,
                rail: rail_of(&entry.interface),
                topology: Arc::clone(&topology),
            })
        };
        (1..).zip(&topology.ports).filter_map(describe).collect()
    }

    pub fn guid(&self) -> u64 {
        self.info.guid
    }

    pub fn guid_of(settings: &Settings, number: u8) -> Option<u64> {
        Some(look_at(settings)?.port(number).ok()?.infiniband?.gid.guid())
    }

    /// All hosts agree on it. It comes from the IP subnet, unless a list joins several.
    pub fn switch_guid(&self) -> u64 {
        let is_one = self.rail.is_some() || self.settings.subnet.lids.is_empty();
        SWITCH_GUID | if is_one { Gid::from(self.network.addr()).guid() & 0xffff_ffff } else { 0 }
    }

    pub fn switch_gid(&self) -> u128 {
        u128::from(self.info.prefix) << 64 | u128::from(self.switch_guid())
    }

    /// Whether both are cabled to one switch.
    pub fn is_beside(&self, other: &Self) -> bool {
        self.switch_guid() == other.switch_guid()
    }

    /// Where the keeper of the host with this address listens, which is beside the port for data.
    pub fn keeper_at(&self, address: IpAddr) -> SocketAddr {
        let number = self.settings.udp_port.checked_add(1).unwrap_or(u16::MAX - 1);
        match address {
            IpAddr::V6(ip) if ip.is_unicast_link_local() => {
                SocketAddrV6::new(ip, number, 0, self.ifindex).into()
            }
            _ => SocketAddr::new(address, number),
        }
    }

    /// The address of the port that has `lid`, if that is on our switch.
    pub fn address_of(&self, lid: u16) -> Option<IpAddr> {
        let is_listed = |ip: &IpAddr| self.settings.subnet.lids.iter().any(|it| it.0 == *ip);
        let address = self.topology.address_of(self.info.number, Lid(lid))?.ip();
        Some(address).filter(|ip| self.network.contains(ip) || is_listed(ip))
    }

    /// The GID that goes with a LID of the subnet, as far as we can tell.
    pub fn gid_at(&self, lid: u16) -> Gid {
        let of_host = self.address_of(lid).map(|ip| self.settings.subnet.gid_of(ip));
        of_host.unwrap_or(Gid(self.switch_gid().to_be_bytes()))
    }

    /// Whether a datagram from `source` can be from a port of our subnet that has `lid`.
    pub fn may_come_from(&self, lid: u16, source: SocketAddr) -> bool {
        self.address_of(lid) == Some(source.ip())
    }
}
