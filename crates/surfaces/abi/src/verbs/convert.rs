//! Attributes and completions, between their C form and the engine's.

use std::ffi::c_char;

use softverbs_engine::verbs::{Completion, Network, QpCaps, QpType, Remote, SendFlags};
use softverbs_engine::wire::Key;
use softverbs_engine::wire::roce::Extra;
use softverbs_sys::*;

use crate::errno::{Result, invalid, unsupported};

pub(super) fn qp_type_from_c(code: u32) -> Result<QpType> {
    match code {
        IBV_QPT_RC => Ok(QpType::Rc),
        IBV_QPT_UC => Ok(QpType::Uc),
        IBV_QPT_UD => Ok(QpType::Ud),
        IBV_QPT_XRC_SEND => Ok(QpType::XrcSend),
        IBV_QPT_XRC_RECV => Ok(QpType::XrcRecv),
        IBV_QPT_RAW_PACKET | IBV_QPT_DRIVER => {
            Err(unsupported("the device has no raw or driver QPs"))
        }
        _ => Err(invalid(format_args!("{code} is no QP type"))),
    }
}

pub(super) fn caps_from_c(cap: ibv_qp_cap) -> QpCaps {
    let ibv_qp_cap { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data } = cap;
    QpCaps { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data }
}

pub(super) fn caps_to_c(caps: QpCaps) -> ibv_qp_cap {
    let QpCaps { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data } = caps;
    ibv_qp_cap { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data }
}

#[inline(always)]
pub(super) fn completion_to_c(completion: &Completion) -> ibv_wc {
    let (extra_flag, imm_data) = match completion.extra {
        Extra::None => (0, 0),
        Extra::Immediate(value) => (IBV_WC_WITH_IMM, value.to_be()),
        Extra::Invalidate(key) => (IBV_WC_WITH_INV, key.0),
    };
    ibv_wc {
        wr_id: completion.wr_id,
        status: completion.status as u32,
        opcode: completion.opcode as u32,
        byte_len: completion.byte_len,
        imm_data,
        qp_num: completion.qp.get(),
        src_qp: completion.src_qp.get(),
        wc_flags: extra_flag
            | if completion.network.is_some_and(Network::has_grh) { IBV_WC_GRH } else { 0 },
        pkey_index: completion.origin.pkey_index,
        slid: completion.origin.slid.0,
        sl: completion.origin.sl | completion.network.map_or(0, Network::as_service_level),
        dlid_path_bits: completion.origin.dlid_path_bits,
        ..ibv_wc::default()
    }
}

pub(super) fn c_text<const N: usize>(text: &str) -> [c_char; N] {
    let mut bytes = text.bytes().take(N - 1);
    std::array::from_fn(|_| bytes.next().unwrap_or(0) as c_char)
}

#[inline]
pub(super) fn send_flags(flags: u32) -> SendFlags {
    SendFlags::from_bits_truncate(flags as u8)
}

#[inline]
pub(super) fn remote(rkey: u32, addr: u64) -> Remote {
    Remote { addr, rkey: Key(rkey) }
}
