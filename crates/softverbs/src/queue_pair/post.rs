//! Posting: the moment at which memory passes from the program to the device.

use std::iter::{self, Peekable};
use std::vec::Drain;

use softverbs_engine::verbs::{Data, SendFlags, SendRequest};

use super::{QueuePair, Service};
use crate::backend::{ReceiveBatch, Receiver, SendBatch};
use crate::ledger::{Anchor, Ledger};
use crate::memory::Room;
use crate::{Error, Operation, Payload, PostError, ProtectionDomain, Result, Work};

#[cold]
fn refuse(error: Error, work: Work<'_>) -> Result<(), PostError> {
    Err(PostError::new(error.during("post"), work))
}

/// Posts `first` and all of `rest` under one lock.
#[inline]
pub fn post_receives<'a>(
    queue: Receiver<'_>,
    (ledger, domain): (&Ledger, &ProtectionDomain),
    first: Work<'a>,
    mut rest: impl Iterator<Item = Work<'a>>,
) -> Result<(), PostError> {
    let mut first = Some(first);
    let posted = queue.post(|mut batch| {
        push_receive(&mut batch, ledger, domain, first.take().expect("this runs once"))?;
        rest.try_for_each(|work| push_receive(&mut batch, ledger, domain, work))
    });
    posted.unwrap_or_else(|error| refuse(error, first.expect("the queue was not locked")))
}

/// Drops no memory, because that may call the device, and the queue is locked.
#[inline]
fn push_receive(
    batch: &mut ReceiveBatch<'_, '_>,
    ledger: &Ledger,
    domain: &ProtectionDomain,
    work: Work<'_>,
) -> Result<(), PostError> {
    if work.entry.operation != Operation::Receive || !matches!(work.entry.anchor, Anchor::None) {
        return refuse(Error::invalid("the work is not a plain receive"), work);
    }
    let mut room = Room::new();
    let entries = match work.entry.payload.entries(domain, true, &mut room) {
        Ok(entries) => entries,
        Err(error) => return refuse(error, work),
    };
    let Some(vacancy) = ledger.any() else { return refuse(Error::full(ledger.depth()), work) };
    let Work { entry, terms, inline } = work;
    // SAFETY: the back end lets one thread at a time post to a queue.
    let tenancy = unsafe { vacancy.fill(entry) };
    // SAFETY: the ledger keeps the memory out of reach until the ticket is redeemed, or the queue
    // is gone. The entry is taken back only if the device refuses it.
    unsafe {
        match batch.push(tenancy.ticket(), entries) {
            Ok(()) => tenancy.confirm(),
            Err(error) => return refuse(error, Work { entry: tenancy.cancel(), terms, inline }),
        }
    }
    Ok(())
}

