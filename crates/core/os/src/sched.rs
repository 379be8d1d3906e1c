//! Scheduling our threads and keepers, so that a real-time program cannot starve them.
//!
//! A program may pin itself or become real-time at any moment, and then spin on memory. A thread
//! that is starved cannot react to that, so ours are ready beforehand: they may use the processors
//! that the program has left, and they wait at the highest real-time priority that the process is
//! allowed. They never spin at that priority, and give it up during heavy work if they can.

use std::cell::Cell;
use std::sync::Mutex;
use std::time::Duration;

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CpuSet, Pid, Timespec, sched_getaffinity};
use softverbs_proto::time::Time;

use crate::{now, sleep, try_lock};

const MAX_PRIORITY: i32 = 99;
/// Asks Linux 6.12 and later for short turns, which lets a woken thread preempt a spinning one.
const TURN_NANOS: u64 = 100_000;

/// Work is light while it takes one part of the time in this many, in bursts of up to [`BURST`].
const LIGHT_SHARE: u32 = 8;
const BURST: Duration = Duration::from_millis(4);
/// Each turn of work counts as this much at least, since it has preempted somebody at once.
const MIN_WORK: Duration = Duration::from_micros(100);
/// After a wait shorter than that it counts as this much. Such turns come from a stream, whose sender
/// we would otherwise preempt for each message.
const MIN_REPEATED_WORK: Duration = Duration::from_micros(800);
/// A wait as long as this ends heavy work.
const QUIET: Duration = Duration::from_millis(1);
/// Heavy work that must stay real-time rests for one part in this many of its length.
const REST_SHARE: u32 = 4;

/// A real-time thread that keeps yielding sleeps for [`YIELD_SLEEP`] this often.
const YIELD_INTERVAL: Duration = Duration::from_millis(1);
/// How often a wait yields before it sleeps. A real-time thread may have preempted whom it waits for.
const YIELDS_BEFORE_SLEEP: u32 = 1000;
const REAL_TIME_YIELDS: u32 = 8;
const YIELD_SLEEP: Duration = Duration::from_micros(50);

/// How much processor time a thread of ours may still use at its real-time priority.
#[derive(Clone, Copy)]
struct Budget {
    priority: i32,
    /// It was started by a real-time program.
    stays_real_time: bool,
    is_lowered: bool,
    /// How much longer it may work at its priority, and when that was worked out.
    credit: Duration,
    woke_at: Time,
    was_woken_at_once: bool,
    /// When it last got a burst beyond its credit, and its work since then.
    granted_at: Time,
    worked: Duration,
}

thread_local! {
    static BUDGET: Cell<Option<Budget>> = const { Cell::new(None) };
    static YIELD_CHECKED_AT: Cell<Time> = const { Cell::new(Time::from_nanos(0)) };
}

/// Whether the caller is, or was started by, a real-time thread of the program.
pub fn serves_real_time() -> bool {
    BUDGET.get().map_or_else(|| priority_of(0) > 0, |it| it.stays_real_time)
}

/// Sets the processors and the priority of a thread that the caller has just started.
///
/// # Safety
/// The thread must not end meanwhile.
pub unsafe fn prepare(thread: libc::pthread_t) {
    let all = || {
        let mut all = CpuSet::new();
        (0..CpuSet::MAX_CPU).for_each(|cpu| all.set(cpu));
        all
    };
    // The first process has the processors that are not set aside by `isolcpus`, unless it is
    // pinned itself. The kernel keeps any choice within the cpuset.
    let general = sched_getaffinity(Some(Pid::INIT)).ok().zip(sched_getaffinity(None).ok());
    let general = general.filter(|(first, own)| {
        (0..CpuSet::MAX_CPU).any(|cpu| first.is_set(cpu) && !own.is_set(cpu))
    });
    let _ = general.map(|(first, _)| first).into_iter().chain([all()]).any(|set| {
        // SAFETY: the thread exists, and a `CpuSet` is a `cpu_set_t` of the size that is given.
        unsafe {
            libc::pthread_setaffinity_np(thread, size_of_val(&set), (&raw const set).cast()) == 0
        }
    });
    // The kernel would kill an ordinary program for what a real-time thread of ours does.
    if priority_of(0) == 0 && has_time_limit() {
        return;
    }
    let limit = getrlimit(Resource::Rtprio)
        .current
        .map_or(MAX_PRIORITY, |limit| limit.min(MAX_PRIORITY as u64) as i32);
    let _ = [MAX_PRIORITY, limit.max(priority_of(0))].into_iter().any(|sched_priority| {
        let param = libc::sched_param { sched_priority };
        // SAFETY: the thread exists, and the call only reads `param`.
        unsafe { libc::pthread_setschedparam(thread, libc::SCHED_FIFO, &param) == 0 }
    });
}

/// For a [prepared](prepare) thread of ours, with its starter's answer to [`serves_real_time`].
pub fn begin(stays_real_time: bool) {
    match priority_of(0) {
        0 => ask_for_short_turns(),
        priority => BUDGET.set(Some(Budget {
            priority,
            stays_real_time,
            is_lowered: false,
            credit: BURST,
            woke_at: now(),
            was_woken_at_once: false,
            granted_at: now(),
            worked: Duration::ZERO,
        })),
    }
}

/// For the first thread of a keeper.
pub fn begin_process() {
    let stays_real_time = serves_real_time();
    // SAFETY: the thread is the caller.
    unsafe { prepare(libc::pthread_self()) };
    begin(stays_real_time);
}

