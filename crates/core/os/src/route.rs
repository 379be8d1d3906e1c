//! Asking the routing table.

use std::net::{IpAddr, SocketAddr};

use rustix::io::Result;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use super::fork::Fd;

/// The address that packets to `destination` leave from. Connecting a UDP socket sends nothing.
pub fn source_towards(mut destination: SocketAddr) -> Result<IpAddr> {
    destination.set_port(destination.port().max(1));
    let family = if destination.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let probe =
        Fd::open(|| net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None))?;
    net::connect(&probe, &destination)?;
    Ok(SocketAddr::try_from(net::getsockname(&probe)?)?.ip())
}
