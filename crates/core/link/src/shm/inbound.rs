//! A peer's ring to us. Everything in it is untrusted.

use std::collections::HashMap;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::RecvFlags;
use softverbs_os::mapping::Mapping;
use softverbs_os::unix::{self, Credentials};
use softverbs_os::{self as os, Fd, lock};
use softverbs_port::mad::MadPath;
use softverbs_port::pending::Response;
use softverbs_proto::cm::Slot;
use softverbs_proto::explain::{Cause, Note};
use softverbs_proto::ib::Packet;
use softverbs_proto::verbs::Discard;
use softverbs_ring::Rest;
use softverbs_ring::{Peer, RingIndex, Rings, Signal};
use softverbs_volatile::VolatileSlice;
use softverbs_wire::roce::{Envelope, Header};
use softverbs_wire::{Mtu, Qpn};

use super::fabric::Fabric;
use super::receiver::{Message, Receiver};
use super::record::{self, Head};
use super::ring::{Corrupt, Reader, ReaderState, Record, Ring};
use crate::agent::Notice;
use crate::environment::Environment;
use crate::progress::{Contention, Wake, Watch};

/// How much to read before the caller gets control back, and the peer its ACK.
const BATCH_RECORDS: u32 = 64;
const BATCH_BYTES: usize = 128 << 10;
/// After a payload as long as this the writer is told at once, so that it can refill the space.
const RELEASE_BYTES: usize = 4096;
/// How long a reader that has caught up with a stream leaves the ring alone.
const REST: Duration = Duration::from_nanos(1500);

pub(super) struct Inbound {
    pub slot: Slot,
    pub peer: Credentials,
    pub socket: Watch,
    fabric: Weak<Fabric>,
    env: Arc<Environment>,
    receiver: Arc<dyn Receiver>,
    pub ring: Mapping<Ring>,
    reader: Mutex<Reader>,
    /// The reader's count, for looking without the lock. Whoever sees it also sees the ends that
    /// those records' doorbells have had watched.
    next: AtomicU32,
    rest: Rest,
    qp_rings: OnceLock<Rings>,
    /// The QP to which each of those was last offered.
    offered: Mutex<HashMap<RingIndex, Qpn>>,
}

