//! Devices.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use softverbs_engine::Fault;

use crate::agent::Agent;
use crate::error::During;
use crate::{
    Backend, CompletionQueue, Error, ErrorKind, Events, Listener, ProtectionDomain, Result, Target,
    backend,
};

/// A number that no other object of this process has.
pub(crate) fn unique_id() -> u64 {
    static LAST: AtomicU64 = AtomicU64::new(0);
    LAST.fetch_add(1, Relaxed) + 1
}

/// What a device speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// InfiniBand's transports over Ethernet, and on softverbs also over shared memory.
    Roce,
    /// iWARP, which has only reliable connections, made through the connection manager.
    Iwarp,
    /// InfiniBand.
    InfiniBand,
}

/// A description of a device.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// Its name, such as `sv0`.
    pub name: String,
    /// Its node GUID.
    pub guid: u64,
    /// What it speaks.
    pub transport: Transport,
    /// Its ports, in order.
    pub ports: Vec<PortInfo>,
}

/// A description of one port of a device.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortInfo {
    /// Its number, counted from 1.
    pub number: u8,
    /// Whether it can carry traffic.
    pub active: bool,
    /// The most payload bytes in one packet, and so in a datagram.
    pub mtu: u32,
    /// Its LID on InfiniBand, and otherwise 0.
    pub lid: u16,
    /// Its GIDs, in order, as IP addresses. Those of RoCEv1 are left out.
    pub addresses: Vec<IpAddr>,
    /// The place of each of those in its GID table.
    pub gid_indexes: Vec<u8>,
}

/// What a device can do, and its limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capabilities {
    /// The most work in one queue of a queue pair.
    pub max_work: u32,
    /// The most segments in a payload.
    pub max_segments: u32,
    /// The most entries in a completion queue.
    pub max_completions: u32,
    /// The most receives in a shared receive queue. 0 if it has none.
    pub max_shared_receives: u32,
    /// The most Reads and atomics that a queue pair issues at once.
    pub max_outgoing_reads: u8,
    /// The most Reads and atomics that a queue pair serves at once.
    pub max_incoming_reads: u8,
    /// Whether it has fetch-and-add and compare-and-swap.
    pub atomics: bool,
    /// Whether it has [`MemoryWindow`](crate::MemoryWindow)s.
    pub memory_windows: bool,
    /// Whether datagram queue pairs can join groups.
    pub multicast: bool,
    /// Whether it takes a [`Target::Service`].
    pub service_ids: bool,
    /// Whether a connection can have an alternate path.
    pub alternate_paths: bool,
}

/// Keeps a section of [`Device::add_status_section`] in place.
#[must_use = "dropping it removes the section"]
pub struct StatusSection {
    _kept: softverbs_engine::StatusSection,
}

impl fmt::Debug for StatusSection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StatusSection").finish_non_exhaustive()
    }
}

struct Open {
    agent: Arc<Agent>,
    name: String,
    transport: Transport,
    capabilities: Capabilities,
}

impl Drop for Open {
    fn drop(&mut self) {
        self.agent.stop();
    }
}

/// An open device. Clones refer to the same one.
///
/// Opening a device again gives an independent handle, with its own [`Events`]. Objects made from
/// different handles cannot be used together.
#[derive(Clone)]
pub struct Device(Arc<Open>);