/// Lets `post` take work from the front of `list`, and puts back what it refuses or leaves.
pub fn post_each<'a>(
    list: &mut Vec<Work<'a>>,
    post: impl FnOnce(&mut Peekable<Drain<'_, Work<'a>>>) -> Result<(), PostError>,
) -> Result<()> {
    let mut all = list.drain(..).peekable();
    let Err(refused) = post(&mut all) else { return Ok(()) };
    let (error, work) = refused.into_parts();
    *list = [work].into_iter().chain(all).collect();
    Err(error)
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
    #[inline]
    pub fn post(&self, work: Work<'_>) -> Result<(), PostError> {
        if work.entry.operation == Operation::Receive {
            return self.post_receives(work, iter::empty());
        }
        self.raw.post(|batch| match batch {
            Ok(batch) => self.push(batch, work),
            Err(error) => refuse(error, work),
        })
    }

    /// Starts several pieces of work in order, taking each out of `work`. On softverbs they leave
    /// together, which is faster than posting them one by one.
    ///
    /// # Errors
    ///
    /// Those of [`Self::post`]. The work that was refused, and all after it, stays in `work`.
    pub fn post_all(&self, work: &mut Vec<Work<'_>>) -> Result<()> {
        let is_send = |work: &Work<'_>| work.entry.operation != Operation::Receive;
        post_each(work, |all| {
            while let Some(first) = all.next() {
                if !is_send(&first) {
                    self.post_receives(first, iter::from_fn(|| all.next_if(|it| !is_send(it))))?;
                    continue;
                }
                self.raw.post(|batch| match batch {
                    Ok(batch) => {
                        self.push(batch, first)?;
                        iter::from_fn(|| all.next_if(is_send))
                            .try_for_each(|work| self.push(batch, work))
                    }
                    Err(error) => refuse(error, first),
                })?;
            }
            Ok(())
        })
    }

    #[inline]
    fn post_receives<'a>(
        &self,
        first: Work<'a>,
        rest: impl Iterator<Item = Work<'a>>,
    ) -> Result<(), PostError> {
        if self.queues.shared.is_some() {
            return refuse(Error::invalid("receives go to the shared receive queue"), first);
        }
        post_receives(Receiver::Own(&self.raw), (&self.queues.receives, &self.domain), first, rest)
    }

    /// Providers take these for granted: some would follow a null address handle.
    #[inline]
    fn check_fit(&self, work: &Work<'_>) -> Result<()> {
        let (operation, anchor) = (work.entry.operation, &work.entry.anchor);
        let is_addressed = matches!(anchor, Anchor::Destination(_));
        let suits = match self.service {
            Service::Reliable => !is_addressed,
            Service::Unreliable => !is_addressed && !operation.fetches(),
            Service::Datagram => is_addressed,
        };
        let is_short = work.inline.as_ref().is_none_or(|data| data.len() <= self.inline_limit());
        if suits && is_short { Ok(()) } else { Err(self.misfit(operation, suits)) }
    }

    #[cold]
    fn misfit(&self, operation: Operation, suits: bool) -> Error {
        Error::invalid(match self.service {
            _ if suits => format!("the queue pair takes {} bytes inline", self.inline),
            Service::Datagram => "a datagram must be a Send with a destination".into(),
            _ if operation.fetches() => format!("only a reliable connection has {operation:?}"),
            _ => "only a datagram has a destination".into(),
        })
    }

    /// Drops no memory, because that may call the device, and the queue pair is locked.
    #[inline]
    fn push(&self, batch: &mut SendBatch<'_, '_>, work: Work<'_>) -> Result<(), PostError> {
        let (ledger, mut room) = (&self.queues.sends, Room::new());
        let checked =
            work.entry.payload.entries(&self.domain, false, &mut room).and_then(|entries| {
                let registered: u64 = entries.iter().map(|entry| u64::from(entry.len)).sum();
                let len = work.inline.as_ref().map_or(registered, |data| data.len() as u64);
                self.check_fit(&work)?;
                let vacancy = ledger.next_in_ring().ok_or_else(|| Error::full(ledger.depth()))?;
                Ok((entries, work.verb(&self.domain, len)?, vacancy))
            });
        let (entries, operation, vacancy) = match checked {
            Ok(checked) => checked,
            Err(error) => return refuse(error, work),
        };
        let Work { entry, terms, inline } = work;
        // SAFETY: the back end lets one thread at a time post to a queue.
        let tenancy = unsafe { vacancy.fill(entry) };
        // SAFETY: the device does not have the request yet, and the references end with `push`.
        let (short, handles) = unsafe {
            let entry = tenancy.entry();
            let short = match &entry.payload {
                Payload::Buffer(it) if it.len() <= self.inline_limit() && !operation.fetches() => {
                    Some(&it[..])
                }
                _ => inline.as_deref(),
            };
            (short.map(|data| [data]), entry.anchor.handles())
        };
        let data = short.as_ref().map_or(Data::Registered(entries), |parts| Data::Inline(parts));
        let mut flags = terms.flags;
        flags.set(SendFlags::SIGNALED, tenancy.is_signalled);
        let request = SendRequest { wr_id: tenancy.ticket(), operation, flags, data };
        // SAFETY: the ledger keeps the memory out of reach until the ticket is redeemed, or the
        // queue pair is gone. The entry is taken back only if the device refuses it.
        unsafe {
            match batch.push(&request, handles) {
                Ok(()) => tenancy.confirm(),
                Err(error) => {
                    return refuse(error, Work { entry: tenancy.cancel(), terms, inline });
                }
            }
        }
        Ok(())
    }
}
