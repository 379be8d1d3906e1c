//! Carrying out what a peer asks for: filling receives, and one-sided access under an R_Key.

use std::ops::Range;
use std::sync::atomic::{Ordering, fence};

use softverbs_volatile::{VolatileSlice, VolatileSliceMut};
use softverbs_wire::Qpn;
use softverbs_wire::roce::{AtomicOp, Extra, Feth, GRH_LEN};

use super::{
    Access, Completion, Core, Counter, Host, KeyError, Memory, Network, Opcode, PdId, Place,
    QpType, Queue, RecvQueue, Remote, Status, work,
};
use crate::explain::{Cause, KeyFault};
use crate::time::Time;

const WORD: usize = 8;
/// How often to work out an atomic's result ahead of its store, if the word keeps changing.
const ATOMIC_ATTEMPTS: u32 = 4;

/// Why arriving bytes were not placed in a receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PlaceError {
    TooLong,
    Key(KeyError),
}

/// A message that has arrived whole and used up a receive.
#[derive(Clone, Copy, Debug)]
pub struct Delivery {
    pub opcode: Opcode,
    pub len: u32,
    pub extra: Extra,
    pub solicited: bool,
    pub src_qp: Qpn,
    pub network: Option<Network>,
}

impl Core {
    /// Makes sure that the QP holds a receive. One left over from an abandoned message is used again.
    #[inline(always)]
    pub fn claim_receive(&mut self, host: &impl Host) -> bool {
        if host.injects_faults() { self.claim_amid_faults(host) } else { self.claim(host) }
    }

    #[cold]
    fn claim_amid_faults(&mut self, host: &impl Host) -> bool {
        if !self.holds_receive && !host.withholds_receive(self) && self.claim(host) {
            host.on_receive_taken(self);
        }
        self.holds_receive
    }

    #[inline(always)]
    fn claim(&mut self, host: &impl Host) -> bool {
        self.holds_receive = self.holds_receive
            || if self.spec().uses_srq {
                host.take_shared_receive(&mut self.receive)
            } else {
                self.rq.take(&mut self.receive)
            };
        self.holds_receive
    }

    /// Places part of a message in the claimed receive.
    #[inline(always)]
    pub fn fill_receive(
        &self,
        host: &impl Host,
        offset: u32,
        data: VolatileSlice<'_>,
    ) -> Result<(), PlaceError> {
        self.fill_receive_with(
            host,
            (offset, data.len()),
            #[inline(always)]
            |place, range| host.write(place, data.slice(range)),
        )
    }

    /// Like [`Self::fill_receive`]. `fill` gets each piece's place, and its range within the `len` bytes.
    #[inline(always)]
    pub fn fill_receive_with(
        &self,
        host: &impl Host,
        (offset, len): (u32, usize),
        fill: impl FnMut(&Place, Range<usize>) -> Result<(), KeyError>,
    ) -> Result<(), PlaceError> {
        debug_assert!(self.holds_receive);
        let room = work::total_len(self.receive.sges()).min(work::MAX_MESSAGE.into());
        let end = u64::from(offset) + len as u64;
        if end > room {
            host.blame(match self.spec().kind {
                QpType::Ud => Cause::DatagramTooLong { len: len as u32, room },
                _ => Cause::ReceiveTooShort { len: end, room },
            });
            return Err(PlaceError::TooLong);
        }
        work::pieces(
            self.receive.sges(),
            (self.receive.pd, Access::LOCAL_WRITE),
            (offset as usize, len),
            fill,
        )
        .map_err(PlaceError::Key)
    }

    /// Completes the claimed receive.
    #[inline]
    pub fn deliver(&mut self, host: &impl Host, delivery: &Delivery) {
        host.complete(Queue::Receive, &self.finish_receive(host, delivery));
    }

    /// Like [`Self::deliver`], for a caller that passes on the completion itself.
    #[inline(always)]
    pub fn finish_receive(&mut self, host: &impl Host, delivery: &Delivery) -> Completion {
        debug_assert!(self.holds_receive);
        self.holds_receive = false;
        self.receive_completion(host, self.receive.wr_id, delivery)
    }

    /// The QP's own receives, unless it holds one that comes before them.
    #[inline(always)]
    pub fn own_receives(&mut self) -> Option<&mut RecvQueue> {
        (!self.holds_receive).then_some(&mut self.rq)
    }

