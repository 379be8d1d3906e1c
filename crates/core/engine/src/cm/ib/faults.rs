//! Faults between the IB CM and its links.

use std::collections::BTreeMap;
use std::time::Duration;

use softverbs_proto::cm::{Peer, Route, Transmit};
use softverbs_proto::time::Time;
use softverbs_proto::verbs::Discard;
use softverbs_wire::cm::{
    Apr, AprStatus, CommId, Mad, Message, Rej, RejectReason, SidrRep, SidrStatus, Subject,
};

use crate::cm::State;
use crate::cm::explain::Struck;
use crate::fault::{Direction, Fate, Occasion, REORDER_WAIT, Site};
use crate::node::Node;
use crate::os;

/// Beyond this, late messages are lost.
const MAX_LATE: usize = 1 << 16;

/// The messages that faults hold up or have made up, by when they are due.
#[derive(Default)]
pub(in crate::cm) struct Late {
    held: BTreeMap<(Time, u64), (Direction, Transmit)>,
    serial: u64,
}

impl Late {
    pub fn next_due(&self) -> Option<Time> {
        self.held.first_key_value().map(|(&(due, _), _)| due)
    }
}

impl State {
    /// Shows a message to the faults. Returns whether it goes its way at once.
    pub(super) fn passes_faults(&mut self, direction: Direction, route: Route, mad: &Mad) -> bool {
        let Some(node) = self.host.node().ok().filter(|node| node.faults.any()) else {
            return true;
        };
        let Ok(message) = mad.message() else { return true };
        let site = Site::between(&node, route.local, route.remote);
        let fate = Fate::of(&node, Occasion::Cm(direction, message.name()), &site, Mad::LEN);
        if fate.explains_silence() || fate.rejected.is_some() {
            let how = if fate.explains_silence() { Struck::Lost } else { Struck::Rejected };
            self.tell_ends(&node, route.peer, [mad.sender(), addressee(&message)], how);
        }
        if fate.never_arrives() {
            node.counters.discard(if fate.lost { Discard::Injected } else { Discard::BadIcrc });
            return false;
        }
        let mut hold = |wait, direction, mad| {
            if let Some(ib) = self.ib.as_mut().filter(|ib| ib.late.held.len() < MAX_LATE) {
                ib.late.serial += 1;
                let place = (os::now() + wait, ib.late.serial);
                ib.late.held.insert(place, (direction, Transmit { route, service: None, mad }));
            }
        };
        let wait = fate.wait() + if fate.reordered { REORDER_WAIT } else { Duration::ZERO };
        if let Some((to_sender, to_addressee)) =
            fate.rejected.and_then(|why| refusal(&message, why))
        {
            let back = if direction == Direction::Out { Direction::In } else { Direction::Out };
            hold(wait, back, Mad::new(mad.transaction_id(), to_sender));
            if let Some(rej) = to_addressee {
                hold(wait, direction, Mad::new(mad.transaction_id(), rej));
            }
            return false;
        }
        for _ in 0..u8::from(fate.duplicated) + u8::from(!wait.is_zero()) {
            hold(wait, direction, mad.clone());
        }
        wait.is_zero()
    }

    /// Local ends wait for each other for ever, unless they know that a fault is at work.
    fn tell_ends(&mut self, node: &Node, peer: Peer, ends: [CommId; 2], how: Struck) {
        for id in ends {
            match (peer, node.fabric()) {
                (Peer::Process(slot), Some(fabric))
                    if how == Struck::Lost && id.0 >> 24 == u32::from(slot.get()) =>
                {
                    fabric.report_lost_mad(slot, id);
                }
                _ => self.ib_struck(id, how),
            }
        }
    }

    pub(in crate::cm) fn ib_struck(&mut self, connection: CommId, how: Struck) {
        self.ib_lose_patience(connection);
        if let Some(&id) = self.ib.as_ref().and_then(|ib| ib.ids.get(&connection)) {
            self.note_struck(id, how);
        }
    }

    pub(super) fn ib_lose_patience(&mut self, id: CommId) {
        if let Some(ib) = &mut self.ib {
            ib.manager.set_patient(id, false);
        }
    }

    pub(super) fn release_late(&mut self, now: Time) {
        let Some(ib) = &mut self.ib else { return };
        let later = ib.late.held.split_off(&(now, u64::MAX));
        for (direction, message) in std::mem::replace(&mut ib.late.held, later).into_values() {
            match direction {
                _ if self.host.is_cut(&message.route) => {}
                Direction::Out => self.host.send(&message),
                Direction::In => drop(ib.manager.handle_mad(now, message.route, &message.mad)),
            }
        }
    }
}

/// The connection that waits for `message`, if any does.
fn addressee(message: &Message) -> CommId {
    match message {
        Message::Rep(rep) => rep.remote_comm_id,
        Message::Rtu(rtu) => rtu.remote_comm_id,
        Message::Mra(mra) => mra.remote_comm_id,
        Message::Rej(rej) => rej.remote_comm_id,
        Message::Drep(drep) => drep.remote_comm_id,
        Message::Apr(apr) => apr.remote_comm_id,
        _ => CommId::UNKNOWN,
    }
}

/// What refuses `message`, and what its addressee is told if it would otherwise wait.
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
