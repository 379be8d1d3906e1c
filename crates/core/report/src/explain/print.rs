//! What the process prints: explanations at a limited rate, and each finding once.

use std::collections::{HashMap, HashSet};
use std::fmt::{Display, Write};
use std::mem::discriminant;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use softverbs_config::{Explain, Settings};
use softverbs_os::{self as os, PerProcess, lock};
use softverbs_proto::explain::{Cause, Diagnosis, Symptom};
use softverbs_proto::time::Time;
use softverbs_proto::verbs::Status;

use super::leaks::{self, LeakTracker};
use super::leniency::Leniency;
use super::trace::Trace;
use crate::{Error, Result, counters};

/// The exit status of a process that has had a finding. The sanitizer for threads uses it too.
pub const FINDINGS_STATUS: i32 = 66;
/// Messages of one kind are printed this often in a period, and counted beyond that.
const BURST: u32 = 5;
const PERIOD: Duration = Duration::from_secs(10);

static EXPLAINING: AtomicBool = AtomicBool::new(false);
static STRICT: AtomicBool = AtomicBool::new(false);
static FILE: OnceLock<PathBuf> = OnceLock::new();
/// Replaced in a forked child, which has no part in its parent's findings, nor in its lock.
static RECORDS: PerProcess<Mutex<Records>> = PerProcess::new();
/// Held from a finding until it is counted, so that the process does not exit in between.
static REPORTING: PerProcess<Mutex<()>> = PerProcess::new();

#[derive(Default)]
pub(super) struct Records {
    limits: HashMap<String, Limit>,
    /// The kind and the backtrace of each finding and warning.
    reported: HashSet<(String, String)>,
    /// The same before names are looked up, which is slow.
    met: HashSet<(String, Trace)>,
    findings: usize,
    pub leniencies: HashSet<Leniency>,
    pub leaks: LeakTracker,
}

#[derive(Default)]
struct Limit {
    since: Time,
    printed: u32,
    withheld: u64,
}

impl Limit {
    /// If a message may be printed, how many before it were not.
    fn admit(&mut self, now: Time) -> Option<u64> {
        if self.printed == 0 || now - self.since >= PERIOD {
            (self.since, self.printed) = (now, 0);
        }
        if self.printed == BURST {
            self.withheld += 1;
            return None;
        }
        self.printed += 1;
        Some(std::mem::take(&mut self.withheld))
    }
}

pub(super) fn with_records<R>(call: impl FnOnce(&mut Records) -> R) -> R {
    call(&mut lock(RECORDS.get()))
}

/// Takes over a device's settings for the whole process.
pub fn enable(explain: &Explain, strict: bool) {
    if let Explain::File(path) = explain {
        FILE.get_or_init(|| path.clone());
    }
    EXPLAINING.fetch_or(*explain != Explain::Off, Relaxed);
    STRICT.fetch_or(strict, Relaxed);
}

/// For a failure that comes before there is a device.
pub fn enable_from_env() {
    if let Some(text) = std::env::var(Settings::EXPLAIN).ok().filter(|text| !text.trim().is_empty())
    {
        enable(&text.trim().into(), false);
    }
}

pub fn is_explaining() -> bool {
    EXPLAINING.load(Relaxed)
}

pub fn is_strict() -> bool {
    STRICT.load(Relaxed)
}

/// Creates the file for explanations if need be, so that a bad path is found before the program runs.
pub fn prepare_file(path: &Path) -> Result<()> {
    counters::open(path).map(drop).map_err(Error::os("open the file for explanations"))
}

/// By one write, since many processes may share the file. The program's `errno` stays as it is.
pub(super) fn print(message: impl Display, fix: Option<&str>, trace: &str) {
    let mut text = format!("softverbs[{}]: {message}\n", std::process::id());
    if let Some(fix) = fix {
        let _ = writeln!(text, "    fix: {fix}");
    }
    text += trace;
    let _ = match FILE.get().and_then(|path| counters::open(path).ok()) {
        Some(file) => rustix::io::write(&file, text.as_bytes()),
        None => rustix::io::write(std::io::stderr(), text.as_bytes()),
    };
}

fn print_limited(kind: String, message: impl Display, fix: Option<&str>) {
    match with_records(|records| records.limits.entry(kind).or_default().admit(os::now())) {
        Some(0) => print(message, fix, ""),
        Some(more) => print(format_args!("{message} (after {more} like it, not shown)"), fix, ""),
        None => {}
    }
}

/// The same for causes that differ only in their values.
pub fn kind_of(cause: &Cause) -> String {
    format!("{:?} {}", discriminant(cause), cause.fix())
}