    /// Counts a message that has used up a receive, and returns the completion.
    #[inline(always)]
    pub fn receive_completion(
        &self,
        host: &impl Host,
        wr_id: u64,
        delivery: &Delivery,
    ) -> Completion {
        host.add(Counter::Receives, 1);
        if delivery.opcode == Opcode::Receive {
            let grh = if delivery.network.is_some() { GRH_LEN as u32 } else { 0 };
            host.count(Queue::Receive, 1, (delivery.len - grh).into());
        }
        Completion {
            wr_id,
            status: Status::Success,
            opcode: delivery.opcode,
            byte_len: delivery.len,
            extra: delivery.extra,
            qp: self.spec().qpn,
            src_qp: delivery.src_qp,
            network: delivery.network,
            origin: self.membership.origin,
            solicited: delivery.solicited,
            time: Time::default(),
        }
    }

    /// The one-sided operations that the QP itself allows, whatever the key.
    #[inline]
    pub fn serves(&self) -> Access {
        let fetching = Access::REMOTE_READ | Access::REMOTE_ATOMIC;
        match self.attr().max_dest_rd_atomic {
            0 => self.attr().access.difference(fetching),
            _ => self.attr().access,
        }
    }

    /// Checks a whole one-sided request. An empty one names no memory (IBTA C9-88).
    #[inline]
    pub fn check_remote(
        &self,
        host: &impl Host,
        at: Remote,
        len: u32,
        needs: Access,
    ) -> Result<(), KeyError> {
        if len == 0 { Ok(()) } else { host.check(&self.place(at, needs), len.into()) }
    }

    /// See [`Memory::is_private`](super::Memory::is_private).
    #[inline]
    pub fn is_private(&self, host: &impl Host, at: Remote, len: u32, needs: Access) -> bool {
        host.is_private(&self.place(at, needs), len.into())
    }

    /// The word that an atomic would find, if it is in private memory.
    #[inline(always)]
    fn peek_private(&self, memory: &impl Memory, at: Remote) -> Option<u64> {
        let (place, mut word) = (self.place(at, Access::REMOTE_ATOMIC), [0; WORD]);
        let is_private =
            at.addr.is_multiple_of(WORD as u64) && memory.is_private(&place, WORD as u64);
        (is_private && memory.read(&place, word.as_mut_slice().into()).is_ok())
            .then(|| u64::from_ne_bytes(word))
    }

    #[inline]
    pub fn serve_read(
        &self,
        host: &impl Host,
        at: Remote,
        into: VolatileSliceMut<'_>,
    ) -> Result<(), KeyError> {
        Self::serve_read_in(host, self.spec().pd, at, into)
    }

    /// For a Read that was admitted under `pd`. An XRC receive QP may have acted for other SRQs since.
    #[inline]
    pub fn serve_read_in(
        host: &impl Host,
        pd: PdId,
        at: Remote,
        into: VolatileSliceMut<'_>,
    ) -> Result<(), KeyError> {
        let place = Place { pd, key: at.rkey, addr: at.addr, needs: Access::REMOTE_READ };
        match into.len() {
            0 => Ok(()),
            len => host.read(&place, into).map(|()| host.add(Counter::BytesServed, len as u64)),
        }
    }

    pub fn serve_atomic_write(
        &self,
        host: &impl Host,
        at: Remote,
        word: [u8; WORD],
    ) -> Result<(), KeyError> {
        self.check_aligned(host, at, Access::REMOTE_WRITE)?;
        host.write(&self.place(at, Access::REMOTE_WRITE), word[..].into())
    }

    /// Writes are placed as they arrive, so a barrier is all that is left to do.
    pub fn serve_flush(
        &self,
        host: &impl Host,
        (at, len): (Remote, u32),
        feth: Feth,
    ) -> Result<(), KeyError> {
        fence(Ordering::SeqCst);
        if !feth.whole_region {
            return self.check_remote(host, at, len, Access::to_flush(feth));
        }
        // The range is checked last, and does not count here.
        match host.check(&self.place(at, Access::to_flush(feth)), 0) {
            Err(KeyError::Bounds) => Ok(()),
            verdict => verdict,
        }
    }

    pub fn serve_atomic(
        &self,
        host: &impl Host,
        at: Remote,
        op: AtomicOp,
    ) -> Result<u64, KeyError> {
        self.check_aligned(host, at, Access::REMOTE_ATOMIC)?;
        host.atomic(&self.place(at, Access::REMOTE_ATOMIC), op)
    }

