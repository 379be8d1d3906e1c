//! What a process knows of a device while it does not use it.
//!
//! A [`Device`] has descriptors and a thread, so it exists only while something refers to it. Its
//! [`Profile`] has neither, and makes the next one, which carries on where the last left off.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use arc_swap::ArcSwapOption;
use softverbs_config::Settings;
use softverbs_config::limits::Limits;
use softverbs_link::Environment;
use softverbs_os::{self as os, Epoch, lock, stable_hash};
use softverbs_port::{Capture, Ports, Topology};
use softverbs_proto::time::Time;
use softverbs_report::{Counters, Result, check_epoch};

use super::Device;
use crate::management::Management;
use softverbs_diagnostics::fault::FaultHistory;

/// How commands reach a device.
pub trait Control: Sync {
    /// The device has just been made. Gives its ports the state that earlier commands have set.
    fn catch_up(&self, device: &Management);

    /// The device is being opened, and has missed the commands since `heard_until`. Serves commands
    /// from now on, for as long as the listener that this returns exists.
    fn listen(
        &self,
        device: &Arc<Management>,
        heard_until: Time,
    ) -> Option<Arc<dyn AsFd + Send + Sync>>;
}

/// What never changes about a device, and the state that each device passes on to the next.
pub struct Profile {
    settings: Arc<Settings>,
    guid: OnceLock<u64>,
    pub(super) epoch: Epoch,
    pub(super) control: &'static dyn Control,
    device: Mutex<Weak<Device>>,
    pub(super) faults: Arc<FaultHistory>,
    counters: Arc<Counters>,
    /// The ports as they last were, with their GID indexes and those that are switched off.
    topology: Arc<ArcSwapOption<Topology>>,
    /// Up to when commands have reached the device.
    pub(super) heard_until: Mutex<Time>,
    /// The last slot, or 0.
    pub(super) slot: Arc<AtomicU8>,
    /// The settings have worked before, so a file or interface that is out of reach is no mistake.
    is_proven: AtomicBool,
    has_lost_capture: AtomicBool,
}

impl Profile {
    /// The settings are checked by the first [`Self::device`], unless they have worked before and so
    /// `are_proven`.
    pub fn new(settings: Settings, are_proven: bool, control: &'static dyn Control) -> Arc<Self> {
        let settings = Arc::new(settings);
        let (guid, device, topology, slot, has_lost_capture) = Default::default();
        Arc::new(Self {
            faults: FaultHistory::new(&settings),
            counters: Counters::new(&settings),
            settings,
            epoch: Epoch::current(),
            heard_until: Mutex::new(os::now()),
            is_proven: are_proven.into(),
            guid,
            control,
            device,
            topology,
            slot,
            has_lost_capture,
        })
    }

    /// The device, which is made anew if nothing refers to it. It has no thread and no name in the
    /// fabric until it is opened.
    pub fn device(self: &Arc<Self>) -> Result<Arc<Device>> {
        check_epoch(self.epoch)?;
        let mut current = lock(&self.device);
        if let Some(device) = current.upgrade() {
            return Ok(device);
        }
        let device = Device::new(self, &self.new_environment()?);
        *current = Arc::downgrade(&device);
        Ok(device)
    }

    fn new_environment(&self) -> Result<Arc<Environment>> {
        softverbs_report::explain::enable(&self.settings.explain, self.settings.strict);
        let is_proven = self.is_proven.load(Relaxed);
        let ports = Ports::new(&self.settings, &self.topology, is_proven)?;
        self.guid.get_or_init(|| guid_of(&self.settings, &ports.topology()));
        let capture = match self.settings.capture.as_deref().map(Capture::open).transpose() {
            // A file that could be opened before is no reason to refuse the device.
            Err(error) if is_proven => {
                if !self.has_lost_capture.swap(true, Relaxed) {
                    os::warn(format_args!("the capture ends here: {error}"));
                }
                None
            }
            outcome => outcome?,
        };
        let on_subnet = |capture: Capture| capture.on_subnet(&self.topology);
        let capture = if self.settings.is_infiniband() { capture.map(on_subnet) } else { capture };
        Environment::new(&self.settings, ports, &self.counters, capture)
            .inspect(|_| self.is_proven.store(true, Relaxed))
    }

    /// Whether this is a forked child's copy, on which every call fails.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.epoch.is_inherited()
    }

    pub fn name(&self) -> &str {
        &self.settings.name
    }

    /// The same for every process with the same first address and name, as an adapter's would be.
    pub fn guid(&self) -> u64 {
        self.guid.get().copied().unwrap_or_default()
    }

    #[inline]
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn limits(&self) -> &Limits {
        &self.settings.limits
    }

    pub fn port_count(&self) -> u8 {
        self.settings.ports.len().max(1) as u8
    }

    pub fn counters(&self) -> &Counters {
        &self.counters
    }
}

/// A locally administered EUI-64, made from the fabric's name, the first address that is unique to
/// this host, and the device's name, since devices may have the same addresses. On InfiniBand it is
/// the first port's.
fn guid_of(settings: &Settings, topology: &Topology) -> u64 {
    if let Some(port) = topology.ports[0].infiniband.filter(|port| port.lid.is_unicast()) {
        return port.gid.guid();
    }
    let first = topology.entries().min_by_key(|entry| entry.gid.ip().is_loopback());
    let names = settings.fabric.bytes().chain(settings.name.bytes());
    let hash = stable_hash(first.into_iter().flat_map(|entry| entry.gid.0).chain(names));
    0x02 << 56 | (hash ^ hash >> 56) & (u64::MAX >> 8)
}
