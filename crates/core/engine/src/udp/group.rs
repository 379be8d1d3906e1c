//! IP multicast. A packet leaves by the interface of its source address, and by no other.

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use rustix::net::{self, sockopt};
use softverbs_proto::verbs::Address;
use softverbs_wire::{Gid, Qpn};

use super::{Binding, Endpoint, Path, Wire, set_option};
use crate::node::Node;
use crate::os::fork::Fd;
use crate::port::Topology;
use crate::{Error, GidEntry, Result};

const LOOPBACK_IFINDEX: u32 = 1;

/// Whether a group's packets take the link of `entry`. Shared memory stands in for loopback's.
fn carries(node: &Node, entry: &GidEntry, mgid: Gid) -> bool {
    entry.gid.ip().is_ipv4() == mgid.ip().is_ipv4()
        && (node.settings.no_shm || entry.ifindex != LOOPBACK_IFINDEX)
}

impl Endpoint {
    /// Receives a group's packets from the links of all ports, if any of them can bring some.
    pub fn for_group(node: &Node, topology: &Topology, mgid: Gid) -> Result<Option<Arc<Self>>> {
        let links = topology.entries().filter(|entry| carries(node, entry, mgid));
        let mut links: Vec<_> = links.map(|entry| entry.ifindex).collect();
        links.dedup();
        let Some(&scope) = links.first() else { return Ok(None) };
        // The kernel heeds the scope only for a group that is confined to one link.
        let binding = Binding { gid: mgid, scope, port: node.settings.udp_port };
        match subscribe(&binding, &links).and_then(|socket| Self::start(node, binding, socket)) {
            Ok(endpoint) => Ok(Some(endpoint)),
            // As with unicast, whoever cannot have the port still hears local peers.
            Err(error) if error.kind() == io::ErrorKind::AddrInUse && !node.settings.no_shm => {
                Ok(None)
            }
            Err(error) => Err(Error::os("join an IP multicast group")(error)),
        }
    }
}

fn subscribe(group: &Binding, links: &[u32]) -> io::Result<Fd> {
    let socket = group.unbound_receiver()?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    // Otherwise it would also hear the links on which only other sockets have joined.
    let _ = match group.gid.ip() {
        IpAddr::V4(_) => set_option(&socket, libc::SOL_IP, libc::IP_MULTICAST_ALL, &0_i32),
        IpAddr::V6(_) => set_option(&socket, libc::SOL_IPV6, libc::IPV6_MULTICAST_ALL, &0_i32),
    };
    net::bind(&socket, &group.address())?;
    let join = |&link: &u32| match group.gid.ip() {
        IpAddr::V4(ip) => {
            let any = Ipv4Addr::UNSPECIFIED;
            sockopt::set_ip_add_membership_with_ifindex(&socket, &ip, &any, link)
        }
        IpAddr::V6(ip) => sockopt::set_ipv6_add_membership(&socket, &ip, link),
    };
    // A socket may join on only so many links. The best come first, and one is enough.
    links.iter().map(join).reduce(|first, later| first.or(later)).transpose()?;
    Ok(socket)
}

impl Wire {
    /// The path from `source` to a group, unless its link does not carry that group.
    pub fn group_path(
        node: &Node,
        (source, mgid): (&GidEntry, Gid),
        address: &Address,
    ) -> Result<Option<Path>> {
        if !carries(node, source, mgid) {
            return Ok(None);
        }
        let path = Self::path(node, (source, mgid), address, Qpn::MULTICAST)?;
        let (socket, loops) = (&path.sender.socket, node.settings.no_shm);
        let aim = || match source.gid.ip() {
            IpAddr::V4(ip) => {
                let (any, link) = (Ipv4Addr::UNSPECIFIED, source.ifindex);
                sockopt::set_ip_multicast_if_with_ifindex(socket, &any, &ip, link)?;
                sockopt::set_ip_multicast_loop(socket, loops)
            }
            IpAddr::V6(_) => {
                sockopt::set_ipv6_multicast_if(socket, source.ifindex)?;
                sockopt::set_ipv6_multicast_loop(socket, loops)
            }
        };
        (*path.sender.aimed.get_or_init(aim)).map_err(Error::os("set up IP multicast"))?;
        Ok(Some(path))
    }
}
