//! What the connection manager uses of its device: addresses, the fabric and the progress thread.

use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Weak};
use std::time::Duration;

use rustix::event::epoll::EventFlags;
use softverbs_proto::cm::{self as proto, Peer, Transmit};
use softverbs_proto::time::Time;
use softverbs_wire::{Gid, Mtu};

use super::{Error, Result, Service, State};
use crate::Device;
use crate::mad::{MadPath, Notice};
use crate::node::Node;
use crate::os::{self, fork::Fd};
use crate::progress::{Reactor, Wake, Watch};
use crate::shm::{Fabric, Slot};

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
    reactor: Arc<Reactor>,
    service: Weak<Service>,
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

    /// Joins the fabric on first use.
    pub fn fabric(&self) -> Result<Arc<Fabric>> {
        Ok(self.node.upgrade().ok_or(Error::Closed)?.join()?.clone())
    }

    pub fn slot(&self) -> Result<proto::Slot> {
        Ok(proto::Slot::new(self.fabric()?.slot().get()).expect("both have the same range"))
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
            }));
        }
        all
    }

    /// 127.0.0.1 stands in for the rest of its network, where Debian puts the host's own name.
    pub fn endpoint(&self, gid: Gid) -> Option<Endpoint> {
        let all = self.endpoints();
        let find = |ip| all.iter().copied().find(|endpoint| endpoint.gid.ip() == ip);
        let is_loopback = gid.ip().is_ipv4() && gid.ip().is_loopback();
        find(gid.ip()).or_else(|| find(Ipv4Addr::LOCALHOST.into()).filter(|_| is_loopback))
    }

    /// Whether this host has the address, on a port or not.
    pub fn is_local(&self, gid: Gid) -> bool {
        self.node.upgrade().is_some_and(|node| node.fresh_topology().is_local(gid))
    }

    /// Whether a connection to `gid` is with a process of this fabric, and not over the wire.
    pub fn uses_shared_memory(&self, gid: Gid) -> bool {
        self.is_local(gid)
    }

    /// A message that cannot be sent is as good as lost, and the CM sends it again.
    pub fn send(&self, transmit: &Transmit) {
        let path = MadPath { local: transmit.route.local, remote: transmit.route.remote };
        let Some(node) = self.node.upgrade() else { return };
        if let Peer::Process(slot) = transmit.route.peer
            && let Some((fabric, slot)) = node.fabric().zip(Slot::new(slot.get()))
            && let Ok(false) = fabric.send_mad(slot, path, transmit.mad.bytes())
        {
            // By way of the mailbox, so that what the process sent before it went is seen first.
            node.notify_agent(Notice::PeerExit(slot));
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
        Ok(Watched { _watch: watch, _handler: handler })
    }
}

/// The progress thread borrows the descriptor only under the CM's lock. So dropping this under the
/// lock closes it there and then, and a port is free as soon as its id has gone.
pub(super) struct Watched {
    _watch: Arc<Watch>,
    _handler: Arc<dyn Wake>,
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
