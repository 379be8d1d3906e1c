//! Queue pairs, as the program sees them.

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use softverbs_config::limits::{Limits, MAX_READ_DEPTH};
use softverbs_config::{Call, Settings, Transport};
use softverbs_diagnostics::explain::{ReceiveQueue, check_grh};
use softverbs_link::Route;
use softverbs_proto::explain::{Cause, Diagnosis, Subject};
use softverbs_proto::verbs::{
    Core, PostError, QpAttr, QpCaps, QpMask, QpSpec, QpState, QpType, RecvQueue, SendRequest, Sge,
};
use softverbs_queues::AsyncEvent;
use softverbs_queues::{Observer, QpQueues, ReceiveQp, XrcTarget};
use softverbs_report::resources::{Listing, Resource};
use softverbs_report::{Error, Result, within};
use softverbs_wire::{Gid, Key, Qpn, Srqn};

use super::context::Pd;
use super::cq::Cq;
use super::srq::Srq;
use crate::qp::{self, QpContext, QpHost, QpResources};

/// Every QP may send this much inline: adapters grant about as much unasked.
const MIN_INLINE_DATA: u32 = 64;
/// Q_Keys with this bit are for management.
const CONTROLLED_QKEY: u32 = 1 << 31;

#[derive(Clone, Debug)]
pub struct QpInit {
    pub kind: QpType,
    pub send_cq: Arc<Cq>,
    pub recv_cq: Arc<Cq>,
    pub srq: Option<Arc<Srq>>,
    pub caps: QpCaps,
    pub signal_all: bool,
    /// Identifies the QP in its events.
    pub tag: u64,
}

impl QpInit {
    /// What the QP gets, which is at least what it asks for.
    fn grant(&self, limits: &Limits) -> Result<QpCaps> {
        let (asked, &Limits { max_qp_wr, max_sge, max_inline_data, .. }) = (self.caps, limits);
        if self.kind == QpType::XrcRecv {
            return Ok(QpCaps::default());
        }
        let depth = |what, asked| {
            within(what, asked, 0, max_qp_wr).map(|depth| depth.next_power_of_two().min(max_qp_wr))
        };
        let mut caps = QpCaps {
            max_send_wr: depth("max_send_wr", asked.max_send_wr)?,
            max_send_sge: within("max_send_sge", asked.max_send_sge, 0, max_sge)?.max(1),
            max_inline_data: within("max_inline_data", asked.max_inline_data, 0, max_inline_data)?
                .max(MIN_INLINE_DATA.min(max_inline_data)),
            ..QpCaps::default()
        };
        if self.srq.is_none() && self.kind != QpType::XrcSend {
            caps.max_recv_wr = depth("max_recv_wr", asked.max_recv_wr)?;
            caps.max_recv_sge = within("max_recv_sge", asked.max_recv_sge, 0, max_sge)?.max(1);
        }
        Ok(caps)
    }

    /// As the least generous adapter would.
    fn grant_exactly(&self, limits: &Limits) -> Result<QpCaps> {
        let (asked, caps) = (self.caps, self.grant(limits)?);
        Ok(QpCaps {
            max_send_wr: caps.max_send_wr.min(asked.max_send_wr.max(1)),
            max_recv_wr: caps.max_recv_wr.min(asked.max_recv_wr.max(1)),
            max_inline_data: caps.max_inline_data.min(asked.max_inline_data),
            ..caps
        })
    }
}

/// A queue pair. Dropping it discards its work, its completions and its events.
pub struct Qp {
    context: Arc<QpContext>,
    /// The device refuses some requests that a send queue would take.
    is_restricted: bool,
    /// For a further handle on an XRC receive QP: that QP, and what takes its events. `context` then
    /// stays in RESET, and outside the device's table.
    opened: Option<(Arc<dyn ReceiveQp>, Arc<Observer>)>,
    _listing: Option<Listing>,
    init: QpInit,
    pd: Arc<Pd>,
}

impl Pd {
    pub fn create_qp(self: &Arc<Self>, init: QpInit) -> Result<Qp> {
        if init.kind == QpType::XrcRecv || init.srq.as_ref().is_some_and(|srq| srq.xrc.is_some()) {
            return Err(Error::Invalid("an XRC domain makes its own receive QPs for its SRQs"));
        }
        self.new_qp(init, None)
    }

