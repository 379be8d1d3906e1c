//! Event channels, and which ids report to each.

use std::collections::HashMap;
use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex};

use softverbs_engine::Profile;
use softverbs_engine::cm::{Channel, IdKey};
use softverbs_sys::{rdma_cm_id, rdma_event_channel};

use super::devices::Hold;
use super::id::CmId;
use super::lock;
use crate::export::{Errno, Result, or_minus_one, or_null, quietly};
use crate::handle::Handle;
use crate::reason::invalid;

pub(super) type CmChannel = Handle<rdma_event_channel, Mutex<Option<Arc<Source>>>>;

impl CmChannel {
    /// Fails once the channel has been destroyed.
    pub(super) fn source(&self) -> Result<Arc<Source>> {
        lock(self)
            .clone()
            .ok_or_else(|| Errno(libc::EBADF).because("the channel has been destroyed"))
    }
}

pub(super) struct Source {
    pub channel: Channel,
    /// Held from taking an event until it is counted against its id, and while an id leaves. So an
    /// id that is in here is alive.
    pub ids: Mutex<HashMap<IdKey, IdPointer>>,
    /// Programs keep what an id has shown them for the next id of its channel.
    _devices: Hold,
}

#[derive(Clone, Copy)]
pub(super) struct IdPointer(pub *mut rdma_cm_id);

// SAFETY: librdmacm's ids may be used from any thread.
unsafe impl Send for IdPointer {}

/// Where an id's events go.
#[derive(Clone)]
pub(super) struct Membership {
    pub public: *mut rdma_event_channel,
    pub source: Arc<Source>,
    /// The channel is the id's own, and its calls wait for their events.
    pub synchronous: bool,
}

impl Membership {
    /// Null asks for a channel of the id's own, which [`Self::leave`] destroys.
    ///
    /// # Safety
    ///
    /// `channel` must be null or a live channel.
    pub unsafe fn new(channel: *mut rdma_event_channel) -> Result<Self> {
        let synchronous = channel.is_null();
        let public = if synchronous { create()? } else { channel };
        // SAFETY: the caller's promise.
        let source = unsafe { CmChannel::get(public) }?.source()?;
        Ok(Self { public, source, synchronous })
    }

    /// # Safety
    ///
    /// No clone may be used afterwards.
    pub unsafe fn leave(self) {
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
    Ok(CmChannel::create(
        public,
        Mutex::new(Some(Arc::new(Source {
            channel,
            ids: Mutex::default(),
            _devices: Hold::new(),
        }))),
    ))
}

#[expect(clippy::redundant_closure, reason = "its type names the call")]
pub(crate) extern "C" fn rdma_create_event_channel() -> *mut rdma_event_channel {
    or_null(|| create())
}

/// Frees a destroyed channel's handle only after many more have followed it, for a thread that still
/// asks it for events: rping's does.
///
/// # Safety
///
/// `channel` must come from [`create`], and be passed once.
unsafe fn retire(channel: *mut rdma_event_channel) {
    const KEPT: usize = 256;
    static RETIRED: [AtomicPtr<rdma_event_channel>; KEPT] =
        [const { AtomicPtr::new(std::ptr::null_mut()) }; KEPT];
    static COUNT: AtomicUsize = AtomicUsize::new(0);
    let oldest = RETIRED[COUNT.fetch_add(1, Relaxed) % KEPT].swap(channel, AcqRel);
    if !oldest.is_null() {
        // SAFETY: the swap has taken our only pointer to it, and it holds nothing of a device.
        unsafe { CmChannel::destroy(oldest) };
    }
}

pub(crate) unsafe extern "C" fn rdma_destroy_event_channel(channel: *mut rdma_event_channel) {
    // SAFETY: the C caller passes a channel that it will not use again.
    quietly(|| unsafe {
        let source = lock(CmChannel::get(channel)?)
            .take()
            .ok_or_else(|| invalid("the channel has been destroyed"))?;
        retire(channel);
        // On Linux, closing the descriptor ends the connections of the ids that are left.
        for id in lock(&source.ids).values() {
            CmId::get(id.0)?.engine.close();
        }
        Ok(())
    });
}

pub(crate) unsafe extern "C" fn rdma_migrate_id(
    public: *mut rdma_cm_id,
    channel: *mut rdma_event_channel,
) -> c_int {
    // SAFETY: the C caller passes a live id, and a live channel or null.
    or_minus_one(|| unsafe {
        let id = CmId::get(public)?;
        let old = id.membership();
        if old.synchronous && channel.is_null() {
            return Err(invalid("the id is synchronous already"));
        }
        if old.public != channel {
            let (new, key) = (Membership::new(channel)?, id.engine.key());
            lock(&new.source.ids).insert(key, IdPointer(public));
            (*public).channel = new.public;
            *lock(&id.membership) = new.clone();
            let mut old_ids = lock(&old.source.ids);
            id.engine.migrate(&new.source.channel)?;
            old_ids.remove(&key);
            drop(old_ids);
            id.release_event();
            old.leave();
        }
        id.unacknowledged.wait_for_none();
        Ok(())
    })
}
