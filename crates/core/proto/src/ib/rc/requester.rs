//! The sending half of an RC QP: requests in order, and again from the oldest that was lost.

use std::collections::VecDeque;

use softverbs_wire::Psn;
use softverbs_wire::roce::{AtomicEth, Body, Header, Reth};

use super::early::Early;
use super::retry::{Expiry, Retries, Retry};
use super::window::SendWindow;
use crate::ib::segment::Segment;
use crate::ib::{Context, Link, SendError, Shortcut};
use crate::verbs::{Core, Host, MigState, Operation, SendFlags, Status};

/// The PSNs of a Read request or an atomic that is still to be answered in full.
#[derive(Clone, Copy, Debug)]
pub(super) struct Fetch {
    pub first: Psn,
    pub end: Psn,
}

/// Whether requests are sent as packets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Flow {
    #[default]
    Running,
    /// No further request starts.
    Draining,
    /// Another transport has the send queue.
    Suspended,
}

/// In sequence order, `oldest <= next <= sent <= assigned`.
#[derive(Debug, Default)]
pub struct Requester {
    flow: Flow,
    /// The oldest PSN that is not acknowledged.
    pub(super) oldest: Psn,
    /// The PSN to transmit next, and the number of the request that it lies in or before.
    pub(super) next: Psn,
    cursor: u64,
    /// One past the newest PSN that was ever transmitted.
    pub(super) sent: Psn,
    /// One past the last PSN of the newest request that has started.
    assigned: Psn,
    /// Packets sent since one asked for an ACK.
    unrequested: u32,
    pub(super) fetches: VecDeque<Fetch>,
    /// We have gone back and seen no progress since, so further signs of loss are old news.
    pub(super) recovering: bool,
    /// The newest response that came beyond a missing one.
    pub(super) stray: Psn,
    /// The highest PSN beyond `oldest` for which data has come.
    pub(super) newest_data: Option<Psn>,
    /// For how many more PSNs requests ask for selective repair. `None` if none ever has.
    pub(super) selective_psns: Option<u32>,
    /// The responses that came beyond a missing one, and one past the newest PSN that they answer.
    pub(super) early: Early,
    pub(super) answered: Option<Psn>,
    /// The link is full and its peer may be dead, so the timer runs although nothing is out.
    is_held_up: bool,
    pub(super) window: SendWindow,
    pub(super) retry: Retry,
}

impl Requester {
    pub const fn retries(&self) -> Retries {
        self.retry.counts
    }

    pub fn start(&mut self, core: &Core) {
        let psn = core.attr().sq_psn;
        *self = Self {
            oldest: psn,
            next: psn,
            sent: psn,
            assigned: psn,
            cursor: core.sq.started(),
            fetches: VecDeque::with_capacity(core.attr().max_rd_atomic.into()),
            window: SendWindow::new(core.attr().path_mtu),
            retry: Retry::new(core.path_owner()),
            ..Self::default()
        };
    }

    pub const fn next_new_psn(&self) -> Psn {
        self.assigned
    }

    /// Whether every request that has started has completed.
    pub fn is_idle(&self, core: &Core) -> bool {
        core.sq.completed() == core.sq.started() && !self.retry.waits_for_receiver()
    }

    /// Says whether to hold back the requests that have not started.
    pub fn set_draining(&mut self, drains: bool) {
        self.flow = if drains { Flow::Draining } else { Flow::Running };
    }

    /// Leaves the send queue to another transport, which numbers requests with PSNs as we would.
    pub fn suspend(&mut self) {
        self.flow = Flow::Suspended;
    }

    /// Takes the send queue back. The requests that have started and not completed have the PSNs
    /// from `oldest` up to `assigned`, and are sent from their beginning.
    pub fn resume(&mut self, core: &Core, (oldest, assigned): (Psn, Psn)) {
        if std::mem::take(&mut self.flow) == Flow::Suspended {
            self.retry.on_resumption(oldest != self.oldest);
            (self.oldest, self.sent, self.assigned) = (oldest, oldest, assigned);
            self.recovering = false;
            self.go_back(core);
        }
    }

