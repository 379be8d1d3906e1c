//! TCP sockets that never block and never raise a signal.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, Shutdown, SocketFlags, SocketType, sockopt,
};
use softverbs_os::{Fd, set_option};
use softverbs_proto::iwarp::{Closed, Pipe};

use super::tap::Tap;

type Result<T, E = Errno> = std::result::Result<T, E>;

/// Binds whether or not earlier connections still linger on the port, and lets others do so too.
pub fn bind(address: SocketAddr, family_only: bool) -> Result<Fd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = Fd::open(|| net::socket_with(family, SocketType::STREAM, flags, None))?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    // Accepted sockets inherit it.
    sockopt::set_tcp_nodelay(&socket, true)?;
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, family_only)?;
    }
    net::bind(&socket, &address)?;
    Ok(socket)
}

/// The kernel keeps a connection to itself until it has data or a second has passed, so silent
/// clients never crowd out one whose request is on its way.
pub fn listen(socket: &Fd) -> Result<()> {
    let _ = set_option(socket, libc::IPPROTO_TCP, libc::TCP_DEFER_ACCEPT, &1_i32);
    sockopt::set_socket_reuseaddr(socket, true)?;
    net::listen(socket, i32::MAX)
}

pub fn set_traffic_class(socket: impl AsFd, class: u8) {
    // One of the two is not for this socket's family.
    let _ = sockopt::set_ip_tos(&socket, class);
    let _ = sockopt::set_ipv6_tclass(&socket, class.into());
}

pub fn local_address(socket: impl AsFd) -> Result<SocketAddr> {
    net::getsockname(socket)?.try_into().map(canonical)
}

pub fn peer_address(socket: impl AsFd) -> Result<SocketAddr> {
    net::getpeername(socket)?.ok_or(Errno::NOTCONN)?.try_into().map(canonical)
}

/// The local address and the peer's.
pub fn ends(socket: impl AsFd) -> Option<(SocketAddr, SocketAddr)> {
    local_address(&socket).ok().zip(peer_address(&socket).ok())
}

/// An IPv6 socket gives IPv4 addresses in their mapped form.
fn canonical(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address
}

/// Whether the peer has closed, leaving nothing to read.
pub fn has_ended(socket: impl AsFd) -> bool {
    let peeked = net::recv(socket, &mut [0], RecvFlags::PEEK);
    !matches!(peeked, Ok((1, _)) | Err(Errno::AGAIN | Errno::INTR))
}

pub fn duplicate(socket: impl AsFd) -> Result<Fd> {
    Fd::open(|| rustix::io::fcntl_dupfd_cloexec(socket, 0))
}

/// A connected socket, with the record of its traffic if there is a capture.
pub struct Tcp<'a> {
    pub socket: BorrowedFd<'a>,
    pub tap: &'a mut Tap,
}

impl Tcp<'_> {
    /// Sends a frame of the start-up, which a new socket always has room for.
    pub fn send_whole(&mut self, bytes: &[u8]) -> bool {
        self.send(bytes) == Ok(bytes.len())
    }

    pub fn shut_down(&mut self) {
        let _ = net::shutdown(self.socket, Shutdown::Write);
        self.tap.sent_fin();
    }
}

fn idle_or_broken(errno: Errno) -> Result<usize, Closed> {
    if matches!(errno, Errno::AGAIN | Errno::INTR) { Ok(0) } else { Err(Closed::Broken) }
}

impl Pipe for Tcp<'_> {
    #[inline]
    fn send(&mut self, bytes: &[u8]) -> Result<usize, Closed> {
        // A long message is sent in one turn for as long as the peer keeps up.
        softverbs_os::sched::keep_to_budget();
        let len = net::send(self.socket, bytes, SendFlags::NOSIGNAL).or_else(idle_or_broken)?;
        self.tap.sent(&bytes[..len]);
        Ok(len)
    }

    #[inline]
    fn receive(&mut self, into: &mut [u8]) -> Result<usize, Closed> {
        match net::recv(self.socket, &mut *into, RecvFlags::empty()) {
            Ok((0, _)) => {
                self.tap.received_fin();
                Err(Closed::Orderly)
            }
            Ok((len, _)) => {
                self.tap.received(&into[..len]);
                Ok(len)
            }
            Err(errno) => idle_or_broken(errno),
        }
    }
}
