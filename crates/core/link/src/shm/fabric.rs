//! This process's place among the others: its slot, and its rings to and from them.

use std::io;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, Once, Weak};
use std::time::Duration;

use arc_swap::{ArcSwap, ArcSwapOption};
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::RecvFlags;
use softverbs_config::Direct;
use softverbs_config::limits::MAX_PROCESSES;
use softverbs_memory::MemoryTable;
use softverbs_memory::direct::Owner;
use softverbs_os::mapping::Mapping;
use softverbs_os::unix::{self, Credentials};
use softverbs_os::{self as os, Fd, lock, trust};
use softverbs_port::mad::{MAD_LEN, MadPath};
use softverbs_proto::cm::Slot;
use softverbs_proto::verbs::Core;
use softverbs_report::{Error, Result};
use softverbs_wire::cm::CommId;
use softverbs_wire::{Gid, Psn, Qpn};

use super::inbound::Inbound;
use super::initiators::Initiators;
use super::multicast::GroupMembers;
use super::outbound::Outbound;
use super::receiver::Receiver;
use super::record::Head;
use super::ring::{self, ReaderState};
use crate::agent::Notice;
use crate::environment::Environment;
use crate::progress::{Contention, Wake, Watch};

/// Changes with the layout of anything that two processes share.
const VERSION: u8 = 4;
/// Slots are taken at random within the lowest group of this many that has one free. So they stay
/// low, and a dead process's slot is seldom the next to be taken.
const SLOT_GROUP: u8 = 16;
/// Connections that have yet to say who they are. Beyond this the oldest is closed.
const MAX_UNIDENTIFIED: usize = 64;
/// How long to leave connections waiting when we are out of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// The first message on a connection, which comes with the ring.
pub(super) fn hello(slot: Slot) -> [u8; 4] {
    [b's', b'v', VERSION, slot.get()]
}

pub struct Fabric {
    pub(super) env: Arc<Environment>,
    pub(super) receiver: Arc<dyn Receiver>,
    memory: Arc<MemoryTable>,
    prefix: String,
    slot: Slot,
    listener: Watch,
    unidentified: Mutex<Vec<Arc<Unidentified>>>,
    outbounds: [ArcSwapOption<Outbound>; 256],
    /// Held while an outbound ring is made.
    connecting: Mutex<()>,
    inbounds: ArcSwap<Vec<Arc<Inbound>>>,
    /// Places among them, for [`Self::glance_at_two`].
    busy_ring: AtomicUsize,
    next_ring: AtomicUsize,
    /// Outbound rings with something waiting for room, and whether there are any.
    congested: Mutex<Vec<Arc<Outbound>>>,
    has_congestion: AtomicBool,
    /// Held by the thread that is sending what waits for them.
    sending_waiting: Mutex<Vec<Arc<Outbound>>>,
    owner: Option<Owner>,
    initiators: Arc<Initiators>,
    groups: GroupMembers,
}

impl Fabric {
    /// Claims a slot, and `last_slot` only if no other is free. Peers are served once
    /// [`Self::listen`] has been called.
    pub(crate) fn join(
        env: &Arc<Environment>,
        memory: &Arc<MemoryTable>,
        receiver: &Arc<dyn Receiver>,
        last_slot: u8,
    ) -> Result<Arc<Self>> {
        let prefix = format!("softverbs/{}", env.settings.fabric);
        let (slot, listener) = claim_slot(&prefix, last_slot, env.settings.shake)?;
        // A capture must see every packet, and `--strict` and `--shake` every write to our memory.
        let direct = if env.capture.is_some() || env.settings.watches_program() {
            Direct::Off
        } else {
            env.settings.direct
        };
        let initiators = Arc::<Initiators>::default();
        memory.keys.share_with(Arc::<Initiators>::clone(&initiators));
        Ok(Arc::new(Self {
            initiators,
            groups: GroupMembers::default(),
            env: Arc::clone(env),
            receiver: Arc::clone(receiver),
            memory: Arc::clone(memory),
            prefix,
            slot,
            listener: env.reactor.watch(listener),
            unidentified: Mutex::default(),
            outbounds: [const { ArcSwapOption::const_empty() }; 256],
            connecting: Mutex::default(),
            inbounds: ArcSwap::default(),
            busy_ring: AtomicUsize::new(0),
            next_ring: AtomicUsize::new(0),
            congested: Mutex::default(),
            has_congestion: AtomicBool::new(false),
            sending_waiting: Mutex::default(),
            // Where the kernel lacks what the direct route needs, the ring does it all.
            owner: (direct != Direct::Off)
                .then(|| Owner::new(direct == Direct::Open).ok())
                .flatten(),
        }))
    }

