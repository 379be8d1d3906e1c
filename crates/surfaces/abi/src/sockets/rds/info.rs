//! The `RDS_INFO` queries. Each gives an array of packed records, and returns the size of one.

use std::ffi::c_int;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use softverbs_rds::{ConnectionReport, LinkState, Report, SocketReport, Transport};

use crate::errno::{Errno, Result};
use crate::sockets::common::{NO_SUCH_OPTION, OptionOutput};

pub const NAMES: RangeInclusive<c_int> = 10000..=10017;
const COUNTERS: c_int = 10000;
const CONNECTIONS: c_int = 10001;
const SOCKETS: c_int = 10006;
const CONNECTIONS6: c_int = 10011;
const SOCKETS6: c_int = 10015;

/// The queries for IPv6 show IPv4 too, and the others leave IPv6 out.
fn octets(ip: IpAddr, is_wide: bool) -> Option<Vec<u8>> {
    match ip {
        IpAddr::V4(ip) if is_wide => Some(ip.to_ipv6_mapped().octets().into()),
        IpAddr::V4(ip) => Some(ip.octets().into()),
        IpAddr::V6(ip) => is_wide.then(|| ip.octets().into()),
    }
}

fn padded(text: &str, len: usize) -> Vec<u8> {
    text.bytes().chain(std::iter::repeat(0)).take(len).collect()
}

fn connection(it: &ConnectionReport, is_wide: bool) -> Option<Vec<u8>> {
    let flags = match it.state {
        LinkState::Down => 0,
        LinkState::Connecting => 2,
        LinkState::Up => 4,
    };
    let fields = [
        [it.next_sent, it.next_received].map(u64::to_ne_bytes).concat(),
        octets(it.local, is_wide)?,
        octets(it.remote, is_wide)?,
        padded(if it.transport == Transport::Rdma { "infiniband" } else { "tcp" }, 16),
        if is_wide { vec![flags] } else { vec![flags, it.service_type] },
    ];
    Some(fields.concat())
}

fn socket(it: &SocketReport, is_wide: bool) -> Option<Vec<u8>> {
    let bound = octets(it.address.ip(), is_wide)?;
    let peer =
        it.peer.and_then(|peer| octets(peer.ip(), is_wide)).unwrap_or_else(|| vec![0; bound.len()]);
    let ports = [it.address.port(), it.peer.map_or(0, |peer| peer.port())].map(u16::to_be_bytes);
    let (send, receive) = (it.send_limit.to_ne_bytes(), it.receive_limit.to_ne_bytes());
    let inode = it.inode.to_ne_bytes();
    Some([&send[..], &bound, &peer, ports.as_flattened(), &receive, &inode].concat())
}

pub fn get(name: c_int, output: &mut OptionOutput<'_>) -> Result<c_int> {
    let (size, is_wide) = match name {
        COUNTERS => (40, false),
        CONNECTIONS => (42, false),
        CONNECTIONS6 => (65, true),
        SOCKETS => (28, false),
        SOCKETS6 => (52, true),
        _ => return Err(NO_SUCH_OPTION),
    };
    let report = Report::take()?;
    let counter =
        |(name, count): &(String, u64)| [padded(name, 32), count.to_ne_bytes().into()].concat();
    let records: Vec<u8> = match name {
        COUNTERS => report.counters.named().iter().flat_map(counter).collect(),
        SOCKETS | SOCKETS6 => {
            report.sockets.iter().filter_map(|it| socket(it, is_wide)).flatten().collect()
        }
        _ => report.connections.iter().filter_map(|it| connection(it, is_wide)).flatten().collect(),
    };
    output.len = records.len();
    output.buffer.get_mut(..records.len()).ok_or(Errno(libc::ENOSPC))?.copy_from_slice(&records);
    Ok(size)
}
