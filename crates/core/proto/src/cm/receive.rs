//! What each received message does (IBTA 12.9.7).

use softverbs_wire::cm::{
    CommId, Drep, Dreq, Failover, Mad, Message, Mra, Padded, Rej, RejectReason, Rep, Req, Rtu,
    Subject,
};
use softverbs_wire::{Psn, Qpn};

use super::connection::Connection;
use super::{Agreement, Ece, Event, Ignored, Manager, ReadDepths, RemoteName, Route, State};
use crate::time::{Time, timeout_from_code};

/// The time-out code of the wait that our MRAs ask for: 69 s.
const SERVICE_TIMEOUT: u8 = 24;

pub(super) type Outcome = Result<(), Ignored>;

impl Manager {
    /// Takes a message that arrived by `route`.
    pub fn handle_mad(&mut self, now: Time, route: Route, mad: &Mad) -> Outcome {
        match mad.message()? {
            Message::Req(req) => self.on_req(now, route, mad, req),
            Message::Mra(mra) => self.on_mra(now, route, &mra),
            Message::Rej(rej) => self.on_rej(now, route, rej),
            Message::Rep(rep) => self.on_rep(now, route, mad, rep),
            Message::Rtu(rtu) => self.on_rtu(now, route, &rtu),
            Message::Dreq(dreq) => self.on_dreq(now, route, mad, &dreq),
            Message::Drep(drep) => self.on_drep(now, route, &drep),
            Message::SidrReq(req) => self.on_sidr_req(route, mad, req),
            Message::SidrRep(rep) => self.on_sidr_rep(route, rep),
            Message::Lap(lap) => self.on_lap(now, route, mad, lap),
            Message::Apr(apr) => self.on_apr(route, mad, apr),
        }
    }

    /// Runs `step` on the connection `ours`, if it is with this peer and its id `theirs`. Any id
    /// will do while we have not learnt it.
    pub(super) fn addressed(
        &mut self,
        route: Route,
        ours: CommId,
        theirs: CommId,
        step: impl FnOnce(&mut Self, &mut Connection) -> Outcome,
    ) -> Outcome {
        let outcome = self.with(ours, |manager, connection| {
            let is_theirs = [theirs, CommId::UNKNOWN].contains(&connection.remote_id);
            if connection.route.peer != route.peer || !is_theirs {
                return Err(Ignored::Unknown);
            }
            step(manager, connection)
        });
        outcome.unwrap_or(Err(Ignored::Unknown))
    }

    fn on_req(&mut self, now: Time, route: Route, mad: &Mad, req: Req) -> Outcome {
        if req.local_comm_id == CommId::UNKNOWN {
            return Err(Ignored::Unknown);
        }
        let name = RemoteName::Connection(route.peer, req.local_ca_guid, req.local_comm_id);
        if let Some(&id) = self.by_remote_name.get(&name) {
            self.with(id, |manager, connection| {
                if matches!(connection.state, State::ReqReceived | State::MraReqSent) {
                    manager.send_mra(connection, Subject::REQ, State::MraReqSent);
                }
            });
            return Err(Ignored::Duplicate);
        }
        let (id, transaction) = (self.unused_id(), mad.transaction_id());
        let mut connection =
            Connection::new(id, State::ReqReceived, route, req.service_id, transaction);
        connection.remote_id = req.local_comm_id;
        connection.is_xrc = req.is_xrc();
        let qp = RemoteName::Qp(route.peer, req.local_ca_guid, req.local_qpn);
        let verdict = if self.end_stale(now, qp) {
            Err(RejectReason::STALE_CONNECTION)
        } else {
            req.path_mtu.ok_or(RejectReason::INVALID_MTU)
        };
        let mtu = match verdict {
            Ok(mtu) => mtu,
            Err(reason) => {
                self.send(&connection, connection.rej(reason, Padded::default()));
                return Ok(());
            }
        };
        connection.agreement = Agreement {
            path: req.primary.reversed(),
            alternate: req.alternate.is_present().then(|| req.alternate.reversed()),
            mtu,
            remote_qpn: req.local_qpn,
            send_psn: req.starting_psn,
            receive_psn: Psn::new((self.random)()),
            depths: ReadDepths::from_peer(req.responder_resources, req.initiator_depth),
            retry_count: req.retry_count,
            rnr_retry_count: req.rnr_retry_count,
            remote_ece: Ece { vendor_id: req.vendor_id, options: mad.attribute_modifier() },
        };
        if connection.agreement.alternate.as_ref().is_some_and(|path| route.along(path) == route) {
            connection.failover = Failover::REJECTED;
        }
        connection.response_wait = timeout_from_code(req.local_cm_response_timeout);
        connection.max_retries = req.max_cm_retries;
        self.remember(&mut connection, name);
        self.remember(&mut connection, qp);
        self.report(&connection, Event::Request(route, Box::new(req)));
        self.store(connection);
        Ok(())
    }

