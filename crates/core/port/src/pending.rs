//! Responses that a process owes, kept where another finds them if it ends first.
//!
//! A program may exit as soon as it sees a message, while the ACK is still with another thread,
//! waits for room, or waits for the reply. So a responder records each response in shared memory
//! before its request shows, and erases it once the link has it. Whoever sees the process end
//! delivers what is left: a local requester for itself, and the keeper for the wire.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use softverbs_config::limits::MAX_READ_DEPTH;
use softverbs_os::mapping::Shareable;
use softverbs_wire::roce::{Aeth, Body, Header, Part, Service, Syndrome};
use softverbs_wire::{Psn, Qpn};

// An entry's state has the PSN in its lowest 24 bits, the MSN in the next 24, and then these.
const XRC: u64 = 1 << 48;
const MIG_REQ: u64 = 1 << 49;
const KIND_SHIFT: u32 = 56;
const MSN_MASK: u32 = 0xff_ffff;

const FREE: u64 = 0;
/// The state of an entry that is taken and holds no response.
const BLANK: u64 = 1;
const ACKNOWLEDGE: u64 = 1;
const ATOMIC_ACKNOWLEDGE: u64 = 2;
const EMPTY_READ_RESPONSE: u64 = 3;

#[repr(C)]
struct Entry<const PATH: usize> {
    /// Written last, so the entry is sound wherever its writer is killed.
    state: AtomicU64,
    requester: AtomicU32,
    responder: AtomicU32,
    original: AtomicU64,
    path: [AtomicU64; PATH],
}

/// Room for `LEN` responses, each with `PATH` words that tell its link where it goes. The lowest
/// free entry is taken, so the pages beyond the first are seldom touched.
#[repr(C)]
pub struct Table<const LEN: usize, const PATH: usize> {
    /// Where to begin the search for a free entry. Threads race for it, so it is only a hint.
    first_free: AtomicU32,
    /// Entries from here on were never used.
    used: AtomicU32,
    entries: [Entry<PATH>; LEN],
}

// SAFETY: atomics only.
unsafe impl<const LEN: usize, const PATH: usize> Shareable for Table<LEN, PATH> {}

/// An entry that one of our threads has taken.
#[derive(Clone, Copy, Debug)]
pub struct Index(u32);

pub struct Response<const PATH: usize> {
    pub responder: Qpn,
    pub header: Header,
    pub path: [u64; PATH],
}

impl<const LEN: usize, const PATH: usize> Table<LEN, PATH> {
    #[inline]
    fn take(&self, (requester, responder): (Qpn, Qpn), path: [u64; PATH]) -> Option<Index> {
        let first = (self.first_free.load(Relaxed) as usize).min(LEN);
        let index = (first..LEN).chain(0..first).find(|&index| {
            let state = &self.entries[index].state;
            state.load(Relaxed) == FREE
                && state.compare_exchange(FREE, BLANK, Acquire, Relaxed).is_ok()
        })?;
        let (entry, end) = (&self.entries[index], index as u32 + 1);
        self.first_free.store(end, Relaxed);
        if self.used.load(Relaxed) < end {
            self.used.fetch_max(end, Relaxed);
        }
        entry.requester.store(requester.get(), Relaxed);
        entry.responder.store(responder.get(), Relaxed);
        entry.path.iter().zip(path).for_each(|(word, value)| word.store(value, Relaxed));
        Some(Index(index as u32))
    }

    #[inline]
    fn entry(&self, index: Index) -> &Entry<PATH> {
        &self.entries[index.0 as usize]
    }

    #[inline]
    pub fn release(&self, index: Index) {
        self.entry(index).state.store(FREE, Release);
        self.first_free.store(self.first_free.load(Relaxed).min(index.0), Relaxed);
    }

    fn in_use(&self) -> impl Iterator<Item = &Entry<PATH>> {
        let used = self.entries.iter().take(self.used.load(Relaxed) as usize);
        used.filter(|entry| entry.state.load(Acquire) != FREE)
    }

    pub fn is_empty(&self) -> bool {
        self.in_use().next().is_none()
    }

    /// Empties the table of a process that has ended. Each QP's responses are in order.
    pub fn drain(&self) -> Vec<Response<PATH>> {
        let mut all: Vec<_> = self.in_use().filter_map(Entry::take_response).collect();
        let connection = |it: &Response<PATH>| (it.responder.get(), it.header.dest_qp.get());
        all.sort_by_key(connection);
        for own in all.chunk_by_mut(|a, b| connection(a) == connection(b)) {
            let any = own[0].header.psn;
            own.sort_by_key(|response| response.header.psn - any);
        }
        all
    }
}

impl<const PATH: usize> Entry<PATH> {
    #[inline]
    fn store(&self, header: &Header) {
        let (kind, aeth) = match header.body {
            Body::Acknowledge(aeth) => (ACKNOWLEDGE, aeth),
            Body::ReadResponse { aeth, .. } => (EMPTY_READ_RESPONSE, aeth),
            Body::AtomicAcknowledge { aeth, original } => {
                self.original.store(original, Relaxed);
                (ATOMIC_ACKNOWLEDGE, aeth)
            }
            _ => unreachable!("only responses are recorded"),
        };
        let numbers = u64::from(header.psn.get()) | u64::from(aeth.msn & MSN_MASK) << 24;
        let xrc = if header.service == Service::Xrc { XRC } else { 0 };
        let mig_req = if header.mig_req { MIG_REQ } else { 0 };
        self.state.store(kind << KIND_SHIFT | mig_req | xrc | numbers, Release);
    }

