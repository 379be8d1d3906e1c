//! What the host knows of its own ports: their state, their counters, and their part of the subnet's
//! database.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use softverbs_engine::control::{self, Request};
use softverbs_engine::time::Time;
use softverbs_engine::{Config, HostCounts, PortCounts, Settings};
use softverbs_mad::attributes::{member_record, service_record};
use softverbs_mad::{Change, Counters, Detail, EndPort};
use softverbs_os::{self as os, lock};
use softverbs_sysfs::counters;

use super::port::{Port, look_at};

/// The switch's counters are cleared under their names after this.
const AT_SWITCH: &str = "switch/";
/// What a report has room for.
const MAX_ATTACHED: usize = 512;

#[derive(Default)]
struct Records {
    memberships: BTreeMap<u128, Vec<u8>>,
    /// By ID and P_Key, each with the end of its lease.
    services: BTreeMap<(u128, u128), (Option<Time>, Vec<u8>)>,
}

#[derive(Default)]
pub struct Host {
    pub fabric: String,
    /// Where two stand for the same adapter, the first counts.
    devices: Mutex<Vec<Arc<Settings>>>,
    /// These two are by a port's GUID.
    records: Mutex<HashMap<u64, Records>>,
    was_active: Mutex<HashMap<u64, bool>>,
}

/// What each counter of an adapter's port would be if it had never been cleared, and then the same
/// for the switch's port, which gets what the adapter sends.
fn totals(counts: &PortCounts) -> [BTreeMap<String, u64>; 2] {
    let standard = counters::totals(counts);
    let mirrored = standard.iter().filter_map(|&(name, count)| match name {
        "link_downed" => Some((name.into(), count)),
        _ if !name.ends_with("_data") && !name.ends_with("_packets") => None,
        _ if name.contains("xmit") => Some((name.replace("xmit", "rcv"), count)),
        _ => Some((name.replace("rcv", "xmit"), count)),
    });
    let violations = [Counters::PKEY_VIOLATIONS, Counters::QKEY_VIOLATIONS];
    let own = standard.iter().copied().chain(violations.map(|name| (name, counts.get(name))));
    [own.map(|(name, count)| (name.into(), count)).collect(), mirrored.collect()]
}

impl Host {
    pub fn new(fabric: &str) -> Self {
        Self { fabric: fabric.into(), ..Self::default() }
    }

    /// The InfiniBand devices of our fabric that these variables describe.
    pub fn devices_for(&self, variables: &BTreeMap<String, String>) -> Vec<Arc<Settings>> {
        let config = Config::from_lookup(|name| variables.get(name).cloned());
        let all = config.into_iter().flat_map(|config| config.devices);
        let ours = all.filter(|device| device.is_infiniband() && device.fabric == self.fabric);
        ours.map(Arc::new).collect()
    }

    pub fn set_devices(&self, mut devices: Vec<Arc<Settings>>) {
        devices.dedup();
        *lock(&self.devices) = devices;
    }

    /// The ports as they are now.
    pub fn ports(&self) -> Vec<Arc<Port>> {
        // With this held, no thread notes an older state after a newer one.
        let mut was_active = lock(&self.was_active);
        let (all, mut ports) = (lock(&self.devices).clone(), Vec::<Arc<Port>>::new());
        for settings in all {
            let Some(device) = look_at(&settings) else { continue };
            for port in Port::all_of(&device, &settings) {
                let EndPort { guid, number, is_active, .. } = port.info;
                if ports.iter().any(|other| other.guid() == guid) {
                    continue;
                } else if was_active.insert(guid, is_active) == Some(!is_active) {
                    device.profile().counters().note_port_state(number, !is_active);
                }
                ports.push(Arc::new(port));
            }
        }
        ports
    }

