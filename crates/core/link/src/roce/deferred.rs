//! QPs that have put off sending: an ACK that waits for the reply, or the next run of a stream.
//!
//! They send when a poll looks at the links, a CQ is armed, our thread takes over, or the process
//! exits. If the program has not been polling, a timer sees to it.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use softverbs_os::{self as os, await_release, lock};
use softverbs_proto::time::Time;
use softverbs_wire::Qpn;

use super::receiver::Receiver;
use crate::environment::Environment;
use crate::progress::{DeferredWork, Timer, Wake};

/// The longest that work waits when nobody is looking at the links.
const UNATTENDED_WAIT: Duration = Duration::from_micros(50);

pub(crate) struct DeferredQps {
    env: Arc<Environment>,
    receiver: Arc<dyn Receiver>,
    qps: Mutex<VecDeque<Qpn>>,
    any: DeferredWork,
    timer: Timer,
    is_timed: AtomicBool,
}

impl DeferredQps {
    pub(super) fn new(env: &Arc<Environment>, receiver: &Arc<dyn Receiver>) -> Arc<Self> {
        Arc::new_cyclic(|me| Self {
            env: Arc::clone(env),
            receiver: Arc::clone(receiver),
            qps: Mutex::default(),
            any: DeferredWork::default(),
            timer: env.reactor.timer(Weak::<Self>::clone(me)),
            is_timed: AtomicBool::new(false),
        })
    }

    /// Has the QP resumed at the next poll. Returns `false` if nobody is sure to poll.
    #[inline]
    pub fn defer_to_poll(&self, qpn: Qpn) -> bool {
        let mut qps = lock(&self.qps);
        if qps.back() != Some(&qpn) {
            qps.push_back(qpn);
        }
        drop(qps);
        self.any.leave(&self.env.attention)
    }

    /// Has the QP resumed soon, whatever the program does.
    #[inline]
    pub fn defer(&self, qpn: Qpn) {
        if !self.defer_to_poll(qpn) && !self.is_timed.swap(true, SeqCst) {
            self.timer.restart(os::now() + UNATTENDED_WAIT);
        }
    }

    /// Returns whether there was any QP. None may be locked.
    #[inline]
    pub fn flush(&self) -> bool {
        self.any.take() && self.resume(None)
    }

    /// Like [`Self::flush`], but passes over whatever stays locked until `limit`.
    pub(super) fn flush_by(&self, limit: Time) {
        if await_release(&self.qps, limit) {
            self.resume(Some(limit));
        }
    }

    fn resume(&self, limit: Option<Time>) -> bool {
        // A QP that puts off more waits for the next call.
        let count = lock(&self.qps).len();
        for qpn in std::iter::from_fn(|| lock(&self.qps).pop_front()).take(count) {
            self.receiver.send_pending(qpn, limit);
        }
        count > 0
    }
}

impl Wake for DeferredQps {
    fn on_timer(self: Arc<Self>) {
        self.is_timed.store(false, SeqCst);
        self.flush();
    }
}
