//! Queue pairs, as the program sees them.

mod link;
mod paths;
mod shared;
mod table;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use softverbs_proto::verbs::{
    Core, PostError, QpAttr, QpCaps, QpMask, QpSpec, QpState, QpType, RecvQueue, SendRequest, Sge,
};
use softverbs_wire::{Qpn, Srqn};

pub(crate) use link::{QpLink, Route};
pub(crate) use paths::receive_off_path;
pub(crate) use shared::QpShared;
pub(crate) use table::QpTable;

use crate::error::within;
use crate::explain::{Cause, Diagnosis, Note};
use crate::fault::Call;
use crate::limits::{Limits, MAX_READ_DEPTH};
use crate::xrc::Target;
use crate::{AsyncEvent, Cq, Error, Pd, Result, Srq};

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
    pub(crate) shared: Arc<QpShared>,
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

    pub(crate) fn new_qp(
        self: &Arc<Self>,
        mut init: QpInit,
        xrc: Option<Box<Target>>,
    ) -> Result<Qp> {
        let node = self.node()?;
        node.check_call(Call::CreateQp)?;
        let srq_context = init.srq.as_ref().map(|srq| srq.pd().context());
        let contexts =
            [init.send_cq.context(), init.recv_cq.context()].into_iter().chain(srq_context);
        if !contexts.into_iter().all(|context| Arc::ptr_eq(context, self.context())) {
            return Err(Error::Invalid("the PD, the CQs and the SRQ must be of one context"));
        }
        if node.settings.is_iwarp() && init.kind != QpType::Rc {
            return Err(Error::Unsupported("iWARP has only RC QPs"));
        }
        let limits = &node.settings.limits;
        init.caps =
            if node.settings.strict { init.grant_exactly(limits)? } else { init.grant(limits)? };
        self.has_had_ud_qp.fetch_or(init.kind == QpType::Ud, Relaxed);
        let shared = node.qps.insert(node.join()?.slot(), limits.max_qp, |qpn| {
            let spec = QpSpec {
                qpn,
                kind: init.kind,
                pd: self.id(),
                caps: init.caps,
                signal_all: init.signal_all,
                uses_srq: init.srq.is_some() || xrc.is_some(),
                max_read_depth: MAX_READ_DEPTH,
            };
            QpShared::new(node, spec, (&init, xrc), &self.context().events)
        })?;
        if node.faults.any() {
            shared.follow_faults();
        }
        Ok(Qp { shared, init, pd: Arc::clone(self) })
    }
}

impl Qp {
    pub fn qpn(&self) -> Qpn {
        self.shared.qpn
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
        crate::error::check_epoch(self.shared.node.epoch)?;
        Ok(self.shared.enter(|transport, cx| {
            let (sq_psn, rq_psn) = transport.psns(cx.core);
            QpAttr { sq_psn, rq_psn, ..*cx.core.attr() }
        }))
    }

