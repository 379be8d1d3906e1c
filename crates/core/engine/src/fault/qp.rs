//! One QP's share of its device's faults, and the faults that strike its work.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use softverbs_proto::time::Time;
use softverbs_proto::verbs::{Address, Core, Host, QpEvent, QpState, Queue, Status};
use softverbs_wire::roce::Header;
use softverbs_wire::{Gid, Psn};

use super::line::{Held, Line};
use super::spec::{Effect, Victim};
use super::{Call, Fate, Faults, Occasion, Site, packets};
use crate::Result;
use crate::explain::{Cause, Symptom};
use crate::os::{self, lock};
use crate::qp::{QpLink, QpShared};

/// The QP's work and packets are shown to the faults, and none takes the direct route.
const ENGAGED: u8 = 1;
/// Its link may lose packets, even if it is shared memory.
const LOSSY: u8 = 2;
/// How long a link counts as lossy after a packet was struck, here or at a local peer.
const AFTERMATH: Duration = Duration::from_secs(2);

pub(super) fn mode_for(effect: Effect) -> u8 {
    if effect.concerns_packets() { ENGAGED | LOSSY } else { ENGAGED }
}

pub(crate) struct QpFaults {
    /// It changes only while the QP is locked.
    mode: AtomicU8,
    ordinal: u32,
    state: Mutex<Box<State>>,
}

#[derive(Default)]
pub(super) struct State {
    pub outgoing: Line,
    pub incoming: Line,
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
    pub spoilt_receive: bool,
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
    pub fn new(device: &Faults) -> Self {
        Self { mode: AtomicU8::new(0), ordinal: device.next_ordinal(), state: Mutex::default() }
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
    pub(super) fn state(&self) -> MutexGuard<'_, Box<State>> {
        lock(&self.state)
    }
}

impl QpShared {
    pub(super) fn at(&self, site: Site) -> Site {
        Site { qp: Some((self.qpn, self.faults.ordinal)), ..site }
    }

    pub(super) fn ends_of(&self, address: &Address) -> Option<(Gid, Gid)> {
        self.node.ports.topology().endpoints(address).ok().map(|(own, peer)| (own.gid, peer))
    }

    pub(super) fn site(&self, core: &Core) -> Site {
        let ends = self.faults.state().stream_ends.or_else(|| self.ends_of(&core.attr().address));
        self.at(Site { port: Some(core.attr().port), qp: None, peer: ends.map(|(_, peer)| peer) })
    }

    fn effects(&self, occasion: Occasion, site: &Site) -> impl Iterator<Item = Effect> + use<> {
        let strikes = self.node.faults.strikes(&self.node, occasion, site);
        strikes.into_iter().map(|strike| strike.armed.fault.effect)
    }

    /// Runs `call` on the locked QP, of either transport.
    fn enter_core<R>(&self, call: impl FnOnce(&mut Core) -> R) -> R {
        if !self.node.settings.is_iwarp() {
            return self.enter(|_, cx| call(cx.core));
        }
        self.enter_iwarp(|attachment, core| {
            let result = call(core);
            attachment.transmit(core, self);
            result
        })
    }

    /// Like [`Node::check_call`](crate::node::Node::check_call), for a call on this QP.
    #[inline]
    pub fn check_call(&self, call: Call) -> Result<()> {
        if self.node.faults.any() { self.judge_call(call) } else { Ok(()) }
    }

    #[cold]
    fn judge_call(&self, call: Call) -> Result<()> {
        self.node.judge_call(call, &self.enter_core(|core| self.site(core)))
    }

    /// Requests have been posted, from number `first` on, and none has started.
    #[inline]
    pub fn strike_requests(&self, core: &mut Core, first: u64) {
        if self.faults.are_engaged() {
            self.strike_each_request(core, first);
        }
    }

