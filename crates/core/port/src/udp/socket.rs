//! UDP sockets set up for RoCEv2.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6};
use std::os::fd::{AsFd, AsRawFd};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use softverbs_os::{self as os, Fd, set_option};
use softverbs_wire::Gid;
use softverbs_wire::roce::FIRST_SOURCE_PORT;

use crate::topology::GidEntry;

/// What we ask for. The kernel grants no more than `net.core.rmem_max` and `wmem_max` allow.
pub const BUFFER_BYTES: usize = 4 << 20;
const UDP_NO_CHECK6_RX: i32 = 102;
const BIND_ATTEMPTS: u32 = 256;

/// A local address and port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Binding {
    pub gid: Gid,
    /// The interface, if the address is link-local, and otherwise 0.
    pub scope: u32,
    pub port: u16,
}

fn is_link_local(gid: Gid) -> bool {
    matches!(gid.ip(), IpAddr::V6(ip) if ip.is_unicast_link_local())
}

impl Binding {
    pub fn new(entry: &GidEntry, port: u16) -> Self {
        Self::on_interface(entry.gid, entry.ifindex, port)
    }

    pub(super) fn on_interface(gid: Gid, ifindex: u32, port: u16) -> Self {
        Self { gid, scope: if is_link_local(gid) { ifindex } else { 0 }, port }
    }

    pub fn address(&self) -> SocketAddr {
        match self.gid.ip() {
            IpAddr::V4(ip) => SocketAddr::from((ip, self.port)),
            IpAddr::V6(ip) => SocketAddrV6::new(ip, self.port, 0, self.scope).into(),
        }
    }

    fn is_ipv4(&self) -> bool {
        self.gid.ip().is_ipv4()
    }

    /// An unbound socket that may take the address even while it is tentative or its link is down.
    fn socket(&self) -> io::Result<Fd> {
        let family = if self.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = Fd::open(|| net::socket_with(family, SocketType::DGRAM, flags, None))?;
        let _ = sockopt::set_ip_freebind(&socket, true);
        Ok(socket)
    }

    /// A socket that receives here. Unless `shared`, binding fails if anyone has the port.
    pub fn receiver(&self, shared: bool) -> io::Result<Fd> {
        let socket = self.unbound_receiver()?;
        sockopt::set_socket_reuseport(&socket, shared)?;
        net::bind(&socket, &self.address())?;
        Ok(socket)
    }

