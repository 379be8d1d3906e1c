//! The `ibv_wr_*` calls, which build a batch of requests field by field and post all or none.
//!
//! Only `wr_complete` returns anything, so the first mistake is remembered until then.

use std::ffi::{c_int, c_void};

use softverbs_engine::Settings;
use softverbs_engine::verbs::{KeyChange, Operation, QpType, Remote, Sge, WindowType};
use softverbs_engine::wire::roce::{AtomicOp, Feth};
use softverbs_engine::wire::{Key, Srqn};
use softverbs_sys::*;

use super::batch::Batch;
use super::convert::{remote, send_flags};
use super::objects::Qp;
use super::post::destination;
use super::window::binding;
use crate::errno::{Result, invalid, unsupported};
use crate::export::{array, fast, fast_errno, input};

/// The `IBV_QP_EX_WITH_*` operations of a type of QP.
pub(super) fn operations(kind: QpType, settings: &Settings) -> u64 {
    let sends = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
    let writes = IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM;
    let atomics = IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
    let atomics = if settings.limits.atomics { atomics } else { 0 };
    let windows = IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_LOCAL_INV;
    let iwarp_sends = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_INV;
    let iwarp = iwarp_sends | IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_READ | windows;
    let placement = IBV_QP_EX_WITH_FLUSH | IBV_QP_EX_WITH_ATOMIC_WRITE;
    match kind {
        _ if settings.is_iwarp() && settings.iwarp.options.extensions => iwarp | writes | atomics,
        _ if settings.is_iwarp() => iwarp,
        QpType::Ud => sends,
        QpType::Uc => sends | writes | windows,
        QpType::Rc | QpType::XrcSend => iwarp | sends | writes | atomics | placement,
        QpType::XrcRecv => 0,
    }
}

/// Runs `step` on the batch of a QP whose mutex the caller took in `wr_start`.
#[inline]
unsafe fn with_batch(
    pointer: *mut ibv_qp_ex,
    step: impl FnOnce(&Qp, &mut Batch) -> Result<()>,
) -> Result<()> {
    // SAFETY: the caller passes a QP.
    let qp = unsafe { Qp::get(pointer) }?;
    // SAFETY: the mutex makes this the only reference.
    let batch = unsafe { &mut *qp.batch()?.get() };
    fast(|| step(qp, batch)).inspect_err(|&errno| _ = batch.error.get_or_insert(errno))
}

#[inline]
unsafe fn edit(qp: *mut ibv_qp_ex, step: impl FnOnce(&mut Batch) -> Result<()>) {
    // SAFETY: the caller's promise is passed on.
    let _ = unsafe { with_batch(qp, |_, batch| step(batch)) };
}

#[inline]
unsafe fn begin(qp: *mut ibv_qp_ex, operation: Operation) {
    // SAFETY: the caller passes a QP, in which it has set these two fields.
    unsafe {
        let (wr_id, flags) = ((*qp).wr_id, send_flags((*qp).wr_flags));
        edit(qp, |batch| batch.begin(wr_id, flags, operation));
    }
}

/// A function that sets a part of the current request.
macro_rules! sets {
    ($($argument:ident: $type:ty),* => $step:expr) => {{
        unsafe extern "C" fn function(qp: *mut ibv_qp_ex, $($argument: $type),*) {
            // SAFETY: the caller passes a started QP, and any handle, buffer or list that it names
            // is valid. `Sge` is laid out as `ibv_sge`.
            unsafe { edit(qp, $step) }
        }
        Some(function)
    }};
}

/// A function that begins a request whose arguments may be wrong.
macro_rules! tries {
    ($($argument:ident: $type:ty),* => $operation:expr) => {{
        unsafe extern "C" fn function(qp: *mut ibv_qp_ex, $($argument: $type),*) {
            // SAFETY: the caller passes a started QP, and what it names is valid.
            unsafe {
                match $operation {
                    Ok(operation) => begin(qp, operation),
                    Err(errno) => edit(qp, |_| Err(errno)),
                }
            }
        }
        Some(function)
    }};
}

/// A function that begins a request whose arguments cannot be wrong.
macro_rules! begins {
    ($($argument:ident: $type:ty),* => $operation:expr) => {
        tries!($($argument: $type),* => Result::Ok($operation))
    };
}

