//! The device: its identity and its ports.

use std::fmt;
use std::sync::{Arc, Mutex};

use softverbs_proto::explain::Diagnosis;
use softverbs_wire::Qpn;

use crate::error::within;
use crate::limits::GID_TABLE_LEN;
use crate::node::Node;
use crate::profile::History;
use crate::{Config, Counters, Error, GidEntry, PortAttr, Profile, Result, Settings};

/// Dropping it ends its thread and closes its descriptors.
pub struct Device {
    pub(crate) node: Arc<Node>,
    profile: Arc<Profile>,
}

impl std::ops::Deref for Device {
    type Target = Profile;

    #[inline]
    fn deref(&self) -> &Profile {
        &self.profile
    }
}

impl Device {
    /// Makes a device of its own. It has no thread and no name in the fabric until it is opened.
    pub fn new(settings: Settings) -> Result<Arc<Self>> {
        Self::first(settings, false)
    }

    /// Makes a device with a new profile. See [`History::is_proven`].
    pub(crate) fn first(settings: Settings, is_proven: bool) -> Result<Arc<Self>> {
        let history = History::new(&settings, is_proven);
        let node = Node::new(settings.clone(), &history)?;
        let (guid, epoch) = (guid_of(&node), node.epoch);
        Ok(Arc::new_cyclic(|me| {
            let device = Mutex::new(me.clone());
            Self { node, profile: Arc::new(Profile { settings, guid, history, device, epoch }) }
        }))
    }

    /// Makes the devices of `config`, which are the caller's own.
    pub fn create_all(config: &Config) -> Result<Vec<Arc<Self>>> {
        let create = |(index, settings): (_, &Settings)| match Self::new(settings.clone()) {
            Err(Error::Settings(refused)) => Err(config.locate(index, refused).into()),
            outcome => outcome,
        };
        config.devices.iter().enumerate().map(create).collect()
    }

    /// Makes the successor of the last device of `profile`.
    pub(crate) fn next(profile: &Arc<Profile>) -> Result<Arc<Self>> {
        let node = Node::new(profile.settings.clone(), &profile.history)?;
        Ok(Arc::new(Self { node, profile: Arc::clone(profile) }))
    }

    /// The devices of [`Profile::all`].
    pub fn all() -> Result<Vec<Arc<Self>>> {
        Profile::all()?.iter().map(Profile::device).collect()
    }

    /// The first of [`Self::all`].
    pub fn shared() -> Result<Arc<Self>> {
        Profile::all()?[0].device()
    }

    pub fn named(name: &str) -> Result<Arc<Self>> {
        let found = Profile::all()?.into_iter().find(|profile| profile.name() == name);
        found.ok_or_else(|| Error::NoDevice(name.into()))?.device()
    }

    /// [`Self::all`] if the process has used them. Otherwise devices like them, which fix nothing
    /// for later: for a look by a program, such as a shell, that has no other use for one.
    pub fn all_or_passing() -> Result<Vec<Arc<Self>>> {
        if Profile::are_known() {
            return Self::all();
        }
        let mut config = Config::from_env()?;
        config.devices.iter_mut().for_each(|settings| settings.capture = None);
        Self::create_all(&config)
    }

    pub fn profile(&self) -> &Arc<Profile> {
        &self.profile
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
        crate::error::check_epoch(self.node.epoch).map(|()| &self.node)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_that_the_machine_refuses_is_reported_with_its_line() {
        let config = Config::from_text("job.toml".as_ref(), "\n\nport = 'absent0'", |_| None);
        let error = Device::create_all(&config.unwrap()).unwrap_err().to_string();
        let expected = "job.toml:3: bad value for `port`: \"absent0\": there is no such interface";
        assert!(error.starts_with(expected), "{error}");
    }
}
