//! A peer's ring to us. Everything in it is untrusted.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, Weak};

use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};
use softverbs_proto::ib::{Context, Packet, Transport};
use softverbs_proto::verbs::{Core, Discard, QpType};
use softverbs_volatile::VolatileSlice;
use softverbs_wire::roce::{Envelope, Header};
use softverbs_wire::{Mtu, Qpn};

use super::fabric::Fabric;
use super::record::{self, Head};
use super::ring::{Attention, Corrupt, Reader, Record, Ring};
use super::{LocalRoute, Slot};
use crate::explain::{Cause, Diagnosis, Note, Subject, Symptom};
use crate::fault;
use crate::mad::{self, MadPath, Notice};
use crate::node::Node;
use crate::os::mapping::Mapping;
use crate::os::unix::{self, Credentials};
use crate::os::{self, lock};
use crate::pending::Response;
use crate::progress::{Contention, Wake, Watch};
use crate::qp::{self, QpLink, QpShared, Route};

/// How much to read before the caller gets control back, and the peer its ACK.
const BATCH_RECORDS: u32 = 64;
const BATCH_BYTES: usize = 128 << 10;
/// After a payload as long as this the writer is told at once, so that it can refill the space.
const RELEASE_BYTES: usize = 4096;
/// How long a reader that has caught up with a stream leaves the ring alone.
const REST_NANOS: u64 = 1500;

pub(super) struct Inbound {
    pub slot: Slot,
    pub peer: Credentials,
    pub socket: Watch,
    fabric: Weak<Fabric>,
    pub ring: Mapping<Ring>,
    reader: Mutex<Reader>,
    /// The reader's count, for looking without the lock.
    next: AtomicU32,
    /// The end of such a rest, or 0.
    rests_until: AtomicU64,
}

/// One pass over the ring.
struct Batch<'a> {
    inbound: &'a Inbound,
    node: &'a Node,
    reader: &'a mut Reader,
    records: u32,
    bytes: usize,
    in_stream: bool,
    corrupt: bool,
}

impl Inbound {
    pub fn new(
        fabric: &Arc<Fabric>,
        slot: Slot,
        peer: Credentials,
        socket: Watch,
        ring: Mapping<Ring>,
    ) -> Self {
        let (reader, next) = Default::default();
        Self {
            slot,
            peer,
            socket,
            fabric: Arc::downgrade(fabric),
            ring,
            reader,
            next,
            rests_until: AtomicU64::new(0),
        }
    }

    #[inline]
    pub fn has_records(&self) -> bool {
        self.ring.has(self.next.load(Relaxed))
    }

    pub fn set_attention(&self, attention: Attention) {
        self.ring.set_attention(attention);
    }

    /// Has the writer give up the direct route, and let go of our memory.
    pub fn withdraw_trust(&self) {
        self.ring.accesses.withdraw();
        let _ = unix::send(&self.socket, &[0], &[]);
    }

    /// Acts on a batch of records. Returns whether there were any.
    #[inline]
    pub fn poll(&self, node: &Node, contention: Contention) -> bool {
        !self.rests(contention)
            && self.has_records()
            && contention
                .lock(&self.reader)
                .is_some_and(|mut reader| self.read_batch(node, &mut reader))
    }

    /// A caller that will not be back waits for the rest to end.
    #[inline]
    fn rests(&self, contention: Contention) -> bool {
        let until = self.rests_until.load(Relaxed);
        if until != 0 {
            while os::now().as_nanos() < until {
                if contention == Contention::GiveWay {
                    return true;
                }
            }
            self.rests_until.store(0, Relaxed);
        }
        false
    }

    /// Acts on all that the ring holds now, however fast more comes.
    pub fn drain(&self, node: &Node) {
        let has_left_responses = !self.ring.pending.is_empty() && unix::has_hung_up(&self.socket);
        self.drain_with(node, has_left_responses);
    }

    /// Acts on all that a writer that has ended has sent, and on the responses that it still owed.
    pub fn drain_ended(&self, node: &Node) {
        self.drain_with(node, true);
    }

