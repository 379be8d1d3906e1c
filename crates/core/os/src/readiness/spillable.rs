//! Descriptors of ours that spill out of the program's table when that fills up.
//!
//! `RLIMIT_NOFILE` bounds each table, and a thread can have a table of its own. A descriptor that
//! has moved to such a thread costs a context switch for each use, so all stay where they are until
//! the program's table is more than half full.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::{Arc, Mutex, Weak};

use rustix::event::epoll::EventFlags;
use rustix::io::{Errno, fcntl_dupfd_cloexec};
use rustix::process::{Resource, getrlimit};

use super::table_thread::FdTableThread;
use crate::wait::{Poller, Token};
use crate::{Epoch, Fd, PerProcess, lock};

/// The descriptors leave once this many eighths of the table are taken.
const SPILL_AT_EIGHTHS: u64 = 5;

enum Location {
    InTable(Fd),
    Spilled(Arc<FdTableThread>, RawFd),
}

/// A process's descriptors that have not spilled, by their addresses, and the threads that hold the
/// rest.
#[derive(Default)]
struct Registry {
    in_table: Mutex<HashMap<usize, Weak<Mutex<Location>>>>,
    threads: Mutex<Vec<Weak<FdTableThread>>>,
}

static REGISTRY: PerProcess<Registry> = PerProcess::new();

impl Registry {
    /// Moves every descriptor to a thread's table. Where the kernel allows no such table, they
    /// stay.
    fn spill_all(&self) {
        let mut threads = lock(&self.threads);
        threads.retain(|thread| thread.strong_count() > 0);
        let in_table: Vec<_> = lock(&self.in_table).values().filter_map(Weak::upgrade).collect();
        for entry in in_table {
            let mut location = lock(&entry);
            let Location::InTable(fd) = &*location else { continue };
            let offer = |thread: Arc<FdTableThread>| Some((thread.keep(fd.as_fd())?, thread));
            let kept = threads.iter().rev().filter_map(Weak::upgrade).find_map(offer);
            let Some((number, thread)) = kept.or_else(|| {
                offer(FdTableThread::start().ok()?)
                    .inspect(|new| threads.push(Arc::downgrade(&new.1)))
            }) else {
                return;
            };
            *location = Location::Spilled(thread, number);
            lock(&self.in_table).remove(&Arc::as_ptr(&entry).addr());
        }
    }
}

impl Drop for Location {
    fn drop(&mut self) {
        if let Self::Spilled(thread, number) = self {
            thread.close(*number);
        }
    }
}

/// A descriptor that does not count against the program's limit. A forked child does not keep it.
pub struct SpillableFd {
    location: Arc<Mutex<Location>>,
    epoch: Epoch,
}

impl SpillableFd {
    /// Takes charge of a descriptor that has just been opened, whose number therefore tells how
    /// full the table is.
    pub fn new(fd: Fd) -> Self {
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let is_nearly_full = fd.as_fd().as_raw_fd() as u64 >= limit / 8 * SPILL_AT_EIGHTHS;
        let (location, registry) = (Arc::new(Mutex::new(Location::InTable(fd))), REGISTRY.get());
        lock(&registry.in_table).insert(Arc::as_ptr(&location).addr(), Arc::downgrade(&location));
        if is_nearly_full {
            registry.spill_all();
        }
        Self { location, epoch: Epoch::current() }
    }

    /// Runs `call`, perhaps on a thread that has other descriptors under the program's numbers.
    /// So it must use no descriptor but this one, and must not go through the C library, where the
    /// loader would take the number for the program's.
    pub fn with<T: Send>(&self, call: impl FnOnce(BorrowedFd<'_>) -> T + Send) -> T {
        match &*lock(&self.location) {
            Location::InTable(fd) => call(fd.as_fd()),
            Location::Spilled(thread, number) => thread.with(*number, call),
        }
    }

    /// A duplicate in the program's table.
    ///
    /// # Errors
    ///
    /// If that is full.
    pub fn duplicate(&self) -> io::Result<Fd> {
        match &*lock(&self.location) {
            Location::InTable(fd) => Ok(Fd::open(|| fcntl_dupfd_cloexec(fd, 0))?),
            Location::Spilled(thread, number) => thread.lend(*number),
        }
    }

    /// Has an epoll set report `events` until the descriptor is closed. Events that an earlier
    /// call asked for may go on being reported.
    ///
    /// # Errors
    ///
    /// If the program's table or the set is full.
    pub fn watch(&self, set: &Poller, token: Token, events: EventFlags) -> io::Result<()> {
        let join = |fd: &Fd| match set.add(fd, token, events) {
            Err(Errno::EXIST) => set.modify(fd, token, events),
            outcome => outcome,
        };
        match &*lock(&self.location) {
            Location::InTable(fd) => Ok(join(fd)?),
            Location::Spilled(thread, number) => Ok(join(&thread.lend(*number)?)?),
        }
    }
}

impl Drop for SpillableFd {
    fn drop(&mut self) {
        if self.epoch.is_inherited() {
            std::mem::forget(self.location.clone());
        } else {
            lock(&REGISTRY.get().in_table).remove(&Arc::as_ptr(&self.location).addr());
        }
    }
}

impl std::fmt::Debug for SpillableFd {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("SpillableFd").finish_non_exhaustive()
    }
}