    pub(crate) fn listen(self: &Arc<Self>) -> Result<()> {
        self.listener.start(self).map_err(Error::os("watch for peers"))
    }

    pub fn slot(&self) -> Slot {
        self.slot
    }

    /// What the names of this fabric's sockets begin with.
    pub fn prefix(&self) -> &str {
        &self.prefix
    }

    /// The local processes in a multicast group, this one included. Some may have died.
    pub(crate) fn members_of(&self, mgid: Gid) -> rustix::io::Result<Vec<Slot>> {
        self.groups.members(self, mgid)
    }

    pub(crate) fn has_peers(&self) -> bool {
        !self.inbounds.load().is_empty()
    }

    pub(super) fn uses_direct_route(&self) -> bool {
        self.owner.is_some()
    }

    /// Sends a MAD to the CM in `slot`. Returns `false` if no process is there. If one is, its exit
    /// will be reported.
    pub fn send_mad(
        self: &Arc<Self>,
        slot: Slot,
        path: MadPath,
        mad: &[u8; MAD_LEN],
    ) -> Result<bool> {
        let Some(outbound) = self.outbound(slot)? else { return Ok(false) };
        self.env.capture.as_ref().inspect(|it| it.write_mad((path.local, path.remote), mad));
        outbound.send_urgent(&Head::Mad { source: path.local, destination: path.remote }, mad);
        // Only the progress thread runs the CM, so it must wake even if the program is polling.
        outbound.wake_peer();
        Ok(true)
    }

    /// Tells the CM in `slot` that an injected fault has lost or delayed a message of `connection`.
    pub fn report_lost_mad(self: &Arc<Self>, slot: Slot, connection: CommId) {
        if let Ok(Some(outbound)) = self.outbound(slot) {
            outbound.send_urgent(&Head::InjectedMadLoss { connection }, &[]);
        }
    }

    #[inline]
    pub(super) fn known_outbound(&self, slot: Slot) -> Option<Arc<Outbound>> {
        self.outbounds[usize::from(slot.get())].load_full()
    }

    /// Our ring to the process in `slot`, if there is such a process.
    #[inline]
    pub(crate) fn outbound(self: &Arc<Self>, slot: Slot) -> Result<Option<Arc<Outbound>>> {
        match self.known_outbound(slot) {
            Some(outbound) => Ok(Some(outbound)),
            None => self.connect(slot),
        }
    }

    /// Like [`Self::outbound`], but makes sure that the ring does not lead to an earlier holder of
    /// the slot. No QP may be locked.
    pub(crate) fn live_outbound(self: &Arc<Self>, slot: Slot) -> Result<Option<Arc<Outbound>>> {
        if let Some(old) = self.known_outbound(slot).filter(|old| old.has_hung_up()) {
            self.remove_dead_peer(&old);
        }
        self.outbound(slot)
    }

    #[cold]
    fn connect(self: &Arc<Self>, slot: Slot) -> Result<Option<Arc<Outbound>>> {
        let _alone = lock(&self.connecting);
        if let Some(outbound) = self.known_outbound(slot) {
            return Ok(Some(outbound));
        }
        // The peer will compare this connection with our listener.
        unix::renew_credentials(&self.listener);
        let socket = unix::connect(&slot_name(&self.prefix, slot)).map_err(io::Error::from);
        match socket.and_then(|socket| Outbound::new(self, slot, socket)) {
            Ok(outbound) => {
                self.outbounds[usize::from(slot.get())].store(Some(Arc::clone(&outbound)));
                Ok(Some(outbound))
            }
            Err(error)
                if matches!(
                    Errno::from_io_error(&error),
                    Some(Errno::CONNREFUSED | Errno::PIPE | Errno::CONNRESET)
                ) =>
            {
                Ok(None)
            }
            Err(error) => Err(Error::os("connect to a local peer")(error)),
        }
    }

