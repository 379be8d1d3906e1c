//! What a program still holds: objects that it should destroy, and events that it must acknowledge.

use std::collections::BTreeMap;
use std::time::Duration;

use super::report::{self, with_records};
use super::trace::Trace;
use crate::{Epoch, os};

/// At exit, another thread may be just about to acknowledge its event.
const GRACE_AT_EXIT: Duration = Duration::from_millis(200);

#[derive(Default)]
pub(super) struct Ledger {
    /// By age.
    entries: BTreeMap<u64, Entry>,
    last: u64,
}

#[derive(Clone)]
struct Entry {
    what: &'static str,
    is_event: bool,
    trace: Trace,
}

/// An entry in the ledger, until it is dropped. There is none without `--strict`.
#[derive(Debug, Default)]
pub struct Holding(Option<(u64, Epoch)>);

/// Events that are not acknowledged yet.
#[derive(Debug)]
pub struct Debt {
    acknowledge: &'static str,
    _entry: Holding,
}

impl Holding {
    /// Enters an object that the current call creates. If it is left at exit, that draws a warning.
    pub fn object(what: &'static str) -> Self {
        Self::enter(what, false)
    }

    fn enter(what: &'static str, is_event: bool) -> Self {
        Self(report::is_strict().then(|| {
            let entry = Entry { what, is_event, trace: Trace::here() };
            with_records(|records| {
                records.ledger.last += 1;
                records.ledger.entries.insert(records.ledger.last, entry);
                (records.ledger.last, Epoch::current())
            })
        }))
    }
}

impl Drop for Holding {
    fn drop(&mut self) {
        if let Some((number, _)) = self.0.filter(|(_, epoch)| !epoch.is_inherited()) {
            with_records(|records| records.ledger.entries.remove(&number));
        }
    }
}

impl Debt {
    /// How long a call waits for other threads to acknowledge events, before it is taken to hang.
    pub const PATIENCE: Duration = Duration::from_secs(3);

    /// For an event that the current call hands out, and that the call `acknowledge` takes back.
    pub fn new(acknowledge: &'static str) -> Self {
        Self { acknowledge, _entry: Holding::enter(acknowledge, true) }
    }

    /// The current call has waited [`Self::PATIENCE`] for `count` events. Under `--strict` this ends
    /// the process, which would otherwise never get to its exit status.
    pub fn overdue(&self, count: u64) {
        let (acknowledge, seconds) = (self.acknowledge, Self::PATIENCE.as_secs());
        let message = format!(
            "a call hangs: it has waited {seconds} s for {count} of its object's events, which were \
             never acknowledged"
        );
        let fix = format!("pass every event to {acknowledge} before destroying its object");
        if report::is_strict() {
            report::finding(acknowledge.into(), message, &fix, &Trace::here());
            report::fail_if_found();
        } else if report::is_explaining() {
            report::print(message, Some(&fix), "");
        }
    }
}

/// Reports what is left at exit.
pub(super) fn settle() {
    let deadline = os::now() + GRACE_AT_EXIT;
    let owes = || with_records(|records| records.ledger.entries.values().any(|it| it.is_event));
    while owes() && os::now() < deadline {
        std::thread::sleep(Duration::from_millis(1));
    }
    let mut leaks = BTreeMap::new();
    for entry in with_records(|records| records.ledger.entries.clone()).into_values() {
        if entry.is_event {
            let fix = format!("pass every event to {}", entry.what);
            let message = "an event that this call fetched was never acknowledged";
            report::finding(entry.what.into(), message, &fix, &entry.trace);
        } else {
            leaks.entry(entry.what).or_insert((0, entry.trace)).0 += 1;
        }
    }
    for (what, (count, trace)) in leaks {
        let message = format_args!("leaked at exit: {count} {what}, the first made here");
        report::warning(what.into(), message, None, &trace);
    }
}
