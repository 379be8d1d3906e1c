//! Loom's checks of the hand-over from a polling program to our thread. The thread's own loop runs
//! here, on a node that has one ring and a clock of its own.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::{Attention, BUSY_POLLS, Chore, pacing};
use crate::shm::models::{Line, RING};
use softverbs_model::{check, spawn};

#[expect(clippy::duplicate_mod, reason = "to run it on this file's node and clock")]
#[path = "thread.rs"]
mod thread;

const PROGRESS: &str = "progress/mod.rs";

thread_local!(static CLOCK: Cell<Duration> = const { Cell::new(Duration::ZERO) });

mod os {
    use softverbs_proto::time::Time;

    use super::{CLOCK, Duration};
    pub use crate::os::sched;

    /// Time flies, so that a spin is over in a turn or two.
    pub fn now() -> Time {
        CLOCK.set(CLOCK.get() + Duration::from_micros(30));
        Time::default() + CLOCK.get()
    }
}

#[derive(Default)]
struct Reactor {
    sleeps_for_good: AtomicBool,
}

impl Reactor {
    fn wait(&self, timeout: Option<Duration>) {
        self.sleeps_for_good.store(timeout.is_none(), Relaxed);
        CLOCK.set(CLOCK.get() + timeout.unwrap_or_default());
    }
}

struct Node {
    attention: Attention,
    reactor: Reactor,
    line: Arc<Line>,
    chore: Chore,
    /// The record has been read, or the chore done.
    served: AtomicBool,
}

impl Node {
    /// Its program has been polling busily.
    fn new() -> Arc<Self> {
        CLOCK.set(Duration::ZERO);
        let (attention, reactor, chore, served) = Default::default();
        let node = Arc::new(Self { attention, reactor, line: Line::new(), chore, served });
        (0..BUSY_POLLS).for_each(|_| node.attention.note_poll(false));
        node
    }

    fn is_closed(&self) -> bool {
        self.reactor.sleeps_for_good.load(Relaxed)
    }

    fn deliver_mads(&self) {}

    fn follow_user(&self) {}

    fn do_chore(&self) {
        self.served.fetch_or(self.chore.take(), Relaxed);
    }

    fn poll_links(&self) -> bool {
        self.do_chore();
        self.line.read(|| self.served.store(true, Relaxed)).is_some()
    }

    fn arm_links(&self) -> bool {
        self.do_chore();
        self.line.arm()
    }

    fn disarm_links(&self) {
        self.line.disarm();
    }

    fn announce_spinning(&self) {
        self.line.announce_spinning();
    }
}

#[test]
fn no_record_is_stranded_when_the_program_stops_polling() {
    check(&[(RING, "must_wake_reader"), (RING, "fall_asleep")], || {
        let node = Node::new();
        let program = spawn(&node, |node| node.attention.note_poll(true));
        let peer = spawn(&node.line, Line::send);
        thread::run(&node);
        program.join().unwrap();
        peer.join().unwrap() || node.served.load(Relaxed)
    });
}

#[test]
fn a_chore_that_the_program_leaves_is_done_before_our_thread_sleeps() {
    check(&["leave", "is_attended", "set_attended", "take"].map(|name| (PROGRESS, name)), || {
        let node = Node::new();
        let program = spawn(&node, |node| node.chore.leave(&node.attention));
        thread::run(&node);
        !program.join().unwrap() || node.served.load(Relaxed)
    });
}