    /// The peer of `outbound` has hung up.
    pub(super) fn on_hang_up(self: &Arc<Self>, outbound: &Arc<Outbound>) {
        // It may have offered a ring, and filled it, just before it went.
        self.accept_all();
        self.remove_dead_peer(outbound);
    }

    /// Delivers all that a dead peer sent, and then the news of its death.
    fn remove_dead_peer(&self, outbound: &Arc<Outbound>) {
        let theirs = |inbound: &&Arc<Inbound>| {
            inbound.slot == outbound.slot && inbound.peer == outbound.peer
        };
        self.inbounds.load().iter().filter(theirs).for_each(|inbound| inbound.drain_ended());
        outbound.mark_dead();
        let _alone = lock(&self.connecting);
        let entry = &self.outbounds[usize::from(outbound.slot.get())];
        if entry.load().as_ref().is_some_and(|known| Arc::ptr_eq(known, outbound)) {
            // Before anyone can connect to the slot's next holder.
            self.env.notify_agent(Notice::PeerExit(outbound.slot));
            entry.store(None);
        }
    }

    fn accept_all(self: &Arc<Self>) {
        loop {
            match unix::accept(&self.listener) {
                Ok(socket) => {
                    let connection = Arc::new(Unidentified {
                        fabric: Arc::downgrade(self),
                        socket: Mutex::new(Some(self.env.reactor.watch(socket))),
                    });
                    connection.read_hello(self);
                }
                Err(Errno::AGAIN) => break,
                Err(Errno::INTR | Errno::CONNABORTED) => {}
                Err(_) => {
                    self.listener.set_interest(EventFlags::empty());
                    self.env
                        .reactor
                        .wake_at(os::now() + ACCEPT_PAUSE, Arc::<Self>::downgrade(self));
                    break;
                }
            }
        }
        let waiting = std::mem::take(&mut *lock(&self.unidentified));
        waiting.into_iter().for_each(|connection| connection.read_hello(self));
    }

    /// Takes on the ring that came with a hello, if its sender really holds the slot that it names.
    fn admit(self: &Arc<Self>, socket: Watch, hello_message: &[u8], fds: &[Fd]) -> Option<()> {
        let peer = unix::credentials(&socket).ok()?;
        if let [b's', b'v', version, ..] = *hello_message
            && version != VERSION
        {
            warn_of_another_version(peer.pid);
            return None;
        }
        let slot =
            Slot::new(*hello_message.last()?).filter(|&slot| hello_message == hello(slot))?;
        let ring = Mapping::of_peer_in_parts(fds).ok()?;
        let holder = match self.known_outbound(slot).filter(|known| known.peer.agree_with(peer)) {
            // With both rings hung up, this one holds the last records of the process that we knew.
            Some(known) if unix::has_hung_up(&socket) => Some(known),
            _ => self.live_outbound(slot).ok()?,
        };
        let holds =
            |holder: &Outbound| holder.peer.agree_with(peer) || self.holder_of(slot) == Some(peer);
        if holder.as_deref().is_some_and(|holder| !holds(holder)) {
            return None;
        }
        let is_trusted = holder.is_some() && trust::is_trusted(peer);
        let owner = self.owner.as_ref().filter(|_| is_trusted);
        // Both rings of a peer go by the same credentials.
        let peer = holder.as_ref().map_or(peer, |holder| holder.peer);
        let inbound = Arc::new(Inbound::new(self, slot, peer, socket, ring));
        if !is_trusted {
            inbound.withdraw_trust();
        }
        if holder.is_none() {
            inbound.drain();
            self.env.notify_agent(Notice::PeerExit(slot));
            return Some(());
        }
        inbound.socket.start(&inbound).ok()?;
        // A process has one ring to us; an older one is done with.
        for old in self.inbounds.load().iter().filter(|old| old.slot == slot) {
            self.remove_inbound(old);
        }
        self.inbounds
            .rcu(|all| all.iter().cloned().chain([Arc::clone(&inbound)]).collect::<Vec<_>>());
        if let Some(owner) = owner
            && self.initiators.add(&inbound)
        {
            owner.grant(&self.memory.keys, &inbound.socket);
        }
        Some(())
    }

