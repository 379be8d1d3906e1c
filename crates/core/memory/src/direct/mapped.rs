//! A peer's region in its arena that one QP uses again and again, by plain copies.
//!
//! Announcing an access and checking its key and QP cost far more than a small copy. So the access is
//! announced once, and *stands* until the owner revokes it or the initiator gives it up.

use std::sync::Arc;

use softverbs_proto::verbs::{Buffers, Place, Region, Remote};
use softverbs_volatile::prefetch_to_write;
use softverbs_wire::Key;

use super::access::{DirectAccesses, StandingAccess, thread_id};
use super::copy::DirectCopy;
use crate::arena::PeerArena;
use crate::guard::rseq::RseqCopier;
use crate::regions::access::BusyKeys;

pub struct MappedRegion {
    pub(super) access: StandingAccess,
    pub(super) key: Key,
    /// Its rights are those that the peer's QP serves too.
    pub(super) region: Region,
    /// The address of its first byte in our mapping, whose provenance is exposed.
    pub(super) start: usize,
    pub(super) _arena: Arc<PeerArena>,
}

impl MappedRegion {
    #[inline(always)]
    pub fn key(&self) -> Key {
        self.key
    }

    /// Asks for the cache line that is about to be written. Nothing is checked, since that changes no memory.
    #[inline(always)]
    pub fn prefetch(&self, to: Remote) {
        let offset = to.addr.wrapping_sub(self.region.iova) as usize;
        prefetch_to_write(std::ptr::without_provenance::<u8>(self.start.wrapping_add(offset)));
    }

    /// Carries out a whole request for this region, or returns `None`. Then its last word is still
    /// unwritten. `accesses` are those in which the region was opened.
    #[inline(always)]
    pub(super) fn carry_out(
        &self,
        accesses: &DirectAccesses,
        keys: BusyKeys<'_>,
        request: &DirectCopy<'_>,
    ) -> Option<()> {
        let &DirectCopy { writes, local, local_needs, remote, remote_needs: needs, len, .. } =
            request;
        let place = Place { pd: self.region.pd, key: self.key, addr: remote.addr, needs };
        let offset = self.region.locate(&place, len.into()).ok().filter(|_| len > 0)?;
        let theirs = std::ptr::with_exposed_provenance_mut::<u8>(self.start + offset as usize);
        let (ours, _held) = match local {
            Buffers::Inline(data) if writes && data.len() == len as usize => {
                (data.as_ptr().cast_mut(), None)
            }
            Buffers::Registered { pd, sges: &[sge] } if sge.len == len => {
                let held = keys.hold(
                    &Place { pd, key: sge.lkey, addr: sge.addr, needs: local_needs },
                    len.into(),
                )?;
                (held.start, Some(held))
            }
            _ => return None,
        };
        let (to, from) = if writes { (theirs, ours) } else { (ours, theirs) };
        let (copier, copying) =
            (RseqCopier::for_thread()?, accesses.begin_copy(&self.access, thread_id()));
        // SAFETY: one range lies in the arena, which we keep mapped. The other is inline data that is
        // only read, or a held region with the rights that the request needs.
        unsafe { copier.copy((to, from, len as usize), theirs.addr(), copying.validity()) }
            .then_some(())
    }

    /// Whether the owner has revoked the access.
    pub fn is_revoked(&self, accesses: &DirectAccesses) -> bool {
        accesses.is_revoked(&self.access)
    }

    /// `accesses` are those in which the region was opened.
    pub fn close(self, accesses: &DirectAccesses) {
        accesses.give_up(self.access);
    }
}
