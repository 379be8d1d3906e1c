//! Joining and leaving multicast groups. The id's QP is attached when the join's event is fetched.

use std::ffi::{c_int, c_void};

use libc::sockaddr;
use softverbs_engine::wire::Gid;
use softverbs_os::lock;
use softverbs_sys::*;

use super::event::then_complete;
use super::state::{CmId, Join};
use crate::address;
use crate::errno::{Errno, Result, invalid, unsupported};
use crate::export::{input, or_minus_one};

/// # Safety
///
/// As for [`address::from_c`].
unsafe fn join(
    id: &CmId,
    group: *const sockaddr,
    send_only: bool,
    context: *mut c_void,
) -> Result<()> {
    // SAFETY: the caller's promise.
    let group = unsafe { address::from_c(group) }?.ip();
    // Held first, since another thread may fetch the event at once.
    let mut joins = lock(&id.joins);
    let mgid = id.engine.join_group(group)?;
    joins.push(Join { group: group.into(), mgid, send_only, context: Some(context) });
    Ok(())
}

pub(crate) unsafe extern "C-unwind" fn rdma_join_multicast(
    id: *mut rdma_cm_id,
    group: *mut sockaddr,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the C caller passes a live id, and null or a whole address.
    unsafe { then_complete(id, |id| join(id, group, false, context)) }
}

pub(crate) unsafe extern "C-unwind" fn rdma_join_multicast_ex(
    id: *mut rdma_cm_id,
    attr: *mut rdma_cm_join_mc_attr_ex,
    context: *mut c_void,
) -> c_int {
    const BOTH: u32 = RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS;
    // SAFETY: the C caller passes a live id, and null or attributes with a whole address.
    unsafe {
        then_complete(id, |id| match *input(attr)? {
            rdma_cm_join_mc_attr_ex { comp_mask, .. } if comp_mask > BOTH => {
                Err(unsupported("comp_mask has bits that are not known"))
            }
            rdma_cm_join_mc_attr_ex { comp_mask: BOTH, join_flags, addr }
                if join_flags < RDMA_MC_JOIN_FLAG_RESERVED =>
            {
                join(id, addr, join_flags == RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER, context)
            }
            _ => Err(invalid("the address and valid join flags are both needed")),
        })
    }
}

pub(crate) unsafe extern "C" fn rdma_leave_multicast(
    id: *mut rdma_cm_id,
    group: *mut sockaddr,
) -> c_int {
    or_minus_one(|| {
        // SAFETY: the C caller passes a live id, and null or a whole address.
        let (id, group) = unsafe { (CmId::get(id)?, Gid::from(address::from_c(group)?.ip())) };
        let mut joins = lock(&id.joins);
        let latest = joins.iter().rposition(|join| join.group == group);
        let join = joins.remove(latest.ok_or_else(|| {
            Errno(libc::EADDRNOTAVAIL).because("the id has not joined that group")
        })?);
        // SAFETY: the id's QP is null or live.
        if let Some(qp) = unsafe { id.qp() }?.filter(|_| !join.send_only) {
            // It was never attached if it was made after the join.
            let _ = qp.detach(join.mgid);
        }
        Ok(())
    })
}
