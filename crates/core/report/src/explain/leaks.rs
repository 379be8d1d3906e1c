//! What a program still holds: objects that it should destroy, and events that it must acknowledge.

use std::collections::BTreeMap;
use std::time::Duration;

use softverbs_os::{self as os, Epoch};

use super::print::{self, with_records};
use super::trace::Trace;

/// At exit, another thread may be just about to acknowledge its event.
const GRACE_AT_EXIT: Duration = Duration::from_millis(200);

#[derive(Default)]
pub(super) struct LeakTracker {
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

/// An object or event that the leak tracker lists until this is dropped. Nothing is listed
/// without `--strict`.
#[derive(Debug, Default)]
pub struct Tracked(Option<(u64, Epoch)>);

/// Events that are not acknowledged yet.
#[derive(Debug)]
pub struct UnackedEvents {
    acknowledge: &'static str,
    _entry: Tracked,
}

impl Tracked {
    /// Tracks an object that the current call creates. If it is left at exit, that draws a warning.
    pub fn object(what: &'static str) -> Self {
        Self::enter(what, false)
    }

    fn enter(what: &'static str, is_event: bool) -> Self {
        Self(print::is_strict().then(|| {
            let entry = Entry { what, is_event, trace: Trace::here() };
            with_records(|records| {
                records.leaks.last += 1;
                records.leaks.entries.insert(records.leaks.last, entry);
                (records.leaks.last, Epoch::current())
            })
        }))
    }
}

impl Drop for Tracked {
    fn drop(&mut self) {
        if let Some((number, _)) = self.0.filter(|(_, epoch)| !epoch.is_inherited()) {
            with_records(|records| records.leaks.entries.remove(&number));
        }
    }
}

impl UnackedEvents {
    /// How long a call waits for other threads to acknowledge events, before it is taken to hang.
    pub const TIMEOUT: Duration = Duration::from_secs(3);

    /// For an event that the current call hands out, and that the call `acknowledge` takes back.
    pub fn new(acknowledge: &'static str) -> Self {
        Self { acknowledge, _entry: Tracked::enter(acknowledge, true) }
    }

    /// The current call has waited [`Self::TIMEOUT`] for `count` events. Under `--strict` this ends
    /// the process, which would otherwise never get to its exit status.
    pub fn overdue(&self, count: u64) {
        let (acknowledge, seconds) = (self.acknowledge, Self::TIMEOUT.as_secs());
        let message = format!(
            "a call hangs: it has waited {seconds} s for {count} of its object's events, which were \
             never acknowledged"
        );
        let fix = format!("pass every event to {acknowledge} before destroying its object");
        if print::is_strict() {
            print::count_finding(acknowledge.into(), message, &fix, &Trace::here());
            print::fail_if_found();
        } else if print::is_explaining() {
            print::print(message, Some(&fix), "");
        }
    }
}

/// Reports what is left at exit.
pub(super) fn report_all() {
    let deadline = os::now() + GRACE_AT_EXIT;
    let has_events =
        || with_records(|records| records.leaks.entries.values().any(|it| it.is_event));
    while has_events() && os::now() < deadline {
        std::thread::sleep(Duration::from_millis(1));
    }
    let mut leaks = BTreeMap::new();
    for entry in with_records(|records| records.leaks.entries.clone()).into_values() {
        if entry.is_event {
            let fix = format!("pass every event to {}", entry.what);
            let message = "an event that this call fetched was never acknowledged";
            print::count_finding(entry.what.into(), message, &fix, &entry.trace);
        } else {
            leaks.entry(entry.what).or_insert((0, entry.trace)).0 += 1;
        }
    }
    for (what, (count, trace)) in leaks {
        let message = format_args!("leaked at exit: {count} {what}, the first made here");
        print::warning(what.into(), message, None, &trace);
    }
}
