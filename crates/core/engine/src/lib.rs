//! The device in a process: real memory, threads and links around the state machines of
//! `softverbs-proto`.
//!
//! Objects are handles that keep their parents alive and are destroyed by dropping them. Once a
//! [`Qp`] or an [`Mr`] has been dropped, nothing touches memory through it.
//!
//! ```
//! use softverbs_engine::{Device, Settings};
//!
//! let device = Device::new(Settings { ports: vec!["127.0.0.1".parse()?], ..Settings::default() })?;
//! assert_eq!(device.gid(1, 0)?.unwrap().gid.to_string(), "127.0.0.1");
//! let cq = device.open()?.create_cq(16, None, 0)?;
//! assert_eq!(cq.poll(1, |_| unreachable!())?, 0);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod atomic;
mod capture;
pub mod cm;
mod context;
pub mod control;
mod counters;
mod cq;
mod device;
mod error;
mod events;
mod exit;
pub mod explain;
mod fault;
#[doc(hidden)]
pub mod fuzz;
mod iwarp;
mod keeper;
mod launch;
mod mad;
mod memory;
mod multicast;
mod node;
mod pending;
mod port;
pub mod probe;
mod profile;
mod progress;
mod qp;
mod shm;
mod srq;
pub mod status;
mod udp;
mod xrc;

pub use capture::restart_capture;
pub use context::{Ah, AsyncEvent, Context, Pd};
pub use counters::{Carrier, Counters, Traffic, prepare_counters_file};
pub use cq::{CompletionChannel, Cq, clock};
pub use device::Device;
pub use error::{Error, Result};
pub use events::EventQueue;
pub use fault::{Call, Fault, FaultError, FaultReport, check_fault_scopes};
pub use memory::{Advice, Buffer, DeviceMemory, Mr, Mw, NullMr, Pages, Proxy};
pub use os::fork::Epoch;
pub use port::{GidEntry, PortAttr};
pub use profile::Profile;
pub use qp::{Qp, QpInit, ReceiveBatch, SendBatch, SendPermit};
pub use softverbs_config::{
    Config, Direct, Form, GidChoice, IwarpSettings, PortName, PortSpec, Setting, Settings,
    SettingsError, Transport, limits,
};
pub use softverbs_config::{devinfo, parse_device_name, text};
use softverbs_os as os;
pub use softverbs_proto::{time, verbs};
pub use softverbs_wire as wire;
pub use srq::{Srq, SrqAttr};
pub use xrc::{OpenMode, Xrcd};

/// For the preload, which stands in front of the calls by which a program could harm its regions.
pub mod preload {
    pub use crate::memory::{Preload, copy_before_fork, install_in_child, pinning};
}