    /// Who holds `slot` now, which may be another user than when we connected to it.
    fn holder_of(&self, slot: Slot) -> Option<Credentials> {
        unix::credentials(unix::connect(&slot_name(&self.prefix, slot)).ok()?).ok()
    }

    /// The process has become another user, and so may no longer trust its peers, nor they it.
    pub(crate) fn follow_user(&self) {
        let _alone = lock(&self.connecting);
        unix::renew_credentials(&self.listener);
        for inbound in self.inbounds.load().iter().filter(|it| !trust::is_trusted(it.peer)) {
            inbound.withdraw_trust();
        }
        let outbounds = self.outbounds.iter().filter_map(ArcSwapOption::load_full);
        outbounds.filter(|it| !trust::is_trusted(it.peer)).for_each(|it| it.withdraw_trust());
    }

    pub(super) fn remove_inbound(&self, inbound: &Arc<Inbound>) {
        inbound.drain();
        inbound.close_qp_rings();
        inbound.socket.stop();
        self.initiators.remove(inbound);
        self.inbounds.rcu(|all| {
            all.iter().filter(|other| !Arc::ptr_eq(other, inbound)).cloned().collect::<Vec<_>>()
        });
    }

    /// Reads a batch from each ring, and sends what has waited for room. Returns whether there was any.
    #[inline]
    pub(crate) fn poll(&self, contention: Contention) -> bool {
        let inbounds = self.inbounds.load();
        let received = if contention == Contention::GiveWay && inbounds.len() > 2 {
            self.glance_at_two(&inbounds)
        } else {
            inbounds.iter().fold(false, |any, inbound| inbound.poll(contention) | any)
        };
        (self.has_congestion.load(SeqCst) && self.send_waiting(contention)) | received
    }

    /// Reads the ring that last had records, and one other in turn, so that more peers do not slow a
    /// polling program down.
    #[inline(always)]
    fn glance_at_two(&self, inbounds: &[Arc<Inbound>]) -> bool {
        let (busy, turn) = (self.busy_ring.load(Relaxed), self.next_ring.load(Relaxed));
        let next = if turn + 1 < inbounds.len() { turn + 1 } else { 0 };
        self.next_ring.store(next, Relaxed);
        // Many rings do not all stay in the nearest cache.
        inbounds.get(next).filter(|_| next != busy).inspect(|inbound| inbound.prefetch());
        let poll = |at: usize| inbounds.get(at).is_some_and(|it| it.poll(Contention::GiveWay));
        let (was_busy, is_busy) = (poll(busy), poll(turn));
        if is_busy {
            self.busy_ring.store(turn, Relaxed);
        }
        was_busy | is_busy
    }

    pub(crate) fn drain(&self) {
        self.inbounds.load().iter().for_each(|inbound| inbound.drain());
    }

    fn send_waiting(&self, contention: Contention) -> bool {
        let Some(mut taken) = contention.lock(&self.sending_waiting) else { return false };
        {
            let mut congested = lock(&self.congested);
            std::mem::swap(&mut *congested, &mut *taken);
            self.has_congestion.store(false, SeqCst);
        }
        let mut any = false;
        for outbound in taken.drain(..) {
            let (worked, waits) = outbound.send_waiting();
            any |= worked;
            if waits {
                self.list_congested(&outbound);
                self.watch_for_room(&outbound);
            }
        }
        any
    }

    /// Something waits for room in `outbound`. It `is_new` unless that was known.
    pub(super) fn note_congestion(&self, outbound: &Arc<Outbound>, is_new: bool) {
        if is_new {
            self.list_congested(outbound);
            self.watch_for_room(outbound);
        }
    }

    fn list_congested(&self, outbound: &Arc<Outbound>) {
        let mut congested = lock(&self.congested);
        if !congested.iter().any(|listed| Arc::ptr_eq(listed, outbound)) {
            congested.push(Arc::clone(outbound));
        }
        self.has_congestion.store(true, SeqCst);
    }

    /// Unless somebody is looking anyway, sees to it that the progress thread wakes for the room.
    fn watch_for_room(&self, outbound: &Outbound) {
        if !self.env.attention.is_attended() && !outbound.arm() {
            self.env.reactor.wake();
        }
    }