    pub(super) fn new_qp(
        self: &Arc<Self>,
        mut init: QpInit,
        xrc: Option<Box<XrcTarget>>,
    ) -> Result<Qp> {
        let device = self.device();
        device.check_call(Call::CreateQp)?;
        let srq_context = init.srq.as_ref().map(|srq| srq.pd().context());
        let contexts =
            [init.send_cq.context(), init.recv_cq.context()].into_iter().chain(srq_context);
        if !contexts.into_iter().all(|context| Arc::ptr_eq(context, self.context())) {
            return Err(Error::Invalid("the PD, the CQs and the SRQ must be of one context"));
        }
        if device.settings().is_iwarp() && init.kind != QpType::Rc {
            return Err(Error::Unsupported("iWARP has only RC QPs"));
        }
        let limits = &device.settings().limits;
        init.caps = if device.settings().strict {
            init.grant_exactly(limits)?
        } else {
            init.grant(limits)?
        };
        self.has_had_ud_qp.fetch_or(init.kind == QpType::Ud, Relaxed);
        let make = |qpn| self.new_qp_context(&init, qpn, xrc);
        let context = device.qps().insert(device.join()?, limits.max_qp, make)?;
        if device.fault_table().any() {
            context.enter(|core| context.host.follow_faults(core));
        }
        let is_restricted = device.settings().is_iwarp() || limits.restrict_requests();
        let _listing = Some(device.list(Resource::Qp {
            qpn: context.host.qpn.get(),
            pd: self.listing.number(),
            cqs: [&init.send_cq, &init.recv_cq].map(|cq| cq.listing.number()),
            srq: init.srq.as_ref().map(|srq| srq.listing.number()),
            attributes: None,
        }));
        Ok(Qp { context, is_restricted, opened: None, _listing, init, pd: Arc::clone(self) })
    }

    /// Makes a further handle on the XRC receive QP `qp`.
    pub(super) fn new_handle(
        self: &Arc<Self>,
        init: QpInit,
        qpn: Qpn,
        qp: Arc<dyn ReceiveQp>,
    ) -> Result<Qp> {
        let (events, tag) = (Arc::clone(&self.context().events), init.tag);
        let observer: Arc<Observer> =
            Arc::new(move |event| events.push(AsyncEvent::Qp { tag, event }));
        qp.observe(Arc::downgrade(&observer));
        let (context, opened) = (self.new_qp_context(&init, qpn, None)?, Some((qp, observer)));
        Ok(Qp { context, is_restricted: false, opened, _listing: None, init, pd: Arc::clone(self) })
    }

    fn new_qp_context(
        &self,
        init: &QpInit,
        qpn: Qpn,
        xrc: Option<Box<XrcTarget>>,
    ) -> Result<Arc<QpContext>> {
        let spec = QpSpec {
            qpn,
            kind: init.kind,
            pd: self.id(),
            caps: init.caps,
            signal_all: init.signal_all,
            uses_srq: init.srq.is_some() || init.kind == QpType::XrcRecv,
            max_read_depth: MAX_READ_DEPTH,
        };
        let queues = QpQueues {
            send_cq: Arc::clone(&init.send_cq.ring),
            recv_cq: Arc::clone(&init.recv_cq.ring),
            srq: init.srq.as_ref().map(|srq| Arc::clone(&srq.shared)),
            xrc,
            events: Arc::clone(&self.context().events),
            tag: init.tag,
        };
        let device = self.device();
        let (memory, links, faults) = (&device.memory, device.links(), device.fault_table());
        QpContext::new(
            spec,
            QpResources { queues, memory, links, faults, buffers: device.buffers.as_ref() },
            [&init.recv_cq, &init.send_cq].map(|cq| Arc::clone(&cq.watched)),
        )
    }
}

impl Qp {
    #[inline]
    pub fn qpn(&self) -> Qpn {
        self.context.host.qpn
    }

    pub fn pd(&self) -> &Arc<Pd> {
        &self.pd
    }

    /// What the QP was created with, and the sizes that it was granted.
    pub fn init(&self) -> &QpInit {
        &self.init
    }

    /// The PSNs are those of the next request in each direction.
    pub fn query(&self) -> Result<QpAttr> {
        self.pd.device().live()?;
        self.opened.as_ref().map_or_else(|| Ok(self.context.query()), |(qp, _)| qp.query())
    }

