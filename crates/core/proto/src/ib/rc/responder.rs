//! The receiving half of an RC QP: each request once and in order, and its answer (IBTA 9.7.4).

use std::collections::VecDeque;
use std::time::Duration;

use softverbs_wire::roce::{
    Aeth, AtomicEth, Body, Feth, Header, Nak, Part, Reth, Service, Syndrome,
};
use softverbs_wire::{Psn, Srqn};

use super::answer::{Answer, Data};
use super::early::{Digests, Early};
use super::repair::BURST;
use crate::explain::Cause;
use crate::ib::assembly::{Assembly, Refusal};
use crate::ib::{Context, Link, Packet, SendError};
use crate::verbs::{
    Access, Core, Counter, Discard, Host, KeyError, MAX_MESSAGE, PlaceError, QpEvent, Remote,
    Status,
};

/// How often to look whether the process that [holds up](Host::is_held_up) the QP has answered.
const HOLD_UP_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Debug, Default)]
pub struct Responder {
    expected: Psn,
    msn: u32,
    assembly: Assembly,
    /// The SRQ that the newest XRC request named.
    srq: Srqn,
    /// Set once `expected` has been NAKed: why later packets are dropped until it comes.
    naked: Option<Discard>,
    /// The newest PSN that was dropped since then.
    dropped: Psn,
    early: Early,
    digests: Option<Box<Digests>>,
    owes_ack: bool,
    /// The request at `expected` has been dropped in silence, since its SRQ [held it up](Host::was_held_up).
    is_held_up: bool,
    /// Answers that the link has not taken yet. Nothing may overtake them.
    answers: VecDeque<Answer>,
    /// The newest answers, in case their requests come again.
    history: VecDeque<Answer>,
    /// An RNR or sequence NAK of `expected`, waiting behind `answers`.
    nak: Option<Syndrome>,
    /// The request that ends the connection, waiting behind `answers`.
    fatal: Option<(Psn, Refusal)>,
}

impl Responder {
    pub fn start(&mut self, psn: Psn) {
        self.expected = psn;
    }

    /// `None` once a request has ended the connection.
    #[inline]
    pub fn expected(&self) -> Option<Psn> {
        self.fatal.is_none().then_some(self.expected)
    }

    /// The PSN after the last request that it has carried out.
    #[inline]
    pub const fn next_psn(&self) -> Psn {
        self.expected
    }

    /// Whether it has finished with every request that it has begun.
    pub fn is_idle(&self) -> bool {
        matches!(self.assembly, Assembly::Between) && self.answers.is_empty()
    }

    /// Another transport has carried out `messages` requests, which end before `psn`.
    pub fn skip_to(&mut self, psn: Psn, messages: u32) {
        if psn != self.expected {
            (self.expected, self.msn) = (psn, self.msn.wrapping_add(messages));
            (self.naked, self.nak) = (None, None);
            self.history.clear();
            self.early.clear();
        }
    }

    #[inline]
    pub const fn owes_acknowledgement(&self) -> bool {
        self.owes_ack
    }

    #[inline]
    pub fn owes_response(&self) -> bool {
        self.owes_ack || !self.answers.is_empty()
    }

    /// See [`Transport::takes_whole`](crate::ib::Transport::takes_whole).
    #[inline]
    pub fn takes_whole(&self, burst: &Packet<'_>) -> bool {
        burst.header.psn - self.expected >= 0 && self.early.lies_before(burst.header.psn)
    }

    #[inline]
    pub fn receive(
        &mut self,
        cx: &mut Context<'_, impl Host, impl Link>,
        packet: &Packet<'_>,
    ) -> Result<(), Discard> {
        if self.fatal.is_some() {
            return Err(Discard::QpState);
        }
        let psn = packet.header.psn;
        let outcome = match psn - self.expected {
            0 => {
                self.execute(cx, packet);
                if !self.early.is_empty() {
                    self.catch_up(cx);
                }
                self.early.follow(&packet.header);
                Ok(())
            }
            ..0 => {
                cx.host.add(Counter::DuplicateRequest, 1);
                self.check_first_psn(cx.core, cx.host, psn);
                self.repeat(cx.core, packet)
            }
            1.. => self.keep_or_skip(cx, packet),
        };
        self.answer(cx);
        outcome
    }

    pub fn receive_unknown(&mut self, cx: &mut Context<'_, impl Host, impl Link>, psn: Psn) {
        match self.expected().map(|expected| psn - expected) {
            Some(0) => {
                cx.host.blame(Cause::InvalidRequest);
                self.fatal = Some((psn, Refusal::Operation));
            }
            Some(1..) => _ = self.skip(psn, 1),
            _ => {}
        }
        self.answer(cx);
    }

