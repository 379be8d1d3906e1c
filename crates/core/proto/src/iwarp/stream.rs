//! An RDMAP stream: one QP on one TCP connection, from the MPA reply to its end.

use softverbs_wire::iwarp::{
    Buffer, Cause, Framing, Header, Opcode, Queue, ReadRequest, Rtr, Terminate,
};

use super::answers::Answers;
use super::buffers::{Closed, Pipe, ReceiveBuffer, SendBuffer};
use super::inbound::Inbound;
use super::requests::Requests;
use super::{Negotiated, Role};
use crate::explain::Cause as Why;
use crate::verbs::{Core, Host, QpEvent, QpState, Remote, Status};

/// Why a stream has ended. From then on it never touches its QP, which has been flushed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The program closed it, or took the QP out of service.
    Local,
    Peer(Closed),
    SentTerminate(Cause),
    ReceivedTerminate(Cause),
}

/// Call [`transmit`](Self::transmit) at the start, after posting and when TCP has room again, and
/// [`receive`](Self::receive) when it may have data. Once there is an [`ending`](Self::ending), send
/// what is [left](Self::into_unsent) and shut the connection down.
#[derive(Debug)]
pub struct Stream {
    inbox: ReceiveBuffer,
    rdmap: Rdmap,
}

/// All but the inbox, which the segment in hand borrows.
#[derive(Debug)]
struct Rdmap {
    terms: Negotiated,
    outbox: SendBuffer,
    requests: Requests,
    answers: Answers,
    inbound: Inbound,
    /// The responder has yet to receive an FPDU, and so may send none (RFC 5044 7.1.2).
    holding: bool,
    has_heard: bool,
    /// Whose message is next when both have one: neither starves the other.
    answers_first: bool,
    /// A Read or an atomic has been answered since the outbox was last offered to TCP.
    has_new_answer: bool,
    ending: Option<Ending>,
}

impl Stream {
    /// Makes the QP ready to send, unless the terms are refused.
    pub fn new(terms: Negotiated, core: &mut Core, host: &impl Host) -> Self {
        core.connect(terms.depths.ird, terms.depths.ord);
        let mut rdmap = Rdmap {
            terms,
            outbox: SendBuffer::new(Framing::new(terms.crc, terms.sends_markers)),
            requests: Requests::new(core),
            answers: Answers::default(),
            inbound: Inbound::default(),
            holding: terms.role == Role::Responder,
            has_heard: false,
            answers_first: true,
            has_new_answer: false,
            ending: None,
        };
        if let Some(cause) = terms.refusal {
            rdmap.terminate(core, host, cause, &[]);
        } else if terms.role == Role::Initiator {
            rdmap.requests.frame_rtr(&mut rdmap.outbox, terms.rtr);
        }
        Self { inbox: ReceiveBuffer::new(Framing::new(terms.crc, terms.receives_markers)), rdmap }
    }

    pub const fn terms(&self) -> &Negotiated {
        &self.rdmap.terms
    }

    /// Whether posted requests wait because the initiator has not sent its first FPDU.
    pub const fn is_holding(&self) -> bool {
        self.rdmap.holding && self.rdmap.ending.is_none()
    }

    /// Breaks MPA's rule, for an initiator that will never speak first and is known to be ready.
    pub const fn stop_holding(&mut self) {
        self.rdmap.holding = false;
    }

    /// Frames an empty Write if our first FPDU has left and the peer has not spoken. Linux's siw
    /// overlooks what comes just after its reply until more follows, and this is always harmless.
    pub fn remind_server(&mut self) {
        let Rdmap { terms, outbox, requests, has_heard, ending, .. } = &mut self.rdmap;
        let is_idle = outbox.is_empty() && !requests.is_mid_message() && ending.is_none();
        if terms.role == Role::Initiator && outbox.total() > 0 && !*has_heard && is_idle {
            requests.frame_rtr(outbox, Rtr::WRITE);
        }
    }

    /// Whether bytes wait for TCP to have room.
    pub const fn is_blocked(&self) -> bool {
        !self.rdmap.outbox.is_empty()
    }

    pub const fn ending(&self) -> Option<Ending> {
        self.rdmap.ending
    }

    /// Ends the stream and flushes the QP. What is already framed still leaves.
    pub fn close(&mut self, core: &mut Core, host: &impl Host) {
        if self.rdmap.ending.is_none() {
            self.rdmap.end(core, host, Ending::Local);
        }
    }

    /// What a stream that has ended still owes its peer.
    pub fn into_unsent(self) -> Vec<u8> {
        self.rdmap.outbox.unsent().to_vec()
    }

    /// Sends what can be sent, and returns whether TCP took anything.
    #[inline]
    pub fn transmit(&mut self, core: &mut Core, host: &impl Host, pipe: &mut impl Pipe) -> bool {
        let before = self.rdmap.outbox.total();
        if self.rdmap.transmit(core, host, pipe).is_err() {
            // What the peer sent before it left, a Terminate above all, is still to be read.
            while self.ending().is_none() && self.read(core, host, pipe) {}
            self.rdmap.outbox.clear();
            if self.ending().is_none() {
                self.rdmap.end(core, host, Ending::Peer(Closed::Broken));
            }
        }
        self.rdmap.outbox.total() != before
    }