    pub fn describe(&self, port: &Port, detail: Detail) -> EndPort {
        let mut info = port.info.clone();
        if let Some(records) = lock(&self.records).get_mut(&info.guid) {
            let now = os::now();
            records.services.retain(|_, (end, _)| end.is_none_or(|end| end > now));
            info.memberships = records.memberships.values().cloned().collect();
            for (end, mut record) in records.services.values().cloned() {
                end.inspect(|&end| {
                    service_record::LEASE.set(&mut record, (end - now).as_secs() + 1)
                });
                info.services.push(record);
            }
        }
        if detail == Detail::Counters {
            let counts = counters::gather(&port.settings).port(info.number);
            let [own, at_switch] = totals(&counts);
            let since = |prefix: &str, totals: BTreeMap<String, u64>| {
                let count =
                    |name: &str, total| counts.since_cleared(&format!("{prefix}{name}"), total);
                Counters(
                    totals
                        .iter()
                        .map(|(name, &total)| (name.clone(), count(name, total)))
                        .collect(),
                )
            };
            (info.counters, info.switch_counters) = (since("", own), since(AT_SWITCH, at_switch));
        } else if detail == Detail::Groups {
            info.attached = self.attached(port);
        }
        info
    }

    fn attached(&self, port: &Port) -> Vec<u128> {
        let request =
            Request::Groups { device: port.settings.name.clone(), port: port.info.number };
        let answers = control::ask(&self.fabric, &request).into_iter().flatten();
        let lists =
            answers.filter_map(|it| serde_json::from_value::<Vec<[u8; 16]>>(it.outcome.ok()?).ok());
        let mut mgids: Vec<_> = lists.flatten().map(u128::from_be_bytes).collect();
        mgids.sort_unstable();
        mgids.dedup();
        mgids.truncate(MAX_ATTACHED);
        mgids
    }

    /// The change may have come from another host. Returns whether it has been made.
    pub fn apply(&self, port: &Port, change: Change) -> bool {
        let records = || lock(&self.records);
        match change {
            Change::Clear(names) => clear(port, &names, false),
            Change::ClearAtSwitch(names) => clear(port, &names, true),
            Change::Membership(record) if record.len() == member_record::LEN => {
                let (mut records, mgid) = (records(), member_record::MGID.get(&record));
                let all = &mut records.entry(port.guid()).or_default().memberships;
                all.remove(&mgid);
                member_record::JOIN_STATE.get(&record) == 0
                    || all.len() < EndPort::MAX_MEMBERSHIPS && all.insert(mgid, record).is_none()
            }
            Change::Service(record) if record.len() == EndPort::SERVICE_LEN => {
                let key = (service_record::ID.get(&record), service_record::P_KEY.get(&record));
                let (mut records, lease) = (records(), service_record::LEASE.get(&record) as u32);
                let end =
                    (lease != u32::MAX).then(|| os::now() + Duration::from_secs(lease.into()));
                let all = &mut records.entry(port.guid()).or_default().services;
                all.remove(&key);
                lease == 0
                    || all.len() < EndPort::MAX_SERVICES && all.insert(key, (end, record)).is_none()
            }
            _ => false,
        }
    }

    /// Whether there are records, and a program that may rely on them.
    pub fn has_records_in_use(&self) -> bool {
        let is_kept = |it: &Records| !it.memberships.is_empty() || !it.services.is_empty();
        let has_records = lock(&self.records).values().any(is_kept);
        has_records && control::is_any_open(&self.fabric)
    }
}

fn clear(port: &Port, names: &[String], is_at_switch: bool) -> bool {
    let (settings, number) = (&port.settings, port.info.number);
    let totals = &totals(&counters::gather(settings).port(number))[usize::from(is_at_switch)];
    let prefix = if is_at_switch { AT_SWITCH } else { "" };
    let cleared = names.iter().filter_map(|name| Some((name, *totals.get(name)?)));
    let change = |counts: &mut PortCounts| {
        cleared.for_each(|(name, total)| counts.clear(&format!("{prefix}{name}"), total));
    };
    HostCounts::update_port(settings, number, change).is_ok()
}

/// A MAD has come with a P_Key that the port does not have.
pub fn count_pkey_violation(port: &Port) {
    let count = |counts: &mut PortCounts| counts.add(Counters::PKEY_VIOLATIONS, 1);
    let _ = HostCounts::update_port(&port.settings, port.info.number, count);
}
