//! What a user can set: options, limits and faults, and the variables and files that hold them.
//!
//! ```
//! let lookup = |name: &str| (name == "SOFTVERBS_TRANSPORT").then(|| "iwarp".into());
//! let config = softverbs_config::Config::from_lookup(lookup)?;
//! assert!(config.devices[0].is_iwarp());
//! # Ok::<(), softverbs_config::Error>(())
//! ```

#![forbid(unsafe_code)]

pub mod address;
pub mod cluster;
mod config;
pub mod devinfo;
pub mod fault;
mod file;
mod gid_choice;
mod identity;
pub mod limits;
mod port;
mod rate;
mod settings;
mod subnet;
mod table;
pub mod text;
pub mod units;

pub use config::{Config, Error};
pub use fault::{Call, Fault, FaultError};
pub use gid_choice::{GidChoice, GidSlot};
pub use identity::{Identity, PciAddress};
pub use port::{PortName, PortSpec, Which};
pub use rate::{LaneSpeed, LinkRate};
pub use settings::{ClusterSettings, parse_device_name, parse_fabric};
pub use settings::{Direct, Explain, IwarpSettings, Promote, Settings, SettingsError, Transport};
pub use subnet::Subnet;
pub use table::{Form, Setting};
pub use text::FileError;
