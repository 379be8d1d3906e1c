//! Command lines, which can be put behind a prefix such as `taskset` or `softverbs run`.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

#[derive(Clone, Default)]
pub struct Line(Vec<OsString>);

impl Line {
    /// Splits `words` at white space. No shell is involved.
    pub fn new(words: impl AsRef<str>) -> Self {
        Self::default().words(words)
    }

    /// Appends words that are separated by white space.
    pub fn words(&self, words: impl AsRef<str>) -> Self {
        self.then(&Self(words.as_ref().split_whitespace().map(OsString::from).collect()))
    }

    /// Appends one word, such as a path, which may contain white space.
    pub fn arg(&self, word: impl AsRef<OsStr>) -> Self {
        self.then(&Self(vec![word.as_ref().to_owned()]))
    }

    pub fn then(&self, rest: &Line) -> Self {
        Self([&self.0[..], &rest.0[..]].concat())
    }

    /// The command gets a process group of its own, so that a Control-C reaches only us, and we
    /// decide in which order things end.
    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.0[0]);
        command.args(&self.0[1..]).env("LC_ALL", "C.UTF-8").stdin(Stdio::null()).process_group(0);
        command
    }

    /// Runs a short command and returns its standard output. An interruption does not stop it, so
    /// it can serve for cleaning up.
    pub fn run(&self) -> Result<String> {
        let output = self.command().output().with_context(|| format!("cannot start {self}"))?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{self} failed: {}", complaint.trim_end());
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}

impl fmt::Display for Line {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.join(OsStr::new(" ")).display().fmt(formatter)
    }
}