    /// Counts a call of the program's on the QP, and fails if a fault says so.
    pub fn check_call(&self, call: Call) -> Result<()> {
        self.context.check_call(call)
    }

    /// Sets the attributes that `mask` selects, or changes nothing.
    pub fn modify(&self, attr: &QpAttr, mask: QpMask) -> Result<()> {
        if let Some((qp, _)) = &self.opened {
            return self.pd.device().live().and_then(|_| qp.modify(attr, mask));
        }
        self.context.check_call(Call::ModifyQp)?;
        self.pd.device().settings().check_modify(attr, mask)?;
        match self.pd.device().settings().transport {
            Transport::Roce | Transport::Infiniband => self.modify_ib(attr, mask),
            Transport::Iwarp => self.modify_iwarp(attr, mask),
        }
    }

    fn modify_ib(&self, attr: &QpAttr, mask: QpMask) -> Result<()> {
        let (host, links) = (&self.context.host, self.pd.device().links());
        self.context.with_lock(|core, _| core.check_modify(attr, mask))?;
        let topology = self.pd.device().ports().fresh_topology();
        if mask.contains(QpMask::PORT) {
            topology.port(attr.port)?;
        }
        if mask.contains(QpMask::QKEY)
            && attr.qkey & CONTROLLED_QKEY != 0
            && !rustix::process::geteuid().is_root()
        {
            return Err(Error::Forbidden("only root may use a Q_Key with its top bit set"));
        }
        let route_if = |bit, address| {
            let route = mask.contains(bit).then(|| {
                check_grh(self.pd.device().settings(), Subject::Qp(self.qpn()), address)?;
                let is_new = mask.contains(QpMask::DEST_QPN);
                let peer = if is_new { attr.dest_qp } else { self.query()?.dest_qp };
                Route::to(links, &topology, address, peer)
            });
            route.transpose()
        };
        let routes = [
            route_if(QpMask::AV, &attr.address)?,
            route_if(QpMask::ALT_PATH, &attr.alternate.address)?,
        ];
        if mask.contains(QpMask::AV) {
            self.pd.device().resolve_address(&attr.address)?;
        }
        if self.init.kind == QpType::Ud
            && mask.contains(QpMask::STATE)
            && attr.state == QpState::Rtr
        {
            links.join()?.1.keeper.open_all()?;
        }
        if host.is_strict() {
            host.diagnostics.audit_modify(attr, mask);
        }
        let ends =
            mask.contains(QpMask::STATE) && matches!(attr.state, QpState::Error | QpState::Reset);
        if ends {
            // An adapter would have acted on all that has arrived by now.
            links.drain();
        }
        self.context.modify(attr, mask, routes)
    }

    fn modify_iwarp(&self, attr: &QpAttr, mask: QpMask) -> Result<()> {
        if mask.contains(QpMask::PORT) {
            self.pd.device().port(attr.port)?;
        }
        if self.context.host.is_strict() {
            self.context.host.diagnostics.audit_modify(attr, QpMask::empty());
        }
        // An adapter would have acted on what has arrived by now.
        self.pd.device().links().poll();
        self.context.modify(attr, mask, [None, None])
    }

    /// The QP's latest failure, or the latest message that it dropped for a mistake.
    pub fn last_error(&self) -> Option<Diagnosis> {
        self.pd.device().last_error_of(self.qpn())
    }

    /// The connection manager has learnt how many Reads the peer serves at once.
    pub fn note_peer_depth(&self, depth: u8) {
        self.context.host.diagnostics.note_peer_depth(depth);
    }

    /// Has the QP receive what is sent to `mgid`. Attaching it again changes nothing.
    pub fn attach(&self, mgid: Gid) -> Result<()> {
        let device = self.pd.device();
        device.check_call(Call::AttachMcast)?;
        if self.init.kind != QpType::Ud || !mgid.ip().is_multicast() {
            return Err(Error::Invalid("only a UD QP can be attached, and to a multicast GID"));
        }
        device.ports().fresh_topology();
        device.dispatcher.attach(device.links(), self.qpn(), mgid)
    }

    pub fn detach(&self, mgid: Gid) -> Result<()> {
        let device = self.pd.device().live()?;
        // An adapter would have delivered all that has arrived by now.
        device.links().drain();
        let found = device.dispatcher.detach(self.qpn(), |group| group == mgid);
        if found { Ok(()) } else { Err(Error::Invalid("the QP is not attached to that group")) }
    }

