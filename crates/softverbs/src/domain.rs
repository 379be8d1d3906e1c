//! Protection domains, which make everything else.

use std::fmt;
use std::sync::Arc;

use crate::error::During;
use crate::{
    Buffer, BufferPool, Destination, Device, MemoryWindow, Path, Proxy, ProxyRegion, Qpn,
    QueuePair, QueuePairOptions, RegionOptions, RemoteAccess, Result, SharedReceiveQueue,
    SharedRegion, backend,
};

pub(crate) struct Domain {
    pub raw: backend::Domain,
    device: Device,
}

/// A group of memory and queue pairs that may be used together. Clones refer to the same one.
///
/// A peer can reach memory only through a queue pair of the memory's own domain.
#[derive(Clone)]
pub struct ProtectionDomain(pub(crate) Arc<Domain>);

impl ProtectionDomain {
    pub(crate) fn new(device: &Device) -> Result<Self> {
        let raw = device.raw().create_domain().during("create a protection domain")?;
        Ok(Self(Arc::new(Domain { raw, device: device.clone() })))
    }

    /// The device that it is on.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Allocates and registers a buffer of `capacity` zero bytes, all in view. For many buffers, a
    /// [pool](Self::create_pool) is much cheaper.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) above 2 GiB, the longest message; or
    /// [`Exhausted`](crate::ErrorKind::Exhausted).
    pub fn create_buffer(&self, capacity: usize) -> Result<Buffer> {
        Buffer::new(self, capacity)
    }

    /// A new buffer that holds a copy of `data`.
    ///
    /// # Errors
    ///
    /// Those of [`Self::create_buffer`].
    pub fn create_buffer_from(&self, data: impl AsRef<[u8]>) -> Result<Buffer> {
        let data = data.as_ref();
        let mut buffer = self.create_buffer(data.len())?;
        buffer.copy_from_slice(data);
        Ok(buffer)
    }

    /// Allocates `count` buffers of `capacity` zero bytes, in one registration.
    ///
    /// # Errors
    ///
    /// Those of [`Self::create_buffer`].
    pub fn create_pool(&self, count: usize, capacity: usize) -> Result<BufferPool> {
        BufferPool::new(self, count, capacity)
    }

    /// Allocates `len` zero bytes at the start of a page, and opens them to peers.
    ///
    /// # Errors
    ///
    /// [`Exhausted`](crate::ErrorKind::Exhausted), or
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the options contradict each other.
    pub fn create_shared_region(
        &self,
        len: usize,
        options: impl Into<RegionOptions>,
    ) -> Result<SharedRegion> {
        SharedRegion::new(self, len, options.into())
    }

    /// Registers `len` bytes that the caller already has.
    ///
    /// # Safety
    ///
    /// The bytes must stay allocated and initialised until [`SharedRegion::deregister`] has
    /// succeeded, or else for ever. Until then they may be read at any time and, unless the region
    /// is read-only, written: no reference to them may exist that forbids this.
    ///
    /// Dropping the region is as good, if no clone or slice of it is left, not even in work or
    /// behind a window, and every window that was bound to it has been invalidated or dropped.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if they are not mapped with the rights
    /// needed; or [`Exhausted`](crate::ErrorKind::Exhausted).
    pub unsafe fn register(
        &self,
        start: *mut u8,
        len: usize,
        options: impl Into<RegionOptions>,
    ) -> Result<SharedRegion> {
        // SAFETY: the caller's promise.
        unsafe { SharedRegion::borrowed(self, (start, len), options.into()) }
    }

    /// Opens `len` bytes to peers, who name the first by `address`, and has `proxy` carry out what
    /// they ask.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) on an adapter;
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the range ends above 2⁴⁷; or
    /// [`Exhausted`](crate::ErrorKind::Exhausted).
    pub fn register_proxy(
        &self,
        (address, len): (u64, u64),
        access: RemoteAccess,
        proxy: Arc<dyn Proxy>,
    ) -> Result<ProxyRegion> {
        ProxyRegion::new(self, (address, len), access, proxy).during("register a proxy")
    }

    /// Creates a memory window.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the device has none.
    pub fn create_window(&self) -> Result<MemoryWindow> {
        MemoryWindow::new(self)
    }

    /// Creates a queue pair.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if a size is beyond the device's limit, or
    /// a queue comes from another [`Device`]; [`Unsupported`](crate::ErrorKind::Unsupported) if the
    /// device lacks the service.
    pub fn create_queue_pair(&self, options: &QueuePairOptions) -> Result<QueuePair> {
        QueuePair::new(self, options).during("create a queue pair")
    }

    /// Creates a queue of up to `depth` receives, of up to `segments` segments each, that several
    /// queue pairs can draw on.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if a size is beyond the device's limit.
    pub fn create_shared_receive_queue(
        &self,
        depth: u32,
        segments: u32,
    ) -> Result<SharedReceiveQueue> {
        SharedReceiveQueue::new(self, depth, segments).during("create a shared receive queue")
    }

    /// Makes the address of a datagram queue pair, or with [`Qpn::MULTICAST`] of a group.
    ///
    /// # Errors
    ///
    /// [`Unreachable`](crate::ErrorKind::Unreachable) if no port has an address to send from.
    pub fn create_destination(
        &self,
        path: impl Into<Path>,
        queue_pair: Qpn,
        qkey: u32,
    ) -> Result<Destination> {
        Destination::new(self, &path.into(), queue_pair, qkey).during("create a destination")
    }

    #[inline]
    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for ProtectionDomain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProtectionDomain").field("device", self.device()).finish_non_exhaustive()
    }
}
