//! The failures in groups, as text or JSON.

use std::fmt;

use serde::Serialize;

use super::outcome::{Kind, Outcome};
use super::runner::Runner;
use crate::table::printable;

#[derive(Serialize)]
pub struct Report<'a> {
    command: String,
    runs: usize,
    passed: usize,
    pub failed: usize,
    pub interrupted: bool,
    /// In the order in which they first appeared.
    groups: Vec<Group<'a>>,
}

/// All but the lists of seeds and faults is of the group's first run.
#[derive(Serialize)]
struct Group<'a> {
    kind: Kind,
    summary: &'a str,
    count: usize,
    seeds: Vec<u64>,
    faults: Vec<String>,
    explanation: &'a [String],
    output: &'a [String],
    repeat: String,
    #[serde(skip)]
    signature: &'a str,
}

impl<'a> Report<'a> {
    pub fn new(runner: &Runner<'_>, outcomes: &'a [Outcome], is_complete: bool) -> Self {
        let mut groups: Vec<Group<'a>> = Vec::new();
        for Outcome { trial, failure, .. } in outcomes {
            let Some(failure) = failure else { continue };
            let known = groups.iter().position(|it| it.signature == failure.signature);
            let at = known.unwrap_or_else(|| {
                groups.push(Group {
                    kind: failure.kind,
                    summary: &failure.summary,
                    count: 0,
                    seeds: Vec::new(),
                    faults: Vec::new(),
                    explanation: &failure.explanation,
                    output: &failure.output,
                    repeat: runner.repeat(*trial),
                    signature: &failure.signature,
                });
                groups.len() - 1
            });
            let group = &mut groups[at];
            group.count += 1;
            group.seeds.push(trial.seed);
            group.faults.extend(trial.fault());
        }
        let (runs, failed) = (outcomes.len(), groups.iter().map(|group| group.count).sum());
        Self {
            command: runner.test(),
            runs,
            passed: runs - failed,
            failed,
            interrupted: !is_complete,
            groups,
        }
    }
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Group { kind, summary, count, faults, explanation, output, repeat, .. } in &self.groups
        {
            let with =
                faults.first().map(|fault| format!(", first with {fault}")).unwrap_or_default();
            writeln!(
                f,
                "{} in {}{with}: {}",
                kind.name(),
                counted(*count, "run"),
                printable(summary)
            )?;
            for line in explanation.iter().flat_map(|message| message.lines()) {
                writeln!(f, "    {}", printable(line))?;
            }
            for line in *output {
                writeln!(f, "    | {}", printable(line))?;
            }
            writeln!(f, "    repeat: {repeat}\n")?;
        }
        let (runs, early) =
            (counted(self.runs, "run"), if self.interrupted { "interrupted: " } else { "" });
        match self.failed {
            0 => writeln!(f, "{early}{runs} passed"),
            failed => writeln!(
                f,
                "{early}{failed} of {runs} failed, in {}",
                counted(self.groups.len(), "group")
            ),
        }
    }
}
