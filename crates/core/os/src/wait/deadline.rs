//! Waiting with a time limit.

use std::os::fd::BorrowedFd;
use std::sync::{Condvar, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::readable;

/// When a wait ends. With `None` it has no limit.
#[derive(Clone, Copy, Debug)]
pub struct Deadline(pub Option<Instant>);

impl Deadline {
    pub fn after(timeout: Option<Duration>) -> Self {
        Self(timeout.and_then(|timeout| Instant::now().checked_add(timeout)))
    }

    pub fn left(self) -> Option<Duration> {
        self.0.map(|deadline| deadline.saturating_duration_since(Instant::now()))
    }

    pub fn has_passed(self) -> bool {
        self.left() == Some(Duration::ZERO)
    }

    /// Sleeps until a descriptor may be readable. Returns false if the time has run out already.
    pub fn wait_for<const N: usize>(self, descriptors: [BorrowedFd<'_>; N]) -> bool {
        let left = self.left();
        readable(descriptors, left);
        left != Some(Duration::ZERO)
    }

    /// Waits on a condition variable while `condition` holds and there is time left.
    pub fn wait_while<'a, T>(
        self,
        changed: &Condvar,
        guard: MutexGuard<'a, T>,
        condition: impl FnMut(&mut T) -> bool,
    ) -> MutexGuard<'a, T> {
        match self.left() {
            Some(left) => {
                let woken = changed.wait_timeout_while(guard, left, condition);
                woken.unwrap_or_else(PoisonError::into_inner).0
            }
            None => changed.wait_while(guard, condition).unwrap_or_else(PoisonError::into_inner),
        }
    }
}