    /// Has peers wake the progress thread. Returns `false` if there is work already.
    pub(crate) fn arm(&self) -> bool {
        let inbounds = self.inbounds.load();
        ring::fall_asleep(inbounds.iter().map(|inbound| &*inbound.ring));
        let full = lock(&self.congested).iter().fold(true, |all, outbound| outbound.arm() & all);
        full && !inbounds.iter().any(|inbound| inbound.has_records())
    }

    pub(crate) fn disarm(&self) {
        self.inbounds
            .load()
            .iter()
            .for_each(|inbound| inbound.set_reader_state(ReaderState::Awake));
    }

    pub(crate) fn announce_spinning(&self) {
        self.inbounds
            .load()
            .iter()
            .for_each(|inbound| inbound.set_reader_state(ReaderState::Spinning));
    }

    /// Lets the QP's peer take the direct route for its request with PSN `expected`.
    #[inline]
    pub fn publish_qp(&self, core: &Core, expected: Psn, path_tag: u16) {
        self.owner.as_ref().inspect(|owner| owner.publish_qp(core, expected, path_tag));
    }

    /// Returns once no peer is touching memory through the QP.
    pub fn withdraw_qp(&self, qpn: Qpn) {
        if self.owner.as_ref().is_some_and(|owner| owner.withdraw_qp(qpn)) {
            self.revoke_accesses(qpn);
        }
    }

    /// Ends the accesses through the QP that its peer has begun.
    pub fn revoke_accesses(&self, qpn: Qpn) {
        self.initiators.revoke(|access| access.qpn == qpn);
    }
}

impl Wake for Fabric {
    fn on_ready(self: Arc<Self>) {
        self.accept_all();
    }

    fn on_timer(self: Arc<Self>) {
        self.listener.set_interest(EventFlags::IN);
    }
}

/// A connection whose hello has not been read.
struct Unidentified {
    fabric: Weak<Fabric>,
    socket: Mutex<Option<Watch>>,
}

impl Unidentified {
    /// Admits or drops the connection, or lists it to wait for its hello.
    fn read_hello(self: Arc<Self>, fabric: &Arc<Fabric>) {
        let Some(socket) = lock(&self.socket).take() else { return };
        socket.stop();
        let mut message = [0; 16];
        match unix::receive(&socket, &mut message, RecvFlags::empty()) {
            Ok((len, fds)) => drop(fabric.admit(socket, &message[..len], &fds)),
            Err(Errno::AGAIN) if socket.start(&self).is_ok() => {
                *lock(&self.socket) = Some(socket);
                let mut unidentified = lock(&fabric.unidentified);
                if unidentified.len() == MAX_UNIDENTIFIED {
                    unidentified.remove(0);
                }
                unidentified.push(self);
            }
            Err(_) => {}
        }
    }
}

impl Wake for Unidentified {
    fn on_ready(self: Arc<Self>) {
        self.fabric.upgrade().inspect(|fabric| fabric.accept_all());
    }
}

/// Only once, since any local process can cause it.
fn warn_of_another_version(pid: i32) {
    static WARNING: Once = Once::new();
    WARNING.call_once(|| {
        os::warn(format_args!(
            "refused process {pid}, whose version of softverbs cannot share memory with this one; \
             run both with one version"
        ))
    });
}

fn slot_name(prefix: &str, slot: Slot) -> String {
    format!("{prefix}/slot/{slot}")
}

/// The device's `previous` slot comes last, since its peers may not have seen it hang up yet.
/// Under `--shake` the search begins at the top, so that QP numbers need all their 24 bits.
fn claim_slot(prefix: &str, previous: u8, from_top: bool) -> Result<(Slot, Fd)> {
    let shuffle = (os::random() as u8 % SLOT_GROUP) ^ if from_top { u8::MAX } else { 0 };
    let others = (0..=u8::MAX).map(|number| number ^ shuffle).filter(|&number| number != previous);
    for slot in others.chain([previous]).filter_map(Slot::new) {
        match unix::listen(&slot_name(prefix, slot)) {
            Ok(listener) => return Ok((slot, listener)),
            Err(Errno::ADDRINUSE) => {}
            Err(error) => return Err(Error::os("claim a slot in the fabric")(error)),
        }
    }
    Err(Error::Exhausted { what: "process slots of the fabric", max: MAX_PROCESSES.into() })
}
