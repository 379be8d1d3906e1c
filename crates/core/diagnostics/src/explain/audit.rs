//! `--strict`: what works here, but may not on an adapter.

use std::collections::HashSet;

use softverbs_config::{Settings, Transport};
use softverbs_os::lock;
use softverbs_proto::verbs::{
    Access, Address, Buffers, Core, KeyError, Memory, Operation, Place, PostError, QpAttr, QpMask,
    QpType, SendFlags,
};
use softverbs_report::explain::{
    self, Cause, Diagnosis, KeyMisuse, Leniency, ResponderSetup, Subject, Symptom, Trace, kind_of,
};
use softverbs_report::{Error, Result};
use softverbs_wire::Gid;

use super::causes::Diagnostics;
use super::keys::audit_freshness;

/// What is known of one QP.
#[derive(Default)]
pub(super) struct Audit {
    /// The latest call that modified it or posted to it, for what is found outside any call.
    call: Trace,
    /// The kinds of finding that have been reported.
    found: HashSet<String>,
    has_posted: bool,
    /// It has posted a Read or an atomic.
    has_fetched: bool,
    /// The peer's [`ResponderSetup`] has been checked, and need not be asked for again.
    knows_setup: bool,
    /// The peer's `max_dest_rd_atomic`.
    peer_depth: Option<u8>,
}

/// What a QP that is ready to receive asks of its requester.
pub(super) fn setup(core: &Core) -> Option<ResponderSetup> {
    let &QpAttr { state, path_mtu, rq_psn, max_dest_rd_atomic, .. } = core.attr();
    let setup = ResponderSetup { mtu: path_mtu, first_psn: rq_psn, read_depth: max_dest_rd_atomic };
    state.receives().then_some(setup)
}

pub(super) fn lacks_grh(settings: &Settings, address: &Address) -> bool {
    settings.transport == Transport::Roce && (!address.is_global || address.dgid == Gid::ZERO)
}

/// RoCE needs a GID. Programs that know only LIDs are let off, to reach QPs of this host.
pub fn check_grh(settings: &Settings, subject: Subject, address: &Address) -> Result<()> {
    if !lacks_grh(settings, address) {
        Ok(())
    } else if Leniency::NoGrh.is_granted(settings) {
        Leniency::NoGrh.note();
        Ok(())
    } else {
        explain::finding(&Diagnosis::new(subject, Symptom::Finding, Cause::NoGrh), &Trace::here());
        Err(Error::Invalid("RoCE needs an address with a GID: set is_global and grh.dgid"))
    }
}

impl Diagnostics {
    /// Each kind is reported once for each QP, so a mistake in a loop is printed only once.
    fn report_finding(&self, cause: Cause, at_peer: bool) {
        let mut causes = lock(&self.causes);
        if causes.audit.found.insert(kind_of(&cause)) {
            let call = causes.audit.call.clone();
            drop(causes);
            explain::finding(&self.diagnosis(Symptom::Finding, cause, at_peer), &call);
        }
    }

    #[cold]
    pub fn audit_modify(&self, attr: &QpAttr, mask: QpMask) {
        lock(&self.causes).audit.call = Trace::here();
        if mask.contains(QpMask::AV | QpMask::PATH_MTU)
            && let Ok(port) = self.env.ports.topology().port(attr.address.port)
            && attr.path_mtu > port.mtu
        {
            self.report_finding(Cause::MtuAbovePort { path: attr.path_mtu, port: port.mtu }, false);
        }
    }

    /// Looks at the requests from `first` on, which have just been posted and not yet sent.
    /// Returns whether the peer's setup is still to be asked for.
    #[cold]
    pub fn audit_posted(&self, core: &Core, first: u64) -> bool {
        if first == core.sq.posted() || !core.state().sends() {
            return false;
        }
        let call = Trace::here();
        let mut causes = lock(&self.causes);
        let fetches = |number| core.sq.wqe(number).operation.fetches();
        causes.audit.has_fetched |= (first..core.sq.posted()).any(fetches);
        (causes.audit.call, causes.audit.has_posted) = (call.clone(), true);
        let knows_setup = causes.audit.knows_setup;
        drop(causes);
        for number in first..core.sq.posted() {
            let (wqe, buffers) = (core.sq.wqe(number), core.sq.buffers(number));
            let signalled = core.spec().signal_all || wqe.flags.contains(SendFlags::SIGNALED);
            if let Some(in_use) = &self.buffers {
                in_use.add(self.qpn, (wqe, buffers, signalled), &call);
            }
        }
        self.audit_depths(core);
        !knows_setup
    }

