//! What a process publishes about each of its QPs.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use softverbs_os::mapping::Shareable;
use softverbs_proto::verbs::{Access, PdId};
use softverbs_wire::{Mtu, Psn, Qpn};

use crate::atomic::{AtomicU64, fence};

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
    expected_psn: AtomicU64,
}

impl PublishedQp {
    #[inline]
    pub fn publish(&self, access: QpAccess, expected: Psn) {
        // Storing only what has changed leaves the cache line in the peers' caches.
        if self.expected_psn.load(Relaxed) != u64::from(expected.get()) {
            self.expected_psn.store(expected.get().into(), Release);
        }
        if self.access.load(Relaxed) != access.0 {
            self.access.store(access.0, Release);
        }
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
        let serves = access.serves();
        let expected = QpAccess::new(requester, mtu, serves, access.pd());
        (serves.contains(needs) && access == expected).then_some(access)
    }

    /// Whether the QP has executed all requests before this PSN, and no others.
    #[inline]
    pub fn expects(&self, psn: Psn) -> bool {
        let expected = self.expected_psn.load(Relaxed);
        fence(Acquire);
        expected == u64::from(psn.get())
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
