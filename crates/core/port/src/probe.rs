//! Trials of what this machine allows, for `softverbs doctor`. Each uses the sockets that the links do.

use std::io;
use std::net::Ipv4Addr;
use std::time::Duration;

use rustix::net::{self, RecvFlags, SendFlags, sockopt};
use softverbs_config::Settings;
use softverbs_os::set_option;
use softverbs_wire::roce::DEFAULT_HOP_LIMIT;

use crate::keeper;
use crate::topology::{GidEntry, interfaces};
use crate::udp::Binding;

pub use crate::udp::BUFFER_BYTES;

/// Who has the RoCE port of an address.
#[derive(Debug)]
pub enum RocePort {
    Free,
    /// This user's programs in the same fabric, which share it.
    Shared,
    Taken,
    Denied(io::Error),
}

pub fn roce_port(settings: &Settings, address: &GidEntry) -> RocePort {
    let binding = Binding::new(address, settings.udp_port);
    match binding.receiver(false) {
        Ok(_) => RocePort::Free,
        Err(error) if error.kind() != io::ErrorKind::AddrInUse => RocePort::Denied(error),
        Err(_) if keeper::holds(&settings.fabric, &binding) => RocePort::Shared,
        Err(_) => RocePort::Taken,
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Udp {
    /// A port of 127.0.0.1 that was free a moment ago.
    pub free_port: u16,
    /// One call sends many packets (GSO).
    pub segments: bool,
    /// One call receives many (GRO).
    pub joins: bool,
    /// The receive buffer that the kernel grants, of [`BUFFER_BYTES`].
    pub buffer: usize,
}

/// Sends two packets as one over loopback, and sees how they arrive.
pub fn udp() -> io::Result<Udp> {
    const PACKET: usize = 256;
    // Once it has been up, a loopback that is down takes packets and drops them.
    if interfaces::list().is_ok_and(|all| all.iter().any(|it| it.loopback && !it.up)) {
        return Err(io::ErrorKind::NetworkUnreachable.into());
    }
    let mut binding =
        Binding { gid: std::net::IpAddr::from(Ipv4Addr::LOCALHOST).into(), scope: 0, port: 0 };
    let (receiver, sender) =
        (binding.receiver(false)?, binding.sending_socket(DEFAULT_HOP_LIMIT)?.0);
    binding.port = std::net::SocketAddr::try_from(net::getsockname(&receiver)?)?.port();
    let mut bytes = [0; 2 * PACKET];
    let send =
        |len: usize| net::sendto(&sender, &bytes[..len], SendFlags::empty(), &binding.address());
    let segments = set_option(&sender, libc::SOL_UDP, libc::UDP_SEGMENT, &(PACKET as i32)).is_ok()
        && send(2 * PACKET).is_ok();
    if !segments {
        send(PACKET)?;
    }
    rustix::io::ioctl_fionbio(&receiver, false)?;
    sockopt::set_socket_timeout(&receiver, sockopt::Timeout::Recv, Some(Duration::from_secs(2)))?;
    let (_, len) = net::recv(&receiver, &mut bytes, RecvFlags::empty())?;
    // The kernel reports twice what it has granted.
    let buffer = sockopt::socket_recv_buffer_size(&receiver)? / 2;
    Ok(Udp { free_port: binding.port, segments, joins: len == 2 * PACKET, buffer })
}

/// Whether the kernel tells this process of changes to the interfaces.
pub fn interface_events() -> io::Result<()> {
    interfaces::subscribe().map(drop)
}
