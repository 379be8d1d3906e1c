//! A QP's causes, from where they are decided to where the program meets the failure.

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use softverbs_proto::time::Time;
use softverbs_proto::verbs::{Completion, Core, KeyError, Place, Status};

use super::audit::Audit;
use super::{Cause, Diagnosis, KeyFault, Note, Peer, Request, Subject, Symptom};
use crate::os::{self, lock};
use crate::progress::Wake;
use crate::qp::QpShared;

/// When a request that is held up gets a message.
const STALLS: [Duration; 3] =
    [Duration::from_secs(2), Duration::from_secs(5), Duration::from_secs(60)];

/// Its lock is the last to be taken.
pub(crate) type Trouble = Mutex<Causes>;

#[derive(Default)]
pub(crate) struct Causes {
    peer: Option<Peer>,
    /// For the failure that follows.
    blamed: Option<Cause>,
    /// Kept apart, since a request reports its key only when its turn to complete has come.
    key: Option<KeyFault>,
    /// What the peer has said of its NAK.
    verdict: Option<Cause>,
    suspicion: Option<Suspicion>,
    watchdog: Option<Arc<Watchdog>>,
    /// Why the QP has left service, and whether a flushed completion has said so.
    fatal: Option<Diagnosis>,
    flush_explained: bool,
    last: Option<Diagnosis>,
    pub(super) audit: Audit,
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

struct Watchdog(Weak<QpShared>);

impl Causes {
    /// Returns the cause, and whether it lies at the peer.
    fn cause_of(&mut self, symptom: Symptom, successes: u64) -> (Cause, bool) {
        use Status::*;
        let suspected = self.suspicion.filter(|it| it.successes == successes);
        match (self.blamed.take(), symptom) {
            (Some(cause @ Cause::SentTerminate { .. }), _) => {
                (self.key.take().map_or(cause, |fault| Cause::Key { fault }), false)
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
            (None, _) => {
                (self.key.take().map_or(Cause::InvalidRequest, |fault| Cause::Key { fault }), false)
            }
        }
    }
}

impl QpShared {
    pub(super) fn diagnosis(&self, symptom: Symptom, cause: Cause, at_peer: bool) -> Diagnosis {
        let mut diagnosis = Diagnosis::new(Subject::Qp(self.qpn), symptom, cause);
        let unknown = Peer { qp: None, pid: None };
        diagnosis.peer = at_peer.then(|| lock(&self.trouble).peer.unwrap_or(unknown));
        diagnosis
    }

    /// The QP has a new peer.
    pub(crate) fn note_peer(&self, peer: Peer) {
        lock(&self.trouble).peer = Some(peer);
    }

    /// The QP has been reset.
    pub(crate) fn forget_causes(&self) {
        let mut causes = lock(&self.trouble);
        *causes = Causes { last: causes.last, ..Causes::default() };
        drop(causes);
        self.node.buffers.as_ref().inspect(|buffers| buffers.forget(self.qpn));
    }

    /// The QP has come back from a send queue error.
    pub(crate) fn note_recovery(&self) {
        let mut causes = lock(&self.trouble);
        (causes.fatal, causes.flush_explained) = (None, false);
    }

    #[cold]
    pub(crate) fn note_blame(&self, cause: Cause) {
        let blamed = &mut lock(&self.trouble).blamed;
        // A Terminate's code says less than what has led to it.
        if blamed.is_none() || !matches!(cause, Cause::SentTerminate { .. }) {
            *blamed = Some(cause);
        }
    }

    /// Returns `error`.
    #[cold]
    pub(crate) fn note_key_fault(&self, error: KeyError, place: &Place, len: u64) -> KeyError {
        let (mut fault, keys) = (KeyFault::new(error, place, len), &self.node.keys);
        fault.region = keys.extent(place.key);
        fault.deregistered = error == KeyError::Unknown && keys.has_died_lately(place.key);
        lock(&self.trouble).key = Some(fault);
        error
    }

    #[cold]
    pub(crate) fn note_suspect(&self, cause: Cause) {
        // Only the peer itself can say that its port is down.
        self.suspect_at(cause, cause != Cause::PathDown);
    }

