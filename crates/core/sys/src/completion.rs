//! Completion queues, their channels and their entries.

use std::ffi::{c_int, c_void};

use crate::*;

structures! {
    struct ibv_comp_channel {
        context: *mut ibv_context,
        fd: c_int,
        refcnt: c_int,
    }

    struct ibv_cq {
        context: *mut ibv_context,
        channel: *mut ibv_comp_channel,
        cq_context: *mut c_void,
        handle: u32,
        cqe: c_int,
        mutex: libc::pthread_mutex_t,
        cond: libc::pthread_cond_t,
        comp_events_completed: u32,
        async_events_completed: u32,
    }

    /// Begins with the fields of [`ibv_cq`], so a pointer to one is a pointer to the other.
    struct ibv_cq_ex {
        context: *mut ibv_context,
        channel: *mut ibv_comp_channel,
        cq_context: *mut c_void,
        handle: u32,
        cqe: c_int,
        mutex: libc::pthread_mutex_t,
        cond: libc::pthread_cond_t,
        comp_events_completed: u32,
        async_events_completed: u32,
        comp_mask: u32,
        status: u32,
        wr_id: u64,
        start_poll: c_fn!((*mut ibv_cq_ex, *mut ibv_poll_cq_attr) -> c_int),
        next_poll: c_fn!((*mut ibv_cq_ex) -> c_int),
        end_poll: c_fn!((*mut ibv_cq_ex)),
        read_opcode: c_fn!((*mut ibv_cq_ex) -> u32),
        read_vendor_err: c_fn!((*mut ibv_cq_ex) -> u32),
        read_byte_len: c_fn!((*mut ibv_cq_ex) -> u32),
        read_imm_data: c_fn!((*mut ibv_cq_ex) -> be32),
        read_qp_num: c_fn!((*mut ibv_cq_ex) -> u32),
        read_src_qp: c_fn!((*mut ibv_cq_ex) -> u32),
        read_wc_flags: c_fn!((*mut ibv_cq_ex) -> u32),
        read_slid: c_fn!((*mut ibv_cq_ex) -> u32),
        read_sl: c_fn!((*mut ibv_cq_ex) -> u8),
        read_dlid_path_bits: c_fn!((*mut ibv_cq_ex) -> u8),
        read_completion_ts: c_fn!((*mut ibv_cq_ex) -> u64),
        read_cvlan: c_fn!((*mut ibv_cq_ex) -> u16),
        read_flow_tag: c_fn!((*mut ibv_cq_ex) -> u32),
        read_tm_info: unused_fn,
        read_completion_wallclock_ns: c_fn!((*mut ibv_cq_ex) -> u64),
    }

    struct ibv_modify_cq_attr {
        attr_mask: u32,
        cq_count: u16 = "moderate.cq_count",
        cq_period: u16 = "moderate.cq_period",
    }

    struct ibv_cq_init_attr_ex {
        cqe: u32,
        cq_context: *mut c_void,
        channel: *mut ibv_comp_channel,
        comp_vector: u32,
        wc_flags: u64,
        comp_mask: u32,
        flags: u32,
        parent_domain: *mut ibv_pd,
    }

    struct ibv_poll_cq_attr {
        comp_mask: u32,
    }

    struct ibv_wc {
        wr_id: u64,
        status: u32,
        opcode: u32,
        vendor_err: u32,
        byte_len: u32,
        /// With `IBV_WC_WITH_INV` this is `invalidated_rkey`, in host byte order.
        imm_data: be32,
        qp_num: u32,
        src_qp: u32,
        wc_flags: u32,
        pkey_index: u16,
        slid: u16,
        sl: u8,
        dlid_path_bits: u8,
    }
}

constants! {
    u32 {
        IBV_CQ_ATTR_MODERATE = 1 << 0,
    }
    u32 {
        IBV_WC_SUCCESS = 0,
        IBV_WC_LOC_LEN_ERR = 1,
        IBV_WC_LOC_PROT_ERR = 4,
        IBV_WC_WR_FLUSH_ERR = 5,
        IBV_WC_MW_BIND_ERR = 6,
        IBV_WC_LOC_ACCESS_ERR = 8,
        IBV_WC_REM_INV_REQ_ERR = 9,
        IBV_WC_REM_ACCESS_ERR = 10,
        IBV_WC_REM_OP_ERR = 11,
        IBV_WC_RETRY_EXC_ERR = 12,
        IBV_WC_RNR_RETRY_EXC_ERR = 13,
        IBV_WC_GENERAL_ERR = 21,
    }
    u32 {
        IBV_WC_RECV = 128,
        IBV_WC_RECV_RDMA_WITH_IMM = 129,
    }
    u32 {
        IBV_WC_GRH = 1 << 0,
        IBV_WC_WITH_IMM = 1 << 1,
        IBV_WC_WITH_INV = 1 << 3,
    }
    u64 {
        IBV_WC_EX_WITH_COMPLETION_TIMESTAMP = 1 << 7,
        IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK = 1 << 11,
        IBV_WC_STANDARD_FLAGS = 0x7f,
    }
    u32 {
        IBV_CQ_INIT_ATTR_MASK_FLAGS = 1 << 0,
        IBV_CQ_INIT_ATTR_MASK_PD = 1 << 1,
    }
    u32 {
        IBV_CREATE_CQ_ATTR_SINGLE_THREADED = 1 << 0,
    }
}
