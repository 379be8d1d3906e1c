//! Posting work requests, which passes their memory from the program to the device.

use std::mem::{self, ManuallyDrop};
use std::slice;

use softverbs_engine::verbs::{self, Data, Remote, SendFlags, SendRequest};

use super::QueuePair;
use crate::backend::{ReceiveBatch, Receiver, SendBatch};
use crate::in_flight::{Attachment, Entry, InFlightTable};
use crate::memory::SgeSpace;
use crate::types::During;
use crate::work::{Marks, PlainWork};
use crate::{Error, Operation, Payload, PostError, ProtectionDomain, Result, Service, Work};

/// Work requests that are posted in place, since moving them would cost more than posting them. One
/// that has been posted is left without its memory.
pub struct Pending<'a, 'b> {
    work: &'a mut [Work<'b>],
    posted: usize,
}

impl<'b> Pending<'_, 'b> {
    /// Lets `post` deal with one piece of work.
    #[inline(always)]
    pub fn one(
        mut work: Work<'b>,
        post: impl FnOnce(&mut Pending<'_, 'b>) -> Result<()>,
    ) -> Result<(), PostError> {
        let outcome = post(&mut Pending { work: slice::from_mut(&mut work), posted: 0 });
        outcome.during("post").map_err(|error| PostError::new(error, work))
    }

    /// Calls `post` until it has dealt with all of `list` or fails, and removes what it posted.
    #[inline]
    pub fn all(
        list: &mut Vec<Work<'b>>,
        mut post: impl FnMut(&mut Pending<'_, 'b>) -> Result<()>,
    ) -> Result<()> {
        let (mut pending, mut outcome) = (Pending { work: list, posted: 0 }, Ok(()));
        while outcome.is_ok() && pending.posted < pending.work.len() {
            outcome = post(&mut pending);
        }
        let posted = pending.posted;
        list.drain(..posted);
        outcome.during("post")
    }

    #[inline(always)]
    fn starts_with_receive(&self) -> bool {
        self.work[self.posted].entry.operation == Operation::Receive
    }

    /// Pushes the next piece, and all that follow it for the same queue.
    #[inline(always)]
    fn push_run(&mut self, mut push: impl FnMut(&mut Work<'b>) -> Result<()>) -> Result<()> {
        let receives = self.starts_with_receive();
        loop {
            push(&mut self.work[self.posted])?;
            self.posted += 1;
            if self.posted == self.work.len() || self.starts_with_receive() != receives {
                return Ok(());
            }
        }
    }

    #[inline]
    pub fn post_receives(
        &mut self,
        queue: Receiver<'_>,
        in_flight: &InFlightTable,
        domain: &ProtectionDomain,
    ) -> Result<()> {
        queue.post(|mut batch| {
            self.push_run(|work| push_receive(&mut batch, in_flight, domain, work))
        })?
    }
}

/// Drops no memory, because that may call the device, and the queue is locked.
#[inline(always)]
fn push_receive(
    batch: &mut ReceiveBatch<'_, '_>,
    in_flight: &InFlightTable,
    domain: &ProtectionDomain,
    Work { entry, .. }: &mut Work<'_>,
) -> Result<()> {
    if entry.operation != Operation::Receive || !matches!(entry.attachment, Attachment::None) {
        return Err(Error::invalid("the work is not a plain receive"));
    }
    let mut room = SgeSpace::new();
    let entries = entry.payload.entries(domain, true, &mut room)?;
    let free_slot = in_flight.any().ok_or_else(|| Error::full(in_flight.depth()))?;
    // SAFETY: the back end lets one thread at a time post to a queue.
    let slot = unsafe { free_slot.fill(entry.take()) };
    // SAFETY: the in-flight table keeps the memory out of reach until the request completes, or the
    // queue is gone, and the outcome is the device's.
    unsafe {
        let outcome = batch.push(slot.wr_id(), entries);
        slot.commit(outcome, entry)
    }
}

/// Moves a payload back to the `place` from which it was taken, and which is therefore empty.
#[inline(always)]
fn put_back(place: &mut Payload, payload: Payload) {
    mem::forget(mem::replace(place, payload));
}

/// Moves the payload of plain work to the next slot, and has `push` give the device the request, with its
/// `wr_id` and whether it is signalled. If that fails, the payload is moved back.
///
/// # Safety
///
/// The caller must be the table's only poster, and `push` return the device's answer.
#[inline(always)]
unsafe fn hand_over(
    in_flight: &InFlightTable,
    (id, operation, is_quiet): (u64, Operation, bool),
    mut payload: Option<&mut Payload>,
    push: impl FnOnce(u64, bool) -> Option<()>,
) -> Option<()> {
    let free_slot = in_flight.next_in_ring()?;
    let taken = payload.as_deref_mut().map(mem::take).unwrap_or_default();
    let entry = Entry { id, operation, is_quiet, payload: taken, attachment: Attachment::None };
    // SAFETY: the caller's promise.
    let slot = unsafe { free_slot.fill(entry) };
    let outcome = push(slot.wr_id(), slot.is_signalled);
    // SAFETY: the caller's promise.
    let refused = unsafe { slot.settle(outcome.is_some()) };
    if let (Some(place), Some(refused)) = (payload, refused) {
        put_back(place, refused.payload);
    }
    outcome
}

