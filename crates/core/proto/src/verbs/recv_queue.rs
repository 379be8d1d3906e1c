//! A queue of receives: a QP's own, or a shared one.

use std::collections::{TryReserveError, VecDeque};

use softverbs_volatile::VolatileSlice;

use super::slots::Slots;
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

/// A receive in its queue.
#[derive(Clone, Copy, Debug, Default)]
struct Posted {
    wr_id: u64,
    first: Sge,
    /// How many entries follow the first.
    more: u32,
}

/// Receives are numbered in posting order, and those from `taken` to `posted` are in the queue.
#[derive(Debug)]
pub struct RecvQueue {
    pd: PdId,
    max_wr: u32,
    max_sge: u32,
    receives: Slots<Posted>,
    taken: u64,
    posted: u64,
    /// The entries that follow a first.
    sges: VecDeque<Sge>,
}

impl RecvQueue {
    pub fn new(pd: PdId, max_wr: u32, max_sge: u32) -> Result<Self, TryReserveError> {
        let (receives, mut sges) = (Slots::new(max_wr)?, VecDeque::new());
        sges.try_reserve_exact(max_wr as usize * max_sge.saturating_sub(1) as usize)?;
        Ok(Self { pd, max_wr, max_sge, receives, taken: 0, posted: 0, sges })
    }

    pub fn len(&self) -> u32 {
        (self.posted - self.taken) as u32
    }

    pub fn is_empty(&self) -> bool {
        self.taken == self.posted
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
        let copy = |number| {
            let Posted { wr_id, first, more } = self.receives[number];
            end -= more as usize;
            let rest = self.sges.range(end..end + more as usize).copied();
            Receive::new(wr_id, self.pd, std::iter::once(first).chain(rest).collect())
        };
        let numbers = self.taken + u64::from(count)..self.posted;
        let mut newer: Vec<_> = numbers.rev().map(copy).collect();
        newer.reverse();
        newer
    }

    /// Changes the depth, to no less than what is posted.
    pub fn resize(&mut self, max_wr: u32) -> Result<(), TryReserveError> {
        let mut resized = Self::new(self.pd, max_wr.max(self.len()), self.max_sge)?;
        (self.taken..self.posted).for_each(|number| resized.append(self.receives[number]));
        resized.sges.append(&mut self.sges);
        *self = resized;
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
        self.append(Posted { wr_id, first, more: rest.len() as u32 });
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
            self.append(Posted { wr_id, first: sge, more: 0 });
        }
        has_room
    }

    #[inline(always)]
    fn append(&mut self, receive: Posted) {
        *self.receives.take_into_use(self.posted) = receive;
        self.posted += 1;
    }

    #[inline(always)]
    fn oldest(&self) -> Option<&Posted> {
        (!self.is_empty()).then(|| &self.receives[self.taken])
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
        let &Posted { wr_id, first: sge, more: 0 } = self.oldest()? else { return None };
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
        self.taken += 1;
        Some(wr_id)
    }

    #[inline(always)]
    pub fn take(&mut self, into: &mut Receive) -> bool {
        let Some(&Posted { wr_id, first, more }) = self.oldest() else { return false };
        self.taken += 1;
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
        self.taken = self.posted;
        self.sges.clear();
    }
}

#[cfg(test)]
mod tests {
    use softverbs_wire::Key;

    use super::*;

    #[test]
    fn resizing_keeps_the_receives_of_a_queue_that_has_wrapped() {
        let entries = |id: u64| vec![Sge { addr: id, len: 1, lkey: Key(1) }; 1 + id as usize % 3];
        for depth in [0, 3, 9] {
            let (mut queue, mut taken) =
                (RecvQueue::new(PdId::default(), 4, 3).unwrap(), Receive::default());
            for id in 0..6 {
                queue.push(id, &entries(id)).unwrap();
                assert!(id > 2 || queue.take(&mut taken));
            }
            queue.resize(depth).unwrap();
            assert_eq!(queue.max_wr(), depth.max(3));
            for id in 3..6 {
                assert!(queue.take(&mut taken));
                assert_eq!((taken.wr_id(), taken.sges()), (id, &entries(id)[..]));
            }
            assert!(queue.is_empty());
        }
    }
}