    fn drain_with(&self, node: &Node, takes_pending: bool) {
        let mut reader = lock(&self.reader);
        let first = reader.read();
        while reader.read().wrapping_sub(first) < Ring::CAPACITY
            && self.read_batch(node, &mut reader)
        {}
        if takes_pending {
            self.ring.pending.drain().into_iter().for_each(|it| self.take_response(node, &it));
        }
    }

    #[cold]
    fn take_response(&self, node: &Node, &Response { responder, header, .. }: &Response<0>) {
        let is_writers = Slot::of_qp(responder) == Some(self.slot);
        let Some(qp) = node.qps.get(header.dest_qp).filter(|_| is_writers) else { return };
        qp.enter(|transport, cx| {
            if cx.link.local().is_some_and(|route| route.peer() == responder) {
                // The ring may have brought the same response, so a refusal is not counted.
                let packet = Packet {
                    header,
                    payload: [].as_slice().into(),
                    burst_mtu: None,
                    envelope: None,
                };
                let _ = fault::receive(transport, cx, &packet);
            }
        });
    }

    fn read_batch(&self, node: &Node, reader: &mut Reader) -> bool {
        let mut batch = Batch {
            inbound: self,
            node,
            reader,
            records: 0,
            bytes: 0,
            in_stream: false,
            corrupt: false,
        };
        while let Some(record) = batch.peek() {
            batch.dispatch(&record);
        }
        if batch.in_stream && batch.records < BATCH_RECORDS && batch.bytes < RELEASE_BYTES {
            self.rests_until.store(os::now().as_nanos() + REST_NANOS, Relaxed);
        }
        let (records, corrupt) = (batch.records, batch.corrupt);
        self.release(reader);
        if corrupt {
            node.counters.discard(Discard::Malformed);
            // The hang-up brings the progress thread, which removes the ring.
            let _ = rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Both);
        }
        records > 0
    }

    #[inline]
    fn release(&self, reader: &Reader) {
        self.next.store(reader.read(), Relaxed);
        reader.release(&self.ring);
        if self.ring.must_wake_writer() {
            let _ = unix::send(&self.socket, &[0], &[]);
        }
    }
}

