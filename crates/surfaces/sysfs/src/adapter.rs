//! A device as sysfs and netlink describe it.

use std::sync::Arc;

use softverbs_engine::{Device, GidChoice, GidEntry, PortAttr, Result, Settings};
use softverbs_sys::*;

/// One device at one moment.
#[derive(Clone, Debug, PartialEq)]
pub struct Adapter {
    /// Its place in the list of devices.
    pub index: u32,
    pub settings: Settings,
    pub guid: u64,
    /// Port 1 comes first.
    pub ports: Vec<PortAttr>,
}

/// A character device under `/dev/infiniband`, with the numbers that Linux gives it.
#[derive(Clone, Debug)]
pub struct DeviceNode {
    pub name: String,
    pub major: u32,
    pub minor: u32,
    /// The version of its interface.
    pub abi: u32,
}

impl DeviceNode {
    const MAJOR: u32 = 231;
    pub(crate) const MAD_ABI: u32 = 5;

    /// The `umad` and the `issm` node of a port. Those of all devices form one series, from which
    /// iWARP's are left out.
    pub fn management(all: &[Adapter], adapter: &Adapter, port: u8) -> Option<[Self; 2]> {
        let earlier = all[..adapter.index as usize].iter().filter(|it| !it.settings.is_iwarp());
        let number = earlier.map(|it| it.ports.len() as u32).sum::<u32>() + u32::from(port) - 1;
        let node = |(kind, first_minor)| {
            let (name, minor) = (format!("{kind}{number}"), first_minor + number);
            Self { name, major: Self::MAJOR, minor, abi: Self::MAD_ABI }
        };
        (!adapter.settings.is_iwarp()).then(|| [("umad", 0), ("issm", 64)].map(node))
    }

    pub fn rdma_cm() -> Self {
        Self { name: "rdma_cm".into(), major: 10, minor: 124, abi: 4 }
    }
}

impl Adapter {
    /// A port's `port_cap_flags`.
    pub fn port_capabilities(settings: &Settings) -> u32 {
        let infiniband = IBV_PORT_SYS_IMAGE_GUID_SUP | IBV_PORT_EXTENDED_SPEEDS_SUP;
        IBV_PORT_CM_SUP | if settings.is_infiniband() { infiniband } else { IBV_PORT_IP_BASED_GIDS }
    }

    /// The node description. On InfiniBand, whose tools list hosts by it, it names the host.
    pub fn description(settings: &Settings) -> String {
        if !settings.is_infiniband() {
            return "softverbs".into();
        }
        let system = rustix::system::uname();
        let host = system.nodename().to_string_lossy();
        format!("{} {}", host.split('.').next().unwrap_or_default(), settings.name)
    }

    /// The `device_cap_flags` of a device with these settings.
    pub fn capabilities(settings: &Settings) -> u32 {
        let (limits, is_roce) = (&settings.limits, !settings.is_iwarp());
        let always = IBV_DEVICE_CURR_QP_STATE_MOD
            | IBV_DEVICE_PORT_ACTIVE_EVENT
            | IBV_DEVICE_SYS_IMAGE_GUID
            | IBV_DEVICE_MEM_MGT_EXTENSIONS;
        let optional = [
            (is_roce, IBV_DEVICE_RC_RNR_NAK_GEN | IBV_DEVICE_AUTO_PATH_MIG),
            (settings.is_infiniband(), IBV_DEVICE_BAD_PKEY_CNTR | IBV_DEVICE_BAD_QKEY_CNTR),
            (limits.max_srq > 0, IBV_DEVICE_SRQ_RESIZE),
            (limits.max_srq > 0 && is_roce, IBV_DEVICE_XRC),
            (limits.max_mw > 0, IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_WINDOW_TYPE_2B),
        ];
        optional.iter().filter(|(has, _)| *has).fold(always, |all, (_, flags)| all | flags)
    }

    /// The code and the name. An InfiniBand port with no link looks for one.
    pub fn physical_state(port: &PortAttr) -> (u8, &'static str) {
        match port {
            PortAttr { active: true, .. } => (5, "LinkUp"),
            PortAttr { infiniband: Some(_), .. } => (2, "Polling"),
            _ => (3, "Disabled"),
        }
    }

    pub fn all(devices: &[Arc<Device>]) -> Result<Vec<Self>> {
        let describe = |(index, device): (u32, &Arc<Device>)| {
            let ports = (1..=device.port_count()).map(|port| device.port(port));
            let (settings, guid) = (device.settings().clone(), device.guid());
            Ok(Self { index, settings, guid, ports: ports.collect::<Result<_>>()? })
        };
        (0..).zip(devices).map(describe).collect()
    }

    pub fn name(&self) -> &str {
        &self.settings.name
    }

    pub fn numbered_ports(&self) -> impl Iterator<Item = (u8, &PortAttr)> {
        (1..).zip(&self.ports)
    }

    /// The entry whose interface stands for the port. uDAPL uses its address too, and cannot give a
    /// link-local one its scope.
    pub fn first_entry(port: &PortAttr) -> Option<&GidEntry> {
        let is_link_local =
            |entry: &&GidEntry| GidChoice::like(entry.gid.ip()) == GidChoice::LinkLocal;
        port.gids.iter().flatten().min_by_key(is_link_local)
    }

    pub fn uverbs(&self) -> DeviceNode {
        let (name, minor) = (format!("uverbs{}", self.index), 192 + self.index);
        DeviceNode { name, major: DeviceNode::MAJOR, minor, abi: 1 }
    }
}

/// Hexadecimal in groups of four digits, as GUIDs and GIDs are written.
pub(crate) fn grouped(bytes: &[u8]) -> String {
    let groups = bytes.chunks(2).map(|pair| format!("{:02x}{:02x}", pair[0], pair[1]));
    groups.collect::<Vec<_>>().join(":")
}
