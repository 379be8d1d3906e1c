//! The QP, SRQ and CQs that are made for an id.

use std::ffi::c_int;
use std::mem::replace;
use std::ptr::null_mut;

use softverbs_sys::*;

use super::devices::default_xrcd;
use super::state::CmId;
use crate::errno::{Errno, Result, invalid, null, require};
use crate::export::{created, input, or_minus_one, quietly};
use crate::verbs::{
    create_qp_ex, create_srq_ex, engine_qp, ibv_create_comp_channel, ibv_create_cq,
    ibv_destroy_comp_channel, ibv_destroy_cq, ibv_destroy_qp, ibv_destroy_srq, ibv_resize_cq,
    refresh_state,
};

/// Gives each queue that lacks a CQ one of its own, with a channel. The inline functions of
/// `rdma_verbs.h` expect the id as its context.
///
/// # Safety
///
/// The id's objects must be null or live.
unsafe fn supply_cqs(id: &mut rdma_cm_id, attr: &mut ibv_qp_init_attr_ex) -> Result<()> {
    let (verbs, context) = (id.verbs, std::ptr::from_mut(id).cast());
    let queues = [
        (&mut attr.send_cq, attr.cap.max_send_wr, &mut id.send_cq, &mut id.send_cq_channel),
        (&mut attr.recv_cq, attr.cap.max_recv_wr, &mut id.recv_cq, &mut id.recv_cq_channel),
    ];
    for (given, depth, cq, channel) in queues.into_iter().filter(|queue| queue.0.is_null()) {
        if cq.is_null() && depth > 0 {
            let depth = depth.try_into().map_err(|_| invalid("the queue is too deep"))?;
            // SAFETY: the caller's promise.
            unsafe {
                *channel = created(ibv_create_comp_channel(verbs))?;
                *cq = created(ibv_create_cq(verbs, depth, context, *channel, 0))?;
            }
        }
        *given = *cq;
    }
    Ok(())
}

/// Destroys what two fields hold, which may be the same object, and clears them.
///
/// # Safety
///
/// Each must be null or fit for `destroy`.
unsafe fn destroy_both<T>(
    fields: [&mut *mut T; 2],
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
) {
    let [first, second] = fields.map(|field| replace(field, null_mut()));
    for object in [first, if second == first { null_mut() } else { second }] {
        if !object.is_null() {
            // SAFETY: the caller's promise.
            unsafe { destroy(object) };
        }
    }
}

/// # Safety
///
/// The id's objects must be null or live.
unsafe fn destroy_cqs(id: &mut rdma_cm_id) {
    // An XRC SRQ has the receive CQ, which goes with it.
    if id.qp_type == IBV_QPT_XRC_RECV && !id.srq.is_null() {
        return;
    }
    // SAFETY: the caller's promise.
    unsafe {
        destroy_both([&mut id.send_cq, &mut id.recv_cq], ibv_destroy_cq);
        destroy_both([&mut id.send_cq_channel, &mut id.recv_cq_channel], ibv_destroy_comp_channel);
    }
}

/// # Safety
///
/// The objects of the id and of `attr` must be null or live.
unsafe fn attach_qp(id: &CmId, attr: &mut ibv_qp_init_attr_ex) -> Result<()> {
    // SAFETY: the caller's promise. A program leaves an id alone while a call sets it up.
    unsafe {
        let public = &mut *id.public();
        if attr.comp_mask & IBV_QP_INIT_ATTR_PD == 0 || attr.pd.is_null() {
            (attr.comp_mask, attr.pd) = (attr.comp_mask | IBV_QP_INIT_ATTR_PD, public.pd);
        }
        let differ = |own: *mut ibv_cq, given: *mut ibv_cq| {
            !own.is_null() && !given.is_null() && own != given
        };
        require(public.qp.is_null(), "the id has a QP already")?;
        if public.verbs.is_null() {
            return Err(invalid("the id has no device yet: bind it or resolve its address first"));
        }
        if input(attr.pd)?.context != public.verbs
            || differ(public.send_cq, attr.send_cq)
            || differ(public.recv_cq, attr.recv_cq)
        {
            return Err(invalid("the PD is not of id->verbs, or the id has other CQs"));
        }
        if public.qp_type == IBV_QPT_XRC_RECV
            && (attr.comp_mask & IBV_QP_INIT_ATTR_XRCD == 0 || attr.xrcd.is_null())
        {
            attr.xrcd = default_xrcd(public.verbs)?;
            attr.comp_mask |= IBV_QP_INIT_ATTR_XRCD;
        }
        if attr.srq.is_null() {
            attr.srq = public.srq;
        }
        let qp = supply_cqs(public, attr).and_then(|()| {
            let qp = created(create_qp_ex(public.verbs, attr))?;
            id.engine.prepare(engine_qp(qp)?).inspect_err(|_| _ = ibv_destroy_qp(qp))?;
            Ok(qp)
        });
        public.qp = qp.inspect_err(|_| destroy_cqs(public))?;
        public.pd = attr.pd;
        refresh_state(public.qp)
    }
}

