//! Why connections fail.

use std::net::SocketAddr;

use softverbs_wire::cm::{RejectReason, SidrStatus};

use super::{EventKind, IdKey, State};
use crate::explain::{Cause, Diagnosis, Subject, Symptom};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Struck {
    Lost,
    Rejected,
}

impl State {
    pub(super) fn note_struck(&mut self, id: IdKey, how: Struck) {
        self.ids.get_mut(&id).into_iter().for_each(|record| record.struck = Some(how));
    }

    /// Records and explains an event of `id`, if it is a failure.
    pub(super) fn explain_event(&mut self, id: IdKey, kind: EventKind) {
        let (event, cause) = match kind {
            EventKind::AddressError => ("RDMA_CM_EVENT_ADDR_ERROR", Cause::NoDevice),
            EventKind::Rejected(reason) => {
                let cause = match reason {
                    _ if self.peer_died => Cause::PeerDied,
                    RejectReason::INVALID_SERVICE_ID => Cause::NoListener,
                    reason => Cause::Rejected { reason },
                };
                ("RDMA_CM_EVENT_REJECTED", cause)
            }
            EventKind::DatagramRefused(SidrStatus::UNSUPPORTED) => (UNREACHABLE, Cause::NoListener),
            EventKind::DatagramRefused(_) => {
                (UNREACHABLE, Cause::Rejected { reason: RejectReason::CONSUMER })
            }
            EventKind::Unreachable => (UNREACHABLE, self.silence(id)),
            EventKind::Failed { errno } => ("RDMA_CM_EVENT_CONNECT_ERROR", Cause::System { errno }),
            EventKind::Disconnected { timed_out } if timed_out || self.peer_died => {
                ("RDMA_CM_EVENT_DISCONNECTED", self.silence(id))
            }
            EventKind::AlternatePathRefused(status) => {
                ("offered an alternate path", Cause::AlternatePathRefused { status })
            }
            _ => return,
        };
        let Some(record) = self.ids.get_mut(&id) else { return };
        let cause = match (record.struck, cause) {
            (Some(Struck::Lost), Cause::NoAnswer)
            | (Some(Struck::Rejected), Cause::Rejected { .. } | Cause::NoListener) => {
                Cause::Injected
            }
            _ => cause,
        };
        let (source, destination) = (record.route.source, record.route.destination);
        let diagnosis =
            Diagnosis::new(Subject::Id { source, destination }, Symptom::Event(event), cause);
        record.last_error = Some(diagnosis);
        self.host.node().iter().for_each(|node| node.explain(&diagnosis));
    }

    fn silence(&self, id: IdKey) -> Cause {
        match self.record(id).ok().and_then(|record| record.route.endpoint) {
            _ if self.peer_died => Cause::PeerDied,
            Some(endpoint) if !self.host.is_up(&endpoint) => {
                Cause::PortDown { port: endpoint.port }
            }
            _ => Cause::NoAnswer,
        }
    }

    /// A request is turned away without the listening program's knowledge.
    pub(super) fn explain_refusal(&self, listening: SocketAddr, cause: Cause) {
        let subject = Subject::Id { source: Some(listening), destination: None };
        let diagnosis = Diagnosis::new(subject, Symptom::Event("refused a request"), cause);
        self.host.node().iter().for_each(|node| node.explain(&diagnosis));
    }
}

const UNREACHABLE: &str = "RDMA_CM_EVENT_UNREACHABLE";