    /// Carries out the request that is next in sequence.
    #[inline]
    fn execute(&mut self, cx: &mut Context<'_, impl Host, impl Link>, packet: &Packet<'_>) {
        cx.core.note_request(cx.host);
        (self.naked, self.nak, self.is_held_up) = (None, None, false);
        let outcome = match packet.header.body {
            _ if packet.header.service == Service::Xrc && !self.aim(cx.core, cx.host, packet) => {
                Err(Refusal::Operation)
            }
            Body::Flush { feth, reth } => self.flush(cx, packet, feth, &reth),
            Body::AtomicWrite { reth, word } => self.atomic_write(cx, packet, &reth, word),
            Body::ReadRequest(reth) => self.read(cx.core, cx.host, packet, &reth),
            Body::Atomic(request) => self.atomic(cx, packet, &request),
            _ => self.place(cx, packet),
        };
        match outcome {
            Ok(()) => {}
            // A NAK would spend the requester's retries, although nothing is wrong.
            Err(_) if cx.host.was_held_up() => {
                (self.naked, self.is_held_up) = (Some(Discard::BehindRnr), true);
                cx.host.wake_at(cx.host.now() + HOLD_UP_INTERVAL);
            }
            Err(Refusal::NoReceive) => {
                cx.host.add(Counter::RnrNakSent, 1);
                self.naked = Some(Discard::BehindRnr);
                self.nak = Some(Syndrome::Rnr { timer: cx.core.attr().min_rnr_timer });
            }
            Err(refusal) => {
                refusal.blame(cx.core, cx.host, packet);
                self.fatal = Some((self.expected, refusal));
            }
        }
    }

    /// Goes on with what an SRQ of another process has held up.
    pub fn on_timer(&mut self, cx: &mut Context<'_, impl Host, impl Link>) {
        if !cx.core.state().receives() {
            return;
        } else if cx.host.is_held_up() {
            return cx.host.wake_at(cx.host.now() + HOLD_UP_INTERVAL);
        }
        self.answer(cx);
        if self.answers.is_empty() && std::mem::take(&mut self.is_held_up) {
            // No later packet has been kept, so this NAK is not a selective one.
            let aeth = Aeth { syndrome: Syndrome::Nak(Nak::Sequence), msn: self.msn };
            let _ = cx.link.send(&cx.header(self.expected, Body::Acknowledge(aeth)), 0, |_| Ok(()));
        } else if self.is_held_up {
            cx.host.wake_at(cx.host.now() + HOLD_UP_INTERVAL);
        }
    }

    /// The AETH of the response to the message that is being carried out.
    #[inline]
    fn next_aeth(&self) -> Aeth {
        Aeth { syndrome: Syndrome::ACK, msn: self.msn.wrapping_add(1) }
    }

    /// Takes a packet of a Send or Write.
    #[inline(always)]
    fn place(
        &mut self,
        cx: &mut Context<'_, impl Host, impl Link>,
        packet: &Packet<'_>,
    ) -> Result<(), Refusal> {
        let next = self.expected + packet.psn_count(cx.core.attr().path_mtu);
        let ack = cx.header(next.previous(), Body::Acknowledge(self.next_aeth()));
        let ended = self
            .assembly
            .accept(cx.core, cx.host, packet, || cx.link.record_response(&ack))
            .inspect_err(|_| cx.link.withdraw_response(ack.psn))?;
        self.expected = next;
        self.msn = self.msn.wrapping_add(ended.into());
        self.owes_ack |= packet.header.ack_req;
        Ok(())
    }

    /// Whether an XRC request names an SRQ of the QP's domain, and the same one throughout.
    fn aim(&mut self, core: &mut Core, host: &impl Host, packet: &Packet<'_>) -> bool {
        let (srq, last) = (packet.header.srq, std::mem::replace(&mut self.srq, packet.header.srq));
        (srq == last || matches!(self.assembly, Assembly::Between)) && core.act_for(host, srq)
    }

    fn read(
        &mut self,
        core: &Core,
        host: &impl Host,
        packet: &Packet<'_>,
        reth: &Reth,
    ) -> Result<(), Refusal> {
        self.admit_fetch(core, packet, Access::REMOTE_READ)?;
        if reth.len > MAX_MESSAGE {
            return Err(Refusal::Length);
        }
        let at = Remote { addr: reth.addr, rkey: reth.rkey };
        core.check_remote(host, at, reth.len, Access::REMOTE_READ).map_err(Refusal::Key)?;
        let count = core.attr().path_mtu.packets(reth.len);
        self.queue_answer(core, packet, count, Data::Read { at, len: reth.len, begun: false });
        Ok(())
    }

