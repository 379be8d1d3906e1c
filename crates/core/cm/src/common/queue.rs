//! The events that the program has yet to fetch. A channel has one queue in each of its devices.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use softverbs_device::EventQueue;
use softverbs_os as os;
use softverbs_proto::time::Time;

use super::event::{EventKind, IdKey};

/// Holds one entry for each waiting event, which makes the channel's descriptor readable.
pub(crate) type Readiness = EventQueue<()>;

/// A number that has not been given before, by any device: an id may be in several.
pub(super) fn serial() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Relaxed)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ChannelKey(u64);

impl ChannelKey {
    pub fn unique() -> Self {
        Self(serial())
    }
}

pub(super) struct ChannelQueue {
    /// By serial number, so that an id's events can be taken out without a search.
    pub events: BTreeMap<u64, QueuedEvent>,
    pub readiness: Arc<Readiness>,
}

pub(crate) struct QueuedEvent {
    pub id: IdKey,
    pub kind: EventKind,
    pub private_data: Vec<u8>,
    pub request: Option<IdKey>,
}

/// Events are released after this time even if the program does not poll again.
const HOLD_TIMEOUT: Duration = Duration::from_millis(250);
/// Polling a CQ takes no lock of the CM's, so the CM has to check whether it has happened.
const CHECK_INTERVAL: Duration = Duration::from_millis(1);

/// Keeps `DISCONNECTED` from overtaking the connection's last completions.
///
/// A program that has found its CQ empty may be preempted before it looks at its channel. libfabric
/// then destroys the QP, and loses the completions that have come meanwhile. An adapter allows that
/// too, but seldom shares its host with so many others. A disconnection may take any time to
/// arrive, so it waits for the program's next poll.
#[derive(Default)]
pub(super) struct HeldEvents {
    /// Each id's events from `DISCONNECTED` on, and when they are released at the latest.
    ids: HashMap<IdKey, (Time, Vec<QueuedEvent>)>,
    pub next_check: Option<Time>,
}

impl HeldEvents {
    /// Keeps the event if it has to wait, and otherwise gives it back.
    pub fn hold(
        &mut self,
        event: QueuedEvent,
        must_wait: impl FnOnce(IdKey) -> bool,
    ) -> Option<QueuedEvent> {
        if let Some((_, events)) = self.ids.get_mut(&event.id) {
            events.push(event);
        } else if matches!(event.kind, EventKind::Disconnected { .. }) && must_wait(event.id) {
            let now = os::now();
            self.ids.insert(event.id, (now + HOLD_TIMEOUT, vec![event]));
            self.next_check.get_or_insert(now + CHECK_INTERVAL);
        } else {
            return Some(event);
        }
        None
    }

    pub fn take(&mut self, id: IdKey) -> Vec<QueuedEvent> {
        self.ids.remove(&id).map(|(_, events)| events).unwrap_or_default()
    }

    pub fn take_due(&mut self, now: Time, must_wait: impl Fn(IdKey) -> bool) -> Vec<QueuedEvent> {
        let due = self.ids.extract_if(|&id, (limit, _)| *limit <= now || !must_wait(id));
        let events = due.flat_map(|(_, (_, events))| events).collect();
        self.next_check = (!self.ids.is_empty()).then(|| now + CHECK_INTERVAL);
        events
    }
}
