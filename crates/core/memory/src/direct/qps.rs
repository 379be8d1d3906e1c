//! What a process publishes about each of its QPs.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use softverbs_os::mapping::Shareable;
use softverbs_proto::verbs::{Access, PdId};
use softverbs_wire::infiniband::pkeys_match;
use softverbs_wire::{Mtu, Psn, Qpn};

use crate::atomic::{AtomicU32, AtomicU64, fence};

/// A QP's peer, path MTU, remote access rights and PD, packed into a word that is never 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QpAccess(u64);

impl QpAccess {
    #[inline]
    pub fn new(peer: Qpn, mtu: Mtu, serves: Access, pd: PdId) -> Self {
        let low = peer.get() | u32::from(mtu.code()) << 24 | (serves.bits() & 0xf) << 28;
        Self(u64::from(pd.0) << 32 | u64::from(low))
    }

    #[inline]
    pub fn serves(self) -> Access {
        Access::from_bits_retain(self.0 as u32 >> 28)
    }

    #[inline]
    pub fn pd(self) -> PdId {
        PdId((self.0 >> 32) as u32)
    }
}

#[repr(C)]
pub struct PublishedQp {
    /// [`QpAccess`], or 0 while the QP is not published.
    access: AtomicU64,
    expected_psn: AtomicU32,
    /// On InfiniBand, the tag of the path by which it expects requests, and below that its P_Key.
    path: AtomicU32,
}

impl PublishedQp {
    #[inline]
    pub fn publish(&self, access: QpAccess, expected: Psn) {
        // Storing only what has changed leaves the cache line in the peers' caches.
        if self.expected_psn.load(Relaxed) != expected.get() {
            self.expected_psn.store(expected.get(), Release);
        }
        if self.access.load(Relaxed) != access.0 {
            self.access.store(access.0, Release);
        }
    }

    /// This must come before [`Self::publish`].
    pub fn publish_path(&self, tag: u16, pkey: u16) {
        let path = u32::from(tag) << 16 | u32::from(pkey);
        if self.path.load(Relaxed) != path {
            self.path.store(path, Release);
        }
    }

    /// Whether it takes requests with this P_Key that come by the path with this tag.
    pub fn admits_path(&self, tag: u16, pkey: u16) -> bool {
        let path = self.path.load(Relaxed);
        (path >> 16) as u16 == tag && pkeys_match(path as u16, pkey)
    }

    /// Returns whether it was published.
    pub fn withdraw(&self) -> bool {
        self.access.swap(0, SeqCst) != 0
    }

    /// The QP's attributes, if it accepts such a request. The load is relaxed, since a peer's mapping
    /// is read-only.
    #[inline]
    pub fn admits(&self, requester: Qpn, mtu: Mtu, needs: Access) -> Option<QpAccess> {
        let access = QpAccess(self.access.load(Relaxed));
        // The PSN and the path that the caller then reads are no older than these attributes.
        fence(Acquire);
        let serves = access.serves();
        let expected = QpAccess::new(requester, mtu, serves, access.pd());
        (serves.contains(needs) && access == expected).then_some(access)
    }

    /// Whether the QP has executed all requests before this PSN, and no others.
    #[inline]
    pub fn expects(&self, psn: Psn) -> bool {
        let expected = self.expected_psn.load(Relaxed);
        fence(Acquire);
        expected == psn.get()
    }
}

#[repr(C)]
pub struct PublishedQps([PublishedQp; 1 << 16]);

// SAFETY: atomics only.
unsafe impl Shareable for PublishedQps {}

impl PublishedQps {
    #[inline]
    pub fn of(&self, qpn: Qpn) -> &PublishedQp {
        &self.0[usize::from(qpn.get() as u16)]
    }
}
