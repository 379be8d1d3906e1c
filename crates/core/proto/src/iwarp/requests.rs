//! Our own requests: cutting them into segments, and taking the responses to Reads and atomics.

use std::collections::VecDeque;

use softverbs_wire::Key;
use softverbs_wire::iwarp::{
    AtomicRequest, AtomicResponse, Buffer, Cause, Header, Opcode, ReadRequest, Rtr,
};
use softverbs_wire::roce::AtomicOp;

use super::buffers::{SEGMENT, SendBuffer};
use crate::verbs::{
    Access, Buffers, Core, Host, KeyError, Operation, Remote, SendFlags, Status, Wqe,
};

/// Names no memory. Some adapters treat STag 0 specially even in an empty message.
const NOWHERE: Remote = Remote { addr: 0, rkey: Key(1) };

/// A Read or an atomic that awaits its response.
#[derive(Clone, Copy, Debug)]
struct Fetch {
    /// `None` for the ready-to-receive message.
    number: Option<u64>,
    msn: u32,
    /// The name that a Read's response goes by. The bytes are scattered by their offset from it, so
    /// the sink may have many entries and is never open to the peer's Writes.
    sink: Option<Remote>,
    len: u32,
    received: u32,
}

/// In request numbers, `completed <= sent <= framed <= started`.
#[derive(Debug, Default)]
pub(super) struct Requests {
    /// TCP has taken all earlier requests.
    sent: u64,
    /// All earlier requests have been put in the outbox, and `offset` bytes of this one.
    framed: u64,
    offset: u32,
    /// What the outbox's total will be once TCP has each request from `sent` up to `framed`.
    ends: VecDeque<usize>,
    /// The last MSN used in each queue.
    send_msn: u32,
    request_msn: u32,
    fetches: VecDeque<Fetch>,
}

fn next(msn: &mut u32) -> u32 {
    *msn = msn.wrapping_add(1);
    *msn
}

impl Requests {
    pub fn new(core: &Core) -> Self {
        let (first, depth) = (core.sq.started(), core.attr().max_rd_atomic.max(1));
        let fetches = VecDeque::with_capacity(depth.into());
        Self { sent: first, framed: first, fetches, ..Self::default() }
    }

    pub fn frame_rtr(&mut self, outbox: &mut SendBuffer, rtr: Rtr) {
        if rtr == Rtr::WRITE {
            outbox.push(Header::tagged(Opcode::Write, NOWHERE.rkey, NOWHERE.addr, true), &[]);
        } else if rtr == Rtr::READ {
            self.frame_read(outbox, None, NOWHERE, NOWHERE, 0);
        } else if rtr == Rtr::SEND {
            outbox.push(Header::untagged(Opcode::Send, next(&mut self.send_msn), 0, true), &[]);
        }
    }

    pub const fn is_mid_message(&self) -> bool {
        self.offset > 0
    }

    /// Frames the next segment, if one may go now.
    #[inline]
    pub fn frame(&mut self, core: &mut Core, host: &impl Host, outbox: &mut SendBuffer) -> bool {
        if self.framed == core.sq.started() && !self.start(core, host) {
            return false;
        }
        let (wqe, buffers) = (core.sq.wqe(self.framed), core.sq.buffers(self.framed));
        if wqe.failure.is_some() {
            return false;
        }
        let ended = match wqe.operation {
            Operation::Read { from } => {
                self.frame_read(outbox, Some(self.framed), from, sink_of(buffers), wqe.len);
                Ok(true)
            }
            Operation::Atomic { at, op } => {
                self.frame_atomic(outbox, at, op);
                Ok(true)
            }
            Operation::Local(_) => Ok(true),
            _ => self.frame_data(host, outbox, wqe, buffers),
        };
        match ended {
            Ok(true) => {
                (self.framed, self.offset) = (self.framed + 1, 0);
                self.ends.push_back(outbox.total().wrapping_add(outbox.unsent().len()));
            }
            Ok(false) => {}
            Err(_) => core.sq.wqe_mut(self.framed).failure = Some(Status::LocalProtection),
        }
        ended.is_ok()
    }