/// One pass over the ring.
struct Pass<'a> {
    inbound: &'a Inbound,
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
            env: Arc::clone(&fabric.env),
            receiver: Arc::clone(&fabric.receiver),
            ring,
            reader,
            next,
            rest: Rest::default(),
            qp_rings: OnceLock::new(),
            offered: Mutex::default(),
        }
    }

    #[inline]
    pub fn has_records(&self) -> bool {
        self.ring.has(self.next.load(Acquire))
    }

    #[inline]
    pub fn prefetch(&self) {
        self.ring.prefetch(self.next.load(Acquire));
    }

    pub fn set_reader_state(&self, reader_state: ReaderState) {
        self.ring.set_reader_state(reader_state);
    }

    /// Has the writer give up the direct route, and let go of our memory.
    pub fn withdraw_trust(&self) {
        self.ring.accesses.withdraw();
        let _ = unix::send(&self.socket, &[0], &[]);
    }

    /// Acts on a batch of records. Returns whether there were any.
    #[inline(always)]
    pub fn poll(&self, contention: Contention) -> bool {
        match contention {
            Contention::GiveWay if self.rest.lasts() => return false,
            Contention::GiveWay => {}
            Contention::Wait => self.rest.await_end(),
        }
        self.has_records() && self.read(contention)
    }

    #[inline(never)]
    fn read(&self, contention: Contention) -> bool {
        contention.lock(&self.reader).is_some_and(|mut reader| self.read_batch(&mut reader))
    }

    /// Acts on all that the ring holds now, however fast more comes.
    pub fn drain(&self) {
        let has_left_responses = !self.ring.pending.is_empty() && unix::has_hung_up(&self.socket);
        self.drain_with(has_left_responses);
    }

    /// Acts on all that a writer that has ended has sent, and on the responses that it still owed.
    pub fn drain_ended(&self) {
        self.drain_with(true);
        self.close_qp_rings();
    }

    fn drain_with(&self, takes_pending: bool) {
        let mut reader = lock(&self.reader);
        let first = reader.read();
        while reader.read().wrapping_sub(first) < Ring::CAPACITY && self.read_batch(&mut reader) {}
        if takes_pending {
            self.ring.pending.drain().into_iter().for_each(|it| self.take_response(&it));
        }
    }

    #[cold]
    fn take_response(&self, &Response { responder: from, header, .. }: &Response<0>) {
        self.receiver.receive_message(
            self.slot,
            header.dest_qp,
            Message::LastResponse { from, header },
        );
    }

    /// Tells the requester that no answer will come, since it never gives up on a live peer otherwise.
    #[cold]
    fn refuse(&self, requester: Qpn, header: &Header, cause: Option<Cause>) {
        let awaits_answer = header.service.is_reliable() && !header.body.is_response();
        if awaits_answer
            && let Some(outbound) =
                self.fabric.upgrade().and_then(|it| it.known_outbound(self.slot))
        {
            cause.inspect(|&it| outbound.tell((header.dest_qp, requester), &Note::Dropped(it)));
            outbound.send_urgent(&Head::Refused { requester }, &[]);
        }
    }

    /// Acts on a record that is not for a connected QP of ours.
    fn take_other(&self, record: &Record<'_>) -> Result<(), Discard> {
        let tell = |qpn, message| self.receiver.receive_message(self.slot, qpn, message);
        let (capture, payload) = (|| self.env.capture_from(Some(self.slot)), record.payload);
        match Head::parse(record.head())? {
            Head::Packet { source, header, .. } => {
                self.refuse(source, &header, Some(Cause::NoSuchQp));
                return Err(Discard::NoSuchQp);
            }
            Head::Datagram { mut envelope, header } => {
                capture().inspect(|it| it.write_burst(&envelope, &header, Mtu::B4096, payload));
                self.add_addresses(&mut envelope);
                let packet = Packet { header, payload, burst_mtu: None, envelope: Some(&envelope) };
                self.receiver.receive_datagram(&packet)?;
            }
            Head::Mad { source, destination } => {
                let mad = Box::try_from(payload.to_vec()).map_err(|_| Discard::Malformed)?;
                capture().inspect(|it| it.write_mad((source, destination), &mad));
                let path = MadPath { local: destination, remote: source };
                self.env.notify_agent(Notice::Mad { from: Some(self.slot), path, mad });
            }
            Head::Signal { to } => self.take_signal(to, payload, None).ok_or(Discard::Malformed)?,
            Head::DatagramOffer { mut envelope, header } => {
                self.add_addresses(&mut envelope);
                self.take_signal(header.dest_qp, payload, Some((envelope, header)))
                    .ok_or(Discard::Malformed)?;
            }
            Head::Refused { requester } => tell(requester, Message::Refused),
            Head::InjectedLoss { requester } => tell(requester, Message::InjectedLoss),
            Head::InjectedMadLoss { connection } => {
                self.env.notify_agent(Notice::InjectedLoss(connection))
            }
            Head::Note { to } => {
                let payload = payload.to_vec();
                let (&from, note) = payload.split_first_chunk().ok_or(Discard::Malformed)?;
                let note = note.try_into().ok().and_then(Note::parse).ok_or(Discard::Malformed)?;
                tell(to, Message::Note { from: Qpn::new(u32::from_ne_bytes(from)), note });
            }
        }
        Ok(())
    }

    /// Gives an InfiniBand datagram the addresses that its LIDs stand for. One that is for another
    /// port keeps none.
    #[inline]
    fn add_addresses(&self, envelope: &mut Envelope) {
        if let Some(routing) = &envelope.infiniband {
            let ends = self.env.ports.topology().local_ends(routing);
            (envelope.source, envelope.destination) = ends.unwrap_or_default();
        }
    }

    /// An offer for datagrams comes with their `headers`.
    fn take_signal(
        &self,
        to: Qpn,
        payload: VolatileSlice<'_>,
        headers: Option<(Envelope, Header)>,
    ) -> Option<()> {
        let mut bytes = [0; Signal::LEN];
        (payload.len() == bytes.len()).then(|| payload.copy_to(&mut bytes))?;
        match Signal::parse(bytes)? {
            Signal::Doorbell(side) => self.receiver.receive_doorbell(to, side),
            Signal::Close(ring) => self.receiver.close_ring(self.slot, to, ring),
            Signal::Offer(offer) => {
                let process = self.fabric.upgrade()?.known_outbound(self.slot)?;
                let peer = Peer { process, qpn: offer.source };
                let Ok(reader) = softverbs_ring::Reader::new(self.qp_rings.get()?, &offer, peer)
                else {
                    // The ring cannot even be refused, and its writer must not wait for ever.
                    self.hang_up();
                    return None;
                };
                lock(&self.offered).insert(offer.ring, to);
                self.receiver.receive_offer(self.slot, to, (&offer, headers), reader);
            }
        }
        Some(())
    }

    /// The writer has gone, so the QPs finish with its rings.
    pub fn close_qp_rings(&self) {
        let offered = std::mem::take(&mut *lock(&self.offered));
        offered.into_iter().for_each(|(ring, qpn)| self.receiver.close_ring(self.slot, qpn, ring));
    }

    fn map_qp_rings(&self, file: &Fd) {
        if let Ok(rings) = Rings::of_peer(file) {
            self.qp_rings.get_or_init(|| rings);
            self.ring.has_qp_rings.store(1, Release);
        }
    }

    /// That brings the progress thread, which removes the ring.
    fn hang_up(&self) {
        let _ = rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Both);
    }

    fn read_batch(&self, reader: &mut Reader) -> bool {
        let mut pass =
            Pass { inbound: self, reader, records: 0, bytes: 0, in_stream: false, corrupt: false };
        while let Some(record) = pass.peek() {
            pass.dispatch(&record);
        }
        if pass.in_stream && pass.records < BATCH_RECORDS && pass.bytes < RELEASE_BYTES {
            self.rest.begin(os::now() + REST);
        }
        let (records, corrupt) = (pass.records, pass.corrupt);
        self.release(reader);
        if corrupt {
            self.env.counters.discard(Discard::Malformed);
            self.hang_up();
        }
        records > 0
    }

    #[inline]
    fn release(&self, reader: &Reader) {
        self.next.store(reader.read(), Release);
        reader.release(&self.ring);
        if self.ring.must_wake_writer() {
            let _ = unix::send(&self.socket, &[0], &[]);
        }
    }
}

