//! Faults on demand.
//!
//! A [`Fault`] says what goes wrong, where and when. A device's [`Faults`] count the *occasions*
//! that each could strike, and decide which it does from the count and the seed alone. The fast
//! path only tests a flag; all that is here lies behind it.

mod fate;
mod line;
use softverbs_config::fault as spec;
use softverbs_config::fault as names;
mod packets;
mod qp;
pub(crate) mod site;
mod stream;
mod table;

use std::sync::Arc;

pub(crate) use fate::Fate;
pub(crate) use line::REORDER_WAIT;
pub use names::Call;
pub(crate) use packets::{receive, send, stops_arrival};
pub(crate) use qp::QpFaults;
pub(crate) use site::{ScopeExt, Site};
pub use spec::Fault;
pub use spec::FaultError;
pub(crate) use spec::{Direction, Occasion};
pub(crate) use stream::{Impaired, Stalls};
pub use table::FaultReport;
pub(crate) use table::{FaultHistory, Faults, random_seed};

use crate::{Device, Result, Settings, SettingsError, os};

/// Refuses a fault in the settings of `devices` that names a device or a port which none of them has.
pub fn check_fault_scopes(devices: &[Arc<Device>]) -> Result<(), SettingsError> {
    let mut faults = devices.iter().flat_map(|device| &device.settings().faults);
    let astray = faults.find(|fault| !devices.iter().any(|device| fault.scope.suits(&device.node)));
    astray.map_or(Ok(()), |fault| {
        let (value, problem) = (fault.to_string(), "there is no such device or port".into());
        Err(SettingsError { variable: Settings::FAULT, value, problem })
    })
}

impl Device {
    /// Puts a fault in force on this device, in this process. Its times count from now. Without a
    /// `seed` it takes the device's.
    pub fn add_fault(&self, fault: &Fault, seed: Option<u64>) -> Result<()> {
        let node = self.node()?;
        if node.faults.add(node, std::slice::from_ref(fault), seed, os::now())? > 0 {
            Ok(())
        } else {
            Err(crate::Error::Invalid("the fault names another device, or a port that this lacks"))
        }
    }

    /// Whether the device and the port that `fault` names, if any, are ours.
    pub fn suits(&self, fault: &Fault) -> bool {
        self.node().is_ok_and(|node| fault.scope.suits(node))
    }

    /// Removes the faults with this text or of this kind, or with `None` all. Returns how many.
    pub fn clear_faults(&self, which: Option<&str>) -> Result<usize> {
        let node = self.node()?;
        Ok(node.faults.clear(node, which))
    }

    pub fn faults(&self) -> Vec<FaultReport> {
        self.node.faults.reports()
    }

    /// Counts a call that the engine does not see, and fails if a fault says so.
    pub fn check_call(&self, call: Call) -> Result<()> {
        self.node()?.check_call(call)
    }
}