    fn atomic(
        &mut self,
        cx: &mut Context<'_, impl Host, impl Link>,
        packet: &Packet<'_>,
        request: &AtomicEth,
    ) -> Result<(), Refusal> {
        self.admit_fetch(cx.core, packet, Access::REMOTE_ATOMIC)?;
        let at = Remote { addr: request.addr, rkey: request.rkey };
        let (aeth, psn) = (self.next_aeth(), self.expected);
        let blank = cx.header(psn, Body::Acknowledge(aeth));
        let record = |original| match original {
            Some(original) => {
                let body = Body::AtomicAcknowledge { aeth, original };
                cx.link.record_response(&Header { body, ..blank });
            }
            None => cx.link.withdraw_response(psn),
        };
        let original = cx.core.serve_recorded_atomic(cx.host, (at, request.op), record);
        let original = original.map_err(Refusal::Key)?;
        self.queue_answer(cx.core, packet, 1, Data::Atomic { original });
        Ok(())
    }

    /// Records the response to a FLUSH or an ATOMIC WRITE.
    fn record_done(&self, cx: &mut Context<'_, impl Host, impl Link>) {
        let body = Body::ReadResponse { part: Part::Only, aeth: self.next_aeth() };
        cx.link.record_response(&cx.header(self.expected, body));
    }

    fn atomic_write(
        &mut self,
        cx: &mut Context<'_, impl Host, impl Link>,
        packet: &Packet<'_>,
        reth: &Reth,
        word: [u8; 8],
    ) -> Result<(), Refusal> {
        self.admit_fetch(cx.core, packet, Access::REMOTE_WRITE)?;
        if reth.len as usize != word.len() {
            return Err(Refusal::Length);
        }
        let at = Remote { addr: reth.addr, rkey: reth.rkey };
        let is_private = cx.core.is_private(cx.host, at, reth.len, Access::REMOTE_WRITE);
        if is_private {
            self.record_done(cx);
        }
        if let Err(error) = cx.core.serve_atomic_write(cx.host, at, word) {
            cx.link.withdraw_response(self.expected);
            return Err(Refusal::Key(error));
        }
        if !is_private {
            self.record_done(cx);
        }
        self.queue_answer(cx.core, packet, 1, Data::Done);
        Ok(())
    }

    fn flush(
        &mut self,
        cx: &mut Context<'_, impl Host, impl Link>,
        packet: &Packet<'_>,
        feth: Feth,
        reth: &Reth,
    ) -> Result<(), Refusal> {
        let needs = Some(Access::to_flush(feth)).filter(|needs| !needs.is_empty());
        self.admit_fetch(cx.core, packet, needs.ok_or(Refusal::Operation)?)?;
        let at = Remote { addr: reth.addr, rkey: reth.rkey };
        cx.core.serve_flush(cx.host, (at, reth.len), feth).map_err(Refusal::Key)?;
        self.record_done(cx);
        self.queue_answer(cx.core, packet, 1, Data::Done);
        Ok(())
    }

    fn admit_fetch(&self, core: &Core, packet: &Packet<'_>, needs: Access) -> Result<(), Refusal> {
        if !matches!(self.assembly, Assembly::Between) || !core.attr().access.contains(needs) {
            Err(Refusal::Operation)
        } else if !packet.payload.is_empty() {
            Err(Refusal::Length)
        } else if self.answers.iter().filter(|answer| !answer.repeated).count() >= slots(core) {
            Err(Refusal::TooManyReads)
        } else {
            Ok(())
        }
    }

    fn queue_answer(&mut self, core: &Core, request: &Packet<'_>, count: u32, data: Data) {
        let psn = self.expected;
        self.expected += count;
        self.msn = self.msn.wrapping_add(1);
        // The answer acknowledges all that came before it.
        self.owes_ack = false;
        let (end, msn, pd) = (self.expected, self.msn, core.spec().pd);
        let selective = request.header.selective;
        let answer = Answer { psn, end, msn, data, pd, repeated: false, selective };
        self.answers.push_back(answer);
        // A requester may use more slots than it was granted without our noticing, since answers
        // leave at once. It is forgiven up to the device's limit.
        if self.history.len() >= usize::from(core.spec().max_read_depth) {
            self.history.pop_front();
        }
        self.history.push_back(answer);
    }

