//! RoCEv2: a device's share of the ports' UDP sockets.

mod acks;
mod endpoint;
mod keeper;
mod multicast;
mod peers;
mod route;
mod wire;

pub(crate) use endpoint::Endpoint;
pub use endpoint::{Arrival, Content, Receiver, Run};
pub use keeper::KeeperClient;
pub use route::WireRoute;
pub(crate) use wire::Outgoing;
pub use wire::Wire;
