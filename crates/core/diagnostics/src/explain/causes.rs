//! A QP's causes, from where they are decided to where the program meets the failure.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use softverbs_link::Environment;
use softverbs_link::progress::Timer;
use softverbs_os::{self as os, lock};
use softverbs_port::Neighbour;
use softverbs_proto::explain::{Cause, Diagnosis, KeyFault, Note, Peer, Request, Subject, Symptom};
use softverbs_proto::time::Time;
use softverbs_proto::verbs::{Address, Completion, Core, QpAttr, Status};
use softverbs_report::LentMeter;
use softverbs_report::explain::Leniency;
use softverbs_wire::{Mtu, Qpn};

use super::audit::{Audit, lacks_grh};
use super::buffers::PostedBuffers;

/// When a request that is held up gets a message.
const STALLS: [Duration; 3] =
    [Duration::from_secs(2), Duration::from_secs(5), Duration::from_secs(60)];

/// What is known of one QP's failures and, under `--strict`, of its use.
pub struct Diagnostics {
    pub(super) qpn: Qpn,
    pub(super) env: Arc<Environment>,
    meter: LentMeter,
    /// Present under `--strict`.
    pub buffers: Option<Arc<PostedBuffers>>,
    /// Leads to [`Self::on_timer`].
    timer: Timer,
    /// This lock is the last to be taken.
    pub(super) causes: Mutex<Causes>,
}

#[derive(Default)]
pub(super) struct Causes {
    peer: Option<Peer>,
    path: Option<Path>,
    /// For the failure that follows.
    blamed: Option<Cause>,
    /// Kept apart, since a request reports its key only when its turn to complete has come.
    key: Option<Cause>,
    /// What the peer has said of its NAK.
    verdict: Option<Cause>,
    suspicion: Option<Suspicion>,
    /// The timer runs, to report a request that is held up.
    is_watched: bool,
    /// Why the QP has left service, and whether a flushed completion has said so.
    fatal: Option<Diagnosis>,
    flush_explained: bool,
    last: Option<Diagnosis>,
    pub(super) audit: Audit,
}

/// How the QP was connected.
#[derive(Clone, Copy)]
struct Path {
    address: Address,
    mtu: Mtu,
    peer: Qpn,
    /// The count of requests that had succeeded before.
    successes: u64,
}

#[derive(Clone, Copy)]
struct Suspicion {
    cause: Cause,
    at_peer: bool,
    /// The count of requests that had succeeded. Another success clears the suspect.
    successes: u64,
    since: Time,
    stalls_reported: usize,
}

impl Causes {
    /// Returns the cause, and whether it lies at the peer.
    fn cause_of(&mut self, symptom: Symptom, successes: u64) -> (Cause, bool) {
        use Status::*;
        let suspected = self.suspicion.filter(|it| it.successes == successes);
        match (self.blamed.take(), symptom) {
            (Some(cause @ Cause::SentTerminate { .. }), _) => {
                (self.key.take().unwrap_or(cause), false)
            }
            (Some(cause), _) => (cause, false),
            (None, Symptom::Flush) => (Cause::Requested, false),
            (None, Symptom::Completion(_, RnrRetryExceeded)) => (Cause::NoReceive, true),
            (None, Symptom::Completion(_, RetryExceeded)) => {
                suspected.map_or((Cause::Lost, true), |it| (it.cause, it.at_peer))
            }
            (
                None,
                Symptom::Completion(
                    _,
                    status @ (RemoteAccess | RemoteInvalidRequest | RemoteOperation),
                ),
            ) => (self.verdict.take().unwrap_or(Cause::Refused { status }), true),
            (None, Symptom::Completion(_, BadResponse)) => (Cause::BadResponse, false),
            (None, _) => (self.key.take().unwrap_or(Cause::InvalidRequest), false),
        }
    }
}

fn is_orderly(cause: Cause) -> bool {
    matches!(cause, Cause::Requested | Cause::PeerClosed)
}

impl Diagnostics {
    pub fn new(
        qpn: Qpn,
        env: &Arc<Environment>,
        meter: &LentMeter,
        buffers: Option<&Arc<PostedBuffers>>,
        timer: Timer,
    ) -> Self {
        let (env, meter, buffers) = (Arc::clone(env), meter.clone(), buffers.cloned());
        Self { qpn, env, meter, buffers, timer, causes: Mutex::default() }
    }

    pub(super) fn diagnosis(&self, symptom: Symptom, cause: Cause, at_peer: bool) -> Diagnosis {
        let mut diagnosis = Diagnosis::new(Subject::Qp(self.qpn), symptom, cause);
        let unknown = Peer { qp: None, pid: None };
        diagnosis.peer = at_peer.then(|| lock(&self.causes).peer.unwrap_or(unknown));
        diagnosis
    }

