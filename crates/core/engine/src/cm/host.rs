//! What the connection manager uses of its device: addresses, the fabric and the progress thread.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Weak};
use std::time::Duration;

use rustix::event::epoll::EventFlags;
use softverbs_proto::cm::{self as proto, Peer, Transmit};
use softverbs_proto::time::Time;
use softverbs_wire::cm::{CommId, ServiceId};
use softverbs_wire::{Gid, Mtu};

use super::{Error, Result, Service, State};
use crate::Device;
use crate::mad::{MadPath, Notice};
use crate::node::Node;
use crate::os::{self, fork::Fd};
use crate::progress::{Reactor, Wake, Watch};
use crate::shm::{Fabric, Slot};
use crate::udp::Wire;

/// How long a descriptor is left alone when there was no way to deal with it.
const PAUSE: Duration = Duration::from_millis(100);

/// The port and GID that an id's address stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Endpoint {
    /// The device's.
    pub guid: u64,
    pub port: u8,
    pub gid_index: u8,
    pub gid: Gid,
    pub mtu: Mtu,
    pub ifindex: u32,
    /// The most that the device allows.
    pub read_depths: proto::ReadDepths,
}

impl Endpoint {
    /// Gives a link-local address this interface as its scope.
    pub(super) fn scoped(&self, mut address: SocketAddr) -> SocketAddr {
        if let SocketAddr::V6(address) = &mut address
            && address.ip().is_unicast_link_local()
        {
            address.set_scope_id(self.ifindex);
        }
        address
    }
}

pub(super) struct Host {
    node: Weak<Node>,
    guid: u64,
    pub reactor: Arc<Reactor>,
    pub service: Weak<Service>,
}

impl Host {
    pub fn new(device: &Device, service: Weak<Service>) -> Self {
        let node = &device.node;
        Self {
            node: Arc::downgrade(node),
            guid: device.guid(),
            reactor: node.reactor.clone(),
            service,
        }
    }

    pub fn node(&self) -> Result<Arc<Node>> {
        self.node.upgrade().ok_or(Error::Closed)
    }

    pub fn is_iwarp(&self) -> bool {
        self.node().is_ok_and(|node| node.settings.is_iwarp())
    }

    /// Joins the fabric on first use.
    pub fn fabric(&self) -> Result<Arc<Fabric>> {
        Ok(self.node()?.join()?.clone())
    }

    pub fn slot(&self) -> Result<Slot> {
        Ok(self.fabric()?.slot())
    }

    /// Every address of the device, the best first.
    pub fn endpoints(&self) -> Vec<Endpoint> {
        let Some(node) = self.node.upgrade() else { return Vec::new() };
        let mut all = Vec::new();
        for (port, attr) in (1..).zip(&node.fresh_topology().ports) {
            let entries =
                (0..).zip(&attr.gids).filter_map(|(index, entry)| Some((index, entry.as_ref()?)));
            all.extend(entries.map(|(gid_index, entry)| Endpoint {
                guid: self.guid,
                port,
                gid_index,
                gid: entry.gid,
                mtu: attr.mtu,
                ifindex: entry.ifindex,
                read_depths: node.settings.limits.read_depths(),
            }));
        }
        all
    }

    /// Whether a port has this very address.
    pub fn has(&self, ip: IpAddr) -> bool {
        self.node.upgrade().is_some_and(|node| node.fresh_topology().entry(ip.into()).is_some())
    }

    /// 127.0.0.1 stands in for the rest of its network, where Debian puts the host's own name.
    pub fn endpoint(&self, gid: Gid) -> Option<Endpoint> {
        let all = self.endpoints();
        let find = |ip| all.iter().copied().find(|endpoint| endpoint.gid.ip() == ip);
        let is_loopback = gid.ip().is_ipv4() && gid.ip().is_loopback();
        find(gid.ip()).or_else(|| find(Ipv4Addr::LOCALHOST.into()).filter(|_| is_loopback))
    }

    pub fn is_up(&self, endpoint: &Endpoint) -> bool {
        self.node.upgrade().is_some_and(|node| node.ports.topology().is_active(endpoint.port))
    }

    /// Whether a port that is down lies on `route`, at this end or, on one host, at the other.
    pub fn is_cut(&self, route: &proto::Route) -> bool {
        self.node.upgrade().is_some_and(|node| {
            let topology = node.ports.topology();
            topology.is_cut_off(route.local) || topology.is_cut_off(route.remote)
        })
    }

    /// Whether this host has the address, on a port or not.
    pub fn is_local(&self, gid: Gid) -> bool {
        self.node.upgrade().is_some_and(|node| node.fresh_topology().is_local(gid))
    }

    /// Whether a connection to `gid` is with a process of this fabric, and not over the wire.
    pub fn uses_shared_memory(&self, gid: Gid) -> bool {
        self.node.upgrade().is_some_and(|node| node.uses_shared_memory(&node.fresh_topology(), gid))
    }

