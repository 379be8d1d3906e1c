//! Changes of link state and faults in running processes.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use softverbs_config::{Fault, FaultError, PortName};
use softverbs_device::Management;
use softverbs_device::fault::random_seed;
use softverbs_os as os;
use softverbs_proto::time::Time;
use softverbs_report::Result;

use super::ask::{self, Answer};
use super::{Request, change_log};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Change {
    /// `port` is the text of a [`PortName`].
    Link { port: String, up: bool },
    /// `rate` is the text of a [`LinkRate`](softverbs_config::LinkRate).
    Speed { port: String, rate: String },
    /// `at` is when, on the monotonic clock, in nanoseconds. Their times count from then.
    AddFaults { faults: Vec<String>, seed: u64, at: u64 },
    /// Removes the faults with this text or of this kind, or all. `at` is as above.
    ClearFaults { which: Option<String>, at: u64 },
}

impl Change {
    /// Without a `seed`, all processes get the same random one.
    pub fn add_faults(faults: &[Fault], seed: Option<u64>) -> Self {
        let faults = faults.iter().map(Fault::to_string).collect();
        let seed = seed.unwrap_or_else(random_seed);
        Self::AddFaults { faults, seed, at: os::now().as_nanos() }
    }

    pub fn clear_faults(which: Option<String>) -> Self {
        Self::ClearFaults { which, at: os::now().as_nanos() }
    }

    /// Answers with how many ports or faults it concerned. Doing it again changes nothing.
    pub(super) fn apply(&self, device: &Management) -> Result<Value, String> {
        let count = match self {
            Self::Link { port, up } => device.set_ports_enabled(&port.parse::<PortName>()?, *up),
            Self::Speed { port, rate } => device.set_ports_rate(&port.parse()?, rate.parse()?),
            Self::AddFaults { faults, seed, at } => {
                let faults: Result<Vec<Fault>, FaultError> =
                    faults.iter().map(|text| text.parse()).collect();
                let faults = faults.map_err(|error| error.to_string())?;
                device.faults.add(&faults, Some(*seed), Time::from_nanos(*at))
            }
            Self::ClearFaults { which, .. } => Ok(device.faults.clear(which.as_deref())),
        };
        count.map(Value::from).map_err(|error| error.to_string())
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
            Self::Speed { ref port, .. } => {
                log.retain(|old| !matches!(old, Self::Speed { port: same, .. } if same == port));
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
    // Even `Link` with `up` is news to a port that its configuration has switched off.
    let adds = match change {
        Change::ClearFaults { .. } => false,
        Change::Link { up: true, .. } => answers.iter().any(Answer::has_taken_change),
        _ => true,
    };
    if pid.is_none() && (!adds || answers.iter().any(Answer::has_taken_change)) {
        change_log::record(fabric, change, adds)?;
        // A process that started in between has had it from neither.
        ask::tell(fabric, None, &request)?;
    }
    Ok(answers)
}

/// Makes a change in every process of this user in `fabric`, and in all that start later, even after a
/// time with none. The keeper that remembers it never ends, so this is for the hosts of a cluster.
pub fn change_for_good(fabric: &str, change: &Change) -> Result<Vec<Answer>> {
    change_log::start_lasting(fabric)?;
    change_log::record(fabric, change, true)?;
    ask::ask(fabric, &Request::Change(change.clone()))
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
