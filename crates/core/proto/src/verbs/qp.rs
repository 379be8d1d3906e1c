//! A queue pair's state and queues: posting, completing in order, and flushing.

use std::collections::TryReserveError;

use softverbs_wire::{Qpn, Srqn};

use super::migration::Migration;
use super::subnet::Membership;
use super::{
    Access, Completion, Counter, Host, MAX_MESSAGE, ModifyError, Opcode, Operation, PdId,
    PostError, QpAttr, QpCaps, QpEvent, QpMask, QpState, QpType, Queue, Receive, RecvQueue,
    SendFlags, SendQueue, SendRequest, Sge, Status, Wqe, transition,
};
use crate::explain::{Cause, Request, Symptom};

/// What is fixed when a QP is created.
#[derive(Clone, Copy, Debug)]
pub struct QpSpec {
    pub qpn: Qpn,
    pub kind: QpType,
    pub pd: PdId,
    pub caps: QpCaps,
    /// Every send request gets a completion.
    pub signal_all: bool,
    pub uses_srq: bool,
    /// The device's limit on both read depths.
    pub max_read_depth: u8,
}

/// What some send requests that have succeeded add to the counters.
#[derive(Default)]
struct Tally {
    bytes: u64,
    sends: u64,
    bytes_read: u64,
}

impl Tally {
    #[inline(always)]
    fn add(&mut self, wqe: &Wqe) {
        self.bytes += u64::from(wqe.len);
        self.sends += u64::from(wqe.opcode == Opcode::Send);
        self.bytes_read += u64::from(if wqe.opcode == Opcode::Read { wqe.len } else { 0 });
    }

    #[inline(always)]
    fn report(self, host: &impl Host, requests: u64) {
        host.add(Counter::Sends, self.sends);
        host.add(Counter::BytesRead, self.bytes_read);
        host.count(Queue::Send, requests, self.bytes);
    }
}

/// The part of a queue pair that is the same on every link.
#[derive(Debug)]
pub struct Core {
    spec: QpSpec,
    pub(super) attr: QpAttr,
    pub(super) migration: Migration,
    pub(super) membership: Membership,
    pub sq: SendQueue,
    pub(super) rq: RecvQueue,
    /// The receive being filled, if `holds_receive`.
    pub(super) receive: Receive,
    pub(super) holds_receive: bool,
    heard_from_peer: bool,
}

impl Core {
    pub fn new(spec: QpSpec) -> Result<Self, TryReserveError> {
        Ok(Self {
            spec,
            attr: QpAttr::default(),
            migration: Migration::default(),
            membership: Membership::default(),
            sq: SendQueue::new(spec.pd, spec.caps)?,
            rq: RecvQueue::new(spec.pd, spec.caps.max_recv_wr, spec.caps.max_recv_sge)?,
            receive: Receive::default(),
            holds_receive: false,
            heard_from_peer: false,
        })
    }

    pub const fn spec(&self) -> &QpSpec {
        &self.spec
    }

    pub const fn attr(&self) -> &QpAttr {
        &self.attr
    }

    pub const fn state(&self) -> QpState {
        self.attr.state
    }

    pub const fn receives(&self) -> &RecvQueue {
        &self.rq
    }

    /// The slots in use in the send queue and in the receive queue.
    pub fn fills(&self, host: &impl Host) -> (u32, u32) {
        (self.sq.used(host.polled()), self.rq.len())
    }

    /// Whether the first request would still raise [`QpEvent::CommunicationEstablished`].
    pub fn awaits_first_request(&self) -> bool {
        self.state() == QpState::Rtr && !self.heard_from_peer
    }

    /// Notes a request on a connected QP.
    #[inline]
    pub fn note_request(&mut self, host: &impl Host) {
        if self.awaits_first_request() {
            self.heard_from_peer = true;
            host.raise(QpEvent::CommunicationEstablished);
        }
    }

