//! `--strict`: the buffers that send requests are using.
//!
//! An adapter may read a buffer at any time until the completion. So each gets
//! a checksum when it is posted, which must still hold when the program can first know that it is
//! free: on polling a completion of the send queue or of any receive, or on hearing from the peer.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};

use softverbs_memory::{Keys, MemoryTable};
use softverbs_os::lock;
use softverbs_proto::verbs::{
    self, Access, Completion, KeyError, Memory, Opcode, Place, Status, Wqe,
};
use softverbs_report::explain::{self, Cause, Diagnosis, Request, Subject, Symptom, Trace};
use softverbs_wire::{Key, Qpn};

use super::keys::{audit_entry, audit_freshness};
use super::receives::{PostedReceives, ReceiveQueue};
use super::sinks::{self, SinkWatch};

const CHUNK: usize = 32 << 10;

pub struct PostedBuffers {
    pub(super) memory: Arc<MemoryTable>,
    pub receives: PostedReceives,
    requests: Mutex<HashMap<Qpn, VecDeque<PostedRequest>>>,
}

/// A request whose completion has not been polled.
struct PostedRequest {
    request: Request,
    signalled: bool,
    /// The buffers that have not been checked yet.
    pieces: Vec<Piece>,
    call: Trace,
}

struct Piece {
    place: Place,
    len: u32,
    contents: Contents,
}

enum Contents {
    /// The request sends bytes with this checksum.
    Source(u32),
    Sink(SinkWatch),
}

impl Piece {
    fn is_source(&self) -> bool {
        matches!(self.contents, Contents::Source(_))
    }
}

fn checksum(keys: &Keys, place: &Place, len: u32) -> Result<u32, KeyError> {
    if keys.was_unmapped(place, len.into()) {
        return Err(KeyError::Unmapped);
    }
    let (mut hasher, mut room) = (crc32fast::Hasher::new(), vec![0; CHUNK.min(len as usize)]);
    for offset in (0..len as usize).step_by(CHUNK) {
        let chunk = &mut room[..CHUNK.min(len as usize - offset)];
        keys.read(&Place { addr: place.addr.wrapping_add(offset as u64), ..*place }, chunk.into())?;
        hasher.update(chunk);
    }
    Ok(hasher.finalize())
}

fn report_finding(qpn: Qpn, cause: Cause, call: &Trace) {
    explain::finding(&Diagnosis::new(Subject::Qp(qpn), Symptom::Finding, cause), call);
}

/// Whether a request looks like the Write of a credit counter. Programs go on counting in its source,
/// and a later value does no harm, so a change there is only a warning.
fn is_counter(request: &Request) -> bool {
    request.opcode == Opcode::Write && matches!(request.len, 4 | 8)
}

impl PostedRequest {
    /// Checks the pieces that `picks` selects. They are then forgotten, since the program may use them.
    fn check(&mut self, keys: &Keys, qpn: Qpn, picks: impl Fn(&Piece) -> bool) {
        for piece in self.pieces.extract_if(.., |piece| picks(piece)) {
            let (request, addr) = (self.request, piece.place.addr);
            let before = match piece.contents {
                Contents::Source(checksum) => checksum,
                Contents::Sink(watch) => {
                    let range = (&piece.place, piece.len.into());
                    audit_freshness(keys, Subject::Qp(qpn), range, || self.call.clone());
                    if watch.has_seen_a_write(piece.len.min(request.len)) {
                        report_finding(qpn, Cause::SinkChanged { request, addr }, &self.call);
                    }
                    continue;
                }
            };
            if !keys.was_unmapped(&piece.place, piece.len.into()) {
                let range = (&piece.place, piece.len.into());
                audit_freshness(keys, Subject::Qp(qpn), range, || self.call.clone());
            }
            let changed = Cause::BufferChanged { request, addr };
            match checksum(keys, &piece.place, piece.len) {
                Ok(now) if now != before && is_counter(&request) => {
                    let warning = Diagnosis::new(Subject::Qp(qpn), Symptom::Finding, changed);
                    explain::warning("counter".into(), warning, Some(changed.fix()), &self.call);
                }
                Ok(now) if now != before => report_finding(qpn, changed, &self.call),
                Err(KeyError::Unmapped) => {
                    report_finding(qpn, Cause::BufferUnmapped { request, addr }, &self.call)
                }
                _ => {}
            }
        }
    }
}

