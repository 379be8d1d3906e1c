//! A device as sysfs and netlink describe it.

use std::sync::Arc;

use softverbs_engine::{Device, GidChoice, GidEntry, PortAttr, Result, Settings};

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
    pub(crate) const MAJOR: u32 = 231;

    pub fn rdma_cm() -> Self {
        Self { name: "rdma_cm".into(), major: 10, minor: 124, abi: 4 }
    }
}

impl Adapter {
    /// A port's `port_cap_flags`: it has a connection manager, and its GIDs are IP addresses.
    pub const PORT_CAPABILITIES: u32 = 1 << 16 | 1 << 26;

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
