//! The sending half of the local transport: requests as cells of the QP's own ring.
//!
//! It handles only the good case. Requests get the PSNs that packets would have, so that InfiniBand's
//! transport can take over at any of them, and report whatever is wrong.

use std::collections::VecDeque;
use std::time::Duration;

use softverbs_link::progress::SpinPolicy;
use softverbs_link::{Routes, Transmitter};
use softverbs_os as os;
use softverbs_proto::ib::Shortcut;
use softverbs_proto::time::{Time, timeout_from_code};
use softverbs_proto::verbs::{
    Access, Core, Operation, QpAttr, Queue, Remote, SendFlags, Status, Wqe,
};
use softverbs_ring::{Awaited, Descriptor, Request, Writer};
use softverbs_wire::roce::{AtomicOp, Extra};
use softverbs_wire::{Key, Psn};

use super::host::{CompletionSink, QpHost};

/// With this many requests outstanding, more are likely to follow at once.
const STREAM: u64 = 8;
/// What one call may write, so that a long message does not hold up its caller.
const TURN_BYTES: u32 = 1 << 20;
/// How long the reply in a ping-pong may take to bring the acknowledgement.
const REPLY_TIME: Duration = Duration::from_micros(2);

/// The local transport cannot go on, and InfiniBand's must.
pub(super) struct Unusual;

/// What came of one attempt at a request.
enum Step {
    /// It has gone further, by this many bytes of the ring.
    Advanced(u32),
    Waits,
}

/// A fragment of a Read, or an atomic, whose response is still to be taken.
struct Fetch {
    response: Awaited,
    number: u64,
    offset: u32,
}

pub(super) struct LocalRequester {
    /// The first PSN of the oldest request that has not completed, and of the next to start.
    oldest: Psn,
    assigned: Psn,
    /// The one that the peer's own transport expects for as long as the ring lasts.
    first: Psn,
    /// How much of the newest request has been written, if not all.
    offset: u32,
    /// The program waits for the requests below this number.
    awaited: u64,
    /// The number of the first request that is not for the ring.
    limit: u64,
    last_was_one_sided: bool,
    is_closing: bool,
    down_since: Option<Time>,
    /// What the last request acknowledged.
    ack: Psn,
    /// In a ping-pong, until when the reader's progress is left alone. Reading it would make the
    /// peer wait for its cache line before it could reply.
    reply_deadline: Option<Time>,
    reply_waits: SpinPolicy,
    fetches: VecDeque<Fetch>,
    pub ring: Writer,
}

/// `None` for an operation that no cell can carry.
#[inline(always)]
fn describe(wqe: &Wqe) -> Option<(Request, Descriptor)> {
    let extra = |immediate: Option<u32>| immediate.map_or(Extra::None, Extra::Immediate);
    let of =
        |request, len, remote, extra| Some((request, Descriptor::new(request, len, remote, extra)));
    let (len, nowhere) = (wqe.len, Remote { addr: 0, rkey: Key(0) });
    match wqe.operation {
        Operation::Send { immediate } => of(Request::Send, len, nowhere, extra(immediate)),
        Operation::SendInvalidate { rkey } => {
            of(Request::Send, len, nowhere, Extra::Invalidate(rkey))
        }
        Operation::Write { to, immediate } => of(Request::Write, len, to, extra(immediate)),
        Operation::Read { from } => of(Request::Read, len, from, Extra::None),
        Operation::Atomic { at, op } => {
            let is_add = matches!(op, AtomicOp::FetchAdd { .. });
            let request = if is_add { Request::FetchAdd } else { Request::CompareSwap };
            of(request, Descriptor::OPERANDS_LEN, at, Extra::None)
        }
        _ => None,
    }
}

impl LocalRequester {
    pub fn new(ring: Writer, psn: Psn, limit: u64) -> Box<Self> {
        Box::new(Self {
            oldest: psn,
            assigned: psn,
            first: psn,
            offset: 0,
            awaited: 0,
            limit,
            last_was_one_sided: false,
            is_closing: false,
            down_since: None,
            ack: psn,
            reply_deadline: None,
            reply_waits: SpinPolicy::default(),
            fetches: VecDeque::new(),
            ring,
        })
    }