/// # Safety
///
/// `pd` and the objects of the id and of `attr` must be null or live.
pub(super) unsafe fn create_qp(
    id: &CmId,
    pd: *mut ibv_pd,
    attr: &mut ibv_qp_init_attr,
) -> Result<()> {
    let ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all } = *attr;
    let comp_mask = IBV_QP_INIT_ATTR_PD;
    let mut ex = ibv_qp_init_attr_ex {
        qp_context,
        send_cq,
        recv_cq,
        srq,
        cap,
        qp_type,
        sq_sig_all,
        comp_mask,
        pd,
        ..Default::default()
    };
    // SAFETY: the caller's promise.
    unsafe { attach_qp(id, &mut ex) }?;
    (attr.send_cq, attr.recv_cq, attr.srq, attr.cap) = (ex.send_cq, ex.recv_cq, ex.srq, ex.cap);
    Ok(())
}

pub(crate) unsafe extern "C" fn rdma_create_qp(
    id: *mut rdma_cm_id,
    pd: *mut ibv_pd,
    attr: *mut ibv_qp_init_attr,
) -> c_int {
    // SAFETY: the C caller passes null or valid pointers.
    or_minus_one(|| unsafe { create_qp(CmId::get(id)?, pd, attr.as_mut().ok_or_else(null)?) })
}

pub(crate) unsafe extern "C" fn rdma_create_qp_ex(
    id: *mut rdma_cm_id,
    attr: *mut ibv_qp_init_attr_ex,
) -> c_int {
    // SAFETY: the C caller passes null or valid pointers.
    or_minus_one(|| unsafe { attach_qp(CmId::get(id)?, attr.as_mut().ok_or_else(null)?) })
}

pub(crate) unsafe extern "C" fn rdma_destroy_qp(id: *mut rdma_cm_id) {
    // SAFETY: the C caller passes a live id, whose objects it will not use again.
    quietly(|| unsafe {
        let public = &mut *CmId::get(id)?.public();
        ibv_destroy_qp(replace(&mut public.qp, null_mut()));
        destroy_cqs(public);
        Ok(())
    });
}

/// Gives an XRC SRQ the default domain and the id's receive CQ, where it names none.
///
/// # Safety
///
/// The id's objects must be null or live.
unsafe fn supply_for_xrc(id: &mut rdma_cm_id, attr: &mut ibv_srq_init_attr_ex) -> Result<()> {
    if attr.comp_mask & IBV_SRQ_INIT_ATTR_XRCD == 0 || attr.xrcd.is_null() {
        attr.xrcd = default_xrcd(id.verbs)?;
    }
    if attr.comp_mask & IBV_SRQ_INIT_ATTR_CQ == 0 || attr.cq.is_null() {
        let mut queues = ibv_qp_init_attr_ex::default();
        queues.cap.max_recv_wr = attr.attr.max_wr;
        let depth = attr.attr.max_wr.try_into().map_err(|_| invalid("the queue is too deep"))?;
        // SAFETY: the caller's promise.
        unsafe {
            supply_cqs(id, &mut queues)?;
            if input(id.recv_cq)?.cqe < depth && ibv_resize_cq(id.recv_cq, depth) != 0 {
                return Err(invalid("the CQ cannot hold all receives of the SRQ"));
            }
        }
        attr.cq = id.recv_cq;
    }
    attr.comp_mask |= IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ;
    Ok(())
}

pub(crate) unsafe extern "C" fn rdma_create_srq_ex(
    id: *mut rdma_cm_id,
    attr: *mut ibv_srq_init_attr_ex,
) -> c_int {
    // SAFETY: the C caller passes null or valid pointers.
    or_minus_one(|| unsafe {
        let (public, attr) = (&mut *CmId::get(id)?.public(), attr.as_mut().ok_or_else(null)?);
        if attr.comp_mask & IBV_SRQ_INIT_ATTR_TYPE == 0 {
            return Err(invalid("comp_mask needs IBV_SRQ_INIT_ATTR_TYPE"));
        }
        if attr.comp_mask & IBV_SRQ_INIT_ATTR_PD == 0 || attr.pd.is_null() {
            (attr.comp_mask, attr.pd) = (attr.comp_mask | IBV_SRQ_INIT_ATTR_PD, public.pd);
        }
        if attr.srq_type == IBV_SRQT_XRC {
            supply_for_xrc(public, attr)?;
        }
        public.srq = created(create_srq_ex(public.verbs, attr))?;
        Ok(())
    })
}

pub(crate) unsafe extern "C" fn rdma_create_srq(
    id: *mut rdma_cm_id,
    pd: *mut ibv_pd,
    attr: *mut ibv_srq_init_attr,
) -> c_int {
    // SAFETY: the C caller passes null or valid pointers.
    or_minus_one(|| unsafe {
        let &ibv_srq_init_attr { srq_context, attr: limits } = input(attr)?;
        let comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD;
        let is_xrc = input(id)?.qp_type == IBV_QPT_XRC_RECV;
        let mut ex = ibv_srq_init_attr_ex {
            srq_context,
            attr: limits,
            comp_mask,
            srq_type: if is_xrc { IBV_SRQT_XRC } else { IBV_SRQT_BASIC },
            pd,
            ..Default::default()
        };
        if rdma_create_srq_ex(id, &mut ex) != 0 {
            return Err(Errno::last());
        }
        (*attr).attr = ex.attr;
        Ok(())
    })
}

pub(crate) unsafe extern "C" fn rdma_destroy_srq(id: *mut rdma_cm_id) {
    // SAFETY: the C caller passes a live id, whose SRQ it will not use again.
    quietly(|| unsafe {
        let public = &mut *CmId::get(id)?.public();
        ibv_destroy_srq(replace(&mut public.srq, null_mut()));
        if public.qp_type == IBV_QPT_XRC_RECV && public.qp.is_null() {
            destroy_cqs(public);
        }
        Ok(())
    });
}
