//! The engine's completion queues and work queues.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use softverbs_engine as engine;
use softverbs_engine::guest::lock;
use softverbs_engine::verbs::{self, Opcode, QpAttr, QpCaps, QpMask, QpType, SendRequest, Sge};
use softverbs_engine::wire::Gid;

use super::{Device, Domain, Tags, engine_error};
use crate::backend::{Handles, Outcome, QueuePairSpec, status};
use crate::device::unique_id;
use crate::{Qpn, Result, Service};

pub struct Queue {
    cq: Arc<engine::Cq>,
    channel: Arc<engine::CompletionChannel>,
}

impl Device {
    pub fn create_queue(&self, capacity: u32, id: u64) -> Result<Queue> {
        let channel = self.context.create_channel().map_err(engine_error)?;
        let cq = self.context.create_cq(capacity, Some(&channel), id).map_err(engine_error)?;
        Ok(Queue { cq, channel })
    }
}

#[inline]
fn outcome(completion: &verbs::Completion) -> Outcome {
    let is_write = completion.opcode == Opcode::ReceiveWriteImmediate;
    let has_message = completion.status == verbs::Status::Success
        && (is_write || completion.opcode == Opcode::Receive);
    Outcome {
        status: status(completion.status as u32),
        queue_pair: Qpn(completion.qp.get()),
        len: if has_message { completion.byte_len } else { 0 },
        extra: completion.extra,
        is_write,
        is_datagram: completion.network.is_some(),
        has_grh: completion.network.is_some(),
        sender: Qpn(completion.src_qp.get()),
        lid: 0,
    }
}

impl Queue {
    pub fn capacity(&self) -> u32 {
        self.cq.capacity()
    }

    /// Returns the new capacity.
    pub fn resize(&self, capacity: u32) -> Result<u32> {
        self.cq.resize(capacity).map(|()| self.capacity()).map_err(engine_error)
    }

    /// Hands up to `max` tickets to `take`, under a lock that every poll takes.
    #[inline]
    pub fn poll(&self, max: usize, mut take: impl FnMut(u64, &Outcome)) -> Result<usize> {
        self.cq.poll(max, |it| take(it.wr_id, &outcome(it))).map_err(engine_error)
    }

    /// Clears the descriptor, and has the next completion make it readable.
    pub fn arm(&self, solicited_only: bool) -> Result<()> {
        while self.channel.try_get().is_some() {}
        self.cq.arm(solicited_only).map_err(engine_error)
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

pub struct SharedQueue(Arc<engine::Srq>);

impl SharedQueue {
    pub fn arm(&self, limit: u32) -> Result<()> {
        self.0.modify(None, Some(limit)).map_err(engine_error)
    }
}

pub struct QueuePair {
    pub(super) qp: engine::Qp,
    tags: Tags,
}

impl Domain {
    pub fn create_shared_queue(&self, depth: u32, segments: u32, id: u64) -> Result<SharedQueue> {
        self.pd.create_srq(depth, segments, id).map(SharedQueue).map_err(engine_error)
    }

    pub fn create_queue_pair(&self, spec: &QueuePairSpec<'_>) -> Result<QueuePair> {
        let tag = unique_id();
        let init = engine::QpInit {
            kind: match spec.service {
                Service::Reliable => QpType::Rc,
                Service::Unreliable => QpType::Uc,
                Service::Datagram => QpType::Ud,
            },
            send_cq: spec.send_completions.cq.clone(),
            recv_cq: spec.receive_completions.cq.clone(),
            srq: spec.shared.map(|shared| shared.0.clone()),
            caps: QpCaps {
                max_send_wr: spec.sends,
                max_recv_wr: spec.receives,
                max_send_sge: spec.segments,
                max_recv_sge: spec.segments,
                max_inline_data: spec.inline.unwrap_or(0),
            },
            signal_all: false,
            tag,
        };
        let qp = self.pd.create_qp(init).map_err(engine_error)?;
        let qp = QueuePair { qp, tags: self.tags.clone() };
        lock(&self.tags).insert(tag, qp.number());
        Ok(qp)
    }
}

impl QueuePair {
    pub fn number(&self) -> Qpn {
        Qpn(self.qp.qpn().get())
    }

    pub fn inline_limit(&self) -> u32 {
        self.qp.init().caps.max_inline_data
    }

    pub fn query(&self) -> Result<QpAttr> {
        self.qp.query().map_err(engine_error)
    }

    pub fn modify(&self, attr: &QpAttr, mask: QpMask) -> Result<()> {
        self.qp.modify(attr, mask).map_err(engine_error)
    }

    pub fn attach(&self, group: Gid) -> Result<()> {
        self.qp.attach(group).map_err(engine_error)
    }

    pub fn detach(&self, group: Gid) -> Result<()> {
        self.qp.detach(group).map_err(engine_error)
    }

    /// Runs `fill` once, under a lock that every post to the send queue takes.
    #[inline]
    pub fn post<R>(&self, fill: impl FnOnce(Result<&mut SendBatch<'_, '_>>) -> R) -> R {
        if self.qp.pd().context().device().is_inherited() {
            return fill(Err(engine_error(engine::Error::Inherited)));
        }
        let posted = self.qp.post_send(|batch| fill(Ok(&mut SendBatch(batch))));
        posted.expect("only an inherited queue pair refuses a batch")
    }

    /// Once this has succeeded, nothing touches the memory of its work.
    pub fn destroy(self) -> Result<()> {
        Ok(())
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        lock(&self.tags).remove(&self.qp.init().tag);
    }
}

pub struct SendBatch<'a, 'b>(&'a mut engine::SendBatch<'b>);

impl SendBatch<'_, '_> {
    /// # Safety
    ///
    /// Nothing may borrow the request's registered memory until it has completed.
    #[inline]
    pub unsafe fn push(&mut self, request: &SendRequest<'_>, _: Handles<'_>) -> Result<()> {
        self.0.push(request).map_err(|error| engine_error(error.into()))
    }
}

pub enum Receiver<'a> {
    Own(&'a QueuePair),
    Shared(&'a SharedQueue),
}

pub struct ReceiveBatch<'a, 'b>(&'a mut engine::ReceiveBatch<'b>);

impl Receiver<'_> {
    /// Runs `fill` under a lock that every post to the queue takes.
    #[inline]
    pub fn post(self, fill: impl FnOnce(&mut ReceiveBatch<'_, '_>) -> Result<()>) -> Result<()> {
        let fill = |batch: &mut engine::ReceiveBatch<'_>| fill(&mut ReceiveBatch(batch));
        match self {
            Self::Own(own) => own.qp.post_receives(fill),
            Self::Shared(shared) => shared.0.post_receives(fill),
        }
        .map_err(engine_error)?
    }
}

impl ReceiveBatch<'_, '_> {
    /// # Safety
    ///
    /// Nothing may borrow the memory until the receive has completed.
    #[inline]
    pub unsafe fn push(&mut self, ticket: u64, entries: &[Sge]) -> Result<()> {
        self.0.push(ticket, entries).map_err(|error| engine_error(error.into()))
    }
}
