//! The receiving half of the local transport: carrying out the cells of the peer's ring.
//!
//! It handles only the good case. At anything else it leaves the request as if it had never come,
//! and the requester sends that again as packets.

use std::convert::Infallible;
use std::ops::Range;

use softverbs_link::shm::PeerMemory;
use softverbs_memory::BusyKeys;
use softverbs_proto::verbs::{
    Access, Completion, Core, Counter, Delivery, Host, KeyError, MAX_MESSAGE, Memory, Opcode,
    Place, Queue, Remote, WriteCursor,
};
use softverbs_ring::{Descriptor, Fragment, Reader, Request, Split};
use softverbs_wire::Psn;
use softverbs_wire::roce::Extra;

use super::host::QpHost;
use super::local_references::{Reference, rights};
use super::local_requester::Unusual;
use super::sink::Poll;

/// Effort is counted in bytes, and each cell counts as this many more.
const CELL_EFFORT: u32 = 512;
/// How much to read before the caller gets control back.
const BATCH_EFFORT: u32 = 128 << 10;
/// A byte that goes by reference counts as one in this many, since it holds no space in the ring.
const REFERRED_BYTES_PER_EFFORT: u32 = 8;
/// After each so much the writer is told, so that it can refill the space.
const PUBLISH_EFFORT: u32 = 16 << 10;

pub(super) struct LocalResponder {
    pub ring: Reader,
    /// The PSN that the QP's own transport expects for as long as the ring lasts.
    pub first: Psn,
    /// How many requests have been carried out, and the most that will be.
    pub requests: u64,
    limit: u64,
    /// The acknowledgement that came with the last request.
    ack: Option<Psn>,
    /// How far an unfinished Write has got.
    cursor: Option<WriteCursor>,
    peer: Option<PeerMemory>,
    split: Split,
}

impl LocalResponder {
    pub fn new(ring: Reader, peer: Option<PeerMemory>, limit: u64) -> Box<Self> {
        Box::new(Self {
            first: ring.psn(),
            ring,
            requests: 0,
            limit,
            ack: None,
            cursor: None,
            peer,
            split: Split::default(),
        })
    }

    /// Carries out a batch of cells. It stops early, and returns a PSN, if the next acknowledges
    /// requests of ours: programs expect a request's completion before its reply.
    #[inline(always)]
    pub fn serve(
        &mut self,
        core: &mut Core,
        host: &QpHost,
        poll: &mut impl Poll,
    ) -> Result<Option<Psn>, Unusual> {
        let (keys, before) = (host.busy_keys(), self.requests);
        // The effort so far, and that at which the writer is next told.
        let (mut effort, mut publish_at) = (0, PUBLISH_EFFORT);
        let outcome = loop {
            let Some(descriptor) = self.ring.peek() else { break Ok(None) };
            if core.sq.completed() < core.sq.started()
                && self.ack.replace(descriptor.ack()) != Some(descriptor.ack())
            {
                break Ok(Some(descriptor.ack()));
            }
            // The first copy is compiled for payloads that lie in their cell.
            let plainly = if descriptor.len <= Descriptor::SHORT_LEN {
                self.carry_out_plainly(core, (host, keys), poll, descriptor)
            } else {
                self.ring.read_ahead(descriptor);
                self.carry_out_plainly(core, (host, keys), poll, descriptor)
            };
            if plainly.is_some() {
                effort += CELL_EFFORT + descriptor.len;
            } else {
                let Some(fragment) = self.carry_out_next(core, host, poll) else {
                    break Err(Unusual);
                };
                let (len, is_reference) = (fragment.len, fragment.is_reference);
                let more =
                    CELL_EFFORT + if is_reference { len / REFERRED_BYTES_PER_EFFORT } else { len };
                effort += more;
                // The next reference tells the writer of this one.
                publish_at += if is_reference { more } else { 0 };
            }
            if descriptor.is_of_stream() && !self.ring.keeps_distance()
                || poll.is_full()
                || effort >= BATCH_EFFORT
            {
                break Ok(None);
            } else if effort >= publish_at {
                self.ring.publish();
                publish_at = effort + PUBLISH_EFFORT;
            }
        };
        if effort > 0 {
            self.ring.publish();
            host.meter.count_promoted(Queue::Receive, self.requests - before);
        }
        outcome
    }

