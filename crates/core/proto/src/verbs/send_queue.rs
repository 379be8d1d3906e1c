//! The send queue: requests from posting until their slots are free again.

use std::collections::TryReserveError;

use softverbs_volatile::{VolatileSlice, VolatileSliceMut};
use softverbs_wire::Srqn;

use super::slots::{Rows, Slots};
use super::work::{self, MAX_MESSAGE};
use super::{
    Access, Data, KeyError, Memory, Opcode, Operation, PdId, PostError, QpCaps, SendFlags,
    SendRequest, Sge, Status,
};
use crate::explain::Request;

/// A posted send request.
#[derive(Clone, Copy, Debug)]
pub struct Wqe {
    pub wr_id: u64,
    pub operation: Operation,
    /// That of the operation.
    pub(super) opcode: Opcode,
    pub flags: SendFlags,
    pub len: u32,
    /// The SRQ that an XRC request names.
    pub srq: Srqn,
    /// The transport's note of where the request lies in its sequence.
    pub first_sequence: u32,
    pub sequence_count: u32,
    /// A local error. It is reported once all earlier requests have completed.
    pub failure: Option<Status>,
    /// The failure is an injected one.
    pub is_injected: bool,
    data: Stored,
    /// Its entry, if it has [one](Stored::One).
    only: Sge,
    /// The position of its completion in the CQ.
    ticket: Option<u64>,
}

/// Where a request's data is listed, or lies.
#[derive(Clone, Copy, Debug, Default)]
enum Stored {
    One,
    /// This many of the queue's entries.
    Several(u8),
    #[default]
    Inline,
}

impl Default for Wqe {
    #[inline(always)]
    fn default() -> Self {
        let (wr_id, flags, len, srq, first_sequence, sequence_count) = Default::default();
        let (failure, is_injected, data, only, ticket) = Default::default();
        let operation = Operation::Send { immediate: None };
        Self {
            wr_id,
            operation,
            opcode: operation.opcode(),
            flags,
            len,
            srq,
            first_sequence,
            sequence_count,
            failure,
            is_injected,
            data,
            only,
            ticket,
        }
    }
}

impl Wqe {
    pub const fn request(&self) -> Request {
        Request { wr_id: self.wr_id, opcode: self.opcode, len: self.len }
    }
}

/// The local memory of a posted request.
#[derive(Clone, Copy, Debug)]
pub enum Buffers<'a> {
    Registered {
        pd: PdId,
        sges: &'a [Sge],
    },
    Inline(&'a [u8]),
    /// Inline data that has not been stored yet, in several pieces.
    InlineParts(&'a [&'a [u8]]),
}

impl<'a> Buffers<'a> {
    /// Those of a request that has not been posted.
    #[inline(always)]
    pub fn of(request: &SendRequest<'a>, pd: PdId) -> Self {
        match request.data {
            Data::Registered(sges) => Self::Registered { pd, sges },
            Data::Inline(&[data]) => Self::Inline(data),
            Data::Inline(parts) => Self::InlineParts(parts),
        }
    }

    /// Checks every key, so that a request fails before any of it is carried out.
    #[inline(always)]
    pub fn check(&self, memory: &impl Memory, needs: Access) -> Result<(), KeyError> {
        match *self {
            Self::Registered { pd, sges } => work::check(memory, pd, sges, needs),
            Self::Inline(_) | Self::InlineParts(_) => Ok(()),
        }
    }

    #[inline(always)]
    pub fn gather(
        &self,
        memory: &impl Memory,
        offset: u32,
        mut into: VolatileSliceMut<'_>,
    ) -> Result<(), KeyError> {
        match *self {
            Self::Registered { pd, sges } => work::gather(memory, pd, sges, offset, into),
            Self::Inline(data) => {
                into.copy_from_short(&data[offset as usize..][..into.len()]);
                Ok(())
            }
            Self::InlineParts(parts) => {
                debug_assert_eq!(offset, 0, "a request that is not stored goes whole");
                join(parts, into);
                Ok(())
            }
        }
    }

    #[inline]
    pub fn scatter(
        &self,
        memory: &impl Memory,
        offset: u32,
        data: VolatileSlice<'_>,
    ) -> Result<(), KeyError> {
        match *self {
            Self::Registered { pd, sges } => work::scatter(memory, pd, sges, offset, data),
            Self::Inline(_) | Self::InlineParts(_) => Err(KeyError::Rights),
        }
    }
}

