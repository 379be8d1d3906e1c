//! Address vectors: ways to a peer that do not come from the connection manager.

use std::net::IpAddr;

/// The way to a GID: an address vector. An [`IpAddr`] converts to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Path {
    pub(crate) destination: IpAddr,
    pub(crate) source: Option<IpAddr>,
    pub(crate) port: Option<u8>,
    pub(crate) lid: u16,
    pub(crate) service_level: u8,
    pub(crate) traffic_class: u8,
    pub(crate) hop_limit: u8,
    pub(crate) flow_label: u32,
}

impl Path {
    /// From whichever port and address the host's routes suggest.
    pub const fn to(destination: IpAddr) -> Self {
        Self {
            destination,
            source: None,
            port: None,
            lid: 0,
            service_level: 0,
            traffic_class: 0,
            hop_limit: 64,
            flow_label: 0,
        }
    }

    /// From this address of the device.
    pub const fn source(self, address: IpAddr) -> Self {
        Self { source: Some(address), ..self }
    }

    /// From this port of the device.
    pub const fn port(self, number: u8) -> Self {
        Self { port: Some(number), ..self }
    }

    /// The destination's LID, which InfiniBand needs.
    pub const fn lid(self, lid: u16) -> Self {
        Self { lid, ..self }
    }

    /// The service level. The default is 0.
    pub const fn service_level(self, service_level: u8) -> Self {
        Self { service_level, ..self }
    }

    /// The traffic class, which is IP's type of service. The default is 0.
    pub const fn traffic_class(self, traffic_class: u8) -> Self {
        Self { traffic_class, ..self }
    }

    /// The hop limit. The default is 64.
    pub const fn hop_limit(self, hop_limit: u8) -> Self {
        Self { hop_limit, ..self }
    }

    /// The flow label, of 20 bits. The default is 0.
    pub const fn flow_label(self, flow_label: u32) -> Self {
        Self { flow_label, ..self }
    }
}

impl From<IpAddr> for Path {
    fn from(destination: IpAddr) -> Self {
        Self::to(destination)
    }
}
