//! Event channels.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::service::serial;
use super::{Access, Event, EventKind, Id, IdKey, Result, State};
use crate::{Device, EventQueue, os};

/// Holds one token for each waiting event.
type Signal = EventQueue<()>;

/// Where ids report their events. Its descriptor is readable exactly while some wait.
pub struct Channel {
    /// One for each device, and at least one.
    pub(super) all: Arc<[Access]>,
    pub(super) key: ChannelKey,
    signal: Arc<Signal>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct ChannelKey(u64);

pub(super) struct Queue {
    /// By serial number, so that an id's events can be taken out without a search.
    events: BTreeMap<u64, Queued>,
    signal: Arc<Signal>,
}

pub(super) struct Queued {
    pub id: IdKey,
    pub kind: EventKind,
    pub private_data: Vec<u8>,
    pub request: Option<IdKey>,
}

impl Channel {
    pub fn new(device: &Arc<Device>) -> Result<Self> {
        Self::spanning(std::slice::from_ref(device))
    }

    /// A channel whose ids use whichever of `devices` has their address, or the first that does.
    pub fn spanning(devices: &[Arc<Device>]) -> Result<Self> {
        if devices.is_empty() {
            return Err(crate::Error::Invalid("a channel needs a device").into());
        }
        let all = devices.iter().map(Access::new).collect::<Result<_>>()?;
        let channel = Self { all, key: ChannelKey(serial()), signal: Arc::new(Signal::new()?) };
        for access in channel.all.iter() {
            let queue = Queue { events: BTreeMap::new(), signal: channel.signal.clone() };
            access.update(|state| Ok(state.channels.insert(channel.key, queue)))?;
        }
        Ok(channel)
    }

    /// The first of its devices.
    pub fn device(&self) -> &Arc<Device> {
        &self.all[0].device
    }

    /// Takes the oldest event, if there is one.
    pub fn try_next(&self) -> Option<Event> {
        let mut order: Vec<_> = (0..self.all.len()).collect();
        order
            .sort_by_cached_key(|&at| self.all[at].update(|state| Ok(state.oldest(self.key))).ok());
        order.into_iter().find_map(|at| {
            let oldest = self.all[at].update(|state| Ok(state.take_oldest(self.key)));
            let Queued { id, kind, private_data, request } = oldest.ok()??;
            let request = request.map(|key| Id::adopt(self.all.clone(), at, key));
            Some(Event { id, kind, private_data, request })
        })
    }

    /// Waits for an event, for ever if there is no `timeout`. Signals do not end the wait.
    pub fn next(&self, timeout: Option<Duration>) -> Option<Event> {
        let start = os::now();
        loop {
            let left = timeout.map(|timeout| timeout.saturating_sub(os::now() - start));
            let event = self.try_next();
            if event.is_some() || left == Some(Duration::ZERO) || self.device().is_inherited() {
                return event;
            }
            let left = left.and_then(|left| Timespec::try_from(left).ok());
            let _ = poll(&mut [PollFd::new(self, PollFlags::IN)], left.as_ref());
        }
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.signal.as_fd()
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        let close = |state: &mut State| {
            let events = state.channels.remove(&self.key).map(|queue| queue.events);
            for request in events.into_iter().flatten().filter_map(|(_, event)| event.request) {
                state.close(request);
            }
            Ok(())
        };
        self.all.iter().for_each(|access| _ = access.update(close));
    }
}

impl State {
    pub(super) fn report(&mut self, id: IdKey, kind: EventKind, private_data: &[u8]) {
        self.explain_event(id, kind);
        let private_data = private_data.to_vec();
        self.enqueue_in_order(Queued { id, kind, private_data, request: None });
    }

    /// Returns false if the id or its channel has gone.
    pub(super) fn enqueue(&mut self, event: Queued) -> bool {
        let serial = serial();
        let Some(record) = self.ids.get_mut(&event.id) else { return false };
        let Some(queue) = self.channels.get_mut(&record.channel) else { return false };
        record.queued.insert(serial);
        queue.signal.push(());
        queue.events.insert(serial, event);
        true
    }

    fn oldest(&self, channel: ChannelKey) -> Option<u64> {
        self.channels.get(&channel)?.events.keys().next().copied()
    }

    fn take_oldest(&mut self, channel: ChannelKey) -> Option<Queued> {
        self.unqueue(channel, self.oldest(channel)?)
    }

    fn unqueue(&mut self, channel: ChannelKey, serial: u64) -> Option<Queued> {
        let queue = self.channels.get_mut(&channel)?;
        let event = queue.events.remove(&serial)?;
        queue.signal.try_get();
        if let Some(record) = self.ids.get_mut(&event.id) {
            record.queued.remove(&serial);
        }
        Some(event)
    }

    /// Takes back the events of an id that nobody has seen yet, oldest first.
    pub(super) fn withdraw_events(&mut self, id: IdKey) -> Vec<Queued> {
        let Some(record) = self.ids.get_mut(&id) else { return Vec::new() };
        let (channel, serials) = (record.channel, std::mem::take(&mut record.queued));
        serials.into_iter().filter_map(|serial| self.unqueue(channel, serial)).collect()
    }

    /// Moves an id with its waiting events, and so a listener with its waiting requests.
    pub(super) fn migrate(&mut self, id: IdKey, to: ChannelKey) {
        let events = self.withdraw_events(id);
        if let Some(record) = self.ids.get_mut(&id) {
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
