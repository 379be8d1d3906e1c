//! The addresses of this host that sockets have been bound to, and the devices that have them.

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr, TcpListener, UdpSocket};
use std::os::fd::OwnedFd;
use std::rc::Rc;

use rustix::io::Errno;
use rustix::net::{SocketFlags, acceptfrom_with};
use softverbs::{CompletionQueue, Device, Events, Listener, ProtectionDomain, StatusSection};
use softverbs_os::{Fd, lock};

use super::port::Port;
use super::{Keeper, Source};
use crate::wire::{LEGACY_PORT, MAP_LEN, PORT, PROBE_PORT};
use crate::{Result, Transport, errno};

pub struct Adapter {
    pub domain: ProtectionDomain,
    /// The one CQ of all connections on the device.
    pub completions: CompletionQueue,
    pub events: Events,
    _status: Option<StatusSection>,
}

pub struct LocalAddress {
    /// Its port is 0.
    pub address: SocketAddr,
    pub ports: RefCell<HashMap<u16, Rc<Port>>>,
    /// Each transport listens from the first socket that uses it. On loopback neither does.
    pub rdma: OnceCell<(Rc<Adapter>, Listener)>,
    pub tcp: OnceCell<Rc<Fd>>,
}

/// `address` with another port. It keeps its scope.
pub fn at_port(mut address: SocketAddr, port: u16) -> SocketAddr {
    address.set_port(port);
    address
}

/// Where the host that has `address` listens for RDMA connections.
pub fn rdma_service(address: SocketAddr) -> SocketAddr {
    at_port(address, if address.is_ipv4() { LEGACY_PORT } else { PORT })
}

impl LocalAddress {
    fn new(address: SocketAddr) -> Rc<Self> {
        let (ports, rdma, tcp) = Default::default();
        Rc::new(Self { address: at_port(address, 0), ports, rdma, tcp })
    }

    pub fn port(&self, number: u16) -> Option<Rc<Port>> {
        self.ports.borrow().get(&number).cloned()
    }

    /// The socket that has `inode`, if it is bound to `number`, or for 0 to any port.
    pub fn port_of(&self, inode: u64, number: u16) -> Option<Rc<Port>> {
        match number {
            0 => self.ports.borrow().values().find(|port| port.inode == inode).cloned(),
            _ => self.port(number).filter(|port| port.inode == inode),
        }
    }

    pub fn free_port(&self) -> Option<u16> {
        let (ports, first) = (self.ports.borrow(), fastrand::u16(1024..));
        (first..=u16::MAX).chain(PROBE_PORT + 1..first).find(|port| !ports.contains_key(port))
    }

    /// Accepts a TCP connection, and returns it with the peer's address.
    pub fn accept_tcp(&self) -> Option<(Fd, IpAddr)> {
        let listener = self.tcp.get()?;
        let (socket, from) = Fd::open_several(|adopt| {
            acceptfrom_with(listener, SocketFlags::CLOEXEC)
                .map(|(socket, from)| (adopt(socket), from))
        })
        .ok()?;
        Some((socket, SocketAddr::try_from(from?).ok()?.ip().to_canonical()))
    }

    pub fn congestion_map(&self) -> Vec<u8> {
        let mut map = vec![0; MAP_LEN];
        for (&number, _) in self.ports.borrow().iter().filter(|(_, port)| port.is_marked.get()) {
            map[usize::from(number) / 8] |= 1 << (number % 8);
        }
        map
    }

    /// A socket of the host that has `ip`, with the scope that a link-local address needs.
    pub fn peer(&self, ip: IpAddr, port: u16) -> SocketAddr {
        let mut peer = at_port(self.address, port);
        peer.set_ip(ip);
        peer
    }
}

pub fn is_of_this_host(address: SocketAddr) -> bool {
    UdpSocket::bind(at_port(address, 0)).is_ok()
}

impl Keeper {
    /// Finds or adds an address that is known to be this host's.
    pub(super) fn laddr_at(&mut self, address: SocketAddr) -> Rc<LocalAddress> {
        self.laddrs.entry(address.ip()).or_insert_with(|| LocalAddress::new(address)).clone()
    }

    /// Listens for peers at `address`, and picks the transport if the socket has not.
    pub(super) fn listen_at(
        &mut self,
        address: SocketAddr,
        wish: Option<Transport>,
    ) -> Result<(Rc<LocalAddress>, Transport)> {
        let absent = if wish.is_some() { Errno::NOPROTOOPT } else { Errno::ADDRNOTAVAIL };
        let laddr = match self.laddrs.get(&address.ip()) {
            Some(laddr) => laddr.clone(),
            None if is_of_this_host(address) => LocalAddress::new(address),
            None => return Err(absent),
        };
        let transport = match wish {
            _ if address.ip().is_loopback() => wish.unwrap_or(Transport::Rdma),
            None | Some(Transport::Rdma) if self.listen_for_rdma(&laddr)? => Transport::Rdma,
            Some(Transport::Rdma) => return Err(absent),
            None | Some(Transport::Tcp) => self.listen_for_tcp(&laddr).map(|()| Transport::Tcp)?,
        };
        self.laddrs.insert(address.ip(), laddr.clone());
        Ok((laddr, transport))
    }

    fn listen_for_tcp(&self, laddr: &LocalAddress) -> Result<()> {
        if laddr.tcp.get().is_none() {
            let listener = TcpListener::bind(at_port(laddr.address, PORT)).map_err(errno)?;
            listener.set_nonblocking(true).map_err(errno)?;
            // Linux counts as delivered even what it has sent to a link that is not yet accepted.
            let listener = self.state()?.store.park(OwnedFd::from(listener).into())?;
            self.poller.add(&listener, Source::Network, 0)?;
            laddr.tcp.get_or_init(|| listener);
        }
        Ok(())
    }

    /// Returns false if no device that will do has the address. Linux does not run RDS on iWARP.
    fn listen_for_rdma(&mut self, laddr: &LocalAddress) -> Result<bool> {
        if laddr.rdma.get().is_some() {
            return Ok(true);
        }
        let ip = laddr.address.ip();
        let found = Device::list().map_err(errno)?.into_iter().find(|device| {
            device.transport != softverbs::Transport::Iwarp
                && device.ports.iter().any(|port| port.addresses.contains(&ip))
        });
        let Some(found) = found else { return Ok(false) };
        let known =
            self.adapters.iter().find(|it| it.domain.device().name() == found.name).cloned();
        let adapter = known.map_or_else(|| self.open_adapter(&found.name), Ok).map_err(errno)?;
        let listener =
            adapter.domain.device().listen(rdma_service(laddr.address)).map_err(errno)?;
        self.poller.add(&listener, Source::Network, 0)?;
        laddr.rdma.get_or_init(|| (adapter, listener));
        Ok(true)
    }

    fn open_adapter(&mut self, name: &str) -> std::io::Result<Rc<Adapter>> {
        let (device, status) = (Device::open(name)?, self.status.clone());
        let adapter = Rc::new(Adapter {
            domain: device.create_domain()?,
            completions: device.create_completion_queue(1024)?,
            events: device.events()?,
            _status: device.add_status_section("rds", move || lock(&status).clone()).ok(),
        });
        self.poller.add(&adapter.completions, Source::Routine, 0)?;
        self.poller.add(&adapter.events, Source::Network, 0)?;
        self.adapters.push(adapter.clone());
        Ok(adapter)
    }
}
