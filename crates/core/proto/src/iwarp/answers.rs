//! The peer's Reads and atomics: checked as they arrive, and answered in that order.

use std::collections::VecDeque;

use softverbs_wire::Key;
use softverbs_wire::iwarp::{AtomicRequest, AtomicResponse, Cause, Header, Opcode, ReadRequest};
use softverbs_wire::roce::AtomicOp;

use super::buffers::{SEGMENT, SendBuffer};
use crate::explain::Cause as Why;
use crate::verbs::{Access, Core, Host, KeyError, Remote};

#[derive(Clone, Copy, Debug)]
enum Answer {
    /// What is left of a Read.
    Read { source: Remote, sink: Remote, len: u32 },
    /// Carried out when its turn comes, since an earlier Read must not see it (RFC 7306 section 7).
    Atomic(AtomicRequest),
}

#[derive(Debug, Default)]
pub(super) struct Answers {
    waiting: VecDeque<Answer>,
    /// The oldest has been framed in part.
    begun: bool,
    atomic_msn: u32,
}

/// What a Terminate says about a Read or atomic that its key does not allow.
pub(super) const fn refusal(error: KeyError) -> Cause {
    match error {
        KeyError::Unknown => Cause::STAG,
        KeyError::Domain | KeyError::OtherQp => Cause::DOMAIN,
        KeyError::Rights | KeyError::WindowState => Cause::RIGHTS,
        KeyError::Bounds | KeyError::Unmapped => Cause::BOUNDS,
        KeyError::Misaligned => Cause::STREAM_CATASTROPHIC,
    }
}

fn target(request: &AtomicRequest) -> Remote {
    Remote { addr: request.offset.get(), rkey: Key(request.stag.get()) }
}

impl Answers {
    pub const fn is_mid_message(&self) -> bool {
        self.begun
    }

    /// The ready-to-receive message is served whatever the QP allows.
    pub fn on_read(
        &mut self,
        core: &Core,
        host: &impl Host,
        payload: &[u8],
        is_rtr: bool,
    ) -> Result<(), Cause> {
        let request = ReadRequest::parse(payload).ok_or(Cause::STREAM_CATASTROPHIC)?;
        let remote = |stag, addr| Remote { addr, rkey: Key(stag) };
        let source = remote(request.source_stag.get(), request.source_offset.get());
        let sink = remote(request.sink_stag.get(), request.sink_offset.get());
        let len = request.len.get();
        if !is_rtr {
            self.admit(core, host, (source, len), Access::REMOTE_READ)?;
        }
        self.waiting.push_back(Answer::Read { source, sink, len });
        Ok(())
    }

    pub fn on_atomic(
        &mut self,
        core: &Core,
        host: &impl Host,
        payload: &[u8],
    ) -> Result<(), Cause> {
        let mut request = AtomicRequest::parse(payload).ok_or(Cause::STREAM_CATASTROPHIC)?;
        let operation = request.operation.get() & 15;
        request.operation.set(operation);
        if !matches!(operation, AtomicRequest::FETCH_ADD | AtomicRequest::COMPARE_SWAP) {
            return Err(Cause::OPCODE);
        }
        core.check_aligned(host, target(&request), Access::REMOTE_ATOMIC).map_err(refusal)?;
        self.admit(core, host, (target(&request), 8), Access::REMOTE_ATOMIC)?;
        self.waiting.push_back(Answer::Atomic(request));
        Ok(())
    }

    fn admit(
        &self,
        core: &Core,
        host: &impl Host,
        (at, len): (Remote, u32),
        needs: Access,
    ) -> Result<(), Cause> {
        if self.waiting.len() >= core.attr().max_dest_rd_atomic.into() {
            host.blame(Why::TooManyReads { depth: core.attr().max_dest_rd_atomic });
            Err(Cause::NO_BUFFER)
        } else if !core.serves().contains(needs) {
            host.blame(Why::NotServed { needs });
            Err(Cause::RIGHTS)
        } else if at.addr.checked_add(len.saturating_sub(1).into()).is_none() {
            Err(Cause::WRAP)
        } else {
            core.check_remote(host, at, len, needs).map_err(refusal)
        }
    }

    /// Frames the next segment, if there is one.
    #[inline]
    pub fn frame(
        &mut self,
        core: &Core,
        host: &impl Host,
        outbox: &mut SendBuffer,
    ) -> Result<bool, Cause> {
        match self.waiting.front_mut() {
            None => return Ok(false),
            Some(Answer::Read { source, sink, len }) => {
                let take = (*len).min(SEGMENT);
                let header =
                    Header::tagged(Opcode::ReadResponse, sink.rkey, sink.addr, take == *len);
                let fill = |into: &mut [u8]| core.serve_read(host, *source, into.into());
                outbox.push_with(header, take, fill).map_err(refusal)?;
                source.addr = source.addr.wrapping_add(take.into());
                sink.addr = sink.addr.wrapping_add(take.into());
                *len -= take;
                self.begun = *len > 0;
            }
            Some(Answer::Atomic(request)) => {
                let original = execute(core, host, request).map_err(refusal)?.into();
                self.atomic_msn = self.atomic_msn.wrapping_add(1);
                let header = Header::untagged(Opcode::AtomicResponse, self.atomic_msn, 0, true);
                outbox.push(header, AtomicResponse { id: request.id, original }.bytes());
            }
        }
        if !self.begun {
            self.waiting.pop_front();
        }
        Ok(true)
    }
}

/// Returns the word's old value. The masks (RFC 7306 5.1) are applied by comparing and swapping.
fn execute(core: &Core, host: &impl Host, request: &AtomicRequest) -> Result<u64, KeyError> {
    let serve = |op| core.serve_atomic(host, target(request), op);
    let (data, mask) = (request.data.get(), request.mask.get());
    let (compare, compare_mask) = (request.compare.get(), request.compare_mask.get());
    let adds = request.operation == AtomicRequest::FETCH_ADD;
    if adds && mask == 0 {
        return serve(AtomicOp::FetchAdd { add: data });
    }
    if !adds && mask & compare_mask == u64::MAX {
        return serve(AtomicOp::CompareSwap { compare, swap: data });
    }
    let mut old = serve(AtomicOp::FetchAdd { add: 0 })?;
    loop {
        let new = if adds {
            // With the top bit of each field left out, no carry leaves a field.
            (old & !mask).wrapping_add(data & !mask) ^ ((old ^ data) & mask)
        } else if (old ^ compare) & compare_mask == 0 {
            (old & !mask) | (data & mask)
        } else {
            return Ok(old);
        };
        match serve(AtomicOp::CompareSwap { compare: old, swap: new })? {
            found if found == old => return Ok(old),
            found => old = found,
        }
    }
}
