//! The sockets through which packets leave.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex};

use rustix::net::sockopt;
use softverbs_os::lock;
use softverbs_proto::cm::Slot;
use softverbs_wire::roce::{DEFAULT_HOP_LIMIT, Envelope};
use softverbs_wire::{Gid, Qpn};

use super::sender::Sender;
use super::socket::Binding;

/// The first so many peers get sockets of their own, which can be connected.
const MAX_OWN_SOCKETS: usize = 32;

/// The source, the top byte of the QP number, and the peer if the socket is its own.
type Key = (Binding, u8, Option<Gid>);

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
    /// Says, before a batch leaves, whether it may depart from the standard.
    #[inline]
    pub fn note_batch(&self, is_softverbs: bool) {
        self.sender.note_batch((&self.destination, &self.envelope), is_softverbs);
    }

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
pub struct Senders(Mutex<HashMap<Key, Arc<Sender>>>);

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
        destination: Gid,
        qpn: Qpn,
    ) -> io::Result<Path> {
        let mut senders = lock(&self.0);
        let key = |peer| (from, (qpn.get() >> 16) as u8, peer);
        let has_room = senders.len() < MAX_OWN_SOCKETS && Slot::of_qp(qpn).is_some();
        let has_own = has_room || senders.contains_key(&key(Some(destination)));
        let sender = Arc::clone(match senders.entry(key(has_own.then_some(destination))) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(Arc::new(Sender::new(&from, has_own)?)),
        });
        let envelope = Envelope {
            source: from.gid,
            destination,
            source_port: sender.port,
            destination_port: from.port,
            hop_limit: DEFAULT_HOP_LIMIT,
            ..Envelope::default()
        };
        let destination = Binding::on_interface(destination, ifindex, from.port).address();
        Ok(Path { sender, destination, envelope, link_mtu: u32::MAX })
    }
}
