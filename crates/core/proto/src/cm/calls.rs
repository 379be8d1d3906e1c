//! What the user asks of a connection.

use softverbs_wire::cm::{
    CommId, Padded, RejectReason, Rep, Req, Rtu, SidrRep, SidrStatus, TransportType,
};
use softverbs_wire::{Psn, Qpn};

use super::connection::Connection;
use super::{Agreement, Connect, Error, Event, Manager, Offer, Route, State};
use crate::time::{Time, timeout_from_code};

/// The most that the three-bit retry counts hold.
const MAX_RETRY_COUNT: u8 = 7;
const MAX_CM_RETRIES: u8 = 15;
/// The time-out code of the longest that we take to acknowledge a packet: 134 ms.
const TARGET_ACK_DELAY: u8 = 15;

impl Manager {
    /// Sends a REQ.
    pub fn connect(&mut self, now: Time, to: Connect, offer: &Offer) -> Result<CommId, Error> {
        let private_data = Padded::new(offer.private_data)?;
        let id = self.unused_id();
        let route = Route { peer: to.peer, local: to.path.local_gid, remote: to.path.remote_gid };
        let transaction = self.new_transaction(id);
        let mut connection = Connection::new(id, State::ReqSent, route, to.service, transaction);
        (connection.ca_guid, connection.qpn) = (offer.ca_guid, offer.qpn);
        connection.is_xrc = to.transport == TransportType::EXTENDED;
        connection.agreement = Agreement {
            path: to.path.clone(),
            alternate: to.alternate.clone(),
            mtu: to.mtu,
            receive_psn: Psn::new((self.random)()),
            depths: offer.depths,
            retry_count: to.retry_count.min(MAX_RETRY_COUNT),
            ..Agreement::default()
        };
        connection.response_wait =
            timeout_from_code(to.timing.response_timeout) + connection.round_trip();
        connection.max_retries = to.timing.retries.min(MAX_CM_RETRIES);
        let req = connection.mad(Req {
            local_comm_id: id,
            vendor_id: offer.ece.vendor_id,
            service_id: to.service,
            local_ca_guid: offer.ca_guid,
            local_qpn: offer.qpn,
            responder_resources: offer.depths.incoming,
            initiator_depth: offer.depths.outgoing,
            remote_cm_response_timeout: to.timing.response_timeout,
            local_cm_response_timeout: to.timing.response_timeout,
            transport_type: to.transport,
            extended_transport_type: if connection.is_xrc { Req::XRC } else { 0 },
            flow_control: offer.flow_control,
            starting_psn: connection.agreement.receive_psn,
            retry_count: connection.agreement.retry_count,
            pkey: to.pkey,
            path_mtu: Some(to.mtu),
            rnr_retry_count: offer.rnr_retry_count.min(MAX_RETRY_COUNT),
            max_cm_retries: connection.max_retries,
            srq: offer.srq,
            primary: to.path,
            alternate: to.alternate.unwrap_or_default(),
            private_data,
            ..Req::default()
        });
        self.ask(now, &mut connection, req.with_attribute_modifier(offer.ece.options));
        self.store(connection);
        Ok(id)
    }

    /// Whether [`Self::accept`] would succeed, for a caller who must first change its QP.
    pub fn check_accept(&self, id: CommId, private_data: &[u8]) -> Result<(), Error> {
        match self.state(id).ok_or(Error::Unknown(id))? {
            State::ReqReceived | State::MraReqSent => {}
            state => return Err(Error::State { action: "accept", state }),
        }
        Ok(Padded::<196>::new(private_data).map(drop)?)
    }

    /// Answers a REQ with a REP. The QP must be ready to receive.
    pub fn accept(&mut self, now: Time, id: CommId, offer: &Offer) -> Result<(), Error> {
        self.check_accept(id, offer.private_data)?;
        let private_data = Padded::new(offer.private_data)?;
        self.call(id, |manager, connection| {
            (connection.ca_guid, connection.qpn) = (offer.ca_guid, offer.qpn);
            connection.agreement.depths = offer.depths;
            connection.state = State::RepSent;
            let rep = Rep {
                local_comm_id: id,
                remote_comm_id: connection.remote_id,
                local_qpn: if connection.is_xrc { Qpn::default() } else { offer.qpn },
                local_eecn: if connection.is_xrc { offer.qpn.get() } else { 0 },
                starting_psn: connection.agreement.receive_psn,
                responder_resources: offer.depths.incoming,
                initiator_depth: offer.depths.outgoing,
                target_ack_delay: TARGET_ACK_DELAY,
                failover: connection.failover,
                flow_control: offer.flow_control,
                rnr_retry_count: offer.rnr_retry_count.min(MAX_RETRY_COUNT),
                srq: offer.srq || connection.is_xrc,
                local_ca_guid: offer.ca_guid,
                private_data,
                ..Rep::default()
            };
            let rep = connection.mad(rep.with_vendor_id(offer.ece.vendor_id));
            manager.ask(now, connection, rep.with_attribute_modifier(offer.ece.options));
            Ok(())
        })
    }

