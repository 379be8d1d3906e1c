//! Protection domains. The calls that make an object in one are beside that object.

use std::fmt;
use std::sync::Arc;

use crate::types::During;
use crate::{Device, Result, backend};

pub(crate) struct Domain {
    pub raw: backend::Domain,
    device: Device,
}

/// A group of memory and queue pairs that may be used together. Clones refer to the same one.
///
/// A peer can reach memory only through a queue pair of the memory's own domain.
#[derive(Clone)]
pub struct ProtectionDomain(pub(crate) Arc<Domain>);

impl Device {
    /// Creates a protection domain.
    ///
    /// # Errors
    ///
    /// If the device can have no more.
    pub fn create_domain(&self) -> Result<ProtectionDomain> {
        let raw = self.raw().create_domain().during("create a protection domain")?;
        Ok(ProtectionDomain(Arc::new(Domain { raw, device: self.clone() })))
    }
}

impl ProtectionDomain {
    /// The device that it is on.
    pub fn device(&self) -> &Device {
        &self.0.device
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