    /// Reads once, acts on every whole FPDU, and sends what that calls for. Returns whether
    /// anything came.
    #[inline]
    pub fn receive(&mut self, core: &mut Core, host: &impl Host, pipe: &mut impl Pipe) -> bool {
        let arrived = self.ending().is_none() && self.read(core, host, pipe);
        if arrived {
            self.transmit(core, host, pipe);
        }
        arrived
    }

    #[inline]
    fn read(&mut self, core: &mut Core, host: &impl Host, pipe: &mut impl Pipe) -> bool {
        let Self { inbox, rdmap } = self;
        match inbox.fill(pipe) {
            Ok(false) => return false,
            Ok(true) => {}
            Err(closed) => {
                let closed = if inbox.is_empty() { closed } else { Closed::Broken };
                rdmap.end(core, host, Ending::Peer(closed));
            }
        }
        while rdmap.is_open(core, host) {
            match inbox.next_ulpdu() {
                Ok(None) => return true,
                Ok(Some(ulpdu)) => {
                    if let Err(cause) = rdmap.accept(core, host, ulpdu, pipe) {
                        rdmap.terminate(core, host, cause, ulpdu);
                    }
                }
                Err(cause) => rdmap.terminate(core, host, cause, &[]),
            }
        }
        inbox.clear();
        true
    }
}

impl Rdmap {
    #[inline]
    fn is_open(&mut self, core: &mut Core, host: &impl Host) -> bool {
        if self.ending.is_none() && core.state() != QpState::Rts {
            self.end(core, host, Ending::Local);
        }
        self.ending.is_none()
    }

    #[inline]
    fn transmit(
        &mut self,
        core: &mut Core,
        host: &impl Host,
        pipe: &mut impl Pipe,
    ) -> Result<(), Closed> {
        while self.is_open(core, host) && !self.holding {
            let more = match self.frame(core, host) {
                Ok(more) => more,
                Err(cause) => {
                    self.terminate(core, host, cause, &[]);
                    break;
                }
            };
            self.has_new_answer = false;
            let drained = self.outbox.drain(pipe)?;
            self.requests.note_sent(&self.outbox);
            if self.requests.complete(core, host).is_some() {
                self.terminate(core, host, Cause::RDMAP_CATASTROPHIC, &[]);
            } else if !(drained && more) {
                return Ok(());
            }
        }
        self.outbox.drain(pipe).map(drop)
    }

