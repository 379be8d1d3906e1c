//! What a command may ask of a device.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use softverbs_device::Management;

use super::Change;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Request {
    /// The release of softverbs that the process runs.
    Version,
    /// The device's name and its [`FaultReport`](crate::FaultReport)s.
    Faults,
    /// For each of these faults, whether it is for this device.
    Suit(Vec<String>),
    Change(Change),
    /// A [`Page`](crate::status::Page) of the device's status. The first is `from` 0.
    Status {
        from: u16,
    },
    /// A [`ResourcePage`](crate::resources::ResourcePage), counted from 0.
    Resources {
        page: u32,
    },
    /// Has the device add what it has counted to its [`HostCounts`](crate::HostCounts).
    SaveCounters,
    /// The same, and has it bring its line in the counters file up to date.
    ReportCounters,
    /// The bytes of each MGID to which a QP on this port of this device is attached.
    Groups {
        device: String,
        port: u8,
    },
    /// From the change log, which needs a successor.
    #[doc(hidden)]
    StartChangeLog,
}

impl Request {
    /// Whether it is worth carrying out when the command has gone.
    pub(super) fn changes_anything(&self) -> bool {
        matches!(self, Self::Change(_) | Self::StartChangeLog)
    }

    /// Runs on the progress thread, with no lock held, and must not block.
    pub(super) fn carry_out(self, device: &Management) -> Result<Value, String> {
        let settings = &device.env().settings;
        match self {
            Self::Faults => {
                Ok(json!({ "device": settings.name, "faults": device.faults.reports() }))
            }
            Self::Suit(faults) => {
                let suits = |text: &String| text.parse().is_ok_and(|it| device.faults.suits(&it));
                Ok(faults.iter().map(suits).collect())
            }
            Self::Change(change) => change.apply(device),
            Self::Status { from } => Ok(json!(device.status(from))),
            Self::Resources { page } => Ok(json!(device.resources(page))),
            Self::SaveCounters => Ok(device.env().counters.save().into()),
            Self::Groups { device: name, port } => {
                let groups = device.groups(port).into_iter().filter(|_| name == settings.name);
                Ok(groups.map(|mgid| json!(mgid.0)).collect())
            }
            Self::ReportCounters => {
                device.report_counters();
                Ok(Value::Null)
            }
            Self::StartChangeLog => super::change_log::start_successor(&settings.fabric)
                .map(|()| Value::Null)
                .map_err(|error| error.to_string()),
            Self::Version => Ok(json!(env!("CARGO_PKG_VERSION"))),
        }
    }
}
