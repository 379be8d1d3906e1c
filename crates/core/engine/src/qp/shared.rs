//! The part of a QP that its links and timers hold: the state machines behind one lock, and the
//! device as they see it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use softverbs_proto::ib::{Context, Transport};
use softverbs_proto::iwarp;
use softverbs_proto::time::Time;
use softverbs_proto::verbs::{
    Access, Completion, Core, Host, KeyChange, KeyError, Memory, PdId, Place, QpAttr, QpEvent,
    QpMask, QpSpec, QpState, Queue, Receive,
};
use softverbs_volatile::{VolatileSlice, VolatileSliceMut};
use softverbs_wire::roce::AtomicOp;
use softverbs_wire::{Key, Qpn, Srqn};

use super::link::{QpLink, Route};
use super::{QpInit, paths};
use super::{ReceiveBatch, Receives};
use crate::counters::Meter;
use crate::cq::CqRing;
use crate::explain::{Cause, Note, Peer, Symptom, Trouble};
use crate::fault::QpFaults;
use crate::iwarp::Attachment;
use crate::node::Node;
use crate::os::{self, lock};
use crate::progress::{Contention, Timer, Wake};
use crate::srq::SharedReceives;
use crate::xrc::Target;
use crate::{AsyncEvent, EventQueue, Result};

const RNR_GRACE: Duration = Duration::from_millis(500);

struct Locked {
    core: Core,
    transport: Transport,
    /// The current one, and the alternate.
    routes: [Route; 2],
    iwarp: Attachment,
}

pub(crate) struct QpShared {
    pub node: Arc<Node>,
    pub qpn: Qpn,
    pub me: Weak<Self>,
    pub meter: Arc<Meter>,
    /// The device refuses some requests that a send queue would take.
    pub(super) is_restricted: bool,
    pub faults: QpFaults,
    transport_timer: Timer,
    pub fault_timer: Timer,
    meter_number: usize,
    locked: Mutex<Locked>,
    send_cq: Arc<CqRing>,
    recv_cq: Arc<CqRing>,
    srq: Option<Arc<SharedReceives>>,
    /// For an XRC receive QP, this stands in for the SRQ and the CQs.
    xrc: Option<Box<Target>>,
    events: Arc<EventQueue<AsyncEvent>>,
    tag: u64,
    /// A completion was lost during this call, which is fatal to the QP.
    overran: AtomicBool,
    pub trouble: Trouble,
}

impl QpShared {
    pub(super) fn new(
        node: &Arc<Node>,
        spec: QpSpec,
        (init, xrc): (&QpInit, Option<Box<Target>>),
        events: &Arc<EventQueue<AsyncEvent>>,
    ) -> Result<Arc<Self>> {
        let locked = Locked {
            core: Core::new(spec)?,
            transport: Transport::new(spec.kind),
            routes: Default::default(),
            iwarp: Attachment::default(),
        };
        let (meter, meter_number) = node.counters.new_meter();
        Ok(Arc::new_cyclic(|me| Self {
            node: Arc::clone(node),
            qpn: spec.qpn,
            me: Weak::clone(me),
            meter,
            is_restricted: node.settings.is_iwarp() || node.settings.limits.restrict_requests(),
            faults: QpFaults::new(&node.faults),
            transport_timer: node.reactor.new_timer(),
            fault_timer: node.reactor.new_timer(),
            meter_number,
            locked: Mutex::new(locked),
            send_cq: Arc::clone(&init.send_cq.ring),
            recv_cq: Arc::clone(&init.recv_cq.ring),
            srq: init.srq.as_ref().map(|srq| Arc::clone(&srq.shared)),
            xrc,
            events: Arc::clone(events),
            tag: init.tag,
            overran: AtomicBool::new(false),
            trouble: Trouble::default(),
        }))
    }

