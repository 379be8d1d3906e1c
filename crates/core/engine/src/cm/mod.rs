//! The RDMA connection manager: addresses, ports and connections for QPs.
//!
//! ```
//! use std::time::Duration;
//!
//! use softverbs_engine::cm::{Channel, EventKind, Id, Params, PortSpace, RejectReason};
//! use softverbs_engine::verbs::QpType;
//! use softverbs_engine::{Device, Settings};
//!
//! let device = Device::new(Settings { ports: vec!["127.0.0.1".parse()?], ..Settings::default() })?;
//! let channel = Channel::new(&device)?;
//! let next = || channel.next(Some(Duration::from_secs(10))).unwrap();
//!
//! let listener = Id::new(&channel, PortSpace::Tcp, QpType::Rc)?;
//! listener.bind("127.0.0.1:0".parse()?)?;
//! listener.listen(0)?;
//!
//! let client = Id::new(&channel, PortSpace::Tcp, QpType::Rc)?;
//! client.resolve_address(None, listener.route().source.unwrap())?;
//! assert_eq!(next().kind, EventKind::AddressResolved);
//! client.resolve_route()?;
//! assert_eq!(next().kind, EventKind::RouteResolved);
//! client.connect(None, &Params { private_data: b"hello", ..Params::default() })?;
//!
//! let event = next();
//! assert!(event.private_data.starts_with(b"hello"));
//! event.request.unwrap().reject(RejectReason::CONSUMER, b"busy")?;
//! assert_eq!(next().kind, EventKind::Rejected(RejectReason::CONSUMER));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Each layer uses only those before it: `host` is the device, `common` is what every transport
//! shares, `ib` and `iwarp` are the transports, `service` chooses one for a device, and `handles`
//! are what a program holds.

mod common;
mod error;
mod handles;
mod host;
mod ib;
mod iwarp;
mod service;

pub use softverbs_proto::cm::{Ece, Error as ConnectionError, ReadDepths};
pub use softverbs_wire::cm::{AprStatus, PortSpace, RejectReason, SidrStatus};

pub use self::common::{DATAGRAM_QKEY, EventKind, IdKey, IdOption, Params, PathEnds, Route, Terms};
pub use self::error::{Error, Phase, Result};
pub use self::handles::{Channel, Event, Id};
pub use self::host::Endpoint;
pub(crate) use self::service::Service;
