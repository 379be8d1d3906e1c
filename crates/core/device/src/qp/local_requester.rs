//! The sending half of the local transport: requests as cells of the QP's own ring.
//!
//! It handles only the good case. Requests get the PSNs that packets would have, so that InfiniBand's
//! transport can take over at any of them, and report whatever is wrong.

use std::collections::VecDeque;
use std::convert::Infallible;

use softverbs_link::shm::{MappedRoute, PeerMemory};
use softverbs_link::{Route, Routes, Transmitter};
use softverbs_memory::BusyKeys;
use softverbs_os as os;
use softverbs_os::barrier::Streak;
use softverbs_proto::ib::Shortcut;
use softverbs_proto::time::{Time, timeout_from_code};
use softverbs_proto::verbs::{
    Buffers, Core, KeyError, Memory, Operation, QpAttr, Queue, Remote, SendFlags, SendRequest, Sge,
    Status, Wqe,
};
use softverbs_ring::{Awaited, Descriptor, ReadAhead, Request, Writer};
use softverbs_volatile::VolatileSliceMut;
use softverbs_wire::roce::{AtomicOp, Extra};
use softverbs_wire::{Key, Psn};

use super::host::QpHost;
use super::local_references::{referable, take_share};
use super::promotion::choose_at_random;
use super::sink::{NoPoll, Poll};

/// With this many requests outstanding, more are likely to follow at once.
const STREAM: u64 = 8;
/// So many requests of a stream count as a poll. A program that posts them must soon poll, and our
/// thread would only be in its way.
const REQUESTS_PER_POLL: u64 = 64;
/// What one call may write, so that a long message does not hold up its caller.
const TURN_BYTES: u32 = 1 << 20;
/// No reference is written behind this many unread cells, so that a change to copying soon shows its speed.
const MAX_REFERENCES: u32 = 8;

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
    last_was_of_stream: bool,
    is_closing: bool,
    down_since: Option<Time>,
    fetches: VecDeque<Fetch>,
    read_ahead: ReadAhead,
    peer: Option<PeerMemory>,
    /// The entry of the newest request, if that goes by reference.
    referred: Option<Sge>,
    /// The requests from this number on include no Read that goes by reference.
    referred_reads: u64,
    /// The peer's region that requests reach by plain copies.
    mapped: Option<MappedRoute>,
    /// The key of the last requests that went by the direct route, and how many they were.
    direct_streak: (Key, Streak),
    pub ring: Writer,
}

/// What goes into a request's cells.
#[derive(Clone, Copy)]
struct Work<'a> {
    request: Request,
    descriptor: Descriptor,
    operation: &'a Operation,
    flags: SendFlags,
    buffers: Buffers<'a>,
}

impl<'a> Work<'a> {
    #[inline(always)]
    fn new(
        operation: &'a Operation,
        flags: SendFlags,
        len: u32,
        buffers: Buffers<'a>,
    ) -> Option<Self> {
        let (request, descriptor) = describe(operation, len)?;
        Some(Self { request, descriptor, operation, flags, buffers })
    }

    /// Whether the direct route could carry it.
    #[inline(always)]
    fn is_one_sided(&self) -> bool {
        matches!(self.request, Request::Write | Request::Read)
            && self.descriptor.extra() == Extra::None
    }

    #[inline(always)]
    fn fill(
        &self,
        memory: &impl Memory,
        offset: u32,
        mut into: VolatileSliceMut<'_>,
    ) -> Result<(), KeyError> {
        if !self.request.fetches() {
            return self.buffers.gather(memory, offset, into);
        }
        if let Operation::Atomic { op, .. } = *self.operation {
            into.copy_from(&Descriptor::operands(op));
        }
        Ok(())
    }
}

