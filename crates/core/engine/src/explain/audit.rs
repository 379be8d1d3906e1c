//! `--strict`: what works here, but may not on an adapter.

use std::collections::HashSet;

use softverbs_proto::verbs::{
    Access, Address, Buffers, Core, KeyError, Memory, Operation, Place, PostError, QpAttr, QpMask,
    QpType, SendFlags,
};
use softverbs_wire::Gid;

use super::report::{self, kind_of};
use super::trace::Trace;
use super::{Cause, Diagnosis, QpTerms, Subject, Symptom};
use crate::node::Node;
use crate::os::lock;
use crate::qp::QpShared;

/// What is known of one QP.
#[derive(Default)]
pub(super) struct Audit {
    /// The latest call that modified it or posted to it, for what is found outside any call.
    call: Trace,
    found: HashSet<String>,
    has_posted: bool,
    has_fetched: bool,
    knows_terms: bool,
    /// The peer's `max_dest_rd_atomic`.
    peer_depth: Option<u8>,
}

/// What a QP that is ready to receive asks of its requester.
pub(super) fn terms(core: &Core) -> Option<QpTerms> {
    let &QpAttr { state, path_mtu, rq_psn, max_dest_rd_atomic, .. } = core.attr();
    let terms = QpTerms { mtu: path_mtu, first_psn: rq_psn, read_depth: max_dest_rd_atomic };
    state.receives().then_some(terms)
}

pub(super) fn report(diagnosis: &Diagnosis, trace: &Trace) {
    report::finding(kind_of(&diagnosis.cause), diagnosis, diagnosis.cause.fix(), trace);
}

fn lacks_grh(address: &Address) -> bool {
    !address.is_global || address.dgid == Gid::ZERO
}

impl Node {
    #[cold]
    pub(crate) fn audit_address_handle(&self, address: &Address) {
        if lacks_grh(address) {
            let finding = Diagnosis::new(Subject::AddressHandle, Symptom::Finding, Cause::NoGrh);
            report(&finding, &Trace::here());
        }
    }
}

impl QpShared {
    /// Once for each QP, so that a mistake in a loop costs no more backtraces.
    fn find(&self, cause: Cause, at_peer: bool) {
        let mut causes = lock(&self.trouble);
        if causes.audit.found.insert(kind_of(&cause)) {
            let call = causes.audit.call.clone();
            drop(causes);
            report(&self.diagnosis(Symptom::Finding, cause, at_peer), &call);
        }
    }

    #[cold]
    pub(crate) fn audit_modify(&self, attr: &QpAttr, mask: QpMask) {
        lock(&self.trouble).audit.call = Trace::here();
        if mask.contains(QpMask::ALT_PATH) && lacks_grh(&attr.alternate.address) {
            self.find(Cause::NoGrh, false);
        }
        if !mask.contains(QpMask::AV) {
            return;
        }
        if lacks_grh(&attr.address) {
            self.find(Cause::NoGrh, false);
        }
        if let Ok(port) = self.node.ports.topology().port(attr.address.port)
            && mask.contains(QpMask::PATH_MTU)
            && attr.path_mtu > port.mtu
        {
            self.find(Cause::MtuAbovePort { path: attr.path_mtu, port: port.mtu }, false);
        }
    }

    /// Looks at the requests from `first` on, which have just been posted and not yet sent.
    /// Returns whether the peer's terms are still to be asked for.
    #[cold]
    pub(crate) fn audit_posted(&self, core: &Core, first: u64) -> bool {
        if first == core.sq.posted() || !core.state().sends() {
            return false;
        }
        let call = Trace::here();
        let mut causes = lock(&self.trouble);
        let fetches = |number| core.sq.wqe(number).operation.fetches();
        causes.audit.has_fetched |= (first..core.sq.posted()).any(fetches);
        (causes.audit.call, causes.audit.has_posted) = (call.clone(), true);
        let knows_terms = causes.audit.knows_terms;
        drop(causes);
        for number in first..core.sq.posted() {
            let (wqe, buffers) = (core.sq.wqe(number), core.sq.buffers(number));
            if self.node.settings.is_iwarp() && matches!(wqe.operation, Operation::Read { .. }) {
                self.audit_sink(buffers);
            }
            let signalled = core.spec().signal_all || wqe.flags.contains(SendFlags::SIGNALED);
            if let Some(in_use) = &self.node.buffers {
                in_use.lend(&self.node.keys, self.qpn, (wqe, buffers, signalled), &call);
            }
        }
        self.audit_depths(core);
        !knows_terms
    }