    /// Runs `call` on the locked QP, and then settles what it did with the link.
    #[inline]
    pub fn enter<R>(
        &self,
        call: impl FnOnce(&mut Transport, &mut Context<'_, Self, QpLink<'_>>) -> R,
    ) -> R {
        let Locked { core, transport, routes, .. } = &mut *lock(&self.locked);
        let mut link = QpLink::new(self, routes, core.attr().path_mtu);
        let result = call(transport, &mut Context { core, host: self, link: &mut link });
        if self.overran.load(Relaxed) {
            self.fail_fatally(core);
        }
        link.finish(core, transport);
        result
    }

    /// Waits until the QP is seen unlocked, or gives up at `limit` and returns `false`.
    pub fn await_release(&self, limit: Time) -> bool {
        crate::os::await_release(&self.locked, limit)
    }

    /// Looks at the locked QP, and sets nothing in motion.
    pub fn inspect<R>(&self, look: impl FnOnce(&Core, &Transport, &Route, &Attachment) -> R) -> R {
        let Locked { core, transport, routes: [route, _], iwarp, .. } = &*lock(&self.locked);
        look(core, transport, route, iwarp)
    }

    /// [`Self::enter`] for an iWARP QP.
    #[inline]
    pub fn enter_iwarp<R>(&self, call: impl FnOnce(&mut Attachment, &mut Core) -> R) -> R {
        self.run_iwarp(&mut lock(&self.locked), call)
    }

    #[inline]
    pub fn try_enter_iwarp<R>(
        &self,
        contention: Contention,
        call: impl FnOnce(&mut Attachment, &mut Core) -> R,
    ) -> Option<R> {
        Some(self.run_iwarp(&mut *contention.lock(&self.locked)?, call))
    }

    #[inline]
    fn run_iwarp<R>(
        &self,
        Locked { core, iwarp, .. }: &mut Locked,
        call: impl FnOnce(&mut Attachment, &mut Core) -> R,
    ) -> R {
        let result = call(iwarp, core);
        if self.overran.load(Relaxed) {
            self.fail_fatally(core);
            iwarp.transmit(core, self);
        }
        result
    }

    #[cold]
    pub fn fail_fatally(&self, core: &mut Core) {
        if !matches!(core.state(), QpState::Error | QpState::Reset) {
            self.raise(QpEvent::Fatal);
            core.fail(self);
        }
        self.overran.store(false, Relaxed);
    }

    #[inline]
    pub fn cq(&self, queue: Queue) -> &CqRing {
        if queue == Queue::Send { &self.send_cq } else { &self.recv_cq }
    }

    /// Goes on sending, now that the link has room.
    pub fn resume(&self) {
        self.enter(|transport, cx| transport.transmit(cx));
    }

