//! Registered memory. Nothing is pinned: a region follows its virtual addresses.

mod buffer;
mod guard;
mod keys;
mod mapped;

use std::sync::Arc;

use softverbs_proto::verbs::{Access, Region};
use softverbs_wire::Key;

pub use buffer::Buffer;
pub(crate) use keys::{Keys, Pinned, PublishedKeys};

use crate::{Error, Pd, Result};

/// A memory region. Dropping it waits until nobody is using its key.
#[derive(Debug)]
pub struct Mr {
    pd: Arc<Pd>,
    key: Key,
}

impl Pd {
    /// Registers `len` bytes at `addr`, which requests will name from `iova` on.
    ///
    /// # Safety
    /// Until the region is dropped, the device may read these addresses at any time, and write
    /// them if `access` has local write. They must not be lent out in a way that forbids this.
    pub unsafe fn register(
        self: &Arc<Self>,
        addr: *mut u8,
        len: usize,
        iova: u64,
        access: Access,
    ) -> Result<Mr> {
        let node = self.node()?;
        let writes = access.contains(Access::LOCAL_WRITE);
        if access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC) && !writes {
            return Err(Error::Invalid("remote write and atomic access need local write access"));
        }
        let base = addr.expose_provenance();
        if base.checked_add(len).is_none() || iova.checked_add(len as u64).is_none() {
            return Err(Error::Invalid("the region wraps around the address space"));
        }
        if !mapped::is_accessible(base..base + len, writes) {
            return Err(Error::NotMapped { addr: base, len });
        }
        guard::install();
        let region = Region { pd: self.id(), access, iova, len: len as u64 };
        Ok(Mr { key: node.keys.insert(&region, base)?, pd: Arc::clone(self) })
    }
}

impl Mr {
    /// Both the L_Key and the R_Key.
    pub fn key(&self) -> Key {
        self.key
    }

    pub fn pd(&self) -> &Arc<Pd> {
        &self.pd
    }
}

impl Drop for Mr {
    fn drop(&mut self) {
        if let Ok(node) = self.pd.node() {
            node.keys.remove(self.key, || node.shut_out_key(self.key));
        }
    }
}