    /// What seems a duplicate before any request has come is acknowledged, and its data is lost.
    #[cold]
    fn check_first_psn(&self, core: &Core, host: &impl Host, sent: Psn) {
        if self.msn == 0 && self.expected == core.attr().rq_psn {
            host.explain_drop(Cause::Psn { expected: self.expected, sent });
        }
    }

    /// Answers a duplicate without executing it again, except that a Read reads again.
    #[cold]
    fn repeat(&mut self, core: &Core, packet: &Packet<'_>) -> Result<(), Discard> {
        let psn = packet.header.psn;
        if let Body::Send { .. } | Body::Write { .. } = packet.header.body {
            self.owes_ack = true;
            return Ok(());
        }
        let covers = |answer: &&Answer| psn.since(answer.psn) < answer.end.since(answer.psn);
        let first = *self.history.iter().rfind(covers).ok_or(Discard::StaleDuplicate)?;
        let (count, data) = match (packet.header.body, first.data) {
            (Body::ReadRequest(_), _) if !core.serves().contains(Access::REMOTE_READ) => {
                return Err(Discard::BadAccess);
            }
            (Body::ReadRequest(Reth { addr, rkey, len }), Data::Read { .. }) => {
                let data = Data::Read { at: Remote { addr, rkey }, len, begun: false };
                (core.attr().path_mtu.packets(len), data)
            }
            (Body::Atomic(_), Data::Atomic { .. })
            | (Body::Flush { .. } | Body::AtomicWrite { .. }, Data::Done) => (1, first.data),
            _ => return Err(Discard::StaleDuplicate),
        };
        if count > first.end.since(psn) {
            return Err(Discard::StaleDuplicate);
        }
        let selective = packet.header.selective;
        // No repair is so long. It is the second copy of a request that we have asked for.
        if selective && count >= BURST {
            return Ok(());
        }
        let again = Answer { psn, end: psn + count, data, repeated: true, selective, ..first };
        let waits = |it: &Answer| it.psn == psn || (!it.repeated && it.psn - psn < 0);
        if !selective {
            // The requester has gone back, and will ask again for all that follows.
            self.answers.retain(|answer| answer.end - psn <= 0);
            self.answers.push_back(again);
        } else if !self.answers.iter().any(waits) {
            self.answers.push_front(again);
        }
        Ok(())
    }

    #[cold]
    fn keep_or_skip(
        &mut self,
        cx: &mut Context<'_, impl Host, impl Link>,
        packet: &Packet<'_>,
    ) -> Result<(), Discard> {
        cx.host.add(Counter::OutOfSequenceRequest, self.naked.is_none().into());
        let (psn, mtu) = (packet.header.psn, cx.core.attr().path_mtu);
        let (reason, seen) =
            (self.skip(psn, packet.count()), self.early.end(mtu).unwrap_or(self.expected));
        if reason != Discard::OutOfSequence || !self.early.keep(packet, self.expected, mtu) {
            return Err(reason);
        }
        if self.nak.take().is_some() {
            self.owes_ack = true;
            Self::report_gap(cx, self.expected, self.early.first().unwrap_or(psn));
        } else if psn - seen > 0 {
            Self::report_gap(cx, seen, psn);
        }
        Ok(())
    }

    /// Asks for the PSNs from `first` up to `end`: see [selective repair](super::repair).
    fn report_gap(cx: &mut Context<'_, impl Host, impl Link>, first: Psn, end: Psn) {
        let aeth = Aeth { syndrome: Syndrome::Nak(Nak::Sequence), msn: end.since(first) };
        let report = Header { selective: true, ..cx.header(first, Body::Acknowledge(aeth)) };
        for _ in 0..2 {
            let _ = cx.link.send(&report, 0, |_| Ok(()));
        }
    }

    /// A gap has been filled: carries out what was kept, up to the next gap.
    #[cold]
    fn catch_up(&mut self, cx: &mut Context<'_, impl Host, impl Link>) {
        while self.fatal.is_none() && self.naked.is_none() && cx.core.state().receives() {
            let Some(kept) = self.early.take(self.expected) else {
                // The next gap has been reported already.
                self.naked = self.early.first().map(|_| Discard::OutOfSequence);
                self.owes_ack = true;
                return;
            };
            self.execute(cx, &kept.packet());
            self.early.recycle(kept);
            self.answer(cx);
        }
        self.early.clear();
    }

    /// Drops `count` packets that came too early. A gap is NAKed once for each time that it is sent past.
    #[cold]
    fn skip(&mut self, psn: Psn, count: u32) -> Discard {
        // A step backwards shows that the requester has resent, and the same packet is lost again.
        let again = self.naked == Some(Discard::OutOfSequence) && psn - self.dropped < 0;
        if self.naked.is_none() || again {
            self.nak = Some(Syndrome::Nak(Nak::Sequence));
        }
        self.dropped = psn + (count - 1);
        *self.naked.get_or_insert(Discard::OutOfSequence)
    }