    fn audit_sink(&self, sink: Buffers<'_>) {
        let Buffers::Registered { pd, sges } = sink else { return };
        for sge in sges.iter().filter(|sge| sge.len > 0) {
            let place = Place { pd, key: sge.lkey, addr: sge.addr, needs: Access::REMOTE_WRITE };
            if self.node.keys.check(&place, 0) == Err(KeyError::Rights) {
                self.find(Cause::ReadSink { key: place.key }, false);
            }
        }
    }

    /// The depths matter only to a QP that reads.
    fn audit_depths(&self, core: &Core) {
        let Audit { has_fetched, peer_depth, .. } = lock(&self.trouble).audit;
        match (core.attr().max_rd_atomic, peer_depth) {
            _ if !has_fetched => {}
            (0, _) => self.find(Cause::NoReadDepth, false),
            (issues, Some(serves)) if issues > serves => {
                self.find(Cause::ReadDepths { issues, serves }, true);
            }
            _ => {}
        }
    }

    /// The connection manager has said how many Reads the peer serves.
    pub(crate) fn note_peer_depth(&self, depth: u8) {
        lock(&self.trouble).audit.peer_depth = Some(depth);
    }

    pub(super) fn audit_terms(&self, core: &Core, terms: QpTerms) {
        let attr = core.attr();
        if !self.node.settings.strict || !attr.state.sends() {
            return;
        }
        if terms.mtu != attr.path_mtu {
            self.find(Cause::PathMtu { receiver: terms.mtu, sender: attr.path_mtu }, true);
        }
        // Until we send, the peer may still be set up for an earlier connection.
        if !lock(&self.trouble).audit.has_posted {
            return;
        }
        lock(&self.trouble).audit.knows_terms = true;
        if core.spec().kind != QpType::Uc && terms.first_psn != attr.sq_psn {
            self.find(Cause::Psn { expected: terms.first_psn, sent: attr.sq_psn }, true);
        }
        self.note_peer_depth(terms.read_depth);
        self.audit_depths(core);
    }

    /// So many new Reads and atomics have come in one batch, before any was answered.
    pub(crate) fn audit_arrived_reads(&self, core: &Core, count: u32) {
        let depth = core.attr().max_dest_rd_atomic;
        if count > depth.into() {
            self.find(Cause::TooManyReads { depth }, false);
        }
    }

    /// A passive iWARP QP has been given a request, and nothing obliges its peer to send an FPDU.
    #[cold]
    pub(crate) fn note_holding(&self) {
        self.note_suspect(Cause::AwaitingFirstFpdu);
        if self.node.settings.strict {
            self.find(Cause::SpeaksFirst, false);
        }
    }

    /// A request is refused that an adapter with more slack would have taken, for now.
    #[cold]
    pub(crate) fn audit_refusal(&self, core: &Core, error: PostError) {
        let cause = match error {
            _ if !self.node.settings.strict => None,
            PostError::InlineTooLong { given: len, max } => Some(Cause::InlineTooLong { len, max }),
            PostError::Full { .. } => core.jam(),
            _ => None,
        };
        if let Some(cause) = cause {
            lock(&self.trouble).audit.call = Trace::here();
            self.find(cause, false);
        }
    }

    /// Some failures come only with unlucky timing or traffic, and a program may never look.
    pub(super) fn audit_failure(&self, diagnosis: &Diagnosis) {
        let is_finding = match diagnosis.cause {
            Cause::Key { fault } if diagnosis.peer.is_none() => {
                fault.error == KeyError::Unmapped || (fault.deregistered && !fault.is_remote())
            }
            Cause::ReceiveTooShort { .. } => diagnosis.symptom == Symptom::Dropped,
            Cause::Psn { .. }
            | Cause::PathMtu { .. }
            | Cause::PacketLength { .. }
            | Cause::TooManyReads { .. }
            | Cause::DatagramTooLong { .. }
            | Cause::CqOverrun { .. } => true,
            _ => false,
        };
        if is_finding {
            self.find(diagnosis.cause, diagnosis.peer.is_some());
        }
        if diagnosis.symptom == Symptom::Flush {
            self.node.buffers.as_ref().inspect(|buffers| buffers.forget(self.qpn));
        }
    }
}