    /// A socket that receives the packets of the multicast group at this address, from `links`.
    pub fn group_receiver(&self, links: &[u32]) -> io::Result<Fd> {
        let socket = self.unbound_receiver()?;
        sockopt::set_socket_reuseaddr(&socket, true)?;
        // Otherwise it would also hear the links on which only other sockets have joined.
        let _ = match self.gid.ip() {
            IpAddr::V4(_) => set_option(&socket, libc::SOL_IP, libc::IP_MULTICAST_ALL, &0_i32),
            IpAddr::V6(_) => set_option(&socket, libc::SOL_IPV6, libc::IPV6_MULTICAST_ALL, &0_i32),
        };
        net::bind(&socket, &self.address())?;
        let join = |&link: &u32| match self.gid.ip() {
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

    fn unbound_receiver(&self) -> io::Result<Fd> {
        let socket = self.socket()?;
        sockopt::set_socket_recv_buffer_size(&socket, BUFFER_BYTES)?;
        let wishes: &[_] = if self.is_ipv4() {
            &[(libc::SOL_IP, libc::IP_RECVTTL), (libc::SOL_IP, libc::IP_RECVTOS)]
        } else {
            // Adapters and Linux send no UDP checksum, which IPv6 would otherwise refuse.
            &[
                (libc::SOL_IPV6, libc::IPV6_RECVHOPLIMIT),
                (libc::SOL_IPV6, libc::IPV6_RECVTCLASS),
                (libc::SOL_UDP, UDP_NO_CHECK6_RX),
            ]
        };
        for &(level, name) in wishes.iter().chain(&[(libc::SOL_UDP, libc::UDP_GRO)]) {
            let _ = set_option(&socket, level, name, &1_i32);
        }
        Ok(socket)
    }

    /// A socket that sends from this address, its port, and whether the kernel segments for it.
    ///
    /// The ICRC covers the IPv4 identification. On an unconnected socket that never fragments, that
    /// is 0, or counts from 0 within one segmented send.
    pub(crate) fn sending_socket(&self, hop_limit: u8) -> io::Result<(Fd, u16, bool)> {
        let socket = self.socket()?;
        let (level, name, probe) = if self.is_ipv4() {
            (libc::SOL_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_PROBE)
        } else {
            (libc::SOL_IPV6, libc::IPV6_MTU_DISCOVER, libc::IPV6_PMTUDISC_PROBE)
        };
        set_option(&socket, level, name, &probe)?;
        let hops = if self.is_ipv4() { libc::IP_TTL } else { libc::IPV6_UNICAST_HOPS };
        set_option(&socket, level, hops, &i32::from(hop_limit))?;
        sockopt::set_socket_send_buffer_size(&socket, BUFFER_BYTES)?;
        // Nothing is ever read from it.
        sockopt::set_socket_recv_buffer_size(&socket, 0)?;
        let segments = set_option(&socket, libc::SOL_UDP, libc::UDP_SEGMENT, &0_i32).is_ok();
        for _ in 0..BIND_ATTEMPTS {
            let port = FIRST_SOURCE_PORT | os::random() as u16;
            match net::bind(&socket, &Self { port, ..*self }.address()) {
                Ok(()) => return Ok((socket, port, segments)),
                Err(Errno::ADDRINUSE) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Err(Errno::ADDRNOTAVAIL.into())
    }
}

/// The size of a socket's receive buffer, as the kernel counts what it holds.
pub fn receive_buffer(socket: impl AsFd) -> u32 {
    sockopt::socket_recv_buffer_size(socket).map_or(0, |size| size as u32)
}

/// How much of its receive buffer is in use, or all of it if the kernel does not say.
pub fn unread_bytes(socket: impl AsFd) -> u32 {
    let (fd, mut used, mut len) = (socket.as_fd().as_raw_fd(), 0_u32, size_of::<u32>() as _);
    // SAFETY: the kernel writes no more than `len` bytes: the first of its counters, which is this one.
    let status = unsafe {
        libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_MEMINFO, (&raw mut used).cast(), &mut len)
    };
    if status == 0 { used } else { receive_buffer(socket) }
}

/// Room for three control messages that each hold an integer.
#[derive(Clone, Copy, Default)]
#[repr(C, align(8))]
pub(super) struct ControlBuffer(pub [ControlMessage; 3]);

/// A `cmsghdr` with up to eight bytes of data, as 64-bit Linux lays it out.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct ControlMessage {
    len: usize,
    pub level: i32,
    pub kind: i32,
    data: [u8; 8],
}

impl ControlMessage {
    const HEADER_LEN: usize = size_of::<libc::cmsghdr>();

    pub fn new(level: i32, kind: i32, value: &[u8]) -> Self {
        let mut data = [0; 8];
        data[..value.len()].copy_from_slice(value);
        Self { len: Self::HEADER_LEN + value.len(), level, kind, data }
    }

    /// The byte or the `int` that it holds.
    pub fn value(&self) -> u32 {
        let [a, b, c, d, ..] = self.data;
        if self.len == Self::HEADER_LEN + 1 { a.into() } else { u32::from_ne_bytes([a, b, c, d]) }
    }
}

/// Which way [`transfer`] moves messages.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Direction {
    Send,
    /// Begins a datagram, which the next send on the socket ends.
    Begin,
    Receive,
}

/// Sends or receives at least one of `messages` without blocking, and returns how many.
///
/// # Safety
/// Every pointer in `messages` must be valid for its length, and for writing if receiving.
pub(super) unsafe fn transfer(
    socket: impl AsFd,
    direction: Direction,
    messages: &mut [libc::mmsghdr],
) -> Result<usize, Errno> {
    let (many, one) = match direction {
        Direction::Send | Direction::Begin => (libc::SYS_sendmmsg, libc::SYS_sendmsg),
        Direction::Receive => (libc::SYS_recvmmsg, libc::SYS_recvmsg),
    };
    let flags = if direction == Direction::Begin { libc::MSG_MORE } else { 0 };
    let fd = socket.as_fd().as_raw_fd();
    let outcome = |status: libc::c_long| {
        usize::try_from(status)
            .map_err(|_| Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO))
    };
    if messages.len() > 1 {
        // SAFETY: as the caller promises. `syscall`, unlike the wrappers, is no cancellation point.
        match outcome(unsafe {
            libc::syscall(many, fd, messages.as_mut_ptr(), messages.len(), flags, 0_usize)
        }) {
            // A sandbox may lack the batched calls.
            Err(Errno::NOSYS | Errno::PERM) => {}
            moved => return moved,
        }
    }
    // SAFETY: as above.
    messages[0].msg_len =
        outcome(unsafe { libc::syscall(one, fd, &raw mut messages[0].msg_hdr, flags) })? as u32;
    Ok(1)
}

pub(super) fn empty_message() -> libc::mmsghdr {
    // SAFETY: all zeros is a valid message with nothing in it.
    unsafe { std::mem::zeroed() }
}
