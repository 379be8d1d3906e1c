//! Completion queues.

use std::ffi::{c_int, c_void};
use std::time::Duration;

use softverbs_engine as engine;
use softverbs_sys::*;

use super::context::{context, destroy_as};
use super::convert::completion_to_c;
use super::objects::{Channel, Cq, CqExtra, Pd, cq};
use crate::errno::{Result, invalid, require, unsupported};
use crate::export::{fast, input, or_errno, or_null};

pub(super) const TIMESTAMPS: u64 =
    IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK;

/// The vectors are all alike. There is one for each processor, as programs expect of an adapter.
pub(super) fn completion_vectors() -> c_int {
    // SAFETY: `sysconf` has no preconditions.
    unsafe { libc::sysconf(libc::_SC_NPROCESSORS_CONF) }.max(1) as c_int
}

/// Creates a CQ whose public structure starts out as `template`.
pub(super) unsafe fn create(
    pointer: *mut ibv_context,
    attr: &ibv_cq_init_attr_ex,
    template: ibv_cq_ex,
) -> Result<*mut ibv_cq_ex> {
    // SAFETY: the caller passes a context, and a channel or null.
    let (context, channel) = unsafe { (context(pointer)?, Channel::optional(attr.channel)?) };
    // SAFETY: the context is valid.
    if attr.comp_vector >= unsafe { (*pointer).num_comp_vectors }.cast_unsigned() {
        return Err(invalid(format_args!(
            "comp_vector {} is not below num_comp_vectors",
            attr.comp_vector
        )));
    }
    let has_parent = attr.comp_mask & IBV_CQ_INIT_ATTR_MASK_PD != 0;
    // SAFETY: with that bit, the caller passes a parent domain.
    let parent = has_parent.then(|| unsafe { Pd::get(attr.parent_domain) }).transpose()?;
    let uses = [channel.map(|channel| &channel.uobj), parent.map(|parent| &parent.uobj)];
    context.create_object(&uses, |uobj| {
        let engine_channel = channel.map(|channel| &channel.engine);
        let engine = context.engine.create_cq(attr.cqe, engine_channel, uobj.id.into())?;
        if attr.wc_flags & TIMESTAMPS != 0 {
            engine.keep_time();
        }
        let public = ibv_cq_ex {
            context: pointer,
            channel: attr.channel,
            cq_context: attr.cq_context,
            handle: uobj.id,
            cqe: engine.capacity().cast_signed(),
            ..template
        };
        channel.inspect(|channel| channel.count_cqs(1));
        let (current, current_time, wall_time) = Default::default();
        let extra = CqExtra { channel: attr.channel, current, current_time, wall_time };
        Ok(Cq::parts(public, engine, extra, uobj))
    })
}

pub(crate) unsafe extern "C" fn ibv_create_cq(
    context: *mut ibv_context,
    entries: c_int,
    cq_context: *mut c_void,
    channel: *mut ibv_comp_channel,
    vector: c_int,
) -> *mut ibv_cq {
    let (cqe, comp_vector) = (entries.cast_unsigned(), vector.cast_unsigned());
    let attr = ibv_cq_init_attr_ex { cqe, cq_context, channel, comp_vector, ..Default::default() };
    // SAFETY: the caller's promise is passed on.
    or_null(|| unsafe { create(context, &attr, ibv_cq_ex::default()) }).cast()
}

pub(crate) unsafe extern "C" fn ibv_resize_cq(pointer: *mut ibv_cq, entries: c_int) -> c_int {
    or_errno(|| {
        // SAFETY: the caller passes a CQ.
        let cq = unsafe { cq(pointer) }?;
        cq.engine.resize(entries.cast_unsigned())?;
        // SAFETY: as above.
        unsafe { (*pointer).cqe = cq.engine.capacity().cast_signed() };
        Ok(())
    })
}

pub(super) unsafe extern "C" fn modify_cq(
    pointer: *mut ibv_cq,
    attr: *mut ibv_modify_cq_attr,
) -> c_int {
    or_errno(|| {
        // SAFETY: the caller passes a CQ and attributes.
        let (cq, attr) = unsafe { (cq(pointer)?, input(attr)?) };
        require(attr.attr_mask != 0, "attr_mask selects nothing")?;
        if attr.attr_mask != IBV_CQ_ATTR_MODERATE {
            return Err(unsupported("attr_mask has bits that are not known"));
        }
        Ok(cq.engine.moderate(attr.cq_count, Duration::from_micros(attr.cq_period.into()))?)
    })
}

pub(crate) unsafe extern "C" fn ibv_destroy_cq(cq: *mut ibv_cq) -> c_int {
    // SAFETY: the caller gives up a CQ.
    unsafe { destroy_as(engine::Call::DestroyCq, cq.cast::<Cq>()) }
}

/// Returns the number of completions, or a negative error number.
pub(super) unsafe extern "C" fn poll_cq(
    pointer: *mut ibv_cq,
    room: c_int,
    wc: *mut ibv_wc,
) -> c_int {
    let polled = fast(|| {
        // SAFETY: the caller passes a CQ.
        let cq = unsafe { cq(pointer) }?;
        let mut next = wc;
        let count = cq.engine.poll(
            room.max(0) as usize,
            #[inline(always)]
            move |completion| {
                // SAFETY: the caller has room for as many as the engine was asked for.
                unsafe { next.write(completion_to_c(completion)) };
                next = next.wrapping_add(1);
            },
        )?;
        Ok(count as c_int)
    });
    polled.inspect_err(|errno| errno.report("ibv_poll_cq")).unwrap_or_else(|errno| -errno.0)
}

pub(super) unsafe extern "C" fn req_notify_cq(
    pointer: *mut ibv_cq,
    solicited_only: c_int,
) -> c_int {
    // SAFETY: the caller passes a CQ.
    or_errno(|| Ok(unsafe { cq(pointer) }?.engine.arm(solicited_only != 0)?))
}
