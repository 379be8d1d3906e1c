//! Which state changes exist, and which attributes each takes (IBTA 11.2.5.2).

use super::{ModifyError, QpAttr, QpMask, QpState, QpType};

/// The attributes that a transition requires, and those that it also allows.
fn masks(kind: QpType, from: QpState, to: QpState) -> Option<(QpMask, QpMask)> {
    use QpMask as M;
    use QpState::{Error, Init, Reset, Rtr, Rts, Sqd, Sqe};

    let none = M::empty();
    let connected = |mask| if kind == QpType::Ud { none } else { mask };
    let reliable = |mask| if kind.is_reliable() { mask } else { none };
    // What guards the receiving side.
    let guard = if kind == QpType::Ud { M::QKEY } else { M::ACCESS_FLAGS };
    let requester = M::TIMEOUT | M::RETRY_CNT | M::RNR_RETRY | M::MAX_QP_RD_ATOMIC;
    let responder = M::MAX_DEST_RD_ATOMIC | M::MIN_RNR_TIMER;
    // Each half of XRC needs only its own attributes. Linux passes over the other half's.
    let (to_send, to_respond) = match kind {
        QpType::XrcSend => (requester, none),
        QpType::XrcRecv => (M::TIMEOUT, responder),
        _ => (reliable(requester), reliable(responder)),
    };
    let migration = M::ALT_PATH | M::PATH_MIG_STATE;
    let running = M::CUR_STATE | guard | connected(migration) | reliable(M::MIN_RNR_TIMER);
    Some(match (from, to) {
        (Reset, Error) => return None,
        (_, Reset | Error) => (none, none),
        (Reset, Init) => (M::PKEY_INDEX | M::PORT | guard, none),
        (Init, Init) => (none, M::PKEY_INDEX | M::PORT | guard),
        (Init, Rtr) => (
            connected(M::AV | M::PATH_MTU | M::DEST_QPN | M::RQ_PSN) | to_respond,
            M::PKEY_INDEX | guard | connected(M::ALT_PATH) | reliable(responder),
        ),
        (Rtr, Rts) => (M::SQ_PSN | to_send, running | reliable(requester)),
        (Rts | Sqd, Rts) => (none, running),
        (Rts, Sqd) => (none, M::EN_SQD_ASYNC_NOTIFY),
        (Sqd, Sqd) => (
            none,
            M::PKEY_INDEX
                | guard
                | connected(M::AV | migration)
                | reliable(M::PORT | requester | responder),
        ),
        (Sqe, Rts) => (none, M::CUR_STATE | guard),
        _ => return None,
    })
}

/// Checks a modification of a QP in state `from`, and returns the state that it leads to.
pub(super) fn check(
    kind: QpType,
    from: QpState,
    max_read_depth: u8,
    attr: &QpAttr,
    mask: QpMask,
) -> Result<QpState, ModifyError> {
    let to = if mask.contains(QpMask::STATE) { attr.state } else { from };
    let (required, optional) = masks(kind, from, to).ok_or(ModifyError::Transition { from, to })?;
    let missing = required.difference(mask);
    let surplus = mask.difference(required | optional | QpMask::STATE);
    if !(missing | surplus).is_empty() {
        return Err(ModifyError::Mask { from, to, missing, surplus });
    }
    if mask.contains(QpMask::CUR_STATE) && attr.cur_state != from {
        return Err(ModifyError::CurrentState { believed: attr.cur_state, actual: from });
    }
    let depth = max_read_depth.into();
    let ranges = [
        (QpMask::TIMEOUT, attr.timeout.into(), 31),
        (QpMask::ALT_PATH, attr.alternate.timeout.into(), 31),
        (QpMask::MIN_RNR_TIMER, attr.min_rnr_timer.into(), 31),
        (QpMask::MAX_QP_RD_ATOMIC, attr.max_rd_atomic.into(), depth),
        (QpMask::MAX_DEST_RD_ATOMIC, attr.max_dest_rd_atomic.into(), depth),
    ];
    match ranges.into_iter().find(|&(bit, value, max)| mask.contains(bit) && value > max) {
        Some((attribute, value, max)) => Err(ModifyError::Range { attribute, value, max }),
        None => Ok(to),
    }
}
