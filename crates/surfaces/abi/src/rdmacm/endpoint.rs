//! Endpoints: synchronous ids that are set up in one call.

use std::ffi::c_int;
use std::ptr::null_mut;

use softverbs_os::lock;
use softverbs_sys::*;

use super::event::{self, complete};
use super::id::{bind, create_id, destroy_id, resolve_address};
use super::queues::{create_qp, rdma_destroy_qp, rdma_destroy_srq};
use super::state::CmId;
use crate::errno::{Result, invalid, require};
use crate::export::{Attempt, blocking, input, or_minus_one, output, quietly};

/// # Safety
///
/// `info` must hold whole addresses, and `pd` and the objects of `attr` be null or live.
unsafe fn set_up(
    id: &CmId,
    info: &rdma_addrinfo,
    pd: *mut ibv_pd,
    mut attr: Option<&mut ibv_qp_init_attr>,
) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        let qp_type = (*id.public()).qp_type;
        if info.ai_flags & RAI_PASSIVE != 0 {
            bind(id, info.ai_src_addr)?;
            if !pd.is_null() {
                (*id.public()).pd = pd;
            }
            *lock(&id.qp_template) = attr.map(|attr| ibv_qp_init_attr { qp_type, ..*attr });
            return Ok(());
        }
        // Neither step waits for a peer, so its event is there at once.
        resolve_address(id, info.ai_src_addr, info.ai_dst_addr, None)?;
        complete(id)?;
        let route = id.engine.route();
        if let Some((from, to)) = route.endpoint.zip(route.destination) {
            id.engine.device().resolve_neighbour(from.gid, to.ip().into())?;
        }
        id.engine.resolve_route()?;
        complete(id)?;
        if let Some(attr) = &mut attr {
            attr.qp_type = qp_type;
            create_qp(id, pd, attr)?;
        }
    }
    Ok(())
}

pub(crate) unsafe extern "C" fn rdma_create_ep(
    result: *mut *mut rdma_cm_id,
    info: *mut rdma_addrinfo,
    pd: *mut ibv_pd,
    attr: *mut ibv_qp_init_attr,
) -> c_int {
    // SAFETY: the C caller passes null or valid pointers.
    or_minus_one(|| unsafe {
        let info = input(info)?;
        let (space, qp_type) =
            (info.ai_port_space.cast_unsigned(), info.ai_qp_type.cast_unsigned());
        let id = create_id(null_mut(), null_mut(), space, qp_type)?;
        let made =
            set_up(CmId::get(id)?, info, pd, attr.as_mut()).and_then(|()| output(result, id));
        made.inspect_err(|_| rdma_destroy_ep(id))
    })
}

pub(crate) unsafe extern "C" fn rdma_destroy_ep(id: *mut rdma_cm_id) {
    // SAFETY: the C caller passes an id that it will not use again.
    quietly(|| unsafe {
        let rdma_cm_id { qp, srq, .. } = *CmId::get(id)?.public();
        if !qp.is_null() {
            rdma_destroy_qp(id);
        }
        if !srq.is_null() {
            rdma_destroy_srq(id);
        }
        destroy_id(id)
    });
}

pub(crate) unsafe extern "C-unwind" fn rdma_get_request(
    listener: *mut rdma_cm_id,
    result: *mut *mut rdma_cm_id,
) -> c_int {
    // SAFETY: the C caller passes a live id and null or a place for the new one.
    blocking(|| unsafe {
        let listener = CmId::get(listener)?;
        let channel = listener.channel();
        if !channel.synchronous || result.is_null() {
            return Err(invalid("the listener must be synchronous, and the result needs a place"));
        }
        listener.release_event();
        let mut request = null_mut();
        if let wait @ Attempt::Wait(_) = event::next(&channel.state, &mut request)? {
            return Ok(wait);
        }
        let id = (*request).id;
        (*id).event = request;
        require((*request).event == RDMA_CM_EVENT_CONNECT_REQUEST, "the event is no request")?;
        let template = *lock(&listener.qp_template);
        if let Some(mut attr) = template {
            let made = create_qp(CmId::get(id)?, (*listener.public()).pd, &mut attr);
            made.inspect_err(|_| rdma_destroy_ep(id))?;
        }
        output(result, id).map(|()| Attempt::Done)
    })
}
