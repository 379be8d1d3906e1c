//! The files of a port that change by themselves.

use softverbs_engine::{HostCounts, PortAttr};

use crate::adapter::Adapter;
use crate::counters;

pub(crate) const STATES: [&str; 3] = ["state", "phys_state", "rate"];

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Live {
    /// An [`Adapter::index`].
    pub adapter: u32,
    pub(crate) port: u8,
    /// Its path in the port's folder.
    pub(crate) name: String,
}

impl Live {
    /// `counts` is asked only for a counter.
    pub fn text(&self, adapter: &Adapter, counts: impl FnOnce() -> HostCounts) -> String {
        let port @ &PortAttr { active, rate, .. } = &adapter.ports[usize::from(self.port) - 1];
        match self.name.as_str() {
            "state" => if active { "4: ACTIVE\n" } else { "1: DOWN\n" }.into(),
            "phys_state" => {
                let (code, name) = Adapter::physical_state(port);
                format!("{code}: {name}\n")
            }
            "rate" => format!("{} Gb/sec ({rate})\n", f64::from(rate.mbps()) / 1e3),
            _ => {
                let mut all = counters::files(&counts().port(self.port), true).into_iter();
                format!("{}\n", all.find(|(name, _)| *name == self.name).map_or(0, |it| it.1))
            }
        }
    }
}
