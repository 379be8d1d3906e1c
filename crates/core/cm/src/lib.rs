//! The RDMA connection manager: addresses, ports and connections for QPs.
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

pub use self::common::{
    ConnParam, DATAGRAM_QKEY, EventKind, IdKey, IdOption, Params, PathEnds, Route,
};
pub use self::error::{Error, Phase, Result};
pub use self::handles::{Channel, Event, Id};
pub use self::host::Endpoint;
