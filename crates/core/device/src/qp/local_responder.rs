//! The receiving half of the local transport: carrying out the cells of the peer's ring.
//!
//! It handles only the good case. At anything else it leaves the request as if it had never come,
//! and the requester sends that again as packets.

use softverbs_proto::verbs::{
    Access, Core, Delivery, MAX_MESSAGE, Memory, Opcode, Queue, Remote, WriteCursor,
};
use softverbs_ring::{Descriptor, Fragment, Reader, Request};
use softverbs_wire::Psn;
use softverbs_wire::roce::Extra;

use super::host::{CompletionSink, QpHost};
use super::local_requester::Unusual;

/// How much to read before the caller gets control back.
const BATCH_CELLS: u32 = 64;
const BATCH_BYTES: u32 = 128 << 10;
/// After this much the writer is told at once, so that it can refill the space.
const PUBLISH_BYTES: u32 = 16 << 10;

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
}

impl LocalResponder {
    pub fn new(ring: Reader, limit: u64) -> Box<Self> {
        Box::new(Self { first: ring.psn(), ring, requests: 0, limit, ack: None, cursor: None })
    }

    /// Carries out a batch of cells. It stops early, and returns a PSN, if the next acknowledges
    /// requests of ours: programs expect a request's completion before its reply.
    #[inline(always)]
    pub fn serve(
        &mut self,
        core: &mut Core,
        sink: &mut CompletionSink<'_, '_>,
    ) -> Result<Option<Psn>, Unusual> {
        let (mut cells, mut bytes, mut in_stream, mut ack) = (0, 0, false, None);
        while cells < BATCH_CELLS && bytes < BATCH_BYTES && !sink.is_full() {
            let Some(descriptor) = self.ring.peek() else {
                if in_stream {
                    self.ring.rest();
                }
                break;
            };
            if core.sq.completed() < core.sq.started()
                && self.ack.replace(descriptor.ack()) != Some(descriptor.ack())
            {
                ack = Some(descriptor.ack());
                break;
            }
            let len = match self.ring.whole(descriptor) {
                Some(whole) => self.carry_out(core, sink, whole),
                None => self.carry_out_part(core, sink, descriptor),
            };
            let before = bytes;
            bytes += len.ok_or(Unusual)?;
            if bytes / PUBLISH_BYTES > before / PUBLISH_BYTES {
                self.ring.publish();
            }
            (cells, in_stream) = (cells + 1, descriptor.is_of_stream());
        }
        if cells > 0 {
            self.ring.publish();
        }
        Ok(ack)
    }

    /// A second copy of [`Self::carry_out`], so that the first is compiled for whole messages.
    #[inline(never)]
    fn carry_out_part(
        &mut self,
        core: &mut Core,
        sink: &mut CompletionSink<'_, '_>,
        descriptor: Descriptor,
    ) -> Option<u32> {
        let part = self.ring.fragment(descriptor);
        (part.descriptor.len <= MAX_MESSAGE).then(|| self.carry_out(core, sink, part))?
    }

    /// Returns the fragment's length, or `None` if it is not the good case.
    #[inline(always)]
    fn carry_out(
        &mut self,
        core: &mut Core,
        sink: &mut CompletionSink<'_, '_>,
        fragment: Fragment,
    ) -> Option<u32> {
        let (host, descriptor) = (sink.host, fragment.descriptor);
        let (len, extra) = (descriptor.len, descriptor.extra());
        let psns = core.attr().path_mtu.packets(len);
        let receives = match descriptor.request().filter(|_| self.requests < self.limit)? {
            Request::Send => {
                self.send(core, host, &fragment, psns).map(|()| Some(Opcode::Receive))?
            }
            Request::Write => {
                self.write(core, host, &fragment, psns)?;
                (extra != Extra::None).then_some(Opcode::ReceiveWriteImmediate)
            }
            Request::Read => self.read(core, host, fragment).map(|()| None)?,
            Request::FetchAdd | Request::CompareSwap => {
                self.atomic(core, host, fragment).map(|()| None)?
            }
        };
        self.ring.advance(&fragment, psns);
        if fragment.is_last() {
            self.requests += 1;
            host.meter.count_promoted(Queue::Receive, 1);
            if let Some(opcode) = receives {
                let (solicited, src_qp) = (descriptor.is_solicited(), core.attr().dest_qp);
                let delivery = Delivery { opcode, len, extra, solicited, src_qp, network: None };
                sink.add(Queue::Receive, &core.finish_receive(host, &delivery));
            }
        }
        Some(fragment.len)
    }

    #[inline(always)]
    fn send(&self, core: &mut Core, host: &QpHost, fragment: &Fragment, psns: u32) -> Option<()> {
        core.claim_receive(host).then_some(())?;
        core.fill_receive(host, fragment.offset, self.ring.payload(fragment)).ok()?;
        if fragment.is_last() {
            if let Extra::Invalidate(key) = fragment.descriptor.extra() {
                host.invalidate(core.spec().pd, key).ok()?;
            }
            self.ring.record(psns);
        }
        Some(())
    }

    #[inline(always)]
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

    #[inline(never)]
    fn read(&mut self, core: &Core, host: &QpHost, fragment: Fragment) -> Option<()> {
        admit(core, host, &fragment, Access::REMOTE_READ)?;
        let Remote { addr, rkey } = fragment.descriptor.remote;
        let at = Remote { addr: addr.wrapping_add(fragment.offset.into()), rkey };
        core.serve_read(host, at, self.ring.response(&fragment)).ok()
    }

    #[inline(never)]
    fn atomic(&mut self, core: &Core, host: &QpHost, fragment: Fragment) -> Option<()> {
        let op = fragment.descriptor.atomic(self.ring.payload(&fragment))?;
        admit(core, host, &fragment, Access::REMOTE_ATOMIC)?;
        let record = |original: Option<u64>| {
            let Some(original) = original.map(u64::to_ne_bytes) else {
                return self.ring.withdraw();
            };
            self.ring.response(&fragment).slice(0..original.len()).copy_from(&original);
            self.ring.record(1);
        };
        core.serve_recorded_atomic(host, (fragment.descriptor.remote, op), record).ok().map(drop)
    }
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
