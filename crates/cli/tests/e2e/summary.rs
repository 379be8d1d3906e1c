//! The closing lines that say what was not checked. `scripts/test` repeats them at its end.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

/// How many tests were skipped for each lack.
static SKIPPED: Mutex<BTreeMap<String, usize>> = Mutex::new(BTreeMap::new());
static EXCUSED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

/// Records that a test, or a part of one, cannot run on this machine. Under CI that is an error.
pub fn skip(lack: &str) -> Result<(), String> {
    if std::env::var("CI").as_deref() == Ok("true") {
        return Err(format!("needs {lack}, and CI may skip nothing"));
    }
    *SKIPPED.lock().unwrap().entry(lack.into()).or_default() += 1;
    Ok(())
}

/// Records that a test has accepted or left out something, because of a known fault or limit of
/// another program. That is allowed under CI too.
pub fn excuse(what: impl Into<String>) {
    EXCUSED.lock().unwrap().insert(what.into());
}

pub fn print() {
    for (lack, count) in SKIPPED.lock().unwrap().iter() {
        eprintln!("SKIPPED: {count} end-to-end tests need {lack}");
    }
    for what in EXCUSED.lock().unwrap().iter() {
        eprintln!("EXCUSED: {what}");
    }
}