    /// Takes the Sends and Writes before `next` as acknowledged, on the word of another transport.
    pub fn acknowledge_before(&mut self, cx: &mut Context<'_, impl Host, impl Link>, next: Psn) {
        let is_outstanding = next.since(self.oldest) <= self.sent.since(self.oldest);
        if is_outstanding && self.fetches.is_empty() && cx.core.state().sends() {
            self.progress_to(cx, next);
            self.transmit(cx);
        }
    }

    #[inline]
    pub fn transmit(&mut self, cx: &mut Context<'_, impl Host, impl Link>) {
        if self.flow == Flow::Suspended {
            return;
        }
        while cx.core.state().sends() && !self.retry.waits_for_receiver() {
            if self.cursor == cx.core.sq.started() && !self.start_request(cx) {
                return;
            }
            let wqe = cx.core.sq.wqe(self.cursor);
            let done = self.next.since(Psn::new(wqe.first_sequence));
            if wqe.failure.is_some() {
                return self.complete_finished(cx);
            }
            if done >= wqe.sequence_count {
                self.cursor += 1;
                continue;
            }
            let sent = if wqe.operation.fetches() {
                self.send_fetch(cx, done)
            } else {
                self.send_segment(cx, done)
            };
            match sent {
                Ok(()) => {}
                Err(SendError::Full) => return self.on_full(cx),
                Err(SendError::Key(_)) => {
                    cx.core.sq.wqe_mut(self.cursor).failure = Some(Status::LocalProtection);
                }
            }
        }
    }

    #[inline]
    fn on_full(&mut self, cx: &Context<'_, impl Host, impl Link>) {
        if self.oldest == self.sent && cx.link.is_in_doubt() {
            self.is_held_up = true;
            self.retry.on_sent(cx.host, cx.core.attr(), cx.link.shape(), None);
        }
    }

    /// Whether the peer's silence would keep a request from completing.
    #[inline]
    pub(super) fn awaits_peer(&self) -> bool {
        self.oldest != self.sent || self.is_held_up
    }

    /// Gives the next waiting request its PSNs, if it may start.
    #[inline]
    fn start_request(&mut self, cx: &mut Context<'_, impl Host, impl Link>) -> bool {
        while let Some(number) = cx.core.startable().filter(|_| self.flow == Flow::Running) {
            let wqe = cx.core.sq.wqe(number);
            if wqe.flags.contains(SendFlags::FENCE) && !self.fetches.is_empty() {
                return false;
            }
            let one_sided = matches!(
                wqe.operation,
                Operation::Write { immediate: None, .. } | Operation::Read { .. }
            );
            if one_sided && self.oldest != self.assigned && cx.link.prefers_to_wait(wqe.len) {
                return false;
            }
            let done = self.take_shortcut(cx, number) || cx.core.carry_out_locally(cx.host, number);
            let mtu = cx.core.attr().path_mtu;
            let wqe = cx.core.sq.wqe_mut(number);
            wqe.first_sequence = self.assigned.get();
            wqe.sequence_count = if done { 0 } else { mtu.packets(wqe.len) };
            self.assigned += wqe.sequence_count;
            cx.core.sq.start();
            if !done {
                return true;
            }
            self.cursor += 1;
            self.complete_finished(cx);
        }
        false
    }

    #[inline]
    fn take_shortcut(&self, cx: &mut Context<'_, impl Host, impl Link>, number: u64) -> bool {
        let wqe = cx.core.sq.wqe(number);
        let (writes, remote) = match wqe.operation {
            Operation::Write { to, immediate: None } => (true, to),
            Operation::Read { from } => (false, from),
            _ => return false,
        };
        wqe.failure.is_none()
            && self.fetches.is_empty()
            // Only packets can arm the pair.
            && cx.core.attr().path_mig_state != MigState::Rearm
            && cx.link.shortcut(&Shortcut {
                writes,
                local: cx.core.sq.buffers(number),
                remote,
                len: wqe.len,
                psn: self.assigned,
                idle: self.oldest == self.assigned,
            })
    }

