//! A mutex that one busy thread can take with no locked instruction.
//!
//! A thread that has taken the mutex many times in a row gets its *bias*. From then on it only sets a
//! flag. Any other thread takes the ordinary mutex, revokes the bias with a heavy
//! [barrier](crate::barrier), and waits for the flag to clear.

use std::cell::UnsafeCell;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Mutex, MutexGuard};

use arrayvec::ArrayVec;
use softverbs_proto::time::Time;

use crate::atomic::{AtomicBool, AtomicU64, heavy_barrier, light_barrier};
use crate::barrier::{Scope, Streak};
use crate::clock::now;
use crate::contention::Contention;
use crate::hint::rarely;
use crate::sched::{back_off, yield_now};
use crate::thread::thread_pointer;

/// How many threads can ever get one mutex's bias. Each keeps a flag of its own, since a thread that
/// has lost the bias may still set and clear its flag before it finds out.
const FLAGS: usize = 4;

/// The part of the mutex that takes no lock.
#[derive(Default)]
struct Bias {
    /// The pointer of the thread that has the bias, with the index of its flag in the low bits, or 0.
    holder: AtomicU64,
    is_inside: [AtomicBool; FLAGS],
}

impl Bias {
    /// Sets and returns the flag of `thread`, if that has the bias and is not inside already.
    #[inline(always)]
    fn enter(&self, thread: u64) -> Option<&AtomicBool> {
        let holder = self.holder.load(Relaxed);
        let flag = self.is_inside.get((holder ^ thread) as usize).filter(|it| !it.load(Relaxed))?;
        flag.store(true, Relaxed);
        // Either `revoke` sees the flag, or we see that the bias has gone.
        light_barrier();
        if self.holder.load(Relaxed) == holder {
            return Some(flag);
        }
        flag.store(false, Release);
        None
    }

    /// Takes the bias from whoever has it, and returns the index of that thread's flag.
    fn revoke(&self) -> Option<usize> {
        let holder = Some(self.holder.load(Relaxed)).filter(|&holder| holder != 0)?;
        self.holder.store(0, Relaxed);
        heavy_barrier(Scope::ThisProcess);
        Some(holder as usize % FLAGS)
    }

    fn has_left(&self, index: usize) -> bool {
        !self.is_inside[index].load(Acquire)
    }
}

/// What the ordinary mutex guards.
#[derive(Default)]
struct History {
    last_thread: u64,
    streak: Streak,
    /// The thread of each flag.
    flag_owners: ArrayVec<u64, FLAGS>,
    /// The flag of a thread that has lost the bias, and has not been seen to leave.
    leaving: Option<usize>,
}

impl History {
    /// Counts a turn of `thread`. Returns the index of its flag if it has earned the bias.
    fn note_turn(&mut self, thread: u64) -> Option<usize> {
        if std::mem::replace(&mut self.last_thread, thread) != thread {
            self.streak.restart();
        }
        if !self.streak.lengthen(1) {
            return None;
        }
        let known = self.flag_owners.iter().position(|&owner| owner == thread);
        known
            .or_else(|| self.flag_owners.try_push(thread).ok().map(|()| self.flag_owners.len() - 1))
    }
}

/// It is never poisoned.
#[derive(Default)]
pub struct BiasedMutex<T> {
    bias: Bias,
    history: Mutex<History>,
    value: UnsafeCell<T>,
}

// SAFETY: only the holder of a guard reaches the value, and there is one guard at a time.
unsafe impl<T: Send> Sync for BiasedMutex<T> {}

enum Held<'a> {
    ByBias(&'a AtomicBool),
    ByMutex { _guard: MutexGuard<'a, History> },
}

pub struct BiasedGuard<'a, T> {
    value: &'a UnsafeCell<T>,
    held: Held<'a>,
    _borrow: PhantomData<&'a mut T>,
}

impl<T> BiasedMutex<T> {
    pub fn new(value: T) -> Self {
        Self { bias: Bias::default(), history: Mutex::default(), value: UnsafeCell::new(value) }
    }

