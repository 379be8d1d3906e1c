//! Creating, modifying and querying queue pairs.

use std::cell::{Cell, UnsafeCell};
use std::ffi::{c_int, c_void};
use std::sync::Arc;

use softverbs_engine as engine;
use softverbs_engine::Error::Modify;
use softverbs_engine::verbs::{ModifyError, QpMask, QpType};
use softverbs_engine::wire::Qpn;
use softverbs_sys::*;

use super::batch::Batch;
use super::builder;
use super::context::{UObject, context, destroy_as};
use super::convert::{caps_from_c, caps_to_c, qp_type_from_c};
use super::objects::{Pd, Qp, Srq, Xrcd, cq, engine_qp, qp};
use crate::errno::{Errno, INVALID, Result, invalid, require, unsupported};
use crate::export::{input, or_errno, or_null, output};

/// Brings the public `state` up to date.
pub(crate) unsafe fn refresh_state(pointer: *mut ibv_qp) -> Result<()> {
    // SAFETY: the caller passes a QP.
    unsafe { (*pointer).state = engine_qp(pointer)?.query()?.state as u32 };
    Ok(())
}

/// The fields that every type of QP has.
fn public(engine: &engine::Qp, uobj: &UObject, qp_context: *mut c_void) -> ibv_qp {
    ibv_qp {
        context: uobj.context,
        qp_context,
        handle: uobj.id,
        qp_num: engine.qpn().get(),
        state: IBV_QPS_RESET,
        qp_type: engine.init().kind as u32,
        ..ibv_qp::default()
    }
}

/// Makes a handle on the receive QP that `find` gives for the domain and a tag.
unsafe fn in_domain(
    pointer: *mut ibv_context,
    xrcd: *mut ibv_xrcd,
    qp_context: *mut c_void,
    find: impl FnOnce(&engine::Xrcd, u64) -> engine::Result<Arc<engine::Qp>>,
) -> Result<*mut ibv_qp> {
    // SAFETY: the caller passes a context and a domain.
    let (context, xrcd) = unsafe { (context(pointer)?, Xrcd::get(xrcd)?) };
    let created = context.create_object(&[Some(&xrcd.uobj)], |uobj| {
        let engine = find(&xrcd.engine, uobj.id.into())?;
        let qp_base = public(&engine, &uobj, qp_context);
        Ok(Qp::parts(builder::extend(qp_base), engine, None, uobj))
    });
    created.map(<*mut ibv_qp_ex>::cast)
}

pub(super) unsafe extern "C" fn open_qp(
    context: *mut ibv_context,
    attr: *mut ibv_qp_open_attr,
) -> *mut ibv_qp {
    const NEEDED: u32 = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE;
    // SAFETY: the caller passes a context and attributes, which name a domain if the mask says so.
    or_null(|| unsafe {
        let attr = input(attr)?;
        let is_valid = attr.comp_mask & !IBV_QP_OPEN_ATTR_CONTEXT == NEEDED
            && attr.qp_type == IBV_QPT_XRC_RECV
            && attr.qp_num == Qpn::new(attr.qp_num).get();
        require(is_valid, "only an XRC receive QP can be opened, by its domain, number and type")?;
        let find = |xrcd: &engine::Xrcd, tag| xrcd.open_qp(Qpn::new(attr.qp_num), tag);
        let qp = in_domain(context, attr.xrcd, attr.qp_context, find)?;
        refresh_state(qp).map(|()| qp)
    })
}

thread_local! {
    /// The thread has destroyed a QP that it never used, and has modified none since. That is how
    /// libfabric finds the limit on inline data, which no query gives.
    static TRIES_SIZES: Cell<bool> = const { Cell::new(false) };
}

fn refuse_qp(error: engine::Error) -> Errno {
    match error {
        engine::Error::Range { what: "max_inline_data", .. } if TRIES_SIZES.get() => {
            INVALID.for_probe()
        }
        _ => error.into(),
    }
}

