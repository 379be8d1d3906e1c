//! Making connections through the RDMA connection manager.

use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use crate::Result;
use crate::backend::{self, Deadline};

/// This side's terms for a connection.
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
}

impl ConnectOptions {
    /// No private data, the device's greatest read depths, and a time limit of 30 seconds.
    pub const fn new() -> Self {
        let timeout = Duration::from_secs(30);
        Self { private_data: Vec::new(), outgoing_reads: None, incoming_reads: None, timeout }
    }

    /// Bytes for the peer: up to 56 when connecting, and 196 when accepting.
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
    /// Its address and port.
    pub address: SocketAddr,
    /// Its private data, which the transport may have padded with zeros.
    pub private_data: Vec<u8>,
    /// How many Reads and atomics it lets this side have in flight.
    pub outgoing_reads: u8,
    /// How many Reads and atomics it asks this side to serve at once.
    pub incoming_reads: u8,
}

/// Waits for connection requests. Dropping it refuses those not yet taken.
pub struct Listener(pub(crate) backend::Listener);

impl Listener {
    /// The address that it listens on, with the port that was picked.
    pub fn local_address(&self) -> SocketAddr {
        self.0.local_address()
    }

    /// Takes the next request, sleeping until there is one. `None` waits for ever.
    ///
    /// # Errors
    ///
    /// [`TimedOut`](crate::ErrorKind::TimedOut).
    pub fn wait(&mut self, timeout: Option<Duration>) -> Result<ConnectRequest> {
        let (raw, peer) = self.0.wait(Deadline::after(timeout))?;
        Ok(ConnectRequest { raw, peer })
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.local_address()).finish()
    }
}

/// A peer's wish to connect. Pass it to [`RcQueuePair::accept`](crate::RcQueuePair::accept), or
/// drop it to refuse.
#[must_use = "dropping a request refuses it"]
pub struct ConnectRequest {
    pub(crate) raw: backend::Request,
    pub(crate) peer: Peer,
}

impl ConnectRequest {
    /// Who is asking.
    pub fn peer(&self) -> &Peer {
        &self.peer
    }
}

impl fmt::Debug for ConnectRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ConnectRequest").field(&self.peer).finish()
    }
}