    /// Answers a REP with an RTU. The QP must be ready to send.
    pub fn confirm(&mut self, id: CommId) -> Result<(), Error> {
        self.call(id, |manager, connection| {
            if !matches!(connection.state, State::RepReceived | State::MraRepSent) {
                return Err(connection.wrong_state("confirm"));
            }
            connection.state = State::Established;
            manager.send_rtu(connection);
            manager.start_paths(connection);
            Ok(())
        })
    }

    /// Data has arrived, so the peer has the REP, whatever became of its RTU.
    pub fn notify_established(&mut self, now: Time, id: CommId) -> Result<(), Error> {
        self.call(id, |manager, connection| {
            connection.require(State::RepSent, "take data for an RTU")?;
            manager.establish(now, connection);
            Ok(())
        })
    }

    /// Refuses or abandons a connection that is not established yet.
    pub fn reject(
        &mut self,
        now: Time,
        id: CommId,
        reason: RejectReason,
        private_data: &[u8],
    ) -> Result<(), Error> {
        let private_data = Padded::new(private_data)?;
        self.call(id, |manager, connection| {
            if !connection.state.is_pending() {
                return Err(connection.wrong_state("reject"));
            }
            manager.send_rej(now, connection, reason, private_data);
            Ok(())
        })
    }

    /// Sends a DREQ, or the DREP that the peer's DREQ awaits. Asking again does nothing.
    pub fn disconnect(&mut self, now: Time, id: CommId) -> Result<(), Error> {
        self.call(id, |manager, connection| {
            match connection.state {
                State::Established => manager.send_dreq(now, connection),
                State::DreqReceived => manager.send_drep(now, connection),
                State::RepSent => connection.disconnect_when_established = true,
                State::DreqSent | State::TimeWait | State::Idle => {}
                _ => return Err(connection.wrong_state("disconnect")),
            }
            Ok(())
        })
    }

    /// Gives up the id, telling the peer whatever its state calls for. No more events follow.
    pub fn release(&mut self, now: Time, id: CommId) {
        self.with(id, |manager, connection| {
            connection.released = true;
            match connection.state {
                State::ReqSent => {
                    manager.send_rej(now, connection, RejectReason::TIMEOUT, Padded::default());
                }
                state if state.is_pending() => {
                    manager.send_rej(now, connection, RejectReason::CONSUMER, Padded::default());
                }
                State::Established => manager.send_dreq(now, connection),
                State::DreqReceived => manager.send_drep(now, connection),
                State::DreqSent => {}
                State::TimeWait => manager.limit_time_wait(now, connection),
                State::SidrReqReceived => {
                    let refusal = SidrRep { status: SidrStatus::REJECTED, ..SidrRep::default() };
                    manager.send_sidr_rep(connection, refusal);
                    manager.enter_idle(connection);
                }
                _ => manager.enter_idle(connection),
            }
            // Nobody is left to end the wait.
            connection.patient = false;
        });
    }

    /// Releases a request without a word, so that the peer asks again: for a full backlog.
    pub fn discard(&mut self, id: CommId) {
        self.with(id, |manager, connection| {
            connection.released = true;
            manager.enter_idle(connection);
        });
    }

    pub(super) fn call(
        &mut self,
        id: CommId,
        step: impl FnOnce(&mut Self, &mut Connection) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.with(id, step).unwrap_or(Err(Error::Unknown(id)))
    }

    pub(super) fn establish(&mut self, now: Time, connection: &mut Connection) {
        connection.state = State::Established;
        self.stop_timer(connection);
        self.report(connection, Event::Established);
        self.start_paths(connection);
        if connection.disconnect_when_established {
            self.send_dreq(now, connection);
        }
    }

    fn send_rej(
        &mut self,
        now: Time,
        connection: &mut Connection,
        reason: RejectReason,
        data: Padded<148>,
    ) {
        self.send(connection, connection.rej(reason, data));
        if connection.state == State::RepSent {
            self.enter_time_wait(now, connection);
        } else {
            self.enter_idle(connection);
        }
    }

    pub(super) fn send_rtu(&mut self, connection: &Connection) {
        let (local_comm_id, remote_comm_id) = (connection.id, connection.remote_id);
        let rtu = Rtu { local_comm_id, remote_comm_id, ..Rtu::default() };
        self.send(connection, connection.mad(rtu));
    }

    pub(super) fn send_dreq(&mut self, now: Time, connection: &mut Connection) {
        connection.state = State::DreqSent;
        self.forget_remote_qp(connection);
        connection.transaction = self.new_transaction(connection.id);
        let dreq = connection.dreq();
        self.ask(now, connection, dreq);
        self.schedule_second_dreq(now, connection);
    }

    pub(super) fn send_drep(&mut self, now: Time, connection: &mut Connection) {
        self.send(connection, connection.drep());
        self.enter_time_wait(now, connection);
    }
}