    /// Whether it is attached to any group.
    pub fn is_attached(&self) -> bool {
        self.pd.device().live().is_ok_and(|device| device.dispatcher.is_attached(self.qpn()))
    }

    /// Carries out Writes by the direct route, with one system call and no completions. Each is an
    /// address and a length under `key`, and `data` has their bytes end to end. Returns how many of the
    /// first are done, which is none if requests are outstanding or the route is closed.
    pub fn scatter(&self, key: Key, writes: &[(u64, usize)], data: &[u8]) -> usize {
        let host = &self.context.host;
        let done = self.context.with_lock(|core, transport| {
            let qp::Transport::Ib(ib) = transport else { return None };
            let Route::Local(route) = &ib.routes.current else { return None };
            let is_idle = core.state() == QpState::Rts && core.sq.completed() == core.sq.posted();
            let peer = route.peer_memory().filter(|_| is_idle && host.is_plain())?;
            peer.scatter((core, host.keys()), (key, writes), data)
        });
        done.unwrap_or(0)
    }

    /// Lets `fill` queue requests, and then transmits them all.
    #[inline(always)]
    pub fn post_send<R>(&self, fill: impl FnOnce(&mut SendBatch<'_>) -> R) -> Result<R> {
        Ok(self.permit_send()?.post(fill))
    }

    /// Lets `post` send one request by the shortest way, if nothing about it or the QP is unusual.
    /// Otherwise this returns `None`, and [`Self::post_send`] must deal with the request.
    #[inline(always)]
    pub fn post_plain_send(
        &self,
        post: impl FnOnce(qp::PlainSend<'_>) -> Option<()>,
    ) -> Option<()> {
        if self.is_restricted { None } else { self.context.post_plain_send(post) }
    }

    /// Like [`Self::post_plain_send`], for a receive.
    #[inline(always)]
    pub fn post_plain_recv(
        &self,
        post: impl FnOnce(qp::PlainReceive<'_>) -> Option<()>,
    ) -> Option<()> {
        self.context.post_plain_recv(post)
    }

    /// The half of [`Self::post_send`] that can fail, for a caller whose `fill` must not be lost.
    #[inline]
    pub fn permit_send(&self) -> Result<SendPermit<'_>> {
        self.context.check_call(Call::PostSend).map(|()| SendPermit(self))
    }

    #[inline(always)]
    pub fn post_recv(&self, wr_id: u64, sges: &[Sge]) -> Result<()> {
        Ok(self.post_receives(|batch| batch.push(wr_id, sges))??)
    }

    /// Lets `fill` queue receives.
    #[inline(always)]
    pub fn post_receives<R>(&self, fill: impl FnOnce(&mut ReceiveBatch<'_>) -> R) -> Result<R> {
        let host = &self.context.host;
        if !host.is_plain() {
            return self.post_watched_receives(fill);
        }
        Ok(self.context.with_lock(|core, _| fill(&mut ReceiveBatch(Receives::Own(core, host)))))
    }

    #[cold]
    fn post_watched_receives<R>(&self, fill: impl FnOnce(&mut ReceiveBatch<'_>) -> R) -> Result<R> {
        self.context.check_call(Call::PostRecv)?;
        let host = &self.context.host;
        Ok(self.context.with_lock(|core, _| {
            let before = core.receives().len();
            let result = fill(&mut ReceiveBatch(Receives::Own(core, host)));
            if let Some(buffers) = &host.diagnostics.buffers {
                buffers.receives.add(ReceiveQueue::Own(host.qpn), &core.receives().after(before));
            }
            result
        }))
    }
}

/// Shows that a QP has passed the checks for posting one list of requests.
pub struct SendPermit<'a>(&'a Qp);

impl SendPermit<'_> {
    #[inline(always)]
    pub fn post<R>(self, fill: impl FnOnce(&mut SendBatch<'_>) -> R) -> R {
        let Qp { context, is_restricted, pd, .. } = self.0;
        let (host, restrictions) = (&context.host, is_restricted.then(|| pd.device().settings()));
        context.post_send(
            #[inline(always)]
            |core, transport| {
                fill(&mut SendBatch {
                    first: core.sq.posted(),
                    core,
                    transport,
                    host,
                    restrictions,
                })
            },
        )
    }
}

/// The receives of one [`Qp::post_receives`] or [`Srq::post_receives`]. The queue is locked
/// meanwhile.
pub struct ReceiveBatch<'a>(pub(super) Receives<'a>);

pub(super) enum Receives<'a> {
    Own(&'a mut Core, &'a QpHost),
    Shared(&'a mut RecvQueue),
}

impl ReceiveBatch<'_> {
    #[inline(always)]
    pub fn push(&mut self, wr_id: u64, sges: &[Sge]) -> Result<(), PostError> {
        match &mut self.0 {
            Receives::Own(core, host) => core.post_recv(*host, wr_id, sges),
            Receives::Shared(queue) => queue.push(wr_id, sges),
        }
    }
}

/// The requests of one [`Qp::post_send`]. The QP is locked meanwhile.
pub struct SendBatch<'a> {
    core: &'a mut Core,
    transport: &'a mut qp::Transport,
    host: &'a QpHost,
    restrictions: Option<&'a Settings>,
    first: u64,
}

