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
//! Ids, channels, addresses and ports are the same for every transport. What is particular to the
//! InfiniBand CM is in `ib`, behind the methods named `ib_*`, and likewise for `iwarp`.

mod address;
mod channel;
mod error;
mod event;
mod explain;
mod host;
mod ib;
mod id;
mod iwarp;
mod multicast;
mod names;
mod ports;
mod record;
mod service;
mod several;
mod withhold;

use std::time::Duration;

pub use softverbs_proto::cm::{Ece, Error as ConnectionError, ReadDepths};
pub use softverbs_wire::cm::{AprStatus, PortSpace, RejectReason, SidrStatus};

pub use self::channel::Channel;
pub use self::error::{Error, Result};
pub use self::event::{Event, EventKind, Params, Terms};
pub use self::host::Endpoint;
pub use self::ib::PathEnds;
pub use self::id::{Id, IdKey};
pub use self::record::{IdOption, Phase, Route};
pub(crate) use self::service::Service;
use self::service::{Access, State};

/// How long a port may stay closed before a request is rejected. An adapter takes milliseconds to
/// set a client up, and programs rely on it: perftest tells its client to connect, and only then
/// listens.
const GRACE: Duration = Duration::from_millis(100);
/// The same for the port that was last found open, whose server is probably between listeners.
const GRACE_TO_REOPEN: Duration = Duration::from_secs(1);

/// The Q_Key of every datagram id's QP.
pub const DATAGRAM_QKEY: u32 = 0x0123_4567;