    /// On iWARP the data of a Read arrives as a Write, so its buffer needs remote access.
    #[cold]
    pub fn audit_read_sinks(&self, core: &Core, first: u64) {
        let Some(posted) = self.buffers.as_ref().filter(|_| core.state().sends()) else { return };
        let is_read =
            |&number: &u64| matches!(core.sq.wqe(number).operation, Operation::Read { .. });
        for number in (first..core.sq.posted()).filter(is_read) {
            let Buffers::Registered { pd, sges } = core.sq.buffers(number) else { continue };
            for sge in sges.iter().filter(|sge| sge.len > 0) {
                let place =
                    Place { pd, key: sge.lkey, addr: sge.addr, needs: Access::REMOTE_WRITE };
                let lacks_right = match posted.memory.remote_rights(place.key) {
                    Some(rights) => !rights.contains(place.needs),
                    None => posted.keys().check(&place, 0) == Err(KeyError::Rights),
                };
                if lacks_right {
                    self.report_finding(Cause::ReadSink { key: place.key }, false);
                }
            }
        }
    }

    /// A peer is about to reach `len` bytes at `place`, which is under the region's L_Key.
    #[cold]
    pub fn audit_access(&self, place: &Place, len: u64) {
        if let Some(buffers) = &self.buffers {
            let call = || lock(&self.causes).audit.call.clone();
            audit_freshness(buffers.keys(), Subject::Qp(self.qpn), (place, len), call);
        }
    }

    /// Runs `write`, which changes `len` bytes at `place`. `target` is that place under its L_Key.
    pub fn around_write<R>(
        &self,
        (place, target, len): (&Place, &Place, u64),
        write: impl FnOnce() -> R,
    ) -> R {
        let Some(buffers) = &self.buffers else { return write() };
        if place.needs.intersects(Access::REMOTE) {
            buffers.on_arrival(self.qpn);
        }
        buffers.around_write((target, len), write)
    }

    /// The depths matter only to a QP that reads.
    fn audit_depths(&self, core: &Core) {
        let Audit { has_fetched, peer_depth, .. } = lock(&self.causes).audit;
        match (core.attr().max_rd_atomic, peer_depth) {
            _ if !has_fetched => {}
            (0, _) => self.report_finding(Cause::NoReadDepth, false),
            (issues, Some(serves)) if issues > serves => {
                self.report_finding(Cause::ReadDepths { issues, serves }, true);
            }
            _ => {}
        }
    }

    /// The connection manager has said how many Reads the peer serves.
    pub fn note_peer_depth(&self, depth: u8) {
        lock(&self.causes).audit.peer_depth = Some(depth);
    }

    pub(super) fn audit_setup(&self, core: &Core, setup: ResponderSetup) {
        let attr = core.attr();
        if !self.env.settings.strict || !attr.state.sends() {
            return;
        }
        if setup.mtu != attr.path_mtu {
            self.report_finding(
                Cause::PathMtu { receiver: setup.mtu, sender: attr.path_mtu },
                true,
            );
        }
        // Until we send, the peer may still be set up for an earlier connection.
        if !lock(&self.causes).audit.has_posted {
            return;
        }
        lock(&self.causes).audit.knows_setup = true;
        if core.spec().kind != QpType::Uc && setup.first_psn != attr.sq_psn {
            self.report_finding(Cause::Psn { expected: setup.first_psn, sent: attr.sq_psn }, true);
        }
        self.note_peer_depth(setup.read_depth);
        self.audit_depths(core);
    }

    /// So many new Reads and atomics have come in one batch, before any was answered.
    pub fn audit_arrived_reads(&self, core: &Core, count: u32) {
        let depth = core.attr().max_dest_rd_atomic;
        if count > depth.into() {
            self.report_finding(Cause::TooManyReads { depth }, false);
        }
    }

    /// A passive iWARP QP has been given a request, and nothing obliges its peer to send an FPDU.
    #[cold]
    pub fn note_holding(&self) {
        self.note_suspect(Cause::AwaitingFirstFpdu);
        if self.env.settings.strict {
            self.report_finding(Cause::SpeaksFirst, false);
        }
    }

    /// A post has been refused for exceeding what the QP was created with. An adapter that rounds its
    /// sizes up might have taken it.
    #[cold]
    pub fn audit_refusal(&self, core: &Core, error: PostError) {
        let cause = match error {
            _ if !self.env.settings.strict => None,
            PostError::InlineTooLong { given: len, max } => Some(Cause::InlineTooLong { len, max }),
            PostError::Full { .. } => core.jam(),
            _ => None,
        };
        if let Some(cause) = cause {
            lock(&self.causes).audit.call = Trace::here();
            self.report_finding(cause, false);
        }
    }

    /// Makes findings of the failures that a program could miss, because they need unlucky timing or
    /// traffic, or because it never looks at the completion or the event.
    pub(super) fn audit_failure(&self, diagnosis: &Diagnosis) {
        let is_finding = match diagnosis.cause {
            Cause::Key { fault } if fault.misuse == Some(KeyMisuse::LkeyAsRkey) => true,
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
            self.report_finding(diagnosis.cause, diagnosis.peer.is_some());
        }
        if diagnosis.symptom == Symptom::Flush {
            self.buffers.as_ref().inspect(|buffers| buffers.forget(self.qpn));
        }
    }
}
