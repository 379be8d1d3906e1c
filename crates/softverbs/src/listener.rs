//! The passive side of the connection manager.

use std::fmt;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use crate::agent::RequestQueue;
use crate::types::During;
use crate::{Device, Error, ErrorKind, Peer, RejectReason, Result, Target, backend};

/// Waits for connection requests. Dropping it refuses those not yet taken.
///
/// Its descriptor is readable while a request waits.
pub struct Listener {
    id: backend::Id,
    requests: Arc<RequestQueue>,
    address: SocketAddr,
    device: Device,
}

impl Device {
    /// Listens for reliable connections through the connection manager. Port 0 picks a free port.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::AddressInUse`], or [`ErrorKind::Unreachable`] if the address is not local.
    pub fn listen(&self, address: impl Into<Target>) -> Result<Listener> {
        Listener::new(self, address.into(), false)
    }

    /// Like [`Self::listen`], but on softverbs a listener on `::` leaves IPv4 to another.
    #[doc(hidden)]
    pub fn listen_v6_only(&self, address: Target) -> Result<Listener> {
        Listener::new(self, address, true)
    }
}

impl Listener {
    fn new(device: &Device, at: Target, is_v6_only: bool) -> Result<Self> {
        let (id, requests) =
            device.agent().listen(at, is_v6_only).during(format_args!("listen on {at}"))?;
        Ok(Self { address: id.addresses().0, id, requests, device: device.clone() })
    }

    /// The address that it listens on, with the port that was picked.
    pub fn local_address(&self) -> SocketAddr {
        self.address
    }

    /// Takes the next request, if there is one. It never waits.
    pub fn poll(&self) -> Option<ConnectRequest> {
        self.requests.try_get().map(|incoming| self.adopt(incoming))
    }

    /// Takes the next request, sleeping until there is one. `None` waits for ever.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::TimedOut`].
    pub fn wait(&self, timeout: impl Into<Option<Duration>>) -> Result<ConnectRequest> {
        let request = self.requests.get(timeout.into()).map(|incoming| self.adopt(incoming));
        request.ok_or_else(|| Error::new(ErrorKind::TimedOut, "no request came in time"))
    }

    fn adopt(&self, (id, peer): (backend::Id, Peer)) -> ConnectRequest {
        ConnectRequest { id, peer, device: self.device.clone() }
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.requests.as_fd()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.device.agent().stop_listening(&self.id);
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.address).finish()
    }
}

/// A peer's request to connect. Pass it to [`QueuePair::accept`](crate::QueuePair::accept), or drop
/// it to refuse the connection.
#[must_use = "dropping a request refuses it"]
pub struct ConnectRequest {
    pub(crate) id: backend::Id,
    pub(crate) peer: Peer,
    pub(crate) device: Device,
}

impl ConnectRequest {
    /// The peer that has sent the request.
    pub fn peer(&self) -> &Peer {
        &self.peer
    }

    /// Refuses it, with up to 148 bytes for the peer.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidInput`] if there are more. It is refused all the same.
    pub fn reject(self, private_data: &[u8]) -> Result<()> {
        self.reject_because(RejectReason::CONSUMER, private_data)
    }

    /// Like [`Self::reject`], with a reason. iWARP and the system's librdmacm cannot send one, and
    /// the peer then sees [`RejectReason::CONSUMER`].
    ///
    /// # Errors
    ///
    /// Those of [`Self::reject`].
    pub fn reject_because(self, reason: RejectReason, private_data: &[u8]) -> Result<()> {
        self.id.reject(reason, private_data).during(format_args!("reject {}", self.peer.address))
    }
}

impl fmt::Debug for ConnectRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ConnectRequest").field(&self.peer).finish()
    }
}
