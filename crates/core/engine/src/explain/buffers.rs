//! `--strict`: the buffers that send requests are using.
//!
//! We copy a buffer at once, but an adapter may do so at any time until the completion. So each gets
//! a checksum when it is posted, which must still hold when the program can first know that it is
//! free: on polling a completion of the send queue or of any receive, or on hearing from the peer.

use std::collections::{HashMap, VecDeque};
use std::sync::Mutex;

use softverbs_proto::verbs::{
    self, Access, Completion, KeyError, Memory, Opcode, Place, Status, Wqe,
};
use softverbs_wire::{Key, Qpn};

use super::trace::Trace;
use super::{Cause, Diagnosis, Request, Subject, Symptom, audit, report};
use crate::memory::Keys;
use crate::os::lock;

const CHUNK: usize = 32 << 10;

#[derive(Default)]
pub(crate) struct Buffers(Mutex<HashMap<Qpn, VecDeque<Loan>>>);

/// A request whose completion has not been polled.
struct Loan {
    request: Request,
    signalled: bool,
    /// Those that it may still use.
    pieces: Vec<Piece>,
    call: Trace,
}

struct Piece {
    place: Place,
    len: u32,
    /// `None` for one that the request fills.
    checksum: Option<u32>,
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

fn find(qpn: Qpn, cause: Cause, call: &Trace) {
    audit::report(&Diagnosis::new(Subject::Qp(qpn), Symptom::Finding, cause), call);
}

/// Credits are often written from a word that goes on counting, where a later value does no harm.
fn is_counter(request: &Request) -> bool {
    request.opcode == Opcode::Write && matches!(request.len, 4 | 8)
}

impl Loan {
    /// Checks the pieces that `picks`, and leaves them to the program from then on.
    fn settle(&mut self, keys: &Keys, qpn: Qpn, picks: impl Fn(&Piece) -> bool) {
        for piece in self.pieces.extract_if(.., |piece| picks(piece)) {
            let (request, addr) = (self.request, piece.place.addr);
            let Some(before) = piece.checksum else { continue };
            match checksum(keys, &piece.place, piece.len) {
                Ok(now) if now != before && is_counter(&request) => {
                    let cause = Cause::BufferChanged { request, addr };
                    let warning = Diagnosis::new(Subject::Qp(qpn), Symptom::Finding, cause);
                    report::warning("counter".into(), warning, Some(cause.fix()), &self.call);
                }
                Ok(now) if now != before => {
                    find(qpn, Cause::BufferChanged { request, addr }, &self.call)
                }
                Err(KeyError::Unmapped) => {
                    find(qpn, Cause::BufferUnmapped { request, addr }, &self.call)
                }
                _ => {}
            }
        }
    }
}

impl Buffers {
    pub(super) fn lend(
        &self,
        keys: &Keys,
        qpn: Qpn,
        (wqe, buffers, signalled): (&Wqe, verbs::Buffers<'_>, bool),
        call: &Trace,
    ) {
        let mut pieces = Vec::new();
        if let (verbs::Buffers::Registered { pd, sges }, None) = (buffers, wqe.failure) {
            for sge in sges.iter().filter(|sge| sge.len > 0) {
                let place = Place { pd, key: sge.lkey, addr: sge.addr, needs: Access::empty() };
                let sum = (!wqe.operation.fetches()).then(|| checksum(keys, &place, sge.len));
                // A bad entry fails by itself.
                if let Ok(checksum) = sum.transpose() {
                    pieces.push(Piece { place, len: sge.len, checksum });
                }
            }
        }
        let loan = Loan { request: wqe.request(), signalled, pieces, call: call.clone() };
        lock(&self.0).entry(qpn).or_default().push_back(loan);
    }

    /// The QP has left service.
    pub(super) fn forget(&self, qpn: Qpn) {
        lock(&self.0).remove(&qpn);
    }

    pub fn on_polled(&self, keys: &Keys, completion: &Completion) {
        if matches!(completion.opcode, Opcode::Receive | Opcode::ReceiveWriteImmediate) {
            // It may say that any message has arrived, whichever QP carried that.
            return self.settle_all(keys, |piece| piece.checksum.is_some());
        }
        if completion.status != Status::Success {
            return self.forget(completion.qp);
        }
        let mut all = lock(&self.0);
        let Some(loans) = all.get_mut(&completion.qp) else { return };
        while let Some(mut loan) = loans.pop_front() {
            loan.settle(keys, completion.qp, |_| true);
            if loan.signalled {
                break;
            }
        }
    }

    /// Something from the QP's peer is about to show, and may be its answer to any request.
    #[cold]
    pub fn on_arrival(&self, keys: &Keys, qpn: Qpn) {
        let mut all = lock(&self.0);
        let loans = all.get_mut(&qpn).into_iter().flatten();
        loans.for_each(|loan| loan.settle(keys, qpn, |_| true));
    }

    /// The device is about to write through `qpn`, which is no change by the program.
    #[cold]
    pub fn on_write(&self, keys: &Keys, qpn: Qpn, place: &Place, len: u64) {
        if place.needs.intersects(Access::REMOTE) {
            self.on_arrival(keys, qpn);
        }
        let Ok(start) = keys.address_of(place) else { return };
        let overlaps = |piece: &Piece| {
            let theirs = keys.address_of(&piece.place).ok().filter(|_| piece.checksum.is_some());
            theirs.is_some_and(|at| {
                at < start.saturating_add(len) && start < at + u64::from(piece.len)
            })
        };
        self.settle_all(keys, overlaps);
    }

    fn settle_all(&self, keys: &Keys, picks: impl Fn(&Piece) -> bool) {
        for (&qpn, loans) in lock(&self.0).iter_mut() {
            loans.iter_mut().for_each(|loan| loan.settle(keys, qpn, &picks));
        }
    }

    #[cold]
    pub fn on_deregister(&self, key: Key) {
        let uses = |loan: &&Loan| loan.pieces.iter().any(|piece| piece.place.key == key);
        let user = lock(&self.0)
            .iter()
            .find_map(|(&qpn, loans)| Some((qpn, loans.iter().find(uses)?.request)));
        if let Some((qpn, request)) = user {
            find(qpn, Cause::BufferDeregistered { request, key }, &Trace::here());
        }
    }
}
