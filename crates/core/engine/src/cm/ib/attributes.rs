//! The attributes that take a QP into each state, as the connection has settled them.

use softverbs_proto::cm::{self as proto, Agreement, State as Connection};
use softverbs_proto::verbs::{Access, Address, QpAttr, QpMask, QpState, QpType};
use softverbs_wire::cm::{CommId, Path};

use super::Link;
use crate::cm::{DATAGRAM_QKEY, Endpoint, IdKey, Result, Route, State};

impl Route {
    /// The address vector of the path.
    pub(super) fn address(&self) -> Option<Address> {
        let (endpoint, (path, _)) = self.endpoint.as_ref().zip(self.path.as_ref())?;
        Some(endpoint.address_of(path))
    }
}

impl Endpoint {
    /// The address vector of a path that begins here.
    pub(super) fn address_of(&self, path: &Path) -> Address {
        Address {
            dgid: path.remote_gid,
            flow_label: path.flow_label,
            sgid_index: self.gid_index,
            hop_limit: path.hop_limit,
            traffic_class: path.traffic_class,
            is_global: true,
            sl: path.service_level,
            port: self.port,
            ..Address::default()
        }
    }
}

impl State {
    pub(in crate::cm) fn ib_qp_attributes(
        &self,
        id: IdKey,
        state: QpState,
    ) -> Result<(QpAttr, QpMask)> {
        let record = self.record(id)?;
        let port = record.endpoint("set up a QP for")?.port;
        let mut attr = QpAttr { state, port, ..QpAttr::default() };
        let init = QpMask::STATE | QpMask::PKEY_INDEX | QpMask::PORT;
        let if_reliable = |mask| if record.qp_type.is_reliable() { mask } else { QpMask::empty() };
        let mask = match (record.qp_type, &record.link, state) {
            (QpType::Ud, ..) => {
                attr.qkey = DATAGRAM_QKEY;
                init | QpMask::QKEY
            }
            (_, Link::None, _) | (_, Link::Unsent { .. }, QpState::Init) => {
                init | QpMask::ACCESS_FLAGS
            }
            (_, &Link::Open(connection), QpState::Init | QpState::Rtr | QpState::Rts) => {
                let agreement = self.live_agreement(connection, state)?;
                let address = record.route.address().unwrap_or_default();
                let timeout =
                    record.options.ack_timeout.unwrap_or(agreement.path.local_ack_timeout);
                attr = QpAttr { address, timeout, ..agreed(attr, agreement) };
                match state {
                    QpState::Init => init | QpMask::ACCESS_FLAGS,
                    QpState::Rtr => {
                        let path =
                            QpMask::AV | QpMask::PATH_MTU | QpMask::DEST_QPN | QpMask::RQ_PSN;
                        QpMask::STATE
                            | path
                            | if_reliable(QpMask::MAX_DEST_RD_ATOMIC | QpMask::MIN_RNR_TIMER)
                    }
                    _ => {
                        let retries = QpMask::TIMEOUT | QpMask::RETRY_CNT | QpMask::RNR_RETRY;
                        QpMask::STATE
                            | QpMask::SQ_PSN
                            | if_reliable(retries | QpMask::MAX_QP_RD_ATOMIC)
                    }
                }
            }
            _ => return Err(record.wrong_phase("give those QP attributes for")),
        };
        Ok((attr, mask))
    }

    fn live_agreement(&self, connection: CommId, wanted: QpState) -> Result<&Agreement> {
        use Connection::{
            Established, MraRepSent, MraReqSent, RepReceived, RepSent, ReqReceived, ReqSent,
        };
        let manager = self.ib.as_ref().map(|ib| &ib.manager);
        let known = manager
            .and_then(|manager| manager.state(connection).zip(manager.agreement(connection)));
        match known.ok_or(proto::Error::Unknown(connection))? {
            (ReqSent, agreement) if wanted == QpState::Init => Ok(agreement),
            (
                ReqReceived | MraReqSent | RepSent | RepReceived | MraRepSent | Established,
                agreement,
            ) => Ok(agreement),
            (state, _) => Err(proto::Error::State { action: "set up a QP", state }.into()),
        }
    }
}

fn agreed(attr: QpAttr, agreement: &Agreement) -> QpAttr {
    let mut access = Access::REMOTE_WRITE;
    access.set(Access::REMOTE_READ | Access::REMOTE_ATOMIC, agreement.depths.incoming > 0);
    QpAttr {
        access,
        path_mtu: agreement.mtu,
        dest_qp: agreement.remote_qpn,
        rq_psn: agreement.receive_psn,
        sq_psn: agreement.send_psn,
        max_dest_rd_atomic: agreement.depths.incoming,
        max_rd_atomic: agreement.depths.outgoing,
        retry_cnt: agreement.retry_count,
        rnr_retry: agreement.rnr_retry_count,
        ..attr
    }
}
