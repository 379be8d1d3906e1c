//! The receives of an SRQ.

use std::sync::{Arc, Mutex};

use softverbs_os::lock;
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
    pub state: Mutex<SrqState>,
    pub tag: u64,
    pub events: Arc<EventQueue<AsyncEvent>>,
}

impl SharedReceives {
    #[inline]
    pub fn take(&self, into: &mut Receive) -> bool {
        let mut state = lock(&self.state);
        let taken = state.receives.take(into);
        if taken && state.receives.len() < state.limit {
            state.limit = 0;
            self.events.push(AsyncEvent::SrqLimitReached { tag: self.tag });
        }
        taken
    }
}
