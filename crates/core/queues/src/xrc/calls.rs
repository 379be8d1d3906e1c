//! What the members of a domain ask of each other. Each call gets one answer, in order.

use std::os::fd::AsFd;

use rustix::io::Errno;
use rustix::net::{self, RecvFlags};
use softverbs_os::{Fd, trust, unix};
use softverbs_proto::verbs::{Completion, KeyError, PdId, Place, QpAttr, QpEvent, QpMask, Sge};
use softverbs_wire::roce::AtomicOp;
use softverbs_wire::{Key, Qpn, Srqn};

use super::codec::{Coded, enums};

/// More than the payload of any packet or burst, with its call.
pub(super) const MAX_LEN: usize = 96 << 10;
/// No real PD has this bit.
const FOREIGN: u32 = 1 << 31;

/// What stands for the PD of another member's SRQ.
pub(super) const fn foreign_pd(srq: Srqn) -> PdId {
    PdId(FOREIGN | srq.get())
}

#[inline(always)]
pub(super) fn srq_of(pd: PdId) -> Option<Srqn> {
    (pd.0 & FOREIGN != 0).then(|| Srqn::new(pd.0))
}

/// Each PD in a call is a [`foreign_pd`].
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Call {
    Find(Srqn),
    TakeReceive(Srqn),
    Complete {
        srq: Srqn,
        completion: Completion,
    },
    Check {
        place: Place,
        len: u64,
    },
    Read {
        place: Place,
        len: u32,
    },
    Write {
        place: Place,
        data: Vec<u8>,
    },
    Atomic {
        place: Place,
        op: AtomicOp,
    },
    Invalidate {
        pd: PdId,
        key: Key,
    },
    /// The QP then lives as long as the connection, which carries only its events.
    Open(Qpn),
    Query(Qpn),
    Modify {
        qp: Qpn,
        attr: QpAttr,
        mask: QpMask,
    },
}

impl Call {
    /// Whether it may be made a second time, if its answer was late.
    pub fn is_repeatable(&self) -> bool {
        matches!(self, Self::Find(_) | Self::Check { .. } | Self::Read { .. })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Answer {
    Done,
    /// There is no such SRQ, QP or receive.
    Absent,
    /// With an error number.
    Failed(i32),
    Refused(KeyError),
    Receive {
        wr_id: u64,
        sges: Vec<Sge>,
    },
    Data(Vec<u8>),
    Word(u64),
    Attributes(QpAttr),
    Event(QpEvent),
}

enums! {
    Call {
        0 Find(srq) 1 TakeReceive(srq) 2 Complete { srq completion } 3 Check { place len }
        4 Read { place len } 5 Write { place data } 6 Atomic { place op } 7 Invalidate { pd key }
        8 Open(qp) 9 Query(qp) 10 Modify { qp attr mask }
    }
    Answer {
        0 Done 1 Absent 2 Failed(errno) 3 Refused(error) 4 Receive { wr_id sges } 5 Data(data)
        6 Word(word) 7 Attributes(attr) 8 Event(event)
    }
}

pub(super) fn is_own_user(socket: impl AsFd) -> bool {
    unix::credentials(socket).is_ok_and(trust::is_same_user)
}

pub(super) fn connect(name: &str) -> Result<Fd, Errno> {
    Some(unix::connect(name)?).filter(|socket| is_own_user(socket)).ok_or(Errno::ACCESS)
}

pub(super) fn send(socket: impl AsFd, message: &impl Coded) -> Result<(), Errno> {
    unix::send(socket, &message.encode(), &[])
}

/// Never blocks. Fails with `EPIPE` if the other end has read all that we sent, and then gone.
pub(super) fn receive<T: Coded>(socket: impl AsFd, buffer: &mut [u8]) -> Result<T, Errno> {
    match net::recv(socket, &mut *buffer, RecvFlags::DONTWAIT)? {
        (0, _) => Err(Errno::PIPE),
        (len, _) => T::decode(&buffer[..len]).ok_or(Errno::PROTO),
    }
}

/// For a fuzzer: any bytes, as a call and as an answer.
pub fn fuzz(bytes: &[u8]) {
    Call::decode(bytes)
        .inspect(|call| assert_eq!(Call::decode(&call.encode()).as_ref(), Some(call)));
    Answer::decode(bytes).inspect(|it| assert_eq!(Answer::decode(&it.encode()).as_ref(), Some(it)));
}

#[cfg(test)]
mod tests {
    use softverbs_proto::verbs::{Opcode, QpState, Status};
    use softverbs_wire::roce::Extra;

    use super::*;

    #[test]
    fn a_call_is_understood_only_when_whole() {
        let plain = Completion::new(Qpn::new(7), 9, Opcode::Receive, Status::Flushed);
        let completion = Completion { extra: Extra::Immediate(3), ..plain };
        let attr = QpAttr { state: QpState::Rtr, rnr_retry: 5, ..QpAttr::default() };
        for call in [
            Call::Complete { srq: Srqn::new(0x12_3456), completion },
            Call::Modify { qp: Qpn::new(1), attr, mask: QpMask::STATE },
        ] {
            let bytes = call.encode();
            assert!((0..bytes.len()).all(|len| Call::decode(&bytes[..len]).is_none()));
            assert_eq!(Call::decode(&bytes), Some(call));
        }
    }
}
