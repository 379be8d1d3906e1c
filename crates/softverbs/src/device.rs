//! Devices and protection domains.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use crate::{
    Buffer, CompletionQueue, Error, ErrorKind, Listener, QueueSizes, RcQueuePair, RemoteAccess,
    Result, SharedRegion, backend,
};

/// A description of a device.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// Its name, such as `sv0`.
    pub name: String,
    /// Its node GUID.
    pub guid: u64,
    /// Its ports, in order.
    pub ports: Vec<PortInfo>,
}

/// A description of one port of a device.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortInfo {
    /// Its number, counted from 1.
    pub number: u8,
    /// Whether it can carry traffic.
    pub active: bool,
    /// The most payload bytes in one packet.
    pub mtu: u32,
    /// The addresses in its GID table, in order.
    pub addresses: Vec<IpAddr>,
}

/// An open device. Clones refer to the same one.
#[derive(Clone)]
pub struct Device(pub(crate) Arc<backend::Device>);

impl Device {
    /// Describes the devices that can be opened.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidInput`] if a `SOFTVERBS_*` variable is wrong.
    pub fn list() -> Result<Vec<DeviceInfo>> {
        backend::list()
    }

    /// Opens the device called `name`.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::NotFound`] if there is none, and those of [`Self::list`].
    pub fn open(name: &str) -> Result<Self> {
        backend::Device::open(name).map(Arc::new).map(Self)
    }

    /// Opens the first device.
    ///
    /// # Errors
    ///
    /// Those of [`Self::open`].
    pub fn open_default() -> Result<Self> {
        let missing = || Error::new(ErrorKind::NotFound, "there is no RDMA device");
        Self::open(&Self::list()?.first().ok_or_else(missing)?.name)
    }

    /// Creates a protection domain.
    ///
    /// # Errors
    ///
    /// If the device can have no more.
    pub fn create_domain(&self) -> Result<ProtectionDomain> {
        let raw = self.0.create_domain()?;
        Ok(ProtectionDomain(Arc::new(Domain { raw, device: self.clone() })))
    }

    /// Creates a completion queue for up to `capacity` pieces of work at a time.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidInput`] if `capacity` is zero or beyond the device's limit.
    pub fn create_completion_queue(&self, capacity: u32) -> Result<CompletionQueue> {
        CompletionQueue::new(self, capacity)
    }

    /// Listens for connections through the RDMA connection manager. Port 0 picks a free port.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::AddressInUse`], or [`ErrorKind::Unreachable`] if the address is not local.
    pub fn listen(&self, address: SocketAddr) -> Result<Listener> {
        self.0.listen(address).map(Listener)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Device").finish_non_exhaustive()
    }
}

pub(crate) struct Domain {
    pub raw: backend::Domain,
    pub device: Device,
}

/// A group of memory and queue pairs that may be used together. Clones refer to the same one.
///
/// A peer can reach a [`SharedRegion`] only through a queue pair of the region's own domain.
#[derive(Clone)]
pub struct ProtectionDomain(pub(crate) Arc<Domain>);

impl ProtectionDomain {
    /// Allocates and registers a buffer of `capacity` zero bytes, which is also its length.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidInput`] above 2 GiB, the longest message; or if memory runs out.
    pub fn create_buffer(&self, capacity: usize) -> Result<Buffer> {
        Buffer::new(self, capacity)
    }

    /// Allocates `len` zero bytes and opens them to peers for the given operations.
    ///
    /// # Errors
    ///
    /// If memory runs out.
    pub fn create_shared_region(&self, len: usize, access: RemoteAccess) -> Result<SharedRegion> {
        SharedRegion::new(self, len, access)
    }

    /// Creates a queue pair for one reliable connection. Receives complete on `receives` and all
    /// other work on `sends`, which may be the same queue.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidInput`] if a size is beyond the device's limit, or a completion queue
    /// comes from another [`Device`].
    pub fn create_rc_queue_pair(
        &self,
        sends: &CompletionQueue,
        receives: &CompletionQueue,
        sizes: QueueSizes,
    ) -> Result<RcQueuePair> {
        RcQueuePair::new(self, sends, receives, sizes)
    }
}

impl fmt::Debug for ProtectionDomain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProtectionDomain").finish_non_exhaustive()
    }
}