    /// The QP has a new peer.
    pub fn note_peer(&self, attr: &QpAttr, pid: Option<u32>) {
        let (address, mtu, peer) = (attr.address, attr.path_mtu, attr.dest_qp);
        let (successes, mut causes) = (self.meter.messages_sent(), lock(&self.causes));
        causes.peer = Some(Peer { qp: Some(peer), pid });
        causes.path = Some(Path { address, mtu, peer, successes });
    }

    /// Puts what this host knows of the path in the place of a cause that would blame the peer for
    /// leaving `request` unanswered.
    fn diagnose_silence(&self, symptom: Symptom, (cause, at_peer): (Cause, bool)) -> Diagnosis {
        let suspected = self.diagnosis(symptom, cause, at_peer);
        let (Symptom::Completion(request, Status::RetryExceeded) | Symptom::Stalled(request, _)) =
            symptom
        else {
            return suspected;
        };
        let Some(path) = lock(&self.causes).path else { return suspected };
        let is_stranger = match cause {
            Cause::PeerGone => suspected.peer.is_none_or(|peer| peer.pid.is_none()),
            _ => matches!(cause, Cause::NoSuchQp | Cause::Silent { .. } | Cause::Undisclosed),
        };
        let was_never_reached = is_stranger && path.successes == self.meter.messages_sent();
        if was_never_reached && lacks_grh(&self.env.settings, &path.address) {
            return self.diagnosis(symptom, Cause::NoGid { to: path.peer }, false);
        }
        let Cause::Silent { address } = cause else { return suspected };
        let (topology, len) = (self.env.ports.topology(), request.len.min(path.mtu.bytes()));
        // After a migration the address is another path's.
        let ends = topology.endpoints(&path.address).ok().filter(|ends| ends.1 == address);
        let (cut, short) = (Some((len, path.mtu)), Mtu::B1024.bytes());
        let has_sent_long = self.meter.bytes_sent() / u64::from(short) > self.meter.messages_sent();
        match ends.and_then(|(own, _)| Neighbour::obstacle(&topology, (own.gid, address), cut)) {
            Some(obstacle) => self.diagnosis(symptom, obstacle, false),
            None if len > short && !has_sent_long => {
                self.diagnosis(symptom, Cause::SilentToLongPackets { address, len }, at_peer)
            }
            None => suspected,
        }
    }

    /// The QP has been reset.
    pub fn forget_causes(&self) {
        let mut causes = lock(&self.causes);
        *causes = Causes { last: causes.last, ..Causes::default() };
        drop(causes);
        self.buffers.as_ref().inspect(|buffers| buffers.forget(self.qpn));
    }

    /// The QP has come back from a send queue error.
    pub fn note_recovery(&self) {
        let mut causes = lock(&self.causes);
        (causes.fatal, causes.flush_explained) = (None, false);
    }

    #[cold]
    pub fn note_blame(&self, cause: Cause) {
        let blamed = &mut lock(&self.causes).blamed;
        // A Terminate's code says less than what has led to it.
        if blamed.is_none() || !matches!(cause, Cause::SentTerminate { .. }) {
            *blamed = Some(cause);
        }
    }

    #[cold]
    pub fn note_key_fault(&self, fault: KeyFault) {
        lock(&self.causes).key = Some(Cause::Key { fault });
    }

    #[cold]
    pub fn note_suspect(&self, cause: Cause) {
        // Only the peer itself can say that its port is down.
        self.suspect_at(cause, cause != Cause::PathDown);
    }

    fn suspect_at(&self, cause: Cause, at_peer: bool) {
        let (successes, mut causes) = (self.meter.messages_sent(), lock(&self.causes));
        match causes.suspicion.as_mut().filter(|old| old.successes == successes) {
            // A responder NAKs a wrong PSN once, and is silent from then on.
            Some(Suspicion { cause: Cause::Psn { .. }, .. })
                if matches!(cause, Cause::Silent { .. } | Cause::Undisclosed) => {}
            Some(old) => (old.cause, old.at_peer) = (cause, at_peer),
            None => {
                let since = os::now();
                causes.suspicion =
                    Some(Suspicion { cause, at_peer, successes, since, stalls_reported: 0 });
                if self.env.settings.explains() && !std::mem::replace(&mut causes.is_watched, true)
                {
                    drop(causes);
                    self.timer.restart(since + STALLS[0]);
                }
            }
        }
    }

    /// What to tell the peer of the NAK that follows.
    pub fn refusal(&self) -> Option<Note> {
        let causes = lock(&self.causes);
        causes.blamed.or(causes.key).map(Note::Refused)
    }