    /// The PSNs of the requests that have started and not completed.
    pub fn outstanding(&self) -> (Psn, Psn) {
        (self.oldest, self.assigned)
    }

    /// Whether requests have been outstanding behind a port that is down for all the QP's retries.
    pub fn has_timed_out(&mut self, core: &Core, is_down: bool) -> bool {
        let (now, QpAttr { timeout, retry_cnt, .. }) = (os::now(), *core.attr());
        let is_stuck = is_down && timeout != 0 && core.sq.completed() < core.sq.started();
        self.down_since = is_stuck.then(|| self.down_since.unwrap_or(now));
        let limit = timeout_from_code(timeout) * (u32::from(retry_cnt) + 1);
        self.down_since.is_some_and(|since| now - since >= limit)
    }

    /// Writes no more cells.
    pub fn close(&mut self) {
        if !std::mem::replace(&mut self.is_closing, true) {
            self.end_reply_wait(false);
            self.ring.set_awaited(true);
            self.ring.close();
        }
    }

    /// Whether anything that has been posted is still to be written.
    #[inline(always)]
    pub fn has_more(&self, core: &Core) -> bool {
        core.sq.started() < core.sq.posted() || self.offset > 0
    }

    /// Whether the fate of every cell is known for good.
    #[inline]
    pub fn is_finished(&self, core: &Core) -> bool {
        self.ring.progress().has_stopped
            || self.is_closing && core.sq.completed() == core.sq.started()
    }

    /// Writes what can be written. `ack` is the PSN that the QP's responder expects.
    #[inline(always)]
    pub fn transmit(
        &mut self,
        core: &mut Core,
        host: &QpHost,
        routes: &mut Routes,
        ack: Psn,
    ) -> Result<(), Unusual> {
        // Most calls have one new request, and this copy of `step` is compiled for that.
        let number = core.sq.started();
        if self.offset == 0 && number + 1 == core.sq.posted() && !self.is_closing {
            self.step(core, host, routes, (number, 0, ack))?;
            if !self.has_more(core) {
                self.ring.notify();
                if std::mem::replace(&mut self.ack, ack) != ack {
                    self.expect_reply(core, number);
                }
                return Ok(());
            }
        }
        self.transmit_all(core, host, routes, ack)
    }

    /// Request `number` follows one from the peer, so it may be part of a ping-pong.
    #[inline(never)]
    fn expect_reply(&mut self, core: &Core, number: u64) {
        let is_alone = core.sq.completed() == number && self.fetches.is_empty();
        if is_alone && self.awaited > number && self.reply_waits.allowed() {
            self.reply_deadline = Some(os::now() + REPLY_TIME);
            self.ring.set_eager(true);
        }
    }

    #[inline]
    pub fn expects_reply(&self) -> bool {
        self.reply_deadline.is_some()
    }

    /// No reply has come. Returns whether to go on waiting for it.
    pub fn waits_for_reply(&mut self) -> bool {
        let waits = self.reply_deadline.is_some_and(|deadline| os::now() < deadline);
        if !waits {
            self.end_reply_wait(false);
        }
        waits
    }

    #[inline]
    fn end_reply_wait(&mut self, has_come: bool) {
        if self.reply_deadline.take().is_some() {
            self.reply_waits.ended(has_come);
            self.ring.set_eager(false);
        }
    }

    #[inline(never)]
    fn transmit_all(
        &mut self,
        core: &mut Core,
        host: &QpHost,
        routes: &mut Routes,
        ack: Psn,
    ) -> Result<(), Unusual> {
        let mut bytes = 0;
        while self.has_more(core) && !self.is_closing && bytes < TURN_BYTES {
            // The reader can begin on a long message at once.
            if self.offset > 0 {
                self.ring.notify();
            }
            let number = core.sq.started() - u64::from(self.offset > 0);
            let Step::Advanced(len) = self.step(core, host, routes, (number, self.offset, ack))?
            else {
                break;
            };
            bytes += len;
        }
        self.ring.notify();
        self.note_awaited(core);
        Ok(())
    }

