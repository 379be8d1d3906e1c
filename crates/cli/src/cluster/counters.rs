//! What is asked of a host about its counters.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use softverbs_cluster::{Cluster, Host};
use softverbs_engine::control::{self, Request};
use softverbs_engine::devices;
use softverbs_sysfs::counters;

use super::plan;
use crate::failure::Failure;
use crate::scope::{self, Scope, Topic};

/// Asks for all counters at one moment, for the Python package.
#[derive(Serialize, Deserialize)]
pub struct ReadPorts;

#[derive(Serialize, Deserialize)]
pub struct PortCounters {
    device: String,
    port: u8,
    /// By their names in sysfs.
    counters: BTreeMap<String, u64>,
}

impl scope::Question for ReadPorts {
    const TOPIC: Topic = Topic::ReadPorts;
    type Answer = PortCounters;

    fn answer(self) -> Result<Vec<PortCounters>, Failure> {
        let mut all = Vec::new();
        for device in devices::create_all(&plan::installed()?)? {
            let counts = counters::gather(device.settings());
            all.extend((1..=device.port_count()).map(|port| {
                let counts = counts.port(port);
                let named = [counters::standard(&counts), counters::hardware(&counts)].concat();
                let counters =
                    named.into_iter().map(|(name, count)| (name.into(), count)).collect();
                PortCounters { device: device.settings().name.clone(), port, counters }
            }));
        }
        Ok(all)
    }
}

/// Has the programs bring their lines of `--counters` up to date.
#[derive(Serialize, Deserialize)]
pub struct WriteLines;

impl scope::Question for WriteLines {
    const TOPIC: Topic = Topic::WriteLines;
    type Answer = ();

    fn answer(self) -> Result<Vec<()>, Failure> {
        let counted = plan::installed()?.devices.into_iter().filter(|it| it.counters.is_some());
        for fabric in BTreeSet::from_iter(counted.map(|device| device.fabric)) {
            control::ask(&fabric, &Request::ReportCounters)?;
        }
        Ok(Vec::new())
    }
}

/// Has the programs of `hosts` write their lines now, since their keepers will die with them. A failure
/// is no reason to keep a host up.
pub fn report(cluster: &Cluster, hosts: impl IntoIterator<Item = Host>) {
    if cluster.keeps_counters() {
        let _ = Scope::Hosts(cluster.clone(), hosts.into_iter().collect()).ask(WriteLines);
    }
}
