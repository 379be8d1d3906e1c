//! Making and ending connections.

use std::ffi::{c_int, c_void};

use softverbs_engine::cm::{Params, RejectReason};
use softverbs_engine::verbs::QpState;
use softverbs_engine::wire::Qpn;
use softverbs_sys::*;

use super::event::then_complete;
use super::state::CmId;
use crate::errno::{Result, invalid, require};
use crate::export::{input, or_minus_one, output};

/// # Safety
///
/// `data` must be null or `len` bytes long during `'a`.
unsafe fn private_data<'a>(data: *const c_void, len: u8) -> &'a [u8] {
    if data.is_null() {
        return &[];
    }
    // SAFETY: the caller's promise.
    unsafe { std::slice::from_raw_parts(data.cast(), len.into()) }
}

/// # Safety
///
/// `param` must be null or valid during `'a`, with its private data.
unsafe fn params<'a>(id: &CmId, param: *const rdma_conn_param) -> Result<Params<'a>> {
    // SAFETY: the caller's promise.
    unsafe {
        let Some(param) = param.as_ref() else {
            let rdma_cm_id { qp, ps, .. } = *id.public();
            return if qp.is_null() && ps == RDMA_PS_TCP {
                Err(invalid("an id without a QP needs parameters, with qp_num"))
            } else {
                Ok(Params::default())
            };
        };
        Ok(Params {
            private_data: private_data(param.private_data, param.private_data_len),
            incoming_reads: Some(param.responder_resources)
                .filter(|&depth| depth != RDMA_MAX_RESP_RES),
            outgoing_reads: Some(param.initiator_depth)
                .filter(|&depth| depth != RDMA_MAX_INIT_DEPTH),
            retry_count: param.retry_count,
            rnr_retry_count: param.rnr_retry_count,
            flow_control: param.flow_control != 0,
            qpn: Qpn::new(param.qp_num),
            srq: param.srq != 0,
        })
    }
}

pub(crate) unsafe extern "C-unwind" fn rdma_connect(
    id: *mut rdma_cm_id,
    param: *mut rdma_conn_param,
) -> c_int {
    // SAFETY: the C caller passes a live id, and null or valid parameters.
    unsafe {
        then_complete(id, |id| {
            let params = params(id, param)?;
            Ok(id.engine.connect(id.qp()?, &params)?)
        })
    }
}

pub(crate) unsafe extern "C-unwind" fn rdma_accept(
    id: *mut rdma_cm_id,
    param: *mut rdma_conn_param,
) -> c_int {
    // SAFETY: the C caller passes a live id, and null or valid parameters.
    unsafe {
        let accept = |id: &CmId| {
            let params = params(id, param)?;
            id.with_qp(IBV_QPS_RTS, |qp| id.engine.accept(qp, &params))
        };
        if input(id).is_ok_and(|id| id.qp_type != IBV_QPT_UD) {
            return then_complete(id, accept);
        }
        // No event follows the answer to a datagram request.
        or_minus_one(|| CmId::get(id).and_then(|id| accept(id).map(|()| id.release_event())))
    }
}

pub(crate) unsafe extern "C" fn rdma_establish(id: *mut rdma_cm_id) -> c_int {
    // SAFETY: the C caller passes a live id.
    or_minus_one(|| unsafe {
        require(input(id)?.qp.is_null(), "an id with a QP establishes its connection by itself")?;
        Ok(CmId::get(id)?.engine.establish(None)?)
    })
}

/// # Safety
///
/// `id` must be null or a live id, and `data` null or `len` bytes long.
unsafe fn reject(id: *mut rdma_cm_id, reason: RejectReason, data: *const c_void, len: u8) -> c_int {
    // SAFETY: the caller's promise.
    or_minus_one(|| unsafe { Ok(CmId::get(id)?.engine.reject(reason, private_data(data, len))?) })
}

pub(crate) unsafe extern "C" fn rdma_reject(
    id: *mut rdma_cm_id,
    data: *const c_void,
    len: u8,
) -> c_int {
    // SAFETY: the C caller's promise is the same.
    unsafe { reject(id, RejectReason::CONSUMER, data, len) }
}

pub(crate) unsafe extern "C" fn rdma_reject_ece(
    id: *mut rdma_cm_id,
    data: *const c_void,
    len: u8,
) -> c_int {
    // SAFETY: the C caller's promise is the same.
    unsafe { reject(id, RejectReason::VENDOR_OPTION, data, len) }
}

pub(crate) unsafe extern "C" fn rdma_notify(id: *mut rdma_cm_id, event: u32) -> c_int {
    or_minus_one(|| match event {
        // SAFETY: the C caller passes a live id.
        IBV_EVENT_COMM_EST => Ok(unsafe { CmId::get(id) }?.engine.notify_established()?),
        // SAFETY: as above.
        IBV_EVENT_PATH_MIG => Ok(unsafe { CmId::get(id) }?.engine.notify_migrated()?),
        _ => Err(invalid("only IBV_EVENT_COMM_EST and IBV_EVENT_PATH_MIG can be notified")),
    })
}

pub(crate) unsafe extern "C-unwind" fn rdma_disconnect(id: *mut rdma_cm_id) -> c_int {
    // SAFETY: the C caller passes a live id.
    unsafe { then_complete(id, |id| id.with_qp(IBV_QPS_ERR, |qp| id.engine.disconnect(qp))) }
}

pub(crate) unsafe extern "C" fn rdma_init_qp_attr(
    id: *mut rdma_cm_id,
    attr: *mut ibv_qp_attr,
    mask: *mut c_int,
) -> c_int {
    // SAFETY: the C caller passes null or valid pointers, and has set the state.
    or_minus_one(|| unsafe {
        let state = QpState::from_code(input(attr)?.qp_state)
            .ok_or_else(|| invalid("qp_state is no state"))?;
        let (wanted, wanted_mask) = CmId::get(id)?.engine.qp_attributes(state)?;
        output(mask, wanted_mask.bits().cast_signed())?;
        output(attr, ibv_qp_attr::from(&wanted))
    })
}
