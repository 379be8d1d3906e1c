//! The device: its identity and its ports.

use std::fmt;
use std::sync::Arc;

use arc_swap::ArcSwapOption;
use softverbs_proto::explain::Diagnosis;
use softverbs_wire::Qpn;

use crate::error::within;
use crate::limits::{GID_TABLE_LEN, Limits};
use crate::node::Node;
use crate::{Config, Counters, Error, GidEntry, PortAttr, Result, Settings};

/// The process's devices. No lock: a fork could leave it held.
static SHARED: ArcSwapOption<Vec<Arc<Device>>> = ArcSwapOption::const_empty();

pub struct Device {
    pub(crate) node: Arc<Node>,
    guid: u64,
}

impl Device {
    /// Makes a device of its own. It has no thread and no name in the fabric until it is opened.
    pub fn new(settings: Settings) -> Result<Arc<Self>> {
        let node = Node::new(settings)?;
        crate::control::ledger::catch_up(&node, false);
        Ok(Arc::new(Self { guid: guid_of(&node), node }))
    }

    /// The process's devices, as the environment describes them. There is at least one. A forked
    /// child gets new ones.
    pub fn all() -> Result<Vec<Arc<Self>>> {
        loop {
            let old = SHARED.load_full();
            if let Some(devices) = old.as_ref().filter(|devices| !devices[0].is_inherited()) {
                return Ok(devices.to_vec());
            }
            SHARED.compare_and_swap(&old, Some(Arc::new(Config::from_env()?.create()?)));
            // Dropping the parent's devices would take locks that their threads may have held.
            std::mem::forget(old);
        }
    }

    /// The first of [`Self::all`].
    pub fn shared() -> Result<Arc<Self>> {
        Ok(Self::all()?.swap_remove(0))
    }

    pub fn named(name: &str) -> Result<Arc<Self>> {
        let found = Self::all()?.into_iter().find(|device| device.name() == name);
        found.ok_or_else(|| Error::NoDevice(name.into()))
    }

    /// [`Self::all`] if the process has used them. Otherwise devices like them, whose descriptors
    /// are closed with them: for a look by a program, such as a shell, that has no other use for one.
    pub fn all_or_passing() -> Result<Vec<Arc<Self>>> {
        if let Some(devices) = SHARED.load_full().filter(|devices| !devices[0].is_inherited()) {
            return Ok(devices.to_vec());
        }
        let mut config = Config::from_env()?;
        config.devices.iter_mut().for_each(|settings| settings.capture = None);
        config.create()
    }

    pub fn name(&self) -> &str {
        &self.node.settings.name
    }

    /// The same for every process with the same first address and name, as an adapter's would be.
    pub fn guid(&self) -> u64 {
        self.guid
    }

    pub fn settings(&self) -> &Settings {
        &self.node.settings
    }

    pub fn limits(&self) -> &Limits {
        &self.node.settings.limits
    }

    pub fn counters(&self) -> &Counters {
        &self.node.counters
    }

    /// Whether this is a forked child's copy, on which every call fails.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.node.epoch.is_inherited()
    }

    /// [`crate::Qp::last_error`] of the QP with this number.
    pub fn last_error_of(&self, qpn: Qpn) -> Option<Diagnosis> {
        self.node().ok()?.qps.get(qpn)?.last_error()
    }

    pub fn port_count(&self) -> u8 {
        self.node.settings.ports.len().max(1) as u8
    }

    /// Ports are numbered from 1.
    pub fn port(&self, port: u8) -> Result<PortAttr> {
        self.node()?.fresh_topology().port(port).cloned()
    }

    /// Takes a port down in this process, as if its cable were pulled, or lets it follow its
    /// interfaces again.
    pub fn set_port_enabled(&self, port: u8, enabled: bool) -> Result<()> {
        self.node()?.set_port_enabled(port, enabled)
    }

    /// `None` for an index that is in the table but holds no address.
    pub fn gid(&self, port: u8, index: u32) -> Result<Option<GidEntry>> {
        let index = within("the GID index", index, 0, GID_TABLE_LEN as u32 - 1)?;
        Ok(self.node()?.fresh_topology().port(port)?.gids.get(index as usize).cloned().flatten())
    }

    #[inline]
    pub(crate) fn node(&self) -> Result<&Arc<Node>> {
        self.node.epoch.check().map(|()| &self.node)
    }
}

/// A locally administered EUI-64, made from the fabric's name, the first address that is unique to
/// this host, and the device's name, since devices may have the same addresses.
fn guid_of(node: &Node) -> u64 {
    let topology = node.ports.topology();
    let first = topology.entries().min_by_key(|entry| entry.gid.ip().is_loopback());
    let hash = fingerprint(
        first
            .into_iter()
            .flat_map(|entry| entry.gid.0)
            .chain(node.settings.fabric.bytes())
            .chain(node.settings.name.bytes()),
    );
    0x02 << 56 | (hash ^ hash >> 56) & (u64::MAX >> 8)
}

/// FNV-1a, which unlike the standard library's hash is the same in every build.
pub(crate) fn fingerprint(bytes: impl Iterator<Item = u8>) -> u64 {
    bytes.fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    })
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Device").field("settings", self.settings()).finish_non_exhaustive()
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        if let Ok(node) = self.node() {
            node.close();
        }
    }
}
