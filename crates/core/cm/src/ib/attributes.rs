//! The attributes that take a QP into each state, as the connection has settled them.

use softverbs_proto::cm::{self as proto, Agreement, Manager};
use softverbs_proto::verbs::{Access, QpAttr, QpMask, QpState, QpType};
use softverbs_wire::cm::CommId;

use crate::common::{DATAGRAM_QKEY, Record};
use crate::error::{Phase, Result};
use crate::host::Endpoint;

/// An id has no `connection` until its request has been sent or received.
pub(super) fn qp_attributes(
    record: &Record,
    connection: Option<(&Manager, CommId)>,
    state: QpState,
) -> Result<(QpAttr, QpMask)> {
    let &Endpoint { port, pkey_index, .. } = record.endpoint("set up a QP for")?;
    let mut attr = QpAttr { state, port, pkey_index, ..QpAttr::default() };
    let init = QpMask::STATE | QpMask::PKEY_INDEX | QpMask::PORT;
    let if_reliable = |mask| if record.qp_type.is_reliable() { mask } else { QpMask::empty() };
    let mask = match (record.qp_type, connection, state) {
        (QpType::Ud, ..) => {
            attr.qkey = DATAGRAM_QKEY;
            init | QpMask::QKEY
        }
        (_, None, _) if record.phase != Phase::Connecting || state == QpState::Init => {
            init | QpMask::ACCESS_FLAGS
        }
        (_, Some((manager, connection)), QpState::Init | QpState::Rtr | QpState::Rts) => {
            let agreement = live_agreement(manager, connection, state)?;
            let address = record.route.address().unwrap_or_default();
            let timeout = record.options.ack_timeout.unwrap_or(agreement.path.local_ack_timeout);
            attr = QpAttr { address, timeout, ..agreed(attr, agreement) };
            match state {
                QpState::Init => init | QpMask::ACCESS_FLAGS,
                QpState::Rtr => {
                    let path = QpMask::AV | QpMask::PATH_MTU | QpMask::DEST_QPN | QpMask::RQ_PSN;
                    QpMask::STATE
                        | path
                        | if_reliable(QpMask::MAX_DEST_RD_ATOMIC | QpMask::MIN_RNR_TIMER)
                }
                _ => {
                    let retries = QpMask::TIMEOUT | QpMask::RETRY_CNT | QpMask::RNR_RETRY;
                    QpMask::STATE | QpMask::SQ_PSN | if_reliable(retries | QpMask::MAX_QP_RD_ATOMIC)
                }
            }
        }
        _ => return Err(record.wrong_phase("give those QP attributes for")),
    };
    Ok((attr, mask))
}

fn live_agreement(manager: &Manager, connection: CommId, wanted: QpState) -> Result<&Agreement> {
    let known = manager.state(connection).zip(manager.agreement(connection));
    let (state, agreement) = known.ok_or(proto::Error::Unknown(connection))?;
    let is_live = match state {
        proto::State::ReqSent => wanted == QpState::Init,
        _ => state.is_pending() || state == proto::State::Established,
    };
    if is_live {
        Ok(agreement)
    } else {
        Err(proto::Error::State { action: "set up a QP", state }.into())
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
