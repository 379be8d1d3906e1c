//! What a process publishes about each of its QPs.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use softverbs_proto::verbs::{Access, PdId};
use softverbs_wire::{Mtu, Psn, Qpn};

use crate::atomic::{AtomicU64, fence};
use crate::os::mapping::Shareable;

/// What a QP demands of a request, in one word that is never 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terms(u64);

impl Terms {
    #[inline]
    pub fn new(peer: Qpn, mtu: Mtu, serves: Access, pd: PdId) -> Self {
        let low = peer.get() | u32::from(mtu.code()) << 24 | (serves.bits() & 0xf) << 28;
        Self(u64::from(pd.0) << 32 | u64::from(low))
    }

    #[inline]
    pub fn pd(self) -> PdId {
        PdId((self.0 >> 32) as u32)
    }

    #[inline]
    fn admit(self, requester: Qpn, mtu: Mtu, needs: Access) -> bool {
        let serves = Access::from_bits_retain(self.0 as u32 >> 28);
        serves.contains(needs) && self == Self::new(requester, mtu, serves, self.pd())
    }
}

#[repr(C)]
pub struct Gate {
    /// [`Terms`], or 0 while the gate is closed.
    terms: AtomicU64,
    expected_psn: AtomicU64,
}

impl Gate {
    #[inline]
    pub fn open(&self, terms: Terms, expected: Psn) {
        // Peers keep the line in their caches for as long as nothing changes.
        if self.expected_psn.load(Relaxed) != u64::from(expected.get()) {
            self.expected_psn.store(expected.get().into(), Release);
        }
        if self.terms.load(Relaxed) != terms.0 {
            self.terms.store(terms.0, Release);
        }
    }

    /// Returns whether it was open.
    pub fn close(&self) -> bool {
        self.terms.swap(0, SeqCst) != 0
    }

    /// The QP's terms, if it serves such requests. A peer's loads are relaxed, since its mapping is
    /// read-only.
    #[inline]
    pub fn admits(&self, requester: Qpn, mtu: Mtu, needs: Access) -> Option<Terms> {
        Some(Terms(self.terms.load(Relaxed))).filter(|terms| terms.admit(requester, mtu, needs))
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
pub struct Gates([Gate; 1 << 16]);

// SAFETY: atomics only.
unsafe impl Shareable for Gates {}

impl Gates {
    #[inline]
    pub fn of(&self, qpn: Qpn) -> &Gate {
        &self.0[usize::from(qpn.get() as u16)]
    }
}
