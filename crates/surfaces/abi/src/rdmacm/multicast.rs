//! Joining and leaving multicast groups. The id's QP is attached when the join's event is fetched.

use std::ffi::{c_int, c_void};

use libc::sockaddr;
use softverbs_engine::cm::DATAGRAM_QKEY;
use softverbs_engine::verbs::Address;
use softverbs_engine::wire::{Gid, Qpn};
use softverbs_sys::*;

use super::event::then_complete;
use super::id::CmId;
use super::{address, lock};
use crate::export::{Errno, Result, input, or_minus_one};
use crate::reason::{invalid, unsupported};

pub(super) struct Join {
    mgid: Gid,
    send_only: bool,
    /// For the event, until that has been fetched.
    context: Option<*mut c_void>,
}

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
    id.engine.join_group(group)?;
    joins.push(Join { mgid: group.into(), send_only, context: Some(context) });
    Ok(())
}

/// Completes a join, unless the group has been left meanwhile.
///
/// # Safety
///
/// As for [`CmId::qp`].
pub(super) unsafe fn joined(id: &CmId, address: &Address) -> Option<rdma_cm_event> {
    let mut joins = lock(&id.joins);
    let join = joins.iter_mut().find(|join| join.mgid == address.dgid && join.context.is_some())?;
    // SAFETY: the caller's promise.
    let attached = unsafe { id.qp() }.and_then(|qp| match qp {
        Some(qp) if !join.send_only => Ok(qp.attach(join.mgid)?),
        _ => Ok(()),
    });
    let (event, status) = match attached {
        Ok(()) => (RDMA_CM_EVENT_MULTICAST_JOIN, 0),
        Err(Errno(errno)) => (RDMA_CM_EVENT_MULTICAST_ERROR, -errno),
    };
    let mut param = rdma_event_param::default();
    param.ud = rdma_ud_param {
        private_data: join.context.take()?,
        ah_attr: ibv_ah_attr::from(address),
        qp_num: Qpn::MULTICAST.get(),
        qkey: DATAGRAM_QKEY,
        ..Default::default()
    };
    Some(rdma_cm_event { event, status, param, ..Default::default() })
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
        let (id, mgid) = unsafe { (CmId::get(id)?, Gid::from(address::from_c(group)?.ip())) };
        let mut joins = lock(&id.joins);
        let latest = joins.iter().rposition(|join| join.mgid == mgid);
        let join = joins.remove(latest.ok_or_else(|| {
            Errno(libc::EADDRNOTAVAIL).because("the id has not joined that group")
        })?);
        // SAFETY: the id's QP is null or live.
        if let Some(qp) = unsafe { id.qp() }?.filter(|_| !join.send_only) {
            // It was never attached if it was made after the join.
            let _ = qp.detach(mgid);
        }
        Ok(())
    })
}
