//! What happens outside any call.

use super::{Error, Qpn};

/// Something that happened to a device or one of its objects.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// The connection manager has connected a queue pair. [`QueuePair::peer`] says to whom.
    ///
    /// [`QueuePair::peer`]: crate::QueuePair::peer
    Connected(Qpn),
    /// The connection could not be made, and the queue pair has been flushed.
    ConnectFailed(Qpn, Error),
    /// Either side has ended the connection, and the queue pair has been flushed.
    Disconnected(Qpn),
    /// A queue pair has failed in a way that no completion reports, such as a peer's bad Write.
    QueuePairFailed(Qpn, Error),
    /// A queue pair that has failed will take no more from its shared receive queue.
    LastReceive(Qpn),
    /// Both ends have the [alternate path](crate::QueuePair::set_alternate_path) that this offered.
    /// It is [ready](crate::QueuePair::has_alternate_path) a round trip later.
    AlternatePathLoaded(Qpn),
    /// The peer refused the alternate path, or never answered. The connection goes on as it was.
    AlternatePathRefused(Qpn),
    /// A queue pair has moved to its alternate path.
    PathMigrated(Qpn),
    /// A queue pair could not follow its peer to the alternate path.
    PathMigrationFailed(Qpn),
    /// The shared receive queue with this id has fallen below its
    /// [limit](crate::SharedReceiveQueue::arm).
    ReceivesLow(u64),
    /// The shared receive queue with this id has failed.
    SharedReceiveQueueFailed(u64),
    /// The completion queue with this id has failed.
    CompletionQueueFailed(u64),
    /// The port with this number can carry traffic again.
    PortUp(u8),
    /// The port with this number cannot carry traffic.
    PortDown(u8),
    /// The addresses of the port with this number have changed.
    AddressesChanged(u8),
    /// The speed of one of the ports has changed.
    SpeedChanged,
    /// The whole device has failed.
    DeviceFailed,
}

impl Event {
    /// The queue pair that it is about, if any.
    pub fn queue_pair(&self) -> Option<Qpn> {
        match *self {
            Self::Connected(number)
            | Self::ConnectFailed(number, _)
            | Self::Disconnected(number)
            | Self::QueuePairFailed(number, _)
            | Self::LastReceive(number)
            | Self::AlternatePathLoaded(number)
            | Self::AlternatePathRefused(number)
            | Self::PathMigrated(number)
            | Self::PathMigrationFailed(number) => Some(number),
            _ => None,
        }
    }
}
