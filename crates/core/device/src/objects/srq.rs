//! Shared receive queues.

use std::sync::Arc;

use softverbs_config::Call;
use softverbs_diagnostics::explain::ReceiveQueue;
use softverbs_os::BiasedMutex;
use softverbs_proto::verbs::{RecvQueue, Sge};
use softverbs_queues::AsyncEvent;
use softverbs_queues::{SharedReceives, SrqState, XrcMembership};
use softverbs_report::resources::{Listing, Resource};
use softverbs_report::{Result, within};
use softverbs_wire::Srqn;

use super::context::Pd;
use super::cq::Cq;
use super::qp::{ReceiveBatch, Receives};
use crate::quota::Share;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SrqAttr {
    pub max_wr: u32,
    pub max_sge: u32,
    /// If not 0, one event is raised when fewer receives than this are left.
    pub limit: u32,
}

#[derive(Debug)]
pub struct Srq {
    pub(super) shared: Arc<SharedReceives>,
    /// Its place in an XRC domain, and the CQ that its receives complete to.
    pub(super) xrc: Option<(XrcMembership, Arc<Cq>)>,
    pub(super) listing: Listing,
    pd: Arc<Pd>,
    _share: Share,
}

impl Pd {
    /// `tag` identifies the SRQ in its events. The limit starts unarmed.
    pub fn create_srq(self: &Arc<Self>, max_wr: u32, max_sge: u32, tag: u64) -> Result<Arc<Srq>> {
        self.new_srq(max_wr, max_sge, tag).map(Arc::new)
    }

    pub(super) fn new_srq(self: &Arc<Self>, max_wr: u32, max_sge: u32, tag: u64) -> Result<Srq> {
        self.device().check_call(Call::CreateSrq)?;
        let (share, limits) = (self.device().quotas.srqs.take()?, self.device().limits());
        within("the SRQ's size", max_wr, 1, limits.max_srq_wr)?;
        within("the SRQ's max_sge", max_sge, 0, limits.max_srq_sge)?;
        let state = BiasedMutex::new(SrqState {
            receives: RecvQueue::new(self.id(), max_wr, max_sge.max(1))?,
            limit: 0,
        });
        let shared =
            Arc::new(SharedReceives { state, tag, events: Arc::clone(&self.context().events) });
        let listing = self.device().list(Resource::Srq { pd: self.listing.number(), cq: None });
        Ok(Srq { shared, xrc: None, listing, pd: Arc::clone(self), _share: share })
    }
}

impl Srq {
    pub fn pd(&self) -> &Arc<Pd> {
        &self.pd
    }

    /// The number by which requests name it, if it is in an XRC domain.
    pub fn number(&self) -> Option<Srqn> {
        self.xrc.as_ref().map(|(membership, _)| membership.number)
    }

    pub fn query(&self) -> Result<SrqAttr> {
        self.pd.device().live()?;
        let SrqState { receives, limit } = &*self.shared.state.lock();
        Ok(SrqAttr { max_wr: receives.max_wr(), max_sge: receives.max_sge(), limit: *limit })
    }

    /// Resizes the SRQ and arms its limit, or changes nothing.
    pub fn modify(&self, max_wr: Option<u32>, limit: Option<u32>) -> Result<()> {
        self.pd.device().check_call(Call::ModifySrq)?;
        let max = self.pd.device().limits().max_srq_wr;
        let mut state = self.shared.state.lock();
        let size = max_wr.unwrap_or(state.receives.max_wr());
        within("the SRQ's size", size, state.receives.len().max(1), max)?;
        let limit = within("the SRQ's limit", limit.unwrap_or(state.limit), 0, size)?;
        state.receives.resize(size)?;
        state.limit = limit;
        Ok(())
    }

    #[inline]
    pub fn post_recv(&self, wr_id: u64, sges: &[Sge]) -> Result<()> {
        Ok(self.post_receives(|batch| batch.push(wr_id, sges))??)
    }

    /// See [`Qp::post_plain_recv`](crate::Qp::post_plain_recv).
    #[inline(always)]
    pub fn post_plain_recv(&self, wr_id: u64, sge: Sge) -> bool {
        self.pd.device().live().is_ok_and(|device| !device.fault_table().any())
            && self
                .shared
                .state
                .with_bias(|state| state.receives.push_one(wr_id, sge).then_some(()))
                .is_some()
    }

    /// Lets `fill` queue receives.
    #[inline]
    pub fn post_receives<R>(&self, fill: impl FnOnce(&mut ReceiveBatch<'_>) -> R) -> Result<R> {
        if self.pd.device().live()?.fault_table().any() {
            return self.post_watched_receives(fill);
        }
        Ok(fill(&mut ReceiveBatch(Receives::Shared(&mut self.shared.state.lock().receives))))
    }

    #[cold]
    fn post_watched_receives<R>(&self, fill: impl FnOnce(&mut ReceiveBatch<'_>) -> R) -> Result<R> {
        self.pd.device().check_call(Call::PostSrqRecv)?;
        let receives = &mut self.shared.state.lock().receives;
        let (before, result) =
            (receives.len(), fill(&mut ReceiveBatch(Receives::Shared(receives))));
        // Another process may fill the receives of an XRC SRQ.
        if let Some(buffers) = self.pd.device().buffers.as_ref().filter(|_| self.xrc.is_none()) {
            buffers.receives.add(self.queue(), &receives.after(before));
        }
        Ok(result)
    }

    fn queue(&self) -> ReceiveQueue {
        ReceiveQueue::Shared(Arc::as_ptr(&self.shared).addr())
    }
}

impl Drop for Srq {
    fn drop(&mut self) {
        if let Some(buffers) = self.pd.device().live().ok().and_then(|it| it.buffers.as_ref()) {
            buffers.receives.forget(self.queue());
        }
        let tag = self.shared.tag;
        self.shared.events.extract(|event| *event == AsyncEvent::SrqLimitReached { tag });
    }
}
