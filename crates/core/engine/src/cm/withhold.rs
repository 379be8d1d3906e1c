//! Keeps `DISCONNECTED` from overtaking the connection's last completions.
//!
//! A program that has found its CQ empty may be preempted before it looks at its channel. libfabric
//! then destroys the QP, and loses the completions that have come meanwhile. An adapter allows that
//! too, but seldom shares its host with so many others. A disconnection may take any time to arrive,
//! so it waits for the program's next poll.

use std::collections::HashMap;
use std::time::Duration;

use softverbs_proto::time::Time;
use softverbs_wire::Qpn;

use super::channel::Queued;
use super::{EventKind, IdKey, State};
use crate::os;

/// For a program that does not poll again.
const PATIENCE: Duration = Duration::from_millis(250);
/// A poll takes no lock of the CM's, so it cannot report itself.
const LOOK_EVERY: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(super) struct Withheld {
    /// Each id's events from `DISCONNECTED` on, and when they are released at the latest.
    ids: HashMap<IdKey, (Time, Vec<Queued>)>,
    pub next_look: Option<Time>,
}

impl State {
    /// Names the QP whose completions come first, or `None` if the program knows of the end.
    pub(super) fn order_after(&mut self, id: IdKey, qpn: Option<Qpn>) {
        self.ids.get_mut(&id).into_iter().for_each(|record| record.qpn = qpn);
        if qpn.is_none() {
            self.release(id);
        }
    }

    /// Puts the event in its channel, now or later.
    pub(super) fn enqueue_in_order(&mut self, event: Queued) {
        if let Some((_, events)) = self.withheld.ids.get_mut(&event.id) {
            events.push(event);
        } else if matches!(event.kind, EventKind::Disconnected { .. }) && self.is_behind(event.id) {
            let now = os::now();
            self.withheld.ids.insert(event.id, (now + PATIENCE, vec![event]));
            self.withheld.next_look.get_or_insert(now + LOOK_EVERY);
        } else {
            self.enqueue(event);
        }
    }

    pub(super) fn release_due(&mut self, now: Time) {
        let is_due = |id: IdKey, limit: Time| limit <= now || !self.is_behind(id);
        let ids = self.withheld.ids.iter().filter(|(id, (limit, _))| is_due(**id, *limit));
        for id in ids.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.release(id);
        }
        self.withheld.next_look = (!self.withheld.ids.is_empty()).then(|| now + LOOK_EVERY);
    }

    fn release(&mut self, id: IdKey) {
        for event in self.withheld.ids.remove(&id).into_iter().flat_map(|(_, events)| events) {
            self.enqueue(event);
        }
    }

    fn is_behind(&self, id: IdKey) -> bool {
        let qpn = self.ids.get(&id).and_then(|record| record.qpn);
        let node = self.host.node().ok().filter(|node| !node.settings.strict);
        qpn.zip(node).and_then(|(qpn, node)| node.qps.get(qpn)).is_some_and(|qp| qp.has_news())
    }
}