    #[inline]
    pub(super) fn post_receives<R>(&self, fill: impl FnOnce(&mut ReceiveBatch<'_>) -> R) -> R {
        fill(&mut ReceiveBatch(Receives::Own(&mut lock(&self.locked).core, self)))
    }

    #[inline]
    fn before_writing(&self, place: &Place, len: u64) {
        if let Some(buffers) = &self.node.buffers {
            buffers.on_write(&self.node.keys, self.qpn, place, len);
        }
    }

    /// Whether work has succeeded since the program found the CQ empty, and has yet to be polled.
    pub fn has_news(&self) -> bool {
        self.send_cq.has_news_of(self.qpn) || self.recv_cq.has_news_of(self.qpn)
    }

    fn purge_completions(&self) {
        self.send_cq.purge(self.qpn);
        self.recv_cq.purge(self.qpn);
        self.forget_causes();
    }

    /// The routes are where the address vectors in `attr` lead, if `mask` selects them.
    pub(super) fn modify(
        &self,
        attr: &QpAttr,
        mask: QpMask,
        [route, alternate]: [Option<Route>; 2],
    ) -> Result<()> {
        if self.node.settings.is_iwarp() {
            return self.enter_iwarp(|attachment, core| {
                iwarp::modify(core, self, attr, mask)?;
                attachment.transmit(core, self);
                if core.state() == QpState::Reset {
                    self.purge_completions();
                }
                Ok(())
            });
        }
        self.enter(|transport, cx| {
            if cx.core.state() == QpState::Sqe && attr.state == QpState::Rts {
                self.note_recovery();
            }
            // The same call may migrate to it.
            if let Some(alternate) = alternate {
                cx.core.check_modify(attr, mask)?;
                paths::set_alternate(cx, alternate, attr.alternate.port);
            }
            transport.modify(cx, attr, mask)?;
            if self.faults.are_engaged() && !cx.core.state().receives() {
                self.retire_from_faults(cx.link);
            }
            if cx.core.state() == QpState::Reset {
                cx.link.reroute(Route::default());
                *cx.link.alternate = Route::default();
                self.purge_completions();
            } else if let Some(route) = route.filter(|_| cx.core.attr().address == attr.address) {
                cx.link.reroute(route);
            }
            if mask.contains(QpMask::AV) {
                let pid = cx.link.local().and_then(|route| route.trusted_pid());
                self.note_peer(Peer { qp: Some(cx.core.attr().dest_qp), pid });
            }
            if self.node.settings.strict && mask.contains(QpMask::SQ_PSN) {
                cx.link.tell(&Note::Ask);
            }
            paths::follow_ports(transport, cx);
            Ok(())
        })
    }
}

impl Drop for QpShared {
    fn drop(&mut self) {
        if !self.node.epoch.is_inherited() {
            self.node.counters.retire(self.meter_number);
            self.node.reactor.cancel(&self.transport_timer);
            self.node.reactor.cancel(&self.fault_timer);
        }
    }
}

impl Wake for QpShared {
    fn on_timer(self: Arc<Self>) {
        // An answer that is waiting to be read is no silence.
        self.node.poll_links();
        if self.faults.are_engaged() {
            self.run_fault_timer();
        }
        self.enter(|transport, cx| transport.on_timer(cx));
    }
}

/// A key that names no region may still name a window.
impl Memory for QpShared {
    #[inline]
    fn check(&self, place: &Place, len: u64) -> Result<(), KeyError> {
        let Node { keys, windows, .. } = &*self.node;
        match keys.check(place, len) {
            Err(KeyError::Unknown) => {
                windows.follow((place, len), self.qpn, |place| keys.check(place, len)).map(drop)
            }
            verdict => verdict,
        }
        .map_err(|error| self.note_key_fault(error, place, len))
    }

    #[inline]
    fn read(&self, place: &Place, mut into: VolatileSliceMut<'_>) -> Result<(), KeyError> {
        let (Node { keys, windows, .. }, len) = (&*self.node, into.len() as u64);
        match keys.read(place, into.reborrow()) {
            Err(KeyError::Unknown) => windows
                .follow((place, len), self.qpn, |place| keys.read(place, into.reborrow()))
                .map(|read| read.unwrap_or_else(|| into.fill(0))),
            outcome => outcome,
        }
        .map_err(|error| self.note_key_fault(error, place, len))
    }

    #[inline]
    fn write(&self, place: &Place, data: VolatileSlice<'_>) -> Result<(), KeyError> {
        let (Node { keys, windows, .. }, len) = (&*self.node, data.len() as u64);
        self.before_writing(place, len);
        match keys.write(place, data) {
            Err(KeyError::Unknown) => {
                windows.follow((place, len), self.qpn, |place| keys.write(place, data)).map(drop)
            }
            outcome => outcome,
        }
        .map_err(|error| self.note_key_fault(error, place, len))
    }

    fn atomic(&self, place: &Place, op: AtomicOp) -> Result<u64, KeyError> {
        let Node { keys, windows, .. } = &*self.node;
        self.before_writing(place, 8);
        match keys.atomic(place, op) {
            Err(KeyError::Unknown) => windows
                .follow((place, 8), self.qpn, |place| keys.atomic(place, op))
                .and_then(|old| old.ok_or(KeyError::Unknown)),
            outcome => outcome,
        }
        .map_err(|error| self.note_key_fault(error, place, 8))
    }

    #[inline]
    fn is_private(&self, place: &Place, len: u64) -> bool {
        let Node { keys, windows, .. } = &*self.node;
        keys.is_private(place, len)
            || (keys.check(place, len) == Err(KeyError::Unknown)
                && windows.follow((place, len), self.qpn, |place| Ok(keys.is_private(place, len)))
                    == Ok(Some(true)))
    }

