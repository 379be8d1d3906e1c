//! The network interfaces of this namespace, and word of their changes.

use std::ffi::CStr;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::{AsFd, AsRawFd};

use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, AddressFamily, RecvFlags, SocketFlags, SocketType};
use softverbs_config::address::IpNet;
use softverbs_os::Fd;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    pub name: String,
    pub index: u32,
    pub mtu: u32,
    /// Switched on, and with a carrier.
    pub up: bool,
    pub loopback: bool,
    pub addresses: Vec<IpAddr>,
    /// The same, each with the length of its prefix.
    pub networks: Vec<IpNet>,
}

impl Interface {
    /// A loopback interface has all of 127.0.0.0/8.
    pub fn has(&self, address: IpAddr) -> bool {
        self.addresses.contains(&address)
            || (self.loopback && address.is_ipv4() && address.is_loopback())
    }
}

pub fn list() -> io::Result<Vec<Interface>> {
    let socket = Fd::open(|| {
        net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)
    })?;
    let mut first = std::ptr::null_mut();
    // SAFETY: `first` receives a list that we free below.
    if unsafe { libc::getifaddrs(&mut first) } != 0 {
        return Err(io::Error::last_os_error());
    }
    let mut interfaces: Vec<Interface> = Vec::new();
    // SAFETY: each link is null or points at an entry that lives until the list is freed.
    let entries = std::iter::successors(unsafe { first.as_ref() }, |entry| unsafe {
        entry.ifa_next.as_ref()
    });
    for entry in entries {
        // SAFETY: every entry has a name, and addresses that are null or of their family's type.
        let (label, address, mask) = unsafe {
            (CStr::from_ptr(entry.ifa_name), ip_of(entry.ifa_addr), ip_of(entry.ifa_netmask))
        };
        let label = label.to_string_lossy();
        // An IPv4 address may be labelled `eth0:1`.
        let name = label.split(':').next().unwrap_or_default();
        let position =
            interfaces.iter().position(|interface| interface.name == name).unwrap_or_else(|| {
                let has = |flag| entry.ifa_flags & flag as u32 != 0;
                interfaces.push(Interface {
                    name: name.into(),
                    index: net::netdevice::name_to_index(&socket, name).unwrap_or(0),
                    mtu: mtu_of(&socket, name).unwrap_or(0),
                    up: has(libc::IFF_UP) && has(libc::IFF_LOWER_UP),
                    loopback: has(libc::IFF_LOOPBACK),
                    addresses: Vec::new(),
                    networks: Vec::new(),
                });
                interfaces.len() - 1
            });
        interfaces[position].addresses.extend(address);
        let network = address.zip(mask).and_then(|(ip, mask)| IpNet::with_netmask(ip, mask).ok());
        interfaces[position].networks.extend(network);
    }
    // SAFETY: no reference into the list is left.
    unsafe { libc::freeifaddrs(first) };
    Ok(interfaces)
}

/// # Safety
/// `address` must be null or point at a socket address of the type that its family implies.
unsafe fn ip_of(address: *const libc::sockaddr) -> Option<IpAddr> {
    // SAFETY: as the caller promises.
    unsafe {
        match i32::from(address.as_ref()?.sa_family) {
            libc::AF_INET => {
                let v4 = address.cast::<libc::sockaddr_in>().read_unaligned();
                Some(Ipv4Addr::from(v4.sin_addr.s_addr.to_ne_bytes()).into())
            }
            libc::AF_INET6 => {
                let v6 = address.cast::<libc::sockaddr_in6>().read_unaligned();
                Some(Ipv6Addr::from(v6.sin6_addr.s6_addr).into())
            }
            _ => None,
        }
    }
}

fn mtu_of(socket: &Fd, name: &str) -> Option<u32> {
    // SAFETY: all zeros is a valid request; the name is cut short of its terminator, and the call
    // fills the union's MTU.
    unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        for (to, byte) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(name.bytes()) {
            *to = byte as libc::c_char;
        }
        let status =
            libc::ioctl(socket.as_fd().as_raw_fd(), libc::SIOCGIFMTU as _, &raw mut request);
        (status == 0).then_some(request.ifr_ifru.ifru_mtu as u32)
    }
}

/// The interface of the best IPv4 default route.
pub fn default_route() -> Option<String> {
    let table = std::fs::read_to_string("/proc/thread-self/net/route").ok()?;
    let defaults =
        table.lines().filter_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
            [name, "00000000", _, _, _, _, metric, "00000000", ..] => {
                Some((metric.parse::<u32>().ok()?, name))
            }
            _ => None,
        });
    defaults.min().map(|(_, name)| name.into())
}

/// A socket that becomes readable when a link or an address changes.
pub fn subscribe() -> io::Result<Fd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket =
        Fd::open(|| net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, None))?;
    let groups = libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR;
    net::bind(&socket, &SocketAddrNetlink::new(0, groups as u32))?;
    Ok(socket)
}

/// Empties the subscription, and returns whether anything has changed.
pub fn changed(subscription: &Fd) -> bool {
    let mut changed = false;
    // An overflow is a change too.
    while let Ok(_) | Err(Errno::NOBUFS) = net::recv(subscription, &mut [0], RecvFlags::DONTWAIT) {
        changed = true;
    }
    changed
}
