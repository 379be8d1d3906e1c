//! The device as one QP's state machines see it. Each call goes to the part that it concerns.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use softverbs_config::Promote;
use softverbs_link::Links;
use softverbs_link::progress::{Timer, Wake};
use softverbs_memory::{BusyKeys, Keys, MemoryTable, QpMemory};
use softverbs_os::{self as os, Epoch};
use softverbs_proto::explain::{Cause, KeyFault, Symptom};
use softverbs_proto::time::Time;
use softverbs_proto::verbs::{
    Completion, Core, Counter, Host, KeyChange, KeyError, Memory, PdId, Place, QpEvent, QpState,
    QpType, Queue, Receive,
};
use softverbs_queues::{QpQueues, XrcTarget};
use softverbs_report::LentMeter;
use softverbs_report::explain::Leniency;
use softverbs_volatile::{VolatileSlice, VolatileSliceMut};
use softverbs_wire::roce::AtomicOp;
use softverbs_wire::{Key, Qpn, Srqn};

use softverbs_diagnostics::explain::{Diagnostics, PostedBuffers, ReceiveQueue};
use softverbs_diagnostics::fault::{FaultTable, QpFaults};
use softverbs_diagnostics::shake::QpShake;

const RNR_GRACE: Duration = Duration::from_millis(500);

/// What a QP is made with.
pub(crate) struct QpResources<'a> {
    pub queues: QpQueues,
    pub memory: &'a Arc<MemoryTable>,
    pub links: &'a Arc<Links>,
    pub faults: &'a Arc<FaultTable>,
    pub buffers: Option<&'a Arc<PostedBuffers>>,
}

pub(crate) struct QpHost {
    pub qpn: Qpn,
    pub queues: QpQueues,
    pub meter: LentMeter,
    pub faults: QpFaults,
    pub diagnostics: Diagnostics,
    pub shake: Option<Box<QpShake>>,
    /// Under `--strict` or `--shake`.
    is_watched: bool,
    pub links: Arc<Links>,
    pub epoch: Epoch,
    memory: Arc<MemoryTable>,
    transport_timer: Timer,
    /// A completion was lost during this call, which is fatal to the QP.
    overran: AtomicBool,
}

impl QpHost {
    /// The QP's timers call `owner`.
    pub(super) fn new(qpn: Qpn, resources: QpResources<'_>, owner: Weak<dyn Wake>) -> Self {
        let QpResources { queues, memory, links, faults, buffers } = resources;
        let timer = || links.env.reactor.timer(Weak::clone(&owner));
        let meter = links.env.counters.lend_meter();
        Self {
            qpn,
            queues,
            faults: QpFaults::new(faults, qpn, timer()),
            diagnostics: Diagnostics::new(qpn, &links.env, &meter, buffers, timer()),
            shake: faults.dice().map(|dice| QpShake::new(dice, timer())),
            is_watched: links.env.settings.watches_program(),
            meter,
            links: Arc::clone(links),
            epoch: links.env.epoch,
            memory: Arc::clone(memory),
            transport_timer: timer(),
            overran: AtomicBool::new(false),
        }
    }

    #[inline]
    pub fn is_strict(&self) -> bool {
        self.diagnostics.buffers.is_some()
    }

    /// Whether the QP's packets could meet a fault or be looked at, so that they must be packets.
    pub(super) fn needs_packets(&self) -> bool {
        let env = &self.links.env;
        self.faults.are_engaged()
            || self.is_watched
            || env.capture.is_some()
            || env.settings.promote == Promote::Never
    }

    /// Whether the handle is this process's own, and no fault, `--strict` or `--shake` concerns its calls.
    #[inline(always)]
    pub fn is_plain(&self) -> bool {
        !self.epoch.is_inherited() && !self.faults.table.any()
    }

    /// Faults, `--strict` and `--shake` act on each request as it is posted.
    #[inline]
    pub(super) fn may_gather(&self) -> bool {
        !self.is_watched && !self.faults.are_engaged() && !self.links.env.sockets.are_taken()
    }

    /// Whether `--shake` keeps the requests that have just been posted from starting.
    #[inline]
    pub(super) fn holds_requests(&self, core: &Core) -> bool {
        self.shake.as_ref().is_some_and(|shake| shake.holds_requests(core))
    }

    /// Only a QP that is not strict may use it.
    pub fn keys(&self) -> &Keys {
        &self.memory.keys
    }

