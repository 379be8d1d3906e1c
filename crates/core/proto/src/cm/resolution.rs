//! Service id resolution (IBTA 12.11): one request and one reply, which finds a UD QP.

use softverbs_wire::Qpn;
use softverbs_wire::cm::{CommId, Mad, Padded, ServiceId, SidrRep, SidrReq, SidrStatus};

use super::connection::Connection;
use super::receive::{Outcome, expect};
use super::{Error, Event, Ignored, Manager, RemoteName, Route, State, Timing};
use crate::time::{Time, timeout_from_code};

impl Manager {
    /// Sends a SIDR_REQ.
    pub fn resolve(
        &mut self,
        now: Time,
        route: Route,
        (service_id, pkey): (ServiceId, u16),
        timing: Timing,
        private_data: &[u8],
    ) -> Result<CommId, Error> {
        let private_data = Padded::new(private_data)?;
        let id = self.unused_id();
        let transaction = self.new_transaction(id);
        let mut connection =
            Connection::new(id, State::SidrReqSent, route, service_id, transaction);
        connection.response_wait = timeout_from_code(timing.response_timeout);
        connection.max_retries = timing.retries;
        let req = SidrReq { request_id: id, pkey, service_id, private_data };
        let mad = connection.mad(req);
        self.ask(now, &mut connection, mad);
        self.store(connection);
        Ok(id)
    }

    /// Sends the SIDR_REP: the service's QP and Q_Key, or why there is none.
    pub fn answer_resolution(
        &mut self,
        id: CommId,
        answer: Result<(Qpn, u32), SidrStatus>,
        private_data: &[u8],
    ) -> Result<(), Error> {
        let private_data = Padded::new(private_data)?;
        self.call(id, |manager, connection| {
            connection.require(State::SidrReqReceived, "answer a SIDR_REQ")?;
            let (qpn, qkey) = answer.unwrap_or_default();
            let status = answer.err().unwrap_or(SidrStatus::SUCCESS);
            let rep = SidrRep { status, qpn, qkey, private_data, ..SidrRep::default() };
            manager.send_sidr_rep(connection, rep);
            Ok(())
        })
    }

    pub(super) fn send_sidr_rep(&mut self, connection: &mut Connection, rep: SidrRep) {
        connection.state = State::SidrRepSent;
        let (request_id, service_id) = (connection.remote_id, connection.service);
        self.send_and_keep(connection, connection.mad(SidrRep { request_id, service_id, ..rep }));
    }

    pub(super) fn on_sidr_req(&mut self, route: Route, mad: &Mad, req: SidrReq) -> Outcome {
        let name = RemoteName::Resolution(route, req.request_id);
        if let Some(&id) = self.by_remote_name.get(&name) {
            self.with(id, |manager, connection| manager.send_again(connection));
            return Err(Ignored::Duplicate);
        }
        let (id, transaction) = (self.unused_id(), mad.transaction_id());
        let mut connection =
            Connection::new(id, State::SidrReqReceived, route, req.service_id, transaction);
        connection.remote_id = req.request_id;
        self.remember(&mut connection, name);
        self.report(&connection, Event::ResolutionRequest(route, Box::new(req)));
        self.store(connection);
        Ok(())
    }

    pub(super) fn on_sidr_rep(&mut self, route: Route, rep: SidrRep) -> Outcome {
        self.addressed(route, rep.request_id, CommId::UNKNOWN, |manager, connection| {
            expect(connection, State::SidrReqSent)?;
            manager.take_sidr_rep(connection, rep);
            Ok(())
        })
    }

    pub(super) fn take_sidr_rep(&mut self, connection: &mut Connection, rep: SidrRep) {
        self.enter_idle(connection);
        self.report(connection, Event::Resolved(Box::new(rep)));
    }
}