    #[inline(always)]
    pub fn lock(&self) -> BiasedGuard<'_, T> {
        self.lock_as(Contention::Wait).expect("waiting ends with the lock")
    }

    /// Returns `None` if it gives way to another thread.
    #[inline(always)]
    pub fn lock_as(&self, contention: Contention) -> Option<BiasedGuard<'_, T>> {
        let held = match self.bias.enter(thread_pointer() as u64) {
            Some(flag) => Held::ByBias(flag),
            None => lock_without_bias(&self.bias, &self.history, contention)?,
        };
        Some(BiasedGuard { value: &self.value, held, _borrow: PhantomData })
    }

    /// Runs `call` on the locked value if this thread has the bias, which takes the least code. It is
    /// compiled for the case that `call` succeeds.
    #[inline(always)]
    pub fn with_bias<R>(&self, call: impl FnOnce(&mut T) -> Option<R>) -> Option<R> {
        let held = Held::ByBias(self.bias.enter(thread_pointer() as u64)?);
        let mut guard = BiasedGuard { value: &self.value, held, _borrow: PhantomData };
        let outcome = call(&mut guard);
        if outcome.is_none() {
            rarely();
        }
        outcome
    }

    /// Waits until the mutex is seen free, or gives up at `limit` and returns `false`.
    pub fn await_release(&self, limit: Time) -> bool {
        while self.lock_as(Contention::GiveWay).is_none() {
            if now() >= limit {
                return false;
            }
        }
        true
    }
}

#[cold]
fn lock_without_bias<'a>(
    bias: &'a Bias,
    history: &'a Mutex<History>,
    contention: Contention,
) -> Option<Held<'a>> {
    let mut history = contention.lock(history)?;
    if let Some(index) = bias.revoke() {
        history.streak.note_heavy_barrier();
        history.leaving = Some(index);
    }
    if let Some(index) = history.leaving {
        if contention == Contention::GiveWay && !bias.has_left(index) {
            yield_now();
            return None;
        }
        (0..).take_while(|_| !bias.has_left(index)).for_each(back_off);
        history.leaving = None;
    }
    let thread = thread_pointer() as u64;
    let Some(index) = history.note_turn(thread) else {
        return Some(Held::ByMutex { _guard: history });
    };
    bias.is_inside[index].store(true, Relaxed);
    bias.holder.store(thread | index as u64, Relaxed);
    Some(Held::ByBias(&bias.is_inside[index]))
}

impl<T> Drop for BiasedGuard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Held::ByBias(flag) = self.held {
            flag.store(false, Release);
        }
    }
}

impl<T> Deref for BiasedGuard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this is the only guard.
        unsafe { &*self.value.get() }
    }
}

impl<T> DerefMut for BiasedGuard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this is the only guard.
        unsafe { &mut *self.value.get() }
    }
}

impl<T> fmt::Debug for BiasedMutex<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BiasedMutex").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::time::Duration;

    use softverbs_model::{check, spawn};

    use super::*;

    #[test]
    fn a_thread_is_not_inside_once_its_bias_is_revoked_and_its_flag_clear() {
        const THREAD: u64 = 64;
        check(
            &[("biased.rs", "enter"), ("biased.rs", "revoke"), ("biased.rs", "has_left")],
            || {
                let shared = Arc::<(Bias, AtomicBool)>::default();
                let (bias, touched) = &*shared;
                bias.holder.store(THREAD, Relaxed);
                let holder = spawn(&shared, |(bias, touched)| {
                    let Some(flag) = bias.enter(THREAD) else { return false };
                    touched.store(true, Relaxed);
                    flag.store(false, Release);
                    true
                });
                let has_left = bias.revoke().is_some_and(|index| bias.has_left(index));
                let is_over = touched.load(Relaxed);
                holder.join().unwrap() == is_over || !has_left
            },
        );
    }

    #[test]
    fn no_turn_is_lost_as_the_bias_moves_among_more_threads_than_it_has_flags() {
        const TURNS: u64 = 200_000;
        crate::barrier::register();
        let (count, threads) = (BiasedMutex::new(0), FLAGS as u64 + 2);
        std::thread::scope(|scope| {
            for _ in 0..threads {
                scope.spawn(|| (0..TURNS).for_each(|_| *count.lock() += 1));
            }
        });
        assert_eq!(*count.lock(), threads * TURNS);
    }

    #[test]
    fn a_thread_with_the_bias_cannot_enter_twice() {
        crate::barrier::register();
        let mutex = BiasedMutex::new(());
        (0..100).for_each(|_| drop(mutex.lock()));
        let guard = mutex.lock();
        assert!(!mutex.await_release(now() + Duration::from_millis(1)));
        drop(guard);
        assert!(mutex.await_release(now()));
    }
}