impl QueuePair {
    /// Starts a piece of work. Receives complete in the order of posting, and so does other work.
    ///
    /// # Errors
    ///
    /// [`QueueFull`](crate::ErrorKind::QueueFull); or
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if it is not yet connected or lacks the
    /// operation, the memory is of another domain, or the remote range is too short. The error
    /// holds the work.
    #[inline(always)]
    pub fn post(&self, work: Work<'_>) -> Result<(), PostError> {
        // Whatever could drop the work, or move it as it lies, would keep it out of registers.
        let mut work = ManuallyDrop::new(work);
        if self.post_plainly(&mut work).is_some() {
            // That is all that it still holds.
            drop(work.inline.take());
            return Ok(());
        }
        softverbs_os::rarely();
        // SAFETY: it is not used again.
        self.post_any(unsafe { ManuallyDrop::take(&mut work) })
    }

    #[inline(always)]
    fn post_plainly(&self, work: &mut Work<'_>) -> Option<()> {
        let plain = work.as_plain()?;
        match (&work.inline, &mut work.entry.payload) {
            (Some(data), Payload::Empty) => self.post_inline(plain, data),
            (Some(_), _) => None,
            (None, place) => {
                // A reference into the work would keep all of it out of registers.
                let mut payload = mem::take(place);
                let posted = self.post_registered(plain, &mut payload);
                put_back(place, payload);
                posted
            }
        }
    }

    /// Plain Sends, Writes, Reads and receives are the work for which the cost of posting counts most. Each has
    /// code of its own, which gets the work's parts in registers.
    #[inline(always)]
    fn post_inline(&self, work: PlainWork, data: &[u8]) -> Option<()> {
        match work.operation {
            Operation::Send => self.send_inline(work.marks, data),
            Operation::Write => self.write_inline(work.marks, data, work.remote_for(data.len())?),
            _ => None,
        }
    }

    /// The payload stays where it is unless it is posted.
    #[inline(always)]
    fn post_registered(&self, work: PlainWork, payload: &mut Payload) -> Option<()> {
        match (work.operation, &*payload) {
            (Operation::Send | Operation::Write, Payload::Buffer(short))
                if short.len() <= self.inline_limit() =>
            {
                None
            }
            (_, Payload::Empty | Payload::List(_)) => None,
            (Operation::Send, _) => self.send_registered(work.marks, payload),
            (Operation::Write, _) => self.write_registered(&work, payload),
            (Operation::Read, _) => self.read_registered(&work, payload),
            (Operation::Receive, _) => self.receive_registered(work.marks, payload),
            _ => None,
        }
    }

    #[inline(never)]
    fn send_inline(&self, marks: Marks, data: &[u8]) -> Option<()> {
        let send = (Operation::Send, verbs::Operation::Send { immediate: None });
        self.push_plainly(marks, send, (Data::Inline(&[data]), None))
    }

    #[inline(never)]
    fn write_inline(&self, marks: Marks, data: &[u8], to: Remote) -> Option<()> {
        let write = (Operation::Write, verbs::Operation::Write { to, immediate: None });
        self.push_plainly(marks, write, (Data::Inline(&[data]), None))
    }

    #[inline(never)]
    fn send_registered(&self, marks: Marks, payload: &mut Payload) -> Option<()> {
        let send = (Operation::Send, verbs::Operation::Send { immediate: None });
        self.push_plainly(
            marks,
            send,
            (Data::Registered(&[payload.only_entry(&self.domain, false)?]), Some(payload)),
        )
    }

    #[inline(never)]
    fn write_registered(&self, work: &PlainWork, payload: &mut Payload) -> Option<()> {
        let sge = payload.only_entry(&self.domain, false)?;
        let write =
            verbs::Operation::Write { to: work.remote_for(sge.len as usize)?, immediate: None };
        self.push_plainly(
            work.marks,
            (Operation::Write, write),
            (Data::Registered(&[sge]), Some(payload)),
        )
    }

    #[inline(never)]
    fn read_registered(&self, work: &PlainWork, payload: &mut Payload) -> Option<()> {
        let sge = payload.only_entry(&self.domain, false)?;
        let read = verbs::Operation::Read { from: work.remote_for(sge.len as usize)? };
        self.push_plainly(
            work.marks,
            (Operation::Read, read),
            (Data::Registered(&[sge]), Some(payload)),
        )
    }

    #[inline(never)]
    fn receive_registered(&self, (id, ..): Marks, payload: &mut Payload) -> Option<()> {
        let sge = payload.only_entry(&self.domain, true)?;
        self.raw.receive_plainly(
            #[inline(always)]
            |qp| {
                let work = (id, Operation::Receive, false);
                let push = |wr_id, _| qp.push(wr_id, sge);
                // SAFETY: the back end lets one thread at a time post to a queue.
                unsafe { hand_over(&self.queues.receives, work, Some(payload), push) }
            },
        )
    }

