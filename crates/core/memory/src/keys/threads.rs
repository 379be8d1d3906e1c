//! Which entry of a table of keys each thread is using, if it has not added itself to the entry's count.
//!
//! Counting takes two locked instructions. So for a key that is used often, a thread only names the
//! entry in a record of its own, and whoever withdraws the key looks through the records.

use std::cell::{Cell, OnceCell};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use softverbs_os::barrier::Scope;
use softverbs_os::{Padded, thread_pointer};

use crate::atomic::{AtomicU64, back_off, heavy_barrier, light_barrier};
use crate::guard::handler::Readiness;

/// A thread that has ended leaves its record to the next with the same stack. Further threads count.
const MAX_THREADS: usize = 256;

struct Record {
    thread: AtomicUsize,
    /// The entry's address, or 0.
    entry: AtomicU64,
}

static RECORDS: [Padded<Record>; MAX_THREADS] =
    [const { Padded(Record { thread: AtomicUsize::new(0), entry: AtomicU64::new(0) }) }; _];

/// A thread that has a record.
#[derive(Clone, Copy)]
pub struct Thread {
    record: &'static Record,
    pub readiness: Readiness,
}

thread_local! {
    static OWN: Cell<Option<Thread>> = const { Cell::new(None) };
    static RECORD: OnceCell<Option<&'static Record>> = const { OnceCell::new() };
}

/// A use of an entry, which ends when this is dropped.
pub struct NamedUse(&'static Record);

/// Where the calling thread keeps its [`Thread`]. It cannot be passed to another.
#[derive(Clone, Copy)]
pub struct CallingThread(*const Cell<Option<Thread>>);

impl CallingThread {
    #[inline(always)]
    pub fn get() -> Self {
        Self(OWN.with(std::ptr::from_ref))
    }

    /// `None` until the thread has called [`Thread::prepare`].
    #[inline(always)]
    pub fn prepared(self) -> Option<Thread> {
        // SAFETY: the variable has no destructor, so it lasts as long as this thread.
        unsafe { &*self.0 }.get()
    }
}

impl Thread {
    /// Gives the calling thread a record, if one is left, and notes whether it is ready for a fault.
    pub fn prepare() {
        let thread = thread_pointer();
        let claims = |record: &&Record| {
            let claim = record.thread.compare_exchange(0, thread, Relaxed, Relaxed);
            claim.is_ok() || claim == Err(thread)
        };
        let claim = || RECORDS.iter().map(|padded| &padded.0).find(claims);
        let record = RECORD.with(|record| *record.get_or_init(claim));
        OWN.set(record.map(|record| Self { record, readiness: Readiness::of_thread() }));
    }

    /// The caller must look at the entry only afterwards.
    #[inline(always)]
    pub fn name(self, entry: usize) -> NamedUse {
        self.record.entry.store(entry as u64, Relaxed);
        // Either `await_uses` sees the name, or the caller sees what came before that call.
        light_barrier();
        NamedUse(self.record)
    }
}

impl Drop for NamedUse {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.entry.store(0, Release);
    }
}

/// Returns once the uses of `entry` that are under way have ended. It does not allocate.
pub fn await_uses(entry: usize) {
    heavy_barrier(Scope::ThisProcess);
    for record in RECORDS.iter().take_while(|record| record.thread.load(Relaxed) != 0) {
        (0..).take_while(|_| record.entry.load(Acquire) == entry as u64).for_each(back_off);
    }
}
