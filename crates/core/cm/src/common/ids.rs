//! The ids of one device, and the events that they have yet to deliver.

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::sync::Arc;

use softverbs_device::Dice;
use softverbs_proto::explain::{Cause, Diagnosis, Subject, Symptom};
use softverbs_proto::time::Time;
use softverbs_report::explain::Leniency;
use softverbs_wire::Qpn;

use super::event::{EventKind, IdKey};
use super::explain::diagnose;
use super::neighbours::Resolving;
use super::queue::{ChannelKey, ChannelQueue, HeldEvents, QueuedEvent, Readiness, serial};
use super::record::{InjectedFault, Record};
use crate::error::{Error, Result};
use crate::host::Host;

pub(crate) struct Ids {
    pub host: Host,
    pub records: HashMap<IdKey, Record>,
    channels: HashMap<ChannelKey, ChannelQueue>,
    pub(super) held: HeldEvents,
    /// Present under `--shake`.
    dice: Option<Dice>,
    pub(super) resolving: Vec<Resolving>,
    /// The events that are being reported follow from the death of a local peer.
    pub peer_died: bool,
    /// The earliest wake-up that has been asked for and is still to come.
    pub(super) wake_at: Option<Time>,
}

impl Ids {
    pub fn new(host: Host) -> Self {
        let (records, channels, held, resolving) = Default::default();
        let dice = host.dice();
        Self { host, records, channels, held, dice, resolving, peer_died: false, wake_at: None }
    }

    pub fn insert(&mut self, record: Record) -> IdKey {
        let id = IdKey(serial());
        self.records.insert(id, record);
        id
    }

    pub fn record(&self, id: IdKey) -> Result<&Record> {
        self.records.get(&id).ok_or(Error::Closed)
    }

    pub fn record_mut(&mut self, id: IdKey) -> Result<&mut Record> {
        self.records.get_mut(&id).ok_or(Error::Closed)
    }

    pub fn add_channel(&mut self, channel: ChannelKey, readiness: Arc<Readiness>) {
        self.channels.insert(channel, ChannelQueue { events: BTreeMap::new(), readiness });
    }

    /// Returns the new ids of the requests that were waiting in it, for the caller to close.
    pub fn remove_channel(&mut self, channel: ChannelKey) -> Vec<IdKey> {
        let events = self.channels.remove(&channel).into_iter().flat_map(|queue| queue.events);
        events.filter_map(|(_, event)| event.request).collect()
    }

    /// Explains an event if it is a failure, and puts it in the id's channel, now or later.
    pub fn report(&mut self, id: IdKey, kind: EventKind, private_data: &[u8]) {
        if let Some(record) = self.records.get_mut(&id)
            && let Some(diagnosis) = diagnose(&self.host, record, kind, self.peer_died)
        {
            record.last_error = Some(diagnosis);
            self.host.explain(&diagnosis);
        }
        // As on Linux, a server learns that its client has left only by failing to accept.
        let is_unaccepted = self.records.get(&id).is_some_and(|record| record.is_unaccepted);
        if is_unaccepted && matches!(kind, EventKind::Rejected(_)) {
            return;
        }
        let event = QueuedEvent { id, kind, private_data: private_data.to_vec(), request: None };
        let (record, ends) =
            (self.records.get(&id), matches!(kind, EventKind::Disconnected { .. }));
        if let Some(qpn) = record.and_then(|record| record.qpn).filter(|_| ends) {
            self.host.release_completions(qpn);
        }
        // `rdma_create_ep` counts on these being there on return.
        let is_prompt = matches!(
            kind,
            EventKind::Posted { .. } | EventKind::AddressResolved | EventKind::RouteResolved
        );
        // The progress thread releases what is held.
        let may_be_late = |_: &_| !is_prompt && self.host.join().is_ok();
        let delay = self.dice.as_mut().and_then(Dice::delay).filter(may_be_late);
        let must_wait = ends && awaits_poll(&self.host, record);
        self.held.hold(event, delay, must_wait).map(|event| self.enqueue(event));
    }

    pub fn note_injected(&mut self, id: IdKey, fault: InjectedFault) {
        self.records.entry(id).and_modify(|record| record.injected = Some(fault));
    }

    /// Explains why a request was refused without the listening program's knowledge.
    pub fn explain_refusal(&self, listening: SocketAddr, cause: Cause) {
        let subject = Subject::Id { source: Some(listening), destination: None };
        self.host.explain(&Diagnosis::new(subject, Symptom::Event("refused a request"), cause));
    }

    /// Names the QP whose completions come before `DISCONNECTED`. With `None` the program has
    /// disconnected, so nothing is held any longer.
    pub fn set_qp(&mut self, id: IdKey, qpn: Option<Qpn>) {
        self.records.entry(id).and_modify(|record| record.qpn = qpn);
        if qpn.is_none() {
            self.held.take(id).into_iter().for_each(|event| _ = self.enqueue(event));
        }
    }

    pub(super) fn release_held(&mut self, now: Time) {
        for event in self.held.take_due(now, |id| awaits_poll(&self.host, self.records.get(&id))) {
            self.enqueue(event);
        }
    }

    /// Returns false if the id or its channel has gone.
    pub fn enqueue(&mut self, event: QueuedEvent) -> bool {
        let serial = serial();
        let Some(record) = self.records.get_mut(&event.id) else { return false };
        let Some(queue) = self.channels.get_mut(&record.channel) else { return false };
        record.queued.insert(serial);
        queue.readiness.push(());
        queue.events.insert(serial, event);
        true
    }

    pub fn oldest(&self, channel: ChannelKey) -> Option<u64> {
        self.channels.get(&channel)?.events.keys().next().copied()
    }

    pub fn take_oldest(&mut self, channel: ChannelKey) -> Option<QueuedEvent> {
        let oldest = self.oldest(channel);
        if oldest.is_none() {
            self.held.note_miss(|id| self.records.get(&id).is_some_and(|it| it.channel == channel));
        }
        self.unqueue(channel, oldest?)
    }

    fn unqueue(&mut self, channel: ChannelKey, serial: u64) -> Option<QueuedEvent> {
        let queue = self.channels.get_mut(&channel)?;
        let event = queue.events.remove(&serial)?;
        queue.readiness.try_get();
        if let Some(record) = self.records.get_mut(&event.id) {
            record.queued.remove(&serial);
        }
        Some(event)
    }

    /// Takes back the events of an id that nobody has seen yet, oldest first.
    pub fn withdraw_events(&mut self, id: IdKey) -> Vec<QueuedEvent> {
        let Some(record) = self.records.get_mut(&id) else { return Vec::new() };
        let (channel, serials) = (record.channel, std::mem::take(&mut record.queued));
        serials.into_iter().filter_map(|serial| self.unqueue(channel, serial)).collect()
    }

    /// Moves an id with its waiting events, and so a listener with its waiting requests.
    pub fn migrate(&mut self, id: IdKey, to: ChannelKey) {
        let events = self.withdraw_events(id);
        if let Some(record) = self.records.get_mut(&id) {
            record.channel = to;
        }
        for event in events {
            let request = event.request;
            self.enqueue(event);
            if let Some(request) = request {
                self.migrate(request, to);
            }
        }
    }
}

/// Whether the id's `DISCONNECTED` would overtake completions of its QP.
fn awaits_poll(host: &Host, record: Option<&Record>) -> bool {
    let qpn = record.and_then(|record| record.qpn);
    host.grants(Leniency::HeldDisconnect)
        && qpn.is_some_and(|qpn| host.has_unpolled_completions(qpn))
}
