//! Who moves packets, and when.
//!
//! The calling thread does the work: posting transmits and polling receives. One thread of ours
//! takes over when the program is not polling. A program does not say when it stops, so while it
//! polls our thread is on *standby*: peers do not wake it, and it looks every millisecond whether
//! the program still polls. Otherwise it *arms* the links, so that the next packet wakes it, and
//! sleeps for good.

mod pacing;
mod saver;
mod sockets;
mod thread;

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

pub use pacing::SpinPolicy;
pub(crate) use saver::CounterSaver;
pub use sockets::{Polled, Socket, Sockets, TakenSockets};
pub use softverbs_os::Contention;
pub use softverbs_os::reactor::{Reactor, Timer, Wake, Watch};
pub(crate) use thread::{Served, run};

use crate::atomic::{AtomicBool, AtomicU32};
use softverbs_os::Padded;

/// Polls within one period of standby that count as busy polling. One that waits for events makes fewer.
pub const BUSY_POLLS: u32 = 16;

/// How busily the program polls, and whether anybody will look at the links without being woken.
#[derive(Debug, Default)]
pub struct Attention {
    polls: Padded<AtomicU32>,
    attended: Padded<AtomicBool>,
    /// Our thread is polling, and will arm the links when it stops.
    is_spinning: AtomicBool,
    has_woken_program: AtomicBool,
}

impl Attention {
    /// A poll that `worked` may have taken long, so fewer of those make a busy program.
    #[inline]
    pub fn note_poll(&self, worked: bool) {
        // It stops counting early, so that polling threads do not fight over the line.
        let polls = self.polls.load(Relaxed);
        if polls < BUSY_POLLS {
            self.polls.store(polls + if worked { BUSY_POLLS / 4 } else { 1 }, Relaxed);
        }
    }

    /// The program is about to wait for an event. Returns whether the links must be armed.
    pub fn note_waiting(&self) -> bool {
        self.polls.store(0, Relaxed);
        !self.is_spinning.load(SeqCst) && self.attended.swap(false, SeqCst)
    }

    /// A CQ's event has been raised. The program that it wakes may need our thread's processor.
    pub fn note_event(&self) {
        self.has_woken_program.store(true, Relaxed);
    }

    fn take_event(&self) -> bool {
        self.has_woken_program.load(Relaxed) && self.has_woken_program.swap(false, Relaxed)
    }

    /// Whether the links will be looked at soon even if nobody is woken.
    #[inline]
    pub fn is_attended(&self) -> bool {
        self.attended.load(SeqCst)
    }

    fn set_attended(&self, attended: bool) {
        self.attended.store(attended, SeqCst);
    }

    fn is_polling(&self) -> bool {
        self.polls.load(Relaxed) >= BUSY_POLLS
    }

    fn restart_count(&self) {
        self.polls.store(0, Relaxed);
    }
}

/// Marks work that the program has put off. Whoever arms the links does it first.
#[derive(Debug, Default)]
pub(crate) struct DeferredWork(AtomicBool);

impl DeferredWork {
    /// Returns `false` if nobody is sure to come back for it.
    #[inline]
    pub fn leave(&self, attention: &Attention) -> bool {
        self.0.store(true, SeqCst);
        attention.is_attended()
    }

    #[inline]
    pub fn is_left(&self) -> bool {
        self.0.load(SeqCst)
    }

    /// Returns whether there is any, which the caller must then do.
    #[inline]
    pub fn take(&self) -> bool {
        let waits = self.0.load(SeqCst);
        if waits {
            self.0.store(false, SeqCst);
        }
        waits
    }
}
