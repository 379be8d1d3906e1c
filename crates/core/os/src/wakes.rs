//! Holding back wake-ups until the waking thread has released its locks.
//!
//! A woken thread often preempts the one that has woken it. If it then needs a lock which that one
//! still holds, the two change places twice more.

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::task::Waker;

use arrayvec::ArrayVec;

struct Held {
    is_holding: bool,
    wakers: ArrayVec<Waker, 8>,
}

thread_local! {
    /// It is empty outside [`hold`], so the thread needs no destructor for it.
    static HELD: RefCell<ManuallyDrop<Held>> = const {
        RefCell::new(ManuallyDrop::new(Held { is_holding: false, wakers: ArrayVec::new_const() }))
    };
}

/// Wakes what was held back, also after a panic.
struct Release;

impl Drop for Release {
    fn drop(&mut self) {
        let next = |held: &mut ManuallyDrop<Held>| {
            held.is_holding = false;
            held.wakers.pop_at(0)
        };
        std::iter::from_fn(|| HELD.with_borrow_mut(next)).for_each(Waker::wake);
    }
}

/// Runs `work`, and only then makes the wake-ups that it has asked for. `work` must be brief.
#[inline]
pub fn hold<R>(work: impl FnOnce() -> R) -> R {
    HELD.with_borrow_mut(|held| held.is_holding = true);
    let _release = Release;
    work()
}

/// Wakes at once, unless this thread [holds](hold) its wake-ups and has room for one more.
pub fn wake(waker: Waker) {
    let refused = HELD.with_borrow_mut(|held| match held.is_holding {
        true => held.wakers.try_push(waker).err().map(|full| full.element()),
        false => Some(waker),
    });
    refused.into_iter().for_each(Waker::wake);
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
    use std::task::Wake;

    use super::*;

    #[derive(Default)]
    struct Count(AtomicU32);

    impl Wake for Count {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, Relaxed);
        }
    }

    #[test]
    fn every_wake_up_is_made_and_the_first_few_wait() {
        let count = Arc::<Count>::default();
        let wake_and_count = |times| {
            (0..times).for_each(|_| wake(Arc::clone(&count).into()));
            count.0.load(Relaxed)
        };
        assert_eq!(hold(|| wake_and_count(10)), 2);
        assert_eq!(wake_and_count(1), 11);
    }
}
