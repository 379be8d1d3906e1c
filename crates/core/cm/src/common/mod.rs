//! What is the same for every transport, and the trait that a transport implements.

mod address;
mod event;
mod explain;
mod ids;
mod locked;
mod neighbours;
mod queue;
mod record;
mod transport;

pub(crate) use self::address::{endpoint_towards, wildcard_like};
pub use self::event::{ConnParam, DATAGRAM_QKEY, EventKind, IdKey, Params};
pub(crate) use self::ids::Ids;
pub(crate) use self::locked::{Locked, WatchedFd, watch};
pub(crate) use self::queue::{ChannelKey, QueuedEvent, Readiness};
pub use self::record::{IdOption, PathEnds, Route};
pub(crate) use self::record::{InjectedFault, Record};
pub(crate) use self::transport::{Transport, listen_grace};
