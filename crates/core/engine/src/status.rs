//! What a device says of itself to `softverbs status`. The structures are that command's JSON.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::{Arc, Mutex, Weak};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use softverbs_proto::verbs::{Discard, MigState, QpState, QpType};

use crate::node::Node;
use crate::os::lock;
use crate::qp::{QpShared, Route};
use crate::{Carrier, Device, FaultReport, Result, Traffic};

/// The QPs in one answer. The progress thread makes it, and packets wait meanwhile.
const PAGE: usize = 256;

/// Fields may be missing from the answer of another release.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct DeviceStatus {
    pub name: String,
    pub transport: String,
    pub ports: Vec<PortStatus>,
    /// Where its rdma_cm ids listen.
    pub listeners: Vec<SocketAddr>,
    /// By carrier, including that of QPs which are gone.
    pub traffic: BTreeMap<String, Traffic>,
    /// Packets, by reason.
    pub dropped: BTreeMap<String, u64>,
    pub faults: Vec<FaultReport>,
    pub qp_count: u32,
    pub qps: Vec<QpStatus>,
    /// What upper layers say, by their names.
    pub sections: BTreeMap<String, Value>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct PortStatus {
    pub number: u8,
    pub state: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct QpStatus {
    pub number: u32,
    #[serde(rename = "type")]
    pub kind: String,
    pub state: String,
    pub port: Option<u8>,
    pub peer: Option<PeerStatus>,
    /// A carrier's name, or `down`.
    pub route: Option<String>,
    /// For the types that can migrate.
    pub migration: Option<String>,
    pub send_queue: Fill,
    /// `None` if it has none of its own.
    pub receive_queue: Option<Fill>,
    pub retries: u64,
    pub rnr_retries: u64,
    /// By carrier. Those that have carried nothing are left out.
    pub traffic: BTreeMap<String, Traffic>,
    pub last_error: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct PeerStatus {
    /// `None` for a local peer that is named by its QP number alone.
    pub address: Option<IpAddr>,
    /// iWARP has none, but a TCP port.
    pub qp: Option<u32>,
    pub tcp_port: Option<u16>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Fill {
    pub used: u32,
    pub size: u32,
}

/// The answer to [`Request::Status`](crate::control::Request::Status).
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Page {
    /// Tells apart the devices of a fabric, even where their pids are hidden.
    pub id: u64,
    /// As the process sees itself.
    pub pid: u32,
    pub process: String,
    /// After the first page, it has only its QPs.
    pub device: DeviceStatus,
    /// What to ask for next, if there are more QPs.
    pub next: Option<u16>,
}

type Describe = dyn Fn() -> Value + Send + Sync;

pub(crate) struct Sections {
    id: u64,
    list: Mutex<Vec<(String, Weak<Describe>)>>,
}

impl Default for Sections {
    fn default() -> Self {
        Self { id: crate::os::random(), list: Mutex::default() }
    }
}

/// Keeps a section in the device's status until it is dropped.
#[must_use]
pub struct StatusSection {
    _describe: Arc<Describe>,
}

impl Device {
    /// Adds what `describe` returns to `softverbs status`, which shows an array of objects as a
    /// table. It runs on the progress thread, so it must be quick and must not wait for the device.
    pub fn add_status_section(
        &self,
        name: &str,
        describe: impl Fn() -> Value + Send + Sync + 'static,
    ) -> Result<StatusSection> {
        let describe: Arc<Describe> = Arc::new(describe);
        let mut list = lock(&self.node()?.sections.list);
        list.retain(|(_, describe)| describe.strong_count() > 0);
        list.push((name.into(), Arc::downgrade(&describe)));
        Ok(StatusSection { _describe: describe })
    }
}

/// Describes the QPs whose numbers' low bits are `from` or more.
pub(crate) fn page(node: &Node, from: u16) -> Page {
    let mut qps = node.qps.starting_at(from);
    let listed = qps.by_ref().take(PAGE).map(|qp| describe_qp(&qp)).collect();
    let mut page = Page {
        id: node.sections.id,
        pid: std::process::id(),
        next: qps.next().map(|qp| qp.qpn.get() as u16),
        ..Page::default()
    };
    if from == 0 {
        page.process = process_name().unwrap_or_default();
        page.device = describe_device(node);
    }
    page.device.qps = listed;
    page
}

fn process_name() -> Option<String> {
    if let Ok(name) = std::fs::read("/proc/self/comm") {
        return Some(String::from_utf8_lossy(name.strip_suffix(b"\n").unwrap_or(&name)).into());
    }
    Some(Path::new(&std::env::args_os().next()?).file_name()?.to_string_lossy().into())
}

fn describe_device(node: &Node) -> DeviceStatus {
    let topology = node.ports.topology();
    let ports = (1..).zip(&topology.ports).map(|(number, port)| PortStatus {
        number,
        state: if port.active { "active" } else { "down" }.into(),
    });
    let sections = lock(&node.sections.list).clone().into_iter().filter_map(|(name, describe)| {
        let describe = describe.upgrade()?;
        // Another layer's bug must not end the progress thread.
        let said = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| describe()));
        Some((name, said.unwrap_or_default()))
    });
    DeviceStatus {
        name: node.settings.name.clone(),
        transport: node.settings.transport.name().into(),
        ports: ports.collect(),
        listeners: node.cm.get().map(|cm| cm.listeners()).unwrap_or_default(),
        traffic: by_carrier(node.counters.all_traffic()).collect(),
        dropped: Discard::ALL.map(|it| (it.name().into(), node.counters.discarded(it))).into(),
        faults: node.faults.reports(),
        qp_count: node.qps.len(),
        qps: Vec::new(),
        sections: sections.collect(),
    }
}

fn by_carrier(traffic: [Traffic; Carrier::ALL.len()]) -> impl Iterator<Item = (String, Traffic)> {
    Carrier::ALL.into_iter().map(|carrier| carrier.name().into()).zip(traffic)
}

fn describe_qp(qp: &QpShared) -> QpStatus {
    let traffic = qp.meter.traffic();
    let used = |carrier: Carrier| traffic[carrier as usize] != Traffic::default();
    // Under the lock, values are only copied.
    let (spec, attr, fills, retries, route, stream_peer) =
        qp.inspect(|core, transport, route, iwarp| {
            let route = match route {
                Route::Local(local)
                    if local.may_go_directly()
                        && used(Carrier::Direct)
                        && !qp.faults.are_engaged() =>
                {
                    Some(Carrier::Direct.name())
                }
                Route::Local(_) => Some(Carrier::Ring.name()),
                Route::Wire(_) => Some(Carrier::Roce.name()),
                Route::Down(_) => Some("down"),
                // A UD QP's route is that of its latest datagram.
                Route::None | Route::Group(_) => {
                    let is_in_use = core.spec().kind == QpType::Ud && used(qp.meter.carrier());
                    (is_in_use || iwarp.peer().is_some()).then(|| qp.meter.carrier().name())
                }
            };
            (*core.spec(), *core.attr(), core.fills(qp), transport.retries(), route, iwarp.peer())
        });
    let is_iwarp = qp.node.settings.is_iwarp();
    let has_path = !is_iwarp && spec.kind != QpType::Ud && route.is_some();
    let path_peer = has_path.then(|| PeerStatus {
        address: Some(attr.address.dgid.ip())
            .filter(|ip| attr.address.is_global && !ip.is_unspecified()),
        qp: Some(attr.dest_qp.get()),
        tcp_port: None,
    });
    let stream_peer = stream_peer.map(|peer| PeerStatus {
        address: Some(peer.ip().to_canonical()),
        qp: None,
        tcp_port: Some(peer.port()),
    });
    let has_receives = !spec.uses_srq && spec.kind != QpType::XrcSend;
    QpStatus {
        number: qp.qpn.get(),
        kind: type_name(spec.kind).into(),
        state: state_name(attr.state).into(),
        port: Some(if has_path { attr.address.port } else { attr.port }).filter(|&port| port > 0),
        peer: path_peer.or(stream_peer),
        route: route.map(String::from),
        migration: has_path.then(|| migration_name(attr.path_mig_state).into()),
        send_queue: Fill { used: fills.0, size: spec.caps.max_send_wr },
        receive_queue: has_receives.then_some(Fill { used: fills.1, size: spec.caps.max_recv_wr }),
        retries: retries.resends,
        rnr_retries: retries.rnr_waits,
        traffic: by_carrier(traffic).filter(|(_, it)| *it != Traffic::default()).collect(),
        last_error: qp.last_error().map(|diagnosis| diagnosis.to_string()),
    }
}

const fn type_name(kind: QpType) -> &'static str {
    match kind {
        QpType::Rc => "RC",
        QpType::Uc => "UC",
        QpType::Ud => "UD",
        QpType::XrcSend => "XRC_SEND",
        QpType::XrcRecv => "XRC_RECV",
    }
}

const fn state_name(state: QpState) -> &'static str {
    ["RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"][state as usize]
}

const fn migration_name(state: MigState) -> &'static str {
    ["migrated", "rearm", "armed"][state as usize]
}
