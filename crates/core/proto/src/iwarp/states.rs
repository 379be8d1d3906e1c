//! What a program may do to the state of an iWARP QP.

use crate::verbs::{Core, Host, ModifyError, QpAttr, QpMask, QpState};

/// Modifies the QP, or changes nothing. Only a connection makes a QP ready to send, and SQD means
/// "close". Paths, sequence numbers and timers belong to TCP, so they are neither needed nor kept.
pub fn modify(
    core: &mut Core,
    host: &impl Host,
    attr: &QpAttr,
    mask: QpMask,
) -> Result<(), ModifyError> {
    use QpMask as M;
    use QpState::{Error, Init, Reset, Rtr, Rts, Sqd};

    let (from, old) = (core.state(), *core.attr());
    let to = if mask.contains(M::STATE) { attr.state } else { from };
    let access = if mask.contains(M::ACCESS_FLAGS) { attr.access } else { old.access };
    let port = if mask.contains(M::PORT) { attr.port } else { old.port.max(1) };
    let (state, needed) = match (from, to) {
        (Reset | Init, Init) => (Init, M::PKEY_INDEX | M::PORT | M::ACCESS_FLAGS),
        (Init, Rtr) => {
            let unused = M::AV | M::PATH_MTU | M::DEST_QPN | M::RQ_PSN | M::MIN_RNR_TIMER;
            (Rtr, unused | M::MAX_DEST_RD_ATOMIC | M::ACCESS_FLAGS)
        }
        (Rtr, Rtr) => return Ok(()),
        (Rts, Rts) => (Rts, M::ACCESS_FLAGS),
        (Rts | Error, Sqd) => (Error, M::empty()),
        (_, Reset | Error) => (to, M::empty()),
        _ => return Err(ModifyError::Transition { from, to }),
    };
    core.modify(host, &QpAttr { state, access, port, ..old }, needed | M::STATE)
}
