//! Work requests, in both the list form and the `ibv_wr_*` form.

use std::ffi::{c_int, c_void};

use crate::*;

structures! {
    struct ibv_sge {
        addr: u64,
        length: u32,
        lkey: u32,
    }

    struct ibv_data_buf {
        addr: *mut c_void,
        length: usize,
    }

    struct ibv_recv_wr {
        wr_id: u64,
        next: *mut ibv_recv_wr,
        sg_list: *mut ibv_sge,
        num_sge: c_int,
    }

    struct ibv_send_wr {
        wr_id: u64,
        next: *mut ibv_send_wr,
        sg_list: *mut ibv_sge,
        num_sge: c_int,
        opcode: u32,
        send_flags: u32,
        /// For the invalidating opcodes this is `invalidate_rkey`, in host byte order.
        imm_data: be32,
        wr: ibv_send_target,
        remote_srqn: u32 = "qp_type.xrc.remote_srqn",
        bind_mw: ibv_send_bind_mw,
    }

    union ibv_send_target = "__typeof__(((struct ibv_send_wr *)0)->wr)" {
        rdma: ibv_send_rdma,
        atomic: ibv_send_atomic,
        ud: ibv_send_ud,
    }

    struct ibv_send_rdma = "__typeof__(((struct ibv_send_wr *)0)->wr.rdma)" {
        remote_addr: u64,
        rkey: u32,
    }

    struct ibv_send_atomic = "__typeof__(((struct ibv_send_wr *)0)->wr.atomic)" {
        remote_addr: u64,
        compare_add: u64,
        swap: u64,
        rkey: u32,
    }

    struct ibv_send_ud = "__typeof__(((struct ibv_send_wr *)0)->wr.ud)" {
        ah: *mut ibv_ah,
        remote_qpn: u32,
        remote_qkey: u32,
    }

    struct ibv_send_bind_mw = "__typeof__(((struct ibv_send_wr *)0)->bind_mw)" {
        mw: *mut ibv_mw,
        rkey: u32,
        bind_info: ibv_mw_bind_info,
    }

    struct ibv_qp_ex {
        qp_base: ibv_qp,
        comp_mask: u64,
        wr_id: u64,
        wr_flags: u32,
        wr_atomic_cmp_swp: c_fn!((*mut ibv_qp_ex, u32, u64, u64, u64)),
        wr_atomic_fetch_add: c_fn!((*mut ibv_qp_ex, u32, u64, u64)),
        wr_bind_mw: c_fn!((*mut ibv_qp_ex, *mut ibv_mw, u32, *const ibv_mw_bind_info)),
        wr_local_inv: c_fn!((*mut ibv_qp_ex, u32)),
        wr_rdma_read: c_fn!((*mut ibv_qp_ex, u32, u64)),
        wr_rdma_write: c_fn!((*mut ibv_qp_ex, u32, u64)),
        wr_rdma_write_imm: c_fn!((*mut ibv_qp_ex, u32, u64, be32)),
        wr_send: c_fn!((*mut ibv_qp_ex)),
        wr_send_imm: c_fn!((*mut ibv_qp_ex, be32)),
        wr_send_inv: c_fn!((*mut ibv_qp_ex, u32)),
        wr_send_tso: c_fn!((*mut ibv_qp_ex, *mut c_void, u16, u16)),
        wr_set_ud_addr: c_fn!((*mut ibv_qp_ex, *mut ibv_ah, u32, u32)),
        wr_set_xrc_srqn: c_fn!((*mut ibv_qp_ex, u32)),
        wr_set_inline_data: c_fn!((*mut ibv_qp_ex, *mut c_void, usize)),
        wr_set_inline_data_list: c_fn!((*mut ibv_qp_ex, usize, *const ibv_data_buf)),
        wr_set_sge: c_fn!((*mut ibv_qp_ex, u32, u64, u32)),
        wr_set_sge_list: c_fn!((*mut ibv_qp_ex, usize, *const ibv_sge)),
        wr_start: c_fn!((*mut ibv_qp_ex)),
        wr_complete: c_fn!((*mut ibv_qp_ex) -> c_int),
        wr_abort: c_fn!((*mut ibv_qp_ex)),
        wr_atomic_write: c_fn!((*mut ibv_qp_ex, u32, u64, *const c_void)),
        wr_flush: c_fn!((*mut ibv_qp_ex, u32, u64, usize, u8, u8)),
    }
}

constants! {
    u32 {
        IBV_WR_RDMA_WRITE = 0,
        IBV_WR_RDMA_WRITE_WITH_IMM = 1,
        IBV_WR_SEND = 2,
        IBV_WR_SEND_WITH_IMM = 3,
        IBV_WR_RDMA_READ = 4,
        IBV_WR_ATOMIC_CMP_AND_SWP = 5,
        IBV_WR_ATOMIC_FETCH_AND_ADD = 6,
        IBV_WR_LOCAL_INV = 7,
        IBV_WR_BIND_MW = 8,
        IBV_WR_SEND_WITH_INV = 9,
        IBV_WR_FLUSH = 14,
    }
    u32 {
        IBV_SEND_INLINE = 1 << 3,
    }
    u64 {
        IBV_QP_EX_WITH_RDMA_WRITE = 1 << 0,
        IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM = 1 << 1,
        IBV_QP_EX_WITH_SEND = 1 << 2,
        IBV_QP_EX_WITH_SEND_WITH_IMM = 1 << 3,
        IBV_QP_EX_WITH_RDMA_READ = 1 << 4,
        IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP = 1 << 5,
        IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD = 1 << 6,
        IBV_QP_EX_WITH_LOCAL_INV = 1 << 7,
        IBV_QP_EX_WITH_BIND_MW = 1 << 8,
        IBV_QP_EX_WITH_SEND_WITH_INV = 1 << 9,
        IBV_QP_EX_WITH_FLUSH = 1 << 11,
        IBV_QP_EX_WITH_ATOMIC_WRITE = 1 << 12,
    }
}
