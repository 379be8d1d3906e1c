//! Attributes, between their C form and that of the verb core.

use softverbs_proto::verbs::{Access, Address, AlternatePath, MigState, QpAttr, QpMask, QpState};
use softverbs_wire::{Gid, Mtu, Psn, Qpn};

use crate::*;

impl From<&ibv_ah_attr> for Address {
    fn from(attr: &ibv_ah_attr) -> Self {
        let local = Address {
            dlid: attr.dlid,
            sl: attr.sl,
            src_path_bits: attr.src_path_bits,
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
}

impl From<&Address> for ibv_ah_attr {
    fn from(address: &Address) -> Self {
        let Address {
            flow_label, sgid_index, hop_limit, traffic_class, dlid, sl, static_rate, ..
        } = *address;
        let dgid = ibv_gid { raw: address.dgid.0 };
        ibv_ah_attr {
            grh: ibv_global_route { dgid, flow_label, sgid_index, hop_limit, traffic_class },
            dlid,
            sl,
            src_path_bits: address.src_path_bits,
            static_rate,
            is_global: address.is_global.into(),
            port_num: address.port,
        }
    }
}

impl ibv_qp_attr {
    /// Callers leave rubbish in the fields that `mask` does not select, so only those are checked.
    /// The error is the name of one that has a value which its enum lacks.
    pub fn selected(&self, mask: QpMask) -> Result<QpAttr, &'static str> {
        fn pick<T: Default>(name: &str, selected: bool, value: Option<T>) -> Result<T, &str> {
            if selected { value.ok_or(name) } else { Ok(T::default()) }
        }
        let states = [MigState::Migrated, MigState::Rearm, MigState::Armed];
        let migration = states.get(self.path_mig_state as usize).copied();
        let [state, believed] = [self.qp_state, self.cur_qp_state].map(QpState::from_code);
        let has = |bit| mask.contains(bit);
        Ok(QpAttr {
            state: pick("qp_state", has(QpMask::STATE), state)?,
            cur_state: pick("cur_qp_state", has(QpMask::CUR_STATE), believed)?,
            path_mtu: pick("path_mtu", has(QpMask::PATH_MTU), Mtu::from_code(self.path_mtu))?,
            path_mig_state: pick("path_mig_state", has(QpMask::PATH_MIG_STATE), migration)?,
            qkey: self.qkey,
            rq_psn: Psn::new(self.rq_psn),
            sq_psn: Psn::new(self.sq_psn),
            dest_qp: Qpn::new(self.dest_qp_num),
            access: Access::from_bits_truncate(self.qp_access_flags),
            address: (&self.ah_attr).into(),
            alternate: AlternatePath {
                address: (&self.alt_ah_attr).into(),
                port: self.alt_port_num,
                pkey_index: self.alt_pkey_index,
                timeout: self.alt_timeout,
            },
            pkey_index: self.pkey_index,
            port: self.port_num,
            en_sqd_async_notify: self.en_sqd_async_notify != 0,
            sq_draining: false,
            max_rd_atomic: self.max_rd_atomic,
            max_dest_rd_atomic: self.max_dest_rd_atomic,
            min_rnr_timer: self.min_rnr_timer,
            timeout: self.timeout,
            retry_cnt: self.retry_cnt,
            rnr_retry: self.rnr_retry,
        })
    }
}

impl From<&QpAttr> for ibv_qp_attr {
    fn from(attr: &QpAttr) -> Self {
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
            ah_attr: (&attr.address).into(),
            alt_ah_attr: (&attr.alternate.address).into(),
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
}
