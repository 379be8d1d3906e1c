//! One connection's record, and the messages that follow from it.

use std::time::Duration;

use softverbs_wire::Qpn;
use softverbs_wire::cm::{
    CommId, Drep, Dreq, Failover, Mad, Message, Padded, Rej, RejectReason, ServiceId, Subject,
};

use super::paths::Paths;
use super::{Agreement, Error, Peer, RemoteName, Route, State};
use crate::time::{Time, timeout_from_code};

#[derive(Default)]
pub(super) struct Connection {
    pub id: CommId,
    pub remote_id: CommId,
    pub state: State,
    pub route: Route,
    pub service: ServiceId,
    /// That of the exchange under way: answers repeat their question's.
    pub transaction: u64,
    pub ca_guid: u64,
    pub qpn: Qpn,
    /// A REP then names its QP in the field of the EE context (IBTA annex A14).
    pub is_xrc: bool,
    pub agreement: Agreement,
    /// What the REP says of the alternate path.
    pub failover: Failover,
    pub paths: Paths,
    /// Its keys in the manager's index.
    pub remote_names: Vec<RemoteName>,
    pub response_wait: Duration,
    pub max_retries: u8,
    pub deadline: Option<Time>,
    /// The last message, while it may have to be sent again.
    pub resend: Option<Box<Resend>>,
    pub patient: bool,
    /// The state for which the exit MAD was last reported.
    pub exit_mad_state: State,
    pub peer_is_dead: bool,
    pub disconnect_when_established: bool,
    /// Its user has gone, so it reports nothing and is dropped on becoming idle.
    pub released: bool,
}

pub(super) struct Resend {
    pub mad: Mad,
    pub wait: Duration,
    pub retries_left: u8,
    /// An MRA has lengthened the wait.
    pub extended: bool,
}

impl Connection {
    pub fn new(
        id: CommId,
        state: State,
        route: Route,
        service: ServiceId,
        transaction: u64,
    ) -> Self {
        Self {
            id,
            state,
            route,
            service,
            transaction,
            failover: Failover::ACCEPTED,
            paths: Paths { is_active: state == State::ReqSent, ..Paths::default() },
            patient: matches!(route.peer, Peer::Process(_)),
            ..Self::default()
        }
    }

    pub fn round_trip(&self) -> Duration {
        timeout_from_code(self.agreement.path.local_ack_timeout)
    }

    pub fn wrong_state(&self, action: &'static str) -> Error {
        Error::State { action, state: self.state }
    }

    pub fn require(&self, state: State, action: &'static str) -> Result<(), Error> {
        if self.state == state { Ok(()) } else { Err(self.wrong_state(action)) }
    }

    pub fn mad(&self, message: impl Into<Message>) -> Mad {
        Mad::new(self.transaction, message)
    }

    pub fn dreq(&self) -> Mad {
        let (local_comm_id, remote_comm_id, remote_qpn) =
            (self.id, self.remote_id, self.agreement.remote_qpn);
        self.mad(Dreq { local_comm_id, remote_comm_id, remote_qpn, ..Dreq::default() })
    }

    pub fn drep(&self) -> Mad {
        self.mad(Drep { local_comm_id: self.id, remote_comm_id: self.remote_id, ..Drep::default() })
    }

    /// What ends the connection for the peer, whatever it has heard so far.
    pub fn exit_mad(&self) -> Option<Mad> {
        match self.state {
            State::ReqSent => Some(self.rej(RejectReason::TIMEOUT, Padded::default())),
            State::Established | State::DreqSent => Some(self.dreq()),
            State::DreqReceived => Some(self.drep()),
            state => {
                state.is_pending().then(|| self.rej(RejectReason::CONSUMER, Padded::default()))
            }
        }
    }

    pub fn rej(&self, reason: RejectReason, private_data: Padded<148>) -> Mad {
        let subject = match self.state {
            State::ReqReceived | State::MraReqSent => Subject::REQ,
            State::RepReceived | State::MraRepSent => Subject::REP,
            _ => Subject::OTHER,
        };
        let mut rej = Rej {
            // The peer has not heard our id yet (IBTA 12.6.7).
            local_comm_id: if self.state == State::ReqReceived { CommId::UNKNOWN } else { self.id },
            remote_comm_id: self.remote_id,
            subject,
            reason,
            private_data,
            ..Rej::default()
        };
        if reason == RejectReason::TIMEOUT {
            // We may not know the peer's id, so it finds the connection by our GUID and id.
            rej.info.0[..8].copy_from_slice(&self.ca_guid.to_be_bytes());
            rej.info_len = 8;
        }
        self.mad(rej)
    }
}
