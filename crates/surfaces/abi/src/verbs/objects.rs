//! The objects that several kinds of verbs use, as the handles that callers hold.

use std::cell::{Cell, UnsafeCell};
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering};

use softverbs_engine as engine;
use softverbs_sys::*;

use super::batch::Batch;
use super::context::{Context, Object, context};
use crate::errno::{Result, unsupported};

pub(super) type Pd = Object<ibv_pd, Arc<engine::Pd>>;
pub(super) type Ah = Object<ibv_ah, engine::Ah>;
pub(super) type Srq = Object<ibv_srq, Arc<engine::Srq>>;
pub(super) type Xrcd = Object<ibv_xrcd, engine::Xrcd>;
pub(super) type Channel = Object<ibv_comp_channel, Arc<engine::CompletionChannel>>;
/// Every CQ has the extended structure, which begins with the plain one.
pub(super) type Cq = Object<ibv_cq_ex, Arc<engine::Cq>, CqExtra>;
/// So has every QP.
pub(super) type Qp = Object<ibv_qp_ex, Arc<engine::Qp>, Option<UnsafeCell<Batch>>>;

impl Pd {
    pub(super) fn context(&self) -> Result<Context> {
        // SAFETY: closing a context makes its PDs defunct, so this one's is still open.
        unsafe { context(self.uobj.context) }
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

pub(super) struct CqExtra {
    pub channel: *mut ibv_comp_channel,
    /// The completion that extended polling is at, guarded by the public structure's mutex.
    pub current: Cell<ibv_wc>,
    /// Its time on the device's clock.
    pub current_time: Cell<u64>,
    /// Its time of day, once that has been asked for.
    pub wall_time: Cell<Option<u64>>,
}

impl Drop for CqExtra {
    fn drop(&mut self) {
        // SAFETY: a channel outlives its CQs.
        if let Ok(Some(channel)) = unsafe { Channel::optional(self.channel) } {
            channel.count_cqs(-1);
        }
    }
}

#[inline]
pub(super) unsafe fn cq<'a>(pointer: *mut ibv_cq) -> Result<&'a Cq> {
    // SAFETY: the caller passes a CQ.
    unsafe { Cq::get(pointer.cast()) }
}

impl Qp {
    /// The requests of the `ibv_wr_*` calls, which the public structure's mutex guards.
    #[inline]
    pub(super) fn batch(&self) -> Result<&UnsafeCell<Batch>> {
        let reason = "the QP was not created with IBV_QP_INIT_ATTR_SEND_OPS_FLAGS";
        self.extra.as_ref().ok_or_else(|| unsupported(reason))
    }
}

#[inline]
pub(super) unsafe fn qp<'a>(pointer: *mut ibv_qp) -> Result<&'a Qp> {
    // SAFETY: the caller passes a QP.
    unsafe { Qp::get(pointer.cast()) }
}

/// The engine's QP behind a C one.
pub(crate) unsafe fn engine_qp<'a>(pointer: *mut ibv_qp) -> Result<&'a engine::Qp> {
    // SAFETY: the caller passes a QP.
    Ok(&unsafe { qp(pointer) }?.engine)
}
