//! Extended polling, in which the caller steps through completions and reads their fields singly.

use std::ffi::c_int;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{SystemTime, UNIX_EPOCH};

use softverbs_engine::{Call, clock};
use softverbs_sys::*;

use super::context::device_for;
use super::convert::completion_to_c;
use super::cq::{self, TIMESTAMPS};
use super::objects::Cq;
use crate::errno::{Errno, Result, invalid, null, require, unsupported};
use crate::export::{fast_errno, input, or_errno, or_null};

/// A function that reads one field of the current completion.
macro_rules! reader {
    ($field:ident as $type:ty) => {{
        unsafe extern "C" fn read(cq: *mut ibv_cq_ex) -> $type {
            // SAFETY: the caller passes a CQ on which it has started polling.
            unsafe { Cq::get(cq) }.map_or(0, |cq| cq.extra.current.get().$field.into())
        }
        Some(read)
    }};
}

pub(super) unsafe extern "C" fn create_cq_ex(
    context: *mut ibv_context,
    attr: *mut ibv_cq_init_attr_ex,
) -> *mut ibv_cq_ex {
    or_null(|| {
        // SAFETY: the caller passes its attributes.
        let attr = unsafe { input(attr) }?;
        let known = IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD;
        require(attr.comp_mask & !known == 0, "comp_mask has bits that are not known")?;
        let flags = if attr.comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS == 0 { 0 } else { attr.flags };
        if attr.wc_flags & !(IBV_WC_STANDARD_FLAGS | TIMESTAMPS) != 0
            || flags & !IBV_CREATE_CQ_ATTR_SINGLE_THREADED != 0
        {
            return Err(unsupported("wc_flags or flags asks for something that the device lacks"));
        }
        let template = ibv_cq_ex {
            start_poll: Some(start_poll),
            next_poll: Some(next_poll),
            end_poll: Some(end_poll),
            read_opcode: reader!(opcode as u32),
            read_vendor_err: reader!(vendor_err as u32),
            read_byte_len: reader!(byte_len as u32),
            read_imm_data: reader!(imm_data as be32),
            read_qp_num: reader!(qp_num as u32),
            read_src_qp: reader!(src_qp as u32),
            read_wc_flags: reader!(wc_flags as u32),
            read_slid: reader!(slid as u32),
            read_sl: reader!(sl as u8),
            read_dlid_path_bits: reader!(dlid_path_bits as u8),
            read_completion_ts: Some(read_time),
            read_completion_wallclock_ns: Some(read_wall_clock),
            ..ibv_cq_ex::default()
        };
        // SAFETY: the caller's promise is passed on.
        unsafe { cq::create(context, attr, template) }
    })
}

/// Makes the next completion the current one. The caller holds the CQ's mutex.
#[inline]
fn advance(cq: &Cq) -> Result<()> {
    let mut next = None;
    cq.engine.poll(1, |completion| next = Some((completion_to_c(completion), completion.time)))?;
    let (wc, time) = next.ok_or(Errno(libc::ENOENT))?;
    cq.extra.current.set(wc);
    cq.extra.current_time.set(time.as_nanos());
    cq.extra.wall_time.set(None);
    // SAFETY: the mutex guards these fields.
    unsafe { ((*cq.public()).status, (*cq.public()).wr_id) = (wc.status, wc.wr_id) };
    Ok(())
}

/// On success the CQ's mutex stays locked until `end_poll`.
unsafe extern "C" fn start_poll(pointer: *mut ibv_cq_ex, attr: *mut ibv_poll_cq_attr) -> c_int {
    // SAFETY: the caller passes a CQ, whose mutex was zeroed, and attributes or null.
    fast_errno(|| unsafe {
        let cq = Cq::get(pointer)?;
        if attr.as_ref().is_some_and(|attr| attr.comp_mask != 0) {
            return Err(invalid("comp_mask must be 0"));
        }
        libc::pthread_mutex_lock(&raw mut (*pointer).mutex);
        advance(cq).inspect_err(|_| end_poll(pointer))
    })
}

unsafe extern "C" fn next_poll(cq: *mut ibv_cq_ex) -> c_int {
    // SAFETY: the caller passes a CQ on which it has started polling.
    fast_errno(|| advance(unsafe { Cq::get(cq) }?))
}

unsafe extern "C" fn end_poll(cq: *mut ibv_cq_ex) {
    // SAFETY: the caller passes a CQ on which it has started polling.
    unsafe { libc::pthread_mutex_unlock(&raw mut (*cq).mutex) };
}

unsafe extern "C" fn read_time(cq: *mut ibv_cq_ex) -> u64 {
    // SAFETY: the caller passes a CQ on which it has started polling.
    unsafe { Cq::get(cq) }.map_or(0, |cq| cq.extra.current_time.get())
}

unsafe extern "C" fn read_wall_clock(cq: *mut ibv_cq_ex) -> u64 {
    // SAFETY: the caller passes a CQ on which it has started polling.
    let Ok(cq) = (unsafe { Cq::get(cq) }) else { return 0 };
    let since_start = cq.extra.current_time.get();
    let time = cq.extra.wall_time.get().unwrap_or_else(|| since_start.wrapping_add(clock_start()));
    cq.extra.wall_time.set(Some(time));
    time
}

/// The wall-clock time at which the device's clock was 0. The two run at one rate, so this changes
/// only when the time of day is set. Measuring it anew for each completion would reorder them.
fn clock_start() -> u64 {
    /// In nanoseconds. A greater difference is no error of measurement.
    const STEP: u64 = 1_000_000;
    static START: AtomicU64 = AtomicU64::new(0);
    loop {
        let before = clock().as_nanos();
        let wall = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        if clock().as_nanos() - before < STEP / 2 {
            let measured = (wall.as_nanos() as u64).wrapping_sub(before);
            let if_set = |known: u64| (known.abs_diff(measured) > STEP).then_some(measured);
            return START.fetch_update(Relaxed, Relaxed, if_set).err().unwrap_or(measured);
        }
    }
}

/// The whole count goes in `tv_nsec`, as adapters have it.
pub(super) unsafe extern "C" fn query_rt_values(
    pointer: *mut ibv_context,
    values: *mut ibv_values_ex,
) -> c_int {
    or_errno(|| {
        // SAFETY: the caller passes a context and room for the values.
        let (_, values) = unsafe {
            (device_for(Call::QueryRtValues, pointer)?, values.as_mut().ok_or_else(null)?)
        };
        let is_known = values.comp_mask & !IBV_VALUES_MASK_RAW_CLOCK == 0;
        require(is_known, "comp_mask has bits that are not known")?;
        if values.comp_mask != 0 {
            values.raw_clock =
                libc::timespec { tv_sec: 0, tv_nsec: clock().as_nanos().cast_signed() };
        }
        Ok(())
    })
}