    /// Carries out the commonest requests by the shortest way: a whole request with nothing more,
    /// through a busy key. At anything else it returns `None`, and the request is still to do.
    #[inline(always)]
    fn carry_out_plainly(
        &mut self,
        core: &mut Core,
        (host, keys): (&QpHost, BusyKeys<'_>),
        poll: &mut impl Poll,
        descriptor: Descriptor,
    ) -> Option<()> {
        let fragment = self.ring.whole(descriptor).filter(|_| self.requests < self.limit)?;
        let len = descriptor.len;
        let psns = core.attr().path_mtu.packets(len);
        if descriptor.is_plain(Request::Send) {
            let data = self.ring.payload(&fragment);
            let wr_id = host.place_whole((core, keys), [(0, data)])?;
            self.ring.record(psns);
            self.advance(&fragment, psns);
            let delivery = delivery(core, Opcode::Receive, descriptor, Extra::None);
            host.complete_to(poll, Queue::Receive, core.receive_completion(host, wr_id, &delivery));
        } else if descriptor.is_plain(Request::Write)
            && core.serves().contains(Access::REMOTE_WRITE)
        {
            let (to, data) =
                (core.place(descriptor.remote, Access::REMOTE_WRITE), self.ring.payload(&fragment));
            // See `Link::record_response` for the order.
            let written = keys.write_announced(&to, data, || self.ring.record(psns));
            written.inspect_err(|_| self.ring.withdraw()).ok()?;
            self.ring.record(psns);
            self.advance(&fragment, psns);
            host.count(Queue::Receive, 1, len.into());
        } else {
            return self.fetch_plainly(core, (host, keys));
        }
        Some(())
    }

    /// The part of [`Self::carry_out_plainly`] for a Read, and all that is done for an atomic. The cell is
    /// read afresh, so that the caller's copy can stay in registers.
    #[inline(never)]
    fn fetch_plainly(&mut self, core: &Core, (host, keys): (&QpHost, BusyKeys<'_>)) -> Option<()> {
        let fragment = self.ring.whole(self.ring.peek()?)?;
        let descriptor = fragment.descriptor;
        if descriptor.is_plain(Request::Read) {
            admit(core, host, &fragment, Access::REMOTE_READ)?;
            let from = core.place(descriptor.remote, Access::REMOTE_READ);
            self.ring.respond(&fragment, |into| keys.read(&from, into)).ok()?;
            host.add(Counter::BytesServed, descriptor.len.into());
        } else if let Request::FetchAdd | Request::CompareSwap = descriptor.request() {
            self.atomic(core, (host, keys), &fragment)?;
        } else {
            return None;
        }
        self.advance(&fragment, core.attr().path_mtu.packets(descriptor.len));
        Some(())
    }

    #[inline(always)]
    fn advance(&mut self, fragment: &Fragment, psns: u32) {
        self.ring.advance(fragment, psns);
        self.requests += u64::from(fragment.is_last());
    }

    /// Carries out the next cell of a Send, a Write or a Read, and returns its fragment. `None` means that
    /// it is not the good case.
    #[cold]
    #[inline(never)]
    fn carry_out_next(
        &mut self,
        core: &mut Core,
        host: &QpHost,
        poll: &mut impl Poll,
    ) -> Option<Fragment> {
        let fragment = self.ring.fragment(self.ring.peek()?);
        (fragment.descriptor.len <= MAX_MESSAGE && self.requests < self.limit).then_some(())?;
        if let Some(completion) = self.carry_out(core, host, fragment)? {
            host.complete_to(poll, Queue::Receive, completion);
        }
        Some(fragment)
    }

    /// The fragment may end with a completion.
    #[inline(never)]
    fn carry_out(
        &mut self,
        core: &mut Core,
        host: &QpHost,
        fragment: Fragment,
    ) -> Option<Option<Completion>> {
        let descriptor = fragment.descriptor;
        let (len, extra) = (descriptor.len, descriptor.extra());
        let psns = core.attr().path_mtu.packets(len);
        let receives = match descriptor.request() {
            Request::Send => {
                self.send(core, host, &fragment, psns).map(|()| Some(Opcode::Receive))?
            }
            Request::Write | Request::Read if fragment.is_reference => {
                self.access_by_reference(core, host, &fragment).map(|()| None)?
            }
            Request::Write => {
                self.write(core, host, &fragment, psns)?;
                (extra != Extra::None).then_some(Opcode::ReceiveWriteImmediate)
            }
            Request::Read => self.read(core, host, fragment).map(|()| None)?,
            Request::FetchAdd | Request::CompareSwap => return None,
        };
        self.advance(&fragment, psns);
        let finish = |opcode| core.finish_receive(host, &delivery(core, opcode, descriptor, extra));
        Some(receives.filter(|_| fragment.is_last()).map(finish))
    }

    fn send(
        &mut self,
        core: &mut Core,
        host: &QpHost,
        fragment: &Fragment,
        psns: u32,
    ) -> Option<()> {
        core.claim_receive(host).then_some(())?;
        if fragment.is_reference {
            let mut reference = self.reference(core, host, fragment);
            let follow = |place: &Place, range: Range<usize>| {
                reference
                    .follow(place, range.start as u32..range.end as u32)
                    .ok_or(KeyError::Unknown)
            };
            core.fill_receive_with(host, (fragment.offset, fragment.len as usize), follow).ok()?;
        } else {
            core.fill_receive(host, fragment.offset, self.ring.payload(fragment)).ok()?;
        }
        if fragment.is_last() {
            if let Extra::Invalidate(key) = fragment.descriptor.extra() {
                host.invalidate(core.spec().pd, key).ok()?;
            }
            self.ring.record(psns);
        }
        Some(())
    }

    fn reference<'a>(
        &'a mut self,
        core: &'a Core,
        host: &'a QpHost,
        fragment: &Fragment,
    ) -> Reference<'a> {
        let (request, remote) = (fragment.descriptor.request(), self.ring.reference(fragment));
        Reference {
            ring: &mut self.ring,
            split: &mut self.split,
            peer: self.peer.as_ref(),
            core,
            host,
            request,
            remote,
            offset: fragment.offset,
        }
    }