    /// A peer that offers a QP again has forgotten the connection that we hold with it
    /// (IBTA 12.9.8.3.1). Returns whether there was one.
    fn end_stale(&mut self, now: Time, qp: RemoteName) -> bool {
        let Some(&old) = self.by_remote_name.get(&qp) else { return false };
        self.with(old, |manager, connection| {
            if connection.state == State::Established {
                manager.send_dreq(now, connection);
            }
        });
        true
    }

    fn send_mra(&mut self, connection: &mut Connection, subject: Subject, state: State) {
        connection.state = state;
        let mra = Mra {
            local_comm_id: connection.id,
            remote_comm_id: connection.remote_id,
            subject,
            service_timeout: SERVICE_TIMEOUT,
            ..Mra::default()
        };
        self.send(connection, connection.mad(mra));
    }

    fn on_mra(&mut self, now: Time, route: Route, mra: &Mra) -> Outcome {
        self.addressed(route, mra.remote_comm_id, mra.local_comm_id, |manager, connection| {
            match (mra.subject, connection.state) {
                (Subject::REQ, State::ReqSent)
                | (Subject::REP, State::RepSent)
                // That of a LAP.
                | (Subject::OTHER, State::Established) => {
                    let wait = timeout_from_code(mra.service_timeout) + connection.round_trip();
                    manager.extend_wait(now, connection, wait)
                }
                (_, state) => Err(Ignored::State(state)),
            }
        })
    }

    fn on_rep(&mut self, now: Time, route: Route, mad: &Mad, rep: Rep) -> Outcome {
        if rep.local_comm_id == CommId::UNKNOWN {
            return Err(Ignored::Unknown);
        }
        self.addressed(route, rep.remote_comm_id, rep.local_comm_id, |manager, connection| {
            match connection.state {
                State::ReqSent => {
                    manager.take_rep(now, connection, mad, rep);
                    return Ok(());
                }
                State::RepReceived | State::MraRepSent => {
                    manager.send_mra(connection, Subject::REP, State::MraRepSent);
                }
                State::Established => manager.send_rtu(connection),
                state => return Err(Ignored::State(state)),
            }
            Err(Ignored::Duplicate)
        })
    }

    fn take_rep(&mut self, now: Time, connection: &mut Connection, mad: &Mad, mut rep: Rep) {
        if connection.is_xrc {
            rep.local_qpn = Qpn::new(rep.local_eecn);
        }
        self.stop_timer(connection);
        connection.state = State::RepReceived;
        connection.remote_id = rep.local_comm_id;
        let name =
            RemoteName::Connection(connection.route.peer, rep.local_ca_guid, rep.local_comm_id);
        let qp = RemoteName::Qp(connection.route.peer, rep.local_ca_guid, rep.local_qpn);
        if self.end_stale(now, qp) || self.end_stale(now, name) {
            let reason = RejectReason::STALE_CONNECTION;
            self.send(connection, connection.rej(reason, Padded::default()));
            self.enter_idle(connection);
            let rej = Rej { reason, ..Rej::default() };
            return self.report(connection, Event::Rejected(Box::new(rej)));
        }
        self.remember(connection, name);
        self.remember(connection, qp);
        connection.failover = rep.failover;
        let agreement = &mut connection.agreement;
        agreement.remote_qpn = rep.local_qpn;
        agreement.send_psn = rep.starting_psn;
        // The REP has the last word, even where it exceeds what the REQ asked for.
        agreement.depths = ReadDepths::from_peer(rep.responder_resources, rep.initiator_depth);
        agreement.rnr_retry_count = rep.rnr_retry_count;
        agreement.remote_ece =
            Ece { vendor_id: rep.vendor_id(), options: mad.attribute_modifier() };
        let ack_timeout = &mut agreement.path.local_ack_timeout;
        *ack_timeout = sum_of_timeouts(*ack_timeout, rep.target_ack_delay);
        self.report(connection, Event::Reply(Box::new(rep)));
    }