/// Creates a QP and reports its sizes in `init`. `send_ops` asks for the `ibv_wr_*` calls.
unsafe fn create(
    pd: &Pd,
    init: *mut ibv_qp_init_attr,
    send_ops: Option<u64>,
) -> Result<*mut ibv_qp> {
    // SAFETY: the caller passes attributes.
    let mut asked = *unsafe { input(init) }?;
    let kind = qp_type_from_c(asked.qp_type)?;
    let settings = pd.engine.context().device().settings();
    if send_ops.is_some_and(|ops| ops & !builder::operations(kind, settings) != 0) {
        return Err(unsupported(
            "send_ops_flags has an operation that this type of QP or transport lacks",
        ));
    }
    if kind == QpType::XrcSend {
        (asked.recv_cq, asked.srq) = (asked.send_cq, std::ptr::null_mut());
    }
    // SAFETY: the attributes name two CQs, and an SRQ or null.
    let (send_cq, recv_cq, srq) =
        unsafe { (cq(asked.send_cq)?, cq(asked.recv_cq)?, Srq::optional(asked.srq)?) };
    let uses = [Some(&pd.uobj), Some(&send_cq.uobj), Some(&recv_cq.uobj), srq.map(|srq| &srq.uobj)];

    let created = pd.context()?.create_object(&uses, |uobj| {
        let engine = pd.engine.create_qp(engine::QpInit {
            kind,
            send_cq: send_cq.engine.clone(),
            recv_cq: recv_cq.engine.clone(),
            srq: srq.map(|srq| srq.engine.clone()),
            caps: caps_from_c(asked.cap),
            signal_all: asked.sq_sig_all != 0,
            tag: uobj.id.into(),
        });
        let engine = engine.map_err(refuse_qp)?;
        let caps = engine.init().caps;
        // SAFETY: the attributes are also the place for this result.
        unsafe { (*init).cap = caps_to_c(caps) };
        let qp_base = ibv_qp {
            pd: pd.public(),
            send_cq: asked.send_cq,
            recv_cq: asked.recv_cq,
            srq: asked.srq,
            ..public(&engine, &uobj, asked.qp_context)
        };
        let extra = send_ops.map(|_| UnsafeCell::new(Batch::new(caps)));
        Ok(Qp::parts(builder::extend(qp_base), Arc::new(engine), extra, uobj))
    });
    created.map(<*mut ibv_qp_ex>::cast)
}

pub(crate) unsafe extern "C" fn ibv_create_qp(
    pd: *mut ibv_pd,
    init: *mut ibv_qp_init_attr,
) -> *mut ibv_qp {
    // SAFETY: the caller passes a PD and attributes.
    or_null(|| unsafe { create(Pd::get(pd)?, init, None) })
}

pub(crate) unsafe extern "C" fn create_qp_ex(
    context: *mut ibv_context,
    init: *mut ibv_qp_init_attr_ex,
) -> *mut ibv_qp {
    // SAFETY: the caller passes attributes, which begin with the plain ones. The structure has
    // grown, so a later field is read only if the mask says that it is there.
    or_null(|| unsafe {
        let kind = qp_type_from_c(input(init.cast::<ibv_qp_init_attr>())?.qp_type)?;
        let mask = (*init).comp_mask;
        let known = IBV_QP_INIT_ATTR_PD
            | IBV_QP_INIT_ATTR_XRCD
            | IBV_QP_INIT_ATTR_CREATE_FLAGS
            | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
        if mask & !known != 0
            || mask & IBV_QP_INIT_ATTR_CREATE_FLAGS != 0 && (*init).create_flags != 0
        {
            return Err(unsupported(
                "comp_mask or create_flags asks for something that the device lacks",
            ));
        }
        if kind == QpType::XrcRecv {
            let has_xrcd = mask & IBV_QP_INIT_ATTR_XRCD != 0;
            require(has_xrcd, "an XRC receive QP needs IBV_QP_INIT_ATTR_XRCD")?;
            // It has no queues.
            (*init).cap = ibv_qp_cap::default();
            return in_domain(context, (*init).xrcd, (*init).qp_context, engine::Xrcd::create_qp);
        }
        let has_pd =
            mask & IBV_QP_INIT_ATTR_PD != 0 && Pd::get((*init).pd)?.uobj.context == context;
        require(has_pd, "the QP needs IBV_QP_INIT_ATTR_PD, with a PD of this context")?;
        let send_ops =
            (mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS != 0).then(|| (*init).send_ops_flags);
        create(Pd::get((*init).pd)?, init.cast(), send_ops)
    })
}

