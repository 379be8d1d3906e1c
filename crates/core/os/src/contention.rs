//! Whether to wait for a lock.

use std::sync::{Mutex, MutexGuard};

use crate::sync::{lock, try_lock};

/// What to do about a lock that another thread holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contention {
    /// For a polling program, which will be back.
    GiveWay,
    /// For the progress thread, which would otherwise spin on the work that it cannot take.
    Wait,
}

impl Contention {
    #[inline]
    pub fn lock<T>(self, mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
        match self {
            Self::Wait => Some(lock(mutex)),
            Self::GiveWay => try_lock(mutex).or_else(|| {
                // The other thread may be waiting for this very core.
                crate::sched::yield_now();
                None
            }),
        }
    }
}
