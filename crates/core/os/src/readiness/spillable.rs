//! Descriptors of ours that leave the program's table when that fills up.
//!
//! `RLIMIT_NOFILE` bounds each table, and a thread can have a table of its own. A descriptor that
//! has moved to such a *holder* costs a switch of threads for each use, so all stay where they
//! are until the program's table is more than half full.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::{Arc, Mutex, Weak};

use arc_swap::ArcSwapOption;
use rustix::event::epoll::EventFlags;
use rustix::io::{Errno, fcntl_dupfd_cloexec};
use rustix::process::{Resource, getrlimit};

use super::table_thread::FdTableThread;
use crate::wait::{Poller, Token};
use crate::{Epoch, Fd, lock};

/// The descriptors leave once this many eighths of the table are taken.
const CROWDED_EIGHTHS: u64 = 5;

enum Place {
    Here(Fd),
    Held(Arc<FdTableThread>, RawFd),
}

/// A process's descriptors that have not moved, by their addresses, and its holders.
struct Registry {
    residents: Mutex<HashMap<usize, Weak<Mutex<Place>>>>,
    holders: Mutex<Vec<Weak<FdTableThread>>>,
    epoch: Epoch,
}

impl Registry {
    /// A forked child gets a new one, since its parent's locks may be held.
    fn current() -> Arc<Self> {
        static CURRENT: ArcSwapOption<Registry> = ArcSwapOption::const_empty();
        loop {
            let known = CURRENT.load_full();
            if let Some(own) = known.as_ref().filter(|it| !it.epoch.is_inherited()) {
                return own.clone();
            }
            let (residents, holders) = Default::default();
            let new = Arc::new(Self { residents, holders, epoch: Epoch::current() });
            CURRENT.compare_and_swap(&known, Some(new));
            std::mem::forget(known);
        }
    }

    /// Moves every resident to a holder. Where the kernel allows none, they stay.
    fn clear_table(&self) {
        let mut holders = lock(&self.holders);
        holders.retain(|table_thread| table_thread.strong_count() > 0);
        let residents: Vec<_> = lock(&self.residents).values().filter_map(Weak::upgrade).collect();
        for resident in residents {
            let mut place = lock(&resident);
            let Place::Here(fd) = &*place else { continue };
            let offer = |table_thread: Arc<FdTableThread>| {
                Some((table_thread.keep(fd.as_fd())?, table_thread))
            };
            let kept = holders.iter().rev().filter_map(Weak::upgrade).find_map(offer);
            let Some((number, table_thread)) = kept.or_else(|| {
                offer(FdTableThread::start().ok()?)
                    .inspect(|new| holders.push(Arc::downgrade(&new.1)))
            }) else {
                return;
            };
            *place = Place::Held(table_thread, number);
            lock(&self.residents).remove(&Arc::as_ptr(&resident).addr());
        }
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        if let Self::Held(table_thread, number) = self {
            table_thread.close(*number);
        }
    }
}

/// A descriptor that does not count against the program's limit. A forked child does not keep it.
pub struct SpillableFd {
    place: Arc<Mutex<Place>>,
    registry: Arc<Registry>,
}

impl SpillableFd {
    /// Takes charge of a descriptor that has just been opened, whose number therefore tells how
    /// full the table is.
    pub fn new(fd: Fd) -> Self {
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let is_crowded = fd.as_fd().as_raw_fd() as u64 >= limit / 8 * CROWDED_EIGHTHS;
        let (place, registry) = (Arc::new(Mutex::new(Place::Here(fd))), Registry::current());
        lock(&registry.residents).insert(Arc::as_ptr(&place).addr(), Arc::downgrade(&place));
        if is_crowded {
            registry.clear_table();
        }
        Self { place, registry }
    }

    /// Runs `call`, perhaps on a thread that has other descriptors under the program's numbers.
    /// So it must use no descriptor but this one, and must not go through the C library, where the
    /// loader would take the number for the program's.
    pub fn with<T: Send>(&self, call: impl FnOnce(BorrowedFd<'_>) -> T + Send) -> T {
        match &*lock(&self.place) {
            Place::Here(fd) => call(fd.as_fd()),
            Place::Held(table_thread, number) => table_thread.with(*number, call),
        }
    }

    /// A duplicate in the program's table.
    ///
    /// # Errors
    ///
    /// If that is full.
    pub fn duplicate(&self) -> io::Result<Fd> {
        match &*lock(&self.place) {
            Place::Here(fd) => Ok(Fd::open(|| fcntl_dupfd_cloexec(fd, 0))?),
            Place::Held(table_thread, number) => table_thread.lend(*number),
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
        match &*lock(&self.place) {
            Place::Here(fd) => Ok(join(fd)?),
            Place::Held(table_thread, number) => Ok(join(&table_thread.lend(*number)?)?),
        }
    }
}

impl Drop for SpillableFd {
    fn drop(&mut self) {
        if self.registry.epoch.is_inherited() {
            std::mem::forget(self.place.clone());
        } else {
            lock(&self.registry.residents).remove(&Arc::as_ptr(&self.place).addr());
        }
    }
}

impl std::fmt::Debug for SpillableFd {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Aside").finish_non_exhaustive()
    }
}
