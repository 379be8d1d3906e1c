//! What the keeper tells of itself.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use crate::Transport;

/// All sockets and connections of this user and fabric.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Report {
    /// The sockets that are bound.
    pub sockets: Vec<SocketReport>,
    /// The connections that there have ever been. Sockets of one host need none.
    pub connections: Vec<ConnectionReport>,
    /// Counts since the keeper began.
    pub counters: Counters,
}

/// A socket.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SocketReport {
    /// What it is bound to.
    pub address: SocketAddr,
    /// What it is connected to.
    pub peer: Option<SocketAddr>,
    /// The bytes that may be unacknowledged.
    pub send_limit: u32,
    /// The bytes that may be unread before its port is congested.
    pub receive_limit: u32,
    /// The inode of its descriptor.
    pub inode: u64,
}

/// What a connection is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LinkState {
    /// It has nothing to send, or waits to try again.
    Down,
    /// It is being made.
    Connecting,
    /// It carries messages.
    Up,
}

/// A connection.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ConnectionReport {
    /// This host's address.
    pub local: IpAddr,
    /// The other's.
    pub remote: IpAddr,
    /// What it runs over.
    pub transport: Transport,
    /// Its type of service.
    pub service_type: u8,
    /// What it is doing.
    pub state: LinkState,
    /// How often it has come up.
    pub connects: u64,
    /// The next sequence number to send.
    pub next_sent: u64,
    /// The next sequence number expected.
    pub next_received: u64,
}

/// What has happened on the connections. The names are Linux's.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Counters {
    /// Connections that broke.
    pub conn_reset: u64,
    /// Messages queued for other hosts.
    pub send_queued: u64,
    /// Messages from other hosts that reached a socket.
    pub recv_queued: u64,
    /// Messages that came a second time.
    pub recv_drop_old_seq: u64,
    /// Messages for a port that nobody had bound.
    pub recv_drop_no_sock: u64,
    /// Pings answered.
    pub recv_ping: u64,
    /// Congestion maps received.
    pub cong_update_received: u64,
}

impl Counters {
    /// Each with its name.
    pub fn named(&self) -> Vec<(String, u64)> {
        let fields = serde_json::to_value(self).and_then(serde_json::from_value);
        std::collections::BTreeMap::into_iter(fields.unwrap_or_default()).collect()
    }
}
