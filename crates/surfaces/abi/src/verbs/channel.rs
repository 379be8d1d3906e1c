//! Completion channels.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsFd, AsRawFd};

use softverbs_sys::*;

use super::context::{context, destroy};
use super::objects::{Channel, cq};
use super::uobject::Id;
use crate::export::{Attempt, blocking, or_null, output, quietly};

pub(crate) unsafe extern "C" fn ibv_create_comp_channel(
    pointer: *mut ibv_context,
) -> *mut ibv_comp_channel {
    or_null(|| {
        // SAFETY: the caller passes a context.
        let context = unsafe { context(pointer) }?;
        context.create_object(&[], |uobj| {
            let engine = context.engine.create_channel()?;
            let fd = engine.as_fd().as_raw_fd();
            let public = ibv_comp_channel { context: pointer, fd, refcnt: 0 };
            Ok(Channel::parts(public, engine, (), uobj))
        })
    })
}

pub(crate) unsafe extern "C" fn ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int {
    // SAFETY: the caller gives up a channel.
    unsafe { destroy(channel.cast::<Channel>()) }
}

pub(crate) unsafe extern "C-unwind" fn ibv_get_cq_event(
    channel: *mut ibv_comp_channel,
    cq: *mut *mut ibv_cq,
    cq_context: *mut *mut c_void,
) -> c_int {
    blocking(|| {
        // SAFETY: the caller passes a channel.
        let channel = unsafe { Channel::get(channel) }?;
        while let Some(tag) = channel.engine.try_get().or_else(|| channel.engine.spin()) {
            if let Some(signalled) =
                channel.uobj.table.deliver::<ibv_cq>(tag as Id, "ibv_ack_cq_events")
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
    quietly(|| unsafe { cq(pointer) }.map(|cq| cq.uobj.acknowledge(events)));
}
