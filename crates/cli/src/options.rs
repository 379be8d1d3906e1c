//! The options of every command that opens a device. Each stands for a `SOFTVERBS_*` variable.

use clap::Args;

use crate::failure::Failure;

#[derive(Args)]
#[command(next_help_heading = "Device options")]
pub struct DeviceOptions {
    /// Give the device a port on this interface or address; repeat for more ports
    /// [default: one port with every address]
    #[arg(long, value_name = "IFACE|ADDRESS", env = "SOFTVERBS_PORT")]
    port: Vec<String>,
    /// Whether processes of one user copy straight between each other's memory; `open` also lifts
    /// Yama's restriction [default: auto]
    #[arg(long, value_name = "off|auto|open", env = "SOFTVERBS_DIRECT")]
    direct: Option<String>,
    /// Keep this job apart from others on the host
    #[arg(long, value_name = "NAME", env = "SOFTVERBS_FABRIC")]
    fabric: Option<String>,
}

impl DeviceOptions {
    /// The variables that carry these options to the libraries.
    pub fn variables(&self) -> Result<Vec<(&'static str, String)>, Failure> {
        let all = [
            ("SOFTVERBS_PORT", (!self.port.is_empty()).then(|| self.port.join(","))),
            ("SOFTVERBS_DIRECT", self.direct.clone()),
            ("SOFTVERBS_FABRIC", self.fabric.clone()),
        ];
        Ok(all.into_iter().filter_map(|(name, value)| Some((name, value?))).collect())
    }
}