    fn on_rtu(&mut self, now: Time, route: Route, rtu: &Rtu) -> Outcome {
        self.addressed(route, rtu.remote_comm_id, rtu.local_comm_id, |manager, connection| {
            expect(connection, State::RepSent)?;
            manager.establish(now, connection);
            Ok(())
        })
    }

    fn on_rej(&mut self, now: Time, route: Route, rej: Rej) -> Outcome {
        let mut ours = rej.remote_comm_id;
        if rej.reason == RejectReason::TIMEOUT && ours == CommId::UNKNOWN {
            let guid = u64::from_be_bytes(std::array::from_fn(|at| rej.info[at]));
            let name = RemoteName::Connection(route.peer, guid, rej.local_comm_id);
            ours = *self.by_remote_name.get(&name).ok_or(Ignored::Unknown)?;
        }
        self.addressed(route, ours, rej.local_comm_id, |manager, connection| {
            let state = connection.state;
            if !state.is_pending() && !matches!(state, State::Established | State::DreqSent) {
                return Err(Ignored::State(state));
            }
            manager.take_rej(now, connection, rej);
            Ok(())
        })
    }

    pub(super) fn take_rej(&mut self, now: Time, connection: &mut Connection, rej: Rej) {
        use State::{MraReqSent, RepSent, ReqReceived, ReqSent};
        let no_data_yet = matches!(connection.state, ReqSent | ReqReceived | MraReqSent | RepSent);
        if no_data_yet && rej.reason != RejectReason::STALE_CONNECTION {
            self.enter_idle(connection);
        } else {
            self.enter_time_wait(now, connection);
        }
        self.report(connection, Event::Rejected(Box::new(rej)));
    }

    fn on_dreq(&mut self, now: Time, route: Route, mad: &Mad, dreq: &Dreq) -> Outcome {
        let (ours, theirs) = (dreq.remote_comm_id, dreq.local_comm_id);
        let outcome = self.addressed(route, ours, theirs, |manager, connection| {
            if dreq.remote_qpn != connection.qpn && connection.state != State::Idle {
                return Err(Ignored::State(connection.state));
            }
            if connection.paths.knows(route) {
                connection.move_to(route);
            }
            match connection.state {
                // In RepSent, the RTU was lost.
                State::Established | State::RepSent => manager.take_dreq(connection),
                State::DreqSent => {
                    connection.transaction = mad.transaction_id();
                    manager.report(connection, Event::Disconnected { timed_out: false });
                    manager.send_drep(now, connection);
                }
                State::DreqReceived => return Err(Ignored::Duplicate),
                State::TimeWait | State::Idle => return Err(Ignored::Unknown),
                state => return Err(Ignored::State(state)),
            }
            connection.transaction = mad.transaction_id();
            if connection.disconnect_when_established && connection.state == State::DreqReceived {
                manager.send_drep(now, connection);
            }
            Ok(())
        });
        if outcome == Err(Ignored::Unknown) {
            // Our DREP was lost, or we have restarted: either way, the peer may stop asking.
            let drep = Drep { local_comm_id: ours, remote_comm_id: theirs, ..Drep::default() };
            self.transmit(route, None, Mad::new(mad.transaction_id(), drep));
        }
        outcome
    }

    pub(super) fn take_dreq(&mut self, connection: &mut Connection) {
        self.stop_timer(connection);
        connection.state = State::DreqReceived;
        self.forget_remote_qp(connection);
        self.report(connection, Event::Disconnected { timed_out: false });
    }

    fn on_drep(&mut self, now: Time, route: Route, drep: &Drep) -> Outcome {
        self.addressed(route, drep.remote_comm_id, drep.local_comm_id, |manager, connection| {
            expect(connection, State::DreqSent)?;
            manager.finish_disconnect(now, connection, false);
            Ok(())
        })
    }

    pub(super) fn finish_disconnect(
        &mut self,
        now: Time,
        connection: &mut Connection,
        timed_out: bool,
    ) {
        self.enter_time_wait(now, connection);
        self.report(connection, Event::Disconnected { timed_out });
    }
}

pub(super) fn expect(connection: &Connection, state: State) -> Outcome {
    if connection.state == state { Ok(()) } else { Err(Ignored::State(connection.state)) }
}

/// The time-out code nearest to the sum of two waits.
fn sum_of_timeouts(a: u8, b: u8) -> u8 {
    (a.max(b) + u8::from(a.abs_diff(b) <= 1)).min(31)
}
