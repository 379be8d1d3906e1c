//! What a process does for its streams before it exits or execs.

use std::any::Any;
use std::collections::HashMap;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use softverbs_os::random;

use crate::context::StackContext;
use crate::driver::{Driver, FLUSH_TIMEOUT, FdMode};
use crate::listener::Listening;
use crate::reactor::Watcher;
use crate::successor::Successor;
use crate::wire::Redirect;

/// How often the streams that are being redirected are polled.
const REDIRECT_POLL_INTERVAL: Duration = Duration::from_micros(200);

static STEPS: AtomicU64 = AtomicU64::new(0);

/// A count that rises at least every 10 s while a stack [finishes](crate::Stack::finish) or
/// [hands over](crate::Stack::hand_over), unless a lock is never released.
pub fn departure_steps() -> u64 {
    STEPS.load(Relaxed)
}

/// Waits until the peers have all that was written to closed streams. It gives up after a while
/// on a peer that does not answer, but only if what is left can do without this process.
pub(crate) fn deliver(context: &StackContext) {
    let (watchers, deadline) = (context.reactor.watchers(), Instant::now() + FLUSH_TIMEOUT);
    // All are started before any is waited for.
    watchers.iter().for_each(|watcher| _ = watcher.flush(Instant::now()));
    for watcher in watchers {
        let mut deadline = deadline;
        while watcher.flush(deadline) {
            STEPS.fetch_add(1, Relaxed);
            deadline = Instant::now() + FLUSH_TIMEOUT;
        }
    }
}

fn all<T: Watcher>(context: &StackContext) -> impl Iterator<Item = Arc<T>> {
    let is_one =
        |watcher: Arc<dyn Watcher>| (watcher as Arc<dyn Any + Send + Sync>).downcast().ok();
    context.reactor.watchers().into_iter().filter_map(is_one)
}

fn streams_in_use(context: &StackContext) -> Vec<Arc<Driver>> {
    let is_in_use = |driver: &Arc<Driver>| {
        driver.lock().is_ok_and(|mut state| {
            driver.leave(&mut state);
            matches!(&state.mode, FdMode::Relay(relay) if !relay.is_gone)
        })
    };
    all::<Driver>(context).filter(is_in_use).collect()
}

pub(crate) fn hand_over(
    context: &StackContext,
    start: impl FnOnce() -> io::Result<Successor>,
) -> io::Result<()> {
    let listeners: Vec<_> =
        all::<Listening>(context).filter(|it| it.is_in_use_elsewhere()).collect();
    if listeners.is_empty() && streams_in_use(context).is_empty() {
        return Ok(());
    }
    let successor = start()?;
    successor.open(context.domain.device().name())?;
    for listener in listeners {
        STEPS.fetch_add(1, Relaxed);
        listener.depart(&successor);
    }
    let (mut ports, mut leaving) = (HashMap::new(), streams_in_use(context));
    leaving.retain(|driver| {
        let Ok(mut state) = driver.lock() else { return false };
        let Some((mut local, _)) = state.connection.addresses else { return false };
        local.set_ip(local.ip().to_canonical());
        let port = *ports.entry(local.ip()).or_insert_with(|| successor.port(local.ip()).ok());
        port.inspect(|&port| state.connection.leave_for(Redirect { port, token: random() }));
        driver.leave(&mut state);
        port.is_some()
    });
    // Each is passed on as soon as it is ready, since its peer may be another of these.
    let mut deadline = Instant::now() + FLUSH_TIMEOUT;
    while !leaving.is_empty() {
        let (before, is_late) = (leaving.len(), Instant::now() >= deadline);
        leaving.retain(|driver| !pass_on(driver, &successor, is_late));
        STEPS.fetch_add(1, Relaxed);
        if leaving.len() < before || is_late {
            deadline = Instant::now() + FLUSH_TIMEOUT;
        } else {
            std::thread::sleep(REDIRECT_POLL_INTERVAL);
        }
    }
    Ok(())
}

/// Returns whether the stream has gone, to the successor or by a reset. It waits for a peer that
/// is stopped, for as long as that lives.
fn pass_on(driver: &Driver, successor: &Successor, is_late: bool) -> bool {
    let Ok(mut state) = driver.lock() else { return true };
    let FdMode::Relay(relay) = &state.mode else { return true };
    let Some(handoff) = state.connection.handoff() else {
        if is_late {
            state.connection.probe();
            driver.leave(&mut state);
        }
        return false;
    };
    let far = relay.far.duplicate();
    let input = state.connection.unread();
    // After a failure, the peer finds no successor and the descriptor has lost its other end.
    let _ = far.and_then(|far| successor.take_stream(handoff, input, far.as_fd()));
    state.connection.depart();
    state.mode = FdMode::None;
    driver.leave(&mut state);
    true
}
