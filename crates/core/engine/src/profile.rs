//! What a process knows of its devices while it does not use them.
//!
//! A [`Device`] has descriptors and a thread, so it exists only while something refers to it. Its
//! [`Profile`] has neither, and makes the next one, which carries on where the last left off.

use std::sync::atomic::{AtomicBool, AtomicU8};
use std::sync::{Arc, Mutex, Weak};

use arc_swap::ArcSwapOption;
use softverbs_proto::time::Time;

use crate::fault::FaultHistory;
use crate::limits::Limits;
use crate::os::fork::Epoch;
use crate::os::lock;
use crate::port::Topology;
use crate::{Config, Counters, Device, Error, Result, Settings};

/// The profiles of the process's devices. No lock: a fork could leave it held.
static SHARED: ArcSwapOption<Vec<Arc<Profile>>> = ArcSwapOption::const_empty();

/// The state that each device of a profile passes on to the next.
pub(crate) struct History {
    pub faults: Arc<FaultHistory>,
    pub counters: Arc<Counters>,
    /// The ports as they last were, with their GID indexes and those that are switched off.
    pub topology: Arc<ArcSwapOption<Topology>>,
    /// Up to when commands have reached the device.
    pub heard_until: Mutex<Time>,
    /// The last slot, or 0.
    pub slot: AtomicU8,
    /// The settings have worked before, so a file or interface that is out of reach is no mistake.
    pub is_proven: AtomicBool,
    pub has_lost_capture: AtomicBool,
}

impl History {
    pub fn new(settings: &Settings, is_proven: bool) -> Arc<Self> {
        Arc::new(Self {
            faults: FaultHistory::new(settings),
            counters: Arc::default(),
            topology: Arc::default(),
            heard_until: Mutex::new(crate::os::now()),
            slot: AtomicU8::new(0),
            is_proven: AtomicBool::new(is_proven),
            has_lost_capture: AtomicBool::new(false),
        })
    }
}

/// What never changes about a device.
pub struct Profile {
    pub(crate) settings: Settings,
    pub(crate) guid: u64,
    pub(crate) history: Arc<History>,
    pub(crate) device: Mutex<Weak<Device>>,
    pub(crate) epoch: Epoch,
}

impl Profile {
    /// Those of the process's devices, as the environment described them at the first call. There
    /// is at least one. A forked child gets new ones.
    pub fn all() -> Result<Vec<Arc<Self>>> {
        loop {
            let old = SHARED.load_full();
            if let Some(profiles) = old.as_ref().filter(|all| !all[0].epoch.is_inherited()) {
                return Ok(profiles.to_vec());
            }
            let devices = match (
                Config::from_env().map_err(Error::from).and_then(|it| Device::create_all(&it)),
                &old,
            ) {
                (Err(error), Some(parents)) if is_out_of_reach(&error) => {
                    parents.iter().map(|it| Device::first(it.settings.clone(), true)).collect()
                }
                (made, _) => made,
            };
            let profiles = devices?.iter().map(|device| Arc::clone(device.profile())).collect();
            SHARED.compare_and_swap(&old, Some(Arc::new(profiles)));
            // Dropping the parent's would take locks that its threads may have held.
            std::mem::forget(old);
        }
    }

    /// Whether [`Self::all`] has fixed the process's devices.
    pub(crate) fn are_known() -> bool {
        SHARED.load().as_ref().is_some_and(|all| !all[0].epoch.is_inherited())
    }

    /// The device, which is made anew if nothing refers to it.
    pub fn device(self: &Arc<Self>) -> Result<Arc<Device>> {
        crate::error::check_epoch(self.epoch)?;
        let mut current = lock(&self.device);
        if let Some(device) = current.upgrade() {
            return Ok(device);
        }
        Device::next(self).inspect(|device| *current = Arc::downgrade(device))
    }

    pub fn name(&self) -> &str {
        &self.settings.name
    }

    /// The same for every process with the same first address and name, as an adapter's would be.
    pub fn guid(&self) -> u64 {
        self.guid
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn limits(&self) -> &Limits {
        &self.settings.limits
    }

    pub fn port_count(&self) -> u8 {
        self.settings.ports.len().max(1) as u8
    }
}

/// Whether a file could not be opened, as happens to a child that has changed its user or its root.
fn is_out_of_reach(error: &Error) -> bool {
    match error {
        Error::Config(error) => error.line.is_none() || error.problem.contains("`capture`"),
        Error::Settings(error) => error.variable == Settings::CAPTURE,
        _ => false,
    }
}
