//! The kernel's TCP sockets, past the loader.

use std::ffi::c_int;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use softverbs_os::Fd;
use softverbs_os::readiness::SpillableFd;

use crate::address::{self, SockAddr};
use crate::errno::{Result, checked};

/// How long a connection to a listener of this host may take, as a `timeval`.
const CONNECT_TIMEOUT: [u64; 2] = [1, 0];

/// The first byte of `TCP_INFO`.
pub(super) const ESTABLISHED: u8 = 1;
pub(super) const CLOSED: u8 = 7;

/// Takes charge of what a call that makes a descriptor has returned.
///
/// # Safety
///
/// Nothing else may own it.
pub(super) unsafe fn owned(result: c_int) -> Result<OwnedFd> {
    // SAFETY: the caller's promise.
    checked(result).map(|fd| unsafe { OwnedFd::from_raw_fd(fd) })
}

pub(super) fn open(domain: c_int, flags: c_int) -> Result<OwnedFd> {
    // SAFETY: the descriptor is new.
    unsafe { owned(libc::syscall(libc::SYS_socket, domain, libc::SOCK_STREAM | flags, 0) as c_int) }
}

/// One of IPv6 has the options of both families.
pub(super) fn new() -> Result<OwnedFd> {
    open(libc::AF_INET6, libc::SOCK_CLOEXEC).or_else(|_| open(libc::AF_INET, libc::SOCK_CLOEXEC))
}

/// Returns the option's length.
pub(super) fn option(
    socket: BorrowedFd<'_>,
    level: c_int,
    name: c_int,
    value: &mut [u8],
) -> Result<usize> {
    let (fd, mut len) = (socket.as_raw_fd(), value.len() as libc::socklen_t);
    let value = value.as_mut_ptr();
    // SAFETY: `value` has that length.
    checked(unsafe { libc::syscall(libc::SYS_getsockopt, fd, level, name, value, &raw mut len) })?;
    Ok(len as usize)
}

pub(super) fn set_option(
    socket: BorrowedFd<'_>,
    level: c_int,
    name: c_int,
    value: &[u8],
) -> Result<()> {
    let (fd, start, len) = (socket.as_raw_fd(), value.as_ptr(), value.len());
    // SAFETY: `value` has that length.
    checked(unsafe { libc::syscall(libc::SYS_setsockopt, fd, level, name, start, len) }).map(drop)
}

pub(super) fn is_v6_only(socket: BorrowedFd<'_>) -> bool {
    let mut value = [0; size_of::<c_int>()];
    option(socket, libc::IPPROTO_IPV6, libc::IPV6_V6ONLY, &mut value).is_ok() && value != [0; _]
}

pub(super) fn is_idle(socket: BorrowedFd<'_>) -> bool {
    let mut state = [0];
    option(socket, libc::IPPROTO_TCP, libc::TCP_INFO, &mut state).is_ok() && state == [CLOSED]
}

pub(super) fn local_address(socket: BorrowedFd<'_>) -> Result<SocketAddr> {
    let mut bytes = [0_u8; size_of::<libc::sockaddr_in6>()];
    let (fd, mut len) = (socket.as_raw_fd(), bytes.len() as libc::socklen_t);
    // SAFETY: `bytes` has that length.
    checked(unsafe { libc::syscall(libc::SYS_getsockname, fd, bytes.as_mut_ptr(), &raw mut len) })?;
    address::parse(&bytes)
}

pub(super) fn shut(socket: BorrowedFd<'_>, how: c_int) {
    // SAFETY: the call has no precondition.
    unsafe { libc::syscall(libc::SYS_shutdown, socket.as_raw_fd(), how) };
}

/// Makes `bind` or `connect`.
fn call_with(call: libc::c_long, socket: &OwnedFd, address: SocketAddr) -> Result<()> {
    let (fd, address) = (socket.as_raw_fd(), SockAddr::from(address));
    let bytes = address.as_bytes();
    // SAFETY: the address has that length.
    checked(unsafe { libc::syscall(call, fd, bytes.as_ptr(), bytes.len()) }).map(drop)
}

fn open_for(ip: IpAddr) -> Result<OwnedFd> {
    open(if ip.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 }, libc::SOCK_CLOEXEC)
}

fn allow_reuse(socket: &OwnedFd) -> Result<()> {
    set_option(socket.as_fd(), libc::SOL_SOCKET, libc::SO_REUSEADDR, &1_i32.to_ne_bytes())
}

/// Takes a free port of TCP's for a stream to go by, so that no two of a host's have one address.
pub(super) fn reserve_port(ip: IpAddr) -> Result<(SpillableFd, u16)> {
    let (ip, mut port) = (ip.to_canonical(), 0);
    let socket = Fd::open(|| {
        let socket = open_for(ip)?;
        call_with(libc::SYS_bind, &socket, (ip, 0).into())?;
        port = local_address(socket.as_fd())?.port();
        // For `connect_from`.
        allow_reuse(&socket).map(|()| socket)
    })?;
    Ok((SpillableFd::new(socket), port))
}

/// Connects from an address of this host, with its port if that can be had.
pub(super) fn connect_from(from: SocketAddr, to: SocketAddr) -> Result<OwnedFd> {
    let [from, to] = [from, to].map(|it| SocketAddr::new(it.ip().to_canonical(), it.port()));
    let socket = open_for(from.ip())?;
    let limit = |time: [u64; 2]| {
        let time = time.map(u64::to_ne_bytes);
        set_option(socket.as_fd(), libc::SOL_SOCKET, libc::SO_SNDTIMEO, time.as_flattened())
    };
    let bind = |address| call_with(libc::SYS_bind, &socket, address);
    allow_reuse(&socket)?;
    bind(from).or_else(|_| bind((from.ip(), 0).into()))?;
    limit(CONNECT_TIMEOUT)?;
    call_with(libc::SYS_connect, &socket, to)?;
    limit([0; 2]).map(|()| socket)
}
