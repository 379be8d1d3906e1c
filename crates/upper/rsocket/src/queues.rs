//! A socket's QP, with its one CQ and a slot of memory for each receive.

use std::sync::Arc;

use softverbs_engine::verbs::{
    Access, Completion, Data, Operation, QpCaps, QpType, SendFlags, SendRequest,
};
use softverbs_engine::{Buffer, Cq, Pd, Qp, QpInit};

use crate::error::Result;

/// Marks the id of a receive, whose other bits are its slot. A send's id is the caller's.
const RECEIVE: u64 = 1 << 63;
/// Enough for any table entry.
const MIN_INLINE: u32 = 32;

pub struct Sizes {
    pub sends: u32,
    pub inline: u32,
    pub receives: u32,
    pub slot_len: usize,
}

pub struct Queues {
    pub qp: Qp,
    pub cq: Arc<Cq>,
    /// Sends whose completion has not been taken.
    pub in_flight: u32,
    slots: Buffer,
    sizes: Sizes,
}

impl Queues {
    pub fn new(pd: &Arc<Pd>, kind: QpType, sizes: Sizes) -> Result<Self> {
        let cq = pd.context().create_cq(sizes.sends + sizes.receives, None, 0)?;
        let caps = QpCaps {
            max_send_wr: sizes.sends,
            max_recv_wr: sizes.receives,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: sizes.inline.max(MIN_INLINE),
        };
        let (send_cq, recv_cq) = (cq.clone(), cq.clone());
        let init = QpInit { kind, send_cq, recv_cq, srq: None, caps, signal_all: true, tag: 0 };
        let slots = pd.alloc_buffer(sizes.receives as usize * sizes.slot_len, Access::empty())?;
        Ok(Self { qp: pd.create_qp(init)?, cq, in_flight: 0, slots, sizes })
    }

    /// Posts every receive. The QP must have left RESET.
    pub fn fill(&self) -> Result<()> {
        (0..self.sizes.receives as usize).try_for_each(|slot| self.post_receive(slot))
    }

    pub fn post_receive(&self, slot: usize) -> Result<()> {
        let sge = self.slots.sge(slot * self.sizes.slot_len, self.sizes.slot_len);
        Ok(self.qp.post_recv(RECEIVE | slot as u64, &[sge])?)
    }

    pub fn read_slot(&self, slot: usize, into: &mut [u8]) -> Result<()> {
        Ok(self.slots.read(slot * self.sizes.slot_len, into)?)
    }

    /// Posts requests, each with its id.
    pub fn post(&mut self, requests: &[(u64, Operation, Data<'_>)]) -> Result<()> {
        self.qp.post_send(|batch| {
            requests.iter().try_for_each(|&(wr_id, operation, data)| {
                batch.push(&SendRequest { wr_id, operation, flags: SendFlags::empty(), data })?;
                self.in_flight += 1;
                Ok(())
            })
        })?
    }

    /// Appends all completions to `into`, a receive's with its slot.
    pub fn poll(&mut self, into: &mut Vec<(Option<usize>, Completion)>) -> Result<()> {
        self.cq.poll(usize::MAX, |completion| {
            let slot = completion.wr_id.checked_sub(RECEIVE).map(|slot| slot as usize);
            self.in_flight -= u32::from(slot.is_none());
            into.push((slot, *completion));
        })?;
        Ok(())
    }
}
