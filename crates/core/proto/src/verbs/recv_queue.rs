//! A queue of receives: a QP's own, or a shared one.

use std::collections::{TryReserveError, VecDeque};

use softverbs_volatile::VolatileSlice;

use super::{Access, Memory, PdId, Place, PostError, Sge};

/// A receive that has been taken from its queue. Its storage is used again for the next.
#[derive(Debug, Default)]
pub struct Receive {
    pub(super) wr_id: u64,
    /// That of the queue, which for an SRQ may differ from the QP's.
    pub(super) pd: PdId,
    /// Its only entry, which is empty if it has none, unless there are `several`.
    only: Sge,
    several: Vec<Sge>,
}

impl Receive {
    /// For one that comes from a queue in another process.
    pub fn new(wr_id: u64, pd: PdId, sges: Vec<Sge>) -> Self {
        Self { wr_id, pd, only: Sge::default(), several: sges }
    }

    pub const fn pd(&self) -> PdId {
        self.pd
    }

    pub const fn wr_id(&self) -> u64 {
        self.wr_id
    }

    #[inline(always)]
    pub fn sges(&self) -> &[Sge] {
        if self.several.is_empty() { std::slice::from_ref(&self.only) } else { &self.several }
    }
}

#[derive(Debug)]
pub struct RecvQueue {
    pd: PdId,
    max_wr: u32,
    max_sge: u32,
    /// Each receive's id, its first entry, and how many of `sges` follow that.
    receives: VecDeque<(u64, Sge, u32)>,
    sges: VecDeque<Sge>,
}

impl RecvQueue {
    pub fn new(pd: PdId, max_wr: u32, max_sge: u32) -> Result<Self, TryReserveError> {
        let (receives, sges) = Default::default();
        let mut queue = Self { pd, max_wr: 0, max_sge, receives, sges };
        queue.resize(max_wr).map(|()| queue)
    }

    pub fn len(&self) -> u32 {
        self.receives.len() as u32
    }

    pub fn is_empty(&self) -> bool {
        self.receives.is_empty()
    }

    pub const fn max_wr(&self) -> u32 {
        self.max_wr
    }

    pub const fn max_sge(&self) -> u32 {
        self.max_sge
    }

    /// Copies of the receives that follow the oldest `count`.
    pub fn after(&self, count: u32) -> Vec<Receive> {
        let mut end = self.sges.len();
        let copy = |&(wr_id, first, more): &(u64, Sge, u32)| {
            end -= more as usize;
            let rest = self.sges.range(end..end + more as usize).copied();
            Receive::new(wr_id, self.pd, std::iter::once(first).chain(rest).collect())
        };
        let mut newer: Vec<_> = self.receives.iter().skip(count as usize).rev().map(copy).collect();
        newer.reverse();
        newer
    }

    /// Changes the depth, to no less than what is posted.
    pub fn resize(&mut self, max_wr: u32) -> Result<(), TryReserveError> {
        let spare = max_wr.saturating_sub(self.len()) as usize;
        self.receives.try_reserve_exact(spare)?;
        self.sges.try_reserve_exact(spare * self.max_sge.saturating_sub(1) as usize)?;
        self.max_wr = max_wr.max(self.len());
        Ok(())
    }

    #[inline(always)]
    pub fn push(&mut self, wr_id: u64, sges: &[Sge]) -> Result<(), PostError> {
        if sges.len() > self.max_sge as usize {
            return Err(PostError::TooManySges { given: sges.len(), max: self.max_sge });
        }
        if self.len() == self.max_wr {
            return Err(PostError::Full { depth: self.max_wr });
        }
        let (first, rest) =
            sges.split_first().map_or((Sge::default(), &[][..]), |(it, rest)| (*it, rest));
        self.receives.push_back((wr_id, first, rest.len() as u32));
        if !rest.is_empty() {
            self.sges.extend(rest);
        }
        Ok(())
    }

    /// Like [`Self::push`], with one entry. Returns whether there was room.
    #[inline(always)]
    pub fn push_one(&mut self, wr_id: u64, sge: Sge) -> bool {
        let has_room = self.len() < self.max_wr;
        if has_room {
            self.receives.push_back((wr_id, sge, 0));
        }
        has_room
    }

    /// Places a whole message in the oldest receive, takes that, and returns its id. If the receive
    /// has several entries, or anything is wrong, it stays in the queue. `parts` are the message's
    /// pieces in the order of placing, each with its offset. The first ends the message.
    #[inline(always)]
    pub fn place_whole<const PARTS: usize>(
        &mut self,
        memory: &impl Memory,
        parts: [(u32, VolatileSlice<'_>); PARTS],
    ) -> Option<u64> {
        let &(wr_id, sge, 0) = self.receives.front()? else { return None };
        if parts[0].0 as usize + parts[0].1.len() > sge.len as usize {
            return None;
        }
        for (offset, data) in parts {
            let addr = sge.addr.wrapping_add(offset.into());
            memory
                .write(
                    &Place { pd: self.pd, key: sge.lkey, addr, needs: Access::LOCAL_WRITE },
                    data,
                )
                .ok()?;
        }
        self.receives.pop_front();
        Some(wr_id)
    }

    #[inline(always)]
    pub fn take(&mut self, into: &mut Receive) -> bool {
        let Some((wr_id, first, more)) = self.receives.pop_front() else { return false };
        (into.wr_id, into.pd, into.only) = (wr_id, self.pd, first);
        into.several.clear();
        if more > 0 {
            self.take_several(into, more as usize);
        }
        true
    }

    #[inline(never)]
    fn take_several(&mut self, into: &mut Receive, more: usize) {
        into.several.extend([into.only].into_iter().chain(self.sges.drain(..more)));
    }

    pub(super) fn clear(&mut self) {
        self.receives.clear();
        self.sges.clear();
    }
}
