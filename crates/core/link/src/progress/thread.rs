//! The progress thread's loop.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use softverbs_proto::time::Time;

use super::Attention;
use super::pacing::{STANDBY_PERIOD, SpinPolicy, StandbyPolicy};

/// How long to spin after the last packet.
const SPIN: Duration = Duration::from_micros(40);
/// How long to go on with packets before seeing to timers and sockets.
const TURN: Duration = Duration::from_micros(500);
/// A spin that finds this many batches has met a stream, and not just one stray answer.
const STREAM_BATCHES: u32 = 3;

/// What the thread serves: a device's links, or a model of them.
pub(crate) trait Served {
    fn is_closed(&self) -> bool;

    fn attention(&self) -> &Attention;

    fn now(&self) -> Time;

    /// Returns when an armed link, a descriptor, a timer or another thread has woken the thread.
    fn sleep(&self, timeout: Option<Duration>);

    /// Returns whether there was any work.
    fn poll(&self) -> bool;

    /// Looks for a moment at only the links that are cheapest to look at. Returns how often they had work.
    fn poll_busiest(&self) -> u32 {
        0
    }

    /// How long the program has run.
    fn program_time(&self) -> Duration {
        Duration::ZERO
    }

    /// Whether it is running, or waiting for a processor.
    fn is_program_runnable(&self) -> bool {
        false
    }

    /// Has the next packet wake the thread. Returns `false` if there is work already.
    fn arm(&self) -> bool;

    /// Spares peers the cost of waking the thread.
    fn disarm(&self);

    /// Like [`Self::disarm`], and tells peers that packets will be answered at once.
    fn announce_spinning(&self);

    fn deliver_notices(&self) {}

    /// Acts on a change of the process's user. It is called before each sleep, and the C library
    /// wakes every thread to make such a change.
    fn follow_user(&self) {}
}

pub(crate) fn run(links: &impl Served) {
    let (mut standby, mut spins) = (StandbyPolicy::default(), SpinPolicy::default());
    let (mut counting_since, mut on_standby) = (links.now(), false);
    while !links.is_closed() {
        links.deliver_notices();
        let now = links.now();
        let count_is_in = now - counting_since >= STANDBY_PERIOD;
        let was_on_standby = on_standby && links.attention().is_attended();
        // A socket or timer may cut the period short, too soon to tell whether the program polls.
        if was_on_standby && !count_is_in {
            links.poll();
            links.sleep(Some(STANDBY_PERIOD));
            continue;
        }
        let polling = links.attention().is_polling();
        let is_excused = was_on_standby
            && !polling
            && standby.may_excuse(links.program_time())
            && links.is_program_runnable();
        if is_excused {
            links.poll();
        }
        on_standby = is_excused || polling && standby.allowed(now);
        if on_standby || count_is_in {
            links.attention().restart_count();
            counting_since = now;
        }
        let timeout = if on_standby {
            links.attention().set_attended(true);
            links.disarm();
            standby.taken(links.program_time(), is_excused);
            Some(STANDBY_PERIOD)
        } else {
            // A program that has gone to sleep armed the links first, so nothing was stranded.
            let was_disarmed = links.attention().is_attended();
            let found_work = links.poll();
            standby.ended(now, found_work && was_disarmed);
            let streaming = found_work
                && !polling
                && softverbs_os::sched::may_spin()
                && spins.allowed()
                && spin(links, &mut spins);
            if streaming || !arm(links) { Some(Duration::ZERO) } else { None }
        };
        links.deliver_notices();
        links.follow_user();
        links.sleep(timeout);
    }
}

/// Returns `false` if work arrived before the links were armed.
fn arm(links: &impl Served) -> bool {
    links.attention().set_attended(false);
    links.arm()
}

/// Polls until the links fall silent, or returns `true` when the turn is over first.
fn spin(links: &impl Served, spins: &mut SpinPolicy) -> bool {
    links.attention().set_attended(true);
    links.attention().is_spinning.store(true, SeqCst);
    links.announce_spinning();
    let start = links.now();
    let (mut last_work, mut batches, mut gives_way) = (start, 0, false);
    let streaming = loop {
        // Where the program waits for events, it and our thread take turns on a processor.
        gives_way |= links.attention().take_event();
        if gives_way {
            softverbs_os::sched::yield_now();
        }
        let found = match links.poll() {
            false if !gives_way => links.poll_busiest(),
            worked => worked.into(),
        };
        let now = links.now();
        if links.attention().is_polling() {
            break false;
        } else if found > 0 {
            (last_work, batches) = (now, batches + found);
        } else if now - last_work > SPIN {
            break false;
        } else {
            std::hint::spin_loop();
        }
        if now - start > TURN {
            break true;
        }
    };
    links.attention().is_spinning.store(false, SeqCst);
    spins.ended(streaming || batches >= STREAM_BATCHES);
    streaming
}