    /// Readies the wire for the answers to a request from `source`.
    pub fn open_wire(&self, source: Gid) -> Result<()> {
        let node = self.node()?;
        let topology = node.ports.topology();
        let entry = topology.entry(source).ok_or(Error::NoDevice(source.ip()))?;
        if node.settings.failover {
            // The peer's probes may come to any address.
            node.wire.keeper.open_all(&node)?;
        }
        Ok(node.wire.keeper.require(&node, entry).map(drop)?)
    }

    /// Has requests from the wire for `service` at `addresses` brought here.
    pub fn listen_on_wire(&self, service: ServiceId, addresses: &[IpAddr]) -> Result<()> {
        let node = self.node()?;
        let keeper = &node.wire.keeper;
        self.set_listening(service, addresses, true);
        let opened = match *addresses {
            [ip] if ip.is_loopback() && !node.settings.no_shm => Ok(()),
            // Without the wire, local peers can still connect.
            [ip] if !ip.is_unspecified() => self
                .open_wire(ip.into())
                .or_else(|error| if node.settings.no_shm { Err(error) } else { Ok(()) }),
            _ => keeper.open_all(&node).map_err(Error::from),
        };
        opened.inspect_err(|_| self.set_listening(service, addresses, false))
    }

    pub fn set_listening(&self, service: ServiceId, addresses: &[IpAddr], listening: bool) {
        if let Some(node) = self.node.upgrade() {
            addresses
                .iter()
                .for_each(|&ip| node.wire.keeper.set_listening(service, ip.into(), listening));
        }
    }

    /// Leaves word of what to send for a connection if this process dies.
    pub fn set_farewell(&self, id: CommId, farewells: &[Transmit]) {
        if let Some(node) = self.node.upgrade() {
            let farewells = farewells.iter().map(|each| (path_of(each), each.mad.bytes()));
            node.wire.keeper.set_farewell(&node, id, farewells);
        }
    }

    /// A message that cannot be sent is as good as lost, and the CM sends it again.
    pub fn send(&self, transmit: &Transmit) {
        let Some(node) = self.node.upgrade() else { return };
        let (path, mad) = (path_of(transmit), transmit.mad.bytes());
        match transmit.route.peer {
            Peer::Network => Wire::send_mad(&node, path, mad),
            Peer::Process(slot) => {
                if let Some(Ok(false)) =
                    node.fabric().map(|fabric| fabric.send_mad(slot, path, mad))
                {
                    // By way of the mailbox, so that what the process sent before it went is seen first.
                    node.notify_agent(Notice::PeerExit(slot));
                }
            }
        }
    }

    pub fn wake_at(&self, deadline: Time) {
        self.reactor.wake_at(deadline, self.service.clone());
    }

    /// Calls `on_ready` whenever `fd` is readable. It returns false to be left in peace for a while.
    pub fn watch(
        &self,
        fd: Fd,
        on_ready: impl Fn(&mut State, BorrowedFd) -> bool + Send + Sync + 'static,
    ) -> Result<Watched> {
        let watch = Arc::new(self.reactor.watch(fd));
        let handler = Arc::new(Handler {
            service: self.service.clone(),
            watch: Arc::downgrade(&watch),
            on_ready,
        });
        watch.start(&handler)?;
        Ok(Watched { watch, _handler: handler })
    }
}

fn path_of(transmit: &Transmit) -> MadPath {
    MadPath { local: transmit.route.local, remote: transmit.route.remote }
}

/// The progress thread borrows the descriptor only under the CM's lock. So dropping this under the
/// lock closes it there and then, and a port is free as soon as its id has gone.
pub(super) struct Watched {
    watch: Arc<Watch>,
    _handler: Arc<dyn Wake>,
}

impl Watched {
    pub fn set_interest(&self, interest: EventFlags) {
        self.watch.set_interest(interest);
    }
}

impl AsFd for Watched {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.watch.as_fd()
    }
}

struct Handler<F> {
    service: Weak<Service>,
    watch: Weak<Watch>,
    on_ready: F,
}

impl<F> Handler<F> {
    fn locked(&self, call: impl FnOnce(&mut State, &Watch)) {
        if let Some(service) = self.service.upgrade() {
            service.update(|state| self.watch.upgrade().map(|watch| call(state, &watch)));
        }
    }
}

impl<F: Fn(&mut State, BorrowedFd) -> bool + Send + Sync + 'static> Wake for Handler<F> {
    fn on_ready(self: Arc<Self>) {
        self.locked(|state, watch| {
            if !(self.on_ready)(state, watch.as_fd()) {
                watch.set_interest(EventFlags::empty());
                state.host.reactor.wake_at(os::now() + PAUSE, Arc::<Self>::downgrade(&self));
            }
        });
    }

    fn on_timer(self: Arc<Self>) {
        self.locked(|_, watch| watch.set_interest(EventFlags::IN));
    }
}
