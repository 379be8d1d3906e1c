//! The choices that a socket has, which its program and the keeper both read.

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::Result;

/// What carries a socket's messages to other hosts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    /// A reliable connection of a RoCE or InfiniBand device, as Linux's `rds_rdma` makes.
    Rdma,
    /// A TCP connection, as Linux's `rds_tcp` makes. It has no keys or operations.
    Tcp,
}

impl Transport {
    /// Set to `rdma` or `tcp`, it chooses for sockets that do not. Otherwise they use RDMA if a
    /// device that is not iWARP has their address.
    pub const VARIABLE: &str = "SOFTVERBS_RDS_TRANSPORT";

    /// The inverse of `as u64`.
    pub(crate) fn from_code(code: u64) -> Option<Self> {
        [Self::Rdma, Self::Tcp].into_iter().find(|&it| it as u64 == code)
    }

    pub(crate) fn from_env() -> Result<Option<Self>> {
        let value = std::env::var_os(Self::VARIABLE).unwrap_or_default();
        match value.to_string_lossy().trim().to_ascii_lowercase().as_str() {
            "" => Ok(None),
            "rdma" => Ok(Some(Self::Rdma)),
            "tcp" => Ok(Some(Self::Tcp)),
            _ => Err(Errno::NOPROTOOPT),
        }
    }
}

/// One of a socket's two buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Buffer {
    /// Holds messages until they are acknowledged, and bounds the length of each.
    Send,
    /// Once it is full the socket's port is congested, until half of it is free.
    Receive,
}

/// Something that is off until it is turned on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flag {
    /// `RDS_RECVERR`: every operation that fails gives a notification.
    ReportErrors,
    /// `RDS_CONG_MONITOR`: see [`Received::Uncongested`](crate::Received::Uncongested).
    CongestionMonitor,
    /// `SO_TIMESTAMP`: messages tell when they arrived.
    Timestamps,
}