    fn answers(&self, psn: Psn) -> bool {
        Psn::new(self.state.load(Relaxed) as u32) == psn
    }

    fn take_response(&self) -> Option<Response<PATH>> {
        let state = self.state.swap(FREE, Acquire);
        let aeth = Aeth { syndrome: Syndrome::ACK, msn: (state >> 24) as u32 & MSN_MASK };
        let body = match state >> KIND_SHIFT {
            ACKNOWLEDGE => Body::Acknowledge(aeth),
            ATOMIC_ACKNOWLEDGE => {
                Body::AtomicAcknowledge { aeth, original: self.original.load(Relaxed) }
            }
            EMPTY_READ_RESPONSE => Body::ReadResponse { part: Part::Only, aeth },
            _ => return None,
        };
        let service = if state & XRC == 0 { Service::Rc } else { Service::Xrc };
        let requester = Qpn::new(self.requester.load(Relaxed));
        let header = Header::new(service, requester, Psn::new(state as u32), body);
        Some(Response {
            responder: Qpn::new(self.responder.load(Relaxed)),
            header: Header { mig_req: state & MIG_REQ != 0, ..header },
            path: self.path.each_ref().map(|word| word.load(Relaxed)),
        })
    }
}

/// The entries that one QP holds, all in one table.
#[derive(Default)]
pub struct Pending {
    /// An ACK covers all earlier ones, so one entry serves.
    ack: Option<Index>,
    /// The other responses, oldest first.
    others: VecDeque<Index>,
}

impl Pending {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.ack.is_none() && self.others.is_empty()
    }

    /// Whether an ACK is on record, which it is not if the table was full.
    #[inline]
    pub fn has_ack(&self) -> bool {
        self.ack.is_some()
    }

    /// Records a response of the QP `responder`.
    #[inline]
    pub fn record<const LEN: usize, const PATH: usize>(
        &mut self,
        table: &Table<LEN, PATH>,
        (responder, header): (Qpn, &Header),
        path: impl FnOnce() -> [u64; PATH],
    ) {
        let take = || table.take((header.dest_qp, responder), path());
        let index = if let Body::Acknowledge(_) = header.body {
            self.ack = self.ack.or_else(take);
            self.ack
        } else {
            // With so many later ones, the requester must have had the oldest.
            if self.others.len() == usize::from(MAX_READ_DEPTH) {
                self.others.pop_front().into_iter().for_each(|oldest| table.release(oldest));
            }
            take().inspect(|&index| self.others.push_back(index))
        };
        index.inspect(|&index| table.entry(index).store(header));
    }

    /// Erases the newest response, if it is that to `psn`.
    pub fn withdraw<const LEN: usize, const PATH: usize>(
        &mut self,
        table: &Table<LEN, PATH>,
        psn: Psn,
    ) {
        let answers = |index: &mut Index| table.entry(*index).answers(psn);
        let withdrawn = self.others.pop_back_if(answers).or_else(|| self.ack.take_if(answers));
        withdrawn.into_iter().for_each(|index| table.release(index));
    }

    /// Gives up every entry, for `release` to release.
    #[inline]
    pub fn clear(&mut self, mut release: impl FnMut(Index)) {
        while let Some(index) = self.ack.take().or_else(|| self.others.pop_front()) {
            release(index);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use softverbs_os::mapping::Mapping;

    const RESPONDER: Qpn = Qpn::new(0x2_0001);
    const AETH: Aeth = Aeth { syndrome: Syndrome::ACK, msn: 0xab_cdef };

    fn response(psn: u32, body: Body) -> Header {
        Header::new(Service::Xrc, Qpn::new(0x1_0002), Psn::new(psn), body)
    }

    fn left(table: &Table<4, 1>) -> Vec<Header> {
        let all = table.drain();
        assert!(all.iter().all(|it| (it.responder, it.path) == (RESPONDER, [7])));
        all.iter().map(|it| it.header).collect()
    }

    #[test]
    fn what_is_left_comes_out_once_and_in_order_across_the_wrap() {
        let (table, mut pending) = (Mapping::private().unwrap(), Pending::default());
        let headers = [
            response(0xff_fffe, Body::Acknowledge(AETH)),
            response(0xff_ffff, Body::AtomicAcknowledge { aeth: AETH, original: u64::MAX }),
            response(0, Body::ReadResponse { part: Part::Only, aeth: AETH }),
            Header { mig_req: false, ..response(1, Body::Acknowledge(AETH)) },
        ];
        headers.iter().for_each(|header| pending.record(&table, (RESPONDER, header), || [7]));
        assert_eq!(left(&table), headers[1..]);
        assert!(table.is_empty());
    }

    #[test]
    fn entries_that_are_withdrawn_or_released_are_used_again() {
        let (table, mut pending) = (Mapping::private().unwrap(), Pending::default());
        let atomic = |psn| response(psn, Body::AtomicAcknowledge { aeth: AETH, original: 1 });
        (0..9).for_each(|psn| pending.record(&table, (RESPONDER, &atomic(psn)), || [7]));
        pending.clear(|index| table.release(index));
        (9..12).for_each(|psn| pending.record(&table, (RESPONDER, &atomic(psn)), || [7]));
        pending.withdraw(&table, Psn::new(12));
        pending.withdraw(&table, Psn::new(11));
        assert_eq!(left(&table), [atomic(9), atomic(10)]);
    }
}