/// Requests are numbered from 0 in posting order: `freed <= completed <= started <= posted`.
#[derive(Debug)]
pub struct SendQueue {
    pd: PdId,
    caps: QpCaps,
    wqes: Slots<Wqe>,
    sges: Rows<Sge>,
    inline: Rows<u8>,
    freed: u64,
    completed: u64,
    started: u64,
    posted: u64,
}

impl SendQueue {
    pub(super) fn new(pd: PdId, caps: QpCaps) -> Result<Self, TryReserveError> {
        let wqes = Slots::new(caps.max_send_wr)?;
        Ok(Self {
            pd,
            caps,
            sges: Rows::new(wqes.count(), caps.max_send_sge)?,
            inline: Rows::new(wqes.count(), caps.max_inline_data)?,
            wqes,
            freed: 0,
            completed: 0,
            started: 0,
            posted: 0,
        })
    }

    /// The number of the oldest request that has not completed.
    pub const fn completed(&self) -> u64 {
        self.completed
    }

    /// The number of the oldest request that the transport has not begun.
    pub const fn started(&self) -> u64 {
        self.started
    }

    pub const fn posted(&self) -> u64 {
        self.posted
    }

    #[inline]
    pub fn wqe(&self, number: u64) -> &Wqe {
        &self.wqes[number]
    }

    #[inline]
    pub fn wqe_mut(&mut self, number: u64) -> &mut Wqe {
        &mut self.wqes[number]
    }