    /// Only a QP that is not strict may use it.
    #[inline(always)]
    pub fn busy_keys(&self) -> BusyKeys<'_> {
        BusyKeys::new(&self.memory.keys)
    }

    /// [`RecvQueue::place_whole`](softverbs_proto::verbs::RecvQueue::place_whole) for the QP's next
    /// receive, through a busy key.
    #[inline(always)]
    pub(super) fn place_whole<const PARTS: usize>(
        &self,
        (core, memory): (&mut Core, BusyKeys<'_>),
        parts: [(u32, VolatileSlice<'_>); PARTS],
    ) -> Option<u64> {
        let own = core.own_receives()?;
        match &self.queues.srq {
            None => own.place_whole(&memory, parts),
            Some(srq) => srq.take_with(
                #[inline(always)]
                |shared| shared.place_whole(&memory, parts),
            ),
        }
    }

    #[inline]
    pub(super) fn has_overrun(&self) -> bool {
        self.overran.load(Relaxed)
    }

    /// Fails the QP if a completion has been lost since it was locked, and returns whether so.
    #[inline]
    pub(super) fn fail_if_overrun(&self, core: &mut Core) -> bool {
        let overran = self.overran.load(Relaxed);
        if overran {
            self.fail_fatally(core);
        }
        overran
    }

    #[cold]
    pub(super) fn fail_fatally(&self, core: &mut Core) {
        if !matches!(core.state(), QpState::Error | QpState::Reset) {
            self.raise(QpEvent::Fatal);
            core.fail(self);
        }
        self.overran.store(false, Relaxed);
    }

    /// Has what the QP counts from now on go to the port that it uses now.
    pub(super) fn follow_path(&self, core: &Core) {
        let (attr, is_iwarp) = (core.attr(), self.links.env.settings.is_iwarp());
        let (port, mtu) = match core.spec().kind {
            QpType::Ud => (attr.port, None),
            _ if is_iwarp => {
                (attr.port, self.links.env.ports.topology().port(attr.port).ok().map(|it| it.mtu))
            }
            _ => (attr.address.port, Some(attr.path_mtu)),
        };
        self.meter.set_path(port, mtu);
    }

    /// The QP has been reset.
    pub(super) fn purge(&self) {
        self.queues.send_cq.purge(self.qpn);
        self.queues.recv_cq.purge(self.qpn);
        self.queues.xrc.as_ref().inspect(|target| target.reset());
        self.diagnostics.forget_causes();
    }

    #[inline(always)]
    fn memory(&self) -> impl Memory {
        let on_fault = |fault| self.diagnostics.note_key_fault(fault);
        let on_translated = |place: &Place, len| self.diagnostics.audit_access(place, len);
        QpMemory { table: &self.memory, qpn: self.qpn, on_fault, on_translated }
    }

    /// For `len` bytes at a `place` that lies in the PD of another process's XRC SRQ.
    #[cold]
    fn access_foreign<T>(
        &self,
        (place, len): (&Place, usize),
        access: impl FnOnce(&XrcTarget) -> Result<T, KeyError>,
    ) -> Result<T, KeyError> {
        let target = self.queues.xrc.as_ref().ok_or(KeyError::Domain)?;
        access(target).inspect_err(|&error| {
            if !target.was_held_up() {
                self.diagnostics.note_key_fault(KeyFault::new(error, place, len as u64));
            }
        })
    }

    #[cold]
    fn write_watched(&self, place: &Place, data: VolatileSlice<'_>) -> Result<(), KeyError> {
        let (memory, len) = (self.memory(), data.len() as u64);
        let Some(target) = self.memory.translate(place, len, self.qpn) else {
            return memory.write(place, data);
        };
        self.diagnostics.around_write((place, &target, len), || match &self.shake {
            Some(shake) => shake.write((&memory, self.keys()), (place, &target), data),
            None => memory.write(place, data),
        })
    }

    #[cold]
    fn atomic_watched(&self, place: &Place, op: AtomicOp) -> Result<u64, KeyError> {
        let target = self.memory.translate(place, 8, self.qpn).unwrap_or(*place);
        self.diagnostics.around_write((place, &target, 8), || self.memory().atomic(place, op))
    }
}

impl Memory for QpHost {
    #[inline]
    fn check(&self, place: &Place, len: u64) -> Result<(), KeyError> {
        if XrcTarget::is_foreign(place.pd) {
            return self.access_foreign((place, len as usize), |it| it.check(place, len));
        }
        self.memory().check(place, len)
    }

    fn read(&self, place: &Place, into: VolatileSliceMut<'_>) -> Result<(), KeyError> {
        if XrcTarget::is_foreign(place.pd) {
            return self.access_foreign((place, into.len()), |it| it.read(place, into));
        }
        self.memory().read(place, into)
    }

    fn write(&self, place: &Place, data: VolatileSlice<'_>) -> Result<(), KeyError> {
        if XrcTarget::is_foreign(place.pd) {
            return self.access_foreign((place, data.len()), |it| it.write(place, data));
        }
        if self.is_watched {
            self.write_watched(place, data)
        } else {
            self.memory().write(place, data)
        }
    }

    fn atomic(&self, place: &Place, op: AtomicOp) -> Result<u64, KeyError> {
        if XrcTarget::is_foreign(place.pd) {
            return self.access_foreign((place, 8), |it| it.atomic(place, op));
        }
        if self.is_watched {
            self.atomic_watched(place, op)
        } else {
            self.memory().atomic(place, op)
        }
    }

    fn is_private(&self, place: &Place, len: u64) -> bool {
        self.memory().is_private(place, len)
    }

    fn invalidate(&self, pd: PdId, key: Key) -> Result<(), KeyError> {
        match &self.queues.xrc {
            Some(target) if XrcTarget::is_foreign(pd) => target.invalidate(pd, key),
            _ => self.memory().invalidate(pd, key),
        }
    }

    fn change_key(&self, pd: PdId, change: &KeyChange) -> Result<(), KeyError> {
        self.memory().change_key(pd, change)
    }
}

impl Host for QpHost {
    #[inline]
    fn complete(&self, queue: Queue, completion: &Completion) -> u64 {
        if let (Queue::Receive, Some(buffers)) = (queue, &self.diagnostics.buffers) {
            buffers.on_arrival(self.qpn);
        }
        self.queues.complete(queue, completion).unwrap_or_else(|| {
            if !self.queues.cq(queue).has_injected_error() {
                self.diagnostics.note_overrun(self.queues.capacity(queue));
            }
            self.overran.store(true, Relaxed);
            u64::MAX
        })
    }

    #[inline]
    fn polled(&self) -> u64 {
        self.queues.send_cq.polled()
    }

    #[inline]
    fn take_shared_receive(&self, into: &mut Receive) -> bool {
        let is_taken = self.queues.take_shared_receive(into);
        if let (Some(buffers), Some(srq), true) =
            (&self.diagnostics.buffers, &self.queues.srq, is_taken)
        {
            buffers.receives.on_taken(
                ReceiveQueue::Shared(Arc::as_ptr(srq).addr()),
                self.qpn,
                into,
            );
        }
        is_taken
    }

    #[inline]
    fn injects_faults(&self) -> bool {
        self.faults.are_engaged()
    }

    fn withholds_receive(&self, core: &Core) -> bool {
        self.fault_withholds_receive(core)
    }

    fn on_receive_taken(&self, core: &mut Core) {
        self.inject_into_receive(core);
    }

    fn swallows_segment(&self, core: &mut Core, begins: Option<bool>) -> bool {
        self.fault_swallows_segment(core, begins)
    }

    fn select_srq(&self, srq: Srqn) -> Option<PdId> {
        self.queues.select_srq(srq)
    }

    fn was_held_up(&self) -> bool {
        self.queues.xrc.as_ref().is_some_and(|target| target.was_held_up())
    }

    fn is_held_up(&self) -> bool {
        self.queues.xrc.as_ref().is_some_and(|target| target.is_held_up())
    }

    #[inline]
    fn count(&self, queue: Queue, messages: u64, bytes: u64) {
        self.meter.count(queue, messages, bytes);
    }

    #[inline]
    fn add(&self, counter: Counter, more: u64) {
        self.meter.add(counter, more);
    }

    fn pkey(&self, index: u16) -> u16 {
        self.links.env.settings.pkeys().get(usize::from(index)).copied().unwrap_or_default()
    }

    fn lmc(&self) -> Option<u8> {
        let settings = &self.links.env.settings;
        settings.is_infiniband().then_some(settings.subnet.lmc)
    }

    fn raise(&self, event: QpEvent) {
        if event.is_error() {
            self.explain(Symptom::QpEvent(event));
        }
        self.queues.raise(event);
    }

    fn blame(&self, cause: Cause) {
        self.diagnostics.note_blame(cause);
    }

    fn suspect(&self, cause: Cause) {
        self.diagnostics.note_suspect(cause);
    }

    fn explain(&self, symptom: Symptom) {
        self.diagnostics.note_symptom(symptom);
    }

    fn shut_out_peers(&self) {
        self.links.fabric().inspect(|fabric| fabric.withdraw_qp(self.qpn));
    }

    fn rnr_grace(&self) -> Duration {
        let is_granted = Leniency::RnrRetries.is_granted(&self.links.env.settings);
        if is_granted && !self.faults.are_engaged() { RNR_GRACE } else { Duration::ZERO }
    }

    fn note_rnr_grace(&self) {
        Leniency::RnrRetries.note();
    }

    #[inline]
    fn now(&self) -> Time {
        os::now()
    }

    fn wake_at(&self, deadline: Time) {
        self.transport_timer.restart(deadline);
    }
}