    /// A fragment of a Write or Read. The last of a Write is never one of these.
    fn access_by_reference(
        &mut self,
        core: &Core,
        host: &QpHost,
        fragment: &Fragment,
    ) -> Option<()> {
        let Fragment { descriptor, offset, len, .. } = *fragment;
        let writes = descriptor.request() == Request::Write;
        let (_, needs) = rights(descriptor.request());
        let at = |offset: u32| Remote {
            addr: descriptor.remote.addr.wrapping_add(offset.into()),
            ..descriptor.remote
        };
        admit(core, host, fragment, needs)?;
        core.check_remote(host, at(offset), len, needs).ok()?;
        self.reference(core, host, fragment).follow(&core.place(at(offset), needs), 0..len)?;
        if writes {
            host.count(Queue::Receive, 0, len.into());
            self.cursor = Some(WriteCursor::new(at(offset + len)));
        }
        Some(())
    }

    fn write(
        &mut self,
        core: &mut Core,
        host: &QpHost,
        fragment: &Fragment,
        psns: u32,
    ) -> Option<()> {
        let (descriptor, is_last) = (&fragment.descriptor, fragment.is_last());
        admit(core, host, fragment, Access::REMOTE_WRITE)?;
        match descriptor.extra() {
            Extra::Immediate(_) if is_last => core.claim_receive(host).then_some(())?,
            Extra::Invalidate(_) => return None,
            _ => {}
        }
        let unfinished = self.cursor.filter(|_| fragment.offset > 0);
        let mut cursor = unfinished.unwrap_or(WriteCursor::new(descriptor.remote));
        // See `Link::record_response` for the order.
        if is_last && core.is_private(host, cursor.next(), fragment.len, Access::REMOTE_WRITE) {
            self.ring.record(psns);
        }
        let written = cursor.write(core, host, self.ring.payload(fragment), is_last);
        written.inspect_err(|_| self.ring.withdraw()).ok()?;
        if is_last {
            self.ring.record(psns);
        } else {
            self.cursor = Some(cursor);
        }
        Some(())
    }

    fn read(&mut self, core: &Core, host: &QpHost, fragment: Fragment) -> Option<()> {
        admit(core, host, &fragment, Access::REMOTE_READ)?;
        let Remote { addr, rkey } = fragment.descriptor.remote;
        let at = Remote { addr: addr.wrapping_add(fragment.offset.into()), rkey };
        self.ring.respond(&fragment, |into| core.serve_read(host, at, into)).ok()
    }

    #[inline(always)]
    fn atomic(
        &mut self,
        core: &Core,
        (host, keys): (&QpHost, BusyKeys<'_>),
        fragment: &Fragment,
    ) -> Option<u64> {
        let op = fragment.descriptor.atomic(self.ring.payload(fragment))?;
        admit(core, host, fragment, Access::REMOTE_ATOMIC)?;
        let request = (fragment.descriptor.remote, op);
        let mut record = |original| self.record_atomic(fragment, original);
        let by_busy_key = core.attempt_recorded_atomic(&keys, request, &mut record).ok().flatten();
        by_busy_key.or_else(|| core.serve_recorded_atomic(host, request, record).ok())
    }

    #[inline(always)]
    fn record_atomic(&mut self, fragment: &Fragment, original: Option<u64>) {
        let Some(original) = original.map(u64::to_ne_bytes) else { return self.ring.withdraw() };
        let Ok(()) = self.ring.respond(fragment, |mut into| {
            into.slice(0..original.len()).copy_from(&original);
            Ok::<(), Infallible>(())
        });
        self.ring.record(1);
    }
}

#[inline(always)]
fn delivery(core: &Core, opcode: Opcode, descriptor: Descriptor, extra: Extra) -> Delivery {
    let (solicited, src_qp) = (descriptor.is_solicited(), core.attr().dest_qp);
    Delivery { opcode, len: descriptor.len, extra, solicited, src_qp, network: None }
}

/// The checks of a one-sided request as a whole. A single fragment's key is checked as it is used.
#[inline(always)]
fn admit(core: &Core, host: &QpHost, fragment: &Fragment, needs: Access) -> Option<()> {
    let Descriptor { remote, len, .. } = fragment.descriptor;
    core.serves().contains(needs).then_some(())?;
    if fragment.offset == 0 && !fragment.is_last() {
        core.check_remote(host, remote, len, needs).ok()?;
    }
    Some(())
}
