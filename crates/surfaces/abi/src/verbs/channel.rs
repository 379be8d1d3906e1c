//! Completion channels.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering};

use softverbs_engine as engine;
use softverbs_sys::*;

use super::context::{Member, Membership, context, destroy};
use super::cq::cq;
use super::family::Id;
use crate::export::{Attempt, blocking, or_null, output, quietly};
use crate::handle::Handle;

pub(super) struct ChannelState {
    pub engine: Arc<engine::CompletionChannel>,
    pub member: Membership,
}

pub(super) type Channel = Handle<ibv_comp_channel, ChannelState>;

impl Member for ChannelState {
    fn membership(&self) -> &Membership {
        &self.member
    }
}

impl Channel {
    /// Keeps the public count of the CQs that use the channel.
    pub(super) fn count_cqs(&self, change: i32) {
        // SAFETY: the field is aligned and lives as long as `self`, and callers only read it.
        unsafe { AtomicI32::from_ptr(&raw mut (*self.public()).refcnt) }
            .fetch_add(change, Ordering::Relaxed);
    }
}

pub(crate) unsafe extern "C" fn ibv_create_comp_channel(
    pointer: *mut ibv_context,
) -> *mut ibv_comp_channel {
    or_null(|| {
        // SAFETY: the caller passes a context.
        let context = unsafe { context(pointer) }?;
        context.adopt(&[], |member| {
            let engine = context.engine.create_channel()?;
            let fd = engine.as_fd().as_raw_fd();
            Ok((
                ibv_comp_channel { context: pointer, fd, refcnt: 0 },
                ChannelState { engine, member },
            ))
        })
    })
}

pub(crate) unsafe extern "C" fn ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int {
    // SAFETY: the caller gives up a channel.
    unsafe { destroy::<_, ChannelState>(channel) }
}

pub(crate) unsafe extern "C-unwind" fn ibv_get_cq_event(
    channel: *mut ibv_comp_channel,
    cq: *mut *mut ibv_cq,
    cq_context: *mut *mut c_void,
) -> c_int {
    blocking(|| {
        // SAFETY: the caller passes a channel.
        let channel = unsafe { Channel::get(channel) }?;
        while let Some(tag) = channel.engine.try_get() {
            if let Some(signalled) =
                channel.member.family.deliver::<ibv_cq>(tag as Id, "ibv_ack_cq_events")
            {
                // SAFETY: the CQ lives until its event is acknowledged, and the caller passes room
                // for both results.
                unsafe {
                    output(cq, signalled)?;
                    output(cq_context, (*signalled).cq_context)?;
                }
                return Ok(Attempt::Done);
            }
        }
        Ok(Attempt::Wait(channel.engine.as_fd().as_raw_fd()))
    })
}

pub(crate) unsafe extern "C" fn ibv_ack_cq_events(pointer: *mut ibv_cq, events: u32) {
    // SAFETY: the caller passes a CQ.
    quietly(|| unsafe { cq(pointer) }.map(|cq| cq.membership().acknowledge(events)));
}
