//! One QP's share of its device's faults.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use softverbs_config::fault::{Effect, Occasion};
use softverbs_link::progress::Timer;
use softverbs_os::{self as os, lock};
use softverbs_proto::time::Time;
use softverbs_proto::verbs::{Address, Core};
use softverbs_wire::roce::Header;
use softverbs_wire::{Gid, Psn, Qpn};

use super::delay_queue::{DelayQueue, DelayedPacket};
use super::table::{ENGAGED, FaultTable, LOSSY, Site};
use super::verdict::FaultVerdict;

/// How long a link counts as lossy after a fault was injected into a packet, here or at a local peer.
const AFTERMATH: Duration = Duration::from_secs(2);

pub struct QpFaults {
    /// It changes only while the QP is locked.
    mode: AtomicU8,
    pub table: Arc<FaultTable>,
    /// As [`Site::qp`] has it.
    id: (Qpn, u32),
    timer: Timer,
    state: Mutex<Box<State>>,
}

#[derive(Default)]
pub struct State {
    pub outgoing: DelayQueue,
    pub incoming: DelayQueue,
    /// The latest ACK, if bad luck has lost it.
    pub lost_ack: Option<Header>,
    /// When the QP may send again under a rate limit.
    pub paced_until: Option<Time>,
    /// When a stalled iWARP stream goes on, in each direction.
    pub stalled_until: [Option<Time>; 2],
    /// The two ends of an iWARP connection.
    pub stream_ends: Option<(Gid, Gid)>,
    /// The PSN after the last that was acknowledged and not placed.
    pub swallowed: Option<Psn>,
    pub dies_at: Option<Time>,
    /// The packet in hand has had its receive fail.
    pub has_failed_receive: bool,
    /// A fault has cost an answer since the transport last asked.
    known_loss: bool,
    lossy_until: Option<Time>,
    timer: Option<Time>,
}

impl State {
    pub fn holds_back_sender(&self) -> bool {
        self.paced_until.is_some() || self.outgoing.is_full()
    }

    /// Whether nothing at all stands before the next outgoing packet.
    pub fn is_clear(&self) -> bool {
        self.paced_until.is_none() && self.outgoing.next_due().is_none()
    }

    /// When there is something to do. An outgoing packet that is overdue waits for the link instead.
    fn deadlines(&self, now: Time) -> impl Iterator<Item = Time> {
        let outgoing = self.outgoing.next_due().filter(|&due| due > now);
        [outgoing, self.incoming.next_due(), self.paced_until, self.dies_at, self.lossy_until]
            .into_iter()
            .chain(self.stalled_until)
            .flatten()
    }
}

impl QpFaults {
    pub fn new(table: &Arc<FaultTable>, qpn: Qpn, timer: Timer) -> Self {
        let (table, id) = (Arc::clone(table), (qpn, table.next_ordinal()));
        Self { mode: AtomicU8::new(0), table, id, timer, state: Mutex::default() }
    }

    #[inline]
    pub fn are_engaged(&self) -> bool {
        self.mode.load(Relaxed) != 0
    }

    #[inline]
    pub fn are_lossy(&self) -> bool {
        self.mode.load(Relaxed) & LOSSY != 0
    }

    /// Whether a fault accounts for an answer that is missing.
    #[cold]
    pub fn take_known_loss(&self) -> bool {
        std::mem::take(&mut self.state().known_loss)
    }

    /// Whether a packet is delayed on its way out, or bad luck has lost the latest ACK.
    #[cold]
    pub fn hold_back_packets(&self) -> bool {
        let state = self.state();
        state.outgoing.next_due().is_some() || state.lost_ack.is_some()
    }

    /// What is held up on a path that the QP has left is of no more use.
    pub fn leave_path(&self) {
        let state = &mut **self.state();
        (state.outgoing, state.incoming, state.paced_until) = Default::default();
    }

    pub fn set_stream_ends(&self, ends: Option<(SocketAddr, SocketAddr)>) {
        self.state().stream_ends = ends.map(|(own, peer)| (own.ip().into(), peer.ip().into()));
    }