    /// Takes a note from the QP's trusted peer, and returns the answer.
    pub fn take_note(&self, core: &Core, note: Note) -> Option<Note> {
        match note {
            Note::Dropped(cause) => self.suspect_at(cause, true),
            Note::Refused(cause) => lock(&self.causes).verdict = Some(cause),
            Note::Ask => return super::audit::setup(core).map(Note::Setup),
            Note::Setup(setup) => self.audit_setup(core, setup),
        }
        None
    }

    #[cold]
    pub fn note_symptom(&self, symptom: Symptom) {
        let (cause, at_peer) = lock(&self.causes).cause_of(symptom, self.meter.messages_sent());
        let diagnosis = self.diagnose_silence(symptom, (cause, at_peer));
        let mut causes = lock(&self.causes);
        let is_news = symptom != Symptom::Flush || (causes.fatal.is_none() && !is_orderly(cause));
        match symptom {
            Symptom::Flush => _ = causes.fatal.get_or_insert(diagnosis),
            Symptom::Dropped => {}
            Symptom::QpEvent(event) if !event.is_fatal() => {}
            _ => causes.fatal = Some(diagnosis),
        }
        if is_news {
            causes.last = Some(diagnosis);
        }
        drop(causes);
        if is_news {
            self.env.explain(&diagnosis);
        }
        if self.env.settings.strict {
            self.audit_failure(&diagnosis);
        }
    }

    /// A completion has found its CQ full. The QP's own failure follows, unless it has failed.
    #[cold]
    pub fn note_overrun(&self, capacity: u32) {
        if !matches!(self.last_error(), Some(Diagnosis { cause: Cause::CqOverrun { .. }, .. })) {
            self.note_blame(Cause::CqOverrun { capacity });
            self.note_symptom(Symptom::Event("IBV_EVENT_CQ_ERR"));
        }
        self.note_blame(Cause::CqOverrun { capacity });
    }

    /// A passive iWARP QP is about to speak first, since its hold has run out.
    #[cold]
    pub fn note_hold_ended(&self, core: &Core) {
        let hold = self.env.settings.iwarp.hold.unwrap_or_default();
        let symptom = Symptom::Stalled(core.sq.wqe(core.sq.completed()).request(), hold);
        Leniency::ServerSpeaksFirst.note_as(self.diagnosis(symptom, Cause::SpeaksFirst, false));
    }

    pub fn last_error(&self) -> Option<Diagnosis> {
        lock(&self.causes).last
    }

    /// Why one of the QP's completions has an error. A flush has the cause of the QP's failure.
    pub fn diagnose(&self, completion: &Completion) -> Option<Diagnosis> {
        let causes = lock(&self.causes);
        let mut diagnosis = causes.fatal.or(causes.last)?;
        let &Completion { wr_id, opcode, byte_len: len, status, .. } = completion;
        diagnosis.symptom = Symptom::Completion(Request { wr_id, opcode, len }, status);
        Some(diagnosis)
    }

    /// A flush is explained only if the program looks, only once, and not after an orderly end.
    pub fn explain_flush(&self, completion: &Completion) {
        if !std::mem::replace(&mut lock(&self.causes).flush_explained, true) {
            let failure = self.diagnose(completion).filter(|it| !is_orderly(it.cause));
            failure.inspect(|diagnosis| self.env.explain(diagnosis));
        }
    }

    /// The QP must be locked, as it is for every new suspicion.
    pub fn on_timer(&self, core: &Core) {
        if self.env.settings.explains() && lock(&self.causes).is_watched {
            match self.watch(core) {
                Some(next) => self.timer.restart(next),
                None => lock(&self.causes).is_watched = false,
            }
        }
    }

    /// Reports the oldest request if it is due, and returns when to look again.
    fn watch(&self, core: &Core) -> Option<Time> {
        let (successes, oldest) = (self.meter.messages_sent(), core.sq.completed());
        let mut causes = lock(&self.causes);
        let waits = |it: &&mut Suspicion| it.successes == successes && oldest < core.sq.posted();
        let suspicion = causes.suspicion.as_mut().filter(waits)?;
        let Suspicion { cause, at_peer, since, stalls_reported, .. } = *suspicion;
        let due = *STALLS.get(stalls_reported)?;
        if os::now() < since + due {
            // Soon enough for another request that may be held up meanwhile.
            return Some((since + due).min(os::now() + STALLS[0]));
        }
        suspicion.stalls_reported += 1;
        drop(causes);
        let symptom = Symptom::Stalled(core.sq.wqe(oldest).request(), due);
        self.env.explain(&self.diagnose_silence(symptom, (cause, at_peer)));
        Some(os::now())
    }
}
