//! The engine's completion queues and work queues.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::task::Waker;

use softverbs_engine::verbs::{self, Opcode, QpAttr, QpCaps, QpMask};
use softverbs_engine::wire::{Gid, Key};
use softverbs_engine::{self as engine, ReceiveBatch, SendBatch};
use softverbs_os::lock;

use super::{Device, Domain, Tags, engine_error};
use crate::backend::{Outcome, QueuePairSpec, status, unique_id};
use crate::{Diagnosis, Qpn, Result, Status};

pub struct Queue {
    cq: Arc<engine::Cq>,
    notifier: Notifier,
}

/// How an armed queue tells of a completion.
enum Notifier {
    Channel(Arc<engine::CompletionChannel>),
    Waker(Waker, Arc<engine::Context>),
}

impl Device {
    pub fn create_queue(&self, capacity: u32, id: u64, waker: Option<Waker>) -> Result<Queue> {
        let notifier = match waker {
            Some(waker) => Notifier::Waker(waker, self.context.clone()),
            None => Notifier::Channel(self.context.create_channel().map_err(engine_error)?),
        };
        let channel = if let Notifier::Channel(it) = &notifier { Some(it) } else { None };
        let cq = self.context.create_cq(capacity, channel, id).map_err(engine_error)?;
        Ok(Queue { cq, notifier })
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

    #[inline]
    pub fn poll(&self, max: usize, mut take: impl FnMut(u64, Outcome)) -> Result<usize> {
        let polled = self.cq.poll(
            max,
            #[inline(always)]
            |it| take(it.wr_id, self.outcome(it)),
        );
        polled.map_err(engine_error)
    }

    #[inline(always)]
    fn outcome(&self, completion: &verbs::Completion) -> Outcome {
        if completion.status != verbs::Status::Success {
            return self.failure(*completion);
        }
        let plain = Outcome::new(Status::Success, Qpn(completion.qp.get()));
        let is_write = completion.opcode == Opcode::ReceiveWriteImmediate;
        if !is_write && completion.opcode != Opcode::Receive {
            return plain;
        }
        Outcome {
            len: completion.byte_len,
            extra: completion.extra,
            is_write,
            is_datagram: completion.network.is_some(),
            has_grh: completion.network.is_some_and(verbs::Network::has_grh),
            lid: completion.origin.slid.0,
            sender: Qpn(completion.src_qp.get()),
            ..plain
        }
    }

    #[cold]
    fn failure(&self, completion: verbs::Completion) -> Outcome {
        let plain = Outcome::new(status(completion.status as u32), Qpn(completion.qp.get()));
        Outcome { diagnosis: self.cq.diagnose(&completion).map(Diagnosis::new), ..plain }
    }

    /// Clears the descriptor, and has the next completion make it readable.
    pub fn arm(&self, solicited_only: bool) -> Result<()> {
        match &self.notifier {
            Notifier::Channel(channel) => while channel.try_get().is_some() {},
            Notifier::Waker(waker, _) => {
                self.cq.wake_on_completion(waker.clone());
                return Ok(());
            }
        }
        self.cq.arm(solicited_only).map_err(engine_error)
    }

    pub fn spin(&self) -> bool {
        matches!(&self.notifier, Notifier::Channel(channel) if channel.spin().is_some())
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        match &self.notifier {
            Notifier::Channel(channel) => channel.as_fd(),
            Notifier::Waker(_, context) => context.events().as_fd(),
        }
    }
}

pub struct SharedQueue(Arc<engine::Srq>);

impl SharedQueue {
    #[inline]
    pub fn post_receives<R>(&self, fill: impl FnOnce(&mut ReceiveBatch<'_>) -> R) -> Result<R> {
        self.0.post_receives(fill).map_err(engine_error)
    }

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
            kind: spec.kind,
            send_cq: spec.send_completions.soft().cq.clone(),
            recv_cq: spec.receive_completions.soft().cq.clone(),
            srq: spec.shared.map(|shared| shared.soft().0.clone()),
            caps: QpCaps {
                max_send_wr: spec.sends,
                max_recv_wr: spec.receives,
                max_send_sge: spec.segments,
                max_recv_sge: spec.segments,
                max_inline_data: spec
                    .inline
                    .unwrap_or(self.pd.context().device().limits().max_inline_data.min(64)),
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
        self.qp
            .check_call(engine::Call::QueryQp)
            .and_then(|()| self.qp.query())
            .map_err(engine_error)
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

    pub fn scatter(&self, key: u32, writes: &[(u64, usize)], data: &[u8]) -> usize {
        self.qp.scatter(Key(key), writes, data)
    }

    pub fn diagnosis(&self) -> Option<Diagnosis> {
        self.qp.last_error().map(Diagnosis::new)
    }

    #[inline(always)]
    pub fn post_plainly(
        &self,
        post: impl FnOnce(engine::PlainSend<'_>) -> Option<()>,
    ) -> Option<()> {
        self.qp.post_plain_send(post)
    }

    #[inline(always)]
    pub fn receive_plainly(
        &self,
        post: impl FnOnce(engine::PlainReceive<'_>) -> Option<()>,
    ) -> Option<()> {
        self.qp.post_plain_recv(post)
    }

    #[inline]
    pub fn post_sends<R>(&self, fill: impl FnOnce(&mut SendBatch<'_>) -> R) -> Result<R> {
        Ok(self.qp.permit_send().map_err(engine_error)?.post(fill))
    }

    #[inline]
    pub fn post_receives<R>(&self, fill: impl FnOnce(&mut ReceiveBatch<'_>) -> R) -> Result<R> {
        self.qp.post_receives(fill).map_err(engine_error)
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        lock(&self.tags).remove(&self.qp.init().tag);
    }
}
