//! What `softverbs status` shows of an interface.

use std::net::IpAddr;
use std::sync::{Arc, Mutex, PoisonError};

use serde::{Serialize, Serializer};
use serde_json::{Value, json};
use softverbs::{Device, ErrorKind, Qpn, StatusSection};

use crate::Result;

#[derive(Clone, Copy, Default, Serialize)]
pub struct Counters {
    pub packets_sent: u64,
    pub packets_received: u64,
    pub packets_split: u64,
    pub too_big_reported: u64,
    pub rejections_sent: u64,
    pub rejections_received: u64,
    pub connections_failed: u64,
    pub connections_reclaimed: u64,
    pub srq_limit_events: u64,
    pub neighbours_evicted: u64,
    pub address_conflicts: u64,
    pub dropped_malformed: u64,
    pub dropped_unsupported: u64,
    pub dropped_unresolved: u64,
    pub dropped_refused: u64,
    pub dropped_unsent: u64,
    pub dropped_looping: u64,
    pub dropped_by_host: u64,
}

#[derive(Clone, Default, Serialize)]
pub struct Summary {
    pub name: String,
    pub link_address: String,
    pub mode: String,
    pub on_reject: String,
    pub mtu: u32,
    pub datagram_mtu: usize,
    pub group: Option<IpAddr>,
    pub missing_peers: Vec<IpAddr>,
    pub connections: usize,
    pub connections_limit: usize,
    pub neighbours: usize,
    pub neighbours_limit: usize,
    pub receive_queues: &'static str,
    pub receive_bytes: usize,
    pub receive_bytes_limit: usize,
    pub waiting_bytes: usize,
}

#[derive(Clone, Copy, Serialize)]
pub struct NeighbourRow {
    pub address: IpAddr,
    pub gid: Option<IpAddr>,
    #[serde(serialize_with = "in_hex")]
    pub qp: Option<Qpn>,
    pub state: &'static str,
    pub mode: Option<&'static str>,
    /// Why the mode is not "connected".
    pub reason: Option<&'static str>,
    pub mtu: Option<usize>,
    pub receive_bytes: usize,
}

fn in_hex<S: Serializer>(qp: &Option<Qpn>, to: S) -> Result<S::Ok, S::Error> {
    qp.map(|qp| format!("{:#08x}", qp.0)).serialize(to)
}

#[derive(Default)]
pub struct Snapshot {
    pub summary: Summary,
    pub counters: Counters,
    pub neighbours: Vec<NeighbourRow>,
}

fn describe_neighbours(snapshot: &Snapshot) -> Value {
    let mut rows = snapshot.neighbours.clone();
    rows.sort_unstable_by_key(|row| row.address);
    json!(rows)
}

/// The device's thread must not wait for the interface's, so it reads a copy.
pub struct StatusPublisher {
    latest: Arc<Mutex<Arc<Snapshot>>>,
    _sections: Vec<StatusSection>,
}

impl StatusPublisher {
    pub fn new(device: &Device) -> Result<Self> {
        type Describe = fn(&Snapshot) -> Value;
        let all: [(&str, Describe); 3] = [
            ("ipoib", |it| json!(it.summary)),
            ("ipoib_counters", |it| json!(it.counters)),
            ("ipoib_neighbours", describe_neighbours),
        ];
        let (latest, mut sections) = (Arc::<Mutex<Arc<Snapshot>>>::default(), Vec::new());
        for (name, describe) in all {
            let latest = Arc::clone(&latest);
            let read = move || Arc::clone(&latest.lock().unwrap_or_else(PoisonError::into_inner));
            match device.add_status_section(name, move || describe(&read()).to_string()) {
                Err(error) if error.kind() == ErrorKind::Unsupported => {}
                section => sections.push(section?),
            }
        }
        Ok(Self { latest, _sections: sections })
    }

    pub fn publish(&self, snapshot: Snapshot) {
        *self.latest.lock().unwrap_or_else(PoisonError::into_inner) = Arc::new(snapshot);
    }
}