pub(crate) unsafe extern "C" fn ibv_qp_to_qp_ex(pointer: *mut ibv_qp) -> *mut ibv_qp_ex {
    // SAFETY: the caller passes a QP.
    or_null(|| unsafe { qp(pointer) }?.batch().map(|_| pointer.cast()))
}

pub(crate) unsafe extern "C" fn ibv_modify_qp(
    pointer: *mut ibv_qp,
    attr: *mut ibv_qp_attr,
    mask: c_int,
) -> c_int {
    or_errno(|| {
        // SAFETY: the caller passes a QP and attributes.
        let (qp, attr) = unsafe { (engine_qp(pointer)?, input(attr)?) };
        TRIES_SIZES.set(false);
        let mask = QpMask::from_bits(mask.cast_unsigned()).ok_or_else(|| {
            unsupported(format_args!("the mask {mask:#x} has attributes that the device lacks"))
        })?;
        let attr = attr
            .selected(mask)
            .map_err(|name| invalid(format_args!("{name} has a value that its enum lacks")))?;
        qp.modify(&attr, mask).map_err(|error| {
            // The text of these errors begins with the transition, which reads on from the number.
            let is_step =
                matches!(error, Modify(ModifyError::Transition { .. } | ModifyError::Mask { .. }));
            let colon = if is_step { "" } else { ":" };
            Errno::from(error).about(format_args!("QP {}{colon} ", qp.qpn()))
        })?;
        // SAFETY: as above.
        if mask.contains(QpMask::STATE) { unsafe { refresh_state(pointer) } } else { Ok(()) }
    })
}

/// Reports every attribute, whatever the mask, as the manual allows.
pub(crate) unsafe extern "C" fn ibv_query_qp(
    pointer: *mut ibv_qp,
    attr: *mut ibv_qp_attr,
    mask: c_int,
    init: *mut ibv_qp_init_attr,
) -> c_int {
    // SAFETY: the caller passes a QP and room for both results.
    or_errno(|| unsafe {
        let qp = qp(pointer)?;
        qp.engine.check_call(engine::Call::QueryQp)?;
        let cap = caps_to_c(qp.engine.init().caps);
        let current = ibv_qp_attr { cap, ..ibv_qp_attr::from(&qp.engine.query()?) };
        output(attr, current)?;
        if mask & IBV_QP_STATE != 0 {
            (*pointer).state = current.qp_state;
        }
        let ibv_qp { qp_context, send_cq, recv_cq, srq, qp_type, .. } = *pointer;
        let sq_sig_all = qp.engine.init().signal_all.into();
        output(
            init,
            ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all },
        )
    })
}

/// Data is in order neither by message nor by 128-byte block. A Write's last word is stored last,
/// but the processor's string instructions and the kernel's copies store the bytes before it in any
/// order.
pub(crate) extern "C" fn ibv_query_qp_data_in_order(
    _: *mut ibv_qp,
    _opcode: u32,
    _flags: u32,
) -> c_int {
    0
}

pub(crate) unsafe extern "C" fn ibv_destroy_qp(qp: *mut ibv_qp) -> c_int {
    // SAFETY: the caller passes a QP.
    let Some(live) = (unsafe { Qp::live(qp.cast()) }) else {
        // SAFETY: as above. This only says why it is refused.
        return unsafe { destroy_as(engine::Call::DestroyQp, qp.cast::<Qp>()) };
    };
    // SAFETY: the QP is live.
    TRIES_SIZES.set(unsafe { (*qp).state } == IBV_QPS_RESET);
    if live.engine.is_attached() {
        return or_errno(|| {
            Err(Errno(libc::EBUSY).because("the QP is still attached to a multicast group"))
        });
    }
    // SAFETY: the caller gives up a QP.
    unsafe { destroy_as(engine::Call::DestroyQp, qp.cast::<Qp>()) }
}
