//! The host's side of the interface. A TUN device passes bare packets, so the addresses to answer
//! for and each packet's next hop have to be asked of the kernel.

mod netlink;
mod tun;

use std::collections::HashMap;
use std::fs::File;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use rustix::io::Errno;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use self::netlink::Netlink;
pub use self::netlink::{Hop, exercise};
use self::tun::Tun;
use crate::wire::ip::Packet;
use crate::{Config, Error, Result};

/// The cache starts afresh at this size.
const MAX_ROUTES: usize = 4096;

pub struct Host {
    pub tun: Tun,
    /// Readable when [`Self::refresh`] is due.
    pub changes: OwnedFd,
    pub addresses: Vec<IpAddr>,
    pub mtu: u32,
    name: String,
    netlink: Netlink,
    routes: HashMap<(Option<IpAddr>, IpAddr), Hop>,
}

fn enter(namespace: &Path) -> Result<()> {
    let action = format!("enter the network namespace {}", namespace.display());
    let file = File::open(namespace).map_err(Error::host(&action))?;
    let entered = move_into_link_name_space(file.as_fd(), Some(LinkNameSpaceType::Network));
    entered.map_err(|error| match error {
        Errno::INVAL => Error::Invalid(format!("cannot {action}: it is not one")),
        Errno::PERM => Error::Missing(format!(
            "cannot {action} without CAP_SYS_ADMIN: run as root, or in the user namespace that owns it"
        )),
        _ => Error::host(action)(error),
    })
}

impl Host {
    /// Makes the interface, gives it its addresses and brings it up.
    pub fn new(config: &Config, mtu: u32) -> Result<Self> {
        let Some(namespace) = &config.namespace else {
            return Self::in_this_namespace(config, mtu);
        };
        // Descriptors stay with the namespace in which they were opened, and the thread ends.
        let create = || enter(namespace).and_then(|()| Self::in_this_namespace(config, mtu));
        let outcome = std::thread::scope(|scope| scope.spawn(create).join());
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    fn in_this_namespace(config: &Config, mtu: u32) -> Result<Self> {
        let name = config.name.clone();
        let tun = Tun::create(&name)?;
        let changes = netlink::subscribe().map_err(Error::host("follow the routes by netlink"))?;
        let mut netlink = Netlink::new(&name).map_err(Error::host("open a netlink socket"))?;
        netlink.bring_up(mtu).map_err(Error::host(format!("bring {name} up")))?;
        for &prefix in &config.addresses {
            netlink.add_address(prefix.0).map_err(|error| match error {
                Errno::ACCESS | Errno::OPNOTSUPP if prefix.0.addr().is_ipv6() => {
                    Error::Missing(format!("cannot give {name} {prefix}: IPv6 is switched off"))
                }
                _ => Error::host(format!("give {name} {prefix}"))(error),
            })?;
        }
        let (addresses, routes) = Default::default();
        let mut host = Self { tun, changes, addresses, mtu, name, netlink, routes };
        host.refresh()?;
        Ok(host)
    }

    /// Reads the MTU and the addresses from the kernel again, and empties the cache of routes.
    pub fn refresh(&mut self) -> Result<()> {
        netlink::clear(&self.changes);
        self.routes.clear();
        self.mtu = self.netlink.mtu().map_err(|error| self.failure(error.into()))?;
        self.addresses = self.netlink.addresses().map_err(|error| self.failure(error.into()))?;
        Ok(())
    }

    pub fn failure(&self, error: std::io::Error) -> Error {
        let name = &self.name;
        match error.raw_os_error() {
            Some(libc::ENODEV | libc::EBADFD) => {
                Error::Missing(format!("{name} has been deleted, or moved to another namespace"))
            }
            _ => Error::host(format!("use {name}"))(error),
        }
    }

    pub fn has(&self, address: IpAddr) -> bool {
        self.addresses.contains(&address)
    }

    /// The address to ask for `target` from: the `wanted` one if it is ours.
    pub fn source_for(&self, target: IpAddr, wanted: IpAddr) -> IpAddr {
        let own = self.addresses.iter().copied().filter(|own| own.is_ipv4() == target.is_ipv4());
        own.min_by_key(|&own| own != wanted).unwrap_or(match target {
            IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        })
    }

    pub fn next_hop(&mut self, packet: &Packet<'_>) -> Hop {
        let Packet { source, destination, .. } = *packet;
        if destination.is_multicast() || destination == Ipv4Addr::BROADCAST {
            return Hop::Broadcast;
        }
        if self.routes.len() >= MAX_ROUTES {
            self.routes.clear();
        }
        let source = self.has(source).then_some(source);
        *self.routes.entry((source, destination)).or_insert_with(|| {
            self.netlink.route(source, destination).unwrap_or(Hop::Neighbour(destination))
        })
    }
}
