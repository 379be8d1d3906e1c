//! The queues that QPs share: what lies behind the handles of CQs, SRQs and XRC domains.

mod channel;
mod completions;
mod dice;
mod events;
mod late;
mod shared_receives;
mod xrc;

use std::sync::Arc;

pub use channel::CompletionChannel;
pub use completions::CqRing;
pub use dice::{Dice, mix};
pub use events::{AsyncEvent, EventQueue, Subscribers};
pub use shared_receives::{SharedReceives, SrqState};
use softverbs_proto::verbs::{Completion, PdId, QpEvent, Queue, Receive};
use softverbs_wire::Srqn;
#[doc(hidden)]
pub use xrc::fuzz as fuzz_xrc;
pub use xrc::{
    Observer, OpenMode, ReceiveQp, XrcDomain, XrcFiles, XrcMembership, XrcSrq, XrcTarget,
};

/// Where one QP's completions and events go, and where its shared receives come from.
pub struct QpQueues {
    pub send_cq: Arc<CqRing>,
    pub recv_cq: Arc<CqRing>,
    pub srq: Option<Arc<SharedReceives>>,
    /// For an XRC receive QP, this stands in for the SRQ and the CQs.
    pub xrc: Option<Box<XrcTarget>>,
    pub events: Arc<EventQueue<AsyncEvent>>,
    /// Identifies the QP in its events.
    pub tag: u64,
}

impl QpQueues {
    #[inline]
    pub fn cq(&self, queue: Queue) -> &CqRing {
        if queue == Queue::Send { &self.send_cq } else { &self.recv_cq }
    }

    /// Returns the completion's position, or `None` if its CQ has overrun.
    #[inline]
    pub fn complete(&self, queue: Queue, completion: &Completion) -> Option<u64> {
        match &self.xrc {
            Some(target) => target.complete(completion).then_some(0),
            None => self.cq(queue).push(completion),
        }
    }

    /// That of the CQ to which [`Self::complete`] adds.
    pub fn capacity(&self, queue: Queue) -> u32 {
        let of_srq = self.xrc.as_ref().and_then(|xrc| xrc.capacity());
        of_srq.unwrap_or_else(|| self.cq(queue).capacity())
    }

    #[inline]
    pub fn take_shared_receive(&self, into: &mut Receive) -> bool {
        match &self.xrc {
            Some(target) => target.take_receive(into),
            None => self.srq.as_ref().is_some_and(|srq| srq.take(into)),
        }
    }

    pub fn select_srq(&self, srq: Srqn) -> Option<PdId> {
        self.xrc.as_ref()?.select(srq)
    }

    /// Shows the completions that `--shake` has put off.
    pub fn release_late(&self) {
        self.send_cq.release_late();
        self.recv_cq.release_late();
    }

    pub fn raise(&self, event: QpEvent) {
        // These say that the completions before them can be polled.
        if matches!(event, QpEvent::LastWqeReached | QpEvent::SendQueueDrained) {
            self.release_late();
        }
        self.events.push(AsyncEvent::Qp { tag: self.tag, event });
        self.xrc.as_ref().inspect(|target| target.raise(event));
    }
}
