//! Devices.

use std::fmt;
use std::os::fd::AsFd;
use std::sync::Arc;

use softverbs_engine::Fault;

use crate::agent::Agent;
use crate::types::During;
use crate::{
    Backend, Capabilities, DeviceInfo, Error, ErrorKind, PortInfo, Result, Transport, backend,
};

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
/// Opening a device again gives an independent handle, with its own [`Events`](crate::Events).
/// Objects made from different handles cannot be used together.
#[derive(Clone)]
pub struct Device(Arc<Open>);

impl Device {
    pub(crate) fn new(raw: backend::Device) -> Result<Self> {
        let DeviceInfo { name, transport, .. } = raw.info()?;
        let capabilities = raw.capabilities()?;
        Ok(Self(Arc::new(Open { agent: Agent::new(raw)?, name, transport, capabilities })))
    }

    /// Its name, such as `sv0`.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The back end that provides it.
    pub fn backend(&self) -> Backend {
        if let backend::Either::Soft(_) = self.raw() { Backend::Softverbs } else { Backend::System }
    }

    /// Whether it uses RoCE, iWARP or InfiniBand.
    pub fn transport(&self) -> Transport {
        self.0.transport
    }

    /// Its features and limits.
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

    /// Takes a port down, as if its cable were pulled, or with `true` plugs it in again.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Unsupported`] on an adapter; [`ErrorKind::InvalidInput`] if there is no such port.
    pub fn set_port_enabled(&self, number: u8, enabled: bool) -> Result<()> {
        self.engine()?.set_port_enabled(number, enabled).map_err(backend::engine_error)
    }

    /// Injects faults into this device, with the syntax of `softverbs fault add`: for example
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

    /// Removes all its faults, and returns how many times they had been injected.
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

    /// For this workspace's event loops. While the result is kept, packets from other hosts wake no
    /// thread of the device's: poll a completion queue whenever the result is readable.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Unsupported`] on an adapter.
    #[doc(hidden)]
    pub fn take_sockets(&self) -> Result<impl AsFd + use<>> {
        Ok(self.engine()?.links().env.sockets.take())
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
