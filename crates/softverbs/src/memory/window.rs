//! Memory windows of type 2, which work requests bind and invalidate.

use std::fmt;
use std::sync::{Arc, Mutex};

use softverbs_engine::verbs::Bind;
use softverbs_engine::wire::Key;
use softverbs_os::lock;

use super::{RemoteAccess, RemoteRegion, SharedRegion};
use crate::types::During;
use crate::{ProtectionDomain, Result, backend};

struct WindowState {
    // First, so that the window is gone before the region that it is bound to.
    raw: backend::Window,
    /// The last key given out, and the region behind it.
    last: Mutex<(Key, Option<SharedRegion>)>,
    domain: ProtectionDomain,
}

/// A memory window of type 2: a key that opens part of a [`SharedRegion`] to the peer of one
/// queue pair, until this side or that peer invalidates it. It can then be bound again.
///
/// It keeps the region of its last bind alive. Dropping it revokes its key.
pub struct MemoryWindow(Arc<WindowState>);

/// What a bind keeps alive until it completes.
pub(crate) struct Binding {
    window: Arc<WindowState>,
    region: SharedRegion,
    pub bind: Bind,
}

impl Binding {
    pub fn is_of(&self, domain: &ProtectionDomain) -> bool {
        self.window.domain.is(domain) && self.region.registered().domain.is(domain)
    }

    pub fn handles(&self) -> backend::Handles<'_> {
        backend::Handles::Bind(&self.window.raw, &self.region.registered().raw)
    }
}

impl ProtectionDomain {
    /// Creates a memory window.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the device has none.
    pub fn create_window(&self) -> Result<MemoryWindow> {
        let raw = self.0.raw.create_window().during("create a memory window")?;
        let last = Mutex::new((raw.key(), None));
        Ok(MemoryWindow(Arc::new(WindowState { raw, last, domain: self.clone() })))
    }
}

impl MemoryWindow {
    /// Describes a bind under the next key.
    pub(crate) fn next_binding(
        &self,
        region: SharedRegion,
        access: RemoteAccess,
        zero_based: bool,
    ) -> (Binding, RemoteRegion) {
        let mut last = lock(&self.0.last);
        let rkey = Key(last.0.0 & !0xff | last.0.0.wrapping_add(1) & 0xff);
        let _previous = std::mem::replace(&mut *last, (rkey, Some(region.clone())));
        drop(last);
        let (addr, len) = (region.remote().address(), region.len() as u64);
        let (local_key, access) = (region.registered().local_key, access.rights());
        let bind = Bind { rkey, region: local_key, addr, len, access, zero_based };
        let binding = Binding { window: self.0.clone(), region, bind };
        (binding, RemoteRegion::new(if zero_based { 0 } else { addr }, len, rkey.0))
    }
}

impl fmt::Debug for MemoryWindow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryWindow").finish_non_exhaustive()
    }
}
