//! RoCEv2: a device's share of the ports' UDP sockets.

mod deferred;
mod egress;
mod endpoint;
mod flows;
mod held;
mod keeper;
mod multicast;
mod outgoing;
mod peers;
mod receiver;
mod route;
mod wire;

pub(crate) use endpoint::Endpoint;
pub use keeper::KeeperClient;
pub(crate) use outgoing::Outgoing;
pub use receiver::{Arrival, Content, Receiver, Run};
pub use route::WireRoute;
pub(crate) use wire::DatagramRoute;
pub use wire::Wire;