    #[inline(always)]
    pub fn buffers(&self, number: u64) -> Buffers<'_> {
        let (wqe, position) = (self.wqe(number), self.wqes.position(number));
        match wqe.data {
            Stored::One => {
                Buffers::Registered { pd: self.pd, sges: std::slice::from_ref(&wqe.only) }
            }
            Stored::Several(count) => {
                Buffers::Registered { pd: self.pd, sges: self.sges.get(position, count.into()) }
            }
            Stored::Inline => Buffers::Inline(self.inline.get(position, wqe.len as usize)),
        }
    }

    /// Marks the oldest waiting request as begun.
    #[inline]
    pub fn start(&mut self) {
        debug_assert!(self.started < self.posted);
        self.started += 1;
    }

    /// Takes back the requests from `number` on, which the transport has not seen.
    pub fn withdraw(&mut self, number: u64) {
        self.posted = number.clamp(self.started, self.posted);
    }

    /// `polled` says how far the send CQ has been polled; it is asked only if the queue seems full.
    #[inline(always)]
    pub(super) fn push(
        &mut self,
        request: &SendRequest<'_>,
        srq: Srqn,
        polled: impl FnOnce() -> u64,
    ) -> Result<(), PostError> {
        if !self.makes_room(polled) {
            return Err(PostError::Full { depth: self.caps.max_send_wr });
        }
        let (len, fits) = self.measure(request)?;
        let wqe = self.store(request, len.min(MAX_MESSAGE.into()) as u32);
        (wqe.srq, wqe.failure) = (srq, (!fits).then_some(Status::LocalLength));
        (wqe.first_sequence, wqe.sequence_count) = (0, 0);
        Ok(())
    }

    /// The length of a request that a transport may begin before it is [stored](Self::push_started):
    /// one that is sure to be taken, and has nothing waiting ahead of it.
    #[inline(always)]
    pub fn admit_started(
        &mut self,
        request: &SendRequest<'_>,
        polled: impl FnOnce() -> u64,
    ) -> Option<u32> {
        let Ok((len, true)) = self.measure(request) else { return None };
        (self.started == self.posted && self.makes_room(polled)).then_some(len as u32)
    }

    /// Stores a request that [`Self::admit_started`] has measured, as begun. The transport must
    /// note where it lies in its sequence.
    #[inline(always)]
    pub fn push_started(&mut self, request: &SendRequest<'_>, len: u32) -> &mut Wqe {
        self.started += 1;
        self.store(request, len)
    }

    #[inline(always)]
    fn makes_room(&mut self, polled: impl FnOnce() -> u64) -> bool {
        self.posted - self.freed != u64::from(self.caps.max_send_wr) || self.free_slots(polled())
    }

    /// The request's length, and whether that suits its operation.
    #[inline(always)]
    fn measure(&self, request: &SendRequest<'_>) -> Result<(u64, bool), PostError> {
        let QpCaps { max_send_sge, max_inline_data, .. } = self.caps;
        let len = match request.data {
            Data::Registered(sges) if sges.len() > max_send_sge as usize => {
                return Err(PostError::TooManySges { given: sges.len(), max: max_send_sge });
            }
            Data::Registered(sges) => work::total_len(sges),
            Data::Inline(_) if request.operation.fetches() => return Err(PostError::InlineSink),
            Data::Inline(parts) => {
                let given = parts.iter().fold(0, |sum: usize, part| sum.saturating_add(part.len()));
                if given > max_inline_data as usize {
                    return Err(PostError::InlineTooLong { given, max: max_inline_data });
                }
                given as u64
            }
        };
        Ok(match request.operation {
            Operation::Atomic { .. } => (8, len >= 8),
            Operation::AtomicWrite { .. } | Operation::Flush { .. } | Operation::Local(_) => {
                (0, true)
            }
            _ => (len, len <= MAX_MESSAGE.into()),
        })
    }

    #[inline(always)]
    fn store(&mut self, request: &SendRequest<'_>, len: u32) -> &mut Wqe {
        let (number, position) = (self.posted, self.wqes.position(self.posted));
        let data = match request.data {
            Data::Registered([_]) => Stored::One,
            Data::Registered(sges) => {
                self.sges.take_into_use(position, sges.len()).copy_from_slice(sges);
                Stored::Several(sges.len() as u8)
            }
            Data::Inline(parts) => {
                let len = parts.iter().map(|part| part.len()).sum();
                join(parts, self.inline.take_into_use(position, len).into());
                Stored::Inline
            }
        };
        self.posted = number + 1;
        let &SendRequest { wr_id, operation, flags, .. } = request;
        let wqe = self.wqes.take_into_use(number);
        (wqe.wr_id, wqe.operation, wqe.flags, wqe.len) = (wr_id, operation, flags, len);
        wqe.opcode = operation.opcode();
        (wqe.failure, wqe.is_injected, wqe.data, wqe.ticket) = (None, false, data, None);
        // Copying the entry whole would load what was just stored in parts, which stalls the processor.
        if let Data::Registered(&[Sge { addr, len, lkey }]) = request.data {
            (wqe.only.addr, wqe.only.len, wqe.only.lkey) = (addr, len, lkey);
        }
        wqe
    }

    /// A slot is free once its completion, or a later one, has been polled (IBTA 10.8.6).
    #[inline]
    fn first_held(&self, polled: u64) -> u64 {
        let mut first = self.freed;
        for number in self.freed..self.completed {
            match self.wqe(number).ticket {
                Some(ticket) if ticket < polled => first = number + 1,
                Some(_) => break,
                None => {}
            }
        }
        first
    }

    #[cold]
    fn free_slots(&mut self, polled: u64) -> bool {
        let first = self.first_held(polled);
        std::mem::replace(&mut self.freed, first) != first
    }

    /// The slots that a request could not take.
    pub(super) fn used(&self, polled: u64) -> u32 {
        (self.posted - self.first_held(polled)) as u32
    }

    /// Whether the queue is full for good, since none of its requests is signalled.
    pub fn is_jammed(&self) -> bool {
        let depth = u64::from(self.caps.max_send_wr);
        let mut held = self.posted.saturating_sub(depth)..self.posted;
        self.posted - self.freed == depth
            && held.all(|number| !self.wqe(number).flags.contains(SendFlags::SIGNALED))
    }

    /// Retires the requests up to `number`, whose completion lies at `ticket` in the CQ, or else has
    /// been polled already.
    #[inline(always)]
    pub(super) fn retire(&mut self, number: u64, ticket: Option<u64>) {
        self.retire_before(number + 1);
        match ticket {
            Some(_) => self.wqe_mut(number).ticket = ticket,
            None => self.freed = self.completed,
        }
    }

    /// Retires requests that have no completion.
    #[inline(always)]
    pub(super) fn retire_before(&mut self, number: u64) {
        (self.completed, self.started) = (number, self.started.max(number));
    }

    pub(super) fn clear(&mut self) {
        (self.freed, self.completed, self.started) = (self.posted, self.posted, self.posted);
    }
}

#[inline(always)]
fn join(parts: &[&[u8]], mut into: VolatileSliceMut<'_>) {
    let mut done = 0;
    for part in parts {
        into.slice(done..done + part.len()).copy_from_short(part);
        done += part.len();
    }
}