/// Runs `wait`, the call in which a thread of ours sleeps between its turns of work. It gets
/// `timeout` or a shorter one. On any other thread this adds nothing.
pub fn idle<R>(timeout: Option<Duration>, wait: impl FnOnce(Option<&Timespec>) -> R) -> R {
    let wait = |timeout: Option<Duration>| wait(timeout.and_then(|it| it.try_into().ok()).as_ref());
    let Some(mut budget) = BUDGET.get() else { return wait(timeout) };
    let (woke_at, began) = (budget.woke_at, now());
    if !budget.is_lowered {
        budget.spend(began - woke_at);
    }
    let outcome =
        wait(if budget.is_lowered { timeout.into_iter().chain([QUIET]).min() } else { timeout });
    budget.woke_at = now();
    budget.was_woken_at_once = budget.woke_at - began < MIN_WORK;
    budget.credit = BURST.min(budget.credit + (budget.woke_at - woke_at) / LIGHT_SHARE);
    let rises = budget.is_lowered && budget.woke_at - began >= QUIET;
    budget.is_lowered &= !rises;
    // A change of user may have taken the right away. A time limit would count all our bursts as
    // one, since only a wait at real-time priority restarts the kernel's count.
    let rise = || !has_time_limit() && set_policy(libc::SCHED_FIFO, budget.priority);
    BUDGET.set(Some(budget).filter(|_| !rises || rise()));
    outcome
}

/// For work that can go on for any time without reaching [`idle`].
#[inline]
pub fn keep_to_budget() {
    if BUDGET.get().is_some_and(|it| !it.is_lowered && now() - it.woke_at >= BURST) {
        idle(None, |_| ());
    }
}

/// Whether the caller may wait by spinning, which a thread of ours may not at real-time priority.
pub fn may_spin() -> bool {
    BUDGET.get().is_none_or(|budget| budget.is_lowered)
}

/// Lets others have the processor. `sched_yield` alone would not let in a lower priority, so a
/// real-time thread also sleeps now and then.
pub fn yield_now() {
    let now = now();
    if now - YIELD_CHECKED_AT.get() >= YIELD_INTERVAL {
        YIELD_CHECKED_AT.set(now);
        if priority_of(0) > 0 {
            return sleep(YIELD_SLEEP);
        }
    }
    rustix::thread::sched_yield();
}

/// Like [`yield_now`], for the turns of one wait, counted from 0. It uses no thread-local variable, so
/// it may run inside `malloc`.
pub fn back_off(turn: u32) {
    let may_keep_others_out = turn >= REAL_TIME_YIELDS && priority_of(0) > 0;
    if turn >= YIELDS_BEFORE_SLEEP || may_keep_others_out {
        return sleep(YIELD_SLEEP);
    }
    rustix::thread::sched_yield();
}

impl Budget {
    fn spend(&mut self, work: Duration) {
        let least = if self.was_woken_at_once { MIN_REPEATED_WORK } else { MIN_WORK };
        self.credit = self.credit.saturating_sub(work.max(least));
        self.worked += work;
        if !self.credit.is_zero() {
            return;
        }
        if self.stays_real_time || has_real_time_thread_below(self.priority) {
            let rest = self.granted_at + self.worked + self.worked / REST_SHARE - now();
            if !rest.is_zero() {
                sleep(rest);
            }
            (self.credit, self.granted_at, self.worked) = (BURST, now(), Duration::ZERO);
        } else {
            self.is_lowered = set_policy(libc::SCHED_OTHER, 0);
        }
    }
}

/// Whether a real-time thread that works for too long without a wait gets the process killed.
fn has_time_limit() -> bool {
    getrlimit(Resource::Rttime).current.is_some()
}

/// Whether the program has a thread that only `priority` lets us preempt.
fn has_real_time_thread_below(priority: i32) -> bool {
    let listed = std::fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
    let others = listed.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let mut threads = std::iter::once(std::process::id().cast_signed()).chain(others);
    threads.any(|thread| (1..priority).contains(&priority_of(thread)))
}

/// The real-time priority of a thread, or 0 if it has none. Thread 0 is the caller.
fn priority_of(thread: libc::pid_t) -> i32 {
    let mut param = libc::sched_param { sched_priority: 0 };
    // SAFETY: the call writes only `param`.
    unsafe { libc::sched_getparam(thread, &mut param) };
    param.sched_priority
}

fn attributes() -> Option<libc::sched_attr> {
    let size = size_of::<libc::sched_attr>();
    // SAFETY: all zeros is a valid `sched_attr`, and the call is given one of `size` bytes.
    unsafe {
        let mut attr: libc::sched_attr = std::mem::zeroed();
        (libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attr, size, 0) == 0).then_some(attr)
    }
}

/// Returns whether the caller now has the policy. It keeps its niceness.
fn set_policy(policy: i32, priority: i32) -> bool {
    attributes().is_some_and(|mut attr| {
        (attr.sched_policy, attr.sched_priority) = (policy as u32, priority as u32);
        attr.sched_nice = rustix::process::getpriority_process(None).unwrap_or(attr.sched_nice);
        attr.sched_runtime = if priority == 0 { TURN_NANOS } else { 0 };
        // SAFETY: the call only reads `attr`, which states its own size.
        unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const attr, 0) == 0 }
    })
}

fn ask_for_short_turns() {
    if attributes().is_some_and(|attr| attr.sched_policy == libc::SCHED_OTHER as u32) {
        set_policy(libc::SCHED_OTHER, 0);
    }
}

/// Waits until the mutex is seen free, or gives up at `limit` and returns `false`.
pub fn await_release<T>(mutex: &Mutex<T>, limit: Time) -> bool {
    while try_lock(mutex).is_none() {
        if now() >= limit {
            return false;
        }
        yield_now();
    }
    true
}
