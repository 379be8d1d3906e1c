//! How the program fails: with one line and an exit status.

use std::io::Write;

use crate::table::printable;

const USAGE: i32 = 2;

pub struct Failure {
    status: i32,
    pub message: String,
}

impl Failure {
    pub fn new(message: impl Into<String>) -> Self {
        Self { status: 1, message: message.into() }
    }

    pub fn with_status(self, status: i32) -> Self {
        Self { status, ..self }
    }

    /// Shortens the parser's complaint to a line. A request for help is answered, and exits.
    pub fn usage(error: clap::Error) -> Self {
        if !error.use_stderr() {
            error.exit();
        }
        let text = error.to_string();
        let complaint = text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
        let line = complaint.lines().map(str::trim).collect::<Vec<_>>().join(" ");
        Self::new(format!("{line} (try --help)")).with_status(USAGE)
    }

    /// The status of another program, which has said what there is to say.
    pub fn silent(status: i32) -> Self {
        Self::new("").with_status(status)
    }

    /// Prints the line and returns the status.
    pub fn report(self) -> i32 {
        if !self.message.is_empty() {
            // The message may quote what the user typed, which must not break the line.
            let _ = writeln!(std::io::stderr(), "softverbs: {}", printable(&self.message));
        }
        self.status
    }
}

impl<E: std::error::Error> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::new(error.to_string())
    }
}
