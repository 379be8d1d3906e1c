//! ACKs that wait for the reply.
//!
//! An ACK of its own costs as much as the message that it answers, which doubles the time of a
//! ping-pong. So once a QP's program has shown that it answers each Send at once, the ACK leaves
//! with that answer. If none comes, it leaves at the next poll, when the progress thread takes
//! over, or when the QP is modified or the process exits. If the process ends in another way, the
//! keeper finds the ACK among its [pending responses](super::pending).

use std::sync::{Mutex, Weak};

use softverbs_proto::time::Time;

use crate::os::{await_release, lock};
use crate::progress::Chore;
use crate::qp::QpShared;

/// Sends in a row that were each followed by a reply. Short exchanges never get this far.
const PING_PONGS: u32 = 64;

/// Whether a QP's program replies to what it receives.
#[derive(Debug, Default)]
pub(crate) struct Habit {
    replies: u32,
    awaits_reply: bool,
}

impl Habit {
    /// A lone Send has been received. Returns whether its ACK should wait for the reply.
    #[inline]
    pub(super) fn on_message(&mut self) -> bool {
        if std::mem::replace(&mut self.awaits_reply, true) {
            self.replies = 0;
        }
        self.replies >= PING_PONGS
    }

    #[inline]
    pub fn on_request_sent(&mut self) {
        self.replies = self.replies.saturating_add(std::mem::take(&mut self.awaits_reply).into());
    }
}

#[derive(Default)]
pub(crate) struct LateAcks {
    qps: Mutex<Vec<Weak<QpShared>>>,
    any: Chore,
}

impl LateAcks {
    /// Puts off the ACK of `qp`. Returns `false` if nobody is sure to come back for it.
    #[inline]
    pub(super) fn defer(&self, qp: &QpShared) -> bool {
        lock(&self.qps).push(Weak::clone(&qp.me));
        self.any.leave(&qp.node.attention)
    }

    /// No QP may be locked.
    #[inline]
    pub fn flush(&self) {
        if self.any.take() {
            self.send(|_| true);
        }
    }

    /// Like [`Self::flush`], but passes over whatever stays locked until `limit`.
    pub fn flush_by(&self, limit: Time) {
        if await_release(&self.qps, limit) {
            self.send(|qp| qp.await_release(limit));
        }
    }

    fn send(&self, may_enter: impl Fn(&QpShared) -> bool) {
        let next = || lock(&self.qps).pop();
        while let Some(qp) = next() {
            if let Some(qp) = qp.upgrade().filter(|qp| may_enter(qp)) {
                qp.enter(|transport, cx| transport.acknowledge(cx));
            }
        }
    }
}
