//! Attaching QPs to multicast groups. A group is known by its GID, whichever LID it is given.

use std::ffi::c_int;

use softverbs_engine::wire::{Gid, Lid};
use softverbs_sys::*;

use super::objects::engine_qp;
use crate::errno::{Result, require};
use crate::export::{input, or_errno};

fn check_lid(qp: &softverbs_engine::Qp, lid: u16) -> Result<()> {
    let is_infiniband = qp.pd().context().device().settings().is_infiniband();
    require(!is_infiniband || Lid(lid).is_multicast(), "a group's LID is from 0xc000 to 0xfffe")
}

pub(crate) unsafe extern "C" fn ibv_attach_mcast(
    qp: *mut ibv_qp,
    mgid: *const ibv_gid,
    lid: u16,
) -> c_int {
    // SAFETY: the caller passes a QP and a GID.
    or_errno(|| unsafe {
        let qp = engine_qp(qp)?;
        check_lid(qp, lid)?;
        Ok(qp.attach(Gid(*input(mgid.cast())?))?)
    })
}

pub(crate) unsafe extern "C" fn ibv_detach_mcast(
    qp: *mut ibv_qp,
    mgid: *const ibv_gid,
    lid: u16,
) -> c_int {
    // SAFETY: the caller passes a QP and a GID.
    or_errno(|| unsafe {
        let qp = engine_qp(qp)?;
        check_lid(qp, lid)?;
        Ok(qp.detach(Gid(*input(mgid.cast())?))?)
    })
}
