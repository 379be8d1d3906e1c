//! The options of every command that opens a device. Each stands for a `SOFTVERBS_*` variable.

use std::net::Ipv4Addr;

use clap::Args;
use softverbs_engine::{Device, Settings};

use crate::failure::Failure;

#[derive(Args)]
#[command(next_help_heading = "Device options")]
pub struct DeviceOptions {
    /// Give the device a port on this interface or address; repeat for more ports
    /// [default: one port with every address]
    #[arg(long, value_name = "IFACE|ADDRESS", env = Settings::PORT)]
    port: Vec<String>,
    /// Whether processes of one user copy straight between each other's memory; `open` also lifts
    /// Yama's restriction [default: auto]
    #[arg(long, value_name = "off|auto|open", env = Settings::DIRECT)]
    direct: Option<String>,
    /// Keep this job apart from others on the host
    #[arg(long, value_name = "NAME", env = Settings::FABRIC)]
    fabric: Option<String>,
}

impl DeviceOptions {
    /// The variables that carry these options to the libraries, checked now so that a mistake is
    /// not left for the program to meet as a missing device.
    pub fn variables(&self) -> Result<Vec<(&'static str, String)>, Failure> {
        let all = [
            (Settings::PORT, (!self.port.is_empty()).then(|| self.port.join(","))),
            (Settings::DIRECT, self.direct.clone()),
            (Settings::FABRIC, self.fabric.clone()),
        ];
        let set: Vec<_> =
            all.into_iter().filter_map(|(name, value)| Some((name, value?))).collect();
        let lookup = |name: &str| Some(set.iter().find(|(found, _)| *found == name)?.1.clone());
        Device::new(Settings::from_lookup(lookup)?)?;
        Ok(set)
    }

    /// Sets the variables for this process and its children. Call it before opening a device.
    pub fn apply(&self) -> Result<(), Failure> {
        for (name, value) in self.variables()? {
            // SAFETY: until a device is in use, the program has one thread.
            unsafe { std::env::set_var(name, value) };
        }
        Ok(())
    }

    pub fn default_to_loopback(&mut self) {
        if self.port.iter().all(String::is_empty) {
            self.port = vec![Ipv4Addr::LOCALHOST.to_string()];
        }
    }
}
