//! The send requests that the `ibv_wr_*` calls collect, and handing a request to the send queue.

use std::ops::Range;

use softverbs_engine::verbs::{
    Data, Destination, Operation, PostError, QpCaps, SendFlags, SendRequest, Sge,
};
use softverbs_engine::wire::Srqn;
use softverbs_engine::{self as engine, SendBatch, explain};
use softverbs_sys::*;

use crate::errno::{Errno, Result, invalid};
use crate::export::array;

/// Where a request's data lies in its batch.
enum Payload {
    Entries(Range<usize>),
    Inline(Range<usize>),
}

struct PendingRequest {
    wr_id: u64,
    flags: SendFlags,
    operation: Operation,
    srq: Srqn,
    payload: Payload,
}

/// The requests since `wr_start`. The vectors are reused, so only a batch that is larger than all
/// before it allocates.
pub(super) struct Batch {
    caps: QpCaps,
    requests: Vec<PendingRequest>,
    entries: Vec<Sge>,
    inline: Vec<u8>,
    /// The first mistake, which `wr_complete` returns.
    pub error: Option<Errno>,
}

impl Batch {
    pub fn new(caps: QpCaps) -> Self {
        Self { caps, requests: Vec::new(), entries: Vec::new(), inline: Vec::new(), error: None }
    }

    pub fn clear(&mut self) {
        self.requests.clear();
        self.entries.clear();
        self.inline.clear();
        self.error = None;
    }

    pub fn begin(&mut self, wr_id: u64, flags: SendFlags, operation: Operation) -> Result<()> {
        if self.requests.len() >= self.caps.max_send_wr as usize {
            return Err(Errno(libc::ENOMEM).because(format_args!(
                "the batch is longer than max_send_wr, which is {}",
                self.caps.max_send_wr
            )));
        }
        let (srq, payload) = (Srqn::default(), Payload::Entries(0..0));
        self.requests.push(PendingRequest { wr_id, flags, operation, srq, payload });
        Ok(())
    }

    pub fn set_srq(&mut self, srq: Srqn) -> Result<()> {
        self.current().map(|request| request.srq = srq)
    }

    fn current(&mut self) -> Result<&mut PendingRequest> {
        self.requests
            .last_mut()
            .ok_or_else(|| invalid("data or an address was set before any request was begun"))
    }

    pub fn set_entries(&mut self, entries: &[Sge]) -> Result<()> {
        if entries.len() > self.caps.max_send_sge as usize {
            return Err(invalid(format_args!(
                "{} entries were given, and max_send_sge is {}",
                entries.len(),
                self.caps.max_send_sge
            )));
        }
        let start = self.entries.len();
        self.current()?.payload = Payload::Entries(start..start + entries.len());
        self.entries.extend_from_slice(entries);
        Ok(())
    }

    /// Copies now, since the caller may reuse its buffers before `wr_complete`.
    pub unsafe fn set_inline(&mut self, parts: &[ibv_data_buf]) -> Result<()> {
        let len = parts.iter().fold(0, |sum: usize, part| sum.saturating_add(part.length));
        if len > self.caps.max_inline_data as usize {
            return Err(Errno(libc::ENOMEM).because(format_args!(
                "{len} B of inline data were given, and max_inline_data is {}",
                self.caps.max_inline_data
            )));
        }
        let start = self.inline.len();
        self.current()?.payload = Payload::Inline(start..start + len);
        for part in parts {
            // SAFETY: the caller passes readable buffers.
            self.inline.extend_from_slice(unsafe { array(part.addr.cast(), part.length) }?);
        }
        Ok(())
    }

    pub fn set_destination(&mut self, to: Destination) -> Result<()> {
        let request = self.current()?;
        let (Operation::Send { immediate } | Operation::Datagram { immediate, .. }) =
            request.operation
        else {
            return Err(invalid("only a Send has a UD address"));
        };
        request.operation = Operation::Datagram { to, immediate };
        Ok(())
    }

    pub fn post(&self, qp: &engine::Qp) -> Result<()> {
        self.error.map_or(Ok(()), Err)?;
        qp.post_send(|queue| {
            let posted = self.requests.iter().try_for_each(|request| {
                let &PendingRequest { wr_id, flags, operation, srq, .. } = request;
                let mut push = |data| {
                    queue
                        .push_to(&SendRequest { wr_id, operation, flags, data }, srq)
                        .map_err(|error| refusal(queue, error))
                };
                match &request.payload {
                    Payload::Entries(range) => push(Data::Registered(&self.entries[range.clone()])),
                    Payload::Inline(range) => push(Data::Inline(&[&self.inline[range.clone()]])),
                }
            });
            posted.inspect_err(|_| queue.cancel())
        })?
    }
}

#[cold]
pub(super) fn refusal(queue: &SendBatch<'_>, error: PostError) -> Errno {
    let errno = Errno::from(error);
    let is_full = matches!(error, PostError::Full { .. });
    let jam = (is_full && explain::is_explaining()).then(|| queue.jam()).flatten();
    jam.map_or(errno, |jam| errno.advised(jam, Some(jam.fix())))
        .about(format_args!("QP {}: ", queue.qpn()))
}