    /// Sets the attributes that `mask` selects, or changes nothing.
    pub fn modify(&self, attr: &QpAttr, mask: QpMask) -> Result<()> {
        let node = self.pd.node()?;
        self.shared.check_call(Call::ModifyQp)?;
        node.settings.limits.check_modify(attr, mask)?;
        if node.settings.is_iwarp() {
            return self.modify_iwarp(attr, mask);
        }
        self.shared.enter(|_, cx| cx.core.check_modify(attr, mask))?;
        let topology = node.fresh_topology();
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
                let is_new = mask.contains(QpMask::DEST_QPN);
                let peer = if is_new { attr.dest_qp } else { self.query()?.dest_qp };
                Route::to(node, &topology, address, peer)
            });
            route.transpose()
        };
        let routes = [
            route_if(QpMask::AV, &attr.address)?,
            route_if(QpMask::ALT_PATH, &attr.alternate.address)?,
        ];
        if self.init.kind == QpType::Ud
            && mask.contains(QpMask::STATE)
            && attr.state == QpState::Rtr
        {
            node.wire.keeper.open_all(node)?;
        }
        if node.settings.strict {
            self.shared.audit_modify(attr, mask);
        }
        let ends =
            mask.contains(QpMask::STATE) && matches!(attr.state, QpState::Error | QpState::Reset);
        if ends {
            // An adapter would have acted on all that has arrived by now.
            node.drain_links();
        }
        self.shared.modify(attr, mask, routes)
    }

    fn modify_iwarp(&self, attr: &QpAttr, mask: QpMask) -> Result<()> {
        let node = &self.shared.node;
        if mask.contains(QpMask::PORT) {
            node.fresh_topology().port(attr.port)?;
        }
        if node.settings.strict {
            self.shared.audit_modify(attr, QpMask::empty());
        }
        // An adapter would have acted on what has arrived by now.
        node.poll_links();
        self.shared.modify(attr, mask, [None, None])
    }

    /// The QP's latest failure, or the latest message that it dropped for a mistake.
    pub fn last_error(&self) -> Option<Diagnosis> {
        crate::error::check_epoch(self.shared.node.epoch)
            .ok()
            .and_then(|()| self.shared.last_error())
    }

    /// Lets `fill` queue requests, and then transmits them all.
    #[inline]
    pub fn post_send<R>(&self, fill: impl FnOnce(&mut SendBatch<'_>) -> R) -> Result<R> {
        Ok(self.permit_send()?.post(fill))
    }

    /// The half of [`Self::post_send`] that can fail, for a caller whose `fill` must not be lost.
    #[inline]
    pub fn permit_send(&self) -> Result<SendPermit<'_>> {
        crate::error::check_epoch(self.shared.node.epoch)?;
        self.shared.check_call(Call::PostSend)?;
        Ok(SendPermit(self))
    }

    #[inline]
    fn fill_and_transmit<R>(&self, fill: impl FnOnce(&mut SendBatch<'_>) -> R) -> R {
        if self.shared.node.settings.is_iwarp() {
            return self.shared.enter_iwarp(|attachment, core| {
                let (host, first) = (&*self.shared, core.sq.posted());
                let result = fill(&mut SendBatch { first, core, host });
                if host.node.settings.strict {
                    host.audit_posted(core, first);
                }
                host.strike_requests(core, first);
                if attachment.is_holding() && core.sq.posted() > first {
                    host.note_holding();
                }
                attachment.transmit(core, host);
                result
            });
        }
        self.shared.enter(|transport, cx| {
            let first = cx.core.sq.posted();
            let result = fill(&mut SendBatch { first, core: cx.core, host: cx.host });
            if cx.host.node.settings.strict && cx.host.audit_posted(cx.core, first) {
                cx.link.tell(&Note::Ask);
            }
            cx.host.strike_requests(cx.core, first);
            transport.transmit(cx);
            if cx.link.has_request() {
                transport.acknowledge(cx);
            }
            result
        })
    }

    #[inline]
    pub fn post_recv(&self, wr_id: u64, sges: &[Sge]) -> Result<()> {
        crate::error::check_epoch(self.shared.node.epoch)?;
        self.shared.check_call(Call::PostRecv)?;
        Ok(self.shared.post_receives(|batch| batch.push(wr_id, sges))?)
    }

    /// Lets `fill` queue receives.
    #[inline]
    pub fn post_receives<R>(&self, fill: impl FnOnce(&mut ReceiveBatch<'_>) -> R) -> Result<R> {
        crate::error::check_epoch(self.shared.node.epoch)?;
        self.shared.check_call(Call::PostRecv)?;
        Ok(self.shared.post_receives(fill))
    }
}

/// Leave to post one batch.
pub struct SendPermit<'a>(&'a Qp);

impl SendPermit<'_> {
    #[inline]
    pub fn post<R>(self, fill: impl FnOnce(&mut SendBatch<'_>) -> R) -> R {
        self.0.fill_and_transmit(fill)
    }
}

/// The receives of one [`Qp::post_receives`] or [`Srq::post_receives`]. The queue is locked
/// meanwhile.
pub struct ReceiveBatch<'a>(pub(crate) Receives<'a>);

pub(crate) enum Receives<'a> {
    Own(&'a mut Core, &'a QpShared),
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
    host: &'a QpShared,
    first: u64,
}

impl SendBatch<'_> {
    #[inline(always)]
    pub fn push(&mut self, request: &SendRequest<'_>) -> Result<(), PostError> {
        self.push_to(request, Srqn::default())
    }

    /// Like [`Self::push`], with the SRQ that an XRC request names.
    #[inline(always)]
    pub fn push_to(&mut self, request: &SendRequest<'_>, srq: Srqn) -> Result<(), PostError> {
        if self.host.is_restricted {
            let settings = &self.host.node.settings;
            if settings.is_iwarp() && !settings.iwarp.options.carries(&request.operation) {
                return Err(PostError::NotInIwarp);
            }
            if settings.limits.restrict_requests() {
                settings.limits.check_request(request)?;
            }
        }
        let posted = self.core.post_send_to(self.host, request, srq);
        posted.inspect_err(|&error| self.host.audit_refusal(self.core, error))
    }

    pub fn qpn(&self) -> Qpn {
        self.host.qpn
    }

    /// Why the queue is full, if it is so for good.
    pub fn jam(&self) -> Option<Cause> {
        self.core.jam()
    }

    /// Takes back every request of this batch.
    pub fn cancel(&mut self) {
        self.core.sq.withdraw(self.first);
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
        let Ok(node) = self.pd.node() else { return };
        let reset = QpAttr { state: QpState::Reset, ..QpAttr::default() };
        // Every state may go to RESET, and a packet that still finds the QP there is dropped.
        let _ = self.shared.modify(&reset, QpMask::STATE, [None, None]);
        node.groups.remove(self.qpn(), |_| true);
        node.qps.remove(self.qpn());
        let ours = |event: &AsyncEvent| matches!(*event, AsyncEvent::Qp { tag, .. } if tag == self.init.tag);
        self.pd.context().events.extract(ours);
    }
}
