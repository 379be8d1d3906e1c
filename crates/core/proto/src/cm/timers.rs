//! Resending, and the ways in which a wait ends unanswered: a time-out, the peer's death, or a host
//! that has no connection manager.

use std::time::Duration;

use softverbs_wire::cm::{CommId, Mad, Rej, RejectReason, SidrRep, SidrStatus};

use super::connection::{Connection, Resend};
use super::{Event, Ignored, Manager, Peer, Slot, State};
use crate::time::Time;

/// A peer chooses the wait between our REPs. This keeps a tiny one from making us spin.
const MIN_WAIT: Duration = Duration::from_millis(1);

impl Manager {
    /// When [`Self::handle_timeout`] is next due.
    pub fn next_deadline(&self) -> Option<Time> {
        self.deadlines.first().map(|&(deadline, _)| deadline)
    }

    pub fn handle_timeout(&mut self, now: Time) {
        while let Some(&(_, id)) = self.deadlines.first().filter(|(deadline, _)| *deadline <= now) {
            self.deadlines.pop_first();
            self.with(id, |manager, connection| manager.expire(now, connection));
        }
    }

    /// Ends every connection with a process as if its kernel had cleaned up after it.
    pub fn handle_peer_death(&mut self, now: Time, slot: Slot) {
        let is_with_it = |c: &&Connection| c.route.peer == Peer::Process(slot) && !c.peer_is_dead;
        let mut ids: Vec<CommId> =
            self.connections.values().filter(is_with_it).map(|c| c.id).collect();
        // The table's order differs from run to run, and a simulation must not.
        ids.sort_unstable();
        for id in ids {
            self.with(id, |manager, connection| manager.end_with_dead_peer(now, connection));
        }
    }

    /// Whether the connection's REQ or SIDR_REQ has had no reply.
    pub fn is_unanswered(&self, id: CommId) -> bool {
        matches!(self.state(id), Some(State::ReqSent | State::SidrReqSent))
    }

    /// Nothing receives packets on the peer's host. An unanswered request ends as it would if that
    /// host had a connection manager and no listener.
    pub fn handle_closed_port(&mut self, now: Time, id: CommId) {
        self.with(id, |manager, connection| match connection.state {
            State::ReqSent => {
                let rej = Rej { reason: RejectReason::INVALID_SERVICE_ID, ..Rej::default() };
                manager.take_rej(now, connection, rej);
            }
            State::SidrReqSent => {
                let refusal = SidrRep { status: SidrStatus::UNSUPPORTED, ..SidrRep::default() };
                manager.take_sidr_rep(connection, refusal);
            }
            _ => {}
        });
    }

    fn end_with_dead_peer(&mut self, now: Time, connection: &mut Connection) {
        // Another process may take the slot, and must not be mistaken for this one.
        connection.peer_is_dead = true;
        self.forget(connection, |_| true);
        let rej = |reason| Rej { reason, ..Rej::default() };
        match connection.state {
            State::ReqSent | State::RepReceived | State::MraRepSent => {
                self.take_rej(now, connection, rej(RejectReason::CONSUMER));
            }
            State::ReqReceived | State::MraReqSent | State::RepSent => {
                self.take_rej(now, connection, rej(RejectReason::TIMEOUT));
            }
            State::Established => self.take_dreq(connection),
            State::DreqSent => self.finish_disconnect(now, connection, false),
            State::SidrReqSent => {
                let refusal = SidrRep { status: SidrStatus::REJECTED, ..SidrRep::default() };
                self.take_sidr_rep(connection, refusal);
            }
            _ => {}
        }
    }

    fn expire(&mut self, now: Time, connection: &mut Connection) {
        connection.deadline = None;
        if let Some(resend) = &mut connection.resend
            && (connection.patient || resend.retries_left > 0)
        {
            resend.retries_left -= u8::from(!connection.patient);
            let deadline = now + resend.wait;
            if let Some(other) =
                connection.paths.other.filter(|_| connection.state == State::DreqSent)
            {
                self.transmit(other, None, resend.mad.clone());
            }
            self.set_deadline(connection, deadline);
            return self.send_again(connection);
        }
        let event = match connection.state {
            State::Established => return self.on_path_timer(connection),
            State::DreqSent => return self.finish_disconnect(now, connection, true),
            State::TimeWait => Event::TimeWaitExit,
            _ => Event::TimedOut,
        };
        self.enter_idle(connection);
        self.report(connection, event);
    }

    /// Sends a message, and again on a timer until it is answered.
    pub(super) fn ask(&mut self, now: Time, connection: &mut Connection, mad: Mad) {
        self.send_and_keep(connection, mad);
        self.set_deadline(connection, now + connection.response_wait.max(MIN_WAIT));
    }

    pub(super) fn send_and_keep(&mut self, connection: &mut Connection, mad: Mad) {
        let (wait, retries_left) = (connection.response_wait.max(MIN_WAIT), connection.max_retries);
        self.send(connection, mad.clone());
        connection.resend = Some(Box::new(Resend { mad, wait, retries_left, extended: false }));
    }

    pub(super) fn send_again(&mut self, connection: &Connection) {
        if let Some(resend) = &connection.resend {
            let earlier = self.transmits.len();
            self.send(connection, resend.mad.clone());
            self.transmits.range_mut(earlier..).for_each(|transmit| transmit.is_repeat = true);
        }
    }

    /// Obeys the first MRA. Obeying each would let a peer that never decides hold us for ever.
    pub(super) fn extend_wait(
        &mut self,
        now: Time,
        connection: &mut Connection,
        wait: Duration,
    ) -> Result<(), Ignored> {
        let resend = connection.resend.as_mut().filter(|resend| !resend.extended);
        let resend = resend.ok_or(Ignored::Duplicate)?;
        (resend.wait, resend.extended) = (wait.max(MIN_WAIT), true);
        self.set_deadline(connection, now + wait);
        Ok(())
    }

    pub(super) fn set_deadline(&mut self, connection: &mut Connection, deadline: Time) {
        if let Some(old) = connection.deadline.replace(deadline) {
            self.deadlines.remove(&(old, connection.id));
        }
        self.deadlines.insert((deadline, connection.id));
    }

    pub(super) fn stop_timer(&mut self, connection: &mut Connection) {
        connection.resend = None;
        if let Some(old) = connection.deadline.take() {
            self.deadlines.remove(&(old, connection.id));
        }
    }
}
