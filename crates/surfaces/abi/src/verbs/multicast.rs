//! Attaching QPs to multicast groups. RoCE ignores the group's LID.

use std::ffi::c_int;

use softverbs_engine::wire::Gid;
use softverbs_sys::*;

use super::objects::engine_qp;
use crate::export::{input, or_errno};

pub(crate) unsafe extern "C" fn ibv_attach_mcast(
    qp: *mut ibv_qp,
    mgid: *const ibv_gid,
    _lid: u16,
) -> c_int {
    // SAFETY: the caller passes a QP and a GID.
    or_errno(|| unsafe { Ok(engine_qp(qp)?.attach(Gid(*input(mgid.cast())?))?) })
}

pub(crate) unsafe extern "C" fn ibv_detach_mcast(
    qp: *mut ibv_qp,
    mgid: *const ibv_gid,
    _lid: u16,
) -> c_int {
    // SAFETY: the caller passes a QP and a GID.
    or_errno(|| unsafe { Ok(engine_qp(qp)?.detach(Gid(*input(mgid.cast())?))?) })
}
