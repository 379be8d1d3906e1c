//! A QP's [`RunLender`], which it earns by sending and loses by being idle.

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use softverbs_os::reactor::{Reactor, Timer, Wake};
use softverbs_os::{self as os, lock};

use super::lender::RunLender;

const IDLE_TIME: Duration = Duration::from_millis(250);

/// A QP gets a lender after this much in long sends. Clearing its pages then costs a few percent.
pub const EARNING_BYTES: u32 = 8 << 20;

pub struct Loan {
    state: Mutex<State>,
    timer: Timer,
}

struct State {
    /// Absent while it is sending.
    lender: Option<Box<RunLender>>,
    is_used: bool,
    is_timed: bool,
}

impl Loan {
    pub fn new(reactor: &Arc<Reactor>) -> Arc<Self> {
        Arc::new_cyclic(|me| Self {
            state: Mutex::new(State { lender: None, is_used: false, is_timed: false }),
            timer: reactor.timer(Weak::<Self>::clone(me)),
        })
    }

    /// The lender must not be out.
    pub fn renew(&self) {
        self.give_back(self.take().or_else(RunLender::new));
    }

    pub fn take(&self) -> Option<Box<RunLender>> {
        lock(&self.state).lender.take()
    }

    pub fn give_back(&self, lender: Option<Box<RunLender>>) {
        let Some(lender) = lender.filter(|lender| !lender.is_closed()) else { return };
        let mut state = lock(&self.state);
        (state.lender, state.is_used) = (Some(lender), true);
        if !std::mem::replace(&mut state.is_timed, true) {
            self.timer.restart(os::now() + IDLE_TIME);
        }
    }
}

impl Wake for Loan {
    fn on_timer(self: Arc<Self>) {
        let mut state = lock(&self.state);
        state.is_timed = std::mem::take(&mut state.is_used);
        if state.is_timed {
            self.timer.restart(os::now() + IDLE_TIME);
        } else {
            state.lender = None;
        }
    }
}