    /// Checks a modification, and returns the state that it leads to.
    pub fn check_modify(&self, attr: &QpAttr, mask: QpMask) -> Result<QpState, ModifyError> {
        let QpSpec { kind, max_read_depth, .. } = self.spec;
        let to = transition::check(kind, self.state(), max_read_depth, attr, mask)?;
        self.check_migration(attr, mask)?;
        // Attributes that running requests depend on change only once those have drained.
        if self.attr.sq_draining && to == QpState::Sqd && mask != QpMask::STATE {
            return Err(ModifyError::Draining);
        }
        Ok(to)
    }

    /// Modifies the QP, or changes nothing.
    pub fn modify(
        &mut self,
        host: &impl Host,
        attr: &QpAttr,
        mask: QpMask,
    ) -> Result<(), ModifyError> {
        let (from, to) = (self.state(), self.check_modify(attr, mask)?);
        match to {
            QpState::Reset => self.reset(host),
            QpState::Error => self.fail(host),
            _ => {
                if from.receives() {
                    host.shut_out_peers();
                }
                if from != QpState::Sqd {
                    self.attr.en_sqd_async_notify = false;
                }
                if mask.contains(QpMask::ALT_PATH) {
                    self.take_programs_path();
                }
                self.attr.apply(attr, mask);
                self.follow_attributes(host);
                self.attr.state = to;
                self.attr.sq_draining =
                    to == QpState::Sqd && (from != QpState::Sqd || self.attr.sq_draining);
                self.check_drained(host);
            }
        }
        self.attr.cur_state = self.attr.state;
        Ok(())
    }

    /// Makes the QP ready to send, for a transport whose connection set-up does that by itself.
    pub fn connect(&mut self, serves: u8, issues: u8) {
        self.attr.access |= Access::REMOTE_WRITE | Access::REMOTE_READ | Access::REMOTE_ATOMIC;
        (self.attr.max_dest_rd_atomic, self.attr.max_rd_atomic) = (serves, issues);
        self.enter(QpState::Rts);
    }

    /// Discards all work without completions.
    fn reset(&mut self, host: &impl Host) {
        host.shut_out_peers();
        (self.attr, self.migration, self.membership) = Default::default();
        self.sq.clear();
        self.rq.clear();
        self.holds_receive = false;
        self.heard_from_peer = false;
    }

    /// Queues a request. Call [`Self::flush`] and let the transport transmit afterwards.
    #[inline]
    pub fn post_send(
        &mut self,
        host: &impl Host,
        request: &SendRequest<'_>,
    ) -> Result<(), PostError> {
        self.post_send_to(host, request, Srqn::default())
    }

    /// Like [`Self::post_send`], with the SRQ that an XRC request names.
    #[inline(always)]
    pub fn post_send_to(
        &mut self,
        host: &impl Host,
        request: &SendRequest<'_>,
        srq: Srqn,
    ) -> Result<(), PostError> {
        if let state @ (QpState::Reset | QpState::Init | QpState::Rtr) = self.state() {
            return Err(PostError::State(state));
        }
        if !request.operation.suits(self.spec.kind) {
            return Err(PostError::Operation(self.spec.kind));
        }
        self.sq.push(request, srq, || host.polled())
    }

    #[inline]
    pub fn post_recv(
        &mut self,
        host: &impl Host,
        wr_id: u64,
        sges: &[Sge],
    ) -> Result<(), PostError> {
        if self.spec.uses_srq {
            return Err(PostError::SharedQueue);
        }
        if self.spec.kind == QpType::XrcSend {
            return Err(PostError::NoReceiveQueue(self.spec.kind));
        }
        if self.state() == QpState::Reset {
            return Err(PostError::State(QpState::Reset));
        }
        self.rq.push(wr_id, sges)?;
        self.flush(host);
        Ok(())
    }

    /// Like [`Self::post_recv`], if that would only add the receive to the queue. Otherwise returns `false`.
    #[inline(always)]
    pub fn post_plain_recv(&mut self, wr_id: u64, sge: Sge) -> bool {
        // A QP with no receive queue of its own has one with no room.
        matches!(self.state(), QpState::Init | QpState::Rtr | QpState::Rts | QpState::Sqd)
            && self.rq.push_one(wr_id, sge)
    }