    fn invalidate(&self, pd: PdId, key: Key) -> Result<(), KeyError> {
        let place = Place { pd, key, addr: 0, needs: Access::REMOTE_WRITE };
        let outcome = self.node.windows.invalidate((pd, self.qpn), key);
        outcome.map_err(|error| self.note_key_fault(error, &place, 0))
    }

    fn change_key(&self, pd: PdId, change: &KeyChange) -> Result<(), KeyError> {
        self.node.windows.change(&self.node.keys, (pd, self.qpn), change).map_err(|error| {
            let (key, (addr, len), needs) = match *change {
                KeyChange::Bind(bind) if error == KeyError::WindowState => {
                    (bind.rkey, (0, 0), Access::empty())
                }
                KeyChange::Bind(bind) => (bind.region, (bind.addr, bind.len), bind.needs()),
                KeyChange::Invalidate(key) => (key, (0, 0), Access::empty()),
            };
            self.note_key_fault(error, &Place { pd, key, addr, needs }, len)
        })
    }
}

impl Host for QpShared {
    #[inline]
    fn complete(&self, queue: Queue, completion: &Completion) -> u64 {
        let cq = self.cq(queue);
        if let (Queue::Receive, Some(buffers)) = (queue, &self.node.buffers) {
            buffers.on_arrival(&self.node.keys, self.qpn);
        }
        let position = match &self.xrc {
            Some(target) => target.with_selected(|srq| srq.cq.push(completion)).flatten(),
            None => cq.push(completion),
        };
        position.unwrap_or_else(|| {
            let of_srq =
                self.xrc.as_ref().and_then(|xrc| xrc.with_selected(|srq| srq.cq.capacity()));
            if !cq.was_struck() {
                self.note_overrun(of_srq.unwrap_or_else(|| cq.capacity()));
            }
            self.overran.store(true, Relaxed);
            u64::MAX
        })
    }

    #[inline]
    fn polled(&self) -> u64 {
        self.send_cq.polled()
    }

    #[inline]
    fn take_shared_receive(&self, into: &mut Receive) -> bool {
        match &self.xrc {
            Some(target) => target.with_selected(|srq| srq.receives.take(into)) == Some(true),
            None => self.srq.as_ref().is_some_and(|srq| srq.take(into)),
        }
    }

    #[inline]
    fn injects_faults(&self) -> bool {
        self.faults.are_engaged()
    }

    fn withholds_receive(&self, core: &Core) -> bool {
        self.fault_withholds_receive(core)
    }

    fn on_receive_taken(&self, core: &mut Core) {
        self.strike_receive(core);
    }

    fn swallows_segment(&self, core: &mut Core, begins: Option<bool>) -> bool {
        self.fault_swallows_segment(core, begins)
    }

    fn select_srq(&self, srq: Srqn) -> Option<PdId> {
        self.xrc.as_ref()?.select(srq)
    }

    #[inline]
    fn count(&self, queue: Queue, messages: u64, bytes: u64) {
        self.meter.count(queue, messages, bytes);
    }

    fn raise(&self, event: QpEvent) {
        if event.is_error() {
            self.note_symptom(Symptom::QpEvent(event));
        }
        self.events.push(AsyncEvent::Qp { tag: self.tag, event });
    }

    fn blame(&self, cause: Cause) {
        self.note_blame(cause);
    }

    fn suspect(&self, cause: Cause) {
        self.note_suspect(cause);
    }

    fn explain(&self, symptom: Symptom) {
        self.note_symptom(symptom);
    }

    fn shut_out_peers(&self) {
        self.node.fabric().inspect(|fabric| fabric.close_gate(self.qpn));
    }

    fn rnr_grace(&self) -> Duration {
        let is_exact = self.node.settings.strict || self.faults.are_engaged();
        if is_exact { Duration::ZERO } else { RNR_GRACE }
    }

    #[inline]
    fn now(&self) -> Time {
        os::now()
    }

    fn wake_at(&self, deadline: Time) {
        self.node.reactor.restart(&self.transport_timer, deadline, self.me.clone());
    }
}