impl<'a> Batch<'a> {
    #[inline(always)]
    fn peek(&mut self) -> Option<Record<'a>> {
        if self.records >= BATCH_RECORDS || self.bytes >= BATCH_BYTES {
            return None;
        }
        self.reader.peek(&self.inbound.ring).unwrap_or_else(|Corrupt| {
            self.corrupt = true;
            None
        })
    }

    /// Finishes with `record`, counting it if it was dropped.
    #[inline(always)]
    fn finish(&mut self, record: &Record<'_>, outcome: Result<(), Discard>) {
        if let Err(reason) = outcome {
            self.node.counters.discard(reason);
        }
        self.reader.advance(record);
        self.records += 1;
        self.in_stream = record.is_of_stream;
        self.bytes += record.payload.len();
        if record.payload.len() >= RELEASE_BYTES {
            self.inbound.release(self.reader);
        }
    }

    /// Acts on `record`, and on any packets for the same QP that follow it.
    #[inline(always)]
    fn dispatch(&mut self, record: &Record<'a>) {
        match record::connected_destination(record.head()).and_then(|qpn| self.node.qps.get(qpn)) {
            Some(qp) => self.packets(&qp, record),
            None => {
                let outcome = self.other(record);
                self.finish(record, outcome);
            }
        }
    }

    /// Acts on a run of packets under one lock, and answers them with one ACK.
    #[inline(always)]
    fn packets(&mut self, qp: &QpShared, first: &Record<'a>) {
        qp.enter(|transport, cx| {
            let (mut record, mut later) = (first, None);
            loop {
                let outcome = self.packet(transport, cx, record);
                self.finish(record, outcome);
                let is_ours =
                    |next: &Record<'_>| record::connected_destination(next.head()) == Some(qp.qpn);
                let Some(next) = self.peek().filter(is_ours) else { break };
                record = later.insert(next);
            }
            transport.acknowledge(cx);
        });
    }

    #[inline(always)]
    fn packet(
        &self,
        transport: &mut Transport,
        cx: &mut Context<'_, QpShared, QpLink<'_>>,
        record: &Record<'_>,
    ) -> Result<(), Discard> {
        let Head::Packet { source, mtu, path, header } = Head::parse(record.head())? else {
            return Err(Discard::Malformed);
        };
        let packet =
            Packet { header, payload: record.payload, burst_mtu: Some(mtu), envelope: None };
        let route = cx.link.local();
        let envelope =
            || route.as_ref().map_or_else(Envelope::default, |route| route.reverse_envelope());
        self.capture(envelope, &packet.header, mtu, record.payload);
        let on_path = route.is_some_and(|route| {
            route.note_packet();
            route.brought(self.inbound.slot, path)
        });
        let outcome = if on_path {
            fault::receive(transport, cx, &packet)
        } else {
            self.off_path(transport, cx, &packet, path)
        };
        match outcome {
            Ok(()) if cx.core.attr().dest_qp == source => {}
            Err(Discard::BehindRnr) => {}
            Err(Discard::UnexpectedResponse) => {
                cx.link.local().into_iter().for_each(LocalRoute::note_refusal)
            }
            // Either it was dropped, or its answer goes to another QP than the one that asked.
            _ => self.refuse(source, &packet.header, cause_of(outcome, cx.core, source)),
        }
        outcome
    }

    /// Acts on a packet whose addresses, as `tag` gives them, are not those of the QP's route.
    #[inline(never)]
    fn off_path(
        &self,
        transport: &mut Transport,
        cx: &mut Context<'_, QpShared, QpLink<'_>>,
        packet: &Packet<'_>,
        tag: u16,
    ) -> Result<(), Discard> {
        let slot = self.inbound.slot;
        let by_alternate =
            matches!(cx.link.alternate(), Route::Local(route) if route.brought(slot, tag));
        if !by_alternate && cx.link.local().is_some_and(|route| route.tolerates(slot, tag)) {
            fault::receive(transport, cx, packet)
        } else if cx.core.state().receives() {
            qp::receive_off_path(transport, cx, packet, by_alternate)
        } else {
            Err(Discard::QpState)
        }
    }

    /// Acts on a record that is not for a connected QP of ours.
    fn other(&self, record: &Record<'_>) -> Result<(), Discard> {
        let node = self.node;
        match Head::parse(record.head())? {
            Head::Packet { source, header, .. } => {
                self.refuse(source, &header, Some(Cause::NoSuchQp));
                Err(Discard::NoSuchQp)
            }
            Head::Datagram { envelope, header } => {
                self.capture(|| envelope, &header, Mtu::B4096, record.payload);
                let packet = Packet {
                    header,
                    payload: record.payload,
                    burst_mtu: None,
                    envelope: Some(&envelope),
                };
                if envelope.destination.ip().is_multicast() {
                    return node.groups.deliver(node, &packet, crate::Carrier::Ring);
                }
                let Some(qp) = node.qps.get(header.dest_qp) else {
                    let subject = Subject::Qp(header.dest_qp);
                    node.explain(&Diagnosis::new(subject, Symptom::Dropped, Cause::NoSuchQp));
                    return Err(Discard::NoSuchQp);
                };
                qp.enter(|transport, cx| match cx.core.spec().kind {
                    QpType::Ud if cx.link.is_down() => Err(Discard::PortDown),
                    QpType::Ud => {
                        qp.meter.switch_to(crate::Carrier::Ring);
                        fault::receive(transport, cx, &packet)
                    }
                    _ => Err(Discard::BadOpcode),
                })
            }
            Head::Mad { source, destination } => {
                let mad = Box::try_from(record.payload.to_vec()).map_err(|_| Discard::Malformed)?;
                let from = Some(self.inbound.slot);
                mad::capture(node, from, (source, destination), &mad);
                node.notify_agent(Notice::Mad {
                    from,
                    path: MadPath { local: destination, remote: source },
                    mad,
                });
                Ok(())
            }
            Head::Refused { requester } => {
                self.with_route(requester, |_, route| route.note_refusal());
                Ok(())
            }
            Head::Struck { requester } => {
                self.with_route(requester, |qp, _| qp.note_injected_loss());
                Ok(())
            }
            Head::MadStruck { connection } => {
                node.notify_agent(Notice::Struck(connection));
                Ok(())
            }
            Head::Note { to } => {
                let payload = record.payload.to_vec();
                let (&from, note) = payload.split_first_chunk().ok_or(Discard::Malformed)?;
                let note = note.try_into().ok().and_then(Note::parse).ok_or(Discard::Malformed)?;
                self.pass_note(Qpn::new(u32::from_ne_bytes(from)), to, note);
                Ok(())
            }
        }
    }

    #[inline]
    fn capture(
        &self,
        envelope: impl FnOnce() -> Envelope,
        header: &Header,
        mtu: Mtu,
        payload: VolatileSlice<'_>,
    ) {
        if let Some(capture) = self.node.capture_from(Some(self.inbound.slot)) {
            capture.write_burst(&envelope(), header, mtu, payload);
        }
    }

    /// Tells the requester that no answer will come, since it never gives up on a live peer otherwise.
    #[cold]
    fn refuse(&self, requester: Qpn, header: &Header, cause: Option<Cause>) {
        let awaits_answer = header.service.is_reliable() && !header.body.is_response();
        if awaits_answer
            && let Some(outbound) =
                self.node.fabric().and_then(|fabric| fabric.known_outbound(self.inbound.slot))
        {
            cause.inspect(|&cause| {
                outbound.tell((header.dest_qp, requester), &Note::Dropped(cause))
            });
            outbound.send_urgent(&Head::Refused { requester }, &[]);
        }
    }

    #[cold]
    fn pass_note(&self, from: Qpn, to: Qpn, note: Note) {
        let Some(qp) =
            self.node.qps.get(to).filter(|_| Slot::of_qp(from) == Some(self.inbound.slot))
        else {
            return;
        };
        qp.enter(|_, cx| {
            let is_peer =
                |route: &mut LocalRoute| route.peer() == from && route.trusted_pid().is_some();
            if cx.link.local().is_some_and(is_peer) {
                qp.hear(cx.core, note).inspect(|answer| cx.link.tell(answer));
            }
        });
    }

    /// Runs `call` on the locked QP, if it is connected to this ring's writer.
    #[cold]
    fn with_route(&self, requester: Qpn, call: impl FnOnce(&QpShared, &mut LocalRoute)) {
        let Some(qp) = self.node.qps.get(requester) else { return };
        qp.enter(|_, cx| {
            if let Some(route) =
                cx.link.local().filter(|route| Slot::of_qp(route.peer()) == Some(self.inbound.slot))
            {
                call(&qp, route);
            }
        });
    }
}