    /// Why the send queue is full, if it is so for good.
    pub fn jam(&self) -> Option<Cause> {
        let depth = self.spec.caps.max_send_wr;
        (!self.spec.signal_all && self.sq.is_jammed()).then_some(Cause::Jammed { depth })
    }

    /// The number of the request that the transport may begin now, if any.
    #[inline]
    pub fn startable(&self) -> Option<u64> {
        let next = self.sq.started();
        (self.state() == QpState::Rts && next < self.sq.posted()).then_some(next)
    }

    /// Carries out request `number`, which is starting, if it needs no peer. Returns whether it is
    /// done. If it fails instead, it is marked so.
    #[inline]
    pub fn carry_out_locally(&mut self, host: &impl Host, number: u64) -> bool {
        let wqe = self.sq.wqe_mut(number);
        let Operation::Local(change) = &wqe.operation else { return false };
        let change = || host.change_key(self.spec.pd, change).err();
        wqe.failure = wqe.failure.or_else(|| change().map(|_| Status::MemoryManagement));
        wqe.failure.is_none()
    }

    /// Has an XRC receive QP act for one SRQ of its domain, under that SRQ's PD. Returns whether
    /// there is such an SRQ.
    pub fn act_for(&mut self, host: &impl Host, srq: Srqn) -> bool {
        host.select_srq(srq).inspect(|&pd| self.spec.pd = pd).is_some()
    }

    /// Completes the oldest send request successfully.
    #[inline]
    pub fn complete_send(&mut self, host: &impl Host) {
        let (end, complete) =
            (self.sq.completed() + 1, |it: &_| Some(host.complete(Queue::Send, it)));
        self.complete_sends(host, end, |_| true, complete);
    }

    /// Posts and completes a request that has been [admitted](SendQueue::admit_started) with nothing
    /// outstanding, and then carried out.
    #[inline(always)]
    pub fn post_completed(&mut self, host: &impl Host, request: &SendRequest<'_>, len: u32) {
        let mut tally = Tally::default();
        tally.add(self.sq.push_started(request, len));
        if self.is_signaled(request.flags) {
            self.complete_send_out_of_line(host);
        } else {
            tally.report(host, 1);
            self.sq.retire_before(self.sq.posted());
        }
    }

    #[inline(never)]
    fn complete_send_out_of_line(&mut self, host: &impl Host) {
        self.complete_send(host);
    }

    /// Completes send requests before number `end` successfully, for as long as `is_done` says so.
    /// `complete` takes the place of [`Host::complete`], and returns `None` if it has handed the
    /// completion straight to a poll.
    #[inline(always)]
    pub fn complete_sends(
        &mut self,
        host: &impl Host,
        end: u64,
        mut is_done: impl FnMut(&Wqe) -> bool,
        mut complete: impl FnMut(&Completion) -> Option<u64>,
    ) {
        let (mut number, mut tally) = (self.sq.completed(), Tally::default());
        while number < end {
            let wqe = self.sq.wqe(number);
            if !is_done(wqe) {
                break;
            }
            tally.add(wqe);
            if self.is_signaled(wqe.flags) {
                std::mem::take(&mut tally).report(host, number + 1 - self.sq.completed());
                let ticket = complete(&self.completion_of(wqe, Status::Success));
                self.sq.retire(number, ticket);
            }
            number += 1;
        }
        if number > self.sq.completed() {
            tally.report(host, number - self.sq.completed());
            self.sq.retire_before(number);
        }
        self.check_drained(host);
    }

