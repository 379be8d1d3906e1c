//! How `status` and `top` write values.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use softverbs_engine::Traffic;
use softverbs_engine::status::{DeviceStatus, Fill, QpStatus};

use crate::table::or_dash;

pub const NO_PROCESSES: &str = "No process of this user has a softverbs device open here.";

/// Three digits and a decimal prefix, as networks are measured.
pub fn scaled(mut value: f64, unit: &str) -> String {
    let mut prefixes = ["", "k", "M", "G", "T", "P", "E"].as_slice();
    while value >= 999.5 && prefixes.len() > 1 {
        (value, prefixes) = (value / 1000.0, &prefixes[1..]);
    }
    let decimals = if prefixes[0].is_empty() {
        0
    } else {
        usize::from(value < 99.95) + usize::from(value < 9.995)
    };
    let space = if unit.is_empty() { "" } else { " " };
    format!("{value:.decimals$}{space}{}{unit}", prefixes[0])
}

pub fn qpn(number: u32) -> String {
    format!("{number:#08x}")
}

pub fn peer(qp: &QpStatus) -> String {
    or_dash(qp.peer.map(|peer| match (peer.address, peer.tcp_port) {
        (Some(ip), Some(port)) => SocketAddr::new(ip, port).to_string(),
        (Some(ip), None) => format!("{} at {ip}", or_dash(peer.qp.map(qpn))),
        (None, _) => or_dash(peer.qp.map(qpn)),
    }))
}

pub fn fill(fill: Option<Fill>) -> String {
    or_dash(fill.map(|fill| format!("{}/{}", fill.used, fill.size)))
}

pub fn total(traffic: &BTreeMap<String, Traffic>) -> Traffic {
    traffic.values().fold(Traffic::default(), |sum, more| Traffic {
        messages_sent: sum.messages_sent.saturating_add(more.messages_sent),
        bytes_sent: sum.bytes_sent.saturating_add(more.bytes_sent),
        messages_received: sum.messages_received.saturating_add(more.messages_received),
        bytes_received: sum.bytes_received.saturating_add(more.bytes_received),
    })
}

pub fn last_error(qp: &QpStatus) -> Option<String> {
    qp.last_error.as_ref().map(|error| format!("last error: {error}"))
}

/// The packets dropped, by reason, if there were any.
pub fn drops(device: &DeviceStatus) -> Option<String> {
    let some = device.dropped.iter().filter(|(_, count)| **count > 0);
    let list: Vec<_> = some.map(|(reason, count)| format!("{reason} {count}")).collect();
    (!list.is_empty()).then(|| format!("dropped: {}", list.join(", ")))
}