impl Device {
    pub(crate) fn new(raw: backend::Device) -> Result<Self> {
        let DeviceInfo { name, transport, .. } = raw.info()?;
        let capabilities = raw.capabilities()?;
        Ok(Self(Arc::new(Open { agent: Agent::new(raw)?, name, transport, capabilities })))
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Where it comes from.
    pub fn backend(&self) -> Backend {
        if let backend::Either::Soft(_) = self.raw() { Backend::Softverbs } else { Backend::System }
    }

    /// What it speaks.
    pub fn transport(&self) -> Transport {
        self.0.transport
    }

    /// What it can do.
    pub fn capabilities(&self) -> &Capabilities {
        &self.0.capabilities
    }

    /// Describes it, with its ports as they are now.
    ///
    /// # Errors
    ///
    /// If the device has failed.
    pub fn info(&self) -> Result<DeviceInfo> {
        self.raw().info().during("query the device")
    }

    /// Describes one port, counted from 1.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidInput`] if there is no such port.
    pub fn port(&self, number: u8) -> Result<PortInfo> {
        self.raw().port(number).during(format_args!("query port {number}"))
    }

    /// Creates a protection domain.
    ///
    /// # Errors
    ///
    /// If the device can have no more.
    pub fn create_domain(&self) -> Result<ProtectionDomain> {
        ProtectionDomain::new(self)
    }

    /// Creates a completion queue. It grows beyond `capacity` if its queue pairs need that, except
    /// on adapters that cannot resize one.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidInput`] if `capacity` is zero or beyond the device's limit.
    pub fn create_completion_queue(&self, capacity: u32) -> Result<CompletionQueue> {
        CompletionQueue::new(self, capacity, None)
    }

    /// Like [`Self::create_completion_queue`], for this workspace's protocols, which have too many
    /// queues to give each a descriptor. On softverbs an armed queue wakes `waker`, which must not
    /// call the device, and neither its descriptor nor its `wait` is of any use. On an adapter it
    /// is an ordinary queue.
    #[doc(hidden)]
    pub fn create_waking_queue(
        &self,
        capacity: u32,
        waker: std::task::Waker,
    ) -> Result<CompletionQueue> {
        CompletionQueue::new(self, capacity, Some(waker))
    }

    /// Listens for reliable connections through the connection manager. Port 0 picks a free port.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::AddressInUse`], or [`ErrorKind::Unreachable`] if the address is not local.
    pub fn listen(&self, address: impl Into<Target>) -> Result<Listener> {
        Listener::new(self, address.into(), false)
    }

    /// Like [`Self::listen`], but on softverbs a listener on `::` leaves IPv4 to another.
    #[doc(hidden)]
    pub fn listen_v6_only(&self, address: Target) -> Result<Listener> {
        Listener::new(self, address, true)
    }

    /// What happens to the device and its objects outside any call.
    ///
    /// # Errors
    ///
    /// If the thread that gathers events cannot be started.
    pub fn events(&self) -> Result<Events> {
        self.agent().start().map(|()| Events(self.clone()))
    }

    /// Takes a port down, as if its cable were pulled, or with `true` plugs it in again.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Unsupported`] on an adapter; [`ErrorKind::InvalidInput`] if there is no such port.
    pub fn set_port_enabled(&self, number: u8, enabled: bool) -> Result<()> {
        self.engine()?.set_port_enabled(number, enabled).map_err(backend::engine_error)
    }

    /// Injects faults into this device, in the words of `softverbs fault add`: for example
    /// `"loss=1%"`, `"partition,for=2s"` or `"status=REM_ACCESS_ERR,nth=3"`.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Unsupported`] on an adapter; [`ErrorKind::InvalidInput`] if the text is wrong.
    pub fn add_fault(&self, text: &str) -> Result<()> {
        let faults = Fault::parse_list(text).map_err(|error| Error::invalid(error.to_string()));
        let add =
            |fault: &Fault| self.engine()?.add_fault(fault, None).map_err(backend::engine_error);
        let add_all = |mut all: Vec<Fault>| {
            // One that will be refused comes first, so that nothing changes.
            all.sort_by_key(|fault| self.engine().is_ok_and(|device| device.suits(fault)));
            all.iter().try_for_each(add)
        };
        faults.and_then(add_all).during(format_args!("add {text:?}"))
    }

    /// Removes all its faults, and returns how many times they had struck.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Unsupported`] on an adapter.
    pub fn clear_faults(&self) -> Result<u64> {
        let struck = self.engine()?.faults().iter().map(|report| report.struck).sum();
        self.engine()?.clear_faults(None).map(|_| struck).map_err(backend::engine_error)
    }

    /// Adds a section to what `softverbs status` shows of this process, for as long as the result
    /// is kept. `describe` returns JSON, in which an array of objects makes a table. It runs on the
    /// device's thread, so it must be quick, and must neither call the device nor wait for a thread
    /// that does.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Unsupported`] on an adapter.
    pub fn add_status_section(
        &self,
        name: &str,
        describe: impl Fn() -> String + Send + Sync + 'static,
    ) -> Result<StatusSection> {
        let parsed = move || {
            let text = describe();
            text.parse().unwrap_or_else(|_| text.into())
        };
        let section = self.engine()?.add_status_section(name, parsed);
        section.map(|_kept| StatusSection { _kept }).map_err(backend::engine_error)
    }

    fn engine(&self) -> Result<&softverbs_engine::Device> {
        match self.raw() {
            backend::Either::Soft(device) => Ok(device.engine()),
            backend::Either::System(_) => {
                Err(Error::new(ErrorKind::Unsupported, "only the softverbs device can do this"))
            }
        }
    }

    pub(crate) fn raw(&self) -> &backend::Device {
        &self.0.agent.device
    }

    pub(crate) fn agent(&self) -> &Arc<Agent> {
        &self.0.agent
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.name()).finish()
    }
}