    #[inline]
    fn start(&self, core: &mut Core, host: &impl Host) -> bool {
        let Some(number) = core.startable() else { return false };
        let (wqe, depth) = (core.sq.wqe(number), usize::from(core.attr().max_rd_atomic));
        let fetches = wqe.operation.fetches();
        if (wqe.flags.contains(SendFlags::FENCE) && !self.fetches.is_empty())
            || (fetches && self.fetches.len() >= depth.max(1))
        {
            return false;
        }
        // A single segment is checked as it is gathered, and a sink when its response comes.
        let checks = !fetches && wqe.len > SEGMENT;
        let failure = if checks && core.sq.buffers(number).check(host, Access::empty()).is_err() {
            Some(Status::LocalProtection)
        } else {
            (fetches && depth == 0).then_some(Status::LocalQpOperation)
        };
        core.sq.wqe_mut(number).failure = wqe.failure.or(failure);
        core.carry_out_locally(host, number);
        core.sq.start();
        true
    }

    /// Frames a segment of a Send or Write, and returns whether it was the last.
    #[inline]
    fn frame_data(
        &mut self,
        host: &impl Host,
        outbox: &mut SendBuffer,
        wqe: &Wqe,
        buffers: Buffers<'_>,
    ) -> Result<bool, KeyError> {
        let (offset, solicited) = (self.offset, wqe.flags.contains(SendFlags::SOLICITED));
        let len = (wqe.len - offset).min(SEGMENT);
        let (last, msn) = (offset + len == wqe.len, self.send_msn.wrapping_add(1));
        let header = match wqe.operation {
            Operation::Write { to, .. } => {
                Header::tagged(Opcode::Write, to.rkey, to.addr.wrapping_add(offset.into()), last)
            }
            Operation::SendInvalidate { rkey } => {
                let buffer = Buffer::Untagged { invalidate: rkey, msn, offset };
                Header { opcode: Opcode::send(solicited, true), last, buffer }
            }
            _ => Header::untagged(Opcode::send(solicited, false), msn, offset, last),
        };
        outbox.push_with(header, len, |into| buffers.gather(host, offset, into.into()))?;
        self.offset += len;
        match wqe.operation {
            _ if !last => {}
            Operation::Write { immediate: None, .. } => {}
            Operation::Write { immediate: Some(immediate), .. } => {
                let opcode = if solicited { Opcode::ImmediateSolicited } else { Opcode::Immediate };
                let header = Header::untagged(opcode, next(&mut self.send_msn), 0, true);
                // The 32 bits of verbs are the first four of the message's eight bytes.
                outbox.push(header, &(u64::from(immediate) << 32).to_be_bytes());
            }
            _ => self.send_msn = msn,
        }
        Ok(last)
    }

    fn frame_read(
        &mut self,
        outbox: &mut SendBuffer,
        number: Option<u64>,
        source: Remote,
        sink: Remote,
        len: u32,
    ) {
        let msn = next(&mut self.request_msn);
        let request = ReadRequest {
            sink_stag: sink.rkey.0.into(),
            sink_offset: sink.addr.into(),
            len: len.into(),
            source_stag: source.rkey.0.into(),
            source_offset: source.addr.into(),
        };
        outbox.push(Header::untagged(Opcode::ReadRequest, msn, 0, true), request.bytes());
        self.fetches.push_back(Fetch { number, msn, sink: Some(sink), len, received: 0 });
    }

    fn frame_atomic(&mut self, outbox: &mut SendBuffer, at: Remote, op: AtomicOp) {
        let msn = next(&mut self.request_msn);
        let (operation, data, mask, compare) = match op {
            AtomicOp::FetchAdd { add } => (AtomicRequest::FETCH_ADD, add, 0, 0),
            AtomicOp::CompareSwap { compare, swap } => {
                (AtomicRequest::COMPARE_SWAP, swap, u64::MAX, compare)
            }
        };
        let request = AtomicRequest {
            operation: operation.into(),
            id: msn.into(),
            stag: at.rkey.0.into(),
            offset: at.addr.into(),
            data: data.into(),
            mask: mask.into(),
            compare: compare.into(),
            compare_mask: u64::MAX.into(),
        };
        outbox.push(Header::untagged(Opcode::AtomicRequest, msn, 0, true), request.bytes());
        let number = Some(self.framed);
        self.fetches.push_back(Fetch { number, msn, sink: None, len: 8, received: 0 });
    }

