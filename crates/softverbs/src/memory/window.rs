//! Keys that come and go at the speed of work requests.

use std::fmt;
use std::sync::{Arc, Mutex};

use softverbs_engine::verbs::Bind;
use softverbs_engine::wire::Key;
use softverbs_os::lock;

use super::{RemoteAccess, RemoteRegion, SharedRegion};
use crate::error::During;
use crate::{ProtectionDomain, Result, Work, backend};

struct Window {
    // First, so that the window is gone before the region that it is bound to.
    raw: backend::Window,
    /// The last key given out, and the region behind it.
    last: Mutex<(Key, Option<SharedRegion>)>,
    domain: ProtectionDomain,
}

/// A memory window of type 2: a key that opens part of a [`SharedRegion`] to the peer of one
/// queue pair, until this side or that peer invalidates it. It can then be bound again.
///
/// It keeps the region of its last bind alive. Dropping it kills its key.
pub struct MemoryWindow(Arc<Window>);

/// What a bind keeps alive until it completes.
pub(crate) struct Binding {
    window: Arc<Window>,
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

impl MemoryWindow {
    pub(crate) fn new(domain: &ProtectionDomain) -> Result<Self> {
        let raw = domain.0.raw.create_window().during("create a memory window")?;
        let last = Mutex::new((raw.key(), None));
        Ok(Self(Arc::new(Window { raw, last, domain: domain.clone() })))
    }

    /// The work that binds it to `region`, and what the peer needs. The peer may be told in a Send
    /// that is posted straight after. Each bind has a new key, which recurs after 256.
    ///
    /// The window must be new, or have been ended by [`Work::invalidate`] or by the peer's
    /// [`Work::invalidating`].
    pub fn bind(
        &self,
        region: SharedRegion,
        access: RemoteAccess,
    ) -> (Work<'static>, RemoteRegion) {
        self.prepare(region, access, false)
    }

    /// Like [`Self::bind`], but the peer names the first byte by 0.
    pub fn bind_zero_based(
        &self,
        region: SharedRegion,
        access: RemoteAccess,
    ) -> (Work<'static>, RemoteRegion) {
        self.prepare(region, access, true)
    }

    fn prepare(
        &self,
        region: SharedRegion,
        access: RemoteAccess,
        zero_based: bool,
    ) -> (Work<'static>, RemoteRegion) {
        let mut last = lock(&self.0.last);
        let rkey = Key(last.0.0 & !0xff | last.0.0.wrapping_add(1) & 0xff);
        let _previous = std::mem::replace(&mut *last, (rkey, Some(region.clone())));
        drop(last);
        let (addr, len) = (region.remote().address(), region.len() as u64);
        let (local_key, access) = (region.registered().local_key, access.rights());
        let bind = Bind { rkey, region: local_key, addr, len, access, zero_based };
        let work = Work::bind(Binding { window: self.0.clone(), region, bind });
        (work, RemoteRegion::new(if zero_based { 0 } else { addr }, len, rkey.0))
    }
}

impl fmt::Debug for MemoryWindow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryWindow").finish_non_exhaustive()
    }
}