/// `None` for an operation that no cell can carry.
#[inline(always)]
fn describe(operation: &Operation, len: u32) -> Option<(Request, Descriptor)> {
    let extra = |immediate: Option<u32>| immediate.map_or(Extra::None, Extra::Immediate);
    let of =
        |request, len, remote, extra| Some((request, Descriptor::new(request, len, remote, extra)));
    let nowhere = Remote { addr: 0, rkey: Key(0) };
    match *operation {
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

/// The entry of the next request, which is large, if it is to go by reference.
fn choose_reference(core: &Core, host: &QpHost, routes: &Routes, request: Request) -> Option<Sge> {
    let Route::Local(route) = &routes.current else { return None };
    let at_random = choose_at_random(host.links.env.settings.promote);
    let refers = at_random.unwrap_or(!route.references.takes_second());
    (refers && route.may_go_directly())
        .then(|| referable(core, host, core.sq.started(), request))?
}

#[inline(always)]
fn copy_mapped(
    mapped: &mut MappedRoute,
    (host, keys): (&QpHost, BusyKeys<'_>),
    request: Shortcut<'_>,
    is_signaled: bool,
) -> Option<()> {
    mapped
        .carry_out(keys, &request, is_signaled)
        .map(|()| host.meter.count_direct(request.len.into()))
}

/// See [`Core::complete_sends`].
#[inline(always)]
fn complete_to_poll(
    core: &mut Core,
    (host, poll): (&QpHost, &mut impl Poll),
    end: u64,
    is_done: impl FnMut(&Wqe) -> bool,
) {
    core.complete_sends(
        host,
        end,
        is_done,
        #[inline(always)]
        |completion| host.complete_to(poll, Queue::Send, *completion),
    );
}

impl LocalRequester {
    pub fn new((ring, peer): (Writer, Option<PeerMemory>), psn: Psn, limit: u64) -> Box<Self> {
        Box::new(Self {
            oldest: psn,
            assigned: psn,
            first: psn,
            offset: 0,
            awaited: 0,
            limit,
            last_was_one_sided: false,
            last_was_of_stream: false,
            is_closing: false,
            down_since: None,
            fetches: VecDeque::new(),
            read_ahead: ReadAhead::default(),
            peer,
            referred: None,
            referred_reads: 0,
            mapped: None,
            direct_streak: Default::default(),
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
            (self.limit, self.mapped) = (0, None);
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

    /// Asks for the cache line that a Write `to` a mapped region begins in. The peer may be spinning on
    /// it, and it can travel while the request is checked.
    #[inline(always)]
    pub fn prefetch_target(&self, to: Remote) {
        self.mapped.as_ref().inspect(|mapped| mapped.prefetch(to));
    }

    /// Writes an admitted request of `len` bytes, and then posts it, if it takes one cell and all is well. That
    /// is the common case, and the peer should not wait for the bookkeeping. `ack` is the PSN that the
    /// QP's responder expects.
    #[inline(always)]
    pub fn write_at_once(
        &mut self,
        core: &mut Core,
        (host, keys): (&QpHost, BusyKeys<'_>),
        routes: &Routes,
        (request, len, ack): (&SendRequest<'_>, u32, Psn),
    ) -> Option<()> {
        let number = core.sq.started();
        let (outstanding, flags) = (number - core.sq.completed(), request.flags);
        if self.offset > 0 || number >= self.limit || flags.contains(SendFlags::FENCE) {
            return None;
        }
        let buffers = Buffers::of(request, core.spec().pd);
        let work = Work::new(&request.operation, flags, len, buffers)?;
        let (is_one_sided, remote) = (work.is_one_sided(), work.descriptor.remote);
        if is_one_sided && outstanding == 0 {
            let (writes, psn) = (work.request == Request::Write, self.first);
            let shortcut = Shortcut { writes, local: buffers, remote, len, psn, idle: true };
            if let Some(mapped) = &mut self.mapped
                && copy_mapped(mapped, (host, keys), shortcut, core.is_signaled(flags)).is_some()
            {
                core.post_completed(host, request, len);
                return Some(());
            }
            if !matches!(&routes.current, Route::Local(route) if route.declines_shortcut(remote.rkey, self.last_was_of_stream))
            {
                return None;
            }
        }
        if len >= Transmitter::LARGE {
            return None;
        }
        self.write_cell(&keys, work, (number, 0), (outstanding, ack)).ok()??;
        let (psns, is_signaled) =
            (core.attr().path_mtu.packets(work.descriptor.len), core.is_signaled(flags));
        self.assign(core.sq.push_started(request, len), (number, is_signaled), psns);
        self.note_cell(host, is_one_sided, outstanding);
        if number.is_multiple_of(REQUESTS_PER_POLL) && outstanding >= STREAM {
            os::rarely();
            host.links.env.attention.note_poll(false);
        }
        Some(())
    }

    /// Writes what can be written. `ack` is the PSN that the QP's responder expects.
    pub fn transmit(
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
            bytes += if self.referred.is_some() { 0 } else { len };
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
        let is_fetching = !self.fetches.is_empty() || core.sq.completed() < self.referred_reads;
        if offset == 0 && wqe.flags.contains(SendFlags::FENCE) && is_fetching {
            return Ok(Step::Waits);
        }
        let (operation, flags, len) = (wqe.operation, wqe.flags, wqe.len);
        let Some(work) = Work::new(&operation, flags, len, Buffers::Inline(&[])) else {
            return self.carry_out_locally(core, host, number);
        };
        let (Work { request, descriptor, .. }, is_one_sided) = (work, work.is_one_sided());
        if is_one_sided
            && offset == 0
            && (outstanding == 0 || len >= Transmitter::LARGE)
            && let Some(step) = self.go_directly(core, host, routes, (request, descriptor.remote))
        {
            return Ok(step);
        }
        let is_large = len >= Transmitter::LARGE;
        if offset == 0 {
            self.referred =
                is_large.then(|| choose_reference(core, host, routes, request)).flatten();
        }
        let descriptor =
            if self.referred.is_some() { descriptor.by_reference() } else { descriptor };
        let work = Work { descriptor, buffers: core.sq.buffers(number), ..work };
        let written = match self.referred.filter(|_| descriptor.refers_at(offset)) {
            Some(sge) => Ok(self.write_reference(work, sge, (number, offset), ack)),
            None => self.write_cell(host, work, (number, offset), (outstanding, ack)),
        };
        let Some(written) = written.map_err(|_| Unusual)? else {
            return self.await_room(core, host);
        };
        if offset == 0 {
            if is_large {
                self.note_large_start(routes, len);
            }
            self.start(core, core.attr().path_mtu.packets(descriptor.len));
            self.note_cell(host, is_one_sided, outstanding);
        }
        self.offset = if offset + written == descriptor.len { 0 } else { offset + written };
        Ok(Step::Advanced(written))
    }

    /// Writes the fragment of request `number` at `offset`. Returns its length, or `None` if there is no room.
    #[inline(always)]
    fn write_cell(
        &mut self,
        memory: &impl Memory,
        work: Work<'_>,
        (number, offset): (u64, u32),
        (outstanding, ack): (u64, Psn),
    ) -> Result<Option<u32>, KeyError> {
        let solicited = work.flags.contains(SendFlags::SOLICITED);
        let mut descriptor = work.descriptor.with(ack, solicited, outstanding >= STREAM);
        if work.request.fetches() && self.fetches.is_empty() {
            descriptor = descriptor.with_short_response();
        }
        let len = descriptor.fragment_len(offset);
        let Some(response) = self.ring.write(
            &descriptor,
            len,
            #[inline(always)]
            |into| work.fill(memory, offset, into),
        )?
        else {
            return Ok(None);
        };
        if work.request.fetches() {
            self.fetches.push_back(Fetch { response, number, offset });
            self.await_request(number);
        }
        Ok(Some(len))
    }

    /// Like [`Self::write_cell`], for a fragment that stays in `sge`.
    fn write_reference(
        &mut self,
        work: Work<'_>,
        sge: Sge,
        (number, offset): (u64, u32),
        ack: Psn,
    ) -> Option<u32> {
        // An earlier Read's response must be placed first.
        let would_overtake = work.request.fetches() && !self.fetches.is_empty();
        if would_overtake
            || self.ring.written().wrapping_sub(self.ring.progress().cells) >= MAX_REFERENCES
        {
            return None;
        }
        let descriptor =
            work.descriptor.with(ack, work.flags.contains(SendFlags::SOLICITED), false);
        let start = Remote { addr: sge.addr.wrapping_add(offset.into()), rkey: sge.lkey };
        let fill = |mut into: VolatileSliceMut<'_>| {
            into.copy_from(&Descriptor::encode_reference(start));
            Ok::<(), Infallible>(())
        };
        self.ring.write(&descriptor, Descriptor::REFERENCE_LEN, fill).ok()??;
        if work.request.fetches() {
            self.referred_reads = number + 1;
        }
        self.await_request(number);
        Some(descriptor.fragment_len(offset))
    }

    /// Times the way in which a large request of `len` bytes has been started.
    fn note_large_start(&self, routes: &mut Routes, len: u32) {
        let backlog = match self.referred {
            Some(_) => MAX_REFERENCES * Descriptor::MAX_REFERRED.min(len),
            None => self.ring.lap() as u32,
        };
        if let Route::Local(route) = &mut routes.current {
            route.references.note_start(len, backlog, os::now());
        }
    }

    /// The first cell of a request has been written.
    #[inline(always)]
    fn note_cell(&mut self, host: &QpHost, is_one_sided: bool, outstanding: u64) {
        self.last_was_one_sided = is_one_sided;
        if is_one_sided {
            self.last_was_of_stream = outstanding >= STREAM;
        }
        host.meter.count_promoted(Queue::Send, 1);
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
        if len >= Transmitter::LARGE
            && choose_at_random(host.links.env.settings.promote) == Some(false)
        {
            return None;
        }
        let mut tx = Transmitter::new(&host.links, routes, core, &host.meter);
        if core.sq.completed() < number {
            return (self.last_was_one_sided && tx.prefers_direct(len)).then_some(Step::Waits);
        }
        let shortcut = Shortcut { writes, local, remote, len, psn: self.first, idle: true };
        if self.mapped.as_ref().is_some_and(MappedRoute::is_revoked) {
            self.mapped = None;
            self.direct_streak.1.note_heavy_barrier();
        }
        if !tx.shortcut(&shortcut) {
            return None;
        }
        let (key, streak) = &mut self.direct_streak;
        if std::mem::replace(key, remote.rkey) != remote.rkey {
            streak.restart();
        }
        if streak.lengthen(1) {
            streak.restart();
            self.mapped = tx.open_mapped(&shortcut).or(self.mapped.take());
        }
        Some(self.skip(core, host, number))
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
        self.catch_up(core, host, &mut NoPoll)?;
        Ok(if self.ring.progress().cells == before { Step::Waits } else { Step::Advanced(0) })
    }

    /// Begins the next request of the send queue, which takes `psns`.
    fn start(&mut self, core: &mut Core, psns: u32) {
        let number = core.sq.started();
        let is_signaled = core.is_signaled(core.sq.wqe(number).flags);
        self.assign(core.sq.wqe_mut(number), (number, is_signaled), psns);
        core.sq.start();
    }

    #[inline(always)]
    fn assign(&mut self, wqe: &mut Wqe, (number, is_signaled): (u64, bool), psns: u32) {
        (wqe.first_sequence, wqe.sequence_count) = (self.assigned.get(), psns);
        self.assigned += psns;
        if is_signaled {
            self.await_request(number);
        }
    }

    /// The request has been carried out with no cell, and completes in its turn.
    fn skip(&mut self, core: &mut Core, host: &QpHost, number: u64) -> Step {
        self.start(core, 0);
        if core.sq.completed() == number {
            core.complete_send(host);
            self.note_awaited(core);
        }
        Step::Advanced(0)
    }

    #[inline(never)]
    fn catch_up(
        &mut self,
        core: &mut Core,
        host: &QpHost,
        poll: &mut impl Poll,
    ) -> Result<(), Unusual> {
        self.ring.refresh();
        self.take_progress(core, host, poll)
    }

    /// Acts on the progress that was last read.
    #[inline(always)]
    pub fn take_progress(
        &mut self,
        core: &mut Core,
        host: &QpHost,
        poll: &mut impl Poll,
    ) -> Result<(), Unusual> {
        if !self.fetches.is_empty() {
            self.take_responses(core, host, poll)?;
        }
        self.complete_before(core, host, poll, self.ring.progress().psn);
        if let Some(peer) = self.peer.as_ref().filter(|_| self.ring.progress().has_offered) {
            take_share(&self.ring, peer, core, host);
        }
        if self.is_finished(core) { Err(Unusual) } else { Ok(()) }
    }

    #[inline(never)]
    fn take_responses(
        &mut self,
        core: &mut Core,
        host: &QpHost,
        poll: &mut impl Poll,
    ) -> Result<(), Unusual> {
        while let Some(&Fetch { response, number, offset }) = self.fetches.front()
            && let Some(data) = self.ring.response(&response)
        {
            if let Some(next) = self.fetches.get(1)
                && data.len() >= ReadAhead::SHORTEST as usize
            {
                let next = self.ring.response(&next.response);
                self.read_ahead.step((data.len() as u32, self.ring.lap()), next);
            }
            // An atomic's result is shorter than its operands.
            let wqe = core.sq.wqe(number);
            let data = data.slice(0..data.len().min(wqe.len as usize));
            if core.sq.buffers(number).scatter(host, offset, data).is_err() {
                self.complete_before(core, host, poll, Psn::new(wqe.first_sequence));
                core.fail_send(host, Status::LocalProtection);
                return Err(Unusual);
            }
            self.fetches.pop_front();
        }
        Ok(())
    }

    /// A request from the peer says that its responder expects `psn`.
    #[inline(always)]
    pub fn take_ack(
        &mut self,
        core: &mut Core,
        host: &QpHost,
        poll: &mut impl Poll,
        psn: Psn,
    ) -> Result<(), Unusual> {
        // Until it has taken a cell, the peer may not have accepted the ring.
        if self.ring.progress().cells == 0 || !self.fetches.is_empty() {
            self.catch_up(core, host, poll)?;
            if self.ring.progress().cells == 0 {
                return Ok(());
            }
        }
        self.complete_before(core, host, poll, psn);
        Ok(())
    }

    /// Completes the requests that end before `psn`, if they are written and have their responses.
    #[inline(always)]
    fn complete_before(&mut self, core: &mut Core, host: &QpHost, poll: &mut impl Poll, psn: Psn) {
        // A program that waits for each request needs no loop, and is the one that minds its cost.
        let next = core.sq.completed() + 1;
        if psn == self.assigned
            && next == core.sq.posted()
            && !self.has_more(core)
            && self.fetches.is_empty()
        {
            self.oldest = psn;
            self.ring.set_awaited(self.is_closing);
            return complete_to_poll(core, (host, poll), next, |_| true);
        }
        let written = core.sq.started() - u64::from(self.offset > 0);
        let end = self.fetches.front().map_or(written, |fetch| fetch.number);
        let is_news = psn.since(self.oldest) <= self.assigned.since(self.oldest);
        let mut acknowledged = if is_news { psn.since(self.oldest) } else { 0 };
        let before = acknowledged;
        let is_done = |wqe: &Wqe| {
            acknowledged.checked_sub(wqe.sequence_count).map(|left| acknowledged = left).is_some()
        };
        complete_to_poll(core, (host, poll), end, is_done);
        self.oldest += before - acknowledged;
        self.note_awaited(core);
    }

    #[inline]
    fn note_awaited(&self, core: &Core) {
        let waits = self.has_more(core) || self.is_closing;
        self.ring.set_awaited(waits || core.sq.completed() < self.awaited);
    }
}
