//! The events that the program has yet to fetch. A channel has one queue in each of its devices.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use softverbs_device::EventQueue;
use softverbs_os as os;
use softverbs_proto::time::Time;
use softverbs_report::explain::Leniency;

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
/// A program that polls only after so long would have met the event first.
const LONG_HOLD: Duration = Duration::from_millis(50);

/// Events that wait: under `--shake` for a while, and `DISCONNECTED` so that it does not overtake the
/// connection's last completions.
///
/// A program that has found its CQ empty may be preempted before it looks at its channel. libfabric
/// then destroys the QP, and loses the completions that have come meanwhile. An adapter allows that
/// too, but seldom shares its host with so many others. A disconnection may take any time to
/// arrive, so it waits for the program's next poll.
#[derive(Default)]
pub(super) struct HeldEvents {
    ids: HashMap<IdKey, Held>,
    pub next_check: Option<Time>,
}

/// An id's events, from the first that had to wait.
struct Held {
    events: Vec<QueuedEvent>,
    not_before: Time,
    /// Since when a `DISCONNECTED` among them has waited for a poll.
    awaits_poll: Option<Time>,
    /// The program has found its channel empty meanwhile.
    was_missed: bool,
}

impl HeldEvents {
    /// Keeps the event if it has to wait, for a `delay` or a poll, and otherwise gives it back.
    pub fn hold(
        &mut self,
        event: QueuedEvent,
        delay: Option<Duration>,
        awaits_poll: bool,
    ) -> Option<QueuedEvent> {
        if delay.is_none() && !awaits_poll && !self.ids.contains_key(&event.id) {
            return Some(event);
        }
        let now = os::now();
        let held = self.ids.entry(event.id).or_insert(Held {
            events: Vec::new(),
            not_before: now + delay.unwrap_or_default(),
            awaits_poll: None,
            was_missed: false,
        });
        held.awaits_poll = held.awaits_poll.or(awaits_poll.then_some(now));
        held.events.push(event);
        self.next_check.get_or_insert(now + CHECK_INTERVAL);
        None
    }

    /// The program has looked in vain for events of the ids that `picks`.
    pub fn note_miss(&mut self, picks: impl Fn(IdKey) -> bool) {
        self.ids.iter_mut().for_each(|(&id, held)| held.was_missed |= picks(id));
    }

    pub fn take(&mut self, id: IdKey) -> Vec<QueuedEvent> {
        self.ids.remove(&id).map(|held| held.events).unwrap_or_default()
    }

    pub fn take_due(&mut self, now: Time, must_wait: impl Fn(IdKey) -> bool) -> Vec<QueuedEvent> {
        let due = self.ids.extract_if(|&id, held| match held.awaits_poll {
            _ if now < held.not_before => false,
            None => true,
            Some(since) if must_wait(id) => now >= since + HOLD_TIMEOUT,
            Some(since) => {
                if held.was_missed || now >= since + LONG_HOLD {
                    Leniency::HeldDisconnect.note();
                }
                true
            }
        });
        let events = due.flat_map(|(_, held)| held.events).collect();
        self.next_check = (!self.ids.is_empty()).then(|| now + CHECK_INTERVAL);
        events
    }
}