    /// `data` is inline, or else lies in `payload`.
    #[inline(always)]
    fn push_plainly(
        &self,
        (id, is_quiet, mut flags): Marks,
        (operation, verb): (Operation, verbs::Operation),
        (data, payload): (Data<'_>, Option<&mut Payload>),
    ) -> Option<()> {
        self.raw.post_plainly(
            #[inline(always)]
            |qp| {
                qp.expect(&verb);
                // SAFETY: the back end lets one thread at a time post to a queue.
                unsafe {
                    hand_over(
                        &self.queues.sends,
                        (id, operation, is_quiet),
                        payload,
                        #[inline(always)]
                        |wr_id, is_signalled| {
                            flags.set(SendFlags::SIGNALED, is_signalled);
                            qp.push(&SendRequest { wr_id, operation: verb, flags, data })
                        },
                    )
                }
            },
        )
    }

    #[inline]
    fn post_any(&self, work: Work<'_>) -> Result<(), PostError> {
        Pending::one(work, |pending| self.post_run(pending))
    }

    /// Starts several pieces of work in order, taking each out of `work`. On softverbs they leave
    /// together, which is faster than posting them one by one.
    ///
    /// # Errors
    ///
    /// Those of [`Self::post`]. The work that was refused, and all after it, stays in `work`.
    pub fn post_all(&self, work: &mut Vec<Work<'_>>) -> Result<()> {
        Pending::all(work, |pending| self.post_run(pending))
    }

    #[inline(always)]
    fn post_run(&self, pending: &mut Pending<'_, '_>) -> Result<()> {
        if !pending.starts_with_receive() {
            self.post_sends(pending)
        } else if self.queues.shared.is_some() {
            Err(Error::invalid("receives go to the shared receive queue"))
        } else {
            pending.post_receives(Receiver::Own(&self.raw), &self.queues.receives, &self.domain)
        }
    }

    fn post_sends(&self, pending: &mut Pending<'_, '_>) -> Result<()> {
        self.raw.post(|batch| pending.push_run(|work| self.push(batch, work)))?
    }

    /// Checks that the request suits the queue pair. Providers do not, and some would follow a null
    /// address handle.
    #[inline]
    fn check_fit(&self, work: &Work<'_>) -> Result<()> {
        let (operation, attachment) = (work.entry.operation, &work.entry.attachment);
        let is_addressed = matches!(attachment, Attachment::Destination(_));
        let suits = match self.service {
            Service::Reliable => !is_addressed,
            Service::Unreliable => !is_addressed && !operation.fetches(),
            Service::Datagram => is_addressed,
        };
        let is_short = work.inline.as_ref().is_none_or(|data| data.len() <= self.inline_limit());
        if suits && is_short { Ok(()) } else { Err(self.mismatch(operation, suits)) }
    }

    #[cold]
    fn mismatch(&self, operation: Operation, suits: bool) -> Error {
        Error::invalid(match self.service {
            _ if suits => format!("the queue pair takes {} bytes inline", self.inline),
            Service::Datagram => "a datagram must be a Send with a destination".into(),
            _ if operation.fetches() => format!("only a reliable connection has {operation:?}"),
            _ => "only a datagram has a destination".into(),
        })
    }

    /// Drops no memory, because that may call the device, and the queue pair is locked.
    #[inline]
    fn push(&self, batch: &mut SendBatch<'_, '_>, work: &mut Work<'_>) -> Result<()> {
        let (in_flight, mut room) = (&self.queues.sends, SgeSpace::new());
        let entries = work.entry.payload.entries(&self.domain, false, &mut room)?;
        let registered: u64 = entries.iter().map(|entry| u64::from(entry.len)).sum();
        let len = work.inline.as_ref().map_or(registered, |data| data.len() as u64);
        self.check_fit(work)?;
        let free_slot = in_flight.next_in_ring().ok_or_else(|| Error::full(in_flight.depth()))?;
        let operation = work.verb(&self.domain, len)?;
        let Work { entry, params, inline } = work;
        // SAFETY: the back end lets one thread at a time post to a queue.
        let slot = unsafe { free_slot.fill(entry.take()) };
        // SAFETY: the device does not have the request yet, and the references end with `push`.
        let (short, handles) = unsafe {
            let entry = slot.entry();
            let short = match &entry.payload {
                Payload::Buffer(it) if it.len() <= self.inline_limit() && !operation.fetches() => {
                    Some(&it[..])
                }
                _ => inline.as_deref(),
            };
            (short.map(|data| [data]), entry.attachment.handles())
        };
        let data = short.as_ref().map_or(Data::Registered(entries), |parts| Data::Inline(parts));
        let mut flags = params.flags;
        flags.set(SendFlags::SIGNALED, slot.is_signalled);
        let request = SendRequest { wr_id: slot.wr_id(), operation, flags, data };
        // SAFETY: the in-flight table keeps the memory out of reach until the request completes, or the
        // queue pair is gone, and the outcome is the device's.
        unsafe {
            let outcome = batch.push(&request, handles);
            slot.commit(outcome, entry)
        }
    }
}
