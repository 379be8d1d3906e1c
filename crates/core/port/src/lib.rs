//! A device's ports: their addresses, the UDP sockets behind them, and the keeper, which shares
//! those sockets among the processes of a host.
//!
//! Nothing here has a thread or knows a QP, so the keeper's process needs no more than this crate.
//!
//! ```
//! use softverbs_config::Settings;
//!
//! let settings = Settings { ports: vec!["127.0.0.1".parse()?], ..Settings::default() };
//! let ports = softverbs_port::Ports::new(&settings.into(), &Default::default(), false)?;
//! assert!(ports.topology().is_active(1));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod capture;
pub mod closed_port;
pub mod keeper;
pub mod mad;
pub mod names;
mod neighbour;
pub mod pending;
pub mod probe;
mod topology;
pub mod udp;

pub use capture::{Capture, restart_capture};
pub use neighbour::Neighbour;
pub use topology::{GidEntry, InfinibandPort, PortAttr, PortEvent, Ports, Topology, loopback_host};
