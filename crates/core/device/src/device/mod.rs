//! The device, which owns the parts that its objects are made with.

mod profile;

use std::any::Any;
use std::fmt;
use std::sync::{Arc, Mutex, OnceLock};

use serde_json::Value;
use softverbs_config::{Call, Fault};
use softverbs_link::{Agent, Environment, Links};
use softverbs_memory::MemoryTable;
use softverbs_os::{self as os, lock};
use softverbs_port::{GidEntry, Neighbour, PortAttr};
use softverbs_proto::cm::Slot;
use softverbs_proto::explain::Diagnosis;
use softverbs_proto::verbs::Address;
use softverbs_report::resources::{Listing, Resource};
use softverbs_report::{CountersFile, Error, Result, check_epoch, within};
use softverbs_wire::{Gid, Qpn};

pub use self::profile::{Control, Profile};
use crate::exit;
use crate::glances::DeviceGlances;
use crate::management::{Management, StatusSection};
use crate::ports::PortMonitor;
use crate::qp::QpTable;
use crate::quota::Quotas;
use crate::receive::Dispatcher;
use softverbs_diagnostics::explain::PostedBuffers;
use softverbs_diagnostics::fault::{FaultReport, FaultTable};
use softverbs_queues::Subscribers;
use softverbs_queues::XrcFiles;

/// Dropping it ends its thread and closes its descriptors.
pub struct Device {
    profile: Arc<Profile>,
    pub(crate) management: Arc<Management>,
    pub(crate) memory: Arc<MemoryTable>,
    pub(crate) dispatcher: Arc<Dispatcher>,
    pub(crate) subscribers: Arc<Subscribers>,
    /// Present under `--strict`.
    pub(crate) buffers: Option<Arc<PostedBuffers>>,
    pub(crate) quotas: Quotas,
    pub(crate) glances: DeviceGlances,
    pub(crate) xrc_files: XrcFiles,
    connection_manager: OnceLock<Arc<dyn Agent>>,
    is_started: Mutex<bool>,
}

impl std::ops::Deref for Device {
    type Target = Profile;

    #[inline]
    fn deref(&self) -> &Profile {
        &self.profile
    }
}

impl Device {
    fn new(profile: &Arc<Profile>, env: &Arc<Environment>) -> Arc<Self> {
        let new =
            if env.settings.shake { MemoryTable::with_unusual_keys } else { MemoryTable::new };
        let (memory, qps) = (new(profile.limits()), Arc::new(QpTable::new()));
        let (dispatcher, subscribers) = (Dispatcher::new(env, &qps), Arc::default());
        let links = Links::new(env, &memory, &dispatcher, &profile.slot);
        let ports = PortMonitor::new(&links, &qps, &subscribers);
        let faults = FaultTable::new(&profile.faults, &links, &subscribers, qps.clone());
        let management = Management::new(links, ports, faults, qps, Arc::clone(&dispatcher));
        profile.control.catch_up(&management);
        Arc::new(Self {
            profile: Arc::clone(profile),
            glances: DeviceGlances::default(),
            buffers: env.settings.strict.then(|| PostedBuffers::new(&memory)),
            management,
            memory,
            dispatcher,
            subscribers,
            quotas: Quotas::new(profile.limits()),
            xrc_files: XrcFiles::default(),
            connection_manager: OnceLock::new(),
            is_started: Mutex::new(false),
        })
    }

    /// Fails in a forked child, where the device's locks may be held for ever.
    #[inline]
    pub fn live(&self) -> Result<&Self> {
        check_epoch(self.profile.epoch).map(|()| self)
    }

    /// Starts the progress thread and opens the control channel, unless that has been done.
    pub(crate) fn start(&self) -> Result<()> {
        let (mut is_started, management) = (lock(&self.live()?.is_started), &self.management);
        if !*is_started {
            self.links().start().map_err(Error::os("start the progress thread"))?;
            *is_started = true;
            let counters = &self.links().env.counters;
            counters.join_host();
            if let Some(path) = &self.settings().counters {
                management.counters_file.get_or_init(|| CountersFile::open(path, counters));
            }
            management.faults.sweep();
            management.ports.start();
            let heard_until = *lock(&self.profile.heard_until);
            if let Some(listener) = self.profile.control.listen(management, heard_until) {
                self.links().set_control_listener(listener);
            }
            exit::settle_at_exit(management);
        }
        Ok(())
    }

    /// Starts the device and claims a slot in the fabric, unless that has been done.
    pub fn join(&self) -> Result<Slot> {
        self.start()?;
        Ok(self.links().join()?.0.slot())
    }

    /// If local peers use the wire, root joins its keeper before it needs a port. Should it become
    /// another user first, that user's keeper would hold the port against root's other programs.
    pub fn join_keeper_early(&self) {
        let is_needed = self.settings().no_shm && !self.settings().is_iwarp() && os::user() == 0;
        if is_needed && self.join().is_ok() {
            self.links().wire().inspect(|wire| wire.keeper.connect_early());
        }
    }

