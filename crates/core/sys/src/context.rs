//! An open device, and the function tables that the header's inline functions call through.

use std::ffi::{c_int, c_void};

use crate::*;

/// The value of `abi_compat` in a context that ends a [`verbs_context`].
pub const VERBS_ABI_IS_EXTENDED: *mut c_void = std::ptr::without_provenance_mut(usize::MAX);

structures! {
    struct ibv_context_ops {
        _compat_query_device: c_fn!((*mut ibv_context, *mut ibv_device_attr) -> c_int),
        _compat_query_port: c_fn!((*mut ibv_context, u8, *mut ibv_port_attr) -> c_int),
        _compat_alloc_pd: unused_fn,
        _compat_dealloc_pd: unused_fn,
        _compat_reg_mr: unused_fn,
        _compat_rereg_mr: unused_fn,
        _compat_dereg_mr: unused_fn,
        alloc_mw: c_fn!((*mut ibv_pd, u32) -> *mut ibv_mw),
        bind_mw: c_fn!((*mut ibv_qp, *mut ibv_mw, *mut ibv_mw_bind) -> c_int),
        dealloc_mw: c_fn!((*mut ibv_mw) -> c_int),
        _compat_create_cq: unused_fn,
        poll_cq: c_fn!((*mut ibv_cq, c_int, *mut ibv_wc) -> c_int),
        req_notify_cq: c_fn!((*mut ibv_cq, c_int) -> c_int),
        _compat_cq_event: unused_fn,
        _compat_resize_cq: unused_fn,
        _compat_destroy_cq: unused_fn,
        _compat_create_srq: unused_fn,
        _compat_modify_srq: unused_fn,
        _compat_query_srq: unused_fn,
        _compat_destroy_srq: unused_fn,
        post_srq_recv: c_fn!((*mut ibv_srq, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int),
        _compat_create_qp: unused_fn,
        _compat_query_qp: unused_fn,
        _compat_modify_qp: unused_fn,
        _compat_destroy_qp: unused_fn,
        post_send: c_fn!((*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int),
        post_recv: c_fn!((*mut ibv_qp, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int),
        _compat_create_ah: unused_fn,
        _compat_destroy_ah: unused_fn,
        _compat_attach_mcast: unused_fn,
        _compat_detach_mcast: unused_fn,
        _compat_async_event: unused_fn,
    }

    struct ibv_context {
        device: *mut ibv_device,
        ops: ibv_context_ops,
        cmd_fd: c_int,
        async_fd: c_int,
        num_comp_vectors: c_int,
        mutex: libc::pthread_mutex_t,
        abi_compat: *mut c_void,
    }

    /// Grows at its front: callers find it by stepping back from `context`, and `sz` tells them
    /// how far they may go.
    struct verbs_context {
        free_buf: c_fn!((*mut ibv_buf)),
        alloc_buf: c_fn!((*mut ibv_pd, usize, *mut *mut ibv_buf) -> *mut c_void),
        dm_export_dmabuf_fd: unused_fn,
        reg_mr_ex: c_fn!((*mut ibv_pd, *mut ibv_mr_init_attr) -> *mut ibv_mr),
        dealloc_dmah: unused_fn,
        alloc_dmah: unused_fn,
        query_port: c_fn!((*mut ibv_context, u8, *mut ibv_port_attr, usize) -> c_int),
        advise_mr: c_fn!((*mut ibv_pd, u32, u32, *mut ibv_sge, u32) -> c_int),
        alloc_null_mr: c_fn!((*mut ibv_pd) -> *mut ibv_mr),
        read_counters: unused_fn,
        attach_counters_point_flow: unused_fn,
        create_counters: unused_fn,
        destroy_counters: unused_fn,
        reg_dm_mr: c_fn!((*mut ibv_pd, *mut ibv_dm, u64, usize, u32) -> *mut ibv_mr),
        alloc_dm: c_fn!((*mut ibv_context, *mut ibv_alloc_dm_attr) -> *mut ibv_dm),
        free_dm: c_fn!((*mut ibv_dm) -> c_int),
        modify_flow_action_esp: unused_fn,
        destroy_flow_action: unused_fn,
        create_flow_action_esp: unused_fn,
        modify_qp_rate_limit: unused_fn,
        alloc_parent_domain: c_fn!(
            (*mut ibv_context, *mut ibv_parent_domain_init_attr) -> *mut ibv_pd
        ),
        dealloc_td: c_fn!((*mut ibv_td) -> c_int),
        alloc_td: c_fn!((*mut ibv_context, *mut ibv_td_init_attr) -> *mut ibv_td),
        modify_cq: c_fn!((*mut ibv_cq, *mut ibv_modify_cq_attr) -> c_int),
        post_srq_ops: unused_fn,
        destroy_rwq_ind_table: unused_fn,
        create_rwq_ind_table: unused_fn,
        destroy_wq: unused_fn,
        modify_wq: unused_fn,
        create_wq: unused_fn,
        query_rt_values: c_fn!((*mut ibv_context, *mut ibv_values_ex) -> c_int),
        create_cq_ex: c_fn!((*mut ibv_context, *mut ibv_cq_init_attr_ex) -> *mut ibv_cq_ex),
        r#priv: *mut c_void,
        query_device_ex: c_fn!(
            (*mut ibv_context, *const ibv_query_device_ex_input, *mut ibv_device_attr_ex, usize)
                -> c_int
        ),
        ibv_destroy_flow: unused_fn,
        ABI_placeholder2: unused_fn,
        ibv_create_flow: unused_fn,
        ABI_placeholder1: unused_fn,
        open_qp: c_fn!((*mut ibv_context, *mut ibv_qp_open_attr) -> *mut ibv_qp),
        create_qp_ex: c_fn!((*mut ibv_context, *mut ibv_qp_init_attr_ex) -> *mut ibv_qp),
        get_srq_num: c_fn!((*mut ibv_srq, *mut u32) -> c_int),
        create_srq_ex: c_fn!((*mut ibv_context, *mut ibv_srq_init_attr_ex) -> *mut ibv_srq),
        open_xrcd: c_fn!((*mut ibv_context, *mut ibv_xrcd_init_attr) -> *mut ibv_xrcd),
        close_xrcd: c_fn!((*mut ibv_xrcd) -> c_int),
        _ABI_placeholder3: u64,
        sz: usize,
        context: ibv_context,
    }

    struct ibv_values_ex {
        comp_mask: u32,
        raw_clock: libc::timespec,
    }

    struct ibv_xrcd {
        context: *mut ibv_context,
    }

    struct ibv_xrcd_init_attr {
        comp_mask: u32,
        fd: c_int,
        oflags: c_int,
    }
}

constants! {
    u32 {
        IBV_XRCD_INIT_ATTR_FD = 1 << 0,
        IBV_XRCD_INIT_ATTR_OFLAGS = 1 << 1,
    }
    u32 {
        IBV_QP_OPEN_ATTR_NUM = 1 << 0,
        IBV_QP_OPEN_ATTR_XRCD = 1 << 1,
        IBV_QP_OPEN_ATTR_CONTEXT = 1 << 2,
        IBV_QP_OPEN_ATTR_TYPE = 1 << 3,
    }
    u32 {
        IBV_VALUES_MASK_RAW_CLOCK = 1 << 0,
    }
}
