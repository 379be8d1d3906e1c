//! Regions whose bytes lie elsewhere, such as in another process.

use std::fmt;
use std::sync::Arc;

use softverbs_engine::Mr;
pub use softverbs_engine::Proxy;

use super::{RemoteAccess, RemoteRegion};
use crate::backend::{Either, engine_error};
use crate::types::During;
use crate::{Error, ProtectionDomain, Result};

/// A key whose requests a [`Proxy`] carries out. Dropping it revokes the key, and waits for a call
/// that is under way.
pub struct ProxyRegion {
    remote: RemoteRegion,
    _registered: Mr,
    _domain: ProtectionDomain,
}

impl ProtectionDomain {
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
        let registered = match &self.0.raw {
            Either::Soft(raw) => raw
                .engine()
                .register_proxy((address, len), access.with_local_write(), proxy)
                .map_err(engine_error),
            Either::System(_) => Err(Error::unsupported("an adapter needs real memory")),
        };
        let registered = registered.during("register a proxy")?;
        let remote = RemoteRegion::new(address, len, registered.key().0);
        Ok(ProxyRegion { remote, _registered: registered, _domain: self.clone() })
    }
}

impl ProxyRegion {
    /// What a peer needs in order to access it.
    pub fn remote(&self) -> RemoteRegion {
        self.remote
    }
}

impl fmt::Debug for ProxyRegion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProxyRegion").field("len", &self.remote.len()).finish_non_exhaustive()
    }
}
