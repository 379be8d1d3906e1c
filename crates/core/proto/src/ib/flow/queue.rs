//! QPs that wait for their turn to send.

use std::collections::{HashSet, VecDeque};

use softverbs_wire::Qpn;

/// A QP that is in the queue already keeps its place.
#[derive(Debug, Default)]
pub struct QpQueue {
    order: VecDeque<Qpn>,
    members: HashSet<Qpn>,
}

impl QpQueue {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.order.is_empty()
    }

    pub fn contains(&self, qpn: Qpn) -> bool {
        self.members.contains(&qpn)
    }

    pub fn push_back(&mut self, qpn: Qpn) {
        self.order.extend(self.members.insert(qpn).then_some(qpn));
    }

    pub fn push_front(&mut self, qpn: Qpn) {
        if self.members.insert(qpn) {
            self.order.push_front(qpn);
        }
    }

    pub fn pop_front(&mut self) -> Option<Qpn> {
        self.order.pop_front().inspect(|qpn| _ = self.members.remove(qpn))
    }

    pub fn take_all(&mut self) -> Vec<Qpn> {
        std::mem::take(self).order.into()
    }
}
