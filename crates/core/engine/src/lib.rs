//! The devices of a process, assembled from the crates of the core. Layers above the core use this
//! crate, which names all that they need.
//!
//! ```
//! use softverbs_engine::{Settings, devices};
//!
//! let device = devices::create(Settings { ports: vec!["127.0.0.1".parse()?], ..Settings::default() })?;
//! assert_eq!(device.gid(1, 0)?.unwrap().gid.to_string(), "127.0.0.1");
//! let cq = device.open()?.create_cq(16, None, 0)?;
//! assert_eq!(cq.poll(1, |_| unreachable!())?, 0);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

pub mod control;
pub mod devices;
#[doc(hidden)]
pub mod fuzz;

/// ```
/// use std::time::Duration;
///
/// use softverbs_engine::cm::{Channel, EventKind, Id, Params, PortSpace, RejectReason};
/// use softverbs_engine::verbs::QpType;
/// use softverbs_engine::{Settings, devices};
///
/// let device = devices::create(Settings { ports: vec!["127.0.0.1".parse()?], ..Settings::default() })?;
/// let channel = Channel::new(&device)?;
/// let next = || channel.next(Some(Duration::from_secs(10))).unwrap();
///
/// let listener = Id::new(&channel, PortSpace::Tcp, QpType::Rc)?;
/// listener.bind("127.0.0.1:0".parse()?)?;
/// listener.listen(0)?;
///
/// let client = Id::new(&channel, PortSpace::Tcp, QpType::Rc)?;
/// client.resolve_address(None, listener.route().source.unwrap())?;
/// assert_eq!(next().kind, EventKind::AddressResolved);
/// client.resolve_route()?;
/// assert_eq!(next().kind, EventKind::RouteResolved);
/// client.connect(None, &Params { private_data: b"hello", ..Params::default() })?;
///
/// let event = next();
/// assert!(event.private_data.starts_with(b"hello"));
/// event.request.unwrap().reject(RejectReason::CONSUMER, b"busy")?;
/// assert_eq!(next().kind, EventKind::Rejected(RejectReason::CONSUMER));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub use softverbs_cm as cm;
pub use softverbs_config::{Call, Config, Direct, Fault, FaultError, PortName, PortSpec, Promote};
pub use softverbs_config::{
    Explain, Form, GidChoice, Identity, IwarpSettings, LinkRate, PciAddress, devinfo,
    parse_device_name, text,
};
pub use softverbs_config::{Setting, Settings, SettingsError, Subnet, Transport, limits};
pub use softverbs_device::fault::{FaultReport, random_seed};
pub use softverbs_device::regions::Registered;
pub use softverbs_device::{
    Ah, AsyncEvent, Buffer, CompletionChannel, Context, Cq, Device, EventQueue, Mr, Mw, NullMr,
    OpenMode, Pd, PlainReceive, PlainSend, Profile, Qp, QpInit, ReceiveBatch, SendBatch,
    SendPermit, Srq, SrqAttr, StatusSection, Xrcd, clock, status,
};
pub use softverbs_memory::{Advice, DeviceMemory, Origin, Pages, Proxy};
pub use softverbs_os::Epoch;
pub use softverbs_port::{GidEntry, InfinibandPort, PortAttr, probe, restart_capture};
pub use softverbs_proto::{time, verbs};
pub use softverbs_report::{
    Carrier, Congestion, Counters, CountersFile, HostCounts, PortCounts, Traffic,
};
pub use softverbs_report::{Error, Result, explain, resources};
pub use softverbs_wire as wire;

/// For the preload, which stands in front of the calls by which a program could harm its regions.
pub mod preload {
    pub use softverbs_device::regions::{keep_freed_block, note_loss};
    pub use softverbs_memory::{Preload, copy_before_fork, install_in_child, pinning};
}
