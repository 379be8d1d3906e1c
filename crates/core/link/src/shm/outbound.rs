//! Our ring to one peer, which all QPs that talk to that peer share.

use std::collections::{HashSet, VecDeque};
use std::convert::Infallible;
use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::RecvFlags;
use softverbs_memory::Keys;
use softverbs_memory::direct::{DirectAccesses, Grant};
use softverbs_os::mapping::Mapping;
use softverbs_os::unix::{self, Credentials};
use softverbs_os::{self as os, Fd, lock, trust};
use softverbs_port::pending::{Index, Pending};
use softverbs_proto::cm::Slot;
use softverbs_proto::explain::Note;
use softverbs_proto::ib::SendError;
use softverbs_proto::time::Time;
use softverbs_proto::verbs::{Discard, KeyError};
use softverbs_report::Meter;
use softverbs_ring::{Offer, Peer, PeerProcess, Pool, Rings, Signal};
use softverbs_volatile::VolatileSliceMut;
use softverbs_wire::roce::{Envelope, Header};
use softverbs_wire::{Mtu, Psn, Qpn};

use super::fabric::{self, Fabric};
use super::record::Head;
use super::ring::{Pace, ReaderState, Ring, Writer};
use super::trim::Trim;
use crate::environment::Environment;
use crate::progress::{Wake, Watch};

/// What a QP may send in one turn, so that a long message holds up neither its caller nor other QPs.
const TURN_BYTES: u32 = 1 << 20;
/// A reader that takes nothing for this long loses its datagrams, which would hold up a UD QP's
/// traffic to everyone else.
const DATAGRAM_TIMEOUT: Duration = Duration::from_millis(250);
/// Urgent records beyond this are dropped, like packets on a wire.
const MAX_BACKLOG: usize = 1 << 16;

/// The QP that is sending, and how much it has sent since it was locked.
pub(crate) struct Turn<'a> {
    pub env: &'a Environment,
    pub keys: &'a Keys,
    pub qpn: Qpn,
    pub meter: &'a Meter,
    pub mtu: Mtu,
    pub pkey: u16,
    pub sent: u32,
}

impl<'a> Turn<'a> {
    /// Wraps `fill` so that the packet is captured, if packets are, before the peer can answer it.
    #[inline]
    pub(super) fn capturing<'b, F: FnOnce(VolatileSliceMut<'_>) -> Result<(), KeyError>>(
        &self,
        envelope: &'b Envelope,
        header: &'b Header,
        fill: F,
    ) -> impl FnOnce(VolatileSliceMut<'_>) -> Result<(), KeyError> + use<'a, 'b, F> {
        let (capture, mtu) = (self.env.capture.as_ref(), self.mtu);
        move |mut payload| {
            fill(payload.reborrow())?;
            if let Some(capture) = capture {
                capture.write_burst(envelope, header, mtu, payload.as_volatile_slice());
            }
            Ok(())
        }
    }
}