    /// Goes on with request `number` at `offset`.
    #[inline(always)]
    fn step(
        &mut self,
        core: &mut Core,
        host: &QpHost,
        routes: &mut Routes,
        (number, offset, ack): (u64, u32, Psn),
    ) -> Result<Step, Unusual> {
        let (wqe, outstanding) = (core.sq.wqe(number), number - core.sq.completed());
        if wqe.failure.is_some() || number >= self.limit {
            return Err(Unusual);
        }
        if offset == 0 && wqe.flags.contains(SendFlags::FENCE) && !self.fetches.is_empty() {
            return Ok(Step::Waits);
        }
        let Some((request, descriptor)) = describe(wqe) else {
            return self.carry_out_locally(core, host, number);
        };
        let is_one_sided =
            matches!(request, Request::Write | Request::Read) && descriptor.extra() == Extra::None;
        if is_one_sided
            && offset == 0
            && (outstanding == 0 || descriptor.len >= Transmitter::LARGE)
            && let Some(step) = self.go_directly(core, host, routes, (request, descriptor.remote))
        {
            return Ok(step);
        }
        let (wqe, buffers) = (core.sq.wqe(number), core.sq.buffers(number));
        let (solicited, len) =
            (wqe.flags.contains(SendFlags::SOLICITED), descriptor.fragment_len(offset));
        let written = self.ring.write(
            &descriptor.with(ack, solicited, outstanding >= STREAM),
            len,
            #[inline(always)]
            |mut into| {
                if !request.fetches() {
                    return buffers.gather(host, offset, into);
                }
                if let Operation::Atomic { op, .. } = wqe.operation {
                    into.copy_from(&Descriptor::operands(op));
                }
                if offset == 0 { buffers.check(host, Access::LOCAL_WRITE) } else { Ok(()) }
            },
        );
        let Some(response) = written.map_err(|_| Unusual)? else {
            return self.await_room(core, host);
        };
        if request.fetches() {
            self.fetches.push_back(Fetch { response, number, offset });
            self.await_request(number);
        }
        if offset == 0 {
            self.start(core, number, core.attr().path_mtu.packets(descriptor.len));
            self.last_was_one_sided = is_one_sided;
            host.meter.count_promoted(Queue::Send, 1);
        }
        self.offset = if offset + len == descriptor.len { 0 } else { offset + len };
        Ok(Step::Advanced(len))
    }

    #[cold]
    fn carry_out_locally(
        &mut self,
        core: &mut Core,
        host: &QpHost,
        number: u64,
    ) -> Result<Step, Unusual> {
        core.carry_out_locally(host, number).then(|| self.skip(core, host, number)).ok_or(Unusual)
    }

    /// Gives the next request, a Write or Read, to the direct route or has it wait for that. Returns
    /// `None` if the ring is to carry it.
    #[inline(never)]
    fn go_directly(
        &mut self,
        core: &mut Core,
        host: &QpHost,
        routes: &mut Routes,
        (request, remote): (Request, Remote),
    ) -> Option<Step> {
        let (number, writes) = (core.sq.started(), request == Request::Write);
        let (local, len) = (core.sq.buffers(number), core.sq.wqe(number).len);
        let mut tx = Transmitter::new(&host.links, routes, core, &host.meter);
        if core.sq.completed() < number {
            return (self.last_was_one_sided && tx.prefers_direct(len)).then_some(Step::Waits);
        }
        let shortcut = Shortcut { writes, local, remote, len, psn: self.first, idle: true };
        tx.shortcut(&shortcut).then(|| self.skip(core, host, number))
    }

    #[inline(always)]
    fn await_request(&mut self, number: u64) {
        self.awaited = number + 1;
        self.ring.set_awaited(true);
    }