impl SendBatch<'_> {
    /// Adds a request, which may leave at once.
    #[inline(always)]
    pub fn push(&mut self, request: &SendRequest<'_>) -> Result<(), PostError> {
        if let (qp::Transport::Ib(ib), None) = (&mut *self.transport, self.restrictions)
            && ib
                .write_at_once(self.core, (self.host, self.host.busy_keys()), request, false)
                .is_some()
        {
            return Ok(());
        }
        // The copy leaves the compiler free to keep `request` in registers.
        self.push_to(&{ *request }, Srqn::default())
    }

    /// Adds a request that waits for the end of the batch, with the SRQ that an XRC request names.
    pub fn push_to(&mut self, request: &SendRequest<'_>, srq: Srqn) -> Result<(), PostError> {
        self.restrictions.map_or(Ok(()), |settings| check_restrictions(settings, request))?;
        let posted = self.core.post_send_to(self.host, request, srq);
        posted.inspect_err(|&error| self.host.diagnostics.audit_refusal(self.core, error))
    }

    pub fn qpn(&self) -> Qpn {
        self.host.qpn
    }

    /// Why the queue is full, if it is so for good.
    pub fn jam(&self) -> Option<Cause> {
        self.core.jam()
    }

    /// Takes back every request of this batch, if all were added by [`Self::push_to`].
    pub fn cancel(&mut self) {
        self.core.sq.withdraw(self.first);
    }
}

fn check_restrictions(settings: &Settings, request: &SendRequest<'_>) -> Result<(), PostError> {
    if settings.is_iwarp() && !settings.iwarp.options.carries(&request.operation) {
        return Err(PostError::NotInIwarp);
    }
    if settings.limits.restrict_requests() {
        settings.limits.check_request(request)
    } else {
        Ok(())
    }
}

impl ReceiveQp for Qp {
    fn query(&self) -> Result<QpAttr> {
        self.query()
    }

    fn modify(&self, attr: &QpAttr, mask: QpMask) -> Result<()> {
        self.modify(attr, mask)
    }

    fn observe(&self, observer: Weak<Observer>) {
        if let Some(target) = &self.context.host.queues.xrc {
            target.observe(observer);
        }
    }
}

impl fmt::Debug for Qp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Qp")
            .field("qpn", &self.qpn())
            .field("kind", &self.init.kind)
            .finish_non_exhaustive()
    }
}

impl Drop for Qp {
    fn drop(&mut self) {
        let Ok(device) = self.pd.device().live() else { return };
        if self.opened.take().is_none() {
            let reset = QpAttr { state: QpState::Reset, ..QpAttr::default() };
            // Every state may go to RESET, and a packet that still finds the QP there is dropped.
            let _ = self.context.modify(&reset, QpMask::STATE, [None, None]);
            self.context.leave_rings();
            device.dispatcher.detach(self.qpn(), |_| true);
            device.qps().remove(self.qpn());
            [&self.init.send_cq, &self.init.recv_cq]
                .iter()
                .for_each(|cq| cq.watched.remove_closed());
        }
        let ours = |event: &AsyncEvent| matches!(*event, AsyncEvent::Qp { tag, .. } if tag == self.init.tag);
        self.pd.context().events.extract(ours);
    }
}