    /// Sends what cannot wait for the end of a batch: data, then NAKs.
    #[inline]
    pub fn answer(&mut self, cx: &mut Context<'_, impl Host, impl Link>) {
        if !self.answers.is_empty() || self.nak.is_some() || self.fatal.is_some() {
            self.send_answers(cx);
        }
    }

    fn send_answers(&mut self, cx: &mut Context<'_, impl Host, impl Link>) {
        if !cx.core.state().receives() {
            return;
        }
        while let Some(answer) = self.answers.front_mut() {
            match answer.send_next(cx, &mut self.digests) {
                Ok(()) if answer.psn == answer.end => drop(self.answers.pop_front()),
                Ok(()) => {}
                Err(SendError::Full) => return,
                Err(SendError::Key(_)) if cx.host.was_held_up() => {
                    return cx.host.wake_at(cx.host.now() + HOLD_UP_INTERVAL);
                }
                // The first answer may have arrived, and the program rightly dropped the key since.
                Err(SendError::Key(_)) if answer.repeated => {
                    let psn = answer.psn;
                    self.answers.pop_front();
                    self.send_syndrome(cx, psn, Syndrome::Nak(Nak::RemoteAccess));
                }
                Err(SendError::Key(error)) => {
                    self.fatal = Some((answer.psn, Refusal::Key(error)));
                    self.answers.clear();
                }
            }
        }
        if let Some((psn, refusal)) = self.fatal {
            let (nak, status, event) = consequences(refusal);
            self.owes_ack = false;
            cx.link.explain_refusal();
            self.send_syndrome(cx, psn, Syndrome::Nak(nak));
            cx.core.fail_responder(cx.host, status, event);
        } else if let Some(syndrome) = self.nak.take() {
            self.owes_ack = false;
            self.send_syndrome(cx, self.expected, syndrome);
        } else {
            self.acknowledge(cx);
        }
    }

    /// Also works in the error state: what was placed before the error is still acknowledged.
    #[inline]
    pub fn acknowledge(&mut self, cx: &mut Context<'_, impl Host, impl Link>) {
        if self.owes_ack && self.answers.is_empty() {
            self.owes_ack = false;
            self.send_syndrome(cx, self.expected.previous(), Syndrome::ACK);
        }
    }

    /// Repeats the newest ACK, which a requester must accept at any time.
    pub fn acknowledge_again(&mut self, cx: &mut Context<'_, impl Host, impl Link>) {
        self.owes_ack = true;
        self.acknowledge(cx);
    }

    #[inline]
    fn send_syndrome(
        &self,
        cx: &mut Context<'_, impl Host, impl Link>,
        psn: Psn,
        syndrome: Syndrome,
    ) {
        let body = Body::Acknowledge(Aeth { syndrome, msn: self.msn });
        let sent = cx.link.send(&cx.header(psn, body), 0, |_| Ok(()));
        debug_assert!(sent.is_ok(), "links take every acknowledgement");
    }
}

/// The Reads and atomics that may wait at once. Linux's rxe rounds its depth up to a power of two.
fn slots(core: &Core) -> usize {
    match usize::from(core.attr().max_dest_rd_atomic) {
        0 => 0,
        depth => depth.next_power_of_two(),
    }
}

/// The NAK that a refusal sends, the status of a receive that the request had taken, and the event
/// that is raised if it had taken none (IBTA 9.9.3).
const fn consequences(refusal: Refusal) -> (Nak, Status, QpEvent) {
    match refusal {
        Refusal::Operation | Refusal::NoReceive => {
            (Nak::InvalidRequest, Status::RemoteInvalidRequest, QpEvent::InvalidRequest)
        }
        Refusal::Length | Refusal::TooManyReads | Refusal::Key(KeyError::Misaligned) => {
            (Nak::InvalidRequest, Status::RemoteInvalidRequest, QpEvent::AccessError)
        }
        Refusal::Receive(PlaceError::TooLong) => {
            (Nak::InvalidRequest, Status::LocalLength, QpEvent::InvalidRequest)
        }
        Refusal::Receive(PlaceError::Key(_)) => {
            (Nak::RemoteOperation, Status::LocalProtection, QpEvent::Fatal)
        }
        Refusal::Key(_) => (Nak::RemoteAccess, Status::LocalAccess, QpEvent::AccessError),
    }
}
