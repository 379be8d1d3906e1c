//! Shared receive queues.

use std::ffi::c_int;

use softverbs_engine as engine;
use softverbs_sys::*;

use super::context::destroy_as;
use super::objects::{Cq, Pd, Srq, Xrcd, cq};
use crate::errno::{Result, invalid, null, require, unsupported};
use crate::export::{input, or_errno, or_null, output};

fn attributes(srq: &engine::Srq) -> Result<ibv_srq_attr> {
    let engine::SrqAttr { max_wr, max_sge, limit } = srq.query()?;
    Ok(ibv_srq_attr { max_wr, max_sge, srq_limit: limit })
}

/// Creates an SRQ and reports its sizes in `init`. The limit there is not used, as its manual says.
fn create(
    pd: &Pd,
    xrc: Option<(&Xrcd, &Cq)>,
    init: &mut ibv_srq_init_attr,
) -> Result<*mut ibv_srq> {
    let uses = [Some(&pd.uobj), xrc.map(|(xrcd, _)| &xrcd.uobj), xrc.map(|(_, cq)| &cq.uobj)];
    pd.context()?.create_object(&uses, |uobj| {
        let (ibv_srq_attr { max_wr, max_sge, .. }, tag) = (init.attr, uobj.id.into());
        let engine = match xrc {
            Some((xrcd, cq)) => {
                xrcd.engine.create_srq((&pd.engine, &cq.engine), max_wr, max_sge, tag)
            }
            None => pd.engine.create_srq(max_wr, max_sge, tag),
        }?;
        init.attr = ibv_srq_attr { srq_limit: init.attr.srq_limit, ..attributes(&engine)? };
        let public = ibv_srq {
            context: uobj.context,
            srq_context: init.srq_context,
            pd: pd.public(),
            handle: uobj.id,
            ..ibv_srq::default()
        };
        Ok(Srq::parts(public, engine, (), uobj))
    })
}

pub(crate) unsafe extern "C" fn ibv_create_srq(
    pd: *mut ibv_pd,
    init: *mut ibv_srq_init_attr,
) -> *mut ibv_srq {
    // SAFETY: the caller passes a PD and its attributes.
    or_null(|| unsafe { create(Pd::get(pd)?, None, init.as_mut().ok_or_else(null)?) })
}

pub(crate) unsafe extern "C" fn create_srq_ex(
    context: *mut ibv_context,
    init: *mut ibv_srq_init_attr_ex,
) -> *mut ibv_srq {
    // SAFETY: the caller passes attributes, which begin with the plain ones. The mask says what
    // else is valid.
    or_null(|| unsafe {
        let &ibv_srq_init_attr_ex { comp_mask, srq_type, pd, .. } = input(init)?;
        let for_xrc = IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ;
        let kind = if comp_mask & IBV_SRQ_INIT_ATTR_TYPE == 0 { IBV_SRQT_BASIC } else { srq_type };
        let xrc = match kind {
            _ if comp_mask >= IBV_SRQ_INIT_ATTR_RESERVED => {
                return Err(unsupported("comp_mask has bits that are not known"));
            }
            IBV_SRQT_BASIC => None,
            IBV_SRQT_XRC if comp_mask & for_xrc != for_xrc => {
                return Err(invalid("an XRC SRQ needs an XRC domain and a CQ"));
            }
            IBV_SRQT_XRC => Some((Xrcd::get((*init).xrcd)?, cq((*init).cq)?)),
            _ => return Err(unsupported("the device has only basic and XRC SRQs")),
        };
        let has_pd = comp_mask & IBV_SRQ_INIT_ATTR_PD != 0 && Pd::get(pd)?.uobj.context == context;
        require(has_pd, "the SRQ needs IBV_SRQ_INIT_ATTR_PD, with a PD of this context")?;
        create(Pd::get(pd)?, xrc, &mut *init.cast())
    })
}

pub(crate) unsafe extern "C" fn ibv_modify_srq(
    srq: *mut ibv_srq,
    attr: *mut ibv_srq_attr,
    mask: c_int,
) -> c_int {
    or_errno(|| {
        // SAFETY: the caller passes an SRQ and its attributes.
        let (srq, attr) = unsafe { (Srq::get(srq)?, input(attr)?) };
        let is_known = mask & !(IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT) == 0;
        require(is_known, "the mask may have only IBV_SRQ_MAX_WR and IBV_SRQ_LIMIT")?;
        let max_wr = (mask & IBV_SRQ_MAX_WR != 0).then_some(attr.max_wr);
        let limit = (mask & IBV_SRQ_LIMIT != 0).then_some(attr.srq_limit);
        Ok(srq.engine.modify(max_wr, limit)?)
    })
}

pub(crate) unsafe extern "C" fn ibv_query_srq(srq: *mut ibv_srq, attr: *mut ibv_srq_attr) -> c_int {
    // SAFETY: the caller passes an SRQ and room for its attributes.
    or_errno(|| unsafe {
        let srq = &Srq::get(srq)?.engine;
        srq.pd().context().device().check_call(engine::Call::QuerySrq)?;
        output(attr, attributes(srq)?)
    })
}

pub(super) unsafe extern "C" fn get_srq_num(srq: *mut ibv_srq, number: *mut u32) -> c_int {
    // SAFETY: the caller passes an SRQ and room for its number.
    or_errno(|| unsafe {
        let srqn = Srq::get(srq)?.engine.number();
        output(number, srqn.ok_or_else(|| unsupported("only an XRC SRQ has a number"))?.get())
    })
}

pub(crate) unsafe extern "C" fn ibv_destroy_srq(srq: *mut ibv_srq) -> c_int {
    // SAFETY: the caller gives up an SRQ.
    unsafe { destroy_as(engine::Call::DestroySrq, srq.cast::<Srq>()) }
}