    /// A request counts as sent even while later ones wait in the outbox, since the peer may take
    /// it and close the connection.
    #[inline]
    pub fn note_sent(&mut self, outbox: &SendBuffer) {
        let is_taken = |end: &mut usize| outbox.total().wrapping_sub(*end).cast_signed() >= 0;
        while self.ends.pop_front_if(is_taken).is_some() {
            self.sent += 1;
        }
    }

    /// Completes, in order, the Sends and Writes that TCP has and the fetches that are answered.
    /// Returns the status of the oldest request if that has failed.
    #[inline]
    pub fn complete(&self, core: &mut Core, host: &impl Host) -> Option<Status> {
        let awaited = self.fetches.iter().find_map(|fetch| fetch.number);
        while core.sq.completed() < self.sent.min(awaited.unwrap_or(u64::MAX)) {
            core.complete_send(host);
        }
        let oldest = core.sq.completed();
        (oldest < core.sq.started()).then(|| core.sq.wqe(oldest).failure).flatten()
    }

    #[inline]
    pub fn on_read_response(
        &mut self,
        core: &mut Core,
        host: &impl Host,
        (at, last): (Remote, bool),
        payload: &[u8],
    ) -> Result<(), Cause> {
        let Some(&Fetch { sink: Some(sink), len, received, .. }) = self.fetches.front() else {
            return Err(Cause::OPCODE);
        };
        let (arrived, left) = (payload.len() as u32, len - received);
        if arrived > 0 && at.rkey != sink.rkey {
            return Err(Cause::TAGGED_STAG);
        }
        let misplaced = arrived > 0 && at.addr != sink.addr.wrapping_add(received.into());
        if misplaced || arrived > left || (last && arrived < left) {
            return Err(Cause::TAGGED_BOUNDS);
        }
        self.place(core, host, payload, last)
    }

    pub fn on_atomic_response(
        &mut self,
        core: &mut Core,
        host: &impl Host,
        payload: &[u8],
    ) -> Result<(), Cause> {
        let Some(&Fetch { sink: None, msn, .. }) = self.fetches.front() else {
            return Err(Cause::OPCODE);
        };
        let response = AtomicResponse::parse(payload).filter(|response| response.id == msn);
        let original = response.ok_or(Cause::STREAM_CATASTROPHIC)?.original.get();
        self.place(core, host, &original.to_ne_bytes(), true)
    }

    /// Adds to what the oldest fetch has received.
    #[inline]
    fn place(
        &mut self,
        core: &mut Core,
        host: &impl Host,
        data: &[u8],
        last: bool,
    ) -> Result<(), Cause> {
        let fetch = &mut self.fetches[0];
        if let Some(number) = fetch.number {
            if core.sq.buffers(number).scatter(host, fetch.received, data.into()).is_err() {
                core.sq.wqe_mut(number).failure = Some(Status::LocalProtection);
                return Err(Cause::RDMAP_CATASTROPHIC);
            }
            // A response shows that its request has left, even if later bytes have not.
            self.sent = self.sent.max(number + 1);
        }
        fetch.received += data.len() as u32;
        if last {
            self.fetches.pop_front();
        }
        Ok(())
    }

    /// Whether the oldest request is a fetch, and the one that the request numbered `msn` is taken
    /// for. siw garbles the number, so one that we have not used counts too.
    pub fn oldest_is_fetch(&self, core: &Core, msn: Option<u32>) -> bool {
        let named = self.fetches.iter().find(|fetch| Some(fetch.msn) == msn);
        named.or(self.fetches.front()).and_then(|fetch| fetch.number) == Some(core.sq.completed())
    }
}

fn sink_of(buffers: Buffers<'_>) -> Remote {
    match buffers {
        Buffers::Registered { sges: [first, ..], .. } if first.len > 0 => {
            Remote { addr: first.addr, rkey: first.lkey }
        }
        _ => NOWHERE,
    }
}