    #[cold]
    fn strike_each_request(&self, core: &mut Core, first: u64) {
        let site = self.site(core);
        for number in first..core.sq.posted() {
            if !core.state().sends() {
                return;
            }
            for effect in self.effects(Occasion::Request, &site) {
                match effect {
                    Effect::Status { status, .. } => {
                        let wqe = core.sq.wqe_mut(number);
                        (wqe.failure, wqe.is_struck) = (Some(status), true);
                    }
                    Effect::Fatal(victim) => self.strike(core, victim, &[Queue::Send]),
                    _ => {}
                }
            }
        }
    }

    #[cold]
    pub fn fault_withholds_receive(&self, core: &Core) -> bool {
        self.effects(Occasion::NeedsReceive, &self.site(core)).next().is_some()
    }

    /// Fails the QP if a fault strikes the receive that it has just taken.
    #[cold]
    pub fn strike_receive(&self, core: &mut Core) {
        for effect in self.effects(Occasion::TookReceive, &self.site(core)) {
            match effect {
                Effect::Status { status, .. } => self.spoil_receive(core, status),
                Effect::Fatal(victim) => self.strike(core, victim, &[Queue::Receive]),
                _ => {}
            }
        }
    }

    fn spoil_receive(&self, core: &mut Core, status: Status) {
        if core.state() != QpState::Error {
            self.faults.state().spoilt_receive = true;
            self.blame(Cause::Injected);
            core.fail_responder(self, status, QpEvent::Fatal);
        }
    }

    /// A CQ's or the device's other QPs follow in a sweep, since they cannot be locked from here.
    fn strike(&self, core: &mut Core, victim: Victim, queues: &[Queue]) {
        match victim {
            Victim::Device => return self.die(core),
            Victim::Cq => {
                queues.iter().for_each(|&queue| self.cq(queue).strike());
                self.blame(Cause::Injected);
                self.explain(Symptom::Event("IBV_EVENT_CQ_ERR"));
                self.node.faults.sweep_at(&self.node, os::now());
            }
            Victim::Qp => {}
        }
        self.fail_by_fault(core, true);
    }

    fn fail_by_fault(&self, core: &mut Core, raises_event: bool) {
        if is_in_service(core) {
            self.blame(Cause::Injected);
            if raises_event { self.fail_fatally(core) } else { core.fail(self) }
        }
    }

    /// Strikes a QP that is in service, if `picks` its site. Returns whether it did.
    pub(super) fn strike_if(&self, victim: Victim, picks: impl FnOnce(&Site) -> bool) -> bool {
        self.enter_core(|core| {
            let picked = is_in_service(core) && picks(&self.site(core));
            if picked {
                self.strike(core, victim, &[Queue::Send, Queue::Receive]);
            }
            picked
        })
    }

    pub(super) fn die(&self, core: &mut Core) {
        self.faults.state().dies_at = None;
        self.node.faults.kill_device(&self.node);
        self.fail_by_fault(core, false);
    }

    /// Counts an arriving message. Returns whether the adapter stops placing data from here on.
    pub(super) fn begins_to_lie(&self, site: &Site) -> bool {
        let Some(Effect::AckAndDie { within }) = self.effects(Occasion::Message, site).next()
        else {
            return false;
        };
        self.faults.state().dies_at = Some(os::now() + within);
        true
    }

    /// TCP has acknowledged the bytes, so an iWARP adapter that lies need only drop them.
    #[cold]
    pub fn fault_swallows_segment(&self, core: &mut Core, begins: Option<bool>) -> bool {
        let has_lied = self.faults.state().dies_at.is_some();
        let lies = has_lied || (begins == Some(true) && self.begins_to_lie(&self.site(core)));
        if lies && begins.is_none() {
            self.die(core);
        }
        self.plan_faults(os::now());
        lies
    }

