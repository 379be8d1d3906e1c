//! The kernel's TCP sockets, by system calls that bypass the loader.

use std::ffi::c_int;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::net::sockopt::{Timeout, set_socket_reuseaddr, set_socket_timeout};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use softverbs_os::Fd;
use softverbs_os::readiness::SpillableFd;

use crate::errno::{Errno, Result, checked};
use crate::sockets::common::{OptionKey, TCP_CLOSE};

/// How long a connection to a listener of this host may take.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) fn open(domain: c_int, flags: c_int) -> Result<OwnedFd> {
    let flags = SocketFlags::from_bits_retain(flags.cast_unsigned());
    Ok(net::socket_with(AddressFamily::from_raw(domain as u16), SocketType::STREAM, flags, None)?)
}

/// A socket to try options on. One of IPv6 has the options of both families.
pub(super) fn new() -> Result<OwnedFd> {
    open(libc::AF_INET6, libc::SOCK_CLOEXEC).or_else(|_| open(libc::AF_INET, libc::SOCK_CLOEXEC))
}

/// Returns the option's length.
pub(super) fn option(
    socket: BorrowedFd<'_>,
    (level, name): OptionKey,
    into: &mut [u8],
) -> Result<usize> {
    let (fd, start, mut len) = (socket.as_raw_fd(), into.as_mut_ptr(), into.len() as u32);
    // SAFETY: `into` has that length.
    checked(unsafe { libc::syscall(libc::SYS_getsockopt, fd, level, name, start, &raw mut len) })?;
    Ok(len as usize)
}

pub(super) fn set_option(socket: BorrowedFd<'_>, key: OptionKey, value: &[u8]) -> Result<()> {
    let (fd, (level, name), start, len) = (socket.as_raw_fd(), key, value.as_ptr(), value.len());
    // SAFETY: `value` has that length.
    checked(unsafe { libc::syscall(libc::SYS_setsockopt, fd, level, name, start, len) }).map(drop)
}

/// Whether it is neither listening, connecting nor connected.
pub(super) fn is_idle(socket: BorrowedFd<'_>) -> bool {
    let mut state = [0];
    option(socket, (libc::IPPROTO_TCP, libc::TCP_INFO), &mut state).is_ok() && state == [TCP_CLOSE]
}

pub(super) fn local_address(socket: BorrowedFd<'_>) -> Result<SocketAddr> {
    Ok(net::getsockname(socket)?.try_into()?)
}

fn open_for(ip: IpAddr) -> Result<OwnedFd> {
    open(if ip.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 }, libc::SOCK_CLOEXEC)
}

/// Reserves a free TCP port as a stream's source port, so that no two connections of the host have
/// the same address.
pub(super) fn reserve_port(ip: IpAddr) -> Result<(SpillableFd, u16)> {
    let (ip, mut port) = (ip.to_canonical(), 0);
    let socket = Fd::open(|| {
        let socket = open_for(ip)?;
        net::bind(&socket, &SocketAddr::new(ip, 0))?;
        port = local_address(socket.as_fd())?.port();
        // This lets `connect_from` bind the same port.
        set_socket_reuseaddr(&socket, true)?;
        Ok::<_, Errno>(socket)
    })?;
    Ok((SpillableFd::new(socket), port))
}

/// Connects from an address of this host, with its port if that can be had.
pub(super) fn connect_from(from: SocketAddr, to: SocketAddr) -> Result<OwnedFd> {
    let [from, to] = [from, to].map(|it| SocketAddr::new(it.ip().to_canonical(), it.port()));
    let socket = open_for(from.ip())?;
    set_socket_reuseaddr(&socket, true)?;
    net::bind(&socket, &from).or_else(|_| net::bind(&socket, &SocketAddr::new(from.ip(), 0)))?;
    set_socket_timeout(&socket, Timeout::Send, Some(CONNECT_TIMEOUT))?;
    net::connect(&socket, &to)?;
    set_socket_timeout(&socket, Timeout::Send, None)?;
    Ok(socket)
}
