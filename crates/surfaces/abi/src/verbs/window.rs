//! Memory windows.

use std::ffi::c_int;

use softverbs_engine as engine;
use softverbs_engine::verbs::{Access, Bind, Data, KeyChange, Operation, SendRequest, WindowType};
use softverbs_engine::wire::Key;
use softverbs_sys::*;

use super::context::{Object, destroy};
use super::convert::send_flags;
use super::objects::{Pd, qp};
use crate::errno::{Result, invalid};
use crate::export::{fast_errno, input, or_null};

type Mw = Object<ibv_mw, engine::Mw, WindowType>;

pub(super) unsafe extern "C" fn alloc_mw(pointer: *mut ibv_pd, r#type: u32) -> *mut ibv_mw {
    or_null(|| {
        // SAFETY: the caller passes a PD.
        let pd = unsafe { Pd::get(pointer) }?;
        let kind = match r#type {
            IBV_MW_TYPE_1 => WindowType::One,
            IBV_MW_TYPE_2 => WindowType::Two,
            _ => return Err(invalid("a window's type is IBV_MW_TYPE_1 or IBV_MW_TYPE_2")),
        };
        pd.context()?.create_object(&[Some(&pd.uobj)], |uobj| {
            let engine = pd.engine.alloc_mw(kind)?;
            let (context, handle, rkey) = (uobj.context, uobj.id, engine.key().0);
            let public = ibv_mw { context, pd: pointer, rkey, handle, r#type };
            Ok(Mw::parts(public, engine, kind, uobj))
        })
    })
}

pub(super) unsafe extern "C" fn dealloc_mw(mw: *mut ibv_mw) -> c_int {
    // SAFETY: the caller gives up a window.
    unsafe { destroy(mw.cast::<Mw>()) }
}

/// Translates a bind. `kind` is the type of window that the caller's verb may bind.
pub(super) unsafe fn binding(
    (mw, kind): (*mut ibv_mw, WindowType),
    rkey: u32,
    info: &ibv_mw_bind_info,
) -> Result<Bind> {
    // SAFETY: the caller passes a window, and a region unless the length is 0.
    let (mw, region) =
        unsafe { (Mw::get(mw)?, if info.length == 0 { 0 } else { input(info.mr)?.lkey }) };
    if mw.extra != kind {
        return Err(invalid(
            "ibv_bind_mw binds windows of type 1, and IBV_WR_BIND_MW those of type 2",
        ));
    }
    Ok(Bind {
        rkey: mw.engine.key_like(Key(rkey)),
        region: Key(region),
        addr: info.addr,
        len: info.length,
        access: Access::from_bits_truncate(info.mw_access_flags),
        zero_based: info.mw_access_flags & IBV_ACCESS_ZERO_BASED != 0,
    })
}

/// Binds a window of type 1, whose public key becomes the new one as soon as this is posted.
pub(super) unsafe extern "C" fn bind_mw(
    pointer: *mut ibv_qp,
    mw: *mut ibv_mw,
    request: *mut ibv_mw_bind,
) -> c_int {
    // SAFETY: the caller passes a QP, a window and a request.
    fast_errno(|| unsafe {
        let (qp, request, next) = (qp(pointer)?, input(request)?, input(mw)?.rkey.wrapping_add(1));
        let bind = binding((mw, WindowType::One), next, &request.bind_info)?;
        let request = SendRequest {
            wr_id: request.wr_id,
            operation: Operation::Local(KeyChange::Bind(bind)),
            flags: send_flags(request.send_flags),
            data: Data::Registered(&[]),
        };
        qp.engine.post_send(|queue| queue.push(&request))??;
        (*mw).rkey = bind.rkey.0;
        Ok(())
    })
}