    /// A fault here or at a local peer has cost this QP an answer. The QP must be locked.
    #[cold]
    pub fn note_injected_loss(&self) {
        let mut state = self.faults.state();
        (state.known_loss, state.lossy_until) = (true, Some(os::now() + AFTERMATH));
        self.faults.mode.store(ENGAGED | LOSSY, Relaxed);
    }

    /// Acts on a change of the device's faults.
    pub fn follow_faults(&self) {
        self.enter_core(|core| {
            if self.node.faults.is_dead() {
                self.fail_by_fault(core, false);
            } else if [Queue::Send, Queue::Receive].iter().any(|&queue| self.cq(queue).was_struck())
            {
                self.fail_by_fault(core, true);
            }
            self.plan_faults(os::now());
            if self.faults.are_engaged() {
                self.shut_out_peers();
            }
        });
    }

    /// Ends every turn of a QP that has faults.
    #[cold]
    pub fn end_faulty_turn(&self, link: &mut QpLink<'_>) {
        let now = os::now();
        packets::send_due(link);
        self.plan_faults(now);
    }

    /// Sets the QP's mode and its timer. All that was due by `now` has been tried.
    pub(super) fn plan_faults(&self, now: Time) {
        let mut state = self.faults.state();
        let next = state.deadlines(now).min();
        let is_busy = next.is_some() || state.outgoing.next_due().is_some();
        let own = if is_busy { ENGAGED | LOSSY } else { 0 };
        self.faults.mode.store(self.node.faults.mode() | own, Relaxed);
        // A timer that rang while the QP had no faults is still on record.
        let pending = state.timer.filter(|&timer| now < timer);
        if let Some(next) = next.filter(|&next| pending.is_none_or(|timer| next < timer)) {
            state.timer = Some(next);
            self.node.reactor.restart(&self.fault_timer, next, self.me.clone());
        }
    }

    /// Does what has come due.
    #[cold]
    pub fn run_fault_timer(&self) {
        let expire = |core: &mut Core| {
            let (now, mut state) = (os::now(), self.faults.state());
            let State { timer, paced_until, lossy_until, stalled_until: [out, into], .. } =
                &mut **state;
            for time in [timer, paced_until, lossy_until, out, into] {
                time.take_if(|time| *time <= now);
            }
            let dies = state.dies_at.is_some_and(|time| time <= now);
            drop(state);
            if dies {
                self.die(core);
            }
        };
        if self.node.settings.is_iwarp() {
            self.enter_iwarp(|attachment, core| {
                expire(core);
                attachment.resume(core, self);
                self.plan_faults(os::now());
            });
        } else {
            self.enter(|transport, cx| {
                expire(cx.core);
                packets::receive_late(transport, cx);
                transport.acknowledge(cx);
                transport.transmit(cx);
            });
        }
    }

    /// Lets go at once of all that faults hold up.
    pub fn release_held(&self) {
        if self.faults.are_engaged() {
            self.enter_core(|_| {
                self.hasten();
                self.faults.state().incoming.hasten();
            });
            self.run_fault_timer();
        }
    }

    /// A network delivers what was sent even if the sender is gone by then, and so must we. A last
    /// ACK that bad luck has lost goes again too: nobody will be left to repeat it.
    fn hasten(&self) {
        let mut state = self.faults.state();
        if let Some(ack) = state.lost_ack.take() {
            state.outgoing.admit(Held::new(ack, Vec::new()), &Fate::default(), os::now());
        }
        state.outgoing.hasten();
        (state.paced_until, state.stalled_until) = Default::default();
    }

    /// The program has taken the QP out of service, and its route is about to go.
    #[cold]
    pub fn retire_from_faults(&self, link: &mut QpLink<'_>) {
        self.hasten();
        packets::send_due(link);
        let mut state = self.faults.state();
        **state = State { dies_at: state.dies_at, timer: state.timer, ..State::default() };
    }
}

fn is_in_service(core: &Core) -> bool {
    !matches!(core.state(), QpState::Reset | QpState::Error)
}
