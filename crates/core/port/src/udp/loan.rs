//! A QP's [`Lender`], which it earns by sending and loses by being idle.

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use softverbs_os::reactor::{Reactor, Timer, Wake};
use softverbs_os::{self as os, lock};

use super::lender::Lender;

const IDLE_TIME: Duration = Duration::from_millis(250);

pub struct Loan {
    state: Mutex<State>,
    timer: Timer,
}

#[derive(Default)]
struct State {
    /// Absent while a batch has it.
    lender: Option<Box<Lender>>,
    is_used: bool,
    is_timed: bool,
}

impl Loan {
    /// A QP gets a lender after this much in bursts. Clearing its pages then costs a few percent.
    pub const EARNING_BYTES: u32 = 8 << 20;

    pub fn new(reactor: &Arc<Reactor>) -> Arc<Self> {
        Arc::new_cyclic(|me| Self {
            state: Mutex::default(),
            timer: reactor.timer(Weak::<Self>::clone(me)),
        })
    }

    /// No batch may have the lender.
    pub fn renew(&self) {
        self.give_back(self.take().or_else(Lender::new));
    }

    pub fn take(&self) -> Option<Box<Lender>> {
        lock(&self.state).lender.take()
    }

    pub fn give_back(&self, lender: Option<Box<Lender>>) {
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
