//! How work ends.

use std::net::IpAddr;

use softverbs_engine::wire::roce::{Extra, parse_grh};

use crate::backend::Outcome;
use crate::in_flight::Entry;
use crate::{
    Buffer, Diagnosis, Error, ErrorKind, GRH_LEN, Operation, Payload, Qpn, Result, Status,
};

/// Where a datagram came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sender {
    /// Its queue pair.
    pub queue_pair: Qpn,
    /// Its GID. `None` if the datagram had no routing header, or the receive did not begin with a
    /// buffer that holds all of it.
    pub address: Option<IpAddr>,
    /// The GID that it sent to, which may be a group's. `None` as above.
    pub sent_to: Option<IpAddr>,
    /// Its LID, on InfiniBand.
    pub lid: u16,
}

/// The source and the destination in a routing header.
fn ends(grh: &[u8; GRH_LEN]) -> Option<[IpAddr; 2]> {
    let parsed = parse_grh(grh).map(|it| [it.source.ip(), it.destination.ip()]);
    // Within a host, rxe leaves out the checksum of the IPv4 header that ends it.
    let words = grh.as_chunks::<4>().0;
    parsed.or_else(|| (words[5][0] == 0x45).then(|| [words[8].into(), words[9].into()]))
}

/// The end of a piece of [`Work`](crate::Work), with its payload.
#[derive(Debug)]
#[must_use = "the work may have failed"]
pub struct Completion {
    id: u64,
    payload: Payload,
    operation: Operation,
    outcome: Outcome,
}

impl Completion {
    /// Takes the entry's payload.
    #[inline(always)]
    pub(crate) fn take_from(entry: &mut Entry, outcome: Outcome) -> Self {
        let (id, operation) = (entry.id, entry.operation);
        Self { id, payload: std::mem::take(&mut entry.payload), operation, outcome }
    }

    /// Sets the range of a receive's buffers to the message.
    #[inline(always)]
    pub(crate) fn apply_received_len(&mut self) {
        let Outcome { is_write, len, .. } = self.outcome;
        if self.operation == Operation::Receive {
            if is_write {
                self.operation = Operation::ReceiveWrite;
            }
            let len = if is_write { 0 } else { len as usize };
            self.payload.set_received(len, self.header_len());
        }
    }

    #[inline]
    fn header_len(&self) -> usize {
        if self.outcome.is_datagram { GRH_LEN } else { 0 }
    }

    /// The number given to [`Work::with_id`](crate::Work::with_id).
    #[inline]
    pub fn id(&self) -> u64 {
        self.id
    }

    /// What the work was.
    #[inline]
    pub fn operation(&self) -> Operation {
        self.operation
    }

    /// How it ended.
    #[inline]
    pub fn status(&self) -> Status {
        self.outcome.status
    }

    /// Why it failed, if the device knows. For a flush, that is why the queue pair left service.
    pub fn diagnosis(&self) -> Option<&Diagnosis> {
        self.outcome.diagnosis.as_ref()
    }

    /// The queue pair that did it, or for a shared receive, that the message came to.
    #[inline]
    pub fn queue_pair(&self) -> Qpn {
        self.outcome.queue_pair
    }

    /// The length of the Send or Write that a successful receive took, and otherwise 0.
    #[inline]
    pub fn received_len(&self) -> usize {
        (self.outcome.len as usize).saturating_sub(self.header_len())
    }

    /// The immediate data that came with a received message.
    #[inline]
    pub fn immediate(&self) -> Option<u32> {
        if let Extra::Immediate(value) = self.outcome.extra { Some(value) } else { None }
    }

    /// The key of ours that a received message has killed.
    pub fn invalidated_key(&self) -> Option<u32> {
        if let Extra::Invalidate(key) = self.outcome.extra { Some(key.0) } else { None }
    }

    /// Where a received datagram came from. Ask before taking the payload.
    pub fn sender(&self) -> Option<Sender> {
        let Outcome { is_datagram, has_grh, sender, lid, .. } = self.outcome;
        let grh = self.payload.first_buffer().filter(|_| has_grh).and_then(Buffer::head);
        let ends = grh.as_ref().and_then(ends);
        is_datagram.then(|| Sender {
            queue_pair: sender,
            address: ends.map(|[source, _]| source),
            sent_to: ends.map(|[_, destination]| destination),
            lid,
        })
    }

    /// The value that a successful atomic operation found in the remote word.
    #[inline]
    pub fn fetched(&self) -> Option<u64> {
        let is_atomic = matches!(self.operation, Operation::FetchAdd | Operation::CompareSwap);
        let buffer = self.buffer().filter(|_| is_atomic && self.status() == Status::Success)?;
        buffer.head().map(u64::from_ne_bytes)
    }

    /// Whether the work succeeded.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Work`] with the status.
    #[inline]
    pub fn check(&self) -> Result<()> {
        if self.status() == Status::Success { Ok(()) } else { Err(self.failure()) }
    }

    #[cold]
    fn failure(&self) -> Error {
        let Self { operation, outcome: Outcome { status, .. }, .. } = *self;
        Error::new(ErrorKind::Work(status), format!("a {operation:?} failed: {status}"))
            .with_diagnosis(self.outcome.diagnosis.clone())
    }

    /// The payload's buffer, if it is exactly one.
    #[inline]
    pub fn buffer(&self) -> Option<&Buffer> {
        if let Payload::Buffer(buffer) = &self.payload { Some(buffer) } else { None }
    }

    /// The buffer of work that succeeded.
    ///
    /// # Errors
    ///
    /// Those of [`Self::check`], or [`ErrorKind::InvalidInput`] if the payload is not one buffer.
    #[inline]
    pub fn into_buffer(self) -> Result<Buffer> {
        self.check()?;
        self.payload.into_buffer().ok_or_else(|| Error::invalid("the payload is not one buffer"))
    }

    /// The payload, however the work ended. After a failure it may hold part of the data.
    #[inline]
    pub fn into_payload(self) -> Payload {
        self.payload
    }
}