    /// The ring seemed full.
    #[inline(never)]
    fn await_room(&mut self, core: &mut Core, host: &QpHost) -> Result<Step, Unusual> {
        let before = self.ring.progress().cells;
        self.ring.refresh();
        self.take_progress(core, &mut host.sink())?;
        Ok(if self.ring.progress().cells == before { Step::Waits } else { Step::Advanced(0) })
    }

    #[inline(always)]
    fn start(&mut self, core: &mut Core, number: u64, psns: u32) {
        if core.is_signaled(core.sq.wqe(number)) {
            self.await_request(number);
        }
        let wqe = core.sq.wqe_mut(number);
        (wqe.first_sequence, wqe.sequence_count) = (self.assigned.get(), psns);
        self.assigned += psns;
        core.sq.start();
    }

    /// The request has been carried out with no cell, and completes in its turn.
    fn skip(&mut self, core: &mut Core, host: &QpHost, number: u64) -> Step {
        self.start(core, number, 0);
        if core.sq.completed() == number {
            core.complete_send(host);
            self.note_awaited(core);
        }
        Step::Advanced(0)
    }

    /// Acts on the progress that was last read.
    #[inline(always)]
    pub fn take_progress(
        &mut self,
        core: &mut Core,
        sink: &mut CompletionSink<'_, '_>,
    ) -> Result<(), Unusual> {
        if !self.fetches.is_empty() {
            self.take_responses(core, sink)?;
        }
        self.complete_before(core, sink, self.ring.progress().psn);
        if self.is_finished(core) { Err(Unusual) } else { Ok(()) }
    }

    #[inline(never)]
    fn take_responses(
        &mut self,
        core: &mut Core,
        sink: &mut CompletionSink<'_, '_>,
    ) -> Result<(), Unusual> {
        while let Some(&Fetch { response, number, offset }) = self.fetches.front()
            && let Some(data) = self.ring.response(&response)
        {
            // An atomic's result is shorter than its operands.
            let wqe = core.sq.wqe(number);
            let data = data.slice(0..data.len().min(wqe.len as usize));
            if core.sq.buffers(number).scatter(sink.host, offset, data).is_err() {
                self.complete_before(core, sink, Psn::new(wqe.first_sequence));
                core.fail_send(sink.host, Status::LocalProtection);
                return Err(Unusual);
            }
            self.fetches.pop_front();
        }
        Ok(())
    }

    /// A request from the peer says that its responder expects `psn`.
    #[inline]
    pub fn take_ack(
        &mut self,
        core: &mut Core,
        sink: &mut CompletionSink<'_, '_>,
        psn: Psn,
    ) -> Result<(), Unusual> {
        self.end_reply_wait(true);
        // Until it has taken a cell, the peer may not have accepted the ring.
        if self.ring.progress().cells == 0 || !self.fetches.is_empty() {
            self.ring.refresh();
            self.take_progress(core, sink)?;
            if self.ring.progress().cells == 0 {
                return Ok(());
            }
        }
        self.complete_before(core, sink, psn);
        Ok(())
    }

    /// Completes the requests that end before `psn`, if they are written and have their responses.
    #[inline]
    fn complete_before(&mut self, core: &mut Core, sink: &mut CompletionSink<'_, '_>, psn: Psn) {
        let written = core.sq.started() - u64::from(self.offset > 0);
        let (end, host) = (self.fetches.front().map_or(written, |fetch| fetch.number), sink.host);
        let is_news = psn.since(self.oldest) <= self.assigned.since(self.oldest);
        let mut acknowledged = if is_news { psn.since(self.oldest) } else { 0 };
        while core.sq.completed() < end {
            let psns = core.sq.wqe(core.sq.completed()).sequence_count;
            let Some(left) = acknowledged.checked_sub(psns) else { break };
            (acknowledged, self.oldest) = (left, self.oldest + psns);
            core.complete_send_to(host, |completion| sink.add(Queue::Send, completion));
        }
        self.note_awaited(core);
    }

    #[inline]
    fn note_awaited(&self, core: &Core) {
        let waits = self.has_more(core) || self.is_closing;
        self.ring.set_awaited(waits || core.sq.completed() < self.awaited);
    }
}
