//! Event channels, and which ids report to each.

use std::collections::HashMap;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex};

use softverbs_engine::Profile;
use softverbs_engine::cm::{Channel, IdKey};
use softverbs_engine::explain::Leniency;
use softverbs_os::lock;
use softverbs_sys::{rdma_cm_id, rdma_event_channel};

use super::devices::DeviceGuard;
use crate::destroyed;
use crate::errno::{Errno, Result};
use crate::export::or_null;
use crate::handle::Handle;

pub(super) type CmChannel = Handle<rdma_event_channel, Mutex<Option<Arc<ChannelState>>>>;

impl CmChannel {
    /// For a call that begins now. It fails once the channel has been destroyed.
    pub(super) fn state(&self) -> Result<Arc<ChannelState>> {
        lock(self).clone().ok_or_else(|| self.refuse_destroyed())
    }

    #[cold]
    pub(super) fn refuse_destroyed(&self) -> Errno {
        if Leniency::DestroyedChannel.is_granted_to_process() {
            Leniency::DestroyedChannel.note();
        } else {
            destroyed::report_use(self.public());
        }
        Errno(libc::EBADF).because("the channel has been destroyed")
    }
}

pub(super) struct ChannelState {
    pub channel: Channel,
    /// The lock is held from taking an event until it is counted against its id, and while an id
    /// is removed. So every id in the table is alive.
    pub ids: Mutex<HashMap<IdKey, IdPointer>>,
    /// Programs keep an id's context and PD, and use them with the channel's next id.
    _devices: DeviceGuard,
}

#[derive(Clone, Copy)]
pub(super) struct IdPointer(pub *mut rdma_cm_id);

// SAFETY: librdmacm's ids may be used from any thread.
unsafe impl Send for IdPointer {}

/// Where an id's events go.
#[derive(Clone)]
pub(super) struct ChannelRef {
    pub public: *mut rdma_event_channel,
    pub state: Arc<ChannelState>,
    /// The channel is the id's own, and its calls wait for their events.
    pub synchronous: bool,
}

impl ChannelRef {
    /// Null asks for a channel of the id's own, which [`Self::release`] destroys.
    ///
    /// # Safety
    ///
    /// `channel` must be null or a live channel.
    pub unsafe fn new(channel: *mut rdma_event_channel) -> Result<Self> {
        let synchronous = channel.is_null();
        let public = if synchronous { create()? } else { channel };
        // SAFETY: the caller's promise.
        let state = unsafe { CmChannel::get(public) }?.state()?;
        Ok(Self { public, state, synchronous })
    }

    /// # Safety
    ///
    /// No clone may be used afterwards.
    pub unsafe fn release(self) {
        if self.synchronous {
            // SAFETY: nobody else has the channel.
            unsafe { CmChannel::destroy(self.public) };
        }
    }
}

fn create() -> Result<*mut rdma_event_channel> {
    let devices: softverbs_engine::Result<Vec<_>> =
        crate::verbs::profiles()?.iter().map(Profile::device).collect();
    let channel = Channel::spanning(&devices?)?;
    let public = rdma_event_channel { fd: channel.as_fd().as_raw_fd() };
    let state = ChannelState { channel, ids: Mutex::default(), _devices: DeviceGuard::new() };
    Ok(CmChannel::create(public, Mutex::new(Some(Arc::new(state)))))
}

#[expect(clippy::redundant_closure, reason = "its type names the call")]
pub(crate) extern "C" fn rdma_create_event_channel() -> *mut rdma_event_channel {
    or_null(|| create())
}

/// Frees a destroyed channel's handle only after many more have been destroyed, because a thread
/// may still ask it for events, as one of rping's does.
///
/// # Safety
///
/// `channel` must come from [`create`], and be passed once.
pub(super) unsafe fn retire(channel: *mut rdma_event_channel) {
    const KEPT: usize = 256;
    if !Leniency::DestroyedChannel.is_granted_to_process() {
        // SAFETY: the caller's promise, and the handle holds nothing of a device.
        return unsafe {
            destroyed::keep(channel, |it| drop(Box::from_raw(it.cast::<CmChannel>())))
        };
    }
    static RETIRED: [AtomicPtr<rdma_event_channel>; KEPT] =
        [const { AtomicPtr::new(std::ptr::null_mut()) }; KEPT];
    static COUNT: AtomicUsize = AtomicUsize::new(0);
    let oldest = RETIRED[COUNT.fetch_add(1, Relaxed) % KEPT].swap(channel, AcqRel);
    if !oldest.is_null() {
        // SAFETY: the swap has taken our only pointer to it, and it holds nothing of a device.
        unsafe { CmChannel::destroy(oldest) };
    }
}
