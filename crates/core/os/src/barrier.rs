//! Barriers for two threads that each store a word and then load the other's.
//!
//! Normally both need a fence, which costs a fifth of a small message. If one of the two runs far more
//! often, it can use [`light_barrier`], which costs nothing. The other then uses [`heavy_barrier`], which
//! has the kernel interrupt every processor concerned. A [`Streak`] says when that is worth it.

use std::sync::Once;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, compiler_fence, fence};
use std::time::Duration;

use rustix::thread::{MembarrierCommand, membarrier};

use crate::clock::{now, sleep};

/// No processor keeps a store to itself for nearly as long as this.
const STORE_DELAY: Duration = Duration::from_millis(10);

static IS_REGISTERED: AtomicBool = AtomicBool::new(false);
static SHORTEST_STREAK: AtomicU32 = AtomicU32::new(64);

/// Where the thread that uses the light barrier may be.
#[derive(Clone, Copy, Debug)]
pub enum Scope {
    ThisProcess,
    /// In any process that has [registered](register).
    AnyProcess,
}

/// Lets heavy barriers reach this process, if the kernel allows. That takes some milliseconds once the
/// process has a second thread. A forked child stays registered.
pub fn register() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let is_registered = membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok()
            && membarrier(MembarrierCommand::RegisterGlobalExpedited).is_ok();
        IS_REGISTERED.store(is_registered, Relaxed);
    });
}

/// Has light barriers used from the start, whatever they cost, so that short tests meet them too.
pub fn prefer_light() {
    SHORTEST_STREAK.store(0, Relaxed);
}

/// How many fences there must have been before a heavy barrier could pay.
#[inline]
pub fn shortest_streak() -> u32 {
    SHORTEST_STREAK.load(Relaxed)
}

/// Whether this process may use the two barriers in place of fences.
#[inline]
pub fn is_registered() -> bool {
    IS_REGISTERED.load(Relaxed)
}

#[inline(always)]
pub fn light_barrier() {
    compiler_fence(SeqCst);
}

/// Takes up to about 15 µs. It does not allocate.
#[cold]
pub fn heavy_barrier(scope: Scope) {
    fence(SeqCst);
    let command = match scope {
        Scope::ThisProcess => MembarrierCommand::PrivateExpedited,
        Scope::AnyProcess => MembarrierCommand::GlobalExpedited,
    };
    if membarrier(command).is_err() {
        // The program has forbidden the call since we registered.
        IS_REGISTERED.store(false, Relaxed);
        sleep(STORE_DELAY);
    }
}

/// Counts the fences that a light barrier would have saved. Each heavy barrier doubles the number that
/// is needed, up to as many as cost more than it does, unless they are rare. One thread at a time should
/// use it.
#[derive(Debug, Default)]
pub struct Streak {
    count: AtomicU32,
    doublings: AtomicU32,
    /// When the last heavy barrier was, in milliseconds. It wraps.
    barrier_at: AtomicU32,
}

impl Streak {
    const MAX_DOUBLINGS: u32 = 6;
    const RARE_MILLIS: u32 = 100;

    /// Counts `fences`, and returns whether it is time to change to the light barrier.
    #[inline]
    pub fn lengthen(&self, fences: u32) -> bool {
        let count = self.count.load(Relaxed).saturating_add(fences);
        self.count.store(count, Relaxed);
        let doublings = self.doublings.load(Relaxed);
        count > (shortest_streak() << doublings).max(doublings) && is_registered()
    }

    /// Something has happened that would have needed a heavy barrier.
    #[inline]
    pub fn restart(&self) {
        self.count.store(0, Relaxed);
    }

    pub fn note_heavy_barrier(&self) {
        self.restart();
        let now = (now().as_nanos() / 1_000_000) as u32;
        let is_rare = now.wrapping_sub(self.barrier_at.swap(now, Relaxed)) >= Self::RARE_MILLIS;
        let doublings = if is_rare { 0 } else { self.doublings.load(Relaxed) + 1 };
        self.doublings.store(doublings.min(Self::MAX_DOUBLINGS), Relaxed);
    }
}