    /// Completes the oldest send request with an error, which takes the QP out of service.
    #[cold]
    pub fn fail_send(&mut self, host: &impl Host, status: Status) {
        let wqe = self.sq.wqe(self.sq.completed());
        match (wqe.failure.filter(|&failure| failure == status), wqe.operation) {
            (Some(_), _) if wqe.is_injected => host.blame(Cause::Injected),
            (Some(Status::LocalLength), Operation::Atomic { .. }) => host.blame(Cause::ShortAtomic),
            (Some(Status::LocalLength), _) => {
                host.blame(Cause::MessageTooLong { max: MAX_MESSAGE })
            }
            (Some(Status::LocalQpOperation), _) => host.blame(Cause::NoReadDepth),
            _ => {}
        }
        host.add(Counter::RetriesExceeded, (status == Status::RetryExceeded).into());
        host.add(Counter::RnrRetriesExceeded, (status == Status::RnrRetryExceeded).into());
        host.explain(Symptom::Completion(wqe.request(), status));
        if self.spec.kind.is_reliable() {
            host.shut_out_peers();
            self.retire_send(host, status);
            self.fail(host);
        } else {
            self.retire_send(host, status);
            self.enter(QpState::Sqe);
            self.flush(host);
        }
    }

    /// Enters the error state and flushes both queues.
    #[cold]
    pub fn fail(&mut self, host: &impl Host) {
        if self.state() == QpState::Error {
            return;
        }
        host.shut_out_peers();
        host.explain(Symptom::Flush);
        self.enter(QpState::Error);
        self.flush(host);
        if self.spec.uses_srq {
            host.raise(QpEvent::LastWqeReached);
        }
    }

    /// Enters the error state because of an arriving request. The receive that the request had
    /// taken reports `status`; without one, `event` tells the program.
    #[cold]
    pub fn fail_responder(&mut self, host: &impl Host, status: Status, event: QpEvent) {
        host.shut_out_peers();
        if self.holds_receive {
            let request = Request { wr_id: self.receive.wr_id, opcode: Opcode::Receive, len: 0 };
            host.explain(Symptom::Completion(request, status));
            self.abort_receive(host, status);
        } else {
            host.raise(event);
        }
        self.fail(host);
    }

    /// Completes what a QP in an error state will never carry out.
    #[inline]
    pub fn flush(&mut self, host: &impl Host) {
        if matches!(self.state(), QpState::Error | QpState::Sqe) {
            self.flush_queues(host);
        }
    }

    #[cold]
    fn flush_queues(&mut self, host: &impl Host) {
        while self.sq.completed() < self.sq.posted() {
            self.retire_send(host, Status::Flushed);
        }
        while self.state() == QpState::Error
            && (self.holds_receive || self.rq.take(&mut self.receive))
        {
            self.abort_receive(host, Status::Flushed);
        }
    }

    fn enter(&mut self, state: QpState) {
        (self.attr.state, self.attr.cur_state, self.attr.sq_draining) = (state, state, false);
    }

    fn abort_receive(&mut self, host: &impl Host, status: Status) {
        self.holds_receive = false;
        let completion =
            Completion::new(self.spec.qpn, self.receive.wr_id, Opcode::Receive, status);
        host.complete(Queue::Receive, &completion);
    }

    /// Completes the oldest send request with an error.
    fn retire_send(&mut self, host: &impl Host, status: Status) {
        let number = self.sq.completed();
        let ticket = host.complete(Queue::Send, &self.completion_of(self.sq.wqe(number), status));
        self.sq.retire(number, Some(ticket));
    }

    #[inline(always)]
    fn completion_of(&self, wqe: &Wqe, status: Status) -> Completion {
        let plain = Completion::new(self.spec.qpn, wqe.wr_id, wqe.opcode, status);
        Completion { byte_len: wqe.len, ..plain }
    }

    /// Whether a request with these flags has a completion even if it succeeds.
    #[inline]
    pub fn is_signaled(&self, flags: SendFlags) -> bool {
        self.spec.signal_all || flags.contains(SendFlags::SIGNALED)
    }

    #[inline]
    fn check_drained(&mut self, host: &impl Host) {
        if self.attr.sq_draining && self.sq.completed() == self.sq.started() {
            self.attr.sq_draining = false;
            if self.attr.en_sqd_async_notify {
                host.raise(QpEvent::SendQueueDrained);
            }
        }
    }
}
