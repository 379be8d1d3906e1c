//! The plain values of the API, which the back ends and the objects above them both use.

mod connection;
mod diagnosis;
mod error;
mod event;
mod info;
mod path;
mod queue_pair;
mod status;

pub use self::connection::{ConnectOptions, Peer, RejectReason, Rejection, Target};
pub use self::diagnosis::{Cause, Diagnosis};
pub(crate) use self::error::During;
pub use self::error::{Error, ErrorKind, Result};
pub use self::event::Event;
pub use self::info::{Capabilities, DeviceInfo, PortInfo, Transport};
pub use self::path::Path;
pub use self::queue_pair::{Qpn, Service};
pub use self::status::Status;
