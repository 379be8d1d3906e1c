//! Why something failed, as a value.
//!
//! Whoever decides a failure names its [`Cause`] to the [`Host`](crate::verbs::Host), which joins it
//! with the [`Symptom`] that the program sees into a [`Diagnosis`].

mod cause;
mod key;
mod names;
mod note;

use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

pub use cause::Cause;
pub use key::{KeyFault, KeyMisuse};
pub use note::{Note, ResponderSetup};
use softverbs_wire::Qpn;

use crate::verbs::{Opcode, QpEvent, Status};

/// What a failure happened to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Subject {
    Qp(Qpn),
    /// An id of the connection manager, with its addresses as far as they are known.
    Id {
        source: Option<SocketAddr>,
        destination: Option<SocketAddr>,
    },
    Port(u8),
    AddressHandle,
    Srq,
    Device,
}

/// A work request. A receive has no length of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    pub wr_id: u64,
    pub opcode: Opcode,
    pub len: u32,
}

/// What the program sees of a failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Symptom {
    Completion(Request, Status),
    QpEvent(QpEvent),
    /// Any other event, by its name in C if it has one.
    Event(&'static str),
    /// Nothing: an arriving message was dropped.
    Dropped,
    /// Nothing: a request has neither succeeded nor failed for this long.
    Stalled(Request, Duration),
    /// The QP is in the error state, and its work is flushed.
    Flush,
    /// Nothing here, but an adapter may punish it.
    Finding,
}

/// The other end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peer {
    /// Unknown on iWARP.
    pub qp: Option<Qpn>,
    /// Known only for a process of the same user on this host.
    pub pid: Option<u32>,
}

/// A failure with its cause. It displays as one line, and [`Cause::fix`] says what to try.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Diagnosis {
    pub subject: Subject,
    pub symptom: Symptom,
    pub cause: Cause,
    /// Present if the cause lies at the other end.
    pub peer: Option<Peer>,
}

impl Diagnosis {
    pub const fn new(subject: Subject, symptom: Symptom, cause: Cause) -> Self {
        Self { subject, symptom, cause, peer: None }
    }

    /// The cause in words, with the end that it lies at.
    pub fn reason(&self) -> String {
        let who = match self.peer {
            Some(Peer { qp: Some(qp), .. }) => format!("the peer QP {qp}"),
            Some(_) => "the peer".into(),
            None => cause::THE_QP.into(),
        };
        match self.peer.and_then(|peer| peer.pid) {
            Some(pid) => format!("{} (pid {pid})", self.cause.describe(&who)),
            None => self.cause.describe(&who),
        }
    }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: ", self.subject)?;
        match self.symptom {
            Symptom::Completion(request, status) => {
                let ((name, text), code) = (status.names(), status as u8);
                write!(f, "{request} failed with {name} (status {code}, {text}): ")?;
                f.write_str(match status {
                    Status::RetryExceeded | Status::RnrRetryExceeded => "retries ran out: ",
                    Status::Flushed => "the QP had left service: ",
                    _ => "",
                })?;
            }
            Symptom::QpEvent(event) => write!(f, "{}: ", event.name())?,
            Symptom::Event(name) => write!(f, "{name}: ")?,
            Symptom::Dropped => f.write_str("dropped a message: ")?,
            Symptom::Stalled(request, time) if self.cause == Cause::AwaitingFirstFpdu => {
                let (side, seconds) = ("the passive iWARP side", time.as_secs());
                write!(f, "{request} is held: {side} has waited {seconds} s for the first FPDU: ")?;
            }
            Symptom::Stalled(request, time) => {
                write!(f, "{request} has waited {} s: ", time.as_secs_f32())?;
            }
            Symptom::Flush => f.write_str("entered the error state: ")?,
            Symptom::Finding => {}
        }
        f.write_str(&self.reason())
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Qp(qpn) => write!(f, "QP {qpn}"),
            Self::Id { source, destination } => {
                f.write_str("rdma_cm id")?;
                source.iter().try_for_each(|source| write!(f, " at {source}"))?;
                destination.iter().try_for_each(|destination| write!(f, " to {destination}"))
            }
            Self::Port(port) => write!(f, "port {port}"),
            Self::Srq => f.write_str("SRQ"),
            Self::Device => f.write_str("device"),
            Self::AddressHandle => f.write_str("address handle"),
        }
    }
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.opcode.name())?;
        if matches!(self.opcode, Opcode::Send | Opcode::Write | Opcode::Read) {
            write!(f, " of {} B", self.len)?;
        }
        write!(f, " (wr_id {:#x})", self.wr_id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::verbs::QpState;

    #[test]
    fn a_diagnosis_names_the_end_that_the_cause_lies_at() {
        let request = Request { wr_id: 7, opcode: Opcode::Send, len: 64 };
        let symptom = Symptom::Completion(request, Status::RetryExceeded);
        let cause = Cause::NotReady { state: QpState::Init };
        let peer = Some(Peer { qp: Some(Qpn::new(0x2c01)), pid: Some(812) });
        let local = Diagnosis::new(Subject::Qp(Qpn::new(0x1a2b)), symptom, cause);
        assert_eq!(local.reason(), "the QP is still in INIT");
        assert_eq!(
            Diagnosis { peer, ..local }.to_string(),
            "QP 0x1a2b: Send of 64 B (wr_id 0x7) failed with IBV_WC_RETRY_EXC_ERR (status 12, \
             transport retry counter exceeded): retries ran out: the peer QP 0x2c01 is still in \
             INIT (pid 812)"
        );
    }
}
