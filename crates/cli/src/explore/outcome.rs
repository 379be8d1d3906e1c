//! How one run has ended, and what makes two failures the same.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;
use std::time::Duration;

use serde::Serialize;
use signal_hook::low_level::signal_name;
use softverbs_config::Call;

const LINES_KEPT: usize = 15;
const MESSAGES_KEPT: usize = 8;
const LONGEST_LINE: u64 = 4096;
/// A shell reports a child's death by these as 128 and the signal.
const CRASHES: [i32; 5] = [libc::SIGSEGV, libc::SIGBUS, libc::SIGABRT, libc::SIGILL, libc::SIGFPE];

/// What differs from run to run.
#[derive(Clone, Copy)]
pub struct Trial {
    pub seed: u64,
    /// The call that is made to fail in each process, and at which of its uses, from 1.
    pub failing: Option<(Call, u32)>,
}

impl Trial {
    pub fn fault(&self) -> Option<String> {
        self.failing.map(|(call, nth)| format!("fail={},nth={nth}", call.name()))
    }

    pub fn name(&self) -> String {
        self.fault().unwrap_or_else(|| format!("seed {}", self.seed))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Finding,
    Crash,
    Hang,
    ExitStatus,
}

impl Kind {
    pub fn name(self) -> &'static str {
        ["finding", "crash", "hang", "exit status"][self as usize]
    }
}

/// What a run has printed.
#[derive(Default)]
pub struct Printed {
    /// Those of softverbs, each with its fix and its backtrace, and without the process's name.
    messages: Vec<String>,
    /// The last of the program's own.
    lines: VecDeque<String>,
}

impl Printed {
    /// A command that has an `--explain` of its own leaves our messages in its `output`.
    pub fn read(explained: &Path, output: &Path) -> io::Result<Self> {
        let mut printed = Self::default();
        for path in [explained, output] {
            let (mut file, mut is_in_message) = (BufReader::new(File::open(path)?), false);
            let mut line = Vec::new();
            while file.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line)? > 0 {
                printed.add(String::from_utf8_lossy(&line).trim_end(), &mut is_in_message);
                line.clear();
            }
        }
        Ok(printed)
    }

    fn add(&mut self, line: &str, is_in_message: &mut bool) {
        let message = line.split_once("softverbs[").and_then(|(_, rest)| rest.split_once("]: "));
        let message = message.filter(|(pid, _)| pid.parse::<u32>().is_ok());
        match (message, self.messages.last_mut()) {
            (Some((_, text)), _) => {
                self.messages.push(text.into());
                *is_in_message = true;
            }
            (None, Some(last)) if *is_in_message && line.starts_with("    ") => {
                last.push('\n');
                last.push_str(line);
            }
            _ => {
                *is_in_message = false;
                self.lines.push_back(line.into());
                self.lines.drain(..self.lines.len().saturating_sub(LINES_KEPT));
            }
        }
    }
}

pub struct Outcome {
    pub trial: Trial,
    pub time: Duration,
    /// Some process has made the call that was to fail.
    pub was_injected: bool,
    pub failure: Option<RunFailure>,
}

pub struct RunFailure {
    pub kind: Kind,
    pub summary: String,
    /// The same for failures that have one cause, as far as we can tell.
    pub signature: String,
    pub explanation: Vec<String>,
    pub output: Vec<String>,
}

/// The text without its numbers, most of which differ from run to run.
fn without_numbers(text: &str) -> String {
    let words = text.split(' ').filter(|word| !word.contains(|c: char| c.is_ascii_digit()));
    words.collect::<Vec<_>>().join(" ")
}

fn headline(message: &str) -> &str {
    message.lines().next().unwrap_or_default()
}

fn crash(signal: i32) -> (Kind, String) {
    let name = signal_name(signal).map_or(format!("signal {signal}"), String::from);
    (Kind::Crash, format!("killed by {name}"))
}

impl Outcome {
    /// `status` is `None` for a run that has reached its time `limit`.
    pub fn judge(
        trial: Trial,
        (status, time, limit): (Option<ExitStatus>, Duration, Duration),
        Printed { mut messages, lines }: Printed,
    ) -> Self {
        let marker = trial.fault().map(|fault| format!("injected fault: {fault}"));
        let was_injected = marker.is_some_and(|marker| messages.contains(&marker));
        let is_tally = |it: &str| it.starts_with("strict: ") && it.ends_with("exit status 66");
        messages.retain(|it| !is_tally(it) && !it.starts_with("warning: leaked at exit"));
        let finding = messages.iter().position(|it| it.starts_with("strict: "));
        let verdict = match (finding, status.map(|it| (it.code(), it.signal()))) {
            (Some(at), _) => {
                Some((Kind::Finding, headline(&messages[at])["strict: ".len()..].into()))
            }
            (_, None) => Some((Kind::Hang, format!("no end within {} s", limit.as_secs_f64()))),
            (_, Some((_, Some(signal)))) => Some(crash(signal)),
            (_, Some((Some(code), _))) if CRASHES.contains(&(code - 128)) => {
                Some(crash(code - 128))
            }
            // Giving up is a right answer to a call that fails.
            (_, Some((Some(code @ 1..), _))) if !was_injected => {
                Some((Kind::ExitStatus, code.to_string()))
            }
            _ => None,
        };
        let failure = verdict.map(|(kind, summary): (Kind, String)| {
            let signature = match finding.map(|at| &messages[at]) {
                Some(it) => without_numbers(headline(it)) + &it[headline(it).len()..],
                None => {
                    summary.clone()
                        + &messages
                            .first()
                            .map_or(String::new(), |it| without_numbers(headline(it)))
                }
            };
            let signature = format!("{kind:?} {:?} {signature}", trial.failing.map(|it| it.0));
            // The finding must not be among those that are left out.
            let first = finding.map_or(0, |at| (at + 1).saturating_sub(MESSAGES_KEPT));
            let explanation = messages.into_iter().skip(first).take(MESSAGES_KEPT).collect();
            RunFailure { kind, summary, signature, explanation, output: lines.into() }
        });
        Self { trial, time, was_injected, failure }
    }
}
