//! Event channels.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::PollFlags;
use softverbs_device::Device;
use softverbs_os::wait::{Deadline, poll_one};

use super::devices::{DeviceCm, update_each};
use super::id::Id;
use crate::common::{ChannelKey, EventKind, IdKey, QueuedEvent, Readiness, Transport};
use crate::error::Result;

/// Where ids report their events. Its descriptor is readable exactly while some wait.
pub struct Channel {
    /// One for each device, and at least one.
    pub(super) all: Arc<[DeviceCm]>,
    pub(super) key: ChannelKey,
    readiness: Arc<Readiness>,
}

#[derive(Debug)]
pub struct Event {
    /// The id that it is about. For a request, the listener.
    pub id: IdKey,
    pub kind: EventKind,
    /// The IB CM has no length for it, so it is the message's whole field, padded with zeros.
    pub private_data: Vec<u8>,
    /// For a request, the new id. Dropping it rejects the request.
    pub request: Option<Id>,
}

impl Channel {
    pub fn new(device: &Arc<Device>) -> Result<Self> {
        Self::spanning(std::slice::from_ref(device))
    }

    /// A channel whose ids use whichever of `devices` has their address, or the first that does.
    pub fn spanning(devices: &[Arc<Device>]) -> Result<Self> {
        if devices.is_empty() {
            return Err(softverbs_report::Error::Invalid("a channel needs a device").into());
        }
        let all = devices.iter().map(DeviceCm::new).collect::<Result<_>>()?;
        let channel =
            Self { all, key: ChannelKey::unique(), readiness: Arc::new(Readiness::new()?) };
        update_each(&channel.all, |cm| {
            cm.ids().add_channel(channel.key, channel.readiness.clone())
        })?;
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
            .sort_by_cached_key(|&at| self.all[at].update(|cm| Ok(cm.ids().oldest(self.key))).ok());
        order.into_iter().find_map(|at| {
            let oldest = self.all[at].update(|cm| Ok(cm.ids().take_oldest(self.key)));
            let QueuedEvent { id, kind, private_data, request } = oldest.ok()??;
            let request = request.map(|key| Id::adopt(self.all.clone(), at, key));
            Some(Event { id, kind, private_data, request })
        })
    }

    /// Waits for an event, for ever if there is no `timeout`. Signals do not end the wait.
    pub fn next(&self, timeout: Option<Duration>) -> Option<Event> {
        let deadline = Deadline::after(timeout);
        loop {
            let (left, event) = (deadline.left(), self.try_next());
            if event.is_some() || left == Some(Duration::ZERO) || self.device().is_inherited() {
                return event;
            }
            let _ = poll_one(self, PollFlags::IN, left);
        }
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.readiness.as_fd()
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        let close = |cm: &mut dyn Transport| {
            cm.ids().remove_channel(self.key).into_iter().for_each(|request| cm.close(request));
            Ok(())
        };
        self.all.iter().for_each(|device| _ = device.update(close));
    }
}
