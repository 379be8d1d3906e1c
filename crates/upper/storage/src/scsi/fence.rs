//! Keeps a command that has been aborted or reset from changing the disk afterwards.
//!
//! A system call cannot be taken back, so whoever ends a command learns whether it is in the middle
//! of a change, and then holds back the answer. Only threads that make changes ever wait for one.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Condvar, Mutex, PoisonError};

use softverbs_os::lock;

/// One command's right to change the disk.
#[derive(Debug, Default)]
pub struct Permit {
    /// The unit's count of resets when the command arrived.
    resets: u64,
    state: Mutex<PermitState>,
    change_ended: Condvar,
}

#[derive(Debug, Default)]
struct PermitState {
    is_revoked: bool,
    is_changing: bool,
    /// Waking nobody would still cost each write a system call.
    is_awaited: bool,
}

impl Permit {
    pub fn new(resets: u64) -> Self {
        Self { resets, ..Self::default() }
    }

    /// Withdraws it and returns true, unless the command is changing the disk at this moment.
    pub fn try_revoke(&self) -> bool {
        let mut state = lock(&self.state);
        state.is_revoked |= !state.is_changing;
        state.is_revoked
    }

    /// Withdraws it, first waiting for a change that is under way.
    pub fn revoke(&self) {
        let mut state = lock(&self.state);
        state.is_awaited = true;
        let state = self.change_ended.wait_while(state, |state| state.is_changing);
        state.unwrap_or_else(PoisonError::into_inner).is_revoked = true;
    }

    pub fn is_revoked(&self) -> bool {
        lock(&self.state).is_revoked
    }

    fn begin_change(&self) -> bool {
        let mut state = lock(&self.state);
        state.is_changing = !state.is_revoked;
        state.is_changing
    }

    fn end_change(&self) {
        let mut state = lock(&self.state);
        state.is_changing = false;
        if state.is_awaited {
            self.change_ended.notify_all();
        }
    }
}

/// How many changes are under way that began since the last reset, and before it.
#[derive(Default)]
struct Changes {
    current: usize,
    stale: usize,
}

/// A unit's resets, and the changes to it that are under way.
#[derive(Default)]
pub struct Fence {
    /// It is raised only while `changes` is locked.
    resets: AtomicU64,
    changes: Mutex<Changes>,
    settled: Condvar,
}

impl Fence {
    pub fn resets(&self) -> u64 {
        self.resets.load(SeqCst)
    }

    pub fn was_reset_since(&self, permit: &Permit) -> bool {
        permit.resets != self.resets()
    }

    /// From now on, no command that arrived earlier begins a change.
    pub fn reset(&self) {
        let mut changes = lock(&self.changes);
        changes.stale += std::mem::take(&mut changes.current);
        self.resets.fetch_add(1, SeqCst);
    }

    /// Whether the changes that began before the last reset have ended.
    pub fn is_settled(&self) -> bool {
        lock(&self.changes).stale == 0
    }

    /// Makes a change, unless the command has been ended. It first waits for the changes from
    /// before a reset, which would otherwise land on top of it.
    pub fn change<T>(&self, permit: &Permit, work: impl FnOnce() -> T) -> Option<T> {
        let changes = self.settled.wait_while(lock(&self.changes), |changes| changes.stale > 0);
        let mut changes = changes.unwrap_or_else(PoisonError::into_inner);
        if self.was_reset_since(permit) || !permit.begin_change() {
            return None;
        }
        changes.current += 1;
        drop(changes);
        let outcome = work();
        permit.end_change();
        let mut changes = lock(&self.changes);
        if self.was_reset_since(permit) {
            changes.stale -= 1;
            self.settled.notify_all();
        } else {
            changes.current -= 1;
        }
        Some(outcome)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn revoking_returns_only_after_the_change() {
        let (fence, permit) = (Fence::default(), Permit::new(0));
        std::thread::scope(|scope| {
            fence.change(&permit, || {
                let revoker = scope.spawn(|| permit.revoke());
                while !lock(&permit.state).is_awaited {
                    std::thread::yield_now();
                }
                assert!(!revoker.is_finished() && !permit.is_revoked());
            })
        });
        assert!(permit.is_revoked());
    }

    #[test]
    fn a_change_under_way_is_waited_for_and_a_later_one_is_not_made() {
        let (fence, permit) = (Fence::default(), Permit::new(0));
        let during = fence.change(&permit, || {
            fence.reset();
            (permit.try_revoke(), fence.is_settled())
        });
        assert_eq!((during, fence.is_settled()), (Some((false, false)), true));
        assert_eq!(fence.change(&Permit::new(0), || ()), None);

        let later = Permit::new(1);
        assert_eq!(fence.change(&later, || ()), Some(()));
        assert!(later.try_revoke());
        assert_eq!(fence.change(&later, || ()), None);
    }
}
