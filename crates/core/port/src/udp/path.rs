//! The sockets through which packets leave.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex};

use rustix::net::sockopt;
use softverbs_os::lock;
use softverbs_wire::roce::Envelope;
use softverbs_wire::{Gid, Qpn};

use super::sender::Sender;
use super::socket::Binding;

/// All that is needed to send to one QP.
#[derive(Clone)]
pub struct Path {
    pub sender: Arc<Sender>,
    pub(super) destination: SocketAddr,
    pub envelope: Envelope,
    /// The longest IP packet that gets there, to which InfiniBand's packets are cut.
    pub link_mtu: u32,
}

impl PartialEq for Path {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.sender, &other.sender) && self.envelope == other.envelope
    }
}

impl Path {
    /// Has the socket send multicast by the interface `ifindex` alone, and to this host too if `loops`.
    pub fn enable_multicast(&self, ifindex: u32, loops: bool) -> rustix::io::Result<()> {
        let socket = &self.sender;
        *self.sender.multicast.get_or_init(|| match self.envelope.source.ip() {
            IpAddr::V4(ip) => {
                let any = Ipv4Addr::UNSPECIFIED;
                sockopt::set_ip_multicast_if_with_ifindex(socket, &any, &ip, ifindex)?;
                sockopt::set_ip_multicast_loop(socket, loops)
            }
            IpAddr::V6(_) => {
                sockopt::set_ipv6_multicast_if(socket, ifindex)?;
                sockopt::set_ipv6_multicast_loop(socket, loops)
            }
        })
    }
}

/// A sending socket for each source address and each top byte of a destination QP number. A
/// receiving kernel joins packets of one source port, and delivers them to one process.
#[derive(Default)]
pub struct Senders(Mutex<HashMap<(Binding, u8), Arc<Sender>>>);

impl Senders {
    /// Sends what the sockets hold, as far as they have room. Returns whether any is left.
    pub fn send_held(&self) -> bool {
        let senders = lock(&self.0);
        senders.values().filter(|it| it.is_full()).for_each(|sender| _ = sender.send_held());
        senders.values().any(|sender| sender.is_full())
    }

    /// `ifindex` is the interface that a link-local `destination` is on.
    pub fn path(
        &self,
        from: Binding,
        ifindex: u32,
        (destination, qpn): (Gid, Qpn),
        hop_limit: u8,
    ) -> io::Result<Path> {
        let mut senders = lock(&self.0);
        let key = (from, (qpn.get() >> 16) as u8);
        let sender = match senders.get(&key) {
            Some(sender) => Arc::clone(sender),
            None => {
                Arc::clone(senders.entry(key).or_insert(Arc::new(Sender::new(&from, hop_limit)?)))
            }
        };
        let envelope = Envelope {
            source: from.gid,
            destination,
            source_port: sender.port,
            destination_port: from.port,
            hop_limit,
            ..Envelope::default()
        };
        let destination = Binding::on_interface(destination, ifindex, from.port).address();
        Ok(Path { sender, destination, envelope, link_mtu: u32::MAX })
    }
}