impl<'a> Pass<'a> {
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
            self.inbound.env.counters.discard(reason);
        }
        self.reader.advance(record);
        self.records += 1;
        self.in_stream = record.is_of_stream;
        self.bytes += record.payload.len();
        if record.payload.len() >= RELEASE_BYTES {
            self.inbound.release(self.reader);
        }
    }

    /// Acts on `first`, and on any packets for the same QP that follow it.
    #[inline(always)]
    fn dispatch(&mut self, first: &Record<'a>) {
        let inbound = self.inbound;
        let is_taken = record::connected_destination(first.head()).is_some_and(|qpn| {
            inbound.receiver.receive_run(qpn, &mut Run { pass: self, first, qpn })
        });
        if !is_taken {
            self.finish(first, inbound.take_other(first));
        }
    }
}

/// Consecutive packets for one QP, which it takes under one lock and answers with one ACK.
pub struct Run<'a, 'r> {
    pass: &'a mut Pass<'r>,
    first: &'a Record<'r>,
    qpn: Qpn,
}

impl Run<'_, '_> {
    /// Hands each packet to `take`, and counts those that it drops.
    #[inline(always)]
    pub fn for_each(&mut self, mut take: impl FnMut(&Arrival<'_>) -> Result<(), Discard>) {
        let (inbound, mut record, mut later) = (self.pass.inbound, self.first, None);
        loop {
            let outcome = match Head::parse(record.head()) {
                Ok(Head::Packet { source, mtu, path: tag, service_level, header }) => {
                    let (payload, burst_mtu) = (record.payload, Some(mtu));
                    let packet = Packet { header, payload, burst_mtu, envelope: None };
                    take(&Arrival { packet, source, service_level, tag, inbound })
                }
                _ => Err(Discard::Malformed),
            };
            self.pass.finish(record, outcome);
            let is_ours =
                |it: &Record<'_>| record::connected_destination(it.head()) == Some(self.qpn);
            let Some(next) = self.pass.peek().filter(is_ours) else { break };
            record = later.insert(next);
        }
    }
}

/// A packet or burst of a connected QP.
pub struct Arrival<'a> {
    pub packet: Packet<'a>,
    /// The QP that claims to have sent it.
    pub source: Qpn,
    pub service_level: u8,
    /// Stands for its addresses.
    pub(crate) tag: u16,
    inbound: &'a Inbound,
}

impl Arrival<'_> {
    #[inline]
    pub(crate) fn slot(&self) -> Slot {
        self.inbound.slot
    }

    #[inline]
    pub(crate) fn capture(&self, envelope: impl FnOnce() -> Envelope) {
        let Packet { header, payload, burst_mtu, .. } = &self.packet;
        if let Some(capture) = self.inbound.env.capture_from(Some(self.slot())) {
            capture.write_burst(&envelope(), header, burst_mtu.unwrap_or_default(), *payload);
        }
    }

    /// Tells the requester that no answer will come, and why, if that is known.
    pub fn refuse(&self, cause: Option<Cause>) {
        self.inbound.refuse(self.source, &self.packet.header, cause);
    }
}

impl Wake for Inbound {
    /// The peer has woken us, has passed its QP rings, or is gone.
    fn on_ready(self: Arc<Self>) {
        let Some(fabric) = self.fabric.upgrade() else { return };
        match unix::receive(&self.socket, &mut [0], RecvFlags::empty()) {
            Ok((1.., files)) => files.iter().take(1).for_each(|file| self.map_qp_rings(file)),
            Err(Errno::AGAIN | Errno::INTR) => {}
            _ => fabric.remove_inbound(&self),
        }
    }
}