    /// The QP must be locked.
    pub fn state(&self) -> MutexGuard<'_, Box<State>> {
        lock(&self.state)
    }

    /// The addresses of this end and of the peer that an address vector stands for.
    pub fn ends_of(&self, address: &Address) -> Option<(Gid, Gid)> {
        self.table.env().ports.topology().endpoints(address).ok().map(|(own, peer)| (own.gid, peer))
    }

    /// The site of the QP's work.
    pub fn site(&self, core: &Core) -> Site {
        let ends = self.state().stream_ends.or_else(|| self.ends_of(&core.attr().address));
        Site { port: Some(core.attr().port), qp: Some(self.id), peer: ends.map(|(_, peer)| peer) }
    }

    /// Counts an occasion of the QP's work, and returns what to inject.
    pub fn effects(&self, occasion: Occasion, site: &Site) -> impl Iterator<Item = Effect> + use<> {
        self.table.injections(occasion, site).into_iter().map(|it| it.armed.fault.effect)
    }

    /// Counts a packet of `len` bytes between `ends`, and says what happens to it.
    pub fn judge(&self, occasion: Occasion, ends: Option<(Gid, Gid)>, len: usize) -> FaultVerdict {
        FaultVerdict::of(&self.table, occasion, &self.site_between(ends), len)
    }

    /// Counts up to `most` packets between `ends` to which nothing happens, and returns how many.
    pub fn pass(&self, occasion: Occasion, ends: Option<(Gid, Gid)>, most: u32) -> u32 {
        self.table.pass(occasion, &self.site_between(ends), most)
    }

    fn site_between(&self, ends: Option<(Gid, Gid)>) -> Site {
        let site =
            ends.map_or_else(Site::default, |(own, peer)| self.table.site_between(own, peer));
        Site { qp: Some(self.id), ..site }
    }

    /// Counts an arriving message. Returns whether the adapter stops placing data from here on.
    pub fn begins_to_lie(&self, core: &Core) -> bool {
        let effect = self.effects(Occasion::Message, &self.site(core)).next();
        let Some(Effect::AckAndDie { within }) = effect else { return false };
        self.state().dies_at = Some(os::now() + within);
        true
    }

    /// A fault here or at a local peer has cost this QP an answer. The QP must be locked.
    #[cold]
    pub fn note_injected_loss(&self) {
        let mut state = self.state();
        (state.known_loss, state.lossy_until) = (true, Some(os::now() + AFTERMATH));
        self.mode.store(ENGAGED | LOSSY, Relaxed);
    }

    /// Sets the QP's mode and its timer. All that was due by `now` has been tried.
    pub fn plan(&self, now: Time) {
        let mut state = self.state();
        let next = state.deadlines(now).min();
        let is_busy = next.is_some() || state.outgoing.next_due().is_some();
        let own = if is_busy { ENGAGED | LOSSY } else { 0 };
        self.mode.store(self.table.mode() | own, Relaxed);
        // A timer that expired while the QP had no faults is still on record.
        let pending = state.timer.filter(|&timer| now < timer);
        if let Some(next) = next.filter(|&next| pending.is_none_or(|timer| next < timer)) {
            state.timer = Some(next);
            self.timer.restart(next);
        }
    }

    /// Clears the deadlines that have passed. Returns whether the device is due to die.
    pub fn expire(&self) -> bool {
        let (now, mut state) = (os::now(), self.state());
        let State { timer, paced_until, lossy_until, stalled_until: [out, into], .. } =
            &mut **state;
        for time in [timer, paced_until, lossy_until, out, into] {
            time.take_if(|time| *time <= now);
        }
        state.dies_at.is_some_and(|time| time <= now)
    }

    /// Makes all that is delayed on its way out due. A network delivers what was sent even if the
    /// sender is gone by then, and so must we. A last ACK that bad luck has lost goes again too:
    /// nobody will be left to repeat it.
    pub fn hasten(&self) {
        let mut state = self.state();
        if let Some(ack) = state.lost_ack.take() {
            let packet = DelayedPacket::new(ack, Vec::new());
            state.outgoing.admit(packet, &FaultVerdict::default(), os::now());
        }
        state.outgoing.hasten();
        (state.paced_until, state.stalled_until) = Default::default();
    }

    /// Forgets the QP's packets, since it has left service.
    pub fn reset(&self) {
        let mut state = self.state();
        **state = State { dies_at: state.dies_at, timer: state.timer, ..State::default() };
    }
}
