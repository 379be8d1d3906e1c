//! Attributes and completions, between their C form and the engine's.

use softverbs_engine::verbs::{
    Access, Address, AlternatePath, Completion, MigState, QpAttr, QpCaps, QpMask, QpState, QpType,
};
use softverbs_engine::wire::roce::Extra;
use softverbs_engine::wire::{Gid, Mtu, Psn, Qpn};
use softverbs_sys::*;

use crate::export::Result;
use crate::reason::{invalid, unsupported};

pub(crate) fn ah_attr_from_c(attr: &ibv_ah_attr) -> Address {
    let local = Address {
        dlid: attr.dlid,
        sl: attr.sl,
        static_rate: attr.static_rate,
        port: attr.port_num,
        ..Address::default()
    };
    if attr.is_global == 0 {
        return local;
    }
    let ibv_global_route { dgid, flow_label, sgid_index, hop_limit, traffic_class } = attr.grh;
    let dgid = Gid(dgid.raw);
    Address { dgid, flow_label, sgid_index, hop_limit, traffic_class, is_global: true, ..local }
}

pub(crate) fn ah_attr_to_c(address: &Address) -> ibv_ah_attr {
    let Address { flow_label, sgid_index, hop_limit, traffic_class, dlid, sl, static_rate, .. } =
        *address;
    let dgid = ibv_gid { raw: address.dgid.0 };
    ibv_ah_attr {
        grh: ibv_global_route { dgid, flow_label, sgid_index, hop_limit, traffic_class },
        dlid,
        sl,
        src_path_bits: 0,
        static_rate,
        is_global: address.is_global.into(),
        port_num: address.port,
    }
}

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

/// Callers leave rubbish in the fields that `mask` does not select, so only those are checked.
pub(super) fn qp_attr_from_c(attr: &ibv_qp_attr, mask: QpMask) -> Result<QpAttr> {
    fn selected<T: Default>(name: &str, selected: bool, value: Option<T>) -> Result<T> {
        if selected {
            value.ok_or_else(|| invalid(format_args!("{name} has a value that its enum lacks")))
        } else {
            Ok(T::default())
        }
    }
    let states = [MigState::Migrated, MigState::Rearm, MigState::Armed];
    let migration = states.get(attr.path_mig_state as usize).copied();
    let has = |bit| mask.contains(bit);
    Ok(QpAttr {
        state: selected("qp_state", has(QpMask::STATE), QpState::from_code(attr.qp_state))?,
        cur_state: selected(
            "cur_qp_state",
            has(QpMask::CUR_STATE),
            QpState::from_code(attr.cur_qp_state),
        )?,
        path_mtu: selected("path_mtu", has(QpMask::PATH_MTU), Mtu::from_code(attr.path_mtu))?,
        path_mig_state: selected("path_mig_state", has(QpMask::PATH_MIG_STATE), migration)?,
        qkey: attr.qkey,
        rq_psn: Psn::new(attr.rq_psn),
        sq_psn: Psn::new(attr.sq_psn),
        dest_qp: Qpn::new(attr.dest_qp_num),
        access: Access::from_bits_truncate(attr.qp_access_flags),
        address: ah_attr_from_c(&attr.ah_attr),
        alternate: AlternatePath {
            address: ah_attr_from_c(&attr.alt_ah_attr),
            port: attr.alt_port_num,
            pkey_index: attr.alt_pkey_index,
            timeout: attr.alt_timeout,
        },
        pkey_index: attr.pkey_index,
        port: attr.port_num,
        en_sqd_async_notify: attr.en_sqd_async_notify != 0,
        sq_draining: false,
        max_rd_atomic: attr.max_rd_atomic,
        max_dest_rd_atomic: attr.max_dest_rd_atomic,
        min_rnr_timer: attr.min_rnr_timer,
        timeout: attr.timeout,
        retry_cnt: attr.retry_cnt,
        rnr_retry: attr.rnr_retry,
    })
}

pub(crate) fn qp_attr_to_c(attr: &QpAttr) -> ibv_qp_attr {
    ibv_qp_attr {
        qp_state: attr.state as u32,
        cur_qp_state: attr.cur_state as u32,
        path_mtu: attr.path_mtu.code().into(),
        path_mig_state: attr.path_mig_state as u32,
        qkey: attr.qkey,
        rq_psn: attr.rq_psn.get(),
        sq_psn: attr.sq_psn.get(),
        dest_qp_num: attr.dest_qp.get(),
        qp_access_flags: attr.access.bits(),
        ah_attr: ah_attr_to_c(&attr.address),
        alt_ah_attr: ah_attr_to_c(&attr.alternate.address),
        alt_port_num: attr.alternate.port,
        alt_pkey_index: attr.alternate.pkey_index,
        alt_timeout: attr.alternate.timeout,
        pkey_index: attr.pkey_index,
        en_sqd_async_notify: attr.en_sqd_async_notify.into(),
        sq_draining: attr.sq_draining.into(),
        max_rd_atomic: attr.max_rd_atomic,
        max_dest_rd_atomic: attr.max_dest_rd_atomic,
        min_rnr_timer: attr.min_rnr_timer,
        port_num: attr.port,
        timeout: attr.timeout,
        retry_cnt: attr.retry_cnt,
        rnr_retry: attr.rnr_retry,
        ..ibv_qp_attr::default()
    }
}

#[inline]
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
        wc_flags: extra_flag | completion.network.map_or(0, |_| IBV_WC_GRH),
        sl: completion.network.map_or(0, |network| network as u8),
        ..ibv_wc::default()
    }
}
