//! What a device says of itself to `softverbs status`. The structures are that command's JSON.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use softverbs_link::Route;
use softverbs_proto::verbs::{MigState, QpType};
use softverbs_report::resources::QpAttributes;
use softverbs_report::{Carrier, Traffic};

use crate::qp::{QpContext, Transport};
use softverbs_diagnostics::fault::FaultReport;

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

/// One answer to a command, with some of the QPs.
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

pub(crate) fn by_carrier(
    traffic: [Traffic; Carrier::ALL.len()],
) -> impl Iterator<Item = (String, Traffic)> {
    Carrier::ALL.into_iter().map(|carrier| carrier.name().into()).zip(traffic)
}

pub(crate) fn describe_qp(qp: &QpContext) -> QpStatus {
    let (host, traffic) = (&qp.host, qp.host.meter.traffic());
    let used = |carrier: Carrier| traffic[carrier as usize] != Traffic::default();
    let route_of = |route: &Route, kind| match route {
        Route::Local(local)
            if local.may_go_directly() && used(Carrier::Direct) && !host.faults.are_engaged() =>
        {
            Some(Carrier::Direct.name())
        }
        Route::Local(_) => Some(Carrier::Ring.name()),
        Route::Wire(_) => Some(Carrier::Roce.name()),
        Route::Nowhere(_) => Some("nowhere"),
        Route::Down(_) => Some("down"),
        // A UD QP's route is that of its latest datagram.
        Route::None | Route::Group(_) => {
            (kind == QpType::Ud && used(host.meter.carrier())).then(|| host.meter.carrier().name())
        }
    };
    let mut behind_lid = None;
    // Under the lock, values are only copied.
    let (spec, attr, fills, (retries, route, stream_peer)) = qp.with_lock(|core, transport| {
        let of_transport = match transport {
            Transport::Ib(ib) => {
                let route = &ib.routes.current;
                // A LID says less than the address that it stands for.
                behind_lid = route.ends().filter(|_| core.is_on_infiniband()).map(|it| it.1.ip());
                (ib.state.retries(), route_of(route, core.spec().kind), None)
            }
            Transport::Iwarp(iwarp) => {
                (Default::default(), iwarp.peer().map(|_| Carrier::Iwarp.name()), iwarp.peer())
            }
        };
        (*core.spec(), *core.attr(), core.fills(host), of_transport)
    });
    let has_path = stream_peer.is_none() && spec.kind != QpType::Ud && route.is_some();
    let path_peer = has_path.then(|| PeerStatus {
        address: behind_lid.or(Some(attr.address.dgid.ip())
            .filter(|ip| attr.address.is_global && !ip.is_unspecified())),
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
        number: host.qpn.get(),
        kind: type_name(spec.kind).into(),
        state: attr.state.to_string(),
        port: Some(if has_path { attr.address.port } else { attr.port }).filter(|&port| port > 0),
        peer: path_peer.or(stream_peer),
        route: route.map(String::from),
        migration: has_path.then(|| migration_name(attr.path_mig_state).into()),
        send_queue: Fill { used: fills.0, size: spec.caps.max_send_wr },
        receive_queue: has_receives.then_some(Fill { used: fills.1, size: spec.caps.max_recv_wr }),
        retries: retries.resends,
        rnr_retries: retries.rnr_waits,
        traffic: by_carrier(traffic).filter(|(_, it)| *it != Traffic::default()).collect(),
        last_error: host.diagnostics.last_error().map(|diagnosis| diagnosis.to_string()),
    }
}

pub(crate) fn qp_attributes(qp: &QpContext) -> QpAttributes {
    let (attr, kind) = (qp.query(), qp.with_lock(|core, _| core.spec().kind));
    let on_path = Some(attr.address.port).filter(|&port| port > 0);
    QpAttributes {
        kind: kind as u8,
        state: attr.state as u8,
        migration: attr.path_mig_state as u8,
        // An iWARP QP may be connected without ever having been given a port.
        port: on_path.unwrap_or(attr.port.max(attr.state.receives().into())),
        peer: attr.dest_qp.get(),
        rq_psn: attr.rq_psn.get(),
        sq_psn: attr.sq_psn.get(),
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

const fn migration_name(state: MigState) -> &'static str {
    ["migrated", "rearm", "armed"][state as usize]
}