    fn suspect_at(&self, cause: Cause, at_peer: bool) {
        let (successes, mut causes) = (self.meter.messages_sent(), lock(&self.trouble));
        match causes.suspicion.as_mut().filter(|old| old.successes == successes) {
            // A responder NAKs a wrong PSN once, and is silent from then on.
            Some(Suspicion { cause: Cause::Psn { .. }, .. })
                if matches!(cause, Cause::Silent { .. } | Cause::Undisclosed) => {}
            Some(old) => (old.cause, old.at_peer) = (cause, at_peer),
            None => {
                let since = os::now();
                causes.suspicion =
                    Some(Suspicion { cause, at_peer, successes, since, stalls_reported: 0 });
                if self.node.explains() && causes.watchdog.is_none() {
                    let watchdog = causes.watchdog.insert(Arc::new(Watchdog(self.me.clone())));
                    let watchdog = Arc::<Watchdog>::downgrade(watchdog);
                    drop(causes);
                    self.node.reactor.wake_at(since + STALLS[0], watchdog);
                }
            }
        }
    }

    /// What to tell the peer of the NAK that follows.
    pub(crate) fn refusal(&self) -> Option<Note> {
        let causes = lock(&self.trouble);
        causes.blamed.or(causes.key.map(|fault| Cause::Key { fault })).map(Note::Refused)
    }

    /// Takes a note from the QP's trusted peer, and returns the answer.
    pub(crate) fn hear(&self, core: &Core, note: Note) -> Option<Note> {
        match note {
            Note::Dropped(cause) => self.suspect_at(cause, true),
            Note::Refused(cause) => lock(&self.trouble).verdict = Some(cause),
            Note::Ask => return super::audit::terms(core).map(Note::Terms),
            Note::Terms(terms) => self.audit_terms(core, terms),
        }
        None
    }

    #[cold]
    pub(crate) fn note_symptom(&self, symptom: Symptom) {
        let (cause, at_peer) = lock(&self.trouble).cause_of(symptom, self.meter.messages_sent());
        let diagnosis = self.diagnosis(symptom, cause, at_peer);
        let is_orderly = matches!(cause, Cause::Requested | Cause::PeerClosed);
        let mut causes = lock(&self.trouble);
        let is_news = symptom != Symptom::Flush || (causes.fatal.is_none() && !is_orderly);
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
            self.node.explain(&diagnosis);
        }
        if self.node.settings.strict {
            self.audit_failure(&diagnosis);
        }
    }

    /// A completion has found its CQ full. The QP's own failure follows, unless it has failed.
    #[cold]
    pub(crate) fn note_overrun(&self, capacity: u32) {
        if !matches!(self.last_error(), Some(Diagnosis { cause: Cause::CqOverrun { .. }, .. })) {
            self.note_blame(Cause::CqOverrun { capacity });
            self.note_symptom(Symptom::Event("IBV_EVENT_CQ_ERR"));
        }
        self.note_blame(Cause::CqOverrun { capacity });
    }

    pub(crate) fn last_error(&self) -> Option<Diagnosis> {
        lock(&self.trouble).last
    }

    /// Why one of the QP's completions has an error. A flush has the cause of the QP's failure.
    pub(crate) fn diagnose(&self, completion: &Completion) -> Option<Diagnosis> {
        let causes = lock(&self.trouble);
        let mut diagnosis = causes.fatal.or(causes.last)?;
        let &Completion { wr_id, opcode, byte_len: len, status, .. } = completion;
        diagnosis.symptom = Symptom::Completion(Request { wr_id, opcode, len }, status);
        Some(diagnosis)
    }

    /// Most programs end by flushing, so that is explained only if they look, and only once.
    pub(crate) fn explain_flush(&self, completion: &Completion) {
        if !std::mem::replace(&mut lock(&self.trouble).flush_explained, true) {
            self.diagnose(completion).inspect(|diagnosis| self.node.explain(diagnosis));
        }
    }

    /// Reports the oldest request if it is due, and returns when to look again.
    fn watch(&self, core: &Core) -> Option<Time> {
        let (successes, oldest) = (self.meter.messages_sent(), core.sq.completed());
        let mut causes = lock(&self.trouble);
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
        self.node.explain(&self.diagnosis(symptom, cause, at_peer));
        Some(os::now())
    }
}

impl Wake for Watchdog {
    fn on_timer(self: Arc<Self>) {
        let Some(qp) = self.0.upgrade() else { return };
        // Under the QP's lock, as is every new suspicion.
        qp.enter_iwarp(|_, core| match qp.watch(core) {
            Some(next) => qp.node.reactor.wake_at(next, Arc::<Self>::downgrade(&self)),
            None => lock(&qp.trouble).watchdog = None,
        });
    }
}
