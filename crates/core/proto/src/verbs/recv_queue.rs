//! A queue of receives: a QP's own, or a shared one.

use std::collections::{TryReserveError, VecDeque};

use super::{PdId, PostError, Sge, work};

/// A receive that has been taken from its queue. Its storage is used again for the next.
#[derive(Debug, Default)]
pub struct Receive {
    pub(super) wr_id: u64,
    /// That of the queue, which for an SRQ may differ from the QP's.
    pub(super) pd: PdId,
    pub(super) sges: Vec<Sge>,
}

impl Receive {
    pub(super) fn capacity(&self) -> u64 {
        work::total_len(&self.sges)
    }
}

#[derive(Debug)]
pub struct RecvQueue {
    pd: PdId,
    max_wr: u32,
    max_sge: u32,
    /// Each receive's id, and how many of `sges` are its own.
    receives: VecDeque<(u64, u32)>,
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

    /// Changes the depth, to no less than what is posted.
    pub fn resize(&mut self, max_wr: u32) -> Result<(), TryReserveError> {
        let spare = max_wr.saturating_sub(self.len()) as usize;
        self.receives.try_reserve_exact(spare)?;
        self.sges.try_reserve_exact(spare * self.max_sge as usize)?;
        self.max_wr = max_wr.max(self.len());
        Ok(())
    }

    #[inline]
    pub fn push(&mut self, wr_id: u64, sges: &[Sge]) -> Result<(), PostError> {
        if sges.len() > self.max_sge as usize {
            return Err(PostError::TooManySges { given: sges.len(), max: self.max_sge });
        }
        if self.len() == self.max_wr {
            return Err(PostError::Full { depth: self.max_wr });
        }
        self.receives.push_back((wr_id, sges.len() as u32));
        for sge in sges {
            self.sges.push_back(*sge);
        }
        Ok(())
    }

    #[inline]
    pub fn take(&mut self, into: &mut Receive) -> bool {
        let Some((wr_id, count)) = self.receives.pop_front() else { return false };
        (into.wr_id, into.pd) = (wr_id, self.pd);
        into.sges.clear();
        into.sges.extend((0..count).filter_map(|_| self.sges.pop_front()));
        true
    }

    pub(super) fn clear(&mut self) {
        self.receives.clear();
        self.sges.clear();
    }
}
