//! Asks again when another host refuses the port at which it last answered. Its server is probably
//! between two listeners, and a kernel's CM does not hold the request as our keeper does.

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::time::Duration;

use softverbs_proto::cm::{Event, Peer};
use softverbs_proto::time::Time;
use softverbs_wire::cm::{CommId, RejectReason};

use super::Link;
use crate::cm::{GRACE_TO_REOPEN, IdKey, State};
use crate::os;

const PAUSE: Duration = Duration::from_millis(20);

#[derive(Default)]
pub(super) struct Redials {
    last_answered: Option<SocketAddr>,
    /// A copy of each request that may be repeated, with the end of its grace.
    sent: HashMap<CommId, (Link, Time)>,
    waiting: VecDeque<Waiting>,
}

struct Waiting {
    id: IdKey,
    due: Time,
    grace_end: Time,
}

impl Redials {
    pub fn next_due(&self) -> Option<Time> {
        self.waiting.front().map(|waiting| waiting.due)
    }

    pub fn forget(&mut self, connection: CommId) {
        self.sent.remove(&connection);
    }
}

impl State {
    pub(super) fn ib_dial(&mut self, id: IdKey, destination: SocketAddr) {
        match &self.ib {
            Some(ib) if ib.redials.last_answered == Some(destination) => {
                self.dial_until(id, os::now() + GRACE_TO_REOPEN)
            }
            _ => self.send_request(id, Peer::Network),
        }
    }

    fn dial_until(&mut self, id: IdKey, grace_end: Time) {
        let Some(copy) = self.ids.get(&id).map(|record| record.link.clone()) else { return };
        self.send_request(id, Peer::Network);
        if let (&Link::Open(connection), Some(ib)) = (&self.ids[&id].link, &mut self.ib) {
            ib.redials.sent.insert(connection, (copy, grace_end));
        }
    }

    /// Says whether the event is a refusal that the program does not get to see.
    pub(super) fn redials_after(&mut self, id: IdKey, connection: CommId, event: &Event) -> bool {
        let (Some(record), Some(ib)) = (self.ids.get_mut(&id), &mut self.ib) else { return false };
        let sent = ib.redials.sent.remove(&connection);
        match (event, sent) {
            (Event::Reply(_), _) => ib.redials.last_answered = record.route.destination,
            (Event::Rejected(rej), Some((request, grace_end)))
                if rej.reason == RejectReason::INVALID_SERVICE_ID =>
            {
                let due = os::now() + PAUSE;
                if due < grace_end {
                    ib.redials.waiting.push_back(Waiting { id, due, grace_end });
                    let refused = std::mem::replace(&mut record.link, request);
                    self.ib_release(&refused);
                    return true;
                }
                ib.redials.last_answered = None;
            }
            _ => {}
        }
        false
    }

    pub(super) fn redial_due(&mut self, now: Time) {
        while let Some(Waiting { id, grace_end, .. }) =
            self.ib.as_mut().and_then(|ib| ib.redials.waiting.pop_front_if(|it| it.due <= now))
        {
            self.dial_until(id, grace_end);
        }
    }
}
