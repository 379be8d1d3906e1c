//! A QP's [`Lender`], which it earns by sending and loses by being idle.

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use softverbs_os::reactor::{Reactor, Timer, Wake};
use softverbs_os::{self as os, lock};

const IDLE_TIME: Duration = Duration::from_millis(250);

/// A QP gets a lender after this much in long sends. Clearing its pages then costs a few percent.
pub const EARNING_BYTES: u32 = 8 << 20;

/// Pages, and the knowledge of which of them are free.
pub trait Lender: Send + 'static {
    /// `None` if the process has enough of them, or the system cannot make one.
    fn new() -> Option<Box<Self>>;

    /// Whether it will lend no more, and should be dropped.
    fn is_closed(&self) -> bool;
}

pub struct Loan<L> {
    state: Mutex<State<L>>,
    timer: Timer,
}

struct State<L> {
    /// Absent while it is sending.
    lender: Option<Box<L>>,
    is_used: bool,
    is_timed: bool,
}

impl<L: Lender> Loan<L> {
    pub fn new(reactor: &Arc<Reactor>) -> Arc<Self> {
        Arc::new_cyclic(|me| Self {
            state: Mutex::new(State { lender: None, is_used: false, is_timed: false }),
            timer: reactor.timer(Weak::<Self>::clone(me)),
        })
    }

    /// The lender must not be out.
    pub fn renew(&self) {
        self.give_back(self.take().or_else(L::new));
    }

    pub fn take(&self) -> Option<Box<L>> {
        lock(&self.state).lender.take()
    }

    pub fn give_back(&self, lender: Option<Box<L>>) {
        let Some(lender) = lender.filter(|lender| !lender.is_closed()) else { return };
        let mut state = lock(&self.state);
        (state.lender, state.is_used) = (Some(lender), true);
        if !std::mem::replace(&mut state.is_timed, true) {
            self.timer.restart(os::now() + IDLE_TIME);
        }
    }
}

impl<L: Lender> Wake for Loan<L> {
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
