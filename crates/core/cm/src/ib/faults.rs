//! What injected faults do to the IB CM's messages.

use std::collections::BTreeMap;
use std::time::Duration;

use softverbs_config::fault::Direction;
use softverbs_device::fault::{FaultVerdict, REORDER_WAIT};
use softverbs_os as os;
use softverbs_proto::cm::{Route, Transmit};
use softverbs_proto::time::Time;
use softverbs_wire::cm::{
    Apr, AprStatus, CommId, Mad, Message, Rej, RejectReason, SidrRep, SidrStatus, Subject,
};

/// Beyond this many, delayed messages are lost.
const MAX_DELAYED: usize = 1 << 16;

/// The messages that faults have delayed or made up, by when they are due.
#[derive(Default)]
pub(super) struct DelayedMads {
    held: BTreeMap<(Time, u64), (Direction, Transmit)>,
    serial: u64,
}

impl DelayedMads {
    pub fn next_due(&self) -> Option<Time> {
        self.held.first_key_value().map(|(&(due, _), _)| due)
    }

    pub fn take_due(&mut self, now: Time) -> impl Iterator<Item = (Direction, Transmit)> {
        let later = self.held.split_off(&(now, u64::MAX));
        std::mem::replace(&mut self.held, later).into_values()
    }

    /// Delays, duplicates or rejects a message. Returns whether it also goes on at once.
    pub fn apply(
        &mut self,
        verdict: FaultVerdict,
        direction: Direction,
        route: Route,
        mad: &Mad,
        message: &Message,
    ) -> bool {
        let mut hold = |wait, direction, mad| {
            if self.held.len() < MAX_DELAYED {
                self.serial += 1;
                let place = (os::now() + wait, self.serial);
                self.held.insert(
                    place,
                    (direction, Transmit { route, service: None, mad, is_repeat: false }),
                );
            }
        };
        let wait = verdict.wait() + if verdict.reordered { REORDER_WAIT } else { Duration::ZERO };
        if let Some((to_sender, to_addressee)) =
            verdict.rejected.and_then(|why| refusal(message, why))
        {
            let back = if direction == Direction::Out { Direction::In } else { Direction::Out };
            hold(wait, back, Mad::new(mad.transaction_id(), to_sender));
            if let Some(rej) = to_addressee {
                hold(wait, direction, Mad::new(mad.transaction_id(), rej));
            }
            return false;
        }
        for _ in 0..u8::from(verdict.duplicated) + u8::from(!wait.is_zero()) {
            hold(wait, direction, mad.clone());
        }
        wait.is_zero()
    }
}

/// The connection that waits for `message`, if any does.
pub(super) fn addressee(mad: &Mad, message: &Message) -> CommId {
    use Message::{Apr, Drep, Mra, Rej, Rep, Rtu};
    let is_answer = matches!(message, Rep(_) | Rtu(_) | Mra(_) | Rej(_) | Drep(_) | Apr(_));
    if is_answer { mad.receiver() } else { CommId::UNKNOWN }
}

/// The answer that rejects `message`, and a REJ for its addressee if that would otherwise wait.
fn refusal(message: &Message, reason: RejectReason) -> Option<(Message, Option<Rej>)> {
    let rej = |subject, local_comm_id, remote_comm_id| Rej {
        local_comm_id,
        remote_comm_id,
        subject,
        reason,
        ..Rej::default()
    };
    Some(match message {
        Message::Req(req) => (rej(Subject::REQ, CommId::UNKNOWN, req.local_comm_id).into(), None),
        Message::Rep(rep) => (
            rej(Subject::REP, rep.remote_comm_id, rep.local_comm_id).into(),
            Some(rej(Subject::REQ, rep.local_comm_id, rep.remote_comm_id)),
        ),
        Message::SidrReq(req) => {
            let (request_id, service_id, status) =
                (req.request_id, req.service_id, SidrStatus::REJECTED);
            (SidrRep { request_id, service_id, status, ..SidrRep::default() }.into(), None)
        }
        Message::Lap(lap) => {
            let (local_comm_id, remote_comm_id) = (lap.remote_comm_id, lap.local_comm_id);
            let status = AprStatus::REJECTED;
            (Apr { local_comm_id, remote_comm_id, status, ..Apr::default() }.into(), None)
        }
        _ => return None,
    })
}
