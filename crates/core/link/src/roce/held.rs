//! The ACKs of Writes that [wait for the reply](softverbs_proto::ib::acks).
//!
//! The program is spinning on memory, so unlike [deferred work](super::deferred) they outlast our
//! thread's going to sleep. They leave with the reply, at the program's next poll, or by a timer.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use softverbs_os::{self as os, await_release, lock};
use softverbs_proto::time::Time;
use softverbs_wire::Qpn;

use super::receiver::Receiver;
use crate::environment::Environment;
use crate::progress::{DeferredWork, Timer, Wake};

const MAX_WAIT: Duration = Duration::from_millis(1);

pub(crate) struct HeldAcks {
    env: Arc<Environment>,
    receiver: Arc<dyn Receiver>,
    state: Mutex<State>,
    any: DeferredWork,
    timer: Timer,
}

#[derive(Default)]
struct State {
    /// Each QP with when its ACK is due, earliest first.
    qps: VecDeque<(Qpn, Time)>,
    is_timed: bool,
}

impl HeldAcks {
    pub(super) fn new(env: &Arc<Environment>, receiver: &Arc<dyn Receiver>) -> Arc<Self> {
        Arc::new_cyclic(|me| Self {
            env: Arc::clone(env),
            receiver: Arc::clone(receiver),
            state: Mutex::default(),
            any: DeferredWork::default(),
            timer: env.reactor.timer(Weak::<Self>::clone(me)),
        })
    }

    #[inline]
    pub fn hold(&self, qpn: Qpn) {
        lock(&self.state).qps.push_back((qpn, os::now() + MAX_WAIT));
        if !self.any.leave(&self.env.attention) {
            self.start_timer();
        }
    }

    /// Makes sure that what is held leaves in time. Our thread calls it whenever it has the links, so
    /// a program that polls needs no timer.
    #[inline]
    pub fn start_timer(&self) {
        if !self.any.is_left() {
            return;
        }
        let mut state = lock(&self.state);
        match state.qps.front() {
            None => _ = self.any.take(),
            Some(&(_, due)) if !state.is_timed => {
                state.is_timed = true;
                self.timer.restart(due);
            }
            Some(_) => {}
        }
    }

    /// Sends them all. No QP may be locked.
    #[inline]
    pub fn flush(&self) {
        if self.any.take() {
            self.send_due(os::now() + MAX_WAIT, None);
        }
    }

    /// Like [`Self::flush`], but passes over whatever stays locked until `limit`.
    pub(super) fn flush_by(&self, limit: Time) {
        if await_release(&self.state, limit) {
            self.send_due(os::now() + MAX_WAIT, Some(limit));
        }
    }

    fn send_due(&self, time: Time, limit: Option<Time>) {
        let next = || lock(&self.state).qps.pop_front_if(|(_, due)| *due <= time);
        std::iter::from_fn(next).for_each(|(qpn, _)| self.receiver.send_pending(qpn, limit));
    }
}

impl Wake for HeldAcks {
    fn on_timer(self: Arc<Self>) {
        lock(&self.state).is_timed = false;
        self.send_due(os::now(), None);
        self.start_timer();
    }
}