/// Sends a packet to nobody. Its payload is still read, since a bad key is an error even then.
#[cold]
pub(crate) fn discard_payload(
    len: u32,
    fill: impl FnOnce(VolatileSliceMut<'_>) -> Result<(), KeyError>,
) -> Result<(), SendError> {
    fill(vec![0; len as usize].as_mut_slice().into()).map_err(SendError::Key)
}

struct Sending {
    writer: Writer,
    trim: Trim,
    /// Urgent records that found no room. They go before anything else.
    backlog: VecDeque<(Head, Vec<u8>)>,
    /// The entries that record the responses among them.
    backlog_pending: Vec<Index>,
    /// QPs that found no room, in the order in which they will get it. They are kept by number, so
    /// that a stopped reader does not keep the memory of those that are destroyed.
    waiters: VecDeque<Qpn>,
    waiting: HashSet<Qpn>,
    /// The QP that was last taken from `waiters`, until its turn ends.
    resumed: Option<Qpn>,
    /// How far the reader was when a datagram first had to wait, and when that was.
    stalled: Option<(u32, Time)>,
    timer_runs: bool,
}

impl Sending {
    /// To be called after writing. Returns the count of records written.
    #[inline(always)]
    fn note_write(&mut self) -> u32 {
        self.trim.note_write(&self.writer);
        self.writer.written()
    }
}

pub(crate) struct Outbound {
    pub(super) slot: Slot,
    pub(super) peer: Credentials,
    was_trusted: AtomicBool,
    fabric: Weak<Fabric>,
    socket: Watch,
    pub(super) ring: Mapping<Ring>,
    sending: Mutex<Sending>,
    grant: OnceLock<Grant>,
    /// It is made when a QP first wants a ring, if that can be done.
    pool: OnceLock<Option<Arc<Pool>>>,
    alive: AtomicBool,
    /// Something waits for room, and the fabric knows.
    congested: AtomicBool,
    me: Weak<Self>,
}

impl Outbound {
    /// Offers a new ring over `socket`. It can be written to at once.
    pub(super) fn new(fabric: &Arc<Fabric>, slot: Slot, socket: Fd) -> io::Result<Arc<Self>> {
        let (ring, files) = Mapping::shared_in_parts("softverbs-ring")?;
        let peer = unix::credentials(&socket)?;
        unix::send(
            &socket,
            &fabric::hello(fabric.slot()),
            &files.iter().map(AsFd::as_fd).collect::<Vec<_>>(),
        )?;
        let sending = |me: &Weak<Self>| Sending {
            writer: Writer::new(),
            trim: Trim::new(Weak::clone(me), &fabric.env.reactor),
            backlog: VecDeque::new(),
            backlog_pending: Vec::new(),
            waiters: VecDeque::new(),
            waiting: HashSet::new(),
            resumed: None,
            stalled: None,
            timer_runs: false,
        };
        let outbound = Arc::new_cyclic(|me| Self {
            slot,
            peer,
            was_trusted: trust::is_trusted(peer).into(),
            fabric: Arc::downgrade(fabric),
            socket: fabric.env.reactor.watch(socket),
            ring,
            sending: Mutex::new(sending(me)),
            grant: OnceLock::new(),
            pool: OnceLock::new(),
            alive: AtomicBool::new(true),
            congested: AtomicBool::new(false),
            me: Weak::clone(me),
        });
        outbound.socket.start(&outbound)?;
        Ok(outbound)
    }

    /// Our QP rings to the peer, once it has mapped them. The first call passes them to it.
    pub(super) fn pool(&self, env: &Environment) -> Option<&Arc<Pool>> {
        let pool = self.pool.get_or_init(|| {
            let (rings, file) = Rings::create().ok()?;
            unix::send(&self.socket, &[0], &[file.as_fd()]).ok()?;
            Some(Pool::new(rings, &env.reactor))
        });
        pool.as_ref().filter(|_| self.ring.has_qp_rings.load(Acquire) != 0 && self.is_alive())
    }

    #[inline]
    pub(super) fn is_alive(&self) -> bool {
        self.alive.load(Relaxed)
    }

    /// Only a trusted peer learns why we refuse its requests, and only its reasons are believed.
    #[inline]
    pub(super) fn is_trusted(&self) -> bool {
        self.was_trusted.load(Relaxed) && !self.ring.accesses.are_withdrawn()
    }

    /// From now on only the ring serves.
    pub(super) fn withdraw_trust(&self) {
        if self.was_trusted.swap(false, SeqCst) {
            self.grant.get().into_iter().for_each(Grant::unmap);
        }
    }

    pub(super) fn is_inherited(&self) -> bool {
        self.socket.get().is_inherited()
    }

    pub(super) fn has_hung_up(&self) -> bool {
        unix::has_hung_up(&self.socket)
    }

    /// Whether the peer has finished with the first `count` records.
    pub(super) fn has_read(&self, count: u32) -> bool {
        self.ring.consumed().wrapping_sub(count).cast_signed() >= 0
    }

    #[inline]
    pub(super) fn reader_spins(&self) -> bool {
        self.ring.reader_is(ReaderState::Spinning)
    }

    #[inline]
    pub(super) fn grant(&self) -> Option<&Grant> {
        self.grant.get().filter(|_| self.is_alive() && self.is_trusted())
    }

    #[inline]
    pub(super) fn accesses(&self) -> &DirectAccesses {
        &self.ring.accesses
    }

    /// Returns the count of records written. On [`SendError::Full`] the QP will be resumed.
    #[inline(always)]
    pub(super) fn send(
        &self,
        turn: &mut Turn<'_>,
        head: &Head,
        (len, pace): (u32, Pace),
        fill: impl FnOnce(VolatileSliceMut<'_>) -> Result<(), KeyError>,
    ) -> Result<u32, SendError> {
        let mut sending = lock(&self.sending);
        if !self.is_alive() {
            return discard_payload(len, fill).map(|()| 0);
        }
        let in_turn = sending.waiters.is_empty() || sending.resumed == Some(turn.qpn);
        if in_turn
            && turn.sent < TURN_BYTES
            && sending.backlog.is_empty()
            && sending
                .writer
                .write(&self.ring, |out| head.encode(out), (len, pace), fill)
                .map_err(SendError::Key)?
        {
            turn.sent += len;
            let written = sending.note_write();
            drop(sending);
            self.wake_reader();
            return Ok(written);
        }
        sending.resumed.take_if(|resumed| *resumed == turn.qpn);
        if sending.waiting.insert(turn.qpn) {
            sending.waiters.push_back(turn.qpn);
        }
        drop(sending);
        self.report_congestion();
        Err(SendError::Full)
    }

    pub fn send_datagram(
        &self,
        turn: &mut Turn<'_>,
        envelope: &Envelope,
        header: &Header,
        len: u32,
        fill: impl FnOnce(VolatileSliceMut<'_>) -> Result<(), KeyError>,
    ) -> Result<(), SendError> {
        let mut fill = Some(turn.capturing(envelope, header, fill));
        let mut fill_once =
            |into: VolatileSliceMut<'_>| fill.take().map_or(Ok(()), |fill| fill(into));
        match self.send(
            turn,
            &Head::Datagram { envelope: *envelope, header: *header },
            (len, Pace::Single),
            &mut fill_once,
        ) {
            Err(SendError::Full) if self.has_stalled(turn) => {
                turn.env.counters.discard(Discard::Unsent);
                discard_payload(len, fill_once)
            }
            sent => sent.map(drop),
        }
    }

    /// Offers a ring for datagrams with these headers, if one is free.
    pub fn offer_datagram_ring(
        self: &Arc<Self>,
        turn: &Turn<'_>,
        envelope: Envelope,
        header: &Header,
    ) -> Option<softverbs_ring::Writer> {
        let (source, psn) = (turn.qpn, Psn::default());
        let lease = self.pool(turn.env)?.lease(source, psn)?;
        let offer = Signal::Offer(Offer {
            ring: lease.index(),
            lap: lease.lap(),
            source,
            psn,
            mtu: turn.mtu,
            path: 0,
            pkey: header.pkey,
            service_level: 0,
        });
        let peer = Peer { process: Arc::<Self>::clone(self), qpn: header.dest_qp };
        let writer = softverbs_ring::Writer::awaiting_acceptance(lease, peer);
        self.send_urgent(&Head::DatagramOffer { envelope, header: *header }, &offer.encode());
        Some(writer)
    }

    /// Whether the reader has taken nothing for too long. If not yet, the waiters are resumed when
    /// that time is up, to ask again.
    #[cold]
    fn has_stalled(&self, turn: &Turn<'_>) -> bool {
        let (consumed, now) = (self.ring.consumed(), os::now());
        let mut sending = lock(&self.sending);
        let since =
            sending.stalled.filter(|&(seen, _)| seen == consumed).map_or(now, |(_, since)| since);
        sending.stalled = Some((consumed, since));
        let stalled = now - since >= DATAGRAM_TIMEOUT;
        if !stalled && !std::mem::replace(&mut sending.timer_runs, true) {
            turn.env.reactor.wake_at(since + DATAGRAM_TIMEOUT, self.me.clone());
        }
        stalled
    }

    /// Sends a record that cannot wait for its turn, or keeps it until there is room. Returns
    /// whether it is in the ring.
    #[inline(always)]
    pub(super) fn send_urgent(&self, head: &Head, payload: &[u8]) -> bool {
        let mut sending = lock(&self.sending);
        if sending.backlog.is_empty() && self.write_urgent(&mut sending.writer, head, payload) {
            sending.note_write();
            drop(sending);
            self.wake_reader();
            return true;
        }
        if self.is_alive() && sending.backlog.len() < MAX_BACKLOG {
            sending.backlog.push_back((*head, payload.into()));
            drop(sending);
            self.report_congestion();
        }
        false
    }

    /// Keeps the entries of responses that have joined the backlog until that is empty.
    #[cold]
    pub(super) fn keep_pending(&self, pending: &mut Pending) {
        let mut sending = lock(&self.sending);
        pending.clear(|index| sending.backlog_pending.push(index));
        self.release_pending(&mut sending);
    }

    fn release_pending(&self, sending: &mut Sending) {
        if sending.backlog.is_empty() {
            sending.backlog_pending.drain(..).for_each(|index| self.ring.pending.release(index));
        }
    }

    /// Passes a note from one of our QPs to one of the peer's.
    #[cold]
    pub(super) fn tell(&self, (from, to): (Qpn, Qpn), note: &Note) {
        if let Some(note) = note.encode().filter(|_| self.is_trusted()) {
            self.send_urgent(&Head::Note { to }, &[&from.get().to_ne_bytes()[..], &note].concat());
        }
    }

    #[inline(always)]
    fn write_urgent(&self, writer: &mut Writer, head: &Head, payload: &[u8]) -> bool {
        let fill = |mut into: VolatileSliceMut<'_>| {
            into.copy_from(payload);
            Ok::<(), Infallible>(())
        };
        writer.write(&self.ring, |out| head.encode(out), (payload.len() as u32, Pace::Urgent), fill)
            == Ok(true)
    }

    #[inline]
    fn wake_reader(&self) {
        if self.ring.must_wake_reader() {
            self.wake_peer();
        }
    }

    /// Wakes the peer's progress thread. If the socket is full, that is on its way already.
    pub(super) fn wake_peer(&self) {
        let _ = unix::send(&self.socket, &[0], &[]);
    }

    #[cold]
    fn report_congestion(&self) {
        if let Some((fabric, me)) = self.fabric.upgrade().zip(self.me.upgrade()) {
            fabric.note_congestion(&me, !self.congested.swap(true, SeqCst));
        }
    }

    /// Has the peer wake our progress thread when there is room. Returns `false` if there is already.
    pub(super) fn arm(&self) -> bool {
        self.ring.ask_for_room();
        !lock(&self.sending).writer.has_room(&self.ring)
    }

    /// Sends what has been waiting, as far as there is room, with one turn for each QP.
    /// Returns whether anything went, and whether anything still waits.
    pub(super) fn send_waiting(&self) -> (bool, bool) {
        let mut sending = lock(&self.sending);
        let mut worked = false;
        let Sending { writer, backlog, .. } = &mut *sending;
        while backlog
            .pop_front_if(|(head, payload)| self.write_urgent(writer, head, payload))
            .is_some()
        {
            worked = true;
        }
        if worked {
            sending.note_write();
            self.wake_reader();
            self.release_pending(&mut sending);
        }
        for _ in 0..sending.waiters.len() {
            if !sending.backlog.is_empty() || !sending.writer.has_room(&self.ring) {
                break;
            }
            let Some(qpn) = sending.waiters.pop_front() else { break };
            sending.waiting.remove(&qpn);
            sending.resumed = Some(qpn);
            drop(sending);
            self.resume(qpn);
            worked = true;
            sending = lock(&self.sending);
            sending.resumed = None;
        }
        let waits = !sending.waiters.is_empty() || !sending.backlog.is_empty();
        if !waits {
            self.congested.store(false, SeqCst);
        }
        (worked, waits)
    }

    pub(super) fn trim(&self) {
        if self.is_alive() {
            let Sending { writer, trim, .. } = &mut *lock(&self.sending);
            trim.look(writer, &self.ring);
        }
    }

    /// Resumes every waiter, room or no room.
    fn resume_all(&self) {
        let mut sending = lock(&self.sending);
        sending.waiting.clear();
        let waiters = std::mem::take(&mut sending.waiters);
        drop(sending);
        waiters.into_iter().for_each(|qpn| self.resume(qpn));
    }

    fn resume(&self, qpn: Qpn) {
        self.fabric.upgrade().inspect(|fabric| fabric.receiver.resume(qpn));
    }

    /// The peer is gone. From now on packets for it vanish.
    pub(super) fn mark_dead(&self) {
        if !self.alive.swap(false, SeqCst) {
            return;
        }
        self.socket.stop();
        self.grant.get().into_iter().for_each(Grant::unmap);
        lock(&self.sending).backlog.clear();
        self.resume_all();
        let holders = self.pool.get().into_iter().flatten().flat_map(|pool| pool.lose_readers());
        holders.for_each(|qpn| self.resume(qpn));
    }
}

impl PeerProcess for Outbound {
    fn signal(&self, to: Qpn, signal: Signal) {
        self.send_urgent(&Head::Signal { to }, &signal.encode());
    }

    fn has_ended(&self, asks_kernel: bool) -> bool {
        !self.alive.load(SeqCst) || asks_kernel && self.has_hung_up()
    }
}

impl Wake for Outbound {
    /// The peer has made room, granted or withdrawn the direct route, or gone.
    fn on_ready(self: Arc<Self>) {
        let Some(fabric) = self.fabric.upgrade() else { return };
        let mut message = [0; 16];
        match unix::receive(&self.socket, &mut message, RecvFlags::empty()) {
            Err(Errno::AGAIN | Errno::INTR) => {}
            Ok((0, _)) | Err(_) => fabric.on_hang_up(&self),
            Ok(_) if !self.is_trusted() => self.withdraw_trust(),
            Ok((len, fds)) => {
                if !fds.is_empty()
                    && fabric.uses_direct_route()
                    && let Some(grant) = Grant::parse(self.peer.pid, &message[..len], &fds)
                {
                    self.grant.get_or_init(|| grant);
                }
            }
        }
    }

    /// A datagram has waited long. Its QP either drops it now, or starts the clock again.
    fn on_timer(self: Arc<Self>) {
        lock(&self.sending).timer_runs = false;
        self.resume_all();
    }
}
