//! Descriptions of a device and its ports.

use std::net::IpAddr;

/// The protocol that a device uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// InfiniBand's transports over Ethernet, and on softverbs also over shared memory.
    Roce,
    /// iWARP, which has only reliable connections, made through the connection manager.
    Iwarp,
    /// InfiniBand.
    InfiniBand,
}

/// A description of a device.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// Its name, such as `sv0`.
    pub name: String,
    /// Its node GUID.
    pub guid: u64,
    /// The protocol that it uses.
    pub transport: Transport,
    /// Its ports, in order.
    pub ports: Vec<PortInfo>,
}

/// A description of one port of a device.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortInfo {
    /// Its number, counted from 1.
    pub number: u8,
    /// Whether it can carry traffic.
    pub active: bool,
    /// The most payload bytes in one packet, and so in a datagram.
    pub mtu: u32,
    /// Its LID on InfiniBand, and otherwise 0.
    pub lid: u16,
    /// Its GIDs, in order, as IP addresses. Those of RoCEv1 are left out.
    pub addresses: Vec<IpAddr>,
    /// The place of each of those in its GID table.
    pub gid_indexes: Vec<u8>,
}

/// What a device can do, and its limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capabilities {
    /// The most work in one queue of a queue pair.
    pub max_work: u32,
    /// The most segments in a payload.
    pub max_segments: u32,
    /// The most entries in a completion queue.
    pub max_completions: u32,
    /// The most receives in a shared receive queue. 0 if it has none.
    pub max_shared_receives: u32,
    /// The most Reads and atomics that a queue pair issues at once.
    pub max_outgoing_reads: u8,
    /// The most Reads and atomics that a queue pair serves at once.
    pub max_incoming_reads: u8,
    /// Whether it has fetch-and-add and compare-and-swap.
    pub atomics: bool,
    /// Whether it has [`MemoryWindow`](crate::MemoryWindow)s.
    pub memory_windows: bool,
    /// Whether datagram queue pairs can join groups.
    pub multicast: bool,
    /// Whether it takes a [`Target::Service`](crate::Target::Service).
    pub service_ids: bool,
    /// Whether a connection can have an alternate path.
    pub alternate_paths: bool,
}
