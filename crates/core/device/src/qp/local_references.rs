//! Large messages that go by reference: one copy for each byte, of which each end makes about half.

use std::ops::Range;
use std::time::Duration;

use softverbs_link::shm::PeerMemory;
use softverbs_memory::direct::DirectCopy;
use softverbs_os as os;
use softverbs_proto::time::Time;
use softverbs_proto::verbs::{Access, Buffers, Core, Operation, Place, Remote, Sge};
use softverbs_ring::{Outcome, Reader, Request, Share, Split, Writer};

use super::host::QpHost;

const WORD: u64 = 8;
/// A requester that takes this much longer than twice the responder's time is not running.
const GRACE: Duration = Duration::from_micros(50);

/// The rights that a request needs of the requester's memory, and of the responder's.
pub(super) fn rights(request: Request) -> (Access, Access) {
    match request {
        Request::Send => (Access::empty(), Access::LOCAL_WRITE),
        Request::Write => (Access::empty(), Access::REMOTE_WRITE),
        _ => (Access::LOCAL_WRITE, Access::REMOTE_READ),
    }
}

/// The only entry of request `number`, if it could go by reference.
pub(super) fn referable(core: &Core, host: &QpHost, number: u64, request: Request) -> Option<Sge> {
    let Buffers::Registered { pd, sges: &[sge] } = core.sq.buffers(number) else { return None };
    // The kernel copies page by page, which splits no word if both ends have their words alike.
    if let Operation::Write { to: remote, .. } | Operation::Read { from: remote } =
        core.sq.wqe(number).operation
        && !remote.addr.wrapping_sub(sge.addr).is_multiple_of(WORD)
    {
        return None;
    }
    let place = Place { pd, key: sge.lkey, addr: sge.addr, needs: rights(request).0 };
    host.keys().hold(&place, sge.len.into()).ok()?.is_plain().then_some(sge)
}

/// Copies the share of the oldest request that the responder has on offer, if any.
#[inline(never)]
pub(super) fn take_share(
    ring: &Writer,
    peer: &PeerMemory,
    core: &Core,
    host: &QpHost,
) -> Option<()> {
    let (number, (Share { offset, len, remote }, ticket)) =
        (core.sq.completed(), ring.offered_share()?);
    let wqe = (number < core.sq.started()).then(|| core.sq.wqe(number))?;
    let request = match wqe.operation {
        _ if wqe.first_sequence != ring.progress().psn.get() => return None,
        Operation::Read { .. } => Request::Read,
        Operation::Write { .. } => Request::Write,
        _ => Request::Send,
    };
    let Buffers::Registered { pd, sges: &[sge] } = core.sq.buffers(number) else { return None };
    offset.checked_add(len).filter(|&end| end <= sge.len)?;
    let sges = &[Sge { addr: sge.addr.wrapping_add(offset.into()), len, lkey: sge.lkey }];
    let ((local_needs, remote_needs), local) = (rights(request), Buffers::Registered { pd, sges });
    let writes = request != Request::Read;
    let copy =
        DirectCopy { writes, local, local_needs, remote, remote_needs, len, ends_write: false };
    let copied = peer.copy((core, host.keys()), &copy, || ring.shared_copy().take(ticket));
    ring.shared_copy().finish(ticket, copied.is_some());
    copied
}

/// The responder, as it follows one reference.
pub(super) struct Reference<'a> {
    pub ring: &'a mut Reader,
    pub split: &'a mut Split,
    pub peer: Option<&'a PeerMemory>,
    pub core: &'a Core,
    pub host: &'a QpHost,
    pub request: Request,
    /// Where its bytes lie in the requester, and in their message.
    pub remote: Remote,
    pub offset: u32,
}

impl Reference<'_> {
    /// Copies a `range` of the reference's bytes, which belong at `place`.
    pub fn follow(&mut self, place: &Place, range: Range<u32>) -> Option<()> {
        let len = range.end - range.start;
        let kept = self.split.kept(place.addr, len);
        let share = || Share {
            offset: self.offset + range.start + kept,
            len: len - kept,
            remote: Remote { addr: place.addr.wrapping_add(kept.into()), rkey: place.key },
        };
        let copied = if len >= Split::SHORTEST && self.ring.offer(share()) {
            let (began, ours) = (os::now(), self.copy(place, range.start, 0..kept));
            let is_shared = self.await_share(began, (kept, len));
            ours.and_then(|()| {
                if is_shared { Some(()) } else { self.copy(place, range.start, kept..len) }
            })
        } else {
            self.ring.publish();
            self.copy(place, range.start, 0..len)
        };
        match copied {
            Some(()) => self.host.meter.count_referred(len.into()),
            None => self.ring.refuse_references(),
        }
        copied
    }

    /// Copies `part` of the bytes that begin at `start` in the reference, and at `place`.
    fn copy(&self, place: &Place, start: u32, part: Range<u32>) -> Option<()> {
        let (len, (remote_needs, local_needs)) = (part.end - part.start, rights(self.request));
        let sges =
            &[Sge { addr: place.addr.wrapping_add(part.start.into()), len, lkey: place.key }];
        let addr = self.remote.addr.wrapping_add((start + part.start).into());
        let copy = DirectCopy {
            writes: self.request == Request::Read,
            local: Buffers::Registered { pd: place.pd, sges },
            local_needs,
            remote: Remote { addr, ..self.remote },
            remote_needs,
            len,
            ends_write: false,
        };
        self.peer?.copy((self.core, self.host.keys()), &copy, || self.ring.has_valid_references())
    }

    /// Returns whether the requester has copied its share. If not, it will not touch it any more. `lens`
    /// are those of our part and of the whole.
    fn await_share(&mut self, began: Time, lens: (u32, u32)) -> bool {
        self.ring.prefetch(1);
        let (shared, ended) = (self.ring.shared_copy(), os::now());
        let (worked, mut now) = (ended - began, ended);
        loop {
            match shared.reclaim() {
                Outcome::Left => return false,
                Outcome::Done => {
                    self.split.note(lens, worked, now - ended);
                    return true;
                }
                Outcome::Taken => now = os::now(),
            }
            if now - ended >= worked + GRACE {
                self.host.links.fabric().inspect(|fabric| fabric.revoke_accesses(self.host.qpn));
                shared.cancel();
                return false;
            }
        }
    }
}