    /// The device's connection manager, which `make` makes at the first call.
    pub fn connection_manager<A: Agent>(&self, make: impl FnOnce() -> Arc<A>) -> Result<Arc<A>> {
        let agent: Arc<dyn Any + Send + Sync> = self
            .live()?
            .connection_manager
            .get_or_init(|| {
                let agent = make();
                self.links().env.set_agent(Arc::<A>::downgrade(&agent));
                agent
            })
            .clone();
        agent.downcast().or(Err(Error::Busy("the device has another connection manager")))
    }

    pub(crate) fn list(&self, resource: Resource) -> Listing {
        self.management.inventory.add(resource)
    }

    pub fn profile(&self) -> &Arc<Profile> {
        &self.profile
    }

    #[inline]
    pub fn links(&self) -> &Arc<Links> {
        &self.management.links
    }

    pub fn ports(&self) -> &Arc<PortMonitor> {
        &self.management.ports
    }

    pub fn qps(&self) -> &Arc<QpTable> {
        &self.management.qps
    }

    #[inline]
    pub fn fault_table(&self) -> &Arc<FaultTable> {
        &self.management.faults
    }

    /// [`crate::Qp::last_error`] of the QP with this number.
    pub fn last_error_of(&self, qpn: Qpn) -> Option<Diagnosis> {
        self.live().ok()?.qps().get(qpn)?.host.diagnostics.last_error()
    }

    /// Ports are numbered from 1.
    pub fn port(&self, port: u8) -> Result<PortAttr> {
        self.live()?.ports().fresh_topology().port(port).cloned()
    }

    /// Takes a port down in this process, as if its cable were pulled, or lets it follow its
    /// interfaces again.
    pub fn set_port_enabled(&self, port: u8, enabled: bool) -> Result<()> {
        self.live()?.ports().set_enabled(port, enabled)
    }

    /// `None` for an index that is in the table but holds no address.
    pub fn gid(&self, port: u8, index: u32) -> Result<Option<GidEntry>> {
        let topology = self.live()?.ports().fresh_topology();
        let port = topology.port(port)?;
        let index = within("the GID index", index, 0, port.gid_table_len() as u32 - 1)?;
        Ok(port.gid_table().into_iter().nth(index as usize).flatten())
    }

    /// Fails unless there is a route to `destination` whose next hop answers. It may take seconds.
    pub fn resolve_neighbour(&self, source: Gid, destination: Gid) -> Result<()> {
        Neighbour::resolve(&self.live()?.ports().fresh_topology(), source, destination)
    }

    /// Like [`Self::resolve_neighbour`], for an address vector. InfiniBand has no next hop to ask.
    pub fn resolve_address(&self, address: &Address) -> Result<()> {
        if self.settings().is_infiniband() {
            return Ok(());
        }
        let topology = self.live()?.ports().fresh_topology();
        let (source, destination) = topology.endpoints(address)?;
        Neighbour::resolve(&topology, source.gid, destination)
    }

    /// Puts a fault in force on this device, in this process. Its times count from now. Without a
    /// `seed` it takes the device's.
    pub fn add_fault(&self, fault: &Fault, seed: Option<u64>) -> Result<()> {
        match self.live()?.fault_table().add(std::slice::from_ref(fault), seed, os::now())? {
            0 => Err(Error::Invalid("the fault names another device, or a port that this lacks")),
            _ => Ok(()),
        }
    }

    /// Whether the device and the port that `fault` names, if any, are ours.
    pub fn suits(&self, fault: &Fault) -> bool {
        !self.is_inherited() && self.fault_table().suits(fault)
    }

    /// Removes the faults with this text or of this kind, or with `None` all. Returns how many.
    pub fn clear_faults(&self, which: Option<&str>) -> Result<usize> {
        Ok(self.live()?.fault_table().clear(which))
    }

    pub fn faults(&self) -> Vec<FaultReport> {
        self.fault_table().reports()
    }

    /// Counts a call, and fails if a fault says so or the device is a forked child's.
    #[inline]
    pub fn check_call(&self, call: Call) -> Result<()> {
        self.live()?.fault_table().check_call(call)
    }

    /// Adds what `describe` returns to `softverbs status`, which shows an array of objects as a
    /// table. It runs on the progress thread, so it must be quick and must not wait for the device.
    pub fn add_status_section(
        &self,
        name: &str,
        describe: impl Fn() -> Value + Send + Sync + 'static,
    ) -> Result<StatusSection> {
        Ok(self.live()?.management.add_section(name, Arc::new(describe)))
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Device").field("settings", self.settings()).finish_non_exhaustive()
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        if self.is_inherited() {
            // Dropping these would take locks that the parent's threads may have held.
            std::mem::forget((Arc::clone(&self.management), self.connection_manager.take()));
        } else if self.links().close(|| *lock(&self.profile.heard_until) = os::now()) {
            self.counters().save();
            self.management.counters_file.get().inspect(|file| file.close());
        }
    }
}
