//! The receives of an SRQ.

use std::sync::Arc;

use softverbs_os::BiasedMutex;
use softverbs_proto::verbs::{Receive, RecvQueue};

use crate::events::{AsyncEvent, EventQueue};

#[derive(Debug)]
pub struct SrqState {
    pub receives: RecvQueue,
    pub limit: u32,
}

/// The part of an SRQ that its QPs hold.
#[derive(Debug)]
pub struct SharedReceives {
    pub state: BiasedMutex<SrqState>,
    pub tag: u64,
    pub events: Arc<EventQueue<AsyncEvent>>,
}

impl SharedReceives {
    #[inline]
    pub fn take(&self, into: &mut Receive) -> bool {
        self.take_with(|receives| receives.take(into).then_some(())).is_some()
    }

    /// Lets `take` take a receive, or return `None`.
    #[inline(always)]
    pub fn take_with<R>(&self, take: impl FnOnce(&mut RecvQueue) -> Option<R>) -> Option<R> {
        let mut state = self.state.lock();
        let taken = take(&mut state.receives)?;
        if state.receives.len() < state.limit {
            self.raise_limit(&mut state);
        }
        Some(taken)
    }

    #[cold]
    fn raise_limit(&self, state: &mut SrqState) {
        state.limit = 0;
        self.events.push(AsyncEvent::SrqLimitReached { tag: self.tag });
    }
}