    /// Sends the packet or burst that follows the first `done` PSNs of a Send or Write.
    #[inline]
    fn send_segment(
        &mut self,
        cx: &mut Context<'_, impl Host, impl Link>,
        done: u32,
    ) -> Result<(), SendError> {
        let (mtu, limit) = (cx.core.attr().path_mtu, self.window.limit(cx.link.shape()));
        let in_flight = self.next.since(self.oldest);
        if in_flight >= limit {
            return Err(SendError::Full);
        }
        let packets = (limit / 4).saturating_sub(self.unrequested).clamp(1, limit - in_flight);
        let mut segment = Segment::at(cx, (self.cursor, done * mtu.bytes()), self.next, packets);
        let count = mtu.packets(segment.len);
        // Ask at the end of a message, and four times a window, so that a lost ACK stops nothing.
        segment.ack_req = segment.offset + segment.len == cx.core.sq.wqe(self.cursor).len
            || self.unrequested + count >= limit / 4
            || in_flight + count >= limit;
        segment.selective = self.is_selective();
        let sent = mtu.packets(segment.send(cx)?);
        let has_asked = segment.ack_req && sent == count;
        self.unrequested = if has_asked { 0 } else { self.unrequested + sent };
        self.advance(cx, sent, has_asked);
        Ok(())
    }

    /// Sends an atomic or a FLUSH, or asks for what follows the first `done` PSNs of a Read.
    fn send_fetch(
        &mut self,
        cx: &mut Context<'_, impl Host, impl Link>,
        done: u32,
    ) -> Result<(), SendError> {
        let (wqe, attr, shape) = (cx.core.sq.wqe(self.cursor), cx.core.attr(), cx.link.shape());
        let (is_new, in_flight) = (self.next == self.sent, self.next.since(self.oldest));
        let span = self.window.read_span(shape, attr, cx.link.repairs_selectively());
        let span = span.min(cx.link.read_limit());
        let count = if is_new {
            span.min(wqe.sequence_count - done)
        } else {
            // All of it could overflow the same queue again. Only our own responder is known to take
            // a repeat of just the middle, and it would take that for new if it had missed the whole.
            let fetch = self.fetch_at(self.next);
            let has_begun = self.newest_data.unwrap_or(self.oldest.previous()) - fetch.first >= 0;
            let splits = has_begun && cx.link.repairs_selectively();
            fetch.end.since(self.next).min(if splits { span } else { u32::MAX })
        };
        // With a depth of 0 adapters still send one, which the peer then refuses.
        let no_slot = is_new && self.fetches.len() >= usize::from(attr.max_rd_atomic.max(1));
        if no_slot || (in_flight > 0 && in_flight + count > self.window.limit(shape)) {
            return Err(SendError::Full);
        }
        // As on an adapter, the local keys are not looked at until the response comes.
        let selective = is_new && self.is_selective();
        let header = Self::fetch_header(cx, self.cursor, (self.next, count));
        cx.link.send(&Header { selective, ..header }, 0, |_| Ok(()))?;
        if is_new {
            self.fetches.push_back(Fetch { first: self.next, end: self.next + count });
        }
        self.advance(cx, count, true);
        Ok(())
    }

    /// The fetch that `psn` lies in. A repeated request must lie within an original one.
    pub(super) fn fetch_at(&self, psn: Psn) -> Fetch {
        let original = self.fetches.iter().find(|fetch| fetch.end - psn > 0);
        *original.expect("a fetch is kept until it is answered")
    }

