//! Why connections fail.

use softverbs_proto::explain::{Cause, Diagnosis, Subject, Symptom};
use softverbs_wire::cm::{RejectReason, SidrStatus};

use super::event::EventKind;
use super::record::{InjectedFault, Record};
use crate::host::Host;

const UNREACHABLE: &str = "RDMA_CM_EVENT_UNREACHABLE";

/// Finds the cause of an id's event, if it reports a failure.
pub(super) fn diagnose(
    host: &Host,
    record: &Record,
    kind: EventKind,
    peer_died: bool,
) -> Option<Diagnosis> {
    let silence = || match record.route.endpoint {
        _ if peer_died => Cause::PeerDied,
        Some(endpoint) if !host.is_up(&endpoint) => Cause::PortDown { port: endpoint.port },
        Some(endpoint) => (record.route.destination)
            .and_then(|to| host.obstacle(&endpoint, to.ip()))
            .unwrap_or(Cause::NoAnswer),
        None => Cause::NoAnswer,
    };
    let (event, cause) = match kind {
        EventKind::AddressError => ("RDMA_CM_EVENT_ADDR_ERROR", Cause::NoDevice),
        EventKind::AddressTimedOut => (
            "RDMA_CM_EVENT_ADDR_ERROR",
            Cause::NoNeighbour { address: record.silent_address?.into() },
        ),
        EventKind::Rejected(reason) => {
            let cause = match reason {
                _ if peer_died => Cause::PeerDied,
                RejectReason::INVALID_SERVICE_ID => Cause::NoListener,
                reason => Cause::Rejected { reason },
            };
            ("RDMA_CM_EVENT_REJECTED", cause)
        }
        EventKind::DatagramRefused(SidrStatus::UNSUPPORTED) => (UNREACHABLE, Cause::NoListener),
        EventKind::DatagramRefused(_) => {
            (UNREACHABLE, Cause::Rejected { reason: RejectReason::CONSUMER })
        }
        EventKind::Unreachable => (UNREACHABLE, silence()),
        EventKind::Failed { errno } => ("RDMA_CM_EVENT_CONNECT_ERROR", Cause::System { errno }),
        EventKind::Disconnected { timed_out } if timed_out || peer_died => {
            ("RDMA_CM_EVENT_DISCONNECTED", silence())
        }
        EventKind::AlternatePathRefused(status) => {
            ("offered an alternate path", Cause::AlternatePathRefused { status })
        }
        _ => return None,
    };
    let cause = match (record.injected, cause) {
        (Some(InjectedFault::Lost), Cause::NoAnswer)
        | (Some(InjectedFault::Rejected), Cause::Rejected { .. } | Cause::NoListener) => {
            Cause::Injected
        }
        _ => cause,
    };
    let (source, destination) = (record.route.source, record.route.destination);
    Some(Diagnosis::new(Subject::Id { source, destination }, Symptom::Event(event), cause))
}