/// Adds the table of functions, none of which may be null: callers do not check.
pub(super) fn extend(qp_base: ibv_qp) -> ibv_qp_ex {
    ibv_qp_ex {
        qp_base,
        comp_mask: 0,
        wr_id: 0,
        wr_flags: 0,
        wr_send: begins!(=> Operation::Send { immediate: None }),
        wr_send_imm: begins!(data: be32 => Operation::Send { immediate: Some(u32::from_be(data)) }),
        wr_rdma_write: begins!(rkey: u32, addr: u64 => {
            Operation::Write { to: remote(rkey, addr), immediate: None }
        }),
        wr_rdma_write_imm: begins!(rkey: u32, addr: u64, data: be32 => {
            Operation::Write { to: remote(rkey, addr), immediate: Some(u32::from_be(data)) }
        }),
        wr_rdma_read: begins!(rkey: u32, addr: u64 => Operation::Read { from: remote(rkey, addr) }),
        wr_atomic_fetch_add: begins!(rkey: u32, addr: u64, add: u64 => {
            Operation::Atomic { at: remote(rkey, addr), op: AtomicOp::FetchAdd { add } }
        }),
        wr_atomic_cmp_swp: begins!(rkey: u32, addr: u64, compare: u64, swap: u64 => {
            Operation::Atomic {
                at: remote(rkey, addr),
                op: AtomicOp::CompareSwap { compare, swap },
            }
        }),
        wr_local_inv: begins!(key: u32 => Operation::Local(KeyChange::Invalidate(Key(key)))),
        wr_send_inv: begins!(key: u32 => Operation::SendInvalidate { rkey: Key(key) }),
        wr_bind_mw: tries!(mw: *mut ibv_mw, rkey: u32, info: *const ibv_mw_bind_info => {
            let bind = input(info).and_then(|info| binding((mw, WindowType::Two), rkey, info));
            bind.map(|bind| Operation::Local(KeyChange::Bind(bind)))
        }),
        wr_atomic_write: tries!(rkey: u32, addr: u64, word: *const c_void => {
            input(word.cast()).map(|&word| Operation::AtomicWrite { to: remote(rkey, addr), word })
        }),
        wr_flush: tries!(rkey: u32, addr: u64, len: usize, placement: u8, level: u8 => {
            flush(remote(rkey, addr), len, placement, level)
        }),
        // No QP can be created with this operation.
        wr_send_tso: tries!(_header: *mut c_void, _header_len: u16, _mss: u16 => {
            Err(unsupported("the device has no TSO"))
        }),
        wr_set_xrc_srqn: sets!(srq: u32 => |batch| batch.set_srq(Srqn::new(srq))),
        wr_set_ud_addr: sets!(ah: *mut ibv_ah, remote_qpn: u32, remote_qkey: u32 => |batch| {
            batch.set_destination(destination(ibv_send_ud { ah, remote_qpn, remote_qkey })?)
        }),
        wr_set_inline_data: sets!(addr: *mut c_void, length: usize => |batch| {
            batch.set_inline(&[ibv_data_buf { addr, length }])
        }),
        wr_set_inline_data_list: sets!(count: usize, list: *const ibv_data_buf => |batch| {
            batch.set_inline(array(list, count)?)
        }),
        wr_set_sge: sets!(lkey: u32, addr: u64, len: u32 => |batch| {
            batch.set_entries(&[Sge { addr, len, lkey: Key(lkey) }])
        }),
        wr_set_sge_list: sets!(count: usize, list: *const ibv_sge => |batch| {
            batch.set_entries(array(list.cast(), count)?)
        }),
        wr_start: Some(wr_start),
        wr_complete: Some(wr_complete),
        wr_abort: Some(wr_abort),
    }
}

fn flush(at: Remote, len: usize, placement: u8, level: u8) -> Result<Operation> {
    let feth = Feth {
        global: placement & IBV_FLUSH_GLOBAL != 0,
        persistent: placement & IBV_FLUSH_PERSISTENT != 0,
        whole_region: level == IBV_FLUSH_MR,
    };
    let is_known =
        (1..=IBV_FLUSH_GLOBAL | IBV_FLUSH_PERSISTENT).contains(&placement) && level <= IBV_FLUSH_MR;
    let len = u32::try_from(len).ok().or(feth.whole_region.then_some(0)).filter(|_| is_known);
    let len = len.ok_or_else(|| invalid("a FLUSH's type, level or length is out of range"))?;
    Ok(Operation::Flush { at, len, feth })
}

/// Locks the QP's mutex until `wr_complete` or `wr_abort`.
unsafe extern "C" fn wr_start(qp: *mut ibv_qp_ex) {
    // SAFETY: the caller passes a QP, whose mutex was zeroed. In a forked child it is left alone,
    // as a thread of the parent may have held it.
    unsafe {
        if Qp::get(qp).is_ok() {
            libc::pthread_mutex_lock(&raw mut (*qp).qp_base.mutex);
        }
    }
}

unsafe extern "C" fn wr_complete(qp: *mut ibv_qp_ex) -> c_int {
    // SAFETY: the caller passes a started QP.
    unsafe {
        let code = fast_errno(|| with_batch(qp, |qp, batch| batch.post(&qp.engine)));
        wr_abort(qp);
        code
    }
}

unsafe extern "C" fn wr_abort(qp: *mut ibv_qp_ex) {
    // SAFETY: the caller passes a started QP.
    unsafe {
        let cleared = with_batch(qp, |_, batch| {
            batch.clear();
            Ok(())
        });
        if cleared.is_ok() {
            libc::pthread_mutex_unlock(&raw mut (*qp).qp_base.mutex);
        }
    }
}
