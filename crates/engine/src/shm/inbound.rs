//! A peer's ring to us. Everything in it is untrusted.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};

use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};
use softverbs_proto::ib::Packet;
use softverbs_proto::verbs::{Discard, QpType};
use softverbs_wire::roce::{Envelope, Header, Service};
use softverbs_wire::{Mtu, Qpn};

use super::Slot;
use super::direct::Access;
use super::fabric::Fabric;
use super::record::Head;
use super::ring::{Attention, Corrupt, Reader, Record, Ring};
use crate::mad::{self, MadPath, Notice};
use crate::node::Node;
use crate::os::mapping::Mapping;
use crate::os::unix::{self, Credentials};
use crate::os::{lock, try_lock};
use crate::progress::{Wake, Watch};
use crate::qp::QpShared;

/// How much to read before the caller gets control back, and the peer its ACK.
const BATCH_RECORDS: u32 = 64;
const BATCH_BYTES: usize = 128 << 10;
/// After a payload as long as this the writer is told at once, so that it can refill the space.
const RELEASE_BYTES: usize = 4096;

pub(super) struct Inbound {
    pub slot: Slot,
    pub peer: Credentials,
    pub socket: Watch,
    fabric: Weak<Fabric>,
    ring: Mapping<Ring>,
    reader: Mutex<Reader>,
    /// The reader's count, for looking without the lock.
    next: AtomicU32,
    /// Present if the peer was granted the direct route. Held while revoking.
    revoking: Option<Mutex<()>>,
}

/// One pass over the ring.
struct Batch<'a> {
    inbound: &'a Inbound,
    node: &'a Node,
    reader: &'a mut Reader,
    records: u32,
    bytes: usize,
    corrupt: bool,
}