    /// Fills the outbox, never mixing the segments of two messages. Returns whether it is full.
    #[inline]
    fn frame(&mut self, core: &mut Core, host: &impl Host) -> Result<bool, Cause> {
        let Self { outbox, requests, answers, answers_first, .. } = self;
        while outbox.has_room() {
            let framed = if requests.is_mid_message() {
                *answers_first = true;
                requests.frame(core, host, outbox)
            } else if answers.is_mid_message() || *answers_first {
                *answers_first = false;
                answers.frame(core, host, outbox)? || requests.frame(core, host, outbox)
            } else {
                *answers_first = true;
                requests.frame(core, host, outbox) || answers.frame(core, host, outbox)?
            };
            if !framed {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Acts on one segment.
    #[inline]
    fn accept(
        &mut self,
        core: &mut Core,
        host: &impl Host,
        ulpdu: &[u8],
        pipe: &mut impl Pipe,
    ) -> Result<(), Cause> {
        let (header, payload) = Header::parse(ulpdu)?;
        let Header { opcode, last, buffer } = header;
        if opcode == Opcode::Terminate {
            self.on_terminate(core, host, payload);
            return Ok(());
        }
        let is_rtr = self.holding && !self.terms.rtr.is_empty();
        if is_rtr && !self.terms.rtr.intersects(rtr_type(&header, payload)) {
            return Err(Cause::NO_MATCHING_RTR);
        }
        (self.holding, self.has_heard) = (false, true);
        if opcode.is_extension() && !self.terms.extensions {
            return Err(Cause::OPCODE);
        }
        if host.injects_faults() && !is_rtr && self.is_swallowed(core, host, opcode) {
            return Ok(());
        }
        // The program may exit on seeing this message, which completes only after earlier Reads.
        if opcode.queue() != Some(Queue::Request) && std::mem::take(&mut self.has_new_answer) {
            // If the connection is broken, the next transmission finds that too.
            let _ = self.outbox.drain(pipe);
        }
        let (invalidate, msn, offset) = match buffer {
            Buffer::Untagged { invalidate, msn, offset } => (invalidate, msn, offset),
            Buffer::Tagged { stag, offset } => {
                let place = (Remote { addr: offset, rkey: stag }, last);
                if opcode == Opcode::Write {
                    return self.inbound.on_write(core, host, place, payload);
                }
                self.requests.on_read_response(core, host, place, payload)?;
                // Before any later receive, which the program may take as proof of it.
                self.requests.complete(core, host);
                return Ok(());
            }
        };
        self.inbound.sequence(opcode.queue().ok_or(Cause::OPCODE)?, msn, offset, last)?;
        match opcode {
            Opcode::ReadRequest => self.answers.on_read(core, host, payload, is_rtr)?,
            Opcode::AtomicRequest => self.answers.on_atomic(core, host, payload)?,
            Opcode::AtomicResponse => {
                self.requests.on_atomic_response(core, host, payload)?;
                self.requests.complete(core, host);
            }
            Opcode::Immediate | Opcode::ImmediateSolicited => {
                return self.inbound.on_immediate(core, host, &header, payload);
            }
            _ if is_rtr => {}
            _ => return self.inbound.on_send(core, host, (&header, invalidate), payload),
        }
        // Answering at once keeps the order of execution, as far as the outbox has room.
        while self.outbox.has_room()
            && !self.requests.is_mid_message()
            && self.answers.frame(core, host, &mut self.outbox)?
        {
            self.has_new_answer = true;
        }
        Ok(())
    }

    #[cold]
    fn is_swallowed(&self, core: &mut Core, host: &impl Host, opcode: Opcode) -> bool {
        let begins = match opcode {
            Opcode::ReadResponse | Opcode::AtomicResponse => return false,
            Opcode::ReadRequest | Opcode::AtomicRequest => None,
            Opcode::Immediate | Opcode::ImmediateSolicited => Some(false),
            _ => Some(self.inbound.is_between_messages()),
        };
        host.swallows_segment(core, begins)
    }

    /// Ends the stream for an error found here, in the segment `culprit` unless that is empty.
    #[cold]
    fn terminate(&mut self, core: &mut Core, host: &impl Host, cause: Cause, culprit: &[u8]) {
        let header = Header::untagged(Opcode::Terminate, 1, 0, true);
        self.outbox.push(header, &Terminate::payload(cause, culprit));
        host.blame(Why::SentTerminate { reason: cause });
        let is_response = Header::parse(culprit).is_ok_and(|(header, _)| {
            matches!(header.opcode, Opcode::ReadResponse | Opcode::AtomicResponse)
        });
        if let Some(status) = self.requests.complete(core, host) {
            core.fail_send(host, status);
        } else if is_response && self.requests.oldest_is_fetch(core, None) {
            core.fail_send(host, Status::BadResponse);
        } else if self.terms.refusal.is_none() {
            let status = match cause {
                Cause::TOO_LONG => Status::LocalLength,
                Cause::DDP_CATASTROPHIC => Status::LocalProtection,
                _ if cause.is_protection() => Status::LocalAccess,
                _ => Status::RemoteInvalidRequest,
            };
            core.fail_responder(host, status, consequences(cause).1);
        }
        self.end(core, host, Ending::SentTerminate(cause));
    }

    /// A Send or Write has completed by now, so only a Read or an atomic can report the error in
    /// its completion. Otherwise an event does.
    #[cold]
    fn on_terminate(&mut self, core: &mut Core, host: &impl Host, payload: &[u8]) {
        let Terminate { cause, culprit } = Terminate::parse(payload)
            .unwrap_or(Terminate { cause: Cause::RDMAP_CATASTROPHIC, culprit: None });
        let (status, event) = consequences(cause);
        host.blame(Why::ReceivedTerminate { reason: cause });
        match culprit {
            Some(Header { opcode, buffer: Buffer::Untagged { msn, .. }, .. })
                if opcode.queue() == Some(Queue::Request)
                    && self.requests.oldest_is_fetch(core, Some(msn)) =>
            {
                core.fail_send(host, status);
            }
            _ => host.raise(event),
        }
        self.outbox.clear();
        self.end(core, host, Ending::ReceivedTerminate(cause));
    }

    #[cold]
    fn end(&mut self, core: &mut Core, host: &impl Host, ending: Ending) {
        self.ending = Some(ending);
        match ending {
            Ending::Peer(Closed::Orderly) => host.blame(Why::PeerClosed),
            Ending::Peer(Closed::Broken) => host.blame(Why::ConnectionBroken),
            _ => {}
        }
        if core.state() != QpState::Reset {
            core.fail(host);
        }
    }
}

/// The ready-to-receive type that a segment would count as, if any.
fn rtr_type(header: &Header, payload: &[u8]) -> Rtr {
    match header.opcode {
        _ if !header.last => Rtr::empty(),
        Opcode::Write if payload.is_empty() => Rtr::WRITE,
        Opcode::Send if payload.is_empty() => Rtr::SEND,
        Opcode::ReadRequest if ReadRequest::parse(payload).is_some_and(|read| read.len == 0) => {
            Rtr::READ
        }
        _ => Rtr::empty(),
    }
}

/// How a Terminate shows at the request that drew it, and as an event on either side.
const fn consequences(cause: Cause) -> (Status, QpEvent) {
    match cause {
        _ if cause.is_protection() => (Status::RemoteAccess, QpEvent::AccessError),
        Cause { layer: 0 | 1, kind: 1.., .. } => {
            (Status::RemoteInvalidRequest, QpEvent::InvalidRequest)
        }
        _ => (Status::RemoteOperation, QpEvent::Fatal),
    }
}
