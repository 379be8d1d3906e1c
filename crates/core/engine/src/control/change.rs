//! Changes of link state and faults in running processes.

use crate::fault::site::NameExt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use softverbs_proto::time::Time;

use super::ask::{self, Answer};
use super::{Request, ledger};
use crate::node::Node;
use crate::{Fault, FaultError, PortName, Result, os};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Change {
    /// `port` is the text of a [`PortName`].
    Link { port: String, up: bool },
    /// `at` is when, on the monotonic clock, in nanoseconds. Their times count from then.
    AddFaults { faults: Vec<String>, seed: u64, at: u64 },
    /// Removes the faults with this text or of this kind, or all. `at` is as above.
    ClearFaults {
        which: Option<String>,
        #[serde(default)]
        at: u64,
    },
}

impl Change {
    /// Without a `seed`, all processes get the same random one.
    pub fn add_faults(faults: &[Fault], seed: Option<u64>) -> Self {
        let faults = faults.iter().map(Fault::to_string).collect();
        let seed = seed.unwrap_or_else(crate::fault::random_seed);
        Self::AddFaults { faults, seed, at: os::now().as_nanos() }
    }

    pub fn clear_faults(which: Option<String>) -> Self {
        Self::ClearFaults { which, at: os::now().as_nanos() }
    }

    /// Answers with how many ports or faults it concerned. Doing it again changes nothing.
    pub(super) fn apply(&self, node: &Arc<Node>) -> Result<Value, String> {
        let mut count = 0;
        match self {
            Self::Link { port, up } => {
                for port in port.parse::<PortName>()?.ports(node) {
                    node.set_port_enabled(port, *up).map_err(|error| error.to_string())?;
                    count += 1;
                }
            }
            Self::AddFaults { faults, seed, at } => {
                let faults: Result<Vec<Fault>, FaultError> =
                    faults.iter().map(|text| text.parse()).collect();
                let faults = faults.map_err(|error| error.to_string())?;
                let added = node.faults.add(node, &faults, Some(*seed), Time::from_nanos(*at));
                count = added.map_err(|error| error.to_string())?;
            }
            Self::ClearFaults { which, .. } => count = node.faults.clear(node, which.as_deref()),
        }
        Ok(json!(count))
    }

    /// Adds to `log` what a device that is opened later must do, and drops what that outdates.
    pub(crate) fn record(self, log: &mut Vec<Self>) {
        let keep = |faults: &mut Vec<String>, keeps: &dyn Fn(Fault) -> bool| {
            faults.retain(|text| text.parse().is_ok_and(keeps));
        };
        match self {
            Self::Link { ref port, .. } => {
                log.retain(|old| !matches!(old, Self::Link { port: same, .. } if same == port));
                log.push(self);
            }
            Self::AddFaults { mut faults, seed, at } => {
                keep(&mut faults, &|fault| !fault.is_event());
                log.push(Self::AddFaults { faults, seed, at });
            }
            Self::ClearFaults { ref which, .. } => {
                for old in log.iter_mut() {
                    if let Self::AddFaults { faults, .. } = old {
                        keep(faults, &|fault| !fault.is_meant_by(which.as_deref()));
                    }
                }
                log.retain(
                    |old| !matches!(old, Self::ClearFaults { which: same, .. } if same == which),
                );
                log.push(self);
            }
        }
        log.retain(|old| !matches!(old, Self::AddFaults { faults, .. } if faults.is_empty()));
    }
}

/// Makes a change in process `pid`. With `None`, makes it in every process of this user in `fabric`,
/// and in those that start while any is running.
///
/// Each answer is the number of ports or faults that the change concerned there.
pub fn change(fabric: &str, pid: Option<i32>, change: &Change) -> Result<Vec<Answer>> {
    let request = Request::Change(change.clone());
    let answers = ask::gather(ask::tell(fabric, pid, &request)?);
    let adds = matches!(change, Change::AddFaults { .. } | Change::Link { up: false, .. });
    if pid.is_none() && (!adds || answers.iter().any(Answer::has_taken_change)) {
        ledger::record(fabric, change, adds)?;
        // A process that started in between has had it from neither.
        ask::tell(fabric, None, &request)?;
    }
    Ok(answers)
}

impl Answer {
    /// Whether a [`change`] concerned the device, or may when its process resumes.
    pub fn has_taken_change(&self) -> bool {
        match &self.outcome {
            Ok(count) => *count != 0,
            Err(why) => !matches!(why, super::Unanswered::Refused(_)),
        }
    }
}
