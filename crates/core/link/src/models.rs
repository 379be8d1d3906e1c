//! Loom's checks of the hand-over from a polling program to our thread. The thread's own loop runs
//! here, on a device that has one ring and a clock of its own.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use softverbs_model::{check, spawn};
use softverbs_proto::time::Time;

use crate::progress::{self, Attention, BUSY_POLLS, DeferredWork, Served};
use crate::shm::models::{ModelRing, RING};

const PROGRESS: &str = "progress/mod.rs";

struct Device {
    attention: Attention,
    clock_nanos: AtomicU64,
    sleeps_for_good: AtomicBool,
    ring: Arc<ModelRing>,
    deferred: DeferredWork,
    /// The record has been read, or the deferred work done.
    served: AtomicBool,
}

impl Device {
    /// Its program has been polling busily.
    fn new() -> Arc<Self> {
        let (attention, clock_nanos, sleeps_for_good, deferred, served) = Default::default();
        let device = Arc::new(Self {
            attention,
            clock_nanos,
            sleeps_for_good,
            ring: ModelRing::new(),
            deferred,
            served,
        });
        (0..BUSY_POLLS).for_each(|_| device.attention.note_poll(false));
        device
    }

    fn do_deferred_work(&self) {
        self.served.fetch_or(self.deferred.take(), Relaxed);
    }

    fn advance_clock(&self, by: Duration) -> Time {
        Time::from_nanos(self.clock_nanos.fetch_add(by.as_nanos() as u64, Relaxed)) + by
    }
}

impl Served for Device {
    fn is_closed(&self) -> bool {
        self.sleeps_for_good.load(Relaxed)
    }

    fn attention(&self) -> &Attention {
        &self.attention
    }

    /// The clock runs fast, so that a spin is over in a turn or two.
    fn now(&self) -> Time {
        self.advance_clock(Duration::from_micros(30))
    }

    fn sleep(&self, timeout: Option<Duration>) {
        self.sleeps_for_good.store(timeout.is_none(), Relaxed);
        self.advance_clock(timeout.unwrap_or_default());
    }

    fn poll(&self) -> bool {
        self.do_deferred_work();
        self.ring.read(|| self.served.store(true, Relaxed)).is_some()
    }

    fn arm(&self) -> bool {
        self.do_deferred_work();
        self.ring.arm()
    }

    fn disarm(&self) {
        self.ring.disarm();
    }

    fn announce_spinning(&self) {
        self.ring.announce_spinning();
    }
}

#[test]
fn no_record_is_stranded_when_the_program_stops_polling() {
    check(&[(RING, "must_wake_reader"), (RING, "fall_asleep")], || {
        let device = Device::new();
        let program = spawn(&device, |device| device.attention.note_poll(true));
        let peer = spawn(&device.ring, ModelRing::send);
        progress::run(&*device);
        program.join().unwrap();
        peer.join().unwrap() || device.served.load(Relaxed)
    });
}

#[test]
fn work_that_the_program_leaves_is_done_before_our_thread_sleeps() {
    check(&["leave", "is_attended", "set_attended", "take"].map(|name| (PROGRESS, name)), || {
        let device = Device::new();
        let program = spawn(&device, |device| device.deferred.leave(&device.attention));
        progress::run(&*device);
        !program.join().unwrap() || device.served.load(Relaxed)
    });
}
