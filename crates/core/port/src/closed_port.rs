//! Finding out that nothing has the RoCE port of another host.
//!
//! A host with an adapter always has a connection manager, which rejects a request that nobody listens
//! for. Ours has one only while a program uses the wire. At other times its kernel answers each packet
//! with an ICMP error, which an ordinary socket can be told of.

use std::io;
use std::os::fd::AsFd;

use rustix::io::Errno;
use rustix::net::sockopt;
use softverbs_os::{Fd, set_option};
use softverbs_wire::cm::{Mad, VendorContent, VendorMessage};
use softverbs_wire::roce::DEFAULT_HOP_LIMIT;
use softverbs_wire::{Gid, Qpn};

use crate::topology::GidEntry;
use crate::udp::{Binding, OutboundBatch, Senders};

/// Sends a packet to the UDP `port` of `destination`, and returns the socket that gets any error.
///
/// The packet is a query for no process, which keepers and other stacks ignore. It has to be valid
/// RoCE, since an adapter would leave anything else to its kernel, where the port may be closed.
pub fn probe(source: &GidEntry, destination: Gid, port: u16) -> io::Result<Fd> {
    let from = Binding::new(source, port);
    let path = Senders::default().path(
        from,
        source.ifindex,
        (destination, Qpn::GSI),
        DEFAULT_HOP_LIMIT,
    )?;
    let (level, option) = match source.gid.ip().is_ipv4() {
        true => (libc::SOL_IP, libc::IP_RECVERR),
        false => (libc::SOL_IPV6, libc::IPV6_RECVERR),
    };
    set_option(&path.sender, level, option, &1_i32)?;
    let query = VendorMessage { sender: 0, addressee: 0, content: VendorContent::Query };
    let mut batch = OutboundBatch::default();
    batch.push_mad((&path, None), Qpn::GSI, Mad::of_vendor(0, &query).bytes());
    batch.flush(&path);
    Ok(Fd::open(|| rustix::io::fcntl_dupfd_cloexec(&path.sender, 0))?)
}

/// Whether the host has answered a [`probe`] by saying that the port is closed.
pub fn is_reported(socket: impl AsFd) -> bool {
    sockopt::socket_error(socket) == Ok(Err(Errno::CONNREFUSED))
}