    /// Like [`Self::serve_atomic`], for a transport that records the response in case the process
    /// ends. `record` gets the word's old value, or `None` to take that back. For the record to come
    /// first, a word in private memory is read, and then replaced only if it is still the same.
    pub fn serve_recorded_atomic(
        &self,
        host: &impl Host,
        (at, op): (Remote, AtomicOp),
        mut record: impl FnMut(Option<u64>),
    ) -> Result<u64, KeyError> {
        let attempt = |_| self.attempt_recorded_atomic(host, (at, op), &mut record).transpose();
        (0..ATOMIC_ATTEMPTS).find_map(attempt).unwrap_or_else(|| {
            self.serve_atomic(host, at, op).inspect(|&original| record(Some(original)))
        })
    }

    /// Returns `None`, having changed nothing, unless the word is private and stays the same meanwhile.
    #[inline(always)]
    pub fn attempt_recorded_atomic(
        &self,
        memory: &impl Memory,
        (at, op): (Remote, AtomicOp),
        mut record: impl FnMut(Option<u64>),
    ) -> Result<Option<u64>, KeyError> {
        let Some(compare) = self.peek_private(memory, at) else { return Ok(None) };
        record(Some(compare));
        let replace = AtomicOp::CompareSwap { compare, swap: op.apply(compare) };
        let outcome = memory.atomic(&self.place(at, Access::REMOTE_ATOMIC), replace);
        if outcome != Ok(compare) {
            record(None);
        }
        outcome.map(|original| (original == compare).then_some(original))
    }

    pub fn check_aligned(
        &self,
        host: &impl Host,
        at: Remote,
        needs: Access,
    ) -> Result<(), KeyError> {
        if at.addr.is_multiple_of(WORD as u64) {
            return Ok(());
        }
        let fault = KeyFault::new(KeyError::Misaligned, &self.place(at, needs), WORD as u64);
        host.blame(Cause::Key { fault });
        Err(fault.error)
    }

    /// What a one-sided request that `needs` these rights asks for.
    #[inline]
    pub fn place(&self, at: Remote, needs: Access) -> Place {
        Place { pd: self.spec().pd, key: at.rkey, addr: at.addr, needs }
    }
}

/// How far an arriving Write has got.
///
/// Packets may end inside an aligned word. Those bytes are held back until the next packet, so
/// that a program which polls on the word never sees half of it.
#[derive(Clone, Copy, Debug)]
pub struct WriteCursor {
    /// Where the first byte that is not yet placed goes.
    at: Remote,
    held: [u8; WORD],
    held_len: u8,
}

impl WriteCursor {
    pub const fn new(at: Remote) -> Self {
        Self { at, held: [0; WORD], held_len: 0 }
    }

    /// Where the next packet's first byte belongs.
    pub const fn next(&self) -> Remote {
        Remote { addr: self.at.addr.wrapping_add(self.held_len as u64), rkey: self.at.rkey }
    }

    #[inline(always)]
    pub fn write(
        &mut self,
        core: &Core,
        host: &impl Host,
        mut data: VolatileSlice<'_>,
        ends: bool,
    ) -> Result<(), KeyError> {
        if self.held_len > 0 {
            let to_boundary = (self.next().addr.wrapping_neg() % WORD as u64) as usize;
            let (rest_of_word, after) = data.split_at(to_boundary.min(data.len()));
            self.hold(rest_of_word);
            if rest_of_word.len() < to_boundary && !ends {
                return Ok(());
            }
            let (word, len) = (self.held, std::mem::take(&mut self.held_len));
            self.store(core, host, word[..len.into()].into())?;
            data = after;
        }
        let end = self.at.addr.wrapping_add(data.len() as u64);
        let partial = if ends { 0 } else { (end % WORD as u64) as usize };
        let (whole, partial) = data.split_at(data.len().saturating_sub(partial));
        self.store(core, host, whole)?;
        self.hold(partial);
        host.count(Queue::Receive, ends.into(), 0);
        Ok(())
    }

    #[inline(always)]
    fn hold(&mut self, bytes: VolatileSlice<'_>) {
        if !bytes.is_empty() {
            bytes.copy_to(&mut self.held[self.held_len.into()..][..bytes.len()]);
            self.held_len += bytes.len() as u8;
        }
    }

    #[inline(always)]
    fn store(
        &mut self,
        core: &Core,
        host: &impl Host,
        data: VolatileSlice<'_>,
    ) -> Result<(), KeyError> {
        if !data.is_empty() {
            host.write(&core.place(self.at, Access::REMOTE_WRITE), data)?;
            host.count(Queue::Receive, 0, data.len() as u64);
            self.at.addr = self.at.addr.wrapping_add(data.len() as u64);
        }
        Ok(())
    }
}