/// Why a request from `source` gets no answer. A wrong PSN shows in the NAK.
#[cold]
fn cause_of(outcome: Result<(), Discard>, core: &Core, source: Qpn) -> Option<Cause> {
    let (state, connected_to) = (core.state(), core.attr().dest_qp);
    Some(match outcome {
        _ if !state.receives() => Cause::NotReady { state },
        _ if core.spec().kind == QpType::Ud => Cause::OtherService,
        _ if connected_to != source => Cause::OtherPeer { connected_to },
        Err(Discard::BadOpcode) => Cause::OtherService,
        Err(Discard::WrongPath) => Cause::OtherPath,
        Err(Discard::PortDown) => Cause::PathDown,
        _ => return None,
    })
}

impl Wake for Inbound {
    /// The doorbell has rung, or the peer is gone.
    fn on_ready(self: Arc<Self>) {
        let Some((fabric, node)) =
            self.fabric.upgrade().and_then(|fabric| fabric.node().map(|node| (fabric, node)))
        else {
            return;
        };
        match recv(&self.socket, &mut [0], RecvFlags::DONTWAIT) {
            Ok((1.., _)) | Err(Errno::AGAIN | Errno::INTR) => {}
            _ => fabric.remove_inbound(&node, &self),
        }
    }
}
