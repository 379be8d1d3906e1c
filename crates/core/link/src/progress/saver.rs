//! Adding the device's counts to the host's while it is busy, so that a kill loses few of them.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use softverbs_os as os;
use softverbs_report::Counters;

use super::{Reactor, Timer, Wake};

const INTERVAL: Duration = Duration::from_millis(250);
/// Saving reads every QP's meter, which should take a small part of the thread's time.
const INTERVAL_PER_QP: Duration = Duration::from_micros(100);

const IDLE: u8 = 0;
const DUE: u8 = 1;
/// The thread has woken only to find nothing new, which is no reason to look again.
const FOUND_NOTHING: u8 = 2;

/// Only the progress thread uses it.
pub(crate) struct CounterSaver {
    counters: Arc<Counters>,
    timer: Timer,
    state: AtomicU8,
}

impl CounterSaver {
    pub fn new(counters: &Arc<Counters>, reactor: &Arc<Reactor>) -> Arc<Self> {
        Arc::new_cyclic(|me| Self {
            counters: Arc::clone(counters),
            timer: reactor.timer(Weak::<Self>::clone(me)),
            state: AtomicU8::new(IDLE),
        })
    }

    /// The thread has been awake, as it is soon after any traffic.
    pub fn before_sleep(&self) {
        match self.state.load(Relaxed) {
            IDLE => {
                let interval = INTERVAL + INTERVAL_PER_QP * self.counters.meter_count() as u32;
                self.timer.restart(os::now() + interval);
                self.state.store(DUE, Relaxed);
            }
            FOUND_NOTHING => self.state.store(IDLE, Relaxed),
            _ => {}
        }
    }
}

impl Wake for CounterSaver {
    fn on_timer(self: Arc<Self>) {
        self.state.store(if self.counters.save() { IDLE } else { FOUND_NOTHING }, Relaxed);
    }
}
