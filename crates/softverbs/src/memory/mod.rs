//! Registered memory: buffers for local work, and regions that peers may access.

mod allocation;
mod buffer;
mod payload;
mod proxy;
mod remote;
mod shared;
mod window;

use std::mem::ManuallyDrop;
use std::ptr::NonNull;

use softverbs_engine::verbs::{Access, Sge};
use softverbs_engine::wire::Key;

use self::allocation::Allocation;
pub use self::buffer::{Buffer, BufferPool, LentBuffer};
pub(crate) use self::payload::SgeSpace;
pub use self::payload::{Payload, Segment};
pub use self::proxy::{Proxy, ProxyRegion};
pub use self::remote::{RemoteAccess, RemoteRegion};
pub use self::shared::{RegionOptions, SharedRegion};
pub(crate) use self::window::Binding;
pub use self::window::MemoryWindow;
use crate::types::During;
use crate::{ProtectionDomain, Result, backend};

/// Memory and its keys. The keys die first, and if they will not, the memory is never freed.
pub(crate) struct Registered {
    raw: ManuallyDrop<backend::Region>,
    /// `None` for memory that belongs to somebody else.
    memory: Option<Allocation>,
    start: NonNull<u8>,
    len: usize,
    /// The address by which requests name `start`.
    iova: u64,
    local_key: Key,
    domain: ProtectionDomain,
}

// SAFETY: this only holds the memory. `Buffer` and `SharedRegion` govern access to it.
unsafe impl Send for Registered {}
// SAFETY: as above.
unsafe impl Sync for Registered {}

impl Registered {
    fn allocate(
        domain: &ProtectionDomain,
        (len, align): (usize, usize),
        iova: Option<u64>,
        access: Access,
    ) -> Result<Self> {
        let memory = Allocation::new(len, align)?;
        // SAFETY: the allocation is kept until the keys are dead, and nobody has borrowed it.
        let mut registered = unsafe { Self::new(domain, (memory.start, len), iova, access, true) }?;
        registered.memory = Some(memory);
        Ok(registered)
    }

    /// `is_ours` says that the memory is an [`Allocation`].
    ///
    /// # Safety
    ///
    /// The memory must outlive the keys, and not be borrowed while work or a peer may use it.
    unsafe fn new(
        domain: &ProtectionDomain,
        (start, len): (NonNull<u8>, usize),
        iova: Option<u64>,
        access: Access,
        is_ours: bool,
    ) -> Result<Self> {
        let iova = iova.unwrap_or(start.as_ptr().expose_provenance() as u64);
        // SAFETY: the caller's promise.
        let raw = unsafe { domain.0.raw.register(start.as_ptr(), len, iova, access, is_ours) };
        let raw = ManuallyDrop::new(raw.during(format_args!("register {len} bytes"))?);
        let [local_key, _] = raw.keys();
        Ok(Self { raw, memory: None, start, len, iova, local_key, domain: domain.clone() })
    }

    #[inline]
    fn entry(&self, offset: usize, len: u32) -> Sge {
        Sge { addr: self.iova + offset as u64, len, lkey: self.local_key }
    }

    fn remote(&self, offset: usize, len: usize) -> RemoteRegion {
        let [_, remote_key] = self.raw.keys();
        RemoteRegion::new(self.iova + offset as u64, len as u64, remote_key.0)
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        if self.raw.deregister().is_ok() {
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.raw) };
        } else {
            std::mem::forget(self.memory.take());
        }
    }
}
