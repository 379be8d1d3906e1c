//! Where successful completions go: straight to a poll that is under way, or else to their CQ.

use softverbs_proto::verbs::{Completion, Host, Queue};
use softverbs_queues::CqRing;

use super::host::QpHost;

/// Whoever may take completions as they arise.
pub(crate) trait Poll {
    /// Takes the completion if it is meant for `cq` and may pass its queue, and returns whether so.
    fn offer(&mut self, cq: &CqRing, completion: &Completion) -> bool;

    /// Whether it has all that it asked for.
    fn is_full(&self) -> bool;
}

pub(super) struct NoPoll;

impl Poll for NoPoll {
    #[inline(always)]
    fn offer(&mut self, _: &CqRing, _: &Completion) -> bool {
        false
    }

    #[inline(always)]
    fn is_full(&self) -> bool {
        false
    }
}

/// A poll of `cq` that hands up to `room` more completions to `take`.
pub(crate) struct PollBatch<'a, F> {
    pub cq: &'a CqRing,
    pub room: usize,
    pub take: F,
}

impl<F: FnMut(&Completion)> Poll for PollBatch<'_, F> {
    #[inline(always)]
    fn offer(&mut self, cq: &CqRing, completion: &Completion) -> bool {
        let takes = std::ptr::eq(self.cq, cq) && self.room > 0 && cq.can_be_bypassed();
        if takes {
            self.room -= 1;
            (self.take)(completion);
        }
        takes
    }

    #[inline(always)]
    fn is_full(&self) -> bool {
        self.room == 0
    }
}

impl QpHost {
    /// Returns the completion's position in its CQ, or `None` if `poll` has it.
    #[inline(always)]
    pub(super) fn complete_to(
        &self,
        poll: &mut impl Poll,
        queue: Queue,
        completion: Completion,
    ) -> Option<u64> {
        (!poll.offer(self.queues.cq(queue), &completion)).then(|| self.enqueue(queue, completion))
    }

    #[inline(never)]
    fn enqueue(&self, queue: Queue, completion: Completion) -> u64 {
        self.complete(queue, &completion)
    }
}
