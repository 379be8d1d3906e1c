//! The options, the peer and the rejection of a connection.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use softverbs_engine::time::{rnr_wait_from_code, timeout_from_code};

use crate::Path;

/// What is connected to, or listened on. A [`SocketAddr`] converts to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Target {
    /// An address and a port of rdma_cm's TCP port space, as for `rdma_connect`.
    Socket(SocketAddr),
    /// A service of the bare InfiniBand CM. Its requests have no IP header, so all 92 bytes of
    /// private data are the program's. See [`Capabilities::service_ids`](crate::Capabilities).
    Service {
        /// The GID. A listener's may be unspecified.
        address: IpAddr,
        /// The service id, which must not lie in one of rdma_cm's port spaces.
        id: u64,
    },
}

impl From<SocketAddr> for Target {
    fn from(address: SocketAddr) -> Self {
        Self::Socket(address)
    }
}

impl<I: Into<IpAddr>> From<(I, u16)> for Target {
    fn from(address: (I, u16)) -> Self {
        Self::Socket(address.into())
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Socket(address) => address.fmt(f),
            Self::Service { address, id } => write!(f, "service {id:#018x} at {address}"),
        }
    }
}

/// This side's options for a connection.
///
/// The two read depths count Reads and atomics in flight. They are named by direction, from this
/// side, where the C API has `initiator_depth` and `responder_resources`. Each is lowered to what
/// the peer agrees to.
#[derive(Clone, Debug)]
#[must_use]
pub struct ConnectOptions {
    pub(crate) private_data: Vec<u8>,
    pub(crate) outgoing_reads: Option<u8>,
    pub(crate) incoming_reads: Option<u8>,
    pub(crate) timeout: Duration,
    pub(crate) source: Option<SocketAddr>,
    pub(crate) alternate: Option<Path>,
    pub(crate) traffic_class: Option<u8>,
    pub(crate) retries: u8,
    pub(crate) rnr_retries: u8,
    /// These two are timer codes.
    pub(crate) ack_timeout: Option<u8>,
    pub(crate) rnr_wait: u8,
}

impl ConnectOptions {
    /// No private data, the device's greatest read depths, and a time limit of 30 seconds.
    pub const fn new() -> Self {
        Self {
            private_data: Vec::new(),
            outgoing_reads: None,
            incoming_reads: None,
            timeout: Duration::from_secs(30),
            source: None,
            alternate: None,
            traffic_class: None,
            retries: 7,
            rnr_retries: 7,
            ack_timeout: None,
            rnr_wait: 12,
        }
    }

    /// Bytes for the peer: up to 56 when connecting, or 92 to a [`Target::Service`], and 196 when
    /// accepting. iWARP takes at least as many.
    pub fn private_data(self, data: &[u8]) -> Self {
        Self { private_data: data.to_vec(), ..self }
    }

    /// How many Reads and atomics this side may have in flight to the peer.
    pub fn outgoing_reads(self, depth: u8) -> Self {
        Self { outgoing_reads: Some(depth), ..self }
    }

    /// How many of the peer's Reads and atomics this side serves at once.
    pub fn incoming_reads(self, depth: u8) -> Self {
        Self { incoming_reads: Some(depth), ..self }
    }

    /// How long to wait for the connection to be established.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// The address to connect from. Port 0 picks a free port.
    pub fn source(self, address: SocketAddr) -> Self {
        Self { source: Some(address), ..self }
    }

    /// Has the connection begin with an [alternate path](crate::QueuePair::set_alternate_path). The
    /// connecting side chooses it, or in a manual connection each side. The system's librdmacm has
    /// no way to.
    ///
    /// The path is [ready](crate::QueuePair::has_alternate_path) a few round trips after the
    /// connection is.
    pub fn alternate_path(self, path: impl Into<Path>) -> Self {
        Self { alternate: Some(path.into()), ..self }
    }

    /// The traffic class, or type of service. The connecting side chooses it.
    pub fn traffic_class(self, class: u8) -> Self {
        Self { traffic_class: Some(class), ..self }
    }

    /// How often to send again when nothing is acknowledged: at most 7, which is the default. The
    /// connecting side chooses it for both.
    pub fn retries(self, count: u8) -> Self {
        Self { retries: count.min(7), ..self }
    }

    /// How long to wait for an acknowledgement, rounded up to 4.096 µs times a power of two.
    pub fn ack_timeout(self, wait: Duration) -> Self {
        let code = (1..31).find(|&code| timeout_from_code(code) >= wait).unwrap_or(31);
        Self { ack_timeout: Some(code), ..self }
    }

    /// How often the peer tries again when this side has no receive posted: at most 6, or with
    /// `None`, the default, for ever. In a manual connection it is how often this side does.
    pub fn receiver_not_ready_retries(self, count: Option<u8>) -> Self {
        Self { rnr_retries: count.map_or(7, |count| count.min(6)), ..self }
    }

    /// How long the peer waits before such a try: 0.64 ms by default. It is rounded up to one of
    /// the specification's steps, which end at 655 ms.
    pub fn receiver_not_ready_wait(self, wait: Duration) -> Self {
        let code = (1..32).find(|&code| rnr_wait_from_code(code) >= wait).unwrap_or(0);
        Self { rnr_wait: code, ..self }
    }
}

impl Default for ConnectOptions {
    fn default() -> Self {
        Self::new()
    }
}

/// The other end of a connection, as it described itself.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Peer {
    /// Its address and port. With a [`Target::Service`], ports mean nothing.
    pub address: SocketAddr,
    /// This side's address and port.
    pub local_address: SocketAddr,
    /// Its private data, which the transport may have padded with zeros.
    pub private_data: Vec<u8>,
    /// How many Reads and atomics it lets this side have in flight.
    pub outgoing_reads: u8,
    /// How many Reads and atomics it asks this side to serve at once.
    pub incoming_reads: u8,
}

/// Why a connection was refused: a reason code of the InfiniBand CM (IBTA 12.6.7.2).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RejectReason(pub u16);

impl RejectReason {
    /// The peer can have no more queue pairs.
    pub const NO_QUEUE_PAIR: Self = Self(1);
    /// The peer is out of other resources.
    pub const NO_RESOURCES: Self = Self(3);
    /// Nothing listens there.
    pub const NO_LISTENER: Self = Self(8);
    /// The peer still has a connection with that queue pair number.
    pub const STALE_CONNECTION: Self = Self(10);
    /// The program refused.
    pub const CONSUMER: Self = Self(28);
}

impl fmt::Display for RejectReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        softverbs_engine::cm::RejectReason(self.0).fmt(f)
    }
}

/// What a peer said in refusing a connection.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rejection {
    /// Its reason.
    pub reason: RejectReason,
    /// Its private data, which the transport may have padded with zeros.
    pub private_data: Vec<u8>,
}