impl Inbound {
    pub fn new(
        fabric: &Arc<Fabric>,
        slot: Slot,
        peer: Credentials,
        socket: Watch,
        ring: Mapping<Ring>,
        direct: bool,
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
            revoking: direct.then(Mutex::default),
        }
    }

    #[inline]
    pub fn has_records(&self) -> bool {
        self.ring.has(self.next.load(Relaxed))
    }

    pub fn set_attention(&self, attention: Attention) {
        self.ring.set_attention(attention);
    }

    pub fn revoke(&self, concerns: impl Fn(Access) -> bool) {
        if let Some(revoking) = &self.revoking {
            let _alone = lock(revoking);
            self.ring.accesses.revoke(self.peer.pid, concerns);
        }
    }

    /// Acts on a batch of records, unless another thread is doing so. Returns whether it did.
    #[inline]
    pub fn poll(&self, node: &Node) -> bool {
        self.has_records()
            && try_lock(&self.reader).is_some_and(|mut reader| self.read_batch(node, &mut reader))
    }

    /// Acts on all that the ring holds now, however fast more comes.
    pub fn drain(&self, node: &Node) {
        let mut reader = lock(&self.reader);
        let first = reader.read();
        while reader.read().wrapping_sub(first) < Ring::CAPACITY
            && self.read_batch(node, &mut reader)
        {}
    }

    fn read_batch(&self, node: &Node, reader: &mut Reader) -> bool {
        let mut batch = Batch { inbound: self, node, reader, records: 0, bytes: 0, corrupt: false };
        let mut next = batch.peek();
        while let Some((record, head)) = next {
            next = batch.dispatch(record, head);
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

type Parsed<'a> = (Record<'a>, Result<Head, Discard>);

impl<'a> Batch<'a> {
    #[inline]
    fn peek(&mut self) -> Option<Parsed<'a>> {
        if self.records >= BATCH_RECORDS || self.bytes >= BATCH_BYTES {
            return None;
        }
        let record = self.reader.peek(&self.inbound.ring).unwrap_or_else(|Corrupt| {
            self.corrupt = true;
            None
        })?;
        let head = Head::parse(record.head());
        Some((record, head))
    }

    /// Finishes with `record`, and returns the next.
    #[inline]
    fn advance(&mut self, record: &Record<'_>) -> Option<Parsed<'a>> {
        self.reader.advance(record);
        self.records += 1;
        self.bytes += record.payload.len();
        if record.payload.len() >= RELEASE_BYTES {
            self.inbound.release(self.reader);
        }
        self.peek()
    }

    /// Acts on one or more records, and returns the next.
    #[inline]
    fn dispatch(&mut self, record: Record<'a>, head: Result<Head, Discard>) -> Option<Parsed<'a>> {
        let node = self.node;
        let outcome = match head {
            Ok(Head::Packet { source, header, .. }) => match node.qps.get(header.dest_qp) {
                Some(qp) => return self.packets(&qp, (record, head)),
                None => {
                    self.refuse(source, &header);
                    Err(Discard::NoSuchQp)
                }
            },
            Ok(Head::Datagram { envelope, header }) => {
                self.capture(|| envelope, &header, Mtu::B4096, record.payload);
                let packet = Packet {
                    header,
                    payload: record.payload,
                    burst_mtu: None,
                    envelope: Some(&envelope),
                };
                node.qps.get(header.dest_qp).ok_or(Discard::NoSuchQp).and_then(|qp| {
                    qp.enter(|transport, cx| match cx.core.spec().kind {
                        QpType::Ud => {
                            qp.meter.switch_to(crate::Carrier::Ring);
                            transport.receive(cx, &packet)
                        }
                        _ => Err(Discard::BadOpcode),
                    })
                })
            }
            Ok(Head::Mad { source, destination }) => {
                record.payload.try_into().map_or(Err(Discard::Malformed), |mad| {
                    mad::capture(node, Some(self.inbound.slot), (source, destination), &mad);
                    let path = MadPath { local: destination, remote: source };
                    node.notify_agent(Notice::Mad {
                        from: Some(self.inbound.slot),
                        path,
                        mad: Box::new(mad),
                    });
                    Ok(())
                })
            }
            Ok(Head::Refused { requester }) => {
                self.note_refusal(requester);
                Ok(())
            }
            Err(reason) => Err(reason),
        };
        if let Err(reason) = outcome {
            node.counters.discard(reason);
        }
        self.advance(&record)
    }

    /// Acts on a run of packets for one QP under one lock, and answers them with one ACK.
    #[inline]
    fn packets(&mut self, qp: &QpShared, first: Parsed<'a>) -> Option<Parsed<'a>> {
        qp.enter(|transport, cx| {
            let mut next = Some(first);
            while let Some((record, Ok(Head::Packet { source, mtu, header }))) = &next
                && header.dest_qp == qp.qpn
            {
                let route = cx.link.local();
                let envelope = || {
                    route.as_ref().map_or_else(Envelope::default, |route| route.reverse_envelope())
                };
                self.capture(envelope, header, *mtu, record.payload);
                let peer = route.map(|route| route.peer());
                let outcome = if peer.and_then(Slot::of_qp) == Some(self.inbound.slot) {
                    let packet = Packet {
                        header: *header,
                        payload: record.payload,
                        burst_mtu: Some(*mtu),
                        envelope: None,
                    };
                    transport.receive(cx, &packet)
                } else if cx.core.state().receives() {
                    Err(Discard::WrongPath)
                } else {
                    Err(Discard::QpState)
                };
                match outcome {
                    Ok(()) if peer == Some(*source) => {}
                    // It was carried out, but the answer goes to another QP than the one that asked.
                    Ok(()) => self.refuse(*source, header),
                    Err(reason @ Discard::BehindRnr) => self.node.counters.discard(reason),
                    Err(reason) => {
                        if let (Discard::UnexpectedResponse, Some(route)) =
                            (reason, cx.link.local())
                        {
                            route.note_refusal();
                        }
                        self.refuse(*source, header);
                        self.node.counters.discard(reason);
                    }
                }
                next = self.advance(record);
            }
            transport.acknowledge(cx);
            next
        })
    }

    #[inline]
    fn capture(
        &self,
        envelope: impl FnOnce() -> Envelope,
        header: &Header,
        mtu: Mtu,
        payload: &[u8],
    ) {
        if let Some(capture) = self.node.capture_from(Some(self.inbound.slot)) {
            capture.write_burst(&envelope(), header, mtu, payload);
        }
    }

    /// Tells the requester that no answer will come, since it never gives up on a live peer otherwise.
    #[cold]
    fn refuse(&self, requester: Qpn, header: &Header) {
        let awaits_answer = header.service == Service::Rc && !header.body.is_response();
        if awaits_answer
            && let Some(outbound) =
                self.node.fabric().and_then(|fabric| fabric.known_outbound(self.inbound.slot))
        {
            outbound.send_urgent(&Head::Refused { requester }, &[]);
        }
    }

    #[cold]
    fn note_refusal(&self, requester: Qpn) {
        let Some(qp) = self.node.qps.get(requester) else { return };
        qp.enter(|_, cx| {
            if let Some(route) =
                cx.link.local().filter(|route| Slot::of_qp(route.peer()) == Some(self.inbound.slot))
            {
                route.note_refusal();
            }
        });
    }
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