impl PostedBuffers {
    pub fn new(memory: &Arc<MemoryTable>) -> Arc<Self> {
        let receives = PostedReceives::new(memory);
        Arc::new(Self { memory: Arc::clone(memory), receives, requests: Mutex::default() })
    }

    pub(super) fn keys(&self) -> &Keys {
        &self.memory.keys
    }

    pub(super) fn add(
        &self,
        qpn: Qpn,
        (wqe, buffers, signalled): (&Wqe, verbs::Buffers<'_>, bool),
        call: &Trace,
    ) {
        let mut pieces = Vec::new();
        if let (verbs::Buffers::Registered { pd, sges }, None) = (buffers, wqe.failure) {
            for sge in sges.iter().filter(|sge| sge.len > 0) {
                let place = Place { pd, key: sge.lkey, addr: sge.addr, needs: Access::empty() };
                audit_entry(&self.memory, Subject::Qp(qpn), (&place, sge.len), call);
                // A bad entry fails by itself.
                let contents = if wqe.operation.fetches() {
                    SinkWatch::new(&self.memory, &place, sge.len).map(Contents::Sink)
                } else {
                    checksum(self.keys(), &place, sge.len).ok().map(Contents::Source)
                };
                pieces.extend(contents.map(|contents| Piece { place, len: sge.len, contents }));
            }
        }
        let posted =
            PostedRequest { request: wqe.request(), signalled, pieces, call: call.clone() };
        lock(&self.requests).entry(qpn).or_default().push_back(posted);
    }

    /// The QP has left service.
    pub(super) fn forget(&self, qpn: Qpn) {
        lock(&self.requests).remove(&qpn);
        self.receives.forget(ReceiveQueue::Own(qpn));
    }

    pub fn on_polled(&self, completion: &Completion) {
        if matches!(completion.opcode, Opcode::Receive | Opcode::ReceiveWriteImmediate) {
            self.receives.on_polled(completion);
            // This message may tell the program that any of its own has arrived, on whichever QP.
            return self.check_all(Piece::is_source);
        }
        if completion.status != Status::Success {
            return drop(lock(&self.requests).remove(&completion.qp));
        }
        let mut all = lock(&self.requests);
        let Some(requests) = all.get_mut(&completion.qp) else { return };
        while let Some(mut posted) = requests.pop_front() {
            posted.check(self.keys(), completion.qp, |_| true);
            if posted.signalled {
                break;
            }
        }
    }

    /// Something from the QP's peer is about to show, and may be its answer to any request.
    #[cold]
    pub fn on_arrival(&self, qpn: Qpn) {
        let mut all = lock(&self.requests);
        let requests = all.get_mut(&qpn).into_iter().flatten();
        requests.for_each(|posted| posted.check(self.keys(), qpn, |_| true));
    }

    /// Runs `write`, by which the device changes `len` bytes at `place` under an L_Key. That is no
    /// change by the program.
    pub(super) fn around_write<R>(
        &self,
        (place, len): (&Place, u64),
        write: impl FnOnce() -> R,
    ) -> R {
        let Ok(start) = self.keys().address_of(place) else { return write() };
        let overlaps = |at: u64, size: u64| at < start.saturating_add(len) && start < at + size;
        self.check_all(|piece| {
            let theirs = self.keys().address_of(&piece.place);
            piece.is_source() && theirs.is_ok_and(|at| overlaps(at, piece.len.into()))
        });
        sinks::around_write((start, len), write)
    }

    fn check_all(&self, picks: impl Fn(&Piece) -> bool) {
        for (&qpn, requests) in lock(&self.requests).iter_mut() {
            requests.iter_mut().for_each(|posted| posted.check(self.keys(), qpn, &picks));
        }
    }

    #[cold]
    pub fn on_deregister(&self, key: Key) {
        let uses =
            |posted: &&PostedRequest| posted.pieces.iter().any(|piece| piece.place.key == key);
        let user = lock(&self.requests)
            .iter()
            .find_map(|(&qpn, requests)| Some((qpn, requests.iter().find(uses)?.request)));
        if let Some((qpn, request)) = user {
            report_finding(qpn, Cause::BufferDeregistered { request, key }, &Trace::here());
        }
    }
}