    /// The packet that asks for `count` PSNs of request `number`, from `psn` on.
    pub(super) fn fetch_header(
        cx: &Context<'_, impl Host, impl Link>,
        number: u64,
        (psn, count): (Psn, u32),
    ) -> Header {
        let (wqe, attr) = (cx.core.sq.wqe(number), cx.core.attr());
        let body = match wqe.operation {
            Operation::Read { from } => {
                let offset = psn.since(Psn::new(wqe.first_sequence)) * attr.path_mtu.bytes();
                Body::ReadRequest(Reth {
                    addr: from.addr.wrapping_add(offset.into()),
                    rkey: from.rkey,
                    len: (wqe.len - offset).min(count.saturating_mul(attr.path_mtu.bytes())),
                })
            }
            Operation::Atomic { at, op } => {
                Body::Atomic(AtomicEth { addr: at.addr, rkey: at.rkey, op })
            }
            Operation::AtomicWrite { to, word } => {
                Body::AtomicWrite { reth: Reth { addr: to.addr, rkey: to.rkey, len: 8 }, word }
            }
            Operation::Flush { at, len, feth } => {
                Body::Flush { feth, reth: Reth { addr: at.addr, rkey: at.rkey, len } }
            }
            _ => unreachable!("no other operation fetches"),
        };
        Header { ack_req: true, srq: wqe.srq, ..cx.header(psn, body) }
    }

    #[inline]
    fn advance(&mut self, cx: &Context<'_, impl Host, impl Link>, count: u32, answered: bool) {
        let sample = (answered && self.next == self.sent).then_some(self.next);
        (self.next, self.is_held_up) = (self.next + count, false);
        if self.next - self.sent > 0 {
            self.sent = self.next;
        }
        self.retry.on_sent(cx.host, cx.core.attr(), cx.link.shape(), sample);
    }

    /// Records that everything before `next` is done, and completes what that finishes.
    #[inline]
    pub(super) fn progress_to(&mut self, cx: &mut Context<'_, impl Host, impl Link>, next: Psn) {
        let count = next.since(self.oldest);
        if count == 0 {
            return;
        }
        let overtaken = self.next.since(self.oldest) <= count;
        self.oldest = next;
        self.recovering = false;
        self.selective_psns = self.selective_psns.map(|left| left.saturating_sub(count));
        self.newest_data.take_if(|psn| *psn - next < 0);
        self.fetches.pop_front_if(|fetch| fetch.end == next);
        let (attr, shape) = (cx.core.attr(), cx.link.shape());
        self.window.on_acknowledged(count, shape, attr.path_mtu);
        self.retry.on_progress(cx.host, attr, shape, next);
        self.complete_finished(cx);
        if overtaken {
            self.go_back(cx.core);
        }
    }

    /// Completes the oldest requests for as long as they are acknowledged or have failed.
    #[inline]
    fn complete_finished(&mut self, cx: &mut Context<'_, impl Host, impl Link>) {
        while cx.core.sq.completed() < cx.core.sq.started() {
            let wqe = cx.core.sq.wqe(cx.core.sq.completed());
            if self.oldest.since(Psn::new(wqe.first_sequence)) >= wqe.sequence_count {
                cx.core.complete_send(cx.host);
            } else if let Some(status) = wqe.failure {
                cx.core.fail_send(cx.host, status);
            } else {
                break;
            }
        }
        self.cursor = self.cursor.max(cx.core.sq.completed());
    }

    /// Makes the oldest unacknowledged PSN the next to be transmitted.
    #[inline]
    pub(super) fn go_back(&mut self, core: &Core) {
        (self.next, self.cursor, self.answered) = (self.oldest, core.sq.completed(), None);
        self.early.clear();
    }

    pub fn on_timer(&mut self, cx: &mut Context<'_, impl Host, impl Link>) {
        if !cx.core.state().sends() {
            return;
        }
        let (outstanding, may_migrate) = (self.awaits_peer(), self.may_migrate(cx.core));
        let expiry = self.retry.on_timer(cx, outstanding, may_migrate);
        self.report_stall(cx);
        match expiry {
            Expiry::GiveUp if may_migrate => self.migrate(cx),
            Expiry::Wait => return,
            Expiry::Resume => self.recovering = false,
            Expiry::Resend => {
                self.recovering = false;
                self.window.on_timeout();
                self.go_back(cx.core);
            }
            Expiry::GiveUp => return cx.core.fail_send(cx.host, Status::RetryExceeded),
        }
        self.transmit(cx);
    }
}