/// Prints a diagnosis, if the device's settings ask for that.
#[cold]
pub fn explain(settings: &Settings, diagnosis: &Diagnosis) {
    if !settings.explains() {
        return;
    }
    let is_flush = matches!(diagnosis.symptom, Symptom::Completion(_, Status::Flushed));
    let kind = (discriminant(&diagnosis.symptom), is_flush, kind_of(&diagnosis.cause));
    print_limited(format!("{kind:?}"), diagnosis, Some(diagnosis.cause.fix()));
}

/// Explains that `call` has failed with `error`, an error number in words.
pub fn failed_call(call: &str, error: &str, reason: Option<&str>, fix: Option<&str>) {
    let reason = reason.map(|reason| format!(": {reason}")).unwrap_or_default();
    // Numbers aside, so that one mistake on many objects is one kind, and hides no other.
    let words = reason.split(' ').filter(|word| !word.contains(|c: char| c.is_ascii_digit()));
    let kind = [call, error].into_iter().chain(words).collect();
    print_limited(kind, format_args!("{call} failed with {error}{reason}"), fix);
}

/// Says that `fault` is about to make a call fail, whichever interface the call has come by.
pub fn injected_call(fault: impl Display) {
    print_limited(fault.to_string(), format_args!("injected fault: {fault}"), None);
}

/// Reports a finding of `--strict`, unless the same call has had one of its kind.
pub fn finding(diagnosis: &Diagnosis, trace: &Trace) {
    count_finding(kind_of(&diagnosis.cause), diagnosis, diagnosis.cause.fix(), trace);
}

/// Like [`finding`], for a mistake that an `earlier` call has led to. That comes with its heading.
pub fn finding_after(message: impl Display, cause: &Cause, trace: &Trace, earlier: (&str, &Trace)) {
    count(kind_of(cause), message, cause.fix(), (trace, Some(earlier)));
}

pub(super) fn count_finding(kind: String, message: impl Display, fix: &str, trace: &Trace) {
    count(kind, message, fix, (trace, None));
}

/// The call at fault, and perhaps an earlier one with its heading.
type Calls<'a> = (&'a Trace, Option<(&'a str, &'a Trace)>);

fn count(kind: String, message: impl Display, fix: &str, calls: Calls<'_>) {
    let _reporting = lock(REPORTING.get());
    if print_once(kind, format_args!("strict: {message}"), Some(fix), calls) {
        with_records(|records| records.findings += 1);
    }
}

/// Like a finding, but the exit status stays the program's own.
pub fn warning(kind: String, message: impl Display, fix: Option<&str>, trace: &Trace) {
    print_once(kind, format_args!("warning: {message}"), fix, (trace, None));
}

fn print_once(kind: String, message: impl Display, fix: Option<&str>, calls: Calls<'_>) -> bool {
    if !with_records(|records| records.met.insert((kind.clone(), calls.0.clone()))) {
        return false;
    }
    let trace = calls.0.to_string();
    let is_new = with_records(|records| records.reported.insert((kind, trace.clone())));
    if is_new {
        let earlier = calls.1.map(|(heading, trace)| format!("    {heading}:\n{trace}"));
        print(message, fix, &(trace + &earlier.unwrap_or_default()));
    }
    is_new
}

/// Ends the process if it has had a finding.
pub(super) fn fail_if_found() {
    let _reporting = lock(REPORTING.get());
    let count = with_records(|records| records.findings);
    if count > 0 {
        let s = if count == 1 { "" } else { "s" };
        print(format_args!("strict: {count} finding{s}: exit status {FINDINGS_STATUS}"), None, "");
        // SAFETY: null stands for all streams, which `_exit` would leave unwritten.
        unsafe {
            libc::fflush(std::ptr::null_mut());
            libc::_exit(FINDINGS_STATUS);
        }
    }
}

/// A destructor and no `atexit` handler, so that it follows the program's own cleaning up.
#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = at_exit;

extern "C" fn at_exit() {
    if is_explaining() {
        let withheld = |records: &mut Records| records.limits.values().map(|it| it.withheld).sum();
        if let count @ 1_u64.. = with_records(withheld) {
            print(format_args!("{count} more messages like those above were not shown"), None, "");
        }
    }
    if is_strict() {
        leaks::report_all();
        fail_if_found();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_counted_and_resumes_after_the_period() {
        let (mut limit, start) = (Limit::default(), Time::from_nanos(1));
        let printed = (0..100).filter_map(|_| limit.admit(start)).count();
        assert_eq!(printed, BURST as usize);
        assert_eq!(limit.admit(start + PERIOD), Some(100 - u64::from(BURST)));
        assert_eq!(limit.admit(start + PERIOD), Some(0));
    }
}
